"""How much faster plain kernels run after a search with `rewrite=True`.

    python benchmarks/plain_kernels.py [--device gpu] [--time 60] [NAME ...]

The kernels are in benchmarks/plain/, each as a textbook would write it, with a usual local size.
A figure is the kernel's time as written over the winner's, from the rounds of the run-off.
The rewriter was developed on the first group. The second was written once it was finished.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from tuner import In, InOut, Local, Out
from tuner.measure.health import choose
from tuner.trial import describe

FOLDER = Path(__file__).parent / "plain"
rng = np.random.default_rng(0)
i32, f32 = np.int32, np.float32
# The arguments, the grid and the local size. The function is told whether the device is a GPU.
Launch = tuple[list[Any], Any, Any]
DEVELOPED: dict[str, Callable[[bool], Launch]] = {}
HELD_OUT: dict[str, Callable[[bool], Launch]] = {}


def floats(*shape: int) -> Any:
    return rng.random(shape, f32)


def in_group(group: dict[str, Any]) -> Callable[[Callable[[bool], Launch]], None]:
    return lambda function: group.update({function.__name__: function})


@in_group(DEVELOPED)
def matmul(gpu: bool) -> Launch:
    n = 2048 if gpu else 768
    arrays = [In(floats(n, n)), In(floats(n, n)), Out(floats(n, n))]
    return [*arrays, i32(n), i32(n), i32(n)], (n, n), (16, 16)


@in_group(DEVELOPED)
def matmul_in_place(gpu: bool) -> Launch:
    n = 2000 if gpu else 700
    arrays = [In(floats(n, n)), In(floats(n, n)), InOut(floats(n, n))]
    return [*arrays, f32(1.5), f32(0.5), i32(n), i32(n), i32(n)], (n, n), (32, 8)


@in_group(DEVELOPED)
def matmul_by_rows(gpu: bool) -> Launch:
    n = 2048 if gpu else 768
    return [In(floats(n, n)), In(floats(n, n)), Out(floats(n, n)), i32(n)], (n, n), (16, 16)


@in_group(DEVELOPED)
def matmul_tiled(gpu: bool) -> Launch:
    n = 2048 if gpu else 768
    return [In(floats(n, n)), In(floats(n, n)), Out(floats(n, n)), i32(n)], (n, n), (16, 16)


@in_group(DEVELOPED)
def row_sums(gpu: bool) -> Launch:
    n = 8192 if gpu else 2048
    return [In(floats(n, n)), Out(floats(n)), i32(n), i32(n)], n, 64


@in_group(DEVELOPED)
def column_sums(gpu: bool) -> Launch:
    n = 8192 if gpu else 2048
    return [In(floats(n, n)), Out(floats(n)), i32(n), i32(n)], n, 64


@in_group(DEVELOPED)
def matrix_vector(gpu: bool) -> Launch:
    n = 8000 if gpu else 2000
    return [In(floats(n, n)), In(floats(n)), InOut(floats(n)), i32(n), i32(n)], n, 256


@in_group(DEVELOPED)
def jacobi_2d(gpu: bool) -> Launch:
    n = 4096 if gpu else 1536
    return [In(floats(n, n)), InOut(floats(n, n)), i32(n), i32(n)], (n, n), (16, 16)


@in_group(DEVELOPED)
def heat_3d(gpu: bool) -> Launch:
    n = 256 if gpu else 128
    arrays = [In(floats(n, n, n)), Out(floats(n, n, n))]
    return [*arrays, f32(0.1), i32(n), i32(n), i32(n)], (n, n, n), (8, 8, 4)


@in_group(DEVELOPED)
def nbody(gpu: bool) -> Launch:
    n = 32768 if gpu else 4096
    return [In(floats(n, 4)), Out(floats(n, 4)), i32(n), f32(0.01)], n, 64


@in_group(DEVELOPED)
def kmeans(gpu: bool) -> Launch:
    n, features, clusters = 2**20 if gpu else 2**16, 16, 32
    # Whole numbers make the distances exact, so that rounding cannot flip a near tie.
    points, centres = np.floor(64 * floats(features, n)), np.floor(64 * floats(clusters, features))
    arrays = [In(points), In(centres), Out(np.zeros(n, i32))]
    return [*arrays, i32(n), i32(clusters), i32(features)], n, 256


@in_group(DEVELOPED)
def sparse_product(gpu: bool) -> Launch:
    n = 2**18 if gpu else 2**15
    starts = np.r_[0, rng.integers(16, 112, n).cumsum()].astype(i32)
    rows = np.repeat(np.arange(n), np.diff(starts))
    columns = ((rows + rng.integers(-2000, 2000, rows.size)) % n).astype(i32)
    arrays = [In(starts), In(columns), In(floats(rows.size)), In(floats(n)), Out(floats(n))]
    return [*arrays, i32(n)], n, 128


@in_group(DEVELOPED)
def mandelbrot(gpu: bool) -> Launch:
    width, height = (3840, 2160) if gpu else (960, 540)
    counts = Out(np.zeros((height, width), i32))
    return [counts, i32(width), i32(height), i32(256)], (width, height), (16, 16)


@in_group(DEVELOPED)
def convolve(gpu: bool) -> Launch:
    width, height = (3840, 2160) if gpu else (1280, 720)
    arrays = [In(floats(height, width)), In(floats(7, 7)), Out(floats(height, width))]
    return [*arrays, i32(width), i32(height), i32(3)], (width, height), (16, 16)


@in_group(DEVELOPED)
def sobel(gpu: bool) -> Launch:
    width, height = (3840, 2160) if gpu else (1920, 1080)
    image = rng.integers(0, 256, (height, width), np.uint8)
    return [In(image), Out(image), i32(width), i32(height)], (width, height), (16, 16)


@in_group(DEVELOPED)
def group_sums(gpu: bool) -> Launch:
    n = 2**24 if gpu else 2**21
    return [In(floats(n)), Out(floats(n // 256)), Local(4 * 256), i32(n)], n, 256


@in_group(HELD_OUT)
def distances(gpu: bool) -> Launch:
    n, features = (4000 if gpu else 1000), 128
    arrays = [In(floats(n, features)), In(floats(n, features)), Out(floats(n, n))]
    return [*arrays, np.uint32(n), np.uint32(features)], (n, n), (16, 16)


@in_group(HELD_OUT)
def softmax(gpu: bool) -> Launch:
    rows, cols = (8192, 4000) if gpu else (2048, 1000)
    return [In(floats(rows, cols)), Out(floats(rows, cols)), i32(rows), i32(cols)], rows, 64


@in_group(HELD_OUT)
def black_scholes(gpu: bool) -> Launch:
    n = 16_000_000 if gpu else 1_000_000
    arrays = [In(5 + 25 * floats(n)), In(1 + 99 * floats(n)), In(0.25 + 10 * floats(n))]
    return [*arrays, Out(floats(n)), f32(0.02), f32(0.3), i32(n)], n, 256


@in_group(HELD_OUT)
def wave_2d(gpu: bool) -> Launch:
    n = 4000 if gpu else 1200
    arrays = [In(floats(n, n)), InOut(floats(n, n)), In(floats(n, n))]
    return [*arrays, i32(n), i32(n)], (n, n), (16, 16)


@in_group(HELD_OUT)
def dilate(gpu: bool) -> Launch:
    width, height = (3840, 2160) if gpu else (1920, 1080)
    image = rng.integers(0, 256, (height, width), np.uint8)
    return [In(image), Out(image), i32(width), i32(height)], (width, height), (16, 16)


@in_group(HELD_OUT)
def transpose_tiled(gpu: bool) -> Launch:
    width, height = (6000, 4000) if gpu else (2000, 1500)
    arrays = [In(floats(height, width)), Out(floats(width, height))]
    return [*arrays, i32(width), i32(height)], (width, height), (16, 16)


@in_group(HELD_OUT)
def fir_filter(gpu: bool) -> Launch:
    n, taps = 8_000_000 if gpu else 500_000, 63
    return [In(floats(n + taps - 1)), In(floats(taps)), Out(floats(n)), i32(n), i32(taps)], n, 128


@in_group(HELD_OUT)
def column_variances(gpu: bool) -> Launch:
    rows, cols = (20_000, 2000) if gpu else (4000, 1000)
    return [In(floats(rows, cols)), Out(floats(cols)), i32(rows), i32(cols)], cols, 64


def space_of(name: str, gpu: bool) -> tuner.Space:
    args, grid, group = {**DEVELOPED, **HELD_OUT}[name](gpu)
    source = FOLDER / ("developed.cl" if name in DEVELOPED else "held_out.cl")
    return tuner.define(source=source, kernel=name, args=args, global_size=grid, local_size=group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*DEVELOPED, *HELD_OUT])
    parser.add_argument("--device")
    parser.add_argument("--time", type=float, default=60)
    parser.add_argument("--verbose", action="store_true")
    arguments = parser.parse_args()
    device, gains = choose(arguments.device), {}
    print(device)
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            result = tuner.search(
                space_of(name, device.kind != "cpu"),
                device=device,
                objective="kernel",
                time=arguments.time,
                db=Path(folder) / "results.db",
                progress=False,
            )
        best, defaults = result.best, result.space.defaults
        gains[name] = result.baseline.ms() / best.ms()
        changed = {key: value for key, value in best.config.items() if value != defaults[key]}
        print(
            f"{name:16} {gains[name]:6.2f}x {result.baseline.ms():9.3f} -> {best.ms():8.3f} ms"
            f"  {result.seconds['total']:.0f} s {result.counts}  {describe(changed)}",
            flush=True,
        )
        if arguments.verbose:
            print(result)
    for label, group in (("developed on", DEVELOPED), ("held out", HELD_OUT), ("all", gains)):
        if own := [gain for name, gain in gains.items() if name in group]:
            print(f"{label}: {statistics.geometric_mean(own):.2f}x over {len(own)} kernels")


if __name__ == "__main__":
    main()
