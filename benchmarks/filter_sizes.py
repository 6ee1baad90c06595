"""The rate of an untuned convolution on resident data, for each size of a square filter."""

import argparse
import statistics
from functools import partial

import numpy as np
import pyopencl.array
from common import empty_database
from shapes import burst_us

import tuner


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--frame", type=int, nargs=2, default=[2160, 3840])
    arguments.add_argument("filters", type=int, nargs="*", default=range(9, 32))
    options = arguments.parse_args()
    convolve = tuner.load("convolution", device=options.device, db=empty_database())
    rng, place = np.random.default_rng(0), partial(pyopencl.array.to_device, convolve.queue)
    frame = place(rng.random(options.frame, np.float32))
    print("| Filter | µs | TFLOP/s | Config |\n|---|---|---|---|")
    for taps in options.filters:
        weights = place(rng.random((taps, taps), np.float32))
        call = partial(convolve, frame, weights, out=convolve(frame, weights))
        us = statistics.median(burst_us(call, convolve.queue.finish, 20) for _ in range(7))
        rate = 2 * frame.size * taps**2 / us / 1e6
        print(f"| {taps} | {us:,.1f} | {rate:.1f} | {convolve.found.match} |", flush=True)


if __name__ == "__main__":
    main()
