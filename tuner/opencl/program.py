"""Builds a plan's source, and launches its kernels."""

import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from tuner.errors import CltuneError, SignatureError, VariantError
from tuner.opencl import images
from tuner.opencl.compile_log import first_message
from tuner.opencl.images import Objects
from tuner.opencl.signature import check_signature
from tuner.space.plan import Argument, Image, LaunchPlan, LocalBytes, Plan

_INFO = cl.kernel_work_group_info
_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END
_MEMORY_ARGUMENTS = (str, Image)


def build(context: cl.Context, source: str, options: Sequence[str] = ()) -> cl.Program:
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            # pyopencl's own cache would drop the argument info, and its lock can outlive a kill.
            program = cl.Program(context, source)
            program.build(["-w", *options], cache_dir=False)  # type: ignore[arg-type]
            return program
    except cl.Error as error:
        raise VariantError("compile_error", first_message(str(error), source)) from None


def kernel_time(event_ms: float, wall_ms: float, resident: bool) -> float:
    """The events' time where it is believable, and otherwise the wall clock's.

    This guards single runs on a timer that passed its check. With resident data nothing else
    fills the wall time, so a time that is far too short shows too.
    """
    too_short = resident and wall_ms > 2 and event_ms < wall_ms / 20
    return wall_ms if event_ms <= 0 or event_ms > wall_ms or too_short else event_ms


def device_ms(events: Sequence[Any]) -> float:
    """Zero where the timer missed one of them."""
    # Several times faster than `event.profile`.
    spans = [e.get_profiling_info(_END) - e.get_profiling_info(_START) for e in events]
    return float(sum(spans)) / 1e6 if min(spans) > 0 else 0.0


def queued_ms(event: Any) -> float:
    return float(event.get_profiling_info(_START) - event.get_profiling_info(_QUEUED)) / 1e6


def _by_value(argument: Argument) -> Any:
    return cl.LocalMemory(argument.nbytes) if isinstance(argument, LocalBytes) else argument


class Program:
    """A built source. Plans that differ only in launches or memory share it."""

    def __init__(self, queue: cl.CommandQueue, plan: Plan) -> None:
        self._queue = queue
        # The last run's time by its events, and by the wall clock.
        self.event_ms = self.wall_ms = 0.0
        self._lock = threading.Lock()
        self._last: dict[str, LaunchPlan] = {}
        program = build(queue.context, plan.source, ["-cl-kernel-arg-info", *plan.options])
        try:
            self._kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
        except OSError as error:
            raise CltuneError(
                f"pyopencl cannot write its cache in {error.filename}: {error.strerror}. "
                "Set HOME to a folder that you can write, or set PYOPENCL_NO_CACHE=1."
            ) from None

    def check(self, plan: Plan) -> None:
        """Refuses what would make the driver fail obscurely, or abort."""
        with self._lock:
            self._last.clear()
            self._check(plan)

    def _check(self, plan: Plan) -> None:
        device = self._queue.device
        for launch in plan.launches:
            kernel = self._kernels.get(launch.kernel)
            if kernel is None:
                names = ", ".join(self._kernels) or "none"
                message = f"The source has no kernel {launch.kernel!r}. Its kernels: {names}."
                raise SignatureError("launch_error", message)
            check_signature(kernel, launch, plan.buffers)
            # The driver counts local arguments too, and these may be set from another plan.
            for position, argument in enumerate(launch.args):
                if isinstance(argument, LocalBytes):
                    kernel.set_arg(position, _by_value(argument))
            used = kernel.get_work_group_info(_INFO.LOCAL_MEM_SIZE, device)
            if used > device.local_mem_size:
                raise VariantError(
                    "launch_error",
                    f"{launch.kernel} needs {used} bytes of local memory, and the device has "
                    f"{device.local_mem_size}. State local_bytes to leave such configs out.",
                )

    def run(self, queue: cl.CommandQueue, plan: Plan, memory: Objects) -> float:
        """Runs every launch to its end on resident data, and gives their device time in ms."""
        started = time.perf_counter()
        events = self.enqueue(queue, plan, memory)
        cl.wait_for_events(events)
        self.wall_ms = (time.perf_counter() - started) * 1e3
        self.event_ms = device_ms(events)
        return kernel_time(self.event_ms, self.wall_ms, resident=True)

    def enqueue(self, queue: cl.CommandQueue, plan: Plan, memory: Objects) -> list[cl.Event]:
        """The queue runs its commands in order."""
        events = []
        # A kernel object holds its arguments, and the lanes of an overlap share it.
        with self._lock:
            for launch in plan.launches:
                for image in plan.images:
                    if any(isinstance(each, Image) and each == image for each in launch.args):
                        events.append(images.fill(queue, memory[image], memory[image.name]))
                events.append(self._launch(queue, launch, memory))
        return events

    def _launch(self, queue: cl.CommandQueue, launch: LaunchPlan, memory: Objects) -> cl.Event:
        kernel = self._kernels[launch.kernel]
        # Setting a scalar costs pyopencl several microseconds.
        repeated = self._last.pop(launch.kernel, None) is launch
        try:
            for position, argument in enumerate(launch.args):
                if isinstance(argument, _MEMORY_ARGUMENTS):
                    kernel.set_arg(position, memory[argument])
                elif not repeated:
                    kernel.set_arg(position, _by_value(argument))
            self._last[launch.kernel] = launch
            return cl.enqueue_nd_range_kernel(queue, kernel, launch.global_size, launch.local_size)
        except cl.Error as error:
            raise VariantError("launch_error", f"{error}{self._limits(kernel, launch)}") from None

    def _limits(self, kernel: cl.Kernel, launch: LaunchPlan) -> str:
        # Only to explain a refusal: NVIDIA launches groups above the limit that it reports.
        required = kernel.get_work_group_info(_INFO.COMPILE_WORK_GROUP_SIZE, self._queue.device)
        most = kernel.get_work_group_info(_INFO.WORK_GROUP_SIZE, self._queue.device)
        if any(required):
            return f". {launch.kernel} requires the work-group size {tuple(required)}."
        return f". The work-group limit of {launch.kernel} is {most}."
