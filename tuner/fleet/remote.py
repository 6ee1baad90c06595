"""A evaluator on a Dask worker. Each call is a task that may run only there."""

# In older versions of Dask, `Future` takes no subscript.
from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import distributed

from tuner.errors import CltuneError
from tuner.fleet import agent
from tuner.fleet.fleet import LostError
from tuner.measure.evaluator import SearchContext, Started
from tuner.measure.setup import Clock, Job
from tuner.trial import Trial

_POLL_SECONDS = 0.5
# A closing evaluator is not waited for longer than this. Dropping its lease closes it too.
_CLOSING_SECONDS = 5.0


class RemoteEvaluator:
    def __init__(
        self,
        submit: Callable[..., distributed.Future[Any]],
        alive: Callable[[bool], bool],
        shipped: bytes,
        clock: Clock,
    ) -> None:
        """`alive(at_once)` tells whether the worker is still in the cluster."""
        self._submit, self._alive, self._clock = submit, alive, clock
        self._cancelled, self._lost = threading.Event(), False
        self._lease = submit(agent.Lease)
        self._opening = self._send("open", shipped)

    def _send(self, method: str, *arguments: Any) -> distributed.Future[Any]:
        return self._submit(agent.call, self._lease, method, pickle.dumps(arguments))

    def _receive(self, future: distributed.Future[Any]) -> Any:
        # Dask would wait for ever for a task whose only worker has gone.
        while not future.done():
            with suppress(TimeoutError, CancelledError):
                future.exception(_POLL_SECONDS)
            if self._cancelled.is_set():
                raise CancelledError
            if not future.done() and not self._alive(False):
                break
        try:
            if future.status not in ("finished", "error"):
                raise LostError
            answer, spent = pickle.loads(future.result(timeout=30))
        except (LostError, TimeoutError, CancelledError, distributed.KilledWorker):
            answer, spent = LostError(), []
        except Exception as error:
            alive = self._alive(True)
            answer = CltuneError(f"A worker failed with {error!r}.") if alive else LostError()
            spent = []
        self._clock.add(spent)
        if isinstance(answer, Exception):
            self._lost = isinstance(answer, LostError)
            self._alive(True)
            raise answer
        return answer

    def start(self, context: SearchContext) -> Started:
        self._receive(self._opening)
        started: Started = self._receive(self._send("start", context))
        return started

    def step(
        self, jobs: Sequence[Job], context: SearchContext, seconds: float
    ) -> tuple[list[Trial], Job | None]:
        trials, reference_job = self._receive(self._send("step", jobs, context, seconds))
        return trials, reference_job

    def run_off(
        self, jobs: Sequence[Job], seconds: float, fresh: bool, reference_job: Job | None
    ) -> list[Trial]:
        return list(self._receive(self._send("run_off", jobs, seconds, fresh, reference_job)))

    def remarks(self, jobs: Sequence[Job], right: bool) -> list[str]:
        return list(self._receive(self._send("remarks", jobs, right)))

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        """Waits, so that the next search on that device has it to itself."""
        with suppress(CltuneError, TimeoutError, CancelledError):
            if not self._lost:
                self._send("close").exception(_CLOSING_SECONDS)
        self._opening.release()
        self._lease.release()
