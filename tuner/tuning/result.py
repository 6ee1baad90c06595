"""What a search returns, and its summary in words."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.formats.data_frame import TrialRow, data_frame
from tuner.hardware.device import Device
from tuner.objective import Objective, figure, in_words, is_resident
from tuner.probing.figures import Roofline
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.terms import glossary
from tuner.text import (
    Detail,
    blocks_html,
    counted,
    figures,
    joules,
    labelled,
    labelled_table,
    milliseconds,
    number,
    printable,
    times,
    wrapped,
)
from tuner.trial import (
    ENERGY_J,
    LEAST_ROUNDS,
    NOISE,
    SHARE,
    WATTS,
    Config,
    Status,
    Trial,
    beats,
    describe,
    describe_transfers,
    energy_front,
    kernel_part,
)
from tuner.tuning.failures import failures_by_cause, may_have_left_its_buffers, shapes_and_grids
from tuner.tuning.usage import Usage

if TYPE_CHECKING:
    import optuna
    import pandas

Rows = list[tuple[str, str]]

_LABEL_WIDTH = 11
_STAGES = ("preparing", "trials", "run-off", "fitting")
_ACTIVITIES = ("starting", "compiling", "verifying", "timing")


@dataclass(frozen=True, repr=False, kw_only=True)
class Result:
    """What a search found. Print it for a summary, or print `details()` for all of it.

    Attributes:
        space: The `Space` that was searched.
        device: The `Device` that it ran on.
        size: The size, with `dims` and `dtype`.
        objective: Such as `"call"`, `"energy"`, or `"call:NAME"` for a metric.
        best: The winner's `Trial` from the run-off.
        baseline: The baseline's `Trial` from the run-off.
        default: The `Trial` of the space's default config, if it has one and that was tried.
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
    default: Trial | None = None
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
        return summary(self, block=_html_block)

    def details(self) -> str:
        """Returns the summary with all figures and notes, as `cltune search --verbose` shows it."""
        return summary(self, verbose=True)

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


def usage(result: Result) -> Usage:
    devices = [part.device for part in result.parts or [result]]
    return Usage(result.space, result.size, devices, result.objective, result.db, bool(result.rule))


def summary(
    result: Result, verbose: bool = False, block: Callable[[str, Rows, Rows], str] | None = None
) -> str:
    """`block` lays out a title, its rows and its rows of code. By default, for a terminal."""
    block = block or _block
    size = f"{result.rule.sizes} {result.size.dtype}" if result.rule else result.size
    if result.parts:
        where = f"shared between {' and '.join(device_names(result.parts).values())}"
        rows = _share_rows(result, verbose)
    else:
        where = f"on {result.device}"
        rows = _rule_rows(result, result.rule) if result.rule else _winner_rows(result)
        rows += [("Tried", _tried(result)), *(_detail_rows(result) if verbose else ())]
    rows += warning_rows(result)
    if verbose:
        rows += [("Note", note) for note in result.notes if isinstance(note, Detail)]
    rows = [(label, text) for label, text in rows if text]
    if terms := glossary(" ".join(map(" ".join, rows))):
        rows.append(("Terms", terms))
    whole = block(f"{result.space.name}, {size}, {where}", rows, usage(result).rows())
    parts = {part.device.model: part for part in result.parts}.values()
    return "\n\n".join([whole, *(summary(part, verbose, block) for part in parts)])


def _block(title: str, rows: Rows, code: Rows) -> str:
    # Code is not wrapped, so that it can be copied.
    lines = (label.ljust(_LABEL_WIDTH) + printable(text) for label, text in code)
    return "\n".join([wrapped(title), "", labelled(rows, label_width=_LABEL_WIDTH), "", *lines])


def _html_block(title: str, rows: Rows, code: Rows) -> str:
    return blocks_html([labelled_table(title, [*rows, *code])])


def warning_rows(result: Result) -> Rows:
    """What every summary shows, however short it is."""
    rows = [("Failed", sentence) for sentence in failures_by_cause(result.trials)]
    if may_have_left_its_buffers(result.baseline):
        problem = Problem(result.space, result.size, result.device, result.objective)
        words = [*result.baseline.message.split(), *shapes_and_grids(problem)]
        rows.append(("Untuned", " ".join(words)))
    notes = (note for note in result.notes if not isinstance(note, Detail))
    return rows + [("Note", " ".join(note.split())) for note in notes]


def _share_rows(result: Result, verbose: bool) -> Rows:
    best, alone, direct = result.best, result.baseline, result.direct
    share = float(best.config[SHARE])
    gain = f", {_against(best, alone, 'the faster device alone')}"
    rows = [
        (
            "Speed",
            milliseconds(best.ms()) + (gain if 0 < share < 1 else ". Sharing gains nothing."),
        ),
        ("Winner", f"{share:.0%} of a call on the first device, {1 - share:.0%} on the second"),
    ]
    if not verbose:
        return rows
    tried = sorted((float(trial.config[SHARE]), trial.ms()) for trial in result.trials)
    on_direct = f"{milliseconds(direct.ms())}, with {describe(direct.config)}" if direct else ""
    return [
        *rows,
        ("Interval", _interval(best)),
        ("Tried", ", ".join(f"{x:.0%}: {milliseconds(ms)}" for x, ms in tried)),
        ("Arrays", f"On arrays from tuned.empty(): {on_direct}"),
        ("Spent", f"{result.seconds['total']:.1f} s, with both devices' searches"),
    ]


def _winner_rows(result: Result) -> Rows:
    best = result.best
    speed = [("Speed", _speed(result)), ("", _against_the_default(result))]
    metrics = {name: x for name, x in best.metrics.items() if name not in (ENERGY_J, WATTS)}
    others = [("Metrics", figures(metrics)), ("Energy", _energy(result))]
    return [
        *(others + speed if figure(result.objective) else speed + others),
        ("Winner", winner(result)),
        ("Transfers", describe_transfers(best.config)),
        ("Timed", _timed(result)),
    ]


def _detail_rows(result: Result) -> Rows:
    best, seconds = result.best, result.seconds
    rows = []
    if not result.rule:
        rows = [
            ("Interval", _interval(best)),
            ("Baseline", _in_words(result.baseline.config, result.space)),
            *_front_rows(result),
            ("Worth", _worth(result)),
            ("Phases", _phases(best) if not is_resident(result.objective) else ""),
            *_launch_rows(result),
            ("Kernel", _rates(result)),
            ("Limit", _roofline(result)),
            ("Run-off", _ties(result)),
            ("Arrays", _direct(result) if result.objective == "call" else ""),
        ]
    counts = ", ".join(f"{count} {status}" for status, count in result.counts.items())
    if "slow" in result.counts:
        counts += " (slow: right, but too slow to be timed in full)"
    spread = f" on {result.instances} devices" if result.instances > 1 else ""
    return [
        *rows,
        ("Trials", counts),
        ("Spent", f"{seconds['total']:.1f} s: " + _spent(result, _STAGES)),
        ("Workers", f"{result.workers}{spread}, in all: " + _spent(result, _ACTIVITIES)),
        ("Sampler", f"{seconds.get('proposing', 0):.1f} s to choose the next configs"),
    ]


def _launch_rows(result: Result) -> Rows:
    """A row for each of the winner's kernels, the slowest first."""
    after, before = result.best.launch_ms, result.baseline.launch_ms
    rows: Rows = []
    for kernel in sorted(after, key=after.__getitem__, reverse=True):
        share = after[kernel] / sum(after.values())
        text = f"{kernel} {milliseconds(after[kernel])} ({share:.0%})"
        if kernel in before and result.baseline.config != result.best.config:
            text += f", against {milliseconds(before[kernel])} in the baseline"
        rows.append(("" if rows else "Launches", text))
    return rows


def _energy(result: Result) -> str:
    best, baseline = result.best, result.baseline
    if not (best.energy_j and best.bursts_j):
        return ""
    energy = f"{joules(best.energy_j)} a call at {_watts(best)}"
    if baseline.energy_j:
        energy += f". The untuned kernel takes {joules(baseline.energy_j)}."
    return energy


def _front_rows(result: Result) -> Rows:
    best, front = result.best, result.front
    if not (best.energy_j and best.bursts_j):
        return []
    spread = f"{joules(min(best.bursts_j))} to {joules(max(best.bursts_j))} a call"
    rows = [
        ("Bursts", f"{spread}, in {counted(len(best.bursts_j), 'burst')} of calls"),
        ("Fastest", _against_the_fastest(best, front[0])),
    ]
    for at, trial in enumerate(front if len(front) > 1 else ()):
        changes = {name: x for name, x in trial.config.items() if best.config[name] != x}
        point = f"{milliseconds(trial.ms())}, {joules(trial.metrics[ENERGY_J])}, {_watts(trial)}"
        which = f"with {describe(changes)}" if changes else "the winner"
        rows.append(("" if at else "Trade-off", f"{point}: {which}"))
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


def winner(result: Result) -> str:
    return _in_words(result.best.config, result.space)


def _in_words(config: Config, space: BaseSpace) -> str:
    """A config's kernel part. Of the many rewrites, only those that are on are named."""
    rewrites = space.rewriter.params if space.rewriter else {}
    own = {name: x for name, x in kernel_part(config).items() if name not in rewrites}
    on = {name: x for name, x in config.items() if name in rewrites and x != rewrites[name][0]}
    parts = [describe(own), f"the kernel rewritten with {describe(on)}" if on else ""]
    return ", and ".join(filter(None, parts)) or "the kernel as written"


def _worth(result: Result) -> str:
    measured = {name: ratio for name, ratio in result.worth.items() if ratio}
    ranked = sorted(measured, key=measured.__getitem__, reverse=True)
    sentences = []
    if ranked:
        gains = ", ".join(f"{name} {measured[name]:.2f}x" for name in ranked)
        sentences.append(f"{gains}: the kernel's speed with each rewrite, over that without it.")
    if needed := [name for name in result.worth if name not in measured]:
        sentences.append(f"The gain of {', '.join(needed)} could not be measured alone.")
    return " ".join(sentences)


def _direct(result: Result) -> str:
    direct, gain = result.direct, result.direct_gain
    if not (direct and gain):
        return "Arrays from tuned.empty() were not timed." if result.finalists else ""
    if gain == 1:
        return "Arrays from tuned.empty() gain nothing here."
    return (
        f"Arrays from tuned.empty() make the call {times(gain)} as fast: "
        f"{milliseconds(direct.ms())} against {milliseconds(direct.ms() * gain)} in the same "
        f"rounds, with {describe_transfers(direct.config)}"
    )


def _rule_rows(result: Result, rule: Rule) -> Rows:
    # A range search times the baseline only if the space has no default config.
    speeds = [f"At {result.size.spelt}: {_speed(result)}"] if result.baseline.right else []
    lines = [*rule.lines()]
    if lines == ["config 1"]:
        lines = ["config 1 at every size"]
    if any("default" in line for line in lines):
        lines.append("The default is the config that a size gets without any search.")
    return [
        *_under("Speed", [*speeds, _held_out(result, rule)]),
        *_under("Winners", lines),
        *_config_rows(rule.configs, result.space),
        ("Timed", in_words(result.objective)),
    ]


def _under(label: str, lines: Sequence[str]) -> Rows:
    return [("" if at else label, line) for at, line in enumerate(lines)]


def _config_rows(configs: Sequence[Config], space: BaseSpace) -> Rows:
    """What several configs share is said once. Rewrites are short enough without that."""
    shared: Config = {}
    if len(configs) > 1 and not space.rewriter:
        shared = {n: x for n, x in configs[0].items() if all(c.get(n) == x for c in configs)}
    labelled_configs = [
        (f"Config {at}", {name: x for name, x in config.items() if name not in shared})
        for at, config in enumerate(configs, 1)
    ]
    rows = []
    for label, config in [*labelled_configs, ("In all", shared)]:
        kernel = _in_words(config, space) if kernel_part(config) else ""
        rows.append((label, "; ".join(filter(None, [kernel, describe_transfers(config)]))))
    return rows


def _held_out(result: Result, rule: Rule) -> str:
    if rule.share is None:
        return "Too few sizes were measured to say how well the winners suit other sizes."
    worst = min(result.held_out, key=result.held_out.__getitem__)
    return (
        f"At a size that was not measured, expect the winners to be {rule.share:.0%} as fast as "
        f"a kernel that is tuned for just that size. The worst of "
        f"{counted(len(result.held_out), 'test')} gave {result.held_out[worst]:.0%} ({worst})."
    )


def device_names(searches: Sequence[Result]) -> dict[Device, str]:
    """Adds the driver if the same device name also appears with another driver."""
    devices = [result.device for result in searches]
    twice = {
        d.name for d in devices if any(x.name == d.name and x.model != d.model for x in devices)
    }
    return {d: f"{d.name}, {d.driver}" if d.name in twice else d.name for d in devices}


def _interval(trial: Trial) -> str:
    if trial.interval_ms is None:
        return ""
    low, high = map(milliseconds, trial.interval_ms)
    return f"The winner takes {low.removesuffix(' ms')} to {high}, with 95% confidence."


def _speed(result: Result) -> str:
    best, baseline = result.best, result.baseline
    time, untuned = milliseconds(best.ms()), milliseconds(baseline.ms())
    if not baseline.right:
        return f"{time}. The untuned kernel failed ({baseline.status})."
    if best.config == baseline.config and len(result.trials) + result.resumed <= 1:
        return f"{time}. Only the untuned kernel was timed."
    if best.config == baseline.config:
        return f"{time}. Nothing beat the untuned kernel by more than noise."
    is_behind = best.ms() > baseline.ms() and baseline not in result.ties
    if is_behind and not (result.rule or figure(result.objective)):
        return f"{time}. Nothing beat the untuned kernel ({untuned}), which this run left out."
    return f"{time}, {_against(best, baseline, 'the untuned kernel')}"


def _against_the_default(result: Result) -> str:
    best, default = result.best, result.default
    if not (default and default.right) or default.config == result.baseline.config:
        return ""
    meaning = "cltune's guess for a device without results"
    if best.config == default.config:
        return f"The winner is the default config, {meaning}."
    return f"The winner is {_against(best, default, 'the default config')}, {meaning}."


def _against(best: Trial, other: Trial, name: str) -> str:
    named = f"{name} ({milliseconds(other.ms())})"
    return (
        f"{gain} than {named}" if (gain := sure_gain(best, other)) else f"within noise of {named}"
    )


def sure_gain(best: Trial, other: Trial) -> str:
    """Such as "28x faster". It is empty if the difference may be noise."""
    for first, second, word in ((best, other, "faster"), (other, best, "slower")):
        ratio = second.ms() / first.ms()
        in_turns = first.interval_ms and second.interval_ms
        if beats(first, second) if in_turns else ratio > NOISE:
            return f"{times(ratio)} {word}"
    return ""


def _timed(result: Result) -> str:
    sentences = [in_words(result.objective)]
    if not is_resident(result.objective):
        sentences.append(f"The kernel takes {milliseconds(result.best.ms('kernel_ms'))} of that")
    if result.finalists:
        # This tells why the time differs from the best one in the progress line.
        sentences.append("The best configs were timed again after the search, for a fair result")
    return ". ".join(sentences) + "."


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
    text = (
        f"The kernel reaches {share:.0%} of the limit that {roof.limit} sets, which the probe "
        f"measured as {roof.rate:,.0f} {unit}."
    )
    if not result.flops:
        text += " The space states no flops, so arithmetic may set a lower limit."
    if share > 1 and roof.limit == "memory":
        text += " Caches and streaming stores can exceed it."
    return text


def _ties(result: Result) -> str:
    if not result.finalists:
        return ""
    others, rounds = len(result.finalists) - 1, len(result.best.samples)
    if figure(result.objective):
        rounds = len(result.best.bursts_j) or rounds
    field = f"{others + 1} configs"
    if not others:
        return "No other config took part."
    if result.ties:
        tied = len(result.ties) + 1
        return f"the best {tied} of {field} cannot be told apart in {counted(rounds, 'round')}"
    best = "best" if figure(result.objective) else "fastest"
    if rounds < LEAST_ROUNDS and figure(result.objective):
        return f"the best of {field} in {counted(rounds, 'round')}, which is too few to be sure"
    return f"clearly the {best} of {field} in {counted(rounds, 'round')}"


def _tried(result: Result) -> str:
    count = len(result.trials)
    text = f"{counted(count, 'config')} (parameter settings)"
    text += f" in {result.seconds['total']:.0f} s"
    if result.resumed:
        text += f", after {result.resumed:,} in earlier searches"
    if count and all(trial.right for trial in [*result.trials, *result.finalists]):
        text += ". None failed."
    return text


def _spent(result: Result, names: Sequence[str]) -> str:
    return ", ".join(
        f"{name} {result.seconds[name]:.1f} s" for name in names if name in result.seconds
    )
