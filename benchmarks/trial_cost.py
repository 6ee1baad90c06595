"""What a trial costs here, beside another installed version of cltune."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

import tuner

STENCIL = """
__kernel void stencil(__global float *y, __global const float *x, int h, int w)
{
    const int c = get_global_id(0);
    for (int k = 0; k < ROWS; k++) {
        const int r = get_global_id(1) * ROWS + k, i = r * w + c;
        if (r < h && c < w)
            y[i] = (c ? x[i - 1] : 0) + (c + 1 < w ? x[i + 1] : 0) + (r ? x[i - w] : 0)
                + (r + 1 < h ? x[i + w] : 0) - (FLAW ? 4.01f : 4) * x[i];
    }
}
"""


def stencil(side: int, **params: Any) -> tuner.Space:
    """Its values cancel, so the tolerance must be measured."""
    x = np.random.default_rng(0).random((side, side), np.float32)
    return tuner.define(
        source=STENCIL,
        kernel="stencil",
        args=[tuner.Out(x), tuner.In(x), np.int32(side), np.int32(side)],
        params=params,
        global_size=lambda ROWS: (side, -(-side // ROWS)),
        local_size=lambda WG: (WG, 1),
        reference=lambda x: ndimage.laplace(x, mode="constant"),
    )


def search(case: str, options: dict[str, Any]) -> Any:
    """Exhaustive, so that both versions run the same configs."""
    if case == "convolution":
        values = {"group_x": 16, "group_y": "4,16", "tile_x": 1, "tile_y": "1,4", "unroll_x": True}
        values |= {"unroll_y": False, "window": False, "local_tile": "none", "chunks": "1,4"}
        values |= {"weights_in": "global", "read_from": "buffer", "interior": True, "vec": "2,8"}
        return tuner.search("convolution", set=values, memory="copy", **options)
    if case == "half_wrong":
        space = stencil(1024, WG=[16, 64], ROWS=[1, 2, 3, 4, 6, 8, 12, 16], FLAW=[0, 1])
        return tuner.search(space, memory="copy", **options)
    space = stencil(64, WG=[16], ROWS=[1], FLAW=[0], UNUSED=range(300))
    return tuner.search(space, objective="kernel", **options)


CASES = ("convolution", "half_wrong", "tiny_kernel")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the folder that `pip install --target` put that version in")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        with tempfile.TemporaryDirectory() as folder:
            options = {"device": given.device, "db": Path(folder) / "trials.db", "fresh": True}
            result = search(given.case[0], {**options, "sampler": "exhaustive", "trials": 1000})
        print(json.dumps([result.seconds[s] / len(result.trials) for s in ("trials", "total")]))
        return
    own = {**os.environ, "POCL_KERNEL_CACHE": "0", "CUDA_CACHE_DISABLE": "1"}
    other = {**own, "PYTHONPATH": os.pathsep.join([given.other, own.get("PYTHONPATH", "")])}
    for case in given.case or CASES:
        command = [sys.executable, "-P", __file__, "", "--child", "--case", case]
        times: dict[bool, list[list[float]]] = {True: [], False: []}
        for number in range(given.rounds):
            for is_own in (True, False)[:: (-1) ** number]:
                environment = own if is_own else other
                printed = subprocess.check_output(
                    [*command, "--device", given.device], env=environment
                )
                times[is_own].append(json.loads(printed))
        for column, label in enumerate(("the trials alone", "with start-up and run-off")):
            pairs = [(a[column], b[column]) for a, b in zip(times[True], times[False], strict=True)]
            ratios = sorted(a / b for a, b in pairs)
            print(
                f"{case}, {label}: {statistics.median(a for a, _ in pairs) * 1e3:.1f} ms a trial, "
                f"{statistics.median(ratios):.3f} of the other's "
                f"({ratios[0]:.2f} to {ratios[-1]:.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
