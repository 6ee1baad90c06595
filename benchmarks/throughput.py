"""Configs a second beside Kernel Tuner, and what a short cold search finds. Caches are off."""

import argparse
import os
import time
import warnings

os.environ.update(POCL_KERNEL_CACHE="0", CUDA_CACHE_DISABLE="1", PYOPENCL_NO_CACHE="1")

import numpy as np
from common import arrays_for, cold_search, parser, retime

from tuner.space.problem import Problem
from tuner.tuning.result import Result

# Kernel Tuner cannot pass an OpenCL image to a kernel, so both sides leave those variants out.
SEARCH = {"objective": "kernel", "set": {"read_from": "buffer"}}


def kernel_tuner_seconds(result: Result) -> float:
    """Kernel Tuner with its defaults, unverified, on the sources and grids that cltune ran."""
    import kernel_tuner

    problem = Problem(result.space, result.size, result.device, "kernel")
    plans = [problem.plan(trial.config) for trial in result.trials]
    groups = [plan.launches[0].local_size for plan in plans]
    image, weights = arrays_for(result.size)
    # The size, `cval`, and two pitches.
    numbers = [*map(np.int32, image.shape), np.float32(0), np.int64(0), np.int64(0)]

    def own_group(params: dict[str, int]) -> bool:
        return groups[params["variant"]] == (params["block_size_x"], params["block_size_y"])

    started = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        measured, _ = kernel_tuner.tune_kernel(
            "convolve",
            lambda params: plans[params["variant"]].source,
            lambda params: plans[params["variant"]].launches[0].global_size,
            [image, weights, np.empty_like(image), *numbers],
            {
                "variant": list(range(len(plans))),
                "block_size_x": sorted({x for x, _ in groups}),
                "block_size_y": sorted({y for _, y in groups}),
            },
            restrictions=own_group,
            lang="OpenCL",
            compiler_options=["-w"],
            platform=result.device.position[0],
            device=result.device.position[1],
            quiet=True,
        )
    assert len(measured) == len(plans)
    return time.perf_counter() - started


def cold_searches(options: argparse.Namespace, long: Result) -> None:
    shorts = [
        cold_search(options, **SEARCH, trials=None, time=options.seconds, seed=options.seed + n)
        for n in range(1, options.cold + 1)
    ]
    *found, known = retime(long, [result.best.config for result in [*shorts, long]])
    best = min(trial.ms() for trial in [*found, known])
    print(f"best known {best:.4f} ms; the {len(long.trials)}-trial search's {known.ms():.4f} ms")
    for result, trial in zip(shorts, found, strict=True):
        print(
            f"cold, {result.seconds['total']:.1f} s, {len(result.trials)} trials: "
            f"{trial.ms():.4f} ms ({trial.ms() / best - 1:+.1%})"
        )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--cold", type=int, default=0, help="how many short searches to run")
    arguments.add_argument("--seconds", type=float, default=20, help="the length of each")
    arguments.add_argument("--no-peer", action="store_true")
    options = arguments.parse_args()
    result = cold_search(options, **SEARCH)
    count = len(result.trials)
    rate = count / result.seconds["total"]
    print(
        f"cltune: {rate:.2f} configs/s with start-up and run-off, "
        f"{count / result.seconds['trials']:.2f} between them",
        flush=True,
    )
    if options.cold:
        cold_searches(options, result)
    if not options.no_peer:
        peer = count / kernel_tuner_seconds(result)
        print(f"Kernel Tuner: {peer:.2f} configs/s. cltune does {rate / peer:.2f}× that")


if __name__ == "__main__":
    main()
