"""A search over many sizes, which ends with a rule from size to config.

It first searches some sizes briefly, each starting from the winners of the sizes near it. It then
times all winners at those sizes and at more, and fits the rule to that table. Where the rule picks
a config that was not timed, it is timed, and the rule is fitted again. The same workers serve every
size, so a program is compiled once. Trials are stored as those of any search.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, mean

from tuner.errors import CltuneError
from tuner.measure.setup import Clock
from tuner.space.launch_facts import LaunchFacts
from tuner.space.rule import Rule
from tuner.space.size import Size
from tuner.space.size_range import as_text
from tuner.store.database import database_path, writing
from tuner.store.reader import Reader
from tuner.store.writer import SearchWriter, add_rule
from tuner.text import counted
from tuner.trial import Config, Trial, config_key
from tuner.tuning import rule_fit
from tuner.tuning.device_group import DeviceGroup
from tuner.tuning.progress import ProgressDisplay, SearchProgress
from tuner.tuning.range_state import Measured, RangeState
from tuner.tuning.request import Budget, Options, Task
from tuner.tuning.result import Interrupted, Result, no_winner
from tuner.tuning.scheduler import Scheduler
from tuner.tuning.trial_log import TrialLog

# The share of the time that goes to searching single sizes, and the share at which timing ends.
_SEARCHING, _TIMING = 0.42, 0.94
# The shares of the time at which a rule is fitted early, so that its picks can be timed.
_FIRST_FIT, _SECOND_FIT = 0.7, 0.85
_LEAST_SEARCHED, _MOST_SEARCHED, _MOST_TIMED_SIZES = 3, 32, 400
# A size gets about this many seconds of one worker, or this many trials.
_WORKER_SECONDS, _TRIALS_OF_A_SIZE = 40, 8
_NEIGHBOURS, _HISTORY = 6, 3
# At the sizes without a search of their own, only this many configs are timed.
_MOST_TIMED_CONFIGS, _WORTH_TIMING = 28, 0.02

Propose = Callable[[int, list[Config]], list[Config]]


class RangeSearch:
    def __init__(self, task: Task, group: DeviceGroup, options: Options, clock: Clock) -> None:
        assert task.range
        self._task, self._range, self._sizes = task, task.range, task.sizes
        self._group, self._options, self._clock = group, options, clock
        self._budget = Budget(options.trials, options.time, clock)
        task.problem.plan(task.problem.baseline)
        self._state = RangeState(task.problem, options)
        self._searched: list[Size] = []
        self._log = TrialLog(task.problem.space.source, options.on_trial)
        self._resumed = self._explored = 0
        self._notes: list[str] = []

    def run(
        self, display: ProgressDisplay, label: str = "", stop: threading.Event | None = None
    ) -> Result:
        task = self._task
        setup = replace(task.setup, most_workers=self._options.trials or 2**20)
        self._scheduler = Scheduler(self._group, setup, task.problem, self._clock, stop)
        with writing(database_path(self._options.db)) as db:
            try:
                with display.tracking(self._budget, label) as status, self._scheduler:
                    self._db, self._status = db, status
                    with self._clock.spend("trials"):
                        self._search_sizes(display, status)
                        self._time_winners(status)
            except (KeyboardInterrupt, CancelledError):
                self._notes.append("Interrupted, so no rule is stored. Run it again to go on.")
                table = self._table()
                raise Interrupted(
                    self._result(table) if table and self._searched else None
                ) from None
            if not (table := self._table()):
                tried = [t for each in self._state.sizes.values() for t in each.trials.values()]
                raise CltuneError("\n".join([no_winner(tried, task.problem), *self._log.unstored]))
            result = self._result(table)
            assert result.rule
            add_rule(db, task.problem, result.rule)
        return result

    def _search_sizes(self, display: ProgressDisplay, status: SearchProgress) -> None:
        trials, seconds = self._budget.trials, (self._budget.seconds or math.inf) * _SEARCHING
        # Only started workers tell how many they are, and whether their timer is sound.
        self._scheduler.resize(self._task.problem.at(self._sizes[0]), None)
        by_time = seconds * self._scheduler.workers / _WORKER_SECONDS
        wanted = min(by_time, (trials or math.inf) / _TRIALS_OF_A_SIZE, _MOST_SEARCHED)
        count = min(max(int(wanted), _LEAST_SEARCHED), len(self._sizes))
        if count == len(self._sizes):
            # No further sizes are left to time, so these get their share too.
            seconds *= 2
        for number, size in enumerate(self._sizes[:count]):
            status.stage, left = f"size {number + 1}/{count}", count - number
            if number >= _LEAST_SEARCHED and self._clock.elapsed > seconds:
                break
            until = self._clock.elapsed + (seconds - self._clock.elapsed) / left
            self._search(
                size, until, math.inf if trials is None else (trials - self._explored) // left
            )
            if best := self._state.best(size):
                display.say(f"{size.text}: {best.ms():.3g} ms", on_terminal=False)

    def _search(self, size: Size, until: float, trials: float) -> None:
        # Imported here, so that Optuna loads while the workers start.
        from tuner.tuning.optimizer import Optimizer

        options, (known, writer) = self._options, self._open(size)
        problem = known.problem
        domain = problem.narrowed(options.set or {}, options.memory)
        nearest = sorted(self._searched, key=lambda other: size.distance(other.dims))
        history = [[*self._state.sizes[other].trials.values()] for other in nearest[:_HISTORY]]
        if not (history or options.fresh):
            history = Reader(self._db.conn).history(problem)
        launches = LaunchFacts(problem, domain.choices)
        optimizer = Optimizer(domain, options.sampler, options.seed, history, launches)
        self._optimizer = optimizer
        for trial in known.trials.values():
            optimizer.tell(trial)
        first = [trial.config for trial in map(self._state.best, nearest[:_NEIGHBOURS]) if trial]
        first.append(domain.closest(problem.default or problem.baseline))
        # The openings are many, so they run at one size. Its winner leads the way at the next.
        first += [] if nearest else [config for config in problem.openings if config in domain]
        first += [] if options.fresh else Reader(self._db.conn).suggestions(problem)
        waiting, last = self._state.untried(size, first), self._explored + trials

        def propose(count: int, in_flight: Sequence[Config]) -> list[Config]:
            if waiting:
                return [waiting.pop(0) for _ in range(min(count, len(waiting)))]
            if self._clock.elapsed > until or self._explored >= last:
                return []
            with self._clock.spend("proposing"):
                configs = optimizer.ask(int(min(count, last - self._explored)), in_flight)
            self._explored += len(configs)
            return configs

        self._searched.append(size)
        self._measure(known, writer, propose, optimizer.tell)
        optimizer.close()

    def _time_winners(self, status: SearchProgress) -> None:
        status.stage, state = "timing", self._state
        seconds = self._budget.seconds or math.inf
        end = seconds * _TIMING
        state.add_defaults(self._sizes[:_MOST_TIMED_SIZES])
        candidates = state.candidates()
        for number, size in enumerate(self._searched):
            # Early sizes get more time, because they do most of the compiling.
            left = len(self._searched) - number
            until = self._clock.elapsed + 2 * (end - self._clock.elapsed) / (left + 1)
            nearest = sorted(candidates, key=lambda c: min(size.distance(s.dims) for s in c.sizes))
            self._time(size, [each.config for each in nearest], until)
        if not (table := self._table()):
            return
        useful = rule_fit.covering(table.scores(table.shares), _MOST_TIMED_CONFIGS, _WORTH_TIMING)
        further = [*self._sizes[len(self._searched) : _MOST_TIMED_SIZES]][: self._budget.trials]
        configs = [table.configs[column] for column in useful]

        def time_further_sizes(until: float) -> None:
            while further and self._clock.elapsed < until:
                self._time(further.pop(0), configs, math.inf)

        time_further_sizes(seconds * _FIRST_FIT)
        for size in further:
            self._recall(size)
        self._time_picks(end)
        # Time that the picks left over goes to more sizes.
        time_further_sizes(seconds * _SECOND_FIT)
        self._time_picks(end)

    def _time_picks(self, until: float) -> None:
        """Times the config that the rule picks at each size, and refits until none is untimed.

        Otherwise a config that was timed only where it wins looks fast everywhere.
        """
        stored = None
        while stored != len(self._log.new) and self._clock.elapsed < until:
            stored, table = len(self._log.new), self._table()
            if not table:
                return
            with self._clock.spend("fitting"):
                rule = rule_fit.fit(table, "", None)
            for size, config in rule_fit.untimed_picks(table, rule):
                if self._clock.elapsed < until:
                    self._time(size, [config], until)

    def _time(self, size: Size, configs: Sequence[Config], until: float) -> None:
        known, writer = self._open(size)
        waiting = self._state.untried(size, [*configs, known.problem.default])

        def propose(count: int, in_flight: Sequence[Config]) -> list[Config]:
            count = min(count, len(waiting)) * (self._clock.elapsed < until)
            return [waiting.pop(0) for _ in range(count)]

        if waiting:
            self._measure(known, writer, propose, lambda trial: None)

    def _recall(self, size: Size) -> None:
        """Adds a size that only an earlier, longer run had time for."""
        problem = self._task.problem
        key = {"space": problem.space.name, "fingerprint": problem.space.fingerprint}
        key |= {"device_id": problem.device.id, "driver": problem.device.driver}
        key |= {"size": size.text, "dtype": size.dtype, "objective": problem.objective}
        for search in [] if self._options.fresh else Reader(self._db.conn).own(**key):
            self._state.add(size, self._log.trusted(search.trials(), self._scheduler.timer_fault))

    def _open(self, size: Size) -> tuple[Measured, SearchWriter]:
        is_new, options = size not in self._state.sizes, self._options
        known, fresh = self._state.add(size, ()), options.fresh and is_new
        writer = SearchWriter(self._db, known.problem, fresh=fresh, timeout=options.timeout)
        if is_new:
            stored = self._log.trusted(writer.resumed(), self._scheduler.timer_fault)
            self._resumed += len(self._state.add(size, stored).trials)
        return known, writer

    def _measure(
        self, known: Measured, writer: SearchWriter, propose: Propose, tell: Callable[[Trial], None]
    ) -> None:
        problem, size, scheduler = known.problem, known.problem.size, self._scheduler
        right = (trial.config for trial in known.trials.values() if trial.right)
        scheduler.resize(problem, next(right, None))
        if best := self._state.best(size):
            scheduler.set_best(best.ms())
        # Without a reference function, the baseline's outputs are right, as in any search.
        leading = [] if problem.space.reference or known.trials else [problem.baseline]

        def in_order(count: int, in_flight: list[Config]) -> list[Config]:
            if leading:
                return [leading.pop()]
            while configs := propose(count, in_flight):
                if new := [config for config in configs if config_key(config) not in known.trials]:
                    return new
            return []

        for trial in self._log.storing(scheduler.trials(in_order, lambda: math.inf), writer, tell):
            self._state.add(size, [trial])
            self._status.count(trial)

    def _table(self) -> rule_fit.SpeedTable | None:
        return self._state.table(self._sizes, self._range.counts)

    def _result(self, table: rule_fit.SpeedTable) -> Result:
        problem = self._task.problem
        with self._clock.spend("fitting"):
            held_out = rule_fit.held_out_shares(table, self._searched)
            share = geometric_mean(held_out.values()) if held_out else None
            rule = rule_fit.fit(table, as_text(self._range.bounds), share)
        size = table.sizes[0]
        known = self._state.sizes[size]
        chosen = map(known.of, rule.choices(size, known.problem.default))
        best = next((trial for trial in chosen if trial and trial.right), self._state.best(size))
        assert best
        untimed = Trial(known.problem.baseline, "timeout", "A range search does not time it.")
        return Result(
            space=problem.space,
            device=problem.device,
            size=size,
            objective=problem.objective,
            best=best,
            baseline=known.trials.get(config_key(untimed.config), untimed),
            ties=[],
            finalists=[],
            trials=self._log.new,
            resumed=self._resumed,
            study=self._optimizer.study,
            flops=known.problem.flops,
            traffic=known.problem.traffic,
            seconds={**self._clock.seconds, "total": self._clock.elapsed},
            roofline=None,
            workers=self._scheduler.workers,
            instances=self._scheduler.instances,
            notes=[
                *self._coverage(table, rule),
                *self._notes,
                *self._log.notes,
                *self._scheduler.notes,
            ],
            db=Path(self._options.db) if self._options.db else None,
            rule=rule,
            held_out={size.text: share for size, share in held_out.items()},
        )

    def _coverage(self, table: rule_fit.SpeedTable, rule: Rule) -> list[str]:
        reached = rule_fit.reached(table, rule, range(len(table.sizes))).values()
        trials = mean(len(self._state.sizes[size].trials) for size in self._searched)
        notes = [
            f"The rule was fitted to {counted(len(table.sizes), 'size')}. {len(self._searched)} "
            f"had a search of their own, of about {trials:.0f} trials each."
        ]
        if reached:
            untimed = len(table.sizes) - len(reached)
            notes.append(
                f"On the fitted sizes it reaches {geometric_mean(reached):.0%} of the best speed."
                + f" That leaves out {untimed} at which its config was not timed." * bool(untimed)
            )
        default = table.default_shares
        if default is not None and (shares := [x for x in default if x > 0]):
            notes.append(f"The space's default reaches {geometric_mean(shares):.0%} there.")
        if left := len(self._range.counts.keys() - set(table.sizes)):
            notes.append(f"Not timed: the {counted(left, 'size')} that move the least data.")
        return notes
