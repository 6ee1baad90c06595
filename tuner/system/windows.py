"""Processes, file locks, caches and limits on Windows. posix.py has the same names."""

import sys

assert sys.platform == "win32"

import ctypes
import math
import msvcrt
import os
import subprocess
import winreg
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint64, sizeof
from ctypes.wintypes import DWORD, HANDLE, WORD
from multiprocessing.connection import PipeConnection
from typing import Any

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = HANDLE

_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
_DIE_ON_UNHANDLED_EXCEPTION, _KILL_ON_JOB_CLOSE = 0x400, 0x2000
_PROCESS_TERMINATE, _PROCESS_SET_QUOTA = 0x1, 0x100
_LOCKFILE_FAIL_IMMEDIATELY, _LOCKFILE_EXCLUSIVE_LOCK = 0x1, 0x2
_ERROR_LOCK_VIOLATION = 33
_WRITE_ABORT_MSG, _CALL_REPORTFAULT = 0x1, 0x2
_RELATION_CACHE = 2
# OVERLAPPED, which is left zeroed.
_Overlapped = c_uint64 * 4
_EXITS = {
    3: "Aborted",
    0xC0000005: "Access violation",
    0xC000001D: "Illegal instruction",
    0xC0000094: "Integer division by zero",
    0xC00000FD: "Stack overflow",
    0xC0000374: "Heap corruption",
    0xC0000409: "Aborted",
}


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

    _fields_ = (("times", c_uint64 * 2), ("flags", DWORD), ("others", c_uint64 * 15))


class _ProcessorInformation(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION, as it describes a cache."""

    _fields_ = (
        ("processors", c_size_t),
        ("relation", DWORD),
        ("padding", DWORD),
        ("level_and_ways", WORD),
        ("line", WORD),
        ("size", DWORD),
        ("kind", c_uint64),
    )


def _checked(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class ProcessGroup:
    """A process and its children. They get no Ctrl-C, and die with this process."""

    def __init__(
        self, command: Sequence[str], channel: int, descriptors: Sequence[int], **options: Any
    ) -> None:
        # Windows ends a job's processes when its last handle closes, and only this process has one.
        self._job = HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
        kind = _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION
        _checked(_kernel.SetInformationJobObject(self._job, kind, byref(limits), sizeof(limits)))
        os.set_handle_inheritable(channel, True)
        self.process = subprocess.Popen(
            command,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [channel]}),
            # A hidden console of its own, so that it does not get Ctrl-C.
            creationflags=subprocess.CREATE_NO_WINDOW,
            **options,
        )
        rights = _PROCESS_TERMINATE | _PROCESS_SET_QUOTA
        handle = HANDLE(_checked(_kernel.OpenProcess(rights, False, self.process.pid)))
        try:
            _checked(_kernel.AssignProcessToJobObject(self._job, handle))
        finally:
            _kernel.CloseHandle(handle)

    def kill(self) -> None:
        _kernel.TerminateJobObject(self._job, 1)

    def close(self) -> None:
        _kernel.CloseHandle(self._job)
        self._job = HANDLE()


def become_child(channel: int) -> PipeConnection:
    # No dialog may open: for a crash, for a missing library, or for `abort` in a driver.
    msvcrt.SetErrorMode(
        msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX | msvcrt.SEM_NOOPENFILEERRORBOX
    )
    ctypes.CDLL("ucrtbase")._set_abort_behavior(0, _WRITE_ABORT_MSG | _CALL_REPORTFAULT)
    os.set_handle_inheritable(channel, False)
    return PipeConnection(channel)


def describe_exit(code: int) -> str | None:
    return _EXITS.get(code) or (f"exception {code:#x}" if code >= 2**31 else None)


def open_lock(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_CREAT)


def try_lock(descriptor: int, shared: bool) -> bool:
    """Locks the file's first byte."""
    flags = _LOCKFILE_FAIL_IMMEDIATELY | (0 if shared else _LOCKFILE_EXCLUSIVE_LOCK)
    handle = HANDLE(msvcrt.get_osfhandle(descriptor))
    locked = _kernel.LockFileEx(handle, flags, 0, 1, 0, _Overlapped())
    _checked(locked or ctypes.get_last_error() == _ERROR_LOCK_VIOLATION)
    return bool(locked)


def unlock(descriptor: int) -> None:
    _kernel.UnlockFileEx(HANDLE(msvcrt.get_osfhandle(descriptor)), 0, 1, 0, _Overlapped())


def cache_sizes() -> list[int]:
    nbytes = DWORD()
    _kernel.GetLogicalProcessorInformation(None, byref(nbytes))
    entries = (_ProcessorInformation * (nbytes.value // sizeof(_ProcessorInformation)))()
    _kernel.GetLogicalProcessorInformation(entries, byref(nbytes))
    return [entry.size for entry in entries if entry.relation == _RELATION_CACHE]


def gpu_limit_seconds() -> float:
    """How long the system lets a kernel run on a GPU."""
    settings = {"TdrLevel": 3, "TdrDelay": 2}
    path = r"System\CurrentControlSet\Control\GraphicsDrivers"
    for name in settings:
        with suppress(OSError, ValueError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            settings[name] = int(winreg.QueryValueEx(key, name)[0])
    return settings["TdrDelay"] if settings["TdrLevel"] else math.inf
