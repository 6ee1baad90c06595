"""The run-off: times the finalists, the baseline and the stored winner in turn, and picks one."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from tuner.space.domain import Domain
from tuner.store.writer import SearchWriter
from tuner.trial import HOST_PHASES, PLAIN_HOST, Config, Trial, config_key, describe
from tuner.tuning.request import FINALISTS
from tuner.tuning.scheduler import Scheduler
from tuner.tuning.state import TransferCosts

# If whole fields of finalists keep failing on rescaled data, the data is the likelier fault.
_FIELDS_BEFORE_DOUBTING_THE_DATA = 3


@dataclass(frozen=True)
class Outcome:
    best: Trial | None
    ties: list[Trial]
    entrants: list[Trial]
    notes: list[str]


def hold_run_off(
    scheduler: Scheduler,
    writer: SearchWriter,
    domain: Domain,
    trials: Sequence[Trial],
    baseline: Trial | None,
    seconds: float,
) -> Outcome:
    incumbent = writer.winner()
    extras = [baseline.config] if baseline and baseline.right else []
    # A strategy that the user left out may be unsafe here, so the incumbent does not run with it.
    if incumbent and all(
        incumbent.config[s] in domain.choices[s] for s in HOST_PHASES if s in domain.choices
    ):
        extras.append(incumbent.config)
    eligible = [trial for trial in trials if trial.config in domain]
    notes = []

    given_data = scheduler.uses_given_data
    fields = _FIELDS_BEFORE_DOUBTING_THE_DATA if given_data else len(eligible) + 1
    entrants = _until_one_passes(scheduler, eligible, extras, seconds, fields, fresh=True)
    if given_data and entrants and not any(trial.right for trial in entrants):
        entrants = _until_one_passes(
            scheduler, eligible, extras, seconds, len(eligible) + 1, fresh=False
        )
        notes.append(
            "No finalist was right on rescaled inputs, so the run-off used yours as given."
        )
    elif failed := [trial for trial in entrants if not trial.right]:
        notes += [f"Failed in the run-off: {describe(t.config)}: {t.message}" for t in failed[:3]]

    right = [trial for trial in entrants if trial.right]
    if not right:
        writer.add_run_off(entrants, None)
        return Outcome(None, [], entrants, notes)
    held = incumbent.config if incumbent else None
    plain = baseline.config if baseline else None
    best, ties = decide([t for t in right if t.config in domain] or right, held, plain)
    stored: Config | None = decide(right, held, plain)[0].config
    if incumbent and all(trial.config != held for trial in entrants):
        # With no rounds in common, only a clear lead over the old figure takes the title.
        old_low = incumbent.interval_ms[0] if incumbent.interval_ms else incumbent.ms()
        if not (best.interval_ms and best.interval_ms[1] < old_low):
            stored = None
    writer.add_run_off(entrants, stored)
    if (kept := stored or held) and kept != best.config:
        notes.append(f"The database serves a config outside this run's limits: {describe(kept)}")
    return Outcome(best, ties, entrants, notes)


def _until_one_passes(
    scheduler: Scheduler,
    eligible: Sequence[Trial],
    extras: Sequence[Config],
    seconds: float,
    most_fields: int,
    fresh: bool,
) -> list[Trial]:
    """While every finalist fails, the next best take their places."""
    failed: list[Trial] = []
    passed: list[Trial] = []
    called: set[str] = set()
    for _ in range(most_fields):
        field = finalists([t for t in eligible if config_key(t.config) not in called])
        still_in = [extra for extra in extras if all(extra != trial.config for trial in failed)]
        if not field and (called or not still_in):
            break
        configs = {config_key(config): config for config in [*field, *still_in]}
        called |= set(configs)
        entrants = scheduler.run_off(list(configs.values()), seconds, fresh)
        failed += [trial for trial in entrants if not trial.right]
        passed = [with_interval(trial) for trial in entrants if trial.right]
        if any(trial.config in field and trial.config not in extras[:1] for trial in passed):
            break
    return passed + failed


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
    steady_ms = TransferCosts(trials).steady_ms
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
    entrants: Sequence[Trial], incumbent: Config | None, baseline: Config | None = None
) -> tuple[Trial, list[Trial]]:
    """The winner, and those that cannot be told apart from it.

    The incumbent wins a draw, but nothing wins with a longer time than the baseline's.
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
        if trial.config == incumbent and not (beaten and slower(trial, winner, "kernel_ms")):
            winner = trial
    for trial in entrants:
        if trial.config == baseline and trial.ms() < winner.ms():
            winner = trial
    return winner, [t for t in entrants if t is not winner and not slower(t, winner)]


def beats(winner: Trial, baseline: Trial) -> bool:
    """Whether the run-off has proved the winner faster. With no run-off, the medians decide."""
    in_run_off = winner.interval_ms and baseline.interval_ms
    return winner.ms() < baseline.ms() and (not in_run_off or slower(baseline, winner))
