"""Whole calls from host to host: beside the bus, on the fastest device, and shared between two."""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from c_header import numbers, program
from common import empty_database, interleaved, median_ratio, retime

import tuner
from tuner import host
from tuner.measure.health import choose
from tuner.opencl.direct import page_locked
from tuner.trial import kernel_part

FRAMES = 30
RNG = np.random.default_rng(0)


def drawn(shape: tuple[int, ...], dtype: str = "float32", empty: Any = np.empty) -> np.ndarray:
    array = empty(shape, dtype)
    array[...] = RNG.random(shape, np.float32) * (255 if dtype == "uint8" else 1)
    return array


def in_turn(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """The order changes each round, because a call is slower after one on another device."""
    orders = (random.Random(seed).sample([*calls], len(calls)) for seed in range(rounds))
    each = [interleaved({name: calls[name] for name in order}, 1) for order in orders]
    return {name: [times[name][0] for times in each] for name in calls}


def both_ways(queue: cl.CommandQueue, shape: tuple[int, ...]) -> Callable[[], None]:
    """One frame up and one down at the same time, between page-locked memory and the device."""
    up, down = (cl.CommandQueue(queue.context) for _ in range(2))
    source, target = (page_locked(queue, shape, np.dtype("float32")) for _ in range(2))
    source[...] = 1
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, source.nbytes) for _ in range(2)]

    def cross() -> None:
        events = [cl.enqueue_copy(up, buffers[0], source, is_blocking=False)]
        up.flush()
        events.append(cl.enqueue_copy(down, target, buffers[1], is_blocking=False))
        cl.wait_for_events(events)

    return cross


def through(stream: tuner.Stream) -> None:
    """The host does no work of its own."""
    for number in range(FRAMES + stream.depth - 1):
        if number < FRAMES:
            with stream.write():
                pass
        if number >= stream.depth - 1:
            with stream.read():
                pass


def bus(options: argparse.Namespace) -> None:
    request = {"device": options.first, "db": empty_database()}
    search = {"size": options.size, "memory": options.memory, "time": options.time, **request}
    result = tuner.search("convolution", **search)
    print(result, end="\n\n", flush=True)
    print(tuner.search("convolution", objective="stream", **search), end="\n\n", flush=True)
    *lengths, taps = result.size.dims.values()
    shape, convolve = tuple(lengths), tuner.load("convolution", **request)
    weights, plain, plain_out = drawn((taps, taps)), drawn(shape), drawn(shape)
    frame, out = drawn(shape, empty=convolve.empty), drawn(shape, empty=convolve.empty)
    plain[...] = frame
    assert np.allclose(convolve(frame, weights, out=out), convolve(plain, weights))

    def mapped(image: np.ndarray) -> None:
        deque(convolve.map(itertools.repeat(image, FRAMES), weights), maxlen=0)

    calls = {
        "The bytes, both ways at once": both_ways(convolve.queue, shape),
        "Arrays from `empty`, with `out=`": lambda: convolve(frame, weights, out=out),
        "An array from `empty`, and a new result": lambda: convolve(frame, weights),
        "An ordinary array, and a new result": lambda: convolve(plain, weights),
        "Ordinary arrays, with `out=`": lambda: convolve(plain, weights, out=plain_out),
    }
    streams = [convolve.stream(shape, weights=weights, depth=depth) for depth in (1, 2, 3)]
    frames = {f"A stream's frame, `depth={x.depth}`": partial(through, x) for x in streams}
    frames["A frame of `map`, from `empty`"] = partial(mapped, frame)
    frames["A frame of `map`, ordinary"] = partial(mapped, plain)
    times = in_turn({**calls, **frames}, options.rounds)
    times |= {name: [ms / FRAMES for ms in times[name]] for name in frames}
    print_over_the_bus(times)

    source = plain.copy()
    for label, rewrites, own_out in [
        ("new inputs and `out=`, as in a search", True, plain_out),
        ("the same inputs and `out=`", False, plain_out),
        ("the same inputs and a new result", False, None),
    ]:
        own = []
        for _ in range(3 * options.rounds):
            if rewrites:
                host.copy(plain, source)
            started = time.perf_counter()
            convolve(plain, weights, out=own_out)
            own.append((time.perf_counter() - started) * 1e3)
        ms = statistics.median(own)
        print(f"load in a loop, {label}: {ms:.2f} ms, {ms / result.best.ms():.2f} of the search's")


def untuned(options: argparse.Namespace) -> None:
    """A call with an empty database, beside the bus and beside an exported header's call."""
    request = {"device": choose(options.first), "db": empty_database()}
    height, width, taps = map(int, options.size.split("x"))
    shape, convolve = (height, width), tuner.load("convolution", **request)
    weights, plain, plain_out = drawn((taps, taps)), drawn(shape), drawn(shape)
    frame, out = drawn(shape, empty=convolve.empty), drawn(shape, empty=convolve.empty)
    plain[...] = frame
    calls = {
        "The bytes, both ways at once": both_ways(convolve.queue, shape),
        "Python, direct arrays": lambda: convolve(frame, weights, out=out),
        "Python, an ordinary array and a new result": lambda: convolve(plain, weights),
        "Python, ordinary arrays": lambda: convolve(plain, weights, out=plain_out),
    }
    times: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tuner.export("convolution", size=options.size, out=folder / "convolution.h", **request)
        with program("frame", folder, request["device"], [height, width, taps]) as in_c:
            for _ in range(options.rounds):
                for name, (ms,) in interleaved(calls, 1).items():
                    times[name].append(ms)
                # The copying threads get faster over the first calls of a loop.
                in_a_loop = interleaved({"ms": calls["Python, ordinary arrays"]}, 8)["ms"]
                times["The same in a loop of 16 calls"].append(statistics.median(in_a_loop))
                for kind, name in enumerate(("C, ordinary arrays", "C, direct arrays")):
                    # As in Python, each timed call follows one of its own kind.
                    numbers(in_c, str(kind))
                    times[name] += numbers(in_c, str(kind))
    np.testing.assert_allclose(plain_out, out, 1e-6)
    print_over_the_bus(times)
    ratio = median_ratio(times["Python, direct arrays"], times["C, direct arrays"])
    print(f"On direct arrays, Python takes {ratio:.2f} of C's time.\n{convolve.found.config}")


def print_over_the_bus(times: dict[str, list[float]]) -> None:
    """The first entry is the bus's."""
    print("| Call | ms | Over the bus's time |\n|---|---|---|")
    for name, own in times.items():
        ratio = median_ratio(own, next(iter(times.values())))
        print(f"| {name} | {statistics.median(own):.2f} | {ratio:.2f} |")


def kernel(options: argparse.Namespace) -> None:
    """A `call` winner's kernel beside the best of its own trials and of a `kernel` search."""
    request = {"device": options.first, "time": options.time, "memory": options.memory}
    for space in options.only or ["transpose"]:
        best = tuner.search(space, objective="kernel", db=empty_database(), **request)
        for fresh in (True, False):
            result = tuner.search(space, db=empty_database(), fresh=fresh, **request)
            own = min(result.trials, key=lambda trial: trial.ms("kernel_ms"))
            configs = [kernel_part(trial.config) for trial in (result.best, own, best.best)]
            times = " ".join(f"{trial.kernel_ms:.4f}" for trial in retime(best, configs, 0.5))
            history = "no history" if fresh else "history"
            print(f"{space}, {history}. Winner, best trial, kernel search, ms: {times}", flush=True)


def beside_each_device(
    options: argparse.Namespace, space: Any, selector: str, works: dict[str, Callable[..., Any]]
) -> None:
    """`works` makes each row's inputs. The result is new in each call."""
    db = empty_database()
    names = (options.first, options.second, selector)
    loaded = {name: tuner.load(space, device=name, db=db) for name in names}
    for (label, make), kind in itertools.product(works.items(), ("ordinary", "`empty`")):
        inputs = make(np.empty if kind == "ordinary" else loaded[selector].empty)
        results = [np.asarray(tuned(*inputs), float) for tuned in loaded.values()]
        assert np.allclose(results[0], results[2], rtol=1e-3, atol=1.01), label
        del results
        times = in_turn({n: partial(x, *inputs) for n, x in loaded.items()}, options.rounds)
        better = min(names[:2], key=lambda name: statistics.median(times[name]))
        tuned, speed = loaded[selector], median_ratio(times[better], times[selector])
        chosen = tuned.found.device.kind if tuned.share is None else f"{tuned.share:.2f}"
        cells = " | ".join(f"{statistics.median(own):.3g}" for own in times.values())
        print(f"| {label} | {kind} | {cells} | {chosen} | {speed:.2f}× |", flush=True)


def image(side: tuple[int, ...], taps: int, empty: Any) -> list[np.ndarray]:
    return [drawn(side, empty=empty), drawn((taps, taps)) / taps**2]


def fastest(options: argparse.Namespace) -> None:
    print(f"| Size | Arrays | {options.first} | {options.second} | fastest | Chose | Speed |")
    works = {f"{n}²": partial(image, (n, n), 7) for n in options.sides}
    beside_each_device(options, "convolution", "fastest", works)


def shared(options: argparse.Namespace) -> None:
    def scaled(*shape: int) -> tuple[int, ...]:
        return tuple(max(int(length * options.scale), 1) for length in shape)

    def two(shape: tuple[int, ...], other: tuple[int, ...], empty: Any) -> list[np.ndarray]:
        return [drawn(shape, empty=empty), drawn(other, empty=empty)]

    frame, square = scaled(2160, 3840), scaled(8192, 8192)
    works: dict[str, dict[str, Callable[..., Any]]] = {
        "convolution": {
            "convolution 256², 7×7": partial(image, scaled(256, 256), 7),
            "convolution 4K, 7×7": partial(image, frame, 7),
            "convolution 4K, 15×15": partial(image, frame, 15),
        },
        "add": {"add 8192²": partial(two, square, square)},
        "reduction": {"reduction 8192²": lambda empty: [drawn(square, empty=empty)]},
        "histogram": {"histogram 8192²": lambda empty: [drawn(square, "uint8", empty)]},
        "separable": {
            "separable 4K RGB bytes, 15 taps": lambda empty: [
                drawn((*frame, 3), "uint8", empty),
                *[drawn((15,)) / 15] * 2,
            ]
        },
        "gemm": {"gemm 2048³": partial(two, scaled(2048, 2048), scaled(2048, 2048))},
    }
    pair = f"{options.first}+{options.second}"
    print(f"| Work | Arrays | {options.first} | {options.second} | {pair} | Share | Speed |")
    for space, own in works.items():
        if not options.only or space in options.only:
            beside_each_device(options, space, pair, own)


def main() -> None:
    parts = {"bus": bus, "untuned": untuned, "kernel": kernel, "fastest": fastest, "shared": shared}
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("parts", nargs="+", choices=parts)
    arguments.add_argument("--first", default="gpu", help="the device of `bus`, and one of two")
    arguments.add_argument("--second", default="cpu")
    arguments.add_argument("--size", default="2160x3840x7", help="for `bus` and `untuned`")
    arguments.add_argument("--memory", help="only these strategies, as in copy,pinned")
    arguments.add_argument("--time", type=float, default=40, help="seconds for each search")
    arguments.add_argument("--sides", type=int, nargs="+", default=[64, 256, 1024, 4096, 8192])
    arguments.add_argument("--scale", type=float, default=1, help="of the sizes of `shared`")
    arguments.add_argument("--only", nargs="+", help="the spaces of `kernel` and `shared`")
    arguments.add_argument("--rounds", type=int, default=21)
    options = arguments.parse_args()
    for part in options.parts:
        parts[part](options)
        print(flush=True)


if __name__ == "__main__":
    main()
