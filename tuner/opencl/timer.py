"""Checks a device's event timer, and times kernels by the wall clock where that timer is wrong.

Rusticl 22 reports 1 ns for every kernel, and Apple silicon's times are about 42 times too short.
"""

from collections.abc import Callable
from time import perf_counter

import numpy as np
import pyopencl as cl

from tuner import folders
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.program import build, device_ms
from tuner.space.source import read_source

# In a run or a burst this long, the latency of one launch hardly matters.
BURST_MS = 10.0

_ROUNDS, _GROUP, _MOST_GROUPS = 4096, 32, 2**24
# For a long kernel, a good timer reports a share of the wall time within this range.
_LEAST_SHARE, _MOST_SHARE = 0.8, 1.1
# A busy machine can delay any one run, so a timer is rejected only after several long ones.
_REJECTING_MS, _REJECTING_RUNS = 60.0, 4

_faults: dict[cl.Device, str] = {}


def fault(queue: cl.CommandQueue) -> str:
    """Returns what is wrong with the device's event timer, or "". Each is checked once."""
    if queue.device not in _faults:
        _faults[queue.device] = check(queue)
    return _faults[queue.device]


def assume(queue: cl.CommandQueue, known_fault: str) -> None:
    """Uses the result of another process's check."""
    _faults[queue.device] = known_fault


def check(queue: cl.CommandQueue) -> str:
    """Tests the timer now, whatever has been assumed of it."""
    queue = sibling_queue(queue)
    source = read_source(folders.TEMPLATES / "checks" / "spin.cl")
    (kernel,) = build(queue.context, source).values()
    result = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, 4)
    most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device)
    group = min(_GROUP, most)

    def run(groups: int, rounds: int) -> tuple[float, float]:
        kernel.set_arg(0, result)
        kernel.set_arg(1, np.uint32(rounds))
        started = perf_counter()
        event = cl.enqueue_nd_range_kernel(queue, kernel, (groups * group,), (group,))
        event.wait()
        return (perf_counter() - started) * 1e3, device_ms([event])

    # In a shorter run, the launch's latency could pass for a wrong timer.
    telling_ms = max(BURST_MS / 2, 20 * min(run(1, 0)[0] for _ in range(3)))
    groups, long_runs = 1, 0
    while long_runs < _REJECTING_RUNS:
        run_ms, event_ms = run(groups, _ROUNDS)
        is_long = run_ms >= max(telling_ms, _REJECTING_MS) or groups == _MOST_GROUPS
        is_telling = is_long or run_ms >= telling_ms
        if is_telling and _LEAST_SHARE <= event_ms / run_ms <= _MOST_SHARE:
            return ""
        if is_long:
            long_runs += 1
        else:
            groups = min(groups * (8 if 8 * run_ms < telling_ms else 2), _MOST_GROUPS)
    return f"it reported {event_ms:.3g} ms for a kernel that took {run_ms:.0f} ms"


def wall_ms(work: Callable[..., object], *arguments: object) -> float:
    """Calls the function, and returns how long that took."""
    started = perf_counter()
    work(*arguments)
    return (perf_counter() - started) * 1e3


class Burst:
    """Times a launch by the wall clock: repeats it for `BURST_MS`, and divides by the count."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._count = queue, 1

    def ms(self, launch: Callable[[], object], reset: Callable[[], object] | None = None) -> float:
        """Both functions only enqueue. `reset` runs before each launch, and is not counted."""
        steps = [reset, launch] if reset else [launch]
        while (total := self._repeated_ms(steps)) < BURST_MS:
            self._count = int(self._count * 1.2 * BURST_MS / total) + 1
        if reset:
            # Noise could make the difference zero or negative, so keep a minimum.
            total = max(total - min(self._repeated_ms([reset]) for _ in range(2)), total / 20)
        return total / self._count

    def _repeated_ms(self, steps: list[Callable[[], object]]) -> float:
        self._queue.finish()
        started = perf_counter()
        for _ in range(self._count):
            for step in steps:
                step()
        self._queue.finish()
        return (perf_counter() - started) * 1e3
