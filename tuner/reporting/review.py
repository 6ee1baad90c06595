"""The review of one stored search: its winner, its kernel, and how other configs did."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from typing import Any, Literal

from tuner.errors import RequestError
from tuner.probing.figures import Roofline, roofline
from tuner.reporting.importance import Fit
from tuner.reporting.keeping import Least, Sample
from tuner.space.problem import Problem
from tuner.space.space import BaseSpace, built_in_names
from tuner.store.records import (
    EVERY_TRIAL,
    ZERO_TIME,
    ConfigId,
    Source,
    StoredProbe,
    StoredSearch,
    StoredTrial,
    config_id,
    fastest,
    split_key,
    stored_key,
)
from tuner.trial import CHUNKS, HOST_PHASES, Config, Trial, host_part, kernel_part

# Where a kernel's figures come from. If a call has chunks, its kernel time may be their sum.
KernelSource = Literal["winner", "kernel search", "one piece", "other kernel", "chunks"]

# A report compares devices by so many of each one's fastest trials.
MOST_COMPARED = 5_000
# The sizes of the samples for a fit and for a median.
_MOST_FITTED, _MOST_TIMES = 10_000, 100


@dataclass(frozen=True)
class Cell:
    """How a config does on one device. `share` is its speed relative to that device's best."""

    state: Literal["measured", "not measured", "infeasible"]
    share: float | None = None
    time_ms: float | None = None
    cause: str = ""


@dataclass(frozen=True)
class KernelFigures:
    config: Config
    ms: float
    source: KernelSource
    gflops: float | None = None
    gbs: float | None = None
    roof: Roofline | None = None

    @property
    def roofline_share(self) -> float | None:
        return self.roof.least_ms / self.ms if self.roof else None


def is_one_piece(trial: Trial) -> bool:
    """A kernel that is timed alone runs in one piece, whatever its parameters are called."""
    return trial.right and (trial.config.get(CHUNKS, 1) == 1 or not has_transfers(trial))


def has_transfers(trial: Trial) -> bool:
    """A very slow kernel is timed without its transfers."""
    return trial.right and trial.time_ms != trial.kernel_ms


def _kernel_trials(trials: Iterable[Trial]) -> Iterator[Trial]:
    """The trials that ran in one piece, with only their kernels' parameters and times."""
    for trial in filter(is_one_piece, trials):
        yield Trial(kernel_part(trial.config), trial.status, time_ms=trial.kernel_ms)


class Tally:
    """The figures that any review needs of its trials. Only the report adds a `Survey`."""

    def __init__(self, trials: Iterable[Trial], winner: Config, baseline: Config | None) -> None:
        """Without a `baseline`, the first trial's config is taken for it."""
        self.count = 0
        self.first: Trial | None = None
        # The baseline's latest trial.
        self.baseline: Trial | None = None
        # Of the trials in one piece: the fastest kernel, the times of the winner's kernel, and the
        # times of the transfers by side and strategy.
        self.fastest_kernel: Trial | None = None
        self.kernel_ms = Sample[float](_MOST_TIMES)
        self.transfers: dict[str, dict[str, Sample[float]]] = {}
        kernel, right = kernel_part(winner), Sample[Trial](_MOST_FITTED)
        for trial in trials:
            self.count += 1
            self.first = self.first or trial
            if trial.config == (self.first.config if baseline is None else baseline):
                self.baseline = trial
            if trial.right:
                right.add(trial)
            if is_one_piece(trial):
                self._add_one_piece(trial, kernel)
        self.fit = self.kernel_fit = Fit(right.items(), list(winner))
        if any(map(has_transfers, right.items())) or host_part(winner):
            self.kernel_fit = Fit([*_kernel_trials(right.items())], list(kernel))

    def _add_one_piece(self, trial: Trial, kernel: Config) -> None:
        ms = trial.ms("kernel_ms")
        if self.fastest_kernel is None or ms < self.fastest_kernel.ms("kernel_ms"):
            self.fastest_kernel = trial
        if kernel.items() <= trial.config.items():
            self.kernel_ms.add(ms)
        for side, phase in HOST_PHASES.items():
            if side in trial.config and has_transfers(trial):
                times, name = self.transfers.setdefault(side, {}), str(trial.config[side])
                if name not in times:
                    times[name] = Sample(_MOST_TIMES)
                times[name].add(trial.ms(phase))


@dataclass(frozen=True)
class _Trials:
    """Each loop reads the trials again, because they may be too many to hold."""

    review: "Review"

    def __iter__(self) -> Iterator[Trial]:
        return self.review.search.read_trials(EVERY_TRIAL)

    def __len__(self) -> int:
        return self.review.tally.count


class Review:
    def __init__(
        self,
        search: StoredSearch,
        space: BaseSpace | None,
        probe: Mapping[str, Any],
        twins: Sequence[StoredSearch],
        kernel_search: "Review | None",
        rivals: Callable[[], Sequence[Config]] | None,
    ) -> None:
        """`twins` are copies of this search. `kernel_search` differs only in its objective.

        With `rivals`, the other searches' winners, it holds the times of only some configs.
        """
        self.search, self.space, self.probe = search, space, probe
        self._twins, self._kernel_search, self._rivals = twins, kernel_search, rivals
        self.trials = _Trials(self)
        # None if no config worked.
        self.best = next(search.candidates(), None)

    @property
    def winner(self) -> StoredTrial:
        assert self.best
        return self.best

    @cached_property
    def tally(self) -> Tally:
        baseline = self.problem.baseline if self.problem else None
        return Tally(self.trials, self.best.config if self.best else {}, baseline)

    @cached_property
    def run_offs(self) -> list[list[Trial]]:
        return self.search.run_offs()

    @property
    def is_current(self) -> bool:
        """Whether the space is at hand, in the version that was searched."""
        return bool(self.space and self.space.fingerprint == self.search.fingerprint)

    @cached_property
    def problem(self) -> Problem | None:
        """None unless the space is current and the device's limits are stored."""
        search, space = self.search, self.space
        if space and self.is_current and (device := search.device.as_device(search.driver)):
            with suppress(RequestError):
                size = space.size(search.size.dims, search.size.dtype)
                return Problem(space, size, device, search.objective)
        return None

    @property
    def title(self) -> str:
        """As in "add 256×256 float32"."""
        size = self.problem.size if self.problem else self.search.size
        # The dimensions of a user's own space may be the lengths of separate arrays.
        is_own_space = not self.search.foreign and self.search.space not in built_in_names()
        if is_own_space or size.optional:
            lengths = size.spelt.replace(",", ", ")
        else:
            lengths = "×".join(map(str, size.dims.values()))
        return " ".join(filter(None, [self.search.space, lengths, size.dtype]))

    def source(self, trial: Trial) -> Source | None:
        """Returns the stored source, or else the space's if that still generates what was timed."""
        if stored := self.search.source(stored_key(trial)):
            return stored
        if self.problem and (config := self.problem.from_stored(trial.config)):
            plan = self.problem.plan(config)
            if split_key(stored_key(trial))[0] in ("", plan.key):
                return Source(plan.source, " ".join(plan.options))
        return None

    def against_baseline(self) -> tuple[Trial, Trial] | None:
        """Returns the winner and the baseline, as timed in turn if they ever were."""
        # A search starts with its baseline, so that is known even without the space. But the sizes
        # of a range search do not, and they have no run-off.
        is_known = self.problem or self.run_offs or self.search.starter
        if self.search.foreign or not is_known or not (first := self.tally.first):
            return None
        config = self.problem.baseline if self.problem else first.config
        for entrants in reversed(self.run_offs):
            winner, baseline = _entrant(entrants, self.winner.config), _entrant(entrants, config)
            if winner and winner.right and baseline:
                return winner, baseline
        return (self.winner, self.tally.baseline) if self.tally.baseline else None

    @property
    def retimed_ms(self) -> float | None:
        """The winner's time in a later run-off, which may have had another host or load."""
        later = (_entrant(entrants, self.winner.config) for entrants in reversed(self.run_offs))
        ms = next((trial.time_ms for trial in later if trial and trial.right), None)
        return None if ms == self.winner.time_ms else ms

    # The kernel

    @cached_property
    def own_kernel(self) -> KernelFigures:
        """The winner's kernel in one piece, or else the fastest kernel that ran so."""
        winner, config = self.winner, kernel_part(self.winner.config)
        if is_one_piece(winner):
            return self._rated(KernelFigures(config, winner.ms("kernel_ms"), "winner"))
        if same := self.tally.kernel_ms.items():
            return self._rated(KernelFigures(config, statistics.median(same), "one piece"))
        if other := self.tally.fastest_kernel:
            kernel = KernelFigures(kernel_part(other.config), other.ms("kernel_ms"), "other kernel")
            return self._rated(kernel)
        return KernelFigures(config, winner.ms("kernel_ms"), "chunks")

    @property
    def kernel(self) -> KernelFigures:
        """The best kernel that is known. Where transfers take most of a call, they hide it."""
        if self._kernel_search:
            return replace(self._kernel_search.own_kernel, source="kernel search")
        return self.own_kernel

    def _rated(self, kernel: KernelFigures) -> KernelFigures:
        flops, traffic = self.search.flops, self.search.traffic
        roof = roofline(self.probe, self.search.size.dtype, flops, traffic or 0)
        return replace(
            kernel,
            gflops=flops / kernel.ms / 1e6 if flops else None,
            gbs=traffic / kernel.ms / 1e6 if traffic else None,
            roof=roof if roof and roof.least_ms else None,
        )

    @cached_property
    def kernel_times(self) -> dict[ConfigId, float]:
        trials = _kernel_trials((self._kernel_search or self).trials)
        kept = self._fastest(trials, kernel_part(self.winner.config))
        return {key: trial.ms() for key, trial in kept.items()}

    @property
    def fit(self) -> Fit:
        return self.tally.fit

    @property
    def kernel_fit(self) -> Fit:
        return (self._kernel_search or self).tally.kernel_fit

    # Other configs

    def _fastest(self, trials: Iterable[Trial], own: Config) -> dict[ConfigId, Trial]:
        """Each config's fastest trial.

        A bounded review keeps the fastest configs, and those that a comparison asks for: the
        rivals, and the configs that are one change away from `own`.
        """
        if self._rivals is None:
            return fastest(trials)
        rivals = {config_id(x) for x in map(self.carried, self._rivals()) if x is not None}
        others = Least[Trial](MOST_COMPARED)

        def kept() -> Iterator[Trial]:
            for trial in trials:
                if (
                    len(own.items() - trial.config.items()) <= 1
                    or config_id(trial.config) in rivals
                ):
                    yield trial
                else:
                    others.offer(trial.ms(), trial)
            yield from others.items()

        return fastest(kept())

    @cached_property
    def cells(self) -> dict[ConfigId, Cell]:
        best = self.winner
        trials = self._fastest(self.trials, best.config)
        # A trial compares with the winner's own trial. The run-off came later, under another load.
        own = trials.get(config_id(best.config))
        cells = {key: _cell(t, own if own and own.right else best) for key, t in trials.items()}
        # Run-offs override single trials, because configs that were timed in turn compare better.
        others = [entrants for twin in self._twins for entrants in twin.run_offs()]
        for number, entrants in enumerate([*others, *self.run_offs]):
            beside = next((t for t in entrants if t.config == best.config and t.right), None)
            if beside or number >= len(others):
                cells |= {config_id(t.config): _cell(t, beside or best) for t in entrants}
        return cells | {config_id(best.config): _cell(best, best)}

    def carried(self, config: Config) -> Config | None:
        """Fits a config of another version or objective to this search's parameters.

        Returns None if the config needs a parameter that this search lacks, or the reverse.
        """
        own = self.winner.config
        defaults = self.space.defaults if self.space and not self.search.foreign else {}
        for name, value in kernel_part(config).items():
            if name not in own and defaults.get(name) != value:
                return None
        # A winner whose kernel was timed alone keeps this search's memory strategies.
        completed = {**defaults, **host_part(own), **config}
        return {name: completed[name] for name in own} if own.keys() <= completed.keys() else None

    def cell(self, other: Config) -> Cell:
        if (config := self.carried(other)) is None:
            return Cell("not measured", cause="its parameters differ")
        if known := self.cells.get(config_id(config)):
            return known
        if self.problem is None or self.problem.from_stored(config):
            return Cell("not measured")
        return Cell("infeasible", cause=_obstacle(self.problem, config))


def _entrant(trials: Sequence[Trial], config: Config) -> Trial | None:
    return next((trial for trial in trials if trial.config == config), None)


def _cell(trial: Trial, best: Trial) -> Cell:
    if trial.right:
        return Cell("measured", best.ms() / trial.ms(), trial.time_ms)
    if trial.status == "timeout":
        return Cell("not measured", cause="timeout")
    if trial.message == ZERO_TIME:
        return Cell("not measured", cause="a time of zero")
    return Cell("infeasible", cause=trial.status)


def _obstacle(problem: Problem, config: Config) -> str:
    for side in HOST_PHASES.keys() & problem.choices.keys():
        if config.get(side) not in problem.choices[side]:
            return f"the device lacks {config.get(side)}"
    return "it is past the device's limits, or not offered for that kind of device"


class Reviews:
    """Makes the review of each search of a space, once."""

    def __init__(
        self,
        searches: Sequence[StoredSearch],
        space: BaseSpace | None,
        probes: Sequence[StoredProbe],
        is_bounded: bool = False,
    ) -> None:
        """If `is_bounded`, a review holds the times of about `MOST_COMPARED` configs at most."""
        winners = cache(lambda: [t.config for s in searches for t in islice(s.candidates(), 1)])
        self._rivals = winners if is_bounded else None
        self._space, self._probes = space, {probe.chip: probe.figures for probe in probes}
        self._made: dict[StoredSearch, Review] = {}
        self._alike: dict[tuple[object, ...], list[StoredSearch]] = {}
        for search in searches:
            self._alike.setdefault(_but_objective(search), []).append(search)

    def of(self, search: StoredSearch) -> Review:
        if search not in self._made:
            others = [each for each in self._alike[_but_objective(search)] if each is not search]
            twins = [each for each in others if each.objective == search.objective]
            kernel = None if search.objective == "kernel" else self._kernel_search(search, others)
            probe = self._probes.get(search.chip, {})
            self._made[search] = Review(search, self._space, probe, twins, kernel, self._rivals)
        return self._made[search]

    def _kernel_search(self, search: StoredSearch, others: Sequence[StoredSearch]) -> Review | None:
        for other in others:
            # A user's search is not completed from the starter results.
            if other.objective == "kernel" and other.layer == search.layer and self.of(other).best:
                return self.of(other)
        return None


def _but_objective(search: StoredSearch) -> tuple[object, ...]:
    return search.chip, search.size, search.fingerprint
