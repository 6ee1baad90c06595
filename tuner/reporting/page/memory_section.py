"""The second question: which memory should I use on this device?"""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tuner.probing.figures import advice, byte_size, cheapest
from tuner.reporting.compare import probed
from tuner.reporting.comparison import Suggestion, memory_tables
from tuner.reporting.keeping import Sample
from tuner.reporting.page.blocks import (
    Bar,
    Bars,
    Block,
    Fold,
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
from tuner.store.records import AnyStored, Chip, StoredProbe
from tuner.text import counted, listed, milliseconds
from tuner.trial import HOST_PHASES, MEMORY_IN, MEMORY_OUT, STRATEGY_NAMES, Value, median_interval

_SIDES = {MEMORY_IN: "Inputs", MEMORY_OUT: "Outputs"}
_MOST_LISTED = 4
_COPIES = "A time includes any copy between your own array and the strategy's memory."
# Of two equal strategies with so many trials, one wins all by chance in 1 of 35 cases.
_ENOUGH_TRIALS = 4
# A strategy with fewer trials is known to be slower only by this factor.
_FAR_SLOWER = 3


class _Advice(NamedTuple):
    # It follows the device's name.
    sentence: str
    gist: str
    evidence: list[Block]


def _choice(config: Mapping[str, Value]) -> str:
    """As in "pinned for inputs and copy for outputs". Empty for a config without strategies."""
    used = {what.lower(): config[side] for side, what in _SIDES.items() if side in config}
    if len({*used.values()}) < len(used):
        return f"{config[MEMORY_IN]} for both inputs and outputs"
    return " and ".join(f"{name} for {what}" for what, name in used.items())


def question(contents: Contents) -> Question:
    probes = {probe.chip: probe for probe in contents.probes}
    searched: dict[Chip, list[Review]] = {}
    for review in contents.reviews:
        if origin(review.search) == "yours":
            searched.setdefault(review.search.chip, []).append(review)
    own = [chip for chip in contents.yours if chip in probes or chip in searched]
    chips = dict.fromkeys([*own, *(chip for chip in contents.names if chip in probes)])
    top: list[Block] = []
    if not own:
        if not (chips and contents.has_named_devices):
            top.append(Text("This report has no times of transfers on your device.", "answer"))
        top.append(Suggestion("To measure your device:", contents.commands.line("probe")))
    folds: list[Block] = []
    for chip in chips:
        answer, fold = _of_a_device(probes.get(chip), searched.get(chip, []), contents)
        if folds or not (own or contents.has_named_devices):
            folds.append(replace(fold, blocks=[answer, *fold.blocks]))
        else:
            # The first device's answer stands above all folds.
            top.insert(0, answer)
            folds.append(replace(fold, is_open=True))
    if len(others := folds[_MOST_LISTED:]) > 1:
        folds[_MOST_LISTED:] = [Fold("More devices", others, f"{len(others):,} more")]
    if len(probes) > 1:
        side_by_side = probed([probes[x] for x in contents.names if x in probes], contents.names)
        folds.append(
            Fold("All probes side by side", [*memory_tables(side_by_side)], anchor="probes")
        )
    return Question("memory", "Memory", "Which memory should I use on this device?", top + folds)


def _of_a_device(
    probe: StoredProbe | None, reviews: Sequence[Review], contents: Contents
) -> tuple[Text, Fold]:
    stored: AnyStored = probe or reviews[0].search
    name, won = contents.names[stored.chip], [review for review in reviews if review.best]
    is_yours, has_own_probe = stored.chip in contents.yours, bool(probe and not probe.starter)
    of_probe = _from_probe(probe) if probe else None
    found = of_probe or _from_searches(won)
    place = f"your {name}" if is_yours else name
    if is_yours and of_probe and not has_own_probe:
        place = f"another {name}, which is the same model as yours"
    sentence = f"On {place}, {found.sentence}"
    blocks = [*_winners(won), *found.evidence]
    if is_yours and not (of_probe and has_own_probe):
        text = "A probe times each strategy, and tells which are zero-copy:"
        if of_probe:
            text = "To measure your own machine:"
        blocks.append(Suggestion(text, contents.commands.probe(stored.device)))
    own = anchor("memory", stored.device.name, *stored.chip)
    badge = origin(stored if of_probe or not reviews else reviews[0].search)
    return Text(sentence, "answer"), Fold(name, blocks, found.gist, own, badge)


def _verdict(leaders: Mapping[str, Sequence[str]], is_probed: bool) -> tuple[str, str]:
    """Returns a sentence and its gist. `leaders` are each side's strategies that may be fastest."""
    if all(len(names) == 1 for names in leaders.values()):
        choice = _choice({side: names[0] for side, names in leaders.items()})
        return f"the fastest is {choice}.", choice
    tie = "{} are about equally fast" if is_probed else "the trials cannot tell {} apart"
    sides: dict[tuple[str, ...], list[str]] = {}
    for side, names in leaders.items():
        sides.setdefault(tuple(sorted(names)), []).append(_SIDES[side].lower())
    parts = [
        f"for {listed(which)}, "
        + (tie.format(listed(names)) if len(names) > 1 else f"{names[0]} is the fastest")
        for names, which in sides.items()
    ]
    near = listed(dict.fromkeys(name for names in sides for name in names), "or")
    return f"{'; '.join(parts)}.", near if is_probed else "too few trials, or too close, to tell"


def _from_probe(probe: StoredProbe) -> _Advice | None:
    memory = {name: own for name, own in probe.figures.get("memory", {}).items() if own}
    if not memory:
        return None
    # A strategy may have a limit of size, so compare at the largest size that all have.
    curves = [own[part]["ms"] for own in memory.values() for part in ("upload", "download")]
    size = max(set.intersection(*map(set, curves)), key=int, default=None)
    if size is None:
        return None
    verdicts = {name: own["zero_copy"]["verdict"] for name, own in memory.items()}
    tags = {name: "zero-copy" for name, verdict in verdicts.items() if verdict == "yes"}
    costs, bars, plots = {}, list[Block](), list[Block]()
    for side, phase in HOST_PHASES.items():
        part = phase.removesuffix("_ms")
        costs[side] = {name: own[part]["ms"][size] for name, own in memory.items()}
        direct = {n: own["direct"][part]["ms"] for n, own in memory.items() if "direct" in own}
        aligned = {f"{name}, aligned": ms[size] for name, ms in direct.items() if size in ms}
        title = f"{_SIDES[side]}: {part} of {byte_size(size)}"
        times = {**costs[side], **aligned}
        own_bars = [
            Bar(x, {"time": ms}, milliseconds(ms), tags.get(x, "")) for x, ms in times.items()
        ]
        bars.append(Bars(title, sorted(own_bars, key=lambda bar: bar.parts["time"]), _COPIES))
        plots.append(_curves(part, memory))
    evidence: list[Block] = [Row(bars), *_absent(probe.figures, memory)]
    evidence.append(Fold("Smaller arrays", [Row(plots)], _for_small_arrays(memory)))
    evidence.append(Fold("The probe's advice", [Items(advice(probe.figures))]))
    leaders = {side: cheapest(own) for side, own in costs.items()}
    sentence, gist = _verdict(leaders, is_probed=True)
    return _Advice(f"{sentence} {_zero_copy(verdicts)}", gist, evidence)


def _zero_copy(verdicts: Mapping[str, str]) -> str:
    free = [name for name, verdict in verdicts.items() if verdict == "yes"]
    unclear = [name for name, verdict in verdicts.items() if verdict == "unclear"]
    sure = f"Zero-copy: {listed(free) if free else 'none'}."
    return f"{sure} Unclear: {listed(unclear)}." if unclear else sure


def _absent(figures: Mapping[str, Any], measured: Mapping[str, Any]) -> Iterator[Text]:
    every = figures["memory"]
    gaps = {
        "Not offered": [name for name in every if name not in measured],
        "Not measured": [name for name in STRATEGY_NAMES if name not in every],
    }
    if notes := [f"{why}: {', '.join(names)}." for why, names in gaps.items() if names]:
        yield Text(" ".join(notes), "aside")


def _for_small_arrays(memory: Mapping[str, Any]) -> str:
    def latency(name: str) -> float:
        return float(sum(memory[name][part]["latency_us"] for part in ("upload", "download")))

    return f"least latency: {listed(cheapest({name: latency(name) for name in memory}))}"


def _curves(part: str, memory: Mapping[str, Any]) -> Plot:
    curves = {name: own[part]["ms"] for name, own in memory.items()}
    series = [
        Series(name, [[int(size), ms] for size, ms in curve.items() if ms], "line")
        for name, curve in curves.items()
    ]
    sizes = sorted({int(size) for curve in curves.values() for size in curve})
    x = PlotAxis("size of your array", ticks=[(size, byte_size(size)) for size in sizes])
    return Plot(part.capitalize(), x, PlotAxis("time, ms"), series)


def _from_searches(reviews: Sequence[Review]) -> _Advice:
    """Without a probe, the search that leaves the least doubt tells."""

    def merit(review: Review) -> tuple[int, int]:
        sides = review.tally.transfers.values()
        ruled_out = sum(len(times) - len(_leaders(times)) for times in sides)
        return ruled_out, sum(map(len, sides))

    review = max(reviews, key=merit, default=None)
    every = review.tally.transfers if review else {}
    compared = {side: _leaders(times) for side, times in every.items() if len(times) > 1}
    if not (review and compared):
        return _Advice("too few strategies have been timed to tell.", "not known", [])
    sentence, gist = _verdict(compared, is_probed=False)
    if not merit(review)[0]:
        sentence = "the trials are too few, or too close, to tell which strategy is the fastest."
    search, timed = review.search, {name for times in every.values() for name in times}
    device = search.device.as_device(search.driver)
    note = f"From the trials of your search of {review.title}."
    if untimed := [name for name in (device.memory if device else ()) if name not in timed]:
        note += f" It did not time {listed(untimed)}."
    bars = [_median_bars(side, times) for side, times in every.items()]
    sentence += " Without a probe, it is not known which are zero-copy."
    return _Advice(sentence, gist, [Row(bars), Text(note, "aside")])


def _leaders(samples: Mapping[str, Sample[float]]) -> list[str]:
    """The strategy with the least median, and all that are not clearly slower."""
    times = {name: sample.items() for name, sample in samples.items()}
    medians = {name: statistics.median(own) for name, own in times.items()}
    best = min(medians, key=medians.__getitem__)
    if len(times[best]) < _ENOUGH_TRIALS:
        return list(times)
    high, level = median_interval(times[best])[1], cheapest(medians)

    def is_slower(name: str) -> bool:
        margin = 1 if len(times[name]) >= _ENOUGH_TRIALS else _FAR_SLOWER
        return name not in level and median_interval(times[name])[0] > margin * high

    return [name for name in times if not is_slower(name)]


def _median_bars(side: str, samples: Mapping[str, Sample[float]]) -> Bars:
    bars = []
    for name, sample in samples.items():
        ms = statistics.median(sample.items())
        bars.append(
            Bar(name, {"time": ms}, f"{milliseconds(ms)}, {counted(sample.count, 'trial')}")
        )
    title = f"{_SIDES[side]}: median {HOST_PHASES[side].removesuffix('_ms')}"
    return Bars(title, sorted(bars, key=lambda bar: bar.parts["time"]))


def _winners(reviews: Sequence[Review]) -> Iterator[Block]:
    """A probe times transfers alone. A search times them with a kernel, at its own size."""
    chosen = Counter(_choice(review.winner.config) for review in reviews if review.run_offs)
    chosen.pop("", None)
    if chosen:
        (most, count), total = chosen.most_common(1)[0], chosen.total()
        which = f"In {count} of your {total} searches with transfers, the"
        if total == 1:
            which = "In your search, the"
        yield Text(f"{which} winner uses {most}.")
