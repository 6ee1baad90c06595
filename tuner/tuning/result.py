"""What a search returns, and its summary in words."""

import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.formats.data_frame import TrialRow, data_frame
from tuner.hardware.device import Device
from tuner.objective import Objective, figure, is_resident
from tuner.probing.figures import Roofline
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.space.size import Named, Size
from tuner.space.space import BaseSpace
from tuner.text import blocks_html, counted, figures, joules, labelled_table, milliseconds, number
from tuner.trial import (
    ENERGY_J,
    LEAST_ROUNDS,
    SHARE,
    WATTS,
    Status,
    Trial,
    beats,
    describe,
    energy_front,
    host_part,
)
from tuner.tuning.failures import may_have_left_its_buffers, most_common_failure, shapes_and_grids

if TYPE_CHECKING:
    import optuna
    import pandas

_LABEL_WIDTH = 10
_STAGES = ("preparing", "trials", "run-off", "fitting")
_ACTIVITIES = ("starting", "compiling", "verifying", "timing")


@dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """What a search found. Print it for a summary.

    Attributes:
        space: The `Space` that was searched.
        device: The `Device` that it ran on.
        size: The size, with `dims` and `dtype`.
        objective: Such as `"call"`, `"energy"`, or `"call:NAME"` for a metric.
        best: The winner's `Trial` from the run-off.
        baseline: The baseline's `Trial` from the run-off.
        ties: The run-off's trials that cannot be told apart from `best`.
        finalists: All of the run-off's trials.
        front: With energy: the finalists that no other beats in both time and energy.
        trials: The trials that this run added.
        counts: The number of those trials, by status.
        resumed: The number of stored trials that this run went on from.
        study: The `optuna.Study`, for Optuna's plots. Phases and status are user attributes.
        flops: The floating-point operations in one call, if the space states them.
        traffic: The bytes that one call moves.
        seconds: The time that each stage of the search took.
        roofline: On a probed device: `least_ms`, the `limit` that sets it, and that limit's `rate`.
        workers: The number of worker processes.
        instances: The number of identical devices that shared the search.
        notes: Remarks, as a list of sentences.
        db: The database file, or `None` for the default one.
        rule: After a range search, its `Rule`. `size` and `best` then show one size of the range.
        held_out: For each searched size of a range, the share that a rule fitted without it got.
        worth: The winner's speed-up from each of its rewrites. `None` if another one needs it.
        direct: Under `call`, the `Trial` of the best strategies for arrays from `Tuned.empty`.
        direct_gain: Their speed over the winner's on ordinary arrays, or 1 if there is no gain.
        parts: After a search on two devices, each one's own `Result`. `best` then has the `share`.
    """

    space: BaseSpace
    device: Device
    size: Size
    objective: Objective
    best: Trial
    baseline: Trial
    ties: list[Trial] = field(default_factory=list)
    finalists: list[Trial] = field(default_factory=list)
    trials: list[Trial]
    resumed: int
    study: "optuna.Study"
    flops: float | None
    traffic: float
    seconds: Mapping[str, float]
    roofline: Roofline | None = None
    workers: int
    instances: int
    notes: list[str]
    db: Path | None
    rule: Rule | None = None
    held_out: Mapping[str, float] = field(default_factory=dict)
    worth: Mapping[str, float | None] = field(default_factory=dict)
    direct: Trial | None = None
    direct_gain: float | None = None
    parts: list["Result"] = field(default_factory=list)
    # The size of each trial. Only those of a range search differ from `size`.
    _trial_sizes: Sequence[Size] = ()

    @property
    def counts(self) -> dict[Status, int]:
        return dict(Counter(trial.status for trial in self.trials).most_common())

    @property
    def front(self) -> list[Trial]:
        return energy_front(self.finalists)

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        return summary(self, _html_block)

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns `trials` as a pandas `DataFrame`, with a column for each parameter."""
        return data_frame(trial_rows(self), self.best.config)


def trial_rows(result: Result) -> list[TrialRow]:
    devices = [part.device for part in result.parts or [result]]
    sizes = result._trial_sizes if result.rule else [result.size] * len(result.trials)
    return [
        TrialRow(
            trial,
            space=result.space.name,
            device=" + ".join(device.name for device in devices),
            driver=" + ".join(device.driver for device in devices),
            template=result.space.fingerprint,
            objective=result.objective,
            size=size,
        )
        for trial, size in zip(result.trials, sizes, strict=True)
    ]


def summary(result: Result, block: Callable[..., str] | None = None) -> str:
    """`block` lays out a title and its rows. By default, that is for a terminal."""
    block = block or _block
    if result.parts:
        names = " and ".join(device_names(result.parts).values())
        title = f"{result.space.name}, {result.size}, shared between {names}"
        parts = {part.device.model: part for part in result.parts}.values()
        alone = [summary(part, block) for part in parts]
        return "\n\n".join([*alone, block(title, _share_rows(result), result)])
    seconds, rule = result.seconds, result.rule
    spread = f" on {result.instances} devices" if result.instances > 1 else ""
    rows = [
        *(_rule_rows(result, rule) if rule else _winner_rows(result)),
        ("Trials", _trials(result)),
        ("Failures", _failures(result.trials)),
        ("Baseline", _failed_baseline(result)),
        ("Spent", f"{seconds['total']:.1f} s: " + _spent(result, _STAGES)),
        ("Workers", f"{result.workers}{spread}, in all: " + _spent(result, _ACTIVITIES)),
        ("Sampler", f"{seconds.get('proposing', 0):.1f} s"),
        *(("Note", note) for note in result.notes),
    ]
    size = f"{rule.sizes} {result.size.dtype}" if rule else result.size
    title = f"{result.space.name}, {size}, on {result.device}, objective {result.objective}"
    return block(title, rows, result)


def _block(title: str, rows: Sequence[tuple[str, str]], result: Result) -> str:
    indent = " " * _LABEL_WIDTH
    lines = [
        textwrap.fill(label.ljust(_LABEL_WIDTH) + text, 100, subsequent_indent=indent)
        for label, text in rows
        if text
    ]
    return "\n".join([title, "", *lines, "Use it".ljust(_LABEL_WIDTH) + _usage(result)])


def _html_block(title: str, rows: Sequence[tuple[str, str]], result: Result) -> str:
    filled = [(label, text) for label, text in rows if text]
    return blocks_html([labelled_table(title, [*filled, ("Use it", _usage(result))])])


def _share_rows(result: Result) -> list[tuple[str, str]]:
    best, alone, direct = result.best, result.baseline, result.direct
    share = float(best.config[SHARE])
    gain = f", {alone.ms() / best.ms():.2f}x the faster device's speed ({milliseconds(alone.ms())})"
    tried = sorted((float(trial.config[SHARE]), trial.ms()) for trial in result.trials)
    on_direct = f"{milliseconds(direct.ms())}, with {describe(direct.config)}" if direct else ""
    return [
        (
            "Winner",
            f"share={share:g}: {share:.0%} on the first device, {1 - share:.0%} on the second",
        ),
        ("Time", _time(best) + (gain if 0 < share < 1 else ". Sharing gains nothing here.")),
        ("Tried", ", ".join(f"{x:.0%}={ms:.3g}" for x, ms in tried) + " (share=ms)"),
        ("Arrays", f"On arrays from tuned.empty(): {on_direct}"),
        ("Spent", f"{result.seconds['total']:.1f} s, with both devices' searches"),
        *(("Note", note) for note in result.notes),
    ]


def _winner_rows(result: Result) -> list[tuple[str, str]]:
    best = result.best
    return [
        ("Winner", _winner(result)),
        ("Metrics", figures({n: x for n, x in best.metrics.items() if n not in (ENERGY_J, WATTS)})),
        *_energy_rows(result),
        ("Time", _time(best) + _speed_up(result)),
        ("Worth", _worth(result)),
        ("Phases", _phases(best) if not is_resident(result.objective) else ""),
        *_launch_rows(result),
        ("Kernel", _rates(result)),
        ("Roofline", _roofline(result)),
        ("Run-off", _ties(result)),
        ("Arrays", _direct(result) if result.objective == "call" else ""),
    ]


def _launch_rows(result: Result) -> list[tuple[str, str]]:
    """A row for each of the winner's kernels, the slowest first."""
    times, before = result.best.launch_ms, result.baseline.launch_ms
    rows: list[tuple[str, str]] = []
    for kernel in sorted(times, key=times.__getitem__, reverse=True):
        share = times[kernel] / sum(times.values())
        text = f"{kernel} {milliseconds(times[kernel])} ({share:.0%})"
        if kernel in before and result.baseline.config != result.best.config:
            text += f", against {milliseconds(before[kernel])} in the baseline"
        rows.append(("" if rows else "Launches", text))
    return rows


def _energy_rows(result: Result) -> list[tuple[str, str]]:
    best, baseline, front = result.best, result.baseline, result.front
    if not (best.energy_j and best.bursts_j):
        return []
    spread = f"{joules(min(best.bursts_j))} to {joules(max(best.bursts_j))}"
    bursts = f"{spread} in {len(best.bursts_j)} bursts" if len(best.bursts_j) > 1 else "one burst"
    energy = f"{joules(best.energy_j)} a call at {_watts(best)} ({bursts})"
    if baseline.energy_j:
        energy += f". The baseline takes {joules(baseline.energy_j)}."
    rows = [("Energy", energy), ("Fastest", _against_the_fastest(best, front[0]))]
    for at, trial in enumerate(front if len(front) > 1 else ()):
        changes = {name: x for name, x in trial.config.items() if best.config[name] != x}
        point = f"{milliseconds(trial.ms())}, {joules(trial.metrics[ENERGY_J])}, {_watts(trial)}"
        which = f"with {describe(changes)}" if changes else "the winner"
        rows.append(("" if at else "Front", f"{point}: {which}"))
    return rows


def _watts(trial: Trial) -> str:
    return f"{number(trial.metrics[WATTS])} W"


def _against_the_fastest(best: Trial, fastest: Trial) -> str:
    if fastest.config == best.config:
        return "The winner is also the fastest config of the run-off."
    time, energy = 1 - fastest.ms() / best.ms(), fastest.metrics[ENERGY_J] / best.metrics[ENERGY_J]
    return (
        f"The fastest config takes {time:.1%} less time than the winner, and "
        f"{abs(energy - 1):.1%} {'more' if energy > 1 else 'less'} energy."
    )


def _winner(result: Result) -> str:
    """The winner's config. Of the many rewrites, only those that are on are named."""
    config, rewriter = result.best.config, result.space.rewriter
    off = {name: values[0] for name, values in rewriter.params.items()} if rewriter else {}
    shown = {name: x for name, x in config.items() if name not in off or x != off[name]}
    return describe(shown) or "the kernel as written"


def _worth(result: Result) -> str:
    measured = {name: ratio for name, ratio in result.worth.items() if ratio}
    ranked = sorted(measured, key=measured.__getitem__, reverse=True)
    sentences = []
    if ranked:
        gains = ", ".join(f"{name} {measured[name]:.2f}x" for name in ranked)
        sentences.append(f"{gains}: the kernel's speed with each rewrite, over that without it.")
    if needed := [name for name in result.worth if name not in measured]:
        sentences.append(f"The winner cannot run without {', '.join(needed)}.")
    return " ".join(sentences)


def _direct(result: Result) -> str:
    direct, gain = result.direct, result.direct_gain
    if not (direct and gain):
        return "Arrays from tuned.empty() were not timed." if result.finalists else ""
    if gain == 1:
        return "Arrays from tuned.empty() gain nothing here."
    return (
        f"Arrays from tuned.empty() make the call {gain:.2f}x as fast: "
        f"{milliseconds(direct.ms())} against {milliseconds(direct.ms() * gain)} in the same "
        f"rounds, with {describe(host_part(direct.config))}"
    )


def _rule_rows(result: Result, rule: Rule) -> list[tuple[str, str]]:
    first, *others = rule.configs
    shared = {n: v for n, v in first.items() if others and all(c.get(n) == v for c in others)}
    own = ({n: v for n, v in config.items() if n not in shared} for config in rule.configs)
    return [
        *(("" if at else "Rule", line) for at, line in enumerate(rule.lines())),
        *((f"Config {at}", describe(config)) for at, config in enumerate(own, 1)),
        ("In all", describe(shared)),
        ("Speed", _held_out(result, rule)),
    ]


def _held_out(result: Result, rule: Rule) -> str:
    if rule.share is None:
        return "not known for other sizes, because too few were measured to hold one out"
    worst = min(result.held_out, key=result.held_out.__getitem__)
    return (
        f"{rule.share:.0%} of each size's own best, on {len(result.held_out)} sizes that were each "
        f"held out of the fit. The worst is {result.held_out[worst]:.0%}, at {worst}."
    )


def device_names(searches: Sequence[Result]) -> dict[Device, str]:
    """Adds the driver if the same device name also appears with another driver."""
    devices = [result.device for result in searches]
    twice = {
        d.name for d in devices if any(x.name == d.name and x.model != d.model for x in devices)
    }
    return {d: f"{d.name}, {d.driver}" if d.name in twice else d.name for d in devices}


def _time(trial: Trial) -> str:
    if trial.interval_ms is None:
        return milliseconds(trial.ms())
    low, high = map(milliseconds, trial.interval_ms)
    return f"{milliseconds(trial.ms())} (95% interval {low.removesuffix(' ms')} to {high})"


def _speed_up(result: Result) -> str:
    best, baseline, ties = result.best, result.baseline, result.ties
    if not baseline.right:
        return f". The baseline failed ({baseline.status})."
    ratio = baseline.ms() / best.ms()
    gain = f", {ratio:.2f}x the speed of the baseline ({milliseconds(baseline.ms())})"
    if figure(result.objective):
        return gain
    if best.ms() > baseline.ms() and baseline not in ties:
        return (
            f". Nothing beat the baseline ({milliseconds(baseline.ms())}), which this run left out."
        )
    if not beats(best, baseline):
        return ", the speed of the baseline: nothing beat it"
    return gain


def _phases(trial: Trial) -> str:
    phases = ("upload", "kernel", "download")
    return ", ".join(f"{phase} {milliseconds(trial.ms(phase + '_ms'))}" for phase in phases)


def _rates(result: Result) -> str:
    nanoseconds = result.best.ms("kernel_ms") * 1e6
    work = [(result.flops, "GFLOP/s"), (result.traffic, "GB/s")]
    return ", ".join(f"{amount / nanoseconds:,.1f} {unit}" for amount, unit in work if amount)


def _roofline(result: Result) -> str:
    if not (roof := result.roofline):
        return ""
    share = roof.least_ms / result.best.ms("kernel_ms")
    unit = "GB/s" if roof.limit == "memory" else "GFLOP/s"
    text = f"{share:.0%} of the probed limit, which {roof.limit} sets at {roof.rate:,.0f} {unit}."
    if share > 1 and roof.limit == "memory":
        text += "  Caches and streaming stores can exceed it."
    return text


def _ties(result: Result) -> str:
    if not result.finalists:
        return ""
    others, rounds = len(result.finalists) - 1, len(result.best.samples)
    if figure(result.objective):
        rounds = len(result.best.bursts_j) or rounds
    field = f"{others + 1} entrants"
    if not others:
        return "the only entrant"
    if result.ties:
        tied = len(result.ties) + 1
        return f"the best {tied} of {field} cannot be told apart in {counted(rounds, 'round')}"
    best = "best" if figure(result.objective) else "fastest"
    if rounds < LEAST_ROUNDS and figure(result.objective):
        return f"the best of {field} in {counted(rounds, 'round')}, which is too few to be sure"
    return f"clearly the {best} of {field} in {counted(rounds, 'round')}"


def _trials(result: Result) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in result.counts.items())
    earlier = f"; resumed after {result.resumed} stored" if result.resumed else ""
    return f"{len(result.trials)} new" + (f": {counts}" if counts else "") + earlier


def _failures(trials: Sequence[Trial]) -> str:
    if all(trial.right for trial in trials):
        return ""
    example, count = most_common_failure(trials)
    return f"most common ({count}, {example.status}): {' '.join(example.message.split())}"


def _failed_baseline(result: Result) -> str:
    if not may_have_left_its_buffers(result.baseline):
        return ""
    problem = Problem(result.space, result.size, result.device, result.objective)
    return " ".join([*result.baseline.message.split(), *shapes_and_grids(problem)])


def _spent(result: Result, names: Sequence[str]) -> str:
    return ", ".join(
        f"{name} {result.seconds[name]:.1f} s" for name in names if name in result.seconds
    )


def _usage(result: Result) -> str:
    space = result.space
    arguments = [
        repr(space.origin) if space.origin else "result.space",
        f"device={'+'.join(part.device.selector for part in result.parts or [result])!r}",
    ]
    if result.objective != "call":
        arguments.append(f"objective={result.objective!r}")
    if result.db is not None:
        arguments.append(f"db={str(result.db)!r}")
    scalars = (f"{name}=..." for name, scalar in space.scalars.items() if not scalar.optional)
    read, size = [b.name for b in space.inputs], result.size
    # A call sees the types of its inputs, but must be told the other choices.
    choices = (
        f"{name}={size.spelling(name)!r}"
        for name in size.optional
        if isinstance(size.defaults[name], Named) and name.removesuffix("_dtype") not in read
    )
    inputs = ", ".join([*read, *scalars, *choices])
    return f"tuner.load({', '.join(arguments)})({inputs})"
