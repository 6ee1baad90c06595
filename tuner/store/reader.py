"""Reads searches, rules and probes: from the user's database, and then the starter results."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain, groupby, islice
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from tuner.errors import RequestError, suggestion
from tuner.hardware.device import Device
from tuner.objective import Objective, checked_objective
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.store import database, results_file
from tuner.store.database import reading
from tuner.store.records import (
    RECENT_TRIALS,
    StoredProbe,
    StoredRule,
    StoredSearch,
    StoredTrial,
    as_trial,
)
from tuner.store.results_file import DeviceResults
from tuner.store.starter import added_results, starter_results
from tuner.trial import Config, Timing, Trial, kernel_part

_HISTORY_SEARCHES = 8
_SUGGESTIONS = 2


class Reader:
    def __init__(self, db: Connection | None, added: Sequence[Path] = ()) -> None:
        self._db, self._added = db, added

    @cached_property
    def _added_files(self) -> list[DeviceResults]:
        """Apart from the starter results, which an exact lookup need not read."""
        return added_results(self._added)

    @cached_property
    def _files(self) -> list[DeviceResults]:
        return [*self._added_files, *starter_results()]

    def own(self, most: int = -1, /, **equal: str) -> list[StoredSearch]:
        """The user's searches whose columns have the given values, the latest first."""
        allowed = {column: [value] for column, value in equal.items()}
        if wanted := equal.get("device_id"):
            allowed["device_id"] += [old for old, new in self._new_ids.items() if new == wanted]
        return [*read_searches(self._db, most, allowed).values()] if self._db else []

    @cached_property
    def _new_ids(self) -> dict[str, str]:
        stored = database.read_devices(self._db) if self._db else {}
        return {key: device.id for key, device in stored.items() if key != device.id}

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

    def sources(self, space: Space) -> list[StoredSearch | StoredRule]:
        return [*self.for_space(space), *self.rules(space.name)]

    def suggestions(self, problem: Problem) -> list[Config]:
        """What the rules of this kind of device choose at the problem's size.

        A space that starts from another one also gets that one's winners.
        """
        size, kind = problem.size, problem.device.kind
        rules = (each.rule for each in self.rules(problem.space.name) if each.device.kind == kind)
        chosen = (rule.choices(size)[:1] for rule in rules if rule.nearest(size) == size)
        known = [config for each in chosen for config in each]
        if start := problem.space.starting_point(size):
            other = Problem(start.space, start.size, problem.device, problem.objective)
            here = (s for s in self.for_space(start.space) if s.device.id == problem.device.id)
            alike = (s for s in here if start.size.is_comparable(s.size.dims))
            nearest = sorted(alike, key=lambda s: start.size.distance(s.size.dims))[:1]
            winners = (trial.config for s in nearest for trial in islice(s.candidates(), 1))
            known += map(start.translated, [*winners, *self.suggestions(other)])
        configs = ({**problem.default_memory, **config} for config in known)
        return [*islice(filter(None, map(problem.adapted, configs)), _SUGGESTIONS)]

    def best_kernel(self, problem: Problem) -> Config | None:
        """The fastest kernel that other searches have timed on this device, at this size."""
        this = (problem.space.fingerprint, problem.device.model, problem.size)
        alike = (
            search
            for search in self.searches(problem.space.name)
            if (search.fingerprint, search.model, search.size) == this
            and (search.starter or search.objective != problem.objective)
        )
        trials = (trial for search in alike for trial in islice(search.candidates(), RECENT_TRIALS))
        fastest = min(trials, key=lambda trial: trial.ms("kernel_ms"), default=None)
        if fastest is None:
            return None
        return problem.adapted({**kernel_part(fastest.config), **problem.default_memory})

    def share(self, key: str) -> float | None:
        """What a search on two devices found under that key."""
        query = "SELECT share FROM shares WHERE key = ?"
        rows = _rows_of_format_2(self._db, query, key) if self._db else []
        return next((row["share"] for row in rows), None)

    def for_space(self, space: Space) -> list[StoredSearch]:
        """Like `searches`. One from before a dimension existed gets that dimension's default."""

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
        own = read_probes(self._db) if self._db else []
        return next((p.figures for p in own if p.model == device.model), None)

    def probes(self) -> list[StoredProbe]:
        """One for each device and driver: the user's latest, or else the starter results'."""
        own = read_probes(self._db) if self._db else []
        shipped = [probe for results in self._files for probe in results.probes]
        return [*{p.model: p for p in reversed([*own, *shipped])}.values()]

    def history(self, problem: Problem) -> list[list[Trial]]:
        """Returns the trials of the space's other searches that are most like this one."""
        device, space = problem.device, problem.space
        this = (space.fingerprint, device.model, problem.size, problem.objective)

        def unlikeness(search: StoredSearch) -> tuple[object, ...]:
            comparable = problem.size.is_comparable(search.size.dims)
            return (
                search.device.id != device.id,
                search.fingerprint != space.fingerprint,
                search.size.dtype != problem.size.dtype,
                problem.size.distance(search.size.dims) if comparable else math.inf,
            )

        others = [
            s
            for s in self.for_space(space)
            if s.starter or (s.fingerprint, s.model, s.size, s.objective) != this
        ]
        # What suits a GPU is slow on a CPU. Use another kind of device only if there is no other.
        others = [s for s in others if s.device.kind == device.kind] or others
        tried = (_completed_trials(search, space) for search in sorted(others, key=unlikeness))
        return list(islice((t for t in tried if any(x.right for x in t)), _HISTORY_SEARCHES))


def _completed_trials(search: StoredSearch, space: Space) -> list[Trial]:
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


def read_searches(
    db: Connection, most: int, allowed: Mapping[str, Sequence[str]]
) -> dict[int, StoredSearch]:
    """Returns the searches whose columns have an allowed value, by id, the latest first."""
    terms = (f"{column} IN ({', '.join('?' * len(values))})" for column, values in allowed.items())
    rows = db.execute(
        "SELECT id, space, fingerprint, device_id, driver, size, dtype, objective, flops, bytes "
        f"FROM searches WHERE {' AND '.join(terms) or 'true'} "
        "ORDER BY (SELECT max(id) FROM runs WHERE search_id = searches.id) DESC LIMIT ?",
        [*chain(*allowed.values()), most],
    ).fetchall()
    # Read the devices after the searches, because another process may add both at any time.
    known = database.read_devices(db) if rows else {}
    return {
        key: StoredSearch(
            space,
            fingerprint,
            known[device],
            driver,
            Size.parse(size, dtype),
            objective,
            flops,
            traffic,
            starter=False,
            candidates=partial(read_candidates, db, key),
            read_trials=partial(_trials, db, key),
            run_offs=partial(_run_offs, db, key),
            direct=cache(partial(_direct_winner, db, key)),
        )
        for key, space, fingerprint, device, driver, size, dtype, objective, flops, traffic in rows
    }


def _query(db: Connection, query: str, values: Sequence[object]) -> Iterator[dict[str, Any]]:
    cursor = db.execute(query, values)
    names = [column[0] for column in cursor.description]
    return (dict(zip(names, row, strict=True)) for row in cursor)


def read_candidates(db: Connection, search_id: int) -> Iterator[StoredTrial]:
    # Two queries, so that each can follow an index and stop early.
    for half in ("winners", "runners_up"):
        query = f"SELECT * FROM {half} WHERE search_id = ? ORDER BY rank"
        for row in _query(db, query, [search_id]):
            yield StoredTrial.of(
                as_trial(json.loads(row["config"]), row), row["plan_key"], half == "winners"
            )


def _trials(db: Connection, search_id: int, most: int | None) -> Iterator[Trial]:
    """A trial that later failed a run-off gets that status. With `most`, samples are not read."""
    query = """
        SELECT *, (
            SELECT status FROM finalists AS f WHERE f.search_id = t.search_id
            AND f.config = t.config AND f.status != 'ok' AND f.run_id >= t.run_id
        ) AS overruled FROM trials AS t WHERE id IN (
            SELECT id FROM trials WHERE search_id = ? ORDER BY id DESC LIMIT ?
        ) ORDER BY id
        """
    for row in _query(db, query, [search_id, most or -1]):
        config = json.loads(row["config"])
        if row["overruled"]:
            yield Trial(config, row["overruled"])
        else:
            yield as_trial(config, row) if most else with_samples(config, row)


def with_samples(config: Mapping[str, Any], row: Mapping[str, Any]) -> Trial:
    trial = as_trial(config, row)
    if row["samples"] == "[]":
        return trial
    return replace(trial, samples=tuple(Timing(*sample) for sample in json.loads(row["samples"])))


def _run_offs(db: Connection, search_id: int) -> list[list[Trial]]:
    rows = _query(
        db, "SELECT * FROM finalists WHERE search_id = ? ORDER BY run_id, id", [search_id]
    )
    return [
        [with_samples(json.loads(row["config"]), row) for row in entrants]
        for _, entrants in groupby(rows, lambda row: row["run_id"])
    ]


def _rows_of_format_2(db: Connection, query: str, value: object) -> list[dict[str, Any]]:
    """A reader does not migrate, so a database of format 1 lacks the table."""
    has_table = db.execute("PRAGMA user_version").fetchone()[0] >= 2
    return list(_query(db, query, [value])) if has_table else []


def _direct_winner(db: Connection, search_id: int) -> Trial | None:
    rows = _rows_of_format_2(db, "SELECT * FROM direct_winners WHERE search_id = ?", search_id)
    return next((as_trial(json.loads(row["config"]), row) for row in rows), None)


def read_rules(db: Connection, space: str | None = None) -> list[StoredRule]:
    """Returns the rules, the latest first."""
    query = "SELECT * FROM rules WHERE space = ifnull(?, space) ORDER BY id DESC"
    rows = _rows_of_format_2(db, query, space)
    known = database.read_devices(db) if rows else {}
    remedy = "Delete that row from the table rules, and search the range again."
    with results_file.naming_the_file("a rule in the database", remedy):
        parsed = [{**row, **{x: json.loads(row[x]) for x in ("configs", "tree")}} for row in rows]
        return [StoredRule.of(row, known[row["device_id"]], row["driver"], False) for row in parsed]


def read_probes(db: Connection) -> list[StoredProbe]:
    """Returns the probes, the latest first."""
    rows = db.execute(
        "SELECT device_id, driver, figures FROM probes ORDER BY started DESC, id DESC"
    ).fetchall()
    known = database.read_devices(db)
    return [
        StoredProbe(known[device], driver, json.loads(figures), starter=False)
        for device, driver, figures in rows
    ]
