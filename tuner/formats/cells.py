"""Reads single cells as people and other tuners write them: units, numbers and outcomes."""

import re
from collections.abc import Iterable
from functools import lru_cache

from tuner.trial import Status

_UNITS = {
    r"ms|msecs?|mill?i-?sec(?:ond)?s?|millis": 1.0,
    r"[uµμ]s|[uµμ]secs?|micro-?sec(?:ond)?s?|micros": 1e-3,
    r"ns|nsecs?|nano-?sec(?:ond)?s?|nanos": 1e-6,
    r"s|secs?|seconds?": 1e3,
}
UNIT = "|".join(_UNITS)

_SPACERS = " '’\u00a0\u202f"
# For each decimal mark, the numbers that can be written with it.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{other}{_SPACERS}]\d{{3}})+|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:e[+-]?\d+)?",
        re.I,
    )
    for mark, other in (".,", ",.")
}
_WITH_UNIT = re.compile(rf"(.*[\d.])\s*({UNIT})", re.I)

_FAILURE = re.compile(
    r"fail|\berr|error|invalid|except|abort|skip|prun|cancel|constraint|exceed|out.of|\boom\b"
    r"|timed?[ _-]?out|wrong|incorrect|mismatch|differ|crash|segfault|segv|segmentation|\bnot\b"
    r"|^(?:bad|false|no|nok|compile|runtime|correctness|\w+config|cl_\w+|-\d+)$",
    re.I,
)
# The first that fits a failure's words is its cause.
_CAUSES: dict[Status, str] = {
    "timeout": r"timed?[ _-]?out",
    "compile_error": r"compil|build",
    "wrong": r"wrong|incorrect|mismatch|differ|correct|\bvalidation|verif",
    "crash": r"crash|segfault|segv|segmentation",
    "launch_error": r"run_?time|launch|computationfailed|devicelimits|out.of.resources|work.group",
}
_SUCCESS = re.compile(
    r"\b(?:ok(?:ay)?|success(?:ful)?|succeeded|correct|valid(?:ated)?|verified|pass(?:ed)?|done"
    r"|completed?|finished|good|true|yes|match)\b",
    re.I,
)
_NO_ERROR = re.compile(r"cl_success|no[ _]errors?", re.I)
_NOTHING = re.compile(r"|nan|\+?inf(?:inity)?|n/?a|#n/a|#\w+(?:/0)?[!?]|null|none|[-–—]+", re.I)


class CellError(ValueError):
    """A cell cannot be read. The reader of its row adds the line."""


@lru_cache
def in_ms(unit: str) -> float:
    for spellings, ms in _UNITS.items():
        if re.fullmatch(spellings, unit.strip(), re.I):
            return ms
    raise ValueError(f"{unit!r} is no unit of time. Use s, ms, us or ns")


def split_unit(cell: str) -> tuple[str, str]:
    """Splits "3.85 ms". The unit is empty if the cell has none."""
    found = _WITH_UNIT.fullmatch(cell) if cell[-1:].isalpha() else None
    return (found[1], found[2]) if found else (cell, "")


def readings(cell: str) -> dict[str, str]:
    """For each decimal mark under which the cell is a number, that number as Python writes it."""
    return {
        mark: re.sub(f"[{other}{_SPACERS}]", "", cell).replace(mark, ".")
        for mark, other in (".,", ",.")
        if _NUMBERS[mark].fullmatch(cell)
    }


def is_number(cell: str) -> bool:
    return bool(readings(split_unit(cell)[0]))


def has_fraction(cell: str) -> bool:
    numbers = readings(split_unit(cell)[0]).values()
    return any(not float(number).is_integer() for number in numbers)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that the cells prove: 0,75 proves the comma, and 1,250 proves nothing."""
    return {mark for cell in cells if len(own := readings(cell)) == 1 for mark in own}


def is_nothing(cell: str) -> bool:
    """Whether the cell is empty, or says in some program's way that it has no value."""
    return bool(_NOTHING.fullmatch(cell))


def is_success(text: str) -> bool:
    return bool(_NO_ERROR.fullmatch(text) or (_SUCCESS.search(text) and not cause_in(text)))


@lru_cache(1024)
def cause_in(text: str) -> Status | None:
    """The failure that the text names: "failed" if it gives no cause, and None if it is none."""
    if not _FAILURE.search(text) or _NO_ERROR.fullmatch(text):
        return None
    causes = (status for status, words in _CAUSES.items() if re.search(words, text, re.I))
    return next(causes, "failed")
