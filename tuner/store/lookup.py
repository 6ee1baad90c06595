"""Reads searches, winners and history."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sqlite_utils import Database

from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.trial import Config, Objective, Trial

TIMES = ("time_ms", "upload_ms", "kernel_ms", "download_ms")
_HISTORY_SEARCHES = 8
_HISTORY_TRIALS = 20_000


@dataclass(frozen=True)
class StoredSearch:
    id: int
    fingerprint: str
    device_id: str
    driver: str
    size: Size
    objective: Objective


def searches(db: Database, space: str) -> list[StoredSearch]:
    """A space's searches, the one that ran last first."""
    rows = db.query(
        "SELECT * FROM searches WHERE space = ? "
        "ORDER BY (SELECT max(id) FROM runs WHERE search_id = searches.id) DESC",
        [space],
    )
    return [
        StoredSearch(
            row["id"],
            row["fingerprint"],
            row["device_id"],
            row["driver"],
            Size.parse(row["size"], row["dtype"]),
            row["objective"],
        )
        for row in rows
    ]


def as_trial(config: Config, row: Mapping[str, Any]) -> Trial:
    interval = None if row.get("low_ms") is None else (row["low_ms"], row["high_ms"])
    times = {name: row[name] for name in TIMES}
    return Trial(config, row.get("status", "ok"), interval_ms=interval, **times)


def current_config(row: Mapping[str, Any], problem: Problem) -> Config | None:
    """The row's config, if the space still turns it into the plan that was measured."""
    config = problem.own(json.loads(row["config"]))
    return config if config and problem.plan(config).key == row["plan_key"] else None


def _candidates(db: Database, search_id: int) -> Iterator[dict[str, Any]]:
    return db.query("SELECT * FROM candidates WHERE search_id = ? ORDER BY rank", [search_id])


def winner(db: Database, search_id: int, problem: Problem | None) -> Trial | None:
    """The best config that still holds. Without the `problem`, that cannot be checked."""
    for row in list(_candidates(db, search_id)):
        config = current_config(row, problem) if problem else json.loads(row["config"])
        if config:
            return as_trial(config, row)
    return None


def history(db: Database, problem: Problem) -> list[list[Trial]]:
    """The trials of the space's other searches that are most like this one."""
    device, space = problem.device, problem.space
    own = (space.fingerprint, device.id, device.driver, problem.size, problem.objective)
    kinds = dict(db.execute("SELECT id, kind FROM devices").fetchall())

    def unlikeness(search: StoredSearch) -> tuple[object, ...]:
        comparable = search.size.dims.keys() == problem.size.dims.keys()
        return (
            search.device_id != device.id,
            kinds[search.device_id] != device.kind,
            search.fingerprint != space.fingerprint,
            search.size.dtype != problem.size.dtype,
            problem.size.distance(search.size.dims) if comparable else math.inf,
        )

    others = (
        _trials(db, search.id)
        for search in sorted(searches(db, space.name), key=unlikeness)
        if (search.fingerprint, search.device_id, search.driver, search.size, search.objective)
        != own
    )
    return list(islice((t for t in others if any(trial.right for trial in t)), _HISTORY_SEARCHES))


def _trials(db: Database, search_id: int) -> list[Trial]:
    rows = db.query(
        f"SELECT config, status, {', '.join(TIMES)} FROM trials WHERE search_id = ? "
        "ORDER BY id DESC LIMIT ?",
        [search_id, _HISTORY_TRIALS],
    )
    return [as_trial(json.loads(row["config"]), row) for row in rows]
