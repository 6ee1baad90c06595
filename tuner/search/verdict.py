"""Picks the finalists, and reads the run-off's samples."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from tuner.search.budget import FINALISTS
from tuner.search.transfers import Transfers
from tuner.trial import PLAIN_HOST, Config, Trial

# A smaller difference is not worth telling apart, however sure it is.
_NEGLIGIBLE = 1.01
# How much total time a faster kernel with other memory strategies may seem to cost.
_TIE_BREAK_RANGE = 1.03


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% interval from the order of the values alone, since timings are far from normal."""
    ordered, count = sorted(values), len(values)
    tails = accumulate(math.comb(count, k) / 2**count for k in range(count // 2))
    skip = max((k for k, tail in enumerate(tails) if tail <= 0.025), default=0)
    return ordered[skip], ordered[-1 - skip]


def with_interval(trial: Trial) -> Trial:
    times = [sample.time_ms for sample in trial.samples]
    return replace(trial, interval_ms=median_interval(times)) if times else trial


def _memory(trial: Trial) -> list[object]:
    return [trial.config.get(side) for side in PLAIN_HOST]


def finalists(trials: Sequence[Trial]) -> list[Config]:
    """The best few. Two places go to other memory strategies, where those come close."""
    steady_ms = Transfers(trials).steady_ms
    ranked = sorted((trial for trial in trials if trial.right), key=steady_ms)
    ranked = [trial for trial in ranked if steady_ms(trial) <= 2 * steady_ms(ranked[0])]
    chosen = ranked[: FINALISTS - 2]
    for trial in ranked:
        close = steady_ms(trial) <= 1.25 * steady_ms(ranked[0])
        if close and all(_memory(trial) != _memory(other) for other in chosen):
            chosen.append(trial)
    chosen += [trial for trial in ranked[:FINALISTS] if trial not in chosen]
    return [trial.config for trial in chosen[:FINALISTS]]


def slower(trial: Trial, other: Trial, phase: str = "time_ms") -> bool:
    """Whether `trial` clearly loses, going by the rounds that both ran in."""
    pairs = zip(trial.samples, other.samples, strict=False)
    ratios = [getattr(a, phase) / getattr(b, phase) for a, b in pairs]
    return median_interval(ratios)[0] > _NEGLIGIBLE or statistics.median(ratios) > 1.5


def decide(
    entrants: Sequence[Trial], holder: Config | None, baseline: Config | None = None
) -> tuple[Trial, list[Trial]]:
    """The winner, and those that cannot be told apart from it.

    The holder wins a draw, but nothing wins with a longer time than the baseline's.
    """
    leader = min(entrants, key=Trial.ms)
    level = [trial for trial in entrants if not slower(trial, leader)]
    # Noise in the transfers can hide a kernel that is plainly faster.
    winner = min(
        (
            t
            for t in level
            if _memory(t) == _memory(leader) or t.ms() <= _TIE_BREAK_RANGE * leader.ms()
        ),
        key=lambda trial: trial.ms("kernel_ms"),
    )
    for trial in level:
        beaten = winner.ms() < trial.ms() or _memory(trial) == _memory(winner)
        if trial.config == holder and not (beaten and slower(trial, winner, "kernel_ms")):
            winner = trial
    for trial in entrants:
        if trial.config == baseline and trial.ms() < winner.ms():
            winner = trial
    return winner, [t for t in entrants if t is not winner and not slower(t, winner)]


def beats(winner: Trial, baseline: Trial) -> bool:
    """Whether the run-off has proved the winner faster. With no run-off, the medians decide."""
    in_run_off = winner.interval_ms and baseline.interval_ms
    return winner.ms() < baseline.ms() and (not in_run_off or slower(baseline, winner))
