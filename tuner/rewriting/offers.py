"""Finds out which rewrites a kernel can have, and says why it cannot have the others."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from tuner.clc.tree import LOOPS, find, line_number
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.rewrites import REWRITES, Rewrites, values_of
from tuner.rewriting.syntax import ObstacleError
from tuner.rewriting.variant import OriginalLaunch, variant
from tuner.rewriting.vector_values import Lanes
from tuner.space.source import locate
from tuner.trial import Value

_A_GROUP = Rewrites(local_x=4, local_y=4, local_z=2)
# A config that has a rewrite. If it can be made, so can those with the rewrite's other values.
_TRIALS = {
    "local_size": _A_GROUP,
    "merge_x": Rewrites(merge_x=2),
    "merge_y": Rewrites(merge_y=2),
    "merge_z": Rewrites(merge_z=2),
    "vector": Rewrites(vector=2),
    "vector_loop": Rewrites(vector_loop=2),
    "swap_axes": Rewrites(swap_axes="xy"),
    "split_sum": replace(_A_GROUP, split_sum=4),
    "local_memory": replace(_A_GROUP, local_tile=8),
    "clamp_edges": Rewrites(merge_x=2, clamp_edges=True),
    "restrict": Rewrites(restrict=True),
    "constant_sizes": Rewrites(constant_sizes=True),
    "private_sum": Rewrites(private_sum=True),
    "unroll": Rewrites(unroll=2),
    "fast_math": Rewrites(),
}
_OF_LOOPS = ("vector_loop", "split_sum", "local_memory", "clamp_edges", "private_sum", "unroll")


def cause_of(obstacle: ObstacleError, source: str) -> str:
    """With the user's own file and line, if the obstacle has one."""
    node = obstacle.node
    place = node is not None and locate(source, line_number(node))
    has_line = place and any(each.coord for each in find(node, object))
    return f"{obstacle} ({place[0]})" if place and has_line else str(obstacle)


class Offer:
    """The parameters that one kernel gets. `allowed` has the rewrites that the user allows."""

    def __init__(
        self, kernel: Kernel, launch: OriginalLaunch, allowed: Collection[str], has_group: bool
    ) -> None:
        self._kernel, self._launch, self._has_group = kernel, launch, has_group
        self.params: dict[str, tuple[Value, ...]] = {}
        # Each rewrite that was left out, or that axis of `merge`.
        self.obstacles: dict[str, ObstacleError] = {}
        # A grid that is not known makes each edge count, so the trial covers all sizes.
        self._for_trials = replace(launch, grid=None)
        # The loops of the other rewrites may need this one first.
        for name in sorted(_TRIALS, key=lambda name: name != "private_sum"):
            rewrite = "merge" if name.startswith("merge") else name
            own = REWRITES[rewrite] if name == rewrite else (name, name.replace("merge", "strided"))
            values = {each: values_of(each, launch.rank) for each in own}
            values = {each: listed for each, listed in values.items() if len(listed) > 1}
            if rewrite not in allowed or not values:
                continue
            try:
                self._try(name)
                self.params |= values
            except ObstacleError as obstacle:
                self.obstacles[name] = obstacle
        if not has_group:
            self.params.pop("local_by_driver", None)
        order = [name for names in REWRITES.values() for name in names]
        self.params = {name: self.params[name] for name in order if name in self.params}

    def _try(self, name: str) -> None:
        trial = replace(
            _TRIALS[name], private_sum=name == "private_sum" or "private_sum" in self.params
        )
        if name in _OF_LOOPS and not find(self._kernel.function.body, *LOOPS):
            raise ObstacleError("it has no loop")
        if self._launch.keeps_groups and not self._has_group and trial.changes_the_grid:
            raise ObstacleError("it uses its work-group, whose size the launch does not give")
        launch = replace(self._for_trials, group=None)
        variant(self._kernel, launch, trial, Lanes(2, trusted=()))
        if name in ("split_sum", "local_memory") and "local_x" not in self.params:
            raise ObstacleError("it needs the rewrite local_size")

    def needs_private_sum(self) -> list[str]:
        """The parameters whose conditions hold only after `private_sum`."""
        found = []
        for name in _OF_LOOPS if "private_sum" in self.params else ():
            parameter = REWRITES[name][0]
            try:
                if parameter in self.params:
                    variant(self._kernel, self._for_trials, _TRIALS[name], Lanes(2, trusted=()))
            except ObstacleError:
                found.append(parameter)
        return found

    def notes(self, source: str) -> list[str]:
        by_cause = defaultdict(list)
        for name, obstacle in self.obstacles.items():
            by_cause[cause_of(obstacle, source)].append(name)
        return [f"{', '.join(names)}: {cause}" for cause, names in by_cause.items()]
