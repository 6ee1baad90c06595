"""The launch of a variant, from the kernel's own launch and the rewrites.

When a C header is written, these functions get symbols in place of numbers. A symbol cannot be a
dict's key or be given to `isinstance`, so a few lines here are less direct than they could be.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tuner.expr.expression import Combined, Expression
from tuner.rewriting.rewrites import GRID_REWRITES, ORDERS, REWRITES, Rewrites
from tuner.space.geometry import LaunchRule

# A variant keeps its ids in ints, and goes past the edge by up to a group's work.
LONGEST_AXIS = 2**31 - 2**24
Lengths = tuple[Any, ...]
_OF_ITEMS = ("merge_x", "merge_y", "merge_z", "vector")


def lengths_of(given: Any) -> Lengths:
    return tuple(given) if given.__class__ in (tuple, list, np.ndarray, range) else (given,)


def ceil_div(length: Any, step: Any) -> Any:
    return (length + step - 1) // step


def whole_grid(grid: Any, group: Any) -> Lengths:
    """The work-items that a launch runs."""
    if group is None:
        return lengths_of(grid)
    pairs = zip(lengths_of(grid), lengths_of(group), strict=True)
    return tuple(ceil_div(length, step) * step for length, step in pairs)


def _new_grid(rewrites: Rewrites, grid: Any, group: Any) -> Lengths:
    whole = whole_grid(grid, group)
    order = next(order for name, order in ORDERS.items() if rewrites.swap_axes == name)
    x, *others = (ceil_div(whole[order[at]], rewrites.items[at]) for at in range(len(whole)))
    return x * rewrites.split_sum, *others


def new_group(rank: int, rewrites: Rewrites, group: Any) -> Any:
    if rewrites.local_by_driver:
        return None
    if rewrites.local_x:
        return rewrites.local_x * rewrites.split_sum, *rewrites.local[1:rank]
    return group


def smaller_group(rewrites: Rewrites, group: Any) -> Lengths:
    """For a kernel that keeps its groups."""
    return tuple(n // items for n, items in zip(lengths_of(group), rewrites.items, strict=False))


def _divides_the_group(rewrites: Rewrites, group: Any) -> Any:
    return sum(n % items for n, items in zip(lengths_of(group), rewrites.items, strict=False)) == 0


def _is_countable(rewrites: Rewrites, grid: Any, group: Any) -> Any:
    return max(whole_grid(grid, group)) <= LONGEST_AXIS or not rewrites.changes_the_grid


def _length(axis: int, rewrites: Rewrites, grid: Any, group: Any) -> Any:
    return np.int32(whole_grid(grid, group)[axis])


def _runs(is_the_new_launch: bool, rewrites: Rewrites, when: Any) -> Any:
    is_chosen = rewrites.changes_the_grid == is_the_new_launch
    return is_chosen and when


class VariantLaunches:
    """`names` has the name in the space of each of the kernel's parameters."""

    def __init__(
        self, rule: LaunchRule, rank: int, names: Mapping[str, str], keeps_groups: bool
    ) -> None:
        self._rule, self._rank, self._names, self._keeps_groups = rule, rank, names, keeps_groups
        self._sizes = rule.global_size, rule.local_size
        self._of_the_grid = [x for each in GRID_REWRITES for x in REWRITES[each] if x in names]

    def _expression(
        self, label: str, function: Callable[..., Any], uses: Iterable[str], *parts: Expression
    ) -> Expression:
        """`function` gets the rewrites that it `uses`, and the results of the parts."""
        names = tuple((field, self._names[field]) for field in uses if field in self._names)

        def called(*results: Any, **values: Any) -> Any:
            return function(Rewrites(**{field: values[name] for field, name in names}), *results)

        return Combined.of(f"{label} of {self._rule.kernel}", called, [x for _, x in names], parts)

    def rules(self, passes_grid: bool) -> list[LaunchRule]:
        """With `passes_grid`, a variant on a new grid gets the old grid's lengths as arguments.

        That takes a second launch, and each config runs one of the two.
        """
        rule = self._rule
        if not self._of_the_grid:
            return [rule]
        if self._keeps_groups:
            group = self._expression("local_size", smaller_group, _OF_ITEMS, rule.local_size)
        else:
            uses = [*REWRITES["local_size"], "split_sum"]
            group = self._expression(
                "local_size", partial(new_group, self._rank), uses, rule.local_size
            )
        grid = self._expression(
            "global_size", _new_grid, [*_OF_ITEMS, "swap_axes", "split_sum"], *self._sizes
        )
        # Only the group decides whether a device can run it. Limits that asked for the new grid, or
        # which launch runs, would tie all parameters together and make the search slow to start.
        limiting = rule.changed(local_size=group)
        new = limiting.changed(global_size=grid, limited_by=[limiting])
        if not passes_grid:
            return [new]
        lengths = [
            self._expression("the grid", partial(_length, axis), (), *self._sizes)
            for axis in range(self._rank)
        ]
        runs_old, runs_new = (
            self._expression("when", partial(_runs, is_new), self._of_the_grid, rule.when)
            for is_new in (False, True)
        )
        old = rule.changed(when=runs_old, limited_by=[])
        return [old, new.changed(when=runs_new, args=[*rule.args, *lengths])]

    def constraints(self, is_countable: bool) -> list[Expression]:
        """`is_countable` says that the grid is sure to be short enough."""
        found = []
        if not is_countable:
            for field in self._of_the_grid:
                found.append(
                    self._expression("The grid's length", _is_countable, [field], *self._sizes)
                )
        if self._keeps_groups and self._of_the_grid:
            label, group = "Merging within the work-group", self._rule.local_size
            found.append(self._expression(label, _divides_the_group, self._of_the_grid, group))
        return found
