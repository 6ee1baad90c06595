"""What a comparison hands back. docs/compare.md describes the fields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tuner.space.size import Size
from tuner.trial import Config, Objective


@dataclass(frozen=True)
class Cell:
    """How a config does on one device. `share` is of that device's best speed."""

    state: Literal["measured", "not measured", "infeasible"]
    share: float | None = None
    time_ms: float | None = None
    cause: str = ""


@dataclass(frozen=True)
class Importance:
    """Shares of the variance of the logarithm of time. Empty where the trials are too few."""

    shares: dict[str, float]
    explained: float | None
    trials: int


@dataclass(frozen=True)
class Named:
    letter: str
    name: str
    driver: str
    vendor: str
    kind: str
    generation: str
    # "own", "starter" or "imported".
    origin: str


@dataclass(frozen=True)
class Optimum(Named):
    config: Config
    # The parameters that differ from the device before.
    changed: list[str]
    time_ms: float
    kernel_ms: float
    gflops: float | None
    gbs: float | None
    roofline_share: float | None
    trials: int
    importance: Importance


@dataclass(frozen=True)
class Compromise:
    config: Config
    shares: list[float]
    # How many configs ran on every device.
    candidates: int


@dataclass(frozen=True)
class Probed(Named):
    figures: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Comparison:
    """`print(comparison)` gives the tables."""

    space: str | None = None
    size: Size | None = None
    objective: Objective | None = None
    template: str | None = None
    devices: list[Optimum] = field(default_factory=list)
    # [a][b] is the winner of devices[a] on devices[b].
    portability: list[list[Cell]] = field(default_factory=list)
    compromise: Compromise | None = None
    probes: list[Probed] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        from tuner.report.tables import as_text

        return as_text(self)
