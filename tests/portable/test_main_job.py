"""What a new user does first. CI also runs this folder on each target of scripts/target."""

import json
import os
import subprocess

import numpy as np
import pytest
from headers import run_headers
from operations import is_right, problem_of, random_inputs
from support import CLTUNE, DOUBLE, TARGET, cltune, cltune_json, doubling, store

import tuner


def test_search_load_and_export(device, tmp_path):
    request = ["--device", device.index, "--space", "convolution", "--size", "150x212x3"]
    small = ["--set", "tile_x=1", "--set", "tile_y=1", "--set", "vec=1,4"]
    # Rusticl 22 counts a local tile twice, so a wider one would not launch there.
    small += ["--set", "group_x=4,8,16"]
    report = cltune_json("search", *request, *small, "--trials", 5, "--seed", 1)
    assert {"ok"} <= report["trials"].keys() <= {"ok", "slow"}
    assert report["best"]["interval_ms"]
    # No processor filters a pixel in less than 10 ps.
    assert report["best"]["kernel_ms"] > 150 * 212 * 1e-8

    convolve, rng = tuner.load("convolution", device=device), np.random.default_rng(0)
    problem = problem_of("convolution", device, "150x212x3")
    inputs = random_inputs(problem.buffers, rng)
    assert is_right("convolution", convolve(*inputs.values()), *inputs.values())
    assert (convolve.found.match, convolve.found.config) == ("exact", report["best"]["config"])
    other = rng.random((67, 301), np.float32), inputs["weights"]
    assert is_right("convolution", convolve(*other), *other)

    cltune("export", *request, "--out", tmp_path / "convolution.h")
    (out,) = run_headers(tmp_path, "c", problem, ["convolution"], [inputs]).values()
    assert is_right("convolution", out, *inputs.values())


def test_each_strategy_from_python_and_from_a_header(device, strategies, tmp_path):
    problem = problem_of("add", device, "61x67")
    inputs = random_inputs(problem.buffers, np.random.default_rng(0))
    for strategy in strategies:
        db, config = tmp_path / f"{strategy}.db", {"memory_in": strategy, "memory_out": strategy}
        store(db, "add", device, "61x67", (config, 1.0))
        add = tuner.load("add", device=device, db=db)
        assert is_right("add", add(*inputs.values()), *inputs.values())
        assert add.found.config.items() >= config.items()
        tuner.export("add", device=device, name=strategy, out=db.with_suffix(".h"), db=db)
    for out in run_headers(tmp_path, "c++", problem, strategies, [inputs, inputs]).values():
        assert is_right("add", out, *inputs.values())


@pytest.mark.skipif(not TARGET, reason="test_probe.py does more")
def test_the_quick_probe(device, strategies):
    figures = cltune_json("probe", "--device", device.index, "--quick")["figures"]
    assert figures["failures"] == {}
    assert [name for name, own in figures["memory"].items() if own] == strategies
    assert bool(figures["timer_fault"]) == (TARGET == "rusticl")
    # No processor is outside these bounds.
    assert 0.01 < figures["memory"]["copy"]["device_read_gbs"] < 2000


@pytest.mark.skipif(TARGET != "rusticl", reason="Only llvmpipe ends long loops early")
def test_a_config_whose_loop_is_cut_short_at_a_larger_size_is_not_served(device, db):
    one_item = {"group": 1, "groups_per_unit": 1, "tree": False, "second_stage": "serial"}
    store(db, "reduction", device, "100x100", (one_item, 1.0))
    total = tuner.load("reduction", device=device)
    assert total(np.ones((200, 200), np.float32)) == 40_000
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert total(np.ones((1000, 2000), np.float32)) == 2_000_000


def test_awkward_paths_and_a_pipe_that_is_not_utf_8(device, tmp_path):
    folder = tmp_path / "Zoë's größte 数据 #1 100%"
    (folder / "new tiles").mkdir(parents=True)
    (folder / "factor.h").write_text("// größer\n#define FACTOR 2\n", "utf-8")
    (folder / "new tiles" / "offset.h").write_text("#define OFFSET 0\n")
    source = DOUBLE.replace("2 * x[i]", "FACTOR * x[i] + OFFSET")
    (folder / "twice.cl").write_text(f'#include "factor.h"\n#include "offset.h"\n{source}')
    changes = {"source": folder / "twice.cl", "options": f'-I "{folder / "new tiles"}"'}
    space = tuner.define(**doubling(name="zweimal 二倍", **changes))
    db = folder / "résultats.db"
    assert tuner.search(space, device=device, objective="kernel", trials=2, db=db).best.right
    np.testing.assert_array_equal(
        tuner.load(space, device=device, db=db)(np.ones(1000, np.float32)), 2
    )

    def piped(*words):
        environment = {**os.environ, "PYTHONIOENCODING": "cp437"}
        done = subprocess.run([*CLTUNE, *words, "--db", db], capture_output=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert b"zweimal \\u4e8c\\u500d" in piped("compare", "--space", space.name)
    assert json.loads(piped("best", "--space", space.name, "--json"))["match"] == "exact"
