"""A tuned space as a function of NumPy arrays."""

import threading
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tuner import host
from tuner.errors import RequestError
from tuner.hardware.selection import Selector
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.runtime.best import Winner, serve, stored_winners
from tuner.space import catalog
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.size import Size, SizeLike
from tuner.space.space import Space
from tuner.store.database import PathLike, database_path
from tuner.trial import Timing

_SIZES_KEPT = 64
_BUFFER_SETS_KEPT = 2


class Tuned:
    """Takes the inputs in order and returns the output, or a tuple of several.

    `timing` holds the phases of the last call.
    """

    def __init__(self, space: Space, winners: Sequence[Winner]) -> None:
        self._space, self._winners = space, winners
        self._queue = open_queue(winners[0].device)
        self._runner = Runner(self._queue, _BUFFER_SETS_KEPT)
        self._programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
        self._prepared = lru_cache(_SIZES_KEPT)(self._prepare)
        self._lock = threading.Lock()
        self.timing: Timing | None = None

    def __call__(
        self, *inputs: ArrayLike, out: Array | Sequence[Array] | None = None, size: SizeLike = None
    ) -> Any:
        """`size` is needed only for dimensions that the inputs' shapes do not show."""
        space = self._space
        if len(inputs) != len(space.inputs):
            names = ", ".join(buffer.name for buffer in space.inputs)
            raise RequestError(f"{space.name} takes the arrays ({names}), and got {len(inputs)}.")
        given = {buffer.name: np.asarray(x) for buffer, x in zip(space.inputs, inputs, strict=True)}
        with self._lock:
            program, plan = self._prepared(space.size(size, arrays=given))
            arrays = {b.name: _as_input(b, given[b.name]) for b in plan.buffers if b.is_input}
            results = _outputs([b for b in plan.buffers if b.role == "out"], out)
            # The kernel would overwrite what it has yet to read.
            written = [
                *results.values(),
                *(arrays[b.name] for b in plan.buffers if b.role == "inout"),
            ]
            for name in (buffer.name for buffer in plan.buffers if buffer.role == "in"):
                if any(np.may_share_memory(arrays[name], other) for other in written):
                    arrays[name] = arrays[name].copy()
            arrays |= results
            self.timing = self._runner.call(program, plan, arrays)
        outputs = tuple(arrays[buffer.name] for buffer in plan.buffers if buffer.is_output)
        return outputs[0] if len(outputs) == 1 else outputs

    def _prepare(self, size: Size) -> tuple[Program, Plan]:
        found, problem = serve(self._space, self._winners, size)
        plan = problem.plan(found.config)
        program = self._programs.get(plan.program_key) or Program(self._queue, plan)
        program.check(plan)
        self._programs[plan.program_key] = program
        return program, plan


def _as_input(buffer: BufferPlan, array: Array) -> Array:
    if buffer.role == "inout":
        return _writable(buffer, array)
    if not np.can_cast(array.dtype, buffer.dtype, "equiv"):
        raise RequestError(
            f"{buffer.name} is {array.dtype}, and must be {buffer.dtype}. "
            f"Convert it with .astype({str(buffer.dtype)!r})."
        )
    return array.astype(buffer.dtype, copy=False)


def _outputs(buffers: Sequence[BufferPlan], out: Array | Sequence[Array] | None) -> Arrays:
    if out is None:
        return {buffer.name: host.page_aligned(buffer.shape, buffer.dtype) for buffer in buffers}
    given = list(out) if isinstance(out, tuple | list) else [out]
    if len(given) != len(buffers):
        raise RequestError(f"Give out= {len(buffers)} arrays, one for each output.")
    return {b.name: _writable(b, array) for b, array in zip(buffers, given, strict=True)}


def _writable(buffer: BufferPlan, array: object) -> Array:
    if not (
        isinstance(array, np.ndarray)
        and (array.shape, array.dtype) == (buffer.shape, buffer.dtype)
        and array.flags.writeable
    ):
        raise RequestError(
            f"{buffer.name} must be a writable {buffer.dtype} array of the shape {buffer.shape}."
        )
    return array


def load(
    space: catalog.SpaceLike,
    *,
    device: Selector = None,
    objective: str | None = None,
    db: PathLike = None,
) -> Tuned:
    """A function that runs the stored winner for the size of each call's arrays."""
    resolved = catalog.resolve(space)
    return Tuned(resolved, stored_winners(resolved, device, objective, database_path(db)))
