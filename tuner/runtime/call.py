"""One call of a loaded space, prepared once for the layouts of its inputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.expr.formula import Scalars
from tuner.opencl.device_arrays import Binding, DeviceArray, DeviceQueue, empty_beside
from tuner.opencl.direct import Pool
from tuner.runtime.routes import Route
from tuner.space.dtypes import assign, is_equivalent
from tuner.space.layout import Arrangement, Layout, Shape, as_planned
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.space.space import BaseSpace
from tuner.trial import CHUNKS, MEMORY_IN, MEMORY_OUT


class PreparedCall:
    """Converts between the arrays as the caller sees them, and as the plan's buffers take them.

    In its methods, `given` has the caller's inputs, and `out` the caller's outputs or None.
    """

    def __init__(
        self,
        space: BaseSpace,
        arranged: Arrangement,
        given: Sequence[Layout],
        out_dtypes: Sequence[Any] = (),
    ) -> None:
        self.size, self.is_empty = arranged.size, space.is_empty(arranged.size.values)
        declared = space.host_buffers
        planned = [space.buffer_plan(buffer, self.size.context) for buffer in declared]
        inputs = [buffer for buffer in planned if buffer.is_input]
        self._inputs = list(zip(inputs, arranged.inputs, strict=True))
        # The buffers of the role "in", each with its position in the call and its conversion.
        self._read = [
            (b.name, layout.position, _conversion(b, layout, given[layout.position]))
            for b, layout in self._inputs
            if b.role == "in"
        ]
        # The buffers of the role "inout", each with the layout of the caller's array.
        self._in_place = [(b, given[layout.position]) for b, layout in self._inputs if b.is_output]
        # The buffers of the role "out", each with the shape that the caller sees.
        self._results = [
            (b, arranged.shapes.get(b.name, b.shape)) for b in planned if b.role == "out"
        ]
        # The outputs that the caller sees in another shape or type than the plan does.
        self._recast = []
        for number, (buffer, shape) in enumerate(self._results):
            dtype = out_dtypes[number] if number < len(out_dtypes) else buffer.dtype
            if shape != buffer.shape or not shape or dtype != buffer.dtype:
                self._recast.append((buffer, shape))
        for buffer, own in self._in_place:
            if own.shape != buffer.shape or own.dtype != buffer.dtype:
                self._recast.append((buffer, own.shape))
        self._layouts = {b.name: Layout.in_c_order(shape, b.dtype) for b, shape in self._results}
        self._layouts |= {buffer.name: layout for buffer, layout in self._inputs}
        self.outputs = [buffer.name for buffer in planned if buffer.is_output]
        if self.is_empty:
            self._require_a_result(space)

    def _require_a_result(self, space: BaseSpace) -> None:
        """Without a kernel, only an empty output and a sum of nothing are known."""
        unknown = [b.name for b, own in self._in_place if 0 not in own.shape]
        if not space.sums_nothing(self.size.values):
            unknown += [b.name for b, shape in self._results if 0 not in shape]
        if unknown:
            raise RequestError(
                f"{space.name} cannot run at the empty size {self.size.spelt}, so the values of "
                f"{unknown[0]} are unknown. Give arrays with at least one element."
            )

    def of_empty(self, given: Sequence[Any], out: Any, queue: Any, like: Any) -> Any:
        """What a call at an empty size returns. `like` is one of its device arrays, or None."""
        if like is None:
            written = self._written(given, out, np.ndarray, np.empty)
        else:
            written = self._written(given, out, DeviceArray, partial(empty_beside, like, queue))
        for buffer, shape in self._results:
            array: Any = written[buffer.name]
            if like is None:
                array[...] = 0
                if not shape and out is None:
                    # Return a scalar, as NumPy does for a sum.
                    written[buffer.name] = array[()]
            elif array.size:
                array.finish()
                array.set(np.zeros(shape, array.dtype), array.queue or queue)
        return self.returned(written)

    def on_host(self, given: Sequence[Any], out: Any, pool: Pool) -> tuple[Arrays, Arrays]:
        """Returns the outputs as the caller sees them, and all arrays as the plan does."""
        written = self._written(given, out, np.ndarray, pool.empty_result)
        if len(written) > 1:
            _require_apart(written)
        arrays, may_overlap = written.copy(), out is not None or self._in_place
        for name, position, convert in self._read:
            array = convert(given[position]) if convert else given[position]
            # Copy an input that overlaps an output, or the kernel could overwrite it too early.
            if may_overlap:
                for other in written.values():
                    if np.may_share_memory(array, other):
                        array = array.copy()
            arrays[name] = array
        for buffer, _ in self._recast:
            arrays[buffer.name] = as_planned(buffer, written[buffer.name])
        return written, arrays

    def copies_back(self, written: Arrays, arrays: Arrays) -> bool:
        """Whether an input that changes in place gets its values only in `completed`."""
        names = (buffer.name for buffer, _ in self._in_place)
        return not all(np.may_share_memory(written[name], arrays[name]) for name in names)

    def completed(self, written: Arrays, arrays: Arrays, out: Any) -> Any:
        """What a call returns, once the plan has run on the arrays from `on_host`."""
        for buffer, shape in self._recast:
            own, seen = arrays[buffer.name], written[buffer.name]
            if not np.may_share_memory(own, seen):
                assign(seen, own.reshape(shape))
            if not shape and buffer.role == "out" and out is None:
                # Return a scalar, as NumPy does for a sum.
                written[buffer.name] = seen[()]
        return self.returned(written)

    def returned(self, arrays: Arrays) -> Any:
        if len(self.outputs) == 1:
            return arrays[self.outputs[0]]
        return tuple(arrays[name] for name in self.outputs)

    def inputs_on_host(self, queue: DeviceQueue, given: Sequence[Any]) -> Arrays:
        """The inputs of a call on device arrays, as the plan sees them."""
        return {b.name: _on_host(queue, b, x, given[x.position]) for b, x in self._inputs}

    def on_device(
        self, route: Route, given: Sequence[Any], out: Any, like: Any, scalars: Scalars | None
    ) -> tuple[Arrays, Binding]:
        queue = route.executor.on_device
        arrays = self._written(given, out, DeviceArray, partial(empty_beside, like, queue.queue))
        for buffer, layout in self._inputs:
            array = given[layout.position]
            if type(array) is np.ndarray or layout.dtype != buffer.dtype:
                array = _on_host(queue, buffer, layout, array)
            arrays[buffer.name] = array
        binding = queue.bind(route.program, route.plan, arrays, self._layouts)
        queue.run(binding, scalars)
        return arrays, binding

    def _written(
        self, given: Sequence[Any], out: Any, kind: type, empty: Callable[[Shape, Any], Any]
    ) -> Arrays:
        """The outputs as the caller sees them. `empty` makes them, unless `out` has them."""
        if out is not None and len(out) != len(self._results):
            raise RequestError(f"Give out= {len(self._results)} arrays, one for each output.")
        written = {}
        for number, (buffer, shape) in enumerate(self._results):
            if out is None:
                written[buffer.name] = empty(shape, buffer.dtype)
            else:
                _require_writable(buffer, shape, out[number], kind)
                written[buffer.name] = out[number]
        for buffer, layout in self._in_place:
            _require_writable(buffer, layout.shape, given[layout.position], kind)
            written[buffer.name] = given[layout.position]
        return written


def direct_parameters(buffers: Sequence[BufferPlan], are_direct: Sequence[bool]) -> frozenset[str]:
    """The host parameters that take their values for direct arrays, by where most bytes are."""
    pairs = zip(buffers, are_direct, strict=True)
    direct = [buffer for buffer, is_direct in pairs if is_direct]

    def direct_share(*roles: str) -> float:
        total = sum(buffer.nbytes for buffer in buffers if buffer.role in roles)
        return sum(buffer.nbytes for buffer in direct if buffer.role in roles) / max(total, 1)

    names = set()
    if direct_share("in", "inout") > 0.5:
        names.add(MEMORY_IN)
        if direct_share("in", "inout", "out") > 0.9:
            names.add(CHUNKS)
    if direct_share("out") > 0.5:
        names.add(MEMORY_OUT)
    return frozenset(names)


def _on_host(queue: DeviceQueue, buffer: BufferPlan, layout: Layout, array: Any) -> Array:
    if isinstance(array, DeviceArray):
        return as_planned(buffer, queue.to_host(buffer.name, array, layout))
    return as_planned(buffer, layout.view(array))


def _conversion(
    buffer: BufferPlan, layout: Layout, given: Layout
) -> Callable[[Array], Array] | None:
    """How a host array of the layout `given` becomes the buffer's. None if it already is."""
    if given.dtype == buffer.dtype:
        if layout == given and given.shape == buffer.shape:
            return None
        in_memory = given.transpose(np.argsort(given.strides)[::-1].tolist())
        is_whole = in_memory.is_contiguous and math.prod(given.shape) == buffer.count
        # A shortcut for a vector or a transposed matrix: `layout.view` can be as slow as a kernel.
        if is_whole and layout.is_contiguous:
            return lambda array: array.ravel("K").reshape(buffer.shape)
    return lambda array: as_planned(buffer, layout.view(array))


def _require_apart(written: Arrays) -> None:
    for (name, array), (other_name, other) in combinations(written.items(), 2):
        if np.shares_memory(array, other):
            raise RequestError(f"{name} and {other_name} share memory, and both are written.")


def _require_writable(buffer: BufferPlan, shape: Shape, array: Any, kind: Any) -> None:
    fits = isinstance(array, kind) and array.shape == shape
    if fits and array.dtype != buffer.dtype:
        fits = kind is np.ndarray and is_equivalent(array.dtype, buffer.dtype)
    if fits and (_is_writable(array) if kind is np.ndarray else array.flags.c_contiguous):
        return
    name = f"the output {buffer.name}" if buffer.role == "out" else buffer.name
    if fits and kind is DeviceArray:
        raise RequestError(f"{name} is not C-contiguous. On the device, an output must be.")
    if kind is DeviceArray and isinstance(array, np.ndarray):
        raise RequestError(
            f"{name} is on the host, and another array of this call is on the device. "
            f"Give a {buffer.dtype} pyopencl array of the shape {shape}."
        )
    message = (
        f"{name} must be a writable {buffer.dtype} {kind.__module__} array "
        f"of the shape {shape}, with no mask."
    )
    if kind is np.ndarray and isinstance(array, kind) and not fits:
        message += f" It is {array.dtype} of the shape {array.shape}."
        if array.ndim == 1 and array.nbytes == buffer.nbytes:
            message += f" To use its memory, give numpy.ndarray({shape}, dtype, buffer=...)."
    raise RequestError(message)


def _is_writable(array: Array) -> bool:
    flags = array.flags
    if type(array) is np.ndarray and flags.c_contiguous:
        return flags.writeable
    repeats = any(step == 0 and n > 1 for step, n in zip(array.strides, array.shape, strict=True))
    return flags.writeable and not repeats and not np.ma.is_masked(array)
