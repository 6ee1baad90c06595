"""The run-off: finalists, baseline and stored best, in turn and on fresh data."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.fleet.pool import Pool
from tuner.search import verdict
from tuner.space.domain import Domain
from tuner.store.writer import SearchWriter
from tuner.trial import HOST_PHASES, Config, Trial, config_key, describe

# If whole fields of finalists keep failing on rescaled data, the data is the likelier fault.
_FIELDS_BEFORE_DOUBTING_THE_DATA = 3


@dataclass(frozen=True)
class Outcome:
    best: Trial | None
    ties: list[Trial]
    entrants: list[Trial]
    notes: list[str]


def run_off(
    pool: Pool,
    writer: SearchWriter,
    domain: Domain,
    trials: Sequence[Trial],
    baseline: Trial | None,
    seconds: float,
) -> Outcome:
    holder = writer.winner()
    guests = [baseline.config] if baseline and baseline.right else []
    # A strategy that the user left out may be unsafe here, so the holder does not run with it.
    if holder and all(
        holder.config[s] in domain.choices[s] for s in HOST_PHASES if s in domain.choices
    ):
        guests.append(holder.config)
    eligible = [trial for trial in trials if trial.config in domain]
    notes = []

    given_data = pool.uses_given_data
    fields = _FIELDS_BEFORE_DOUBTING_THE_DATA if given_data else len(eligible) + 1
    entrants = _until_one_passes(pool, eligible, guests, seconds, fields, fresh=True)
    if given_data and entrants and not any(trial.right for trial in entrants):
        entrants = _until_one_passes(
            pool, eligible, guests, seconds, len(eligible) + 1, fresh=False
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
    held = holder.config if holder else None
    plain = baseline.config if baseline else None
    best, ties = verdict.decide([t for t in right if t.config in domain] or right, held, plain)
    stored: Config | None = verdict.decide(right, held, plain)[0].config
    if holder and all(trial.config != held for trial in entrants):
        # With no rounds in common, only a clear lead over the old figure takes the title.
        old_low = holder.interval_ms[0] if holder.interval_ms else holder.ms()
        if not (best.interval_ms and best.interval_ms[1] < old_low):
            stored = None
    writer.add_run_off(entrants, stored)
    if (kept := stored or held) and kept != best.config:
        notes.append(f"The database serves a config outside this run's limits: {describe(kept)}")
    return Outcome(best, ties, entrants, notes)


def _until_one_passes(
    pool: Pool,
    eligible: Sequence[Trial],
    guests: Sequence[Config],
    seconds: float,
    most_fields: int,
    fresh: bool,
) -> list[Trial]:
    """While every finalist fails, the next best take their places."""
    failed: list[Trial] = []
    passed: list[Trial] = []
    called: set[str] = set()
    for _ in range(most_fields):
        field = verdict.finalists([t for t in eligible if config_key(t.config) not in called])
        still_in = [guest for guest in guests if all(guest != trial.config for trial in failed)]
        if not field and (called or not still_in):
            break
        configs = {config_key(config): config for config in [*field, *still_in]}
        called |= set(configs)
        entrants = pool.run_off(list(configs.values()), seconds, fresh)
        failed += [trial for trial in entrants if not trial.right]
        passed = [verdict.with_interval(trial) for trial in entrants if trial.right]
        if any(trial.config in field and trial.config not in guests[:1] for trial in passed):
            break
    return passed + failed
