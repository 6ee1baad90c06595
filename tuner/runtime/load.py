"""`load`: a tuned space as a function of arrays."""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tuner import host
from tuner.errors import RequestError
from tuner.hardware.device import Device, Selector
from tuner.opencl import discovery
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.runtime.best import best, device_for
from tuner.runtime.checks import CheckedLookup
from tuner.runtime.lookup import Found, Query
from tuner.runtime.stream import Stream
from tuner.space import catalog
from tuner.space.argument_types import as_array, check, checked, documented_like
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.problem import checked_objective
from tuner.space.size import Size, SizeLike, hashable
from tuner.space.space import Space
from tuner.store.database import PathLike, database_path
from tuner.store.reader import open_reader
from tuner.system import machine
from tuner.trial import Objective, Timing

Shape = tuple[int, ...]
# An array's shape and dtype.
Form = tuple[Shape, np.dtype[Any]]
_SIZES_KEPT = 64
_BUFFER_SETS_KEPT = 4


def size_of(space: Space, forms: Sequence[Form], size: SizeLike) -> Size:
    names = [buffer.name for buffer in space.inputs]
    if len(forms) != len(names):
        listed = ", ".join(names)
        raise RequestError(f"{space.name} takes the arrays ({listed}), and got {len(forms)}.")
    if space.any_shape:
        for name, (shape, _) in zip(names, forms, strict=True):
            if shape != forms[0][0]:
                raise RequestError(f"{name} has the shape {shape}, and must have {forms[0][0]}.")
        forms = [(_folded(shape), dtype) for shape, dtype in forms]
    stand_ins = (np.broadcast_to(np.empty((), dtype), shape) for shape, dtype in forms)
    return space.size(size, arrays=dict(zip(names, stand_ins, strict=True)))


def _folded(shape: Shape) -> Shape:
    """Reshapes any shape to two axes, as near to a square as a power of two allows."""
    if len(shape) == 2:
        return shape
    count = math.prod(shape)
    width = math.gcd(count, 1 << (count.bit_length() - 1) // 2) if count else 1
    return count // width, width


def check_dtypes(buffers: Sequence[BufferPlan], dtypes: Mapping[str, np.dtype[Any]]) -> None:
    for buffer in (buffer for buffer in buffers if buffer.name in dtypes):
        if not np.can_cast(dtypes[buffer.name], buffer.dtype, "equiv"):
            raise RequestError(
                f"{buffer.name} is {dtypes[buffer.name]}, and must be {buffer.dtype}. "
                f"Convert it with .astype({str(buffer.dtype)!r})."
            )


def as_planned(buffer: BufferPlan, array: Array) -> Array:
    """Converts the array to the plan's dtype and shape. It is a view where possible."""
    return array.astype(buffer.dtype, copy=False).reshape(buffer.shape)


def require_writable(buffer: BufferPlan, shape: Shape, array: Any, kind: type) -> None:
    if not (
        isinstance(array, kind)
        and (array.shape, array.dtype) == (shape, buffer.dtype)  # type: ignore[attr-defined]
        and (not isinstance(array, np.ndarray) or _is_writable(array))
    ):
        name = f"out= for {buffer.name}" if buffer.role == "out" else buffer.name
        raise RequestError(
            f"{name} must be a writable {buffer.dtype} {kind.__module__} array "
            f"of the shape {shape}, with no mask."
        )


def _is_writable(array: Array) -> bool:
    flags = array.flags
    if type(array) is np.ndarray and flags.c_contiguous:
        return flags.writeable
    repeats = any(step == 0 and n > 1 for step, n in zip(array.strides, array.shape, strict=True))
    return flags.writeable and not repeats and not np.ma.is_masked(array)


def require_apart(written: Arrays) -> None:
    for (name, array), (other_name, other) in combinations(written.items(), 2):
        if np.shares_memory(array, other):
            raise RequestError(f"{name} and {other_name} share memory, and both are written.")


@dataclass(frozen=True, slots=True)
class _PreparedCall:
    """Everything that a call needs, worked out once for the shapes and dtypes of its inputs."""

    program: Program
    found: Found
    plan: Plan
    inputs: list[BufferPlan]
    # The buffers of the role "out", each with the shape that the caller sees.
    results: list[tuple[BufferPlan, Shape]]
    outputs: list[str]
    shared: list[BufferPlan]
    # Whether arrays come in another byte order or rank than the plan's.
    converts: bool


class Tuned:
    """A tuned space as a function of arrays. `load` returns it.

    Attributes:
        found: The `Found` of the last call.
        timing: The last call's `upload_ms`, `kernel_ms`, `download_ms` and `time_ms`.
        queue: The `pyopencl.CommandQueue` that calls run on.
    """

    def __init__(
        self,
        space: Space,
        device: Device,
        queue: Any,
        objective: Objective | None,
        lookup: CheckedLookup,
    ) -> None:
        self._space, self._device, self._objective = space, device, objective
        self._lookup, self.queue = lookup, queue
        self._runner = Runner(queue, _BUFFER_SETS_KEPT)
        self._programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
        self._calls: dict[object, _PreparedCall] = {}
        self._lock = threading.Lock()
        self.found: Found | None = None
        self._timing: Callable[[], Timing] | None = None

    @property
    def timing(self) -> Timing | None:
        return self._timing() if self._timing else None

    def __call__(self, *inputs: Any, out: Any = None, size: SizeLike = None) -> Any:
        """Runs the kernels. Returns the output, or a tuple if there are several.

        Args:
            inputs: NumPy or pyopencl arrays, in the order of the space's inputs.
            out: An array to write the result into, or a list with one for each output.
            size: Dimensions that the inputs' shapes do not show.

        Example:
            a = np.ones((30, 40), np.float32)
            tuner.load("add")(a, a, out=a)
        """
        given: list[Any] = []
        forms, resident = [], None
        for array in inputs:
            if type(array) is not np.ndarray:
                if hasattr(array, "base_data"):
                    resident = array
                else:
                    array = as_array(self._input_name(len(given)), array)
            given.append(array)
            forms.append((array.shape, array.dtype))
        listed = None if out is None else out if isinstance(out, tuple | list) else [out]
        if resident is None and listed and hasattr(listed[0], "base_data"):
            resident = listed[0]
        if size is not None:
            check("size", size)
        if machine.forks():
            discovery.require_working_driver(self.queue.device)
        with self._lock:
            key = (tuple(forms), hashable(size), "call" if resident is None else "kernel")
            # Remove and insert again, so that the dict stays in order of last use.
            kept = self._calls.pop(key, None)
            call = self._calls[key] = kept or self._prepare_call(given, *key)
            self.found = call.found
            if resident is None:
                arrays = self._on_host(call, given, listed)
            else:
                arrays = self._on_device(call, given, listed, resident)
        if len(call.outputs) == 1:
            return arrays[call.outputs[0]]
        return tuple(arrays[name] for name in call.outputs)

    def _input_name(self, position: int) -> str:
        inputs = self._space.inputs
        return inputs[position].name if position < len(inputs) else f"Input {position}"

    def _on_host(self, call: _PreparedCall, given: list[Any], out: Any) -> Arrays:
        written = self._written(call, given, out, np.ndarray, host.empty)
        if len(written) > 1:
            require_apart(written)
        arrays = dict(written)
        for buffer, array in zip(call.inputs, given, strict=True):
            if buffer.role == "in":
                # Copy an input that overlaps an output, or the kernel could overwrite it too early.
                for other in written.values():
                    if np.may_share_memory(array, other):
                        array = array.copy()
                arrays[buffer.name] = array
        if call.converts:
            arrays = {b.name: as_planned(b, arrays[b.name]) for b in call.shared}
        self._timing = self._runner.call(call.program, call.plan, arrays)
        for buffer, shape in call.results:
            name = buffer.name
            if call.converts and not np.may_share_memory(arrays[name], written[name]):
                written[name][...] = arrays[name].reshape(shape)
            if not shape and out is None:
                # Return a scalar, as NumPy does for a sum.
                written[name] = written[name][()]
        return written

    def _on_device(self, call: _PreparedCall, given: list[Any], out: Any, like: Any) -> Arrays:
        from tuner.opencl import arrays

        def empty(shape: Shape, dtype: np.dtype[Any]) -> Any:
            return arrays.empty(self.queue, shape, dtype, like)

        written = self._written(call, given, out, arrays.DeviceArray, empty)
        inputs = {
            b.name: as_planned(b, x) if isinstance(x, np.ndarray) else x
            for b, x in zip(call.inputs, given, strict=True)
        }
        arrays.enqueue(self._runner.unchunked, call.program, call.plan, {**inputs, **written})
        self._timing = None
        return written

    def _written(
        self, call: _PreparedCall, given: list[Any], out: Any, kind: type, empty: Any
    ) -> Arrays:
        """Returns the arrays that the call will write and return."""
        if out is None:
            written = {buffer.name: empty(shape, buffer.dtype) for buffer, shape in call.results}
        else:
            written = {}
            if len(out) != len(call.results):
                raise RequestError(f"Give out= {len(call.results)} arrays, one for each output.")
            for (buffer, shape), array in zip(call.results, out, strict=True):
                require_writable(buffer, shape, array, kind)
                written[buffer.name] = array
        for buffer, array in zip(call.inputs, given, strict=True):
            if buffer.role == "inout":
                require_writable(buffer, buffer.shape, array, kind)
                written[buffer.name] = array
        return written

    @checked()
    def stream(
        self, size: SizeLike = None, dtype: DTypeLike | None = None, **fixed: ArrayLike
    ) -> Stream:
        """Opens a `Stream`, which processes frames of one size without extra copies.

        Args:
            size: The size of a frame.
            dtype: The element type of a frame.
            fixed: Inputs that are the same for every frame, by name.

        Example:
            with tuner.load("transpose").stream((30, 40)) as stream:
                with stream.write() as frame:
                    frame[...] = 1
                with stream.read() as result:
                    print(result.shape)
        """
        discovery.require_working_driver(self.queue.device)
        arrays = {name: as_array(name, array) for name, array in fixed.items()}
        sized = self._space.size(size, dtype, arrays)
        if changed := [b.name for b in self._space.inputs if b.role == "inout" and b.name in fixed]:
            raise RequestError(f"{changed[0]} is changed in place, so write it for each frame.")
        with self._lock:
            program, found, plan = self._build(sized, "stream")
        check_dtypes(plan.buffers, {n: x.dtype for n, x in arrays.items()})
        return Stream(Runner(discovery.sibling_queue(self.queue), 1), program, found, plan, arrays)

    def _prepare_call(
        self, given: list[Any], forms: tuple[Form, ...], size: Any, preferred: Any
    ) -> _PreparedCall:
        space = self._space
        sized = size_of(space, forms, size)
        inputs = [space.buffer_plan(buffer, sized.context) for buffer in space.inputs]
        check_dtypes(inputs, {b.name: f[1] for b, f in zip(inputs, forms, strict=True)})

        @cache
        def on_host() -> Arrays:
            from tuner.opencl.arrays import to_host

            return {
                b.name: as_planned(
                    b, x if isinstance(x, np.ndarray) else to_host(b.name, x, self.queue)
                )
                for b, x in zip(inputs, given, strict=True)
            }

        program, found, plan = self._build(sized, preferred, on_host)
        if len(self._calls) >= _SIZES_KEPT:
            del self._calls[next(iter(self._calls))]
        buffers = plan.buffers
        like_inputs = [
            b.name for b in space.buffers if space.any_shape and b.shape == tuple(space.dims)
        ]
        results = [
            (b, forms[0][0] if b.name in like_inputs else b.shape)
            for b in buffers
            if b.role == "out"
        ]
        return _PreparedCall(
            program,
            found,
            plan,
            inputs,
            results,
            outputs=[buffer.name for buffer in buffers if buffer.is_output],
            shared=[buffer for buffer in buffers if buffer.role != "scratch"],
            converts=forms != tuple((buffer.shape, buffer.dtype) for buffer in inputs),
        )

    def _build(
        self, size: Size, preferred: Objective, inputs: Callable[[], Arrays] | None = None
    ) -> tuple[Program, Found, Plan]:
        query = Query(self._space, size, self._device, self._objective, preferred)
        found, plan = self._lookup.choose(query, inputs)
        key = plan.program_key
        program = self._programs[key] = self._programs.get(key) or Program(self.queue, plan)
        program.check(plan)
        return program, found, plan


@documented_like(best)
@checked(space=catalog.SPACE)
def load(
    space: catalog.SpaceLike,
    *,
    device: Selector = None,
    objective: str | None = None,
    exact: bool = False,
    tune: float | None = None,
    context: Any = None,
    queue: Any = None,
    db: PathLike = None,
) -> Tuned:
    """Returns a function that runs the best known config for the size of each call's arrays.

    Args:
        space: A built-in name, the path of a `.py` file, a `Space`, or a name given to `define`.
        tune: Seconds to search on the first call at a size that has not been tuned.
        context: Your own `pyopencl.Context` to run in.
        queue: Your own `pyopencl.CommandQueue` to run on.

    Example:
        add = tuner.load("add")
        total = add(np.ones((30, 40), np.float32), np.ones((30, 40), np.float32))
    """
    resolved, path = catalog.resolve(space), database_path(db)
    goal = None if objective is None else checked_objective(objective)
    if context is None and queue is None:
        with open_reader(path) as reader:
            chosen = device_for(reader, resolved.name, device)
        queue = discovery.open_queue(chosen)
    else:
        chosen, queue = discovery.adopt(context, queue, device)
    return Tuned(resolved, chosen, queue, goal, CheckedLookup(path, exact, tune))
