"""Streams: frames are written and read directly in the memory of the tuned strategy."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from tuner import host
from tuner.errors import RequestError, suggestion
from tuner.opencl import discovery
from tuner.opencl.memory import Memory
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.runtime.executor import Route
from tuner.space.argument_types import ArgumentNameError
from tuner.space.formula import Scalars
from tuner.space.plan import Array, Arrays, Plan
from tuner.space.scalars import take_scalars
from tuner.system import machine


class _Slot:
    """The queue and the memory of one frame in flight."""

    def __init__(self, queue: Any, plan: Plan, fixed: Arrays) -> None:
        self.runner = Runner(discovery.sibling_queue(queue), 1)
        self.lent = self.runner.lend(plan)
        for name, array in fixed.items():
            with self.lent[name].writing() as lent:
                host.copy(lent, array)
        self.inputs = [m for n, m in self.lent.items() if m.buffer.is_input and n not in fixed]
        self.outputs = [memory for memory in self.lent.values() if memory.buffer.is_output]
        # Those that `write` was given for the present frame.
        self.scalars: Scalars = {}


class Stream:
    """Lends the tuned strategy's own memory for each frame. `Tuned.stream` returns it.

    Use it from one thread. A lent array is valid only inside its `with` block.

    Attributes:
        found: The `Found` of the config that it runs.
        depth: The most frames that may be written and not yet read.
        pending: The number of such frames now.
    """

    def __init__(self, route: Route, depth: int, fixed: Arrays, scalars: Scalars) -> None:
        self.found, self.depth = route.found, depth
        self._program, self._queue = route.program, route.executor.queue
        self._declared, self._scalars = route.query.space.scalars, scalars
        # Where whole frames overlap, chunks would only add launches.
        self._plan = route.plan if depth == 1 else replace(route.plan, overlap=None)
        self._slots = [_Slot(self._queue, self._plan, fixed) for _ in range(depth)]
        self._free, self._written = deque(self._slots), deque[_Slot]()
        self._is_lending = self._is_closed = False

    @property
    def pending(self) -> int:
        return len(self._written)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: object, traceback: TracebackType | None) -> None:
        self._is_closed = True
        for slot in self._slots:
            slot.runner.release()

    @contextmanager
    def write(self, **scalars: Any) -> Iterator[Any]:
        """Lends the inputs that are not fixed. Write every element: old contents are lost.

        With a `depth` of 2 or more, the frame starts to run at the end of the `with` block.

        Args:
            scalars: Named scalars, for this frame alone.
        """
        self._require_open()
        values = self._taken(scalars)
        if self.depth == 1 and self._written:
            self._free.append(self._written.pop())
        if not self._free:
            raise RequestError(
                f"{self.depth} frames are written and not read. Read one first, or raise depth."
            )
        slot = self._free[0]
        with self._lending(slot.inputs, writing=True) as arrays:
            yield arrays
        slot.scalars = values
        if self.depth > 1:
            slot.runner.start(self._given(values), self._plan, slot.lent)
        self._written.append(self._free.popleft())

    @contextmanager
    def read(self, **scalars: Any) -> Iterator[Any]:
        """Lends the outputs of the oldest frame that was written, once its kernels have run.

        Args:
            scalars: Named scalars, for this frame alone. With a `depth`, give them to `write`.
        """
        self._require_open()
        if not self._written:
            raise RequestError("There is no new frame to read. Fill one in `with stream.write()`.")
        slot, values = self._written[0], self._taken(scalars)
        if self.depth == 1:
            slot.runner.launch(self._given({**slot.scalars, **values}), self._plan, slot.lent)
        elif values:
            raise RequestError(f"The frame is already running. Give {min(values)} to write().")
        self._free.append(self._written.popleft())
        with self._lending(slot.outputs, writing=False) as arrays:
            yield arrays

    def _taken(self, scalars: dict[str, Any]) -> Scalars:
        values = take_scalars(self._declared, scalars)
        for name in scalars:
            raise ArgumentNameError(
                f"There is no scalar {name!r}. {suggestion(name, self._declared)}"
            )
        return values

    def _given(self, scalars: Scalars) -> Program:
        return self._program.given({**self._scalars, **scalars})

    @contextmanager
    def _lending(self, memories: Sequence[Memory], writing: bool) -> Iterator[Any]:
        self._is_lending = True
        views: list[Array] = []
        try:
            with ExitStack() as mapped:
                for memory in memories:
                    lent = mapped.enter_context(memory.writing() if writing else memory.reading())
                    views.append(lent.view())
                    views[-1].flags.writeable = writing
                yield views[0] if len(views) == 1 else tuple(views)
        finally:
            for view in views:
                view.flags.writeable = False
            self._is_lending = False

    def _require_open(self) -> None:
        if machine.forks():
            discovery.require_working_driver(self._queue.device)
        if self._is_closed:
            raise RequestError("The stream is closed. Use it inside its `with` block.")
        if self._is_lending:
            raise RequestError("Arrays are still lent. Leave the other `with` block first.")
