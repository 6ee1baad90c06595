"""Holds on any device: `pytest tests/search_spaces --device gpu`."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from operations import SPACES, as_kind, check, check_structures, is_right, problem_of, random_inputs
from scipy import ndimage
from skimage import data

import tuner
from tuner.frontends import catalog
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner

LENGTHS = st.sampled_from([1, 2, 3, 7, 16, 31, 64, 97, 132, 257, 500])


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.soak
def test_random_configs_with_every_strategy(device, queue, strategies, name):
    space = catalog.resolve(name)
    taps = st.sampled_from([1, 3, 4, 5, 7, 9, 15])
    last = {"convolution": taps, "separable": taps, "gemm": LENGTHS}
    sizes = st.tuples(LENGTHS, LENGTHS, *([last[name]] if name in last else []))

    @settings(max_examples=16 if name in ("convolution", "gemm") else 8, phases=[Phase.generate])
    @given(size=sizes, dtype=st.sampled_from(space.dtypes), seed=st.integers(0, 2**32))
    def holds(size, dtype, seed):
        others = np.roll(strategies, seed % len(strategies)).tolist()
        pairs = list(zip(strategies, others, strict=True))
        check(name, device, queue, size, dtype, seed, pairs, chunks=[1, 4] if space.split else [1])

    holds()


@pytest.mark.parametrize("name", SPACES)
def test_every_structure(device, queue, strategies, name):
    if device.kind == "cpu" and name not in ("gemm", "histogram"):
        pytest.skip("On a CPU, Oclgrind runs these in a tenth of the time")
    check_structures(name, device, queue, strategies)


@pytest.mark.parametrize(
    ("width", "window", "local_tile", "dtype"),
    [
        (200, True, "none", "uint8"),
        (203, True, "none", "float32"),
        (200, False, "none", "float32"),
        (203, False, "padded", "uint8"),
        (200, True, "padded", "float32"),
    ],
)
def test_interior_paths(device, queue, width, window, local_tile, dtype):
    small = {"group_x": 4, "group_y": 2, "tile_y": 2, "tile_x": 2, "vec": [4, 8], "interior": True}
    shape = {"window": window, "local_tile": local_tile, **small}
    check("convolution", device, queue, (40, width, 5), dtype, width, **shape)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_image_objects_with_every_strategy(device, queue, strategies, dtype):
    pairs = [(strategy, "copy") for strategy in strategies]
    shape = {"read_from": "image", "tile_x": 1, "tile_y": 2, "vec": 2}
    check("convolution", device, queue, (37, 53, 3), dtype, 1, pairs, chunks=[1, 4], **shape)


def test_image_objects_in_a_search(device):
    values = {"read_from": "image", "tile_x": 1, "tile_y": 1, "vec": 1}
    result = tuner.search(
        "convolution", device=device, size="30x50x3", objective="kernel", set=values, trials=2
    )
    assert result.best.config["read_from"] == "image", result


@pytest.mark.parametrize("size", [(1, 1, 31), (70, 90, 31)])
def test_largest_filter(device, queue, size):
    check("convolution", device, queue, size, "float32", 3, tile_x=1, tile_y=[1, 2], unroll_y=False)


@pytest.mark.parametrize(
    ("shape", "taps", "dtype"),
    [
        ((70, 131), (11, 11), "f4"),
        pytest.param((40, 70, 3), (31, 31), "u1", marks=pytest.mark.soak),
        pytest.param((50, 67), (2, 24), "f8", marks=pytest.mark.soak),
    ],
)
def test_a_gpus_default_for_large_filters(device, shape, taps, dtype):
    rng = np.random.default_rng(0)
    image, weights = rng.integers(9, size=shape).astype(dtype), rng.integers(-2, 3, taps) / 4
    convolve = tuner.load("convolution", device=as_kind(device, "dgpu"))
    out = convolve(image, weights, border="mirror", out_dtype="f4")
    spread = weights.reshape(taps + (1,) * (len(shape) - 2))
    np.testing.assert_array_equal(out, ndimage.correlate(image.astype("f8"), spread, mode="mirror"))
    assert convolve.found.config["window"] and convolve.found.config["local_tile"] == "padded"


@pytest.mark.soak
def test_every_pair_of_strategies(device, queue, strategies):
    pairs = list(itertools.product(strategies, repeat=2))
    check("convolution", device, queue, (33, 65, 3), "float32", 0, pairs, chunks=[1, 4, 64])


def test_the_convolutions_reference_equals_scipy():
    rng = np.random.default_rng(0)
    image, weights = rng.random((300, 5000)), rng.random((5, 5))
    banded = catalog.resolve("convolution").reference(image, weights)
    np.testing.assert_allclose(banded, ndimage.correlate(image, weights, mode="constant"), 1e-13)


def run(device, queue, name, size, *inputs, dtype=None, **values):
    problem = problem_of(name, device, size, dtype)
    plan = problem.plan({**problem.baseline, **values})
    names = [buffer.name for buffer in problem.buffers]
    out = np.empty(problem.buffers[-1].shape, problem.buffers[-1].dtype)
    Runner(queue, 1).call(Program(queue, plan), plan, dict(zip(names, [*inputs, out], strict=True)))
    return out


def test_bytes_round_to_even_and_saturate(device, queue):
    image = np.array([[1, 3, 5, 200]], np.uint8)
    for weight, expected in ((0.5, [0, 2, 2, 100]), (2, [2, 6, 10, 255]), (-1, [0, 0, 0, 0])):
        weights = np.full((1, 1), weight, np.float32)
        out = run(device, queue, "convolution", (1, 4, 1), image, weights, dtype="uint8")
        assert out.tolist() == [expected]


def test_a_long_sum_keeps_its_accuracy_and_its_infinities(device, queue):
    if device.cuts_loops:
        pytest.skip("The driver ends this loop early")
    serial = {"group": 1, "groups_per_unit": 1, "tree": False, "second_stage": "serial"}
    tenths = np.full((2000, 2000), 0.1, np.float32)
    total = run(device, queue, "reduction", tenths.shape, tenths, **serial)
    assert total == pytest.approx(tenths.sum(dtype=float), rel=1e-6)
    tenths[3, 3] = np.inf
    assert run(device, queue, "reduction", tenths.shape, tenths, **serial) == np.inf


@pytest.mark.parametrize("name", SPACES)
def test_each_parameter_changes_the_plan(device, name):
    # With few compute units, no count of groups is more than the size can use.
    problem = problem_of(name, replace(device, compute_units=2), None)
    rng = np.random.default_rng(0)

    def essence(config):
        plan = problem.plan(config)
        return [line for line in plan.source.splitlines() if line[:2] != "//"], plan.launches

    for row in problem.domain.draw(rng, 3):
        config = problem.domain.config(row)
        for other in map(problem.domain.config, problem.domain.adjacent(row[None])):
            # Two numbers of parts are the same where the size has no use for more.
            names = set(problem.space.params) - {"split_k"}
            if any(other[name] != config[name] for name in names):
                assert essence(other) != essence(config), (config, other)


@pytest.mark.parametrize(
    "name", [name for name in SPACES if name not in ("convolution", "separable")]
)
def test_search_then_call(device, name):
    result = tuner.search(name, device=device, size="130x70", objective="kernel", trials=3, seed=1)
    assert all(trial.right for trial in result.trials), result
    inputs = random_inputs(problem_of(name, device, "130x70").buffers, np.random.default_rng(0))
    assert is_right(name, tuner.load(name, device=device)(*inputs.values()), *inputs.values())


@pytest.mark.parametrize("objective", ["call", "stream", "first-call", "kernel"])
@pytest.mark.soak
def test_search_then_filter_a_photograph(device, strategies, objective):
    dtype = "uint8" if objective == "stream" else "float32"
    result = tuner.search(
        "convolution",
        device=device,
        size="120x200x5",
        dtype=dtype,
        objective=objective,
        memory=strategies,
        set={"tile_x": 1, "tile_y": [1, 2], "local_tile": "none"},
        trials=3 if objective == "kernel" else 5,
        seed=1,
    )
    first = result.trials[0].config
    assert (first["vec"], first["tile_x"], first["tile_y"]) == (1, 1, 1)
    assert first.get("memory_in", "copy") == first.get("memory_out", "copy") == "copy"
    assert all(trial.right for trial in result.trials), result
    assert result.best.kernel_ms > 0
    assert (result.best.upload_ms > 0) == (objective != "kernel")

    photo = data.camera()[100:220, 100:300].astype(dtype)
    weights = np.random.default_rng(0).random((5, 5), np.float32) / 10
    assert is_right(
        "convolution", tuner.load("convolution", device=device)(photo, weights), photo, weights
    )
