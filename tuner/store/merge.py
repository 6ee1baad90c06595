"""Adds searches and probes from elsewhere to the database. What it holds already is passed over."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from sqlite_utils import Database

from tuner.store import devices, lookup, rows
from tuner.store.stored import TIMES, StoredProbe, StoredSearch
from tuner.trial import Trial

Row = dict[str, Any]

_TRIAL_COLUMNS = ("config", "plan_key", "status", "message", *TIMES, "samples")
COLUMNS = {"trials": _TRIAL_COLUMNS, "finalists": (*_TRIAL_COLUMNS, "low_ms", "high_ms", "won")}


def add_probe(db: Database, probe: StoredProbe, started: str | None = None) -> bool:
    row = rows.probe_row(*probe.model, probe.figures)
    query = "SELECT 1 FROM probes WHERE (device_id, driver, figures) = (?, ?, ?)"
    if db.execute(query, [*row.values()]).fetchall():
        return False
    devices.add(db, probe.device, "OR IGNORE")
    rows.insert(db, "probes", {**row, "started": started} if started else row)
    return True


def copy_probes(db: Database, source: Database) -> int:
    dates = source.execute("SELECT started FROM probes ORDER BY started DESC, id DESC").fetchall()
    pairs = [*zip(lookup.probes(source), dates, strict=True)]
    return sum(add_probe(db, probe, started) for probe, (started,) in reversed(pairs))


def add_search(db: Database, search: StoredSearch) -> int:
    """From a file, which has no runs. Gives the number of new trials."""
    with _merging(db, search) as search_id:

        def as_a_run(table: str, new: Iterator[Row]) -> int:
            if (first := next(new, None)) is None:
                return 0
            run = {"search_id": search_id, "fresh": False, "timeout_s": 0, "check_key": ""}
            return _add(db, table, search_id, rows.insert(db, "runs", run), chain([first], new))

        trials = _respelt(db, search) if search.foreign else search.read_trials(None)
        known = _known(db, "trials", search_id)
        added = as_a_run("trials", _new((rows.trial_row(trial, "") for trial in trials), known))
        if not search.foreign:
            winner, known = next(search.candidates()), _known(db, "finalists", search_id)
            title = [rows.finalist_row(winner.trial, winner.plan_key, won=True)]
            run_offs = [[rows.finalist_row(t, "", won=False) for t in r] for r in search.run_offs()]
            # A run-off is kept whole, since its times compare only with each other.
            for entrants in [*run_offs, title]:
                if any(_new(entrants, known)):
                    as_a_run("finalists", iter(entrants))
        return added


def copy_search(db: Database, source: Database, source_id: int, search: StoredSearch) -> int:
    """From another database, run by run. Gives the number of new trials."""
    with _merging(db, search) as search_id:
        query = "SELECT * FROM runs WHERE search_id = ? ORDER BY id"
        same: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for run in lookup.rows_of(db, query, search_id):
            same[_run_key(run)].append(run["id"])
        # A fresh start elsewhere must not end what a search here resumes from.
        keeps_fresh, added = not same, 0
        for run in lookup.rows_of(source, query, source_id):
            if twins := same[_run_key(run)]:
                run_id = twins.pop(0)
            else:
                own = {name: run[name] for name in ("started", "timeout_s", "check_key")}
                fresh = keeps_fresh and run["fresh"]
                run_id = rows.insert(db, "runs", {**own, "search_id": search_id, "fresh": fresh})
            for table, columns in COLUMNS.items():
                known = _known(db, table, search_id, f"AND run_id = {run_id}")
                wanted = lookup.rows_of(
                    source,
                    f"SELECT {', '.join(columns)} FROM {table} "
                    "WHERE search_id = ? AND run_id = ? ORDER BY id",
                    source_id,
                    run["id"],
                )
                count = _add(db, table, search_id, run_id, _new(wanted, known))
                added += count * (table == "trials")
        return added


def _run_key(run: Row) -> tuple[Any, ...]:
    return run["started"], run["timeout_s"], run["check_key"]


@contextmanager
def _merging(db: Database, search: StoredSearch) -> Iterator[int]:
    """Gives the search's id here. Where both sides have a winner, the faster keeps the title."""
    devices.add(db, search.device, "OR IGNORE")
    names = (search.space, search.fingerprint, search.device.id, search.driver)
    search_id = rows.search_id(
        db, *names, search.size, search.objective, (search.flops, search.traffic)
    )
    query = "SELECT time_ms FROM winners WHERE search_id = ? ORDER BY rank LIMIT 1"
    before = db.execute(query, [search_id]).fetchone()
    (last,) = db.execute("SELECT ifnull(max(id), 0) FROM finalists").fetchone()
    yield search_id
    after = db.execute(query, [search_id]).fetchone()
    if before and after and before[0] < after[0]:
        db.execute("UPDATE finalists SET won = 0 WHERE id > ?", [last])


def _respelt(db: Database, search: StoredSearch) -> Iterator[Trial]:
    """With the parameters' names in the letter case that earlier imports gave them."""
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
    """A results file keeps four digits of a time."""
    return hash((row["config"], row["status"], f"{row['time_ms'] or 0:.4g}"))


def _known(db: Database, table: str, search_id: int, condition: str = "") -> set[int]:
    query = f"SELECT config, status, time_ms FROM {table} WHERE search_id = ? {condition}"
    return set(map(_identity, lookup.rows_of(db, query, search_id)))


def _new(wanted: Iterable[Row], known: set[int]) -> Iterator[Row]:
    return (row for row in wanted if _identity(row) not in known)


def _add(db: Database, table: str, search_id: int, run_id: int, new: Iterable[Row]) -> int:
    place = {"search_id": search_id, "run_id": run_id}
    statement = rows.insertion(table, {**place, **dict.fromkeys(COLUMNS[table])})
    return int(db.conn.executemany(statement, (row | place for row in new)).rowcount)
