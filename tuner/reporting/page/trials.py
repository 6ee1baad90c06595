"""The evidence in a search's trials: progress, phases, source and a table of them."""

from collections.abc import Iterator, Sequence

from tuner.reporting.page import failures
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
from tuner.reporting.page.survey import Survey
from tuner.reporting.review import Review, has_transfers, is_one_piece
from tuner.text import counted, milliseconds, percent
from tuner.trial import (
    CHUNKS,
    ENERGY_J,
    HOST_PHASES,
    MEMORY_IN,
    MEMORY_OUT,
    PLAIN_HOST,
    Trial,
    describe,
    energy_front,
    value_order,
)

_PHASES = ("upload", "kernel", "download")
_OVERLAPPED = "overlapped chunks"
# A longer search makes most of its gains in what would be the first few pixels of a linear axis.
_LONG_SEARCH = 300


def progress(review: Review, survey: Survey) -> Plot:
    steps = [*survey.steps, (survey.count, survey.steps[-1][1])]
    series = [Series("", [[place, rounded(ms) or 0] for place, ms in steps], "steps")]
    caption = "The run-off timed the winner again, so its time can differ from the curve's end."
    x, y = PlotAxis("trials", log=survey.count > _LONG_SEARCH), PlotAxis("best time so far, ms")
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


def launches(review: Review) -> Iterator[Fold]:
    """The winner's kernels, the slowest first. Each has its untuned time below it."""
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
            bars.append(Bar(kernel, {"untuned": ms}, milliseconds(ms), "untuned"))
    caption = "Summed over all repetitions, without the gaps between launches."
    legend = ["winner", "untuned"] if before else []
    gist = f"{kernels[0]} takes {percent(times[kernels[0]] / total)}"
    yield Fold("Time by launch", [Bars("The time of each kernel", bars, caption, legend)], gist)


def phases(review: Review, survey: Survey) -> Iterator[Fold]:
    """Each bar is a call that really ran: the fastest one with some strategy."""
    sides = [side for side in HOST_PHASES if side in review.winner.config]
    fastest = {key: x for key, x in survey.calls.items() if sides and x.config.keys() >= {*sides}}
    if not fastest:
        return
    shown = sorted({id(trial): trial for trial in fastest.values()}.values(), key=Trial.ms)
    tried = {(side, str(name)) for side in sides for name in survey.tried(side)}
    device = review.search.device.as_device(review.search.driver)
    offered = {(side, name) for side in sides for name in (device.memory if device else ())}
    gaps = {
        "Tried, with no time for a whole call": tried - {*fastest},
        "Not tried": offered - tried,
    }
    notes = [f"{why}: {_sides(own)}." for why, own in gaps.items() if own]
    meaning = (
        "For each strategy, the fastest trial that used it. These are single trials whose kernels "
        "may differ, so their order does not rank the strategies."
    )
    caption = " ".join([meaning, *notes])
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
    if found := review.source(trial):
        options = [Text(f"Compiled with: {found.options}", "aside")] if found.options else []
        return Fold(title, [*options, Code(found.text)])
    reason = "The kernel's source has changed since this search."
    if review.space is None:
        reason = (
            "No source is stored with results from a results file, or from cltune 0.2 or earlier. "
            "Give --space the file that defines the kernel, or search it again."
        )
    return Fold(title, [Text(reason)], "not at hand")


def table(survey: Survey, names: Sequence[str], winner: Trial | None) -> Fold:
    numbered, fair = survey.shown()
    shown = [trial for _, trial in numbered]
    has_phases = any(map(has_transfers, shown))
    statuses = sorted({trial.status for trial in shown})
    columns = [Column("trial"), Column("status", statuses), Column("time, ms")]
    if has_phases:
        columns += [Column(f"{phase}, ms") for phase in _PHASES]
    rows: list[list[float | None]] = []
    for place, trial in numbered:
        times = [trial.time_ms]
        if has_phases:
            # A call in chunks has no phases of its own, because they overlap.
            times += [getattr(trial, f"{x}_ms") if is_one_piece(trial) else None for x in _PHASES]
        rows.append([place, statuses.index(trial.status), *map(rounded, times)])
    for name in names:
        values = [trial.config.get(name, "") for trial in shown]
        # True equals 1, so the text is the key.
        distinct = {str(x): x for x in values}
        levels = [*map(str, sorted(distinct.values(), key=value_order))]
        places = {text: place for place, text in enumerate(levels)}
        against = "kernel, ms" if has_phases and name not in PLAIN_HOST else "time, ms"
        plotted = [column.name for column in columns].index(against) if len(levels) > 1 else None
        columns.append(Column(name, levels, plotted))
        for row, value in zip(rows, values, strict=True):
            row.append(places[str(value)])
    notes: dict[str, int] = {}
    for row, trial in zip(rows, shown, strict=True):
        if not trial.right:
            row.append(notes.setdefault(failures.note(trial), len(notes)))
    won = (at for at, trial in enumerate(shown) if winner and trial.config == winner.config)
    marked = min(won, key=lambda at: shown[at].ms(), default=None)
    blocks: list[Block] = [Data(columns, rows, marked, order=2, notes=list(notes), fair=fair)]
    if len(shown) < survey.count:
        thinned = (
            f"This shows {len(shown):,} of {survey.count:,} trials: the fastest, and samples of "
            "the failed ones and of all. cltune export --format csv writes every trial."
        )
        blocks.insert(0, Text(thinned, "aside"))
    return Fold("Trials", blocks, counted(survey.count, "trial"))
