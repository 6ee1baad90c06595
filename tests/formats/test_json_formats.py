"""All that another tuner's JSON states is used."""

import json

import foreign
import pytest
from foreign import saved
from support import sql

import tuner

NAMES = {"space": "stencil", "device_name": "GTX 1080"}
BEST = "SELECT space, device, size, config, time_ms FROM best ORDER BY search_id"
WINNER = '{"Block": 32, "tile": 1}'


def t4(*entries, **metadata):
    results = [
        {"configuration": {"bx": bx}, "invalidity": "correct", "times": {}, **entry}
        for bx, entry in enumerate(entries)
    ]
    return json.dumps({"results": results, "metadata": metadata})


def measured(*triples, **rest):
    return {"measurements": [{"name": n, "value": v, "unit": u} for n, v, u in triples], **rest}


@pytest.mark.parametrize(
    ("entry", "metadata"),
    [
        (measured(("TotalDuration", 1500, "Microseconds"), times={"runtimes": [1500]}), {}),
        (measured(("TotalDuration", 1500, "")), {"TimeUnit": "Microseconds"}),
        (measured(("compile_time", 900, "ms"), ("time_us", 1500, "")), {}),
        (measured(("time", 9, "ms"), ("whole", 0.0015, "s"), objectives=["whole"]), {}),
        (measured(("time", 9, ""), ("copy_time", 1.5, ""), objectives=["copy_time"]), {}),
        (measured(("duration_stdev", 3, ""), times={"runtimes": [1500]}), {"timeunit": "us"}),
    ],
)
def test_t4_gives_the_time_that_it_names_in_the_unit_that_it_states(tmp_path, db, entry, metadata):
    tuner.import_(saved(tmp_path, "a.json", t4(entry, **metadata)), **NAMES)
    assert sql(db, "SELECT time_ms FROM trials") == [(1.5,)]


def test_t4_names_its_device_and_its_wrong_results(tmp_path, db):
    entries = [measured(("time", ms, ""), correctness=ok) for ms, ok in ((2, 1), (1, 0))]
    text = t4(*entries, {"invalidity": "constraints"}, device="NVIDIA RTX 500", timeunit="ms")
    tuner.import_(saved(tmp_path, "a.json", text), space="stencil")
    assert sql(db, BEST) == [("stencil", "NVIDIA RTX 500", "", '{"bx": 0}', 2)]
    assert sql(db, "SELECT status FROM trials ORDER BY id") == [("ok",), ("wrong",), ("failed",)]


def test_an_objective_that_is_no_time_is_never_read_as_one(tmp_path, db):
    joules = ("energy", 0.1, "J")
    with pytest.raises(tuner.RequestError, match="it has energy, and no times"):
        tuner.import_(saved(tmp_path, "a", t4(measured(joules, objectives=["energy"]))), **NAMES)
    both = t4(measured(joules, ("time", 2, "ms"), objectives=["energy"]))
    cache = json.dumps({"objective": "score", **json.loads(foreign.kernel_tuner(key="score"))})
    for text, objective in ((both, "energy"), (cache, "score")):
        (done,) = tuner.import_(saved(tmp_path, "a.json", text), **NAMES)
        assert f"It was tuned for {objective}" in done.notes[0]
    assert [row[-1] for row in sql(db, BEST)] == [2, 0.75]


def test_ktt_names_its_kernels_its_device_and_its_failures(tmp_path, db):
    text = foreign.ktt(["blur"] * 5 + ["sum"], ["ValidationFailed", "DeviceLimitsExceeded"])
    path = saved(tmp_path, "a.json", text)
    tuner.import_(path)
    assert sql(db, BEST) == [
        ("blur", "GTX 1080", "", WINNER, 0.75),
        ("sum", "GTX 1080", "", '{"Block": 64, "tile": 2}', 2),
    ]
    assert sql(db, "SELECT status FROM trials WHERE status != 'ok' ORDER BY id") == [
        ("wrong",),
        ("launch_error",),
    ]
    assert tuner.import_(path, space="sum")[0].spaces == ["sum"]
    with pytest.raises(tuner.RequestError, match="only of blur, sum"):
        tuner.import_(path, space="both")


ENV = {"device_name": "AMD EPYC", "problem_size": [512, 256], "iterations": 7}


@pytest.mark.parametrize(
    "document",
    [
        [foreign.tune_kernel_results(), ENV],
        {"results": foreign.tune_kernel_results()[::-1], "env": ENV},
        [[dict(sorted(each.items())) for each in foreign.tune_kernel_results()], ENV],
        [[{}, *foreign.tune_kernel_results()], ENV],
    ],
    ids=["the pair", "an object", "sorted keys", "an empty result"],
)
def test_what_tune_kernel_returns(tmp_path, db, document):
    (done,) = tuner.import_(saved(tmp_path, "a.json", json.dumps(document)), space="stencil")
    assert sql(db, BEST) == [("stencil", "AMD EPYC", "x=512,y=256", WINNER, 0.75)]
    assert sql(db, "SELECT status FROM trials WHERE status != 'ok'") == [("failed",)] * 2
    assert "Its parameters are Block, tile." in done.notes


def test_what_store_results_writes(tmp_path, db):
    data = [
        {"device_name": name, "problem_size": "64x32", "tunable_parameters": {"bx": 8}, "time": ms}
        for name, ms in (("NVIDIA_A100", 1.5), ("W7800", 2.5))
    ]
    text = json.dumps({"kernel_name": "blur", "tunable_parameters": ["bx"], "data": data})
    tuner.import_(saved(tmp_path, "a.json", text))
    assert sql(db, BEST) == [
        ("blur", "NVIDIA_A100", "x=64,y=32", '{"bx": 8}', 1.5),
        ("blur", "W7800", "x=64,y=32", '{"bx": 8}', 2.5),
    ]


def test_a_failure_of_unknown_cause_survives_t4(tmp_path, db):
    tuner.import_(saved(tmp_path, "a.json", foreign.tune_kernel()), **NAMES)
    tuner.export("stencil", format="t4", out=tmp_path / "out.json")
    tuner.import_(tmp_path / "out.json", db=tmp_path / "other.db")
    query = "SELECT config, status, time_ms FROM trials"
    assert sql(tmp_path / "other.db", query) == sql(db, query)
