"""Writes to the database: the trials of a running search, probes, and results from elsewhere."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

from sqlite_utils import Database as Database

from tuner.frontends import catalog
from tuner.hardware.device import Device
from tuner.objective import figure
from tuner.space.fingerprint import check_key, fingerprint, verdict_key
from tuner.space.plan import Arrays
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.space.size import Size
from tuner.store import namesakes, reader
from tuner.store.database import transaction
from tuner.store.migrations import comparable_status
from tuner.store.records import (
    PASSED_CASES,
    TIMES,
    DeviceKey,
    StoredDevice,
    StoredProbe,
    StoredRule,
    StoredSearch,
    StoredTrial,
    program_key,
    read_devices,
    split_key,
)
from tuner.trial import Config, Trial, config_key

Row = dict[str, Any]
_JSON_COLUMNS = ("samples", "metrics", "launch_ms")
_TRIAL_COLUMNS = ("config", "plan_key", "status", "message", *TIMES, *_JSON_COLUMNS)
COLUMNS = {"trials": _TRIAL_COLUMNS, "finalists": (*_TRIAL_COLUMNS, "low_ms", "high_ms", "won")}
# Runs in two databases that agree in these columns are the same run.
_Result = TypeVar("_Result", StoredSearch, StoredRule, StoredProbe)
_RUN_KEY = ("started", "timeout_s", "check_key")
_ADD_SOURCE = "INSERT OR IGNORE INTO sources VALUES (?, ?, ?)"


class SearchWriter:
    """Stores one run of a search, and reads what earlier runs of that search left."""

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
        catalog.stop_a_running_file(problem.space)
        self._db, self._problem, self._timeout = db, problem, timeout
        # The least time in this run so far.
        self._least_ms: float | None = None
        self._check_key = check_key(problem.space)
        # A digest of all that decides whether a trial is right.
        self.run_key = fingerprint(self._check_key, inputs or {})
        # Right trials that were checked against another reference or tolerance. `resumed` fills it.
        self.stale: list[Trial] = []
        space, device = problem.space, problem.device
        with transaction(db.conn):
            model = _set_device(db, device), device.driver
            key = _search_key(space.name, space.fingerprint, model, problem.size, problem.objective)
            self.search_id = _search_id(db, key, problem.flops, problem.traffic)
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
            config = self._current(json.loads(row["config"]), row["plan_key"])
            if config is None:
                continue
            trial = replace(reader.with_samples(row), config=config)
            if self._still_holds(trial, row):
                trials[config_key(config)] = trial
            else:
                trials.pop(config_key(config), None)
                if trial.right:
                    self.stale.append(trial)
        return list(trials.values())

    def _still_holds(self, trial: Trial, row: dict[str, Any]) -> bool:
        """A failure is tried again after a change to the reference, the data or the timeout.

        A right trial without a verdict key is kept, and the run-off checks it.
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
        # If the search is interrupted, the fastest trial is its winner.
        if self._least_ms is None or trial.ms() < self._least_ms:
            self._least_ms = trial.ms()
            _add_source(self._db, self._problem, trial.config)
        self._insert("trials", [trial_row(trial, self._plan_key(trial, self._check_key))])

    def add_run_off(self, entrants: Sequence[Trial], winner: Config | None) -> None:
        # A reference with a cache or a counter has a new key by now. `load` will compute that one.
        latest_key = check_key(self._problem.space)
        rows = []
        for trial in entrants:
            plan_key = self._plan_key(trial, latest_key if trial.right else self._check_key)
            rows.append(_finalist_row(trial, plan_key + PASSED_CASES, trial.config == winner))
        if winner is not None:
            _add_source(self._db, self._problem, winner)
        self._insert("finalists", rows)
        # Only a run-off measures energy. Exports and reports read it from the trials.
        update = "UPDATE trials SET metrics = ? WHERE search_id = ? AND config = ? AND time_ms"
        for row, trial in zip(rows, entrants, strict=True):
            if trial.energy_j:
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
            _add_trials(self._db, table, self.search_id, self._run_id, new)


def add_probe(db: Database, device: Device, figures: Mapping[str, Any]) -> None:
    with transaction(db.conn):
        model = _set_device(db, device), device.driver
        db.table("probes").insert(_probe_row(model, figures))


def add_rule(db: Database, problem: Problem, rule: Rule) -> None:
    """Replaces an earlier rule for the same range. The problem's size gives only the dtype."""
    stored = StoredRule(
        space=problem.space.name,
        fingerprint=problem.space.fingerprint,
        device=StoredDevice.of(problem.device),
        driver=problem.device.driver,
        dtype=problem.size.dtype,
        objective=problem.objective,
        rule=rule,
        starter=False,
    )
    with transaction(db.conn):
        db.table("rules").insert(_rule_row(_as_stored(db, stored)), replace=True)
    for config in filter(None, map(problem.from_stored, rule.configs)):
        _add_source(db, problem, config)


def _add_source(db: Database, problem: Problem, config: Config) -> None:
    """Lets a report show the kernel without running the user's Python file."""
    if not problem.space.is_built_in:
        plan = problem.plan(config)
        db.execute(_ADD_SOURCE, [plan.program_key, plan.source, " ".join(plan.options)])


def add_shares(db: Database, rows: Iterable[Row]) -> None:
    with transaction(db.conn):
        for row in rows:
            db.table("shares").insert(row, replace=True)


# Results from elsewhere. The caller holds one transaction for a whole import.


def merge_probe(db: Database, probe: StoredProbe) -> bool:
    """Adds a probe, unless the database has it. Returns whether it was new."""
    probe = _as_stored(db, probe)
    row = _probe_row(probe.model, probe.figures)
    query = "SELECT 1 FROM probes WHERE (device_id, driver, figures) = (?, ?, ?)"
    if db.execute(query, list(row.values())).fetchall():
        return False
    if probe.started:
        row["started"] = probe.started
    _merge_device(db, probe.device)
    db.table("probes").insert(row)
    return True


def merge_rule(db: Database, stored: StoredRule) -> bool:
    """Adds a rule, unless the database has one for the same range. Returns whether it was new."""
    stored = _as_stored(db, stored)
    _merge_device(db, stored.device)
    before = db.table("rules").count
    return bool(db.table("rules").insert(_rule_row(stored), ignore=True).count > before)


def merge_search(db: Database, search: StoredSearch, source: Database | None) -> int:
    """Adds a search from a file, or from the database `source`. Returns how many trials are new.

    If both sides have a winner, the faster one is kept. If another figure than the time decides,
    this database's own winner is kept.
    """
    search = _as_stored(db, search)
    _merge_device(db, search.device)
    key = _search_key(search.space, search.fingerprint, search.model, search.size, search.objective)
    search_id = _search_id(db, key, search.flops, search.traffic)
    own_ms = _winner_ms(db, search_id)
    (last_own,) = db.execute("SELECT ifnull(max(id), 0) FROM finalists").fetchone()
    if source:
        added = _copy_runs(db, search_id, source, search)
        _copy_sources(db, source, search)
    else:
        added = _add_from_file(db, search_id, search)
    if direct := search.direct():
        db.table("direct_winners").insert(_direct_row(search_id, direct), ignore=True)
    merged_ms = _winner_ms(db, search_id)
    if own_ms and merged_ms and (own_ms < merged_ms or figure(search.objective)):
        db.execute("UPDATE finalists SET won = 0 WHERE id > ?", [last_own])
    return added


def _winner_ms(db: Database, search_id: int) -> float | None:
    query = "SELECT time_ms FROM winners WHERE search_id = ? ORDER BY rank LIMIT 1"
    row = db.execute(query, [search_id]).fetchone()
    return row[0] if row else None


def _add_from_file(db: Database, search_id: int, search: StoredSearch) -> int:
    """A file knows no runs. Its trials become one run, and each of its run-offs another."""

    def add_as_a_run(table: str, rows: Iterator[Row]) -> int:
        if (first := next(rows, None)) is None:
            return 0
        run_id = _add_run(db, search_id, {"fresh": False, "timeout_s": 0, "check_key": ""})
        return _add_trials(db, table, search_id, run_id, chain([first], rows))

    trials = _with_earlier_names(db, search) if search.foreign else search.read_trials(None)
    rows = (trial_row(trial, "") for trial in trials)
    added = add_as_a_run("trials", _new(rows, _known(db, "trials", search_id)))
    if search.foreign:
        return added
    winner, known = next(search.candidates()), _known(db, "finalists", search_id)
    run_offs = [[_finalist_row(t, "", won=False) for t in each] for each in search.run_offs()]
    run_offs.append([_finalist_row(winner, winner.plan_key, won=True)])
    for entrants in run_offs:
        # Add a run-off whole or not at all, because its times compare only with each other.
        if any(_new(entrants, known)):
            add_as_a_run("finalists", iter(entrants))
    return added


def _copy_runs(db: Database, search_id: int, source: Database, search: StoredSearch) -> int:
    """Copies a search from another database. A run that both have gets only its missing rows."""
    runs_of = "SELECT * FROM runs WHERE search_id = ? ORDER BY id"
    own_runs: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for run in db.query(runs_of, [search_id]):
        own_runs[_run_key(run)].append(run["id"])
    # An imported `--fresh` run must not stop a local search from resuming its own trials.
    keeps_fresh, added = not own_runs, 0
    for run in source.query(runs_of, [search.row_id]):
        if twins := own_runs[_run_key(run)]:
            run_id = twins.pop(0)
        else:
            copy = {name: run[name] for name in _RUN_KEY}
            run_id = _add_run(db, search_id, {**copy, "fresh": keeps_fresh and run["fresh"]})
        for table in COLUMNS:
            known = _known(db, table, search_id, f"AND run_id = {run_id}")
            query = f"SELECT * FROM {table} WHERE search_id = ? AND run_id = ? ORDER BY id"
            rows = source.query(query, [search.row_id, run["id"]])
            count = _add_trials(db, table, search_id, run_id, _new(rows, known))
            if table == "trials":
                added += count
    return added


def _copy_sources(db: Database, source: Database, search: StoredSearch) -> None:
    query = (
        "SELECT plan_key FROM trials WHERE search_id = :id "
        "UNION SELECT plan_key FROM finalists WHERE search_id = :id"
    )
    for (plan_key,) in source.execute(query, {"id": search.row_id}):
        if code := search.source(plan_key):
            db.execute(_ADD_SOURCE, [program_key(plan_key), *code])


def _run_key(run: Row) -> tuple[Any, ...]:
    return tuple(run[name] for name in _RUN_KEY)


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


def _trial_hash(row: Mapping[str, Any]) -> int:
    """Uses only four digits of the time, because a results file keeps no more."""
    return hash((row["config"], comparable_status(row["status"]), f"{row['time_ms'] or 0:.4g}"))


def _known(db: Database, table: str, search_id: int, condition: str = "") -> set[int]:
    query = f"SELECT config, status, time_ms FROM {table} WHERE search_id = ? {condition}"
    return set(map(_trial_hash, db.query(query, [search_id])))


def _new(rows: Iterable[Row], known: set[int]) -> Iterator[Row]:
    return (row for row in rows if _trial_hash(row) not in known)


# Rows


def _set_device(db: Database, device: Device) -> str:
    """Returns its id in the database. Its row is replaced, as its kind or limits may be new."""
    stored = replace(StoredDevice.of(device), id=namesakes.stored_id(db.conn, device))
    known = read_devices(db.conn).get(stored.id)
    if known and not namesakes.knows_architecture(stored):
        stored = replace(stored, architecture=known.architecture)
    db.table("devices").insert(stored.row(), replace=True)
    return stored.id


def _as_stored(db: Database, result: _Result) -> _Result:
    device = replace(result.device, id=namesakes.stored_id(db.conn, result.device))
    return replace(result, device=device)


def _merge_device(db: Database, device: StoredDevice) -> None:
    db.table("devices").insert(device.row(), ignore=True)


def _search_key(space: str, fingerprint: str, model: DeviceKey, size: Size, objective: str) -> Row:
    device_id, driver = model
    return {
        "space": space,
        "fingerprint": fingerprint,
        "device_id": device_id,
        "driver": driver,
        "size": size.text,
        "dtype": size.dtype,
        "objective": objective,
    }


def _search_id(db: Database, key: Row, flops: float | None, traffic: float | None) -> int:
    """Returns the search's id, and adds the search if it is new."""
    db.table("searches").insert({**key, "flops": flops, "bytes": traffic}, ignore=True)
    where = " AND ".join(f"{column} = :{column}" for column in key)
    return int(db.execute(f"SELECT id FROM searches WHERE {where}", key).fetchone()[0])


def _add_run(db: Database, search_id: int, run: Row) -> int:
    return db.table("runs").insert({"search_id": search_id, **run}).last_rowid or 0


def _add_trials(db: Database, table: str, search_id: int, run_id: int, rows: Iterable[Row]) -> int:
    """Adds rows to `trials` or to `finalists`, and returns their number."""
    # `Table.insert_all` makes an import of many trials a third slower.
    names, marks = ", ".join(COLUMNS[table]), ", ".join(f":{name}" for name in COLUMNS[table])
    values = f"{search_id:d}, {run_id:d}, {marks}"
    sql = f"INSERT INTO {table} (search_id, run_id, {names}) VALUES ({values})"
    return int(db.conn.executemany(sql, rows).rowcount)


def trial_row(trial: Trial, plan_key: str) -> Row:
    phases = [(each.upload_ms, each.kernel_ms, each.download_ms) for each in trial.samples]
    samples = [[round(ms, 6) for ms in own] for own in phases]
    return {
        "config": config_key(trial.config),
        "plan_key": plan_key,
        "status": trial.status,
        "message": trial.message,
        **{name: getattr(trial, name) for name in TIMES},
        "samples": json.dumps(samples) if samples else "[]",
        "metrics": json.dumps(trial.metrics) if trial.metrics else "{}",
        "launch_ms": json.dumps(trial.launch_ms) if trial.launch_ms else "{}",
    }


def _finalist_row(trial: Trial, plan_key: str, won: bool) -> Row:
    low, high = trial.interval_ms or (None, None)
    return {**trial_row(trial, plan_key), "low_ms": low, "high_ms": high, "won": won}


def _direct_row(search_id: int, winner: Trial) -> Row:
    times = {name: getattr(winner, name) for name in TIMES}
    return {"search_id": search_id, "config": config_key(winner.config), **times}


def _probe_row(model: DeviceKey, figures: Mapping[str, Any]) -> Row:
    device_id, driver = model
    return {"device_id": device_id, "driver": driver, "figures": json.dumps(figures)}


def _rule_row(stored: StoredRule) -> Row:
    texts = {"configs": json.dumps(stored.rule.configs), "tree": json.dumps(stored.rule.tree)}
    return {**stored.row(), **texts, "device_id": stored.device.id, "driver": stored.driver}
