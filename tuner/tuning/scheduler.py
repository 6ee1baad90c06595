"""Hands configs to the devices of a group. The only place that tracks the trials in flight.

A search survives the loss of any one device: its trials are handed out again.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

from tuner.errors import CltuneError, RequestError, WorkerLostError
from tuner.hardware.device import Device
from tuner.measure.cases import revealing_cases
from tuner.measure.evaluator import Evaluator, SearchContext
from tuner.measure.setup import Clock, Job, Setup, Sizing
from tuner.measure.turns import TimingLocks
from tuner.space.problem import Problem
from tuner.space.reference import Answer
from tuner.trial import Config, Trial, config_key, describe
from tuner.tuning.device_group import AnyEvaluator, DeviceGroup

T = TypeVar("T")
# Takes a count and the configs in flight. Returns up to that many new configs.
Propose = Callable[[int, list[Config]], list[Config]]

# How long trials in flight may go on after the deadline.
_GRACE_SECONDS = 0.5
_POLL_SECONDS = 0.25
# How long a search that has no device left waits for a cluster worker to come back.
PATIENCE_SECONDS = 60.0
# Give up on a config or a machine that is lost this many times in a row.
_MOST_LOSSES = 3


class _Member:
    """One physical device of the group, with its evaluator."""

    def __init__(self, device: Device, evaluator: AnyEvaluator, threaded: bool) -> None:
        self.device, self.evaluator = device, evaluator
        self._thread = ThreadPoolExecutor(1, "cltune-device") if threaded else None
        # The answer to the last request, until the scheduler has taken it.
        self.answer: Future[Any] | None = None
        # Zero until the evaluator has started.
        self.workers = 0
        # For each program's key, the number of the worker that was given it.
        self.programs: dict[str, int] = {}

    def send(self, request: Callable[[Evaluator], Any]) -> None:
        """A request may be pickled for a cluster, so it must not refer to the scheduler."""
        if self._thread:
            self.answer = self._thread.submit(self.evaluator.run, request)
        else:
            # In the caller's own thread, Ctrl-C can stop a user's slow reference.
            self.answer = Future()
            self.answer.set_result(self.evaluator.run(request))

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self.evaluator.close()


class _InFlight(NamedTuple):
    job: Job
    member: _Member
    worker: int


class Scheduler:
    """Takes configs and yields trials. Another thread can end it by setting `stop`."""

    def __init__(
        self,
        group: DeviceGroup,
        setup: Setup,
        problem: Problem,
        clock: Clock,
        stop: threading.Event | None,
    ) -> None:
        self._group, self._setup, self._problem, self._clock = group, setup, problem, clock
        self._threaded = bool(stop or group.device.workers or len(group.members()) > 1)
        self._stop = stop or threading.Event()
        self._locks = TimingLocks(group.device, self._stop, setup.private_locks)
        self._members: list[_Member] = []
        self._context = SearchContext()
        # The first config that was right, which is usually the baseline.
        self._first_right: Config | None = None
        self._in_flight: dict[str, _InFlight] = {}
        # Jobs whose device was lost. They go out again before any new one.
        self._retries: list[Job] = []
        self._losses: Counter[object] = Counter()
        self._last_loss = time.monotonic()
        self._workers: dict[tuple[str, str], int] = {}
        self.notes: list[str] = []
        # Known once the scheduler has started.
        self.timer_fault = ""

    def __enter__(self) -> Self:
        try:
            self._add_members()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._dismiss(self._members)

    @property
    def workers(self) -> int:
        return sum(self._workers.values())

    @property
    def instances(self) -> int:
        return len(self._workers)

    @property
    def reference_config(self) -> Config | None:
        return self._context.reference_job[0] if self._context.reference_job else None

    @property
    def energy_seconds(self) -> float:
        return self._setup.energy_seconds

    @property
    def uses_given_data(self) -> bool:
        return bool(self._setup.given) and not isinstance(self._setup.reference, Answer)

    def _add_members(self, most: int | None = None) -> None:
        """Opens one evaluator for each physical device, even if several Dask workers can see it."""
        present = self._group.members()
        for device in present:
            taken = [member.device.place for member in self._members]
            if device.place in taken or self._losses[device.place] >= _MOST_LOSSES:
                continue
            if most is not None and len(taken) >= most:
                break
            setup = replace(
                self._setup,
                device=device,
                most_workers=math.ceil(self._setup.most_workers / len(present)),
                neighbours=self._group.neighbours(device),
            )
            evaluator = self._group.backend.open(setup, self._clock)
            self._members.append(_Member(device, evaluator, self._threaded))

    def _dismiss(self, members: Sequence[_Member]) -> None:
        self._members = [member for member in self._members if member not in members]
        for member in (member for member in members if member.answer):
            member.evaluator.cancel()
        for member in members:
            member.close()

    def start(self, problem: Problem, first_right: Config | None, reference_key: str = "") -> None:
        """Waits until an evaluator is ready for the problem's size. Workers keep their programs.

        `first_right` is the first stored config that is right at that size.
        """
        while any(member.answer for member in self._members):
            self._gather()
        if problem.size != self._setup.size:
            self._setup = self._setup.resized(Sizing.of(problem))
        self._problem, self._first_right = problem, first_right
        job = None
        if first_right and self._setup.reference is None:
            job = (first_right, problem.plan(first_right))
        self._context = SearchContext(math.inf, job, self._context.signature_seen, reference_key)
        for member in self._members:
            member.workers = 0
        self._until_ready(None)

    def set_best(self, best_ms: float) -> None:
        self._context = replace(self._context, best_ms=best_ms)

    def _until_ready(self, most: int | None) -> _Member:
        while not (ready := [m for m in self._members if m.workers and not m.answer]):
            self._add_members(most)
            self._gather()
        return ready[0]

    def trials(self, propose: Propose, deadline: Callable[[], float]) -> Iterator[Trial]:
        """Measures configs until `propose` returns none, or time is up."""
        has_a_trial = is_exhausted = False
        while True:
            left = deadline() - time.monotonic()
            may_start = left > 0 or not has_a_trial
            has_more = bool(self._retries) or not is_exhausted
            if not (self._in_flight or (may_start and has_more)):
                return
            is_alone = self._must_run_alone(has_a_trial)
            if not is_alone and left + _GRACE_SECONDS <= 0:
                return
            room = self._total_room(is_alone) if may_start else 0
            jobs, self._retries = self._retries[:room], self._retries[room:]
            if room > len(jobs) and not is_exhausted:
                new = self._proposed(propose, room - len(jobs), jobs)
                jobs, is_exhausted = jobs + new, not new
            self._hand_out(jobs, 1 if is_alone else min(left + _GRACE_SECONDS, 1))
            has_more = bool(self._retries) or not is_exhausted
            if may_start and has_more:
                self._add_members()
            if has_more or self._in_flight:
                for trial in self._gather():
                    has_a_trial = True
                    yield trial

    def _must_run_alone(self, has_a_trial: bool) -> bool:
        """The first config shows mistakes in the space, and sets the best time or the reference."""
        is_first = not (has_a_trial or self._context.signature_seen)
        return is_first or not (self._setup.reference or self._context.reference_job)

    def _total_room(self, is_alone: bool) -> int:
        room = sum(map(self._room, self._members))
        if is_alone:
            return 0 if self._in_flight else min(room, 1)
        return room

    def _proposed(self, propose: Propose, count: int, about_to_start: Sequence[Job]) -> list[Job]:
        started = [*about_to_start, *(each.job for each in self._in_flight.values())]
        with self._locks.for_host_work():
            return self._jobs(propose(count, [config for config, _ in started]))

    def _jobs(self, configs: Sequence[Config]) -> list[Job]:
        return [(config, self._problem.plan(config)) for config in configs]

    def _running_on(self, member: _Member) -> dict[str, _InFlight]:
        return {key: each for key, each in self._in_flight.items() if each.member is member}

    def _room(self, member: _Member) -> int:
        """How many more trials the member can start now."""
        running = len(self._running_on(member))
        # On a CPU or an APU, proposing would disturb a timing. So wait until the batch has ended.
        if member.answer or (running and member.device.shares_host):
            return 0
        return member.workers - running

    def _hand_out(self, jobs: list[Job], seconds: float) -> None:
        """Each busy member then waits up to `seconds` for a trial to end."""
        for member in sorted(self._members, key=lambda each: len(self._running_on(each))):
            count = self._room(member)
            self._assign(member, jobs[:count], seconds)
            jobs = jobs[count:]

    def _assign(self, member: _Member, jobs: list[Job], seconds: float) -> None:
        """A job goes to the worker that has its program, so that a source is compiled once."""
        assigned, context = [], self._context
        for job in jobs:
            busy = [each.worker for each in self._running_on(member).values()]
            least_busy = min(range(member.workers), key=busy.count)
            worker = member.programs.setdefault(job[1].program_key, least_busy)
            self._in_flight[config_key(job[0])] = _InFlight(job, member, worker)
            assigned.append((worker, job))
        if self._running_on(member) and not member.answer:
            member.send(lambda evaluator: evaluator.step(assigned, context, seconds))

    def _gather(self) -> list[Trial]:
        """Starts the new members, and returns the trials that have ended."""
        trials, context = [], self._context
        sizing = self._setup.sizing
        for member in self._members:
            if not member.workers and not member.answer:
                member.send(lambda evaluator: evaluator.start(context, sizing))
        for member, answer in self._answers():
            if not member.workers:
                member.workers = self._workers[member.device.place] = answer.workers
                self.timer_fault = self.timer_fault or answer.timer_fault
                continue
            ended, reference_job = answer
            for trial in ended:
                self._in_flight.pop(config_key(trial.config), None)
                del self._losses[member.device.place]
            trials += ended
            self._learn(ended, reference_job)
        return trials

    def _learn(self, ended: Sequence[Trial], reference_job: Job | None) -> None:
        known = self._context
        self._first_right = self._first_right or next((t.config for t in ended if t.right), None)
        self._context = SearchContext(
            min([known.best_ms, *map(Trial.ms, ended)]),
            known.reference_job or reference_job,
            known.signature_seen or any(trial.status != "compile_error" for trial in ended),
            known.reference_key,
        )

    def _answers(self) -> list[tuple[_Member, Any]]:
        if awaited := [member.answer for member in self._members if member.answer]:
            wait(awaited, _POLL_SECONDS, FIRST_COMPLETED)
        elif not self._members:
            self._wait_for_a_worker()
        if self._stop.is_set():
            raise CancelledError
        answers = []
        for member in [m for m in self._members if m.answer and m.answer.done()]:
            future, member.answer = member.answer, None
            assert future
            try:
                answers.append((member, future.result()))
            except WorkerLostError:
                self._lose(member, "was lost")
            except CltuneError as error:
                if isinstance(error, RequestError) or len(self._members) == 1:
                    raise
                self._lose(member, f"was left out: {error}".rstrip("."))
                self._losses[member.device.place] = _MOST_LOSSES
        return answers

    def _wait_for_a_worker(self) -> None:
        if time.monotonic() > self._last_loss + PATIENCE_SECONDS:
            raise CltuneError(
                f"No worker with {self._group.device} is left, and none came within "
                f"{PATIENCE_SECONDS:g} s. The finished trials are stored: start the workers, "
                "and run the search again."
            )
        self._stop.wait(_POLL_SECONDS)

    def _lose(self, member: _Member, fate: str) -> None:
        self._dismiss([member])
        self._last_loss = time.monotonic()
        lost, device = self._running_on(member), member.device
        self._losses.update([device.place, *lost])
        who = f"The worker {device.workers[0]}" if device.workers else f"Device {device.index}"
        sequel = " Its trials were handed out again." if lost else ""
        self.notes.append(f"{who} {fate}.{sequel}")
        for key in lost:
            job = self._in_flight.pop(key).job
            if self._losses[key] < _MOST_LOSSES:
                self._retries.append(job)
            else:
                self.notes.append(
                    f"Not stored, after {_MOST_LOSSES} lost workers: {describe(job[0])}"
                )

    def run_off(self, configs: Sequence[Config], seconds: float, fresh: bool) -> list[Trial]:
        """Uses only one device, because two of a model can differ by more than the finalists do."""
        jobs = self._jobs(configs)
        reference_job, baseline = self._context.reference_job, self.reference_config
        cases = revealing_cases(self._problem, self._setup, configs, baseline or self._first_right)
        return self._ask_one(
            lambda evaluator: evaluator.run_off(jobs, seconds, fresh, reference_job, cases)
        )

    def in_turn(
        self, configs: Sequence[Config], on_direct_arrays: Sequence[Config], seconds: float
    ) -> list[Trial]:
        """Times more configs, after a run-off."""
        jobs, direct_jobs = self._jobs(configs), self._jobs(on_direct_arrays)
        return self._ask_one(lambda evaluator: evaluator.in_turn(jobs, direct_jobs, seconds))

    def remarks(self, configs: Sequence[Config], right: bool) -> list[str]:
        jobs = self._jobs(configs)
        return self._ask_one(lambda evaluator: evaluator.remarks(jobs, right))

    def _ask_one(self, request: Callable[[Evaluator], list[T]]) -> list[T]:
        """Asks one member, and stops the others. Trials that are still in flight are dropped."""
        self._in_flight.clear()
        while True:
            ranked = sorted(self._members, key=lambda m: (not m.workers, bool(m.answer)))
            self._dismiss(ranked[1:])
            member = self._until_ready(1)
            member.send(request)
            while member in self._members:
                for _, answer in self._answers():
                    return list(answer)
