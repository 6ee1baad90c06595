"""A launch's arguments and grid for each config, and the device limits that they imply."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.hardware.device import Device
from tuner.space.declarations import Launch, Local
from tuner.space.formula import Formula, formula, suggestion
from tuner.space.plan import Argument, Image, LaunchPlan, LocalBytes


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
        self,
        launch: Launch,
        buffers: Collection[str],
        dims: Collection[str],
        known: Collection[str],
    ) -> None:
        self.kernel, self._buffers = launch.kernel, buffers
        self.when = formula(f"when of {self.kernel}", launch.when, known)
        self._global = formula(f"global_size of {self.kernel}", launch.global_size, known)
        self._local = formula(f"local_size of {self.kernel}", launch.local_size, known)
        self._local_bytes = [formula(f"local_bytes of {self.kernel}", launch.local_bytes, known)]
        self._args: list[str | Formula] = []
        for position, given in enumerate(launch.args):
            label = f"argument {position} of {self.kernel}"
            if isinstance(given, Local):
                self._local_bytes.append(formula(label, given.nbytes, known))
                self._args.append(self._local_bytes[-1])
            elif not isinstance(given, str):
                self._args.append(formula(label, given, known))
            elif given in dims:
                self._args.append(Formula(label, (given,), _as_int32))
            elif given in buffers:
                self._args.append(given)
            else:
                hint = suggestion(given, [*buffers, *dims])
                raise RequestError(f"{label} is {given!r}, no buffer or dimension. {hint}")

    def limits(self, device: Device) -> list[Formula]:
        """Constraints that keep a launch within what the device can do."""

        def group_fits(**values: Any) -> bool:
            group = self._group(values) or ()
            within = all(1 <= n <= m for n, m in zip(group, device.max_group_shape, strict=False))
            return within and math.prod(group) <= device.max_group_size

        def local_fits(**values: Any) -> bool:
            return bool(sum(part(values) for part in self._local_bytes) <= device.local_memory)

        def has_work(**values: Any) -> bool:
            return all(n >= 1 for n in whole_numbers(self._global.label, self._global(values)))

        local_needs = tuple({name: 0 for part in self._local_bytes for name in part.needs})
        limits = [
            (f"the limit of {device.max_group_size} work-items", self._local.needs, group_fits),
            (f"the limit of {device.local_memory} local bytes", local_needs, local_fits),
            (f"an empty {self._global.label}", self._global.needs, has_work),
        ]
        return [self._if_launched(*limit) for limit in limits]

    def _if_launched(
        self, label: str, needs: tuple[str, ...], holds: Callable[..., bool]
    ) -> Formula:
        both = tuple(dict.fromkeys(needs + self.when.needs))
        return Formula(label, both, lambda **values: not self.when(values) or holds(**values))

    def plan(self, values: Mapping[str, Any]) -> LaunchPlan:
        grid, group = extent(self._global.label, self._global(values)), self._group(values)
        if not 1 <= len(grid) <= 3 or (group is not None and len(group) != len(grid)):
            raise RequestError(
                f"{self.kernel} has the global_size {grid} and the local_size {group}. "
                "Give both the same number of axes, from 1 to 3."
            )
        if group is not None:
            grid = tuple(-(-n // step) * step for n, step in zip(grid, group, strict=True))
        args = tuple(self._argument(argument, values) for argument in self._args)
        return LaunchPlan(self.kernel, args, grid, group)

    def _group(self, values: Mapping[str, Any]) -> tuple[int, ...] | None:
        group = self._local(values)
        return None if group is None else whole_numbers(self._local.label, group)

    def _argument(self, argument: str | Formula, values: Mapping[str, Any]) -> Argument:
        if isinstance(argument, str):
            return argument
        value = argument(values)
        if argument in self._local_bytes:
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


def _as_int32(**dimension: int) -> np.int32:
    return np.int32(*dimension.values())
