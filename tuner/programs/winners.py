"""A winner as the layer gets it: a file with its conditions, and then its source.

`templates/layer/swap.c` reads these files, and checks the conditions at each launch.

    WINNERS/KEY/NAME.cl     a winner for the source and options with that key
    WINNERS/KEY/NAME.*.bin  the driver's binary of that winner, which the layer keeps
    WINNERS/KEY/exact       a search needed the same bits from that source, so later ones keep them
    WINNERS/binaries/HASH   the key of the source that a binary was built from
    WINNERS/buffers/KEY     the devices on which a call's buffers get CL_MEM_ALLOC_HOST_PTR
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tuner.frontends.capture.recording import Buffers, Launches, Recording, Sample
from tuner.frontends.capture.spaces import RecordedKernel
from tuner.rewriting.launches import ceil_div
from tuner.rewriting.rewriter import Rewriter
from tuner.rewriting.rewrites import ORDERS
from tuner.space.plan import Plan, digest
from tuner.space.problem import Problem
from tuner.system.files import write_atomically
from tuner.trial import Config

_FIRST_LINE = "// cltune winner, format 1"


class Axis(NamedTuple):
    """It has `factor` work-items for each `merged` along the original's axis `source`."""

    source: int
    merged: int
    factor: int
    # 0 if the driver chooses the local size.
    local: int


@dataclass(frozen=True)
class Winner:
    kernel: RecordedKernel
    source: str
    axes: tuple[Axis, ...]
    # Whether the original's global size follows its other arguments.
    takes_grid: bool
    # The value that each of these arguments must have, by its position.
    constants: dict[int, bytes]
    is_exact: bool
    # Its speed over the kernel as written.
    gain: float

    @classmethod
    def of(
        cls, kernel: RecordedKernel, problem: Problem, config: Config, is_exact: bool, gain: float
    ) -> Self:
        assert isinstance(problem.space.rewriter, Rewriter)
        (rewrites,) = problem.space.rewriter.rewrites(config)
        plan = problem.plan(config)
        (launch,), (original,) = plan.launches, problem.outline(problem.baseline).launches
        axes = [
            Axis(
                source=ORDERS[rewrites.swap_axes][at],
                merged=rewrites.items[at],
                factor=1 if at else rewrites.split_sum,
                local=launch.local_size[at] if launch.local_size else 0,
            )
            for at in range(len(launch.global_size))
        ]
        return cls(
            kernel=kernel,
            source=plan.source,
            axes=(*axes,),
            takes_grid=len(launch.args) > len(original.args),
            constants=kernel.constants if rewrites.constant_sizes else {},
            is_exact=is_exact,
            gain=gain,
        )

    def in_place_of(self, original: Plan) -> Plan:
        """The plan that the layer would run for this plan of the kernel as written."""
        (launch,) = original.launches
        grid = []
        for axis in self.axes:
            length = ceil_div(launch.global_size[axis.source], axis.merged) * axis.factor
            grid.append(ceil_div(length, axis.local) * axis.local if axis.local else length)
        added = map(np.int32, launch.global_size if self.takes_grid else ())
        changed = replace(
            launch,
            args=(*launch.args, *added),
            global_size=(*grid,),
            local_size=tuple(axis.local for axis in self.axes) if self.axes[0].local else None,
        )
        return replace(original, source=self.source, launches=(changed,))

    def may_get(self, kernel: RecordedKernel, sample: Sample) -> bool:
        """Whether a launch meets the conditions, apart from those on its global size."""
        own = self.kernel
        aliases = [(at, each.alias) for at, each in sample.memories.items() if each.alias != at]
        own_aliases = {at: each.alias for at, each in own.sample.memories.items()}
        return (
            kernel.launches.local_size == own.launches.local_size
            and len(sample.global_size) == len(self.axes)
            and kernel.has_offset == own.has_offset
            and all(own_aliases.get(at) == own_aliases.get(first) for at, first in aliases)
            and all(sample.arguments[at].value == value for at, value in self.constants.items())
        )

    def text(self, device: str) -> str:
        kernel, sample = self.kernel, self.kernel.sample
        launches, count = kernel.launches, len(sample.arguments)
        lines = [
            f"kernel {launches.kernel}",
            f"device {device}",
            # A variant can have variables that it never uses.
            f"options {kernel.options} -w",
            f"launch rank={len(self.axes)} arguments={count} takes_offset={kernel.has_offset:d} "
            f"takes_grid={self.takes_grid:d}",
        ]
        for at, axis in enumerate(self.axes):
            local = launches.local_size[at] if launches.local_size else 0
            lines.append(
                f"axis {at} global={sample.global_size[at]} local={local} source={axis.source} "
                f"merged={axis.merged} factor={axis.factor} new_local={axis.local}"
            )
        lines += [f"argument {at} {self._condition(at)}" for at in range(count)]
        lines.append(f"result exact={self.is_exact:d} gain={self.gain:.3g}")
        return "\n// ".join([_FIRST_LINE, *lines]) + f"\n\n{self.source}"

    def _condition(self, at: int) -> str:
        parameter, memory = self.kernel.parameters[at], self.kernel.sample.arguments[at].memory
        if value := self.constants.get(at):
            return f"constant bytes={len(value)} value={int.from_bytes(value, 'little')}"
        if not parameter.is_memory:
            return "anything"
        use = "written" if parameter.is_written else "read"
        return f"{use} alias={memory.alias if memory else at}"


@dataclass(frozen=True)
class StoredWinner:
    """A winner's file, with its conditions as text."""

    path: Path
    # The rest of each line of its conditions, by the line's first word, or by two as in "axis 0".
    fields: dict[str, str]
    source: str

    @classmethod
    def read(cls, path: Path) -> Self:
        head, _, source = path.read_text(encoding="utf-8", errors="replace").partition("\n\n")
        return cls(
            path, dict(re.findall(r"^// ((?:axis|argument) \d+|\w+) (.*)", head, re.M)), source
        )

    def numbers(self, field: str) -> dict[str, float]:
        pairs = re.findall(r"(\w+)=(\d[\d.e+]*)", self.fields.get(field, ""))
        return {name: float(value) for name, value in pairs}

    @property
    def code(self) -> tuple[str, str]:
        """As that of `Launches`."""
        return self.path.parent.name, self.fields["kernel"]

    @property
    def device(self) -> str:
        return self.fields.get("device", "")

    @property
    def files(self) -> list[Path]:
        return [*self.path.parent.glob(f"{self.path.name}*")]

    def remove(self) -> None:
        for file in self.files:
            file.unlink(missing_ok=True)

    @property
    def is_exact(self) -> bool:
        return bool(self.numbers("result").get("exact"))

    @property
    def has_constants(self) -> bool:
        return any(value.startswith("constant ") for value in self.fields.values())


class WinnersFolder:
    """The winners for one device. `device` has its name and its driver's versions."""

    def __init__(self, path: Path, device: str) -> None:
        self.path, self.device = path, device

    def _write(self, name: str, text: str) -> Path:
        # The layer runs what is here, so nobody else may write it.
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        # The layer adds the binaries that it sees later.
        (self.path / "binaries").mkdir(exist_ok=True)
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        write_atomically(text.encode(), path)
        return path

    def replace(self, kernel: RecordedKernel, winners: Sequence[Winner]) -> list[Path]:
        """Replaces the winners for the launches that are like the kernel's. Returns the files."""
        launches = kernel.launches
        aliases = [memory.alias for memory in kernel.sample.memories.values()]
        octaves = [length.bit_length() for length in launches.global_size]
        likeness = digest(self.device, octaves, launches.local_size, kernel.has_offset, aliases)
        stem = f"{launches.kernel[:100]}-{likeness[:8]}"
        for old in (self.path / launches.source_key).glob(f"{stem}-*"):
            old.unlink(missing_ok=True)
        return [
            self._write(
                f"{launches.source_key}/{stem}-{'constants' if each.constants else 'general'}.cl",
                each.text(self.device),
            )
            for each in winners
        ]

    def drop(self, launches: Launches) -> None:
        """Removes a kernel's winners at all sizes."""
        for stored in _stored_for(self.path, launches):
            if stored.device == self.device:
                stored.remove()

    def rounding_winners(self, recording: Recording) -> list[StoredWinner]:
        """Those that may not give the same bits as the kernel as written."""
        stored = stored_winners(self.path, recording)
        return [x for x in stored if x.device == self.device and not x.is_exact]

    def demand_same_bits(self, recording: Recording) -> None:
        """It holds for good, because programs that share a source also share its winners."""
        for key in {each.source_key for each in recording.kernels if each.source_key}:
            self._write(f"{key}/exact", "")
        for stored in self.rounding_winners(recording):
            stored.remove()

    def demands_same_bits(self, kernel: RecordedKernel) -> bool:
        return (self.path / kernel.launches.source_key / "exact").exists()

    def set_binaries(self, recording: Recording, key: str, are_right: bool) -> None:
        """Says whether the binaries that the recording has for a source do stand for it."""
        for name in (name for name, own in recording.binaries().items() if own == key):
            if are_right:
                self._write(f"binaries/{name}", f"{key}\n")
            else:
                (self.path / "binaries" / name).unlink(missing_ok=True)

    def set_flag(self, buffers: Buffers, is_on: bool) -> None:
        path = self.path / "buffers" / buffers.key
        devices = set(path.read_text().splitlines()) if path.exists() else set()
        devices = devices | {self.device} if is_on else devices - {self.device}
        if devices:
            self._write(f"buffers/{buffers.key}", "".join(f"{each}\n" for each in sorted(devices)))
            return
        # Without that folder, the layer need not look at any buffer.
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()


def _stored_for(folder: Path, launches: Launches) -> list[StoredWinner]:
    paths = sorted((folder / launches.source_key).glob("*.cl")) if launches.source_key else []
    stored = map(StoredWinner.read, paths)
    return [each for each in stored if each.fields.get("kernel") == launches.kernel]


def stored_winners(folder: Path, recording: Recording) -> list[StoredWinner]:
    """Those for the recording's kernels, on any device."""
    kernels = {each.code: each for each in recording.kernels}
    return [each for launches in kernels.values() for each in _stored_for(folder, launches)]
