"""Faults that users of other tuners have met. On the CPU only: some variants crash or hang."""

from dataclasses import replace

import numpy as np
import pytest
from support import DATA, DOUBLE, cltune, doubling, faulty, statuses, tune

import tuner
from tuner.measure.client import WorkerThread
from tuner.measure.health import choose
from tuner.opencl.discovery import set_kind
from tuner.opencl.program import kernel_time


@pytest.mark.parametrize("kind", ["cpu", "dgpu"])
@pytest.mark.soak
def test_damage_is_not_blamed_on_the_next_variant(kind, new_workers):
    """As a `dgpu` the CPU takes the path on which compiling and timing overlap."""
    set_kind(choose("cpu"), kind)
    faults = ["into_the_input", "none", "past_the_end", "wild_pointer", "sluggish"]
    result = faulty(
        faults, device=kind, objective="call", memory="copy,use_host", sampler="exhaustive"
    )
    for trial in result.trials:
        assert trial.right == (trial.config["FAULT"] in ("none", "sluggish")), trial
    assert sum(trial.config["FAULT"] == "into_the_input" for trial in result.trials) == 1
    assert result.best.config["FAULT"] == "none"


def test_a_crash_in_a_used_worker_is_not_blamed(monkeypatch, new_workers):
    measure, killed = WorkerThread.measure, []

    def measure_in_a_dying_worker(worker, config, plan):
        if worker.programs:
            worker._client.kill()
            killed.append(config)
        return measure(worker, config, plan)

    monkeypatch.setattr(WorkerThread, "measure", measure_in_a_dying_worker)
    result = tune()
    assert killed
    assert all(trial.right for trial in result.trials)


def test_nan_and_infinity_are_right_where_the_reference_has_them():
    x = np.array([1, np.nan, np.inf, -np.inf, 0, -0.0, 1e-42, 3e38], np.float32)
    source = DOUBLE.replace("2 * x[i]", "HIDE && isnan(x[i]) ? 0 : 2 * x[i]")
    args = [tuner.Out(x.copy()), tuner.In(x), np.int32(8)]
    result = tune(8, source=source, args=args, params={"HIDE": [0, 1]}, local_size=None)
    assert statuses(result, "HIDE") == {0: "ok", 1: "wrong"}


SUM = """
__kernel void total(__global float *sum, __global const float *x, int n)
{
    float parts[WAYS] = {0}, all = 0;
    for (int i = 0; i < (WAYS == 3 ? n - n / 100 : n); i++)
        parts[i % WAYS] += x[i];
    for (int way = 0; way < WAYS; way++)
        all += parts[way];
    *sum = all;
}
"""


@pytest.mark.parametrize("cancelling", [False, True])
@pytest.mark.soak
def test_a_long_sum_in_another_order_is_right(cancelling):
    x = np.random.default_rng(0).random(10**7, np.float32)
    if cancelling:
        x -= x.mean(dtype=float)
    args = [tuner.Out(np.empty(1, np.float32)), tuner.In(x), np.int32(x.size)]
    result = tune(
        source=SUM,
        kernel="total",
        args=args,
        params={"WAYS": [1, 64, 3]},
        global_size=1,
        local_size=1,
        reference=lambda x: x.sum(),
        time=20,
    )
    assert {t.config["WAYS"]: t.right for t in result.trials} == {1: True, 64: True, 3: False}


def test_a_winner_is_never_served_for_a_size_that_it_was_not_verified_on(script_times):
    script_times(lambda values: 2 if values.get("FAULT") == "sluggish" else 1)
    result = faulty(["sluggish", "only_multiples_of_64"], n=640)
    assert result.best.config == {"FAULT": "only_multiples_of_64"}
    with pytest.raises(tuner.RequestError, match="tune it again"):
        tuner.load(result.space)(np.ones(650, np.float32), np.ones(650, np.int32))

    tuner.search(DATA / "many.py", device="cpu", size=640, trials=1, objective="kernel")
    assert tuner.best(DATA / "many.py", size=640).match == "exact"
    with pytest.raises(tuner.NotTunedError, match="--size n=650"):
        tuner.best(DATA / "many.py", size=650, exact=True)
    twice = tuner.load(DATA / "many.py")
    np.testing.assert_array_equal(twice(np.ones(650, np.float32)), 2)
    assert twice.found.match == "default"


@pytest.mark.parametrize("n", [1, 500, 1009])
def test_the_grid_is_rounded_up_and_two_configs_make_two_trials(n):
    result = tune(n)
    assert sorted(trial.config["WG"] for trial in result.trials if trial.right) == [16, 64]
    assert "No feasible config is left" in result.details()


def test_when_nothing_ran_the_most_common_reason_is_shown():
    source = DOUBLE.replace("__kernel", "__kernel __attribute__((reqd_work_group_size(1, 1, 1)))")
    with pytest.raises(tuner.CltuneError, match=r"(?s)2 launch_error.*work-group size \(1, 1, 1\)"):
        tune(source=source)


def test_an_unbelievable_event_time_gives_way_to_the_wall_clock():
    assert kernel_time(0.0, 0.3, resident=False) == 0.3
    assert kernel_time(-5.0, 0.3, resident=True) == 0.3
    assert kernel_time(9.0, 0.3, resident=True) == 0.3
    assert kernel_time(0.1, 50, resident=True) == 50
    assert kernel_time(0.1, 50, resident=False) == 0.1
    assert kernel_time(0.25, 0.3, resident=True) == 0.25


@pytest.mark.soak
def test_a_changed_include_or_driver_outdates_the_timings(tmp_path):
    header = tmp_path / "factor.h"
    header.write_text("#define FACTOR 2\n")
    source = '#include "factor.h"\n' + DOUBLE.replace("2 *", "FACTOR *")
    changes = {"source": source, "include_dirs": [tmp_path]}
    tune(**changes)
    assert tuner.best(tuner.define(**doubling(**changes))).match == "exact"

    updated = replace(choose("cpu"), driver="a newer driver")
    assert tuner.best("twice", device=updated).match == "other_driver"
    assert tune(**changes, device=updated).resumed == 0

    header.write_text("#define FACTOR 3\n")
    assert tuner.best(tuner.define(**doubling(**changes))).outdated
    with pytest.raises(tuner.NotTunedError, match="is right at"), pytest.warns(RuntimeWarning):
        tuner.load("twice")(np.ones(1000, np.float32))
    with pytest.raises(tuner.CltuneError, match="2 wrong"):
        tune(**changes)


def test_a_trillion_configs():
    params = {f"P{number}": range(1, 11) for number in range(12)}
    result = tune(params=params, local_size=64, constraints=[lambda P0, P5: P0 <= P5], trials=20)
    assert len({str(trial.config) for trial in result.trials}) == 20


def test_when_every_variant_fails_to_compile_the_line_is_shown(tmp_path):
    (tmp_path / "helper.h").write_text("// a comment\nfloat helper(void) { return missing; }\n")
    text = (DATA / "many.py").read_text()
    broken = text.replace(
        'source="""', f'include_dirs=[{str(tmp_path)!r}], source="""#include "helper.h"'
    )
    (tmp_path / "broken.py").write_text(broken)
    message = cltune(
        "search", "--device", "cpu", "--space", tmp_path / "broken.py", status=1
    ).stderr
    assert "helper.h, line 2" in message
    assert "undeclared identifier 'missing'" in message
    assert "float helper(void) { return missing; }" in message
