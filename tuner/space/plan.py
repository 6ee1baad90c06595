"""What a config becomes for a size. Plain data: the search and the runtime both run this."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Role = Literal["in", "out", "inout", "scratch"]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class BufferPlan:
    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def is_input(self) -> bool:
        return self.role in ("in", "inout")

    @property
    def is_output(self) -> bool:
        return self.role in ("out", "inout")


@dataclass(frozen=True)
class LocalBytes:
    nbytes: int


# A buffer's name, a scalar, or local memory.
Argument = str | np.generic | LocalBytes


@dataclass(frozen=True)
class LaunchPlan:
    kernel: str
    args: tuple[Argument, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None


@dataclass(frozen=True)
class Plan:
    source: str
    options: tuple[str, ...]
    launches: tuple[LaunchPlan, ...]
    buffers: tuple[BufferPlan, ...]
    memory_in: str
    memory_out: str
    # The kernels may rely on each buffer starting at a multiple of this many bytes.
    alignment: int

    @property
    def program_key(self) -> str:
        return digest(self.source, self.options)

    @property
    def key(self) -> str:
        """Changes when a timing of this plan would no longer hold. Float scalars are data."""
        launches = [
            (launch.kernel, launch.global_size, launch.local_size, [*map(_shape_of, launch.args)])
            for launch in self.launches
        ]
        buffers = [(b.name, b.role, b.shape, b.dtype.str) for b in self.buffers]
        return digest(self.program_key, launches, buffers)

    def memory(self, buffer: BufferPlan) -> str:
        if buffer.role == "scratch":
            return "copy"
        return self.memory_in if buffer.is_input else self.memory_out


def _shape_of(argument: Argument) -> object:
    if isinstance(argument, np.generic):
        return argument.dtype.str, argument.item() if argument.dtype.kind in "iu" else None
    return argument.nbytes if isinstance(argument, LocalBytes) else argument
