"""The evidence in a search's trials: progress, failures, phases, source and a table of them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tuner.reporting.page.blocks import (
    Bar,
    Bars,
    Block,
    Code,
    Column,
    Data,
    Fold,
    Plot,
    PlotAxis,
    Series,
    Text,
    rounded,
)
from tuner.reporting.review import Review, has_transfers, is_one_piece
from tuner.text import counted, listed, milliseconds, percent
from tuner.trial import (
    CHUNKS,
    ENERGY_J,
    HOST_PHASES,
    MEMORY_IN,
    MEMORY_OUT,
    PLAIN_HOST,
    Status,
    Trial,
    describe,
    energy_front,
    value_order,
)

_MOST_MESSAGES = 5
_LONGEST_MESSAGE = 2000
_CAUSES: dict[Status, str] = {
    "wrong": "gave a wrong result",
    "compile_error": "did not compile",
    "launch_error": "could not be launched",
    "crash": "crashed",
    "timeout": "ran out of time",
    "failed": "failed for a reason that the file does not give",
}
_PHASES = ("upload", "kernel", "download")
_OVERLAPPED = "overlapped chunks"


def progress(review: Review) -> Plot:
    best = np.minimum.accumulate([trial.ms() for trial in review.trials])
    steps = [*np.flatnonzero(best < np.r_[np.inf, best[:-1]]), len(best) - 1]
    points = [[int(at) + 1, rounded(best[at]) or 0] for at in steps if np.isfinite(best[at])]
    caption = "The run-off timed the winner again, so its time can differ from the curve's end."
    x, y = PlotAxis("trials", log=False), PlotAxis("best time so far, ms")
    series = [Series("", points, "steps")]
    return Plot("Search progress", x, y, series, caption if review.run_offs else "")


def time_against_energy(review: Review) -> Iterator[Plot]:
    """From the latest run-off that measured energy."""
    measured = ([trial for trial in own if trial.energy_j] for own in reversed(review.run_offs))
    if len(entrants := next(filter(None, measured), [])) < 2:
        return
    front = energy_front(entrants)
    # A slow baseline would push all others into a corner.
    others = [t for t in entrants if t not in front and t.ms() < 2 * front[-1].ms()]

    def points(own: Sequence[Trial]) -> list[list[float | str]]:
        return [[t.ms(), 1e3 * t.metrics[ENERGY_J], describe(t.config)] for t in own]

    series = [Series("the front", points(front)), Series("others", points(others), "rings")]
    caption = "A config is on the front if no other is both faster and needs less energy."
    x, y = PlotAxis("time, ms"), PlotAxis("energy of a call, mJ")
    yield Plot("Time against energy", x, y, [each for each in series if each.points], caption)


def causes(trials: Sequence[Trial]) -> str:
    """As in "3 did not compile and 1 crashed". Empty if no trial failed."""
    counts = Counter(trial.status for trial in trials if not trial.right).most_common()
    return listed(f"{count:,} {_CAUSES[status]}" for status, count in counts) if counts else ""


def failures(trials: Sequence[Trial], is_open: bool = False) -> Iterator[Fold]:
    by_cause: dict[Status, list[Trial]] = {}
    for trial in trials:
        if not trial.right:
            by_cause.setdefault(trial.status, []).append(trial)
    if not by_cause:
        return
    ranked = sorted(by_cause.items(), key=lambda pair: -len(pair[1]))
    bars = [Bar(status, {"trials": len(own)}, f"{len(own):,}") for status, own in ranked]
    blocks: list[Block] = [Bars("Failed trials by cause", bars)]
    for status, own in ranked:
        blocks += _messages(status, own)
    yield Fold("Failed configs", blocks, causes(trials), is_open=is_open)


def _messages(status: Status, trials: Sequence[Trial]) -> Iterator[Block]:
    alike: dict[str, list[Trial]] = {}
    for trial in trials:
        # Messages that differ only in their numbers have one cause.
        alike.setdefault(re.sub(r"-?\d[\d.,e+-]*", "0", trial.message), []).append(trial)
    groups = sorted(alike.values(), key=lambda group: -len(group))
    for first, *rest in groups[:_MOST_MESSAGES]:
        count = counted(len(rest) + 1, "config")
        yield Text(f"{count} {_CAUSES[status]}, such as {describe(first.config)}")
        if first.message:
            yield Code(first.message[:_LONGEST_MESSAGE], wraps=True)
    if others := groups[_MOST_MESSAGES:]:
        yield Text(
            f"{sum(map(len, others)):,} more {_CAUSES[status]}, with other messages.", "aside"
        )


def launches(review: Review) -> Iterator[Fold]:
    """The winner's kernels, the slowest first. Each has the baseline's time below it."""
    winner, baseline = review.against_baseline() or (review.winner, review.winner)
    times = winner.launch_ms
    if not times:
        return
    before = baseline.launch_ms if baseline.config != winner.config else {}
    kernels, total = sorted(times, key=times.__getitem__, reverse=True), sum(times.values())
    bars = []
    for kernel in kernels:
        text = f"{milliseconds(times[kernel])}, {percent(times[kernel] / total)}"
        bars.append(Bar(kernel, {"winner": times[kernel]}, text))
        if kernel in before:
            ms = before[kernel]
            bars.append(Bar(kernel, {"baseline": ms}, milliseconds(ms), "baseline"))
    caption = "Summed over all repetitions, without the gaps between launches."
    legend = ["winner", "baseline"] if before else []
    gist = f"{kernels[0]} takes {percent(times[kernels[0]] / total)}"
    yield Fold("Time by launch", [Bars("The time of each kernel", bars, caption, legend)], gist)


def phases(review: Review) -> Iterator[Fold]:
    """Each bar is a call that really ran: the fastest one with some strategy."""
    sides = [side for side in HOST_PHASES if side in review.winner.config]
    alike = [trial for trial in review.trials if trial.config.keys() >= {*sides}]
    calls = sorted(filter(has_transfers, alike), key=Trial.ms)
    # Going backwards leaves the fastest call of each strategy.
    fastest = {(side, str(trial.config[side])): trial for trial in calls[::-1] for side in sides}
    if not fastest:
        return
    shown = sorted({id(trial): trial for trial in fastest.values()}.values(), key=Trial.ms)
    tried = {(side, str(trial.config[side])) for trial in alike for side in sides}
    device = review.search.device.as_device(review.search.driver)
    offered = {(side, name) for side in sides for name in (device.memory if device else ())}
    gaps = {
        "Tried, with no time for a whole call": tried - {*fastest},
        "Not tried": offered - tried,
    }
    notes = [f"{why}: {_sides(own)}." for why, own in gaps.items() if own]
    caption = " ".join(
        ["For each strategy, the fastest trial that used it. Their kernels may differ.", *notes]
    )
    legend = list(_PHASES)
    if not all(map(is_one_piece, shown)):
        legend.append(_OVERLAPPED)
    bars = Bars(
        "One strategy for both, or inputs → outputs",
        [_call(trial, sides) for trial in shown],
        caption,
        legend,
    )
    yield Fold("Time by phase for each memory strategy", [bars])


def _sides(strategies: set[tuple[str, str]]) -> str:
    ins = {name for side, name in strategies if side == MEMORY_IN}
    outs = {name for side, name in strategies if side == MEMORY_OUT}
    parts = {"": ins & outs, " for inputs": ins - outs, " for outputs": outs - ins}
    return "; ".join(", ".join(sorted(names)) + which for which, names in parts.items() if names)


def _call(trial: Trial, sides: Sequence[str]) -> Bar:
    label = " → ".join(dict.fromkeys(str(trial.config[side]) for side in sides))
    if not is_one_piece(trial):
        chunks = f"{trial.config[CHUNKS]} chunks"
        return Bar(label, {_OVERLAPPED: trial.ms()}, milliseconds(trial.ms()), chunks)
    # The phases are medians, which need not add up to the median of the call.
    times = {phase: trial.ms(f"{phase}_ms") for phase in _PHASES}
    scale = trial.ms() / sum(times.values())
    return Bar(label, {phase: ms * scale for phase, ms in times.items()}, milliseconds(trial.ms()))


def source(title: str, review: Review, trial: Trial) -> Fold:
    if text := review.source(trial):
        return Fold(title, [Code(text)])
    reason = "The space has changed since this search."
    if review.space is None:
        reason = "The database holds no code. To see it, name the space's file with --space."
    return Fold(title, [Text(reason)], "not at hand")


def _thinned(trials: Sequence[Trial], most: int) -> list[int]:
    """The indices of at most so many trials: the fastest, and the others evenly spread."""
    if len(trials) <= most:
        return [*range(len(trials))]
    ranked = np.argsort([trial.ms() for trial in trials], kind="stable")
    others = np.sort(ranked[most // 2 :])
    spread = others[np.linspace(0, len(others) - 1, most - most // 2).astype(int)]
    return sorted(map(int, [*ranked[: most // 2], *spread]))


def table(
    anchor: str, trials: Sequence[Trial], names: Sequence[str], winner: Trial | None, most: int
) -> Iterator[Block]:
    kept = _thinned(trials, most)
    shown = [trials[at] for at in kept]
    has_phases = any(map(has_transfers, shown))
    statuses = sorted({trial.status for trial in shown})
    columns = [Column("trial"), Column("status", statuses), Column("time, ms")]
    if has_phases:
        columns += [Column(f"{phase}, ms") for phase in _PHASES]
    rows: list[list[float | None]] = []
    for at, trial in zip(kept, shown, strict=True):
        times = [trial.time_ms]
        if has_phases:
            # A call in chunks has no phases of its own, because they overlap.
            times += [getattr(trial, f"{x}_ms") if is_one_piece(trial) else None for x in _PHASES]
        rows.append([at + 1, statuses.index(trial.status), *map(rounded, times)])
    for name in names:
        values = [trial.config.get(name, "") for trial in shown]
        # True equals 1, so the text is the key.
        levels = {str(x): None for x in sorted(values, key=value_order)}
        places = {text: place for place, text in enumerate(levels)}
        against = "kernel, ms" if has_phases and name not in PLAIN_HOST else "time, ms"
        plotted = [column.name for column in columns].index(against) if len(levels) > 1 else None
        columns.append(Column(name, list(levels), plotted))
        for row, value in zip(rows, values, strict=True):
            row.append(places[str(value)])
    won = (at for at, trial in enumerate(shown) if winner and trial.config == winner.config)
    marked = min(won, key=lambda at: shown[at].ms(), default=None)
    if len(shown) < len(trials):
        half = f"the fastest {most // 2:,}, and others at even steps"
        yield Text(f"This shows {len(shown):,} of {len(trials):,} trials: {half}.", "aside")
    yield Data(anchor, columns, rows, marked, order=2)
