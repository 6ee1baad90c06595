"""Experiments inside the compute units: arithmetic, local memory and atomics."""

from typing import Any

import numpy as np

from tuner.opencl.program import Program
from tuner.probe.rig import Rig, contents, insist, per_second

_CHAINS, _STEPS = 12, 16
_FUNCTIONS, _QUICK_FUNCTIONS = ("sin", "exp", "sqrt"), ("sin",)
_LOCAL_READS = 32
_LINE_WORDS = 32


def arithmetic(rig: Rig, dtype_name: str) -> dict[str, Any]:
    """GFLOP/s of multiply-add, and billions of values a second of each function."""
    dtype = np.dtype(dtype_name)
    lanes = min(16, max(1, rig.device.vector_width * 4 // dtype.itemsize))
    plain = _QUICK_FUNCTIONS if rig.quick else _FUNCTIONS
    # OpenCL has the `native_` functions for float32 alone.
    names = [*plain, *(f"native_{name}" for name in plain if dtype == np.float32)]
    program = rig.program(
        "arithmetic", dtype=dtype, lanes=lanes, chains=_CHAINS, steps=_STEPS, functions=names
    )
    out, one = rig.memory(rig.grid * lanes, dtype), dtype.type(1)
    starts = (np.arange(rig.grid)[:, None] % 64 + np.arange(lanes)).ravel()

    def timed(kernel: str, constants: list[Any], least: int, most: int) -> tuple[int, float]:
        return rig.calibrated(
            lambda rounds: rig.launch(
                program, kernel, [out, *constants, rounds], rig.grid, rig.group
            ),
            least,
            most,
        )

    # With more rounds, float32 could no longer count them.
    rounds, ms = timed("multiply_add", [one, one], 4, 2**16)
    counted = _CHAINS * (starts + rounds * _STEPS) + sum(range(_CHAINS))
    insist(np.array_equal(contents(out), counted), "multiply_add")
    figures = {"multiply_add_gflops": per_second(2 * starts.size * rounds * _STEPS * _CHAINS, ms)}

    def rate(name: str) -> float:
        step = 1 / 34
        rounds, ms = timed(f"sum_{name}", [dtype.type(step)], 64, 2**18)
        arguments = 0.5 + (np.arange(64 + lanes)[:, None] / 4 + np.arange(64)) * step
        sums = getattr(np, name.removeprefix("native_"))(arguments).sum(axis=1) * (rounds // 64)
        # A vendor chooses the accuracy of the `native_` functions.
        insist(np.allclose(contents(out), sums[starts], 1e-2), name)
        return per_second(starts.size * rounds, ms)

    rates = {name: rate(name) for name in names}
    return {**figures, **{n: {"full": rates[n], "native": rates.get(f"native_{n}")} for n in plain}}


def _program(rig: Rig) -> tuple[Program, int]:
    lanes = min(16, max(4, rig.device.vector_width))
    return rig.program("shared_units", group=rig.group, lanes=lanes, reads=_LOCAL_READS), lanes


def local_memory(rig: Rig) -> dict[str, float]:
    (program, lanes), sums = _program(rig), rig.memory(rig.grid)
    rounds, ms = rig.calibrated(
        lambda rounds: rig.launch(program, "read_local", [sums, 1, rounds], rig.grid, rig.group),
        4,
        2**20,
    )
    # Every two rounds read a stretch of the tile once, and the tile counts up from 1.
    stretch = (np.arange(rig.grid)[:, None] % rig.group + np.arange(2 * _LOCAL_READS) + 1).sum(
        axis=1
    )
    insist(np.array_equal(contents(sums), stretch * lanes * (rounds // 2) % 2**32), "read_local")
    return {"read_gbs": per_second(rig.grid * rounds * _LOCAL_READS * lanes * 4, ms)}


def atomics(rig: Rig) -> dict[str, dict[str, float]]:
    """Billions of additions a second: all to one counter, or each work-item to its own."""
    program = _program(rig)[0]
    pitch = 1 if rig.group > 1 else _LINE_WORDS
    counters, zeros = rig.memory(rig.grid * pitch), np.zeros(rig.grid * pitch, np.uint32)

    def rate(kernel: str, mask: int) -> float:
        def run(rounds: int) -> float:
            counters.upload(zeros)
            return rig.launch(program, kernel, [counters, pitch, mask, rounds], rig.grid, rig.group)

        rounds, ms = rig.calibrated(run, 2, 2**20)
        total = int(contents(counters).sum(dtype=np.uint64))
        insist((total - rig.grid * rounds * 3 // 2) % 2**32 == 0, kernel)
        return per_second(rig.grid * rounds, ms)

    masks = {"contended": 0, "spread": 2**32 - 1}
    return {
        place: {name: rate(f"{place}_atomics", mask) for name, mask in masks.items()}
        for place in ("global", "local")
    }
