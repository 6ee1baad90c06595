"""On PYTHONPATH, this removes two differences between Wine and Windows."""

import ctypes
import time
from functools import partial


def ticking(clock):
    return int(clock() * 64) / 64


# Windows' clock ticks 64 times a second, and Dask waits for ever to see such a tick.
time.time, time.monotonic = partial(ticking, time.time), partial(ticking, time.monotonic)

# The first process that needs Wine's desktop starts it, and the desktop keeps that one's standard
# error open. If it were a child, reading the child's output would never end.
ctypes.WinDLL("user32").GetDesktopWindow()
