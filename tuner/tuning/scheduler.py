"""Hands configs to the devices of a group, and keeps track of the trials in flight."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, Self, TypeVar

from tuner.errors import CltuneError, RequestError, WorkerLostError
from tuner.hardware.device import Device
from tuner.measure.evaluator import SearchContext
from tuner.measure.locks import TimingLocks
from tuner.measure.setup import Clock, Job, Setup
from tuner.space.plan import Plan
from tuner.trial import Config, Trial, config_key, describe
from tuner.tuning.device_group import AnyEvaluator, DeviceGroup

T = TypeVar("T")

# How long trials in flight may go on after the deadline.
_GRACE_SECONDS = 0.5
_POLL_SECONDS = 0.25
# How long a search with no instance left waits for a worker to come back.
PATIENCE_SECONDS = 60.0
# A config or a machine that is lost this often in a row would be lost for ever.
_MOST_LOSSES = 3


class _Member:
    """A evaluator, and the thread that waits for its answers."""

    def __init__(self, device: Device, evaluator: AnyEvaluator, threaded: bool) -> None:
        self.device, self.evaluator = device, evaluator
        self._thread = ThreadPoolExecutor(1, "cltune-member") if threaded else None
        self.answer: Future[Any] | None = None
        # Zero until the evaluator has started.
        self.workers = 0
        self.flying: dict[str, Job] = {}

    def call(self, method: Callable[..., Any], *arguments: Any) -> None:
        if self._thread:
            self.answer = self._thread.submit(method, *arguments)
        else:
            # In the caller's thread, Ctrl-C can stop a user's slow reference.
            self.answer = Future()
            self.answer.set_result(method(*arguments))

    @property
    def room(self) -> int:
        # Where the host's cores are the device, proposing would disturb a timing too.
        if self.answer or (self.flying and self.device.shares_host):
            return 0
        return self.workers - len(self.flying)

    def close(self) -> None:
        self.evaluator.cancel()
        if self._thread:
            self._thread.shutdown()
        self.evaluator.close()


class Scheduler:
    """Configs in, trials out. `stop` ends a scheduler that another thread drives."""

    def __init__(
        self,
        group: DeviceGroup,
        setup: Setup,
        plan: Callable[[Config], Plan],
        clock: Clock,
        stop: threading.Event | None,
    ) -> None:
        self._group, self._setup, self._plan, self._clock = group, setup, plan, clock
        self._threaded = bool(stop or group.device.workers or len(group.members()) > 1)
        self._stop = stop or threading.Event()
        self._locks = TimingLocks(group.device, self._stop, setup.private_locks)
        self._members: list[_Member] = []
        self._context = SearchContext()
        self._orphans: list[Job] = []
        self._losses: Counter[object] = Counter()
        self._last_loss = time.monotonic()
        self._workers: dict[tuple[str, str], int] = {}
        self.notes: list[str] = []
        # Known once the scheduler has started.
        self.timer_fault = ""

    def __enter__(self) -> Self:
        try:
            self._enlist()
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
    def uses_given_data(self) -> bool:
        return bool(self._setup.given)

    def _enlist(self, most: int | None = None) -> None:
        """One evaluator for each physical device, however many workers can see it."""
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
                most_workers=-(-self._setup.most_workers // len(present)),
                neighbours=self._group.neighbours(device),
            )
            evaluator = self._group.backend.open(setup, self._clock)
            self._members.append(_Member(device, evaluator, self._threaded))

    def _dismiss(self, members: Sequence[_Member]) -> None:
        self._members = [member for member in self._members if member not in members]
        for member in members:
            member.evaluator.cancel()
        for member in members:
            member.close()

    def start(self, reference_job: Config | None) -> None:
        """Ends when the first evaluator is ready. `reference_job` counts only where there is no reference."""
        wanted = reference_job and self._setup.reference is None
        job = (reference_job, self._plan(reference_job)) if reference_job and wanted else None
        self._context = SearchContext(reference_job=job)
        self._until_ready(None)

    def set_best(self, best_ms: float) -> None:
        self._context = replace(self._context, best_ms=best_ms)

    def _until_ready(self, most: int | None) -> _Member:
        while not (ready := [m for m in self._members if m.workers and not m.answer]):
            self._enlist(most)
            self._gather()
        return ready[0]

    def trials(
        self, propose: Callable[[int], list[Config]], deadline: Callable[[], float]
    ) -> Iterator[Trial]:
        """Measures what `propose` gives, until it gives nothing or the deadline has passed."""
        ended, exhausted = 0, False
        while True:
            # The first config runs alone: it shows mistakes in the space, and sets the pace.
            opening = not ended or not (self._setup.reference or self._context.reference_job)
            left = deadline() - time.monotonic()
            may_start = left > 0 or not ended
            flying = sum(len(member.flying) for member in self._members)
            if not flying and (not may_start or (exhausted and not self._orphans)):
                return
            if not opening and left + _GRACE_SECONDS <= 0:
                return
            room = sum(member.room for member in self._members) * may_start
            room = min(room, not flying) if opening else room
            jobs, self._orphans = self._orphans[:room], self._orphans[room:]
            if room > len(jobs) and not exhausted:
                with self._locks.on_host():
                    new = [(config, self._plan(config)) for config in propose(room - len(jobs))]
                jobs, exhausted = jobs + new, not new
            self._hand_out(jobs, 1 if opening else min(max(left + _GRACE_SECONDS, 0), 1))
            if may_start and (self._orphans or not exhausted):
                self._enlist()
            for trial in self._gather(idle_ends=exhausted and not self._orphans):
                ended += 1
                yield trial

    def _hand_out(self, jobs: list[Job], seconds: float) -> None:
        for member in sorted(self._members, key=lambda each: len(each.flying)):
            own, jobs = jobs[: member.room], jobs[member.room :]
            member.flying |= {config_key(config): (config, plan) for config, plan in own}
            if member.flying and not member.answer:
                member.call(member.evaluator.step, own, self._context, seconds)

    def _gather(self, idle_ends: bool = False) -> list[Trial]:
        """Starts the new evaluators, and takes the answers that have come."""
        if idle_ends and not any(member.flying for member in self._members):
            return []
        for member in self._members:
            if not member.workers and not member.answer:
                member.call(member.evaluator.start, self._context)
        trials = []
        for member, answer in self._answers():
            if not member.workers:
                member.workers = self._workers[member.device.place] = answer.workers
                self.timer_fault = self.timer_fault or answer.timer_fault
                continue
            ended, reference_job = answer
            for trial in ended:
                del member.flying[config_key(trial.config)]
                del self._losses[member.device.place]
            trials += ended
            self._learn(ended, reference_job)
        return trials

    def _learn(self, ended: Sequence[Trial], reference_job: Job | None) -> None:
        known = self._context
        self._context = SearchContext(
            min([known.best_ms, *map(Trial.ms, ended)]),
            known.reference_job or reference_job,
            known.signature_seen or any(trial.status != "compile_error" for trial in ended),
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
        self._losses.update([member.device.place, *member.flying])
        device = member.device
        who = f"The worker {device.workers[0]}" if device.workers else f"Device {device.index}"
        self.notes.append(
            f"{who} {fate}." + " Its trials were handed out again." * bool(member.flying)
        )
        for key, job in member.flying.items():
            if self._losses[key] < _MOST_LOSSES:
                self._orphans.append(job)
            else:
                self.notes.append(
                    f"Not stored, after {_MOST_LOSSES} lost workers: {describe(job[0])}"
                )

    def run_off(self, configs: Sequence[Config], seconds: float, fresh: bool) -> list[Trial]:
        """On one instance, since two of a model can differ by more than the finalists do."""
        jobs, reference_job = (
            [(config, self._plan(config)) for config in configs],
            self._context.reference_job,
        )
        return self._ask_one(
            lambda evaluator: evaluator.run_off(jobs, seconds, fresh, reference_job)
        )

    def remarks(self, configs: Sequence[Config], right: bool) -> list[str]:
        jobs = [(config, self._plan(config)) for config in configs]
        return self._ask_one(lambda evaluator: evaluator.remarks(jobs, right))

    def _ask_one(self, request: Callable[[AnyEvaluator], list[T]]) -> list[T]:
        """Dismisses all other evaluators."""
        while True:
            ranked = sorted(self._members, key=lambda m: (not m.workers, bool(m.answer)))
            self._dismiss(ranked[1:])
            member = self._until_ready(1)
            member.flying.clear()
            member.call(request, member.evaluator)
            while member in self._members:
                for _, answer in self._answers():
                    return list(answer)
