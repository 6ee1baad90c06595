"""On PYTHONPATH, this has the real driver answer as another one would, in workers too."""

import json
import os
import re
import time
from pathlib import Path

import pyopencl as cl

for fact, value in json.loads(os.environ.get("PRETEND_FACTS", "{}")).items():
    setattr(cl.Device, fact, value)

if tick_ns := float(os.environ.get("PRETEND_TICK_NS", 0)):
    real = cl.Event.get_profiling_info
    cl.Event.get_profiling_info = lambda event, which: int(real(event, which) / tick_ns)


def refuse(routine, code):
    raise cl.RuntimeError(cl._cl._ErrorRecord(routine=routine, code=code, msg="pretended"))


# As on a Mac, a source with this word builds, and then has no kernel to give.
if word := os.environ.get("PRETEND_NO_KERNEL"):
    all_kernels = cl.Program.all_kernels

    def kernels_unless_marked(program):
        if re.search(word, program.get_info(cl.program_info.SOURCE)):
            refuse("clCreateKernelsInProgram", cl.status_code.INVALID_KERNEL)
        return all_kernels(program)

    cl.Program.all_kernels = kernels_unless_marked

# As on an APU, a launch of over 2 s ends every context. The file gets the time of each reset.
# A source states how long a work-item takes, as in `#define MICROSECONDS 5`.
if log := os.environ.get("PRETEND_RESETS"):
    enqueue, make_context, made = cl.enqueue_nd_range_kernel, cl.Context, []

    def new_context(*arguments, **options):
        made.append(time.time())
        return make_context(*arguments, **options)

    def require_context():
        resets = Path(log).read_text().split() if Path(log).exists() else []
        if any(float(each) > made[-1] for each in resets):
            refuse("clEnqueueNDRangeKernel", cl.status_code.OUT_OF_RESOURCES)

    def enqueue_with_a_watchdog(queue, kernel, grid, *rest, **options):
        require_context()
        source = kernel.get_info(cl.kernel_info.PROGRAM).get_info(cl.program_info.SOURCE)
        stated = re.search(r"#define MICROSECONDS (\d+)", source)
        seconds = int(stated[1]) * grid[0] / 1e6 if stated else 0
        time.sleep(min(seconds, 2))
        if seconds > 2:
            with Path(log).open("a") as file:
                print(time.time(), file=file)
        require_context()
        return enqueue(queue, kernel, grid, *rest, **options)

    cl.Context, cl.enqueue_nd_range_kernel = new_context, enqueue_with_a_watchdog
