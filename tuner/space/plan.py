"""A plan: the source, launches and buffers of one config at one size, as plain data."""

import hashlib
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tuner.errors import RequestError
from tuner.expr.formula import ITERATION, Formula, Scalars
from tuner.space.size import MAX_DIMENSION

Array = NDArray[Any]
Arrays = dict[str, Array]
Role = Literal["in", "out", "inout", "scratch"]
_WHOLE = (int, np.integer)
# The number of a group's repetition, from 0. To a formula it is one more scalar.
GROUP_ITERATION = "group_iteration"
# Marks a field that older releases lack. At its default it is no part of a stored key.
ADDED = "added"
THE_GROUP = "the group of launches"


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
class ImagePlan:
    """A buffer that a kernel gets as an image."""

    name: str
    has_channel_axis: bool = False
    normalized: bool = False
    # Whether the buffer is copied into the image before the launch, and back after it.
    loads: bool = True
    stores: bool = False

    @property
    def access(self) -> str:
        """OpenCL's name of its flag, without `CL_MEM_`."""
        if not self.stores:
            return "READ_ONLY"
        return "READ_WRITE" if self.loads else "WRITE_ONLY"


@dataclass(frozen=True)
class SamplerPlan:
    """OpenCL's names of the modes, without `CL_ADDRESS_` and `CL_FILTER_`."""

    normalized: bool
    addressing: str
    filter: str


@dataclass(frozen=True)
class Choice:
    """One of several buffers. Each repetition of a launch computes the index anew."""

    options: tuple[str | ImagePlan, ...]
    index: Formula


# A string is a buffer's name, and None is a null pointer.
Argument = str | np.generic | LocalBytes | ImagePlan | SamplerPlan | Formula | Choice | None


def buffer_name(argument: Argument) -> str | None:
    if isinstance(argument, ImagePlan):
        return argument.name
    return argument if isinstance(argument, str) else None


def resolved(argument: Argument, scalars: Scalars) -> Argument:
    """The argument in a call's first repetition."""
    if isinstance(argument, Choice):
        index: int = argument.index(scalars)
        return argument.options[index]
    return argument(scalars) if isinstance(argument, Formula) else argument


@dataclass(frozen=True)
class LaunchPlan:
    kernel: str
    args: tuple[Argument, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    repeat: int | Formula = 1
    # Each argument that is a row pitch: its position, its buffer, and the axes of a row.
    pitches: tuple[tuple[int, str, int], ...] = ()
    # How often its group repeats, if it is in one. A plan's group is its last launches.
    group_repeat: int | Formula | None = field(default=None, metadata={ADDED: True})

    @cached_property
    def memory_arguments(self) -> list[tuple[int, str | ImagePlan]]:
        return [(at, x) for at, x in enumerate(self.args) if isinstance(x, str | ImagePlan)]

    @cached_property
    def possible_arguments(self) -> list[Argument]:
        """The arguments, with all options in place of each choice."""
        return [x for y in self.args for x in (y.options if isinstance(y, Choice) else [y])]

    @cached_property
    def images(self) -> list[ImagePlan]:
        return list(dict.fromkeys(x for x in self.possible_arguments if isinstance(x, ImagePlan)))

    @cached_property
    def call_arguments(self) -> list[tuple[int, Formula]]:
        """The arguments that change from call to call, and not within one."""
        formulas = ((at, x) for at, x in enumerate(self.args) if isinstance(x, Formula))
        return [(at, formula) for at, formula in formulas if not self.varies(formula)]

    @cached_property
    def iteration_arguments(self) -> list[tuple[int, Choice | Formula]]:
        return [
            (at, each)
            for at, each in enumerate(self.args)
            if isinstance(each, Choice) or (isinstance(each, Formula) and self.varies(each))
        ]

    def varies(self, formula: Formula) -> bool:
        """Whether one of its formulas changes within a call."""
        is_grouped = self.group_repeat is not None
        return ITERATION in formula.names or (is_grouped and GROUP_ITERATION in formula.names)

    def count(self, scalars: Scalars) -> int:
        """How often it runs in a call with these scalars, or in one repetition of its group."""
        return count_of(self.kernel, self.repeat, scalars)


def spelt_count(repeat: int | Formula) -> tuple[str, tuple[str, ...]]:
    """Its text and the names in that, for use in another formula."""
    return (repeat.text, repeat.names) if isinstance(repeat, Formula) else (str(repeat), ())


def count_of(subject: str, repeat: int | Formula, scalars: Scalars) -> int:
    return checked_count(subject, repeat(scalars) if isinstance(repeat, Formula) else repeat)


def checked_count(subject: str, count: Any) -> int:
    if not (isinstance(count, _WHOLE) and 0 <= count <= MAX_DIMENSION):
        raise RequestError(
            f"{subject} cannot repeat {count} times. "
            f"Give a whole number from 0 to {MAX_DIMENSION:,} (divide with //)."
        )
    return operator.index(count)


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
    # The default of each named scalar. With a group, also the first `GROUP_ITERATION`.
    scalars: Scalars = field(default_factory=dict, hash=False)

    @cached_property
    def repeats(self) -> bool:
        return bool(self.group) or any(launch.repeat != 1 for launch in self.launches)

    @cached_property
    def group(self) -> tuple[LaunchPlan, ...]:
        """The launches that repeat together. The others run before them."""
        return tuple(launch for launch in self.launches if launch.group_repeat is not None)

    def counts(self, scalars: Scalars) -> list[int]:
        """How often each launch repeats on its own, and then how often the group does."""
        scalars = {**self.scalars, **scalars}
        counts = [launch.count(scalars) for launch in self.launches]
        if self.group:
            counts.append(count_of(THE_GROUP, self.group[0].group_repeat or 0, scalars))
        return counts

    @cached_property
    def is_plain(self) -> bool:
        """Whether each launch runs once, with no image."""
        return not (self.repeats or self.images) and not any(
            launch.iteration_arguments for launch in self.launches
        )

    @cached_property
    def pitched_rows(self) -> dict[str, int]:
        """The bytes in a row of each buffer whose pitch is given to every kernel that uses it."""
        shapes = {buffer.name: (*buffer.shape, buffer.dtype.itemsize) for buffer in self.buffers}
        rows = {name: axes for launch in self.launches for _, name, axes in launch.pitches}
        for launch in self.launches:
            without = {buffer_name(argument) for argument in launch.possible_arguments}
            without -= {name for _, name, _ in launch.pitches}
            rows = {name: axes for name, axes in rows.items() if name not in without}
        return {name: math.prod(shapes[name][-axes - 1 :]) for name, axes in rows.items()}

    @cached_property
    def images(self) -> dict[ImagePlan, BufferPlan]:
        named = {buffer.name: buffer for buffer in self.buffers}
        return {image: named[image.name] for launch in self.launches for image in launch.images}

    @cached_property
    def program_key(self) -> str:
        return digest(self.source, self.options)

    @property
    def key(self) -> str:
        """Changes when a timing of this plan would no longer hold. Float scalars do not count."""
        return f"{launch_key(self.launches, self.buffers)}-{self.program_key}"

    def without_pitches(self) -> "Plan":
        """The same plan, for which a crop is copied. Its kernels get the pitch 0."""
        if not self.pitched_rows:
            return self
        overlap = self.overlap
        if overlap:
            chunks = (replace(x, plan=x.plan.without_pitches()) for x in overlap.chunks)
            overlap = replace(overlap, chunks=tuple(chunks))
        launches = tuple(replace(launch, pitches=()) for launch in self.launches)
        return replace(self, launches=launches, overlap=overlap)

    def memory(self, buffer: BufferPlan) -> str:
        if buffer.role == "scratch":
            return "copy"
        return self.memory_in if buffer.is_input else self.memory_out


def launch_key(launches: Sequence[LaunchPlan], buffers: Sequence[BufferPlan]) -> str:
    """The first half of a plan's key. It can be computed without rendering the source."""
    described: list[object] = []
    for launch in launches:
        arguments = [_shape_of(argument) for argument in launch.args]
        parts = (launch.kernel, launch.global_size, launch.local_size, arguments)
        if launch.group_repeat is not None:
            described.append((*parts, launch.repeat, launch.group_repeat))
        else:
            described.append(parts if launch.repeat == 1 else (*parts, launch.repeat))
    return digest(described, [(b.name, b.role, b.shape, b.dtype.str) for b in buffers])


class _Unquoted(str):
    __repr__ = str.__str__


def _shape_of(argument: Argument) -> object:
    if isinstance(argument, np.generic):
        return argument.dtype.str, argument.item() if argument.dtype.kind in "iu" else None
    if isinstance(argument, ImagePlan) and argument == ImagePlan(argument.name):
        # Stored keys spell it this way.
        return _Unquoted(f"Image(name={argument.name!r})")
    return argument.nbytes if isinstance(argument, LocalBytes) else argument
