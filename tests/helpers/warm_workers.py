"""Lets the searches and checks of a test process use the same workers, as `search_many` does.

Starting a worker takes longer than most tests need for their work. So a pool that is closed keeps
its idle workers, and the next new pool takes them over. A test gets new workers if it has changed
`sys.path` or an environment variable, or if it uses the fixture `new_workers`.
"""

import os
import sys
from copy import copy
from dataclasses import replace

from tuner.measure.client import WorkerPool
from tuner.measure.evaluator import Evaluator
from tuner.objective import is_resident

# Each test has its own, and no worker depends on them.
_IGNORED = (
    "CLTUNE_DB",
    "CLTUNE_RESULTS",
    "CLTUNE_STARTER_RESULTS",
    "XDG_CONFIG_HOME",
    "PYTEST_CURRENT_TEST",
)


def _inherited():
    """What a worker would get from this process, if it started now."""
    environment = {name: value for name, value in os.environ.items() if name not in _IGNORED}
    return os.getpid(), list(sys.path), environment


class WarmWorkers:
    def __init__(self, monkeypatch):
        self.is_on = True
        self._usual = _inherited()
        # By whether their objective is `kernel`, for which workers start in another way.
        self._spare = {}
        self._close = WorkerPool.close
        new_pool, new_evaluator = WorkerPool.__init__, Evaluator.__init__

        def init_pool(pool, objective, started=0):
            kind = is_resident(objective)
            if self._may_share() and (spare := self._spare.pop(kind, None)):
                vars(pool).update(vars(spare))
            else:
                new_pool(pool, objective, started)
            pool.shared_as = kind if self._may_share() else None

        def init_evaluator(evaluator, setup, *rest):
            keeps_workers = setup.keeps_workers or self._may_share()
            new_evaluator(evaluator, replace(setup, keeps_workers=keeps_workers), *rest)

        monkeypatch.setattr(WorkerPool, "__init__", init_pool)
        monkeypatch.setattr(WorkerPool, "close", lambda pool: self._keep(pool))
        monkeypatch.setattr(Evaluator, "__init__", init_evaluator)

    def _may_share(self):
        return self.is_on and _inherited() == self._usual

    def _keep(self, pool):
        if pool.shared_as == "kept":
            return
        if pool.shared_as is None or pool.shared_as in self._spare or not self._may_share():
            self._close(pool)
            return
        pool.take_back(keep=True)
        for worker in pool._workers:
            # The next test sees none of these programs as built. Their number stays, so the worker
            # is still replaced when it has too many, and a crash in it is still tried again.
            worker.programs = {f"earlier {number}" for number in range(len(worker.programs))}
        self._spare[pool.shared_as], pool.shared_as = copy(pool), "kept"

    def close(self):
        while self._spare:
            self._close(self._spare.popitem()[1])
