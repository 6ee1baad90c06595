"""`tuner.load` with an empty database, beside the fastest library, on 30 shapes from a seed.

On a GPU the data is resident, and the peers are PyTorch and CuPy. On a CPU, calls go from host to
host, and the peers are NumPy, OpenCV, and for `gemm` PyTorch if it is installed. All write into an
existing array where they can.
"""

import argparse
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyopencl.array
from common import empty_database, median_ratio

import tuner
from tuner.measure.health import choose

Call = Callable[[], Any]
BURST_SECONDS = 0.005


@dataclass(frozen=True)
class Case:
    space: str
    kind: str
    shapes: list[tuple[int, ...]]
    # The inputs that are passed as transposed views.
    transposed: tuple[int, ...] = ()
    options: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        texts = (
            "×".join(map(str, x)) + "ᵀ" * (i in self.transposed) for i, x in enumerate(self.shapes)
        )
        return f"`{self.space}`, {self.kind}: {', '.join(texts)}"


def draw(seed: int, on_gpu: bool) -> Iterator[Case]:
    """Two shapes for each of 15 classes. A CPU's largest ones are smaller."""
    rng = np.random.default_rng(seed)

    def n(low: int, high: int) -> int:
        """On a log scale. Half of the lengths are round."""
        value = round(math.exp(rng.uniform(math.log(low), math.log(high))))
        return round(value / 32) * 32 if value >= 64 and rng.random() < 0.5 else value

    def gemm(kind: str, m: int, columns: int, k: int, *transposed: int) -> Case:
        a, b = (
            (k, m) if 0 in transposed else (m, k),
            (columns, k) if 1 in transposed else (k, columns),
        )
        return Case("gemm", kind, [a, b], transposed)

    top, long = (4096, 8192) if on_gpu else (2048, 4096)
    for turn in range(2):
        yield gemm("large", n(1024, top), n(1024, top), n(1024, top))
        yield gemm("medium", n(128, 768), n(128, 768), n(128, 768))
        yield Case("gemm", "matrix times vector", [(n(1024, long), k := n(1024, long)), (k,)])
        yield Case("gemm", "vector times matrix", [(k := n(1024, long),), (k, n(1024, long))])
        yield gemm("few rows", n(2, 48), n(1024, long), n(1024, long))
        yield gemm("few columns", n(1024, long), n(2, 48), n(1024, long))
        yield gemm("long k", n(16, 128), n(16, 128), n(2**14, 2**17))
        count, k = n(256, 8192), n(3, 48)
        yield Case("gemm", "stack", [(count, n(3, 48), k), (count, k, n(3, 48))])
        yield gemm("transposed", n(256, top), n(256, top), n(256, top), turn)
        yield Case("add", "flat", [(n(2**19, 2**25),)] * 2)
        if turn:
            yield Case("reduction", "all", [(n(2**19, 2**25),)])
            yield Case("reduction", "columns", [(n(2**15, 2**18), n(3, 100))], (), {"axis": 0})
            yield Case("transpose", "a side of 3", [(n(2**18, 2**23), 3)[:: rng.choice([1, -1])]])
        else:
            yield Case("reduction", "rows", [(n(512, long), n(512, long))], (), {"axis": 1})
            yield Case("reduction", "columns", [(n(512, long), n(512, long))], (), {"axis": 0})
            yield Case("transpose", "square", [(n(512, long), n(512, long))])
        taps = int(rng.choice([5, 7, 9] if turn else [3, 5]))
        yield Case("convolution", "image", [(n(720, 2160), n(1280, 3840)), (taps, taps)])
        yield Case("histogram", "image", [(n(720, long), n(1280, long))])


def array_library(xp: Any, case: Case, inputs: list[Any], out: Any) -> Call | None:
    """NumPy's or CuPy's way."""
    match case.space:
        case "gemm" | "add":
            return partial(xp.matmul if case.space == "gemm" else xp.add, *inputs, out=out)
        case "reduction":
            return partial(inputs[0].sum, out=out, **case.options)
        case "transpose":
            return partial(xp.copyto, out, inputs[0].T)
        case "histogram":
            return partial(xp.bincount, inputs[0].ravel(), minlength=256)
    if xp is np:
        return None
    from cupyx.scipy import ndimage

    return partial(ndimage.correlate, *inputs, out, mode="constant")


def opencv(case: Case, inputs: list[Any], out: Any) -> Call | None:
    import cv2

    a = inputs[0]
    match case.space:
        case "add":
            return partial(cv2.add, *(x[None] for x in inputs), out[None])
        case "reduction" if case.options:
            axis = case.options["axis"]
            return partial(cv2.reduce, a, axis, cv2.REDUCE_SUM, np.expand_dims(out, axis))
        case "reduction":
            return partial(cv2.sumElems, a[None])
        case "transpose":
            return partial(cv2.transpose, a, out)
        case "histogram":
            return partial(cv2.calcHist, [a], [0], None, [256], [0, 256])
        case "convolution":
            return partial(cv2.filter2D, a, -1, inputs[1], out, borderType=cv2.BORDER_CONSTANT)
    return None


def pytorch(case: Case, inputs: list[Any], out: Any) -> Call:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    a, *rest = map(torch.from_dlpack, inputs)
    out = torch.from_dlpack(out if case.space == "gemm" else out.astype("f4"))
    match case.space:
        case "gemm" if a.ndim == 1:
            return partial(torch.matmul, a[None], *rest, out=out[None])
        case "gemm" | "add":
            return partial(torch.matmul if case.space == "gemm" else torch.add, a, *rest, out=out)
        case "reduction":
            return partial(torch.sum, a, case.options.get("axis", 0), out=out)
        case "transpose":
            return partial(out.copy_, a.T)
        case "histogram":
            return partial(torch.bincount, a.ravel(), minlength=256)
    image, weights = a[None, None], rest[0][None, None]
    return partial(torch.nn.functional.conv2d, image, weights, padding=len(rest[0]) // 2)


def expected(case: Case, inputs: list[Any]) -> Any:
    if case.space == "gemm":
        # NumPy has no quick product of float16.
        return np.matmul(*inputs, dtype=np.result_type(inputs[0], "f4"))
    if case.space == "reduction":
        return inputs[0].sum(dtype=float, **case.options)
    return tuner.spaces()[[s.name for s in tuner.spaces()].index(case.space)].reference(*inputs)


def burst_us(call: Call, wait: Call, count: int) -> float:
    """Times a burst of calls. The same burst goes first, so that caches and clocks favour none."""
    for _ in range(count):
        call()
    wait()
    started = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - started) / count * 1e6


def measure(
    case: Case, tuned: tuner.Tuned, on_gpu: bool, rounds: int, dtype: str
) -> dict[str, list[float]]:
    """Returns the microseconds of a call in each round, for cltune and for each peer."""
    rng = np.random.default_rng(0)
    stored = [
        rng.integers(256, size=shape, dtype="u1")
        if case.space == "histogram"
        else rng.random(shape, "f4").astype(dtype)
        for shape in case.shapes
    ]

    def views(place: Callable[[Any], Any]) -> list[Any]:
        return [place(x).T if i in case.transposed else place(x) for i, x in enumerate(stored)]

    inputs = views(partial(pyopencl.array.to_device, tuned.queue) if on_gpu else np.asarray)
    first = tuned(*inputs, **case.options)
    result = np.asarray(first.get() if on_gpu else first)
    tolerance = {"float16": 2e-3, "float32": 2e-4, "float64": 1e-12}[dtype]
    np.testing.assert_allclose(result, expected(case, views(np.asarray)), tolerance)
    own = partial(tuned, *inputs, out=first if on_gpu else result, **case.options)
    if on_gpu:
        import cupy

        theirs, wait = (
            (case, views(cupy.asarray), cupy.asarray(result)),
            cupy.cuda.Device().synchronize,
        )
        peers = {"CuPy": array_library(cupy, *theirs), "PyTorch": pytorch(*theirs)}
    else:
        theirs, wait = (case, inputs, result.copy()), lambda: None
        peers = {"NumPy": array_library(np, *theirs), "OpenCV": opencv(*theirs)}
        if case.space == "gemm" and importlib.util.find_spec("torch"):
            peers["PyTorch"] = pytorch(*theirs)
    calls = {name: (call, wait) for name, call in peers.items() if call}
    calls["cltune"] = (own, tuned.queue.finish)
    counts = {n: math.ceil(BURST_SECONDS * 1e6 / burst_us(*call, 2)) for n, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # OpenBLAS's threads spin for a while after their work, and would slow what follows.
            time.sleep(0.15 * (case.space == "gemm" and not on_gpu))
            times[name].append(burst_us(*call, counts[name]))
    return times


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--seed", type=int, nargs="+", default=[0])
    arguments.add_argument("--rounds", type=int, default=7)
    arguments.add_argument(
        "--dtype", default="float32", help="for gemm alone, also float16 or float64"
    )
    arguments.add_argument("only", nargs="*", help="the shapes whose names hold one of these")
    options = arguments.parse_args()
    device, db = choose(options.device), empty_database()
    on_gpu = device.kind != "cpu"
    # A peer that takes less is timed mostly for its launch, or its call.
    substantial_us = 20 if on_gpu else 500
    loaded = {s.name: tuner.load(s, device=device, db=db) for s in tuner.spaces()}
    for seed in options.seed:
        print(
            f"\nSeed {seed}\n\n| Shape | cltune, µs | Fastest peer, µs | Speed |\n|---|---|---|---|"
        )
        results = []
        for case in sorted(draw(seed, on_gpu), key=lambda case: (case.space, case.kind)):
            if options.only and not any(part in str(case) for part in options.only):
                continue
            times = measure(case, loaded[case.space], on_gpu, options.rounds, options.dtype)
            own = times.pop("cltune")
            peer = min(times, key=lambda name: statistics.median(times[name]))
            ratio, peer_us = median_ratio(times[peer], own), statistics.median(times[peer])
            results.append((ratio, peer_us, case))
            row = f"{case} | {statistics.median(own):,.1f} | {peer} {peer_us:,.1f} | {ratio:.2f}×"
            print(f"| {row} |", flush=True)
        for label, name in (("all spaces", None), ("gemm", "gemm")):
            if ratios := [ratio for ratio, _, case in results if name in (None, case.space)]:
                print(f"Geometric mean over {label}: {statistics.geometric_mean(ratios):.2f}×")
        if long := [(ratio, str(case)) for ratio, us, case in results if us > substantial_us]:
            print(
                "Slowest where the peer takes over {} µs: {:.2f}×, {}".format(
                    substantial_us, *min(long)
                )
            )


if __name__ == "__main__":
    main()
