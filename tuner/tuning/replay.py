"""Runs the search against recorded results, with no device."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import optuna
from numpy.typing import DTypeLike
from optuna.samplers import BaseSampler

from tuner.errors import RequestError
from tuner.formats.files import open_searches
from tuner.objective import checked_objective
from tuner.space.argument_types import TEXT, checked
from tuner.space.domain import TableDomain
from tuner.space.size import SizeLike
from tuner.store import reader
from tuner.store.location import PathLike, database_path
from tuner.store.records import StoredSearch, fastest
from tuner.store.selection import SearchFilter, only_one, title
from tuner.trial import PLAIN_HOST, Config, Trial, Value, value_order
from tuner.tuning.optimizer import Optimizer

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Replay:
    """What `replay` returns.

    Attributes:
        trials: The trials, in the order tried.
        times_ms: Their times, with `None` for a failure.
        optimum: The fastest trial of the whole recording.
        study: The `optuna.Study`.
        source: Names the search that was replayed.
    """

    trials: list[Trial]
    optimum: Trial
    study: optuna.Study
    source: str = ""

    @property
    def times_ms(self) -> list[float | None]:
        return [trial.time_ms for trial in self.trials]

    def share(self, after: int | None = None) -> float:
        """The best speed that was found, as a share of the optimum's.

        Args:
            after: Counts only this many first trials.
        """
        return self.optimum.ms() / min(trial.ms() for trial in self.trials[:after])


@dataclass(frozen=True)
class RecordedSpace:
    """The recorded trials of a space, with each config once."""

    choices: dict[str, tuple[Value, ...]]
    trials: list[Trial]

    @classmethod
    def of(cls, trials: Iterable[Trial]) -> Self:
        distinct = list(fastest(trials).values())
        # The sampler expects the host's parameters last.
        names = sorted(distinct[0].config if distinct else (), key=PLAIN_HOST.__contains__)
        distinct = [trial for trial in distinct if trial.config.keys() == {*names}]
        values = {name: {trial.config[name] for trial in distinct} for name in names}
        ordered = {n: sorted(vs, key=value_order) for n, vs in values.items()}
        return cls({name: tuple(vs) for name, vs in ordered.items()}, distinct)


class Recording:
    """Answers the optimizer from recorded trials, in place of a device."""

    def __init__(self, table: RecordedSpace, source: str = "") -> None:
        self._domain = TableDomain(table.choices, [trial.config for trial in table.trials])
        self._trials = {self._domain.row(trial.config): trial for trial in table.trials}
        self._optimum, self._source = min(table.trials, key=Trial.ms), source

    def search(
        self,
        trials: int,
        seed: int | None,
        sampler: str | BaseSampler = "model",
        history: Sequence[Sequence[Trial]] = (),
        workers: int = 1,
    ) -> Replay:
        """Trials end in the order in which they started, and a new one starts as each ends."""
        optimizer = Optimizer(self._domain, sampler, seed, history)
        tried: list[Trial] = []
        in_flight: list[Config] = []
        while True:
            if room := min(workers, trials - len(tried)) - len(in_flight):
                in_flight += optimizer.ask(room, in_flight)
            if not in_flight:
                break
            tried.append(self._trials[self._domain.row(in_flight.pop(0))])
            optimizer.tell(tried[-1])
        return Replay(tried, self._optimum, optimizer.study, self._source)


def read_table(file: File) -> RecordedSpace:
    with open_searches(Path(file)) as searches:
        return RecordedSpace.of(only_one(searches, None, SearchFilter()).read_trials(None))


@checked(space=TEXT)
def replay(
    file: File | None = None,
    *,
    trials: int = 100,
    workers: int = 1,
    seed: int | None = None,
    sampler: str | BaseSampler = "model",
    history: File | Sequence[File] = (),
    space: str | None = None,
    device: str | None = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    db: PathLike = None,
) -> Replay:
    """Runs a search against recorded results, to see how quickly a sampler finds the optimum.

    Args:
        file: Any file that `import_` reads. Without it, a stored search is replayed.
        trials: How many configs to try.
        workers: How many trials are in flight at once. The sampler learns only from ended ones.
        seed: Seeds the sampler.
        sampler: `"model"`, `"tpe"`, `"random"`, `"exhaustive"`, or an Optuna sampler object.
        history: Files with results of the same space from other devices.
        space: Picks the search of this space, if there are several.
        device: Picks the search of this device.
        size: Picks the search of this size.
        dtype: Picks the search of this element type.
        objective: Picks the search of this objective.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.

    Example:
        print(tuner.replay(space="add", device="h100", trials=10).share())
    """
    with _searches(file, space, db) as searches:
        goal = objective and checked_objective(objective, lambda: (s.objective for s in searches))
        search = only_one(searches, device, SearchFilter(size, dtype, goal))
        table = RecordedSpace.of(search.read_trials(None))
    if not any(trial.right for trial in table.trials):
        raise RequestError(f"Every config in {file or space} failed, so there is nothing to find.")
    others = []
    for path in [history] if isinstance(history, str | os.PathLike) else history:
        others += _history(Path(path), table)
    source = title(search) if search.space and search.device.name else str(file)
    return Recording(table, source).search(trials, seed, sampler, others, workers)


@contextmanager
def _searches(file: File | None, space: str | None, db: PathLike) -> Iterator[list[StoredSearch]]:
    if file is not None:
        with open_searches(Path(file)) as stored:
            searches = [s for s in stored if space in (None, s.space)]
            if not searches:
                raise RequestError(f"{file} has no search of {space or 'any space'}.")
            yield searches
    elif space is None:
        raise RequestError("Give a FILE to replay, or the --space of a search in the database.")
    else:
        with reader.open_reader(database_path(db)) as known:
            yield known.require(space)


def _history(path: Path, table: RecordedSpace) -> list[list[Trial]]:
    """Returns the file's searches that have the same parameters, ignoring letter case."""
    spelt = {name.lower(): name for name in table.choices}
    with open_searches(path) as stored:
        searches = [search.trials() for search in stored]
    found, missing = [], list(spelt)
    for trials in filter(None, searches):
        own = {name.lower(): name for name in trials[0].config}
        if not (missing := [name for name in spelt if name not in own and name not in PLAIN_HOST]):
            for trial in trials:
                trial.config.update(
                    {spelt[n]: trial.config.get(own[n], "") for n in spelt if n in own}
                )
            found.append(trials)
    if not found:
        raise RequestError(
            f"{path} has no column {missing[0]}. History must come from the same space."
        )
    return found
