"""Compiles exported headers as C and as C++, and runs them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from headers import compiled, run_headers
from operations import SPACES, is_right, problem_of, random_inputs
from support import ROOT, cltune, cltune_json, doubling, soak_except, store

import tuner
from tuner.codegen.plan_text import as_header
from tuner.runtime.query import Found, Query

CASES = {
    "add": ("600x450", "float64", {"vec": 4, "items": 2}),
    "convolution": ("400x404x5", "float32", {"vec": 4, "unroll_x": True, "window": True}),
    "gemm": ("70x50x33", "float32", {"vec": 4, "tile_m": 4, "pack_a": True, "pack_b": True}),
    "histogram": ("1100x1001", "uint8", {"vec": 16, "counters": "private", "group": 1}),
    "reduction": ("700x401", "float32", {"vec": 4, "second_stage": "last_group"}),
    "separable": ("400x404x5", "float32", {"vec": 4, "family": "local", "tile_y": 2}),
    "transpose": ("70x52", "float32", {"vec": 4, "group_x": 4, "group_y": 4}),
}


def check_headers(folder, language, name, problem, prefixes):
    rng = np.random.default_rng(0)
    rounds = [random_inputs(problem.buffers, rng) for _ in range(2)]
    for (prefix, turn), out in run_headers(folder, language, problem, prefixes, rounds).items():
        assert is_right(name, out, *rounds[turn].values()), (prefix, turn)


@pytest.mark.parametrize("name", soak_except(SPACES, "reduction", "gemm"))
@pytest.mark.soak
def test_each_space_with_each_strategy(device, strategies, tmp_path, name):
    size, dtype, config = CASES[name]
    problem = problem_of(name, device, size, dtype)
    prefixes = []
    for strategy in strategies:
        for chunks in [1, 4] if problem.space.split else [1]:
            prefix = f"{strategy}_{chunks}"
            host = {"memory_in": strategy, "memory_out": strategy}
            host |= {"chunks": chunks} if problem.space.split else {}
            db = tmp_path / f"{prefix}.db"
            store(db, name, device, size, ({**config, **host}, 1.0), dtype=problem.size.dtype)
            request = {"device": device, "size": size, "name": prefix, "exact": True, "db": db}
            found = tuner.export(name, out=tmp_path / f"{prefix}.h", **request).found
            assert found.config.items() >= host.items()
            prefixes.append(prefix)
    for language in ["c", "c++", *(["asan"] if name == "add" and device.kind == "cpu" else [])]:
        check_headers(tmp_path, language, name, problem, prefixes)


def test_images_and_the_strategies_that_pocl_does_not_offer(device, strategies, tmp_path):
    problem = problem_of("convolution", device, "801x700x3", "uint8")
    config = {**problem.baseline, "read_from": "image", "local_tile": "plain", "chunks": 4}
    # PoCL takes any host pointer and AMD's flag, though it does not say so.
    hidden = ["svm_system", "persistent"] if "Portable" in device.driver else []
    for strategy in [*strategies, *hidden]:
        query = Query(problem.space, problem.size, device, None)
        chosen = {**config, "memory_in": strategy, "memory_out": strategy}
        found = Found(chosen, "default", device, problem.size, "call")
        assert len(query.plan(found).overlap.chunks) == 4
        before, after = as_header(query, found, strategy).split("lookup->device.capacity[wanted]")
        (tmp_path / f"{strategy}.h").write_text(f"{before}LLONG_MAX{after}")
    check_headers(tmp_path, "c++", "convolution", problem, [*strategies, *hidden])


AWKWARD = r"""
// "quotes", a back\slash, a trigraph ??/ here, */ ${braces} 100% größer
__kernel void twice(__global float *y, float factor, float never, long n, __local float *room)
{
    room[get_local_id(0)] = factor;
    if (get_global_id(0) < n && never > 0)
        y[get_global_id(0)] *= room[get_local_id(0)] * SIGN;
}
"""
# A line that is longer than MSVC allows a string to be.
AWKWARD += "// " + "ß?" * 9000 + "\n"


@pytest.mark.parametrize("language", ["c", "c++"])
def test_a_users_text_stays_text(device, db, tmp_path, language):
    y = np.arange(1000, dtype=np.float32)
    scalars = [np.float32(0.1), np.float32("inf"), np.int64(1000)]
    space = tuner.define(
        **doubling(
            name="2 */ odd é\\",
            source=AWKWARD,
            args=[tuner.InOut(y), *scalars, tuner.Local(256)],
            params={"WG": [16], "SIGN": ["(1 /* ??/ */)"]},
            reference=lambda y: 0.1 * y,
        )
    )
    store(db, space, device, None, ({}, 1.0))
    tuner.export(space, device=device, out=tmp_path / "kernel_2_odd.h")
    # MSVC reads a file in the user's code page.
    assert (tmp_path / "kernel_2_odd.h").read_bytes().isascii()
    problem = problem_of(space, device, None)
    (out,) = run_headers(tmp_path, language, problem, ["kernel_2_odd"], [{"arg0": y}]).values()
    np.testing.assert_array_equal(out, y * np.float32(0.1))


def test_the_kernel_and_the_plan(device, db, tmp_path):
    size, _, config = CASES["gemm"]
    store(db, "gemm", device, size, (config, 1.0))
    request = ["export", "--device", device.index, "--space", "gemm", "--format"]
    plan = json.loads(cltune(*request, "json").stdout)
    assert [launch["kernel"] for launch in plan["launches"]] == ["pack_a", "pack_b", "gemm"]
    assert plan["launches"][2]["args"][:5:4] == [
        {"buffer": "packed_a"},
        {"dtype": "int32", "value": 70},
    ]
    assert cltune_json(*request, "cl", "--out", tmp_path / "gemm.cl")["match"] == "exact"
    kernel = (tmp_path / "gemm.cl").read_text()
    assert kernel.endswith(plan["source"])
    assert (
        "// Launch gemm(packed_a, packed_b, out, out, 70, 50, 33, 33, 1, 1, 1) with global size"
        in kernel
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "pdf"}, "Choose from c, cl, json, results"),
        ({"name": "my kernel"}, "Try 'my_kernel'"),
        ({"out": "cltune.db"}, "is the database"),
        ({"out": "no/such/folder.h"}, "Cannot write"),
        ({"space": None}, "needs a space"),
    ],
)
def test_a_wrong_request_is_named(device, db, monkeypatch, options, message):
    monkeypatch.chdir(db.parent)
    store(db, "add", device, "8x8", ({}, 1.0))
    with pytest.raises(tuner.RequestError, match=message):
        tuner.export(**{"space": "add", "device": device, **options})


@pytest.mark.soak
def test_the_examples_filter_the_same_frames(device, db, tmp_path):
    config = {"vec": 4, "memory_in": "use_host", "memory_out": "use_host"}
    store(db, "convolution", device, "48x64x5", (config, 1.0), dtype="uint8")
    tuner.export("convolution", device=device, out=tmp_path / "convolution.h")
    frames = np.random.default_rng(0).integers(256, size=(3, 48, 64), dtype=np.uint8)
    weights = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]).astype(np.float32) / 256
    in_c = [compiled(tmp_path, "c", (ROOT / "examples" / "frames.c").read_text())]
    for command in (in_c, [sys.executable, ROOT / "examples" / "frames.py", "48x64"]):
        done = subprocess.run(command, input=frames.tobytes(), capture_output=True, check=True)
        blurred = np.frombuffer(done.stdout, np.uint8).reshape(frames.shape)
        assert all(
            is_right("convolution", *pair, weights) for pair in zip(blurred, frames, strict=True)
        )


def test_too_many_dimensions_are_refused_also_at_one_size(device):
    arrays = [tuner.In(np.ones((2, 2, 2), "f4")) for _ in range(11)]
    pointers = "".join(f", global float *x{number}" for number in range(11))
    space = tuner.define(
        source=f"kernel void wide(global float *y{pointers}) {{ y[0] = 1; }}",
        kernel="wide",
        args=[tuner.Out(np.ones(1, "f4")), *arrays],
        params={"UNUSED": [1]},
        global_size=1,
    )
    with pytest.raises(tuner.RequestError, match="at most 32 dimensions"):
        tuner.export(space, device=device)
