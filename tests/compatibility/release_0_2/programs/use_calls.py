"""A loaded space: direct arrays, `map`, streams, device arrays and two devices."""

import numpy as np
import pyopencl as cl
import pyopencl.array
from common import DAMP, damped, two_cpus

import tuner


def check(got, given):
    np.testing.assert_allclose(got, damped(given), 1e-4)


cpu, other = two_cpus()
damp = tuner.load(DAMP, device=cpu, config={"ITEMS": 8})
x, out = damp.empty((1000,), "float32"), np.empty(1000, np.float32)
x[...] = np.arange(1000)
assert damp(x, out=out) is out
check(out, x)
assert (damp.found.match, damp.found.config["ITEMS"]) == ("given", 8)

frames = np.array([x, 2 * x, 3 * x])
check(list(damp.map(frames, depth=2)), frames)
with damp.stream({"n": 1000}, depth=2) as stream:
    for given in frames[:2]:
        with stream.write() as frame:
            frame[...] = given
    assert stream.pending == stream.depth == 2
    for given in frames[:2]:
        with stream.read() as frame:
            check(frame, given)

queue = cl.CommandQueue(damp.queue.context)
for own in ({"queue": queue}, {"context": queue.context}):
    check(tuner.load(DAMP, **own)(pyopencl.array.to_device(queue, x)).get(), x)

shared = tuner.load(DAMP, device=f"{cpu.index}+{other.index}", config={"share": 0.25})
check(shared(x), x)
assert shared.share == 0.25
check(tuner.load(DAMP, device="fastest")(x), x)
