"""Proposes configs through an Optuna study. It proposes only feasible ones, and none twice."""

import itertools
import math
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from tuner.errors import CltuneError, RequestError
from tuner.space.domain import LIST_LIMIT, Domain, Rows
from tuner.trial import CHUNKS, Config, Trial
from tuner.tuning.model import KernelModel
from tuner.tuning.state import Row, SearchState, Transfer, TransferCosts, transfers_of

# After this many infeasible or repeated proposals, the nearest untried config is taken.
_ASKS = 4
# The settings below are global, so searches in several threads must take turns.
_global_settings = threading.RLock()
# Chunks are not tried if transfers take less than this share of the kernel's time.
_WORTH_OVERLAPPING = 0.15
_CLEAR_GAIN = 0.85
# History can hold a local optimum. After this many kernels, it guides only every other batch.
_KERNELS_BY_HISTORY = 10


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
    ) -> None:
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
                return ModelSampler(self._state, self._rng, history)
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


def distributions(domain: Domain) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(values) for name, values in domain.choices.items()}


class FeasibleSampler(optuna.samplers.BaseSampler):
    def __init__(self, state: SearchState, rng: np.random.Generator) -> None:
        self._state, self._rng = state, rng
        self._distributions = distributions(state.domain)
        self._batch: deque[Row] = deque()

    def plan_batch(self, count: int) -> int:
        """Chooses the next `count` configs together. Returns how many it found."""
        if len(self._batch) < count:
            self._choose(count - len(self._batch))
        if len(self._batch) < count:
            self._take(self._state.anywhere(self._rng, count - len(self._batch)))
        return min(count, len(self._batch))

    @abstractmethod
    def _choose(self, count: int) -> None:
        """Adds up to `count` rows to the batch. Random rows make up the rest."""

    def _take(self, rows: Rows) -> None:
        for row in map(tuple, rows.tolist()):
            self._state.propose(row)
            self._batch.append(row)

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        """Takes the row here, because Optuna asks for no sample if no parameter can vary."""
        if not self.plan_batch(1):
            raise CltuneError("Every feasible config has been tried.")
        self._next = self._batch.popleft()

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._state.domain.config(self._next)

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise RequestError(f"{param_name} is no parameter of the space.")


class RandomSampler(FeasibleSampler):
    def _choose(self, count: int) -> None:
        self._take(self._state.anywhere(self._rng, count))


class ExhaustiveSampler(FeasibleSampler):
    def __init__(self, state: SearchState, rng: np.random.Generator) -> None:
        super().__init__(state, rng)
        if state.domain.listed is None:
            raise RequestError(
                f"The space may have over {LIST_LIMIT:,} configs, too many to try them all. "
                "Narrow it with --set and --memory, or use another sampler."
            )
        self._rows = state.domain.listed[np.lexsort(state.domain.listed.T[::-1])]

    def _choose(self, count: int) -> None:
        self._take(self._state.open(self._rows)[:count])


class ModelSampler(FeasibleSampler):
    """Learns about kernels from kernel times, and about memory strategies from transfer times.

    New kernels run with the best strategies so far. In between, the best kernel runs with other
    strategies. That needs no compiling, and also shows how they affect the kernel.
    """

    def __init__(
        self, state: SearchState, rng: np.random.Generator, history: Sequence[Sequence[Trial]] = ()
    ) -> None:
        super().__init__(state, rng)
        self._guided = KernelModel(state, rng, history)
        unguided = KernelModel(state, rng, ()) if history else self._guided
        self._in_turn = itertools.cycle([unguided, self._guided])
        self._width = state.kernel_width
        self._hosts = list(itertools.product(*map(range, state.domain.sizes[self._width :])))
        self._turns = itertools.count()

    def _choose(self, count: int) -> None:
        state = self._state
        right = [row for row, trial in state.finished.items() if trial.right] if state.host else []
        if not right:
            self._take(self._new_kernels(count, self._hosts[0]))
            return
        transfers = TransferCosts(state.finished.values())
        leader = min(right, key=lambda row: transfers.steady_ms(state.finished[row]))
        for _ in range(count):
            if next(self._turns) % 2:
                probe = self._probe(leader, transfers)
                self._take(probe)
                count -= len(probe)
        if count:
            kernels = self._new_kernels(count, leader[self._width :])
            self._take(kernels if len(kernels) else self._probe(leader, transfers, doubtful=True))

    def _new_kernels(self, count: int, host: Row) -> Rows:
        early = self._state.kernels_tried < _KERNELS_BY_HISTORY
        return (self._guided if early else next(self._in_turn)).propose(count, host)

    def _probe(self, leader: Row, transfers: TransferCosts, doubtful: bool = False) -> Rows:
        """Returns the best kernel with strategies that are untried, or that might beat its own."""
        state = self._state
        rows = state.rows([leader[: self._width] + host for host in self._hosts])
        rows = state.open(state.domain.keep_feasible(rows))
        if CHUNKS in state.host and not doubtful:
            # Judge by the cheapest strategies. The leader's may be in front only through noise.
            whole = [t for t in state.finished.values() if t.right and t.config[CHUNKS] == 1]
            least_ms = min((transfers.typical_ms(t.config) for t in whole), default=np.inf)
            if least_ms < _WORTH_OVERLAPPING * state.finished[leader].calm_kernel_ms:
                rows = rows[rows[:, list(state.domain.choices).index(CHUNKS)] == 0]
        if not len(rows):
            return rows
        if len(gain := self._clear_gain(leader, rows, transfers)):
            return gain
        untried = self._untried(rows)
        if untried.any():
            return rows[[untried.argmax()]]
        hopes = np.array([transfers.hopeful_ms(state.domain.config(row)) for row in rows])
        fastest = min(trial.calm_kernel_ms for trial in state.finished.values())
        promising = fastest + hopes.min() < transfers.steady_ms(state.finished[leader])
        return rows[[hopes.argmin()]] if promising or doubtful else rows[:0]

    def _clear_gain(self, leader: Row, rows: Rows, transfers: TransferCosts) -> Rows:
        """Returns strategies that are known to be much cheaper, so a short search finds them."""
        state, held = self._state, self._state.finished[leader]
        flying = [row for row in state.pending if row[: self._width] == leader[: self._width]]
        costs = [transfers.typical_ms(state.domain.config(row)) for row in [*flying, *rows]]
        cheapest = int(np.argmin(costs)) - len(flying)
        clear = held.calm_kernel_ms + min(costs) < _CLEAR_GAIN * transfers.steady_ms(held)
        return rows[[cheapest]] if clear and cheapest >= 0 else rows[:0]

    def _untried(self, rows: Rows) -> NDArray[np.int_]:
        """For each row, counts the strategies about which its trial would show something new."""
        state = self._state
        right = [row for row, trial in state.finished.items() if trial.right]
        seen = {row[self._width :]: row for row in [*right, *state.pending]}
        known = {way for row in seen.values() for way in transfers_of(state.domain.config(row))}

        def unknown(row: Sequence[int]) -> set[Transfer]:
            return set(transfers_of(state.domain.config(row))) - known

        # If two new strategies fail together, each is tried once more with one that works.
        failures = [unknown(row) for row in state.finished if state.host_failed(row)]
        suspects = set().union(*failures)
        news = [unknown(row) for row in rows.tolist()]
        return np.array(
            [
                0 if new in failures or (len(new) > 1 and new & suspects) else len(new)
                for new in news
            ]
        )
