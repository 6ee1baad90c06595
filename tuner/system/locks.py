# TODO(callers): use tuner.system.processes
from tuner.system.processes import ReadWriteLock

__all__ = ["ReadWriteLock"]
