"""The parent's handle on one worker process."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from tuner.errors import VariantError
from tuner.measure.machine_faults import with_true_cause
from tuner.system.processes import POLL_SECONDS, Child

_ENVIRONMENT = {
    # A worker killed while it held pyopencl's cache lock would stall later builds.
    "PYOPENCL_NO_CACHE": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Worker(Child):
    """A new interpreter and no fork, which would hang once OpenCL has started.

    It imports nothing of the user's, so scripts need no `__main__` guard.
    """

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        super().__init__("tuner.measure.serve", _ENVIRONMENT, descriptors)

    def ask(
        self, method: str, *arguments: Any, timeout: float, rivals: Callable[[], int] = lambda: 1
    ) -> Any:
        """Calls a method of the worker's `Lab`. After `kill` from another thread, it raises.

        While `rivals()` workers share the cores, the deadline's clock runs that much slower.
        """
        try:
            return self._ask(method, arguments, timeout, rivals)
        except VariantError as error:
            raise with_true_cause(error) from None

    def _ask(
        self, method: str, arguments: Sequence[Any], timeout: float, rivals: Callable[[], int]
    ) -> Any:
        self.forget_output()
        try:
            self.channel.send((method, arguments))
            kind = "heartbeat"
            while kind == "heartbeat":
                self._wait(method, timeout, rivals)
                kind, value = self.channel.recv()
        except (EOFError, OSError):
            message = f"The worker died: {self.cause_of_death()}"
            raise VariantError("crash", message, tainted=True) from None
        if kind == "error":
            raise value
        return value

    def _wait(self, method: str, timeout: float, rivals: Callable[[], int]) -> None:
        used, last = 0.0, time.monotonic()
        while not self.channel.poll(min(POLL_SECONDS, timeout)):
            now = time.monotonic()
            # A suspended parent must not hold its own pause against the worker.
            used += min(now - last, 1.0) / rivals()
            last = now
            if used >= timeout:
                step = "Compiling" if method == "compile" else "A run"
                message = f"{step} took over {timeout:g} s. If that is expected, raise the timeout."
                raise VariantError("timeout", message, tainted=True)
