"""One run's view of its search: what it resumes from, and what it adds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, replace
from typing import Any

from sqlite_utils import Database

from tuner.hardware.device import Device
from tuner.space.problem import Problem
from tuner.store import lookup
from tuner.store.database import transaction
from tuner.store.stored import DEVICE_COLUMNS, TIMES, as_trial
from tuner.trial import Config, Timing, Trial, config_key

_NOT_LIMITS = (*DEVICE_COLUMNS, "index", "selector", "position", "kind_reason", "fault", "driver")


def add_probe(db: Database, device: Device, figures: Mapping[str, Any]) -> None:
    row = {"device_id": device.id, "driver": device.driver, "figures": json.dumps(figures)}
    with transaction(db.conn):
        _add_device(db, device)
        _insert(db, "probes", row)


def _add_device(db: Database, device: Device) -> None:
    facts = asdict(device)
    limits = {name: value for name, value in facts.items() if name not in _NOT_LIMITS}
    row = {name: facts[name] for name in DEVICE_COLUMNS}
    _insert(db, "devices", {**row, "limits": json.dumps(limits)}, "OR REPLACE")


def _insert(db: Database, table: str, row: dict[str, Any], conflict: str = "") -> int:
    marks = ", ".join(f":{column}" for column in row)
    sql = f"INSERT {conflict} INTO {table} ({', '.join(row)}) VALUES ({marks})"
    return db.execute(sql, row).lastrowid or 0


class Journal:
    def __init__(
        self, db: Database, problem: Problem, *, fresh: bool, timeout: float, check_key: str
    ) -> None:
        self._db, self._problem = db, problem
        self._timeout, self._check_key = timeout, check_key
        key = {
            "space": problem.space.name,
            "fingerprint": problem.space.fingerprint,
            "device_id": problem.device.id,
            "driver": problem.device.driver,
            "size": problem.size.text,
            "dtype": problem.size.dtype,
            "objective": problem.objective,
        }
        with transaction(db.conn):
            _add_device(db, problem.device)
            work = {"flops": problem.flops, "bytes": problem.traffic}
            _insert(self._db, "searches", {**key, **work}, "OR IGNORE")
            where = " AND ".join(f"{column} = :{column}" for column in key)
            self.search_id: int = db.execute(
                f"SELECT id FROM searches WHERE {where}", key
            ).fetchone()[0]
            run = {"fresh": fresh, "timeout_s": timeout, "check_key": check_key}
            self._run_id = _insert(self._db, "runs", {"search_id": self.search_id, **run})

    def resumed(self) -> list[Trial]:
        """The stored trials that still hold, in their order. A run-off's failure overrules one."""
        trials: dict[str, Trial] = {}
        columns = "t.id, run_id, config, plan_key, status, message, samples, " + ", ".join(TIMES)
        rows = self._db.query(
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
        for row in rows:
            if config := self._current(json.loads(row["config"]), row["plan_key"]):
                if self._still_holds(row):
                    trial = as_trial(config, row)
                    samples = tuple(Timing(*sample) for sample in json.loads(row["samples"]))
                    trials[config_key(config)] = replace(
                        trial, message=row["message"], samples=samples
                    )
                else:
                    trials.pop(config_key(config), None)
        return list(trials.values())

    def _still_holds(self, row: dict[str, Any]) -> bool:
        """Users mend a reference or raise the timeout in order to have failures tried again."""
        if row["status"] == "wrong":
            return bool(row["check_key"] == self._check_key)
        return bool(row["status"] != "timeout" or row["timeout_s"] >= self._timeout)

    def winner(self) -> Trial | None:
        for candidate in lookup.candidates(self._db, self.search_id):
            if config := self._current(candidate.trial.config, candidate.plan_key):
                return replace(candidate.trial, config=config)
        return None

    def _current(self, stored: Mapping[str, Any], plan_key: str) -> Config | None:
        """The config, if the space still turns it into the plan that was measured."""
        config = self._problem.own(stored)
        return config if config and self._problem.plan(config).key == plan_key else None

    def add(self, trial: Trial) -> None:
        row = self._row(trial)
        with transaction(self._db.conn):
            _insert(self._db, "trials", row)

    def add_run_off(self, entrants: Sequence[Trial], winner: Config | None) -> None:
        rows = [self._row(trial) for trial in entrants]
        with transaction(self._db.conn):
            for trial, row in zip(entrants, rows, strict=True):
                low, high = trial.interval_ms or (None, None)
                outcome = {"low_ms": low, "high_ms": high, "won": trial.config == winner}
                _insert(self._db, "finalists", {**row, **outcome})

    def _row(self, trial: Trial) -> dict[str, Any]:
        return {
            "search_id": self.search_id,
            "run_id": self._run_id,
            "config": config_key(trial.config),
            "plan_key": self._problem.plan(trial.config).key,
            "status": trial.status,
            "message": trial.message,
            **{name: getattr(trial, name) for name in TIMES},
            "samples": json.dumps([[round(ms, 6) for ms in astuple(s)] for s in trial.samples]),
        }
