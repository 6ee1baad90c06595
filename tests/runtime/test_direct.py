"""Arrays from `empty`, the pool of results, and the search's winner for such arrays."""

import gc
import itertools
import json
import subprocess
import sys
import threading

import numpy as np
import psutil
import pyopencl as cl
import pytest
from calls import skip_checks
from several import as_kind, numbers, smoothed, smoothing
from support import sql, store

import tuner
from tuner import host
from tuner.opencl import chunks as chunked
from tuner.opencl import direct, runner, strategies
from tuner.opencl.program import Program
from tuner.space.problem import Problem

N = 1_200_007


@pytest.fixture(params=["cpu", "dgpu"])
def kind(request, device):
    return as_kind(device, request.param)


def stored_smoothing(db, device, n, **config):
    """It has won a run-off, so `load` needs no check."""
    space = smoothing()
    store(db, space, device, n, (config, 1.0))
    return tuner.load(space, device=device)


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: calls.append(x) or real(*x, **y))
    return calls


def test_an_empty_array_is_plain_and_outlives_everything_but_its_views(kind):
    add = tuner.load("add", device=kind)
    for shape, dtype in [((3, 5), "u1"), (7, None), ((), "f8"), ([0, 4], "i2"), ((9,), "f4,i1")]:
        array = add.empty(shape, dtype)
        like = np.empty(shape, dtype or "f4")
        assert (type(array), array.shape, array.dtype) == (np.ndarray, like.shape, like.dtype)
        assert array.flags.writeable and array.flags.c_contiguous
        assert not array.size or array.ctypes.data % 4096 == 0
    array = add.empty((600, 700))
    array[...] = 5
    views = [array.T[3:, ::2], np.frombuffer(array, "u1"), np.broadcast_to(array, (2, 600, 700))]
    assert all(map(add._pool.holds, views)) and not add._pool.holds(array.copy())
    assert direct.is_locked(views[0]) == (kind.kind == "dgpu")
    view = views[0]
    del array, views, add
    gc.collect()
    others = [tuner.load("add", device=kind).empty((600, 700)) for _ in range(3)]
    for other in others:
        other[...] = 0
    assert (view == 5).all()


def test_an_array_that_lives_until_the_exit_ends_quietly():
    code = "import sys, tuner; sys.kept = tuner.load('add', device='cpu').empty(9)"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_wrong_arguments_of_empty():
    add = tuner.load("add", device="cpu")
    wrong = {(-1,): "from 0 up", (2.5,): "whole", (3, "O,i4"): "dtype", (3, "flaot32"): "flaot32"}
    for arguments, text in wrong.items():
        with pytest.raises(tuner.RequestError, match=text):
            add.empty(*arguments)
    with pytest.raises(tuner.RequestError, match="not enough memory"):
        add.empty((2**30, 2**30))


def test_page_locked_arrays_skip_the_staging_copy_and_overlap_in_chunks(db, device, monkeypatch):
    smooth = stored_smoothing(db, as_kind(device, "dgpu"), 2 * N, memory_in="map", memory_out="map")
    x, out = numbers(2 * N, empty=smooth.empty), smooth.empty(2 * N + 3, "int32")[3:]
    copies, chunks = spy(monkeypatch, host, "copy"), spy(monkeypatch, chunked, "send")
    np.testing.assert_array_equal(smooth(x.copy(), out=out.copy()), smoothed(x))
    assert (len(copies), len(chunks)) == (2, 0)
    np.testing.assert_array_equal(smooth(x.copy()), smoothed(x))
    assert (len(copies), len(chunks)) == (3, 0)
    smooth(x, gain=3)
    del copies[:], chunks[:]
    np.testing.assert_array_equal(smooth(x, out=out, gain=3), smoothed(x, 3))
    assert (len(copies), len(chunks)) == (0, 4)
    assert smooth.found.direct == {"chunks": 4, "memory_in": "pinned", "memory_out": "pinned"}
    assert 0 < smooth.timing.kernel_ms <= smooth.timing.time_ms
    expected = smoothed(x)
    np.testing.assert_array_equal(smooth(x, out=x), expected)


@pytest.mark.soak
def test_crops_images_and_sums_in_direct_chunks(device, monkeypatch):
    skip_checks(monkeypatch)
    gpu, rng = as_kind(device, "dgpu"), np.random.default_rng(0)
    chunks, config = spy(monkeypatch, chunked, "send"), {"chunks": 4, "memory_in": "pinned"}
    image = tuner.load("add", device=gpu).empty((601, 730))
    image[...], weights = rng.random(image.shape), rng.random((3, 3), "f4")
    crop = image[1:, 20:700]
    for read_from in ("buffer", "image"):
        own = {**config, "memory_out": "copy", "read_from": read_from, "local_tile": "padded"}
        convolve = tuner.load("convolution", device=gpu, config=own)
        out = convolve(crop, weights, out=convolve.empty(image.shape)[:-1, :680])
        np.testing.assert_allclose(out, convolve(crop.copy(), weights), 1e-5)
    total = tuner.load("reduction", device=gpu, config={**config, "memory_out": "copy"})(image)
    assert total == pytest.approx(image.sum(dtype="f8"), 1e-5)
    # Five calls of four chunks, since the ordinary copies of the crop are staged in chunks too.
    assert len(chunks) == 20


@pytest.mark.parametrize(("n", "halo", "chunks"), [(1001, 1, 8), (203, 40, 8), (37, 9, 32)])
def test_ordinary_arrays_are_staged_while_chunks_run(device, queue, monkeypatch, n, halo, chunks):
    monkeypatch.setattr(host, "COPIED_PART_BYTES", 100)
    space = smoothing(split=tuner.Split("n", halo=halo))
    problem = Problem(space, space.size(n), device, "call")
    pinned = {"memory_in": "pinned", "memory_out": "pinned", "chunks": chunks}
    plan = problem.plan({**problem.baseline, **pinned})
    program, own = Program(queue, plan), runner.Runner(queue, 1)
    staged = spy(monkeypatch, host.Team, "start_copy")
    kinds = {
        "ordinary": lambda: np.zeros(n, "i4"),
        "strided": lambda: np.zeros(2 * n, "i4")[::-2],
        "locked": lambda: direct.page_locked(queue, (n,), np.dtype("i4")),
    }
    for seed, pair in enumerate(itertools.product(kinds, repeat=2)):
        x, y = (kinds[name]() for name in pair)
        x[...] = numbers(n, seed)
        del staged[:]
        own.call(program, plan, {"x": x, "y": y})
        np.testing.assert_array_equal(y, smoothed(x))
        assert len(staged) == (2 - pair.count("locked")) * len(plan.overlap.chunks)


def test_a_large_call_on_a_gpu_is_staged_in_chunks_by_default(device, monkeypatch):
    skip_checks(monkeypatch)
    add, staged = tuner.load("add", device=as_kind(device, "dgpu")), spy(monkeypatch, host, "copy")
    a, b = np.random.default_rng(0).random((2, 1500, 1501), "f4")
    expected = a + b
    np.testing.assert_array_equal(add(a, b), expected)
    assert add(a, b, out=a) is a
    np.testing.assert_array_equal(a, expected)
    assert (add.found.config["chunks"], staged) == (4, [])
    assert 0 < add.timing.kernel_ms < add.timing.time_ms


@pytest.mark.parametrize(("n", "halo", "chunks"), [(1001, 1, 8), (203, 40, 8), (37, 9, 32)])
def test_direct_chunks_with_halos_of_any_length(device, queue, monkeypatch, n, halo, chunks):
    space = smoothing(split=tuner.Split("n", halo=halo))
    problem = Problem(space, space.size(n), device, "call")
    plan = problem.plan({**problem.baseline, "chunks": chunks})
    program, own = Program(queue, plan), runner.Runner(queue, 1)
    sent = spy(monkeypatch, chunked, "send")
    x, y = (direct.page_locked(queue, (n,), np.dtype("int32")) for _ in range(2))
    for seed in range(2):
        x[...] = numbers(n, seed)
        own.call(program, plan, {"x": x, "y": y})
        np.testing.assert_array_equal(y, smoothed(x))
    assert len(sent) == 2 * len(plan.overlap.chunks)


def test_chunks_for_direct_arrays_are_checked_first(db, device):
    space, gpu = smoothing(split=tuner.Split("n")), as_kind(device, "dgpu")
    store(db, space, gpu, 2 * N, ({}, 1.0))
    smooth = tuner.load(space, device=gpu)
    x = numbers(2 * N, empty=smooth.empty)
    with pytest.warns(RuntimeWarning, match="chunks=4.* is not used"):
        np.testing.assert_array_equal(smooth(x), smoothed(x))


def test_a_cpu_wraps_direct_arrays_with_their_padding(db, device, monkeypatch):
    smooth = stored_smoothing(db, as_kind(device, "cpu"), 70_004, memory_in="use_host")
    stack = smooth.empty((2, 70_004), "int32")
    stack[...] = numbers(70_004)
    smooth(stack[0])
    wrapped = spy(monkeypatch, strategies, "wrap")
    uploads = spy(monkeypatch, strategies.Memory, "upload")
    for row in stack:
        np.testing.assert_array_equal(smooth(row), smoothed(row))
    # The bytes after the first row belong to the second.
    assert [array.nbytes for _, _, array in wrapped] == [280_016, 280_064, 280_064, 280_064]
    assert not uploads


def test_no_result_is_overwritten_by_a_later_call(db, kind):
    smooth, rng = stored_smoothing(db, kind, 70_001), np.random.default_rng(0)
    inputs, failures = [numbers(70_001, seed) for seed in range(4)], []
    expected = [*map(smoothed, inputs)]

    def run(choices):
        kept = []
        for which, form in choices:
            result = smooth(inputs[which])
            # Only a view, or a buffer, keeps some of them alive.
            held = [result, result[::-1], memoryview(result[:]), None][form]
            if held is not None:
                kept.append((which, form, held))
        for which, form, held in kept:
            failures.append((np.asarray(held)[:: -1 if form == 1 else 1] != expected[which]).any())

    threads = [threading.Thread(target=run, args=(x,)) for x in rng.integers(4, size=(2, 150, 2))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(failures) > 2 * direct.MOST_RESULTS and not any(failures)


def test_the_pool_of_results_is_bounded_and_reused(db, kind):
    smooth, x = stored_smoothing(db, kind, 70_001), numbers(70_001)
    gc.collect()
    assert len({smooth(x).ctypes.data for _ in range(20)}) == 1
    kept = [smooth(x) for _ in range(direct.MOST_RESULTS + 5)]
    assert sum(map(smooth._pool.holds, kept)) <= direct.MOST_RESULTS
    assert smooth._pool.holds(kept[0]) and not smooth._pool.holds(kept[-1])
    del kept
    assert smooth._pool.holds(smooth(x)) and len(smooth._pool._idle) <= 16


@pytest.mark.soak
def test_memory_stays_level_over_10_000_calls(db, kind):
    smooth, levels = stored_smoothing(db, kind, 66_000), []
    inputs = [numbers(66_000), numbers(66_000, empty=smooth.empty)]
    for number in range(10_500):
        result = smooth(inputs[number % 2])
        if number % 100 == 0:
            smooth.empty(50_000 + 97 * number, "uint8").fill(1)
        if number % 1000 == 499:
            levels.append(psutil.Process().memory_info().rss)
    np.testing.assert_array_equal(result, smoothed(inputs[1]))
    # One result that was lost in each hundred calls would add 25 MiB.
    assert max(levels) - levels[0] < 20 * 2**20


def test_without_page_locked_memory_arrays_are_ordinary(db, device, monkeypatch):
    smooth, real = stored_smoothing(db, as_kind(device, "dgpu"), N), cl.Buffer

    def refusing(context, flags, size, *rest):
        return real(context, flags, 0 if flags & cl.mem_flags.ALLOC_HOST_PTR else size)

    smooth._pool._idle.clear()
    monkeypatch.setattr(cl, "Buffer", refusing)
    x = numbers(N, empty=smooth.empty)
    assert not direct.is_locked(x)
    np.testing.assert_array_equal(smooth(x), smoothed(x))


# For workers. Of the arrays that a search times, only the direct ones start at a page.
SCRIPTED_TIMES = """
from tuner.opencl.runner import Runner
from tuner.trial import Timing

def call(self, program, plan, arrays, *options, real=Runner.call):
    real(self, program, plan, arrays, *options)
    if arrays["x"].ctypes.data % 4096:
        ms = 90.0 if plan.overlap else 80.0
    else:
        ms = 20.0 if plan.overlap else 40.0
    return lambda: Timing(ms / 2, 0.001, ms / 2)

Runner.call = call
"""


def test_a_search_keeps_a_winner_for_each_kind_of_caller(db, kind, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SCRIPTED_TIMES)
    monkeypatch.syspath_prepend(tmp_path)
    space, request = smoothing(), {"device": kind, "size": N}
    result = tuner.search(
        space, memory=["map", "pinned"], set={"chunks": [1, 4]}, trials=3, **request
    )
    host_part = {name: result.direct.config[name] for name in ("chunks", "memory_in", "memory_out")}
    assert {host_part["memory_in"], host_part["memory_out"]} <= {"map", "pinned"}
    # Only a discrete GPU tries chunks for direct arrays.
    chunks, gain = {"cpu": (1, 2), "dgpu": (4, 4)}[kind.kind]
    assert (result.best.config["chunks"], host_part["chunks"]) == (1, chunks)
    assert result.direct_gain == pytest.approx(gain, 1e-3) and "tuned.empty()" in result.details()
    assert sql(db, "SELECT count(*) FROM searches") == [(1,)]
    assert json.loads(sql(db, "SELECT config FROM direct_winners")[0][0]) == result.direct.config
    tuner.export(format="results", device=kind, out=tmp_path / "own.jsonl")
    for source in (tmp_path / "own.jsonl", db):
        tuner.import_(source, db=tmp_path / f"{source.stem}-copy.db")
        found = tuner.best(space, db=tmp_path / f"{source.stem}-copy.db", **request)
        assert found.direct == host_part
        assert found.direct_ms == pytest.approx(result.direct.time_ms, rel=1e-3)
    other = tuner.best(space, device=kind, size=1000)
    assert (other.direct, other.direct_ms) == ({**host_part, "chunks": 1}, None)
