# TODO(callers): use `tuner.reporting.scope.Scope`, and delete this file.

from tuner.reporting.scope import Scope

Request = Scope
