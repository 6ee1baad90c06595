"""Reads single cells as people and other tuners write them: units, numbers and outcomes."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache

from tuner.trial import Status

_UNITS = {
    r"ms|msecs?|mill?i-?sec(?:ond)?s?|millis": 1.0,
    r"[uµμ]s|[uµμ]secs?|micro-?sec(?:ond)?s?|micros": 1e-3,
    r"ns|nsecs?|nano-?sec(?:ond)?s?|nanos": 1e-6,
    r"s|secs?|seconds?": 1e3,
}
UNIT = "|".join(_UNITS)

_SPACERS = " '’\u00a0\u202f"
# Each decimal mark, with the thousands separator that goes with it.
_SEPARATORS = {".": ",", ",": "."}
# For each decimal mark, the numbers that can be written with it.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{other}{_SPACERS}]\d{{3}})+|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:e[+-]?\d+)?",
        re.I,
    )
    for mark, other in _SEPARATORS.items()
}
# A number that has only one reading.
_PLAIN = re.compile(r"\d+|0\.\d+|\d+\.(?:\d\d?|\d{4,})")
# After so many times that prove a decimal mark, the rest of the file is not searched.
_ENOUGH_PROOFS = 200
_WITH_UNIT = re.compile(rf"(.*[\d.])\s*({UNIT})", re.I)

_FAILURE = re.compile(
    r"fail|\berr|error|invalid|except|abort|skip|prun|cancel|constraint|exceed|out.of|\boom\b"
    r"|timed?[ _-]?out|wrong|incorrect|mismatch|differ|crash|segfault|segv|segmentation|\bnot\b"
    r"|^(?:bad|false|no|nok|compile|runtime|correctness|\w+config|cl_\w+|-\d+)$",
    re.I,
)
# A failure's cause is the first of these whose pattern fits its words.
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


# Units and numbers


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
        for mark, other in _SEPARATORS.items()
        if _NUMBERS[mark].fullmatch(cell)
    }


def is_number(cell: str) -> bool:
    return bool(readings(split_unit(cell)[0]))


def has_fraction(cell: str) -> bool:
    numbers = readings(split_unit(cell)[0]).values()
    return any(not float(number).is_integer() for number in numbers)


def _proven_marks(cells: Iterable[str]) -> set[str]:
    """The marks that the cells prove: 0,75 proves the comma, and 1,250 proves nothing."""
    return {mark for cell in cells if len(own := readings(cell)) == 1 for mark in own}


class NumberReader:
    """Reads the numbers of one table, which may have decimal commas and thousands separators."""

    def __init__(
        self,
        rows: Callable[[], Iterable[tuple[Sequence[str], Sequence[str]]]],
        usually_points: bool,
        notes: list[str],
    ) -> None:
        """`rows` yields each row's times and its other cells. It is called only in a doubt."""
        self._rows, self._usually_points, self._notes = rows, usually_points, notes
        self._has_noted = False

    def read(self, cell: str, is_time: bool) -> str | None:
        """Returns the number as Python writes it, or None for text."""
        if _PLAIN.fullmatch(cell):
            return cell
        by_mark = readings(cell)
        if len(set(by_mark.values())) > 1:
            return self._resolve(cell, by_mark)
        # In a file with decimal points, a parameter such as 16,16 is text.
        if not is_time and by_mark.keys() == {","} and self._marks == {"."}:
            return None
        return next(iter(by_mark.values()), None)

    def _resolve(self, cell: str, by_mark: dict[str, str]) -> str:
        """Lets the table's other numbers decide how to read a cell such as 1,250."""
        marks = self._marks
        if len(marks) > 1 or (not marks and "," in cell):
            raise CellError(
                f"{cell} may be a decimal or thousands. "
                "Save the numbers with a decimal point and no thousands separator"
            )
        number = by_mark[next(iter(marks), ".")]
        is_thousands, is_guess = "." not in number, not (marks or self._usually_points)
        if (is_thousands or is_guess) and not self._has_noted:
            self._notes.append(f"Numbers such as {cell} were read as {float(number):g}.")
            self._has_noted = True
        return number

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the times prove, or else the other cells. Two mean a doubt."""
        by_times: set[str] = set()
        by_others: set[str] = set()
        proofs, has_whole_times = 0, False
        for times, others in self._rows():
            has_whole_times |= any(time.isdecimal() and time != "0" for time in times)
            by_others |= _proven_marks(cell for cell in others if not cell.isdecimal())
            if marks := _proven_marks(times):
                by_times |= marks
                proofs += 1
            if proofs > _ENOUGH_PROOFS:
                break
        if by_times or by_others:
            return by_times or by_others
        # If each time has three decimals, a program wrote them so. But 1.250 may stand beside 980.
        return {".", ","} if has_whole_times and not self._usually_points else set()


# Successes and failures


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
