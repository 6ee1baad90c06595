"""One run's view of its search: what it resumes from, and what it adds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlite_utils import Database

from tuner.hardware.device import Device
from tuner.space.problem import Problem
from tuner.store import devices, lookup, rows
from tuner.store.database import transaction
from tuner.store.stored import TIMES, StoredDevice
from tuner.trial import Config, Trial, config_key


def add_probe(db: Database, device: Device, figures: Mapping[str, Any]) -> None:
    row = rows.probe_row(*device.model, figures)
    with transaction(db.conn):
        devices.add(db, StoredDevice.of(device), "OR REPLACE")
        rows.insert(db, "probes", row)


class Journal:
    def __init__(
        self, db: Database, problem: Problem, *, fresh: bool, timeout: float, check_key: str
    ) -> None:
        self._db, self._problem = db, problem
        self._timeout, self._check_key = timeout, check_key
        space, device = problem.space, problem.device
        key = (space.name, space.fingerprint, device.id, device.driver)
        with transaction(db.conn):
            devices.add(db, StoredDevice.of(device), "OR REPLACE")
            work = (problem.flops, problem.traffic)
            self.search_id = rows.search_id(db, *key, problem.size, problem.objective, work)
            run = {"fresh": fresh, "timeout_s": timeout, "check_key": check_key}
            run_id = rows.insert(db, "runs", {"search_id": self.search_id, **run})
        self._place = {"search_id": self.search_id, "run_id": run_id}

    def resumed(self) -> list[Trial]:
        """The stored trials that still hold, in their order. A run-off's failure overrules one."""
        trials: dict[str, Trial] = {}
        columns = "t.id, run_id, config, plan_key, status, message, samples, " + ", ".join(TIMES)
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
                if self._still_holds(row):
                    trials[config_key(config)] = lookup.with_samples(config, row)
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
        self._insert("trials", [rows.trial_row(trial, self._problem.plan(trial.config).key)])

    def add_run_off(self, entrants: Sequence[Trial], winner: Config | None) -> None:
        plan = self._problem.plan
        new = [rows.finalist_row(t, plan(t.config).key, t.config == winner) for t in entrants]
        self._insert("finalists", new)

    def _insert(self, table: str, new: Sequence[Mapping[str, Any]]) -> None:
        with transaction(self._db.conn):
            for row in new:
                rows.insert(self._db, table, {**self._place, **row})
