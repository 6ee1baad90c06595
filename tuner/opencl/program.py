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
from tuner.opencl import images, signature
from tuner.opencl.images import Objects
from tuner.space.fields import field_names
from tuner.space.formula import Scalars
from tuner.space.plan import Array, Choice, ImagePlan, LaunchPlan, LocalBytes, Plan, SamplerPlan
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


_INFO = cl.kernel_work_group_info
_QUEUED, _START, _END = cl.profiling_info.QUEUED, cl.profiling_info.START, cl.profiling_info.END
_enqueue = cl.enqueue_nd_range_kernel
# pyopencl's stubs leave it out of what `set_arg` takes.
_LocalMemory: Any = cl.LocalMemory
# What pyopencl's own calls use. `set_arg` tries other types first, which takes 10 µs.
_set_bytes: Any = cl.Kernel._set_arg_buf  # type: ignore[attr-defined]
# In pyopencl 2026.1, `set_arg` refuses None.
_set_null: Any = cl.Kernel._set_arg_null  # type: ignore[attr-defined]
# A driver keeps memory for each launch that waits. So a long run waits after each so many.
_MOST_QUEUED = 4096


class Span(list[cl.Event]):
    """The first and the last event of a run. Its time includes the gaps between its launches."""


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
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(queue.context, flags, hostbuf=array) for array in arrays]
    for position, buffer in enumerate(buffers):
        kernel.set_arg(position, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (items,), (1,))
    result = np.empty_like(arrays[-1])
    cl.enqueue_copy(queue, result, buffers[-1])
    return result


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


class Program:
    """A built source. Plans that differ only in launches or memory share it."""

    def __init__(self, queue: cl.CommandQueue, plan: Plan) -> None:
        self._queue = queue
        # The last run's time by its events, and by the wall clock.
        self.event_ms = self.wall_ms = 0.0
        self._lock = threading.Lock()
        self._last: dict[str, LaunchPlan] = {}
        self._samplers: dict[SamplerPlan, cl.Sampler] = {}
        self._scalars: Scalars = {}
        self._pitches: Mapping[str, int] = {}
        # The kernels whose scalars and pitches may not be at their defaults.
        self._changed: set[str] = set()
        self._kernels = build(queue.context, plan.source, ["-cl-kernel-arg-info", *plan.options])

    def given(self, scalars: Scalars) -> "Program":
        """The same kernels, which run with these values in place of a plan's defaults."""
        return self._with(_scalars=scalars)

    def pitched(self, pitches: Mapping[str, int]) -> "Program":
        """The same kernels, for buffers whose rows are so many elements apart."""
        return self._with(_pitches=pitches)

    def _with(self, **changes: object) -> "Program":
        other = object.__new__(Program)
        other.__dict__ = {**self.__dict__, **changes}
        return other

    def check(self, plan: Plan) -> None:
        """Refuses a plan that would make the driver abort, or fail with an unclear error."""
        with self._lock:
            self._last.clear()
            self._check(plan)

    def _check(self, plan: Plan) -> None:
        device = self._queue.device
        images.require_support(self._queue, plan)
        for launch in plan.launches:
            kernel = self._kernels.get(launch.kernel)
            if kernel is None:
                names = ", ".join(self._kernels) or "none"
                message = f"The source has no kernel {launch.kernel!r}. Its kernels: {names}."
                raise SignatureError("launch_error", message)
            signature.check_signature(kernel, launch, plan)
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

    def check_structs(self, plan: Plan, known: set[tuple[str, int]]) -> None:
        """Asks the compiler for the layout of each struct, unless that is `known` to be right."""
        for launch in plan.launches:
            for parameter in signature.parameters(self._kernels[launch.kernel], launch, plan):
                dtype, c_type = signature.struct_of(parameter, plan), parameter.c_type.rstrip("* ")
                if dtype is None or (c_type, dtype.itemsize) in known:
                    continue
                if fault := self._layout_fault(c_type, dtype, plan):
                    raise SignatureError(
                        "launch_error",
                        f"{parameter.label}. {fault} OpenCL aligns each field to its size, and a "
                        "vector to its whole size. Give the dtype the struct's order and "
                        "align=True, or offsets and an itemsize.",
                    )
                known.add((c_type, dtype.itemsize))

    def _layout_fault(self, c_type: str, dtype: np.dtype[Any], plan: Plan) -> str:
        # The offsets can be compared only if the dtype has the struct's own names.
        names = [name for name in field_names(dtype) if name.isascii() and name.isidentifier()]
        places = [f"(char *)&cltune_struct.{name} - (char *)&cltune_struct" for name in names]
        size_of = f"sizeof({c_type})"
        size, *offsets = (
            self._evaluated([size_of, *places], c_type, plan)
            or self._evaluated([size_of], c_type, plan)
            or [0]
        )
        # One element of the dtype may hold several structs.
        if size and dtype.itemsize % size:
            return f"That struct has {size} bytes, and the dtype has {dtype.itemsize}."
        assert dtype.fields
        for name, offset in zip(names, offsets, strict=False):
            if (own := dtype.fields[name][1]) != offset:
                return f"That struct has {name} at byte {offset}, and the dtype at byte {own}."
        return ""

    def _evaluated(self, expressions: Sequence[str], c_type: str, plan: Plan) -> list[int]:
        """Their values, where `cltune_struct` has that type. Empty if they do not compile."""
        body = "".join(f"cltune_values[{at}] = {text}; " for at, text in enumerate(expressions))
        kernel = "__kernel void cltune_layout(__global uint *cltune_values)"
        source = f"{plan.source}\n{kernel} {{ {c_type} cltune_struct; {body}}}\n"
        try:
            built = build(self._queue.context, source, plan.options)["cltune_layout"]
        except VariantError:
            return []
        return [*map(int, run_once(self._queue, built, [np.zeros(len(expressions), "u4")], 1))]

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
        events: list[cl.Event] = []
        scalars = {**plan.scalars, **self._scalars} if self._scalars else plan.scalars
        is_given = self._scalars or self._pitches
        if not (is_plain := plan.is_plain):
            # A wrong count must be refused before any array has changed.
            counts = iter([launch.count(scalars) for launch in plan.launches])
        # A kernel object holds its arguments, and the threads of a chunked call share it.
        with self._lock:
            for launch in plan.launches:
                if not (count := is_plain or next(counts)):
                    continue
                kernel = self._kernels[launch.kernel]
                try:
                    if self._last.get(launch.kernel) is not launch:
                        self._set_values(kernel, launch)
                    if is_given or launch.kernel in self._changed:
                        self._set_call_values(kernel, launch, scalars)
                    for position, name in launch.memory_arguments:
                        kernel.set_arg(position, memory[name])
                    if is_plain:
                        events.append(
                            _enqueue(queue, kernel, launch.global_size, launch.local_size)
                        )
                    else:
                        _repeat(queue, kernel, launch, memory, scalars, count, events)
                except cl.Error as error:
                    raise self._refusal(error, kernel, launch) from None
        if is_plain or not plan.repeats:
            return events
        return Span([events[0], events[-1]] if events else [cl.enqueue_marker(queue)])

    def _set_values(self, kernel: cl.Kernel, launch: LaunchPlan) -> None:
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

    def _refusal(self, error: cl.Error, kernel: cl.Kernel, launch: LaunchPlan) -> VariantError:
        # This limit only explains a refusal. NVIDIA launches larger groups than it reports.
        required = kernel.get_work_group_info(_INFO.COMPILE_WORK_GROUP_SIZE, self._queue.device)
        most = kernel.get_work_group_info(_INFO.WORK_GROUP_SIZE, self._queue.device)
        limit = (
            f"{launch.kernel} requires the work-group size {tuple(required)}"
            if any(required)
            else f"The work-group limit of {launch.kernel} is {most}"
        )
        return VariantError("launch_error", f"{error}. {limit}.")


def _repeat(
    queue: cl.CommandQueue,
    kernel: cl.Kernel,
    launch: LaunchPlan,
    memory: Objects,
    scalars: Scalars,
    count: int,
    events: list[cl.Event],
) -> None:
    """Runs a launch `count` times, each between the copies into and out of its images."""
    args = [*launch.args]
    varying = [
        (position, x, (x.index if isinstance(x, Choice) else x).by_iteration(scalars))
        for position, x in launch.iteration_arguments
    ]
    for iteration in range(count):
        for position, argument, value_at in varying:
            if isinstance(argument, Choice):
                args[position] = argument.options[value_at(iteration)]
                kernel.set_arg(position, memory[args[position]])
            else:
                _set_bytes(kernel, position, value_at(iteration).tobytes())
        used = launch.images and [*dict.fromkeys(x for x in args if isinstance(x, ImagePlan))]
        if used:
            events += (images.load(queue, image, memory) for image in used if image.loads)
        events.append(_enqueue(queue, kernel, launch.global_size, launch.local_size))
        if used:
            events += (images.store(queue, image, memory) for image in used if image.stores)
        if len(events) > _MOST_QUEUED:
            events[_MOST_QUEUED // 2].wait()
            del events[1 : _MOST_QUEUED // 2]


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
        if re.search(r"call to .* is ambiguous", message):
            message += ". Cast its arguments to one type. For floats, use fmin, fmax and fabs."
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
