"""The seven built-in spaces, with their keywords, in streams and in `map`."""

import numpy as np
from scipy import ndimage

import tuner

rng = np.random.default_rng(0)
a, b = rng.random((2, 33, 47), np.float32)
weights, pixels = rng.random((3, 3), np.float32), rng.integers(256, size=(33, 47), dtype=np.uint8)
taps = np.array([0.25, 0.5, 0.25], np.float32)
calls = {
    "add": ([a, b], a + b),
    "convolution": ([a, weights], ndimage.correlate(a, weights, mode="constant")),
    "gemm": ([a, b.T], a @ b.T),
    "histogram": ([pixels], np.bincount(pixels.ravel(), minlength=256)),
    "reduction": ([a], a.sum()),
    "separable": ([a, taps, taps], ndimage.correlate(a, np.outer(taps, taps), mode="constant")),
    "transpose": ([a], a.T),
}
assert calls.keys() <= {space.name for space in tuner.spaces()}
for name, (inputs, expected) in calls.items():
    np.testing.assert_allclose(tuner.load(name, device="cpu")(*inputs), expected, 1e-4)

np.testing.assert_allclose(tuner.load("reduction", device="cpu")(a, axis=0), a.sum(axis=0), 1e-4)
convolve = tuner.load("convolution", device="cpu")
mirrored = ndimage.correlate(a, weights, mode="mirror")
np.testing.assert_allclose(convolve(a, weights, border="mirror"), mirrored, 1e-4)

blurred = calls["convolution"][1]
np.testing.assert_allclose(list(convolve.map([a, 2 * a], weights)), [blurred, 2 * blurred], 1e-4)
with convolve.stream((33, 47), weights=weights) as stream:
    with stream.write() as frame:
        frame[...] = a
    with stream.read() as frame:
        np.testing.assert_allclose(frame, blurred, 1e-4)

# The starter results answer for a device that is not here.
assert tuner.best("gemm", device="h100").starter
