"""Child interpreters that may crash or hang, and waits that Ctrl-C can end."""

import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

from tuner.system import native

T = TypeVar("T")

POLL_SECONDS = 0.1
# A child that has closed its channel is given this long to end by itself.
_EXIT_SECONDS = 10
_CLEANING_SECONDS = 3


class Child:
    """A new interpreter that calls `serve(channel)` of the given module.

    The child gets no Ctrl-C, opens no dialog, and dies with its parent. On Linux it dies with the
    thread that created it, so create and use it in one thread.
    """

    def __init__(
        self, module: str, environment: Mapping[str, str], descriptors: Sequence[int] = ()
    ) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._closing = threading.Lock()
        self.channel, theirs = multiprocessing.Pipe()
        same_modules = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with closing(theirs):
            self._group = native.ProcessGroup(
                [sys.executable, "-P", "-m", __name__, module, str(theirs.fileno())],
                theirs.fileno(),
                descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                env={**os.environ, **same_modules, "PYTHONIOENCODING": "utf-8", **environment},
            )

    def forget_output(self) -> None:
        # The child shares this file position, so it also writes from the start again.
        self._log.seek(0)
        self._log.truncate()

    def cause_of_death(self) -> str:
        """Describes how the child ended, with the last line that it wrote since `forget_output`."""
        with suppress(subprocess.TimeoutExpired):
            self._group.process.wait(_EXIT_SECONDS)
        self.kill()
        code = self._group.process.wait()
        self._log.seek(0)
        last_lines = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return " ".join([f"{native.describe_exit(code) or f'exit status {code}'}.", *last_lines])

    def kill(self) -> None:
        """Safe from any thread."""
        with self._closing:
            self._group.kill()

    def close(self) -> None:
        self.kill()
        self._group.process.wait()
        with self._closing:
            self._group.close()
        self.channel.close()
        self._log.close()


@contextmanager
def one_interrupt(for_good: bool = False) -> Iterator[None]:
    """Ignores further Ctrl-Cs for a few seconds after the first, so that cleanup can finish.

    With `for_good`, they are also ignored after the block, for a program that then exits.
    """
    first: list[float] = []

    def interrupt(*_: object) -> None:
        if not first or time.monotonic() > first[0] + _CLEANING_SECONDS:
            first[:] = [time.monotonic()]
            raise KeyboardInterrupt

    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (is_ours and threading.current_thread() is threading.main_thread()):
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(
            signal.SIGINT, signal.SIG_IGN if for_good and first else signal.default_int_handler
        )


def first_done(futures: Collection[Future[T]]) -> set[Future[T]]:
    """Waits in short steps, because on Windows Ctrl-C cannot interrupt a wait for a thread."""
    while not (done := wait(futures, POLL_SECONDS, FIRST_COMPLETED).done):
        pass
    return done


def result_of(future: Future[T]) -> T:
    return first_done([future]).pop().result()


if __name__ == "__main__":
    # Connect first: importing the module loads a driver, which can crash.
    to_parent = native.become_child(int(sys.argv[2]))
    # Modules are never garbage, and looking for it among them takes a tenth of the start.
    gc.disable()
    module = importlib.import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    module.serve(to_parent)
