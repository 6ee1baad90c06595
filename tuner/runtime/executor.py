# TODO(callers): use tuner.runtime.routes
from tuner.runtime.routes import Executor, Route

__all__ = ["Executor", "Route"]
