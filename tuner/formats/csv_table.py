"""Finds the header and the rows of a CSV file, and writes trials as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import TextIO

from tuner.errors import RequestError
from tuner.formats import cells
from tuner.formats.columns import HEAD, METRIC, OWN, is_header
from tuner.formats.rows import RowReader, Rows, guarded
from tuner.formats.table import Header, NoResultsError, check_table
from tuner.store.records import TIMES, StoredSearch
from tuner.store.results_file import MAX_LINES, require_at_most
from tuner.text import counted
from tuner.trial import Trial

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


def read(opened: Opener, notes: list[str]) -> list[StoredSearch]:
    with opened() as stream:
        filled = _count_filled(_lines(stream))
    with opened() as stream:
        first_lines = [*islice(_lines(stream), _TITLE_LINES)]
    top = _find_header(first_lines)
    header, delimiter = _split(first_lines[top])
    check_table(filled - top - 1, len(header))
    comments: set[int] = set()

    def records() -> Iterator[tuple[int, list[str]]]:
        number = top + 1

        def uncommented(stream: TextIO) -> Iterator[str]:
            nonlocal number
            for line in islice(_lines(stream), top + 1, None):
                number += 1
                if not line.strip(_BLANK):
                    continue
                if _is_comment(line):
                    comments.add(number)
                else:
                    yield line

        yield number, header
        with opened() as stream:
            reader = csv.reader(uncommented(stream), delimiter=delimiter, skipinitialspace=True)
            try:
                for row in reader:
                    if any(stripped := [cell.strip() for cell in row]):
                        yield number, stripped
            except csv.Error as error:
                raise ValueError(f"line {number}: {error}. Save it as CSV") from None

    titles = [line[:_LONGEST_TITLE] for line in first_lines[:top]]
    device = next((found[1].strip() for found in map(_TITLE_DEVICE.match, titles) if found), "")
    unit = next((found[1] for found in map(_TITLE_UNIT.search, titles) if found), "")
    searches = RowReader(Rows(records, delimiter, Header(device=device), unit), notes).searches()
    if comments:
        notes.append(f"Skipped {counted(len(comments), 'comment')}, from line {min(comments)} on.")
    return searches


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


def render(head: Header, names: Sequence[str], trials: Sequence[Trial]) -> str:
    if taken := [name for name in names if name.lower() in OWN]:
        raise RequestError(f"A table has its own column {taken[0]}. Use the format t4 instead.")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    whose = [getattr(head, field) for field in HEAD.values()]
    metrics = [*dict.fromkeys(name for trial in trials for name in trial.metrics)]
    writer.writerow(map(guarded, [*HEAD, *names, "status", *TIMES, *(METRIC + x for x in metrics)]))
    for trial in trials:
        figures = [*(getattr(trial, name) for name in TIMES), *map(trial.metrics.get, metrics)]
        row = [*whose, *map(trial.config.get, names), trial.status, *figures]
        writer.writerow(map(guarded, row))
    return text.getvalue()
