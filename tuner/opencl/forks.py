"""A forked process has none of a driver's threads, so its commands would never end."""

import threading
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.errors import CltuneError
from tuner.system import machine

_PATIENCE_SECONDS = 2.0
# By the count of forks, whether the driver works.
_works: dict[int, bool] = {}


def require_working(handle: Any) -> None:
    """`handle` is a `pyopencl.Device`. Only the first call in a forked process takes time."""
    forks = machine.forks()
    if forks and forks not in _works:
        done = threading.Event()
        threading.Thread(target=_try_a_command, args=(handle, done), daemon=True).start()
        _works[forks] = done.wait(_PATIENCE_SECONDS)
    if not _works.get(forks, True):
        raise CltuneError(
            "OpenCL was started before this process was forked, and does not work in it. Start "
            'processes with spawn, as in multiprocessing.get_context("spawn").Pool().'
        )


def _try_a_command(handle: Any, done: threading.Event) -> None:
    with suppress(cl.Error):
        context = cl.Context([handle])
        queue, memory = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
        cl.enqueue_fill_buffer(queue, memory, np.zeros(1, np.uint8), 0, 4).wait()
        done.set()
