"""The share of the optimum that each method reaches on recorded spaces.

FOLDER holds tables named KERNEL-DEVICE.csv. A table's history is the others of its kernel,
or for `stuck` the worst of its own searches with the other seeds. `eight` is the model with eight
trials in flight.
"""

import argparse
import math
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from kernel_tuner_replay import KernelTunerReplay

from tuner.trial import Trial
from tuner.tuning.replay import RecordedSpace, Recording, read_table

MARKS = (10, 25, 50, 100)
HEADLINE = (
    "convolution_milo-A100",
    "convolution_milo-A4000",
    "convolution_milo-MI250X",
    "convolution_milo-W6600",
    "dedispersion_milo-MI250X",
    "dedispersion_milo-W7800",
    "gemm-RTX_2080_Ti",
    "gemm-RTX_3090",
)
# The sampler's constants were chosen on these. The others are held out.
TRAINING = (
    "convolution_milo-A100",
    "convolution_milo-A6000",
    "convolution_milo-W6600",
    "dedispersion_milo-A100",
    "dedispersion_milo-MI250X",
    "dedispersion_milo-W6600",
    "gemm-RTX_2080_Ti",
    "gemm-RTX_3060_laptop",
)
PEERS = ("genetic_algorithm", "hybrid_vndx", "adaptive_tabu_greywolf")
METHODS = ("random", "tpe", *PEERS, "model", "eight", "complete", "sparse", "shuffled", "stuck")


def shuffled(trials: list[Trial], seed: int) -> list[Trial]:
    times = random.Random(seed).sample(trials, len(trials))
    return [replace(timed, config=trial.config) for trial, timed in zip(trials, times, strict=True)]


def one_kernel(
    paths: list[Path], seeds: int, methods: list[str]
) -> dict[tuple[str, str], np.ndarray]:
    tables: dict[str, RecordedSpace] = {path.stem: read_table(path) for path in paths}
    recordings = {name: Recording(table) for name, table in tables.items()}
    peer = cache(lambda name: KernelTunerReplay(tables[name]))
    cold = cache(lambda name, seed: recordings[name].search(100, seed))

    def times(name: str, method: str, seed: int) -> list[float | None]:
        others = [other for other in tables if other != name]
        match method:
            case "model":
                return cold(name, seed).times_ms
            case "eight":
                return recordings[name].search(100, seed, workers=8).times_ms
            case "random" | "tpe":
                return recordings[name].search(100, seed, method).times_ms
            case "complete":
                history = [tables[other].trials for other in others]
            case "sparse":
                history = [cold(other, (seed + 1) % seeds).trials for other in others]
            case "shuffled":
                history = [shuffled(tables[o].trials, 99 * seed + i) for i, o in enumerate(others)]
            case "stuck":
                own = [cold(name, each).trials for each in range(seeds) if each != seed]
                history = [max(own, key=lambda trials: min(map(Trial.ms, trials)))]
            case _:
                return peer(name).search(method, 100, seed)
        return recordings[name].search(100, seed, history=history).times_ms

    shares = {}
    for name, table in tables.items():
        optimum = min(trial.ms() for trial in table.trials)
        for method in methods:
            runs = [[t or math.inf for t in times(name, method, seed)] for seed in range(seeds)]
            shares[name, method] = np.array([[optimum / min(r[:n]) for n in MARKS] for r in runs])
    return shares


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("folder", type=Path)
    arguments.add_argument("--seeds", type=int, default=20)
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = arguments.parse_args()
    kernels: dict[str, list[Path]] = {}
    for path in sorted(options.folder.glob("*.csv")):
        kernels.setdefault(path.stem.partition("-")[0], []).append(path)
    shares = {}
    with ProcessPoolExecutor() as pool:
        job = partial(one_kernel, seeds=options.seeds, methods=options.methods)
        for part in pool.map(job, kernels.values()):
            shares |= part

    names = list(dict.fromkeys(name for name, _ in shares))
    groups = {
        "Headline spaces": [name for name in names if name in HEADLINE],
        "Other spaces": [name for name in names if name not in HEADLINE],
        "Training half": [name for name in names if name in TRAINING],
        "Held-out half": [name for name in names if name not in TRAINING],
    }
    for title, group in groups.items():
        print(f"\n{title} ({len(group)}), after {MARKS} trials, ± the standard error over seeds")
        for method in options.methods if group else ():
            by_seed = np.mean([shares[name, method] for name in group], axis=0)
            errors = by_seed.std(axis=0) / math.sqrt(options.seeds)
            cells = (f"{m:.3f} ±{e:.3f}" for m, e in zip(by_seed.mean(axis=0), errors, strict=True))
            print(f"{method:24}", *cells, sep="  ")
    print("\nEach space after 100 trials:", *options.methods)
    for name in names:
        print(f"{name:26}", *(f"{shares[name, m][:, -1].mean():.3f}" for m in options.methods))


if __name__ == "__main__":
    main()
