"""A result table: another tuner's results for one kernel on one device, held compactly."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tuner.errors import RequestError
from tuner.formats.cells import cause_in
from tuner.hardware import kinds
from tuner.hardware.identity import Facts, tidy, vendor_name
from tuner.objective import is_objective
from tuner.objective import timed as timed_part
from tuner.space.plan import digest
from tuner.space.size import Size, parse_dims
from tuner.store.records import FOREIGN, ZERO_TIME, StoredDevice, StoredSearch, StoredTrial
from tuner.store.results_file import require_at_most
from tuner.text import printable
from tuner.trial import Status, Timing, Trial, Value

MAX_TRIALS = 2_000_000
MAX_COLUMNS = 1000
MAX_CELLS = 100_000_000
# The value of a parameter in a row that does not have that parameter.
ABSENT = "-"

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?", re.I)
# Some tuners record a failure as a huge time, such as 1e20.
_NEVER_MS = 1e19
# The objects in which a JSON file may describe its results.
_METADATA_SECTIONS = ("metadata", "env", "environment")


class RowResult(NamedTuple):
    """How one config did. A million of these take far less memory than trials would."""

    status: Status
    message: str = ""
    time_ms: float | None = None
    upload_ms: float | None = None
    kernel_ms: float | None = None
    download_ms: float | None = None
    # The times of single runs, where a table lists repeats.
    repeats: tuple[float, ...] = ()


NO_TIME = RowResult("failed", "No time was recorded.")


def timed(ms: float) -> RowResult:
    if 0 < ms < _NEVER_MS:
        return RowResult("ok", "", ms, 0.0, ms, 0.0)
    return NO_TIME if ms else RowResult("failed", ZERO_TIME)


@lru_cache
def failed(message: str, cause: str | None = None) -> RowResult:
    """A failure, with the cause that the words name, as CompilationFailedConfig does."""
    return RowResult(cause_in(message if cause is None else cause) or "failed", printable(message))


def repeated(runs: Sequence[RowResult]) -> RowResult:
    """Combines the runs of one config. It fails if one of them did, but a run may lack its time."""
    if len(runs) == 1:
        return runs[0]
    measured = [run for run in runs if run.message not in (NO_TIME.message, ZERO_TIME)] or runs
    if failure := next((run for run in measured if not run.time_ms), None):
        return failure
    times = tuple(ms for run in measured for ms in run.repeats or [run.time_ms or 0.0])
    return timed(statistics.median(times))._replace(repeats=times)


def stated(time: Any, ms_per_unit: float = 1.0) -> RowResult:
    """Reads the JSON value of a time field: a number, a word for a failure, or null."""
    if time is None or time == "":
        return NO_TIME
    if isinstance(time, str):
        time = value(time)
    return failed(time) if isinstance(time, str) else timed(time * ms_per_unit)


def value(given: Any) -> Value:
    """Normalizes a parameter's value, so that "4", 4.0 and 4 are all the same."""
    if isinstance(given, str):
        if given.lower() in ("true", "false"):
            return given.lower() == "true"
        if not (_NUMBER.fullmatch(given) and math.isfinite(float(given))):
            return printable(given)
        given = int(given) if given.isdecimal() else float(given)
    if isinstance(given, float) and math.isfinite(given):
        return int(given) if given.is_integer() else given
    return given if isinstance(given, int) else json.dumps(given)


def free_size(given: Any) -> dict[str, int]:
    """Parses a size when there is no space to name its dimensions. They become x, y and z."""
    names = []
    if isinstance(given, Mapping):
        names = list(given)
    elif isinstance(given, str) and re.fullmatch(r"[(\[][\d, ]+[)\]]", given):
        given = [int(length) for length in re.findall(r"\d+", given)]
    elif isinstance(given, str):
        names = re.findall(r"\b(\w+)\s*=", given)
    return parse_dims(given or None, names or ["x", "y", "z"])


def foreign_device(name: str, vendor: str = "", architecture: str = "") -> StoredDevice:
    """A device that another tuner measured. Its id is never a real one, so lookups skip it."""
    name, architecture = printable(tidy(name)), printable(tidy(architecture))
    known = kinds.generation_of(f"{architecture} {name}")
    vendor = vendor_name(Facts(name, vendor=vendor)) or (known.vendor if known else "")
    return StoredDevice(
        FOREIGN + digest(name.casefold())[:8], name, printable(vendor), "", architecture
    )


@dataclass(frozen=True)
class Header:
    """What a file says about its results. Any field may be empty."""

    space: str = ""
    device: str = ""
    vendor: str = ""
    architecture: str = ""
    driver: str = ""
    size: str = ""
    dtype: str = ""
    objective: str = ""


def read_metadata(document: Mapping[str, Any]) -> tuple[Header, str]:
    """Returns what a JSON file states beside its results, and its unit of time or "".

    The tuners agree on the words, but not on their letter case or on where they stand.
    """

    def by_plain_key(section: Mapping[str, Any]) -> dict[str, Any]:
        return {re.sub(r"[\W_]", "", key).lower(): each for key, each in section.items()}

    facts = by_plain_key(document)
    for name in _METADATA_SECTIONS:
        if isinstance(section := facts.get(name), Mapping):
            facts |= by_plain_key(section)

    def first_text(*keys: str) -> str:
        return next((text for text in map(facts.get, keys) if text and isinstance(text, str)), "")

    try:
        size = Size(free_size(facts.get("problemsize")), "").text
    except RequestError:
        # Kernel Tuner may store "callable", or a formula of the parameters.
        size = ""
    head = Header(
        space=first_text("kernelname", "kernel", "benchmark"),
        device=first_text("devicename", "device", "gpu"),
        driver=first_text("driverversion", "driver"),
        size=size,
    )
    return head, first_text("timeunit")


def objective_note(objective: str) -> str:
    return f"It was tuned for {objective}. cltune reads its times, so the winner may differ."


class NoResultsError(ValueError):
    """The file is whole, but holds no results. In an archive, such a file is skipped."""


def check_table(rows: int, columns: int) -> None:
    require_at_most(MAX_TRIALS, rows, "trials")
    require_at_most(MAX_COLUMNS, columns, "columns", "Remove some")
    require_at_most(MAX_CELLS, rows * columns, "cells")


class ResultTable:
    def __init__(self, names: tuple[str, ...] = ()) -> None:
        self.names = names
        self.values: list[tuple[Value, ...]] = []
        self.outcomes: list[RowResult] = []

    def add(self, config: Mapping[str, Any], outcome: RowResult) -> None:
        if tuple(config) != self.names:
            self.names = tuple(dict.fromkeys([*self.names, *config]))
            config = {name: config.get(name, ABSENT) for name in self.names}
        self.add_row(tuple([v if type(v) is int else value(v) for v in config.values()]), outcome)

    def add_row(self, values: tuple[Value, ...], outcome: RowResult) -> None:
        check_table(len(self.values) + 1, len(values))
        self.values.append(values)
        self.outcomes.append(outcome)

    def scale(self, rows: Iterable[int], ms_per_unit: float) -> None:
        """For a file that states its unit after its times."""
        if ms_per_unit == 1:
            return
        for row in rows:
            if time := self.outcomes[row].time_ms:
                self.outcomes[row] = timed(time * ms_per_unit)

    def merge_repeats(self) -> None:
        """Makes one row of all the rows with the same config."""
        by_config: dict[tuple[Value, ...], list[RowResult]] = {}
        for values, outcome in zip(self.values, self.outcomes, strict=True):
            by_config.setdefault(values, []).append(outcome)
        self.values, self.outcomes = list(by_config), [*map(repeated, by_config.values())]

    def search(self, head: Header) -> StoredSearch:
        """Returns the table as a search. Tables with the same parameter names share a template."""
        names = [printable(name) for name in self.names]
        if not (names and self.values):
            raise ValueError("it has no configs. It needs parameters, and a time for each config")
        objective = "kernel" if head.objective in ("", "time") else head.objective
        if not is_objective(objective):
            raise ValueError(f"its objective {head.objective!r} is not one of cltune's")

        def trial(row: int) -> Trial:
            values = self.values[row] + (ABSENT,) * (len(names) - len(self.values[row]))
            outcome = self.outcomes[row]
            return Trial(
                dict(zip(names, values, strict=True)),
                outcome.status,
                outcome.message,
                time_ms=outcome.time_ms,
                upload_ms=outcome.upload_ms,
                kernel_ms=outcome.kernel_ms,
                download_ms=outcome.download_ms,
                samples=tuple([Timing(0.0, ms, 0.0) for ms in outcome.repeats]),
            )

        def read_trials(most: int | None) -> Iterator[Trial]:
            rows = range(len(self.values))
            return map(trial, rows[-most:] if most else rows)

        def candidates() -> Iterator[StoredTrial]:
            times = ((o.time_ms, row) for row, o in enumerate(self.outcomes) if o.status == "ok")
            return (StoredTrial.of(trial(row)) for _, row in sorted(times))

        return StoredSearch(
            space=printable(tidy(head.space)),
            fingerprint=FOREIGN + digest(sorted(name.lower() for name in names))[:8],
            device=foreign_device(head.device, head.vendor, head.architecture),
            driver=printable(tidy(head.driver)),
            size=Size(free_size(head.size), printable(head.dtype)),
            # A table's winner is its fastest config, whatever it was tuned for.
            objective=timed_part(objective),
            flops=None,
            traffic=None,
            starter=False,
            candidates=candidates,
            read_trials=read_trials,
        )
