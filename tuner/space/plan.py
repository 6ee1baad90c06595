"""A plan: the source, launches and buffers of one config at one size, as plain data."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tuner.space.argument_types import check_fields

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
    zeroed: bool = False

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @cached_property
    def is_input(self) -> bool:
        return self.role in ("in", "inout")

    @cached_property
    def is_output(self) -> bool:
        return self.role in ("out", "inout")


@dataclass(frozen=True)
class LocalBytes:
    nbytes: int


@dataclass(frozen=True)
class Image:
    """A kernel argument that passes a 2-D buffer as a read-only `image2d_t`.

    The buffer is copied into the image before the launch. That copy counts as kernel time.

    Args:
        name: The name of a buffer of float32, uint8 or uint16.

    Example:
        tuner.Image("photo")
    """

    name: str

    def __post_init__(self) -> None:
        check_fields(self)


# A buffer's name, a scalar, local memory or an image.
Argument = str | np.generic | LocalBytes | Image


@dataclass(frozen=True)
class LaunchPlan:
    kernel: str
    args: tuple[Argument, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None

    @cached_property
    def memory_arguments(self) -> list[tuple[int, str | Image]]:
        return [(at, each) for at, each in enumerate(self.args) if isinstance(each, str | Image)]

    @cached_property
    def images(self) -> list[Image]:
        return list(dict.fromkeys(each for each in self.args if isinstance(each, Image)))


@dataclass(frozen=True)
class Chunk:
    """A part of a call, with its own plan. It reads `rows`. Its outputs are valid for `kept`."""

    rows: range
    kept: range
    plan: "Plan"


@dataclass(frozen=True)
class Overlap:
    chunks: tuple[Chunk, ...]
    # The buffers that are cut along their first axis.
    cut: tuple[str, ...]
    # How the chunks' values of the other outputs are merged.
    combine: str | None

    @property
    def has_halo(self) -> bool:
        return self.chunks[0].rows != self.chunks[0].kept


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
    # How a call on host arrays is cut into chunks. A call on device arrays is never cut.
    overlap: Overlap | None = None

    @cached_property
    def images(self) -> dict[Image, BufferPlan]:
        named = {buffer.name: buffer for buffer in self.buffers}
        return {image: named[image.name] for launch in self.launches for image in launch.images}

    @cached_property
    def program_key(self) -> str:
        return digest(self.source, self.options)

    @property
    def key(self) -> str:
        """Changes when a timing of this plan would no longer hold. Float scalars do not count."""
        return f"{launch_key(self.launches, self.buffers)}-{self.program_key}"

    def memory(self, buffer: BufferPlan) -> str:
        if buffer.role == "scratch":
            return "copy"
        return self.memory_in if buffer.is_input else self.memory_out


def launch_key(launches: Sequence[LaunchPlan], buffers: Sequence[BufferPlan]) -> str:
    """The first half of a plan's key. It can be computed without rendering the source."""
    return digest(
        [(x.kernel, x.global_size, x.local_size, [*map(_shape_of, x.args)]) for x in launches],
        [(b.name, b.role, b.shape, b.dtype.str) for b in buffers],
    )


def _shape_of(argument: Argument) -> object:
    if isinstance(argument, np.generic):
        return argument.dtype.str, argument.item() if argument.dtype.kind in "iu" else None
    return argument.nbytes if isinstance(argument, LocalBytes) else argument
