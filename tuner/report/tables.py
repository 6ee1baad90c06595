"""A comparison as tables, for the terminal and for the page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tuner.probing.figures import buffers
from tuner.report.comparison import Cell, Comparison, Named, Optimum, Probed
from tuner.store import selection
from tuner.text import Table, bullets, number, wrapped
from tuner.trial import describe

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


def as_text(comparison: Comparison) -> str:
    blocks: list[object] = []
    if comparison.devices:
        blocks += [
            wrapped(f"{comparison.space}: {conditions(comparison)}"),
            devices(comparison.devices),
        ]
        blocks += [optima(comparison), speeds(comparison)]
        blocks += [portability(comparison), compromise(comparison)] * (len(comparison.devices) > 1)
        blocks.append(importances(comparison))
    if comparison.probes:
        blocks += [devices(comparison.probes, "Probed devices"), *memory(comparison.probes)]
    blocks += [bullets("Left out", comparison.left_out), bullets("Notes", comparison.notes)]
    return "\n\n".join(filter(None, map(str, blocks)))


def conditions(comparison: Comparison) -> str:
    assert comparison.size and comparison.objective
    return selection.conditions(comparison.size, comparison.objective, comparison.template)


def percent(share: float | None) -> str:
    return (
        "" if share is None else f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}"
    )


def devices(named: Sequence[Named], title: str = "Devices") -> Table:
    rows = [[n.letter, n.name, n.kind, n.generation, n.driver, _ORIGINS[n.origin]] for n in named]
    columns = zip(["", "device", "kind", "generation", "driver", "from"], *rows, strict=True)
    filled = [column for column in columns if any(column[1:])]
    return Table(title, list(zip(*filled, strict=True)), labels=len(filled))


def _by_device(
    comparison: Comparison, rows: Mapping[str, Callable[[Optimum], str]]
) -> list[list[str]]:
    """Without the rows that no device has anything for."""
    cells = {label: [*map(cell, comparison.devices)] for label, cell in rows.items()}
    head = ["", *(optimum.letter for optimum in comparison.devices)]
    return [head, *([label, *row] for label, row in cells.items() if any(row))]


def optima(comparison: Comparison) -> Table:
    def value(name: str) -> Callable[[Optimum], str]:
        return lambda each: "*" * (name in each.changed) + str(each.config.get(name, ""))

    rows = {name: value(name) for each in comparison.devices for name in each.config}
    legend = "* differs from the device before." * any(d.changed for d in comparison.devices)
    return Table("Optima", _by_device(comparison, rows), legend=legend)


def speeds(comparison: Comparison) -> Table:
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
    return Table("Speed", _by_device(comparison, rows), legend=legend)


def cell_text(cell: Cell) -> str:
    return {"measured": percent(cell.share), "not measured": "?", "infeasible": "x"}[cell.state]


def portability(comparison: Comparison) -> Table:
    letters = [each.letter for each in comparison.devices]
    rows = [["winner of", *(f"on {letter}" for letter in letters)]]
    rows += [
        [a, *map(cell_text, row)] for a, row in zip(letters, comparison.portability, strict=True)
    ]
    title = "Portability: the share of a device's best speed that each winner reaches there"
    return Table(title, rows, legend=cell_legend(comparison))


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


def compromise(comparison: Comparison) -> Table:
    if not (best := comparison.compromise):
        return Table("One config for all: none has been measured on every device.", [])
    title = f"One config for all: the best of {best.candidates:,} that ran on every device"
    rows = [
        ["", *(each.letter for each in comparison.devices)],
        ["reaches", *map(percent, best.shares)],
        ["loses", *(percent(max(1 - share, 0)) for share in best.shares)],
    ]
    return Table(title, rows, legend=describe(best.config))


def by_importance(comparison: Comparison) -> list[str]:
    """The parameters that explain anything anywhere, the weightiest first."""
    shares = [each.importance.shares for each in comparison.devices]
    names = dict.fromkeys(name for own in shares for name in own if own[name] >= _NOTABLE)
    return sorted(names, key=lambda name: -sum(own.get(name, 0) for own in shares))


def importances(comparison: Comparison) -> Table:
    def whole(share: float | None) -> str:
        return "" if share is None else f"{share:.0%}"

    def share_of(name: str) -> Callable[[Optimum], str]:
        return lambda each: whole(each.importance.shares.get(name))

    rows = {name: share_of(name) for name in by_importance(comparison)}
    rows["all together"] = lambda each: whole(each.importance.explained) or "too few"
    rows["from trials"] = lambda each: f"{each.importance.trials:,}"
    title = "What matters: the share of the variance in log time that each parameter explains"
    minor = any(name not in rows for each in comparison.devices for name in each.importance.shares)
    return Table(title, _by_device(comparison, rows), legend=MINOR * minor)


def memory(probes: Sequence[Probed]) -> Iterator[Table]:
    """A strategy that no device measured is left out."""
    sections = [probe.figures.get("memory", {}) for probe in probes]
    names = dict.fromkeys(name for own in sections for name, figures in own.items() if figures)
    head = ["", *(probe.letter for probe in probes)]
    sizes = [buffers(probe.figures) for probe in probes]
    legend = "Below, - is not offered, and ? is not measured."
    yield Table("Probes", [head, ["buffers of", *sizes]], legend=legend)
    for title, keys in _MEMORY.items():
        rows = [[name, *(_figure(own, name, keys) for own in sections)] for name in names]
        yield Table(title, [head, *rows])


def _figure(section: Mapping[str, Any], strategy: str, keys: Sequence[str]) -> str:
    if not (figure := section.get(strategy)):
        return "-" if strategy in section else "?"
    for key in keys:
        figure = figure[key]
    return figure if isinstance(figure, str) else "no copy" if figure is None else number(figure)
