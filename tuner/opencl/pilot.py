"""Runs a part of a launch's grid first, to foresee a kernel that would get its GPU reset."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pyopencl as cl

from tuner.errors import VariantError
from tuner.space.plan import LaunchPlan, Plan
from tuner.system import native

# On a part of its grid, such a kernel may do all of the work, or wait for a group that never runs.
_NEEDS_ITS_GRID = re.compile(r"\b(get_global_size|get_num_groups|atom(ic)?_\w+|volatile)\b")
# The first part has at most this many groups, and each later one grows by at most `_GROWTH`.
_FIRST_GROUPS, _GROWTH = 16, 8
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
        return min(native.gpu_limit_seconds(), _NVIDIA_SECONDS) if has_limit else math.inf
    return native.gpu_limit_seconds()


def require_in_time(
    plan: Plan, limit: float, seconds_of: Callable[[int, LaunchPlan], float]
) -> None:
    """Raises if a launch would take about `limit` seconds or more.

    `seconds_of(number, part)` runs the launches before that number, and then times the part.
    """
    if limit == math.inf or _NEEDS_ITS_GRID.search(plan.source):
        return
    for number, launch in enumerate(plan.launches):
        # Its arguments may be invalid at a step that leaves it out.
        if not launch.count(plan.scalars):
            continue
        seconds = _foreseen_seconds(launch, _MARGIN * limit, partial(seconds_of, number))
        if seconds >= _MARGIN * limit:
            raise VariantError(
                "timeout",
                f"{launch.kernel} would take about {seconds:,.1f} s, and this system resets a GPU "
                f"after {limit:.0f} s. So it ran only on a part of its grid. Use a smaller size.",
            )


def _foreseen_seconds(
    launch: LaunchPlan, allowed: float, seconds_of: Callable[[LaunchPlan], float]
) -> float:
    """Times ever larger parts of the grid, until it is clear whether the whole is in time."""
    grid = launch.global_size
    group = launch.local_size or tuple(math.gcd(length, 64) for length in grid)
    axis = max(range(len(grid)), key=lambda each: grid[each] // group[each])
    groups = grid[axis] // group[axis]
    if groups <= 1:
        return 0
    count, before = max(min(groups // _GROWTH, _FIRST_GROUPS), 1), math.inf
    while True:
        part_of_the_grid = (*grid[:axis], count * group[axis], *grid[axis + 1 :])
        part = replace(launch, global_size=part_of_the_grid, repeat=1, group_repeat=None)
        seconds = seconds_of(part)
        if seconds * _GROWTH > allowed:
            # A driver may have compiled the kernel at that launch.
            seconds = min(seconds, seconds_of(part))
        whole = seconds * groups / count
        # A small part leaves most of a GPU idle, so the next one may take no longer.
        is_busy = whole > 0.9 * before and seconds > allowed / 20
        larger = int(count * min(_GROWTH, allowed / 2 / seconds))
        if whole < allowed or is_busy or larger <= 1.2 * count:
            return whole
        count, before = larger, whole
