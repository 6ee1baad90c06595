"""Drives an Optuna study by ask and tell. It sees only configs going out and trials coming back."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import TrialState
from threadpoolctl import ThreadpoolController

from tuner.errors import RequestError
from tuner.search.ledger import Ledger, Row
from tuner.search.samplers import (
    ExhaustiveSampler,
    FeasibleSampler,
    ModelSampler,
    RandomSampler,
    distributions,
)
from tuner.space.domain import Domain
from tuner.trial import Config, Trial

# After this many infeasible or repeated proposals, the nearest open config stands in.
_ASKS = 4
# Searches in several threads would restore each other's.
_global_settings = threading.RLock()


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _quietly() -> Iterator[None]:
    """BLAS threads spin on after their work, which would disturb the timing that follows."""
    with _global_settings, _thread_pools().limit(limits=1, user_api="blas"):
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            yield
        finally:
            optuna.logging.set_verbosity(verbosity)


class Explorer:
    def __init__(
        self,
        domain: Domain,
        sampler: str | BaseSampler,
        seed: int | None,
        history: Sequence[Sequence[Trial]] = (),
    ) -> None:
        self._domain, self._ledger = domain, Ledger(domain)
        self._rng = np.random.default_rng(seed)
        self._distributions = distributions(domain)
        self._asked: dict[Row, optuna.Trial] = {}
        with _quietly():
            self._sampler = self._make_sampler(sampler, seed, history)
            self.study = optuna.create_study(direction="minimize", sampler=self._sampler)

    def _make_sampler(
        self, sampler: str | BaseSampler, seed: int | None, history: Sequence[Sequence[Trial]]
    ) -> BaseSampler:
        match sampler:
            case "model":
                return ModelSampler(self._ledger, self._rng, history)
            case "tpe":
                return TPESampler(seed=seed)
            case "random":
                return RandomSampler(self._ledger, self._rng)
            case "exhaustive":
                return ExhaustiveSampler(self._ledger, self._rng)
            case BaseSampler():
                return sampler
        raise RequestError(
            f"Unknown sampler {sampler!r}. "
            "Choose model, tpe, random or exhaustive, or pass an Optuna sampler object."
        )

    def ask(self, count: int) -> list[Config]:
        """Up to `count` new feasible configs. None once the space has run out."""
        with _quietly():
            if isinstance(self._sampler, FeasibleSampler):
                found = self._sampler.plan_batch(count)
                rows = [self._accept(self.study.ask(self._distributions)) for _ in range(found)]
            else:
                rows = [row for _ in range(count) if (row := self._ask_foreign())]
        return [self._domain.config(row) for row in rows]

    def _row(self, asked: optuna.Trial) -> Row:
        row = self._domain.row(asked.params)
        if row is None:
            raise RequestError(f"The sampler proposed {asked.params}. Give it the space's values.")
        return row

    def _accept(self, asked: optuna.Trial) -> Row:
        row = self._row(asked)
        self._ledger.claim(row)
        self._asked[row] = asked
        return row

    def _ask_foreign(self) -> Row | None:
        """Optuna's own samplers know neither the constraints nor what has been tried."""
        spare = self._ledger.anywhere(self._rng, 500)
        if not len(spare):
            return None
        for _ in range(_ASKS):
            asked = self.study.ask(self._distributions)
            row = self._row(asked)
            wanted = self._ledger.rows([row])
            if len(self._ledger.open(self._domain.keep_feasible(wanted))):
                return self._accept(asked)
            asked.set_user_attr("status", "not run")
            known = self._ledger.finished.get(row)
            self._finish(
                asked, None if row in self._ledger.pending else known.ms() if known else math.inf
            )
        rows = np.concatenate([self._ledger.open(self._domain.adjacent(wanted)), spare])
        nearest = self._rng.permutation(rows)
        self.study.enqueue_trial(
            self._domain.config(nearest[(nearest != wanted).sum(axis=1).argmin()])
        )
        return self._accept(self.study.ask(self._distributions))

    def tell(self, trial: Trial) -> None:
        """Also takes trials that were not asked for: the baseline, and those of earlier runs."""
        row = self._domain.row(trial.config)
        if row is None:
            return
        self._ledger.record(row, trial)
        facts: dict[str, Any] = {"status": trial.status}
        facts |= {name: getattr(trial, name) for name in ("upload_ms", "kernel_ms", "download_ms")}
        # Optuna's own samplers ignore failed trials, and learn from an infinite time.
        value = trial.time_ms if isinstance(self._sampler, FeasibleSampler) else trial.ms()
        with _quietly():
            if asked := self._asked.pop(row, None):
                for name, fact in facts.items():
                    asked.set_user_attr(name, fact)
                self._finish(asked, value)
            else:
                self.study.add_trial(
                    optuna.trial.create_trial(
                        state=TrialState.FAIL if value is None else TrialState.COMPLETE,
                        value=value,
                        params=trial.config,
                        distributions=self._distributions,
                        user_attrs=facts,
                    )
                )

    def _finish(self, asked: optuna.Trial, value: float | None) -> None:
        # Grid and brute-force samplers try to stop the study, which raises under ask and tell.
        with suppress(RuntimeError):
            self.study.tell(asked, value, state=TrialState.FAIL if value is None else None)

    def close(self) -> None:
        """Ends the trials that were in flight when the search stopped."""
        with _quietly():
            while self._asked:
                asked = self._asked.popitem()[1]
                asked.set_user_attr("status", "not run")
                self._finish(asked, None)
