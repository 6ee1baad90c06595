"""Tells the JSON of other tuners apart, and reads that of Kernel Tuner, KTT and CLBlast."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from tuner.formats import t4
from tuner.formats.cells import in_ms
from tuner.formats.columns import time_name
from tuner.formats.json_stream import JsonStream
from tuner.formats.metadata import Metadata, objective_note
from tuner.formats.rows import RowReader, Rows
from tuner.formats.table import (
    MAX_COLUMNS,
    Header,
    NoResultsError,
    Outcome,
    ResultTable,
    check_table,
    failed,
    stated,
)
from tuner.hardware.identity import Facts, model_name
from tuner.hardware.kinds import architecture
from tuner.store.records import StoredSearch
from tuner.store.results_file import MAX_SEARCHES, require_at_most

Entry = Mapping[str, Any]

_MOST_EMPTY_ENTRIES = 100_000
_LARGEST_HEADER = 2**25

# Kernel Tuner's cache files


class _Cache:
    def __init__(self, header: Entry) -> None:
        self._table, self._names = ResultTable(), header["tune_params_keys"]
        check_table(1, len(self._names))
        # A search for several objectives lists them.
        objective = header.get("objective") or "time"
        self._objective = str(objective[0] if isinstance(objective, list) else objective)
        self._time = time_name(self._objective)

    def read(self, stream: JsonStream) -> None:
        for _ in stream.keys():  # noqa: SIM118
            entry = stream.value()
            self._table.add({name: entry[name] for name in self._names}, self._outcome(entry))

    def _outcome(self, entry: Entry) -> Outcome:
        # Older versions put the failure in the objective's place.
        for error in (entry.get("__error__"), entry.get(self._objective)):
            if isinstance(error, str):
                return stated(error)
        if self._time and self._objective in entry:
            return stated(entry[self._objective], in_ms(self._time.unit or "ms"))
        return stated(entry["time"])

    def searches(self, header: Entry, notes: list[str]) -> list[StoredSearch]:
        if not self._time:
            notes.append(objective_note(self._objective))
        return [self._table.search(Metadata(header).head)]


# Lists of results: what Kernel Tuner's `tune_kernel` returns, and what its `store_results` writes

_NESTED = ("tunable_parameters", "parameters", "params", "config")


class _List:
    """Such a list is a table. Its entries differ in their keys, so the header is known last."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._names: dict[str, None] = {}
        # As text, which takes less memory than a list of cells.
        self._rows: list[str] = []
        for entry in entries:
            nested = (entry[key] for key in _NESTED if isinstance(entry.get(key), dict))
            flat = {**next(nested, {}), **entry}
            cells = {name: _cell(name, x) for name, x in flat.items() if not isinstance(x, dict)}
            self._names |= dict.fromkeys(cells)
            check_table(len(self._rows) + 1, len(self._names))
            self._rows.append(json.dumps([cells.get(name, "") for name in self._names]))

    def searches(self, header: Entry, notes: list[str]) -> list[StoredSearch]:
        def read() -> Iterator[tuple[int, list[str]]]:
            return enumerate(chain([list(self._names)], map(json.loads, self._rows)))

        metadata = Metadata(header)
        return RowReader(Rows(read, None, metadata.head, metadata.unit), notes).searches()


def _cell(name: str, value: Any) -> str:
    if name == "times":
        return ""
    # `json.dump` writes each of Kernel Tuner's errors as an empty string.
    if (name, value) == ("__error__", ""):
        return "no cause given"
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


# KTT's own JSON


class _KttResults:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._tables: dict[str, ResultTable] = {}
        for entry in entries:
            config = {pair["Name"]: pair["Value"] for pair in entry["Configuration"]}
            # A config with a wrong result has a time too.
            status = entry["Status"]
            outcome = stated(entry["TotalDuration"]) if status == "Ok" else failed(status)
            self._tables.setdefault(entry["KernelName"], ResultTable()).add(config, outcome)
            require_at_most(MAX_SEARCHES, len(self._tables), "searches")

    def searches(self, header: Entry, notes: list[str]) -> list[StoredSearch]:
        metadata = Metadata(header)
        if not metadata.unit:
            raise KeyError("TimeUnit")
        for table in self._tables.values():
            table.scale(range(len(table.outcomes)), in_ms(metadata.unit))
        tables = self._tables.items()
        return [table.search(replace(metadata.head, space=name)) for name, table in tables]


# The JSON of CLBlast's tuners, and of the C++ library CLTune from which they derive

_DTYPES = {
    "16": "float16",
    "32": "float32",
    "64": "float64",
    "3232": "complex64",
    "6464": "complex128",
}
_FACTORS = ("arg_alpha", "arg_beta")


class _ClblastResults:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._table, self._kernels = ResultTable(), []
        for entry in entries:
            self._kernels.append(str(entry.get("kernel", "")))
            self._table.add(entry["parameters"], stated(entry["time"]))

    def searches(self, header: Entry, notes: list[str]) -> list[StoredSearch]:
        table, said = self._table, {key: str(text) for key, text in header.items()}
        if len(set(self._kernels)) > 1:
            # Several kernels compete for one job, so the kernel is one more parameter.
            table.names = ("kernel", *table.names)
            table.values = [(k, *row) for k, row in zip(self._kernels, table.values, strict=True)]
        chip = said.get("clblast_device_architecture", "")
        facts = Facts(said.get("device"), compute_capability=chip[2:] if chip[:2] == "SM" else None)
        lengths = {
            key[4:]: n for key, n in said.items() if key[:4] == "arg_" and key not in _FACTORS
        }
        head = Header(
            space=said.get("kernel_family") or said.get("sample") or self._kernels[0],
            # ROCm gives only the chip's name. CLBlast also records the board's.
            device=said.get("clblast_device_name", "") if chip == facts.name else model_name(facts),
            vendor=said.get("device_vendor") or said.get("vendor", ""),
            architecture=architecture(facts) if facts.compute_capability else chip,
            driver=said.get("platform_version", "").split("  ")[0],
            size=",".join(f"{name}={n}" for name, n in lengths.items() if n.isdecimal() and int(n)),
            dtype=_DTYPES.get(said.get("precision", ""), ""),
        )
        return [table.search(head)]


# Telling the formats apart

_Body = _Cache | _List | _KttResults | _ClblastResults | t4.T4Results
_NAMES = {
    _Cache: "Kernel Tuner cache",
    _List: "JSON list of results",
    _KttResults: "KTT JSON",
    _ClblastResults: "CLBlast or CLTune JSON",
    t4.T4Results: t4.NAME,
}


def read_json(stream: JsonStream, notes: list[str]) -> tuple[str, list[StoredSearch]]:
    """Returns the name of the format and its searches. Adds remarks for the user to `notes`."""
    header: dict[str, Any] = {}
    body = (
        _read_object(stream, header, notes) if stream.peek() == "{" else _read_list(stream, header)
    )
    if body is None and "ConfigurationSpace" in header:
        raise NoResultsError("it is a T1 space, with no results. Give it to cltune search --space")
    if body is None:
        raise NoResultsError("it is JSON, but not of Kernel Tuner, KTT, T4, CLBlast or CLTune")
    return _NAMES[type(body)], body.searches(header, notes)


def _read_object(stream: JsonStream, header: dict[str, Any], notes: list[str]) -> _Body | None:
    body: _Body | None = None
    length = 0
    try:
        for count, key in enumerate(stream.keys(), 1):
            require_at_most(MAX_COLUMNS, count, "fields beside its results", "Remove some")
            if key == "cache" and "tune_params_keys" in header:
                (body := _Cache(header)).read(stream)
            elif key in ("results", "Results", "data") and stream.peek() == "[" and not body:
                body = _read_entries(stream.items())
            else:
                header[key] = stream.value()
                length += stream.last_length
                require_at_most(
                    _LARGEST_HEADER, length, "characters beside its results", "Remove some"
                )
    except EOFError:
        if not isinstance(body, _Cache):
            raise
        notes.append("The run that wrote it had not ended. Its whole entries were read.")
        return body
    if body is None and "cache" in header:
        # The file was saved with sorted keys, so the entries came before the parameter names.
        (body := _Cache(header)).read(JsonStream(io.StringIO(json.dumps(header["cache"]))))
    _require_end(stream)
    return body


def _read_list(stream: JsonStream, header: dict[str, Any]) -> _Body:
    """`tune_kernel` returns a pair: the list of results, and a description of the machine."""
    positions = stream.positions()
    next(positions, None)
    if stream.peek() == "[":
        body = _read_entries(stream.items())
        for count, _ in enumerate(positions, 1):
            require_at_most(MAX_COLUMNS, count, "fields beside its results", "Remove some")
            header["env"] = stream.value()
    elif stream.peek() == "{":
        body = _read_entries(stream.value() for _ in chain([None], positions))
    else:
        raise NoResultsError("it has no configs")
    _require_end(stream)
    return body


def _without_empty(entries: Iterator[Entry]) -> Iterator[Entry]:
    empty = 0
    for entry in entries:
        if entry:
            yield entry
        else:
            empty += 1
            require_at_most(_MOST_EMPTY_ENTRIES, empty, "empty entries", "Remove them")


def _read_entries(entries: Iterator[Entry]) -> _Body:
    entries = _without_empty(entries)
    if (first := next(entries, None)) is None:
        raise NoResultsError("it has no configs")
    entries = chain([first], entries)
    if "configuration" in first:
        return t4.T4Results(entries)
    if "Configuration" in first:
        return _KttResults(entries)
    return _ClblastResults(entries) if first.keys() >= {"parameters", "time"} else _List(entries)


def _require_end(stream: JsonStream) -> None:
    if stream.peek():
        raise ValueError("more follows the end of its JSON. Keep one document in a file")
