"""A search over many sizes, which ends with a rule from size to config.

It first searches some sizes briefly, each starting from the winners of the sizes near it. It then
times all winners at those sizes and at more, and fits the rule to that table. The same workers
serve every size, so a program is compiled once. Trials are stored as those of any search.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from tuner.errors import CltuneError
from tuner.measure.setup import Clock
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.space.size import Size
from tuner.space.size_range import as_text
from tuner.store.database import database_path, writing
from tuner.store.reader import Reader
from tuner.store.writer import SearchWriter, add_rule
from tuner.text import counted
from tuner.trial import MACHINE_FAULT, Config, Trial, config_key
from tuner.tuning import rule_fit
from tuner.tuning.device_group import DeviceGroup
from tuner.tuning.progress import ProgressDisplay, SearchProgress
from tuner.tuning.request import Budget, Options, Task
from tuner.tuning.result import Interrupted, Result, no_winner
from tuner.tuning.scheduler import Scheduler

# The share of the time that goes to searching single sizes, and the share at which timing ends.
_SEARCHING, _TIMING = 0.42, 0.94
_LEAST_SEARCHED, _MOST_SEARCHED, _MOST_SIZES = 3, 32, 400
# A size gets about this many seconds of one worker, or this many trials.
_WORKER_SECONDS, _TRIALS_OF_A_SIZE = 40, 8
_NEIGHBOURS, _HISTORY = 6, 3
# At the sizes without a search of their own, only this many configs are timed.
_MOST_TIMED, _WORTH_TIMING = 28, 0.02
# These show a wrong kernel. Other failures only show that a config does not suit one size.
_FAULTY = ("wrong", "crash")

_Pool = dict[str, tuple[Config, set[Size]]]


@dataclass
class _Measured:
    """All that is known at one size."""

    problem: Problem
    trials: dict[str, Trial] = field(default_factory=dict)

    def best(self, among: Callable[[Config], bool] = lambda _: True) -> Trial | None:
        right = (trial for trial in self.trials.values() if trial.right and among(trial.config))
        return min(right, key=_calm_ms, default=None)

    def of(self, config: Config) -> Trial | None:
        """The trial of a config that was found at another size."""
        fitted = self.problem.adapted(config)
        return self.trials.get(config_key(fitted)) if fitted else None


def _calm_ms(trial: Trial) -> float:
    """Trials of one size are minutes apart. Noise only adds time, so their least times compare."""
    return min((sample.time_ms for sample in trial.samples), default=trial.ms())


class RangeSearch:
    def __init__(self, task: Task, group: DeviceGroup, options: Options, clock: Clock) -> None:
        assert task.range
        self._task, self._range, self._sizes = task, task.range, task.sizes
        self._group, self._options, self._clock = group, options, clock
        self._budget = Budget(options.trials, options.time, clock)
        task.problem.plan(task.problem.baseline)
        self._measured: dict[Size, _Measured] = {}
        self._searched: list[Size] = []
        # The space's defaults in the range, each with the sizes that get it.
        self._defaults: _Pool = {}
        self._faulty: set[tuple[object, ...]] = set()
        self._new: list[Trial] = []
        self._resumed = self._explored = 0
        self._notes: list[str] = []

    def run(
        self, display: ProgressDisplay, label: str = "", stop: threading.Event | None = None
    ) -> Result:
        task = self._task
        setup = replace(task.setup, most_workers=self._options.trials or 2**20)
        self._scheduler = Scheduler(self._group, setup, task.problem.plan, self._clock, stop)
        with writing(database_path(self._options.db)) as db:
            try:
                with display.tracking(self._budget, label) as status, self._scheduler:
                    self._db, self._status = db, status
                    with self._clock.spend("trials"):
                        self._search_sizes(display, status)
                        self._time_winners(status)
            except (KeyboardInterrupt, CancelledError):
                self._notes.append("Interrupted, so no rule is stored. Run it again to go on.")
                raise Interrupted(self._result() if self._table() else None) from None
            if not self._table():
                tried = [t for each in self._measured.values() for t in each.trials.values()]
                raise CltuneError("\n".join([no_winner(tried), *self._notes]))
            result = self._result()
            assert result.rule
            add_rule(db, task.problem, result.rule)
        return result

    def _search_sizes(self, display: ProgressDisplay, status: SearchProgress) -> None:
        trials, seconds = self._budget.trials, (self._budget.seconds or math.inf) * _SEARCHING
        self._scheduler.resize(self._task.problem.at(self._sizes[0]), None)
        by_time = seconds * self._scheduler.workers / _WORKER_SECONDS
        wanted = min(by_time, (trials or math.inf) / _TRIALS_OF_A_SIZE, _MOST_SEARCHED)
        count = min(max(int(wanted), _LEAST_SEARCHED), len(self._sizes))
        for number, size in enumerate(self._sizes[:count]):
            status.stage, left = f"size {number + 1}/{count}", count - number
            if number >= _LEAST_SEARCHED and self._clock.elapsed > seconds:
                break
            until = self._clock.elapsed + (seconds - self._clock.elapsed) / left
            self._search(
                size, until, math.inf if trials is None else (trials - self._explored) // left
            )
            if best := self._measured[size].best():
                display.say(f"{size.text}: {best.ms():.3g} ms", on_terminal=False)

    def _search(self, size: Size, until: float, trials: float) -> None:
        # Imported here, so that Optuna loads while the workers start.
        from tuner.tuning.optimizer import Optimizer

        options, (known, writer) = self._options, self._open(size)
        problem = known.problem
        domain = problem.narrowed(options.set or {}, options.memory)
        nearest = sorted(self._searched, key=lambda other: size.distance(other.dims))
        history = [[*self._measured[other].trials.values()] for other in nearest[:_HISTORY]]
        if not (history or options.fresh):
            history = Reader(self._db).history(problem)
        self._optimizer = optimizer = Optimizer(domain, options.sampler, options.seed, history)
        for trial in known.trials.values():
            optimizer.tell(trial)
        winners = [self._measured[other].best(self._is_sound) for other in nearest[:_NEIGHBOURS]]
        first = [trial.config for trial in winners if trial]
        first.append(domain.closest(problem.default or problem.baseline))
        first += [] if options.fresh else Reader(self._db).suggestions(problem)
        waiting, last = self._untried(known, first), self._explored + trials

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
        status.stage = "timing"
        end = (self._budget.seconds or math.inf) * _TIMING
        for size in self._sizes[:_MOST_SIZES]:
            problem = self._task.problem.at(size)
            for config in self._fitted(problem, [problem.default] if problem.default else []):
                self._defaults.setdefault(config_key(config), (config, set()))[1].add(size)
        for number, size in enumerate(self._searched):
            left = len(self._searched) - number
            until = self._clock.elapsed + 2 * (end - self._clock.elapsed) / (left + 1)
            pool = self._pool() | self._defaults
            by_origin = sorted(pool.values(), key=lambda each: _distance(size, each[1]))
            self._time(size, [config for config, _ in by_origin], until)
        if not (table := self._table()):
            return
        useful = rule_fit.covering(table.scores, _MOST_TIMED, _WORTH_TIMING)
        for size in self._sizes[len(self._searched) : _MOST_SIZES][: self._budget.trials]:
            if self._clock.elapsed > end:
                self._recall(size)
            else:
                self._time(size, [table.configs[column] for column in useful], math.inf)

    def _time(self, size: Size, configs: Sequence[Config], until: float) -> None:
        known, writer = self._open(size)
        if known.problem.default and size not in self._searched and not self._options.set:
            # It shows where the rule is no better than the default, and may then join the rule.
            configs = [*configs, known.problem.default]
        waiting = self._untried(known, configs)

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
        for search in [] if self._options.fresh else Reader(self._db).own(**key):
            self._add(self._measured.setdefault(size, _Measured(problem.at(size))), search.trials())

    def _open(self, size: Size) -> tuple[_Measured, SearchWriter]:
        is_new, options = size not in self._measured, self._options
        known = self._measured.setdefault(size, _Measured(self._task.problem.at(size)))
        fresh = options.fresh and is_new
        writer = SearchWriter(self._db, known.problem, fresh=fresh, timeout=options.timeout)
        if is_new:
            self._add(known, writer.resumed())
            self._resumed += len(known.trials)
        return known, writer

    def _untried(self, known: _Measured, configs: Iterable[Config]) -> list[Config]:
        fitted = self._fitted(known.problem, configs)
        return [config for config in fitted if config_key(config) not in known.trials]

    def _fitted(self, problem: Problem, configs: Iterable[Config]) -> list[Config]:
        """Keeps the configs that are feasible, once their values are among those asked for."""
        allowed = problem.narrowed_choices(self._options.set or {}, self._options.memory)
        adapted = filter(None, map(problem.adapted, configs))
        within = (
            {n: v if v in allowed[n] else allowed[n][0] for n, v in c.items()} for c in adapted
        )
        return list({config_key(c): c for c in within if problem.allows(c)}.values())

    def _measure(
        self,
        known: _Measured,
        writer: SearchWriter,
        propose: Callable[[int, list[Config]], list[Config]],
        tell: Callable[[Trial], None],
    ) -> None:
        problem, scheduler = known.problem, self._scheduler
        # Without a reference function, the baseline's outputs are right, as in any search.
        leading = [problem.baseline] * (problem.space.reference is None)
        right = [trial.config for trial in known.trials.values() if trial.right]
        scheduler.resize(problem, next(iter(right), None))
        if best := known.best():
            scheduler.set_best(best.ms())
        leading = [config for config in leading if config_key(config) not in known.trials]

        def in_order(count: int, in_flight: list[Config]) -> list[Config]:
            return [leading.pop()] if leading else propose(count, in_flight)

        for trial in scheduler.trials(in_order, lambda: math.inf):
            tell(trial)
            if trial.message.startswith(MACHINE_FAULT):
                self._notes.append(
                    f"A trial at {problem.size.text} was not stored. {trial.message}"
                )
                continue
            writer.add(trial)
            self._add(known, [trial])
            self._new.append(trial)
            self._status.count(trial)
            if self._options.on_trial:
                self._options.on_trial(trial)

    def _kernel_of(self, config: Config) -> tuple[object, ...]:
        return tuple(config.get(name) for name in self._task.problem.space.params)

    def _is_sound(self, config: Config) -> bool:
        """A kernel that was wrong at one size never wins at another."""
        return self._kernel_of(config) not in self._faulty

    def _add(self, known: _Measured, trials: Iterable[Trial]) -> None:
        for trial in trials:
            known.trials[config_key(trial.config)] = trial
            if trial.status in _FAULTY:
                self._faulty.add(self._kernel_of(trial.config))

    def _pool(self) -> _Pool:
        """Each config that the rule may use, with the sizes that it won."""
        options, pool = self._options, _Pool()
        for size, known in self._measured.items():
            allowed = known.problem.narrowed_choices(options.set or {}, options.memory)
            ranked = sorted((t for t in known.trials.values() if t.right), key=_calm_ms)
            for config in (trial.config for trial in ranked):
                if all(config[name] in allowed[name] for name in allowed) and self._is_sound(
                    config
                ):
                    pool.setdefault(config_key(config), (config, set()))[1].add(size)
                    break
        sound = (each for each in self._defaults.items() if self._is_sound(each[1][0]))
        return pool | {key: (config, set()) for key, (config, _) in sound}

    def _table(self) -> rule_fit.SpeedTable | None:
        pool = list(self._pool().values())
        bests = {size: known.best(self._is_sound) for size, known in self._measured.items()}
        rows = {
            size: [
                _calm_ms(best) / _calm_ms(trial) if (trial := self._measured[size].of(c)) else 0
                for c, _ in pool
            ]
            for size, best in bests.items()
            if best
        }
        if not (pool and rows):
            return None
        weights = np.array([self._range.counts.get(size, 1) for size in rows], float)
        configs, origins = zip(*pool, strict=True)
        shares = np.array([*rows.values()])
        between = [] if self._range.counts else [size for size in self._sizes if size not in rows]
        # The root keeps a size that is seldom called from counting for nothing.
        return rule_fit.SpeedTable([*rows], configs, shares, weights**0.5, origins, between)

    def _result(self) -> Result:
        table, problem = self._table(), self._task.problem
        assert table
        with self._clock.spend("fitting"):
            held_out = rule_fit.held_out_shares(table, self._searched)
            share = geometric_mean(held_out.values()) if held_out else None
            rule = rule_fit.fit(table, as_text(self._range.bounds), share)
        size = table.sizes[0]
        known = self._measured[size]
        best = next(filter(None, map(known.of, rule.choices(size))), None) or known.best()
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
            trials=self._new,
            resumed=self._resumed,
            study=self._optimizer.study,
            flops=known.problem.flops,
            traffic=known.problem.traffic,
            seconds={**self._clock.seconds, "total": self._clock.elapsed},
            roofline=None,
            workers=self._scheduler.workers,
            instances=self._scheduler.instances,
            notes=[*self._coverage(table, rule), *self._notes, *self._scheduler.notes],
            db=Path(self._options.db) if self._options.db else None,
            rule=rule,
            held_out={size.text: share for size, share in held_out.items()},
        )

    def _coverage(self, table: rule_fit.SpeedTable, rule: Rule) -> list[str]:
        reached = [rule_fit.reached(table, rule, row) for row in range(len(table.sizes))]
        trials = np.mean([len(self._measured[size].trials) for size in self._searched])
        notes = [
            f"The rule was fitted to {counted(len(table.sizes), 'size')}, and reaches "
            f"{geometric_mean(reached):.0%} of their best speeds. {len(self._searched)} had a search of "
            f"their own, of about {trials:.0f} trials each."
        ]
        if by_default := list(self._default_shares()):
            notes.append(
                f"The space's default reaches {geometric_mean(by_default):.0%} at those sizes."
            )
        if left := len(self._range.counts.keys() - set(table.sizes)):
            notes.append(
                f"{left} of the file's sizes, those that move the least data, were not timed."
            )
        return notes

    def _default_shares(self) -> Iterator[float]:
        for known in self._measured.values():
            best, default = known.best(self._is_sound), known.problem.default
            if best and default and (trial := known.of(default)) and trial.right:
                yield _calm_ms(best) / _calm_ms(trial)


def _distance(size: Size, others: Iterable[Size]) -> float:
    return min(size.distance(other.dims) for other in others)
