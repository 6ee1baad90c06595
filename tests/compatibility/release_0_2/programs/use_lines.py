"""`elementwise`, `reduce` and `stencil`."""

import numpy as np
from scipy import ndimage

import tuner

x, y = np.random.default_rng(0).random((2, 30, 40), np.float32)
close = np.testing.assert_allclose


def load(space):
    return tuner.load(space, device="cpu")


square = "float square(float v) { return v * v; }"
ramp = load(tuner.elementwise("out = a * square(x) + y", scalars={"a": 1.0}, preamble=square))
close(ramp(x, y), x * x + y, 1e-5)
out = np.empty_like(x)
assert ramp(y=y, x=x, a=0.5, out=out) is out
close(out, 0.5 * x * x + y, 1e-5)

# An array that changes in place comes first. The one row of `x` is broadcast.
both = tuner.elementwise("y += x; large = x > 0.5 ? 255 : 0", types={"large": "uint8"})
total = y.copy()
changed, large = load(both)(total, x[0])
assert changed is total and large.dtype == np.uint8 and large.shape == y.shape
close(total, y + x[0], 1e-6)
assert (large == 255 * (x[0] > 0.5)).all()

close(load(tuner.reduce("x * y", op="sum"))(x, y, axis=0), (x * y).sum(axis=0), 1e-5)
highest = tuner.reduce("float d = x - y; fabs(d)", op="max", axis=1)
close(load(highest)(x, y, keepdims=True), abs(x - y).max(axis=1, keepdims=True), 1e-6)

mean = load(tuner.stencil("out = (u[-1,0] + u[1,0] + u[0,-1] + u[0,1]) / 4", border="nearest"))
cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4
once = ndimage.correlate(x, cross, mode="nearest")
close(mean(x, steps=2), ndimage.correlate(once, cross, mode="nearest"), 1e-5)
close(
    mean(x, border="constant", cval=2), ndimage.correlate(x, cross, mode="constant", cval=2), 1e-5
)
