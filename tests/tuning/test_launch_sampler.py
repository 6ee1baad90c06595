"""How a search uses the time of each launch. All times here are scripted."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tuner
from tuner.space.problem import Problem
from tuner.trial import Timing, Trial
from tuner.tuning.launch_facts import LaunchFacts
from tuner.tuning.optimizer import Optimizer
from tuner.tuning.owners import Owners

WEIGHTS = {"heavy": 90, "middle": 8, "light": 2}
VALUES = [1, 2, 4, 8, 16, 32]
BEST = {"A": 8, "B": 2, "C": 16}
BODY = "kernel void {0}(global int *x) {{ if (x[0]) {{ x[0] = {0}_A + {0}_B; }} x[1] = {0}_C; }}\n"
SOURCE = "".join(map(BODY.format, WEIGHTS))


def space_of(**changes):
    arguments = {
        "source": SOURCE,
        "params": {f"{kernel}_{x}": VALUES for kernel in WEIGHTS for x in BEST},
        "launches": [tuner.Launch(kernel, args=["x"], global_size="n") for kernel in WEIGHTS],
        **changes,
    }
    return tuner.Space(
        "three", dims={"n": 64}, buffers=[tuner.Buffer("x", "out", "n")], **arguments
    )


def scripted(config):
    def ms(kernel):
        steps = sum(abs(math.log2(config[f"{kernel}_{x}"] / best)) for x, best in BEST.items())
        return WEIGHTS[kernel] * (1 + steps / 2) * config.get("SHARED", 1)

    times = {kernel: ms(kernel) for kernel in WEIGHTS}
    return Trial.timed(config, "ok", [Timing(0, sum(times.values()), 0, _launch_ms=times)])


def search(space, device, count, measure=scripted, seed=0, batch=1):
    problem = Problem(space, space.size(), device, "kernel")
    facts = LaunchFacts(problem, problem.domain.choices)
    optimizer, trials = Optimizer(problem.domain, "model", seed, (), facts), []
    configs = [problem.baseline]
    while configs and len(trials) < count:
        for config in configs:
            assert config in problem.domain
            trials.append(measure(config))
            optimizer.tell(trials[-1])
        configs = optimizer.ask(batch)
    assert len({str(trial.config) for trial in trials}) == len(trials)
    return trials


def variants(trials, kernel):
    return {tuple(trial.config[f"{kernel}_{x}"] for x in BEST) for trial in trials}


@pytest.mark.parametrize("batch", [1, 4])
def test_trials_go_to_the_launch_that_takes_the_time(device, batch):
    trials = search(space_of(), device, 30, batch=batch)
    assert len(variants(trials, "heavy")) > 2 * len(variants(trials, "light"))
    assert min(trial.launch_ms["heavy"] for trial in trials) == WEIGHTS["heavy"]


def test_the_times_of_launches_lead_to_a_better_winner(device):
    def without_launches(config):
        return replace(scripted(config), launch_ms={})

    def mean_of_the_best(measure):
        searches = (search(space_of(), device, 20, measure, seed) for seed in range(3))
        return np.mean([min(map(Trial.ms, trials)) for trials in searches])

    assert mean_of_the_best(scripted) < 0.9 * mean_of_the_best(without_launches)


def test_each_launchs_best_values_are_combined(device):
    space = space_of()
    problem = Problem(space, space.size(), device, "kernel")
    facts = LaunchFacts(problem, problem.domain.choices)
    optimizer = Optimizer(problem.domain, "model", 0, (), facts)
    best = {f"{kernel}_{x}": value for kernel in WEIGHTS for x, value in BEST.items()}
    for kernel in WEIGHTS:
        own = {name: value for name, value in best.items() if name.startswith(kernel)}
        optimizer.tell(scripted({**problem.baseline, **own}))
    assert optimizer.ask(1) == [best]


def test_shared_parameters_failures_and_constraints_across_kernels(device):
    def measure(config):
        return Trial(config, "wrong") if config["heavy_A"] == 4 else scripted(config)

    space = space_of(
        source=SOURCE.replace("x[1]", "x[SHARED]"),
        params={**space_of().params, "SHARED": [3, 2, 1]},
        constraints=["heavy_B * light_A <= 32"],
    )
    winner = min(search(space, device, 50, measure, batch=2), key=Trial.ms)
    assert winner.config["SHARED"] == 1
    assert winner.launch_ms["heavy"] <= 1.5 * WEIGHTS["heavy"]


def test_a_small_space_is_still_tried_in_full(device):
    params = {name: [1, 2] if name.endswith("A") else [1] for name in space_of().params}
    assert len(search(space_of(params=params), device, 100)) == 8


def test_owners_come_from_the_source_and_the_launches():
    source = "#ifndef light_A\n#define light_A 1\n#endif\nint f() { return middle_A; }\n" + SOURCE
    launches = [
        tuner.Launch("heavy", args=["x"], global_size="n", local_size="WG"),
        tuner.Launch("middle", args=["x"], global_size="n * light_B", when="middle_B > 1"),
        tuner.Launch("light", args=["x"], global_size="n"),
    ]
    params = {**space_of().params, "WG": [1, 2]}
    known = Owners(space_of(source=f"{source} // heavy_A", launches=launches, params=params)).known
    assert params.keys() - known.keys() == {"middle_A", "middle_B", "light_B"}
    assert (known["WG"], known["light_A"], known["heavy_A"]) == ("heavy", "light", "heavy")


def test_owners_in_a_template_come_from_the_times():
    space = space_of(source=None, template=SOURCE, params={**space_of().params, "SHARED": [1, 3]})
    owners, rng = Owners(space), np.random.default_rng(0)
    assert not owners.known
    configs = [{n: int(rng.choice(x)) for n, x in space.params.items()} for _ in range(300)]
    assert owners.learn([*map(scripted, configs)])
    assert len(owners.known) >= 5
    assert all(name.startswith(kernel) for name, kernel in owners.known.items())
