"""`device="fastest"` and `device="cpu+gpu"`."""

import numpy as np
import pyopencl.array as cla
import pytest
from several import numbers, smoothed, smoothing
from support import doubling, store

import tuner
from tuner.runtime.placement import CallToPlace
from tuner.system.machine import cache_folder
from tuner.trial import Timing

N = 100_003


def test_fastest_times_each_size_once_and_remembers(db, both, monkeypatch):
    cpu, gpu = both
    space, wanted, timings = smoothing(), {N: gpu, 3 * N: cpu}, []

    def scripted(call, routes, pool, seconds):
        timings.append(call)
        winner = wanted[call.query.size.dims["n"]]
        ms = {choice: 1 if route.query.device == winner else 2 for choice, route in routes.items()}
        return {choice: [Timing(0, ms[choice], 0)] * 6 for choice in routes}

    monkeypatch.setattr(CallToPlace, "time_in_turn", scripted)
    for n, winner in wanted.items():
        # The stored times are too close to decide, and wrong.
        for device in both:
            store(db, space, device, n, ({}, 1.1 if device == winner else 1))
    for timed in (2, 0):
        smooth = tuner.load(space, device="fastest")
        del timings[:]
        for n, winner in [*wanted.items()] * 2:
            x = numbers(n)
            np.testing.assert_array_equal(smooth(x), smoothed(x))
            assert (smooth.found.device, smooth.share) == (winner, None)
        assert len(timings) == timed
    for memo in (cache_folder() / "placed").iterdir():
        memo.write_text("7")
    assert [result.size for result in tuner.load(space, device="fastest").map([x])] == [3 * N]
    assert len(timings) == 1


def test_fastest_trusts_stored_times_that_are_far_apart(db, both, timings):
    space, x = smoothing(), numbers(1000)
    store(db, space, both[1], 1000, ({}, 3.0))
    with pytest.raises(tuner.NotTunedError, match="--device all"):
        tuner.best(space, device="fastest", size=1000)
    store(db, space, both[0], 1000, ({}, 1.0))
    assert tuner.best(space, device="fastest", size=1000).device == both[0]
    smooth = tuner.load(space, device="fastest")
    np.testing.assert_array_equal(smooth(x), smoothed(x))
    assert smooth.found.device == both[0] and not timings
    # Device arrays stay where they are.
    np.testing.assert_array_equal(smooth(cla.to_device(smooth.queue, x)).get(), smoothed(x))
    assert smooth.found.device == both[1]
    with smooth.stream(1000) as stream:
        assert stream.found.device in both


def test_timing_changes_an_in_place_array_only_once(db, both, timings):
    x = np.ones(1000, np.float32)
    source = "__kernel void twice(__global float *x, int n) { x[get_global_id(0)] *= 2; }"
    changes = {"source": source, "args": [tuner.InOut(x), np.int32(1000)], "local_size": None}
    space = tuner.define(**doubling(**changes))
    for device in both:
        store(db, space, device, None, ({}, 1.0))
    twice = tuner.load(space, device="cpu+gpu")
    assert (twice(x) == 2).all() and timings and twice.share in (0, 1)


def test_any_share_gives_the_same_result(db, both):
    space = smoothing()
    for device, strategy in zip(both, ["use_host", "pinned"], strict=True):
        store(db, space, device, N, ({"memory_in": strategy, "memory_out": strategy}, 1.0))
    for share, used in [(0.3, 0.3), (0.99, 0.99), (1, 1), (0, 0), (1e-9, 0)]:
        smooth = tuner.load(space, device="cpu+gpu", config={"share": share})
        for x in (numbers(N), numbers(N, 1, smooth.empty), numbers(2 * N, 2)[::2]):
            np.testing.assert_array_equal(smooth(x, gain=3), smoothed(x, 3))
            assert (smooth.share, smooth.found.device) == (used, both[used < 0.5])
        assert smooth.timing.time_ms > 0
        expected = smoothed(x)
        np.testing.assert_array_equal(smooth(x, out=x), expected)


@pytest.mark.soak
def test_built_in_spaces_are_shared(both):
    rng, request = np.random.default_rng(0), {"device": "gpu+cpu", "config": {"share": 0.4}}
    image, bytes_ = rng.random((301, 203), "f4"), rng.integers(256, size=(301, 203), dtype="u1")
    for space, inputs, options, share in [
        ("convolution", [image, image[:5, :5]], {}, 0.4),
        ("convolution", [image, image[:5, :5]], {"border": "wrap"}, 0),
        ("reduction", [image], {}, 0.4),
        ("histogram", [bytes_], {}, 0.4),
        ("transpose", [image], {}, 0),
    ]:
        shared, alone = tuner.load(space, **request), tuner.load(space, device="cpu")
        np.testing.assert_allclose(shared(*inputs, **options), alone(*inputs, **options), 1e-5)
        assert shared.share == share, space


def test_a_wrong_split_is_never_shared(db, both):
    space, x = smoothing(split=tuner.Split("n")), numbers(N)
    for device in both:
        store(db, space, device, N, ({}, 1.0))
    smooth = tuner.load(space, device="cpu+gpu", config={"share": 0.6})
    with pytest.warns(RuntimeWarning, match="failed its check"):
        # These would be right under any split.
        assert not smooth(0 * x).any()
    np.testing.assert_array_equal(smooth(x), smoothed(x))
    assert smooth.share == 1


def test_requests_that_cannot_work(both, queue):
    for call, text in [
        (lambda: tuner.load("add", device="cpu+cpu"), "Both sides"),
        (lambda: tuner.load("add", device="cpu+apu"), "No device matches apu"),
        (lambda: tuner.load("add", device="0+1+0"), "At most two"),
        (lambda: tuner.load("add", device="0+1", config={"share": 2}), "from 0 to 1"),
        (lambda: tuner.load("add", device="fastest", queue=queue), "own queues"),
        (lambda: tuner.search("add", device="0+1", objective="kernel"), "whole calls"),
        (lambda: tuner.search("add", device="fastest"), "only by load and best"),
        (lambda: tuner.export("add", device="0+1"), "only by load"),
    ]:
        with pytest.raises(tuner.RequestError, match=text):
            call()
