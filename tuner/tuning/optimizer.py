"""Proposes the configs of a search. It proposes only feasible ones, and none twice.

cltune's own samplers choose by themselves, and Optuna's study only records their trials. One of
Optuna's samplers chooses through that study, and is asked again where its choice cannot run.
"""

import itertools
import math
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState
from threadpoolctl import ThreadpoolController

from tuner.errors import RequestError
from tuner.space.domain import LIST_LIMIT, Domain, Rows
from tuner.trial import CHUNKS, Config, Trial
from tuner.tuning.launch_facts import LaunchFacts
from tuner.tuning.launch_sampler import LaunchSampler
from tuner.tuning.model import KernelModel, LaunchFeatures
from tuner.tuning.state import Row, SearchState, Transfer, TransferCosts, transfers_of

# One of cltune's own samplers. It takes up to so many untried rows from the `SearchState`.
Choose = Callable[[int], list[Row]]

# Chunks are not tried if transfers take less than this share of the kernel's time.
_WORTH_OVERLAPPING = 0.15
_CLEAR_GAIN = 0.85
# History can hold a local optimum. After this many kernels, it guides only every other batch.
_KERNELS_BY_HISTORY = 10
# Strategies that cost this many times the cheapest in all history wait for that many trials.
_COSTLY, _PATIENCE = 2.0, 40
# After this many infeasible or repeated proposals, the nearest untried config is taken.
_ASKS = 4
# The settings that `_quietly` changes are global, so searches in several threads must take turns.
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
        self._domain, self._state = domain, SearchState(domain)
        self._rng = np.random.default_rng(seed)
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in domain.choices.items()
        }
        self._optuna_trials: dict[Row, optuna.Trial] = {}
        # Whether `ask` has found no untried config.
        self.is_exhausted = False
        with _quietly():
            if sampler == "tpe":
                sampler = TPESampler(seed=seed)
            # None for one of Optuna's samplers.
            self._choose: Choose | None = None
            if not isinstance(sampler, BaseSampler):
                self._choose = self._own_sampler(sampler, history, launches)
                sampler = RandomSampler(seed)
            self.study = optuna.create_study(direction="minimize", sampler=sampler)

    def _own_sampler(
        self, name: str, history: Sequence[Sequence[Trial]], launches: LaunchFacts | None
    ) -> Choose:
        match name:
            case "model":
                return ModelSampler(self._state, self._rng, history, launches).choose
            case "random":
                return self._at_random
            case "exhaustive":
                return _in_order(self._state)
        raise RequestError(
            f"Unknown sampler {name!r}. "
            "Choose model, tpe, random or exhaustive, or pass an Optuna sampler object."
        )

    def _at_random(self, count: int) -> list[Row]:
        return self._state.take(self._state.anywhere(self._rng, count))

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
        self.is_exhausted = True
        return []

    def _ask(self, count: int, in_flight: Sequence[Config]) -> list[Config]:
        state = self._state
        # A config in flight may not be the optimizer's own, such as a search's first ones.
        state.pending.clear()
        state.take(state.rows([row for row in map(self._domain.row, in_flight) if row]))
        with _quietly():
            if self._choose is None:
                rows = [row for _ in range(count) if (row := self._ask_optuna())]
            else:
                rows = self._choose(count)
                if len(rows) < count:
                    rows += self._at_random(count - len(rows))
                for row in rows:
                    self._start_in_the_study(row)
        return [self._domain.config(row) for row in rows]

    def _start_in_the_study(self, row: Row) -> None:
        self.study.enqueue_trial(self._domain.config(row))
        self._optuna_trials[row] = self.study.ask(self._distributions)

    def _ask_optuna(self) -> Row | None:
        """Optuna's samplers know neither the constraints nor which configs have been tried."""
        state = self._state
        spare = state.anywhere(self._rng, 500)
        if not len(spare):
            return None
        for _ in range(_ASKS):
            asked = self.study.ask(self._distributions)
            if (row := self._domain.row(asked.params)) is None:
                raise RequestError(
                    f"The sampler proposed {asked.params}. Give it the space's values."
                )
            wanted = state.rows([row])
            if len(state.open(self._domain.keep_feasible(wanted))):
                self._optuna_trials[row] = asked
                return state.take(wanted)[0]
            known_cost = state.finished[row].cost if row in state.finished else math.inf
            self._finish(asked, None if row in state.pending else known_cost, {"status": "not run"})
        rows = np.concatenate([state.open(self._domain.adjacent(wanted)), spare])
        rows = self._rng.permutation(rows)
        (nearest,) = state.take(rows[[(rows != wanted).sum(axis=1).argmin()]])
        self._start_in_the_study(nearest)
        return nearest

    def tell(self, trial: Trial) -> None:
        """Records a trial. It can also be one that was not asked for, such as a stored one."""
        row = self._domain.row(trial.config)
        if row is None:
            return
        if trial.right and trial.cost == math.inf:
            trial = Trial(trial.config, "failed", "The deciding metric has no value.")
        self._state.record(row, trial)
        facts: dict[str, Any] = {"status": trial.status}
        facts |= {name: getattr(trial, name) for name in ("upload_ms", "kernel_ms", "download_ms")}
        # Optuna's samplers ignore failed trials, but they learn from an infinite cost.
        value = trial.cost if trial.right or self._choose is None else None
        with _quietly():
            if asked := self._optuna_trials.pop(row, None):
                self._finish(asked, value, facts)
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

    def _finish(self, asked: optuna.Trial, value: float | None, facts: dict[str, Any]) -> None:
        for name, fact in facts.items():
            asked.set_user_attr(name, fact)
        # Grid and brute-force samplers try to stop the study, which raises under ask and tell.
        with suppress(RuntimeError):
            self.study.tell(asked, value, state=TrialState.FAIL if value is None else None)

    def close(self) -> None:
        """Marks the study's unfinished trials as not run."""
        with _quietly():
            while self._optuna_trials:
                self._finish(self._optuna_trials.popitem()[1], None, {"status": "not run"})


def _in_order(state: SearchState) -> Choose:
    listed = state.domain.listed
    if listed is None:
        raise RequestError(
            f"The space may have over {LIST_LIMIT:,} configs, too many to try them all. "
            "Narrow it with --set and --memory, or use another sampler."
        )
    rows = listed[np.lexsort(listed.T[::-1])]
    return lambda count: state.take(state.open(rows)[:count])


class ModelSampler:
    """Learns about kernels from kernel times, and about memory strategies from transfer times.

    New kernels run with the best strategies so far. In between, the best kernel runs with other
    strategies. That needs no compiling, and also shows how they affect the kernel.
    """

    def __init__(
        self,
        state: SearchState,
        rng: np.random.Generator,
        history: Sequence[Sequence[Trial]],
        launches: LaunchFacts | None,
    ) -> None:
        self._state = state
        launch = LaunchFeatures(state.domain, launches)
        self._guided = KernelModel(state, rng, history, launch)
        unguided = KernelModel(state, rng, (), launch) if history else self._guided
        self._in_turn = itertools.cycle([unguided, self._guided])
        self._by_launch = LaunchSampler(state, rng, history, launches) if launches else None
        self._width = state.kernel_width
        self._hosts = list(itertools.product(*map(range, state.domain.sizes[self._width :])))
        self._turns = itertools.count()
        self._earlier_costs = self._costs_in(history)

    def _costs_in(self, history: Sequence[Sequence[Trial]]) -> dict[Row, list[float]]:
        """For each host setting, its transfers' cost over the cheapest in each earlier search."""
        found: dict[Row, list[float]] = {host: [] for host in self._hosts}
        configs = [self._state.domain.config((0,) * self._width + host) for host in self._hosts]
        for trials in history if self._state.host else ():
            costs = np.array([*map(TransferCosts(trials).typical_cost, configs)])
            for host, cost in zip(self._hosts, costs, strict=True):
                if costs.min() > 0 and cost < np.inf:
                    found[host].append(cost / costs.min())
        return found

    def choose(self, count: int) -> list[Row]:
        state = self._state
        right = [row for row, trial in state.finished.items() if trial.right] if state.host else []
        if not right:
            return self._new_kernels(count, self._hosts[0])
        transfers = TransferCosts(state.finished.values())
        leader = min(right, key=lambda row: transfers.steady_cost(state.finished[row]))
        rows = []
        for _ in range(count):
            if next(self._turns) % 2:
                rows += state.take(self._probe(leader, transfers))
        if len(rows) < count:
            kernels = self._new_kernels(count - len(rows), leader[self._width :])
            rows += kernels or state.take(self._probe(leader, transfers, doubtful=True))
        return rows

    def _new_kernels(self, count: int, host: Row) -> list[Row]:
        state = self._state
        rows = self._by_launch.propose(count, host) if self._by_launch else []
        if len(rows) < count:
            early = state.kernels_tried < _KERNELS_BY_HISTORY
            model = self._guided if early else next(self._in_turn)
            rows += state.take(model.propose(count - len(rows), host))
        return rows

    def _probe(self, leader: Row, transfers: TransferCosts, doubtful: bool = False) -> Rows:
        """Returns the best kernel with strategies that are untried, or that might beat its own."""
        state = self._state
        rows = state.rows([leader[: self._width] + host for host in self._hosts])
        rows = state.open(state.domain.keep_feasible(rows))
        if CHUNKS in state.host and not doubtful:
            # Judge by the cheapest strategies. The leader's may be in front only through noise.
            whole = [t for t in state.finished.values() if t.right and t.config[CHUNKS] == 1]
            least = min((transfers.typical_cost(t.config) for t in whole), default=np.inf)
            if least < _WORTH_OVERLAPPING * state.finished[leader].kernel_cost:
                rows = rows[rows[:, list(state.domain.choices).index(CHUNKS)] == 0]
        if not len(rows):
            return rows
        if len(gain := self._clear_gain(leader, rows, transfers)):
            return gain
        untried = self._untried(rows)
        earlier = [self._earlier_costs[tuple(row[self._width :])] or [1] for row in rows.tolist()]
        if len(state.finished) < _PATIENCE and not doubtful:
            untried[np.array([*map(min, earlier)]) >= _COSTLY] = 0
        if untried.any():
            typical = np.array([*map(statistics.median, earlier)])
            return rows[np.lexsort((typical, -untried))[:1]]
        hopes = np.array([transfers.hopeful_cost(state.domain.config(row)) for row in rows])
        fastest = min(trial.kernel_cost for trial in state.finished.values())
        promising = fastest + hopes.min() < transfers.steady_cost(state.finished[leader])
        return rows[[hopes.argmin()]] if promising or doubtful else rows[:0]

    def _clear_gain(self, leader: Row, rows: Rows, transfers: TransferCosts) -> Rows:
        """Returns strategies that are known to be much cheaper, so a short search finds them."""
        state, held = self._state, self._state.finished[leader]
        flying = [row for row in state.pending if row[: self._width] == leader[: self._width]]
        costs = [transfers.typical_cost(state.domain.config(row)) for row in [*flying, *rows]]
        cheapest = int(np.argmin(costs)) - len(flying)
        clear = held.kernel_cost + min(costs) < _CLEAR_GAIN * transfers.steady_cost(held)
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
