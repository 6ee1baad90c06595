"""Reads a column that says whether each config worked, in its author's own words or codes."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import get_args

from tuner.formats import cells
from tuner.formats.cells import CellError
from tuner.formats.columns import Verdict
from tuner.formats.table import Outcome, failed
from tuner.trial import Status

_FAILURES: dict[str, Status] = {x: x for x in get_args(Status) if x not in ("ok", "slow")}
_ERROR_CODE = re.compile(r"-\d+|[2-9]|\d\d+")


def _word(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).lower().removesuffix(".0").rstrip(".!")


def _is_success(word: str) -> bool:
    return word == "slow" or cells.is_success(word) or cells.is_nothing(word)


class VerdictColumn:
    def __init__(
        self,
        name: str,
        kind: Verdict,
        rows: Callable[[], Iterable[tuple[str, bool]]],
        notes: list[str],
    ) -> None:
        """`rows` yields each row's cell and whether it has a time. It is called only in a doubt."""
        self._name, self._kind, self._rows, self._notes = name, kind, rows, notes
        self.failure = lru_cache(4096)(self._failure)

    def _failure(self, cell: str) -> Outcome | None:
        word = _word(cell)
        if self._kind == "error":
            is_fine = word in ("0", "false", "no") or (_is_success(word) and word != "true")
            return None if is_fine else failed(f"{self._name}: {cell}", cause=cell)
        if _is_success(word):
            return None
        if self._kind == "flag":
            is_check = re.search("correct|verif", self._name, re.I)
            cause = "wrong" if is_check else ""
            return None if word == "1" else failed(f"{self._name}: {cell}", cause)
        if word in _FAILURES:
            return Outcome(_FAILURES[word])
        return failed(cell) if cells.cause_in(word) or word != self._other_success else None

    @cached_property
    def _other_success(self) -> str | None:
        """Of the statuses that cltune does not know, the one that means success."""
        has_times: dict[str, bool] = {}
        for cell, has_time in self._rows():
            has_times[_word(cell)] = has_times.get(_word(cell), False) or has_time
        timed = [word for word, has_time in has_times.items() if has_time]
        unknown = [word for word in timed if not (_is_success(word) or cells.cause_in(word))]
        # Among error codes, 0 is the success. Beside 1 alone, it may also mean false.
        if "0" in unknown and ("1" not in has_times or any(map(_ERROR_CODE.fullmatch, has_times))):
            success = "0"
        elif any(map(_is_success, timed)):
            success = None
        elif len(unknown) > 1:
            raise CellError(
                f"rows with the {self._name} {unknown[0]!r} and with {unknown[1]!r} have times, "
                "and either may be the success. Write ok or failed"
            )
        else:
            success = next(iter(unknown), None)
        if success:
            self._notes.append(f"The {self._name} {success} was taken for a success.")
        if others := [word for word in unknown if word != success]:
            self._notes.append(f"The {self._name} {', '.join(others[:5])} was taken for a failure.")
        return success
