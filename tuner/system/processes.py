"""Child interpreters that may crash or hang, locks among processes, and waits that Ctrl-C ends."""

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
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tuner.system import native

T = TypeVar("T")

POLL_SECONDS = 0.1
# A child that has closed its channel is given this long to end by itself.
_EXIT_SECONDS = 10
_CLEANING_SECONDS = 3
_RETRY_SECONDS = 0.005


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
        cause = native.describe_exit(code) or f"exit status {code}"
        return " ".join([f"{cause}.", *last_lines])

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


class ReadWriteLock:
    """A readers-writer lock among one user's processes and threads.

    It is made of two file locks, which a killed process releases. Setting `closed` ends a wait.
    """

    def __init__(self, name: str, closed: threading.Event, folder: str | None = None) -> None:
        self._stem = Path(folder or tempfile.gettempdir()) / f"cltune-{name}"
        self._closed, self._own_turn = closed, threading.Lock()
        # The threads that hold the shared lock through this object.
        self.sharers: set[int] = set()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._own_turn, self._enter(shared=False):
            yield

    @contextmanager
    def shared(self) -> Iterator[None]:
        if threading.get_ident() in self.sharers:
            yield
            return
        with self._enter(shared=True):
            self.sharers.add(threading.get_ident())
            try:
                yield
            finally:
                self.sharers.discard(threading.get_ident())

    @contextmanager
    def _enter(self, shared: bool) -> Iterator[None]:
        with ExitStack() as held:
            # A waiter holds the queue lock, so that a stream of readers cannot starve a writer.
            with self._locked("queue", shared=False):
                held.enter_context(self._locked("lock", shared))
            yield

    @contextmanager
    def _locked(self, suffix: str, shared: bool) -> Iterator[None]:
        descriptor = native.open_lock(f"{self._stem}.{suffix}")
        try:
            while not native.try_lock(descriptor, shared):
                if self._closed.wait(_RETRY_SECONDS):
                    raise CancelledError
            yield
        finally:
            native.unlock(descriptor)
            os.close(descriptor)


@contextmanager
def one_interrupt(for_good: bool = False) -> Iterator[None]:
    """Ignores further Ctrl-Cs for a few seconds after the first, so that cleanup can finish.

    With `for_good`, they are also ignored after the block, for a program that then exits.
    """
    interrupted_at: float | None = None

    def interrupt(*_: object) -> None:
        nonlocal interrupted_at
        if interrupted_at is None or time.monotonic() > interrupted_at + _CLEANING_SECONDS:
            interrupted_at = time.monotonic()
            raise KeyboardInterrupt

    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (is_ours and threading.current_thread() is threading.main_thread()):
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        ignores = for_good and interrupted_at is not None
        signal.signal(signal.SIGINT, signal.SIG_IGN if ignores else signal.default_int_handler)


def end_with_children(process: "subprocess.Popen[bytes]") -> None:
    """Ends a user's program that is still running: as Ctrl-C would, and then by force."""
    import psutil

    if process.returncode is not None:
        return
    try:
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
    except psutil.Error:
        return

    def is_alive(member: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE
        return False

    def wait_up_to(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(is_alive, family)) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)

    # A terminal has sent its Ctrl-C to the program too, and a second one may cut its cleanup short.
    wait_up_to(0.5)
    for name in ("SIGINT", "SIGTERM", "SIGKILL"):
        for member in family:
            with suppress(psutil.Error):
                member.send_signal(getattr(signal, name))
        wait_up_to(_CLEANING_SECONDS)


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
