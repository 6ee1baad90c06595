"""Reads the database's searches and probes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

from sqlite_utils import Database

from tuner.space.size import Size
from tuner.store import devices
from tuner.store.stored import (
    TIMES,
    Candidate,
    StoredProbe,
    StoredSearch,
    as_trial,
)
from tuner.trial import Timing, Trial


def searches(
    db: Database, most: int, allowed: Mapping[str, Sequence[str]]
) -> dict[int, StoredSearch]:
    """By id, the searches whose columns have one of the given values, the latest first."""
    terms = (f"{column} IN ({', '.join('?' * len(values))})" for column, values in allowed.items())
    rows = db.execute(
        "SELECT id, space, fingerprint, device_id, driver, size, dtype, objective, flops, bytes "
        f"FROM searches WHERE {' AND '.join(terms) or 'true'} "
        "ORDER BY (SELECT max(id) FROM runs WHERE search_id = searches.id) DESC LIMIT ?",
        [*chain(*allowed.values()), most],
    ).fetchall()
    # Read second, since a search may add a device at any time.
    known = devices.read(db) if rows else {}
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
            candidates=partial(candidates, db, key),
            read_trials=partial(_trials, db, key),
            run_offs=partial(_run_offs, db, key),
        )
        for key, space, fingerprint, device, driver, size, dtype, objective, flops, traffic in rows
    }


def rows_of(db: Database, query: str, *values: object) -> Iterator[dict[str, Any]]:
    cursor = db.execute(query, values)
    names = [column[0] for column in cursor.description]
    return (dict(zip(names, row, strict=True)) for row in cursor)


def candidates(db: Database, search_id: int) -> Iterator[Candidate]:
    # Apart, each half of the view is read in an index's order, and only as far as it is needed.
    for half in ("winners", "runners_up"):
        query = f"SELECT * FROM {half} WHERE search_id = ? ORDER BY rank"
        for row in rows_of(db, query, search_id):
            yield Candidate(
                as_trial(json.loads(row["config"]), row), row["plan_key"], half == "winners"
            )


def _trials(db: Database, search_id: int, most: int | None) -> Iterator[Trial]:
    """One that later failed a run-off has that status. Samples come only with all trials."""
    query = f"""
        SELECT config, status, message, samples, {", ".join(TIMES)}, (
            SELECT status FROM finalists AS f WHERE f.search_id = t.search_id
            AND f.config = t.config AND f.status != 'ok' AND f.run_id >= t.run_id
        ) AS overruled FROM trials AS t WHERE id IN (
            SELECT id FROM trials WHERE search_id = ? ORDER BY id DESC LIMIT ?
        ) ORDER BY id
        """
    for row in rows_of(db, query, search_id, most or -1):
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


def _run_offs(db: Database, search_id: int) -> list[list[Trial]]:
    rows = rows_of(db, "SELECT * FROM finalists WHERE search_id = ? ORDER BY run_id, id", search_id)
    return [
        [as_trial(json.loads(row["config"]), row) for row in entrants]
        for _, entrants in groupby(rows, lambda row: row["run_id"])
    ]


def probes(db: Database) -> list[StoredProbe]:
    """The latest first."""
    rows = db.execute(
        "SELECT device_id, driver, figures FROM probes ORDER BY started DESC, id DESC"
    ).fetchall()
    known = devices.read(db)
    return [
        StoredProbe(known[device], driver, json.loads(figures), starter=False)
        for device, driver, figures in rows
    ]
