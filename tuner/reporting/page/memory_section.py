"""The second question: which memory should I use on this device?"""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tuner.probing.figures import advice, byte_size, cheapest
from tuner.reporting.compare import probed
from tuner.reporting.comparison import Suggestion, memory_tables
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
    Terms,
    Text,
    anchor,
)
from tuner.reporting.page.contents import Contents, origin
from tuner.reporting.review import Review, has_transfers, is_one_piece
from tuner.store.records import AnyStored, DeviceKey, StoredProbe
from tuner.text import listed, milliseconds
from tuner.trial import HOST_PHASES, MEMORY_IN, MEMORY_OUT, STRATEGY_NAMES, Value

_MEANINGS = {
    "copy": "A buffer on the device, which the driver writes and reads.",
    "map": "A buffer on the device, which the host maps to copy your array.",
    "pinned": "A buffer on the device, reached through page-locked host memory.",
    "alloc_host": "The kernel works on host memory from the driver: CL_MEM_ALLOC_HOST_PTR.",
    "use_host": "The kernel works on your array itself: CL_MEM_USE_HOST_PTR.",
    "persistent": "Device memory that the host can write: CL_MEM_USE_PERSISTENT_MEM_AMD.",
    "svm_coarse": "Shared virtual memory, which the host must map.",
    "svm_fine": "Shared virtual memory, which both sides use without mapping.",
    "svm_system": "The kernel gets your own pointer, with no buffer.",
    "zero-copy": "Host and kernel share that memory. Your own array is still copied into it, "
    "except under use_host and svm_system.",
    "aligned": "For an array from tuned.empty(), which is aligned or page-locked.",
}
_SIDES = {MEMORY_IN: "Inputs", MEMORY_OUT: "Outputs"}
_MOST_LISTED = 4


class _Advice(NamedTuple):
    # For each side, the milliseconds of each strategy.
    costs: Mapping[str, Mapping[str, float]]
    zero_copy: str
    evidence: list[Block]

    @property
    def choice(self) -> str:
        return _choice({side: min(own, key=own.__getitem__) for side, own in self.costs.items()})

    @property
    def ties(self) -> str:
        """Names the other strategies that are about as fast on every side."""
        best = {min(own, key=own.__getitem__) for own in self.costs.values()}
        first, *rest = map(cheapest, self.costs.values())
        tied = [name for name in first if name not in best and all(name in own for own in rest)]
        return f", with {listed(tied)} close behind" if tied else ""


def _choice(config: Mapping[str, Value]) -> str:
    """As in "pinned for inputs and copy for outputs". Empty for a config without strategies."""
    used = {what.lower(): config[side] for side, what in _SIDES.items() if side in config}
    if len({*used.values()}) < len(used):
        return f"{config[MEMORY_IN]} for both inputs and outputs"
    return " and ".join(f"{name} for {what}" for what, name in used.items())


def question(contents: Contents) -> Question:
    probes = {probe.model: probe for probe in contents.probes}
    searched: dict[DeviceKey, list[Review]] = {}
    for review in contents.reviews:
        if origin(review.search) == "yours":
            searched.setdefault(review.search.model, []).append(review)
    own = [*searched, *(model for model, probe in probes.items() if not probe.starter)]
    models = dict.fromkeys([*own, *(model for model in contents.names if model in probes)])
    found = [_of_a_device(probes.get(x), searched.get(x, []), contents) for x in models]
    top: list[Block] = [Text("No device here has a probe.", "answer")]
    folds: list[Block] = []
    for answer, fold in found:
        if folds:
            folds.append(replace(fold, blocks=[answer, *fold.blocks]))
        else:
            # The first device's answer stands above all folds.
            top = [answer]
            folds.append(replace(fold, is_open=True))
    if not own:
        top.append(Suggestion("To learn it for your own device:", contents.commands.line("probe")))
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
    name, won = contents.names[stored.model], [review for review in reviews if review.best]
    blocks: list[Block] = [*_winners(won)]
    sentence, gist = f"On {name}, too few strategies have been timed to tell.", "not known"
    if found := (probe and _from_probe(probe)) or _from_searches(won):
        sentence = f"On {name}, the fastest is {found.choice}{found.ties}. {found.zero_copy}"
        gist = found.choice
        blocks += found.evidence
    has_own_probe = probe is not None and not probe.starter
    if reviews and not (found and has_own_probe):
        text = "A probe times each strategy, and tells which are zero-copy:"
        if probe and probe.starter:
            text = "That probe ran on another machine with this device. Measure yours:"
        blocks.append(Suggestion(text, contents.commands.probe(stored.device)))
    badge = "yours" if reviews else origin(stored)
    fold = Fold(name, blocks, gist, anchor("memory", stored.device.name, *stored.model), badge)
    return Text(sentence, "answer"), fold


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
        bars.append(_bars(title, costs[side], tags, aligned))
        plots.append(_curves(part, memory))
    evidence: list[Block] = [Row(bars), *_absent(probe.figures, memory)]
    terms = [*memory, "zero-copy"]
    if aligned:
        terms.append("aligned")
    evidence.append(_meanings(terms))
    evidence.append(Fold("Smaller arrays", [Row(plots)], _for_small_arrays(memory)))
    evidence.append(Fold("The probe's advice", [Items(advice(probe.figures))]))
    return _Advice(costs, _zero_copy(verdicts), evidence)


def _bars(
    title: str, costs: Mapping[str, float], tags: Mapping[str, str], more: Mapping[str, float]
) -> Bars:
    ranked = sorted({**costs, **more}.items(), key=lambda pair: pair[1])
    bars = [Bar(name, {"time": ms}, milliseconds(ms), tags.get(name, "")) for name, ms in ranked]
    tied = sorted(cheapest(costs), key=costs.__getitem__)
    return Bars(title, bars, f"{listed(tied)} are about as fast." if len(tied) > 1 else "")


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


def _meanings(names: Sequence[str]) -> Terms:
    return Terms({name: _MEANINGS[name] for name in names if name in _MEANINGS})


def _for_small_arrays(memory: Mapping[str, Any]) -> str:
    def latency(name: str) -> float:
        return float(sum(memory[name][part]["latency_us"] for part in ("upload", "download")))

    return f"{min(memory, key=latency)} has the least latency"


def _curves(part: str, memory: Mapping[str, Any]) -> Plot:
    curves = {name: own[part]["ms"] for name, own in memory.items()}
    series = [
        Series(name, [[int(size), ms] for size, ms in curve.items() if ms], "line")
        for name, curve in curves.items()
    ]
    sizes = sorted({int(size) for curve in curves.values() for size in curve})
    x = PlotAxis("size of your array", ticks=[(size, byte_size(size)) for size in sizes])
    return Plot(part.capitalize(), x, PlotAxis("time, ms"), series)


def _from_searches(reviews: Sequence[Review]) -> _Advice | None:
    """Without a probe, the search that tried the most strategies tells."""
    tables = {review: _median_transfers(review) for review in reviews}
    review = max(tables, key=lambda each: sum(map(len, tables[each].values())), default=None)
    if review is None or max(map(len, tables[review].values())) < 2:
        return None
    costs = {side: own for side, own in tables[review].items() if own}
    bars: list[Block] = [
        _bars(f"{_SIDES[side]}: median {HOST_PHASES[side].removesuffix('_ms')}", own, {}, {})
        for side, own in costs.items()
    ]
    search, names = review.search, [name for own in costs.values() for name in own]
    device = search.device.as_device(search.driver)
    untimed = [name for name in (device.memory if device else ()) if name not in names]
    note = f"From the trials of your search of {search.space} at {search.size}."
    if untimed:
        note += f" It did not time {listed(untimed)}."
    evidence: list[Block] = [Row(bars), Text(note, "aside"), _meanings(names)]
    return _Advice(costs, "Without a probe, it is not known which are zero-copy.", evidence)


def _median_transfers(review: Review) -> dict[str, dict[str, float]]:
    times: dict[str, dict[str, list[float]]] = {side: {} for side in HOST_PHASES}
    for trial in review.trials:
        if not (is_one_piece(trial) and has_transfers(trial)):
            continue
        for side in HOST_PHASES.keys() & trial.config.keys():
            times[side].setdefault(str(trial.config[side]), []).append(trial.ms(HOST_PHASES[side]))
    return {
        side: {n: statistics.median(ms) for n, ms in own.items()} for side, own in times.items()
    }


def _winners(reviews: Sequence[Review]) -> Iterator[Text]:
    """A probe times transfers alone. A search times them with a kernel, at its own size."""
    chosen = Counter(_choice(review.winner.config) for review in reviews if review.run_offs)
    chosen.pop("", None)
    if chosen:
        (most, count), total = chosen.most_common(1)[0], chosen.total()
        which = f"{count} of your {total} searches" if total > 1 else "Your search"
        yield Text(
            f"{which} chose {most}. For a kernel and size that you searched, trust the search."
        )
