# TODO(callers): use tuner.measure.data
from tuner.measure.data import orders as orders
