"""Finds the edges of a colour photograph on the device, with no kernel written by hand."""

import numpy as np
import pyopencl.array
from scipy import ndimage
from skimage import data

import tuner

GREY = "out = 0.299 * c[y,x,0] + 0.587 * c[y,x,1] + 0.114 * c[y,x,2]"
SOBEL = """
    float down = u[1,-1] + 2 * u[1,0] + u[1,1] - u[-1,-1] - 2 * u[-1,0] - u[-1,1];
    float across = u[-1,1] + 2 * u[0,1] + u[1,1] - u[-1,-1] - 2 * u[0,-1] - u[1,-1];
    out = sqrt(down * down + across * across);
"""

blur = tuner.load("separable")
queue = blur.queue
to_grey = tuner.load(tuner.elementwise(GREY, index="y,x"), queue=queue)
gradient = tuner.load(tuner.stencil(SOBEL, border="nearest"), queue=queue)
threshold = tuner.load(
    tuner.elementwise("out = x > level ? 255 : 0", scalars={"level": 50.0}, types={"out": "uint8"}),
    queue=queue,
)

photo = data.astronaut()
bell, shares = np.float32([1, 4, 6, 4, 1]) / 16, np.float32([0.299, 0.587, 0.114])

# The photograph goes to the device once, and only the edges come back.
on_device = pyopencl.array.to_device(queue, photo)
blurred = blur(to_grey(on_device), bell, bell, border="mirror")
edges = threshold(gradient(blurred), level=100).get()

expected = ndimage.correlate(photo @ shares, np.outer(bell, bell), mode="mirror")
steepness = np.hypot(*(ndimage.sobel(expected, axis, mode="nearest") for axis in (0, 1)))
is_clear = abs(steepness - 100) > 0.01
np.testing.assert_array_equal(edges[is_clear] > 0, steepness[is_clear] > 100)
print(f"{np.mean(edges > 0):.1%} of the pixels are edges, as SciPy finds too.")
