"""Tests that need layer.c. tests/runtime/test_strict_driver.py runs them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from headers import run_headers, run_in_main
from several import as_kind, numbers, smoothed, smoothing
from support import store

import tuner
from tuner.opencl import direct
from tuner.space.problem import Problem

N = 300_007
WRAPPING = {"memory_in": "use_host", "memory_out": "use_host"}


def loaded(db, device, config=WRAPPING, objective="call"):
    store(db, smoothing(), device, N, (config, 1.0), objective=objective)
    return tuner.load(smoothing(), device=device, db=db)


def test_the_layer_is_on(queue):
    locked = direct.page_locked(queue, (9,), np.dtype("int32"))
    with pytest.raises(cl.LogicError, match="INVALID_HOST_PTR"):
        cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=locked)


def test_a_call_on_a_streams_arrays(db, device, strategies, tmp_path):
    smooth, x = loaded(db, device), numbers(N)
    for strategy in strategies:
        other = loaded(tmp_path / strategy, device, dict.fromkeys(WRAPPING, strategy), "stream")
        with other.stream(N) as stream:
            with stream.write() as frame:
                smooth(x, out=frame)
            with stream.read() as result:
                got = smooth(result)
        np.testing.assert_array_equal(got, smoothed(smoothed(smoothed(x))), strategy)


def test_a_call_on_page_locked_arrays(db, device):
    smooth = tuner.load(smoothing(), device=as_kind(device, "dgpu"), config=WRAPPING)
    x = numbers(N, empty=smooth.empty)
    np.testing.assert_array_equal(smooth(x), smoothed(x))


def test_one_array_in_several_frames_and_threads(db, device):
    functions, x = [loaded(db, device) for _ in range(3)], numbers(N)
    with ThreadPoolExecutor(3) as threads:
        for results in threads.map(lambda smooth: [*smooth.map([x] * 9)], functions):
            np.testing.assert_array_equal(results, [smoothed(x)] * 9)


def test_map_wraps_a_refilled_array_without_a_copy(db, device, monkeypatch):
    smooth, x, wraps = loaded(db, device), numbers(N), []
    smooth(x)
    real = cl.Buffer
    monkeypatch.setattr(cl, "Buffer", lambda *given: wraps.extend(given[3:]) or real(*given))
    np.testing.assert_array_equal([*smooth.map([x] * 5)], [smoothed(x)] * 5)
    assert sum(np.shares_memory(x, array) for array in wraps) == 5


def test_an_input_that_two_devices_share(db, both):
    source = """__kernel void scale(__global const int *x, __global const int *by, __global int *y,
        int n) { const int i = get_global_id(0); if (i < n) y[i] = x[i] * by[0]; }"""
    launch = tuner.Launch("scale", args=["x", "by", "y", "n"], global_size="n", local_size=64)
    buffers = [("x", "in", ["n"]), ("by", "in", [1]), ("y", "out", ["n"])]
    space = smoothing(
        source=source,
        scalars=[],
        buffers=[tuner.Buffer(*buffer) for buffer in buffers],
        launches=[launch],
        reference=lambda x, by: x * by,
        split=tuner.Split("n"),
    )
    for each in both:
        store(db, space, each, N, (WRAPPING, 1.0))
    scale, x = tuner.load(space, device="cpu+gpu", config={"share": 0.5}), numbers(N)
    np.testing.assert_array_equal(scale(x, np.int32([3])), 3 * x)
    assert scale.share == 0.5


def test_device_arrays_from_another_queue(db, device):
    smooth, x = loaded(db, device), numbers(2 * N)
    resident = cla.to_device(cl.CommandQueue(smooth.queue.context), x)
    for part in (slice(N), slice(N), slice(N, None)):
        resident.set(x, async_=True)
        np.testing.assert_array_equal(smooth(resident[part]).get(), smoothed(x[part]))


def test_chunks_on_three_queues(db, device):
    config = {"memory_in": "pinned", "memory_out": "pinned", "chunks": 4}
    smooth = loaded(db, as_kind(device, "dgpu"), config)
    x = numbers(N, empty=smooth.empty)
    np.testing.assert_array_equal(smooth(x), smoothed(x))


def test_an_image_in_shared_virtual_memory(db, device, tmp_path):
    source = """__kernel void read(__read_only image2d_t from, __write_only image2d_t to) {
        const int2 at = (int2)(get_global_id(0), get_global_id(1));
        write_imagef(to, at, 2 * read_imagef(from, at)); }"""
    x = np.random.default_rng(0).random((5, 7), np.float32)
    args = [tuner.Image(tuner.In(x)), tuner.Image(tuner.Out(x))]
    space = tuner.define(source=source, kernel="read", args=args, global_size=(7, 5))
    store(db, space, device, None, (dict.fromkeys(WRAPPING, "svm_coarse"), 1.0))
    np.testing.assert_array_equal(tuner.load(space, device=device)(x), 2 * x)
    tuner.export(space, device=device, name="own", out=tmp_path / "own.h")
    problem = Problem(space, space.size(None), device, "call")
    results = run_headers(tmp_path, "c", problem, ["own"], [{"arg0": x}])
    np.testing.assert_array_equal(results["own", 0], 2 * x)


CALL = """
    const size_t n = 300007, bytes = n * sizeof(cl_int);
    smooth_state state;
    OK(smooth_create(&state, context, device, (long long)n));
    cl_mem own = clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, 2 * bytes, NULL, NULL);
    cl_int *x = (cl_int *)clEnqueueMapBuffer(
        queue, own, CL_TRUE, CL_MAP_WRITE, 0, 2 * bytes, 0, NULL, NULL, NULL), *y = x + n;
    for (int turn = 0; turn < 2; turn++) {
        for (size_t i = 0; i < n; i++)
            x[i] = (cl_int)i + turn;
        OK(smooth_run(&state, x, y, 1));
        for (size_t i = 1; i + 1 < n; i++)
            REQUIRE(y[i] == 3 * x[i]);
    }
    OK(smooth_release(&state));
"""


def test_a_header_on_the_drivers_memory(db, device, tmp_path):
    store(db, smoothing(), device, N, (WRAPPING, 1.0))
    tuner.export(smoothing(), device=device, size=N, name="smooth", out=tmp_path / "smooth.h")
    run_in_main(tmp_path, "c", device, ["smooth"], CALL)
