import json
from dataclasses import replace

import numpy as np
import pytest
from several import as_kind, smoothing
from support import DOUBLE, by_delay, delaying, sql, tune

import tuner
from tuner.space.domain import Domain
from tuner.trial import Timing, Trial, median_interval
from tuner.tuning import run_off

DELAYED = DOUBLE.replace("if (i < n)", "for (volatile int k = 0; k < DELAY; k++); if (i < n)")


def entrant(name, kernel_ms, upload_ms=0.0, noise=0.02, memory="copy"):
    rng = np.random.default_rng(ord(name))
    scales = 1 + noise * rng.standard_normal((31, 2))
    samples = [Timing(upload_ms * a, kernel_ms * b, 0) for a, b in scales]
    return Trial.timed({"name": name, "memory_in": memory}, "ok", samples)


def test_the_interval_holds_the_median_19_times_in_20():
    rng = np.random.default_rng(0)
    for count in (6, 15, 101):
        intervals = [median_interval(rng.lognormal(size=count)) for _ in range(1000)]
        assert 0.935 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.985


def test_a_clear_winner_a_tie_and_a_holder():
    a, b, slow = entrant("a", 1), entrant("b", 1), entrant("c", 1.2)
    assert run_off.decide([slow, a], slow.config) == (a, [])
    assert run_off.decide([a, b, slow], a.config) == (a, [b])
    assert run_off.decide([a, b, slow], b.config) == (b, [a])


def test_kernel_time_breaks_a_tie_that_transfers_hide():
    quick, lucky = entrant("a", 0.2, 30), entrant("b", 0.3, 29.8)
    other_memory = entrant("c", 0.1, 45, memory="map")
    assert run_off.decide([lucky, quick, other_memory], lucky.config)[0] == quick


def test_finalists_go_by_kernel_time_and_not_by_lucky_transfers():
    trials = [entrant(chr(97 + i), 0.2 + i / 100, 30 - i / 4) for i in range(12)]
    assert [config["name"] for config in run_off.fastest_configs(trials)] == list("abcde")


def test_on_real_times_a_much_faster_kernel_wins(db):
    result = tune(source=DELAYED, **delaying(4000, 0))
    assert result.best.config == {"DELAY": 0}
    low, high = result.best.interval_ms
    assert low <= result.best.time_ms <= high < result.baseline.time_ms
    ((samples, median),) = sql(db, "SELECT samples, time_ms FROM finalists WHERE won")
    assert len(json.loads(samples)) == len(result.best.samples)
    assert abs(np.median(np.sum(json.loads(samples), axis=1)) - median) < 1e-5


def test_a_short_search_leaves_the_stored_winner(script_times):
    script_times(by_delay)
    space = delaying(4000, 2000, 0)
    assert tune(**space).best.config == {"DELAY": 0}
    assert tune(**space, trials=1, fresh=True).best.config == {"DELAY": 0}
    narrow = tune(**space, set={"DELAY": 2000}, fresh=True)
    assert narrow.best.config == {"DELAY": 2000}
    assert "outside this run's limits" in str(narrow)
    assert tuner.best("twice").config == {"DELAY": 0}


def test_a_variant_that_suits_only_the_first_data_loses(db, script_times):
    script_times(by_delay)
    source = DOUBLE.replace("2 * x[i]", "DELAY == 9000 ? 2 * x[i] : 2")
    ones = np.ones(1000, np.float32)
    args = [tuner.Out(ones.copy()), tuner.In(ones), np.int32(1000)]
    result = tune(source=source, args=args, params={"DELAY": [9000, 0, 1]}, local_size=64)
    assert all(trial.right for trial in result.trials)
    assert result.best.config == tuner.best("twice").config == {"DELAY": 9000}
    assert "Failed in the run-off" in str(result)
    assert sql(db, "SELECT config FROM best") == [('{"DELAY": 9000}',)]


def test_a_reference_that_ignores_its_inputs_still_finds_a_winner():
    ones = np.ones(1000, np.float32)
    args = [tuner.Out(ones.copy()), tuner.In(ones), np.int32(1000)]
    assert "used yours as given" in str(tune(args=args, reference=lambda _: 2 * ones))


def test_the_reference_is_computed_once_and_once_more_on_fresh_data():
    seen = []
    tune(reference=lambda x: seen.append(x) or 2 * x, params={"WG": [1, 2, 4, 8, 16]})
    assert [x.dtype for x in seen] == [np.float64] * 2
    assert not np.any(seen[0] == seen[1])


def test_a_baseline_far_ahead_needs_only_one_run_off(script_times):
    script_times(by_delay)
    seen, space = [], delaying(0, 20_000)
    result = tune(**space, reference=lambda x: seen.append(x) or 2 * x)
    assert (result.best.config, len(seen)) == ({"DELAY": 0}, 2)


@pytest.mark.soak
def test_a_slow_first_launch_is_not_taken_for_a_slow_kernel(monkeypatch):
    """PoCL compiles again at the first launch, here for far longer than the kernel runs."""
    monkeypatch.setenv("POCL_KERNEL_CACHE", "0")
    values = {
        "vec": 16,
        "tile_x": 1,
        "tile_y": 4,
        "unroll_x": True,
        "unroll_y": True,
        "window": True,
    }
    result = tuner.search(
        "convolution", device="cpu", size="64x64x9", set=values, memory="copy", trials=2
    )
    assert all(trial.upload_ms > 0 for trial in result.trials)


def test_a_tedious_variant_runs_once():
    result = tune(16, source=DELAYED, params={"WG": [16], "DELAY": [0, 60_000_000]})
    assert [(trial.status, len(trial.samples)) for trial in result.trials[1:]] == [("slow", 1)]


def test_each_close_strategy_enters_with_the_best_kernel():
    def tried(kernel, kernel_ms, memory, upload_ms):
        config = {"K": kernel, "memory_in": memory}
        return Trial.timed(config, "ok", [Timing(upload_ms, kernel_ms, 0)])

    trials = [tried(number, 0.3, "pinned", 5) for number in range(5)]
    trials += [tried(0, 0.3, "map", 5.5), tried(7, 0.1, "copy", 20)]
    domain = Domain({"K": tuple(range(9)), "memory_in": ("copy", "map", "pinned")})
    chosen = run_off.with_best_kernels(trials, [], {"K": 8, "memory_in": "copy"}, domain)
    pairs = [tuple(config.values()) for config in chosen]
    assert pairs[:4] == [(0, "pinned"), (8, "pinned"), (7, "pinned"), (7, "map")]


def test_a_call_search_ends_with_the_kernel_that_its_history_knows(device, script_times):
    script_times(by_delay)
    gpu, space = as_kind(device, "dgpu"), smoothing([200, 100, 0])
    request = {"device": gpu, "size": 20_000, "sampler": "exhaustive"}
    tuner.search(space, objective="kernel", trials=3, **request)
    result = tuner.search(space, memory="copy", trials=1, **request)
    assert [trial.config["DELAY"] for trial in (*result.trials, result.best)] == [200, 0]


def test_one_noisy_burst_does_not_save_a_much_costlier_stored_winner():
    stored, rival = (
        replace(Trial.timed({"a": a}, "ok", [Timing(0, 1, 0)] * 6), _costs=costs)
        for a, costs in enumerate([(1.4,) * 5 + (1.0,), (1.0,) * 6])
    )
    assert run_off.decide([stored, rival], stored.config, by_time=False)[0] is rival
