"""Interprets a probe's figures: as a roofline, as tables and as advice."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tuner import text
from tuner.hardware.device import Device
from tuner.text import Block, bullets, listed, table
from tuner.trial import STRATEGY_MEANINGS

if TYPE_CHECKING:
    from rich.table import Table

Figures = Mapping[str, Any]

_LACKING = "not supported"
# Figures within the first ratio count as equal, and beyond the second as far apart.
_NEAR, _FAR = 0.85, 3


@dataclass(frozen=True)
class Roofline:
    least_ms: float
    # "memory" or "arithmetic", with its measured rate in GB/s or GFLOP/s.
    limit: str
    rate: float


def bandwidth_gbs(figures: Mapping[str, Any]) -> float | None:
    """The highest bandwidth that any kernel of the probe reached."""
    rates = [*figures.get("access", {}).get("coalesced", {}).values()]
    rates += [rate for row in figures.get("shapes", {}).values() for rate in row.values()]
    return max(filter(None, rates), default=None)


def peak_gflops(figures: Mapping[str, Any], dtype: str) -> float | None:
    """Assumes that every type but float64 is computed in float32."""
    unit = figures.get("arithmetic", {}).get("float64" if dtype == "float64" else "float32")
    return unit["multiply_add_gflops"] if unit else None


def roofline(
    figures: Mapping[str, Any], dtype: str, flops: float | None, traffic: float
) -> Roofline | None:
    bandwidth, peak = bandwidth_gbs(figures), peak_gflops(figures, dtype)
    if not bandwidth or (flops and not peak):
        return None
    roofs = [Roofline(traffic / bandwidth / 1e6, "memory", bandwidth)]
    if flops and peak:
        roofs.append(Roofline(flops / peak / 1e6, "arithmetic", peak))
    return max(roofs, key=lambda roof: roof.least_ms)


def number(figure: float | None) -> str:
    return _LACKING if figure is None else text.number(figure)


def byte_size(nbytes: int | str) -> str:
    count = int(nbytes)
    return f"{count // 2**20} MiB" if count >= 2**20 else f"{count // 2**10} KiB"


def summary(device: Device, figures: Figures, advice: Sequence[str], seconds: float) -> list[Block]:
    kind = "Quick probe" if figures["quick"] else "Probe"
    blocks: list[Block] = [
        f"{kind} of {device}, {device.driver}\n"
        f"Buffers of {byte_size(figures['bytes'])}, measured in {seconds:.0f} s"
    ]
    if fault := figures.get("timer_fault"):
        blocks.append(text.wrapped(text.wall_clock_note(fault)))
    failures = [f"{label}: {message}" for label, message in figures["failures"].items()]
    if ways := [(name, STRATEGY_MEANINGS.get(name, "")) for name in figures.get("memory", {})]:
        title = "Memory strategies, the ways in which an array can reach the device"
        blocks.append(text.labelled_table(title, ways))
    return [*blocks, *tables(figures), bullets("Failed", failures), bullets("Advice", advice)]


def buffers(figures: Figures) -> str:
    size = byte_size(figures["bytes"])
    return f"{size}, quick" if figures["quick"] else size


def tables(figures: Figures) -> list[Table]:
    return [*_of_memory(figures), *_of_device(figures)]


def _of_memory(figures: Figures) -> Iterator[Table]:
    every = figures.get("memory", {})
    memory = {name: own for name, own in every.items() if own}
    if not memory:
        return
    columns = {
        "device read": "device_read_gbs",
        "device write": "device_write_gbs",
        "host read": "host_read_gbs",
        "host write": "host_write_gbs",
        "host read of an input": "host_read_input_gbs",
    }
    rows = [[name, *(number(own[key]) for key in columns.values())] for name, own in memory.items()]
    rows += [[name, _LACKING, "", "", "", ""] for name in every if name not in memory]
    yield table("Memory, GB/s", [["", *columns], *rows])

    sizes, cells = _ms_by_size(memory, "zero_copy")
    rows = [
        [name, *cells[name], number(own["zero_copy"]["host_copy_ms"]), own["zero_copy"]["verdict"]]
        for name, own in memory.items()
    ]
    title = (
        "Zero-copy: ms to map, touch from a kernel and unmap, beside one host copy of the largest"
    )
    yield table(title, [["", *sizes, "host copy", "zero-copy"], *rows])
    yield _of_transfers(memory, "upload")
    yield _of_transfers(memory, "download")
    rows = [[n, number(o["allocate_ms"]), number(o["first_touch_ms"])] for n, o in memory.items()]
    yield table("A new input buffer, ms", [["", "allocation", "first touch"], *rows])


def _of_transfers(memory: Figures, part: str) -> Table:
    calls = {}
    for name, own in memory.items():
        calls[name] = own
        if "direct" in own:
            calls[f"{name}, aligned"] = own["direct"]
    sizes, cells = _ms_by_size(calls, part)
    rows = [["", *sizes, "latency, us", "GB/s"]]
    for name, own in calls.items():
        rate = number(own[part]["gbs"]) if own[part]["gbs"] else "no copy"
        rows.append([name, *cells[name], number(own[part]["latency_us"]), rate])
    title = f"{part.capitalize()} of a caller's array, ms (aligned: one from tuned.empty)"
    return table(title, rows)


def _ms_by_size(memory: Figures, part: str) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the heads of the columns, and each strategy's cells."""
    times = {name: own[part]["ms"] for name, own in memory.items()}
    sizes = sorted({size for ms in times.values() for size in ms}, key=int)
    cells = {name: [number(ms[x]) if x in ms else "" for x in sizes] for name, ms in times.items()}
    return [*map(byte_size, sizes)], cells


def _grid(section: Figures, heads: Sequence[str]) -> list[list[str]]:
    rows = [[name, *map(number, row.values())] for name, row in section.items()]
    return [["", *heads], *rows]


def _of_device(figures: Figures) -> Iterator[Table]:
    if "access" in figures:
        rows = _grid(figures["access"], ["read", "write"])
        if "local" in figures:
            rows.append(["local", number(figures["local"]["read_gbs"]), ""])
        title = "Access, GB/s of the words used (strided and random: one word in 128 bytes)"
        yield table(title, rows)
    if "atomics" in figures:
        rows = _grid(figures["atomics"], ["contended", "spread"])
        yield table("Atomic additions, billions a second", rows)
    if units := figures.get("arithmetic"):
        columns = {dtype: _operations(unit) if unit else {} for dtype, unit in units.items()}
        names = dict.fromkeys(name for column in columns.values() for name in column)
        rows = [[name, *(number(x.get(name)) for x in columns.values())] for name in names]
        title = "Arithmetic, billions a second (a multiply-add counts as two)"
        yield table(title, [["", *units], *rows])
    if shapes := figures.get("shapes"):
        widths = next(iter(shapes.values()))
        rows = _grid(shapes, ["uint" if width == "1" else f"uint{width}" for width in widths])
        yield table("A copy by work-group size and vector width, GB/s read and written", rows)
    if launch := figures.get("launch"):
        alone, queued = number(launch["latency_us"]), number(launch["queued_us"])
        rows = [["with the wait", alone], ["one of many", queued]]
        yield table("A launch from Python, us", rows, has_head=False)
    if hops := figures.get("hop_ns"):
        rows = [[name, number(ns)] for name, ns in hops.items()]
        yield table("A linked list, ns a hop", rows, has_head=False)


def _operations(unit: Figures) -> dict[str, float | None]:
    rates = {"multiply-add": unit["multiply_add_gflops"]}
    for name, both in unit.items():
        if isinstance(both, Mapping):
            rates |= {name: both["full"], f"native_{name}": both["native"]}
    return rates


def advice(figures: Figures) -> list[str]:
    memory = {name: own for name, own in figures.get("memory", {}).items() if own}
    about_memory = [*_copies(memory), *_calls(memory), *_direct(memory), *_traps(memory)]
    return [*about_memory, *_shapes(figures), *_units(figures), *_pointers(figures)]


def _copies(memory: Figures) -> Iterator[str]:
    verdicts = {name: own["zero_copy"]["verdict"] for name, own in memory.items()}
    if free := [name for name, verdict in verdicts.items() if verdict == "yes"]:
        verb = "are" if len(free) > 1 else "is"
        yield (
            f"{listed(free)} {verb} zero-copy here: write inputs and read outputs in that memory "
            "itself, as a stream does."
        )
    elif set(verdicts.values()) == {"no"}:
        fastest = cheapest({name: _per_byte(own, "zero_copy") for name, own in memory.items()})
        yield (
            "None of the measured strategies is zero-copy here, so keep data on the device between "
            f"kernels. For frames that the host writes in place, use {listed(fastest, 'or')}."
        )
    if unclear := [name for name, verdict in verdicts.items() if verdict == "unclear"]:
        yield f"The cost of {listed(unclear)} grows with the size, but by less than a copy would."


def cheapest(costs: Mapping[str, float]) -> list[str]:
    """The names whose costs cannot be told from the least."""
    return [name for name, cost in costs.items() if _NEAR * cost <= min(costs.values())]


def _per_byte(own: Figures, *parts: str) -> float:
    return float(sum(own[part]["ms"][str(own["bytes"])] for part in parts) / own["bytes"])


def _call_cost(own: Figures) -> float:
    return _per_byte(own, "upload", "download")


def _moves_data(own: Figures) -> bool:
    return bool(own["upload"]["gbs"] or own["download"]["gbs"])


def _calls(memory: Figures) -> Iterator[str]:
    costs = {name: _call_cost(own) for name, own in memory.items()}
    if "copy" not in costs or len(costs) < 2:
        return
    best = min(costs, key=costs.__getitem__)
    if costs[best] > _NEAR * costs["copy"]:
        yield "For large arrays of your own, nothing is clearly faster than plain copies."
    elif not _moves_data(memory[best]):
        yield f"For arrays of your own, {best} moves nothing at all."
    else:
        gain = costs["copy"] / costs[best]
        names = listed(cheapest(costs), "or")
        yield (
            f"For large arrays of your own, use {names}: up to {text.times(gain)} as fast as copy."
        )


def _direct(memory: Figures) -> Iterator[str]:
    direct = {n: {**own, **own["direct"]} for n, own in memory.items() if "direct" in own}
    if not direct:
        return
    ordinary = min(memory.values(), key=_call_cost)
    if not _moves_data(ordinary):
        return
    best = min(direct, key=lambda name: _call_cost(direct[name]))
    if not _moves_data(direct[best]):
        yield f"For arrays from tuned.empty(), {best} moves nothing at all."
    elif _call_cost(direct[best]) < _NEAR * _call_cost(ordinary):
        gain = _call_cost(ordinary) / _call_cost(direct[best])
        yield f"Large arrays from tuned.empty() move {text.times(gain)} as fast as others can."


def _traps(memory: Figures) -> Iterator[str]:
    for key, warning in (
        ("host_read_input_gbs", "The host reads input buffers of {} slowly: only write to them."),
        ("host_read_gbs", "The host reads {} slowly, which makes it poor for outputs."),
        ("device_read_gbs", "Kernels read {} slowly: use it only for data that is read once."),
    ):
        fastest = max((own[key] for own in memory.values()), default=0)
        if slow := [name for name, own in memory.items() if _FAR * own[key] < fastest]:
            yield warning.format(listed(slow))


def _shapes(figures: Figures) -> Iterator[str]:
    rows = figures.get("shapes", {}).items()
    rates = {(group, width): rate for group, row in rows for width, rate in row.items() if rate}
    if not rates:
        return
    group, width = max(rates, key=rates.__getitem__)
    enough = _NEAR * rates[group, width]
    scalar = [size for (size, lanes), rate in rates.items() if lanes == "1" and rate >= enough]
    others = (
        f"Scalar code comes near that with groups of {listed(scalar, 'or')}."
        if scalar
        else "Scalar code stays behind at every group size."
    )
    yield f"A copy is fastest with groups of {group} and vectors of {width}. {others}"


def _units(figures: Figures) -> Iterator[str]:
    bandwidth, local = bandwidth_gbs(figures), figures.get("local")
    if bandwidth and (single := figures.get("arithmetic", {}).get("float32")):
        ridge = single["multiply_add_gflops"] / bandwidth
        yield f"A float32 kernel with under {number(ridge)} operations a byte is bound by memory."
        ratios = {n: r["native"] / r["full"] for n, r in single.items() if isinstance(r, Mapping)}
        if faster := [f"native_{n} ({text.times(x)})" for n, x in ratios.items() if x > 1.5]:
            yield f"Where accuracy allows, {listed(faster)} will pay."
    if bandwidth and local:
        yield (
            f"Local memory is read at {text.times(local['read_gbs'] / bandwidth)} the rate of "
            "global memory. Caches may give as much, so let a search say whether staging pays."
        )


def _pointers(figures: Figures) -> Iterator[str]:
    hops = {name: ns for name, ns in figures.get("hop_ns", {}).items() if name != "indices"}
    if working := [name for name, ns in hops.items() if ns]:
        yield f"Kernels can follow the host's pointers in {listed(working)} memory."
    elif len(hops) == 3:
        yield "The device has no shared virtual memory: link structures by indices."
