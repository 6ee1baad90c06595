"""This machine's cores, memory, caches and identity, and the OpenCL runtimes that suit it."""

import mmap
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from tuner.system import native
from tuner.system.files import file_exists

PAGE = mmap.PAGESIZE

_RUNTIMES = {
    "linux": """Install a runtime for your hardware. On Debian or Ubuntu:
  any CPU     sudo apt-get install pocl-opencl-icd
  AMD GPU     rocm-opencl-runtime from AMD, or mesa-opencl-icd with RUSTICL_ENABLE=radeonsi
              (Mesa 23.1 or later, which Debian 12 has only in bookworm-backports)
  Intel GPU   intel-opencl-icd
  NVIDIA GPU  the graphics driver, with nvidia-opencl-icd""",
    "win32": """Install a runtime for your hardware:
  a GPU or an APU  the graphics driver from AMD, Intel or NVIDIA, which includes OpenCL
  a CPU            "Intel CPU Runtime for OpenCL Applications", from Intel's site""",
    "darwin": """OpenCL is part of macOS, but a virtual machine may have no device.
  For the CPU, install PoCL and pyopencl from conda-forge: conda install pocl pyopencl""",
}


def runtime_advice() -> str:
    return _RUNTIMES.get(sys.platform, _RUNTIMES["linux"])


def cores() -> int:
    """The number of cores that this process may use. It must be quick: each large copy asks."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _cores_at_start()


@cache
def _cores_at_start() -> int:
    import psutil

    process = psutil.Process()
    # macOS has no affinity.
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    return len(allowed) if allowed else psutil.cpu_count() or 1


@cache
def physical_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def last_level_cache() -> int:
    """The size in bytes, or 0 if the system does not report it."""
    return max([0, *native.cache_sizes()])


def cache_folder() -> Path:
    """cltune's own. Anything in it can be made again."""
    import platformdirs

    return platformdirs.user_cache_path("cltune", appauthor=False)


def can_write_in(folder: Path) -> bool:
    """The folder need not exist yet."""
    above = (folder.absolute(), *folder.absolute().parents)
    nearest = next(filter(file_exists, above), folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def pin_pocl_threads() -> None:
    """Gives each of PoCL's threads its own core. It must be called before OpenCL starts.

    Otherwise Linux wakes them on one core, and a kernel of a millisecond ends before they spread.
    PoCL pins to the first cores, so this is only for a process that uses all of them.
    """
    limited = {"POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"} & os.environ.keys()
    if sys.platform == "linux" and cores() == os.cpu_count() and not limited:
        os.environ.setdefault("POCL_AFFINITY", "1")


def after_fork(callback: Callable[[], object]) -> None:
    """Calls `callback` in each forked child. Windows has no fork."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def _count_fork() -> None:
    global _forks
    _forks += 1


_forks = 0
after_fork(_count_fork)
if multiprocessing.parent_process() and multiprocessing.get_start_method(True) == "fork":
    # This module was imported after the fork.
    _count_fork()


def forks() -> int:
    """The number of forks between the start of the program and this process."""
    return _forks


def pocl_cache() -> Path:
    if chosen := os.environ.get("POCL_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "pocl"


def identity() -> str:
    """Prefers Linux's boot id, because containers on one machine have different host names."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()
