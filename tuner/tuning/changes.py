"""What has changed since a winner was stored, and how a new winner compares with it."""

from typing import NamedTuple

from tuner.space.problem import Problem
from tuner.store.reader import Reader
from tuner.store.records import StoredSearch, StoredTrial, split_key
from tuner.text import milliseconds
from tuner.trial import Trial, describe


class Stored(NamedTuple):
    search: StoredSearch
    winner: StoredTrial

    def source_changed(self, problem: Problem) -> bool:
        """The launches count as a part of the source."""
        config, key = problem.adapted(self.winner.config), split_key(self.winner.plan_key)[0]
        if config is None or self.search.fingerprint != problem.space.fingerprint:
            return True
        return bool(key) and key != problem.plan(config).key


def latest(reader: Reader, problem: Problem) -> Stored | None:
    """The user's latest winner for this problem, under any source and driver."""
    size = {"size": problem.size.text, "dtype": problem.size.dtype, "objective": problem.objective}
    searches = reader.own(space=problem.space.name, device_id=problem.device.id, **size)
    return next((Stored(x, trial) for x in searches for trial in x.candidates()), None)


def comparison(before: Stored, problem: Problem, best: Trial) -> str:
    """A note for a search's summary, or "" if neither the source nor the driver has changed."""
    old, driver = before.winner, before.search.driver
    changes = ["the source changed"] * before.source_changed(problem)
    changes += [f"the driver changed from {driver}"] * (driver != problem.device.driver)
    if not changes:
        return ""
    (old_low, old_high), (low, high) = (x.interval_ms or (x.ms(), x.ms()) for x in (old, best))
    if high < old_low:
        verdict = f"is {old.ms() / best.ms():.2f}× as fast"
    elif low > old_high:
        verdict = f"takes {best.ms() / old.ms():.2f}× as long"
    else:
        verdict = "is not clearly faster or slower"
    config = "the same config" if old.config == best.config else describe(old.config)
    return (
        f"Before {' and '.join(changes)}, the winner took {milliseconds(old.ms())}, with {config}. "
        f"The new winner {verdict}, by times that were not taken side by side."
    )
