# TODO(callers): use tuner.clc.tree.kernels_of
from tuner.clc.tree import kernels_of

__all__ = ["kernels_of"]
