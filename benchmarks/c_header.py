"""An exported header in a C program of its own: beside the search's call, and beside CLBlast.

`strategies` times a convolution from host to host with each strategy, whole and in chunks.
`clblast` times `gemm` on the shapes of shapes.py, with the data on the device.
"""

import argparse
import math
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import arrays_for, empty_database, median_ratio
from shapes import Case, draw

import tuner
from tuner.frontends import catalog
from tuner.measure.health import choose
from tuner.measure.host_calls import HostCalls, as_numpy_aligns
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.criterion import Criterion
from tuner.space.problem import Problem


@contextmanager
def program(
    name: str, folder: Path, device: tuner.Device, arguments: list[Any], *libraries: str
) -> Iterator[subprocess.Popen[str]]:
    source = Path(__file__).parent / "c" / f"{name}.c"
    command = ["cc", "-O2", "-I", folder, source, "-o", folder / name, *libraries, "-lOpenCL"]
    subprocess.run(command, check=True)
    # cltune sets this for itself. A C program has it only if its user asks for it.
    environment = {x: value for x, value in os.environ.items() if x != "POCL_AFFINITY"}
    handle = open_queue(device).device
    words = [folder / name, handle.name, handle.driver_version, *map(str, arguments)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
    with subprocess.Popen(words, **pipes, text=True, env=environment) as running:
        yield running


def numbers(running: subprocess.Popen[str], question: str = "") -> list[float]:
    print(question, file=running.stdin, flush=True)
    return [float(word) for word in next(running.stdout).split()]


class AnyOutput(Criterion):
    """The export has checked each config."""

    def __init__(self) -> None:
        pass

    def covers(self, name: str) -> bool:
        return False


def strategies(options: argparse.Namespace, device: tuner.Device, folder: Path) -> None:
    space, db = catalog.resolve("convolution"), empty_database()
    problem = Problem(space, space.size(options.size), device, "call")
    kernel = tuner.best(space, device=device, size=options.size, db=db).config
    names = options.memory.split(",") if options.memory else device.memory
    counts = [count for count in (1, 8) if count in problem.choices["chunks"]]
    configs = {
        f"{name}_{count}": {**kernel, "memory_in": name, "memory_out": name, "chunks": count}
        for name in names
        for count in counts
    }
    for name, config in configs.items():
        request = {"device": device, "size": options.size, "config": config, "db": db}
        tuner.export(space, name=name, out=folder / f"{name}.h", **request)
    each = " ".join(f"X({number}, {name})" for number, name in enumerate(configs))
    includes = "".join(f'#include "{name}.h"\n' for name in configs)
    (folder / "headers.h").write_text(f"{includes}#define EACH(X) {each}\n")

    queue, inputs = (
        open_queue(device),
        dict(zip(("image", "weights"), arrays_for(problem.size), strict=True)),
    )
    print("| Strategy | Chunks | In the search, ms | C, ms | Ratio | C with malloc, ms | Ratio |")
    print("|---|---|---|---|---|---|---|")
    with program("strategies", folder, device, [*problem.size.dims.values()]) as in_c:
        for number, config in enumerate(configs.values()):
            plan, runner = problem.plan(config), Runner(queue, 1)
            built, data = Program(queue, plan), (problem.buffers, inputs, AnyOutput())
            calls = HostCalls(runner, "call", *data, lambda: None, as_numpy_aligns)
            python, kinds = [], ([], [])
            for _ in range(options.rounds):
                # Each timed call follows one of its own kind.
                python.append([calls.run(built, plan).time_ms for _ in range(2)][-1])
                for kind, times in enumerate(kinds):
                    times.append([numbers(in_c, f"{number} {kind}")[0] for _ in range(2)][-1])
            runner.release()
            cells = (f"{statistics.median(x):.2f} | {median_ratio(x, python):.2f}" for x in kinds)
            row = f"`{config['memory_in']}` | {config['chunks']} | {statistics.median(python):.2f}"
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


def gemm_size(case: Case) -> list[int]:
    """m, n, k, the batch, and whether a and b are transposed."""
    a, b = (x[::-1] if at in case.transposed else x for at, x in enumerate(case.shapes))
    m, n = math.prod(a[-2:-1]), math.prod(b[1:][-1:])
    return [m, n, a[-1], math.prod(a[:-2]), *(int(at in case.transposed) for at in (0, 1))]


def clblast(options: argparse.Namespace, device: tuner.Device, folder: Path) -> None:
    include = {"batch": "any", "a_transposed": [0, 1], "b_transposed": [0, 1]}
    request = {"device": device.kind, "size": "any", "include": include, "db": empty_database()}
    tuner.export("gemm", out=folder / "gemm.h", **request)
    with program("clblast", folder, device, [options.rounds], "-lclblast", "-lm") as in_c:
        for seed in options.seed:
            print(
                f"\nSeed {seed}\n\n| Shape | gemm.h, µs | CLBlast, µs | Speed |\n|---|---|---|---|"
            )
            cases = (case for case in draw(seed, device.kind != "cpu") if case.space == "gemm")
            ratios = []
            for case in sorted(cases, key=lambda case: case.kind):
                if options.only and not any(part in str(case) for part in options.only):
                    continue
                (difference,) = numbers(in_c, " ".join(map(str, gemm_size(case))))
                assert difference < 1e-3, f"{case}: the results differ by {difference}"
                own, *routines = zip(*(numbers(in_c) for _ in range(options.rounds)), strict=True)
                peer = min(routines, key=statistics.median)
                ratios.append(median_ratio(peer, own))
                times = " | ".join(f"{statistics.median(x):,.1f}" for x in (own, peer))
                print(f"| {case} | {times} | {ratios[-1]:.2f}× |", flush=True)
            mean = statistics.geometric_mean(ratios)
            print(f"Geometric mean: {mean:.2f}×. Slowest: {min(ratios):.2f}×.")


def main() -> None:
    parts = {"strategies": strategies, "clblast": clblast}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("parts", nargs="+", choices=parts)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--size", default="2160x3840x7")
    arguments.add_argument("--memory", help="only these strategies, as in copy,pinned")
    arguments.add_argument("--seed", type=int, nargs="+", default=[0])
    arguments.add_argument("--rounds", type=int, default=15)
    arguments.add_argument("--only", nargs="+", help="the shapes whose names hold one of these")
    options = arguments.parse_args()
    device = choose(options.device)
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options, device, Path(folder))


if __name__ == "__main__":
    main()
