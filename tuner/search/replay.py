"""Runs the search against a recorded table, with no device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.samplers import BaseSampler

from tuner.errors import RequestError
from tuner.search.budget import check_numbers
from tuner.search.explorer import Explorer
from tuner.space.domain import TableDomain
from tuner.store.table import Table, read_table
from tuner.trial import Trial


@dataclass(frozen=True)
class Replay:
    """`trials` are in the order tried. `optimum` is the table's best."""

    trials: list[Trial]
    optimum: Trial
    study: optuna.Study

    @property
    def times_ms(self) -> list[float | None]:
        return [trial.time_ms for trial in self.trials]

    def share(self, after: int | None = None) -> float:
        """The optimum's time over the best time among the first `after` trials."""
        return self.optimum.ms() / min(trial.ms() for trial in self.trials[:after])


class Recording:
    """A table that stands in for a device."""

    def __init__(self, table: Table) -> None:
        self._domain = TableDomain(table.choices, [trial.config for trial in table.trials])
        self._trials = {self._domain.row(trial.config): trial for trial in table.trials}
        self._optimum = min(table.trials, key=Trial.ms)

    def search(
        self,
        trials: int,
        seed: int | None,
        sampler: str | BaseSampler = "model",
        history: Sequence[Sequence[Trial]] = (),
    ) -> Replay:
        explorer = Explorer(self._domain, sampler, seed, history)
        tried: list[Trial] = []
        while len(tried) < trials and (configs := explorer.ask(1)):
            tried.append(self._trials[self._domain.row(configs[0])])
            explorer.tell(tried[-1])
        return Replay(tried, self._optimum, explorer.study)


def replay(
    file: str | os.PathLike[str],
    *,
    trials: int = 100,
    seed: int | None = None,
    sampler: str | BaseSampler = "model",
    history: Sequence[str | os.PathLike[str]] = (),
) -> Replay:
    """Searches the CSV table `file`. `history` names tables of the same space from elsewhere."""
    check_numbers(trials=trials, seed=seed)
    table = read_table(Path(file))
    if not any(trial.right for trial in table.trials):
        raise RequestError(f"Every config in {file} failed, so there is nothing to find.")
    others = []
    for path in [history] if isinstance(history, str | os.PathLike) else history:
        other = read_table(Path(path))
        if missing := [name for name in table.choices if name not in other.choices]:
            raise RequestError(
                f"{path} has no column {missing[0]}. History must come from the same space."
            )
        others.append(other.trials)
    return Recording(table).search(trials, seed, sampler, others)
