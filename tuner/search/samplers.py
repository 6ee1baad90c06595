"""Optuna samplers that propose only feasible configs, none twice, and in batches."""

import itertools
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
from tuner.search.kernel_model import KernelModel
from tuner.search.ledger import Ledger, Row
from tuner.search.transfers import Transfers, Way, ways
from tuner.space.domain import LIST_LIMIT, Domain, Rows
from tuner.trial import CHUNKS, Trial

# Where transfers take less than this share of the kernel's time, overlap has nothing to hide.
_WORTH_OVERLAPPING = 0.15
_CLEAR_GAIN = 0.85
# History can be stuck on a local optimum. After this many kernels, it has only every other say.
_KERNELS_BY_HISTORY = 10


def distributions(domain: Domain) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(values) for name, values in domain.choices.items()}


class FeasibleSampler(optuna.samplers.BaseSampler):
    def __init__(self, ledger: Ledger, rng: np.random.Generator) -> None:
        self._ledger, self._rng = ledger, rng
        self._distributions = distributions(ledger.domain)
        self._batch: deque[Row] = deque()

    def plan_batch(self, count: int) -> int:
        """Chooses the next `count` configs together. Gives how many it found."""
        if len(self._batch) < count:
            self._choose(count - len(self._batch))
        if len(self._batch) < count:
            self._take(self._ledger.anywhere(self._rng, count - len(self._batch)))
        return min(count, len(self._batch))

    @abstractmethod
    def _choose(self, count: int) -> None:
        """Takes up to `count` rows. Random ones make up the rest."""

    def _take(self, rows: Rows) -> None:
        for row in map(tuple, rows.tolist()):
            self._ledger.claim(row)
            self._batch.append(row)

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        """Here, since Optuna asks for no sample where each parameter has one value."""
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
        return self._ledger.domain.config(self._next)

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
        self._take(self._ledger.anywhere(self._rng, count))


class ExhaustiveSampler(FeasibleSampler):
    def __init__(self, ledger: Ledger, rng: np.random.Generator) -> None:
        super().__init__(ledger, rng)
        if ledger.domain.listed is None:
            raise RequestError(
                f"The space may have over {LIST_LIMIT:,} configs, too many to try them all. "
                "Narrow it with --set and --memory, or use another sampler."
            )
        self._rows = ledger.domain.listed[np.lexsort(ledger.domain.listed.T[::-1])]

    def _choose(self, count: int) -> None:
        self._take(self._ledger.open(self._rows)[:count])


class ModelSampler(FeasibleSampler):
    """Learns kernels from kernel times, and memory strategies from transfer times.

    New kernels run with the leading strategies. In between, the leading kernel runs with other
    strategies, which needs no compiling and shows what they do to the kernel too.
    """

    def __init__(
        self, ledger: Ledger, rng: np.random.Generator, history: Sequence[Sequence[Trial]] = ()
    ) -> None:
        super().__init__(ledger, rng)
        self._guided = KernelModel(ledger, rng, history)
        unguided = KernelModel(ledger, rng, ()) if history else self._guided
        self._in_turn = itertools.cycle([unguided, self._guided])
        self._width = ledger.kernel_width
        self._hosts = list(itertools.product(*map(range, ledger.domain.sizes[self._width :])))
        self._turns = itertools.count()

    def _choose(self, count: int) -> None:
        ledger = self._ledger
        right = (
            [row for row, trial in ledger.finished.items() if trial.right] if ledger.host else []
        )
        if not right:
            self._take(self._new_kernels(count, self._hosts[0]))
            return
        transfers = Transfers(ledger.finished.values())
        leader = min(right, key=lambda row: transfers.steady_ms(ledger.finished[row]))
        for _ in range(count):
            if next(self._turns) % 2:
                probe = self._probe(leader, transfers)
                self._take(probe)
                count -= len(probe)
        if count:
            kernels = self._new_kernels(count, leader[self._width :])
            self._take(kernels if len(kernels) else self._probe(leader, transfers, doubtful=True))

    def _new_kernels(self, count: int, host: Row) -> Rows:
        early = self._ledger.kernels_tried < _KERNELS_BY_HISTORY
        return (self._guided if early else next(self._in_turn)).propose(count, host)

    def _probe(self, leader: Row, transfers: Transfers, doubtful: bool = False) -> Rows:
        """The leading kernel with strategies that are untried, or that might beat its own."""
        ledger = self._ledger
        rows = ledger.rows([leader[: self._width] + host for host in self._hosts])
        rows = ledger.open(ledger.domain.keep_feasible(rows))
        if CHUNKS in ledger.host and not doubtful:
            # By the cheapest strategies, since noise in the kernel can put others in the lead.
            whole = [t for t in ledger.finished.values() if t.right and t.config[CHUNKS] == 1]
            least_ms = min((transfers.typical_ms(t.config) for t in whole), default=np.inf)
            if least_ms < _WORTH_OVERLAPPING * ledger.finished[leader].calm_kernel_ms:
                rows = rows[rows[:, list(ledger.domain.choices).index(CHUNKS)] == 0]
        if not len(rows):
            return rows
        if len(gain := self._clear_gain(leader, rows, transfers)):
            return gain
        untried = self._untried(rows)
        if untried.any():
            return rows[[untried.argmax()]]
        hopes = np.array([transfers.hopeful_ms(ledger.domain.config(row)) for row in rows])
        fastest = min(trial.calm_kernel_ms for trial in ledger.finished.values())
        promising = fastest + hopes.min() < transfers.steady_ms(ledger.finished[leader])
        return rows[[hopes.argmin()]] if promising or doubtful else rows[:0]

    def _clear_gain(self, leader: Row, rows: Rows, transfers: Transfers) -> Rows:
        """Strategies known to be far cheaper go first: a short search ends before all are tried."""
        ledger, held = self._ledger, self._ledger.finished[leader]
        flying = [row for row in ledger.pending if row[: self._width] == leader[: self._width]]
        costs = [transfers.typical_ms(ledger.domain.config(row)) for row in [*flying, *rows]]
        cheapest = int(np.argmin(costs)) - len(flying)
        clear = held.calm_kernel_ms + min(costs) < _CLEAR_GAIN * transfers.steady_ms(held)
        return rows[[cheapest]] if clear and cheapest >= 0 else rows[:0]

    def _untried(self, rows: Rows) -> NDArray[np.int_]:
        """How many of each row's strategies its trial would tell something new about."""
        ledger = self._ledger
        right = [row for row, trial in ledger.finished.items() if trial.right]
        seen = {row[self._width :]: row for row in [*right, *ledger.pending]}
        known = {way for row in seen.values() for way in ways(ledger.domain.config(row))}

        def unknown(row: Sequence[int]) -> set[Way]:
            return set(ways(ledger.domain.config(row))) - known

        # When two new strategies fail together, each gets one more try beside a known one.
        failures = [unknown(row) for row in ledger.finished if ledger.host_failed(row)]
        suspects = set().union(*failures)
        news = [unknown(row) for row in rows.tolist()]
        return np.array(
            [
                0 if new in failures or (len(new) > 1 and new & suspects) else len(new)
                for new in news
            ]
        )
