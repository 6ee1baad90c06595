"""cltune's own Optuna samplers. They know the constraints, and what has been tried."""

import itertools
import statistics
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from tuner.errors import CltuneError, RequestError
from tuner.space.domain import LIST_LIMIT, Domain, Rows
from tuner.space.launch_facts import LaunchFacts
from tuner.trial import CHUNKS, Trial
from tuner.tuning.features import LaunchFeatures
from tuner.tuning.model import KernelModel
from tuner.tuning.state import Row, SearchState, Transfer, TransferCosts, transfers_of

# Chunks are not tried if transfers take less than this share of the kernel's time.
_WORTH_OVERLAPPING = 0.15
_CLEAR_GAIN = 0.85
# History can hold a local optimum. After this many kernels, it guides only every other batch.
_KERNELS_BY_HISTORY = 10
# Strategies that cost this many times the cheapest in all history wait for that many trials.
_COSTLY, _PATIENCE = 2.0, 40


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
        self,
        state: SearchState,
        rng: np.random.Generator,
        history: Sequence[Sequence[Trial]],
        launches: LaunchFacts | None,
    ) -> None:
        super().__init__(state, rng)
        launch = LaunchFeatures(state.domain, launches)
        self._guided = KernelModel(state, rng, history, launch)
        unguided = KernelModel(state, rng, (), launch) if history else self._guided
        self._in_turn = itertools.cycle([unguided, self._guided])
        self._width = state.kernel_width
        self._hosts = list(itertools.product(*map(range, state.domain.sizes[self._width :])))
        self._turns = itertools.count()
        self._earlier_costs = self._costs_in(history)

    def _costs_in(self, history: Sequence[Sequence[Trial]]) -> dict[Row, list[float]]:
        """For each host setting, its transfers' cost over the cheapest in each earlier search."""
        found: dict[Row, list[float]] = {host: [] for host in self._hosts}
        configs = [self._state.domain.config((0,) * self._width + host) for host in self._hosts]
        for trials in history if self._state.host else ():
            costs = np.array([*map(TransferCosts(trials).typical_ms, configs)])
            for host, cost in zip(self._hosts, costs, strict=True):
                found[host] += [cost / costs.min()] if costs.min() > 0 and cost < np.inf else []
        return found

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
        earlier = [self._earlier_costs[tuple(row[self._width :])] or [1] for row in rows.tolist()]
        if len(state.finished) < _PATIENCE and not doubtful:
            untried *= np.array([*map(min, earlier)]) < _COSTLY
        if untried.any():
            typical = np.array([*map(statistics.median, earlier)])
            return rows[np.lexsort((typical, -untried))[:1]]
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
