"""Arrays that the user keeps: past a stream's block, and past a fork. They hold on any device."""

import gc
import os
import sys

import numpy as np
import pytest
from calls import skip_checks
from several import as_kind, numbers, smoothed, smoothing
from support import soak_except, store

import tuner
from tuner import host

N = 300_007


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    skip_checks(monkeypatch)


def loaded(folder, device, strategy, space=None, **config):
    db, space = folder / f"{strategy}.db", space or smoothing()
    config["memory_in"] = strategy
    if any(buffer.role == "out" for buffer in space.buffers):
        config["memory_out"] = strategy
    store(db, space, device, None, (config, 1.0), objective="stream")
    return tuner.load(space, device=device, db=db)


def through(stream, frames):
    """Yields what the stream lends, with the frame's number."""
    for number in range(len(frames) + stream.depth - 1):
        if number < len(frames):
            with stream.write() as lent:
                lent[...] = frames[number]
            yield "written", number, lent
        if number >= stream.depth - 1:
            with stream.read() as result:
                yield "read", number - stream.depth + 1, result


def test_no_frame_is_lost_in_silence(device, tmp_path):
    smooth, frame = loaded(tmp_path, device, "copy"), numbers(N)
    with smooth.stream(N) as stream:
        with stream.write() as lent:
            lent[...] = frame
        with pytest.raises(tuner.RequestError, match="Read one first"), stream.write():
            pass
        with stream.read() as result:
            np.testing.assert_array_equal(result, smoothed(frame))
    closing = pytest.warns(RuntimeWarning, match=r"unread frames \(1\)")
    with closing, smooth.stream(N, depth=2) as stream, stream.write():
        pass


@pytest.mark.parametrize("kind", soak_except(["plain", "chunks", "deep"], "plain"))
def test_kept_arrays_and_views_keep_their_values(device, strategies, tmp_path, kind):
    depth, chunks = {"plain": (1, 1), "chunks": (1, 4), "deep": (3, 1)}[kind]
    frames = [numbers(N, seed) for seed in range(4 + 4 * depth)]
    expected = {"written": frames, "read": [*map(smoothed, frames)]}
    forms = [lambda x: x, lambda x: x[::-1][::-1], memoryview, np.from_dlpack]
    for strategy in strategies:
        smooth = loaded(tmp_path, device, strategy, chunks=chunks)
        with smooth.stream(N, depth=depth) as stream:
            kept = [(side, n, forms[n % 4](x)) for side, n, x in through(stream, frames) if n != 1]
        del smooth, stream
        gc.collect()
        for side, number, array in kept:
            assert np.array_equal(array, expected[side][number]), (strategy, side, number)


@pytest.mark.soak
@pytest.mark.parametrize("depth", [1, 2])
def test_kept_results_of_a_space_that_works_in_place(device, strategies, tmp_path, depth):
    source = "__kernel void twice(__global int *x) { x[get_global_id(0)] *= 2; }"
    launch = tuner.Launch("twice", args=["x"], global_size="n", local_size=64)
    buffers = [tuner.Buffer("x", "inout", ["n"])]
    changes = {"source": source, "buffers": buffers, "launches": [launch], "dims": {"n": 1024}}
    space = smoothing(**changes, scalars=[], split=None, reference=lambda x: 2 * x)
    for strategy in strategies:
        with loaded(tmp_path, device, strategy, space).stream(depth=depth) as stream:
            kept = [x for side, _, x in through(stream, range(9)) if side == "read"]
        assert stream.found.config["memory_in"] == strategy
        assert [set(x) for x in kept] == [{2 * n} for n in range(9)], strategy


@pytest.mark.parametrize("depth", soak_except([1, 2], 1))
def test_the_usual_loop_copies_nothing(device, strategies, tmp_path, depth):
    for strategy in strategies:
        with loaded(tmp_path, device, strategy).stream(N, depth=depth) as stream:
            lent = [(x.flags.owndata, host.address(x)) for _, _, x in through(stream, range(20))]
        assert not any(is_copy for is_copy, _ in lent), strategy
        assert len({address for _, address in lent}) <= 4 * depth, strategy


def assert_private_after_fork(arrays):
    expected, (reader, writer) = [array.copy() for array in arrays], os.pipe()
    # A stream's arrays are read-only only by their flag.
    for array in arrays:
        array.flags.writeable = True
    if not (child := os.fork()):
        os.read(reader, 1)
        are_same = all(map(np.array_equal, arrays, expected))
        for array in arrays:
            array[...] = -2
        os._exit(0 if are_same else 1)
    for array in arrays:
        array[...] = -1
    os.write(writer, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert all((array == -1).all() for array in arrays)


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows how memory is mapped")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_each_process_has_its_own_arrays_after_a_fork(device, strategies, tmp_path):
    gpu = as_kind(device, "dgpu") if device.kind == "cpu" else device
    for strategy in strategies:
        smooth = loaded(tmp_path, gpu, strategy)
        x = numbers(N, empty=smooth.empty)
        arrays = [x, smooth(x), *smooth.map([x]), numbers(N, empty=smooth.empty)[5:]]
        with smooth.stream(N) as stream:
            arrays += [array for _, _, array in through(stream, [x])]
            assert_private_after_fork(arrays)
        assert_private_after_fork(arrays)
        # The device must still see the parent's pages.
        x[...] = numbers(N, 1)
        np.testing.assert_array_equal(smooth(x, out=arrays[1]), smoothed(x), strategy)
