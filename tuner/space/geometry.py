"""Turns declared launches and splits into grids, arguments and chunks for one config."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Expression, Scope
from tuner.expr.formula import ITERATION, Formula, Scalars, deferred
from tuner.hardware.device import Device
from tuner.space.declarations import Buffer, Image, Launch, Local, Pitch, Sampler, Split
from tuner.space.plan import (
    GROUP_ITERATION,
    Argument,
    ImagePlan,
    LaunchPlan,
    LocalBytes,
    SamplerPlan,
)
from tuner.space.repeats import BufferOf, RepeatRule, in_a_group, only_if, split_condition
from tuner.space.scalars import Scalar, by_value

CHUNK_COUNTS = (1, 4, 8, 16, 32)
# A smaller chunk would take longer to enqueue than to move.
LEAST_CHUNK_BYTES = 2**18
_COMBINATIONS = ("sum", "min", "max")
# With a multiple of this many rows, each chunk is as well aligned as the whole array.
ROUND_ROWS = 16


def whole_numbers(label: str, given: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        raise RequestError(f"{label} is {given!r}. Give whole numbers (divide with //).") from None


def extent(label: str, given: Any) -> tuple[int, ...]:
    lengths = whole_numbers(label, given)
    if any(length < 1 for length in lengths):
        raise RequestError(f"{label} is {lengths}. Each length must be at least 1.")
    return lengths


class LaunchRule(RepeatRule):
    """A `Launch` with its names resolved."""

    # The launches whose limits hold in place of its own.
    limited_by: "Sequence[LaunchRule] | None" = None
    # In a group: the part of `when` that uses scalars or the iteration.
    when_in_a_call: Expression | None = None

    def __init__(
        self,
        launch: Launch,
        buffers: Mapping[str, Buffer],
        dims: Collection[str],
        scope: Scope,
        scalars: Scalars,
        is_grouped: bool,
    ) -> None:
        self.kernel, self._buffers, self._is_grouped = launch.kernel, buffers, is_grouped
        if is_grouped:
            launch = in_a_group(launch, [*scope.names, *scope.constants, *buffers])
            label = f"when of {self.kernel}"
            early, late = split_condition(label, launch.when, scalars)
            launch = replace(launch, when=early)
            if late:
                self.when_in_a_call = deferred(label, late, scope, scalars, False)
        self.when, self.global_size, self.local_size, own_bytes = (
            scope.expression(f"{name} of {self.kernel}", getattr(launch, name))
            for name in ("when", "global_size", "local_size", "local_bytes")
        )
        self.local_bytes = [own_bytes]
        self._is_repeated = launch.repeat is not None
        super().__init__(launch, buffers, scope, scalars)
        # A buffer's name, or an expression.
        self.args = [
            self._declared(f"argument {position} of {self.kernel}", given, dims, scope)
            for position, given in enumerate(launch.args)
        ]

    def changed(self, **fields: Any) -> "LaunchRule":
        other = copy(self)
        vars(other).update(fields)
        return other

    def _declared(
        self, label: str, given: Any, dims: Collection[str], scope: Scope
    ) -> str | Expression:
        if isinstance(given, Local):
            self.local_bytes.append(scope.expression(label, given.nbytes))
            return self.local_bytes[-1]
        if isinstance(given, Scalar):
            given = given.name
        elif isinstance(given, str) and given.isidentifier():
            if given in dims:
                return Expression(label, (given,), np.int32, positional=True)
            if given in self._buffers:
                return given
            is_own_counter = given == ITERATION and self._is_repeated
            if is_own_counter or (given == GROUP_ITERATION and self._is_grouped):
                given = f"int32({given})"
            elif given not in (*self._scalars, "None"):
                hint = suggestion(given, [*self._buffers, *dims, *self._scalars])
                raise RequestError(
                    f"{label} is {given!r}, which is no buffer, dimension or named scalar. {hint} "
                    f'For a parameter or a constant, give its type, as in "int32({given})".'
                )
        elif (value := by_value(given)) is not None:
            given = value
        return deferred(label, given, scope, self._scalars, self._is_repeated)

    def limits(self, device: Device) -> list[Expression]:
        """Constraints that keep a launch within what the device can do."""
        if self.limited_by is not None:
            return [limit for rule in self.limited_by for limit in rule.limits(device)]

        def group_fits(**values: Any) -> bool:
            group = self._group(values) or ()
            within = all(1 <= n <= m for n, m in zip(group, device.max_group_shape, strict=False))
            return within and math.prod(group) <= device.max_group_size

        def local_fits(**values: Any) -> bool:
            return bool(sum(part(values) for part in self.local_bytes) <= device.local_memory)

        def has_work(**values: Any) -> bool:
            grid = whole_numbers(self.global_size.label, self.global_size(values))
            return all(length >= 1 for length in grid)

        local_needs = tuple({name: 0 for part in self.local_bytes for name in part.needs})
        items, nbytes = device.max_group_size, device.local_memory
        return [
            self._if_launched(
                f"the limit of {items} work-items", self.local_size.needs, group_fits
            ),
            self._if_launched(f"the limit of {nbytes} local bytes", local_needs, local_fits),
            self._if_launched(
                f"an empty {self.global_size.label}", self.global_size.needs, has_work
            ),
        ]

    def _if_launched(
        self, label: str, needs: tuple[str, ...], fits: Callable[..., bool]
    ) -> Expression:
        both = tuple(dict.fromkeys(needs + self.when.needs))
        return Expression(label, both, lambda **given: not self.when.holds(given) or fits(**given))

    def plans(self, values: Mapping[str, Any], buffer_of: BufferOf) -> list[LaunchPlan]:
        """The launch, after the copies that its swaps need."""
        grid, group = extent(self.global_size.label, self.global_size(values)), self._group(values)
        if not 1 <= len(grid) <= 3 or (group is not None and len(group) != len(grid)):
            raise RequestError(
                f"{self.kernel} has the global_size {grid} and the local_size {group}. "
                "Give both the same number of axes, from 1 to 3."
            )
        if group is not None:
            grid = tuple(-(-n // step) * step for n, step in zip(grid, group, strict=True))
        given = [x if isinstance(x, str) else x(values) for x in self.args]
        args = tuple(map(self._argument, self.args, given))
        pitches = tuple((at, x.name, x.row_axes) for at, x in enumerate(given) if type(x) is Pitch)
        repeat = self._count(values)
        launch = LaunchPlan(self.kernel, args, grid, group, repeat, pitches)
        copies, swapped = self._swapped([launch], repeat, ITERATION, buffer_of)
        if self.when_in_a_call is None:
            return [*copies, *swapped]
        return [only_if(each, self.when_in_a_call(values)) for each in [*copies, *swapped]]

    def _group(self, values: Mapping[str, Any]) -> tuple[int, ...] | None:
        group = self.local_size(values)
        return None if group is None else whole_numbers(self.local_size.label, group)

    def _argument(self, argument: str | Expression, value: Any) -> Argument:
        if isinstance(argument, str):
            return argument
        if argument in self.local_bytes:
            # OpenCL refuses zero bytes, which a variant without local memory would ask for.
            return LocalBytes(max(1, *whole_numbers(argument.label, value)))
        return self.planned(argument, value)

    def planned(self, argument: Expression, value: Any) -> Argument:
        """Turns what an argument's expression gave into a part of a plan."""
        if value is None:
            return None
        if isinstance(value, str):
            return self._buffer(argument.label, value).name
        if isinstance(value, Image):
            return _image_plan(value, self._buffer(argument.label, value.name))
        if isinstance(value, Pitch):
            self._buffer(argument.label, value.name)
            return np.int64(0)
        if isinstance(value, Sampler):
            modes = (value.addressing.upper(), value.filter.upper())
            return SamplerPlan(bool(value.normalized), *modes)
        if isinstance(value, Scalar):
            raise RequestError(
                f"{argument.label} gives a tuner.Scalar. Put that in args or in scalars= itself."
            )
        example = value(self._scalars) if isinstance(value, Formula) else value
        if (fixed := by_value(example)) is None:
            raise RequestError(
                f"{argument.label} is a Python {type(example).__name__}. Give a scalar its type, "
                "as in np.int32(n) or np.float32(x), and wrap an array in tuner.In, Out or InOut."
            )
        return value if isinstance(value, Formula) else fixed

    def _buffer(self, label: str, name: object) -> Buffer:
        if not isinstance(name, str):
            raise RequestError(f"{label} wraps an array, as only define takes. Name a buffer.")
        if name not in self._buffers:
            hint = suggestion(name, self._buffers)
            raise RequestError(f"{label} is {name!r}, which is no buffer. {hint}")
        return self._buffers[name]


def has_channel_axis(image: Image, shape: Sequence[str | int]) -> bool:
    """An axis that is a dimension holds no channels, so a call's size never changes the answer."""
    if image.channel_axis is not None:
        return bool(image.channel_axis)
    return len(shape) == 3 and str(shape[-1]) in ("1", "2", "3", "4")


def _image_plan(image: Image, buffer: Buffer) -> ImagePlan:
    stores = image.access in ("write", "read_write")
    if stores and buffer.role == "in":
        raise RequestError(f"{buffer.name} is an input, so its image cannot be written.")
    channel_axis = has_channel_axis(image, () if callable(buffer.shape) else buffer.shape)
    loads = image.access != "write" or buffer.role == "inout"
    return ImagePlan(buffer.name, channel_axis, bool(image.normalized), loads, stores)


class SplitRule:
    """A `Split` with its names resolved."""

    def __init__(
        self,
        split: Split,
        buffers: Sequence[Buffer],
        dims: Collection[str],
        optional_dims: Mapping[str, int],
        scope: Scope,
    ) -> None:
        self.axis, self.combine = split.axis, split.combine
        if self.axis not in dims:
            hint = suggestion(str(self.axis), dims)
            raise RequestError(f"The split's axis {self.axis!r} is no dimension. {hint}")
        self.halo = scope.expression("the split's halo", split.halo)
        self.when = scope.expression("the split's when", split.when)
        if split.when is None:
            plain = [*optional_dims.values()]
            self.when = Expression(
                self.when.label, (*optional_dims,), lambda *values: [*values] == plain, True
            )
        shared = [buffer for buffer in buffers if buffer.role != "scratch"]
        self.cut = tuple(buffer.name for buffer in shared if self._is_cut(buffer, scope))
        if not self.cut:
            raise RequestError(f"No buffer's shape starts with {self.axis}. Split another axis.")
        for buffer in shared:
            if problem := self._why_it_cannot_split(buffer, has_halo=bool(split.halo)):
                raise RequestError(f"The split cannot work: {buffer.name} {problem}.")

    def _is_cut(self, buffer: Buffer, scope: Scope) -> bool:
        shape = buffer.shape
        is_cut = not callable(shape) and self.axis in shape[:1]
        rest = shape[1:] if is_cut and not callable(shape) else shape
        if self.axis in scope.expression(f"The shape of {buffer.name}", rest).needs:
            raise RequestError(
                f"The split cannot cut {buffer.name}. Give its shape as a list, "
                f"with {self.axis} as the first axis and nowhere else."
            )
        return is_cut

    def _why_it_cannot_split(self, buffer: Buffer, has_halo: bool) -> str:
        whole = buffer.name not in self.cut
        if buffer.role == "inout" and (whole or has_halo):
            return "is changed in place while other chunks read it. Make it an input and an output"
        if buffer.role == "out" and whole and has_halo:
            return "would count the rows of a halo twice. Leave the halo out"
        if buffer.role == "out" and whole and self.combine not in _COMBINATIONS:
            return f"gets a value from each chunk. Give combine= one of {', '.join(_COMBINATIONS)}"
        return ""

    def ranges(self, count: int, context: Mapping[str, Any]) -> list[tuple[range, range]]:
        """For each of up to `count` chunks, returns the rows that it reads and that it writes."""
        total, halo = context[self.axis], self.halo(context)
        if not isinstance(halo, int) or halo < 0:
            raise RequestError(f"The split's halo is {halo!r}. Give a whole number from 0 up.")
        step = -(-total // count)
        if step >= 4 * ROUND_ROWS:
            step += -step % ROUND_ROWS
        kept = [range(start, min(start + step, total)) for start in range(0, total, step)]
        return [(range(max(k.start - halo, 0), min(k.stop + halo, total)), k) for k in kept]
