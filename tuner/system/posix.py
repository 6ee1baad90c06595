"""Processes, file locks, caches and limits on Linux and macOS. windows.py has the same names."""

import ctypes
import fcntl
import math
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

assert sys.platform != "win32"

IS_LINUX = sys.platform == "linux"

_PR_SET_PDEATHSIG = 1
# glibc's number, for which Python has no name.
_SC_LEVEL3_CACHE_SIZE = 194
# Apple silicon has no L3 cache, and reports an L2 for each kind of core.
_MACOS_CACHES = (b"hw.l3cachesize", b"hw.perflevel0.l2cachesize", b"hw.l2cachesize")
_CRASHES = (
    signal.SIGILL,
    signal.SIGTRAP,
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGSEGV,
)


class ProcessGroup:
    """A process and its children. They get no Ctrl-C, and die with this process."""

    def __init__(
        self, command: Sequence[str], channel: int, descriptors: Sequence[int], **options: Any
    ) -> None:
        inherited = [channel, *descriptors]
        self.process = subprocess.Popen(command, pass_fds=inherited, process_group=0, **options)
        self._watchdog = None
        if not IS_LINUX:
            # This shell kills the group when its pipe closes, which happens when this process ends.
            # A thread in the child could not do that: a driver call can hang holding the GIL.
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", "read line; kill -9 0"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=self.process.pid,
            )

    def kill(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.communicate()


def become_child(channel: int) -> Connection:
    libc = ctypes.CDLL(None)
    if IS_LINUX:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        # macOS opens a dialog if one of these signals kills a process. So exit with its number.
        for number in _CRASHES:
            libc.signal(number, libc._exit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(channel, False)
    return Connection(channel)


def describe_exit(code: int) -> str | None:
    return signal.strsignal(abs(code)) if code < 0 or code in _CRASHES else None


def open_lock(path: str) -> int:
    # The name has the user's id, because several users can share one temporary folder.
    return os.open(f"{path}.{os.getuid()}", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def try_lock(descriptor: int, shared: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def cache_sizes() -> list[int]:
    if IS_LINUX:
        with suppress(OSError):
            return [os.sysconf(_SC_LEVEL3_CACHE_SIZE)]
    sizes = []
    if ask := getattr(ctypes.CDLL(None), "sysctlbyname", None):
        for name in _MACOS_CACHES:
            size, room = ctypes.c_uint64(), ctypes.c_size_t(8)
            ask(name, ctypes.byref(size), ctypes.byref(room), None, ctypes.c_size_t(0))
            sizes.append(size.value)
    return sizes


def gpu_limit_seconds() -> float:
    """How long the system lets a kernel run on a GPU. Here, only a reset would show a limit."""
    return math.inf
