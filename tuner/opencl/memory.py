# TODO(callers): use tuner.opencl.strategies
from tuner.opencl.strategies import POCL, STRATEGIES, Copy, Map

__all__ = ["POCL", "STRATEGIES", "Copy", "Map"]
