import gc
import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from calls import skip_checks
from operations import is_right
from scipy import ndimage
from support import HELPERS, doubling, sql, store

import tuner
from tuner.frontends import catalog
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.problem import Problem

RNG = np.random.default_rng(0)
IMAGE, WEIGHTS = RNG.random((37, 52), np.float32), RNG.random((3, 3), np.float32)
EXPECTED = ndimage.correlate(IMAGE, WEIGHTS, mode="constant")
WINDOWED = {"vec": 4, "window": True, "unroll_x": True}


@pytest.fixture(scope="module")
def tuned_db(device, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "cltune.db"
    for size in ("37x52x3", "500x400x3"):
        memory = {"memory_in": "use_host", "memory_out": "use_host"}
        store(path, "convolution", device, size, ({**WINDOWED, **memory}, 1.0))
    return path


@pytest.fixture(scope="module")
def convolve(device, tuned_db):
    return tuner.load("convolution", device=device, db=tuned_db)


def layouts(array):
    unaligned = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    offset = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    strided = np.empty((len(array), 2 * array.shape[1]), array.dtype)[::-1, ::2]
    for layout in (unaligned, offset, strided, np.empty_like(array, order="F"), array.copy()):
        layout[...] = array
        yield layout


def test_every_layout_with_every_strategy(device, queue, strategies):
    space = catalog.resolve("convolution")
    problem = Problem(space, space.size("37x52x3"), device, "call")
    plan = problem.plan({**problem.baseline, **WINDOWED})
    program, runner = Program(queue, plan), Runner(queue, 1)
    # PoCL takes any host pointer, though it may not say so.
    takes_any = "Portable" in device.driver and "svm_fine" in device.memory
    for strategy in [*strategies, *(["svm_system"] if takes_any else [])]:
        for image, out in zip(layouts(IMAGE), layouts(IMAGE * np.nan), strict=True):
            image.flags.writeable = False
            arrays = {"image": image, "weights": WEIGHTS, "out": out}
            runner.call(program, replace(plan, memory_in=strategy, memory_out=strategy), arrays)
            np.testing.assert_allclose(out, EXPECTED, 1e-5, err_msg=strategy)
            np.testing.assert_array_equal(image, IMAGE)


@pytest.mark.parametrize("start", [Runner.call, Runner.submit])
def test_a_refused_launch_lets_go_of_the_callers_arrays(device, queue, start):
    space = tuner.define(**doubling())
    problem = Problem(space, space.size(), device, "call")
    plan = problem.plan({**problem.baseline, "memory_in": "use_host", "memory_out": "use_host"})
    refused = replace(plan, launches=(replace(plan.launches[0], local_size=(2**20,)),))
    program, runner = Program(queue, plan), Runner(queue, 1)
    arrays = {buffer.name: np.ones(1000, np.float32) for buffer in plan.buffers}
    with pytest.raises(tuner.CltuneError, match="work-group limit"):
        start(runner, program, refused, arrays)
    watches = [weakref.ref(array) for array in arrays.values()]
    arrays = {name: array.copy() for name, array in arrays.items()}
    gc.collect()
    assert all(watch() is None for watch in watches)
    runner.submit(program, plan, arrays).wait()
    np.testing.assert_array_equal(arrays["arg0"], 2)


def test_results_are_the_callers_own(convolve):
    first = convolve(IMAGE.astype(">f4"), WEIGHTS)
    out = np.empty_like(IMAGE)
    assert convolve(2 * IMAGE, WEIGHTS, out=out) is out
    np.testing.assert_allclose(first, EXPECTED, 1e-5)
    np.testing.assert_allclose(out, 2 * EXPECTED, 1e-5)
    assert convolve.timing.time_ms > convolve.timing.kernel_ms > 0


def test_arrays_may_overlap(convolve):
    image = IMAGE.copy()
    np.testing.assert_allclose(convolve(image, WEIGHTS, out=image), EXPECTED, 1e-5)
    squared = ndimage.correlate(WEIGHTS, WEIGHTS, mode="constant")
    np.testing.assert_allclose(convolve(WEIGHTS, WEIGHTS), squared, 1e-5)


def test_threads_share_one_callable(convolve):
    with ThreadPoolExecutor(4) as pool:
        for k, result in enumerate(pool.map(lambda k: convolve(IMAGE * k, WEIGHTS), range(40))):
            np.testing.assert_allclose(result, k * EXPECTED, 1e-5)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((IMAGE,), {}, "takes the arrays (image, weights)"),
        ((IMAGE, WEIGHTS, 0), {}, "got 3. Other arguments go by name, such as cval=."),
        ((IMAGE.astype(np.int32), WEIGHTS), {}, "not int32"),
        ((IMAGE, WEIGHTS * 1j), {}, "weights is complex64, and must be float32"),
        ((IMAGE[0], WEIGHTS), {}, "image has the shape (52,)"),
        ((IMAGE, WEIGHTS[0]), {}, "weights has the shape (3,)"),
        ((IMAGE, WEIGHTS), {"out": IMAGE.T}, "of the shape (37, 52)"),
    ],
)
def test_wrong_arrays_are_named(convolve, arrays, options, message):
    with pytest.raises(tuner.CltuneError, match=re.escape(message)):
        convolve(*arrays, **options)


def test_each_size_gets_its_own_config_and_a_source_is_built_once(device, db):
    store(db, "add", device, "8x8", ({"vec": 2}, 1.0))
    store(db, "add", device, "4x16", ({"vec": 2}, 1.0))
    store(db, "add", device, "64x64", ({"vec": 4}, 1.0))
    add = tuner.load("add", device=device)
    for shape, vec in (((8, 8), 2), ((64, 64), 4), ((4, 16), 2)):
        np.testing.assert_array_equal(add(np.ones(shape, "f4"), np.ones(shape, "f4")), 2)
        assert (add.found.match, add.found.config["vec"]) == ("exact", vec)
    assert len(add._placement.main._programs) == 2


def test_any_rank_and_a_bounded_cache(device, db, monkeypatch):
    skip_checks(monkeypatch)
    store(db, "add", device, "8x8", ({"vec": 4, "memory_out": "use_host"}, 1.0))
    add = tuner.load("add", device=device)
    for shape in [(), (7,), (4096,), (5, 6, 3), *((n, 3) for n in range(1, 90))]:
        a, b = (RNG.random(shape, np.float32) for _ in range(2))
        result = add(a, b)
        assert result.shape == shape
        np.testing.assert_array_equal(result, a + b)
    assert len(add._placement.main.runner.unchunked._kept) <= 12
    out = np.zeros((3, 6, 5), np.float32).T
    assert add(np.ones((5, 6, 3), "f4"), np.ones((5, 6, 3), "f4"), out=out) is out
    np.testing.assert_array_equal(out, 2)
    with pytest.raises(tuner.RequestError, match=re.escape("(6,) and (2, 3) cannot be broadcast")):
        add(np.ones(6, "f4"), np.ones((2, 3), "f4"))


@pytest.mark.parametrize("unordered", [False, True])
def test_the_applications_queue_and_arrays(queue, tuned_db, unordered):
    own = cl.CommandQueue(queue.context, properties=int(unordered))
    convolve = tuner.load("convolution", queue=own, db=tuned_db)
    assert (convolve.queue is own) != unordered
    np.testing.assert_allclose(convolve(IMAGE, WEIGHTS), EXPECTED, 1e-5)

    image = cla.to_device(own, IMAGE)
    once = convolve(image, cla.to_device(own, WEIGHTS))
    twice = convolve(once, WEIGHTS)
    assert isinstance(twice, cla.Array)
    assert is_right("convolution", twice.get(), once.get(), WEIGHTS)
    np.testing.assert_allclose(once.get(), EXPECTED, 1e-5)

    stack = cla.to_device(own, np.stack([IMAGE] * 3))
    convolve(stack[1], WEIGHTS, out=stack[2])
    np.testing.assert_allclose(stack.get(), [IMAGE, IMAGE, EXPECTED], 1e-5)
    assert convolve(image, WEIGHTS, out=image) is image
    np.testing.assert_allclose(image.get(), EXPECTED, 1e-5)


def test_device_arrays_that_cannot_be_used_are_named(queue, convolve, tuned_db):
    image = cla.to_device(queue, IMAGE)
    with pytest.raises(tuner.RequestError, match="image lives in another OpenCL context"):
        convolve(image, WEIGHTS)
    own = tuner.load("convolution", context=queue.context, db=tuned_db)
    with pytest.raises(tuner.RequestError, match="not C-contiguous"):
        own(image, WEIGHTS, out=cla.to_device(queue, np.asfortranarray(IMAGE)))
    with pytest.raises(tuner.RequestError, match="Give a float32 pyopencl array"):
        own(image, WEIGHTS, out=np.empty_like(IMAGE))
    with pytest.raises(tuner.RequestError, match=r"a pyopencl\.CommandQueue"):
        tuner.load("convolution", queue=queue.context)


@pytest.mark.parametrize("chunks", [1, 4])
def test_a_stream_lends_its_arrays(device, strategies, tmp_path, chunks, monkeypatch):
    skip_checks(monkeypatch)
    for strategy in strategies:
        db, host = tmp_path / strategy, {"memory_in": strategy, "memory_out": strategy}
        config = {**WINDOWED, **host, "chunks": chunks}
        store(db, "convolution", device, "400x400x3", (config, 1.0), objective="stream")
        convolve = tuner.load("convolution", device=device, db=db)
        with convolve.stream((400, 400), weights=WEIGHTS) as stream:
            assert stream.found.config.items() >= config.items()
            for _ in range(2):
                frame = RNG.random((400, 400), np.float32)
                with stream.write() as image:
                    image[...] = frame
                with stream.read() as blurred:
                    assert is_right("convolution", blurred, frame, WEIGHTS), strategy
        assert not image.flags.writeable


def test_a_stream_used_out_of_turn_says_so(convolve):
    with convolve.stream("37x52x3") as stream:
        with pytest.raises(tuner.RequestError, match="no new frame"), stream.read():
            pass
        with stream.write() as (image, weights):
            image[...], weights[...] = IMAGE, WEIGHTS
            with pytest.raises(tuner.RequestError, match="still lent"), stream.read():
                pass
        with stream.read() as out:
            np.testing.assert_allclose(out, EXPECTED, 1e-5)
    with pytest.raises(tuner.RequestError, match="closed"), stream.write():
        pass


FLAWED = """
__kernel void twice(__global float *y, __global const float *x, int n)
{
    const int i = get_global_id(0);
    if (i < n + (FLAW == 2))
        y[i] = (FLAW == 1 ? 3 : 2) * x[i % n];
}
"""


def test_a_borrowed_config_that_is_wrong_here_is_passed_over(device, db):
    space = tuner.define(**doubling(source=FLAWED, params={"WG": [16, 64], "FLAW": [0, 1, 2]}))
    ranks = [({"FLAW": 1}, 1.0), ({"FLAW": 2}, 2.0), ({"WG": 64}, 3.0)]
    store(db, space, replace(device, driver="older"), None, *ranks)
    twice, x = tuner.load(space, device=device), np.ones(1000, np.float32)
    with pytest.warns(RuntimeWarning) as warned:
        np.testing.assert_array_equal(twice(x), 2)
    assert ["past the end" in str(each.message) for each in warned] == [False, True]
    assert (twice.found.match, twice.found.config["WG"]) == ("other_driver", 64)


def test_a_wrong_default_is_refused_too(device):
    space = tuner.define(**doubling(source=FLAWED, params={"WG": [16], "FLAW": [1, 0]}))
    with pytest.raises(tuner.NotTunedError, match="No known config of twice is right"):
        tuner.load(space, device=device)(np.ones(1000, np.float32))


def test_exact_refuses_and_tune_fills_the_gap(db):
    space, x = tuner.define(**doubling()), np.ones(1000, np.float32)
    with pytest.raises(tuner.NotTunedError, match="the match would be default"):
        tuner.load(space, device="cpu", exact=True)(x)
    assert not db.exists()
    for _ in range(2):
        twice = tuner.load(space, device="cpu", objective="kernel", tune=2)
        np.testing.assert_array_equal(twice(x), 2)
        assert twice.found.match == "exact"
    assert sql(db, "SELECT count(*) FROM runs") == [(1,)]


def test_an_array_kept_past_its_stream_is_still_memory(device, strategies, tmp_path):
    for strategy in strategies:
        host = {"memory_in": strategy, "memory_out": strategy}
        store(tmp_path / strategy, "add", device, "512x512", (host, 1.0), objective="stream")
    script = f"""
import gc, pytest, tuner
from calls import skip_checks
skip_checks(pytest.MonkeyPatch())
for strategy in {strategies}:
    add = tuner.load("add", device={device.index}, db={str(tmp_path)!r} + "/" + strategy)
    with add.stream("512x512") as stream:
        with stream.write() as (a, b):
            a[...] = b[...] = 1
        with stream.read() as out:
            pass
    del add, stream
    gc.collect()
    print(strategy, a.max(), out.max())
"""
    # glibc then unmaps such a block when it is freed, so that reading it would crash.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "PYTHONPATH": str(HELPERS)}
    printed = subprocess.check_output([sys.executable, "-Pc", script], env=env, text=True)
    assert printed.splitlines() == [f"{strategy} 1.0 2.0" for strategy in strategies]
