"""Blurs a photograph with the tuned convolution."""

import numpy as np
from scipy import ndimage
from skimage import data

import tuner

photo = data.camera().astype(np.float32)
bell = np.exp(-(np.linspace(-2, 2, 7, dtype=np.float32) ** 2))
weights = np.outer(bell, bell) / bell.sum() ** 2

convolve = tuner.load("convolution")
blurred = convolve(photo, weights)

np.testing.assert_allclose(blurred, ndimage.correlate(photo, weights, mode="constant"), rtol=1e-5)
print(f"The blurred photograph equals SciPy's. The kernel took {convolve.timing.kernel_ms:.2f} ms.")
