"""Evaluates configs on one device: plans go in, and trials come out."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

import numpy as np

from tuner.errors import (
    CltuneError,
    MachineError,
    MismatchError,
    RequestError,
    SignatureError,
    UsersCodeError,
    VariantError,
)
from tuner.measure.cases import Case, revealing_cases
from tuner.measure.checker import Checker
from tuner.measure.client import SharedState, WorkerPool, WorkerThread
from tuner.measure.data import Dataset
from tuner.measure.energy import open_meter
from tuner.measure.rounds import RunOffRounds
from tuner.measure.setup import Clock, Job, Setup, Sizing, worker_count
from tuner.measure.turns import Resets, TimingLocks
from tuner.measure.worker import PlanRequest, Verify, VerifyCrops, VerifyReuse, VerifyTransfers
from tuner.opencl.resident import check_source
from tuner.space.fingerprint import fingerprint
from tuner.space.plan import Arrays, Plan
from tuner.space.problem import Problem
from tuner.space.reference import Answer
from tuner.system.processes import result_of
from tuner.trial import MACHINE_FAULT, Config, Trial, describe

T = TypeVar("T")
# After a reference has taken this long, the baseline takes its place in the revealing cases.
_SLOW_REFERENCE_SECONDS = 0.5
_IF_NOT_VALID = " If such inputs are not valid, let the reference raise an exception on them."
# A trial that has ended, with its worker's number, its job, and the data that it was judged on.
_Ended = tuple[Future[Trial], int, Job, Dataset | None]


@dataclass(frozen=True)
class SearchContext:
    """What the search knows so far, from all of its evaluators."""

    best_ms: float = math.inf
    # Without a reference function, this config's outputs serve as the reference.
    reference_job: Job | None = None
    # Whether any variant has accepted the arguments. Until then, a mismatch is the user's mistake.
    signature_seen: bool = False
    # Under this key a slow reference is kept for the search's next run.
    reference_key: str = ""


@dataclass(frozen=True)
class Findings:
    """What a case has shown."""

    # By `config_key`, why each wrong config is wrong.
    errors: Mapping[str, VariantError] = field(default_factory=dict)
    is_left_out: bool = False
    # Why passing the case proves little, or "".
    weakness: str = ""
    reference_seconds: float = 0

    @property
    def passed(self) -> bool:
        return not (self.errors or self.is_left_out)


@dataclass(frozen=True)
class Started:
    workers: int
    # What is wrong with the device's event timer.
    timer_fault: str = ""


class Evaluator:
    """Has several workers that compile at the same time, and take turns to time.

    Each worker runs what it compiled. Sending binaries to one timing process would not pay:
    NVIDIA's are compiled again by the receiver, and PoCL's differ from what an application builds.
    """

    def __init__(self, setup: Setup, clock: Clock, pool: WorkerPool | None = None) -> None:
        """A given pool gets its workers back. Without one, the evaluator has its own."""
        self._meter = open_meter(setup.device) if setup.energy_seconds else None
        self._pool = pool or WorkerPool(setup.objective)
        give_back = partial(self._pool.take_back, setup.keeps_workers)
        self._release_workers = give_back if pool else self._pool.close
        self._memory = self._pool.memory
        locks = TimingLocks(setup.device, folder=setup.private_locks)
        self._shared = SharedState(setup, locks, clock, Resets(setup.device))
        # The ordinary test. A case puts its own setup into the shared state.
        self._setup, self._rng = setup, np.random.default_rng(setup.seed)
        self._checker = Checker(self._shared, self._memory, self._capture, self._rng)
        # The sizes at which the reference takes too long to be run for each revealing case.
        self._slow_sizes: set[str] = set()
        self._notes: list[str] = []
        self._shared.check_source = check_source(setup.buffers)
        self._workers = self._pool.lend(self._shared, worker_count(setup))
        self._ended: SimpleQueue[_Ended] = SimpleQueue()

    def run(self, request: "Callable[[Evaluator], T]") -> T:
        """The scheduler calls evaluators through this, so that a remote one can take its place."""
        return request(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def cancel(self) -> None:
        """Ends a running call soon. It is safe to call from any thread."""
        self._shared.locks.closed.set()
        for worker in self._workers:
            worker.stop()

    def close(self) -> None:
        self._shared.locks.closed.set()
        self._release_workers()

    def _use(self, setup: Setup) -> None:
        """Drops the test data, for another size or case. No trial may be in flight."""
        shared = self._shared
        # A worker may still be reading the old data.
        reading = [worker for worker in self._workers if shared.dataset and not worker.stopped]
        for idle in [worker.submit(lambda: None) for worker in reading]:
            result_of(idle)
        shared.setup, shared.dataset = setup, None
        shared.resets.forget_errors()
        self._memory.clear()
        self._checker = Checker(shared, self._memory, self._capture, self._rng)

    def start(self, context: SearchContext, sizing: Sizing) -> Started:
        """Computes the reference, checks the timer, and hands the data to the workers.

        A range search starts again for each size. The workers keep the programs that they have.
        """
        if self._shared.dataset or sizing.size != self._setup.size:
            self._setup, self._shared.best_ms = self._setup.resized(sizing), math.inf
            self._use(self._setup)
        # The first worker gets the first trial, so it must not be held up.
        checker, checked = self._checker, self._workers[-1].submit(self._workers[-1].check_timer)
        for worker in self._workers:
            worker.submit(worker.start)
        checker.load(fresh=False, key=context.reference_key)
        self._note_a_slow_reference()
        # The workers are still starting, so measuring the tolerance now costs no time.
        if checker.expected and checker.expected.is_worth_widening and not checked.done():
            checker.widen()
        result_of(checked)
        self._adopt(context)
        if checker.expected:
            for worker in self._workers:
                worker.submit(worker.load)
        return Started(len(self._workers), self._shared.timer_fault)

    def _adopt(self, context: SearchContext) -> None:
        self._shared.best_ms = min(self._shared.best_ms, context.best_ms)
        if context.reference_job and not self._checker.expected:
            try:
                self._checker.take_reference_from(context.reference_job)
            except VariantError as error:
                raise CltuneError(
                    f"{describe(context.reference_job[0])} served as the reference, and now fails: "
                    f"{error} Give a reference, or start over with fresh=True (--fresh)."
                ) from None

    def _capture(self, plan: Plan, dataset: Dataset) -> Arrays:
        return result_of(self._workers[0].submit(self._workers[0].capture, plan, dataset))

    def _note_a_slow_reference(self) -> None:
        setup = self._shared.setup
        if setup.reference and self._checker.reference_seconds > _SLOW_REFERENCE_SECONDS:
            self._slow_sizes.add(setup.size.text)

    def try_case(self, case: Case) -> Findings:
        """Verifies the case's plans on its data.

        Unless the user has promised the case, it is left out if the reference refuses it or the
        baseline fails it. It may then lie outside of what the kernels are meant for.
        """
        setup = self._setup.for_case(case.sizing)
        if setup.size.text in self._slow_sizes and not (case.is_promised or case.by_baseline):
            # The baseline is quicker. But only the reference can say that the case is valid.
            findings = self._findings(replace(case, by_baseline=True), setup)
            if not findings.errors:
                return findings
        return self._findings(case, setup)

    def _findings(self, case: Case, setup: Setup) -> Findings:
        self._use(self._changed_for(case, setup))
        try:
            if not self._checker.load_case(case):
                return Findings(is_left_out=True)
            self._note_a_slow_reference()
            weakness = self._checker.weakness([*case.plans.values()]) if case.checks_reuse else ""
            errors = self._errors_in(case)
        except CltuneError as error:
            if case.is_promised or isinstance(error, MachineError):
                raise
            errors = None
        seconds = self._checker.reference_seconds
        if errors is None:
            return Findings(is_left_out=True, reference_seconds=seconds)
        return Findings(errors, weakness=weakness, reference_seconds=seconds)

    def _changed_for(self, case: Case, setup: Setup) -> Setup:
        if setup is not self._setup or case.change or case.scalars:
            setup = replace(setup, allowance=replace(setup.allowance, has_margin=True))
        is_answered = isinstance(setup.reference, Answer) and case.change
        takes_scalars = case.is_promised or all(map(setup.reference_takes, case.scalars))
        if case.by_baseline or is_answered or not takes_scalars:
            return replace(setup, reference=None)
        return setup

    def _errors_in(self, case: Case) -> dict[str, VariantError] | None:
        """None if the case is to be left out."""
        known: dict[str, VariantError | None] = {}

        def error_of(plan: Plan) -> VariantError | None:
            # Without transfers, plans that differ only in memory strategy need only one run.
            key = fingerprint(plan if case.is_promised else (plan.key, plan.launches))
            if key not in known:
                known[key] = self._error_of(plan, case)
            return known[key]

        errors: dict[str, VariantError] = {}
        for key, plan in case.plans.items():
            if not (error := error_of(plan)):
                continue
            if not (errors or case.is_promised):
                if self._checker.may_be_invalid(case):
                    return None
                if failure := error_of(case.baseline):
                    self._notes.append(
                        f"The test with {case.name} was left out, because the baseline fails it "
                        f"too: {failure}"
                    )
                    return None
            where = f"With {case.name}: " if case.name else ""
            way_out = _IF_NOT_VALID if case.is_invented else ""
            errors[key] = type(error)(error.status, where + error.message + way_out)
        return errors

    def _error_of(self, plan: Plan, case: Case) -> VariantError | None:
        worker = self._workers[0]
        requests: list[PlanRequest[Any]] = [Verify(plan)]
        if case.on_crops:
            requests.append(VerifyCrops(plan))
        if case.is_promised:
            requests.append(VerifyTransfers(plan))
        if case.checks_reuse:
            requests.append(VerifyReuse(plan))
        while True:
            try:
                for request in requests:
                    ask = partial(worker.compile_and_ask, request)
                    result_of(worker.submit(worker.retrying_crashes, ask))
                return None
            except MachineError:
                raise
            except VariantError as error:
                # A mismatch is final only after the whole tolerance has been measured.
                if not (isinstance(error, MismatchError) and self._checker.widen()):
                    return error

    def step(
        self, jobs: Sequence[tuple[int, Job]], context: SearchContext, seconds: float
    ) -> tuple[list[Trial], Job | None]:
        """Starts each job on the worker with that number, and waits up to `seconds` for a trial.

        Returns the trials that have ended, and the job that has just become the reference, if any.
        """
        self._adopt(context)
        trials = []
        for number, job in jobs:
            try:
                if not self._checker.expected:
                    self._checker.take_reference_from(job)
                self._launch(number, job)
            except VariantError as error:
                trials.append(_failure(job[0], error, context))
        ended: list[_Ended] = []
        with suppress(Empty):
            while True:
                ended.append(self._ended.get(timeout=0 if ended or trials else seconds))
        for future, number, job, dataset in ended:
            try:
                trials.append(future.result())
            except VariantError as error:
                # A mismatch is final only after the whole tolerance has been measured.
                if isinstance(error, MismatchError) and (
                    dataset is not self._shared.dataset or self._checker.widen()
                ):
                    self._launch(number, job)
                else:
                    trials.append(_failure(job[0], error, context))
        return trials, None if context.reference_job else self._checker.reference_job

    def _launch(self, number: int, job: Job) -> None:
        worker, dataset, ended = self._workers[number], self._shared.dataset, self._ended
        worker.last_trial = worker.submit(worker.measure, job[0], job[1])
        worker.last_trial.add_done_callback(lambda done: ended.put((done, number, job, dataset)))

    def _keep_one_worker(self, jobs: Sequence[Job]) -> WorkerThread:
        """Puts the worker that has built most of the jobs first, and stops the others.

        The idle ones disturb nothing, so they stay if another search follows.
        """
        for worker in self._workers:
            if worker.last_trial and not worker.last_trial.done():
                worker.stop()
        running = [worker for worker in self._workers if not worker.stopped]
        running = running or self._pool.lend(self._shared, 1)
        wanted = {plan.program_key for _, plan in jobs}
        kept = max(running, key=lambda worker: len(worker.programs & wanted))
        self._workers = [kept, *(worker for worker in self._workers if worker is not kept)]
        if not self._shared.setup.keeps_workers:
            for worker in self._workers[1:]:
                worker.stop()
        return kept

    def run_off(
        self,
        jobs: Sequence[Job],
        seconds: float,
        fresh: bool,
        reference_job: Job | None = None,
        cases: Sequence[Case] = (),
    ) -> list[Trial]:
        """Verifies the configs on the cases and on new data, and times them in turn."""
        worker = self._keep_one_worker(jobs)
        rounds = RunOffRounds(worker, self._shared, jobs, meter=self._meter)
        result_of(worker.submit(worker.check_timer))
        worker.submit(rounds.compile_ahead)
        # A worker that is exiting, or still starting, would disturb the timings.
        for other in self._workers[1:]:
            if not other.is_idle:
                other.stop()
        try:
            if cases:
                rounds.fail(self._errors_in_all(cases))
                self._use(self._setup)
            self._checker.reference_job = reference_job
            self._checker.load(fresh)
            return self._final_trials(rounds, seconds)
        except MachineError as error:
            raise CltuneError(f"The run-off could not end. {error} Run the search again.") from None
        except (VariantError, UsersCodeError) as error:
            # The user's reference may refuse rescaled data. The original data is tried next.
            if isinstance(error, UsersCodeError) and not self._checker.is_rescaled:
                raise
            message = f"The reference failed on the run-off's data: {error}"
            return [Trial(config, "wrong", message) for config, _ in jobs]

    def _final_trials(self, rounds: RunOffRounds, seconds: float) -> list[Trial]:
        """A mismatch is final only once neither the tolerance nor rescaling can be its cause."""
        worker, *others = self._workers
        for other in others:
            if other.stopped:
                other.join()
        while True:
            with suppress(MismatchError):
                return result_of(worker.submit(partial(rounds.run, seconds, final=False)))
            if not (self._checker.widen() or self._checker.back_to_given_data()):
                return result_of(worker.submit(partial(rounds.run, seconds, final=True)))

    def in_turn(
        self, jobs: Sequence[Job], direct_jobs: Sequence[Job], seconds: float
    ) -> list[Trial]:
        """Times `jobs` on ordinary arrays, and in turn with them `direct_jobs` on direct ones.

        It uses the data of the last run-off. Returns nothing if the machine cannot do it.
        """
        worker = self._keep_one_worker([*jobs, *direct_jobs])
        rounds = RunOffRounds(worker, self._shared, jobs, direct_jobs)
        with suppress(VariantError):
            return result_of(worker.submit(partial(rounds.run, seconds, final=True)))
        return []

    def timed(self, request: PlanRequest[T]) -> T:
        """Asks a worker, on the data of the last case, while nothing else uses the machine."""
        worker = self._workers[0]

        def ask() -> T:
            worker.compile(request.plan)
            worker.load()
            with self._shared.locks.for_whole_machine():
                return worker.ask(request)

        return result_of(worker.submit(ask))

    def _errors_in_all(self, cases: Sequence[Case]) -> dict[str, VariantError]:
        errors: dict[str, VariantError] = {}
        for case in cases:
            if plans := {key: plan for key, plan in case.plans.items() if key not in errors}:
                errors |= self.try_case(replace(case, plans=plans)).errors
        return errors

    def remarks(self, jobs: Sequence[Job], right: bool) -> list[str]:
        """Returns notes on the check of these configs. `right` tells whether they passed it."""
        self._keep_one_worker(jobs)
        checker, plans = self._checker, [plan for _, plan in jobs]
        about = checker.weakness(plans) if right else checker.agreement(plans)
        counter = f"The energy is from {self._meter.source}." if right and self._meter else ""
        return [*dict.fromkeys([*self._notes, *checker.notes]), *filter(None, [about, counter])]


def retime(
    problem: Problem,
    setup: Setup,
    configs: Sequence[Config],
    reference: Config | None,
    seconds: float,
) -> list[Trial]:
    """A run-off outside of a search, in a new worker.

    If the space has no reference, the outputs of the config `reference` count as right.
    """
    jobs = [(config, problem.plan(config)) for config in configs]
    reference_job = None if reference is None else (reference, problem.plan(reference))
    with Evaluator(setup, Clock()) as evaluator:
        cases = revealing_cases(problem, setup, configs, reference)
        return evaluator.run_off(jobs, seconds, False, reference_job, cases)


def _failure(config: Config, error: VariantError, context: SearchContext) -> Trial:
    if isinstance(error, SignatureError) and not context.signature_seen:
        raise RequestError(error.message) from None
    prefix = MACHINE_FAULT if isinstance(error, MachineError) else ""
    return Trial(config, error.status, prefix + error.message)
