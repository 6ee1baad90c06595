"""Stored devices, searches, rules and probes, whether they come from a database or from a file."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, lru_cache
from sqlite3 import Connection
from typing import Any, NamedTuple, Self, get_args

from tuner.hardware.device import ABSENT, KINDS, Device
from tuner.hardware.identity import Facts, Model, as_reported, canonical
from tuner.objective import Objective, is_objective
from tuner.space.rule import Rule
from tuner.space.size import Size
from tuner.trial import Config, Status, Trial, Value

ConfigId = tuple[Value, ...]
# A device's id and its driver, as in `Device.model`.
DeviceKey = tuple[str, str]
# The same with its architecture. Virtual CPUs of different generations share one id.
Chip = tuple[str, str, str]

TIMES = ("time_ms", "upload_ms", "kernel_ms", "download_ms")
DEVICE_COLUMNS = ("id", "name", "vendor", "kind", "architecture")
# The prefix of another tuner's fingerprints. It keeps them from matching any cltune template.
FOREIGN = "foreign-"
# The message of a trial whose time was zero. That does not show that its config fails.
ZERO_TIME = "The timer gave zero."
# A search or a lookup reads at most this many trials of another search.
RECENT_TRIALS = 20_000
# `read_trials(EVERY_TRIAL)` is faster than `read_trials(None)`, because it skips the samples.
EVERY_TRIAL = sys.maxsize

_STATUSES = frozenset(get_args(Status))
_COUNTS = (
    "compute_units",
    "vector_width",
    "max_group_size",
    "local_memory",
    "constant_memory",
    "global_memory",
    "cache",
    "max_buffer",
)
_SHAPES = ("max_group_shape", "max_image")


@dataclass(frozen=True)
class StoredDevice:
    id: str
    name: str
    vendor: str
    # Empty for a device that only another tuner has seen.
    kind: str
    architecture: str
    # Kept as JSON, because a lookup does not need to parse it.
    limits: str = field(default="{}", compare=False, repr=False)

    @classmethod
    def of(cls, device: Device) -> Self:
        facts = asdict(device)
        limits = {name: facts[name] for name in (*_COUNTS, *_SHAPES, "float64", "memory")}
        return cls(**{name: facts[name] for name in DEVICE_COLUMNS}, limits=json.dumps(limits))

    @cached_property
    def vector_width(self) -> int | None:
        device = self.as_device("")
        return device.vector_width if device else None

    def row(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in (*DEVICE_COLUMNS, "limits")}

    @property
    def identity(self) -> Model | None:
        """The facts that its id stands for. None if its name and limits do not lead to the id."""
        return _identity(self.id, self.name, self.vendor, self.limits)

    def as_device(self, driver: str) -> Device | None:
        """Rebuilds enough of a `Device` to tell what it can run. None without stored limits."""
        try:
            stated = json.loads(self.limits)
            limits: dict[str, Any] = {name: int(stated[name]) for name in _COUNTS}
            limits |= {name: tuple(map(int, stated[name])) for name in _SHAPES}
            return Device(
                **{name: getattr(self, name) for name in DEVICE_COLUMNS if name != "kind"},
                **limits,
                kind=next(kind for kind in KINDS if kind == self.kind),
                float64=bool(stated["float64"]),
                memory={name: int(most) for name, most in dict(stated["memory"]).items()},
                driver=driver,
                index=ABSENT,
                kind_reason="stored",
                position=(0, 0),
            )
        except (LookupError, TypeError, ValueError, StopIteration):
            return None


def read_devices(db: Connection) -> dict[str, StoredDevice]:
    """Returns the database's devices by their ids."""
    rows = db.execute(f"SELECT {', '.join(DEVICE_COLUMNS)}, limits FROM devices")
    return {row[0]: StoredDevice(*row) for row in rows}


def reported_models(name: str, vendor: str, limits: str) -> Iterator[Model]:
    """Yields each model that a driver may have reported for a device that was stored so."""
    # Another tuner's device has no limits, and those in a file may be damaged.
    with suppress(LookupError, TypeError, ValueError, OverflowError, AttributeError):
        stated = json.loads(limits)
        units, memory = int(stated["compute_units"]), int(stated["global_memory"])
        # Under AMD's driver, the stored name is "board (chip)", and the id comes from the chip.
        for spelling in [name, *re.findall(r"\(([^()]+)\)$", name)]:
            facts = Facts(spelling, vendor=vendor, compute_units=units, global_memory=memory)
            # The stored kind may be one that the user has set, so try each.
            for kind in KINDS:
                yield as_reported(facts, kind)


@lru_cache(1024)
def _identity(device_id: str, name: str, vendor: str, limits: str) -> Model | None:
    models = map(canonical, reported_models(name, vendor, limits))
    return next((model for model in models if model.id == device_id), None)


@dataclass(frozen=True, slots=True)
class StoredTrial(Trial):
    """A right trial, whose config a lookup may serve once the space has accepted its values."""

    # `Plan.key`, followed by the `verdict_key`. The second part may be missing. A results file
    # has a key only for the winner.
    plan_key: str = ""
    won_run_off: bool = False

    @classmethod
    def of(cls, trial: Trial, plan_key: str = "", won_run_off: bool = False) -> Self:
        values = {each.name: getattr(trial, each.name) for each in fields(Trial)}
        return cls(**values, plan_key=plan_key, won_run_off=won_run_off)


# Ends the stored key of a finalist. A run-off of release 0.2 had no revealing cases, and lacks it.
PASSED_CASES = "-cases"


def split_key(plan_key: str) -> tuple[str, str]:
    """Splits a stored key into `Plan.key` and the `verdict_key`."""
    parts = plan_key.split("-")
    return "-".join(parts[:2]), "".join(parts[2:3])


def program_key(plan_key: str) -> str:
    """The `Plan.program_key` in a stored key."""
    return "".join(plan_key.split("-")[1:2])


def stored_key(trial: Trial) -> str:
    return trial.plan_key if isinstance(trial, StoredTrial) else trial._stored_key


class Source(NamedTuple):
    text: str
    # The compiler's options.
    options: str


class _OfADevice:
    """What searches, rules and probes share."""

    device: StoredDevice
    driver: str
    # True if it comes from a results file, and not from the user's database.
    starter: bool
    # True if the user put that file in front of the starter results.
    added: bool = False

    @property
    def model(self) -> DeviceKey:
        return self.device.id, self.driver

    @property
    def chip(self) -> Chip:
        return *self.model, self.device.architecture

    @property
    def is_shipped(self) -> bool:
        return self.starter and not self.added

    @property
    def layer(self) -> int:
        """A lookup prefers a lower one: the user's database, added files, the starter results."""
        if not self.starter:
            return 0
        return 1 if self.added else 2


@dataclass(frozen=True, eq=False)
class StoredSearch(_OfADevice):
    space: str
    fingerprint: str
    device: StoredDevice
    driver: str
    size: Size
    objective: Objective
    flops: float | None
    traffic: float | None
    starter: bool
    # The next three read on demand. This one yields the configs that may be served, best first.
    candidates: Callable[[], Iterator[StoredTrial]]
    # Yields the latest N trials in their order, or all for None.
    read_trials: Callable[[int | None], Iterator[Trial]]
    # Returns the entrants of each run-off, the latest run-off last.
    run_offs: Callable[[], list[list[Trial]]] = list
    added: bool = False
    # Returns the winner for direct arrays, if the search has one.
    direct: Callable[[], Trial | None] = lambda: None
    # Its id in the table `searches`, if it comes from a database.
    row_id: int | None = None
    # Returns the kernel of the trial with a stored key, if the database has it.
    source: Callable[[str], Source | None] = lambda plan_key: None

    def trials(self, most: int | None = None) -> list[Trial]:
        return list(self.read_trials(most))

    @property
    def foreign(self) -> bool:
        return self.fingerprint.startswith(FOREIGN)


@dataclass(frozen=True, eq=False)
class StoredRule(_OfADevice):
    space: str
    fingerprint: str
    device: StoredDevice
    driver: str
    dtype: str
    objective: Objective
    rule: Rule
    starter: bool
    added: bool = False

    @classmethod
    def of(cls, row: Mapping[str, Any], device: StoredDevice, driver: str, starter: bool) -> Self:
        """Raises `ValueError` or the like for a damaged row."""
        space, fingerprint, dtype = row["space"], row["fingerprint"], row["dtype"]
        rule = Rule(row["sizes"], row["configs"], row["tree"], row["share"])
        rule.check()
        is_plain = all(name.isprintable() for name in (space, fingerprint, dtype, driver))
        if not (is_plain and is_objective(row["objective"])):
            raise ValueError(f"the rule of {space!r} has a wrong objective or name")
        return cls(space, fingerprint, device, driver, dtype, row["objective"], rule, starter)

    def row(self) -> dict[str, Any]:
        names = ("space", "fingerprint", "dtype", "objective")
        return {**{name: getattr(self, name) for name in names}, **asdict(self.rule)}


@dataclass(frozen=True, eq=False)
class StoredProbe(_OfADevice):
    device: StoredDevice
    driver: str
    figures: Mapping[str, Any]
    starter: bool
    # When it ran. A results file does not tell.
    started: str | None = None


AnyStored = StoredSearch | StoredRule | StoredProbe


def fastest(trials: Iterable[Trial]) -> dict[ConfigId, Trial]:
    """Returns each config's fastest trial, or its first trial if all of them failed."""
    found: dict[ConfigId, Trial] = {}
    for trial in trials:
        key = config_id(trial.config)
        if found.setdefault(key, trial).ms() > trial.ms():
            found[key] = trial
    return found


def config_id(config: Config) -> ConfigId:
    """A faster `config_key`. It can only compare configs that have the same parameters."""
    return tuple([config[name] for name in sorted(config)])


def checked_trial(trial: Trial) -> Trial:
    """Raises for an impossible trial. A trial from a file may have been edited."""
    if trial.right:
        sound = all(0 <= trial.ms(phase) < math.inf for phase in TIMES)
        sound = sound and trial.ms() > 0 and trial.ms("kernel_ms") > 0
    else:
        sound = trial.status in _STATUSES and trial.time_ms is None
    if not sound:
        raise ValueError(f"the trial of {json.dumps(trial.config)} has a wrong status or time")
    if not all(name.isprintable() and math.isfinite(x) for name, x in trial.metrics.items()):
        raise ValueError(f"the trial of {json.dumps(trial.config)} has a wrong metric")
    if not all(name.isprintable() and 0 < ms < math.inf for name, ms in trial.launch_ms.items()):
        raise ValueError(f"the trial of {json.dumps(trial.config)} has a wrong time of a launch")
    if any(isinstance(value, list | dict) for value in trial.config.values()):
        raise ValueError(f"the config {json.dumps(trial.config)} holds more than plain values")
    return trial


def checked_search(search: StoredSearch) -> StoredSearch:
    """Raises for an impossible search. A search from a file may have been edited."""
    device, size = search.device, search.size
    names = [getattr(device, name) for name in DEVICE_COLUMNS]
    names += [search.space, search.fingerprint, search.driver, size.text, size.dtype]
    if not all(isinstance(name, str) and name.isprintable() for name in names):
        raise ValueError(f"a name in the search of {search.space!r} is not plain text")
    amounts = (search.flops, search.traffic)
    if (
        not is_objective(search.objective)
        or min(size.dims.values(), default=1) < 0
        or not all(amount is None or 0 <= amount < math.inf for amount in amounts)
    ):
        raise ValueError(f"the search of {search.space} has a wrong objective or size")
    return search
