"""The loop of every search: propose configs, measure them, store them, and learn from them.

`Explorer.explore` runs that loop at one size. A `Search` calls it once and adds a run-off. A
`RangeSearch` calls it for many sizes and fits a rule. `Budget` and `Plateau` say when to stop.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.errors import CltuneError
from tuner.measure.setup import Clock
from tuner.space.domain import Domain
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.store.database import writing
from tuner.store.location import database_path
from tuner.store.reader import Reader
from tuner.store.writer import SearchWriter
from tuner.text import counted, milliseconds, wall_clock_note
from tuner.trial import BY_WALL_CLOCK, MACHINE_FAULT, Config, Trial, config_key, describe
from tuner.tuning.device_group import DeviceGroup
from tuner.tuning.interrupted import Interrupted
from tuner.tuning.launch_facts import LaunchFacts
from tuner.tuning.options import Options, Task
from tuner.tuning.progress import ProgressDisplay
from tuner.tuning.result import Result
from tuner.tuning.run_off import FINALISTS
from tuner.tuning.scheduler import Scheduler

if TYPE_CHECKING:
    from tuner.tuning.optimizer import Optimizer

DEFAULT_SECONDS = 60.0
# The part of the time for the run-off's bursts, where energy is measured.
_SHARE_OF_ENERGY = 0.4
# A search stops after this many in a row, because the machine is then unlikely to recover.
_MOST_MACHINE_FAULTS = 3
# A search has levelled off after at least this many trials that gained less than this ratio.
_LEAST_PATIENCE, _GAIN = 100, 1.01


@dataclass
class Measured:
    """The trials of one size, stored and new, by `config_key`."""

    problem: Problem
    trials: dict[str, Trial] = field(default_factory=dict)
    # How many of them earlier runs stored.
    resumed: int = 0
    # None until the size has been opened.
    writer: SearchWriter | None = None

    def of(self, config: Config) -> Trial | None:
        return self.trials.get(config_key(config))

    def untried(self, configs: Iterable[Config]) -> list[Config]:
        by_key = {config_key(config): config for config in configs}
        return [config for key, config in by_key.items() if key not in self.trials]


class Explorer(ABC):
    """A running search, with its devices, its database and its progress bar."""

    def __init__(self, task: Task, options: Options, clock: Clock, most_workers: int) -> None:
        self._task, self._options, self._clock = task, options, clock
        self._budget = Budget(options.trials, options.time, clock, task.metrics.needs_energy)
        self._setup = replace(
            task.setup, most_workers=most_workers, energy_seconds=self._budget.energy_seconds
        )
        # The optimizer of the size that was searched last.
        self._optimizer: Optimizer | None = None
        self._new_trials: list[Trial] = []
        self._trial_sizes: list[Size] = []
        self._notes: list[str] = []
        # The trials that failed through a fault of the machine.
        self._spoiled: list[Trial] = []
        self._faults_in_a_row = self._distrusted = self._failed = 0
        # Make a plan now, so that mistakes in the space show before anything starts.
        task.problem.plan(task.problem.baseline)

    def run(
        self,
        group: DeviceGroup,
        display: ProgressDisplay,
        label: str = "",
        stop: threading.Event | None = None,
    ) -> Result:
        """Outside the main thread, `stop` takes the place of Ctrl-C."""
        self._display, self._label = display, label
        self._scheduler = Scheduler(group, self._setup, self._task.problem, self._clock, stop)
        try:
            with (
                writing(database_path(self._options.db)) as self._db,
                display.bar(label, lambda: self._budget.spent(len(self._new_trials))) as self._bar,
                self._scheduler,
            ):
                return self._search()
        except (KeyboardInterrupt, CancelledError):
            raise Interrupted(self._so_far() if self._optimizer else None) from None

    @abstractmethod
    def _search(self) -> Result: ...

    @abstractmethod
    def _so_far(self) -> Result | None:
        """The result after Ctrl-C. None if no config was right yet."""

    def explore(
        self,
        measured: Measured,
        seeds: Sequence[Config],
        optimizer: "Optimizer | None",
        room: Callable[[int], float],
        deadline: Callable[[], float] = lambda: math.inf,
    ) -> Iterator[Trial]:
        """Tries the seeds, and then what the optimizer proposes. Yields each trial once stored.

        `room(started)` is how many more configs may start. At the `deadline`, by `time.monotonic`,
        the trials in flight are dropped too. `_start` must have been called for this size.
        """
        started = 0

        def propose(count: int, in_flight: list[Config]) -> list[Config]:
            nonlocal started
            if self._none_can_be_right(measured):
                return []
            count = int(max(min(count, room(started)), 0))
            configs = list(seeds[started : started + count])
            if optimizer and count and not configs:
                with self._clock.spend("proposing"):
                    configs = optimizer.ask(count, in_flight)
            started += len(configs)
            return configs

        if optimizer:
            for trial in measured.trials.values():
                optimizer.tell(trial)
        for trial in map(self._task.metrics.added, self._scheduler.trials(propose, deadline)):
            # Store it first, because Ctrl-C may come while the optimizer is busy.
            is_spoiled = trial.message.startswith(MACHINE_FAULT)
            if is_spoiled:
                self._skip(trial)
            else:
                trial = self._store(measured, trial)
            if optimizer:
                optimizer.tell(trial)
            if not is_spoiled:
                yield trial

    def _none_can_be_right(self, measured: Measured) -> bool:
        """Rewrites keep a kernel's meaning, so they cannot mend one that is its own reference."""
        space, baseline = measured.problem.space, measured.of(measured.problem.baseline)
        is_plain = space.rewriter and space.params.keys() == space.rewriter.params.keys()
        is_wrong = baseline and baseline.status == "wrong"
        return bool(is_plain and is_wrong and not self._setup.reference)

    def _store(self, measured: Measured, trial: Trial) -> Trial:
        assert measured.writer
        if trial.status == "compile_error":
            source = measured.problem.space.source
            trial = replace(trial, message=source.with_source_line(trial.message))
        measured.writer.add(trial)
        measured.trials[config_key(trial.config)] = trial
        self._new_trials.append(trial)
        self._trial_sizes.append(measured.problem.size)
        self._faults_in_a_row = 0
        if not trial.right:
            self._failed += 1
        if self._options.on_trial:
            self._options.on_trial(trial)
        return trial

    def _skip(self, trial: Trial) -> None:
        """A trial that the machine spoiled is not stored, so the next run tries it again."""
        self._faults_in_a_row += 1
        if self._faults_in_a_row >= _MOST_MACHINE_FAULTS:
            raise CltuneError(f"{trial.message} Trials stored so far are kept.")
        self._spoiled.append(trial)

    @property
    def _unstored(self) -> list[str]:
        return [f"Not stored: {describe(t.config)}. {t.message}" for t in self._spoiled]

    @property
    def _seconds(self) -> dict[str, float]:
        return {**self._clock.seconds, "total": self._clock.elapsed}

    @property
    def _reader(self) -> Reader:
        return Reader(self._db.conn)

    def _open(self, measured: Measured) -> SearchWriter:
        """Starts a run of that size in the database, and adds the stored trials that still hold."""
        if measured.writer is None:
            measured.writer = SearchWriter(
                self._db,
                measured.problem,
                fresh=self._options.fresh,
                timeout=self._options.timeout,
                inputs=None if self._task.range else self._setup.given,
            )
            stored = self._trusted(map(self._task.metrics.added, measured.writer.resumed()))
            measured.trials |= stored
            measured.resumed = len(stored)
        return measured.writer

    def _start(self, measured: Measured, reference_key: str = "") -> None:
        """Waits until a device is ready for that size."""
        right = (trial.config for trial in measured.trials.values() if trial.right)
        self._scheduler.start(measured.problem, next(right, None), reference_key)

    def _trusted(self, stored: Iterable[Trial]) -> dict[str, Trial]:
        """Leaves out the trials that a bad timer's events timed, which release 0.1 stored.

        The timer is known to be bad only once a device has started.
        """
        trusted = {}
        for trial in stored:
            if self._scheduler.timer_fault and trial.right and trial.message != BY_WALL_CLOCK:
                self._distrusted += 1
            else:
                trusted[config_key(trial.config)] = trial
        return trusted

    def _new_optimizer(
        self, problem: Problem, domain: Domain, history: Sequence[Sequence[Trial]]
    ) -> "Optimizer":
        # Imported here, so that Optuna loads while the workers start.
        from tuner.tuning.optimizer import Optimizer

        options, launches = self._options, LaunchFacts(problem, domain.choices)
        self._optimizer = Optimizer(domain, options.sampler, options.seed, history, launches)
        return self._optimizer

    def _show_stage(self, stage: str) -> None:
        self._display.bars.update(self._bar, description=stage)

    def _show_progress(self, best: Trial | None = None) -> str:
        """Updates the bar, and returns its text."""
        done = len(self._new_trials)
        figures = f"{done} tried ({self._failed} failed)" if self._failed else f"{done} tried"
        if best:
            figures += f", best {milliseconds(best.ms())}"
        self._display.bars.update(self._bar, figures=figures)
        return figures

    def _result(self, measured: Measured, best: Trial, baseline: Trial | None) -> Result:
        """The parts of a result that every search has."""
        assert self._optimizer
        self._optimizer.close()
        problem, scheduler, notes = measured.problem, self._scheduler, list(self._notes)
        if scheduler.timer_fault:
            notes.append(wall_clock_note(scheduler.timer_fault))
        if self._distrusted:
            dropped = counted(self._distrusted, "stored trial")
            notes.append(f"Not resumed: {dropped} timed by events.")
        return Result(
            space=problem.space,
            device=problem.device,
            size=problem.size,
            objective=problem.objective,
            best=best,
            baseline=baseline or Trial(problem.baseline, "timeout", "This search did not time it."),
            trials=self._new_trials,
            _trial_sizes=self._trial_sizes,
            resumed=measured.resumed,
            study=self._optimizer.study,
            flops=problem.flops,
            traffic=problem.traffic,
            seconds=self._seconds,
            workers=scheduler.workers,
            instances=scheduler.instances,
            notes=[*notes, *self._unstored, *scheduler.notes],
            db=Path(self._options.db) if self._options.db else None,
        )


class Budget:
    """The limits on trials and time. `seconds` includes the run-off, so time is reserved for it."""

    def __init__(
        self, trials: int | None, seconds: float | None, clock: Clock, needs_energy: bool = False
    ) -> None:
        self.stated = trials is not None or seconds is not None
        self.trials = trials
        self.seconds = seconds if self.stated else DEFAULT_SECONDS
        self.energy_seconds = 0.0
        if needs_energy:
            self.energy_seconds = (self.seconds or DEFAULT_SECONDS) * _SHARE_OF_ENERGY
        # The configs that are compiled and timed after the run-off.
        self.later_entrants = 0
        self._clock = clock

    @property
    def run_off_seconds(self) -> float:
        """The time for the run-off's timed rounds, without its preparation."""
        return min(max((self.seconds or self._clock.elapsed) * 0.06, 0.3), 10)

    def deadline(self) -> float:
        """Returns when the last trial may start, by `time.monotonic`."""
        if self.seconds is None:
            return math.inf
        seconds, counts = self._clock.seconds, self._clock.counts
        trials = max(counts["compiling"], 1)
        # The run-off compiles and verifies its entrants again while it recomputes the reference.
        each = (seconds["compiling"] + seconds["verifying"]) / trials
        datasets = max(counts["data"], 1)
        reference = (seconds["data"] + seconds["reference"] + seconds["tolerance"]) / datasets
        set_aside = max(reference, (FINALISTS + 1) * each) + self.run_off_seconds
        if self.later_entrants:
            set_aside += self.later_entrants * each + self.run_off_seconds / 2
        set_aside = min(set_aside, 0.4 * self.seconds) + self.energy_seconds
        return time.monotonic() + self.seconds - set_aside - self._clock.elapsed

    def spent(self, trials: int) -> float:
        """The share that is used, by whichever limit is nearer."""
        of_time = self._clock.elapsed / self.seconds if self.seconds else 0
        of_trials = trials / self.trials if self.trials else 0
        return min(max(of_time, of_trials), 1)


class Plateau:
    """Tells when more trials are unlikely to gain 1%.

    That is after as many trials without a gain as led to the last gain, and after at least 100.
    A gain in the kernel counts too, because noisy transfers can hide it in the whole call.
    """

    def __init__(self) -> None:
        self._least_cost = self._least_kernel_cost = math.inf
        self._trials = self._last_gain = 0

    def add(self, trial: Trial, is_new: bool = True) -> None:
        if is_new:
            self._trials += 1
        if trial.cost * _GAIN < self._least_cost:
            self._least_cost, self._last_gain = trial.cost, self._trials
        if trial.kernel_cost * _GAIN < self._least_kernel_cost:
            self._least_kernel_cost, self._last_gain = trial.kernel_cost, self._trials

    @property
    def trials_since_gain(self) -> int:
        return self._trials - self._last_gain

    @property
    def is_reached(self) -> bool:
        has_a_winner = self._least_cost < math.inf
        return has_a_winner and self.trials_since_gain >= max(_LEAST_PATIENCE, self._last_gain)
