# TODO(callers): use tuner.clc.built_ins.Signature
from tuner.clc.built_ins import Signature

__all__ = ["Signature"]
