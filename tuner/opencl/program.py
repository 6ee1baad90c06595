"""Builds a plan's source, checks the kernels' arguments, and launches the kernels."""

import re
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.errors import CltuneError, SignatureError, VariantError
from tuner.space.plan import Argument, BufferPlan, Image, LaunchPlan, LocalBytes, Plan
from tuner.space.source import locate
from tuner.trial import Status

_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.INVALID_BUFFER_SIZE)


@contextmanager
def failing_as(status: Status) -> Iterator[None]:
    """Turns the driver's errors into a status. After one, the context cannot be trusted."""
    try:
        yield
    except cl.Error as error:
        actual = "launch_error" if error.code in _OUT_OF_MEMORY else status
        raise VariantError(actual, str(error), tainted=True) from None


# Image objects

# The driver's memory objects for a plan. A key is a buffer's name or an `Image`.
Objects = Mapping[Any, Any]

CHANNEL_TYPES = {"float32": "FLOAT", "uint8": "UNSIGNED_INT8", "uint16": "UNSIGNED_INT16"}


class Images:
    """Creates a plan's image objects, and keeps them until a plan needs different ones."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._context = queue.context
        self._kept: dict[BufferPlan, cl.Image] = {}

    def added_to(self, plan: Plan, buffers: Objects) -> Objects:
        if not plan.images:
            return buffers
        self._kept = {b: self._kept.get(b) or self._create(b) for b in plan.images.values()}
        return {**buffers, **{image: self._kept[buffer] for image, buffer in plan.images.items()}}

    def _create(self, buffer: BufferPlan) -> cl.Image:
        if len(buffer.shape) != 2 or buffer.dtype.name not in CHANNEL_TYPES:
            raise SignatureError(
                "launch_error",
                f"{buffer.name} cannot be an image. Give two axes of {', '.join(CHANNEL_TYPES)}.",
            )
        channel = getattr(cl.channel_type, CHANNEL_TYPES[buffer.dtype.name])
        layout = cl.ImageFormat(cl.channel_order.R, channel)
        return cl.create_image(self._context, cl.mem_flags.READ_ONLY, layout, buffer.shape[::-1])


def _fill_image(queue: cl.CommandQueue, image: Any, source: Any) -> cl.Event:
    offset: Any = 0
    if not isinstance(source, cl.MemoryObjectHolder):
        # A buffer that wraps shared virtual memory uses that memory directly.
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        source = cl.Buffer(queue.context, flags, hostbuf=source.buf)
    elif offset := source.get_info(cl.mem_info.OFFSET):
        # PoCL 3 and 5 crash when they copy from a sub-buffer.
        source = source.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    copy: Any = cl.enqueue_copy
    event: cl.Event = copy(queue, image, source, offset=offset, origin=(0, 0), region=image.shape)
    return event


# Building and launching

_INFO = cl.kernel_work_group_info
_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END
_enqueue = cl.enqueue_nd_range_kernel
# pyopencl's stubs leave it out of what `set_arg` takes.
_LocalMemory: Any = cl.LocalMemory


def build(context: cl.Context, source: str, options: Sequence[str] = ()) -> cl.Program:
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            # No pyopencl cache: it drops the argument info, and a killed worker leaves it locked.
            program = cl.Program(context, source)
            program.build(["-w", *options], cache_dir=False)  # type: ignore[arg-type]
            return program
    except cl.Error as error:
        raise VariantError("compile_error", first_message(str(error), source)) from None


def kernel_time(event_ms: float, wall_ms: float, resident: bool) -> float:
    """Returns the events' time if it is plausible, and otherwise the wall clock's.

    Even a good timer can get a single run wrong. With resident data the kernel takes nearly all of
    the wall time, so a much shorter event time is rejected too.
    """
    too_short = resident and wall_ms > 2 and event_ms < wall_ms / 20
    return wall_ms if event_ms <= 0 or event_ms > wall_ms or too_short else event_ms


def device_ms(events: Sequence[Any]) -> float:
    """The sum of the events' durations, or zero if the timer missed one."""
    # Several times faster than `event.profile`.
    spans = [e.get_profiling_info(_END) - e.get_profiling_info(_START) for e in events]
    return float(sum(spans)) / 1e6 if min(spans) > 0 else 0.0


def queued_ms(event: Any) -> float:
    return float(event.get_profiling_info(_START) - event.get_profiling_info(_QUEUED)) / 1e6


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
        """Refuses a plan that would make the driver abort, or fail with an unclear error."""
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
            _check_signature(kernel, launch, plan.buffers)
            # The driver counts `__local` arguments too. They may still be set for another plan.
            for position, argument in enumerate(launch.args):
                if isinstance(argument, LocalBytes):
                    kernel.set_arg(position, _LocalMemory(argument.nbytes))
            used = kernel.get_work_group_info(_INFO.LOCAL_MEM_SIZE, device)
            if used > device.local_mem_size:
                raise VariantError(
                    "launch_error",
                    f"{launch.kernel} needs {used} bytes of local memory, and the device has "
                    f"{device.local_mem_size}. State local_bytes to leave such configs out.",
                )

    def run(self, queue: cl.CommandQueue, plan: Plan, memory: Objects) -> float:
        """Runs all launches on resident data, waits, and returns their device time in ms."""
        started = time.perf_counter()
        events = self.enqueue(queue, plan, memory)
        cl.wait_for_events(events)
        self.wall_ms = (time.perf_counter() - started) * 1e3
        self.event_ms = device_ms(events)
        return kernel_time(self.event_ms, self.wall_ms, resident=True)

    def enqueue(self, queue: cl.CommandQueue, plan: Plan, memory: Objects) -> list[cl.Event]:
        """Enqueues all launches. The queue must be in order."""
        events = []
        # A kernel object holds its arguments, and the threads of a chunked call share it.
        with self._lock:
            for launch in plan.launches:
                kernel = self._kernels[launch.kernel]
                for image in launch.images:
                    events.append(_fill_image(queue, memory[image], memory[image.name]))
                try:
                    if self._last.get(launch.kernel) is not launch:
                        self._set_values(kernel, launch)
                    for position, name in launch.memory_arguments:
                        kernel.set_arg(position, memory[name])
                    events.append(_enqueue(queue, kernel, launch.global_size, launch.local_size))
                except cl.Error as error:
                    message = f"{error}{self._limits(kernel, launch)}"
                    raise VariantError("launch_error", message) from None
        return events

    def _set_values(self, kernel: cl.Kernel, launch: LaunchPlan) -> None:
        self._last.pop(launch.kernel, None)
        for position, argument in enumerate(launch.args):
            if isinstance(argument, np.generic):
                # pyopencl takes bytes many times faster than a NumPy scalar.
                kernel.set_arg(position, argument.tobytes())
            elif isinstance(argument, LocalBytes):
                kernel.set_arg(position, _LocalMemory(argument.nbytes))
        self._last[launch.kernel] = launch

    def _limits(self, kernel: cl.Kernel, launch: LaunchPlan) -> str:
        # This limit only explains a refusal. NVIDIA launches larger groups than it reports.
        required = kernel.get_work_group_info(_INFO.COMPILE_WORK_GROUP_SIZE, self._queue.device)
        most = kernel.get_work_group_info(_INFO.WORK_GROUP_SIZE, self._queue.device)
        if any(required):
            return f". {launch.kernel} requires the work-group size {tuple(required)}."
        return f". The work-group limit of {launch.kernel} is {most}."


# Reading a compiler's log

# Compilers call the source `<kernel>`, `input.cl`, `1` or a temporary path, which may have spaces.
# For an error inside a macro, PoCL adds where the macro was defined.
_POSITION = re.compile(
    r"(?P<label>(?:fatal )?error: )?.*?:(?P<line>\d+):\d+(?: <Spelling=.*?:\d+:\d+>)?: *"
    r'|"[^"]*", line (?P<edg_line>\d+): *'
)
_WRAPPING = re.compile(r"clBuildProgram failed|Build on <|Device .* failed to build|\(options:")
_DEFINE = re.compile(r"#define (\w+) ")
_MOST_CHARACTERS = 1000


def first_message(log: str, source: str) -> str:
    lines = [line.strip() for line in log.splitlines()]
    errors = (line for line in lines if re.search(r"\berror\b", line, re.I))
    first = next(errors, "")
    position = _POSITION.match(first)
    found = position and locate(
        source, _line_of_use(source, int(position["line"] or position["edg_line"]))
    )
    if position and found:
        message = (position["label"] or "") + first[position.end() :]
        return f"{found[0]}: {message}\n    {found[1].strip()}"
    # A linker's error takes several lines.
    own = [line for line in lines if line and not _WRAPPING.match(line)]
    return " ".join(own or filter(None, lines))[:_MOST_CHARACTERS]


def _line_of_use(source: str, line: int) -> int:
    """For an error in a parameter's generated `#define`, returns the first line that uses it."""
    lines = source.split("\n")
    header = next((number for number, text in enumerate(lines) if not _DEFINE.match(text)), 0)
    if line > header or not (macro := _DEFINE.match(lines[line - 1])):
        return line
    uses = (
        n for n, text in enumerate(lines, 1) if n > header and re.search(rf"\b{macro[1]}\b", text)
    )
    return next(uses, line)


# Comparing a launch's arguments with what the kernel declares

_C_TYPES = {"char": "i1", "short": "i2", "int": "i4", "long": "i8", "float": "f4", "double": "f8"}
_SPACES = cl.kernel_arg_address_qualifier


def _check_signature(kernel: cl.Kernel, launch: LaunchPlan, buffers: Sequence[BufferPlan]) -> None:
    if kernel.num_args != len(launch.args):
        raise SignatureError(
            "launch_error",
            f"{launch.kernel} takes {kernel.num_args} arguments, and args has {len(launch.args)}. "
            "List them all, in the kernel's order.",
        )
    dtypes = {buffer.name: buffer.dtype for buffer in buffers}
    for position, argument in enumerate(launch.args):
        try:
            name = kernel.get_arg_info(position, cl.kernel_arg_info.NAME)
            c_type = kernel.get_arg_info(position, cl.kernel_arg_info.TYPE_NAME)
            space = kernel.get_arg_info(position, cl.kernel_arg_info.ADDRESS_QUALIFIER)
        except cl.Error:
            # The driver kept no argument info. Verification will still catch a mismatch.
            return
        if mismatch := _mismatch(argument, str(c_type), space, dtypes):
            raise SignatureError(
                "launch_error",
                f"Argument {position} of {launch.kernel} is `{c_type} {name}`, and {mismatch}.",
            )


def _mismatch(
    argument: Argument, c_type: str, space: object, dtypes: dict[str, np.dtype[Any]]
) -> str:
    if "image2d" in c_type or isinstance(argument, Image):
        fits = "image2d" in c_type and isinstance(argument, Image)
        return "" if fits else "an image2d_t and tuner.Image(name) go only with each other"
    if space == _SPACES.LOCAL:
        return "" if isinstance(argument, LocalBytes) else "it needs tuner.Local(nbytes)"
    known = re.fullmatch(rf"(u?)({'|'.join(_C_TYPES)})(\d*)\*?", c_type.replace(" ", ""))
    wanted = np.dtype(_C_TYPES[known[2]].replace("i", known[1] or "i")) if known else None
    if space == _SPACES.PRIVATE:
        if not isinstance(argument, np.generic):
            return "it needs a NumPy scalar"
        given = argument.dtype
        if wanted is None or given.kind not in "iuf":
            return ""
        fits = (given.itemsize, given.kind == "f") == (wanted.itemsize, wanted.kind == "f")
        return "" if fits else f"it was given {given}. Pass np.{wanted}(...)"
    if not isinstance(argument, str):
        return "it needs an array"
    given = dtypes[argument]
    if wanted is None or _may_point_to(wanted, given):
        return ""
    return f"it was given an array of {given}. Convert that with .astype(np.{wanted})"


def _may_point_to(wanted: np.dtype[Any], given: np.dtype[Any]) -> bool:
    """Allows the pointer types used to read packed bytes, complex numbers and structs."""
    if given.kind not in "iuf" or given.itemsize == 1 or wanted.itemsize == 1:
        return True
    if wanted.kind == "f":
        return wanted == given
    return wanted.itemsize >= given.itemsize
