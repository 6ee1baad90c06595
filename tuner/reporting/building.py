# TODO(callers): use `tuner.reporting.scope.reviews_to_compare`, and delete this file.

from tuner.reporting.scope import reviews_to_compare

records = reviews_to_compare
