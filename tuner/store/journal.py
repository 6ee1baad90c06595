"""One run's view of its search: what it resumes from, and what it adds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlite_utils import Database

from tuner.hardware.device import Device
from tuner.space.fingerprint import check_key, fingerprint, verdict_key
from tuner.space.plan import Arrays
from tuner.space.problem import Problem
from tuner.store import devices, lookup, rows
from tuner.store.database import transaction
from tuner.store.stored import TIMES, StoredDevice, split_key
from tuner.trial import Config, Trial, config_key


def add_probe(db: Database, device: Device, figures: Mapping[str, Any]) -> None:
    row = rows.probe_row(*device.model, figures)
    with transaction(db.conn):
        devices.add(db, StoredDevice.of(device), "OR REPLACE")
        rows.insert(db, "probes", row)


class Journal:
    def __init__(
        self,
        db: Database,
        problem: Problem,
        *,
        fresh: bool,
        timeout: float,
        inputs: Arrays | None = None,
    ) -> None:
        """`inputs` is the user's own test data."""
        self._db, self._problem, self._timeout = db, problem, timeout
        self._check_key = check_key(problem.space)
        self._run_key = fingerprint(self._check_key, inputs or {})
        # Right trials that were judged otherwise than now. `resumed` finds them.
        self.void: list[Trial] = []
        space, device = problem.space, problem.device
        key = (space.name, space.fingerprint, device.id, device.driver)
        with transaction(db.conn):
            devices.add(db, StoredDevice.of(device), "OR REPLACE")
            work = (problem.flops, problem.traffic)
            self.search_id = rows.search_id(db, *key, problem.size, problem.objective, work)
            run = {"fresh": fresh, "timeout_s": timeout, "check_key": self._run_key}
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
                trial = lookup.with_samples(config, row)
                if self._still_holds(trial, row):
                    trials[config_key(config)] = trial
                else:
                    trials.pop(config_key(config), None)
                    self.void += [trial] * trial.right
        return list(trials.values())

    def _still_holds(self, trial: Trial, row: dict[str, Any]) -> bool:
        """Users mend a reference or their data, or raise the timeout, to have failures tried again.

        A right trial of release 0.1 has no key for its verdict. It stays, for the run-off to check.
        """
        if trial.status in ("compile_error", "launch_error"):
            return True
        key = split_key(row["plan_key"])[1]
        if key and key != verdict_key(self._problem, trial.config, self._check_key):
            return False
        if trial.status == "timeout":
            return bool(row["timeout_s"] >= self._timeout)
        return trial.right or row["check_key"] == self._run_key

    def winner(self) -> Trial | None:
        for candidate in lookup.candidates(self._db, self.search_id):
            if config := self._current(candidate.trial.config, candidate.plan_key):
                return replace(candidate.trial, config=config)
        return None

    def _current(self, stored: Mapping[str, Any], plan_key: str) -> Config | None:
        """The config, if the space still turns it into the plan that was measured."""
        config = self._problem.own(stored)
        timed = split_key(plan_key)[0]
        return config if config and self._problem.plan(config).key == timed else None

    def add(self, trial: Trial) -> None:
        self._insert("trials", [rows.trial_row(trial, self._plan_key(trial, self._check_key))])

    def add_run_off(self, entrants: Sequence[Trial], winner: Config | None) -> None:
        # A reference that keeps a cache or a count has changed by now. `load` will see it so.
        keys = {True: check_key(self._problem.space), False: self._check_key}
        new = [
            rows.finalist_row(t, self._plan_key(t, keys[t.right]), t.config == winner)
            for t in entrants
        ]
        self._insert("finalists", new)

    def _plan_key(self, trial: Trial, check_key: str) -> str:
        problem, config = self._problem, trial.config
        return f"{problem.plan(config).key}-{verdict_key(problem, config, check_key)}"

    def _insert(self, table: str, new: Sequence[Mapping[str, Any]]) -> None:
        with transaction(self._db.conn):
            for row in new:
                rows.insert(self._db, table, {**self._place, **row})
