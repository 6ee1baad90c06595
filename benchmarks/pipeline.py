"""The camera pipeline of examples/camera.py, after a search of each stage with no history.

On a CPU, it goes from host to host beside OpenCV. On a GPU, colour conversion and halving run on
resident data, beside a copy kernel that moves as many bytes. All are timed in turn.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from common import empty_database, interleaved, median_ratio

import tuner
from tuner.measure.health import choose

# Each line, the axes of its input for each axis of its output, and its bytes for each result.
LINES = {
    "grey": ("out = (77 * c[y,x,0] + 150 * c[y,x,1] + 29 * c[y,x,2] + 128) >> 8", 1, 4),
    "every second pixel": ("out = u[2*y, 2*x]", 2, 3),
    "mean of four": (
        "out = (u[2*y,2*x] + u[2*y,2*x+1] + u[2*y+1,2*x] + u[2*y+1,2*x+1] + 2) >> 2",
        2,
        5,
    ),
}
BURST = 10
COPY = "kernel void copy(global uint4 *a, global uint4 *b) { b[ID] = a[ID]; }"


def burst(call: Callable[[], object]) -> None:
    for _ in range(BURST):
        call()


def chained(stages: Mapping[str, Callable[[Any], Any]], image: Any) -> Any:
    for stage in stages.values():
        image = stage(image)
    return image


def beside_opencv(options: argparse.Namespace) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "examples"))
    import camera

    image = frame = camera.photograph()[: options.sizes[0][0], : options.sizes[0][1]].copy()
    ours = camera.with_cltune(frame, options.trials, device=options.device, db=empty_database())
    camera.compare(ours, frame)
    rows = {}
    for name, stage in ours.items():
        rows[name] = (partial(stage, image), partial(camera.WITH_OPENCV[name], image))
        image = stage(image)
    rows["all"] = (partial(chained, ours, frame), partial(chained, camera.WITH_OPENCV, frame))
    print("| Stage | cltune, ms | OpenCV, ms | Speed | After a pause |\n|---|---|---|---|---|")
    for name, (own, theirs) in rows.items():
        # Each library's idle threads spin for a while, and would slow the other.
        bursts = {"own": partial(burst, own), "theirs": partial(burst, theirs)}
        times = interleaved(bursts, options.rounds, pause=0.01)
        cells = [f"{statistics.median(each) / BURST:.2f}" for each in times.values()]
        cells.append(f"{median_ratio(times['theirs'], times['own']):.2f}×")
        times = interleaved({"own": own, "theirs": theirs}, options.rounds, pause=0.01)
        cells.append(f"{median_ratio(times['theirs'], times['own']):.2f}×")
        print(f"| {name} | {' | '.join(cells)} |")


def share_of_a_copy(function: Any, image: Any, out: Any, nbytes: int, rounds: int) -> float:
    """By the device's events. `nbytes` are read and written in all."""
    queue = function.queue
    kernel = cl.Program(queue.context, COPY.replace("ID", "get_global_id(0)")).build().copy
    groups = max(nbytes // (2 * 16 * 256), 1)
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, groups * 4096) for _ in "ab"]
    ratios = []
    for _ in range(rounds):
        copied = [kernel(queue, (groups * 256,), (256,), *buffers) for _ in range(2)][-1]
        for _ in range(2):
            own = function(image, out=out).events[-1]
        queue.finish()
        copy_ns, own_ns = (each.profile.end - each.profile.start for each in (copied, own))
        ratios.append(copy_ns / own_ns)
    return statistics.median(ratios)


def beside_a_copy(options: argparse.Namespace) -> None:
    print("| Line | Input | Untuned | After a search |\n|---|---|---|---|")
    for name, (line, step, moved) in LINES.items():
        space = tuner.elementwise(line, index="y,x")
        for height, width in options.sizes:
            shape, shares = (height // step, width // step), []
            settings = {"device": options.device, "db": empty_database()}
            for trials in (0, options.trials):
                if trials:
                    tuner.search(space, size=shape, objective="kernel", trials=trials, **settings)
                function = tuner.load(space, **settings)
                pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
                image = pixels if step == 1 else pixels[..., 0].copy()
                image = pyopencl.array.to_device(function.queue, image)
                out = pyopencl.array.empty(function.queue, shape, np.uint8)
                shares.append(
                    share_of_a_copy(function, image, out, out.size * moved, options.rounds)
                )
            print(f"| {name} | {height}×{width} | {shares[0]:.0%} | {shares[1]:.0%} |", flush=True)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--trials", type=int, default=40)
    arguments.add_argument("--rounds", type=int, default=41)
    arguments.add_argument(
        "--sizes", nargs="+", type=lambda text: [*map(int, text.split("x"))], default=[[1080, 1920]]
    )
    options = arguments.parse_args()
    if choose(options.device).kind == "cpu":
        beside_opencv(options)
    else:
        beside_a_copy(options)


if __name__ == "__main__":
    main()
