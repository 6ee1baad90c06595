"""Reads the database's searches."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from sqlite_utils import Database

from tuner.space.size import Size
from tuner.store.stored import (
    DEVICE_COLUMNS,
    TIMES,
    Candidate,
    StoredDevice,
    StoredSearch,
    as_trial,
)
from tuner.trial import Trial

_MOST_TRIALS = 20_000


def searches(db: Database, most: int, equal: Mapping[str, str]) -> list[StoredSearch]:
    """The searches whose columns have the given values, the one that ran last first."""
    where = " AND ".join(f"searches.{column} = :{column}" for column in equal)
    rows = db.execute(
        "SELECT id, space, fingerprint, device_id, driver, size, dtype, objective, flops, bytes "
        f"FROM searches WHERE {where} "
        "ORDER BY (SELECT max(id) FROM runs WHERE search_id = searches.id) DESC LIMIT :most",
        {**equal, "most": most},
    ).fetchall()
    listed = db.execute(f"SELECT {', '.join(DEVICE_COLUMNS)} FROM devices") if rows else ()
    devices = {row[0]: StoredDevice(*row) for row in listed}
    return [
        StoredSearch(
            space,
            fingerprint,
            devices[device],
            driver,
            Size.parse(size, dtype),
            objective,
            flops,
            traffic,
            starter=False,
            candidates=partial(candidates, db, key),
            trials=partial(_trials, db, key),
        )
        for key, space, fingerprint, device, driver, size, dtype, objective, flops, traffic in rows
    ]


def candidates(db: Database, search_id: int) -> Iterator[Candidate]:
    # Apart, each half of the view is read in an index's order, and only as far as it is needed.
    for half in ("winners", "runners_up"):
        query = f"SELECT * FROM {half} WHERE search_id = ? ORDER BY rank"
        cursor = db.execute(query, [search_id])
        names = [column[0] for column in cursor.description]
        for values in cursor:
            row = dict(zip(names, values, strict=True))
            yield Candidate(as_trial(json.loads(row["config"]), row), row["plan_key"])


def _trials(db: Database, search_id: int) -> list[Trial]:
    """The latest, in their order. One that later failed a run-off has that status."""
    rows = db.query(
        f"""
        SELECT config, status, {", ".join(TIMES)}, (
            SELECT status FROM finalists AS f WHERE f.search_id = t.search_id
            AND f.config = t.config AND f.status != 'ok' AND f.run_id >= t.run_id
        ) AS overruled FROM trials AS t WHERE search_id = ? ORDER BY id DESC LIMIT ?
        """,
        [search_id, _MOST_TRIALS],
    )
    return [_overruled(row) for row in rows][::-1]


def _overruled(row: dict[str, Any]) -> Trial:
    config = json.loads(row["config"])
    return Trial(config, row["overruled"]) if row["overruled"] else as_trial(config, row)


def latest_probe(db: Database, device_id: str, driver: str) -> dict[str, Any] | None:
    query = "SELECT figures FROM probes WHERE device_id = ? AND driver = ? ORDER BY id DESC LIMIT 1"
    with closing(db.execute(query, [device_id, driver])) as cursor:
        row = cursor.fetchone()
    return dict(json.loads(row[0])) if row else None
