"""The run-off: times the finalists, the baseline and the stored winner in turn, and picks one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tuner.space.domain import Domain
from tuner.store.writer import SearchWriter
from tuner.trial import (
    HOST_PHASES,
    Config,
    Trial,
    config_key,
    describe,
    host_part,
    slower,
    with_interval,
)
from tuner.tuning.finalists import finalists, with_best_kernels
from tuner.tuning.metrics import Metrics
from tuner.tuning.scheduler import Scheduler

# If this many sets of finalists all fail on rescaled data, the data is probably at fault.
_MOST_RUN_OFFS_ON_RESCALED_DATA = 3
# A faster kernel with other memory strategies wins a tie if its total is within this ratio.
_TIE_BREAK_RANGE = 1.03
# A winner's kernel is within this ratio of the best.
_GOOD_KERNEL = 1.1
# Figures from different run-offs differ by up to this ratio.
_CLEARLY = 1.05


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
    metrics: Metrics,
    trials: Sequence[Trial],
    baseline: Trial | None,
    seconds: float,
    known_kernel: Config | None = None,
) -> Outcome:
    """`known_kernel` is the best of other searches. It takes part even if it had no trial."""
    incumbent = writer.winner()
    extras = [baseline.config] if baseline and baseline.right else []
    # The stored winner takes part only if its strategies are allowed. Others may be unsafe here.
    if incumbent and all(
        incumbent.config[s] in domain.choices[s] for s in HOST_PHASES if s in domain.choices
    ):
        extras.append(incumbent.config)
    eligible = [trial for trial in trials if trial.config in domain]
    notes: list[str] = []
    if metrics.goal:
        favoured = finalists(eligible, metrics, scheduler.energy_seconds)
    else:
        favoured = with_best_kernels(eligible, extras, known_kernel, domain)

    given_data = scheduler.uses_given_data
    most = _MOST_RUN_OFFS_ON_RESCALED_DATA if given_data else len(eligible) + 1
    run_offs = partial(_until_one_passes, scheduler, metrics, eligible, favoured, extras, seconds)
    entrants = run_offs(most, fresh=True)
    if given_data and entrants and not any(trial.right for trial in entrants):
        entrants = run_offs(len(eligible) + 1, fresh=False)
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
    wins_ties = held if incumbent and incumbent.won_run_off else None
    plain = baseline.config if baseline else None

    def decided(among: Sequence[Trial]) -> tuple[Trial, list[Trial]]:
        # Of entrants with the same figure, the fastest wins.
        among = sorted(among, key=Trial.ms) if metrics.goal else among
        winner, level = decide([*map(metrics.for_run_off, among)], wins_ties, plain)
        own = {config_key(trial.config): trial for trial in among}
        return own[config_key(winner.config)], [own[config_key(trial.config)] for trial in level]

    best, ties = decided([t for t in right if t.config in domain] or right)
    stored: Config | None = decided(right)[0].config
    if incumbent and all(trial.config != held for trial in entrants):
        # The stored winner did not run. Replace it only if the new one is clearly better.
        stored = stored if _is_clearly_better(best, incumbent, metrics) else None
    writer.add_run_off(entrants, stored)
    if (kept := stored or held) and kept != best.config:
        notes.append(f"The database serves a config outside this run's limits: {describe(kept)}")
    return Outcome(best, ties, entrants, notes)


def _is_clearly_better(new: Trial, old: Trial, metrics: Metrics) -> bool:
    if metrics.goal:
        return _CLEARLY * metrics.cost(new.metrics) < metrics.cost(metrics.added(old).metrics)
    old_low = old.interval_ms[0] if old.interval_ms else old.ms()
    return bool(new.interval_ms and new.interval_ms[1] < old_low)


def _until_one_passes(
    scheduler: Scheduler,
    metrics: Metrics,
    eligible: Sequence[Trial],
    first: Sequence[Config],
    extras: Sequence[Config],
    seconds: float,
    most_without_a_pass: int,
    fresh: bool,
) -> list[Trial]:
    """Holds run-offs until a finalist passes. If all fail, the next best take their places."""
    failed: list[Trial] = []
    passed: list[Trial] = []
    called: set[str] = set()
    for number in range(len(eligible) + 1):
        # While even the baseline fails, the data may be at fault.
        if number >= most_without_a_pass and not passed:
            break
        left = [trial for trial in eligible if config_key(trial.config) not in called]
        chosen = finalists(left, metrics, scheduler.energy_seconds) if number else first
        still_in = [extra for extra in extras if all(extra != trial.config for trial in failed)]
        if not chosen and (called or not still_in):
            break
        configs = {config_key(config): config for config in [*chosen, *still_in]}
        called |= set(configs)
        entrants = scheduler.run_off(list(configs.values()), seconds, fresh)
        failed += [trial for trial in entrants if not trial.right]
        passed = [metrics.added(with_interval(trial)) for trial in entrants if trial.right]
        # Stop if all finalists passed, or if one that is not the baseline did.
        survivors = [trial.config for trial in passed if trial.config in chosen]
        if len(survivors) == len(chosen) or any(each not in extras[:1] for each in survivors):
            break
    return passed + failed


def _memory(trial: Trial) -> Config:
    return host_part(trial.config)


def decide(
    entrants: Sequence[Trial], incumbent: Config | None, baseline: Config | None = None
) -> tuple[Trial, list[Trial]]:
    """Returns the winner, and the entrants that cannot be told apart from it.

    The stored winner wins a tie, and so does a baseline with a shorter time. But neither does so
    with a poor kernel.
    """
    leader = min(entrants, key=Trial.ms)
    level = [trial for trial in entrants if not slower(trial, leader)]
    # Among tied entrants take the fastest kernel, because noisy transfers can hide it.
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
    if _memory(winner):
        winner = _with_a_good_kernel(winner, entrants, winner.config == baseline)
    return winner, [t for t in entrants if t is not winner and not slower(t, winner)]


def _with_a_good_kernel(winner: Trial, entrants: Sequence[Trial], is_baseline: bool) -> Trial:
    """A poor kernel stays only if its whole call is clearly faster than each good kernel's."""
    fastest = min(entrants, key=lambda trial: trial.ms("kernel_ms"))
    good = [t for t in entrants if t.ms("kernel_ms") <= _GOOD_KERNEL * fastest.ms("kernel_ms")]
    if winner in good or (is_baseline and not slower(winner, fastest, "kernel_ms")):
        return winner
    level = (
        trial
        for trial in good
        if trial.ms() <= _TIE_BREAK_RANGE * winner.ms()
        or (_memory(trial) == _memory(winner) and not slower(trial, winner))
    )
    return min(level, key=Trial.ms, default=winner)
