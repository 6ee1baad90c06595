"""Several frames in flight: streams with a depth, and `map`."""

import numpy as np
import pyopencl.array as cla
import pytest
from calls import skip_checks
from several import SMOOTH, as_kind, numbers, smoothed, smoothing
from support import doubling, store

import tuner

N = 70_001


def loaded(db, device, strategy="copy", objective="call"):
    space = smoothing()
    config = {"memory_in": strategy, "memory_out": strategy}
    store(db, space, device, N, (config, 1.0), objective=objective)
    return tuner.load(space, device=device, db=db)


def read_copy(stream):
    with stream.read() as result:
        return result.copy()


def test_frames_come_back_in_order_with_each_strategy(device, strategies, tmp_path, monkeypatch):
    skip_checks(monkeypatch)
    frames = [numbers(N, seed) for seed in range(7)]
    for depth, strategy in zip([2, 3] * 9, strategies, strict=False):
        smooth, results = loaded(tmp_path / f"{strategy}.db", device, strategy, "stream"), []
        with smooth.stream(N, depth=depth, gain=5) as stream:
            for number, frame in enumerate(frames):
                if stream.pending == depth:
                    results.append(read_copy(stream))
                scalars = {"gain": number} if number % 2 else {}
                with stream.write(**scalars) as lent:
                    lent[...] = frame
            while stream.pending:
                results.append(read_copy(stream))
        gains = [number if number % 2 else 5 for number in range(7)]
        np.testing.assert_array_equal(results, [*map(smoothed, frames, gains)], strategy)


def test_a_deep_stream_refuses_misuse_and_goes_on(db, device):
    smooth, frame = loaded(db, device, objective="stream"), numbers(N)
    for depth in (0, 17, 1.5, "2"):
        with pytest.raises(tuner.RequestError, match="from 1 to 16"):
            smooth.stream(N, depth=depth)
    with smooth.stream(N, depth=2) as stream:
        with pytest.raises(ZeroDivisionError), stream.write():
            raise ZeroDivisionError
        with pytest.raises(tuner.RequestError, match="no new frame"), stream.read():
            pass
        for gain in (1, 2):
            with stream.write(gain=gain) as lent:
                lent[...] = frame
        with pytest.raises(tuner.RequestError, match="Read one first"), stream.write():
            pass
        with pytest.raises(tuner.RequestError, match="Give gain to write"), stream.read(gain=3):
            pass
        for gain in (1, 2):
            with stream.read() as result:
                np.testing.assert_array_equal(result, smoothed(frame, gain))


def test_a_scalar_called_depth_is_still_the_spaces(db, device):
    launch = tuner.Launch("smooth", args=["x", "y", "depth", "n"], global_size="n", local_size=64)
    space = smoothing(
        source=SMOOTH,
        scalars=[tuner.Scalar("depth", np.int32(1))],
        launches=[launch],
        reference=lambda x, depth: smoothed(x, depth),
    )
    store(db, space, device, N, ({}, 1.0), objective="stream")
    smooth, frame = tuner.load(space, device=device), numbers(N)
    with smooth.stream(N, depth=40) as stream:
        with stream.write() as lent:
            lent[...] = frame
        with stream.read() as result:
            np.testing.assert_array_equal(result, smoothed(frame, 40))
    np.testing.assert_array_equal(next(smooth.map([frame], depth=40)), smoothed(frame, 40))


def test_map_takes_a_buffer_that_is_refilled_for_each_frame(
    device, strategies, tmp_path, monkeypatch
):
    skip_checks(monkeypatch)
    expected = [smoothed(numbers(N, seed), 2) for seed in range(6)]
    for strategy in strategies:
        smooth = loaded(tmp_path / f"{strategy}.db", as_kind(device, "dgpu"), strategy)
        for buffer in (np.empty(N, "int32"), smooth.empty(N, "int32")):

            def camera(buffer=buffer):
                for seed in range(6):
                    buffer[...] = numbers(N, seed)
                    yield buffer

            np.testing.assert_array_equal([*smooth.map(camera(), gain=2)], expected, strategy)


def test_map_is_lazy_and_loses_no_frame_before_a_bad_one(db, device):
    smooth, frame, taken = loaded(db, device), numbers(N), []
    endless = smooth.map((taken.append(n) or frame for n in range(10**9)), depth=2)
    assert not taken
    np.testing.assert_array_equal(next(endless), smoothed(frame))
    assert len(taken) == 2
    endless.close()
    results = []
    with pytest.raises(tuner.RequestError, match="float64"):
        results.extend(smooth.map([frame, (frame,), frame.astype("f8"), frame]))
    np.testing.assert_array_equal(results, [smoothed(frame)] * 2)
    assert not [*smooth.map([])]
    for call, text in [(lambda: smooth.map(3), "iterable"), (lambda: smooth.map([], out=1), "out")]:
        with pytest.raises(tuner.RequestError, match=text):
            call()


def test_map_with_fixed_inputs_other_shapes_and_device_arrays(device, monkeypatch):
    skip_checks(monkeypatch)
    add, rng = tuner.load("add", device=device), np.random.default_rng(0)
    row, frames = rng.random(301, "f4"), [rng.random((n, 301), "f4") for n in (300, 7, 300, 90)]
    for results in (
        add.map(frames, row),
        add.map(frames, b=row),
        add.map((x, row) for x in frames),
    ):
        for frame, result in zip(frames, results, strict=True):
            np.testing.assert_array_equal(result, frame + row)
    (resident,) = add.map([cla.to_device(add.queue, frames[0])], frames[2])
    np.testing.assert_array_equal(resident.get(), frames[0] + frames[2])


def test_map_on_one_array_in_place_takes_turns(db, device):
    x = np.ones(N, np.float32)
    source = "__kernel void twice(__global float *x, int n) { x[get_global_id(0)] *= 2; }"
    changes = {"source": source, "args": [tuner.InOut(x), np.int32(N)], "local_size": None}
    space = tuner.define(**doubling(N, **changes))
    store(db, space, device, None, ({}, 1.0))
    assert all(result is x for result in tuner.load(space, device=device).map([x] * 6))
    assert (x == 64).all()
