# TODO(callers): use tuner.measure.turns
from tuner.measure.turns import TimingLocks as TimingLocks
