"""The tuned convolution beside OpenCV.

The winner is then timed again through `tuner.load`, in new processes.
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from common import arrays_for, cold_search, interleaved, median_ratio, parser

import tuner
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.tuning.result import Result


def loaded_kernel_ms(device: int, db: Path, size: Size) -> float:
    image, weights = arrays_for(size)
    convolve, out = tuner.load("convolution", device=device, db=db), np.empty_like(image)
    times = []
    for _ in range(25):
        convolve(image, weights, out=out)
        times.append(convolve.timing.kernel_ms)
    return statistics.median(times[4:])


def time_again_in_new_processes(result: Result, count: int) -> None:
    reported = result.best.kernel_ms
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for _ in range(count):
            again = pool.submit(
                loaded_kernel_ms, result.device.index, result.db, result.size
            ).result()
            print(f"kernel {reported:.4f} ms, loaded {again:.4f} ms ({again / reported - 1:+.1%})")


def against_opencv(options: argparse.Namespace) -> Result:
    import cv2

    result = cold_search(options, memory=options.memory)
    image, weights = arrays_for(result.size)
    outputs = {name: np.empty_like(image) for name in ("tuned", "baseline", "OpenCV")}
    convolve = tuner.load("convolution", device=result.device, db=result.db)
    plan = Problem(result.space, result.size, result.device, "call").plan(result.baseline.config)
    queue = open_queue(result.device)
    program, runner = Program(queue, plan), Runner(queue, 1)
    arrays = {"image": image, "weights": weights, "out": outputs["baseline"]}
    times = interleaved(
        {
            "tuned": lambda: convolve(image, weights, out=outputs["tuned"]),
            "baseline": lambda: runner.call(program, plan, arrays),
            "OpenCV": lambda: cv2.filter2D(
                image, -1, weights, outputs["OpenCV"], borderType=cv2.BORDER_CONSTANT
            ),
        },
        rounds=41,
    )
    for name, own in times.items():
        np.testing.assert_allclose(outputs[name], outputs["OpenCV"], 1e-4)
        ratio = median_ratio(own, times["tuned"])
        print(f"{name:9} {statistics.median(own):8.2f} ms  {ratio:6.2f}× the tuned call's time")
    print(f"OpenCV {cv2.__version__} with {cv2.getNumThreads()} threads")
    return result


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--memory", help="the strategies to search")
    arguments.add_argument("--reloads", type=int, default=3)
    options = arguments.parse_args()
    time_again_in_new_processes(against_opencv(options), options.reloads)


if __name__ == "__main__":
    main()
