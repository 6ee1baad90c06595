# TODO(callers): use tuner.measure.driver_queries.try_vector_functions
from tuner.measure.driver_queries import try_vector_functions

verdicts = try_vector_functions
