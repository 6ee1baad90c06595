"""Tells the JSON of other tuners apart, and reads that of Kernel Tuner, KTT and CLBlast."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, TextIO

from tuner.formats import t4
from tuner.formats.cells import in_ms
from tuner.formats.columns import time_name
from tuner.formats.rows import NumberedRows, RowReader
from tuner.formats.table import (
    MAX_COLUMNS,
    Header,
    NoResultsError,
    ResultTable,
    RowResult,
    check_table,
    failed,
    objective_note,
    read_metadata,
    stated,
)
from tuner.hardware.identity import Facts, model_name
from tuner.hardware.kinds import architecture
from tuner.store.records import StoredSearch
from tuner.store.results_file import MAX_SEARCHES, require_at_most

Entry = Mapping[str, Any]

_MOST_EMPTY_ENTRIES = 100_000
_LARGEST_HEADER = 2**25
_RESULT_KEYS = ("results", "Results", "data")
# The keys under which an entry of a list may hold its parameters.
_NESTED = ("tunable_parameters", "parameters", "params", "config")
# CLBlast's precisions, and those of its arguments that are no lengths.
_DTYPES = {
    "16": "float16",
    "32": "float32",
    "64": "float64",
    "3232": "complex64",
    "6464": "complex128",
}
_FACTORS = ("arg_alpha", "arg_beta")

_CHUNK = 2**20
_LARGEST_VALUE = 2**24
# No number or word of JSON is longer.
_TOKEN = 64
_NOT_BLANK = re.compile(r"\S")
_decode = json.JSONDecoder().raw_decode


def read_json(text: TextIO, notes: list[str]) -> tuple[str, list[StoredSearch]]:
    """Returns the name of the format and its searches. Adds remarks for the user to `notes`.

    Each format's function gets the entries as they are read, and `header` with the file's other
    fields. Those may follow the entries, so `header` is complete only after the last entry.
    """
    stream = _JsonStream(text)
    header: dict[str, Any] = {}
    if stream.peek() == "{":
        entries = _without_empty(_entries_of_object(stream, header, notes))
    else:
        entries = _without_empty(_entries_of_array(stream, header))
    if (first := next(entries, None)) is None:
        raise NoResultsError("it has no configs")
    entries = chain([first], entries)
    if "cache" in header and "tune_params_keys" in header:
        return "Kernel Tuner cache", _read_cache(entries, header, notes)
    if "configuration" in first:
        return "T4 results", t4.read(entries, header, notes)
    if "Configuration" in first:
        return "KTT JSON", _read_ktt(entries, header)
    if first.keys() >= {"parameters", "time"}:
        return "CLBlast or CLTune JSON", _read_clblast(entries, header)
    return "JSON list of results", _read_list(entries, header, notes)


def _entries_of_object(
    stream: "_JsonStream", header: dict[str, Any], notes: list[str]
) -> Iterator[Entry]:
    """Yields the results, and puts the object's other fields into `header`."""
    results_key, length = None, 0
    try:
        for count, key in enumerate(stream.keys(), 1):
            require_at_most(MAX_COLUMNS, count, "fields beside its results", "Remove some")
            if key == "cache" and "tune_params_keys" in header:
                results_key, header["cache"] = key, {}
                yield from (stream.value() for _ in stream.keys())  # noqa: SIM118
            elif key in _RESULT_KEYS and stream.peek() == "[" and not results_key:
                results_key = key
                yield from stream.items()
            else:
                header[key] = stream.value()
                length += stream.last_length
                require_at_most(
                    _LARGEST_HEADER, length, "characters beside its results", "Remove some"
                )
    except EOFError:
        if results_key != "cache":
            raise
        notes.append("The run that wrote it had not ended. Its whole entries were read.")
        return
    stream.require_end()
    if results_key:
        return
    if "cache" in header:
        # The file was saved with sorted keys, so the entries came before the parameter names.
        if "tune_params_keys" not in header:
            raise KeyError("tune_params_keys")
        yield from header["cache"].values()
    elif "ConfigurationSpace" in header:
        raise NoResultsError("it is a T1 space, with no results. Give it to cltune search --space")
    else:
        raise NoResultsError("it is JSON, but not of Kernel Tuner, KTT, T4, CLBlast or CLTune")


def _entries_of_array(stream: "_JsonStream", header: dict[str, Any]) -> Iterator[Entry]:
    positions = stream.positions()
    next(positions, None)
    if stream.peek() == "[":
        # `tune_kernel` returns a pair: the list of results, and a description of the machine.
        yield from stream.items()
        for count, _ in enumerate(positions, 1):
            require_at_most(MAX_COLUMNS, count, "fields beside its results", "Remove some")
            header["env"] = stream.value()
    elif stream.peek() == "{":
        yield stream.value()
        yield from (stream.value() for _ in positions)
    else:
        return
    stream.require_end()


def _without_empty(entries: Iterator[Entry]) -> Iterator[Entry]:
    empty = 0
    for entry in entries:
        if entry:
            yield entry
        else:
            empty += 1
            require_at_most(_MOST_EMPTY_ENTRIES, empty, "empty entries", "Remove them")


# The formats


def _read_cache(entries: Iterable[Entry], header: Entry, notes: list[str]) -> list[StoredSearch]:
    """Reads one of Kernel Tuner's cache files."""
    table, names = ResultTable(), header["tune_params_keys"]
    check_table(1, len(names))
    # A search for several objectives lists them.
    objective = header.get("objective") or "time"
    objective = str(objective[0] if isinstance(objective, list) else objective)
    time = time_name(objective)

    def result(entry: Entry) -> RowResult:
        # Older versions put the failure in the objective's place.
        for error in (entry.get("__error__"), entry.get(objective)):
            if isinstance(error, str):
                return stated(error)
        if time and objective in entry:
            return stated(entry[objective], in_ms(time.unit or "ms"))
        return stated(entry["time"])

    for entry in entries:
        table.add({name: entry[name] for name in names}, result(entry))
    if not time:
        notes.append(objective_note(objective))
    head, _ = read_metadata(header)
    return [table.search(head)]


def _read_list(entries: Iterable[Entry], header: Entry, notes: list[str]) -> list[StoredSearch]:
    """Reads what Kernel Tuner's `tune_kernel` returns or its `store_results` writes, as a table."""
    # The entries differ in their keys, so the columns are known only at the end.
    names: dict[str, None] = {}
    # As JSON, which takes less memory than a list of cells.
    texts: list[str] = []
    for entry in entries:
        nested = (entry[key] for key in _NESTED if isinstance(entry.get(key), dict))
        flat = {**next(nested, {}), **entry}
        cells = {name: _cell(name, x) for name, x in flat.items() if not isinstance(x, dict)}
        names |= dict.fromkeys(cells)
        check_table(len(texts) + 1, len(names))
        texts.append(json.dumps([cells.get(name, "") for name in names]))

    def rows() -> NumberedRows:
        return enumerate(chain([list(names)], map(json.loads, texts)))

    head, unit = read_metadata(header)
    return RowReader(rows, head, unit, notes).searches()


def _cell(name: str, value: Any) -> str:
    if name == "times" or value is None:
        return ""
    # `json.dump` writes each of Kernel Tuner's errors as an empty string.
    if (name, value) == ("__error__", ""):
        return "no cause given"
    return value if isinstance(value, str) else json.dumps(value)


def _read_ktt(entries: Iterable[Entry], header: Entry) -> list[StoredSearch]:
    tables: dict[str, ResultTable] = {}
    for entry in entries:
        config = {pair["Name"]: pair["Value"] for pair in entry["Configuration"]}
        # A config with a wrong result has a time too.
        status = entry["Status"]
        result = stated(entry["TotalDuration"]) if status == "Ok" else failed(status)
        tables.setdefault(entry["KernelName"], ResultTable()).add(config, result)
        require_at_most(MAX_SEARCHES, len(tables), "searches")
    head, unit = read_metadata(header)
    if not unit:
        raise KeyError("TimeUnit")
    for table in tables.values():
        table.scale(range(len(table.outcomes)), in_ms(unit))
    return [table.search(replace(head, space=name)) for name, table in tables.items()]


def _read_clblast(entries: Iterable[Entry], header: Entry) -> list[StoredSearch]:
    """Reads the JSON of CLBlast's tuners, and of the C++ library CLTune from which they derive."""
    table, kernels = ResultTable(), []
    for entry in entries:
        kernels.append(str(entry.get("kernel", "")))
        table.add(entry["parameters"], stated(entry["time"]))
    if len(set(kernels)) > 1:
        # Several kernels compete for one job, so the kernel is one more parameter.
        table.names = ("kernel", *table.names)
        table.values = [(kernel, *row) for kernel, row in zip(kernels, table.values, strict=True)]
    return [table.search(_clblast_head(header, kernels[0]))]


def _clblast_head(header: Entry, kernel: str) -> Header:
    said = {key: str(text) for key, text in header.items()}
    chip = said.get("clblast_device_architecture", "")
    capability = chip.removeprefix("SM") if chip.startswith("SM") else None
    facts = Facts(said.get("device"), compute_capability=capability)
    lengths = [
        f"{key.removeprefix('arg_')}={text}"
        for key, text in said.items()
        if key.startswith("arg_") and key not in _FACTORS and text.isdecimal() and int(text)
    ]
    return Header(
        space=said.get("kernel_family") or said.get("sample") or kernel,
        # ROCm gives only the chip's name. CLBlast also records the board's.
        device=said.get("clblast_device_name", "") if chip == facts.name else model_name(facts),
        vendor=said.get("device_vendor") or said.get("vendor", ""),
        architecture=architecture(facts) if facts.compute_capability else chip,
        driver=said.get("platform_version", "").split("  ")[0],
        size=",".join(lengths),
        dtype=_DTYPES.get(said.get("precision", ""), ""),
    )


# Reading JSON piece by piece


class _JsonStream:
    """Reads JSON one member at a time, because results files can be gigabytes long.

    Python's own decoder parses each member. Streaming parsers refuse the NaN and Infinity that
    tuners write. Raises `EOFError` if the text ends in the middle of a value.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at = stream, "", 0
        # The characters of the latest value.
        self.last_length = 0

    def _read_more(self, least: int = 0) -> bool:
        more = self._stream.read(max(least, _CHUNK))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """Returns the next character that is not blank, or "" at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def require_end(self) -> None:
        if self.peek():
            raise ValueError("more follows the end of its JSON. Keep one document in a file")

    def _take(self, allowed: str) -> str:
        if not (mark := self.peek()):
            raise EOFError
        if mark not in allowed:
            raise json.JSONDecodeError("", self._text, self._at)
        self._at += 1
        return mark

    def value(self) -> Any:
        self.peek()
        # A number that is cut off at the end of the buffer would parse as a wrong number.
        if len(self._text) - self._at < _TOKEN:
            self._read_more()
        while True:
            try:
                found, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                self._read_rest_of_value(error)
            else:
                self.last_length, self._at = end - self._at, end
                return found

    def _read_rest_of_value(self, error: json.JSONDecodeError) -> None:
        """Reads on, because the buffer may end in the value. Raises if that cannot help."""
        is_cut = "Unterminated" in error.msg or error.pos > len(self._text) - _TOKEN
        length = len(self._text) - self._at
        if is_cut:
            require_at_most(_LARGEST_VALUE, length + 1, "characters in a value", "Remove that")
        # Doubling keeps the attempts few.
        if length < _LARGEST_VALUE and self._read_more(min(length, _LARGEST_VALUE - length)):
            return
        raise error if "}" in self._text else EOFError

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self._take("," + closing) == closing:
                return
        self._take(closing)

    def keys(self) -> Iterator[str]:
        """Yields the keys of an object. The caller must read each key's value."""
        for _ in self._entries("{", "}"):
            key = self.value()
            self._take(":")
            yield key

    def items(self) -> Iterator[Any]:
        """Yields the items of an array."""
        return (self.value() for _ in self.positions())

    def positions(self) -> Iterator[None]:
        """Yields before each item of an array. The caller must read the item."""
        return self._entries("[", "]")
