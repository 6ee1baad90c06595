"""Writes to the database: the trials of a running search, probes, and results from elsewhere."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from itertools import chain
from typing import Any

from sqlite_utils import Database as Database

from tuner.hardware.device import Device
from tuner.objective import figure
from tuner.space.fingerprint import check_key, fingerprint, verdict_key
from tuner.space.plan import Arrays
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.space.size import Size
from tuner.store import database, reader
from tuner.store.database import transaction
from tuner.store.records import (
    PASSED_CASES,
    TIMES,
    StoredDevice,
    StoredProbe,
    StoredRule,
    StoredSearch,
    StoredTrial,
    split_key,
)
from tuner.trial import Config, Trial, config_key

Row = dict[str, Any]
_TRIAL_COLUMNS = ("config", "plan_key", "status", "message", *TIMES, "samples", "metrics")
COLUMNS = {"trials": _TRIAL_COLUMNS, "finalists": (*_TRIAL_COLUMNS, "low_ms", "high_ms", "won")}


def add_probe(db: Database, device: Device, figures: Mapping[str, Any]) -> None:
    row = probe_row(*device.model, figures)
    with transaction(db.conn):
        database.add_device(db, StoredDevice.of(device), update=True)
        db.table("probes").insert(row)


def add_rule(db: Database, problem: Problem, rule: Rule) -> None:
    """Replaces an earlier rule for the same range. The problem's size gives only the dtype."""
    space, device = problem.space, problem.device
    key = (space.name, space.fingerprint, StoredDevice.of(device), device.driver)
    row = _rule_row(StoredRule(*key, problem.size.dtype, problem.objective, rule, starter=False))
    with transaction(db.conn):
        db.table("rules").insert(row, replace=True)


def merge_rule(db: Database, stored: StoredRule) -> bool:
    """Adds a rule from elsewhere, unless the database has its own for the same range."""
    database.add_device(db, stored.device)
    before = db.table("rules").count
    return bool(db.table("rules").insert(_rule_row(stored), ignore=True).count > before)


def _rule_row(stored: StoredRule) -> Row:
    texts = {"configs": json.dumps(stored.rule.configs), "tree": json.dumps(stored.rule.tree)}
    return {**stored.row(), **texts, "device_id": stored.device.id, "driver": stored.driver}


class SearchWriter:
    def __init__(
        self,
        db: Database,
        problem: Problem,
        *,
        fresh: bool,
        timeout: float,
        inputs: Arrays | None = None,
    ) -> None:
        """Starts a new run of the problem's search. `inputs` is the user's own test data."""
        self._db, self._problem, self._timeout = db, problem, timeout
        self._check_key = check_key(problem.space)
        # Of all that decides whether a trial is right.
        self.run_key = fingerprint(self._check_key, inputs or {})
        # Right trials that were checked against another reference or tolerance. `resumed` fills it.
        self.stale: list[Trial] = []
        space, device = problem.space, problem.device
        key = (space.name, space.fingerprint, device.id, device.driver)
        with transaction(db.conn):
            database.add_device(db, StoredDevice.of(device), update=True)
            work = (problem.flops, problem.traffic)
            self.search_id = _search_id(db, *key, problem.size, problem.objective, work)
            run = {"fresh": fresh, "timeout_s": timeout, "check_key": self.run_key}
            self._run_id = _add_run(db, self.search_id, run)

    def resumed(self) -> list[Trial]:
        """Returns the stored trials that still hold. A failure in a run-off overrides a trial."""
        trials: dict[str, Trial] = {}
        columns = ", ".join(["t.id", "run_id", *_TRIAL_COLUMNS])
        stored = self._db.query(
            f"""
            SELECT t.*, runs.timeout_s, runs.check_key FROM (
                SELECT {columns}, 0 AS run_off FROM trials AS t WHERE search_id = :search
                UNION ALL
                SELECT {columns}, 1 FROM finalists AS t WHERE search_id = :search AND status != 'ok'
            ) AS t JOIN runs ON runs.id = t.run_id
            WHERE run_id >= (
                SELECT ifnull(max(id), 0) FROM runs WHERE search_id = :search AND fresh
            )
            ORDER BY run_id, run_off, t.id
            """,
            {"search": self.search_id},
        )
        for row in stored:
            if config := self._current(json.loads(row["config"]), row["plan_key"]):
                trial = reader.with_samples(config, row)
                if self._still_holds(trial, row):
                    trials[config_key(config)] = trial
                else:
                    trials.pop(config_key(config), None)
                    self.stale += [trial] * trial.right
        return list(trials.values())

    def _still_holds(self, trial: Trial, row: dict[str, Any]) -> bool:
        """A failure is tried again after a change to the reference, the data or the timeout.

        A right trial of release 0.1 has no verdict key. It is kept, and the run-off checks it.
        """
        if trial.status in ("compile_error", "launch_error"):
            return True
        key = split_key(row["plan_key"])[1]
        if key and key != verdict_key(self._problem, trial.config, self._check_key):
            return False
        if trial.status == "timeout":
            return bool(row["timeout_s"] >= self._timeout)
        return trial.right or row["check_key"] == self.run_key

    def winner(self) -> StoredTrial | None:
        """What a lookup would serve. Before the first run-off, that is the fastest trial."""
        for candidate in reader.read_candidates(self._db.conn, self.search_id):
            if config := self._current(candidate.config, candidate.plan_key):
                return replace(candidate, config=config)
        return None

    def _current(self, stored: Mapping[str, Any], plan_key: str) -> Config | None:
        """Returns the config, if the space still turns it into the plan that was measured."""
        config = self._problem.from_stored(stored)
        timed = split_key(plan_key)[0]
        return config if config and self._problem.plan(config).key == timed else None

    def add(self, trial: Trial) -> None:
        self._insert("trials", [trial_row(trial, self._plan_key(trial, self._check_key))])

    def add_run_off(self, entrants: Sequence[Trial], winner: Config | None) -> None:
        # A reference with a cache or a counter has a new key by now. `load` will compute that one.
        keys = {True: check_key(self._problem.space), False: self._check_key}
        new = [
            finalist_row(t, self._plan_key(t, keys[t.right]) + PASSED_CASES, t.config == winner)
            for t in entrants
        ]
        self._insert("finalists", new)
        # Only a run-off measures energy. Exports and reports read it from the trials.
        update = "UPDATE trials SET metrics = ? WHERE search_id = ? AND config = ? AND time_ms"
        for row in (row for row, trial in zip(new, entrants, strict=True) if trial.energy_j):
            self._db.execute(update, [row["metrics"], self.search_id, row["config"]])

    def set_direct(self, winner: Trial) -> None:
        with transaction(self._db.conn):
            self._db.table("direct_winners").insert(
                _direct_row(self.search_id, winner), replace=True
            )

    def _plan_key(self, trial: Trial, check_key: str) -> str:
        problem, config = self._problem, trial.config
        return f"{problem.plan(config).key}-{verdict_key(problem, config, check_key)}"

    def _insert(self, table: str, new: Sequence[Row]) -> None:
        with transaction(self._db.conn):
            _add(self._db, table, self.search_id, self._run_id, new)


def _search_id(
    db: Database,
    space: str,
    fingerprint: str,
    device_id: str,
    driver: str,
    size: Size,
    objective: str,
    work: tuple[float | None, float | None],
) -> int:
    """Returns the search's id, and adds the search if it is new. `work` is its flops and bytes."""
    key = {
        "space": space,
        "fingerprint": fingerprint,
        "device_id": device_id,
        "driver": driver,
        "size": size.text,
        "dtype": size.dtype,
        "objective": objective,
    }
    db.table("searches").insert({**key, "flops": work[0], "bytes": work[1]}, ignore=True)
    where = " AND ".join(f"{column} = :{column}" for column in key)
    return int(db.execute(f"SELECT id FROM searches WHERE {where}", key).fetchone()[0])


def _direct_row(search_id: int, winner: Trial) -> Row:
    times = {name: getattr(winner, name) for name in TIMES}
    return {"search_id": search_id, "config": config_key(winner.config), **times}


def add_shares(db: Database, rows: Iterable[Row]) -> None:
    with transaction(db.conn):
        for row in rows:
            db.table("shares").insert(row, replace=True)


def probe_row(device_id: str, driver: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    return {"device_id": device_id, "driver": driver, "figures": json.dumps(figures)}


def trial_row(trial: Trial, plan_key: str) -> dict[str, Any]:
    samples = [[round(ms, 6) for ms in astuple(sample)] for sample in trial.samples]
    return {
        "config": config_key(trial.config),
        "plan_key": plan_key,
        "status": trial.status,
        "message": trial.message,
        **{name: getattr(trial, name) for name in TIMES},
        "samples": json.dumps(samples) if samples else "[]",
        "metrics": json.dumps(trial.metrics) if trial.metrics else "{}",
    }


def finalist_row(trial: Trial, plan_key: str, won: bool) -> dict[str, Any]:
    low, high = trial.interval_ms or (None, None)
    return {**trial_row(trial, plan_key), "low_ms": low, "high_ms": high, "won": won}


def merge_probe(db: Database, probe: StoredProbe, started: str | None = None) -> bool:
    row = probe_row(*probe.model, probe.figures)
    query = "SELECT 1 FROM probes WHERE (device_id, driver, figures) = (?, ?, ?)"
    if db.execute(query, [*row.values()]).fetchall():
        return False
    database.add_device(db, probe.device)
    db.table("probes").insert({**row, "started": started} if started else row)
    return True


def copy_probes(db: Database, source: Database) -> int:
    dates = source.execute("SELECT started FROM probes ORDER BY started DESC, id DESC").fetchall()
    pairs = [*zip(reader.read_probes(source.conn), dates, strict=True)]
    return sum(merge_probe(db, probe, started) for probe, (started,) in reversed(pairs))


def merge_search(db: Database, search: StoredSearch) -> int:
    """Adds a search from a file. Returns the number of new trials."""
    with _merging(db, search) as search_id:

        def as_a_run(table: str, new: Iterator[Row]) -> int:
            if (first := next(new, None)) is None:
                return 0
            run = {"fresh": False, "timeout_s": 0, "check_key": ""}
            return _add(db, table, search_id, _add_run(db, search_id, run), chain([first], new))

        trials = _with_earlier_names(db, search) if search.foreign else search.read_trials(None)
        known = _known(db, "trials", search_id)
        added = as_a_run("trials", _new((trial_row(trial, "") for trial in trials), known))
        if not search.foreign:
            winner, known = next(search.candidates()), _known(db, "finalists", search_id)
            title = [finalist_row(winner, winner.plan_key, won=True)]
            run_offs = [[finalist_row(t, "", won=False) for t in r] for r in search.run_offs()]
            # Add a run-off whole or not at all, because its times compare only with each other.
            for entrants in [*run_offs, title]:
                if any(_new(entrants, known)):
                    as_a_run("finalists", iter(entrants))
        return added


def copy_search(db: Database, source: Database, source_id: int, search: StoredSearch) -> int:
    """Adds a search from another database, run by run. Returns the number of new trials."""
    with _merging(db, search) as search_id:
        query = "SELECT * FROM runs WHERE search_id = ? ORDER BY id"
        same: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for run in db.query(query, [search_id]):
            same[_run_key(run)].append(run["id"])
        # An imported `--fresh` run must not stop a local search from resuming its own trials.
        keeps_fresh, added = not same, 0
        for run in source.query(query, [source_id]):
            if twins := same[_run_key(run)]:
                run_id = twins.pop(0)
            else:
                own = {name: run[name] for name in ("started", "timeout_s", "check_key")}
                fresh = keeps_fresh and run["fresh"]
                run_id = _add_run(db, search_id, {**own, "fresh": fresh})
            for table in COLUMNS:
                known = _known(db, table, search_id, f"AND run_id = {run_id}")
                own_rows = f"{select_all(source, table)} WHERE search_id = ? AND run_id = ?"
                wanted = source.query(f"{own_rows} ORDER BY id", [source_id, run["id"]])
                count = _add(db, table, search_id, run_id, _new(wanted, known))
                added += count * (table == "trials")
        return added


def select_all(db: Database, table: str) -> str:
    """The query for a table's `COLUMNS`. A database of format 1 has no metrics."""
    missing = {} if "metrics" in db.table(table).columns_dict else {"metrics": "'{}' AS metrics"}
    return f"SELECT {', '.join(missing.get(name, name) for name in COLUMNS[table])} FROM {table}"


def _run_key(run: Row) -> tuple[Any, ...]:
    return run["started"], run["timeout_s"], run["check_key"]


@contextmanager
def _merging(db: Database, search: StoredSearch) -> Iterator[int]:
    """Yields the search's id here. If both sides have a winner, the faster one is kept.

    If another figure than the time decides, this database's own winner is kept.
    """
    database.add_device(db, search.device)
    names = (search.space, search.fingerprint, search.device.id, search.driver)
    search_id = _search_id(
        db, *names, search.size, search.objective, (search.flops, search.traffic)
    )
    query = "SELECT time_ms FROM winners WHERE search_id = ? ORDER BY rank LIMIT 1"
    before = db.execute(query, [search_id]).fetchone()
    (last,) = db.execute("SELECT ifnull(max(id), 0) FROM finalists").fetchone()
    yield search_id
    if direct := search.direct():
        db.table("direct_winners").insert(_direct_row(search_id, direct), ignore=True)
    after = db.execute(query, [search_id]).fetchone()
    if before and after and (before[0] < after[0] or figure(search.objective)):
        db.execute("UPDATE finalists SET won = 0 WHERE id > ?", [last])


def _with_earlier_names(db: Database, search: StoredSearch) -> Iterator[Trial]:
    """Yields the trials, with parameter names in the letter case of earlier imports."""
    earlier = db.execute(
        "SELECT (SELECT config FROM trials WHERE search_id = searches.id LIMIT 1) AS config "
        "FROM searches WHERE space = ? AND fingerprint = ? AND config NOTNULL LIMIT 1",
        [search.space, search.fingerprint],
    ).fetchone()
    spelt = {name.lower(): name for name in json.loads(earlier[0])} if earlier else {}
    names = set(spelt.values())
    for trial in search.read_trials(None):
        if spelt and trial.config.keys() != names:
            config = {spelt.get(n.lower(), n): value for n, value in trial.config.items()}
            trial = replace(trial, config=config)
        yield trial


def _identity(row: Mapping[str, Any]) -> int:
    """Compares only four digits of the time, because a results file keeps no more."""
    # Release 0.1 imported a failure of unknown cause as a launch_error.
    status = "failed" if row["status"] == "launch_error" else row["status"]
    return hash((row["config"], status, f"{row['time_ms'] or 0:.4g}"))


def _known(db: Database, table: str, search_id: int, condition: str = "") -> set[int]:
    query = f"SELECT config, status, time_ms FROM {table} WHERE search_id = ? {condition}"
    return set(map(_identity, db.query(query, [search_id])))


def _new(wanted: Iterable[Row], known: set[int]) -> Iterator[Row]:
    return (row for row in wanted if _identity(row) not in known)


def _add(db: Database, table: str, search_id: int, run_id: int, new: Iterable[Row]) -> int:
    # `Table.insert_all` makes an import of many trials a third slower.
    names, marks = ", ".join(COLUMNS[table]), ", ".join(f":{name}" for name in COLUMNS[table])
    values = f"{search_id:d}, {run_id:d}, {marks}"
    sql = f"INSERT INTO {table} (search_id, run_id, {names}) VALUES ({values})"
    return int(db.conn.executemany(sql, new).rowcount)


def _add_run(db: Database, search_id: int, run: Row) -> int:
    return db.table("runs").insert({"search_id": search_id, **run}).last_rowid or 0
