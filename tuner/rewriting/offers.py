"""Finds out which rewrites a kernel can have, and says why it cannot have the others."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc.tree import LOOPS, find, line_number, walk
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.rewrites import OFF, REWRITES, Rewrites, values_of
from tuner.rewriting.syntax import ObstacleError
from tuner.rewriting.variant import OriginalLaunch, variant
from tuner.rewriting.vector_values import Lanes
from tuner.space.source import locate
from tuner.trial import Value


class _Sample(NamedTuple):
    """A config with a rewrite. If it can be made, so can those with the rewrite's other values."""

    rewrite: str
    config: Rewrites
    needs_a_loop: bool = False
    # The rewrite's parameters that it stands for, if not all.
    fields: tuple[str, ...] = ()


_A_GROUP = Rewrites(local_x=4, local_y=4, local_z=2)
_SAMPLES = [
    # It comes first, because the other rewrites of loops may apply only after it.
    _Sample("private_sum", Rewrites(private_sum=True), needs_a_loop=True),
    _Sample("local_size", _A_GROUP),
    _Sample("merge", Rewrites(merge_x=2), fields=("merge_x", "strided_x")),
    _Sample("merge", Rewrites(merge_y=2), fields=("merge_y", "strided_y")),
    _Sample("merge", Rewrites(merge_z=2), fields=("merge_z", "strided_z")),
    _Sample("vector", Rewrites(vector=2)),
    _Sample("vector_loop", Rewrites(vector_loop=2), needs_a_loop=True),
    _Sample("swap_axes", Rewrites(swap_axes="xy")),
    _Sample("split_sum", replace(_A_GROUP, split_sum=4), needs_a_loop=True),
    _Sample("local_memory", replace(_A_GROUP, local_tile=8), needs_a_loop=True),
    _Sample("clamp_edges", Rewrites(merge_x=2, clamp_edges=True), needs_a_loop=True),
    _Sample("restrict", Rewrites(restrict=True)),
    _Sample("constant_sizes", Rewrites(constant_sizes=True)),
    _Sample("unroll", Rewrites(unroll=2), needs_a_loop=True),
]


def cause_of(obstacle: ObstacleError, source: str) -> str:
    """With the user's own file and line, if the obstacle has one."""
    if obstacle.node is None or not any(each.coord for each in walk(obstacle.node)):
        return str(obstacle)
    found = locate(source, line_number(obstacle.node))
    return f"{obstacle} ({found[0]})" if found else str(obstacle)


class Offer:
    """The parameters that one kernel gets. `allowed` has the rewrites that the user allows."""

    def __init__(
        self, kernel: Kernel, launch: OriginalLaunch, allowed: Collection[str], has_group: bool
    ) -> None:
        self._kernel, self._has_group = kernel, has_group
        # With no lengths known, each edge counts. So a sample stands for all sizes.
        self._launch = replace(launch, grid=None, group=None)
        self.params: dict[str, tuple[Value, ...]] = {}
        # By each rewrite that was left out, or that axis of `merge`.
        self._obstacles: dict[str, ObstacleError] = {}
        for sample in _SAMPLES:
            fields = sample.fields or REWRITES[sample.rewrite]
            values = {field: values_of(field, launch.rank) for field in fields}
            values = {field: listed for field, listed in values.items() if len(listed) > 1}
            if sample.rewrite in allowed and values:
                try:
                    self._try(sample, after_private_sum="private_sum" in self.params)
                    self.params |= values
                except ObstacleError as obstacle:
                    self._obstacles[fields[0] if sample.fields else sample.rewrite] = obstacle
        # On a CPU, the arrays of a large group that the driver chooses could overflow the stack.
        functions = [kernel.function, *kernel.functions_called_by(kernel.function)]
        if not has_group or any(find(each.body, c_ast.ArrayDecl) for each in functions):
            self.params.pop("local_by_driver", None)
        self.params = {field: self.params[field] for field in OFF if field in self.params}

    def _try(self, sample: _Sample, after_private_sum: bool) -> None:
        config = replace(sample.config, private_sum=True) if after_private_sum else sample.config
        if sample.needs_a_loop and not find(self._kernel.function.body, *LOOPS):
            raise ObstacleError("it has no loop")
        if self._launch.keeps_groups and not self._has_group and config.changes_the_grid:
            raise ObstacleError("it uses its work-group, whose size the launch does not give")
        variant(self._kernel, self._launch, config, Lanes(2, trusted=()))
        if sample.rewrite in ("split_sum", "local_memory") and "local_x" not in self.params:
            raise ObstacleError("they need the rewrite local_size")

    def needs_private_sum(self) -> list[str]:
        """The parameters whose conditions hold only after `private_sum`."""
        if "private_sum" not in self.params:
            return []
        found = []
        for sample in _SAMPLES:
            field = REWRITES[sample.rewrite][0]
            if sample.needs_a_loop and field in self.params:
                try:
                    self._try(sample, after_private_sum=False)
                except ObstacleError:
                    found.append(field)
        return found

    def notes(self, source: str) -> list[str]:
        by_cause = defaultdict(list)
        for name, obstacle in self._obstacles.items():
            by_cause[cause_of(obstacle, source)].append(name)
        return [f"{', '.join(names)}: {cause}" for cause, names in by_cause.items()]
