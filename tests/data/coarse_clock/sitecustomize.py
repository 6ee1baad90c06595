"""On PYTHONPATH, this gives Wine the clock of Windows, which ticks 64 times a second.

Dask waits for ever to see such a tick.
"""

import time
from functools import partial


def ticking(clock):
    return int(clock() * 64) / 64


time.time, time.monotonic = partial(ticking, time.time), partial(ticking, time.monotonic)
