# TODO(callers): use tuner.probing.probe
from tuner.probing.probe import Probe, probe

__all__ = ["Probe", "probe"]
