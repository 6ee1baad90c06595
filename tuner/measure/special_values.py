# TODO(callers): use tuner.measure.data
from tuner.measure.data import special_values as special_values
