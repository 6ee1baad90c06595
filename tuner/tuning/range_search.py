"""A search over many sizes, which ends with a rule from size to config.

It first searches some sizes briefly, each starting from the winners of the sizes near it. It then
times all winners at those sizes and at more, and fits the rule to that table. Where the rule picks
a config that was not timed, it is timed, and the rule is fitted again. The same workers serve every
size, so a program is compiled once. Trials are stored as those of any search.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean, mean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tuner.errors import CltuneError
from tuner.measure.setup import SLOW_FACTOR, Clock
from tuner.space.domain import Floats
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.space.size import Size
from tuner.space.size_range import as_text
from tuner.store.writer import add_rule
from tuner.text import Detail, counted, milliseconds
from tuner.trial import Config, Trial, config_key
from tuner.tuning import rule_fit
from tuner.tuning.explore import Explorer, Measured
from tuner.tuning.failures import no_winner
from tuner.tuning.options import Options, Task
from tuner.tuning.result import Result
from tuner.tuning.rule_fit import SpeedTable

if TYPE_CHECKING:
    from tuner.tuning.optimizer import Optimizer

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
# These statuses show a wrong kernel. Other failures only show that a config does not suit one size.
_FAULTY = ("wrong", "crash")


class RangeSearch(Explorer):
    def __init__(self, task: Task, options: Options, clock: Clock) -> None:
        assert task.range
        super().__init__(task, options, clock, most_workers=options.trials or 2**20)
        self._range, self._sizes = task.range, task.sizes
        self._state = RangeState(task.problem, options)
        # The sizes that have had a search of their own.
        self._searched: list[Size] = []

    def _search(self) -> Result:
        problem = self._task.problem
        with self._clock.spend("trials"):
            self._search_sizes()
            self._time_winners()
        while table := self._table():
            if result := self._after_run_off(self._with_rule(table)):
                assert result.rule
                add_rule(self._db, problem, result.rule)
                return result
        tried = [t for each in self._state.sizes.values() for t in each.trials.values()]
        raise CltuneError("\n".join([no_winner(tried, problem), *self._unstored]))

    def _after_run_off(self, result: Result) -> Result | None:
        """Times the summary's winner in turn with the baseline, as noise can pass for a gain.

        If one of them fails, it stores that and returns None. The rule must then be fitted again.
        """
        best, baseline = result.best, result.baseline
        if best is baseline or baseline.status != "ok":
            return result
        # Such a gain is no noise, and a slow baseline would take long.
        if baseline.ms() > SLOW_FACTOR * best.ms():
            return result
        measured, configs = self._state.at(result.size), [best.config, baseline.config]
        with self._clock.spend("run-off"):
            self._start(measured)
            trials = self._scheduler.run_off(configs, self._budget.run_off_seconds / 4, fresh=False)
        if failed := [trial for trial in trials if not trial.right]:
            self._open(measured).add_run_off(failed, None)
            measured.trials |= {config_key(trial.config): trial for trial in failed}
            self._state.note_faults(measured)
            return None
        if len(trials) == len(configs):
            best, baseline = trials
        return replace(result, best=best, baseline=baseline, seconds=self._seconds)

    def _so_far(self) -> Result | None:
        self._notes.append("Interrupted, so these winners are not stored. Run it again to go on.")
        table = self._table()
        return self._with_rule(table) if table else None

    def _search_sizes(self) -> None:
        trials = self._budget.trials or math.inf
        seconds = (self._budget.seconds or math.inf) * _SEARCHING
        # Only started workers tell how many they are, and whether their timer is sound.
        self._start(self._state.at(self._sizes[0]))
        by_time = seconds * self._scheduler.workers / _WORKER_SECONDS
        wanted = min(by_time, trials / _TRIALS_OF_A_SIZE, _MOST_SEARCHED)
        count = min(max(int(wanted), _LEAST_SEARCHED), len(self._sizes))
        if count == len(self._sizes):
            # No further sizes are left to time, so the searches get that share too.
            seconds *= 2
        for number, size in enumerate(self._sizes[:count]):
            if number >= _LEAST_SEARCHED and self._clock.elapsed > seconds:
                break
            self._show_stage(f"size {number + 1}/{count}")
            until = self._clock.elapsed + (seconds - self._clock.elapsed) / (count - number)
            allowed = float(np.floor(trials / (count - number)))
            used = self._search_size(size, until, allowed)
            trials -= used
            if best := self._state.best(size):
                self._display.log(f"{size.text}: best {milliseconds(best.ms())}")

    def _search_size(self, size: Size, until: float, trials: float) -> int:
        """Returns how many configs the optimizer added to the seeds, which are always tried."""
        options, state, measured = self._options, self._state, self._opened(size)
        problem = measured.problem
        domain = problem.narrowed(options.set or {}, options.memory)
        nearest = sorted(self._searched, key=lambda other: size.distance(other.dims))
        history = [list(state.sizes[other].trials.values()) for other in nearest[:_HISTORY]]
        if not (history or options.fresh):
            history = self._reader.history(problem)
        self._searched.append(size)
        optimizer = self._new_optimizer(problem, domain, history)

        promising = [trial.config for trial in map(state.best, nearest[:_NEIGHBOURS]) if trial]
        promising.append(domain.closest(problem.default or problem.baseline))
        if not nearest:
            # The openings are many, so they run at one size. Its winner leads the way at the next.
            promising += [config for config in problem.openings if config in domain]
        if not options.fresh:
            promising += self._reader.suggestions(problem)
        seeds = self._seeds(measured, promising)

        def room(started: int) -> float:
            return len(seeds) - started + (trials if self._clock.elapsed <= until else 0)

        return max(self._measure(measured, seeds, optimizer, room) - len(seeds), 0)

    def _time_winners(self) -> None:
        self._show_stage("timing")
        state, seconds = self._state, self._budget.seconds or math.inf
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
        while stored != len(self._new_trials) and self._clock.elapsed < until:
            stored, table = len(self._new_trials), self._table()
            if not table:
                return
            with self._clock.spend("fitting"):
                rule = rule_fit.fit(table, "", None)
            for size, config in rule_fit.untimed_picks(table, rule):
                if self._clock.elapsed < until:
                    self._time(size, [config], until)

    def _time(self, size: Size, configs: Sequence[Config], until: float) -> None:
        measured = self._opened(size)
        if seeds := self._seeds(measured, [*configs, measured.problem.default]):
            self._measure(
                measured, seeds, None, lambda _: math.inf if self._clock.elapsed < until else 0
            )

    def _recall(self, size: Size) -> None:
        """Adds a size that only an earlier, longer run had time for."""
        problem = self._task.problem
        if self._options.fresh:
            return
        for search in self._reader.own_on(
            problem.device,
            space=problem.space.name,
            fingerprint=problem.space.fingerprint,
            driver=problem.device.driver,
            size=size.text,
            dtype=size.dtype,
            objective=problem.objective,
        ):
            measured = self._state.at(size)
            measured.trials |= self._trusted(search.trials())
            self._state.note_faults(measured)

    def _opened(self, size: Size) -> Measured:
        measured = self._state.at(size)
        self._open(measured)
        self._state.note_faults(measured)
        return measured

    def _seeds(self, measured: Measured, configs: Iterable[Config | None]) -> list[Config]:
        problem = measured.problem
        seeds = self._state.fitted(problem, configs)
        # Without a reference function, the baseline's outputs are right, as in any search.
        if not (problem.space.reference or measured.trials):
            seeds.insert(0, problem.baseline)
        return measured.untried(seeds)

    def _measure(
        self,
        measured: Measured,
        seeds: Sequence[Config],
        optimizer: "Optimizer | None",
        room: Callable[[int], float],
    ) -> int:
        """Explores one size. Returns the number of new trials."""
        self._start(measured)
        if best := self._state.best(measured.problem.size):
            self._scheduler.set_best(best.ms())
        before = len(measured.trials)
        for _ in self.explore(measured, seeds, optimizer, room):
            self._state.note_faults(measured)
            self._show_progress()
        return len(measured.trials) - before

    def _table(self) -> SpeedTable | None:
        return self._state.table(self._sizes, self._range.counts)

    def _with_rule(self, table: SpeedTable) -> Result:
        with self._clock.spend("fitting"):
            held_out = rule_fit.held_out_shares(table, self._searched)
            share = geometric_mean(held_out.values()) if held_out else None
            rule = rule_fit.fit(table, as_text(self._range.bounds), share)
        # The result's `size` and `best` show one size. A small one would show only overhead.
        size = table.sizes[0]
        if not self._range.counts:
            searched = (each for each in self._searched if each in table.sizes)
            size = max(searched, key=self._task.problem.space.host_bytes, default=size)
        shown = self._state.sizes[size]
        choices = map(shown.problem.adapted, rule.choices(size, shown.problem.default))
        chosen = (shown.of(config) for config in choices if config)
        best = next((trial for trial in chosen if trial and trial.right), self._state.best(size))
        assert best
        result = self._result(shown, best, shown.of(shown.problem.baseline))
        return replace(
            result,
            resumed=sum(each.resumed for each in self._state.sizes.values()),
            notes=[*self._notes_on_the_rule(table, rule), *result.notes],
            rule=rule,
            held_out={size.text: share for size, share in held_out.items()},
        )

    def _notes_on_the_rule(self, table: SpeedTable, rule: Rule) -> list[str]:
        reached = rule_fit.reached(table, rule, range(len(table.sizes))).values()
        trials = mean(len(self._state.sizes[size].trials) for size in self._searched)
        fitted = (
            f"The rule was fitted to {counted(len(table.sizes), 'size')}. {len(self._searched)} "
            f"had a search of their own, of about {trials:.0f} trials each."
        )
        notes: list[str] = [Detail(fitted)]
        if reached:
            share = geometric_mean(reached)
            note = f"At the measured sizes, the winners reach {share:.0%} of the best speed found."
            if untimed := len(table.sizes) - len(reached):
                note += f" That leaves out {untimed} at which the winner was not timed."
            notes.append(note)
        default = table.default_shares
        if default is not None and (shares := [x for x in default if x > 0]):
            share = geometric_mean(shares)
            notes.append(f"With no search, the default config reaches {share:.0%} of that speed.")
        if left := len(self._range.counts.keys() - set(table.sizes)):
            notes.append(f"Not timed: the {counted(left, 'size')} that move the least data.")
        return notes


class Candidate(NamedTuple):
    config: Config
    # The sizes at which the config won, or at which it is the space's default.
    sizes: set[Size]
    is_default: bool


class RangeState:
    """What has been measured at each size, and the table of speeds that follows from it."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self._problem, self._options = problem, options
        self.sizes: dict[Size, Measured] = {}
        self._defaults: dict[str, Candidate] = {}
        self._faulty: set[tuple[object, ...]] = set()

    def at(self, size: Size) -> Measured:
        if size not in self.sizes:
            self.sizes[size] = Measured(self._problem.at(size))
        return self.sizes[size]

    def note_faults(self, measured: Measured) -> None:
        faulty = (trial for trial in measured.trials.values() if trial.status in _FAULTY)
        self._faulty.update(self._kernel(trial.config) for trial in faulty)

    def add_defaults(self, sizes: Iterable[Size]) -> None:
        for problem in map(self._problem.at, sizes):
            for config in self.fitted(problem, [problem.default]):
                own = self._defaults.setdefault(config_key(config), Candidate(config, set(), True))
                own.sizes.add(problem.size)

    def _allowed(self, problem: Problem) -> Mapping[str, Sequence[object]]:
        return problem.narrowed_choices(self._options.set or {}, self._options.memory)

    def fitted(self, problem: Problem, configs: Iterable[Config | None]) -> list[Config]:
        """Gives each config the values that were asked for, and keeps the feasible ones."""
        allowed, fitted = self._allowed(problem), {}
        for config in filter(None, map(problem.adapted, filter(None, configs))):
            within = {
                name: v if v in allowed[name] else allowed[name][0] for name, v in config.items()
            }
            if own := problem.from_stored(within):
                fitted[config_key(own)] = own
        return list(fitted.values())

    def _kernel(self, config: Config) -> tuple[object, ...]:
        return tuple(config.get(name) for name in self._problem.space.params)

    def best(self, size: Size) -> Trial | None:
        """A kernel that was wrong at one size never wins at another."""
        known = self.sizes[size]
        allowed = self._allowed(known.problem).items()
        eligible = (
            trial
            for trial in known.trials.values()
            if trial.right
            and self._kernel(trial.config) not in self._faulty
            and all(trial.config.get(name) in values for name, values in allowed)
        )
        return min(eligible, key=lambda trial: _comparable_ms(known, trial), default=None)

    def candidates(self) -> list[Candidate]:
        """The configs that a rule may use: each size's winner, and the defaults."""
        winners: dict[str, Candidate] = {}
        for size in self.sizes:
            if best := self.best(size):
                own = winners.setdefault(
                    config_key(best.config), Candidate(best.config, set(), False)
                )
                own.sizes.add(size)
        every = (winners | self._defaults).values()
        return [each for each in every if self._kernel(each.config) not in self._faulty]

    def shares(self, size: Size, configs: Iterable[Config]) -> list[float]:
        """Each config's share of the best speed at this size, as `SpeedTable.shares` holds it."""
        measured, shares = self.sizes[size], []
        least_ms = _comparable_ms(measured, self.best(size))
        for config in map(measured.problem.adapted, configs):
            if not config:
                shares.append(0.0)
            elif trial := measured.of(config):
                shares.append(min(least_ms / _comparable_ms(measured, trial), 1))
            else:
                shares.append(math.nan)
        return shares

    def _default_shares(self, sizes: Sequence[Size]) -> Floats | None:
        """None unless the default at each size is right, and has the values that were asked for."""
        shares: list[float] = []
        for size in sizes:
            problem = self.sizes[size].problem
            if default := problem.default:
                is_allowed = self.fitted(problem, [default]) == [default]
                if not is_allowed or self._kernel(default) in self._faulty:
                    return None
            shares += self.shares(size, [default]) if default else [0]
        return np.array(shares) if any(shares) else None

    def table(self, sizes: Sequence[Size], counts: Mapping[Size, int]) -> SpeedTable | None:
        """`sizes` stand for the range, unless `counts` lists the very sizes that matter."""
        measured, candidates = [size for size in self.sizes if self.best(size)], self.candidates()
        if not measured:
            return None
        configs = [each.config for each in candidates]
        return SpeedTable(
            sizes=measured,
            configs=configs,
            shares=np.array([self.shares(size, configs) for size in measured]),
            # The root keeps a size that is seldom called from counting for nothing.
            weights=np.sqrt([float(counts.get(size, 1)) for size in measured]),
            origins=[set() if each.is_default else each.sizes for each in candidates],
            between=[] if counts else [size for size in sizes if size not in self.sizes],
            default_shares=self._default_shares(measured),
        )


def _comparable_ms(measured: Measured, trial: Trial | None) -> float:
    """The trials of a size are minutes apart, and their times must still compare.

    On the host's cores, other programs only add time, so the least is taken. A GPU's timer
    sometimes gives a short kernel half its usual time, so there it is the median.
    """
    if trial and trial.samples and measured.problem.device.shares_host:
        return min(sample.time_ms for sample in trial.samples)
    return trial.ms() if trial else math.inf
