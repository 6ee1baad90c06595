"""One search on a device, from loading the stored trials to storing the winner."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path

from tuner.errors import CltuneError
from tuner.measure.setup import Clock
from tuner.objective import is_resident, timed
from tuner.probing.figures import roofline
from tuner.space.launch_facts import LaunchFacts
from tuner.space.plan import digest
from tuner.store.database import database_path, writing
from tuner.store.reader import Reader
from tuner.store.writer import SearchWriter
from tuner.text import counted
from tuner.trial import CHUNKS, Config, Trial, beats, config_key, describe, kernel_part
from tuner.tuning import changes, run_off, worth
from tuner.tuning.device_group import DeviceGroup
from tuner.tuning.direct_run_off import SHARE_OF_RUN_OFF, DirectWinner, hold_direct_run_off
from tuner.tuning.finalists import finalists
from tuner.tuning.progress import ProgressDisplay, SearchProgress
from tuner.tuning.request import Budget, Options, Task
from tuner.tuning.result import Interrupted, Result, no_winner
from tuner.tuning.scheduler import Scheduler
from tuner.tuning.stopping import Plateau
from tuner.tuning.trial_log import TrialLog

# With the default budget, the search stops if its first trials all have one compile error.
_SAME_ERRORS = 12
# If no config is right, up to this many wrong ones are compared with each other.
_COMPARED = 8


class Search:
    def __init__(self, task: Task, group: DeviceGroup, options: Options, clock: Clock) -> None:
        problem, domain = self._problem, self._domain = task.problem, task.domain
        options = options.with_budget_of(task)
        self._group, self._options, self._clock = group, options, clock
        self._metrics = task.metrics
        self._budget = Budget(options.trials, options.time, clock, task.metrics.needs_energy)
        if problem.space.rewriter:
            self._budget.later_entrants = worth.USUAL_COUNT
        self._worth: dict[str, float | None] = {}
        self._plateau = Plateau()
        # Make a few plans now, so that mistakes in the space show before anything starts.
        problem.plan(problem.baseline)
        problem.plan(domain.closest(problem.baseline))
        if CHUNKS in domain.choices:
            problem.plan({**problem.baseline, CHUNKS: max(domain.choices[CHUNKS])})
        configs = len(domain.listed) + 1 if domain.listed is not None else options.most_workers
        self._setup = replace(
            task.setup,
            most_workers=min(options.most_workers, configs),
            energy_seconds=self._budget.energy_seconds,
        )
        self._stored: list[Trial] = []
        self._log = TrialLog(problem.space.source, options.on_trial)
        self._asked = 0
        self._direct: DirectWinner | None = None
        self._notes = [*problem.space.notes, *task.metrics.notes]

    def run(
        self, display: ProgressDisplay, label: str = "", stop: threading.Event | None = None
    ) -> Result:
        """Runs the search. Outside the main thread, `stop` takes the place of Ctrl-C."""
        problem, options = self._problem, self._options
        self._scheduler = scheduler = Scheduler(
            self._group, self._setup, problem, self._clock, stop
        )
        try:
            with (
                writing(database_path(options.db)) as db,
                display.tracking(self._budget, label) as status,
                scheduler,
            ):
                self._before = changes.latest(Reader(db.conn), problem)
                writer = SearchWriter(
                    db,
                    problem,
                    fresh=options.fresh,
                    timeout=options.timeout,
                    inputs=self._setup.given,
                )
                self._stored = writer.resumed()
                # Imported here, so that Optuna loads while the workers start.
                from tuner.tuning.optimizer import Optimizer

                history = [writer.stale] * bool(writer.stale)
                history += [] if options.fresh else Reader(db.conn).history(problem)
                self._probed = Reader(db.conn).own_probe(problem.device)
                launches = LaunchFacts(problem, self._domain.choices)
                self._optimizer = Optimizer(
                    self._domain, options.sampler, options.seed, history, launches
                )
                self._prepare(writer, status)
                is_hosted = not is_resident(problem.objective) and not options.fresh
                self._known_kernel = Reader(db.conn).best_kernel(problem) if is_hosted else None
                self._opening = self._promising(Reader(db.conn))
                self._clock.seconds["preparing"] = self._clock.elapsed
                with self._clock.spend("trials"):
                    self._explore(writer, status)
                status.stage = "run-off"
                with self._clock.spend("run-off"):
                    outcome = self._run_off(writer)
                    failed = [] if outcome.best else outcome.entrants or self._all
                    judged = [outcome.best.config] if outcome.best else _rejected(failed)
                    remarks = scheduler.remarks(judged, bool(outcome.best)) if judged else []
        except (KeyboardInterrupt, CancelledError):
            raise Interrupted(self._so_far()) from None
        if outcome.best is None:
            lines = [no_winner(failed, problem), *remarks, *self._log.unstored, *scheduler.notes]
            raise CltuneError("\n".join(lines))
        self._notes += remarks
        if problem.space.rewriter and self._opening and self._budget.trials is None:
            self._notes.append(
                f"The time ran out with {counted(len(self._opening), 'promising config')} left to "
                "try. Search again to go on, or give a smaller size."
            )
        if self._before and (note := changes.comparison(self._before, problem, outcome.best)):
            self._notes.append(note)
        if problem.space.rewriter and scheduler.reference_config == problem.baseline:
            self._notes.append("Outputs were compared with those of the kernel as written.")
        elif scheduler.reference_config:
            self._notes.append(
                f"No reference was given, so outputs were compared with those of the first config "
                f"that ran: {describe(scheduler.reference_config)}"
            )
        return self._result(outcome.best, outcome)

    def _run_off(self, writer: SearchWriter) -> run_off.Outcome:
        problem, domain, scheduler = self._problem, self._domain, self._scheduler
        seconds = self._budget.run_off_seconds
        direct_seconds = seconds * SHARE_OF_RUN_OFF * (problem.objective == "call")
        entered = (self._all, self._baseline(), seconds - direct_seconds, self._known_kernel)
        outcome = run_off.hold_run_off(scheduler, writer, domain, self._metrics, *entered)
        if (best := outcome.best) and direct_seconds:
            self._direct = hold_direct_run_off(scheduler, problem, domain, best, direct_seconds)
            stored = writer.winner()
            if self._direct and stored and kernel_part(stored.config) == kernel_part(best.config):
                writer.set_direct(self._direct.trial)
        plain = next((t for t in outcome.entrants if t.config == problem.baseline), None)
        if best and (plain is None or not plain.right or beats(best, plain)):
            self._worth = worth.worth_of_rewrites(scheduler, problem, best.config, seconds / 4)
        return outcome

    @property
    def _all(self) -> list[Trial]:
        return [*self._stored, *self._log.new]

    def _baseline(self) -> Trial | None:
        return next((trial for trial in self._all if trial.config == self._problem.baseline), None)

    def _prepare(self, writer: SearchWriter, status: SearchProgress) -> None:
        resumed = {config_key(trial.config) for trial in self._stored}
        if stale := {config_key(trial.config) for trial in writer.stale} - resumed:
            self._notes.append(
                f"Not resumed: {counted(len(stale), 'stored trial')} from before the reference, "
                "the tolerance or a scalar changed."
            )
        options, size = self._options, self._problem.size
        key = digest(writer.run_key, str(size), options.seed, str(database_path(options.db)))
        first = next((trial.config for trial in self._stored if trial.right), None)
        self._scheduler.start(first, "" if options.fresh else key)
        self._stored = self._log.trusted(self._stored, self._scheduler.timer_fault)
        for trial in self._stored:
            self._tell(trial, is_new=False)
        right = (trial for trial in self._stored if trial.right and trial.config in self._domain)
        status.best = min(right, key=Trial.ms, default=None)
        if status.best:
            self._scheduler.set_best(status.best.ms())

    def _promising(self, reader: Reader) -> list[Config]:
        """What a lookup would give without this search. So a search cannot end behind that."""
        problem, options = self._problem, self._options
        if options.sampler != "model":
            return []
        known = [] if options.fresh else reader.suggestions(problem)
        configs = [self._known_kernel, problem.default, *known, *problem.openings]
        if timed(problem.objective) == "stream" and not problem.device.shares_host:
            configs = [config and {**config, **problem.default_direct} for config in configs]
        tried = [problem.baseline, *(trial.config for trial in self._stored)]
        new = (c for c in configs if c and c in self._domain and c not in tried)
        return list({config_key(config): config for config in new}.values())

    def _explore(self, writer: SearchWriter, status: SearchProgress) -> None:
        status.stage = "searching"
        trials = self._scheduler.trials(self._propose, self._budget.deadline)
        for trial in self._log.storing(map(self._metrics.added, trials), writer, self._tell):
            status.add(trial)

    def _tell(self, trial: Trial, is_new: bool = True) -> None:
        ranked = self._metrics.for_sampler(trial)
        self._optimizer.tell(ranked)
        self._plateau.add(ranked, is_new)

    def _propose(self, count: int, in_flight: Sequence[Config]) -> list[Config]:
        if self._budget.trials is not None:
            count = min(count, self._budget.trials - self._asked)
        if not count or self._never_compiles():
            return []
        if (
            not self._budget.stated
            and self._options.sampler == "model"
            and self._plateau.is_reached
        ):
            self._notes.append(
                f"It ended early, because the last {self._plateau.trials_since_gain} trials gained "
                "under 1%, and more are unlikely to. Give --trials or --time to go on."
            )
            return []
        if not self._asked and self._baseline() is None:
            configs = [self._problem.baseline]
        elif self._opening:
            configs, self._opening = self._opening[:count], self._opening[count:]
        else:
            with self._clock.spend("proposing"):
                configs = self._optimizer.ask(count, in_flight)
            if not configs:
                self._notes.append(self._why_none_is_left())
        self._asked += len(configs)
        return configs

    def _why_none_is_left(self) -> str:
        if self._domain.listed is None:
            return (
                "No untried feasible config turned up, though there may be more. Constraints on "
                "fewer parameters each are easier to cover."
            )
        left = (
            "Only the configs that were not stored are"
            if self._log.unstored
            else "No feasible config is"
        )
        return f"{left} left to try."

    def _never_compiles(self) -> bool:
        if self._budget.stated or len(self._log.new) < _SAME_ERRORS:
            return False
        return {(t.status, t.message) for t in self._all} == {
            ("compile_error", self._log.new[0].message)
        }

    def _so_far(self) -> Result | None:
        eligible = [trial for trial in self._all if trial.config in self._domain]
        leaders = finalists(eligible or self._all, self._metrics)
        if not leaders:
            return None
        note = "Interrupted, so no run-off has confirmed this. Run the same search again to go on."
        plain = self._problem.baseline
        allowed = [leaders[0], *[plain] * (plain in self._domain)]
        best = min(
            (trial for trial in self._all if trial.config in allowed),
            key=lambda trial: self._metrics.for_sampler(trial).ms(),
        )
        return self._result(best, run_off.Outcome(best, [], [], [note]))

    def _result(self, best: Trial, outcome: run_off.Outcome) -> Result:
        problem = self._problem
        self._optimizer.close()
        return Result(
            space=problem.space,
            device=problem.device,
            size=problem.size,
            objective=problem.objective,
            best=best,
            baseline=next(
                (t for t in [*outcome.entrants, *self._all] if t.config == problem.baseline),
                Trial(problem.baseline, "timeout", "The search ended before the baseline had run."),
            ),
            ties=outcome.ties,
            finalists=outcome.entrants,
            trials=self._log.new,
            resumed=len(self._stored),
            study=self._optimizer.study,
            flops=problem.flops,
            traffic=problem.traffic,
            seconds={**self._clock.seconds, "total": self._clock.elapsed},
            roofline=roofline(
                self._probed or {}, problem.size.dtype, problem.flops, problem.traffic
            ),
            workers=self._scheduler.workers,
            instances=self._scheduler.instances,
            notes=[*self._notes, *self._log.notes, *self._scheduler.notes, *outcome.notes],
            db=Path(self._options.db) if self._options.db else None,
            worth=self._worth,
            direct=self._direct and self._direct.trial,
            direct_gain=self._direct and self._direct.gain,
        )


def _rejected(trials: Sequence[Trial]) -> list[Config]:
    wrong = [trial.config for trial in trials if trial.status == "wrong"]
    return wrong[:: -(-len(wrong) // _COMPARED) or 1]
