"""The search state: what has been tried, and what each memory strategy costs."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from tuner.space.domain import Domain, Rows, among, distinct, row_keys
from tuner.trial import CHUNKS, HOST_PHASES, PLAIN_HOST, Trial, Value

Row = tuple[int, ...]
# A direction, its strategy, and the number of chunks. A strategy's cost depends on all three.
Transfer = tuple[str, Value, Value]


class SearchState:
    """What has been tried. A row has the kernel's parameters first, and then the host's.

    A `KernelModel` is told the values of the `host` parameters, and chooses the others.
    """

    def __init__(self, domain: Domain, host: Collection[str] = PLAIN_HOST) -> None:
        self.domain = domain
        self.host = [name for name in domain.choices if name in host]
        self.kernel_width = len(domain.choices) - len(self.host)
        self.finished: dict[Row, Trial] = {}
        # The scheduler's trials in flight, and the batch that is being chosen.
        self.pending: set[Row] = set()
        # The sorted keys of all rows that were ever proposed or finished.
        self._proposed = np.empty(0, np.uint64)
        # For each kernel, whether any of its trials was right.
        self._works: dict[Row, bool] = {}

    @property
    def kernels_tried(self) -> int:
        return len(self._works)

    def rows(self, rows: Sequence[Row]) -> Rows:
        return np.array(rows, np.int32).reshape(len(rows), len(self.domain.choices))

    def take(self, rows: Rows) -> list[Row]:
        """Marks the rows as proposed, and returns them as tuples."""
        taken = [tuple(row) for row in rows.tolist()]
        for row in taken:
            self.pending.add(row)
            self._exclude(row)
        return taken

    def _exclude(self, row: Row) -> None:
        key = row_keys(self.rows([row]))
        if not among(key, self._proposed)[0]:
            self._proposed = np.insert(self._proposed, self._proposed.searchsorted(key), key)

    def record(self, row: Row, trial: Trial) -> None:
        self._exclude(row)
        self.finished[row] = trial
        kernel = row[: self.kernel_width]
        self._works[kernel] = self._works.get(kernel, False) or trial.right

    def host_failed(self, row: Row) -> bool:
        """Whether the trial failed although its kernel is right with another memory strategy."""
        return not self.finished[row].right and self._works[row[: self.kernel_width]]

    def open(self, rows: Rows) -> Rows:
        """Keeps untried rows. A kernel that has only failed is not tried with other strategies."""
        rows = rows[~among(row_keys(rows), self._proposed)]
        broken = [kernel for kernel, works in self._works.items() if not works]
        if broken and self.host:
            broken_keys = np.sort(row_keys(np.array(broken, np.int32)))
            rows = rows[~among(row_keys(rows[:, : self.kernel_width]), broken_keys)]
        return rows

    def anywhere(self, rng: np.random.Generator, count: int) -> Rows:
        """Returns up to `count` untried rows at random, and none only if it can find none."""
        rows = self.open(distinct(self.domain.draw(rng, 4 * count + 16)))
        if len(rows) < count:
            known = self.domain.known
            if known is None or self.domain.listed is None:
                tried = self.rows([*self.finished, *self.pending])
                rows = np.concatenate([self.domain.draw(rng, 20_000), tried])
                parts = [rows, self.domain.near(rng, rows, 20_000)]
                if known is not None:
                    parts.append(known)
                known = distinct(np.concatenate(parts))
            rows = rng.permutation(self.open(known))
        return rows[:count]


class TransferCosts:
    """What each memory strategy costs, over all trials that used it."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        self._samples: dict[Transfer, list[float]] = defaultdict(list)
        for trial in trials:
            # A very slow kernel is stopped before any transfer is timed, so it has no sample here.
            sides = transfers_of(trial.config) if trial.upload_ms or trial.download_ms else []
            for way in sides:
                # A space with only in-place arrays has one strategy, which pays for both phases.
                phases = [HOST_PHASES[way[0]]] if len(sides) == 2 else HOST_PHASES.values()
                self._samples[way].append(sum(map(trial.cost_of, phases)))
        self._medians = {key: statistics.median(times) for key, times in self._samples.items()}

    def typical_cost(self, config: Mapping[str, Value]) -> float:
        """The median cost of the config's transfers. Infinite if a strategy has never worked."""
        return sum(self._medians.get(key, float("inf")) for key in transfers_of(config))

    def hopeful_cost(self, config: Mapping[str, Value]) -> float:
        """An optimistic cost of the transfers, in case their few timings so far were unlucky."""
        return sum(
            self._medians[key] * (1 - 0.35 / len(self._samples[key]))
            if key in self._medians
            else float("inf")
            for key in transfers_of(config)
        )

    def steady_cost(self, trial: Trial) -> float:
        """The kernel's cost plus its transfers' median cost, which is steadier than one trial."""
        return trial.kernel_cost + self.typical_cost(trial.config)


def transfers_of(config: Mapping[str, Value]) -> list[Transfer]:
    return [(side, config[side], config.get(CHUNKS, 1)) for side in HOST_PHASES if side in config]
