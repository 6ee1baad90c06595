"""Reads CSV tables, with their titles, comments and totals, and writes trials as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from itertools import islice
from typing import TextIO

from tuner.errors import RequestError
from tuner.formats import cells
from tuner.formats.cells import CellError
from tuner.formats.columns import HEAD, METRIC, OWN, is_header, plain
from tuner.formats.rows import NumberedRows, RowReader
from tuner.formats.table import Header, NoResultsError, check_table, value
from tuner.store.records import TIMES, StoredSearch
from tuner.store.results_file import MAX_LINES, require_at_most
from tuner.text import counted, printable
from tuner.trial import Trial, Value

NAME = "CSV table"

Opener = Callable[[], AbstractContextManager[TextIO]]

_LONGEST_LINE = 2**20
_TITLE_LINES = 100
_BLANK = " \t\n,;"
# Only so much of a title is searched for words.
_LONGEST_TITLE = 300
# A spreadsheet's #N/A is a value, and a # alone is the name of a column.
_COMMENT = re.compile(r'\s*"?(?:#(?!N/A|DIV/0!|[A-Z]+[!?])|//|%)+ *')
_NAMED_HASH = re.compile(r'"?#"?[,;\t]')
_TITLE_DEVICE = re.compile(
    r"\W*(?:device(?:[ _]name)?|gpu)\W*?[:=,;\t][ \t\",;]*([^,;\t\"]+)", re.I
)
_TITLE_UNIT = re.compile(rf"\b(?:times?\b.*\bin|(?:time)?units?)\W+({cells.UNIT})\b", re.I)
# A spreadsheet runs a cell that starts like this, or a reader takes it for a comment.
_SPECIAL = re.compile(r"'*[=+\-@\t\r#%/]")
_TOTAL = re.compile(r"(?:(?:grand|sub) ?)?totals?\b.*|average:?", re.I)
# These can also be values of a parameter.
_STATISTIC = re.compile(
    r"(?:sum(?:me)?|avg|mean|median|(?:min|max)(?:imum)?|best|worst|fastest|count|std\w*)\b.*", re.I
)
_UNIT_CELL = re.compile(rf"[(\[]?({cells.UNIT})[)\]]?", re.I)


def read(opened: Opener, notes: list[str]) -> list[StoredSearch]:
    with opened() as stream:
        filled = _count_filled(_lines(stream))
    with opened() as stream:
        first_lines = list(islice(_lines(stream), _TITLE_LINES))
    *titles, header_line = first_lines[: _find_header(first_lines) + 1]
    check_table(filled - len(titles) - 1, len(_split(header_line)[0]))
    return _CsvReader(opened, titles, header_line, notes).searches()


class _CsvReader(RowReader):
    _ROW = "line"

    def __init__(
        self, opened: Opener, titles: Sequence[str], header_line: str, notes: list[str]
    ) -> None:
        self._opened, self._header_number = opened, len(titles) + 1
        self._header, self._delimiter = _split(header_line)
        # What was skipped, by line number. The rows may be read more than once.
        self._comments: set[int] = set()
        self._remarks: dict[int, str] = {}
        self._is_numeric = cache(self._holds_numbers)
        titles = [line[:_LONGEST_TITLE] for line in titles]
        device = next((found[1].strip() for found in map(_TITLE_DEVICE.match, titles) if found), "")
        unit = next((found[1] for found in map(_TITLE_UNIT.search, titles) if found), "")
        super().__init__(self._all_rows, Header(device=device), unit, notes, self._delimiter == ",")

    def _how_it_was_read(self) -> Iterator[str]:
        yield from super()._how_it_was_read()
        if self._remarks:
            count, number = counted(len(self._remarks), "row"), min(self._remarks)
            example = f"{printable(self._remarks[number])[:30]!r} in line {number}"
            yield f"Skipped {count} with no config, such as {example}."
        if self._comments:
            count = counted(len(self._comments), "comment")
            yield f"Skipped {count}, from line {min(self._comments)} on."

    def _all_rows(self) -> NumberedRows:
        """Yields the header, and each later row that is neither empty nor a comment."""
        number = self._header_number

        def uncommented(stream: TextIO) -> Iterator[str]:
            nonlocal number
            for line in islice(_lines(stream), self._header_number, None):
                number += 1
                if not line.strip(_BLANK):
                    continue
                if _is_comment(line):
                    self._comments.add(number)
                else:
                    yield line

        yield number, self._header
        with self._opened() as stream:
            rows = csv.reader(uncommented(stream), delimiter=self._delimiter, skipinitialspace=True)
            try:
                for row in rows:
                    if any(stripped := [cell.strip() for cell in row]):
                        yield number, stripped
            except csv.Error as error:
                raise ValueError(f"line {number}: {error}. Save it as CSV") from None

    def _config_rows(self) -> NumberedRows:
        header, columns = self._header, self._columns
        names = {header[column] for column in columns.parameters}
        # Some programs leave out the empty cells at the end of a failed config's row.
        least = max([min(columns.times) - 1, *columns.parameters]) + 1
        latest_header = header
        for number, given in islice(self._all_rows(), 1, None):
            if given == header or (given[0] in header and names and names <= set(given)):
                latest_header = given
                continue
            row = given if latest_header == header else self._reordered(latest_header, given)
            if self._is_remark(row):
                self._remarks[number] = next(filter(None, given))
            elif len(row) < least or any(row[len(header) :]):
                raise ValueError(f"line {number}: {len(row)} cells under {len(header)} names")
            else:
                yield number, self._padded(row)

    def _reordered(self, second_header: Sequence[str], given: Sequence[str]) -> list[str]:
        """KTT lists failed configs under a second header, with a message in place of the time."""
        named = dict(zip(second_header, given, strict=False))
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
        time = next((row[at] for at in self._units if at < len(row)), "")
        if time[-1:] in "sS)]" and (unit := _UNIT_CELL.fullmatch(time)):
            self._units = dict.fromkeys(self._units, unit[1])
            return True
        if not "".join(row).strip("-"):
            return True
        # A word such as "Mean" makes a summary, unless it can be a parameter's value.
        if labels := [at for at in (0, *parameters) if at < len(row) and _is_summary(row[at])]:
            if "" in texts or any(map(self._is_numeric, labels)):
                return True
            if len(texts) == 1:
                return bool(_TOTAL.fullmatch(texts[0]))
        if texts and not any(texts):
            return True
        # A footnote is a sentence that stands alone in the first cell.
        return not time and " " in row[0] and not any(row[1:]) and len(row[0].split()) > 2

    def _holds_numbers(self, column: int) -> bool:
        values = [cell for cell in self._columns.cells(column) if not _is_summary(cell)]
        return 2 * sum(map(cells.is_number, values)) > len(values)

    def _text(self, cell: str) -> str:
        """Takes off the apostrophe that `_guarded` adds."""
        return cell[1:] if cell[:1] == "'" and _SPECIAL.match(cell) else cell

    def _name(self, cell: str) -> str:
        # Unless cltune wrote the table, a name may have been typed in any letter case.
        return self._text(cell) if self._columns.is_own else plain(self._text(cell))

    def _value(self, cell: str) -> Value:
        return value(self._numbers.read(cell, is_time=False) or self._text(cell))

    def _values(self, parameters: Sequence[str]) -> tuple[Value, ...]:
        if "" in parameters:
            name = self._names[parameters.index("")]
            raise CellError(f"{name} is empty. Fill it in or drop the row")
        return super()._values(parameters)


@lru_cache(4096)
def _is_summary(cell: str) -> bool:
    return bool(_TOTAL.fullmatch(cell) or _STATISTIC.fullmatch(cell))


def _lines(stream: TextIO) -> Iterator[str]:
    for line in iter(partial(stream.readline, _LONGEST_LINE + 1), ""):
        if len(line) > _LONGEST_LINE:
            raise ValueError("a line is over the limit of 1 MiB. Remove some columns")
        yield line


def _count_filled(lines: Iterator[str]) -> int:
    """Counting is much faster than reading. So a table that is too long is refused early."""
    filled = count = 0
    for line in islice(lines, MAX_LINES + 1):
        count += 1
        if line.strip(_BLANK):
            filled += 1
    require_at_most(MAX_LINES, count, "lines")
    if not filled:
        raise NoResultsError("it has only blank lines")
    return filled


def _is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line)) and not _NAMED_HASH.match(line)


def _split(line: str) -> tuple[list[str], str]:
    """Returns a line's cells and its delimiter. NumPy writes a header as a comment."""
    text = _COMMENT.sub("", line, 1) if _is_comment(line) and line[0] != '"' else line
    delimiter = max(",;\t", key=re.sub(r'"[^"]*"', "", text).count)
    try:
        row = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        row = []
    check_table(1, len(row))
    return [cell.strip() for cell in row], delimiter


def _find_header(lines: Sequence[str]) -> int:
    """A title can read like a header, so take the last such line before the first numbers."""
    found: int | None = None
    for number, line in enumerate(lines):
        row, delimiter = _split(line)
        is_comment = _is_comment(line)
        if found is not None and not is_comment:
            names, own = _split(lines[found])
            if delimiter == own and len(row) >= len(names) - 1 and any(map(cells.is_number, row)):
                break
        # A comment does not displace a real header, and neither does a line of units under it.
        is_units = any(re.fullmatch(rf"\W*(?:{cells.UNIT})\W*", cell) for cell in row)
        follows_header = found is not None and not _is_comment(lines[found])
        if is_header(row) and not (follows_header and (is_comment or is_units)):
            found = number
    if found is None:
        raise NoResultsError(
            "it is no format that cltune knows, or a table with no column of times "
            "beside its parameters. Name that column time_ms"
        )
    return found


# Writing


def render(head: Header, names: Sequence[str], trials: Sequence[Trial]) -> str:
    if taken := [name for name in names if name.lower() in OWN]:
        raise RequestError(f"A table has its own column {taken[0]}. Use the format t4 instead.")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    whose = [getattr(head, field) for field in HEAD.values()]
    metrics = [*dict.fromkeys(name for trial in trials for name in trial.metrics)]
    writer.writerow(
        map(_guarded, [*HEAD, *names, "status", *TIMES, *(METRIC + x for x in metrics)])
    )
    for trial in trials:
        figures = [*(getattr(trial, name) for name in TIMES), *map(trial.metrics.get, metrics)]
        row = [*whose, *map(trial.config.get, names), trial.status, *figures]
        writer.writerow(map(_guarded, row))
    return text.getvalue()


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _SPECIAL.match(cell) else cell
