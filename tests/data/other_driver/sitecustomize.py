"""On PYTHONPATH, this has the real driver answer as another one would, in workers too."""

import json
import os

import pyopencl as cl

for fact, value in json.loads(os.environ.get("PRETEND_FACTS", "{}")).items():
    setattr(cl.Device, fact, value)

if tick_ns := float(os.environ.get("PRETEND_TICK_NS", 0)):
    real = cl.Event.get_profiling_info
    cl.Event.get_profiling_info = lambda event, which: int(real(event, which) / tick_ns)
