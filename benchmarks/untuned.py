"""What a new user gets from `tuner.load("convolution")` with an empty database."""

import argparse
import statistics
import time
from functools import partial

import numpy as np
from common import arrays_for, empty_database, interleaved, median_ratio

import tuner
from tuner.frontends import catalog
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.problem import Problem


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("sizes", nargs="+")
    options = arguments.parse_args()
    space = catalog.resolve("convolution")
    for size in map(space.size, options.sizes):
        image, weights = arrays_for(size)
        ours, plain = np.empty_like(image), np.empty_like(image)
        started = time.perf_counter()
        convolve = tuner.load(space, device=options.device, db=empty_database())
        convolve(image, weights, out=ours)
        first_s, found = time.perf_counter() - started, convolve.found
        problem = Problem(space, size, found.device, "call")
        plan, arrays = (
            problem.plan(problem.baseline),
            {"image": image, "weights": weights, "out": plain},
        )
        baseline = partial(
            Runner(convolve.queue, 1).call, Program(convolve.queue, plan), plan, arrays
        )
        calls = {"loaded": partial(convolve, image, weights, out=ours), "baseline": baseline}
        times = interleaved(calls, 15)
        np.testing.assert_allclose(ours, plain, 1e-4)
        print(
            f"{size.text}: {statistics.median(times['loaded']):.2f} ms, "
            f"{median_ratio(times['baseline'], times['loaded']):.2f}× the speed of the baseline. "
            f"Match {found.match}, from {found.tuned_on}. The first call took {first_s:.1f} s."
        )


if __name__ == "__main__":
    main()
