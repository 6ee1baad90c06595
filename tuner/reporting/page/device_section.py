"""The third question: what changed between these devices or generations?"""

from collections.abc import Iterator, Sequence

from tuner.probing.figures import bandwidth_gbs, peak_gflops
from tuner.reporting.compare import comparison_of
from tuner.reporting.comparison import (
    Comparison,
    Suggestion,
    compromise_table,
    devices_table,
    importance_tables,
    optima_table,
    portability_table,
    speed_table,
)
from tuner.reporting.page.blocks import (
    Block,
    Fold,
    HeatMap,
    Items,
    Plot,
    PlotAxis,
    Question,
    Row,
    Series,
    Text,
    anchor,
)
from tuner.reporting.page.contents import Contents, origin
from tuner.reporting.review import Review
from tuner.reporting.scope import comparable
from tuner.text import counted

# Beside a space's main set of comparable searches, so many others are shown.
_MOST_OTHER_SETS = 3
_NEEDS = "the same space, size, type, objective and version of the source on two devices"


def question(contents: Contents) -> Question:
    title = "What changed between these devices or generations?"
    by_space = [sets for name in contents.spaces if (sets := _sets(contents, name))]
    # The user's own work comes first.
    by_space.sort(key=lambda sets: _is_starter(sets[0]))
    folds: list[Block] = []
    answer = f"Nothing can be compared yet. That needs {_NEEDS}."
    for found, *others in by_space:
        comparison = comparison_of(found, contents.names, contents.commands)
        is_first = not folds
        if is_first:
            whose = "the starter results of " if _is_starter(found) else ""
            answer = f"In {whose}{found[0].title}: {comparison.summary}"
        folds.append(_fold(comparison, found, _other_sets(others, contents), is_first))
    blocks: list[Block] = [Text(answer, "answer")]
    if not by_space or _is_starter(by_space[0][0]):
        blocks += _how_to_compare(contents, has_said_why=not by_space)
    return Question("devices", "Devices", title, blocks + folds)


def _is_starter(found: Sequence[Review]) -> bool:
    return all(review.search.starter for review in found)


def _other_sets(sets: Sequence[Sequence[Review]], contents: Contents) -> list[Block]:
    blocks: list[Block] = [
        _fold(comparison_of(found, contents.names, contents.commands), found, [])
        for found in sets[:_MOST_OTHER_SETS]
    ]
    if rest := sets[_MOST_OTHER_SETS:]:
        count = counted(len(rest), "more set")
        blocks.append(Text(f"--size, --dtype and --objective select from {count}.", "aside"))
    return blocks


def _sets(contents: Contents, space: str) -> list[list[Review]]:
    """The sets of comparable searches on two devices or more, the most telling first."""
    reviews = {r.search: r for r in contents.reviews if r.search.space == space}
    order = {model: place for place, model in enumerate(contents.names)}
    groups = comparable(list(reviews), contents.spaces[space])
    ordered = (sorted(group, key=lambda search: order[search.model]) for group in groups)
    return [[reviews[search] for search in group] for group in ordered if len(group) > 1]


def _how_to_compare(contents: Contents, has_said_why: bool) -> Iterator[Block]:
    own = next((r for r in contents.reviews if r.best and origin(r.search) == "yours"), None)
    if own and not has_said_why:
        yield Text(f"None of your searches can be compared yet. That needs {_NEEDS}.")
    if own and own.space and own.space.origin and own.is_current:
        text = "Run this on another machine and import its database, or here with another --device:"
        yield Suggestion(text, contents.commands.search(own.space, own.search))


def _fold(
    comparison: Comparison, found: Sequence[Review], more: Sequence[Block], is_first: bool = False
) -> Fold:
    search = found[0].search
    # The first summary stands above all folds.
    blocks: list[Block] = [] if is_first else [Text(comparison.summary, "answer")]
    blocks += [HeatMap(portability_table(comparison)), *comparison.suggestions]
    if comparison.steps:
        blocks.append(Fold("Step by step", [Items(comparison.steps)]))
    blocks += [
        Fold("The winners side by side", [optima_table(comparison), compromise_table(comparison)]),
        Fold("Which parameters matter", [*map(HeatMap, importance_tables(comparison))]),
        Fold(
            "How fast each device is",
            [Row([speed_table(comparison), *_roofline(comparison, found)])],
        ),
        Fold("Devices", [devices_table(comparison.devices, "")], counted(len(found), "device")),
    ]
    if more:
        blocks.append(Fold(f"{search.space} at other sizes or objectives", more))
    blocks += [Text(note, "aside") for note in comparison.notes]
    own = anchor("compare", search.space, search.size, search.objective, search.fingerprint)
    whose = {origin(review.search) for review in found}
    badge = next(each for each in ("yours", "imported", "results file", "starter") if each in whose)
    gist = f"{search.objective}: {counted(len(found), 'device')}"
    return Fold(found[0].title, blocks, gist, own, badge, is_first)


def _roofline(comparison: Comparison, found: Sequence[Review]) -> Iterator[Plot]:
    series = []
    for style, (each, review) in enumerate(zip(comparison.devices, found, strict=True)):
        bandwidth = bandwidth_gbs(review.probe)
        peak = peak_gflops(review.probe, review.search.size.dtype)
        if bandwidth and peak and each.gflops and each.gbs:
            intensity, ridge = each.gflops / each.gbs, peak / bandwidth
            xs = [min(intensity, ridge, 1) / 4, ridge, 4 * max(intensity, ridge, 25)]
            roof = [[x, min(x * bandwidth, peak)] for x in xs]
            series.append(Series("", roof, "line", style))
            series.append(Series(each.short_name, [[intensity, each.gflops]], "dots", style))
    if series:
        caption = "Each mark is a device's best kernel, under the line of its probed limits."
        yield Plot("Roofline", PlotAxis("flops a byte"), PlotAxis("GFLOP/s"), series, caption)
