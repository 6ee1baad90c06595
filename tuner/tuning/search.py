"""A search at one size: explores, holds the run-off, and says what it has found."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tuner.errors import CltuneError
from tuner.measure.setup import Clock
from tuner.objective import is_resident, timed
from tuner.probing.figures import roofline
from tuner.space.plan import digest
from tuner.space.problem import Problem
from tuner.store.location import database_path
from tuner.store.reader import Reader
from tuner.store.records import StoredSearch, StoredTrial, split_key
from tuner.store.writer import SearchWriter
from tuner.text import Detail, counted, milliseconds, times
from tuner.trial import CHUNKS, Config, Trial, describe, kernel_part
from tuner.tuning.explore import Explorer, Measured, Plateau
from tuner.tuning.failures import no_winner
from tuner.tuning.options import Options, Task
from tuner.tuning.result import Result
from tuner.tuning.run_off import RunOff, RunOffResult, finalists

# With the default budget, the search stops if its first trials all have one compile error.
_SAME_ERRORS = 12
# If no config is right, up to this many wrong ones are compared with each other.
_COMPARED = 8
# A winner has about so many rewrites. It is timed without each of them after the run-off.
_USUAL_REWRITES = 7


class Search(Explorer):
    def __init__(self, task: Task, options: Options, clock: Clock, least_trials: int = 0) -> None:
        """Until it has `least_trials`, stored or new, the search goes on past its time."""
        self._least_trials = least_trials
        problem, domain = self._problem, self._domain = task.problem, task.domain
        options = options.with_budget_of(task)
        configs = len(domain.listed) + 1 if domain.listed is not None else options.most_workers
        super().__init__(task, options, clock, most_workers=min(options.most_workers, configs))
        if problem.space.rewriter:
            self._budget.later_entrants = _USUAL_REWRITES
        # More plans that show mistakes in the space before anything starts.
        problem.plan(domain.closest(problem.baseline))
        if CHUNKS in domain.choices:
            problem.plan({**problem.baseline, CHUNKS: max(domain.choices[CHUNKS])})
        self._measured, self._plateau = Measured(problem), Plateau()
        self._notes += [*problem.space.notes, *task.metrics.notes]

    def _search(self) -> Result:
        problem, measured, is_fresh = self._problem, self._measured, self._options.fresh
        before = _latest_winner(self._reader, problem)
        self._probe = self._reader.own_probe(problem.device) or {}
        writer = self._open(measured)
        has_transfers = not is_resident(problem.objective)
        known_kernel = self._reader.best_kernel(problem) if has_transfers and not is_fresh else None
        self._prepare(writer)
        seeds = measured.untried([problem.baseline, *self._promising(known_kernel)])
        self._clock.seconds["preparing"] = self._clock.elapsed
        with self._clock.spend("trials"):
            self._run_trials(seeds)
        self._show_stage("retiming")
        with self._clock.spend("run-off"):
            run_off = RunOff(self._scheduler, writer, self._task, self._all_trials)
            outcome = run_off.hold(self._budget.run_off_seconds, known_kernel)
            if outcome.best is None:
                raise CltuneError(self._why_none_won(outcome.entrants or self._all_trials))
            self._notes += self._scheduler.remarks([outcome.best.config], right=True)
        self._note_untried_seeds(seeds)
        if (goal := self._task.metrics.goal) and goal not in outcome.best.metrics:
            self._notes.append(
                f"No config has a value for {goal}, so it did not decide the winner. "
                "Check the metric for a division by zero."
            )
        if before and (note := _comparison(before, problem, outcome.best)):
            self._notes.append(note)
        self._note_the_reference()
        return self._with_run_off(outcome.best, outcome)

    @property
    def _all_trials(self) -> list[Trial]:
        return list(self._measured.trials.values())

    def _prepare(self, writer: SearchWriter) -> None:
        """Builds the optimizer while the workers start, and then waits for them."""
        problem, options, measured = self._problem, self._options, self._measured
        history = [writer.stale] if writer.stale else []
        if not options.fresh:
            history += self._reader.history(problem)
        self._new_optimizer(problem, self._domain, history)
        if stale := measured.untried(trial.config for trial in writer.stale):
            self._notes.append(
                f"Not resumed: {counted(len(stale), 'stored trial')} from before the reference, "
                "the tolerance or a scalar changed."
            )
        key = digest(
            writer.run_key, str(problem.size), options.seed, str(database_path(options.db))
        )
        self._start(measured, reference_key="" if options.fresh else key)
        measured.trials = self._trusted(self._all_trials)
        measured.resumed = len(measured.trials)

    def _promising(self, known_kernel: Config | None) -> list[Config]:
        """What a lookup would give without this search. So a search cannot end behind that."""
        problem, options = self._problem, self._options
        if options.sampler != "model":
            return []
        suggested = [] if options.fresh else self._reader.suggestions(problem)
        configs = [x for x in (known_kernel, problem.default, *suggested, *problem.openings) if x]
        if timed(problem.objective) == "stream" and not problem.device.shares_host:
            configs = [{**config, **problem.default_direct} for config in configs]
        return [config for config in configs if config in self._domain]

    def _run_trials(self, seeds: Sequence[Config]) -> None:
        assert self._optimizer
        self._show_stage("searching")
        for trial in self._all_trials:
            self._plateau.add(trial, is_new=False)
        stored = (t for t in self._all_trials if t.right and t.config in self._domain)
        if best := min(stored, key=Trial.ms, default=None):
            self._scheduler.set_best(best.ms())
        trials = self.explore(self._measured, seeds, self._optimizer, self._room, self._deadline)
        for trial in trials:
            self._plateau.add(trial)
            if trial.right and (best is None or trial.ms() < best.ms()):
                best = trial
            figures = self._show_progress(best)
            if best is trial:
                self._display.log(f"{self._label}: {figures}" if self._label else figures)
        if self._optimizer.is_exhausted:
            self._notes.append(self._why_none_is_left())

    def _deadline(self) -> float:
        has_enough = len(self._measured.trials) >= self._least_trials
        return self._budget.deadline() if has_enough else math.inf

    def _room(self, started: int) -> float:
        """Without a budget of the user's, the search ends once more trials seem useless."""
        if self._budget.stated:
            return math.inf if self._budget.trials is None else self._budget.trials - started
        if self._never_compiles():
            return 0
        if self._options.sampler == "model" and self._plateau.is_reached:
            note = (
                f"It ended early, because the last {self._plateau.trials_since_gain} trials gained "
                "under 1%, and more are unlikely to. Give --trials or --time to go on."
            )
            self._notes.append(Detail(note))
            return 0
        return math.inf

    def _never_compiles(self) -> bool:
        if len(self._new_trials) < _SAME_ERRORS:
            return False
        error = ("compile_error", self._new_trials[0].message)
        return all((trial.status, trial.message) == error for trial in self._all_trials)

    def _why_none_is_left(self) -> str:
        if self._domain.listed is None:
            return (
                "No untried feasible config turned up, though there may be more. Constraints on "
                "fewer parameters each are easier to cover."
            )
        if self._unstored:
            return "Only the configs that were not stored are left to try."
        return Detail("No feasible config is left to try.")

    def _why_none_won(self, failed: Sequence[Trial]) -> str:
        lines = [no_winner(failed, self._problem)]
        if wrong := [trial.config for trial in failed if trial.status == "wrong"]:
            compared = wrong[:: math.ceil(len(wrong) / _COMPARED)]
            lines += self._scheduler.remarks(compared, right=False)
        return "\n".join([*lines, *self._unstored, *self._scheduler.notes])

    def _note_untried_seeds(self, seeds: Sequence[Config]) -> None:
        spoiled = [trial.config for trial in self._spoiled]
        left = [config for config in self._measured.untried(seeds) if config not in spoiled]
        if left and self._budget.trials is None:
            self._notes.append(
                f"The time ran out with {counted(len(left), 'promising config')} left to "
                "try. Search again to go on, or give a smaller size."
            )

    def _note_the_reference(self) -> None:
        config = self._scheduler.reference_config
        if self._problem.space.rewriter and config == self._problem.baseline:
            self._notes.append("Outputs were compared with those of the kernel as written.")
        elif config:
            self._notes.append(
                f"No reference was given, so outputs were compared with those of the first config "
                f"that ran: {describe(kernel_part(config))}"
            )

    def _so_far(self) -> Result | None:
        trials, baseline = self._all_trials, self._problem.baseline
        eligible = [trial for trial in trials if trial.config in self._domain]
        if not (leaders := finalists(eligible or trials, self._task.metrics)):
            return None
        allowed = [leaders[0], baseline] if baseline in self._domain else [leaders[0]]
        best = min((t for t in trials if t.config in allowed), key=lambda trial: trial.cost)
        note = "Interrupted, so the winner was not checked again. Run the same search to go on."
        return self._with_run_off(best, RunOffResult(entrants=[], notes=[note]))

    def _with_run_off(self, best: Trial, outcome: RunOffResult) -> Result:
        problem = self._problem

        def latest(config: Config) -> Trial | None:
            entrants = (trial for trial in outcome.entrants if trial.config == config)
            return next(entrants, self._measured.of(config))

        result = self._result(self._measured, best, latest(problem.baseline))
        return replace(
            result,
            default=latest(problem.default) if problem.default else None,
            ties=outcome.ties,
            finalists=outcome.entrants,
            roofline=roofline(self._probe, problem.size.dtype, problem.flops, problem.traffic),
            notes=[*result.notes, *outcome.notes],
            worth=outcome.worth,
            direct=outcome.direct,
            direct_gain=outcome.direct_gain,
        )


class StoredWinner(NamedTuple):
    search: StoredSearch
    trial: StoredTrial

    def source_changed(self, problem: Problem) -> bool:
        """The launches count as a part of the source."""
        config, key = problem.adapted(self.trial.config), split_key(self.trial.plan_key)[0]
        if config is None or self.search.fingerprint != problem.space.fingerprint:
            return True
        return bool(key) and key != problem.plan(config).key


def _latest_winner(reader: Reader, problem: Problem) -> StoredWinner | None:
    """The user's latest winner for this problem, under any source and driver."""
    size = {"size": problem.size.text, "dtype": problem.size.dtype, "objective": problem.objective}
    searches = reader.own_on(problem.device, space=problem.space.name, **size)
    return next((StoredWinner(x, trial) for x in searches for trial in x.candidates()), None)


def _comparison(before: StoredWinner, problem: Problem, best: Trial) -> str:
    """A note for a search's summary, or "" if neither the source nor the driver has changed."""
    old, driver = before.trial, before.search.driver
    changes = []
    if before.source_changed(problem):
        changes.append("the source changed")
    if driver != problem.device.driver:
        changes.append(f"the driver changed from {driver}")
    if not changes:
        return ""
    (old_low, old_high), (low, high) = (x.interval_ms or (x.ms(), x.ms()) for x in (old, best))
    if high < old_low:
        verdict = f"is {times(old.ms() / best.ms())} as fast"
    elif low > old_high:
        verdict = f"takes {times(best.ms() / old.ms())} as long"
    else:
        verdict = "is not clearly faster or slower"
    config = "the same config" if old.config == best.config else describe(old.config)
    return (
        f"Before {' and '.join(changes)}, the winner took {milliseconds(old.ms())}, with {config}. "
        f"The new winner {verdict}, by times that were not taken side by side."
    )
