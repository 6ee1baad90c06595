"""One run's view of its search: what it resumes from, and what it adds."""

import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from typing import Any

from sqlite_utils import Database

from tuner.space.problem import Problem
from tuner.store import lookup
from tuner.store.database import transaction
from tuner.trial import Config, Timing, Trial, config_key

_DEVICE_COLUMNS = ("id", "name", "vendor", "kind", "architecture")
_NOT_LIMITS = (*_DEVICE_COLUMNS, "index", "selector", "position", "kind_reason", "fault", "driver")


class Journal:
    def __init__(
        self, db: Database, problem: Problem, *, fresh: bool, timeout: float, check_key: str
    ) -> None:
        self._db, self._problem = db, problem
        self._timeout, self._check_key = timeout, check_key
        facts = asdict(problem.device)
        limits = {name: value for name, value in facts.items() if name not in _NOT_LIMITS}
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
            device = {name: facts[name] for name in _DEVICE_COLUMNS}
            self._insert("devices", {**device, "limits": json.dumps(limits)}, "OR REPLACE")
            work = {"flops": problem.flops, "bytes": problem.traffic}
            self._insert("searches", {**key, **work}, "OR IGNORE")
            where = " AND ".join(f"{column} = :{column}" for column in key)
            self.search_id: int = db.execute(
                f"SELECT id FROM searches WHERE {where}", key
            ).fetchone()[0]
            run = {"fresh": fresh, "timeout_s": timeout, "check_key": check_key}
            self._run_id = self._insert("runs", {"search_id": self.search_id, **run})

    def resumed(self) -> list[Trial]:
        """The stored trials that still hold, in their order. A run-off's failure overrules one."""
        trials: dict[str, Trial] = {}
        columns = "t.id, run_id, config, plan_key, status, message, samples, " + ", ".join(
            lookup.TIMES
        )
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
            if config := lookup.current_config(row, self._problem):
                if self._still_holds(row):
                    trial = lookup.as_trial(config, row)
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
        return lookup.winner(self._db, self.search_id, self._problem)

    def add(self, trial: Trial) -> None:
        row = self._row(trial)
        with transaction(self._db.conn):
            self._insert("trials", row)

    def add_run_off(self, entrants: Sequence[Trial], winner: Config | None) -> None:
        rows = [self._row(trial) for trial in entrants]
        with transaction(self._db.conn):
            for trial, row in zip(entrants, rows, strict=True):
                low, high = trial.interval_ms or (None, None)
                outcome = {"low_ms": low, "high_ms": high, "won": trial.config == winner}
                self._insert("finalists", {**row, **outcome})

    def _row(self, trial: Trial) -> dict[str, Any]:
        return {
            "search_id": self.search_id,
            "run_id": self._run_id,
            "config": config_key(trial.config),
            "plan_key": self._problem.plan(trial.config).key,
            "status": trial.status,
            "message": trial.message,
            **{name: getattr(trial, name) for name in lookup.TIMES},
            "samples": json.dumps([[round(ms, 6) for ms in astuple(s)] for s in trial.samples]),
        }

    def _insert(self, table: str, row: dict[str, Any], conflict: str = "") -> int:
        marks = ", ".join(f":{column}" for column in row)
        sql = f"INSERT {conflict} INTO {table} ({', '.join(row)}) VALUES ({marks})"
        return self._db.execute(sql, row).lastrowid or 0
