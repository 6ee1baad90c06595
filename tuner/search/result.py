"""What a search hands back."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.hardware.device import Device
from tuner.probing.figures import Roofline
from tuner.search.summary import summary, winners
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.trial import Objective, Status, Trial

if TYPE_CHECKING:
    import optuna


@dataclass(frozen=True, repr=False)
class Result:
    """`print(result)` gives the summary. docs/python.md describes the fields."""

    space: Space
    device: Device
    size: Size
    objective: Objective
    best: Trial
    baseline: Trial
    ties: list[Trial]
    finalists: list[Trial]
    trials: list[Trial]
    resumed: int
    study: "optuna.Study"
    flops: float | None
    traffic: float
    seconds: Mapping[str, float]
    # The least kernel time that the device's probe allows. None where it was never probed.
    roofline: Roofline | None
    workers: int
    # How many devices of the model shared the search.
    instances: int
    notes: list[str]
    # None for the default database.
    db: Path | None

    @property
    def counts(self) -> dict[Status, int]:
        return dict(Counter(trial.status for trial in self.trials).most_common())

    def __repr__(self) -> str:
        return summary(self)


@dataclass(frozen=True)
class Failure:
    space: Space
    device: Device
    size: Size
    message: str


@dataclass(frozen=True, repr=False)
class Results:
    """Of several searches. `print(results)` gives the table of winners."""

    searches: list[Result]
    failures: list[Failure]
    # Why some combinations of space, size and device were not searched.
    skipped: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        return winners(self)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a search. `result` holds the best so far, if anything was right yet."""

    def __init__(self, result: Result | Results | None) -> None:
        super().__init__(f"\n{result}" if result else "Interrupted before any config was right.")
        self.result = result
