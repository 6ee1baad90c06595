"""Turns declared launches and splits into grids, arguments and chunks for one config."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.hardware.device import Device
from tuner.space.declarations import Buffer, Launch, Local, Split
from tuner.space.expression import Expression, Scope
from tuner.space.plan import Argument, Image, LaunchPlan, LocalBytes

CHUNK_COUNTS = (1, 4, 8, 16, 32)
# A smaller chunk would take longer to enqueue than to move.
LEAST_CHUNK_BYTES = 2**18
_COMBINATIONS = ("sum", "min", "max")
# With a multiple of this many rows, each chunk is as well aligned as the whole array.
_ROUND_ROWS = 16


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


class LaunchRule:
    """A `Launch` with its names resolved."""

    def __init__(
        self, launch: Launch, buffers: Collection[str], dims: Collection[str], scope: Scope
    ) -> None:
        self.kernel, self._buffers = launch.kernel, buffers
        self.when, self.global_size, self.local_size, own_bytes = (
            scope.expression(f"{name} of {self.kernel}", getattr(launch, name))
            for name in ("when", "global_size", "local_size", "local_bytes")
        )
        self.local_bytes = [own_bytes]
        # A buffer's name, or an expression.
        self.args: list[str | Expression] = []
        for position, given in enumerate(launch.args):
            label = f"argument {position} of {self.kernel}"
            if isinstance(given, Local):
                self.local_bytes.append(scope.expression(label, given.nbytes))
                self.args.append(self.local_bytes[-1])
            elif not (isinstance(given, str) and given.isidentifier()):
                self.args.append(scope.expression(label, given))
            elif given in dims:
                self.args.append(Expression(label, (given,), np.int32, positional=True))
            elif given in buffers:
                self.args.append(given)
            else:
                hint = suggestion(given, [*buffers, *dims])
                raise RequestError(
                    f"{label} is {given!r}, which is no buffer or dimension. {hint} "
                    f'For a scalar, give its type, as in "int32({given})".'
                )

    def limits(self, device: Device) -> list[Expression]:
        """Constraints that keep a launch within what the device can do."""

        def group_fits(**values: Any) -> bool:
            group = self._group(values) or ()
            within = all(1 <= n <= m for n, m in zip(group, device.max_group_shape, strict=False))
            return within and math.prod(group) <= device.max_group_size

        def local_fits(**values: Any) -> bool:
            return bool(sum(part(values) for part in self.local_bytes) <= device.local_memory)

        def has_work(**values: Any) -> bool:
            return all(
                n >= 1 for n in whole_numbers(self.global_size.label, self.global_size(values))
            )

        local_needs = tuple({name: 0 for part in self.local_bytes for name in part.needs})
        limits = [
            (f"the limit of {device.max_group_size} work-items", self.local_size.needs, group_fits),
            (f"the limit of {device.local_memory} local bytes", local_needs, local_fits),
            (f"an empty {self.global_size.label}", self.global_size.needs, has_work),
        ]
        return [self._if_launched(*limit) for limit in limits]

    def _if_launched(
        self, label: str, needs: tuple[str, ...], fits: Callable[..., bool]
    ) -> Expression:
        both = tuple(dict.fromkeys(needs + self.when.needs))
        return Expression(label, both, lambda **given: not self.when.holds(given) or fits(**given))

    def plan(self, values: Mapping[str, Any]) -> LaunchPlan:
        grid, group = extent(self.global_size.label, self.global_size(values)), self._group(values)
        if not 1 <= len(grid) <= 3 or (group is not None and len(group) != len(grid)):
            raise RequestError(
                f"{self.kernel} has the global_size {grid} and the local_size {group}. "
                "Give both the same number of axes, from 1 to 3."
            )
        if group is not None:
            grid = tuple(-(-n // step) * step for n, step in zip(grid, group, strict=True))
        args = tuple(self._argument(argument, values) for argument in self.args)
        return LaunchPlan(self.kernel, args, grid, group)

    def _group(self, values: Mapping[str, Any]) -> tuple[int, ...] | None:
        group = self.local_size(values)
        return None if group is None else whole_numbers(self.local_size.label, group)

    def _argument(self, argument: str | Expression, values: Mapping[str, Any]) -> Argument:
        if isinstance(argument, str):
            return argument
        value = argument(values)
        if argument in self.local_bytes:
            # OpenCL refuses zero bytes, which a variant without local memory would ask for.
            return LocalBytes(max(1, *whole_numbers(argument.label, value)))
        if isinstance(value, str | Image):
            name = value if isinstance(value, str) else value.name
            if name not in self._buffers:
                hint = suggestion(name, self._buffers)
                raise RequestError(f"{argument.label} is {name!r}, which is no buffer. {hint}")
            return value
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if isinstance(value, np.generic):
            return value
        raise RequestError(
            f"{argument.label} is a Python {type(value).__name__}. Give a scalar its type, as in "
            "np.int32(n) or np.float32(x), and wrap an array in tuner.In, Out or InOut."
        )


class SplitRule:
    """A `Split` with its names resolved."""

    def __init__(
        self, split: Split, buffers: Sequence[Buffer], dims: Collection[str], scope: Scope
    ) -> None:
        self.axis, self.combine = split.axis, split.combine
        if self.axis not in dims:
            hint = suggestion(str(self.axis), dims)
            raise RequestError(f"The split's axis {self.axis!r} is no dimension. {hint}")
        self.halo = scope.expression("the split's halo", split.halo)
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
        rest = shape if callable(shape) else shape[is_cut:]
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
        if step >= 4 * _ROUND_ROWS:
            step += -step % _ROUND_ROWS
        kept = [range(start, min(start + step, total)) for start in range(0, total, step)]
        return [(range(max(k.start - halo, 0), min(k.stop + halo, total)), k) for k in kept]
