"""Worker processes that start before their device is known, and serve several searches."""

from collections.abc import Sequence
from functools import partial
from typing import Self

from tuner.hardware.device import Device
from tuner.measure.client import SharedState, WorkerClient, WorkerThread
from tuner.measure.setup import room_for_workers
from tuner.objective import Objective, is_resident
from tuner.system.processes import result_of
from tuner.system.shared_memory import SharedMemory


class WorkerPool:
    """The workers of one device, and the memory that they share. One evaluator borrows them."""

    def __init__(self, objective: Objective, started: int = 0) -> None:
        """That many processes start at once. They load Python and the drivers, and then wait."""
        self.memory = SharedMemory()
        self._new_client = partial(WorkerClient, self.memory.descriptors, is_resident(objective))
        self._workers: list[WorkerThread] = []
        self._device: Device | None = None
        for _ in range(started):
            worker = self._new()
            worker.submit(worker.start_early)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _new(self) -> WorkerThread:
        self._workers.append(WorkerThread(self._new_client))
        return self._workers[-1]

    def open(self, device: Device) -> None:
        """Has the workers create their contexts, without waiting. A worker serves one device."""
        if self._device is None:
            for worker in self._workers[: room_for_workers(device)]:
                worker.submit(worker.open_early, device)
        elif self._device.position != device.position:
            self._end(self._workers)
        self._device = device

    def builds_on(self, device: Device) -> bool:
        """Asks a worker that has started already. False if there is none."""
        self.open(device)
        first = next(iter(self._workers), None)
        return bool(first and result_of(first.submit(first.can_build)))

    def lend(self, shared: SharedState, count: int) -> list[WorkerThread]:
        """Stops any further workers, because the memory may have no room for them."""
        self.open(shared.setup.device)
        running = [worker for worker in self._workers if not worker.stopped]
        self._end(running[count:])
        lent = running[:count] + [self._new() for _ in range(count - len(running))]
        for worker in lent:
            worker.assign(shared)
        return lent

    def take_back(self, keep: bool) -> None:
        """With `keep`, the idle workers stay, without their data. A busy one could be hanging."""
        for worker in self._workers:
            if not (keep and worker.is_idle):
                worker.stop()
        self._end([worker for worker in self._workers if worker.stopped])
        for worker in self._workers:
            worker.submit(worker.release)
        self.memory.clear()

    def close(self) -> None:
        self._end(self._workers)
        self.memory.close()

    def _end(self, workers: Sequence[WorkerThread]) -> None:
        self._workers = [worker for worker in self._workers if worker not in workers]
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()
