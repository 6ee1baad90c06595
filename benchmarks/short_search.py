"""A search of a plain stencil beside Kernel Tuner. Both verify, and driver caches are off.

Each search is a new process. Its time counts from the call, and also from the start of Python.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

SOURCE = """
__kernel void stencil(__global float *out, __global const float *u, int width, int height)
{
    for (int j = 0; j < tile_y; j++)
        for (int i = 0; i < tile_x; i++) {
            int x = (get_group_id(0) * tile_x + i) * block_size_x + get_local_id(0);
            int y = get_global_id(1) * tile_y + j;
            if (x < width && y < height) {
                int at = y * width + x;
                bool inside = x > 0 && y > 0 && x < width - 1 && y < height - 1;
                out[at] = inside
                    ? (u[at - width] + u[at - 1] + u[at] + u[at + 1] + u[at + width]) / 5
                    : u[at];
            }
        }
}
"""
PARAMS = {
    "block_size_x": [16, 32, 48, 64, 96, 128, 192, 256],
    "block_size_y": [1, 2, 4, 8, 16],
    "tile_x": [1, 2, 4, 8],
    "tile_y": [1, 2, 4, 8],
}
LIMIT = "block_size_x * block_size_y <= 1024"
NO_CACHES = {"POCL_KERNEL_CACHE": "0", "CUDA_CACHE_DISABLE": "1", "PYOPENCL_NO_CACHE": "1"}


def reference(u: np.ndarray) -> np.ndarray:
    out = u.copy()
    out[1:-1, 1:-1] = (u[:-2, 1:-1] + u[1:-1, :-2] + u[1:-1, 1:-1] + u[1:-1, 2:] + u[2:, 1:-1]) / 5
    return out


def with_cltune(u: np.ndarray, options: argparse.Namespace) -> dict[str, object]:
    import tuner

    height, width = u.shape
    with tempfile.TemporaryDirectory() as folder:
        result = tuner.tune(
            source=SOURCE,
            kernel="stencil",
            args=[tuner.Out(u), tuner.In(u), np.int32(width), np.int32(height)],
            params=PARAMS,
            constraints=[LIMIT],
            global_size=(f"({width} + tile_x - 1) // tile_x", f"({height} + tile_y - 1) // tile_y"),
            local_size=("block_size_x", "block_size_y"),
            reference=reference,
            device=options.device,
            objective="kernel",
            trials=options.trials[0],
            seed=options.seed,
            db=Path(folder) / "cltune.db",
        )
    right = sum(trial.right for trial in result.trials)
    stages = {name: round(result.seconds[name], 2) for name in ("preparing", "trials", "run-off")}
    return {"right": right, "best_ms": result.best.ms(), "position": result.device.position} | {
        "stages": stages
    }


def with_kernel_tuner(u: np.ndarray, options: argparse.Namespace) -> dict[str, object]:
    import kernel_tuner

    height, width = u.shape
    with warnings.catch_warnings(action="ignore"):
        results, _ = kernel_tuner.tune_kernel(
            "stencil",
            SOURCE,
            (width, height),
            [np.empty_like(u), u, np.int32(width), np.int32(height)],
            PARAMS,
            restrictions=[LIMIT],
            grid_div_x=["block_size_x", "tile_x"],
            grid_div_y=["block_size_y", "tile_y"],
            answer=[reference(u), None, None, None],
            strategy="random_sample",
            strategy_options={"max_fevals": options.trials[0], "fraction": 1},
            lang="OpenCL",
            platform=options.position[0],
            device=options.position[1],
            quiet=True,
        )
    times = [each["time"] for each in results if isinstance(each.get("time"), float)]
    return {"right": len(times), "best_ms": min(times)}


TUNERS = {"cltune": with_cltune, "Kernel Tuner": with_kernel_tuner}


def in_a_new_process(name: str, trials: int, seed: int, more: list[str]) -> dict[str, object]:
    own = ["--only", name, "--trials", str(trials), "--seed", str(seed)]
    started = time.perf_counter()
    printed = subprocess.check_output(
        [sys.executable, __file__, *sys.argv[1:], *own, *more], env={**os.environ, **NO_CACHES}
    )
    run = {"process": time.perf_counter() - started, **json.loads(printed)}
    print(f"{name}, {trials} trials: {run}", flush=True)
    return run


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--size", type=int, nargs=2, default=[4096, 4096])
    arguments.add_argument("--trials", type=int, nargs="+", default=[40, 200])
    arguments.add_argument("--rounds", type=int, default=5, help="cltune's searches of each length")
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--no-peer", action="store_true")
    arguments.add_argument("--only", choices=TUNERS, help=argparse.SUPPRESS)
    arguments.add_argument("--position", type=int, nargs=2, help=argparse.SUPPRESS)
    options = arguments.parse_args()
    if options.only:
        u = np.random.default_rng(options.seed).random(options.size, np.float32)
        started = time.perf_counter()
        run = TUNERS[options.only](u, options)
        print(json.dumps({"call": time.perf_counter() - started, **run}))
        return
    for trials in options.trials:
        runs = [
            in_a_new_process("cltune", trials, options.seed + number, [])
            for number in range(options.rounds)
        ]
        call, process = (statistics.median(run[x] for run in runs) for x in ("call", "process"))
        line = f"| {trials} trials | {call:.2f} s | the whole process {process:.2f} s |"
        if not options.no_peer:
            position = ["--position", *map(str, runs[0]["position"])]
            peer = in_a_new_process("Kernel Tuner", trials, options.seed, position)
            line += f" Kernel Tuner {peer['call']:.1f} s | {peer['call'] / call:.1f}× |"
        print(line, flush=True)


if __name__ == "__main__":
    main()
