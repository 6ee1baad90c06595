# TODO(callers): use tuner.runtime.tuned
from tuner.runtime.tuned import load

__all__ = ["load"]
