"""What `compare` returns, and its tables for the terminal and the report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rich.table import Table

from tuner.probing.figures import buffers
from tuner.space.size import Size
from tuner.store import selection
from tuner.text import bullets, number, table, table_text, wrapped
from tuner.trial import Config, Objective, describe

_NOTABLE = 0.01
MINOR = "The other parameters explain under 1% each, or did not vary."
_ORIGINS = {"own": "", "starter": "starter results", "imported": "another tuner"}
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


@dataclass(frozen=True)
class Cell:
    """How a config does on one device. `share` is its speed relative to that device's best."""

    state: Literal["measured", "not measured", "infeasible"]
    share: float | None = None
    time_ms: float | None = None
    cause: str = ""


@dataclass(frozen=True)
class Importance:
    """Each parameter's share of the variance of log time. Empty if there are too few trials."""

    shares: dict[str, float]
    explained: float | None
    trials: int


@dataclass(frozen=True)
class Named:
    letter: str
    name: str
    driver: str
    vendor: str
    kind: str
    generation: str
    # "own", "starter" or "imported".
    origin: str


@dataclass(frozen=True)
class Optimum(Named):
    config: Config
    # The parameters that differ from the previous device's.
    changed: list[str]
    time_ms: float
    kernel_ms: float
    gflops: float | None
    gbs: float | None
    roofline_share: float | None
    trials: int
    importance: Importance


@dataclass(frozen=True)
class Compromise:
    config: Config
    shares: list[float]
    # How many configs ran on every device.
    candidates: int


@dataclass(frozen=True)
class Probed(Named):
    figures: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. Print it for the tables.

    Attributes:
        space: The name of the space.
        size: The size that was compared.
        objective: The objective that was compared.
        template: The version of the source that was compared.
        devices: For each device, its names, its winner's `config` and its speeds.
        portability: `portability[a][b]` tells how the winner of `devices[a]` does on `devices[b]`.
        compromise: The best single `config` for all devices, with its `shares` of their top speeds.
        probes: With `probe`, each device's names and `figures`.
        left_out: The stored searches that were not compared, with the options that select them.
        notes: Remarks, as a list of sentences.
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
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:

        return as_text(self)


def as_text(comparison: Comparison) -> str:
    blocks: list[str | Table] = []
    if comparison.devices:
        blocks += [
            wrapped(f"{comparison.space}: {conditions(comparison)}"),
            devices_table(comparison.devices),
        ]
        blocks += [optima_table(comparison), speed_table(comparison)]
        blocks += [portability_table(comparison), compromise_table(comparison)] * (
            len(comparison.devices) > 1
        )
        blocks.append(importance_table(comparison))
    if comparison.probes:
        blocks += [
            devices_table(comparison.probes, "Probed devices"),
            *memory_tables(comparison.probes),
        ]
    blocks += [bullets("Left out", comparison.left_out), bullets("Notes", comparison.notes)]
    return "\n\n".join(b if isinstance(b, str) else table_text(b) for b in blocks if b)


def conditions(comparison: Comparison) -> str:
    assert comparison.size and comparison.objective
    return selection.conditions(comparison.size, comparison.objective, comparison.template)


def percent(share: float | None) -> str:
    return (
        "" if share is None else f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}"
    )


def devices_table(named: Sequence[Named], title: str = "Devices") -> Table:
    rows = [[n.letter, n.name, n.kind, n.generation, n.driver, _ORIGINS[n.origin]] for n in named]
    columns = zip(["", "device", "kind", "generation", "driver", "from"], *rows, strict=True)
    filled = [column for column in columns if any(column[1:])]
    return table(title, list(zip(*filled, strict=True)), labels=len(filled))


def _by_device(
    comparison: Comparison, rows: Mapping[str, Callable[[Optimum], str]]
) -> list[list[str]]:
    """Makes a column for each device. Rows that are empty for all devices are left out."""
    cells = {label: [*map(cell, comparison.devices)] for label, cell in rows.items()}
    head = ["", *(optimum.letter for optimum in comparison.devices)]
    return [head, *([label, *row] for label, row in cells.items() if any(row))]


def optima_table(comparison: Comparison) -> Table:
    def value(name: str) -> Callable[[Optimum], str]:
        return lambda each: "*" * (name in each.changed) + str(each.config.get(name, ""))

    rows = {name: value(name) for each in comparison.devices for name in each.config}
    legend = "* differs from the device before." * any(d.changed for d in comparison.devices)
    return table("Optima", _by_device(comparison, rows), legend=legend)


def speed_table(comparison: Comparison) -> Table:
    rows: dict[str, Callable[[Optimum], str]] = {
        "time, ms": lambda each: number(each.time_ms),
        "kernel, ms": lambda each: number(each.kernel_ms) * (comparison.objective != "kernel"),
        "kernel, GFLOP/s": lambda each: number(each.gflops) if each.gflops else "",
        "kernel, GB/s": lambda each: number(each.gbs) if each.gbs else "",
        "of the roofline": lambda each: percent(each.roofline_share),
        "trials": lambda each: f"{each.trials:,}",
    }
    shares = [each.roofline_share for each in comparison.devices]
    legend = ""
    if any(share and share > 1 for share in shares):
        legend = "The roofline is the probe's. Caches and streaming stores can exceed it."
    elif None in shares and any(each.gbs for each in comparison.devices):
        legend = "A share of the roofline needs `cltune probe` on that device."
    return table("Speed", _by_device(comparison, rows), legend=legend)


def cell_text(cell: Cell) -> str:
    return {"measured": percent(cell.share), "not measured": "?", "infeasible": "x"}[cell.state]


def portability_table(comparison: Comparison) -> Table:
    letters = [each.letter for each in comparison.devices]
    rows = [["winner of", *(f"on {letter}" for letter in letters)]]
    rows += [
        [a, *map(cell_text, row)] for a, row in zip(letters, comparison.portability, strict=True)
    ]
    title = "Portability: the share of a device's best speed that each winner reaches there"
    return table(title, rows, legend=cell_legend(comparison))


def cell_legend(comparison: Comparison) -> str:
    letters, causes = [each.letter for each in comparison.devices], []
    for a, row in zip(letters, comparison.portability, strict=True):
        for cause in dict.fromkeys(cell.cause for cell in row if cell.cause):
            places = (b for b, cell in zip(letters, row, strict=True) if cell.cause == cause)
            causes.append(f"{a} on {', '.join(places)}: {cause}.")
    cells = [cell for row in comparison.portability for cell in row]
    runnable = comparison.devices[0].origin != "imported"
    legend = {
        "? is not measured." + " Run `cltune compare --measure` on that device." * runnable: any(
            cell.state == "not measured" for cell in cells
        ),
        "x is infeasible.": any(cell.state == "infeasible" for cell in cells),
        "Over 100% is noise, or a config that the device's own search missed.": any(
            (cell.share or 0) >= 1.005 for cell in cells
        ),
    }
    return " ".join([*(text for text, applies in legend.items() if applies), *causes])


def compromise_table(comparison: Comparison) -> Table:
    if not (best := comparison.compromise):
        return table("One config for all: none has been measured on every device.", [])
    title = f"One config for all: the best of {best.candidates:,} that ran on every device"
    rows = [
        ["", *(each.letter for each in comparison.devices)],
        ["reaches", *map(percent, best.shares)],
        ["loses", *(percent(max(1 - share, 0)) for share in best.shares)],
    ]
    return table(title, rows, legend=describe(best.config))


def by_importance(comparison: Comparison) -> list[str]:
    """Returns the parameters that matter on any device, the most important first."""
    shares = [each.importance.shares for each in comparison.devices]
    names = dict.fromkeys(name for own in shares for name in own if own[name] >= _NOTABLE)
    return sorted(names, key=lambda name: -sum(own.get(name, 0) for own in shares))


def importance_table(comparison: Comparison) -> Table:
    def whole(share: float | None) -> str:
        return "" if share is None else f"{share:.0%}"

    def share_of(name: str) -> Callable[[Optimum], str]:
        return lambda each: whole(each.importance.shares.get(name))

    rows = {name: share_of(name) for name in by_importance(comparison)}
    rows["all together"] = lambda each: whole(each.importance.explained) or "too few"
    rows["from trials"] = lambda each: f"{each.importance.trials:,}"
    title = "What matters: the share of the variance in log time that each parameter explains"
    minor = any(name not in rows for each in comparison.devices for name in each.importance.shares)
    return table(title, _by_device(comparison, rows), legend=MINOR * minor)


def memory_tables(probes: Sequence[Probed]) -> Iterator[Table]:
    """A strategy that no device measured is left out."""
    sections = [probe.figures.get("memory", {}) for probe in probes]
    names = dict.fromkeys(name for own in sections for name, figures in own.items() if figures)
    head = ["", *(probe.letter for probe in probes)]
    sizes = [buffers(probe.figures) for probe in probes]
    legend = "Below, - is not offered, and ? is not measured."
    yield table("Probes", [head, ["buffers of", *sizes]], legend=legend)
    for title, keys in _MEMORY.items():
        rows = [[name, *(_figure(own, name, keys) for own in sections)] for name in names]
        yield table(title, [head, *rows])


def _figure(section: Mapping[str, Any], strategy: str, keys: Sequence[str]) -> str:
    if not (figure := section.get(strategy)):
        return "-" if strategy in section else "?"
    for key in keys:
        figure = figure[key]
    return figure if isinstance(figure, str) else "no copy" if figure is None else number(figure)
