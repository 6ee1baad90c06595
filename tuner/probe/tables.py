"""A probe's figures as tables of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tuner import text
from tuner.hardware.device import Device
from tuner.text import Table, bullets

Figures = Mapping[str, Any]

_LACKING = "not supported"


def number(figure: float | None) -> str:
    return _LACKING if figure is None else text.number(figure)


def byte_size(nbytes: int | str) -> str:
    count = int(nbytes)
    return f"{count // 2**20} MiB" if count >= 2**20 else f"{count // 2**10} KiB"


def report(device: Device, figures: Figures, advice: Sequence[str], seconds: float) -> str:
    kind = "Quick probe" if figures["quick"] else "Probe"
    blocks = [
        f"{kind} of {device}, {device.driver}\n"
        f"Buffers of {byte_size(figures['bytes'])}, measured in {seconds:.0f} s"
    ]
    if fault := figures.get("timer_fault"):
        blocks.append(text.wrapped(text.wall_clock_note(fault)))
    blocks += map(str, tables(figures))
    failures = [f"{label}: {message}" for label, message in figures["failures"].items()]
    return "\n\n".join(
        filter(None, [*blocks, bullets("Failed", failures), bullets("Advice", advice)])
    )


def buffers(figures: Figures) -> str:
    return byte_size(figures["bytes"]) + ", quick" * bool(figures["quick"])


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
    yield Table("Memory, GB/s", [["", *columns], *rows])

    def by_size(part: str) -> tuple[list[str], dict[str, list[str]]]:
        sizes = sorted({size for own in memory.values() for size in own[part]["ms"]}, key=int)
        cells = {
            name: [number(own[part]["ms"][s]) if s in own[part]["ms"] else "" for s in sizes]
            for name, own in memory.items()
        }
        return [*map(byte_size, sizes)], cells

    sizes, cells = by_size("zero_copy")
    rows = [
        [name, *cells[name], number(own["zero_copy"]["host_copy_ms"]), own["zero_copy"]["verdict"]]
        for name, own in memory.items()
    ]
    title = (
        "Zero-copy: ms to map, touch from a kernel and unmap, beside one host copy of the largest"
    )
    yield Table(title, [["", *sizes, "host copy", "zero-copy"], *rows])
    for part in ("upload", "download"):
        sizes, cells = by_size(part)
        rates = {
            n: number(o[part]["gbs"]) if o[part]["gbs"] else "no copy" for n, o in memory.items()
        }
        rows = [[n, *cells[n], number(o[part]["latency_us"]), rates[n]] for n, o in memory.items()]
        yield Table(
            f"{part.capitalize()} of a caller's array, ms",
            [["", *sizes, "latency, us", "GB/s"], *rows],
        )
    rows = [[n, number(o["allocate_ms"]), number(o["first_touch_ms"])] for n, o in memory.items()]
    yield Table("A new input buffer, ms", [["", "allocation", "first touch"], *rows])


def _of_device(figures: Figures) -> Iterator[Table]:
    def grid(section: Figures, *heads: str) -> list[list[str]]:
        return [
            ["", *heads],
            *([name, *map(number, row.values())] for name, row in section.items()),
        ]

    if "access" in figures:
        rows = grid(figures["access"], "read", "write")
        rows += [["local", number(figures["local"]["read_gbs"]), ""]] if "local" in figures else []
        yield Table(
            "Access, GB/s of the words used (strided and random: one word in 128 bytes)", rows
        )
    if "atomics" in figures:
        yield Table(
            "Atomic additions, billions a second", grid(figures["atomics"], "contended", "spread")
        )
    if units := figures.get("arithmetic"):
        columns = {dtype: _operations(unit) if unit else {} for dtype, unit in units.items()}
        names = dict.fromkeys(name for column in columns.values() for name in column)
        rows = [
            [name, *(number(column.get(name)) for column in columns.values())] for name in names
        ]
        yield Table(
            "Arithmetic, billions a second (a multiply-add counts as two)", [["", *units], *rows]
        )
    if shapes := figures.get("shapes"):
        widths = next(iter(shapes.values()))
        rows = grid(shapes, *("uint" if width == "1" else f"uint{width}" for width in widths))
        yield Table("A copy by work-group size and vector width, GB/s read and written", rows)
    if launch := figures.get("launch"):
        rows = [["with the wait", number(launch["latency_us"])]]
        yield Table(
            "A launch from Python, us", [*rows, ["one of many", number(launch["queued_us"])]]
        )
    if hops := figures.get("hop_ns"):
        yield Table("A linked list, ns a hop", [[name, number(ns)] for name, ns in hops.items()])


def _operations(unit: Figures) -> dict[str, float | None]:
    rates = {"multiply-add": unit["multiply_add_gflops"]}
    for name, both in unit.items():
        if isinstance(both, Mapping):
            rates |= {name: both["full"], f"native_{name}": both["native"]}
    return rates
