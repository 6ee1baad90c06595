"""A recording: the folder that `templates/layer/` fills while a program runs.

recording.json   the program's name, how long it ran, and how it ended
tallies          the table of counts and times that `layer.h` declares
tallies.jsonl    a line that says what each tally counts
sources/KEY      a line of options, and then a source with its includes
binaries/HASH    the KEY of the source that a binary was built from
samples/         a few launches of each kernel, with their data
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.space.plan import Array
from tuner.text import printable

FORMAT = 1
SUMMARY = "recording.json"
PARTS = (SUMMARY, "tallies", "tallies.jsonl", "sources", "binaries", "samples")
TRACKED_ARGUMENTS = 64
BUFFER_TYPE = 0x10F0

_CAPACITY = 8192
_SETTINGS = ("capacity", "most_bytes", "refuses_binaries", "hashes_reads")
_HEAD = (*_SETTINGS, "used_bytes", "processes", "read_hash")
_COUNTERS = ("key", "count", "bytes", "swapped", "timed", "nanoseconds", "varying", "is_sampling")
_TALLY = np.dtype(
    [
        *((name, "<u8") for name in _COUNTERS),
        ("sample_bytes", "<u8", 3),
        ("first_values", "<u4", TRACKED_ARGUMENTS),
    ]
)
_TABLE = np.dtype([*((name, "<u8") for name in _HEAD), ("tallies", _TALLY, _CAPACITY)])


class Origin(IntEnum):
    """Where a kernel's code comes from."""

    SOURCE = 0
    BINARY = 1
    ELSEWHERE = 2


@dataclass(frozen=True)
class Tally:
    key: str
    count: int
    nbytes: int
    seconds: float
    # How often the layer ran a winner, or added its flag.
    swapped: int


@dataclass(frozen=True)
class Launches(Tally):
    """One kernel's launches that have one local size, and global sizes within a factor of 2."""

    kernel: str
    # The key of its source and options, or "" if the layer did not see them.
    source_key: str
    origin: Origin
    # False if it gets shared virtual memory, or arguments by a vendor's function.
    is_plain: bool
    device: str
    # Those of the first launch.
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    # The positions of the arguments whose values changed.
    varying: frozenset[int]

    @property
    def code(self) -> tuple[str, str]:
        """The same for a kernel's launches at all sizes."""
        return self.source_key, self.kernel


@dataclass(frozen=True)
class Buffers(Tally):
    """The buffers or images that one call has made. `seconds` is the time of those calls."""

    is_image: bool
    flags: int
    # The executable or library with that call, and its address there.
    file: str
    address: int
    # By kind, such as "write" or "map to read".
    transfers: dict[str, Tally] = field(default_factory=dict, compare=False)

    @property
    def moving_seconds(self) -> float:
        return self.seconds + sum(each.seconds for each in self.transfers.values())


@dataclass(frozen=True)
class Memory:
    """An argument that is a buffer or an image."""

    # The key of its `Buffers`.
    key: str
    # OpenCL's numbers for its type, and for an image's channel order and channel type.
    type: int
    format: tuple[int, ...]
    # An image's width, height and depth.
    shape: tuple[int, ...]
    # The first argument that is the same memory, and the earlier ones that overlap it in part.
    alias: int
    overlaps: tuple[int, ...]
    # Its bytes. Both are one array if the launch changed nothing.
    before: Array
    after: Array


@dataclass(frozen=True)
class Argument:
    """With none of the last three, it is local memory or a null pointer."""

    size: int
    value: bytes | None
    memory: Memory | None
    # OpenCL's numbers for normalized coordinates, addressing and filter.
    sampler: tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class Sample:
    """One launch, with its data."""

    global_size: tuple[int, ...]
    offset: tuple[int, ...]
    arguments: tuple[Argument, ...]

    @property
    def memories(self) -> dict[int, Memory]:
        return {at: each.memory for at, each in enumerate(self.arguments) if each.memory}


def is_recording(given: object) -> bool:
    return isinstance(given, str | Path) and (Path(given).expanduser() / SUMMARY).is_file()


def prepare(folder: Path, most_bytes: int, refuses_binaries: bool, hashes_reads: bool) -> None:
    """Makes an empty folder ready for the layer. With `most_bytes` of 0, it keeps no data."""
    for name in ("sources", "binaries", "samples"):
        (folder / name).mkdir(0o700)
    table = np.zeros((), _TABLE)
    table["capacity"], table["most_bytes"] = _CAPACITY, most_bytes
    table["refuses_binaries"], table["hashes_reads"] = refuses_binaries, hashes_reads
    (folder / "tallies").write_bytes(table.tobytes())
    (folder / "tallies.jsonl").touch()


def write_summary(folder: Path, program: str, seconds: float, ending: str) -> None:
    summary = {"format": FORMAT, "program": program, "seconds": seconds, "ending": ending}
    (folder / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")


class Recording:
    """Its kernels and its buffers are in the order of their time, the longest first."""

    def __init__(self, given: str | Path) -> None:
        folder = self.folder = Path(given).expanduser()
        self.kernels: list[Launches] = []
        self.buffers: list[Buffers] = []
        self.build_seconds = 0.0
        with self._reading():
            summary = json.loads((folder / SUMMARY).read_bytes())
            if summary["format"] > FORMAT:
                raise RequestError(f"{folder} comes from a newer cltune. Upgrade cltune.")
            self.program, self.seconds = str(summary["program"]), float(summary["seconds"])
            # Completes "The program ...". It is "" if the program ended with status 0.
            self.ending = str(summary["ending"])
            (table,) = np.fromfile(folder / "tallies", _TABLE)
            self.processes, self.most_bytes = int(table["processes"]), int(table["most_bytes"])
            # A hash of what the program's blocking reads gave, in any order.
            self.read_hash = int(table["read_hash"])
            self._read_tallies(table["tallies"][table["tallies"]["key"] > 0])
        self.kernels.sort(key=lambda each: (-each.seconds, each.key))
        self.buffers.sort(key=lambda each: (-each.moving_seconds, each.key))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except RequestError:
            raise
        except (OSError, ValueError, LookupError, TypeError, OverflowError) as error:
            raise RequestError(
                f"Cannot read the recording {self.folder}: {error}. Copy the whole folder again, "
                "or record the program again."
            ) from None

    def _read_tallies(self, rows: Array) -> None:
        by_key = {f"{row['key']:016x}": row for row in rows}
        transfers, binaries = [], self.binaries()
        # What follows the last line end is a line that a full disk has cut short.
        for line in (self.folder / "tallies.jsonl").read_bytes().split(b"\n")[:-1]:
            facts = json.loads(line)
            row = by_key[facts["key"]]
            tally = _tally(facts["key"], row)
            if "kernel" in facts and tally.count:
                source_key = binaries.get(facts["binary"]) or _key(facts["source"])
                self.kernels.append(_launches(tally, facts, source_key, int(row["varying"])))
            elif "memory" in facts:
                self.buffers.append(_buffers(tally, facts))
            elif "transfer" in facts:
                transfers.append((facts["of"], str(facts["transfer"]), tally))
            elif "build" in facts:
                self.build_seconds = tally.seconds
        buffers = {each.key: each for each in self.buffers}
        for key, kind, tally in transfers:
            if key in buffers:
                buffers[key].transfers[kind] = tally

    @property
    def kernel_seconds(self) -> float:
        return sum(each.seconds for each in self.kernels)

    @property
    def moving_seconds(self) -> float:
        return sum(each.moving_seconds for each in self.buffers)

    def space_name(self, launches: Launches) -> str:
        """`PROGRAM:KERNEL`. If several builds have that kernel, the start of a key follows."""
        name = printable(f"{self.program}:{launches.kernel}")
        keys = {each.source_key for each in self.kernels if each.kernel == launches.kernel}
        return f"{name}:{launches.source_key[:4]}" if len(keys) > 1 else name

    def source(self, launches: Launches) -> tuple[str, str]:
        """The kernel's source and its compiler options."""
        with self._reading():
            text = (self.folder / "sources" / launches.source_key).read_bytes()
        options, _, source = text.decode(errors="replace").partition("\n")
        return source, options

    def binaries(self) -> dict[str, str]:
        """For the hash of each binary that the program took from a build, its source's key."""
        with self._reading():
            files = (self.folder / "binaries").glob("?" * 16)
            return {file.name: _key(file.read_text().strip()) for file in files}

    def samples(self, launches: Launches) -> list[Sample]:
        """In the order in which they ran. Their data stays on disk until it is used."""
        rank = len(launches.global_size)
        files = sorted((self.folder / "samples").glob(f"{launches.key}-?.json"))
        with self._reading():
            return [_sample(file, rank) for file in files]

    def drop_samples(self, launches: Launches) -> None:
        for file in (self.folder / "samples").glob(f"{launches.key}-*"):
            file.unlink()


def _key(text: str) -> str:
    """A key becomes part of a path."""
    if not re.fullmatch("[0-9a-f]{16}", text):
        raise ValueError(f"{text!r} is no key")
    return text


def _tally(key: str, row: np.void) -> Tally:
    count, timed = int(row["count"]), int(row["timed"])
    # The program may have ended before the last commands were timed.
    seconds = int(row["nanoseconds"]) / 1e9 * count / timed if timed else 0.0
    return Tally(key, count, int(row["bytes"]), seconds, int(row["swapped"]))


def _text(in_hex: str) -> str:
    return bytes.fromhex(in_hex).decode(errors="replace")


def _numbers(listed: Any) -> tuple[int, ...]:
    return tuple(map(int, listed))


def _launches(tally: Tally, facts: Mapping[str, Any], source_key: str, varying: int) -> Launches:
    rank, local = facts["rank"], _numbers(facts["local"])
    return Launches(
        **vars(tally),
        kernel=_text(facts["kernel"]),
        source_key=source_key if int(source_key, 16) else "",
        origin=Origin(facts["origin"]),
        is_plain=bool(facts["is_plain"]),
        device=str(facts["device"]),
        global_size=_numbers(facts["global"])[:rank],
        local_size=local[:rank] if local[0] else None,
        varying=frozenset(at for at in range(TRACKED_ARGUMENTS) if varying >> at & 1),
    )


def _buffers(tally: Tally, facts: Mapping[str, Any]) -> Buffers:
    return Buffers(
        **vars(tally),
        is_image=facts["memory"] != BUFFER_TYPE,
        flags=int(facts["flags"]),
        file=_text(facts["file"]),
        address=int(facts["address"]),
    )


def _sample(file: Path, rank: int) -> Sample:
    facts, data_file = json.loads(file.read_bytes()), file.with_suffix(".bin")
    # NumPy cannot map an empty file.
    is_empty = not data_file.stat().st_size
    data = np.zeros(0, np.uint8) if is_empty else np.asarray(np.memmap(data_file, mode="r"))
    arguments = [
        Argument(
            size=int(each["size"]),
            value=bytes.fromhex(each["value"]) if "value" in each else None,
            memory=_memory(each["memory"], data) if "memory" in each else None,
            sampler=_numbers(each["sampler"]) if "sampler" in each else None,
        )
        for each in facts["arguments"]
    ]
    return Sample(_numbers(facts["global"])[:rank], _numbers(facts["offset"])[:rank], (*arguments,))


def _memory(facts: Mapping[str, Any], data: Array) -> Memory:
    parts = {facts[when]: data[facts[when] :][: facts["bytes"]] for when in ("before", "after")}
    if any(part.size != facts["bytes"] for part in parts.values()):
        raise ValueError("a file in samples/ is cut short")
    return Memory(
        key=str(facts["key"]),
        type=int(facts["type"]),
        format=_numbers(facts["format"]),
        shape=_numbers(facts["shape"]),
        alias=int(facts["alias"]),
        overlaps=_numbers(facts["overlaps"]),
        before=parts[facts["before"]],
        after=parts[facts["after"]],
    )
