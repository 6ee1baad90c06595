"""The parent's handle on one worker process."""

import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tuner.errors import VariantError

_POLL_SECONDS = 0.1


class Worker:
    """The process dies with the thread that creates it, so create and use it in one thread.

    It is a new interpreter and no fork, which would hang once OpenCL has started. It imports
    nothing of the user's, so scripts need no `__main__` guard.
    """

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            # A worker killed while it held pyopencl's cache lock would stall later builds.
            "PYOPENCL_NO_CACHE": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tuner.measure.serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            pass_fds=descriptors,
            # Ctrl-C is for the parent alone.
            process_group=0,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._selector = selectors.PollSelector()
        self._selector.register(self._answers, selectors.EVENT_READ)

    def ask(
        self, method: str, *arguments: Any, timeout: float, rivals: Callable[[], int] = lambda: 1
    ) -> Any:
        """Calls a method of the worker's `Lab`.

        While `rivals()` workers share the cores, the deadline's clock runs that much slower.
        """
        self._log.truncate(0)
        try:
            pickle.dump((method, arguments), self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            kind = "beat"
            while kind == "beat":
                self._wait(method, timeout, rivals)
                kind, value = pickle.loads(self._read(int.from_bytes(self._read(8))))
        except (EOFError, BrokenPipeError):
            raise VariantError("crash", self._cause_of_death(), tainted=True) from None
        if kind == "error":
            raise value
        return value

    def _wait(self, method: str, timeout: float, rivals: Callable[[], int]) -> None:
        used, last = 0.0, time.monotonic()
        while not self._selector.select(min(_POLL_SECONDS, timeout)):
            now = time.monotonic()
            # A suspended parent must not hold its own pause against the worker.
            used += min(now - last, 1.0) / rivals()
            last = now
            if used >= timeout:
                step = "Compiling" if method == "compile" else "A run"
                message = f"{step} took over {timeout:g} s. If that is expected, raise the timeout."
                raise VariantError("timeout", message, tainted=True)

    def _read(self, count: int) -> bytearray:
        # Unbuffered, or an answer could wait in the buffer while the selector sees nothing.
        data = bytearray()
        while len(data) < count:
            chunk = os.read(self._answers.fileno(), min(count - len(data), 2**20))
            if not chunk:
                raise EOFError
            data += chunk
        return data

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return " ".join([f"The worker died: {cause}.", *last_lines])

    def kill(self) -> None:
        """Safe from any thread. A pending `ask` then raises."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for stream in (self._selector, self._requests, self._answers, self._log):
            with suppress(BrokenPipeError):
                stream.close()
