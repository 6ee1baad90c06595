# TODO(callers): use tuner.measure.driver_queries
from tuner.measure.driver_queries import compiler_macros as compiler_macros
from tuner.measure.driver_queries import tested_macros as tested_macros
