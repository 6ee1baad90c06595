"""What `compare` returns, and its tables for the terminal, a notebook and the report."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from rich.table import Table

from tuner.objective import Objective, in_words, is_resident, timed
from tuner.probing.figures import buffers
from tuner.reporting.importance import Importance
from tuner.reporting.review import Cell, KernelSource
from tuner.space.size import Size
from tuner.store import selection
from tuner.text import (
    Block,
    blocks_html,
    blocks_text,
    bullets,
    counted,
    listed,
    number,
    percent,
    printable,
    table,
    wrapped,
)
from tuner.trial import (
    CHUNKS,
    HOST_PHASES,
    PLAIN_HOST,
    STRATEGY_MEANINGS,
    Config,
    describe,
    host_part,
)

_NOTABLE = 0.01
# A winner that took this many times as long, or as short, when it was timed again gets a warning.
_UNSTEADY = 1.25
_HEAD_LINES = textwrap.TextWrapper(10, break_long_words=False, break_on_hyphens=False)
_MOST_CAUSES = 6
# With so many, the short form of a comparison fits on a screen.
_MOST_PARAMETERS = 9
_DIFFERENCES = {
    "size": "other size",
    "dtype": "other type",
    "objective": "other objective",
    "template": "other template",
}
_TIME_LABELS = {
    "call": "whole call, ms",
    "stream": "call in a stream, ms",
    "first-call": "first call, ms",
}
_WINNERS = "The winners: the best config (set of parameter values) that each device's search found"
_ORIGINS = {"own": "yours", "starter": "shipped with cltune", "imported": "another tuner"}
_KERNEL_SOURCES: dict[KernelSource, str] = {
    "kernel search": "a search under the objective kernel",
    "one piece": "trials of the winner's kernel in one piece",
    "other kernel": "the fastest trial in one piece, as the winner ran only in chunks",
    "chunks": "calls in chunks, so the time may be their sum",
}
_MEMORY = {
    "Zero-copy": ("zero_copy", "verdict"),
    "A kernel reads, GB/s": ("device_read_gbs",),
    "A kernel writes, GB/s": ("device_write_gbs",),
    "The host reads, GB/s": ("host_read_gbs",),
    "The host writes, GB/s": ("host_write_gbs",),
    "Upload of a caller's array, GB/s": ("upload", "gbs"),
    "Download to a caller's array, GB/s": ("download", "gbs"),
    "Upload latency, us": ("upload", "latency_us"),
    "Download latency, us": ("download", "latency_us"),
}

_TableRow = list[str | list[str]]


@dataclass(frozen=True)
class DeviceNames:
    letter: str
    name: str
    short_name: str
    driver: str
    vendor: str
    kind: str
    generation: str
    # "own", "starter" or "imported".
    origin: str


@dataclass(frozen=True)
class Optimum(DeviceNames):
    size: Size
    objective: Objective
    template: str
    # Those of "size", "dtype", "objective" and "template" that are not the comparison's own.
    differs: list[str]
    config: Config
    # The parameters that differ from the previous device's.
    changed: list[str]
    time_ms: float
    # The winner's time in a later run-off.
    retimed_ms: float | None
    # The best kernel that is known, to which the next five belong.
    kernel_config: Config
    kernel_source: KernelSource
    kernel_ms: float
    gflops: float | None
    gbs: float | None
    roofline_share: float | None
    trials: int
    importance: Importance
    kernel_importance: Importance
    # The winner's, with `energy_j` and `watts` where those were measured.
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class Compromise:
    config: Config
    shares: list[float]
    # How many configs ran on every device.
    candidates: int


@dataclass(frozen=True)
class Probed(DeviceNames):
    figures: dict[str, Any]


@dataclass(frozen=True)
class Suggestion:
    text: str
    command: str


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. Print it for the answer, or its `details()` for every table.

    Attributes:
        space: The name of the space.
        size: The size that most of the devices ran.
        objective: The objective that most of them ran.
        template: The version of the source that most of them ran.
        devices: Each one's names, winning `config`, speeds, and what `differs` in how it ran.
        portability: `portability[a][b]` tells how the winner of `devices[a]` does on `devices[b]`.
        compromise: The best single `config` for all devices, with its `shares` of their top speeds.
        probes: With `probe`, each device's names and `figures`.
        left_out: The stored searches that were not compared, with the options that select them.
        missing: Those lines of `left_out` that name a device which is not compared.
        notes: Remarks, as a list of sentences.
        summary: Which parameters differ and matter, and what carrying a winner over costs.
        steps: With three devices or more, the same for the step from each device to the next.
        differing: The parameters in which the winners differ, the costliest first.
        suggestions: What would fill the gaps: each has a `text` and a `command`.
    """

    space: str | None = None
    size: Size | None = None
    objective: Objective | None = None
    template: str | None = None
    devices: list[Optimum] = field(default_factory=list)
    portability: list[list[Cell]] = field(default_factory=list)
    compromise: Compromise | None = None
    probes: list[Probed] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    summary: str = ""
    steps: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)

    def details(self) -> str:
        """Returns every table, as the command prints them with `--verbose`."""
        return blocks_text(_blocks(self, verbose=True))

    def __repr__(self) -> str:
        return blocks_text(_blocks(self))

    def _repr_html_(self) -> str:
        return blocks_html(_blocks(self))


def _blocks(comparison: Comparison, verbose: bool = False) -> list[Block]:
    blocks: list[Block] = []
    if comparison.devices:
        blocks += [wrapped(_heading(comparison, verbose)), wrapped(comparison.summary)]
        blocks += _every_table(comparison) if verbose else _short_form(comparison)
    if probes := comparison.probes:
        blocks += [devices_table(probes, "Probed devices"), *memory_tables(probes)]
    left_out = comparison.left_out if verbose else comparison.missing
    blocks += [bullets("Left out", left_out), bullets("Notes", comparison.notes)]
    # A command stays on one line, so that it can be copied.
    advice = [printable(f"{each.text}  {each.command}") for each in comparison.suggestions]
    if comparison.devices and not verbose:
        advice.append("For all parameters and what matters most, add --verbose.")
        if comparison.left_out != comparison.missing:
            advice[-1] += " It also lists the other searches."
    return [*blocks, "\n".join(advice)]


def _heading(comparison: Comparison, verbose: bool) -> str:
    assert comparison.size and comparison.objective
    size, objective = comparison.size, comparison.objective
    if verbose:
        return f"{comparison.space}: {selection.conditions(size, objective, comparison.template)}"
    parts = [comparison.space, size.text.replace(",", ", "), size.dtype]
    if objective != "call":
        parts.append(f"timing {in_words(objective)}")
    return ", ".join(filter(None, parts))


def _short_form(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = [_winners_in_short(comparison)]
    if len(comparison.devices) > 1:
        blocks.append(portability_table(comparison, with_causes=False))
    return blocks


def _every_table(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = [devices_table(comparison.devices), optima_table(comparison)]
    blocks.append(speed_table(comparison))
    if len(comparison.devices) > 1:
        blocks += [portability_table(comparison), compromise_table(comparison)]
    return [*blocks, *importance_tables(comparison), bullets("Step by step", comparison.steps)]


def devices_table(named: Sequence[DeviceNames], title: str = "Devices") -> Table:
    rows = [
        [n.short_name, n.name, n.kind, n.generation, n.driver, _ORIGINS[n.origin]] for n in named
    ]
    columns = zip(["", "device", "kind", "generation", "driver", "from"], *rows, strict=True)
    filled = [column for column in columns if any(column[1:])]
    return table(title, list(zip(*filled, strict=True)), labels=len(filled))


def _head(corner: str, named: Sequence[DeviceNames], before: str = "") -> _TableRow:
    """Under a device's name stands whether it is the user's, and what differs in how it ran."""
    is_mixed = any(each.origin != "own" for each in named)

    def lines(each: DeviceNames) -> list[str]:
        product, bracket, details = printable(each.short_name).partition(" (")
        parts = [before + product, bracket.strip() + details]
        if is_mixed and each.origin == "own":
            parts.append("(yours)")
        if isinstance(each, Optimum):
            parts += [_DIFFERENCES[name] for name in each.differs]
        return [line for part in parts for line in _HEAD_LINES.wrap(part)]

    return [corner, *map(lines, named)]


def _by_device(
    devices: Sequence[Optimum], rows: Mapping[str, Callable[[Optimum], str]]
) -> list[_TableRow]:
    """Makes a column for each device. Rows that are empty for all devices are left out."""
    cells = {label: [*map(cell, devices)] for label, cell in rows.items()}
    filled = ((label, row) for label, row in cells.items() if any(row))
    body: list[_TableRow] = [[label, *(cell or "-" for cell in row)] for label, row in filled]
    return [_head("", devices), *body]


def kernel_note(source: KernelSource, on: str = "") -> str:
    if source not in _KERNEL_SOURCES:
        return ""
    start = f"On {on}, the" if on else "The"
    return f"{start} kernel's figures come from {_KERNEL_SOURCES[source]}."


def _values_by_parameter(devices: Sequence[Optimum]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for each in devices for name in each.config)
    return {name: [str(each.config.get(name, "-")) for each in devices] for name in names}


def _host_terms(values: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Explains the host's parameters and their values, if a table shows them."""
    if sides := [side for side in HOST_PHASES if side in values]:
        used = dict.fromkeys(x for side in sides for x in values[side] if x in STRATEGY_MEANINGS)
        meanings = "; ".join(f"{name} is {STRATEGY_MEANINGS[name]}" for name in used)
        yield f"In {listed(sides)}, {meanings}."
    if CHUNKS in values and sides:
        yield "chunks is the number of pieces that a call is cut into."


def _time_rows(devices: Sequence[Optimum]) -> dict[str, Callable[[Optimum], str]]:
    """A row for each way in which the winners were timed with their transfers."""

    def time_under(way: str) -> Callable[[Optimum], str]:
        return lambda each: number(each.time_ms) if timed(each.objective) == way else ""

    return {label: time_under(way) for way, label in _TIME_LABELS.items()}


def _winners_in_short(comparison: Comparison) -> Table:
    """The speeds, and the parameters in which the winners differ, as far as there is room."""
    devices = comparison.devices
    speeds = {**_time_rows(devices), "best kernel, ms": lambda each: number(each.kernel_ms)}
    if any("size" in each.differs for each in devices):
        speeds["its GB/s"] = lambda each: number(each.gbs) if each.gbs else ""
    speeds |= {printable(name): partial(_metric, name) for x in devices for name in x.metrics}
    values = _values_by_parameter(devices)
    differing = comparison.differing
    shown = {*differing[:_MOST_PARAMETERS], *PLAIN_HOST.keys() & differing}
    if len(devices) == 1:
        shown = {*values}
    rows = _by_device(devices, speeds)
    rows += [[name, *values[name]] for name in values if name in shown]
    legend = []
    if any(each.origin == "starter" for each in devices):
        others = "The others' results" if any(x.origin == "own" for x in devices) else "These"
        legend.append(f"{others} ship with cltune.")
    if not all(is_resident(each.objective) for each in devices):
        legend.append("A call includes moving the data, and a kernel's time does not.")
    if any(each.kernel_source == "chunks" for each in devices):
        legend.append(kernel_note("chunks", "some devices"))
    yours = (each for each in devices if each.origin == "own")
    legend += filter(None, (retiming_note(x.time_ms, x.retimed_ms, x.short_name) for x in yours))
    legend += _host_terms({name: values[name] for name in shown})
    hidden = [row for name, row in values.items() if name not in shown]
    if hidden and all(len({*row}) == 1 for row in hidden):
        legend.append(f"The winners agree in all {'other ' if shown else ''}parameters.")
    elif hidden:
        legend.append(f"Not shown: {counted(len(hidden), 'more parameter')}.")
    return table(_WINNERS, rows, legend=" ".join(legend))


def optima_table(comparison: Comparison) -> Table:
    devices = comparison.devices
    rows: list[_TableRow] = [_head("", devices)]
    for name, values in _values_by_parameter(devices).items():
        marked = [after if after == before else f"*{after}" for before, after in pairwise(values)]
        rows.append([name, values[0], *marked])
    legend = []
    if any(each.changed for each in devices):
        legend.append("* differs from the device to its left.")
    legend += _host_terms(_values_by_parameter(devices))
    others = [each for each in devices if not each.kernel_config.items() <= each.config.items()]
    if others:
        legend.append(
            f"On {listed(each.short_name for each in others)}, the best kernel is not the "
            "winner's, as moving the data hides a kernel's time. See --objective kernel."
        )
    return table(_WINNERS, rows, legend=" ".join(legend))


def speed_table(comparison: Comparison) -> Table:
    devices = comparison.devices
    is_call = not all(is_resident(each.objective) for each in devices)

    def optional(amount: float | None, text: Callable[[float], str] = number) -> str:
        return text(amount) if amount else ""

    rows: dict[str, Callable[[Optimum], str]] = {
        "best kernel, ms": lambda each: number(each.kernel_ms),
        "its GFLOP/s": lambda each: optional(each.gflops),
        "its GB/s": lambda each: optional(each.gbs),
        "of the roofline": lambda each: optional(each.roofline_share, percent),
        **_time_rows(devices),
        "timed again, ms": lambda each: optional(each.retimed_ms),
    }
    rows |= {printable(name): partial(_metric, name) for each in devices for name in each.metrics}
    rows["configs tried"] = lambda each: f"{each.trials:,}"
    legend = list(_host_notes(devices, is_call))
    for source in _KERNEL_SOURCES:
        if names := [each.short_name for each in devices if each.kernel_source == source]:
            legend.append(kernel_note(source, listed(names)))
    if shares := [each.roofline_share for each in devices if each.roofline_share]:
        legend.append("The roofline is the speed that the device's memory and arithmetic allow.")
        if max(shares) > 1:
            legend.append(
                "It was measured on large arrays, so a kernel exceeds 100% if its data fits in a "
                "cache, or if it writes with streaming stores."
            )
    if unprobed := [x.short_name for x in devices if x.gbs and not x.roofline_share]:
        legend.append(f"For a share of the roofline, run `cltune probe` on {listed(unprobed)}.")
    return table("Speed", _by_device(devices, rows), legend=" ".join(legend))


def _metric(name: str, optimum: Optimum) -> str:
    return f"{optimum.metrics[name]:.4g}" if name in optimum.metrics else ""


def _host_notes(devices: Sequence[Optimum], is_call: bool) -> Iterator[str]:
    if is_call and len(devices) > 1:
        yield (
            "Compare devices by their kernels. A whole call also times the memory and the bus of "
            "its host, and the hosts may have differed."
        )
    notes = (retiming_note(each.time_ms, each.retimed_ms, each.short_name) for each in devices)
    yield from filter(None, notes)


def retiming_note(time_ms: float, retimed_ms: float | None, of: str = "") -> str:
    if not retimed_ms or 1 / _UNSTEADY < retimed_ms / time_ms < _UNSTEADY:
        return ""
    winner = f"The winner of {of}" if of else "The winner"
    return (
        f"{winner} took {number(time_ms)} ms in its search and "
        f"{number(retimed_ms)} ms later, so the machine was probably busy, or another one."
    )


def portability_table(comparison: Comparison, with_causes: bool = True) -> Table:
    def text(cell: Cell) -> str:
        if cell.share:
            return percent(cell.share)
        return "x" if cell.state == "infeasible" else "?"

    rows = [_head("winner of", comparison.devices, "on ")]
    pairs = zip(comparison.devices, comparison.portability, strict=True)
    rows += [[each.short_name, *map(text, row)] for each, row in pairs]
    title = "Each winner on the other devices, as a share of the best speed there"
    legend = _cell_legend(comparison) + (_causes(comparison) if with_causes else [])
    return table(title, rows, legend=" ".join(legend))


def _causes(comparison: Comparison) -> list[str]:
    names = [each.short_name for each in comparison.devices]
    pairs: dict[str, list[str]] = {}
    for a, row in zip(names, comparison.portability, strict=True):
        for cause in dict.fromkeys(cell.cause for cell in row if cell.cause):
            places = (b for b, cell in zip(names, row, strict=True) if cell.cause == cause)
            pairs.setdefault(cause, []).append(f"{a} on {listed(places)}")
    causes = [f"{'; '.join(which)}: {cause}." for cause, which in pairs.items()]
    if len(causes) > _MOST_CAUSES:
        causes[_MOST_CAUSES:] = ["The JSON of a comparison has the other causes."]
    return causes


def _cell_legend(comparison: Comparison) -> list[str]:
    cells = [cell for row in comparison.portability for cell in row]
    legend = []
    if any(cell.state == "not measured" for cell in cells):
        legend.append("? was not timed there.")
    if any(cell.state == "infeasible" for cell in cells):
        legend.append("x does not suit that device's kind or limits.")
    if any((cell.share or 0) >= 1.005 for cell in cells):
        legend.append("Over 100% is noise, or a sign to search that device for longer.")
    return legend


def compromise_table(comparison: Comparison) -> Table:
    if not (best := comparison.compromise):
        return table("One config for all: none has been measured on every device.", [])
    title = f"One config for all: the best of {best.candidates:,} that ran on every device"
    rows: list[_TableRow] = [_head("", comparison.devices), ["reaches", *map(percent, best.shares)]]
    return table(title, rows, legend=describe(best.config))


def importance_tables(comparison: Comparison) -> Iterator[Table]:
    devices, variance = comparison.devices, "how much of the spread in time each parameter explains"
    if any(each.kernel_config for each in devices):
        title = f"What matters to the kernel: {variance}"
        yield _importance_table(title, devices, lambda each: each.kernel_importance)
    if any(host_part(each.config) for each in devices):
        yield _importance_table(
            f"What matters to the whole call: {variance}", devices, _of_the_call
        )


def _of_the_call(optimum: Optimum) -> Importance:
    fit = optimum.importance
    shares = {name: share for name, share in fit.shares.items() if name in PLAIN_HOST}
    kernel = {"the kernel": sum(fit.shares.values()) - sum(shares.values())} if fit.shares else {}
    return Importance({**shares, **kernel}, fit.explained, fit.trials)


def _importance_table(
    title: str, devices: Sequence[Optimum], fit: Callable[[Optimum], Importance]
) -> Table:
    def share_of(name: str) -> Callable[[Optimum], str]:
        return lambda each: f"{fit(each).shares[name]:.0%}" if name in fit(each).shares else ""

    fitted = [each for each in devices if fit(each).explained is not None]
    shares = [fit(each).shares for each in fitted]
    notable = dict.fromkeys(name for own in shares for name in own if own[name] >= _NOTABLE)
    names = sorted(notable, key=lambda name: -sum(own.get(name, 0) for own in shares))
    rows = {name: share_of(name) for name in names}
    rows["all together"] = lambda each: f"{fit(each).explained:.0%}"
    rows["from trials"] = lambda each: f"{fit(each).trials:,}"
    few = [f"{x.short_name} has {fit(x).trials:,}" for x in devices if x not in fitted]
    legend = [f"Too few trials to tell: {listed(few)}."] if few else []
    if any(name not in own for own in shares for name in names):
        legend.append("- did not vary.")
    if any(name not in notable for own in shares for name in own):
        legend.append("The others explain under 1% each.")
    return table(title, _by_device(fitted, rows) if fitted else [], legend=" ".join(legend))


def memory_tables(probes: Sequence[Probed]) -> Iterator[Table]:
    """A strategy that no device measured is left out."""
    sections = [probe.figures.get("memory", {}) for probe in probes]
    names = dict.fromkeys(name for own in sections for name, figures in own.items() if figures)
    head, sizes = _head("", probes), [buffers(probe.figures) for probe in probes]
    legend = "Below, - is not offered, and ? is not measured."
    yield table("Probes", [head, ["buffers of", *sizes]], legend=legend)
    for title, keys in _MEMORY.items():
        rows = [[name, *(_figure(own, name, keys) for own in sections)] for name in names]
        yield table(title, [head, *rows])


def _figure(section: Mapping[str, Any], strategy: str, keys: Sequence[str]) -> str:
    if not (found := section.get(strategy)):
        return "-" if strategy in section else "?"
    for key in keys:
        found = found[key]
    if found is None:
        return "no copy"
    return found if isinstance(found, str) else number(found)
