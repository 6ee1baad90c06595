"""Reads and writes CSV tables: a row for each config, with its parameters and a time."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import TextIO, get_args

from tuner.errors import RequestError
from tuner.formats.table import NO_TIME, Header, Outcome, ResultTable, failed, in_ms, timed, value
from tuner.store.records import TIMES, StoredSearch
from tuner.trial import Status, Trial, Value

NAME = "CSV table"

_LONGEST_LINE = 2**20
_TITLE_LINES = 100
_TIME = re.compile(
    r"(?:(?:kernel|run|exec|execution|mean|median)[ _]?)?(?:time|duration)"
    r"(?:[ _/(\[]+(?:in[ _])?(?P<unit>[mnuµμ]?s|\w*sec(?:ond)?s?)[)\]]?)?"
)
# The columns that say which search a row belongs to, each with its field in `Header`.
_HEAD = {
    "space": "space",
    "device": "device",
    "driver": "driver",
    "problem_size": "size",
    "dtype": "dtype",
    "objective": "objective",
}
_OWN = (*_HEAD, "status", *TIMES)
# Columns with these names hold measurements or remarks. They are not parameters.
_MEASURED = re.compile(
    r".*_time|times|timestamp|__error__|.*/s\)?|[gt]?flops|unnamed:_\d+|remarks?|comments?|notes?"
)
_NO_TIME = {"", "nan", "inf", "na", "n/a", "#n/a", "null", "none", "-"}
_FAILURE = re.compile(r"\w+Config|fail(?:ed|ure)?|error|invalid", re.I)
_STATUSES: dict[str, Status] = {status: status for status in get_args(Status)}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(?:e[+-]?\d+)?", re.I)
# A number such as 1,250 could have a thousands separator or three decimal places.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


class CsvReader:
    def __init__(self, opened: Callable[[], AbstractContextManager[TextIO]]) -> None:
        self._opened, self._line = opened, 0
        self._delimiter = ","
        self._parameter = lru_cache(4096)(self._value)

    def searches(self, notes: list[str]) -> list[StoredSearch]:
        records = self._records()
        header = next(records)
        columns = _Columns(header, notes)
        tables: dict[tuple[str, ...], ResultTable] = {}
        for cells in records:
            if cells == header:
                continue
            if len(cells) < columns.least or any(cells[len(header) :]):
                raise self._wrong(f"{len(cells)} cells under {len(header)} names")
            cells += [""] * (len(header) - len(cells))
            texts = [cells[column] for column in columns.parameters]
            if "" in texts:
                name = columns.names[texts.index("")]
                raise self._wrong(f"{name} is empty. Fill it in or drop the row")
            head = tuple([cells[column] for column in columns.head.values()])
            table = tables.get(head) or tables.setdefault(head, ResultTable(columns.names))
            table.add_row(tuple(map(self._parameter, texts)), self._outcome(cells, columns))
        return [
            table.search(Header(**dict(zip(columns.head, map(_unguarded, head), strict=True))))
            for head, table in tables.items()
        ] or [ResultTable().search(Header())]

    def _wrong(self, cause: str) -> ValueError:
        return ValueError(f"line {self._line}: {cause}")

    def _records(self) -> Iterator[list[str]]:
        """Yields the header, and then the rows that are not empty."""
        with self._opened() as stream:
            lines = iter(partial(stream.readline, _LONGEST_LINE), "")
            # Spreadsheets put titles above the header.
            for top, line in enumerate(islice(lines, _TITLE_LINES)):  # noqa: B007
                self._delimiter = max(",;\t", key=line.count)
                names = [name.strip(' "\n').lower() for name in line.split(self._delimiter)]
                if sum(map(bool, names)) > 1 and any(map(_TIME.fullmatch, names)):
                    break
            else:
                raise ValueError(
                    "it is no format that cltune knows, or a table with no column of times "
                    "beside its parameters. Name that column time_ms"
                )
            reader = csv.reader(
                chain([line], lines), delimiter=self._delimiter, skipinitialspace=True
            )
            try:
                for cells in reader:
                    self._line = top + reader.line_num
                    if any(stripped := [cell.strip() for cell in cells]):
                        yield stripped
            except csv.Error as error:
                raise self._wrong(f"{error}. Save it as CSV") from None

    @cached_property
    def _decimal_commas(self) -> bool:
        cells = chain.from_iterable(CsvReader(self._opened)._records())
        return any(
            "," in c and _DECIMAL_COMMA.fullmatch(c) and not _AMBIGUOUS.fullmatch(c) for c in cells
        )

    def _value(self, cell: str) -> Value:
        doubtful = ("," in cell or self._delimiter != ",") and _AMBIGUOUS.fullmatch(cell)
        if doubtful and ("," in cell) != self._decimal_commas:
            raise self._wrong(
                f"{cell} may be a decimal or thousands. "
                "Save the numbers with a decimal point and no thousands separator"
            )
        decimal = "," in cell and _DECIMAL_COMMA.fullmatch(cell)
        return value(cell.replace(",", ".") if decimal else _unguarded(cell))

    def _number(self, cell: str) -> float:
        number = self._value(cell)
        if isinstance(number, str | bool) or number < 0:
            raise self._wrong(
                f"{cell!r} is not a time. Give a plain number, or nothing for a failure"
            )
        return float(number)

    def _outcome(self, cells: Sequence[str], columns: "_Columns") -> Outcome:
        time, word = (
            cells[columns.time],
            cells[columns.status].lower() if columns.status >= 0 else "",
        )
        status = _STATUSES.get(word or "ok")
        if status is None:
            if word not in ("correct", "success", "valid", "passed"):
                return failed(word)
        elif status not in ("ok", "slow"):
            return Outcome(status)
        if time.lower() in _NO_TIME:
            return NO_TIME
        if not time[0].isdigit() and _FAILURE.fullmatch(time):
            return failed(time)
        outcome = timed(self._number(time) * columns.scale)
        if outcome.time_ms and columns.phases:
            phases = [self._number(cells[column]) for column in columns.phases]
            return Outcome(status or "ok", "", outcome.time_ms, *phases) if phases[1] else outcome
        return outcome


class _Columns:
    def __init__(self, header: Sequence[str], notes: list[str]) -> None:
        at = {_plain(name): column for column, name in enumerate(header) if name}
        if len(at) < sum(map(bool, header)):
            raise ValueError("two columns have one name. Give each its own name")
        times = {name: found for name in at if (found := _TIME.fullmatch(name))}
        plain = [name for name in times if name.startswith("time")] or list(times)
        if len(plain) != 1 and "time_ms" not in plain:
            raise ValueError(
                f"several columns hold times: {', '.join(plain)}. Rename the right one to time_ms"
            )
        time = "time_ms" if "time_ms" in plain else plain[0]
        if not times[time]["unit"]:
            notes.append(f"The column {time} states no unit, so it was taken for milliseconds.")
        self.time, self.scale = at[time], in_ms(times[time]["unit"] or "ms")
        self.status = at.get("status", -1)
        self.phases = [at[name] for name in TIMES[1:]] if at.keys() >= {*TIMES} else []
        self.head = {field: at[name] for name, field in _HEAD.items() if name in at}
        others = [name for name in at if name != time and name not in _OWN]
        if measured := [name for name in others if name in times or _MEASURED.fullmatch(name)]:
            notes.append(f"These columns were not taken for parameters: {', '.join(measured)}.")
        self.parameters = [at[name] for name in others if name not in measured]
        # Names keep their letter case only in tables that cltune wrote.
        spelling = str if at.keys() >= {*_OWN} else _plain
        self.names = tuple(spelling(_unguarded(header[column])) for column in self.parameters)
        notes.append(f"Its parameters are {', '.join(self.names)}.")
        # Some programs leave out the empty cells at the end of a failed config's row.
        self.least = max([self.time - 1, *self.parameters]) + 1


def _plain(name: str) -> str:
    return "_".join(name.lower().split())


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def render(head: Header, names: Sequence[str], trials: Iterable[Trial]) -> str:
    if taken := [name for name in names if name.lower() in _OWN]:
        raise RequestError(f"A table has its own column {taken[0]}. Use the format t4 instead.")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    whose = [getattr(head, field) for field in _HEAD.values()]
    rows = (
        [*whose, *map(trial.config.get, names), trial.status, *(getattr(trial, t) for t in TIMES)]
        for trial in trials
    )
    writer.writerow(map(_guarded, [*_HEAD, *names, "status", *TIMES]))
    writer.writerows(map(_guarded, row) for row in rows)
    return text.getvalue()
