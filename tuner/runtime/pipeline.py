"""`Tuned.map`: keeps several calls in flight, each on a queue of its own."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tuner.opencl.queue_runner import completed
from tuner.runtime.executor import Route
from tuner.space.formula import Scalars
from tuner.space.plan import Array, Arrays


class Started:
    """A frame's call that needs no waiting. `Running` is one that is still in flight."""

    def __init__(self, result: Callable[[], Any]) -> None:
        self.result = result

    def release_inputs(self) -> None:
        """Waits until the caller may change the inputs."""

    def wait(self) -> None:
        """Waits until the outputs are complete."""

    def writes_any(self, arrays: Iterable[Array]) -> bool:
        return False


class Running(Started):
    def __init__(
        self, route: Route, arrays: Arrays, scalars: Scalars | None, result: Callable[[], Any]
    ) -> None:
        super().__init__(result)
        self._in_place = [arrays[b.name] for b in route.plan.buffers if b.role == "inout"]
        self._executor, self._runner = route.executor, route.executor.spare_runner()
        # Whole frames overlap here, so the plan's chunks are not used.
        self._halves = route.halves(self._runner, arrays, scalars)
        self._release_inputs, self._is_done = next(self._halves), False

    def release_inputs(self) -> None:
        # After the call, its runner may be another frame's.
        if not self._is_done:
            self._release_inputs()

    def wait(self) -> None:
        if not self._is_done:
            self._is_done = True
            completed(self._halves)
            self._executor.spare_runners.append(self._runner)

    def writes_any(self, arrays: Iterable[Array]) -> bool:
        return any(np.may_share_memory(x, own) for x in arrays for own in self._in_place)


def in_order(
    frames: Iterator[Any], start: Callable[[Any, Iterable[Started]], Started], depth: int
) -> Iterator[Any]:
    """Yields each frame's result. `start` gets a frame, and the calls that are still in flight."""
    flying: deque[Started] = deque()
    try:
        failure = None
        while True:
            try:
                flying.append(start(next(frames), flying))
            except StopIteration:
                break
            except Exception as error:
                # The frames before a bad one are not lost.
                failure = error
                break
            is_full = len(flying) >= depth
            if is_full:
                flying[0].wait()
            # From here on the caller's code runs, which may refill the frame's memory.
            flying[-1].release_inputs()
            if is_full:
                yield flying.popleft().result()
        while flying:
            flying[0].wait()
            yield flying.popleft().result()
        if failure:
            raise failure
    finally:
        for call in flying:
            call.wait()
