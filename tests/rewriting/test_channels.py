"""Vectors of interleaved channels. Each buffer ends at a page that may not be touched."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from support import soak_except

import tuner
from tuner.opencl.program import Program
from tuner.space.problem import Problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It calls mprotect")

N = 64
# The body, the lengths of `a` and `y`, and the helper that its vectors must use.
KERNELS = {
    "all channels": ("y[i] = a[3*i] + 2 * a[3*i+1] + a[3*i+2];", 3 * N, N, "load_pixels_every3"),
    "in two statements": ("int p = a[2*i]; y[i] = p - a[2*i+1];", 2 * N, N, "load_pixels_every2"),
    "across two pixels": ("y[i] = a[3*i+1] + a[3*i+2] - a[3*i+3];", 3 * N + 1, N, "load_every3"),
    "a short last pixel": ("y[i] = a[3*i] + 2 * a[3*i+1];", 3 * N - 1, N, "load_every3"),
    "a channel that is not sure": (
        "y[i] = a[2*i] + (i < 63 ? a[2*i+1] : 0);",
        2 * N - 1,
        N,
        "load_every2",
    ),
    "an index that changes": (
        "int at = 2 * i; int p = a[at]; at -= 1; y[i] = p + 2 * a[at+1];",
        2 * N - 1,
        N,
        "load_every2",
    ),
    "backwards": ("y[i] = a[5*(63-i)] + a[63-i];", 5 * 63 + 1, N, "load_every_minus5"),
    "under a test": ("if (i >= 3 && 2*i < 101) y[i] = a[i*7-21];", 47 * 7 + 1, N, "load_every7"),
    "three stores": (
        "y[3*i] = a[i]; y[3*i+1] = a[i] >> 1; y[3*i+2] = 7;",
        N,
        3 * N,
        "store_every3",
    ),
    "swapped": ("y[2*i] = a[2*i+1]; y[2*i+1] = a[2*i];", 2 * N, 2 * N, "store_every2"),
    "a store that reads the one before": ("y[2*i] = a[i]; y[2*i+1] = y[2*i];", N, 2 * N, "load"),
}


def before_a_closed_page(array):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    )
    view = np.frombuffer(memory, array.dtype, array.size, mmap.PAGESIZE - array.nbytes)
    view[:] = array
    return view


@pytest.mark.parametrize("name", soak_except([*KERNELS], "a short last pixel", "three stores"))
@pytest.mark.parametrize(
    ("c_type", "dtype", "lanes", "is_x86"),
    [
        ("uchar", "u1", 16, True),
        pytest.param("char", "i1", 4, False, marks=pytest.mark.soak),
        pytest.param("ushort", "u2", 8, False, marks=pytest.mark.soak),
    ],
)
def test_vectors_equal_the_kernel_as_written(device, queue, name, c_type, dtype, lanes, is_x86):
    body, read, written, helper = KERNELS[name]
    head = f"kernel void k(global const {c_type} *a, global {c_type} *y)"
    arrays = {"a": np.random.default_rng(0).integers(256, size=read), "y": np.zeros(written)}
    arrays = {key: array.astype(dtype) for key, array in arrays.items()}
    space = tuner.define(
        source=f"{head} {{ int i = get_global_id(0); {body} }}",
        kernel="k",
        args=[tuner.In(arrays["a"], name="a"), tuner.InOut(arrays["y"], name="y")],
        global_size=N,
    )
    problem = Problem(space, space.size(), device, "kernel")

    def result(plan):
        own = {key: before_a_closed_page(array) for key, array in arrays.items()}
        flags = cl.mem_flags.USE_HOST_PTR
        memory = {key: cl.Buffer(queue.context, flags, hostbuf=x) for key, x in own.items()}
        Program(queue, plan).run(queue, plan, memory)
        got = np.empty_like(own["y"])
        cl.enqueue_copy(queue, got, memory["y"])
        return got

    plan = problem.plan({**problem.baseline, "vector": lanes})
    assert f"cltune_{helper}_" in plan.source
    if not is_x86:
        plan = replace(plan, source=plan.source.replace("__x86_64__", "ANOTHER_PROCESSOR"))
    np.testing.assert_array_equal(result(plan), result(problem.plan(problem.baseline)))
