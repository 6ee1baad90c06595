"""The launch of a variant, from the kernel's own launch and the rewrites.

The functions of sizes also get symbols in place of numbers, when a C header is written.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from tuner.hardware.device import Device
from tuner.rewriting.rewrites import OF_THE_GRID, ORDERS, REWRITES, Rewrites
from tuner.space.expression import Combined, Expression
from tuner.space.geometry import LaunchRule

# A variant counts its places in ints, and goes past the edge by up to a group's work.
LONGEST_AXIS = 2**31 - 2**24
Lengths = tuple[Any, ...]


def lengths_of(given: Any) -> Lengths:
    return tuple(given) if given.__class__ in (tuple, list, np.ndarray) else (given,)


def _parts(length: Any, step: Any) -> Any:
    return (length + step - 1) // step


def whole_grid(grid: Any, group: Any) -> Lengths:
    """The work-items that a launch runs."""
    if group is None:
        return lengths_of(grid)
    pairs = zip(lengths_of(grid), lengths_of(group), strict=True)
    return tuple(_parts(length, step) * step for length, step in pairs)


def _grid(rewrites: Rewrites, grid: Any, group: Any) -> Lengths:
    own = whole_grid(grid, group)
    order = next(order for name, order in ORDERS.items() if rewrites.swap_axes == name)
    x, *others = (_parts(own[order[at]], rewrites.items[at]) for at in range(len(own)))
    return x * rewrites.split_sum, *others


def _new_group(rank: int, rewrites: Rewrites, group: Any) -> Any:
    if rewrites.local_by_driver:
        return None
    if rewrites.local_x:
        return rewrites.local_x * rewrites.split_sum, *rewrites.local[1:rank]
    return group


def _smaller_group(rewrites: Rewrites, group: Any) -> Lengths:
    return tuple(n // items for n, items in zip(lengths_of(group), rewrites.items, strict=False))


def _divides_the_group(rewrites: Rewrites, group: Any) -> Any:
    return sum(n % items for n, items in zip(lengths_of(group), rewrites.items, strict=False)) == 0


def _is_countable(rewrites: Rewrites, grid: Any, group: Any) -> Any:
    return max(whole_grid(grid, group)) <= LONGEST_AXIS or not rewrites.changes_the_grid


def _length(axis: int, rewrites: Rewrites, grid: Any, group: Any) -> Any:
    return np.int32(whole_grid(grid, group)[axis])


def _runs(is_new: bool, rewrites: Rewrites, when: Any) -> Any:
    return rewrites.changes_the_grid == is_new and when


class _SharingLimits(LaunchRule):
    """One of two launches, of which a config runs one. Its limits do not ask which that is.

    That would tie all parameters together, and make it slow to find the feasible configs.
    """

    def __init__(self, like: LaunchRule, limits: list[LaunchRule]) -> None:
        vars(self).update(vars(like))
        self._limiting = limits

    def limits(self, device: Device) -> list[Expression]:
        return [limit for rule in self._limiting for limit in rule.limits(device)]


class VariantLaunches:
    """`names` has the name in the space of each of the kernel's parameters."""

    def __init__(
        self, own: LaunchRule, rank: int, names: Mapping[str, str], keeps_groups: bool
    ) -> None:
        self._own, self._rank, self._names, self._keeps_groups = own, rank, names, keeps_groups
        self._sizes = own.global_size, own.local_size
        self._of_the_grid = [x for each in OF_THE_GRID for x in REWRITES[each] if x in names]

    def _expression(
        self, label: str, function: Callable[..., Any], uses: Iterable[str], *parts: Expression
    ) -> Expression:
        names = tuple((own, self._names[own]) for own in uses if own in self._names)

        def called(*results: Any, **values: Any) -> Any:
            return function(Rewrites(**{own: values[name] for own, name in names}), *results)

        return Combined.of(f"{label} of {self._own.kernel}", called, [x for _, x in names], parts)

    def rules(self, passes_grid: bool) -> list[LaunchRule]:
        """With `passes_grid`, a variant on a new grid gets the old grid's lengths as arguments."""
        own = self._own
        if not self._of_the_grid:
            return [own]
        items = ["merge_x", "merge_y", "merge_z", "vector"]
        if self._keeps_groups:
            group = self._expression("local_size", _smaller_group, items, own.local_size)
        else:
            local, function = (
                [*REWRITES["local_size"], "split_sum"],
                partial(_new_group, self._rank),
            )
            group = self._expression("local_size", function, local, own.local_size)
        uses = [*items, "swap_axes", "split_sum"]
        # Whether the grid is empty does not depend on the rewrites.
        limiting = _changed(own, local_size=group)
        new = _changed(
            _SharingLimits(limiting, [limiting]),
            global_size=self._expression("global_size", _grid, uses, *self._sizes),
        )
        if not passes_grid:
            return [new]
        lengths = [
            self._expression("the grid", partial(_length, axis), (), *self._sizes)
            for axis in range(self._rank)
        ]
        whens = [
            self._expression("when", partial(_runs, is_new), self._of_the_grid, own.when)
            for is_new in (False, True)
        ]
        old = _changed(_SharingLimits(own, []), when=whens[0])
        return [old, _changed(new, when=whens[1], args=[*own.args, *lengths])]

    def constraints(self, is_countable: bool) -> list[Expression]:
        """`is_countable` says that the grid is sure to be short enough."""
        found = []
        for name in () if is_countable else self._of_the_grid:
            found.append(self._expression("the grid's length", _is_countable, [name], *self._sizes))
        if self._keeps_groups and self._of_the_grid:
            label, group = "merging within the work-group", self._own.local_size
            found.append(self._expression(label, _divides_the_group, self._of_the_grid, group))
        return found


def _changed(rule: LaunchRule, **fields: Any) -> LaunchRule:
    other = copy(rule)
    vars(other).update(fields)
    return other
