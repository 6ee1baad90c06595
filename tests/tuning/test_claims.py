"""A search says only what it has proved."""

import itertools

import numpy as np
import pytest
from support import by_delay, delaying, tune

from tuner import trial
from tuner.expr.expression import Scope
from tuner.space.domain import Domain
from tuner.trial import Timing, Trial
from tuner.tuning import run_off
from tuner.tuning.optimizer import Optimizer

THOUSAND = dict.fromkeys("ABCD", range(1, 1001))


def reached(*constraints, sampler="random", most=1000):
    optimizer = Optimizer(
        Domain(THOUSAND, [Scope(THOUSAND).expression("it", c) for c in constraints]), sampler, 0
    )
    found = []
    while len(found) < most and (configs := optimizer.ask(8)):
        found += [tuple(config.values()) for config in configs]
        for config in configs:
            optimizer.tell(Trial.timed(config, "ok", [Timing(0, config["A"], 0)]))
    return found


def factors(product):
    return [(a, product // a) for a in range(1, 1001) if product % a == 0 and product // a <= 1000]


@pytest.mark.parametrize("sampler", ["model", "exhaustive"])
@pytest.mark.soak
def test_each_config_of_a_tight_space_is_reached(sampler):
    found = reached(lambda A, B: A * B == 256, lambda C, D: C * D == 512, sampler=sampler)
    assert sorted(found) == [(*x, *y) for x, y in itertools.product(factors(256), factors(512))]


@pytest.mark.soak
def test_groups_that_a_later_constraint_ties_together():
    found = reached(lambda A, B: A * B == 256, lambda C, D: C * D == 512, lambda A, C: A < C)
    every = itertools.product(factors(256), factors(512))
    assert sorted(found) == [(*x, *y) for x, y in every if x[0] < y[0]]
    loose_first = [
        lambda A, B: A < B,
        lambda A, B: A * B == 256,
        lambda B, C: B == C,
        lambda D: D == 7,
    ]
    assert sorted(reached(*loose_first)) == [(a, b, b, 7) for a, b in factors(256) if a < b]


@pytest.mark.soak
def test_a_tight_group_beside_a_vast_one_is_drawn_evenly():
    found = reached(lambda A, B: A != B, lambda C, D: C * D == 512, most=200)
    assert {config[2:] for config in found} == set(factors(512))


def test_none_is_left_is_said_only_when_proved():
    # No draw finds the second one.
    wanted = [{"A": 1, "B": 1, "C": 1, "D": 1}, {"A": 1, "B": 999, "C": 17, "D": 256}]
    rows = [tuple(config.values()) for config in wanted]
    result = tune(
        params=THOUSAND, constraints=[lambda A, B, C, D: (A, B, C, D) in rows], local_size=8
    )
    assert len(result.trials) == 1
    assert "though there may be more" in " ".join(result.notes)
    assert "No feasible config is left" not in " ".join(result.notes)


def entrant(name, kernel_ms, upload_ms):
    scales = 1 + 0.02 * np.random.default_rng(ord(name)).standard_normal((31, 2))
    samples = [Timing(upload_ms * a, kernel_ms * b, 0) for a, b in scales]
    return trial.with_interval(Trial.timed({"name": name, "memory_in": "copy"}, "ok", samples))


def test_a_baseline_with_a_shorter_time_wins_a_tie_unless_its_kernel_is_poor():
    baseline = entrant("a", 0.3, 29.6)
    for kernel_ms, upload_ms, wins in [(0.285, 30, False), (0.2, 30, True), (0.2, 33, False)]:
        other = entrant("b", kernel_ms, upload_ms)
        assert other.time_ms > baseline.time_ms
        winner = run_off.decide([baseline, other], other.config, baseline.config)[0]
        assert winner == (other if wins else baseline)


def test_the_summary_says_when_nothing_beat_the_baseline(script_times):
    script_times(by_delay)
    space = delaying(0, 9000)
    for limits in ({}, {"DELAY": 9000}):
        summary = " ".join(str(tune(**space, set=limits)).split())
        assert "Nothing beat the untuned kernel" in summary
        assert "x faster" not in summary
