"""Decides when a worker may use a device, in this search and among the user's other ones.

Locks keep other work away from a timing. Pauses keep a GPU from being reset again and again:
Windows crashes at the sixth reset in a minute.
"""

import math
import sys
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from tuner.errors import ResetError, VariantError
from tuner.hardware.device import Device
from tuner.space.plan import Plan
from tuner.system import cache
from tuner.system.processes import ReadWriteLock

# The time that a driver gets to recover.
_PAUSE_SECONDS = 5.0
# No more than this many resets fall in this time. That leaves room for those of other programs.
_MOST_RESETS, _WINDOW_SECONDS = 2, 60.0
# A kernel that fails after this long was probably ended by a watchdog. None is known under 2 s.
_LONG_RUN_SECONDS, _LEAST_LIMIT_SECONDS = 1.5, 2.0


def host_lock(closed: threading.Event, folder: str | None = None) -> ReadWriteLock:
    return ReadWriteLock("host", closed, folder)


class TimingLocks:
    """One lock for the host, and one for each GPU. The host's is always taken first.

    With a private `folder`, a search neither waits for other searches nor delays them.
    """

    def __init__(
        self, device: Device, closed: threading.Event | None = None, folder: str | None = None
    ) -> None:
        self.closed = closed or threading.Event()
        self._host = self._device = host_lock(self.closed, folder)
        self._shares_host = device.shares_host
        if device.kind != "cpu":
            self._device = ReadWriteLock(device.slot, self.closed, folder)

    def sharers(self) -> int:
        """How many of this search's workers are using the device, or its cores, right now."""
        return max(1, len((self._host if self._shares_host else self._device).sharers))

    def for_timing(self) -> AbstractContextManager[None]:
        """Nothing else uses the device. With a discrete GPU, the host may go on compiling."""
        return self.for_whole_machine() if self._shares_host else self._turn_on_the_gpu()

    @contextmanager
    def _turn_on_the_gpu(self) -> Iterator[None]:
        with self._host.shared(), self._device.exclusive():
            yield

    def for_whole_machine(self) -> AbstractContextManager[None]:
        """For a run-off or a probe. No search on this machine does anything else."""
        return self._host.exclusive()

    def for_host_work(self) -> AbstractContextManager[None]:
        """For compiling, computing a reference and proposing configs."""
        return self._host.shared()

    def for_untimed_run(self) -> AbstractContextManager[None]:
        """Workers take turns on a GPU, where one kernel's fault can end every context."""
        return self.for_host_work() if self._device is self._host else self._turn_on_the_gpu()

    @contextmanager
    def for_device_setup(self) -> Iterator[None]:
        """For work on the device that several workers may do at once, such as loading data."""
        with self._host.shared(), self._device.shared():
            yield


class Resets:
    """The resets that variants have caused. The cache shares their times with other searches."""

    def __init__(self, device: Device) -> None:
        self.can_happen = device.kind != "cpu"
        # With that driver, a kernel's stray access ends only its own context.
        self._contains_faults = device.vendor == "NVIDIA" and sys.platform == "linux"
        self._own_times: list[float] = []
        # How long a kernel ran before a watchdog ended it.
        self.limit_seconds = math.inf
        self._errors: dict[Hashable, ResetError] = {}
        # The keys of the plans that have run safely.
        self.harmless: set[str] = set()

    def _times(self) -> list[float]:
        times = set(self._own_times)
        if self.can_happen:
            with suppress(TypeError, ValueError):
                times.update(map(float, cache.read_json("resets") or ()))
        # A time in the future is from before the clock was set back.
        return sorted(each for each in times if each <= time.time())[-_MOST_RESETS:]

    def happened_since(self, moment: float) -> bool:
        return any(each > moment for each in self._times())

    def error_of(self, plan: Plan) -> ResetError | None:
        """The error of an earlier reset, if this plan would repeat it."""
        return self._errors.get(plan.key) or self._errors.get(_with_transfers(plan))

    def forget_errors(self) -> None:
        """For other test data, on which the same plans may do no harm."""
        self._errors.clear()

    def blame(self, plan: Plan, error: VariantError, seconds: float) -> VariantError:
        """Records that a plan's run ended its context after so long. Returns the error to raise."""
        # A long run is the kernel's fault. A quick crash may be that of one memory strategy.
        key = _with_transfers(plan)
        if seconds >= _LONG_RUN_SECONDS:
            key = plan.key
            self.limit_seconds = min(self.limit_seconds, max(seconds, _LEAST_LIMIT_SECONDS))
        elif self._contains_faults:
            return VariantError(error.status, error.message, tainted=True)
        self._own_times = [*self._times(), time.time()]
        cache.write_json("resets", self._own_times)
        message = f"{error.message} The GPU was probably reset, after {seconds:.1f} s."
        status = error.status if error.status == "timeout" else "crash"
        self._errors[key] = ResetError(status, message, tainted=True)
        return self._errors[key]

    def wait(self, stop: threading.Event, key: str | None = None) -> None:
        """Waits until the driver has recovered, and until the plan with that key may risk more."""
        times = self._times()
        until = max(times, default=0) + _PAUSE_SECONDS
        if key and key not in self.harmless and len(times) == _MOST_RESETS:
            until = max(until, times[0] + _WINDOW_SECONDS)
        stop.wait(max(until - time.time(), 0))


def _with_transfers(plan: Plan) -> Hashable:
    chunks = len(plan.overlap.chunks) if plan.overlap else 1
    return plan.key, plan.memory_in, plan.memory_out, chunks
