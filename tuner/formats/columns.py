"""Tells from a table's names and first rows what each column holds.

Of several times, `time_ms` or `time` counts. Next come repeats, a kernel's or a median time, and
then the `_QUALIFIERS` in their order. Compile and transfer times never count.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from tuner.formats import cells
from tuner.store.records import TIMES

# The columns that say which search a row belongs to, each with its field in `Header`.
HEAD = {
    "space": "space",
    "device": "device",
    "driver": "driver",
    "problem_size": "size",
    "dtype": "dtype",
    "objective": "objective",
}
# A table with all of these is cltune's own. Each of its other columns is a parameter or a metric.
OWN = (*HEAD, "status", *TIMES)
METRIC = "metric:"

_TIME_WORDS = {"time", "runtime", "duration", "elapsed", "latency", "timing"}
_OF_A_KERNEL = {"kernel", "run", "exec", "execution", "computation", "compute", "median"}
_REPEAT_WORDS = {"run", "trial", "rep", "repeat", "repetition", "sample", "iteration"}
# Other words in the name of a time, the most telling first.
_QUALIFIERS = (
    {"mean", "avg", "average"},
    {"gpu", "device", "per", "call"},
    {"total", "wall", "real", "clock"},
    {"min", "minimum", "best"},
)
_OVERHEAD = re.compile(
    r"compil|build|jit|verif|validat|benchmark|framework|strategy|search|overhead|setup|init"
    r"|load|transfer|copy|max|worst|std|sd$|dev$|deviation|sigma|var$|variance|err|timeout"
)
_MEASURED = re.compile(
    r".*_time|times|timestamp|date|unnamed:_\d+|remarks?|comments?|notes?|#|id|index|row|rank"
    r"|.*(?:/s|_per_s(?:ec(?:ond)?)?)[)\]]?|.*[(\[](?:[mk]?[jw]|%|[mg]hz|°?c)[)\]]"
    r"|(?:.*_)?(?:[gt]?flops|gbps|energy|power|temperature|throughput|bandwidth|speed_?up"
    r"|std|stdd?ev)(?:_[mk]?[jw])?"
)
# KTT writes its parameters between the sizes of the grid and these.
_KTT_MEASURED = re.compile(
    r".*(?:__|\.|utilization|occupancy|efficiency|throughput|transactions).*|(?:inst|flop)_.*"
    r"|maximum_work-group_size|.*_memory_size|registers_count"
)
_KTT_GRID = re.compile(r"(?:global|local)_size(?:_\d+)?|threads")
_KERNEL_TUNER_TIMES = {"compile_time", "benchmark_time", "verification_time"}
_SINCE_1970 = re.compile(r"[12]\d{9}(?:\d{3})?(?:\.\d*)?")
_REPEAT = re.compile(rf"(?:{'|'.join(_REPEAT_WORDS)})(?:_?(?:id|no\.?|number|#))?")
_FLAG = re.compile(r"(?:is_)?(?:valid|correct(?:ness)?|verified|passed|success|ok)")
_ERROR = re.compile(r"__error__|errors?|failed|error_(?:message|code)|(?:exit|return)_?code")
_STATUS_NAMES = ("state", "result", "outcome", "invalidity", "validity", "verification")

# How a column says that a config worked: a status by a word, a flag by true, an error by nothing.
StatusKind = Literal["status", "flag", "error"]


class TimeName(NamedTuple):
    # Of several columns of times, that of the lowest rank counts. None is for an overhead.
    rank: int | None
    unit: str
    # False if only its unit suggests a time, as in `sleep_ns`. That may be a parameter.
    is_sure: bool = True


# The ranks. A name with one of the `_QUALIFIERS` has a rank from _QUALIFIED up.
_TIME_MS, _TIME, _REPEATS, _OF_THE_KERNEL, _QUALIFIED = range(5)
_UNKNOWN = _QUALIFIED + len(_QUALIFIERS)
_ONLY_A_UNIT = _UNKNOWN + 1


class _NameParts(NamedTuple):
    """`Run1 (ms)` has the words ["run"], the unit "ms", and a number."""

    words: list[str]
    unit: str
    is_numbered: bool

    @classmethod
    def of(cls, name: str) -> Self:
        spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
        parts = re.findall(r"[^\W\d_]+|\d+", spaced)
        unit = next((part for part in reversed(parts) if re.fullmatch(cells.UNIT, part)), "")
        words = [part for part in parts if part not in (unit, "in") and not part.isdecimal()]
        return cls(words, unit, any(part.isdecimal() for part in parts))

    @property
    def says_time(self) -> bool:
        return not _TIME_WORDS.isdisjoint(self.words)

    @property
    def other_words(self) -> set[str]:
        return set(self.words) - _TIME_WORDS - _OF_A_KERNEL

    @property
    def has_only_known_words(self) -> bool:
        return bool(self.words) and self.other_words <= set().union(*_QUALIFIERS)

    @property
    def is_repeat(self) -> bool:
        if not (self.is_numbered and self.words) or "kernel" in self.words:
            return False
        is_timed = bool(self.unit) or self.says_time or "run" in self.words
        return is_timed and self.other_words <= {*_REPEAT_WORDS, "t", "iter"}


@lru_cache(1024)
def time_name(name: str) -> TimeName | None:
    """Reads a name such as `time`, `Run1 (ms)` or `TotalDuration`. None if it names no time."""
    parts = _NameParts.of(name)
    if not _may_be_a_time(name, parts):
        return None
    has_brackets = bool(re.search(r"\s\(|\[", name))
    is_sure = parts.says_time or parts.is_repeat or parts.has_only_known_words or has_brackets
    # tile_s is not in seconds.
    if parts.unit == "s" and not is_sure:
        return None
    if any(map(_OVERHEAD.search, parts.other_words)):
        return TimeName(None, parts.unit)
    return TimeName(_rank(name, parts), parts.unit, is_sure)


def _may_be_a_time(name: str, parts: _NameParts) -> bool:
    is_rate = re.search(r"(?:/|per[ _])s", name, re.I) and not parts.says_time
    has_other_unit = "(" in name and not parts.unit
    if is_rate or has_other_unit or cells.is_number(name):
        return False
    if parts.unit or parts.is_repeat:
        return True
    return parts.says_time and (parts.has_only_known_words or parts.words[-1] in _TIME_WORDS)


def _rank(name: str, parts: _NameParts) -> int:
    if parts.words == ["time"] and not parts.is_numbered:
        return _TIME_MS if name.lower() == "time_ms" else _TIME
    if parts.is_repeat:
        return _REPEATS
    if not parts.words:
        return _ONLY_A_UNIT
    if parts.is_numbered or not parts.has_only_known_words:
        return _UNKNOWN
    ranked = enumerate(_QUALIFIERS, _QUALIFIED)
    return max((rank for rank, own in ranked if parts.other_words & own), default=_OF_THE_KERNEL)


def is_header(names: Sequence[str]) -> bool:
    times = [time_name(name) for name in names]
    return sum(map(bool, names)) > 1 and any(time and time.rank is not None for time in times)


def plain(name: str) -> str:
    return "_".join(name.lower().split())


class Columns:
    """Each attribute gives columns by their positions."""

    def __init__(self, header: Sequence[str], sample: Sequence[Sequence[str]]) -> None:
        self._header, self._sample = header, sample
        self._positions = at = {plain(name): column for column, name in enumerate(header) if name}
        if len(at) < sum(map(bool, header)):
            raise ValueError("two columns have one name. Give each its own name")
        self.is_own = at.keys() >= {*OWN}
        self.is_ktt = "kernel_name" in at and any(map(_KTT_GRID.fullmatch, at))
        self.is_kernel_tuner = at.keys() >= _KERNEL_TUNER_TIMES
        # The columns of times, each with its unit. There are several if they are repeats.
        self.times = self._times()
        self.phases = [at[name] for name in TIMES[1:]] if at.keys() >= {*TIMES} else []
        # The columns that name a row's search, by their fields in `Header`.
        self.head = {field: at[name] for name, field in self._head_names().items() if name in at}
        self.statuses: dict[int, StatusKind] = {}
        self.unit: int | None = None
        # Whether a column numbers the repeats, which then have a row each.
        self.has_repeat_numbers = False
        self.parameters: list[int] = []
        self.ignored: list[str] = []
        taken = {*self.times, *self.phases, *self.head.values()}
        self._classify({name: column for name, column in at.items() if column not in taken})

    def cells(self, column: int) -> list[str]:
        """The column's values in the first rows."""
        filled = (row[column] for row in self._sample if column < len(row))
        return [cell for cell in filled if not cells.is_nothing(cell)]

    def _head_names(self) -> dict[str, str]:
        if self.is_own:
            return HEAD
        aliases = {"device_name": "device"}
        if self.is_ktt:
            aliases["kernel_name"] = "space"
        return aliases | HEAD

    def _times(self) -> dict[int, str]:
        found = {column: time_name(self._header[column]) for column in self._positions.values()}
        ranks = {at: time.rank for at, time in found.items() if time and time.rank is not None}
        # A column "time" may hold the time of day, and "runtime" the name of a driver.
        ranks = {at: rank for at, rank in ranks.items() if not self._is_no_duration(at)} or ranks
        if not ranks:
            raise ValueError("it has no times beside its parameters. Name their column time_ms")
        best = min(ranks.values())
        chosen = {at: time.unit for at, time in found.items() if time and ranks.get(at) == best}
        if len(chosen) > 1 and best != _REPEATS:
            names = ", ".join(plain(self._header[column]) for column in chosen)
            raise ValueError(
                f"several columns hold times: {names}. Rename the right one to time_ms"
            )
        return chosen

    def _is_no_duration(self, column: int) -> bool:
        own, time = self.cells(column), time_name(self._header[column])
        if not own or (time and time.unit):
            return False
        is_text = not any(cells.is_number(cell) or cells.cause_in(cell) for cell in own)
        return is_text or all(map(_SINCE_1970.fullmatch, own))

    def _classify(self, others: dict[str, int]) -> None:
        end = self._end_of_parameters(others)
        for name, column in others.items():
            if kind := self._status_kind(name, column):
                self.statuses[column] = kind
            elif name.startswith(METRIC):
                self.ignored.append(name)
            elif self.is_own:
                self.parameters.append(column)
            elif name in ("unit", "units", "time_unit") and self._holds_units(column):
                self.unit = column
            elif _REPEAT.fullmatch(name):
                self.has_repeat_numbers = True
            elif column >= end or self._is_measured(name, column):
                self.ignored.append(name)
            else:
                self.parameters.append(column)

    def _end_of_parameters(self, others: dict[str, int]) -> int:
        """KTT and Kernel Tuner write their parameters first. What follows can have any name."""
        if self.is_ktt:
            later = [column for name, column in others.items() if _KTT_MEASURED.fullmatch(name)]
        elif self.is_kernel_tuner and not self._has_sorted_keys():
            later = [others[name] for name in _KERNEL_TUNER_TIMES & others.keys()]
        else:
            later = []
        first = min(later, default=len(self._header))
        has_parameters = any(c < first and not self._is_measured(n, c) for n, c in others.items())
        return first if has_parameters else len(self._header)

    def _has_sorted_keys(self) -> bool:
        first = next(iter(self._sample), ())
        names = [name for name, cell in zip(self._header, first, strict=False) if cell]
        return names == sorted(names)

    def _holds_units(self, column: int) -> bool:
        return all(re.fullmatch(cells.UNIT, cell, re.I) for cell in self.cells(column))

    def _status_kind(self, name: str, column: int) -> StatusKind | None:
        if name == "status":
            return "status"
        if self.is_own:
            return None
        own = self.cells(column)
        if _ERROR.fullmatch(name):
            # With fractions, it is the size of a rounding error.
            return None if any(map(cells.has_fraction, own)) else "error"
        worded = [cell for cell in own if cells.is_success(cell) or cells.cause_in(cell)]
        if _FLAG.fullmatch(name) and all(c in worded or c in ("0", "1", "0.0", "1.0") for c in own):
            return "flag"
        return "status" if name in _STATUS_NAMES and worded else None

    def _is_measured(self, name: str, column: int) -> bool:
        time, has_fractions = time_name(self._header[column]), self._has_fractions(column)
        if time and (time.is_sure or has_fractions):
            return not (name == "runtime" and self._is_no_duration(column))
        if _MEASURED.fullmatch(name) or (self.is_ktt and _KTT_GRID.fullmatch(name)):
            return True
        # Kernel Tuner computes a user's metrics only for the configs that worked.
        if self.is_kernel_tuner:
            failed_rows = self._empty_rows(min(self.times))
            if failed_rows and self._empty_rows(column) == failed_rows:
                return True
        if not (has_fractions and self._is_noisy(column)):
            return False
        # Where the parameters come before the times, fractions after them are further results.
        follows_times = min(self.parameters, default=column) < min(self.times) < column
        return follows_times or self.is_kernel_tuner or bool(_ERROR.fullmatch(name))

    def _empty_rows(self, column: int) -> set[int]:
        return {at for at, row in enumerate(self._sample) if column >= len(row) or not row[column]}

    def _has_fractions(self, column: int) -> bool:
        return any(map(cells.has_fraction, self.cells(column)))

    def _is_noisy(self, column: int) -> bool:
        """A parameter repeats a few short values, such as 0.5 and 0.25. A measurement does not."""
        own = self.cells(column)
        return 2 * len(set(own)) > len(own) and any(len(cell) > len("0.25") for cell in own)
