"""Proposes configs through an Optuna study. It proposes only feasible ones, and none twice."""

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
from tuner.space.domain import Domain
from tuner.space.launch_facts import LaunchFacts
from tuner.trial import Config, Trial
from tuner.tuning.samplers import (
    ExhaustiveSampler,
    FeasibleSampler,
    ModelSampler,
    RandomSampler,
    distributions,
)
from tuner.tuning.state import Row, SearchState

# After this many infeasible or repeated proposals, the nearest untried config is taken.
_ASKS = 4
# The settings below are global, so searches in several threads must take turns.
_global_settings = threading.RLock()


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences Optuna and limits BLAS to one thread. Idle BLAS threads spin and disturb timings."""
    with _global_settings, _thread_pools().limit(limits=1, user_api="blas"):
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            yield
        finally:
            optuna.logging.set_verbosity(verbosity)


class Optimizer:
    def __init__(
        self,
        domain: Domain,
        sampler: str | BaseSampler,
        seed: int | None,
        history: Sequence[Sequence[Trial]] = (),
        launches: LaunchFacts | None = None,
    ) -> None:
        self._launches = launches
        self._domain, self._state = domain, SearchState(domain)
        self._rng = np.random.default_rng(seed)
        self._distributions = distributions(domain)
        self._optuna_trials: dict[Row, optuna.Trial] = {}
        with _quietly():
            self._sampler = self._make_sampler(sampler, seed, history)
            self.study = optuna.create_study(direction="minimize", sampler=self._sampler)

    def _make_sampler(
        self, sampler: str | BaseSampler, seed: int | None, history: Sequence[Sequence[Trial]]
    ) -> BaseSampler:
        match sampler:
            case "model":
                return ModelSampler(self._state, self._rng, history, self._launches)
            case "tpe":
                return TPESampler(seed=seed)
            case "random":
                return RandomSampler(self._state, self._rng)
            case "exhaustive":
                return ExhaustiveSampler(self._state, self._rng)
            case BaseSampler():
                return sampler
        raise RequestError(
            f"Unknown sampler {sampler!r}. "
            "Choose model, tpe, random or exhaustive, or pass an Optuna sampler object."
        )

    def ask(self, count: int, in_flight: Sequence[Config] = ()) -> list[Config]:
        """Returns up to `count` new feasible configs, or none once all have been tried.

        `in_flight` lists the configs that are still running, so that new ones differ from those.
        """
        while configs := self._ask(count, in_flight):
            refused = [config for config in configs if not self._domain.meets_deferred(config)]
            for config in refused:
                self.tell(Trial(config, "launch_error", "It is outside the device's limits."))
            if len(refused) < len(configs):
                return [config for config in configs if config not in refused]
        return []

    def _ask(self, count: int, in_flight: Sequence[Config]) -> list[Config]:
        self._state.pending = set(filter(None, map(self._domain.row, in_flight)))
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
        self._state.propose(row)
        self._optuna_trials[row] = asked
        return row

    def _ask_foreign(self) -> Row | None:
        """Asks one of Optuna's own samplers, which do not know the constraints or past trials."""
        spare = self._state.anywhere(self._rng, 500)
        if not len(spare):
            return None
        for _ in range(_ASKS):
            asked = self.study.ask(self._distributions)
            row = self._row(asked)
            wanted = self._state.rows([row])
            if len(self._state.open(self._domain.keep_feasible(wanted))):
                return self._accept(asked)
            asked.set_user_attr("status", "not run")
            known = self._state.finished.get(row)
            self._finish(
                asked, None if row in self._state.pending else known.ms() if known else math.inf
            )
        rows = np.concatenate([self._state.open(self._domain.adjacent(wanted)), spare])
        nearest = self._rng.permutation(rows)
        self.study.enqueue_trial(
            self._domain.config(nearest[(nearest != wanted).sum(axis=1).argmin()])
        )
        return self._accept(self.study.ask(self._distributions))

    def tell(self, trial: Trial) -> None:
        """Records a trial. It can also be one that was not asked for, such as a stored one."""
        row = self._domain.row(trial.config)
        if row is None:
            return
        self._state.record(row, trial)
        facts: dict[str, Any] = {"status": trial.status}
        facts |= {name: getattr(trial, name) for name in ("upload_ms", "kernel_ms", "download_ms")}
        # Optuna's own samplers ignore failed trials, but they learn from an infinite time.
        value = trial.time_ms if isinstance(self._sampler, FeasibleSampler) else trial.ms()
        with _quietly():
            if asked := self._optuna_trials.pop(row, None):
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
        """Marks the study's unfinished trials as not run."""
        with _quietly():
            while self._optuna_trials:
                asked = self._optuna_trials.popitem()[1]
                asked.set_user_attr("status", "not run")
                self._finish(asked, None)
