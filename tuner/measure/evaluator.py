"""Evaluates configs on one device: plans go in, and trials come out."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Self, TypeVar

from tuner.errors import (
    CltuneError,
    MachineError,
    MismatchError,
    RequestError,
    SignatureError,
    UsersCodeError,
    VariantError,
)
from tuner.measure.checker import Checker
from tuner.measure.client import SharedState, WorkerThread
from tuner.measure.data import Dataset
from tuner.measure.energy import open_meter
from tuner.measure.locks import TimingLocks
from tuner.measure.pool import WorkerPool
from tuner.measure.resets import Resets
from tuner.measure.rounds import RunOffRounds, in_case
from tuner.measure.setup import Clock, Job, Setup, Sizing, worker_count
from tuner.opencl.resident import check_source
from tuner.space.plan import Arrays, Plan
from tuner.space.scalars import sets_to_test
from tuner.system.processes import result_of
from tuner.trial import MACHINE_FAULT, Config, Trial, describe

T = TypeVar("T")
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
        self._checker = Checker(self._shared, self._memory, self._capture)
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

    def resize(self, sizing: Sizing) -> None:
        """Drops the test data, for another size. No trial may be in flight."""
        # A worker may still be reading the old data.
        for idle in [w.submit(lambda: None) for w in self._workers if self._shared.dataset]:
            result_of(idle)
        shared = self._shared
        shared.setup = shared.setup.resized(sizing)
        shared.dataset, shared.best_ms = None, math.inf
        self._memory.clear()
        self._checker = Checker(shared, self._memory, self._capture)

    def start(self, context: SearchContext, sizing: Sizing) -> Started:
        """Computes the reference, checks the timer, and hands the data to the workers.

        A range search starts again for each size. The workers keep the programs that they have.
        """
        if self._shared.dataset or sizing.size != self._shared.setup.size:
            self.resize(sizing)
        # The first worker gets the first trial, so it must not be held up.
        checker, checked = self._checker, self._workers[-1].submit(self._workers[-1].check_timer)
        for worker in self._workers:
            worker.submit(worker.start)
        checker.load(fresh=False, key=context.reference_key)
        # The workers are still starting, so measuring the tolerance now costs no time.
        if checker.expected and checker.expected.is_worth_widening and not checked.done():
            checker.widen()
        result_of(checked)
        self._adopt(context)
        for worker in self._workers if checker.expected else ():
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

    def verify(self, plan: Plan, reference_jobs: Sequence[Job]) -> str:
        """Raises `VariantError` unless the plan is right. Returns a note if the check is weak.

        Without a reference function, the first of `reference_jobs` that runs serves as the
        reference.
        """
        checker, worker = self._checker, self._workers[0]
        checker.load(fresh=False)
        for reference_job in reference_jobs:
            with (
                suppress(VariantError) if reference_job is not reference_jobs[-1] else nullcontext()
            ):
                if not checker.expected:
                    checker.take_reference_from(reference_job)
        self._until_final(plan, worker.verify, worker.verify_reuse)
        weakness = checker.weakness([plan])
        for case in checker.other_cases():
            try:
                self._until_final(plan, worker.verify)
            except VariantError as error:
                raise in_case(error, case) from None
        return weakness

    def _until_final(self, plan: Plan, *checks: Callable[[Plan], None]) -> None:
        """A mismatch is final only after the whole tolerance has been measured."""
        worker = self._workers[0]
        while True:
            try:
                for check in checks:
                    result_of(worker.submit(worker.retrying_crashes, partial(check, plan)))
                return
            except MismatchError:
                if not self._checker.widen():
                    raise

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
        worker.last_trial = worker.submit(worker.measure, *job)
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
        self, jobs: Sequence[Job], seconds: float, fresh: bool, reference_job: Job | None = None
    ) -> list[Trial]:
        """Verifies the configs on new data, and times them in turn in one worker."""
        checker, worker = self._checker, self._keep_one_worker(jobs)
        checker.reference_job = reference_job
        rounds = RunOffRounds(worker, self._shared, jobs, meter=self._meter)
        result_of(worker.submit(worker.check_timer))
        worker.submit(rounds.compile_ahead)
        try:
            self._try_other_cases(worker, rounds)
            checker.load(fresh)
            # A worker that is exiting, or still starting, would disturb the timings.
            for other in self._workers[1:]:
                if other.stopped or not other.is_idle:
                    other.stop()
                    other.join()
            while True:
                with suppress(MismatchError):
                    return result_of(worker.submit(rounds.run, seconds, False))
                if checker.widen():
                    continue
                if not (fresh and checker.back_to_given_data()):
                    return result_of(worker.submit(rounds.run, seconds, True))
                fresh = False
        except MachineError as error:
            raise CltuneError(f"The run-off could not end. {error} Run the search again.") from None
        except (VariantError, UsersCodeError) as error:
            # The user's reference may refuse rescaled data. The original data is tried next.
            if isinstance(error, UsersCodeError) and not (fresh and self._shared.setup.given):
                raise
            message = f"The reference failed on the run-off's data: {error}"
            return [Trial(config, "wrong", message) for config, _ in jobs]

    def direct_run_off(self, winner: Job, jobs: Sequence[Job], seconds: float) -> list[Trial]:
        """Times the winner on ordinary arrays, and in turn with it the jobs on direct ones.

        It uses the data of the last run-off. Returns nothing if the machine cannot do it.
        """
        worker = self._keep_one_worker(jobs)
        rounds = RunOffRounds(worker, self._shared, [winner], jobs)
        with suppress(VariantError):
            return result_of(worker.submit(rounds.run, seconds, True))
        return []

    def _try_other_cases(self, worker: WorkerThread, rounds: RunOffRounds) -> None:
        checker = self._checker
        setup = self._shared.setup
        if sets_to_test(setup.scalars.values()) or (setup.plain_plan and not self._shared.dataset):
            checker.load(fresh=False)
        for case in checker.other_cases():
            try:
                result_of(worker.submit(rounds.verify, case, False))
            except MismatchError:
                checker.widen()
                result_of(worker.submit(rounds.verify, case, True))

    def remarks(self, jobs: Sequence[Job], right: bool) -> list[str]:
        """Returns notes on the check of these configs. `right` tells whether they passed it."""
        self._keep_one_worker(jobs)
        checker, plans = self._checker, [plan for _, plan in jobs]
        about = checker.weakness(plans) if right else checker.agreement(plans)
        counter = f"The energy is from {self._meter.source}." if right and self._meter else ""
        return [*dict.fromkeys(checker.notes), *filter(None, [about, counter])]


def _failure(config: Config, error: VariantError, context: SearchContext) -> Trial:
    if isinstance(error, SignatureError) and not context.signature_seen:
        raise RequestError(error.message) from None
    prefix = MACHINE_FAULT if isinstance(error, MachineError) else ""
    return Trial(config, error.status, prefix + error.message)
