"""Reads searches, rules and probes: from the user's database, and then the starter results."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import groupby, islice
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from tuner.errors import RequestError, suggestion
from tuner.hardware.device import Device
from tuner.objective import Objective, checked_objective
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.store import namesakes
from tuner.store.database import reading
from tuner.store.records import (
    RECENT_TRIALS,
    TIMES,
    Source,
    StoredDevice,
    StoredProbe,
    StoredRule,
    StoredSearch,
    StoredTrial,
    program_key,
)
from tuner.store.results_file import DeviceResults, naming_the_file
from tuner.store.starter import added_results, starter_results
from tuner.trial import Config, Timing, Trial, kernel_part

_HISTORY_SEARCHES = 8
_SUGGESTIONS = 2


class Reader:
    """Methods named `own` read only the database, and `added` only the files that a user adds."""

    def __init__(self, db: Connection | None, added: Sequence[Path] = ()) -> None:
        self._db, self._added = db, added

    @cached_property
    def _added_files(self) -> list[DeviceResults]:
        """Read apart from the starter results, because an exact lookup does not need those."""
        return added_results(self._added)

    @cached_property
    def _files(self) -> list[DeviceResults]:
        return [*self._added_files, *starter_results()]

    def own(self, most: int = -1, /, **equal: str) -> list[StoredSearch]:
        """The user's searches whose columns have the given values, the latest first."""
        return read_searches(self._db, most, **equal) if self._db else []

    def own_on(
        self, device: Device | StoredDevice, most: int = -1, /, **equal: str
    ) -> list[StoredSearch]:
        """Like `own`, but only the searches of that device."""
        if self._db is None:
            return []
        return self.own(most, device_id=namesakes.stored_id(self._db, device), **equal)

    def searches(self, space: str) -> list[StoredSearch]:
        shipped = (s for results in self._files for s in results.searches if s.space == space)
        return [*self.own(space=space), *shipped]

    def added(self, space: str) -> list[StoredSearch]:
        """The searches in the files that the user put in front of the starter results."""
        return [s for file in self._added_files for s in file.searches if s.space == space]

    def added_rules(self, space: str) -> list[StoredRule]:
        return [r for file in self._added_files for r in file.rules if r.space == space]

    def own_rules(self, space: str | None = None) -> list[StoredRule]:
        return read_rules(self._db, space) if self._db else []

    def rules(self, space: str) -> list[StoredRule]:
        shipped = (r for results in self._files for r in results.rules if r.space == space)
        return [*self.own_rules(space), *shipped]

    def sources(self, space: BaseSpace) -> list[StoredSearch | StoredRule]:
        return [*self.for_space(space), *self.rules(space.name)]

    def suggestions(self, problem: Problem) -> list[Config]:
        """What the rules of this kind of device choose at the problem's size.

        A space that starts from another one also gets that one's winners.
        """
        size, known = problem.size, []
        for stored in self.rules(problem.space.name):
            if stored.device.kind == problem.device.kind and stored.rule.nearest(size) == size:
                known += stored.rule.choices(size)[:1]
        if start := problem.space.starting_point(size):
            other = Problem(start.space, start.size, problem.device, problem.objective)
            known += map(start.translated, self._nearest_winner(other) + self.suggestions(other))
        adapted = (problem.adapted({**problem.default_memory, **config}) for config in known)
        return list(islice(filter(None, adapted), _SUGGESTIONS))

    def _nearest_winner(self, problem: Problem) -> list[Config]:
        """The winner of this device's search at the nearest size, as a list of one or none."""
        searches = [
            search
            for search in self.for_space(problem.space)
            if namesakes.is_same_device(search.device, problem.device)
            and problem.size.is_comparable(search.size.dims)
        ]
        if not searches:
            return []
        nearest = min(searches, key=lambda search: problem.size.distance(search.size.dims))
        return [winner.config for winner in islice(nearest.candidates(), 1)]

    def best_kernel(self, problem: Problem) -> Config | None:
        """The fastest kernel that other searches have timed on this device, at this size."""
        alike = (
            search
            for search in self.searches(problem.space.name)
            if (search.fingerprint, search.size) == (problem.space.fingerprint, problem.size)
            and namesakes.ran_on(search, problem.device)
            and (search.starter or search.objective != problem.objective)
        )
        trials = (trial for search in alike for trial in islice(search.candidates(), RECENT_TRIALS))
        fastest = min(trials, key=lambda trial: trial.ms("kernel_ms"), default=None)
        if fastest is None:
            return None
        return problem.adapted({**kernel_part(fastest.config), **problem.default_memory})

    def share(self, key: str) -> float | None:
        """What a search on two devices found under that key."""
        if self._db is None:
            return None
        row = self._db.execute("SELECT share FROM shares WHERE key = ?", [key]).fetchone()
        return float(row[0]) if row else None

    def for_space(self, space: BaseSpace) -> list[StoredSearch]:
        """Like `searches`, but a search that is older than a dimension gets its default."""

        def completed(search: StoredSearch) -> StoredSearch:
            size = search.size
            if search.foreign or not size.dims.keys() < space.dims.keys():
                return search
            return replace(search, size=Size({**space.dims, **size.dims}, size.dtype))

        return [*map(completed, self.searches(space.name))]

    def require(self, space: str) -> list[StoredSearch]:
        if searches := self.searches(space):
            return searches
        raise RequestError(
            f"No search of {space!r} is stored. {suggestion(space, self.space_names())} "
            "Search it, or import its results, first."
        )

    def space_names(self) -> list[str]:
        """Returns the names of all spaces with results, the user's own first."""
        shipped = (search for results in self._files for search in results.searches)
        own = sorted({search.space for search in self.own()})
        return [*dict.fromkeys([*own, *sorted(search.space for search in shipped)])]

    def own_probe(self, device: Device) -> Mapping[str, Any] | None:
        own = (probe for probe in self._own_probes() if namesakes.ran_on(probe, device))
        return next((probe.figures for probe in own), None)

    def probes(self) -> list[StoredProbe]:
        """One for each device and driver: the user's latest, or else the starter results'."""
        shipped = [probe for results in self._files for probe in results.probes]
        by_chip = {probe.chip: probe for probe in reversed(self._own_probes() + shipped)}
        return list(by_chip.values())

    def _own_probes(self) -> list[StoredProbe]:
        return read_probes(self._db) if self._db else []

    def history(self, problem: Problem) -> list[list[Trial]]:
        """Returns the trials of the space's other searches that are most like this one."""
        device, space = problem.device, problem.space
        this = (space.fingerprint, problem.size, problem.objective)

        def unlikeness(search: StoredSearch) -> tuple[object, ...]:
            comparable = problem.size.is_comparable(search.size.dims)
            return (
                not namesakes.is_same_device(search.device, device),
                search.fingerprint != space.fingerprint,
                search.size.dtype != problem.size.dtype,
                problem.size.distance(search.size.dims) if comparable else math.inf,
            )

        others = [
            s
            for s in self.for_space(space)
            if s.starter
            or (s.fingerprint, s.size, s.objective) != this
            or not namesakes.ran_on(s, device)
        ]
        # What suits a GPU is slow on a CPU. Use another kind of device only if there is no other.
        others = [s for s in others if s.device.kind == device.kind] or others
        tried = (_completed_trials(search, space) for search in sorted(others, key=unlikeness))
        useful = (trials for trials in tried if any(trial.right for trial in trials))
        return list(islice(useful, _HISTORY_SEARCHES))


def _completed_trials(search: StoredSearch, space: BaseSpace) -> list[Trial]:
    """A trial from before a parameter existed gets that parameter's default."""
    trials, defaults = search.trials(RECENT_TRIALS), space.defaults
    if search.foreign or search.fingerprint == space.fingerprint:
        return trials
    return [replace(trial, config={**defaults, **trial.config}) for trial in trials]


@contextmanager
def open_reader(path: Path, added: Sequence[Path] = ()) -> Iterator[Reader]:
    """`added` are results files or folders that go in front of the starter results."""
    with reading(path) as db:
        yield Reader(db, added)


def stored_objective(text: str | None, path: Path, added: Sequence[Path] = ()) -> Objective | None:
    """Checks an objective. A metric's name alone means the latest search for that metric."""

    def known() -> list[Objective]:
        with open_reader(path, added) as reader:
            shipped = (search for file in added_results(added) for search in file.searches)
            return [search.objective for search in (*reader.own(), *shipped)]

    return None if text is None else checked_objective(text, known)


# The database's tables


def read_searches(db: Connection, most: int = -1, /, **equal: str) -> list[StoredSearch]:
    """Returns the searches whose columns have the given values, the latest first."""
    conditions = " AND ".join(f"{column} = ?" for column in equal) or "true"
    query = (
        "SELECT id, space, fingerprint, device_id, driver, size, dtype, objective, flops, bytes "
        f"FROM searches WHERE {conditions} "
        "ORDER BY (SELECT max(id) FROM runs WHERE search_id = searches.id) DESC LIMIT ?"
    )
    rows = list(_query(db, query, [*equal.values(), most]))
    # Read the devices after the searches, because another process may add both at any time.
    devices = namesakes.devices_by_stored_id(db) if rows else {}
    return [
        StoredSearch(
            space=row["space"],
            fingerprint=row["fingerprint"],
            device=devices[row["device_id"]],
            driver=row["driver"],
            size=Size.parse(row["size"], row["dtype"]),
            objective=row["objective"],
            flops=row["flops"],
            traffic=row["bytes"],
            starter=False,
            candidates=partial(read_candidates, db, row["id"]),
            read_trials=partial(_trials, db, row["id"]),
            run_offs=partial(_run_offs, db, row["id"]),
            direct=cache(partial(_direct_winner, db, row["id"])),
            row_id=row["id"],
            source=partial(_source, db),
        )
        for row in rows
    ]


def read_rules(db: Connection, space: str | None = None) -> list[StoredRule]:
    """Returns the rules, the latest first."""
    query = "SELECT * FROM rules WHERE space = ifnull(?, space) ORDER BY id DESC"
    rows = list(_query(db, query, [space]))
    devices = namesakes.devices_by_stored_id(db) if rows else {}
    rules = []
    remedy = "Delete that row from the table rules, and search the range again."
    with naming_the_file("a rule in the database", remedy):
        for row in rows:
            row |= {"configs": json.loads(row["configs"]), "tree": json.loads(row["tree"])}
            device = devices[row["device_id"]]
            rules.append(StoredRule.of(row, device, row["driver"], starter=False))
    return rules


def read_probes(db: Connection) -> list[StoredProbe]:
    """Returns the probes, the latest first."""
    rows = db.execute(
        "SELECT device_id, driver, figures, started FROM probes ORDER BY started DESC, id DESC"
    ).fetchall()
    devices = namesakes.devices_by_stored_id(db)
    return [
        StoredProbe(devices[device], driver, json.loads(figures), starter=False, started=started)
        for device, driver, figures, started in rows
    ]


def read_candidates(db: Connection, search_id: int) -> Iterator[StoredTrial]:
    # Two queries, so that each can follow an index and stop early.
    for view in ("winners", "runners_up"):
        query = f"SELECT * FROM {view} WHERE search_id = ? ORDER BY rank"
        for row in _query(db, query, [search_id]):
            yield StoredTrial.of(_as_trial(row), row["plan_key"], won_run_off=view == "winners")


def with_samples(row: Mapping[str, Any]) -> Trial:
    """Turns a row of `trials` or `finalists` into a trial."""
    trial = _as_trial(row)
    if row["samples"] == "[]":
        return trial
    return replace(trial, samples=tuple(Timing(*sample) for sample in json.loads(row["samples"])))


def _as_trial(row: Mapping[str, Any]) -> Trial:
    """The views and `direct_winners` hold only right trials, and lack some of the columns."""
    metrics, launch_ms = row.get("metrics", "{}"), row.get("launch_ms", "{}")
    return Trial(
        json.loads(row["config"]),
        row.get("status", "ok"),
        row.get("message", ""),
        interval_ms=None if row.get("low_ms") is None else (row["low_ms"], row["high_ms"]),
        metrics={} if metrics == "{}" else json.loads(metrics),
        launch_ms={} if launch_ms == "{}" else json.loads(launch_ms),
        _stored_key=row.get("plan_key", ""),
        **{name: row[name] for name in TIMES},
    )


def _trials(db: Connection, search_id: int, most: int | None) -> Iterator[Trial]:
    """A trial that later failed a run-off gets that status. With `most`, samples are not read."""
    query = """
        SELECT *, (
            SELECT f.id FROM finalists AS f WHERE f.search_id = t.search_id
            AND f.config = t.config AND f.status != 'ok' AND f.run_id >= t.run_id
        ) AS overruled FROM trials AS t WHERE id IN (
            SELECT id FROM trials WHERE search_id = ? ORDER BY id DESC LIMIT ?
        ) ORDER BY id
        """
    for row in _query(db, query, [search_id, most or -1]):
        if row["overruled"]:
            failure = "SELECT status, message FROM finalists WHERE id = ?"
            status, message = db.execute(failure, [row["overruled"]]).fetchone()
            yield Trial(json.loads(row["config"]), status, message)
        else:
            yield _as_trial(row) if most else with_samples(row)


def _run_offs(db: Connection, search_id: int) -> list[list[Trial]]:
    query = "SELECT * FROM finalists WHERE search_id = ? ORDER BY run_id, id"
    by_run = groupby(_query(db, query, [search_id]), lambda row: row["run_id"])
    return [[with_samples(row) for row in entrants] for _, entrants in by_run]


def _direct_winner(db: Connection, search_id: int) -> Trial | None:
    rows = list(_query(db, "SELECT * FROM direct_winners WHERE search_id = ?", [search_id]))
    return _as_trial(rows[0]) if rows else None


def _source(db: Connection, plan_key: str) -> Source | None:
    query = "SELECT source, options FROM sources WHERE program_key = ?"
    row = db.execute(query, [program_key(plan_key)]).fetchone()
    return Source(*map(str, row)) if row else None


def _query(db: Connection, query: str, values: Sequence[object]) -> Iterator[dict[str, Any]]:
    cursor = db.execute(query, values)
    names = [column[0] for column in cursor.description]
    return (dict(zip(names, row, strict=True)) for row in cursor)
