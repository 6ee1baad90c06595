"""Runs every benchmark once at a toy size, to show that it works. No speed is checked."""

import ctypes.util
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys

import pytest
from counters import counting, zone
from support import ROOT

# The arguments, and a part of what the benchmark must print.
RUNS = {
    "c_header": (
        "strategies clblast --size 300x400x3 --memory copy --rounds 1 --only stack",
        "Geometric mean",
    ),
    "cluster": ("toy-A.csv --workers 1 --trials 8 --delay 0.01 --seeds 1", "trials a second"),
    "convolution": ("--size 64x64x3 --trials 2 --reloads 1", "loaded"),
    "early_stop": ("toy-A.csv --trials 20 --seeds 1", "of the speed"),
    "energy": ("--size 64x64x3 --time 3 --repeats 1 --seconds 0.1", "In a new process"),
    "false_alarms": ("--runs 1 --trials 1 --slowdowns", "false alarms in 1"),
    "filter_sizes": ("--frame 64 64 9", "| 9 |"),
    "filters_and_lines": ("--scale 0.02 --trials 1 --rounds 1", "| stencil |"),
    "importing": ("100", "imported"),
    "latency": ("lookups calls launches first --scale 0.02", "In a later process"),
    "pipeline": ("--sizes 64x96 --trials 1 --rounds 1", "| all |"),
    "launches": ("macros --size 128 --trials 2 --seeds 1", "by total, seed 0: median"),
    "plain_kernels": ("group_sums --time 3", "over 1 kernels"),
    "probe_beside_clpeak": ("--rounds 1 --quick", "clpeak"),
    "proposal_cost": ("--trials 12", "ask and tell"),
    "reader": (".", "'kernels read': 1"),
    "report": ("--searches 3 --trials 20 --rounds 1", "opens in"),
    "rewriter": (".", "'variants built'"),
    "search_quality": (". --seeds 2 --methods model eight genetic_algorithm complete", "toy-B"),
    "shapes": ("--rounds 1 -- stack add histogram", "Geometric mean over gemm"),
    "short_search": ("--size 64 64 --trials 2 --rounds 1", "| 2 trials |"),
    "speed_table": ("add histogram --size 64x64 --trials 2", "| NumPy"),
    "throughput": ("--size 64x64x3 --trials 4 --seed 1", "Kernel Tuner:"),
    "together": ("--size 64x64x3 --trials 2", "Over their median"),
    "trial_cost": (". --rounds 1 --case tiny_kernel", "of the other's"),
    "untuned": ("64x64x3", "speed of the baseline"),
    "verdicts": ("--families 1", "wrong kernels: 0 misses"),
    "whole_call": (
        "bus untuned fastest shared --first 0 --second 1 --size 64x64x3 --time 1 --sides 64 "
        "--scale 0.01 --only add --rounds 1",
        "| add 8192",
    ),
    "whole_programs": ("pyopencl --time 6", "output: same bits"),
}
HELPERS = {"common", "kernel_tuner_replay"}


def test_every_benchmark_is_listed():
    assert {path.stem for path in (ROOT / "benchmarks").glob("*.py")} == {*RUNS, *HELPERS}


@pytest.mark.soak
@pytest.mark.parametrize("name", RUNS)
def test_a_benchmark_runs(name, tmp_path):
    if not (
        shutil.which("clpeak")
        and all(map(importlib.util.find_spec, ["kernel_tuner", "cv2", "numexpr"]))
    ):
        pytest.skip('The benchmarks need clpeak, and `pip install ".[bench]"`')
    if name == "c_header" and not ctypes.util.find_library("clblast"):
        pytest.skip("It needs CLBlast")
    for device, best in (("A", 2), ("B", 3)):
        rows = itertools.product(range(5), range(5))
        lines = (f"{x},{y},{1 + abs(x - best) + y}\n" for x, y in rows)
        (tmp_path / f"toy-{device}.csv").write_text("".join(["x,y,time_ms\n", *lines]))
    (kernels := tmp_path / "usr/share/darktable/kernels").mkdir(parents=True)
    (kernels / "one.cl").write_text("kernel void one(global int *x) { *x = 1; }")
    arguments, expected = RUNS[name]
    command = [sys.executable, ROOT / "benchmarks" / f"{name}.py", *arguments.split()]
    env = {**os.environ, **({"POCL_DEVICES": "pthread basic"} if name == "whole_call" else {})}
    env["CLTUNE_SYSFS"] = str(tmp_path)
    with counting({zone(tmp_path, "intel-rapl:0", "package-0"): 40} if name == "energy" else {}):
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
        )
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
