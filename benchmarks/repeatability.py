"""Times a search's winner again through `tuner.load`, in new processes."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import cold_search, parser

import tuner


def kernel_ms(device: int, db: Path, dims: list[int]) -> float:
    height, width, taps = dims
    rng = np.random.default_rng()
    image, weights = rng.random((height, width), np.float32), rng.random((taps, taps), np.float32)
    convolve, out = tuner.load("convolution", device=device, db=db), np.empty_like(image)
    times = []
    for _ in range(35):
        convolve(image, weights, out=out)
        times.append(convolve.timing.kernel_ms)
    return statistics.median(times[4:])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--memory", help="the strategies to search")
    arguments.add_argument("--objective", default="call")
    options = arguments.parse_args()
    result = cold_search(options, objective=options.objective, memory=options.memory)
    reported = result.best.kernel_ms
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for _ in range(3):
            dims = list(result.size.dims.values())
            again = pool.submit(kernel_ms, result.device.index, result.db, dims).result()
            print(
                f"reported {reported:.4f} ms, loaded {again:.4f} ms ({again / reported - 1:+.1%})"
            )


if __name__ == "__main__":
    main()
