# TODO(callers): use tuner.tuning.explore
from tuner.tuning.explore import Plateau as Plateau
