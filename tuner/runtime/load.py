"""`load`: a tuned space as a function of arrays."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tuner.errors import RequestError
from tuner.hardware.device import Device, Selector
from tuner.opencl import discovery
from tuner.opencl.arrays import Binding, DeviceArray, DeviceQueue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.runtime.best import best
from tuner.runtime.call import PreparedCall
from tuner.runtime.checks import CheckedLookup
from tuner.runtime.devices import present_device
from tuner.runtime.query import Found, Query
from tuner.runtime.recording import Recorder
from tuner.runtime.stream import Stream
from tuner.space import catalog
from tuner.space.argument_types import ArgumentNameError, as_array, check, checked, documented_like
from tuner.space.formula import Scalars
from tuner.space.layout import Layout, arrange, as_planned, check_dtypes, take_choices, with_choices
from tuner.space.plan import Array, Arrays, Plan
from tuner.space.problem import checked_objective
from tuner.space.scalars import take_scalars
from tuner.space.size import Size, SizeLike, hashable
from tuner.space.space import Space
from tuner.store.database import PathLike, database_path, output_path
from tuner.store.reader import open_reader
from tuner.store.starter import Paths, added_paths, added_results
from tuner.system import machine
from tuner.trial import Objective, Timing, Value

_CALLS_KEPT = 1024
_BUFFER_SETS_KEPT = 4
_SEQUENCES = (tuple, list)


class _Repeat(NamedTuple):
    """A call on device arrays that can be made again as it is."""

    call: PreparedCall
    binding: Binding
    result: Callable[[], Any]
    # Weak references to its arrays, which remove it.
    watches: list[Any]


def _forget(tuned: "weakref.ref[Tuned]", identity: object, array: object) -> None:
    if owner := tuned():
        owner._repeats.pop(identity, None)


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
        record: Path | None = None,
    ) -> None:
        self._space, self._device, self._objective = space, device, objective
        self._lookup, self.queue = lookup, queue
        self._runner = Runner(queue, _BUFFER_SETS_KEPT)
        self._on_device = DeviceQueue(self._runner.unchunked)
        self._programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
        self._calls: dict[object, PreparedCall] = {}
        self._repeats: dict[object, _Repeat] = {}
        self._lock = threading.Lock()
        self._input_names = [buffer.name for buffer in space.inputs]
        self.found: Found | None = None
        self._timing: Callable[[], Timing] | None = None
        self._recorder = Recorder(record, space) if record else None
        if self._recorder:
            weakref.finalize(self, self._recorder.flush)

    @property
    def timing(self) -> Timing | None:
        return self._timing() if self._timing else None

    def __call__(self, *inputs: Any, out: Any = None, size: SizeLike = None, **options: Any) -> Any:
        """Runs the kernels. Returns the output, or a tuple if there are several.

        Args:
            inputs: NumPy or pyopencl arrays, in the order of the space's inputs.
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
            inputs = self._with_named(inputs, options) if options else inputs
        if options:
            if self._space.scalars:
                scalars = take_scalars(self._space.scalars, options)
            # Unlike the options, their text can be hashed, and tells 1 from 1.0 and True.
            keywords = repr(options) if options else None
        # The same device arrays as in an earlier call need no checks, which saves most of its time.
        identity = (id(out), *map(id, inputs), keywords)
        repeat = self._repeats.get(identity) if size is None else None
        if machine.forks():
            discovery.require_working_driver(self.queue.device)
        with self._lock:
            if repeat is None or repeat.binding.releases != self._on_device.runner.releases:
                return self._call(inputs, out, size, options, scalars, keywords, identity)
            self._on_device.run(repeat.binding, scalars)
            self.found, self._timing = repeat.call.found, None
            if self._recorder:
                self._recorder.count(repeat.call.size, is_new=False)
        return repeat.result()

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

    def _call(
        self,
        inputs: Sequence[Any],
        out: Any,
        size: SizeLike,
        options: Mapping[str, Any],
        scalars: Scalars | None,
        keywords: str | None,
        identity: object,
    ) -> Any:
        # This runs in each call on host arrays, often with cold caches, so it does little.
        given, resident = [*inputs], []
        forms: list[object] = []
        for position, array in enumerate(inputs):
            if type(array) is not np.ndarray:
                if isinstance(array, DeviceArray):
                    resident.append(array)
                else:
                    array = given[position] = self._as_array(position, inputs)
            forms += (array.shape, array.strides, array.dtype)
        listed = None if out is None else out if isinstance(out, _SEQUENCES) else (out,)
        if listed and isinstance(listed[0], DeviceArray):
            resident.append(listed[0])
        if size is not None:
            check("size", size)
        out_dtypes = [getattr(x, "dtype", None) for x in listed] if listed else ()
        forms += out_dtypes
        key = (size if size is None else hashable(size), keywords, not resident, *forms)
        kept = self._calls.get(key)
        call = kept or self._prepare(key, given, size, options, out_dtypes, not resident)
        self.found = call.found
        if resident:
            arrays, binding = call.on_device(self._on_device, given, listed, resident[0], scalars)
            self._timing, result = None, arrays[call.outputs[0]]
            is_own = len(call.outputs) == 1 and any(result is x for x in (out, *inputs))
            if is_own and binding.releases >= 0 and size is None and type(out) not in _SEQUENCES:
                self._remember(identity, call, binding, resident, result)
        else:
            arrays, self._timing = call.on_host(self._runner, given, listed, scalars)
        if self._recorder:
            self._recorder.count(call.size, is_new=kept is None)
        if len(call.outputs) == 1:
            return arrays[call.outputs[0]]
        return tuple(arrays[name] for name in call.outputs)

    def _remember(
        self, identity: object, call: PreparedCall, binding: Binding, arrays: list[Any], result: Any
    ) -> None:
        """The entry goes with the first of its arrays, whose id may then become another's."""
        if len(self._repeats) >= _CALLS_KEPT:
            self._repeats.clear()
        watches = [weakref.ref(x, partial(_forget, weakref.ref(self), identity)) for x in arrays]
        self._repeats[identity] = _Repeat(call, binding, weakref.ref(result), watches)

    def _as_array(self, position: int, inputs: Sequence[Any]) -> Array:
        names, given = self._input_names, inputs[position]
        dtypes = [x.dtype for x in inputs if isinstance(x, np.ndarray | DeviceArray)]
        if type(given) in (int, float) and dtypes:
            # As in NumPy, a Python number takes on the type of an array, if that can hold it.
            with suppress(OverflowError, TypeError):
                return np.asarray(given, np.result_type(dtypes[0], given))
        return as_array(names[position] if position < len(names) else f"Input {position}", given)

    @checked()
    def stream(
        self, size: SizeLike = None, dtype: DTypeLike | None = None, **fixed: ArrayLike
    ) -> Stream:
        """Opens a `Stream`, which processes frames of one size without extra copies.

        Args:
            size: The size of a frame.
            dtype: The element type of a frame.
            fixed: Inputs that are the same for every frame, scalars, and choices such as `border`.

        Example:
            with tuner.load("transpose").stream((30, 40)) as stream:
                with stream.write() as frame:
                    frame[...] = 1
                with stream.read() as result:
                    print(result.shape)
        """
        discovery.require_working_driver(self.queue.device)
        scalars = take_scalars(self._space.scalars, fixed)
        choices = take_choices(self._space, fixed)
        arrays = {name: as_array(name, array) for name, array in fixed.items()}
        sized = with_choices(self._space, self._space.size(size, dtype, arrays), choices)
        if changed := [b.name for b in self._space.inputs if b.role == "inout" and b.name in fixed]:
            raise RequestError(f"{changed[0]} is changed in place, so write it for each frame.")
        with self._lock:
            program, found, plan = self._build(sized, "stream")
        check_dtypes(plan.buffers, {n: x.dtype for n, x in arrays.items()})
        runner = Runner(discovery.sibling_queue(self.queue), 1)
        return Stream(runner, program, found, plan, arrays, self._space.scalars, scalars)

    def _prepare(
        self,
        key: object,
        given: Sequence[Any],
        size: SizeLike,
        options: Mapping[str, Any],
        out_dtypes: Sequence[Any],
        on_host: bool,
    ) -> PreparedCall:
        space = self._space
        layouts = [Layout(at, x.shape, x.strides, x.dtype) for at, x in enumerate(given)]
        arranged = arrange(space, layouts, size, options, out_dtypes)

        @cache
        def inputs() -> Arrays:
            arrays = {}
            for buffer, layout in zip(space.inputs, arranged.inputs, strict=True):
                array = given[layout.position]
                if isinstance(array, DeviceArray):
                    seen = self._on_device.to_host(buffer.name, array, layout)
                else:
                    seen = layout.view(array)
                arrays[buffer.name] = as_planned(
                    space.buffer_plan(buffer, arranged.size.context), seen
                )
            return arrays

        built = self._build(arranged.size, "call" if on_host else "kernel", inputs)
        if len(self._calls) >= _CALLS_KEPT:
            del self._calls[next(iter(self._calls))]
        self._calls[key] = PreparedCall(*built, arranged, layouts)
        return self._calls[key]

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
    config: Mapping[str, Value] | None = None,
    context: Any = None,
    queue: Any = None,
    profiling: bool = True,
    record: str | os.PathLike[str] | None = None,
    results: Paths = None,
    db: PathLike = None,
) -> Tuned:
    """Returns a function that runs the best known config for the size of each call's arrays.

    Args:
        space: A built-in name, the path of a space's file, a `Space`, or a name given to `define`.
        tune: Seconds to search on the first call at a size that has not been tuned.
        config: Your own config, to run after its check. Missing values are the baseline's.
        context: Your own `pyopencl.Context` to run in.
        queue: Your own `pyopencl.CommandQueue` to run on.
        profiling: `False` makes launches quicker, on a queue that cltune creates for you.
        record: A CSV file that counts the calls of each size, for `size="@FILE"` in a search.

    Example:
        add = tuner.load("add")
        total = add(np.ones((30, 40), np.float32), np.ones((30, 40), np.float32))
    """
    resolved, path = catalog.resolve(space), database_path(db)
    goal = None if objective is None else checked_objective(objective)
    added = added_paths(results)
    # A wrong file should show now, and not at the first call.
    if added:
        added_results(added)
    if context is None and queue is None:
        with open_reader(path) as reader:
            chosen = present_device(reader, resolved.name, device)
        queue = discovery.open_queue(chosen, profiling)
    else:
        chosen, queue = discovery.adopt(context, queue, device, profiling)
    sizes = None if record is None else output_path(record, path)
    lookup = CheckedLookup(path, exact, tune, config, added)
    return Tuned(resolved, chosen, queue, goal, lookup, sizes)
