"""Builds a plan's source and launches its kernels, with the images that they need."""

import re
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.errors import CltuneError, SignatureError, VariantError
from tuner.expr.formula import ITERATION, Formula, Scalars
from tuner.opencl import launch_checks
from tuner.opencl.commands import Commands
from tuner.opencl.strategies import wrap
from tuner.space.c_types import ORDERS, ImageFormat, image_format
from tuner.space.plan import (
    GROUP_ITERATION,
    Array,
    BufferPlan,
    Choice,
    ImagePlan,
    LaunchPlan,
    LocalBytes,
    Plan,
    SamplerPlan,
    checked_count,
)
from tuner.space.source import locate
from tuner.trial import Status

# The driver's memory objects for a plan. A key is a buffer's name or an `ImagePlan`.
Objects = Mapping[Any, Any]

_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.INVALID_BUFFER_SIZE)
_INFO, _FLAGS = cl.kernel_work_group_info, cl.mem_flags
_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END
_enqueue = cl.enqueue_nd_range_kernel
# By pyopencl's type stubs, `set_arg` does not take a `LocalMemory`.
_LocalMemory: Any = cl.LocalMemory
# pyopencl's own calls use this. `set_arg` tries other types first, which takes 10 µs.
_set_bytes: Any = cl.Kernel._set_arg_buf  # type: ignore[attr-defined]
# In pyopencl 2026.1, `set_arg` refuses None.
_set_null: Any = cl.Kernel._set_arg_null  # type: ignore[attr-defined]


class Program:
    """A built source. Plans that differ only in launches or memory share it."""

    def __init__(self, queue: cl.CommandQueue, plan: Plan) -> None:
        self._queue = queue
        # The last run's time by its events, and by the wall clock.
        self.event_ms = self.wall_ms = 0.0
        # A kernel object holds its arguments, and the threads of a chunked call share it.
        self._lock = threading.Lock()
        # For each kernel, the launch whose constant arguments it has.
        self._last: dict[str, LaunchPlan] = {}
        self._samplers: dict[SamplerPlan, cl.Sampler] = {}
        self._scalars: Scalars = {}
        self._pitches: Mapping[str, int] = {}
        # Where each run's commands go, if their times are wanted.
        self._log: list[Commands] | None = None
        # The kernels whose scalars and pitches may not be at their defaults.
        self._changed: set[str] = set()
        self._kernels = build(queue.context, plan.source, ["-cl-kernel-arg-info", *plan.options])

    def given(self, scalars: Scalars) -> "Program":
        """The same kernels, which run with these values in place of a plan's defaults."""
        other = self._copy()
        other._scalars = scalars
        return other

    def pitched(self, pitches: Mapping[str, int]) -> "Program":
        """The same kernels, for buffers whose rows are so many elements apart."""
        other = self._copy()
        other._pitches = pitches
        return other

    def logged(self, log: list[Commands]) -> "Program":
        """The same kernels, which add the commands of each run to `log`."""
        other = self._copy()
        other._log = log
        return other

    def _copy(self) -> "Program":
        # `copy.copy` would add microseconds to a call.
        other = object.__new__(Program)
        other.__dict__ = self.__dict__.copy()
        return other

    def check(self, plan: Plan) -> None:
        """Refuses a plan that would make the driver abort, or fail with an unclear error."""
        device = self._queue.device
        with self._lock:
            # The check sets the `__local` arguments.
            self._last.clear()
            _require_image_support(self._queue, plan)
            for launch in plan.launches:
                launch_checks.check_launch(self._kernels, launch, plan, device)

    def check_structs(self, plan: Plan, known: set[tuple[str, int]]) -> None:
        """Asks the compiler for the layout of each struct, unless that is `known` to be right."""
        launch_checks.check_structs(self._kernels, plan, known, partial(self._evaluated, plan))

    def _evaluated(self, plan: Plan, c_type: str, expressions: Sequence[str]) -> list[int]:
        """Their values, where `cltune_struct` has that type. Empty if they do not compile."""
        body = "".join(f"cltune_values[{at}] = {text}; " for at, text in enumerate(expressions))
        kernel = "__kernel void cltune_layout(__global uint *cltune_values)"
        source = f"{plan.source}\n{kernel} {{ {c_type} cltune_struct; {body}}}\n"
        try:
            built = build(self._queue.context, source, plan.options)["cltune_layout"]
        except VariantError:
            return []
        values = run_once(self._queue, built, [np.zeros(len(expressions), "u4")], 1)
        return [int(value) for value in values]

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
        scalars = {**plan.scalars, **self._scalars} if self._scalars else plan.scalars
        if not plan.is_plain:
            return self._enqueue_repeats(queue, plan, memory, scalars)
        events = []
        with self._lock:
            for launch in plan.launches:
                try:
                    kernel = self._kernel_for(launch, memory, scalars)
                    events.append(_enqueue(queue, kernel, launch.global_size, launch.local_size))
                except cl.Error as error:
                    raise self._refusal(error, launch) from None
        if self._log is not None:
            self._log.append(Commands.of([launch.kernel for launch in plan.launches], events))
        return events

    def _enqueue_repeats(
        self, queue: cl.CommandQueue, plan: Plan, memory: Objects, scalars: Scalars
    ) -> list[cl.Event]:
        counts = plan.counts(scalars)
        # The values for all formulas, with the two counters.
        numbers: dict[str, Any] = {}
        runs = [
            _Repeated(launch, count, scalars, numbers)
            for launch, count in zip(plan.launches, counts, strict=False)
        ]
        before = len(plan.launches) - len(plan.group)
        commands = Commands(self._log is not None)
        # For each kernel, the run whose arguments it has.
        holders: dict[str, _Repeated] = {}

        def enqueue_each(runs: Sequence[_Repeated]) -> None:
            for run in runs:
                launch = run.launch
                try:
                    if count := run.count():
                        if holders.get(launch.kernel) is not run:
                            self._kernel_for(launch, memory, scalars)
                            holders[launch.kernel] = run
                        run.enqueue(queue, self._kernels[launch.kernel], memory, count, commands)
                except cl.Error as error:
                    raise self._refusal(error, launch) from None

        group = runs[before:]
        iterations = range(counts[-1] if group else 0)
        # A wrong count must be refused before any array has changed.
        for run in (run for run in group if run.has_a_varying_count):
            for iteration in iterations:
                numbers[GROUP_ITERATION] = iteration
                run.count()
        with self._lock:
            enqueue_each(runs[:before])
            for iteration in iterations:
                numbers[GROUP_ITERATION] = iteration
                enqueue_each(group)
        if self._log is not None:
            self._log.append(commands)
        if not plan.repeats:
            return commands.events
        first_and_last = commands.events[:1] + commands.events[-1:]
        return Span(first_and_last or [cl.enqueue_marker(queue)])

    def _kernel_for(self, launch: LaunchPlan, memory: Objects, scalars: Scalars) -> cl.Kernel:
        """Returns the launch's kernel. Sets only the arguments that may have changed."""
        kernel = self._kernels[launch.kernel]
        if self._last.get(launch.kernel) is not launch:
            self._set_constants(kernel, launch)
        if self._scalars or self._pitches or launch.kernel in self._changed:
            self._set_call_values(kernel, launch, scalars)
        for position, name in launch.memory_arguments:
            kernel.set_arg(position, memory[name])
        return kernel

    def _set_constants(self, kernel: cl.Kernel, launch: LaunchPlan) -> None:
        self._last.pop(launch.kernel, None)
        for position, argument in enumerate(launch.args):
            if isinstance(argument, np.generic):
                _set_bytes(kernel, position, argument.tobytes())
            elif isinstance(argument, LocalBytes):
                kernel.set_arg(position, _LocalMemory(argument.nbytes))
            elif isinstance(argument, SamplerPlan):
                kernel.set_arg(position, self._sampler(argument))
            elif argument is None:
                _set_null(kernel, position)
        self._last[launch.kernel] = launch
        self._changed.add(launch.kernel)

    def _set_call_values(self, kernel: cl.Kernel, launch: LaunchPlan, scalars: Scalars) -> None:
        self._changed.add(launch.kernel)
        for position, formula in launch.call_arguments:
            _set_bytes(kernel, position, formula(scalars).tobytes())
        for position, name, _ in launch.pitches:
            _set_bytes(kernel, position, np.int64(self._pitches.get(name, 0)).tobytes())
        if not (self._scalars or self._pitches):
            self._changed.remove(launch.kernel)

    def _sampler(self, modes: SamplerPlan) -> cl.Sampler:
        if modes not in self._samplers:
            addressing = getattr(cl.addressing_mode, modes.addressing)
            filtering = getattr(cl.filter_mode, modes.filter)
            sampler = cl.Sampler(self._queue.context, modes.normalized, addressing, filtering)
            self._samplers[modes] = sampler
        return self._samplers[modes]

    def _refusal(self, error: cl.Error, launch: LaunchPlan) -> VariantError:
        kernel, device = self._kernels[launch.kernel], self._queue.device
        # This limit only explains a refusal. NVIDIA launches larger groups than it reports.
        required = kernel.get_work_group_info(_INFO.COMPILE_WORK_GROUP_SIZE, device)
        most = kernel.get_work_group_info(_INFO.WORK_GROUP_SIZE, device)
        if any(required):
            limit = f"{launch.kernel} requires the work-group size {tuple(required)}"
        else:
            limit = f"The work-group limit of {launch.kernel} is {most}"
        return VariantError("launch_error", f"{error}. {limit}.")


class _Repeated:
    """A launch during one call. `numbers` is shared by all launches of that call."""

    def __init__(
        self, launch: LaunchPlan, count: int, scalars: Scalars, numbers: dict[str, Any]
    ) -> None:
        self.launch, self._count, self._numbers = launch, count, numbers
        # The expression for its count, if that differs between the repetitions of its group.
        self._repeat = None
        if isinstance(launch.repeat, Formula) and launch.varies(launch.repeat):
            self._repeat = launch.repeat.expression
            numbers.update(launch.repeat.numbers(scalars))
        self._varying = []
        for position, argument in launch.iteration_arguments:
            formula = argument.index if isinstance(argument, Choice) else argument
            options = argument.options if isinstance(argument, Choice) else None
            self._varying.append((position, options, formula.expression))
            numbers.update(formula.numbers(scalars))
        self._args = list(launch.args)

    @property
    def has_a_varying_count(self) -> bool:
        return self._repeat is not None

    def count(self) -> int:
        if self._repeat is None:
            return self._count
        return checked_count(self.launch.kernel, self._repeat(self._numbers))

    def enqueue(
        self,
        queue: cl.CommandQueue,
        kernel: cl.Kernel,
        memory: Objects,
        count: int,
        commands: Commands,
    ) -> None:
        launch, numbers, args = self.launch, self._numbers, self._args
        for iteration in range(count):
            numbers[ITERATION] = iteration
            for position, options, expression in self._varying:
                if options:
                    args[position] = options[expression(numbers)]
                    kernel.set_arg(position, memory[args[position]])
                else:
                    _set_bytes(kernel, position, expression(numbers).tobytes())
            if launch.images:
                self._enqueue_with_images(queue, kernel, memory, commands)
            else:
                event = _enqueue(queue, kernel, launch.global_size, launch.local_size)
                commands.add(launch.kernel, event)

    def _enqueue_with_images(
        self, queue: cl.CommandQueue, kernel: cl.Kernel, memory: Objects, commands: Commands
    ) -> None:
        """Runs the launch once, between the copies into and out of its images."""
        launch = self.launch
        images = dict.fromkeys(each for each in self._args if isinstance(each, ImagePlan))
        events = [load_image(queue, image, memory) for image in images if image.loads]
        events.append(_enqueue(queue, kernel, launch.global_size, launch.local_size))
        events += [_store_image(queue, image, memory) for image in images if image.stores]
        for event in events:
            commands.add(launch.kernel, event)


# Images, and the copies between them and their buffers


class Images:
    """Creates a plan's image objects, and keeps them until a plan needs different ones."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._context = queue.context
        self._kept: dict[tuple[ImagePlan, BufferPlan], cl.Image] = {}

    def added_to(self, plan: Plan, buffers: Objects) -> Objects:
        if not plan.images:
            return buffers
        self._kept = {
            (image, buffer): self._kept.get((image, buffer)) or self._create(image, buffer)
            for image, buffer in plan.images.items()
        }
        return {**buffers, **{image: each for (image, _), each in self._kept.items()}}

    def _create(self, image: ImagePlan, buffer: BufferPlan) -> cl.Image:
        form, access = image_format(image, buffer), getattr(_FLAGS, image.access)
        return cl.create_image(self._context, access, _cl_format(form), form.region)


def load_image(queue: cl.CommandQueue, image: ImagePlan, memory: Objects) -> cl.Event:
    with _pixels(queue, image, memory, writes=False) as (pixels, place):
        return cl.enqueue_copy(queue, memory[image], pixels, **place)


def _store_image(queue: cl.CommandQueue, image: ImagePlan, memory: Objects) -> cl.Event:
    with _pixels(queue, image, memory, writes=True) as (pixels, place):
        return cl.enqueue_copy(queue, pixels, memory[image], **place)


@contextmanager
def _pixels(
    queue: cl.CommandQueue, image: ImagePlan, memory: Objects, writes: bool
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The buffer or the host array that holds an image's values, and a copy's keywords."""
    holder, shape = memory[image.name], memory[image].shape
    place = {"origin": (0,) * len(shape), "region": shape}
    if isinstance(holder, cl.MemoryObjectHolder):
        if offset := holder.get_info(cl.mem_info.OFFSET):
            # PoCL 3 and 5 crash when they copy from a sub-buffer.
            holder = holder.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        yield holder, {**place, "offset": offset}
        return
    array = np.asarray(holder.buf)
    if isinstance(holder, cl.SVM):
        # Under `svm_system` it is the host's own memory.
        yield array, {**place, "is_blocking": False}
    elif wrapped := wrap(queue.context, _FLAGS.READ_WRITE if writes else _FLAGS.READ_ONLY, array):
        # A buffer that wraps shared virtual memory uses that memory directly.
        yield wrapped.buffer, {**place, "offset": 0}
    else:
        with holder.map(queue, flags=cl.map_flags.WRITE if writes else cl.map_flags.READ):
            yield array, {**place, "is_blocking": True}


def _cl_format(form: ImageFormat) -> cl.ImageFormat:
    order = getattr(cl.channel_order, form.order)
    return cl.ImageFormat(order, getattr(cl.channel_type, form.channel_type))


def _require_image_support(queue: cl.CommandQueue, plan: Plan) -> None:
    """Asks the device, because OpenCL guarantees only some formats, and only those of RGBA."""
    for image, buffer in plan.images.items():
        if cause := _why_unsupported(queue, image, image_format(image, buffer)):
            message = f"{buffer.name} cannot be an image on this device: {cause}."
            raise SignatureError("launch_error", message)


def _why_unsupported(queue: cl.CommandQueue, image: ImagePlan, form: ImageFormat) -> str:
    device, rank = queue.device, len(form.region)
    if not device.image_support:
        return "it has no images. Use a plain buffer"
    kind = getattr(cl.mem_object_type, f"IMAGE{rank}D")
    offered = cl.get_supported_image_formats(queue.context, getattr(_FLAGS, image.access), kind)
    if _cl_format(form) not in offered:
        others = {count: form._replace(order=order) for count, order in ORDERS.items()}
        counts = [str(count) for count, other in others.items() if _cl_format(other) in offered]
        way_out = f"Use {' or '.join(counts)} channels" if counts else "Use another type"
        return f"it has no {rank}-D format CL_{form.order}, CL_{form.channel_type}. {way_out}"
    axes = ("width", "height", "depth")[:rank]
    most = tuple(getattr(device, f"image{rank}d_max_{axis}") for axis in axes)
    if any(length > limit for length, limit in zip(form.region, most, strict=True)):
        return f"its largest has the shape {most[::-1]}. Choose a smaller size"
    return ""


# The times of events


class Span(list[cl.Event]):
    """The first and the last event of a run. Its time includes the gaps between its launches."""


def kernel_time(event_ms: float, wall_ms: float, resident: bool) -> float:
    """Returns the events' time if it is plausible, and otherwise the wall clock's.

    Even a good timer can get a single run wrong. With resident data the kernel takes nearly all of
    the wall time, so a much shorter event time is rejected too.
    """
    too_short = resident and wall_ms > 2 and event_ms < wall_ms / 20
    return wall_ms if event_ms <= 0 or event_ms > wall_ms or too_short else event_ms


def device_ms(events: Sequence[Any]) -> float:
    """The sum of the events' durations, or zero if the timer missed one."""
    if isinstance(events, Span):
        return max(events[-1].profile.end - events[0].profile.start, 0) / 1e6
    # Several times faster than `event.profile`.
    spans = [e.get_profiling_info(_END) - e.get_profiling_info(_START) for e in events]
    return float(sum(spans)) / 1e6 if min(spans) > 0 else 0.0


def queued_ms(event: Any) -> float:
    return float(event.get_profiling_info(_START) - event.get_profiling_info(_QUEUED)) / 1e6


# Building, and reading a compiler's log

# Compilers call the source `<kernel>`, `input.cl`, `1` or a temporary path, which may have spaces.
# For an error inside a macro, PoCL adds where the macro was defined.
_POSITION = re.compile(
    r"(?P<label>(?:fatal )?error: )?.*?:(?P<line>\d+):\d+(?: <Spelling=.*?:\d+:\d+>)?: *"
    r'|"[^"]*", line (?P<edg_line>\d+): *'
)
_WRAPPING = re.compile(r"clBuildProgram failed|Build on <|Device .* failed to build|\(options:")
_DEFINE = re.compile(r"#define (\w+) ")
_MOST_CHARACTERS = 1000


@contextmanager
def failing_as(status: Status) -> Iterator[None]:
    """Turns the driver's errors into a status. After one, the context cannot be trusted."""
    try:
        yield
    except cl.Error as error:
        actual = "launch_error" if error.code in _OUT_OF_MEMORY else status
        raise VariantError(actual, str(error), tainted=True) from None


def build(context: cl.Context, source: str, options: Sequence[str] = ()) -> dict[str, cl.Kernel]:
    """Returns the source's kernels by name."""
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            # No pyopencl cache: it drops the argument info, and a killed worker leaves it locked.
            program = cl.Program(context, source)
            program.build(["-w", *options], cache_dir=False)  # type: ignore[arg-type]
        # Apple's driver compiles for the GPU only here, and may fail with INVALID_KERNEL.
        return {kernel.function_name: kernel for kernel in program.all_kernels()}
    except cl.Error as error:
        raise VariantError("compile_error", first_message(str(error), source)) from None
    except OSError as error:
        raise CltuneError(
            f"pyopencl cannot write its cache in {error.filename}: {error.strerror}. "
            "Set HOME to a folder that you can write, or set PYOPENCL_NO_CACHE=1."
        ) from None


def run_once(
    queue: cl.CommandQueue, kernel: cl.Kernel, arrays: Sequence[Array], items: int
) -> Array:
    """Runs a kernel on copies of the arrays, in groups of one. Returns what the last then holds."""
    flags = _FLAGS.READ_WRITE | _FLAGS.COPY_HOST_PTR
    buffers = [cl.Buffer(queue.context, flags, hostbuf=array) for array in arrays]
    for position, buffer in enumerate(buffers):
        kernel.set_arg(position, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (items,), (1,))
    result = np.empty_like(arrays[-1])
    cl.enqueue_copy(queue, result, buffers[-1])
    return result


def first_message(log: str, source: str) -> str:
    lines = [line.strip() for line in log.splitlines()]
    errors = (line for line in lines if re.search(r"\berror\b", line, re.I))
    first = next(errors, "")
    position, found = _POSITION.match(first), None
    if position:
        line_number = int(position["line"] or position["edg_line"])
        found = locate(source, _line_of_use(source, line_number))
    if position and found:
        place, text = found
        message = (position["label"] or "") + first[position.end() :]
        if re.search(r"call to .* is ambiguous", message):
            message += ". Cast its arguments to one type. For floats, use fmin, fmax and fabs."
        return f"{place}: {message}\n    {text.strip()}"
    # A linker's error takes several lines.
    own = [line for line in lines if line and not _WRAPPING.match(line)]
    return " ".join(own or filter(None, lines))[:_MOST_CHARACTERS]


def _line_of_use(source: str, line: int) -> int:
    """For an error in a parameter's generated `#define`, returns the first line that uses it."""
    lines = source.split("\n")
    header = next((number for number, text in enumerate(lines) if not _DEFINE.match(text)), 0)
    if line > header or not (macro := _DEFINE.match(lines[line - 1])):
        return line
    for number, text in enumerate(lines[header:], header + 1):
        if re.search(rf"\b{macro[1]}\b", text):
            return number
    return line
