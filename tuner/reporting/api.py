# TODO(callers): use `reporting/compare.py` and `reporting/report.py`, and delete this file.

from tuner.reporting.compare import compare as compare
from tuner.reporting.report import report as report
