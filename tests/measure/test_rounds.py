"""Who runs in each round, and who is picked, on scripted times."""

import itertools
import math
from functools import partial

from tuner.measure.rounds import briefly, pick, run_rounds, until_decided
from tuner.trial import Timing, Trial


def rounds_of(policy, **scripts):
    """How many rounds each entrant runs. A script's times repeat, and None is a failure."""

    def run_once(name, earlier):
        ms = scripts[name][len(earlier) % len(scripts[name])]
        return ms and Timing(0, ms, 0)

    return {name: len(own) for name, own in run_rounds(scripts, run_once, policy).items()}


def test_a_run_off_goes_on_only_while_its_order_is_open():
    patient = partial(until_decided, math.inf)
    assert rounds_of(patient, a=[1], behind=[1.1], level=[1.001]) == dict.fromkeys(
        ["a", "behind", "level"], 12
    )
    assert rounds_of(patient, a=[1], noisy=[0.9, 1.1]) == {"a": 101, "noisy": 101}
    assert rounds_of(partial(until_decided, 0), a=[1], noisy=[0.9, 1.1]) == {"a": 6, "noisy": 6}


def test_a_run_off_drops_the_hopeless_and_the_failed():
    rounds = rounds_of(
        partial(until_decided, math.inf), a=[1], slow=[4], tedious=[300], bad=[1, None]
    )
    assert rounds == {"a": 12, "slow": 6, "tedious": 2}
    assert rounds_of(partial(until_decided, math.inf), bad=[None]) == {}


def test_a_waiting_call_times_no_more_than_it_needs():
    policy = partial(briefly, 0.15)
    assert rounds_of(policy, a=[1], far=[5]) == {"a": 3, "far": 1}
    assert rounds_of(policy, a=[100], far=[500]) == {"a": 1, "far": 1}
    assert rounds_of(policy, a=[1], behind=[2]) == {"a": 3, "behind": 3}
    assert rounds_of(policy, a=[50], close=[60]) == {"a": 6, "close": 6}
    assert rounds_of(policy, a=[0.1], close=[0.1]) == {"a": 51, "close": 51}


def test_no_entrant_always_runs_first():
    order = []
    run_rounds("ab", lambda name, _: order.append(name) or Timing(0, 1, 0), partial(briefly, 1))
    assert {*order[::2]} == {"a", "b"}


def test_the_earliest_entrant_wins_unless_it_is_clearly_behind():
    def entrant(*times):
        samples = [Timing(0, ms, 0) for ms in itertools.islice(itertools.cycle(times), 12)]
        return Trial.timed({}, "ok", samples)

    leader, noisy, behind = entrant(1), entrant(0.9, 1.2), entrant(1.03)
    assert pick([noisy, leader]) is noisy
    assert pick([behind, noisy, leader]) is noisy
    assert pick([behind, leader]) is leader
    assert pick([behind, leader], margin=1.05) is behind
