"""Each kernel's time: how it is measured, stored and shown."""

import json

import numpy as np
import pyopencl as cl
import pytest
from support import cltune_json, pretending, sql

import tuner
from tuner.opencl.commands import Commands
from tuner.opencl.program import Program
from tuner.space.problem import Problem

SOURCE = """
__kernel void heavy(__global float *x)
{
    float value = x[get_global_id(0)];
    for (int i = 0; i < 2000; i++)
        value = value * 0.999f + 0.001f;
    x[get_global_id(0)] = value;
}

__kernel void light(__global float *x) { x[get_global_id(0)] *= 0.5f; }
"""
TOML = """
source = "two.cl"
repeat = 3
params = { WG = [4, 8] }
dims = { n = 1024 }
buffers.x = { role = "inout", shape = ["n"] }
launches = [
    { kernel = "heavy", args = ["x"], global_size = "n", local_size = "WG" },
    { kernel = "light", args = ["x"], global_size = "n" },
]
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "two.cl").write_text(SOURCE)
    (tmp_path / "two.toml").write_text(TOML)
    return tmp_path / "two.toml"


def stored(db, table):
    rows = sql(db, f"SELECT launch_ms FROM {table} ORDER BY id")
    return [json.loads(text) for (text,) in rows]


@pytest.mark.soak
def test_the_times_are_measured_stored_and_shown(path, device, db, tmp_path):
    result = tuner.search(path, device=device, memory="copy")
    for trial in (*result.trials, result.best, result.baseline):
        assert list(trial.launch_ms) == ["heavy", "light"]
        assert min(trial.launch_ms.values()) > 0
        assert max(trial.launch_ms.values()) <= 1.25 * max(x.kernel_ms for x in trial.samples)
    # Noise only adds time. It can turn the medians around, but hardly the shortest times.
    assert result.best.launch_cost("heavy") > result.best.launch_cost("light")
    slowest = max(result.best.launch_ms, key=result.best.launch_ms.get)
    assert f"Launches   {slowest} " in result.details()
    assert stored(db, "trials") == [trial.launch_ms for trial in result.trials]
    assert result.best.launch_ms in stored(db, "finalists")

    file, other = tmp_path / "two.jsonl", tmp_path / "other.db"
    tuner.export(format="results", device=device, out=file)
    tuner.import_(file, db=other)
    assert stored(other, "trials") == [pytest.approx(x, rel=1e-3) for x in stored(db, "trials")]
    assert stored(other, "finalists")[-1] == pytest.approx(result.best.launch_ms, rel=1e-3)
    for each in (db, other):
        tuner.report(out=tmp_path / "report.html", db=each)
        assert f"{slowest} takes" in (tmp_path / "report.html").read_text()

    file.write_text(file.read_text().replace('{"heavy":', '{"heavy":-'))
    with pytest.raises(tuner.RequestError, match="wrong time of a launch"):
        tuner.import_(file, db=other)


@pytest.mark.soak
@pytest.mark.parametrize("objective", ["kernel", "stream", "first-call"])
def test_the_json_of_a_search_has_the_times(path, device, objective):
    request = ["--space", path, "--device", device.index, "--objective", objective, "--trials", 3]
    found = cltune_json("search", *request)
    assert list(found["best"]["launch_ms"]) == list(found["baseline"]["launch_ms"])
    assert list(found["best"]["launch_ms"]) == ["heavy", "light"]


@pytest.mark.soak
@pytest.mark.parametrize("objective", ["kernel", "call"])
def test_a_wrong_timer_gives_no_times(path, objective):
    request = ["--space", path, "--device", "cpu", "--objective", objective, "--trials", 2]
    found = cltune_json("search", *request, env=pretending(tick_ns=125 / 3))
    assert "timed by the wall clock" in " ".join(found["notes"])
    assert "launch_ms" not in {*found["best"], *found["baseline"]}


def test_a_long_run_counts_the_events_that_it_has_dropped(queue, device, monkeypatch):
    launches = [tuner.Launch(name, args=["x"], global_size=1) for name in ("heavy", "light")]
    buffers = [tuner.Buffer("x", "inout", "n")]
    space = tuner.Space(
        "two",
        source=SOURCE,
        rewrite=False,
        dims={"n": 1},
        buffers=buffers,
        launches=launches,
        repeat=3000,
    )
    plan = Problem(space, space.size(), device, "kernel").plan({})
    every, add = [], Commands.add
    monkeypatch.setattr(Commands, "add", lambda *given: every.append(given[1:]) or add(*given))
    memory = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(1, np.float32))
    log = []
    Program(queue, plan).logged(log).run(queue, plan, {"x": memory})
    assert len(log[0].events) < len(every) == 6000
    assert log[0].ms_by_kernel() == {
        name: sum(x.profile.end - x.profile.start for kernel, x in every if kernel == name) / 1e6
        for name in ("heavy", "light")
    }
