"""`Tuned`: a tuned space as a function of arrays."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.expr.formula import Scalars
from tuner.objective import Objective
from tuner.opencl import discovery
from tuner.opencl.device_arrays import Binding, DeviceArray, DeviceQueue
from tuner.runtime.array_views import OWN_ARRAYS, Viewer, Views, as_given
from tuner.runtime.call import PreparedCall
from tuner.runtime.coverage import scalar_classes
from tuner.runtime.placement import Placed, Placement
from tuner.runtime.query import Found, Query
from tuner.runtime.recording import Recorder
from tuner.runtime.routes import Executor, Route
from tuner.runtime.stream import MappedFrame, Stream, in_order
from tuner.space.argument_types import ANYTHING, SHAPE, ArgumentNameError, as_array, check, checked
from tuner.space.layout import (
    Layout,
    arrange,
    as_planned,
    check_dtypes,
    choices_of,
    output_dims,
    take_choices,
    with_choices,
)
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.space.scalars import take_scalars
from tuner.space.size import Size, SizeLike, hashable
from tuner.space.space import BaseSpace, checked_dtype
from tuner.system import machine
from tuner.trial import HOST_PHASES, PLAIN_HOST, Timing

_CALLS_KEPT = 1024
_SEQUENCES = (tuple, list)
# One frame uploads, one computes and one downloads.
_MAP_DEPTH = 3


class _KnownCall(NamedTuple):
    """All that is kept for calls with the same layouts."""

    prepared: PreparedCall
    # For each device that can take the size: its query, and its route once that is built.
    queries: dict[Executor, Query]
    routes: dict[Executor, Route]
    # By which of the arrays are direct.
    places: dict[tuple[bool, ...], Placed]


class _Repeat(NamedTuple):
    """A call on device arrays that can be made again as it is."""

    size: Size
    found: Found
    queue: DeviceQueue
    binding: Binding
    result: Callable[[], Any]
    # Weak references to the call's arrays. Their callbacks drop this entry.
    watches: list[Any]


def _forget(tuned: "weakref.ref[Tuned]", identity: object, array: object) -> None:
    if owner := tuned():
        owner._repeats.pop(identity, None)


class Tuned:
    """A tuned space as a function of arrays. `load` returns it.

    Attributes:
        found: The `Found` of the last call.
        timing: The last call's `upload_ms`, `kernel_ms`, `download_ms` and `time_ms`.
        queue: The `pyopencl.CommandQueue` that calls on device arrays run on.
        share: With two devices, the first one's part of the last call, from 0 to 1. Else `None`.
    """

    def __init__(self, space: BaseSpace, placement: Placement, record: Path | None = None) -> None:
        self._space, self._placement = space, placement
        self._pool, self.queue = placement.pool, placement.main.queue
        self.share: float | None = None
        # By the layouts of a call's arrays.
        self._calls: dict[object, _KnownCall] = {}
        # By the ids of a call's arrays.
        self._repeats: dict[object, _Repeat] = {}
        self._lock = threading.Lock()
        self._input_names = [buffer.name for buffer in space.inputs]
        self._viewer, self._output_dims = Viewer(space), output_dims(space)
        # The variants of cltune's own kernels all treat a scalar alike.
        self._checks_scalars = not space.is_generated
        self.found: Found | None = None
        self._timing: Callable[[], Timing] | None = None
        self._recorder = Recorder(record, space) if record else None
        if self._recorder:
            weakref.finalize(self, self._recorder.flush)

    def __repr__(self) -> str:
        arguments = ", ".join([*self._input_names, *(f"{x}=" for x in self._space.scalars)])
        devices = " and ".join(str(each.device) for each in self._placement.executors)
        return f"<Tuned {self._space.name}({arguments}) on {devices}>"

    @property
    def timing(self) -> Timing | None:
        return self._timing() if self._timing else None

    def __call__(self, *inputs: Any, out: Any = None, size: SizeLike = None, **options: Any) -> Any:
        """Runs the kernels. Returns the output, or a tuple if there are several.

        Args:
            inputs: Arrays of NumPy, pyopencl or another library, in the space's order.
            out: An array to write the result into, or a list with one for each output.
            size: Dimensions that the inputs' shapes do not show.
            options: Inputs by name, named scalars, and the space's keywords, such as `axis`.

        Example:
            a = np.ones((30, 40), np.float32)
            tuner.load("add")(a, a, out=a)
        """
        scalars = keywords = None
        if len(inputs) < len(self._input_names):
            # A line such as `out += x` reads its output.
            if out is not None and "out" in self._input_names:
                options["out"], out = out, None
            if options:
                inputs = self._with_named(inputs, options)
        if options:
            if self._space.scalars:
                scalars = take_scalars(self._space.scalars, options)
            keywords = self._keywords(options, scalars)
        # The same device arrays as in an earlier call need no checks, which saves most of its time.
        identity = (id(out), *map(id, inputs), keywords)
        repeat = self._repeats.get(identity) if size is None else None
        if machine.forks():
            discovery.require_working_driver(self.queue.device)
        with self._lock:
            if repeat is not None and repeat.binding.releases == repeat.queue.runner.releases:
                repeat.queue.run(repeat.binding, scalars)
                self.found, self._timing = repeat.found, None
                if self._recorder:
                    self._recorder.count(repeat.size, is_new=False)
                return repeat.result()
            listed = out if out is None or isinstance(out, _SEQUENCES) else (out,)
            call, given, outs, resident, views = self._known(
                inputs, listed, size, options, scalars, keywords
            )
            if resident or call.prepared.is_empty:
                # A list of outputs could change while its id stays the same.
                may_repeat = size is None and not isinstance(out, _SEQUENCES)
                key = identity if may_repeat else None
                result = self._call_without_waiting(call, given, resident, outs, scalars, key)
            else:
                written, arrays = call.prepared.on_host(given, outs, self._pool)
                self._timing = self._place(call, arrays, scalars).route.call(arrays, scalars)
                result = call.prepared.completed(written, arrays, outs)
            return as_given(result, views) if views else result

    def _keywords(self, options: Mapping[str, Any], scalars: Scalars | None) -> Hashable:
        """Calls with equal keywords can share a config."""
        # The options' text can be hashed, and it tells 1 from 1.0 and True.
        text = repr(options) if options else None
        return (text, scalar_classes(scalars)) if scalars and self._checks_scalars else text

    def _with_named(self, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        """Moves the inputs that came by name to their places. The others fill the gaps in order."""
        names = self._input_names
        if len(inputs) + len(options.keys() & names) != len(names):
            got = ", ".join([f"{len(inputs)} by position", *options])
            raise ArgumentNameError(
                f"{self._space.name} takes the arrays ({', '.join(names)}), and got {got}."
            )
        rest = iter(inputs)
        return tuple(options.pop(name) if name in options else next(rest) for name in names)

    def _known(
        self,
        inputs: Sequence[Any],
        outs: Sequence[Any] | None,
        size: SizeLike,
        options: Mapping[str, Any],
        scalars: Scalars | None,
        keywords: Hashable,
    ) -> tuple[_KnownCall, list[Any], Sequence[Any] | None, list[Any], Views]:
        """Returns what is kept for such calls, the inputs, the outputs and the device arrays.

        Other libraries' arrays become NumPy views. The last item has those that are written.
        """
        # This runs in each call on host arrays, often with cold caches, so it does little.
        given, resident = [*inputs], []
        views: Views = []
        forms: list[object] = []
        for position, array in enumerate(inputs):
            if type(array) is not np.ndarray:
                if isinstance(array, DeviceArray):
                    resident.append(array)
                else:
                    array = given[position] = self._viewer.input(position, inputs, views)
            forms += (array.shape, array.strides, array.dtype)
        out_dtypes = []
        if outs:
            outs = [*outs]
            for position, array in enumerate(outs):
                if not isinstance(array, OWN_ARRAYS):
                    array = outs[position] = self._viewer.output(position, array, views)
                out_dtypes.append(array.dtype)
            if self._output_dims:
                forms.append(outs[0].shape)
                options = {"shape": outs[0].shape, **options}
            if isinstance(outs[0], DeviceArray):
                resident.append(outs[0])
        if size is not None:
            check("size", size)
        forms += out_dtypes
        key = (size if size is None else hashable(size), keywords, not resident, *forms)
        if (call := self._calls.get(key)) is None:
            layouts = [Layout(at, x.shape, x.strides, x.dtype) for at, x in enumerate(given)]
            arranged = arrange(self._space, layouts, size, options, out_dtypes)
            prepared, queries = PreparedCall(self._space, arranged, layouts, out_dtypes), {}
            if not prepared.is_empty:
                queries = self._queries(arranged.size, "kernel" if resident else "call", scalars)
            if len(self._calls) >= _CALLS_KEPT:
                del self._calls[next(iter(self._calls))]
            call = self._calls[key] = _KnownCall(prepared, queries, routes={}, places={})
        return call, given, outs, resident, views

    def _queries(
        self, size: Size, preferred: Objective, scalars: Scalars | None
    ) -> dict[Executor, Query]:
        return self._placement.queries(size, preferred, scalars if self._checks_scalars else None)

    def _place(self, call: _KnownCall, arrays: Arrays, scalars: Scalars | None) -> Placed:
        is_new, are_direct = not call.places, tuple(map(self._pool.holds, arrays.values()))
        if (placed := call.places.get(are_direct)) is None:
            request = self._placement.request(call.queries, arrays, scalars, call.routes)
            placed = call.places[are_direct] = self._placement.place(request)
            if placed.route.found._is_provisional:
                call.places.clear()
                call.routes.clear()
        self.found, self.share = placed.route.found, placed.share
        if self._recorder:
            self._recorder.count(call.prepared.size, is_new)
        return placed

    def _call_without_waiting(
        self,
        call: _KnownCall,
        given: Sequence[Any],
        resident: Sequence[Any],
        outs: Sequence[Any] | None,
        scalars: Scalars | None,
        identity: object,
    ) -> Any:
        """Makes a call on device arrays, or at an empty size.

        The call is remembered under `identity`, unless that is None.
        """
        prepared, like = call.prepared, resident[0] if resident else None
        if prepared.is_empty:
            self.found = self._timing = self.share = None
            return prepared.of_empty(given, outs, self.queue, like)
        is_new, route = not call.routes, self._resident_route(call, given, like)
        arrays, binding = prepared.on_device(route, given, outs, like, scalars)
        self.found, self._timing, result = route.found, None, prepared.returned(arrays)
        if self._recorder:
            self._recorder.count(prepared.size, is_new)
        # A result that is a new array must be another new one in the next call.
        is_given = any(result is array for array in resident)
        can_repeat = binding.releases is not None and not route.found._is_provisional
        if identity and is_given and can_repeat:
            queue, watches = route.executor.on_device, self._watches(identity, resident)
            if len(self._repeats) >= _CALLS_KEPT:
                self._repeats.clear()
            self._repeats[identity] = _Repeat(
                prepared.size, route.found, queue, binding, weakref.ref(result), watches
            )
        return result

    def _watches(self, identity: object, arrays: Sequence[Any]) -> list[Any]:
        """Drop a repeat when one of its arrays is freed, because Python reuses ids."""
        forget = partial(_forget, weakref.ref(self), identity)
        return [weakref.ref(array, forget) for array in arrays]

    def _resident_route(self, call: _KnownCall, given: Sequence[Any], like: Any) -> Route:
        """Device arrays stay on the device that has them."""
        executor = next(iter(call.queries))
        if len(call.queries) > 1:
            executor = next((x for x in call.queries if x.queue.context == like.context), executor)
        if executor not in call.routes:
            inputs = cache(partial(call.prepared.inputs_on_host, executor.on_device, given))
            route = executor.route(call.queries[executor], inputs)
            if route.found._is_provisional:
                return route
            call.routes[executor] = route
        return call.routes[executor]

    @checked(shape=SHAPE)
    def empty(self, shape: int | Sequence[int], dtype: DTypeLike | None = None) -> Array:
        """Returns a NumPy array in the memory that this device moves fastest.

        Args:
            shape: The array's shape.
            dtype: Its element type. The default is the space's first.

        Example:
            transpose = tuner.load("transpose")
            frame = transpose.empty((300, 400), "float32")
            frame[...] = 1
            print(transpose(frame).shape)
        """
        discovery.require_working_driver(self.queue.device)
        element = checked_dtype(self._space.dtypes[0] if dtype is None else dtype)
        if element.hasobject:
            raise RequestError(f"A device cannot use the dtype {element}. Give one of numbers.")
        lengths = tuple(map(int, shape)) if isinstance(shape, Sequence) else (int(shape),)
        try:
            return self._pool.empty(lengths, element)
        except (MemoryError, ValueError):
            raise RequestError(
                f"There is not enough memory for {lengths} of {element}. Use a smaller shape."
            ) from None

    def map(
        self, frames: Iterable[Any], /, *fixed: Any, depth: Any = None, **options: Any
    ) -> Iterator[Any]:
        """Calls the space on each frame, with several in flight. Yields the results in order.

        Args:
            frames: Each is the first input, or a tuple of the first inputs.
            fixed: The other inputs, which are the same for every frame.
            depth: The most frames in flight. The default is 3.
            options: As for a call, except `out`.

        Example:
            frames = (np.full((30, 40), n, np.float32) for n in range(5))
            print([result[0, 0] for result in tuner.load("transpose").map(frames)])
        """
        depth = self._depth(depth, options) or _MAP_DEPTH
        if not isinstance(frames, Iterable):
            raise RequestError(f"map needs an iterable of frames, and got {type(frames).__name__}.")
        if "out" in options and "out" not in self._input_names:
            raise RequestError("map makes a new array for each result. Leave out= out.")
        size = options.pop("size", None)

        def start(frame: Any, flying: Iterable[MappedFrame]) -> MappedFrame:
            inputs = (*frame, *fixed) if isinstance(frame, tuple) else (frame, *fixed)
            own = dict(options)
            if own and len(inputs) < len(self._input_names):
                inputs = self._with_named(inputs, own)
            scalars = take_scalars(self._space.scalars, own)
            discovery.require_working_driver(self.queue.device)
            keywords = self._keywords(own, scalars)
            with self._lock:
                call, given, _, resident, views = self._known(
                    inputs, None, size, own, scalars, keywords
                )
                for earlier in flying:
                    if any(earlier.still_writes(x) for x in given if isinstance(x, np.ndarray)):
                        earlier.wait()
                started = self._start_frame(call, given, resident, scalars)
            started.views = views
            return started

        return in_order(iter(frames), start, depth)

    def _start_frame(
        self, call: _KnownCall, given: Sequence[Any], resident: Sequence[Any], scalars: Scalars
    ) -> MappedFrame:
        if resident or call.prepared.is_empty:
            result = self._call_without_waiting(call, given, resident, None, scalars, None)
            return MappedFrame(lambda: result)
        written, arrays = call.prepared.on_host(given, None, self._pool)
        route, self._timing = self._place(call, arrays, scalars).route, None
        if isinstance(route, Route) and not call.prepared.copies_back(written, arrays):
            frame = MappedFrame(partial(call.prepared.completed, written, arrays, None))
            frame.submit(route, arrays, scalars)
            return frame
        # Two devices share this call, or the next frame may read what it copies back.
        route.call(arrays, scalars)
        result = call.prepared.completed(written, arrays, None)
        return MappedFrame(lambda: result)

    def _depth(self, depth: Any, options: dict[str, Any]) -> int | None:
        """A space's own input, scalar or choice of that name goes into `options`."""
        own = (*self._input_names, *self._space.scalars, *choices_of(self._space))
        if depth is not None and "depth" in own:
            options["depth"] = depth
            return None
        check("depth", depth)
        return None if depth is None else int(depth)

    @checked(depth=ANYTHING)
    def stream(
        self,
        size: SizeLike = None,
        dtype: DTypeLike | None = None,
        *,
        depth: Any = None,
        **fixed: Any,
    ) -> Stream:
        """Opens a `Stream`, which processes frames of one size without extra copies.

        Args:
            size: The size of a frame.
            dtype: The element type of a frame.
            depth: How many frames may be written and not yet read. From 2 up, they overlap.
            fixed: Inputs that are the same for every frame, scalars, and choices such as `border`.

        Example:
            with tuner.load("transpose").stream((30, 40)) as stream:
                with stream.write() as frame:
                    frame[...] = 1
                with stream.read() as result:
                    print(result.shape)
        """
        discovery.require_working_driver(self.queue.device)
        depth = self._depth(depth, fixed) or 1
        scalars = take_scalars(self._space.scalars, fixed)
        choices = take_choices(self._space, fixed)
        arrays = {name: as_array(name, array) for name, array in fixed.items()}
        sized = with_choices(self._space, self._space.size(size, dtype, arrays), choices)
        if changed := [b.name for b in self._space.inputs if b.role == "inout" and b.name in fixed]:
            raise RequestError(f"{changed[0]} is changed in place, so write it for each frame.")
        queries = self._queries(sized, "stream", scalars)
        buffers = next(iter(queries.values())).problem("stream").buffers
        arrays = _fixed_inputs(self._space, buffers, arrays)
        with self._lock:
            executor = self._placement.fastest_for_stream(sized)
            names = PLAIN_HOST if depth == 1 else HOST_PHASES
            route = executor.for_direct(executor.route(queries[executor]), names, None)
        return Stream(route, depth, arrays, scalars)


def _fixed_inputs(space: BaseSpace, buffers: Sequence[BufferPlan], arrays: Arrays) -> Arrays:
    """Checks the types of a stream's inputs. Returns the fixed ones as the plan takes them."""
    given = {b.name: arrays.get(b.name, b).dtype for b in buffers if b.is_input}
    dtypes = space.converted_dtypes(given)
    # The caller writes frames in the buffers' own types, so those cannot be widened.
    if any(dtypes[name] != given[name] for name in given if name not in arrays):
        dtypes = given
    check_dtypes(buffers, dtypes)
    return {b.name: as_planned(b, arrays[b.name]) for b in buffers if b.name in arrays}
