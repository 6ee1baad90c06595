"""The third question: what differs between devices?"""

from collections.abc import Iterator, Sequence

from tuner.objective import in_words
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
from tuner.reporting.review import MOST_COMPARED, Review
from tuner.reporting.scope import comparable, is_yours, side_by_side, typical
from tuner.text import counted

# Beside a space's main set of comparable searches, so many others are shown.
_MOST_OTHER_SETS = 3
# Comparisons stand in this order.
_ORIGINS = ("yours", "results file", "imported", "starter")


def question(contents: Contents) -> Question:
    by_space = [sets for name in contents.spaces if (sets := _sets(contents, name))]
    by_space.sort(key=lambda sets: _ORIGINS.index(_badge(sets[0])))
    own = next((r for r in contents.reviews if r.best and is_yours(r.search)), None)
    # Other people's results get the headline only if the user asked for them, and has none.
    is_asked_for = not own and (contents.has_named_spaces or contents.has_named_devices)
    has_headline = bool(by_space) and (is_asked_for or _badge(by_space[0][0]) != "starter")
    if own and by_space and not any(is_yours(review.search) for review in by_space[0][0]):
        has_headline = False
    blocks: list[Block] = [] if has_headline else [*_nothing_to_compare(own, by_space, contents)]
    for found, *others in by_space:
        comparison = comparison_of(found, contents.names, contents.commands)
        is_first = not blocks
        if is_first:
            whose = "the starter results of " if _badge(found) == "starter" else ""
            blocks.append(Text(f"In {whose}{typical(found).title}: {comparison.summary}", "answer"))
        blocks.append(_fold(comparison, found, _other_sets(others, contents), is_first))
    return Question("devices", "Devices", "What differs between devices?", blocks)


def _badge(found: Sequence[Review]) -> str:
    return min((origin(review.search) for review in found), key=_ORIGINS.index)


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
    """The searches that `compare` would pick, and the other sets on two devices or more."""
    reviews = {r.search: r for r in contents.reviews if r.search.space == space}
    order = {chip: place for place, chip in enumerate(contents.names)}
    searches, known = list(reviews), contents.spaces[space]
    groups = [side_by_side(searches, known), *comparable(searches, known)[1:]]
    ordered = (sorted(group, key=lambda search: order[search.chip]) for group in groups)
    return [[reviews[search] for search in group] for group in ordered if len(group) > 1]


def _nothing_to_compare(
    own: Review | None, by_space: Sequence[object], contents: Contents
) -> Iterator[Block]:
    why = "That takes a winner for one kernel on two devices."
    if own:
        name = contents.names[own.search.chip]
        why = f"This report has {own.search.space} on one device only: your {name}."
    start = "Nothing of yours" if by_space else "Nothing"
    yield Text(f"{start} can be compared yet. {why}", "answer")
    if own and own.space and own.space.origin and own.is_current:
        text = "Run this on another machine and import its database, or here with another --device:"
        yield Suggestion(text, contents.commands.search(own.space, own.search))
    elif own:
        yield Text("Search it on another device. cltune import adds another machine's database.")


def _fold(
    comparison: Comparison, found: Sequence[Review], more: Sequence[Block], is_first: bool = False
) -> Fold:
    usual = typical(found)
    search = usual.search
    # The first summary stands above all folds.
    blocks: list[Block] = [] if is_first else [Text(comparison.summary, "answer")]
    blocks += [HeatMap(portability_table(comparison)), *comparison.suggestions]
    if comparison.steps:
        blocks.append(Fold("Step by step", [Items(comparison.steps)]))
    winners: list[Block] = [optima_table(comparison), compromise_table(comparison)]
    if any(len(review.trials) > MOST_COMPARED for review in found):
        limit = f"each device's {MOST_COMPARED:,} fastest trials. cltune compare looks at all"
        winners.append(Text(f"This page looks for one config among {limit}.", "aside"))
    blocks += [
        Fold("The winners side by side", winners),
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
    gist = f"{counted(len(found), 'device')}, timing {in_words(search.objective)}"
    if any(each.differs for each in comparison.devices):
        gist += ". Some ran another size, type, objective or template."
    return Fold(usual.title, blocks, gist, own, _badge(found), is_first)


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
        if any((each.roofline_share or 0) > 1 for each in comparison.devices):
            caption += " A mark is over its line if the data stays in a cache, for example."
        yield Plot("Roofline", PlotAxis("flops a byte"), PlotAxis("GFLOP/s"), series, caption)
