"""Turns the rows of a CSV table or of a JSON list into searches: a row for each config."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import get_args

from tuner.formats import cells
from tuner.formats.cells import CellError, NumberReader
from tuner.formats.columns import Columns, StatusKind, plain
from tuner.formats.table import (
    NO_TIME,
    Header,
    ResultTable,
    RowResult,
    failed,
    repeated,
    timed,
    value,
)
from tuner.store.records import StoredSearch
from tuner.store.results_file import MAX_SEARCHES, require_at_most
from tuner.text import abridged
from tuner.trial import Status, Value

# Each row's cells, with the row's number in the file.
NumberedRows = Iterator[tuple[int, list[str]]]

# So many rows show what a column holds.
_SAMPLE_ROWS = 200
_FAILURES: dict[str, Status] = {x: x for x in get_args(Status) if x not in ("ok", "slow")}
_ERROR_CODE = re.compile(r"-\d+|[2-9]|\d\d+")


class RowReader:
    """Reads a table that a program wrote, in which each row is a config.

    `csv_table.py` extends it for tables that people may have edited.
    """

    # What an error message calls a row.
    _ROW = "entry"

    def __init__(
        self,
        rows: Callable[[], NumberedRows],
        head: Header,
        unit: str,
        notes: list[str],
        usually_points: bool = True,
    ) -> None:
        """`rows` yields the header first. The file states `head` and `unit` outside its rows."""
        self._rows, self._head, self._notes = rows, head, notes
        self._header, *sample = (row for _, row in islice(rows(), _SAMPLE_ROWS))
        self._columns = Columns(self._header, [row for row in sample if row != self._header])
        self._units = {at: own or unit for at, own in self._columns.times.items()}
        # The units of the cells in a column that states none. "" is for a bare number.
        self._cell_units: set[str] = set()
        self._numbers = NumberReader(self._times_and_others, usually_points, notes)
        self._statuses = {
            at: _StatusColumn(self._header[at], kind, partial(self._statuses_and_times, at), notes)
            for at, kind in self._columns.statuses.items()
        }
        self._names = tuple(self._name(self._header[at]) for at in self._columns.parameters)
        self._cached_value = lru_cache(4096)(self._value)

    def searches(self) -> list[StoredSearch]:
        tables = self._tables()
        self._require_one_unit()
        self._notes += self._how_it_was_read()
        searches = []
        for head, table in tables.items():
            if self._columns.has_repeat_numbers:
                table.merge_repeats()
            stated = dict(zip(self._columns.head, map(self._text, head), strict=False))
            searches.append(table.search(replace(self._head, **stated)))
        return searches

    def _tables(self) -> dict[tuple[str, ...], ResultTable]:
        """Makes a table for each search that the rows name. Without rows, it makes an empty one."""
        tables: dict[tuple[str, ...], ResultTable] = {}
        for number, row in self._config_rows():
            head = tuple([row[column] for column in self._columns.head.values()])
            if head not in tables:
                tables[head] = ResultTable(self._names)
                require_at_most(MAX_SEARCHES, len(tables), "searches")
            try:
                values = self._values([row[column] for column in self._columns.parameters])
                tables[head].add_row(values, self._result(row))
            except CellError as error:
                raise ValueError(f"{self._ROW} {number}: {error}") from None
        return tables or {(): ResultTable()}

    def _require_one_unit(self) -> None:
        others = [unit for unit in self._cell_units if unit and cells.in_ms(unit) != 1]
        if others and "" in self._cell_units:
            raise ValueError(
                f"some times are in {others[0]}, and some state no unit. "
                "Put their unit in the column's name, as in time_us"
            )

    def _how_it_was_read(self) -> Iterator[str]:
        columns = self._columns
        times = ", ".join(plain(self._header[column]) for column in columns.times)
        if "" in self._cell_units and not (columns.is_kernel_tuner and times == "time"):
            yield f"The column {times} states no unit, so it was taken for milliseconds."
        if columns.ignored:
            yield f"These columns were not taken for parameters: {abridged(columns.ignored)}."
        yield f"Its parameters are {', '.join(self._names)}."
        if len(columns.times) > 1 or columns.has_repeat_numbers:
            yield f"A config's time is the median of its repeats in {times}."
        elif not times.startswith("time"):
            yield f"Its times are those of {times}."

    # What a CSV table does differently

    def _config_rows(self) -> NumberedRows:
        """Yields the rows that hold configs, with the header's width and order."""
        for number, row in islice(self._rows(), 1, None):
            yield number, self._padded(row)

    def _text(self, cell: str) -> str:
        return cell

    def _name(self, cell: str) -> str:
        return cell

    def _value(self, cell: str) -> Value:
        return value(cell)

    def _values(self, parameters: Sequence[str]) -> tuple[Value, ...]:
        return tuple(map(self._cached_value, parameters))

    # One row

    def _padded(self, row: list[str]) -> list[str]:
        return row + [""] * (len(self._header) - len(row))

    def _result(self, row: Sequence[str]) -> RowResult:
        columns = self._columns
        for column, status in self._statuses.items():
            if failure := status.failure(row[column]):
                return failure
        unit = "" if columns.unit is None else row[columns.unit]
        outcome = repeated([self._time(row[at], unit or own) for at, own in self._units.items()])
        if outcome.time_ms and columns.phases:
            up, kernel, down = (self._time(row[at], "ms").time_ms or 0.0 for at in columns.phases)
            is_slow = any(row[column].lower() == "slow" for column in self._statuses)
            if kernel:
                return RowResult("slow" if is_slow else "ok", "", outcome.time_ms, up, kernel, down)
        return outcome

    def _time(self, cell: str, unit: str) -> RowResult:
        text, own_unit = cells.split_unit(cell)
        if (number := self._numbers.read(text, is_time=True)) and not number.startswith("-"):
            if not unit:
                self._cell_units.add(own_unit)
            return timed(float(number) * cells.in_ms(own_unit or unit or "ms"))
        if cells.is_nothing(cell):
            return NO_TIME
        if number or not cells.cause_in(cell):
            raise CellError(f"{cell!r} is not a time. Give a number, or nothing for a failure")
        return failed(cell)

    # All rows, for a doubt about one cell

    def _times_and_others(self) -> Iterator[tuple[list[str], list[str]]]:
        others = {*range(len(self._header))} - {*self._columns.head.values(), *self._units}
        for _, row in self._config_rows():
            yield [cells.split_unit(row[at])[0] for at in self._units], [row[at] for at in others]

    def _statuses_and_times(self, column: int) -> Iterator[tuple[str, bool]]:
        for _, row in self._config_rows():
            times = (cells.readings(cells.split_unit(row[at])[0]) for at in self._units)
            yield row[column], any(timed(float(x)).time_ms for own in times for x in own.values())


class _StatusColumn:
    """Reads a column that says whether each config worked, in its author's own words or codes."""

    def __init__(
        self,
        name: str,
        kind: StatusKind,
        rows: Callable[[], Iterable[tuple[str, bool]]],
        notes: list[str],
    ) -> None:
        """`rows` yields each row's cell and whether it has a time. It is called only in a doubt."""
        self._name, self._kind, self._rows, self._notes = name, kind, rows, notes
        self.failure = lru_cache(4096)(self._failure)

    def _failure(self, cell: str) -> RowResult | None:
        word = _word(cell)
        if self._kind == "error":
            is_fine = word in ("0", "false", "no") or (_is_success(word) and word != "true")
            return None if is_fine else failed(f"{self._name}: {cell}", cause=cell)
        if _is_success(word):
            return None
        if self._kind == "flag":
            cause = "wrong" if re.search("correct|verif", self._name, re.I) else ""
            return None if word == "1" else failed(f"{self._name}: {cell}", cause)
        if word in _FAILURES:
            return RowResult(_FAILURES[word])
        return failed(cell) if cells.cause_in(word) or word != self._other_success else None

    @cached_property
    def _other_success(self) -> str | None:
        """Of the statuses that cltune does not know, the one that means success."""
        has_times: dict[str, bool] = {}
        for cell, has_time in self._rows():
            has_times[_word(cell)] = has_times.get(_word(cell), False) or has_time
        with_times = [word for word, has_time in has_times.items() if has_time]
        unknown = [word for word in with_times if not (_is_success(word) or cells.cause_in(word))]
        # Among error codes, 0 is the success. Beside 1 alone, it may also mean false.
        if "0" in unknown and ("1" not in has_times or any(map(_ERROR_CODE.fullmatch, has_times))):
            success = "0"
        elif any(map(_is_success, with_times)):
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


def _word(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).lower().removesuffix(".0").rstrip(".!")


def _is_success(word: str) -> bool:
    return word == "slow" or cells.is_success(word) or cells.is_nothing(word)
