"""A finished search, whether a database holds it or a results file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from tuner.space.size import Size
from tuner.trial import Objective, Trial

TIMES = ("time_ms", "upload_ms", "kernel_ms", "download_ms")


@dataclass(frozen=True)
class StoredDevice:
    id: str
    name: str
    vendor: str
    kind: str
    architecture: str


DEVICE_COLUMNS = tuple(field.name for field in fields(StoredDevice))


@dataclass(frozen=True)
class Candidate:
    """A config that may be served. Its values are as stored, and so not yet to be trusted."""

    trial: Trial
    # Empty where it was not kept.
    plan_key: str


@dataclass(frozen=True, eq=False)
class StoredSearch:
    space: str
    fingerprint: str
    device: StoredDevice
    driver: str
    size: Size
    objective: Objective
    flops: float | None
    traffic: float | None
    # From the starter results, and not from the user's database.
    starter: bool
    # These two read on demand. The first gives the best first.
    candidates: Callable[[], Iterator[Candidate]]
    trials: Callable[[], list[Trial]]


def as_trial(config: Mapping[str, Any], row: Mapping[str, Any]) -> Trial:
    interval = None if row.get("low_ms") is None else (row["low_ms"], row["high_ms"])
    times = {name: row[name] for name in TIMES}
    return Trial(dict(config), row.get("status", "ok"), interval_ms=interval, **times)
