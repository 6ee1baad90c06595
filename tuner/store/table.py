"""Reads a recorded search space: a CSV file with a column for each parameter, and `time_ms`."""

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import RequestError
from tuner.trial import Trial, Value, config_key

MAX_BYTES = 64 * 2**20
_TIME = "time_ms"
_HEADER = re.compile(rf'(?:^|[,;\t])[ "]*{_TIME}[ "]*(?:[,;\t]|$)', re.I)
_NO_TIME = {"", "nan", "inf", "na", "n/a", "#n/a", "null", "none", "-"}
_NUMBER = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?", re.I)
# A whole number with a thousands separator, or a decimal with three places?
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Table:
    choices: dict[str, tuple[Value, ...]]
    trials: list[Trial]


def read_table(path: Path) -> Table:
    names, rows = _cells(path)
    decimal_commas = any(
        "," in cell and _NUMBER.fullmatch(cell) and not _AMBIGUOUS.fullmatch(cell)
        for _, cells in rows
        for cell in cells
    )
    values: dict[str, Value] = {}
    trials: dict[str, Trial] = {}
    for line, cells in rows:
        for cell in cells:
            if cell not in values:
                if not decimal_commas and _AMBIGUOUS.fullmatch(cell):
                    raise RequestError(
                        f"{path}, line {line}: {cell} may be a decimal or thousands. "
                        "Save the numbers with a decimal point and no thousands separator."
                    )
                values[cell] = _value(cell)
        row = dict(zip(names, cells, strict=True))
        time = _time(row.pop(_TIME), values, f"{path}, line {line}")
        if empty := [name for name, cell in row.items() if not cell]:
            raise RequestError(
                f"{path}, line {line}: {empty[0]} is empty. Fill it in or drop the row."
            )
        config = {name: values[cell] for name, cell in row.items()}
        if time is None:
            trial = Trial(config, "launch_error")
        else:
            trial = Trial(config, "ok", time_ms=time, upload_ms=0, kernel_ms=time, download_ms=0)
        if trials.setdefault(config_key(config), trial) != trial:
            raise RequestError(f"{path}, line {line} repeats a config with another time. Keep one.")
    if not trials or len(names) < 2:
        raise RequestError(
            f"{path} has no configs. It needs parameters, {_TIME}, and a row for each."
        )
    choices = {
        name: tuple(
            sorted({t.config[name] for t in trials.values()}, key=lambda v: (isinstance(v, str), v))
        )
        for name in names
        if name != _TIME
    }
    return Table(choices, list(trials.values()))


def _cells(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RequestError(f"{path} is over the limit of 64 MiB for a table.")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    # Spreadsheets put titles above the header.
    top = next((i for i, line in enumerate(lines) if _HEADER.search(line)), None)
    if top is None:
        raise RequestError(f"{path} has no column {_TIME}. Name the column of times so.")
    delimiter = max(",;\t", key=lines[top].count)
    records = _records(path, lines, top, delimiter)
    header = [cell.lower() for cell in next(records)[1]]
    named = [column for column, name in enumerate(header) if name]
    names = [header[column] for column in named]
    if len(set(names)) < len(names) or _TIME not in names:
        raise RequestError(f"{path}, line {top + 1}: give each column its own name, one {_TIME}.")
    rows = []
    for line, cells in records:
        if len(cells) < named[-1] + (header[named[-1]] != _TIME) or any(cells[len(header) :]):
            raise RequestError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} names."
            )
        padded = [*cells, ""]
        if [padded[column].lower() for column in named] != names:
            rows.append((line, [padded[column] for column in named]))
    return names, rows


def _records(
    path: Path, lines: list[str], top: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO("\n".join(lines[top:])), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield top + reader.line_num, stripped
    except csv.Error as error:
        raise RequestError(
            f"{path}, line {top + reader.line_num}: {error}. Save it as CSV."
        ) from None


def _value(cell: str) -> Value:
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan
    if not math.isfinite(number):
        return cell
    return int(number) if number.is_integer() else number


def _time(cell: str, values: dict[str, Value], where: str) -> float | None:
    """A time of zero is a broken timer's, and so a failure too."""
    if cell.lower() in _NO_TIME:
        return None
    time = values[cell]
    if isinstance(time, str | bool) or time < 0:
        raise RequestError(
            f"{where}: {cell!r} is not a time. Give plain milliseconds, or nothing for a failure."
        )
    return float(time) or None
