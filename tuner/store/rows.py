"""Writes the rows that a search and an import have in common."""

import json
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

from sqlite_utils import Database

from tuner.space.size import Size
from tuner.store.stored import TIMES
from tuner.trial import Trial, config_key


def insert(db: Database, table: str, row: Mapping[str, Any], conflict: str = "") -> int:
    return db.execute(insertion(table, row, conflict), dict(row)).lastrowid or 0


def insertion(table: str, row: Mapping[str, Any], conflict: str = "") -> str:
    marks = ", ".join(f":{column}" for column in row)
    return f"INSERT {conflict} INTO {table} ({', '.join(row)}) VALUES ({marks})"


def search_id(
    db: Database,
    space: str,
    fingerprint: str,
    device_id: str,
    driver: str,
    size: Size,
    objective: str,
    work: tuple[float | None, float | None],
) -> int:
    """Adds the search if it is new. `work` is its flops and bytes."""
    key = {
        "space": space,
        "fingerprint": fingerprint,
        "device_id": device_id,
        "driver": driver,
        "size": size.text,
        "dtype": size.dtype,
        "objective": objective,
    }
    insert(db, "searches", {**key, "flops": work[0], "bytes": work[1]}, "OR IGNORE")
    where = " AND ".join(f"{column} = :{column}" for column in key)
    return int(db.execute(f"SELECT id FROM searches WHERE {where}", key).fetchone()[0])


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
    }


def finalist_row(trial: Trial, plan_key: str, won: bool) -> dict[str, Any]:
    low, high = trial.interval_ms or (None, None)
    return {**trial_row(trial, plan_key), "low_ms": low, "high_ms": high, "won": won}
