"""Turns the rows of a CSV table or of a JSON list into searches: a row for each config."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import islice

from tuner.formats import cells
from tuner.formats.cells import CellError
from tuner.formats.columns import Columns, plain
from tuner.formats.numbers import Numbers
from tuner.formats.table import (
    NO_TIME,
    Header,
    Outcome,
    ResultTable,
    failed,
    repeated,
    timed,
    value,
)
from tuner.formats.verdicts import VerdictColumn
from tuner.store.records import StoredSearch
from tuner.store.results_file import MAX_SEARCHES, require_at_most
from tuner.text import abridged, counted, printable
from tuner.trial import Value

# So many rows show what a column holds.
_SAMPLE_ROWS = 200
# A spreadsheet runs a cell that starts like this, or a reader takes it for a comment.
_SPECIAL = re.compile(r"'*[=+\-@\t\r#%/]")
_TOTAL = re.compile(r"(?:(?:grand|sub) ?)?totals?\b.*|average:?", re.I)
# These can also be values of a parameter.
_STATISTIC = re.compile(
    r"(?:sum(?:me)?|avg|mean|median|(?:min|max)(?:imum)?|best|worst|fastest|count|std\w*)\b.*", re.I
)
_UNIT = re.compile(rf"[(\[]?({cells.UNIT})[)\]]?", re.I)


@dataclass(frozen=True)
class Rows:
    # Yields the header and then the rows, each with its number in the file.
    read: Callable[[], Iterator[tuple[int, list[str]]]]
    # None for JSON, which has no remarks among its rows, and no doubt in its numbers.
    delimiter: str | None
    # What the file states outside of its rows.
    head: Header
    unit: str


def guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _SPECIAL.match(cell) else cell


def _unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _SPECIAL.match(cell) else cell


@lru_cache(4096)
def _is_summary(cell: str) -> bool:
    return bool(_TOTAL.fullmatch(cell) or _STATISTIC.fullmatch(cell))


class RowReader:
    def __init__(self, rows: Rows, notes: list[str]) -> None:
        self._rows, self._notes = rows, notes
        self._header, *sample = (row for _, row in islice(rows.read(), _SAMPLE_ROWS))
        self._columns = Columns(self._header, [row for row in sample if row != self._header])
        self._units = {at: unit or rows.unit for at, unit in self._columns.times.items()}
        # The units of the cells in a column that states none. "" is for a bare number.
        self._cell_units: set[str] = set()
        self._numbers = Numbers(self._times_and_others, rows.delimiter in (",", None), notes)
        self._verdicts = {
            at: VerdictColumn(self._header[at], kind, partial(self._verdicts_and_times, at), notes)
            for at, kind in self._columns.verdicts.items()
        }
        self._parameter = lru_cache(4096)(self._parameter_value)
        self._is_numeric = cache(self._holds_numbers)

    def searches(self) -> list[StoredSearch]:
        columns, skipped = self._columns, list[str]()
        tables: dict[tuple[str, ...], ResultTable] = {}
        # In other tables, a name may have been typed in any letter case.
        spelling = str if columns.is_own or self._rows.delimiter is None else plain
        names = tuple(spelling(_unguarded(self._header[at])) for at in columns.parameters)
        for number, row in self._configs(skipped):
            texts = [row[column] for column in columns.parameters]
            head = tuple([row[column] for column in columns.head.values()])
            table = tables.get(head) or tables.setdefault(head, ResultTable(names))
            require_at_most(MAX_SEARCHES, len(tables), "searches")
            try:
                if "" in texts and self._rows.delimiter:
                    raise CellError(
                        f"{names[texts.index('')]} is empty. Fill it in or drop the row"
                    )
                table.add_row(tuple(map(self._parameter, texts)), self._outcome(row))
            except CellError as error:
                place = "line" if self._rows.delimiter else "entry"
                raise ValueError(f"{place} {number}: {error}") from None
        self._require_one_unit()
        self._notes += self._how_it_was_read(names, skipped)
        searches = []
        for head, table in tables.items() or [((), ResultTable())]:
            if columns.numbers_repeats:
                table.merge_repeats()
            stated = dict(zip(columns.head, map(_unguarded, head), strict=False))
            searches.append(table.search(replace(self._rows.head, **stated)))
        return searches

    def _require_one_unit(self) -> None:
        others = [unit for unit in self._cell_units if unit and cells.in_ms(unit) != 1]
        if others and "" in self._cell_units:
            raise ValueError(
                f"some times are in {others[0]}, and some state no unit. "
                "Put their unit in the column's name, as in time_us"
            )

    def _how_it_was_read(self, names: Sequence[str], skipped: Sequence[str]) -> Iterator[str]:
        columns = self._columns
        times = ", ".join(plain(self._header[column]) for column in columns.times)
        if "" in self._cell_units and not (columns.is_kernel_tuner and times == "time"):
            yield f"The column {times} states no unit, so it was taken for milliseconds."
        if columns.ignored:
            yield f"These columns were not taken for parameters: {abridged(columns.ignored)}."
        yield f"Its parameters are {', '.join(names)}."
        if len(columns.times) > 1 or columns.numbers_repeats:
            yield f"A config's time is the median of its repeats in {times}."
        elif not times.startswith("time"):
            yield f"Its times are those of {times}."
        if skipped:
            yield f"Skipped {counted(len(skipped), 'row')} with no config, such as {skipped[0]}."

    # Rows

    def _configs(self, skipped: list[str]) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows that hold configs, with the header's width and order."""
        header, columns = self._header, self._columns
        names = {header[column] for column in columns.parameters}
        # Some programs leave out the empty cells at the end of a failed config's row.
        least = max([min(columns.times) - 1, *columns.parameters]) + 1
        section = header
        for number, given in islice(self._rows.read(), 1, None):
            row = given
            if self._rows.delimiter:
                if row == header or (row[0] in header and names and names <= {*row}):
                    section = row
                    continue
                if section != header:
                    row = self._reordered(dict(zip(section, row, strict=False)))
                if self._is_remark(row):
                    skipped.append(
                        f"{printable(next(filter(None, given)))[:30]!r} in line {number}"
                    )
                    continue
                if len(row) < least or any(row[len(header) :]):
                    raise ValueError(f"line {number}: {len(row)} cells under {len(header)} names")
            yield number, row + [""] * (len(header) - len(row))

    def _reordered(self, named: dict[str, str]) -> list[str]:
        """KTT lists failed configs under a second header, with a message in place of the time."""
        row = [named.get(name, "") for name in self._header]
        message = next((named[n] for n in named if plain(n) in ("error_message", "status")), None)
        for column in self._units:
            if self._header[column] not in named:
                if message is None:
                    raise ValueError("it has a second header with other times. Split the file")
                row[column] = f"Failed: {message}"
        return row

    def _is_remark(self, row: Sequence[str]) -> bool:
        """Whether the row is a footnote, a total, or a line of dashes or of units."""
        parameters = self._columns.parameters
        texts = [row[at] if at < len(row) else "" for at in parameters]
        labels = [at for at in (0, *parameters) if at < len(row) and _is_summary(row[at])]
        time = next((row[at] for at in self._units if at < len(row)), "")
        if time[-1:] in "sS)]" and (unit := _UNIT.fullmatch(time)):
            self._units = dict.fromkeys(self._units, unit[1])
            return True
        if not "".join(row).strip("-"):
            return True
        if labels and ("" in texts or any(map(self._is_numeric, labels))):
            return True
        if labels and len(texts) == 1:
            return bool(_TOTAL.fullmatch(texts[0]))
        is_sentence = not time and " " in row[0] and not any(row[1:]) and len(row[0].split()) > 2
        return is_sentence or (bool(texts) and not any(texts))

    def _holds_numbers(self, column: int) -> bool:
        values = [cell for cell in self._columns.cells(column) if not _is_summary(cell)]
        return 2 * sum(map(cells.is_number, values)) > len(values)

    def _times_and_others(self) -> Iterator[tuple[list[str], list[str]]]:
        others = {*range(len(self._header))} - {*self._columns.head.values(), *self._units}
        for _, row in self._configs([]):
            yield [cells.split_unit(row[at])[0] for at in self._units], [row[at] for at in others]

    def _verdicts_and_times(self, column: int) -> Iterator[tuple[str, bool]]:
        for _, row in self._configs([]):
            times = (cells.readings(cells.split_unit(row[at])[0]) for at in self._units)
            yield row[column], any(timed(float(x)).time_ms for own in times for x in own.values())

    # Cells

    def _parameter_value(self, cell: str) -> Value:
        if self._rows.delimiter is None:
            return value(cell)
        return value(self._numbers.read(cell, is_time=False) or _unguarded(cell))

    def _time(self, cell: str, unit: str) -> Outcome:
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

    def _outcome(self, row: Sequence[str]) -> Outcome:
        columns = self._columns
        for column, verdicts in self._verdicts.items():
            if failure := verdicts.failure(row[column]):
                return failure
        unit = "" if columns.unit is None else row[columns.unit]
        outcome = repeated([self._time(row[at], unit or own) for at, own in self._units.items()])
        if outcome.time_ms and columns.phases:
            up, kernel, down = (self._time(row[at], "ms").time_ms or 0.0 for at in columns.phases)
            is_slow = any(row[column].lower() == "slow" for column in self._verdicts)
            if kernel:
                return Outcome("slow" if is_slow else "ok", "", outcome.time_ms, up, kernel, down)
        return outcome
