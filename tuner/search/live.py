"""A search on a live device, from the stored trials to the stored winner."""

import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path

from tuner.errors import CltuneError
from tuner.fleet.fleet import Team
from tuner.fleet.pool import Pool
from tuner.measure.clock import Clock
from tuner.probe.roofline import roofline
from tuner.search import final, verdict
from tuner.search.budget import Budget
from tuner.search.progress import Board, Status
from tuner.search.request import Options, Task
from tuner.search.result import Interrupted, Result
from tuner.search.summary import no_winner
from tuner.space.check_key import check_key
from tuner.store.database import database_path, writing
from tuner.store.journal import Journal
from tuner.store.shelf import Shelf
from tuner.text import counted, wall_clock_note
from tuner.trial import BY_WALL_CLOCK, CHUNKS, Config, Trial, describe

# Under the default budget, this many equal compile errors and nothing else end the search.
_SAME_ERRORS = 12
# The model learns nothing from trials in flight, so a count of trials is spent in this many turns.
_GENERATIONS = 20


class LiveSearch:
    def __init__(self, task: Task, team: Team, options: Options, clock: Clock) -> None:
        problem, domain = self._problem, self._domain = task.problem, task.domain
        self._team, self._options, self._clock = team, options, clock
        self._budget = Budget(options.trials, options.time, clock)
        # Mistakes in the space surface here, before anything is started or stored.
        problem.plan(problem.baseline)
        problem.plan(domain.closest(problem.baseline))
        if CHUNKS in domain.choices:
            problem.plan({**problem.baseline, CHUNKS: max(domain.choices[CHUNKS])})
        configs = len(domain.listed) + 1 if domain.listed is not None else None
        useful = options.trials
        if useful and options.sampler == "model":
            useful = min(useful, max(4, useful // _GENERATIONS))
        self._setup = replace(task.setup, most_workers=min(filter(None, [useful, configs, 2**20])))
        self._stored: list[Trial] = []
        self._new: list[Trial] = []
        self._asked = 0
        self._notes: list[str] = []

    def run(self, board: Board, label: str = "", stop: threading.Event | None = None) -> Result:
        """Off the main thread, `stop` takes the place of Ctrl-C."""
        problem, options = self._problem, self._options
        self._pool = pool = Pool(self._team, self._setup, problem.plan, self._clock, stop)
        try:
            with (
                writing(database_path(options.db)) as db,
                board.tracking(self._budget, label) as status,
                pool,
            ):
                # Optuna loads while the workers start.
                from tuner.search.explorer import Explorer

                history = [] if options.fresh else Shelf(db).history(problem)
                self._probed = Shelf(db).own_probe(problem.device)
                self._explorer = Explorer(self._domain, options.sampler, options.seed, history)
                key = check_key(problem.space)
                journal = Journal(
                    db, problem, fresh=options.fresh, timeout=options.timeout, check_key=key
                )
                self._prepare(journal, status)
                self._clock.seconds["preparing"] = self._clock.elapsed
                with self._clock.spend("trials"):
                    self._explore(journal, status)
                status.stage = "run-off"
                with self._clock.spend("run-off"):
                    seconds = self._budget.run_off_seconds
                    outcome = final.run_off(
                        pool, journal, self._domain, self._all, self._baseline(), seconds
                    )
        except (KeyboardInterrupt, CancelledError):
            raise Interrupted(self._so_far()) from None
        if outcome.best is None:
            raise CltuneError(" ".join([no_winner(outcome.entrants or self._all), *pool.notes]))
        if pool.anchor:
            self._notes.append(
                f"No reference was given, so outputs were compared with those of the first config "
                f"that ran: {describe(pool.anchor)}"
            )
        return self._result(outcome.best, outcome)

    @property
    def _all(self) -> list[Trial]:
        return [*self._stored, *self._new]

    def _baseline(self) -> Trial | None:
        return next((trial for trial in self._all if trial.config == self._problem.baseline), None)

    def _prepare(self, journal: Journal, status: Status) -> None:
        self._stored = journal.resumed()
        self._pool.start(next((trial.config for trial in self._stored if trial.right), None))
        if self._pool.timer_fault:
            self._distrust_events()
        for trial in self._stored:
            self._explorer.tell(trial)
        right = (trial for trial in self._stored if trial.right and trial.config in self._domain)
        status.best = min(right, key=Trial.ms, default=None)
        if status.best:
            self._pool.set_best(status.best.ms())

    def _distrust_events(self) -> None:
        """cltune 0.1 believed any timer, so stored times may be wrong."""
        self._notes.append(wall_clock_note(self._pool.timer_fault))
        kept = [t for t in self._stored if not t.right or t.message == BY_WALL_CLOCK]
        if dropped := len(self._stored) - len(kept):
            self._notes.append(f"Not resumed: {counted(dropped, 'stored trial')} timed by events.")
        self._stored = kept

    def _explore(self, journal: Journal, status: Status) -> None:
        status.stage = "searching"
        for trial in self._pool.trials(self._propose, self._budget.deadline):
            journal.add(trial)
            self._new.append(trial)
            self._explorer.tell(trial)
            status.add(trial)
            if self._options.on_trial:
                self._options.on_trial(trial)

    def _propose(self, count: int) -> list[Config]:
        if self._budget.trials is not None:
            count = min(count, self._budget.trials - self._asked)
        if not count or self._hopeless():
            return []
        if not self._asked and self._baseline() is None:
            configs = [self._problem.baseline]
        else:
            with self._clock.spend("proposing"):
                configs = self._explorer.ask(count)
            if not configs:
                self._notes.append("No feasible config is left to try.")
        self._asked += len(configs)
        return configs

    def _hopeless(self) -> bool:
        if self._budget.stated or len(self._new) < _SAME_ERRORS:
            return False
        return {(t.status, t.message) for t in self._all} == {
            ("compile_error", self._new[0].message)
        }

    def _so_far(self) -> Result | None:
        leaders = verdict.finalists([t for t in self._all if t.config in self._domain] or self._all)
        if not leaders:
            return None
        note = "Interrupted, so no run-off has confirmed this. Run the same search again to go on."
        best = next(trial for trial in self._all if trial.config == leaders[0])
        return self._result(best, final.Outcome(best, [], [], [note]))

    def _result(self, best: Trial, outcome: final.Outcome) -> Result:
        problem = self._problem
        self._explorer.close()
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
            trials=self._new,
            resumed=len(self._stored),
            study=self._explorer.study,
            flops=problem.flops,
            traffic=problem.traffic,
            seconds={**self._clock.seconds, "total": self._clock.elapsed},
            roofline=roofline(
                self._probed or {}, problem.size.dtype, problem.flops, problem.traffic
            ),
            workers=self._pool.workers,
            instances=self._pool.instances,
            notes=[*self._notes, *self._pool.notes, *outcome.notes],
            db=Path(self._options.db) if self._options.db else None,
        )
