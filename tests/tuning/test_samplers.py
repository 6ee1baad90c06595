import itertools
import math
from dataclasses import replace

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import doubling

import tuner
from tuner.expr.expression import Scope
from tuner.frontends import catalog
from tuner.space.domain import Domain
from tuner.space.problem import Problem
from tuner.trial import Timing, Trial, config_key
from tuner.tuning.gaussian import GaussianProcess
from tuner.tuning.launch_facts import LaunchFacts
from tuner.tuning.optimizer import Optimizer
from tuner.tuning.replay import RecordedSpace, Recording

CHOICES = {
    "a": (1, 2, 4, 8, 16, 32),
    "b": (1, 2, 4, 8, 16, 32),
    "c": tuple(range(8)),
    "d": ("x", "y", "z"),
}


def domain_of(choices, *constraints):
    return Domain(choices, [Scope(choices).expression("constraint", each) for each in constraints])


def timed(config, kernel_ms, upload_ms=0.0, download_ms=0.0):
    return Trial.timed(config, "ok", [Timing(upload_ms, kernel_ms, download_ms)])


def bowl(config):
    if config["a"] * config["b"] > 128:
        return Trial(config, "launch_error")
    distance = math.log2(config["a"] / 8) ** 2 + math.log2(config["b"] / 4) ** 2
    return timed(config, 1 + distance / 4 + abs(config["c"] - 5) / 4 + (config["d"] != "y"))


def table(measure):
    configs = [
        dict(zip(CHOICES, values, strict=True)) for values in itertools.product(*CHOICES.values())
    ]
    return RecordedSpace(CHOICES, [measure(config) for config in configs])


def run(optimizer, measure, trials, batch=1):
    tried = []
    while len(tried) < trials and (configs := optimizer.ask(batch)):
        for config in configs:
            tried.append(measure(config))
            optimizer.tell(tried[-1])
    assert len({config_key(trial.config) for trial in tried}) == len(tried)
    return tried


@given(st.lists(st.integers(1, 5), min_size=3, max_size=4), st.integers(2, 5))
def test_the_listing_is_exactly_the_feasible_set(sizes, modulus):
    choices = {f"p{i}": tuple(range(size)) for i, size in enumerate(sizes)}
    domain = domain_of(choices, lambda p0, p2: (p0 + p2) % modulus != 1, lambda p1, p2: p1 <= p2)
    every = itertools.product(*choices.values())
    feasible = [row for row in every if (row[0] + row[2]) % modulus != 1 and row[1] <= row[2]]
    assert sorted(map(tuple, domain.listed.tolist())) == feasible


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize(
    "sampler",
    [
        "model",
        "tpe",
        "random",
        "exhaustive",
        optuna.samplers.RandomSampler,
        optuna.samplers.BruteForceSampler,
    ],
)
def test_every_sampler_tries_each_feasible_config_once(sampler, batch):
    domain = domain_of({**CHOICES, "c": (5,), "d": ("y", "z")}, lambda a, b: a * b <= 16 or a == 32)
    optimizer = Optimizer(domain, sampler if isinstance(sampler, str) else sampler(seed=0), 0)
    tried = run(optimizer, bowl, 1000, batch)
    assert len(tried) == len(domain.listed) == 42
    assert all(trial.config in domain for trial in tried)
    assert optimizer.study.best_value == min(trial.ms() for trial in tried)


@pytest.mark.parametrize(
    "constraints",
    [
        [lambda **p: sum(p.values()) <= 16],
        [lambda **p: sum(p.values()) == 100],
        [eval(f"lambda p{i}, p{i + 1}: p{i + 1} - p{i} in (0, 1)") for i in range(11)],
    ],
)
def test_tight_constraints_in_a_vast_space_do_not_starve_it(constraints):
    domain = domain_of({f"p{i}": tuple(range(1, 11)) for i in range(12)}, *constraints)
    tried = run(Optimizer(domain, "model", 0), lambda c: timed(c, 1 + c["p3"]), 60, batch=4)
    assert len(tried) == 60
    assert all(trial.config in domain for trial in tried)


def test_the_model_finds_an_optimum_and_avoids_failures():
    recording = Recording(table(bowl))
    model = [recording.search(50, seed) for seed in range(4)]
    random = [recording.search(50, seed, "random") for seed in range(4)]
    assert np.mean([run.share() for run in model]) > 0.9 > np.mean([run.share() for run in random])
    failures = [sum(run.times_ms[6:].count(None) for run in runs) for runs in (model, random)]
    assert failures[0] < failures[1] / 2
    assert recording.search(50, 0).times_ms == model[0].times_ms


def test_history_helps_and_a_misleading_one_is_overruled():
    recording = Recording(table(bowl))
    similar = table(
        lambda c: timed(c, 3 * bowl(c).ms() + c["c"] / 9) if bowl(c).right else bowl(c)
    ).trials
    opposite = table(lambda c: timed(c, 1 / min(bowl(c).ms(), 20))).trials
    for seed in range(3):
        assert recording.search(4, seed, history=[similar]).share() == 1
        assert recording.search(10, seed, history=[opposite, similar[seed::9]]).share() > 0.75
        assert recording.search(45, seed, history=[opposite]).share() == 1


def test_history_that_never_left_a_local_optimum_does_not_hold_a_search_there():
    def two_valleys(config):
        steps = math.log2(config["a"] * config["b"]) + config["c"]
        return timed(config, min(2 + steps / 4, 1 + 2 * (17 - steps)) + (config["d"] != "y"))

    whole = table(two_valleys)
    stuck = [trial for trial in whole.trials if max(trial.config["a"], trial.config["b"]) <= 4]
    shares = [Recording(whole).search(40, seed, history=[stuck]).share() for seed in range(4)]
    assert shares.count(1) >= 2


def test_kernels_are_learnt_under_transfers_that_drown_them():
    costs = {"copy": 30, "map": 35, "pinned": 10, "use_host": 20}
    domain = domain_of({**CHOICES, "memory_in": tuple(costs), "memory_out": tuple(costs)})
    rng = np.random.default_rng(0)

    def measure(config):
        if config["memory_out"] == "pinned":
            return Trial(config, "crash")
        upload, download = (
            costs[config[side]] * rng.uniform(1, 1.2) for side in ("memory_in", "memory_out")
        )
        return (
            timed(config, bowl(config).ms() / 10, upload, download)
            if bowl(config).right
            else bowl(config)
        )

    tried = run(Optimizer(domain, "model", 0), measure, 70, batch=2)
    optimum = {"a": 8, "b": 4, "c": 5, "d": "y", "memory_in": "pinned", "memory_out": "use_host"}
    assert optimum in [trial.config for trial in tried]


def test_of_equally_fast_kernels_the_cheaper_to_compile_are_tried():
    def measure(config):
        return Trial.timed(
            config, "ok", [Timing(0, 1 + config["c"], 0)], compile_s=config["a"] ** 2
        )

    tried = run(Optimizer(domain_of(CHOICES), "model", 0), measure, 30)
    assert np.median([trial.config["a"] for trial in tried[6:]]) <= 2


def test_the_models_gradient_matches_its_loss():
    rng = np.random.default_rng(0)
    process = GaussianProcess(
        rng.random((20, 3)), rng.random((20, 2)), rng.standard_normal(20), None, False
    )
    settings = rng.standard_normal(5) / 2
    steps = 1e-5 * np.eye(5)
    slopes = [
        (process._loss(settings + h)[0] - process._loss(settings - h)[0]) / 2e-5 for h in steps
    ]
    np.testing.assert_allclose(process._loss(settings)[1], slopes, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_word_is_tried(seed):
    choices = {"a": tuple(range(1, 40)), "b": tuple(range(1, 40)), "way": ("x", "y", "rare")}
    domain = domain_of(choices, lambda way, a: way != "rare" or a == 1)

    def measure(config):
        return timed(config, 0.1 if config["way"] == "rare" else 2 - config["a"] / 40)

    tried = run(Optimizer(domain, "model", seed), measure, 16)
    assert min(tried, key=Trial.ms).config["way"] == "rare"


@pytest.mark.parametrize("cheapest_ms", [0.01, 5])
def test_chunks_are_tried_only_where_transfers_matter(cheapest_ms):
    costs = {"copy": 9, "map": 7, "use_host": cheapest_ms}
    host = {"chunks": (1, 4, 8), "memory_in": tuple(costs), "memory_out": tuple(costs)}

    def measure(config):
        moved = (costs[config[side]] / config["chunks"] for side in ("memory_in", "memory_out"))
        return timed(config, 1 + abs(config["c"] - 5), *moved)

    tried = run(Optimizer(domain_of({**CHOICES, **host}), "model", 0), measure, 30)
    assert (max(trial.config["chunks"] for trial in tried) == 8) == (cheapest_ms == 5)
    assert (min(tried, key=Trial.ms).config["chunks"] == 1) == (cheapest_ms != 5)


def test_a_short_search_joins_the_best_kernel_with_the_cheapest_transfers():
    """In large batches, strategies are first tried beside a slow kernel."""
    cost = {"copy": 4.0, "map": 3.0, "use_host": 0.15, "pinned": 5.0, "alloc_host": 3.0}
    sides = dict.fromkeys(["memory_in", "memory_out"], tuple(cost))
    domain = Domain({"a": range(1, 30), "chunks": (1, 2, 4, 8, 16), **sides})

    def measured(config):
        upload, download = (cost[config[side]] + 2 * (config["chunks"] > 1) for side in sides)
        return Trial.timed(config, "ok", [Timing(upload, 20 / config["a"], download)])

    for seed in range(3):
        optimizer = Optimizer(domain, "model", seed)
        trials = [measured({"a": 1, "chunks": 1, **dict.fromkeys(sides, "copy")})]
        optimizer.tell(trials[0])
        for _ in range(3):
            for trial in map(measured, optimizer.ask(14)):
                optimizer.tell(trial)
                trials.append(trial)
        assert min(map(Trial.ms, trials)) < 1.5


def test_a_measured_winner_of_another_search_goes_before_a_guess():
    domain = domain_of({"A": range(20), "B": range(20)})
    for seed in range(40):
        rng = np.random.default_rng(seed)
        history = [
            timed({"A": a, "B": b}, (1 if a == 13 else 10) * rng.uniform(1, 2))
            for a, b in [(0, 0), (13, 1), (13, 7), (2, 1), (2, 7)]
        ]
        optimizer = Optimizer(domain, "model", 0, [history])
        optimizer.tell(history[0])
        assert optimizer.ask(1)[0]["A"] == 13


def test_history_puts_cheap_strategies_first_and_costly_ones_last():
    costs = {"copy": 4.0, "map": 9.0, "pinned": 9.0, "alloc_host": 9.0, "use_host": 1.0}
    domain = domain_of({**CHOICES, **dict.fromkeys(["memory_in", "memory_out"], tuple(costs))})

    def measure(config):
        moved = (costs[config[side]] for side in ("memory_in", "memory_out"))
        return timed(config, 1 + abs(config["c"] - 5), *moved)

    def strategies(history):
        tried = run(Optimizer(domain, "model", 0, history), measure, 20)
        return [*dict.fromkeys((t.config["memory_in"], t.config["memory_out"]) for t in tried)]

    earlier = run(Optimizer(domain, "model", 1), measure, 30)
    assert strategies([earlier])[:2] == [("copy", "copy"), ("use_host", "use_host")]
    assert {*itertools.chain(*strategies([earlier]))} == {"copy", "use_host"}
    assert {*itertools.chain(*strategies([]))} == set(costs)


@pytest.mark.parametrize("name", ["convolution", "gemm", "reduction"])
def test_launch_facts_are_those_of_the_plans_largest_launch(device, name):
    space = catalog.resolve(name)
    problem = Problem(space, space.size(), device, "kernel")
    domain = problem.domain
    rows = domain.draw(np.random.default_rng(0), 6)
    groups, items, _ = LaunchFacts(problem, domain.choices)(rows)
    for row, group, count in zip(rows, groups, items, strict=True):
        launches = problem.plan(domain.config(row)).launches
        main = next((x for x in launches if x.kernel == "gemm"), launches[0])
        assert group == math.prod(main.local_size)
        # The grid of gemm depends on too many parameters.
        assert name == "gemm" or count == max(math.prod(x.global_size) for x in launches)


def test_a_gpu_starts_with_groups_that_fill_its_lanes(device):
    space = tuner.define(**doubling(2**20, params={"WG": [3, 5, 7, 9, 11, 96, 160, 224]}))
    gpu = replace(device, kind="dgpu", vendor="NVIDIA", group_multiple=32)
    problem = Problem(space, space.size(), gpu, "kernel")
    facts = LaunchFacts(problem, problem.domain.choices)
    firsts = [Optimizer(problem.domain, "model", n, (), facts).ask(1)[0]["WG"] for n in range(40)]
    assert sum(group % 32 == 0 for group in firsts) > 24


@pytest.mark.parametrize("sampler", ["model", "tpe", "random", "exhaustive"])
def test_a_searchs_own_first_config_is_not_proposed_again_while_it_runs(sampler):
    optimizer = Optimizer(domain_of({"a": (1, 2, 3)}), sampler, 0)
    assert sorted(config["a"] for config in optimizer.ask(3, in_flight=[{"a": 2}])) == [1, 3]
