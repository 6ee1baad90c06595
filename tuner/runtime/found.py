"""A lookup's question and its answer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tuner.errors import NotTunedError
from tuner.hardware.device import Device
from tuner.space.fingerprint import check_key
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.store.records import StoredSearch
from tuner.system import shell
from tuner.trial import Config, Objective, Trial

# In the order in which they are tried.
Match = Literal[
    "exact",
    "nearest_size",
    "other_driver",
    "same_architecture",
    "same_vendor",
    "same_kind",
    "other_objective",
    "default",
]


@dataclass(frozen=True)
class Question:
    space: Space
    size: Size
    device: Device
    # None for any. Then `preferred` goes first.
    objective: Objective | None
    preferred: Objective = "call"

    @cached_property
    def check_key(self) -> str:
        return check_key(self.space)

    def problem(self, found_under: Objective) -> Problem:
        return Problem(self.space, self.size, self.device, self.objective or found_under)


@dataclass(frozen=True)
class Found:
    """A config for `device`. The fields after that describe the search that it comes from."""

    config: Config
    match: Match
    device: Device
    size: Size
    objective: Objective
    time_ms: float | None = None
    kernel_ms: float | None = None
    tuned_on: str | None = None
    outdated: bool = False
    starter: bool = False

    @classmethod
    def of(
        cls, trial: Trial, match: Match, device: Device, search: StoredSearch, outdated: bool
    ) -> "Found":
        return cls(
            trial.config,
            match,
            device,
            search.size,
            search.objective,
            trial.time_ms,
            trial.kernel_ms,
            f"{search.device.name}, {search.driver}",
            outdated,
            search.starter,
        )

    @property
    def is_exact(self) -> bool:
        return self.match == "exact" and not self.outdated


@dataclass(frozen=True)
class Answer:
    found: Found
    problem: Problem
    # The key of the plan, if it won a run-off of this very problem on the user's own machine.
    verified_key: str = ""
    # Whether it is the user's own exact result, but was verified as something else.
    void: bool = False


def not_tuned(question: Question, nearest: Found) -> NotTunedError:
    space, device, size = question.space, question.device, question.size
    words = ["--device", device.selector, "--space", space.origin, "--size", size.text]
    words += ["--dtype", size.dtype] * (size.dtype != space.dtypes[0])
    words += ["--objective", question.objective] if question.objective else []
    remedy = f"Run: cltune search {shell.join(words)}" if space.origin else "Tune it first."
    stale = ", from an outdated source" if nearest.outdated else ""
    return NotTunedError(
        f"{space.name} is not tuned for {size} on {device}. "
        f"Without `exact`, the match would be {nearest.match}{stale}. {remedy}"
    )
