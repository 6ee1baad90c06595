import re
import runpy

import numpy as np
import optuna
import pytest
from support import DOUBLE, ROOT, cltune_json, doubling, stored_trials, tune

import tuner
from tuner.space.problem import Problem

X = np.ones(1000, np.float32)


def rendered(device, **changes):
    space = tuner.define(**doubling(**changes))
    problem = Problem(space, space.size(), device, "kernel")
    return problem.plan(problem.baseline)


def test_parameters_of_every_type_options_and_nested_includes(tmp_path):
    folder = tmp_path / "with space"
    folder.mkdir()
    (folder / "outer.h").write_text(
        '#pragma once\n#include "inner.h"\nint once(void) { return 1; }'
    )
    (folder / "inner.h").write_text('#include "outer.h"\n#define PASTE(a, b) \\\n a##b\n')
    source = """
    #include "outer.h"
    #include <outer.h>
    /* #include "not/there.h" */
    __kernel void twice(__global float *y, __global const float *x, int n) {
        const INDEX i = get_global_id(0);
        if (i < n) y[i] = NEGATE ? -(-FACTOR * x[i]) : PASTE(FAC, TOR) * x[i] * once() * ONE;
    }"""
    params = {"INDEX": ["int", "unsigned long"], "NEGATE": [False, True], "FACTOR": [2.0, 2.5]}
    options = f'-DONE=1 -I "{folder}"'
    result = tune(source=source, params=params, local_size=None, options=options)
    assert len(result.trials) == 8
    assert all(trial.right == (trial.config["FACTOR"] == 2) for trial in result.trials)


@pytest.mark.parametrize("objective", ["call", "stream", "first-call"])
def test_an_in_place_kernel_with_every_strategy(device, strategies, objective):
    x = np.arange(1000, dtype=np.float32)
    result = tuner.tune(
        template="__kernel void ${'bump'}(__global float *x) { x[get_global_id(0)] += 1; }",
        kernel="bump",
        args=[tuner.InOut(x)],
        params={"WG": [8]},
        global_size=1000,
        local_size=lambda WG: WG,
        reference=lambda x: x + 1,
        device=device,
        memory=strategies,
        objective=objective,
        trials=50,
    )
    assert sorted(t.config["memory_in"] for t in result.trials if t.right) == sorted(strategies)
    np.testing.assert_array_equal(x, np.arange(1000))
    assert tuner.load("bump", device=device)(x) is x
    np.testing.assert_array_equal(x, np.arange(1000) + 1)


@pytest.mark.parametrize(
    ("dtype", "c_type"),
    [
        ("uint8", "uchar"),
        ("int16", "short"),
        ("int64", "long"),
        ("float64", "double"),
        ("complex64", "float2"),
    ],
)
def test_outputs_of_other_types_are_compared_value_by_value(device, dtype, c_type):
    x = (np.arange(999) % 128 - (dtype != "uint8") * 64).astype(dtype)
    x += 2**55 + 1 if dtype == "int64" else 0
    source = DOUBLE.replace("float", c_type).replace("i < n", "i < n - SKIP")
    source = source.replace("2 * x[i]", f"x[i] + x[i] + ({c_type})(OFF && i == 500)")
    result = tune(
        999,
        source=source,
        args=[tuner.Out(x.copy()), tuner.In(x), np.int32(999)],
        params={"SKIP": [0, 1], "OFF": [0, 1]},
        constraints=[lambda SKIP, OFF: not (SKIP and OFF)],
        local_size=None,
        device=device,
    )
    assert [trial.status for trial in result.trials] == ["ok", "wrong", "wrong"]


def test_identical_source_is_compiled_once(monkeypatch):
    from tuner.measure.client import WorkerThread

    compile_, builds = WorkerThread.compile, []

    def counting(worker, plan):
        builds.append(plan.program_key not in worker.programs)
        return compile_(worker, plan)

    monkeypatch.setattr(WorkerThread, "compile", counting)
    result = tune(params={"WG": [1, 2, 4, 8, 16, 32]})
    assert (len(result.trials), sum(builds)) == (6, 1)


def test_a_stated_tolerance_holds():
    source = DOUBLE.replace("2 * x[i]", "2 * x[i] + ERROR")
    result = tune(source=source, params={"ERROR": [0.005, 0.02]}, local_size=None, atol=0.01)
    assert [trial.status for trial in result.trials] == ["ok", "wrong"]


def test_an_unwritten_output_cannot_serve_as_the_reference():
    with pytest.raises(tuner.CltuneError, match="1 values of arg0 were left unwritten"):
        tune(source=DOUBLE.replace("i < n", "i < n - 1"), reference=None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"local_size": lambda WGS: WGS}, "unknown name 'WGS'. Did you mean 'WG'?"),
        ({"constraints": [lambda WG: WG > 99]}, "No config is feasible: constraint 1"),
        ({"constraints": [lambda WG: 1 / (WG - 16)]}, "constraint 1 raised ZeroDivisionError"),
        ({"params": {"WG": [2**20]}}, "work-items rules out"),
        ({"params": {"WG": []}}, "from 1 to 4096 values"),
        ({"params": {"WG": ["1\n#error"]}}, "strings of one line"),
        ({"global_size": 1000 / 3}, "divide with //"),
        ({"global_size": (10, 100)}, "same number of axes"),
        ({"kernel": "thrice"}, "no kernel 'thrice'. Its kernels: twice"),
        ({"args": [tuner.Out(X), tuner.In(X)]}, "takes 3 arguments, and args has 2"),
        ({"args": [tuner.Out(X), tuner.In(X), 1000]}, "np.int32(n)"),
        ({"args": [tuner.Out(X), X, np.int32(1)]}, "wrap an array in tuner.In"),
        ({"args": [tuner.Out(X), tuner.In(X), np.int64(1)]}, "`int n`, and it was given int64"),
        ({"args": [tuner.Out(X), tuner.In(np.ones(1000)), np.int32(1)]}, ".astype('float32')"),
        ({"args": [tuner.In(X), tuner.In(X), np.int32(1)]}, "has no output"),
        (
            {"args": [tuner.Out(np.broadcast_to(X[0], 2**20 * np.ones(2, int)))]},
            "Choose a smaller size",
        ),
        ({"reference": lambda x: x[1:]}, "The reference returned float64 of shape (999,)"),
        ({"reference": lambda y, x: x}, "The reference raised TypeError"),
        ({"source": "kernel.cl"}, "Pass Path('kernel.cl')"),
        ({"source": None, "template": "${missing}"}, "'missing' is not defined"),
        ({"source": None, "template": "% if WG:\n"}, "not a valid Mako template"),
        ({"source": None, "template": DOUBLE, "params": {"local": [1]}}, "Mako keeps the name"),
        ({"trails": 5}, "Did you mean 'trials'?"),
        ({"sampler": "best"}, "Unknown sampler"),
    ],
)
def test_mistakes_are_named_before_the_search_starts(db, changes, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tune(**changes)
    assert stored_trials(db) == 0


def test_source_as_editors_save_it(device, tmp_path):
    path = tmp_path / "twice.cl"
    path.write_text(DOUBLE)
    clean = rendered(device, source=path).key
    path.write_bytes(b"\xef\xbb\xbf" + DOUBLE.replace("\n", "\r\n").encode())
    assert rendered(device, source=path).key == clean
    path.write_text(DOUBLE, encoding="utf-16")
    with pytest.raises(tuner.RequestError, match="Save it as UTF-8"):
        rendered(device, source=path)


def test_a_kernel_with_wide_vectors_gets_aligned_memory(device):
    assert rendered(device).alignment == 16
    assert rendered(device, source=DOUBLE.replace("float", "float16")).alignment == 64


def test_an_optuna_sampler_object_and_its_study():
    result = tune(sampler=optuna.samplers.GridSampler({"WG": [16, 64]}))
    assert len(result.trials) == 2
    assert result.study.best_value == min(trial.time_ms for trial in result.trials)


def test_the_one_call_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "scale.py"))
    assert "the untuned kernel" in capsys.readouterr().out


@pytest.mark.soak
def test_the_space_file_example(device):
    path = ROOT / "examples" / "dot.py"
    report = cltune_json(
        "search",
        "--device",
        device.index,
        "--space",
        path,
        "--trials",
        8,
        "--memory",
        "copy,use_host",
    )
    assert {"ok"} <= report["trials"].keys() <= {"ok", "slow"}
    a, b = np.random.default_rng(0).random((2, 12345), np.float32)
    np.testing.assert_allclose(tuner.load(path, device=device)(a, b), a.astype(float) @ b, 1e-5)
