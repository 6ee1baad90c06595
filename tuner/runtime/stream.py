"""Streams: frames are written and read directly in the memory of the tuned strategy."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, Self

from tuner import host
from tuner.errors import RequestError, suggestion
from tuner.opencl import discovery
from tuner.opencl.memory import Memory
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.runtime.query import Found
from tuner.space.argument_types import ArgumentNameError
from tuner.space.formula import Scalars
from tuner.space.plan import Array, Arrays, Plan
from tuner.space.scalars import Scalar, take_scalars
from tuner.system import machine


class Stream:
    """Lends the tuned strategy's own memory for each frame. `Tuned.stream` returns it.

    Use it from one thread. A lent array is valid only inside its `with` block.

    Attributes:
        found: The `Found` of the config that it runs.
    """

    def __init__(
        self,
        runner: Runner,
        program: Program,
        found: Found,
        plan: Plan,
        fixed: Arrays,
        declared: Mapping[str, Scalar],
        scalars: Scalars,
    ) -> None:
        self._runner, self._program, self._plan = runner, program, plan
        self.found, self._declared, self._scalars = found, declared, scalars
        self._lent = runner.lend(plan)
        for name, array in fixed.items():
            with self._lent[name].writing() as lent:
                host.copy(lent, array)
        self._inputs = [m for n, m in self._lent.items() if m.buffer.is_input and n not in fixed]
        self._outputs = [memory for memory in self._lent.values() if memory.buffer.is_output]
        self._state = "empty"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: object, traceback: TracebackType | None) -> None:
        self._state = "closed"
        self._runner.release()

    @contextmanager
    def write(self) -> Iterator[Any]:
        """Lends the inputs that are not fixed. Write every element: old contents are lost."""
        self._require("empty", "written")
        with self._lending(self._inputs, writing=True) as arrays:
            yield arrays
        self._state = "written"

    @contextmanager
    def read(self, **scalars: Any) -> Iterator[Any]:
        """Runs the kernels on the frame that was written, and lends the outputs.

        Args:
            scalars: Named scalars, for this frame alone.
        """
        self._require("written")
        values = {**self._scalars, **take_scalars(self._declared, scalars)}
        for name in scalars:
            raise ArgumentNameError(
                f"There is no scalar {name!r}. {suggestion(name, self._declared)}"
            )
        self._runner.launch(self._program.given(values), self._plan, self._lent)
        with self._lending(self._outputs, writing=False) as arrays:
            yield arrays

    @contextmanager
    def _lending(self, memories: Sequence[Memory], writing: bool) -> Iterator[Any]:
        self._state = "lending"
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
            self._state = "empty"

    def _require(self, *states: str) -> None:
        if machine.forks():
            discovery.require_working_driver(self._runner.unchunked.queue.device)
        if self._state not in states:
            raise RequestError(
                {
                    "empty": "There is no new frame to read. Fill one in `with stream.write()`.",
                    "lending": "Arrays are still lent. Leave the other `with` block first.",
                    "closed": "The stream is closed. Use it inside its `with` block.",
                }[self._state]
            )
