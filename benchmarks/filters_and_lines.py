"""Gaussian blurs, and kernels from one line, each after a search with no history.

On a CPU, calls go from host to host, beside OpenCV, numexpr and pyopencl's own generators. On a GPU
the data is resident, beside torch.compile and CuPy. All are timed in turn, by the wall clock.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl.array
from common import cold_search, empty_database, median_ratio
from pyopencl.elementwise import ElementwiseKernel
from pyopencl.reduction import ReductionKernel

import tuner
from tuner.frontends import catalog
from tuner.measure.health import choose

Call = Callable[[], Any]
Peers = dict[str, Call]


@dataclass(frozen=True)
class Case:
    name: str
    space: tuner.Space | str
    inputs: list[np.ndarray]
    # What a search needs beside the inputs' shapes, and the same for a call.
    choices: dict[str, str] = field(default_factory=dict)


def cases(scale: float, on_gpu: bool) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    photo = rng.integers(256, size=(round(2160 * scale), round(3840 * scale), 3), dtype=np.uint8)
    for taps in (5, 15):
        bell = np.exp(-((np.arange(taps) - taps // 2) ** 2) / (2 * (taps / 5) ** 2))
        bell = (bell / bell.sum()).astype(np.float32)
        yield Case(f"blur {taps}", "separable", [photo, bell, bell], {"border": "mirror"})
    side = round((8192 if on_gpu else 4096) * scale)
    x, y = rng.standard_normal((2, side, side), np.float32)
    yield Case("floats", tuner.elementwise("out = fmax(2 * x + y, 0) * exp(-x)"), [x, y])
    pixels = rng.integers(256, size=(2 * side, side), dtype=np.uint8)
    yield Case("bytes", tuner.elementwise("out = x > 100 ? 255 : 0"), [pixels])
    yield Case("dot", tuner.reduce("x * y"), [x, y])
    five = "out = (u[-1,0] + u[1,0] + u[0,-1] + u[0,1] + u[0,0]) * 0.2"
    yield Case("stencil", tuner.stencil(five, border="nearest"), [x])


def cpu_peers(case: Case, queue: Any, out: np.ndarray) -> Peers:
    """pyopencl's kernels get resident data, which spares them the transfers."""
    import cv2
    import numexpr

    x, y = case.inputs[0], case.inputs[-1]
    if case.space == "separable":
        return {
            "GaussianBlur": partial(cv2.GaussianBlur, x, (len(y), len(y)), len(y) / 5, out),
            "sepFilter2D": partial(cv2.sepFilter2D, x, -1, y, y, out),
        }
    own = [pyopencl.array.to_device(queue, each) for each in (out, *case.inputs)]

    def each_element(arguments: str, line: str) -> Call:
        kernel = ElementwiseKernel(queue.context, arguments, line)
        return lambda: (kernel(*own).wait(), own[0])[1]

    def evaluated(text: str, target: Any, **names: Any) -> Call:
        return partial(numexpr.evaluate, text, names, out=target, casting="unsafe")

    if case.name == "floats":
        line = "out[i] = fmax(2 * x[i] + y[i], 0) * exp(-x[i])"
        return {
            "pyopencl": each_element("float *out, float *x, float *y", line),
            "numexpr": evaluated("maximum(2 * x + y, 0) * exp(-x)", out, x=x, y=y),
        }
    if case.name == "bytes":
        return {
            "pyopencl": each_element(
                "unsigned char *out, unsigned char *x", "out[i] = x[i] > 100 ? 255 : 0"
            ),
            "numexpr": evaluated("where(x > 100, 255, 0)", out, x=x),
        }
    if case.name == "dot":
        kernel = ReductionKernel(
            queue.context, np.float32, "0", "a + b", "x[i] * y[i]", "float *x, float *y"
        )
        return {
            "pyopencl": lambda: kernel(*own[1:]).get(),
            "numexpr": evaluated("sum(x * y)", None, x=x, y=y),
        }
    rows, columns = x.shape
    line = f"""long row = i / {columns}, column = i % {columns};
        out[i] = (u[row ? i - {columns} : i] + u[row < {rows - 1} ? i + {columns} : i]
                  + u[column ? i - 1 : i] + u[column < {columns - 1} ? i + 1 : i] + u[i]) * 0.2f"""
    # numexpr has no borders, so it gets an array that is padded already.
    p = np.pad(x, 1, "edge")
    views = {"n": p[:-2, 1:-1], "s": p[2:, 1:-1], "w": p[1:-1, :-2], "e": p[1:-1, 2:], "u": x}
    return {
        "pyopencl": each_element("float *out, float *u", line),
        "numexpr": evaluated("(n + s + w + e + u) * k", out, **views, k=np.float32(0.2)),
    }


def gpu_peers(case: Case) -> Peers:
    import cupy
    import torch
    from cupyx.scipy import ndimage

    arrays = [cupy.asarray(each) for each in case.inputs]
    x, y, out = arrays[0], arrays[-1], cupy.empty_like(arrays[0])

    def compiled(function: Callable[..., Any]) -> Call:
        return partial(torch.compile(function), *map(torch.from_dlpack, arrays))

    def five(u: Any) -> Any:
        p = torch.nn.functional.pad(u[None], (1, 1, 1, 1), "replicate")[0]
        return (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] + u) * 0.2

    if case.space == "separable":
        halfway = cupy.empty(x.shape, cupy.float32)

        def blur() -> Any:
            ndimage.correlate1d(x, y, 0, halfway, "mirror")
            return ndimage.correlate1d(halfway, y, 1, out, "mirror")

        return {"CuPy": blur}
    if case.name == "floats":
        kernel = cupy.ElementwiseKernel("T x, T y", "T out", "out = fmaxf(2 * x + y, 0) * exp(-x)")
        theirs = compiled(lambda x, y: torch.relu(2 * x + y) * torch.exp(-x))
        return {"torch.compile": theirs, "CuPy": partial(kernel, x, y, out)}
    if case.name == "bytes":
        kernel = cupy.ElementwiseKernel("T x", "T out", "out = x > 100 ? 255 : 0")
        theirs = compiled(lambda x: torch.where(x > 100, 255, 0).to(torch.uint8))
        return {"torch.compile": theirs, "CuPy": partial(kernel, x, out)}
    if case.name == "dot":
        return {
            "torch.compile": compiled(lambda x, y: (x * y).sum()),
            "CuPy": partial(cupy.dot, x.ravel(), y.ravel()),
        }
    weights = cupy.asarray([[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]], cupy.float32)
    return {
        "torch.compile": compiled(five),
        "CuPy": partial(ndimage.correlate, x, weights, out, "nearest"),
    }


def on_host(result: Any) -> np.ndarray:
    return np.asarray(
        result.cpu() if hasattr(result, "cpu") else getattr(result, "get", lambda: result)()
    )


def row(case: Case, options: argparse.Namespace, on_gpu: bool) -> str:
    space = catalog.resolve(case.space)
    inputs = {buffer.name: x for buffer, x in zip(space.inputs, case.inputs, strict=True)}
    options.size, objective = case.choices, "kernel" if on_gpu else "call"
    result = cold_search(options, space, inputs=inputs, objective=objective, db=options.db)
    tuned = tuner.load(space, device=result.device, db=result.db, exact=True)
    place = partial(pyopencl.array.to_device, tuned.queue) if on_gpu else np.asarray
    arrays = [*map(place, case.inputs)]
    expected = on_host(tuned(*arrays, **case.choices))
    peers = gpu_peers(case) if on_gpu else cpu_peers(case, tuned.queue, np.empty_like(expected))
    for call in peers.values():
        # A byte may be rounded otherwise. A library's running sum is far less accurate.
        rtol, atol = (
            (1e-4, 1 if expected.dtype.kind == "u" else 1e-5) if expected.ndim else (0.05, 1)
        )
        np.testing.assert_allclose(on_host(call()).astype(float), expected, rtol, atol)
    calls = {
        "cltune": partial(tuned, *arrays, out=place(np.empty_like(expected)), **case.choices),
        **peers,
    }
    waits: list[Call] = [tuned.queue.finish]
    if on_gpu:
        import cupy

        source = cupy.random.random(2**26, cupy.float32)
        calls["copy"] = partial(cupy.copyto, cupy.empty_like(source), source)
        waits.append(cupy.cuda.Device().synchronize)

    def ms(call: Call, count: int) -> float:
        started = time.perf_counter()
        for each in [*[call] * count, *waits]:
            each()
        return (time.perf_counter() - started) * 1e3 / count

    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(options.rounds):
        for name, call in calls.items():
            ms(call, 1)
            times[name].append(ms(call, 100 if on_gpu else 1))
    own = times["cltune"]
    cells = [
        f"{name} {statistics.median(times[name]):#.3g} ms, {median_ratio(times[name], own):.2f}×"
        for name in peers
    ]
    if on_gpu:
        share = median_ratio(times["copy"], own) * result.traffic / (2 * source.nbytes)
        rate = 2 * source.nbytes / statistics.median(times["copy"]) / 1e6
        cells.append(f"{share:.0%} of a copy's {rate:,.0f} GB/s")
    return f"| {case.name} | {statistics.median(own):#.3g} ms | {' | '.join(cells)} |"


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--trials", type=int, default=100)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--rounds", type=int, default=15)
    arguments.add_argument("--scale", type=float, default=1, help="multiplies each side")
    arguments.add_argument("--db", type=Path, default=empty_database())
    arguments.add_argument("only", nargs="*", help="the rows whose names hold one of these")
    options = arguments.parse_args()
    on_gpu, rows = choose(options.device).kind != "cpu", []
    for case in cases(options.scale, on_gpu):
        if not options.only or any(part in case.name for part in options.only):
            rows.append(row(case, options, on_gpu))
            print(rows[-1], end="\n\n", flush=True)
    print("Each peer's time, and cltune's speed over it:", *rows, sep="\n")


if __name__ == "__main__":
    main()
