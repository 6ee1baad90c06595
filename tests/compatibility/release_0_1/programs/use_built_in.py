"""The six built-in spaces: their names, sizes, parameters and results."""

import json
import os

import numpy as np
from common import FILES
from scipy import ndimage

import tuner

spaces = {space.name: space for space in tuner.spaces()}
for old in map(json.loads, (FILES / "spaces.jsonl").read_text().splitlines()):
    space = spaces[old["name"]]
    assert list(space.dims.items())[: len(old["dims"])] == list(old["dims"].items())
    assert space.dtypes[0] == old["dtypes"][0] and set(old["dtypes"]) <= set(space.dtypes)
    assert all(set(values) <= set(space.params[name]) for name, values in old["params"].items())
    assert space.description

rng = np.random.default_rng(0)
a, b = rng.random((2, 33, 47), np.float32)
weights, pixels = rng.random((3, 3), np.float32), rng.integers(256, size=(33, 47), dtype=np.uint8)
calls = {
    "add": ([a, b], a + b),
    "convolution": ([a, weights], ndimage.correlate(a, weights, mode="constant")),
    "gemm": ([a, b.T], a @ b.T),
    "histogram": ([pixels], np.bincount(pixels.ravel(), minlength=256)),
    "reduction": ([a], a.sum()),
    "transpose": ([a], a.T),
}
for name, (inputs, expected) in calls.items():
    np.testing.assert_allclose(tuner.load(name, device="cpu")(*inputs), expected, 1e-4)

with tuner.load("convolution", device="cpu").stream((33, 47), weights=weights) as stream:
    with stream.write() as frame:
        frame[...] = a
    with stream.read() as frame:
        np.testing.assert_allclose(frame, calls["convolution"][1], 1e-4)

del os.environ["CLTUNE_RESULTS"]
assert tuner.best("convolution", device="cpu").starter
