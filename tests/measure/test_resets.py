"""Searches on a pretended GPU that is reset by a kernel of over two seconds."""

import itertools
import math
import threading
import time
from contextlib import nullcontext
from dataclasses import replace

import pyopencl as cl
import pytest
from several import as_kind
from support import cltune_json, pretending, sql

from tuner.errors import VariantError
from tuner.measure.turns import Resets
from tuner.opencl import pilot
from tuner.space.plan import LaunchPlan, Plan

SPACE = """
import tuner

space = tuner.Space(
    "slow",
    source='''__kernel void twice(__global const float *x, __global float *y)
              {{ (void)MICROSECONDS; y[{index}] = 2 * x[get_global_id(0)]; }}''',
    params={{"MICROSECONDS": {microseconds}}},
    dims={{"n": 2**16}},
    buffers=[tuner.Buffer("x", "in", ["n"]), tuner.Buffer("y", "out", ["n"])],
    launches=[tuner.Launch("twice", args=["x", "y"], global_size="n", local_size=16)],
    reference=lambda x: 2 * x,
)
"""
# A whole grid takes 3 s or more with these, and 0.1 s or less with the others.
TOO_SLOW = [50, 51, 52, 53, 54, 55]


@pytest.fixture(autouse=True)
def own_record(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def searched(tmp_path, microseconds, index="get_global_id(0)", **facts):
    """Returns each variant's status, and the times of the resets."""
    (space := tmp_path / "slow.py").write_text(SPACE.format(microseconds=microseconds, index=index))
    (log := tmp_path / "resets").touch()
    env = pretending(type=cl.device_type.GPU, **facts) | {"PRETEND_RESETS": str(log)}
    options = ["--objective", "kernel", "--sampler", "exhaustive", "--trials", 20]
    result = cltune_json("search", "--device", "apu", "--space", space, *options, env=env)
    rows = sql(tmp_path / "cltune.db", "SELECT config ->> 'MICROSECONDS', status FROM trials")
    assert result["best"]["config"]["MICROSECONDS"] not in TOO_SLOW
    statuses = {value: status.replace("slow", "ok") for value, status in rows}
    return statuses, [*map(float, log.read_text().split())]


@pytest.mark.soak
def test_one_reset_is_enough_and_blames_no_other_variant(tmp_path):
    statuses, resets = searched(tmp_path, [0, 50, 1, *TOO_SLOW[1:], 2])
    assert len(resets) == 1
    assert [statuses[value] for value in (0, 1, 2)] == ["ok"] * 3
    assert sorted(statuses[value] for value in TOO_SLOW) == ["crash", *["timeout"] * 5]


@pytest.mark.soak
def test_a_limit_that_the_driver_states_needs_no_reset(tmp_path):
    statuses, resets = searched(tmp_path, [0, 100, 700], kernel_exec_timeout_nv=1)
    assert (statuses, resets) == ({0: "ok", 100: "timeout", 700: "timeout"}, [])


@pytest.mark.soak
def test_a_kernel_that_needs_its_whole_grid_is_run_once_and_then_the_search_pauses(tmp_path):
    statuses, resets = searched(tmp_path, [0, 50, 51], "get_global_id(0) % get_global_size(0)")
    assert statuses == {0: "ok", 50: "crash", 51: "crash"}
    assert len(resets) == 2
    assert resets[1] > resets[0] + 5


def plan_of(number, memory="copy"):
    return Plan(f"source {number}", (), (), (), memory, memory, 4)


def test_a_quick_crash_rules_out_only_its_own_memory_strategy(device):
    resets = Resets(as_kind(device, "apu"))
    for number, seconds in enumerate([0.01, 2]):
        resets.blame(plan_of(number, "use_host"), VariantError("crash", "Lost."), seconds)
    plans = [plan_of(number, memory) for number in (0, 1) for memory in ("use_host", "copy")]
    assert [bool(resets.error_of(plan)) for plan in plans] == [True, False, True, True]


@pytest.mark.parametrize(
    ("groups", "at_once", "each", "is_refused"),
    [(64, 64, 0.4, False), (4096, 512, 0.1, False), (4096, 16, 0.01, True), (10**6, 64, 0.3, True)],
)
def test_parts_of_a_grid_foresee_its_time(groups, at_once, each, is_refused):
    """The GPU runs so many groups at once, each for so many seconds."""
    launch, times = LaunchPlan("k", (), (64 * groups,), (64,)), []

    def seconds_of(number, part):
        times.append(math.ceil(part.global_size[0] / 64 / at_once) * each)
        return times[-1]

    with pytest.raises(VariantError, match="would take") if is_refused else nullcontext():
        pilot.require_in_time(replace(plan_of(0), launches=(launch,)), 2, seconds_of)
    assert max(times) < 2


def test_a_launch_that_the_first_step_leaves_out_gets_no_pilot():
    launches, piloted = (
        [LaunchPlan(name, (), (6400,), (64,), n) for name, n in zip("ab", (0, 1), strict=True)],
        set(),
    )

    def seconds_of(number, part):
        piloted.add(part.kernel)
        return 1e-6

    pilot.require_in_time(replace(plan_of(0), launches=tuple(launches)), 2, seconds_of)
    assert piloted == {"b"}


def test_no_minute_has_a_third_reset_even_from_several_searches(device, monkeypatch):
    now, stop, times = [1e9], threading.Event(), []
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(stop, "wait", lambda seconds: now.append(now.pop() + seconds))
    searches = [Resets(as_kind(device, kind)) for kind in ("apu", "dgpu")]
    for number, resets in zip(range(8), itertools.cycle(searches)):
        resets.wait(stop, f"plan {number}")
        now[0] += 0.01
        resets.blame(plan_of(number), VariantError("crash", "Lost."), 2.0)
        times.append(now[0])
    assert all(third - first >= 60 for first, third in zip(times, times[2:], strict=False))
    searches[0].harmless.add("winner")
    searches[0].wait(stop, "winner")
    assert now[0] == times[-1] + 5


@pytest.mark.soak
def test_a_kernel_that_apples_driver_cannot_create_is_a_failed_build(tmp_path):
    source = SPACE.format(microseconds=[0, 1], index="get_global_id(0)")
    (space := tmp_path / "slow.py").write_text(source)
    env = pretending() | {"PRETEND_NO_KERNEL": "MICROSECONDS 1"}
    cltune_json("search", "--space", space, "--objective", "kernel", "--trials", 2, env=env)
    rows = sql(tmp_path / "cltune.db", "SELECT status, message FROM trials ORDER BY id")
    assert [status for status, _ in rows] == ["ok", "compile_error"]
    assert "INVALID_KERNEL" in rows[1][1]
