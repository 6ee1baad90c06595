# TODO(callers): use tuner.runtime.placement
from tuner.runtime.placement import Placed as Placed
