"""Holds on any device: `pytest tests/test_convolution.py --device gpu`."""

import itertools

import numpy as np
import pytest
from convolving import check
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data

import tuner
from tuner.space import catalog
from tuner.space.problem import Problem

LENGTHS = st.sampled_from([1, 2, 3, 7, 16, 31, 64, 97, 132, 257, 500])


@settings(max_examples=30)
@given(
    height=LENGTHS,
    width=LENGTHS,
    taps=st.sampled_from([1, 3, 5, 7, 9, 15]),
    dtype=st.sampled_from(["float32", "float64"]),
    seed=st.integers(0, 2**32),
)
def test_random_configs_with_every_strategy(
    device, queue, strategies, height, width, taps, dtype, seed
):
    pairs = list(zip(strategies, np.roll(strategies, seed % len(strategies)).tolist(), strict=True))
    check(device, queue, (height, width, taps), dtype, seed, pairs)


@pytest.mark.parametrize("width", [200, 203])
@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize("local_tile", ["none", "padded"])
def test_interior_paths(device, queue, width, window, local_tile):
    small = {"group_x": 4, "group_y": 2, "tile_y": 2, "tile_x": 2, "vec": [4, 8], "interior": True}
    pairs = [("copy", "copy")]
    check(
        device,
        queue,
        (40, width, 5),
        "float32",
        width,
        pairs,
        window=window,
        local_tile=local_tile,
        **small,
    )


@pytest.mark.parametrize("size", [(1, 1, 31), (70, 90, 31)])
def test_largest_filter(device, queue, size):
    check(device, queue, size, "float32", 3, [("copy", "copy")], tile_x=1, tile_y=[1, 2])


def test_every_pair_of_strategies(device, queue, strategies):
    check(device, queue, (33, 65, 3), "float32", 0, list(itertools.product(strategies, repeat=2)))


def test_banded_reference_equals_scipy():
    rng = np.random.default_rng(0)
    image, weights = rng.random((300, 5000)), rng.random((5, 5))
    banded = catalog.resolve("convolution").reference(image, weights)
    np.testing.assert_array_equal(banded, ndimage.correlate(image, weights, mode="constant"))


def test_each_parameter_changes_the_code(device):
    space = catalog.resolve("convolution")
    problem = Problem(space, space.size(), device, "kernel")
    base = {**problem.baseline, "vec": 4, "tile_x": 2, "unroll_x": True, "local_tile": "plain"}

    def code(config):
        return [
            line for line in problem.plan(config).source.splitlines() if not line.startswith("//")
        ]

    for name, values in space.params.items():
        for value in (value for value in values if value != base[name]):
            assert code({**base, name: value}) != code(base), (name, value)


@pytest.mark.parametrize("objective", ["call", "stream", "first-call", "kernel"])
def test_search_then_filter_a_photograph(device, strategies, objective):
    result = tuner.search(
        "convolution",
        device=device,
        size="120x200x5",
        objective=objective,
        memory=strategies,
        set={"tile_x": 1, "tile_y": [1, 2], "local_tile": "none"},
        trials=3 if objective == "kernel" else 7,
        seed=1,
    )
    first = result.trials[0].config
    assert (first["vec"], first["tile_x"], first["tile_y"]) == (1, 1, 1)
    assert first.get("memory_in", "copy") == first.get("memory_out", "copy") == "copy"
    assert all(trial.right for trial in result.trials), result
    assert result.best.kernel_ms > 0
    assert (result.best.upload_ms > 0) == (objective != "kernel")

    photo = data.camera().astype(np.float32)
    weights = np.random.default_rng(0).random((5, 5), np.float32)
    expected = ndimage.correlate(photo.astype(float), weights.astype(float), mode="constant")
    np.testing.assert_allclose(
        tuner.load("convolution", device=device)(photo, weights), expected, 1e-5
    )
