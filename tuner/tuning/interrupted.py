"""The exception that carries the results of a search that Ctrl-C stopped."""

from tuner.tuning.result import Result
from tuner.tuning.winners import Results


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a search. It is a `KeyboardInterrupt`.

    Attributes:
        result: The `Result` or `Results` so far, or `None` if no config was right yet.
    """

    def __init__(self, result: Result | Results | None) -> None:
        super().__init__(f"\n{result}" if result else "Interrupted before any config was right.")
        self.result = result
