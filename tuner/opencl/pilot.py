"""Runs a part of a launch's grid first, to foresee a kernel that would get its GPU reset."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import pyopencl as cl

from tuner.errors import VariantError
from tuner.space.plan import LaunchPlan, Plan
from tuner.system.watchdog import gpu_limit_seconds

# On a part of its grid, such a kernel may do all of the work, or wait for a group that never runs.
_NEEDS_ITS_GRID = re.compile(r"\b(get_global_size|get_num_groups|atom(ic)?_\w+|volatile)\b")
_GROWTH = 4
_SHARES = [_GROWTH**-power for power in (5, 4, 3, 2, 1)]
# A kernel may use this much of the limit. Its time varies, and a display takes some too.
_MARGIN = 0.75
# NVIDIA's driver tells whether it has a limit, but not how long that is under Linux.
_NVIDIA_SECONDS = 5.0


def limit_seconds(device: cl.Device) -> float:
    """How long a kernel may run before the system resets the device, as far as that is known."""
    if not device.type & cl.device_type.GPU:
        return math.inf
    with suppress(cl.Error, AttributeError):
        has_limit = device.kernel_exec_timeout_nv
        return min(gpu_limit_seconds(), _NVIDIA_SECONDS) if has_limit else math.inf
    return gpu_limit_seconds()


def require_in_time(
    plan: Plan, limit: float, seconds_of: Callable[[int, LaunchPlan], float]
) -> None:
    """Raises if a launch would take about `limit` seconds or more.

    `seconds_of(number, part)` runs the launches before that number, and then times the part.
    """
    if limit == math.inf or _NEEDS_ITS_GRID.search(plan.source):
        return
    for number, launch in enumerate(plan.launches):
        # A small part leaves most of a GPU idle, and so overstates the whole. Larger ones follow.
        estimate = 0.0
        for share, part in _parts(launch):
            seconds = seconds_of(number, part)
            if _GROWTH * seconds > _MARGIN * limit:
                # A driver may have compiled the kernel at that launch.
                seconds = seconds_of(number, part)
            estimate = seconds / share
            if estimate < _MARGIN * limit or _GROWTH * seconds > _MARGIN * limit:
                break
        if estimate >= _MARGIN * limit:
            raise VariantError(
                "timeout",
                f"{launch.kernel} would take about {estimate:,.1f} s, and this system resets a GPU "
                f"after {limit:.0f} s. So it ran only on a part of its grid. Use a smaller size.",
            )


def _parts(launch: LaunchPlan) -> Iterator[tuple[float, LaunchPlan]]:
    """Ever larger parts of the grid, in whole groups, each with its share of the work."""
    grid = launch.global_size
    group = launch.local_size or tuple(math.gcd(length, 64) for length in grid)
    axis = max(range(len(grid)), key=lambda each: grid[each] // group[each])
    groups = grid[axis] // group[axis]
    for count in sorted({int(groups * share) for share in _SHARES} - {0}):
        part = (*grid[:axis], count * group[axis], *grid[axis + 1 :])
        yield count / groups, replace(launch, global_size=part, repeat=1)
