"""The commands that one run has enqueued, and the time that each kernel took."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import pyopencl as cl

# A driver keeps memory for each launch that waits. So a long run queues at most this many.
_MOST_QUEUED = 4096
_START, _END = cl.profiling_info.START, cl.profiling_info.END


class Commands:
    """`events` has the first command and the latest ones. `is_timed` needs a profiling queue."""

    def __init__(self, is_timed: bool) -> None:
        self.events: list[cl.Event] = []
        self._kernels: list[str] = []
        self._is_timed = is_timed
        # The nanoseconds of the events that were dropped, by kernel.
        self._dropped: Counter[str] = Counter()

    @classmethod
    def of(cls, kernels: list[str], events: list[cl.Event]) -> Self:
        commands = cls(is_timed=True)
        commands._kernels, commands.events = kernels, events
        return commands

    def add(self, kernel: str, event: cl.Event) -> None:
        self.events.append(event)
        self._kernels.append(kernel)
        if len(self.events) > _MOST_QUEUED:
            older = slice(1, _MOST_QUEUED // 2)
            self.events[older.stop].wait()
            if self._is_timed:
                self._dropped.update(_nanoseconds(self._kernels[older], self.events[older]))
            del self.events[older], self._kernels[older]

    def ms_by_kernel(self) -> dict[str, float]:
        """The sum over each kernel's commands. It is empty if the timer missed a kernel."""
        totals = _nanoseconds(self._kernels, self.events)
        totals.update(self._dropped)
        if any(total <= 0 for total in totals.values()):
            return {}
        return {kernel: total / 1e6 for kernel, total in totals.items()}


def _nanoseconds(kernels: Sequence[str], events: Sequence[Any]) -> Counter[str]:
    totals: Counter[str] = Counter()
    if events:
        # With several threads, NVIDIA's events can be incomplete after the queue has finished.
        cl.wait_for_events(events)
    for kernel, event in zip(kernels, events, strict=True):
        totals[kernel] += event.get_profiling_info(_END) - event.get_profiling_info(_START)
    return totals
