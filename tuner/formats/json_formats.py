"""The JSON of other tuners: reads Kernel Tuner's caches and CLBlast's results, and reads and
writes T4, the Open Autotuning Results Schema.
"""

import io
import json
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from itertools import chain
from typing import Any, TextIO

from tuner.errors import RequestError
from tuner.formats.table import Header, Outcome, ResultTable, failed, free_size, in_ms, stated
from tuner.hardware.identity import Facts, model_name
from tuner.hardware.kinds import architecture
from tuner.space.size import Size
from tuner.store.records import TIMES, StoredSearch
from tuner.trial import Status, Trial

_CHUNK = 2**20
_LARGEST_VALUE = 16 * _CHUNK
_NOT_BLANK = re.compile(r"\S")
_decode = json.JSONDecoder().raw_decode


class JsonStream:
    """Reads JSON one member at a time, because results files can be gigabytes long.

    Python's own decoder parses each member. Streaming parsers refuse the NaN and Infinity that
    tuners write. Raises `EOFError` if the text ends in the middle of a value.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at = stream, "", 0

    def _read_more(self) -> bool:
        more = self._stream.read(_CHUNK)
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
        if len(self._text) - self._at < 64:
            self._read_more()
        while True:
            try:
                found, self._at = _decode(self._text, self._at)
                return found
            except json.JSONDecodeError:
                if len(self._text) - self._at > _LARGEST_VALUE:
                    raise
                if not self._read_more():
                    if "}" in self._text:
                        raise
                    raise EOFError from None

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
        return (self.value() for _ in self._entries("[", "]"))


# Kernel Tuner's cache files

_KERNEL_TUNER = "Kernel Tuner cache"


def _read_cache(stream: JsonStream, header: Mapping[str, Any], table: ResultTable) -> None:
    names = header["tune_params_keys"]
    for _ in stream.keys():  # noqa: SIM118
        entry = stream.value()
        outcome = (
            failed(str(entry["__error__"])) if entry.get("__error__") else stated(entry["time"])
        )
        table.add({name: entry[name] for name in names}, outcome)


def _cache_header(header: Mapping[str, Any]) -> Header:
    try:
        size = Size(free_size(header.get("problem_size")), "").text
    except RequestError:
        # Kernel Tuner may store the word "callable" here, or a formula of the parameters.
        size = ""
    return Header(header.get("kernel_name") or "", header.get("device_name") or "", size=size)


# T4

_T4 = "T4 results"

_FAILURES: dict[str, Status] = {
    "compile": "compile_error",
    "runtime": "launch_error",
    "constraints": "launch_error",
    "correctness": "wrong",
    "timeout": "timeout",
}
_INVALIDITY = {status: word for word, status in reversed(_FAILURES.items())} | {"crash": "runtime"}
_TIME_NAMES = ("time", "runtime", "duration", "kernelduration", "kernel_time")
_PHASES = {phase: phase.removesuffix("_ms") for phase in TIMES[1:]}


class _T4Results:
    """Goes by `invalidity`, because Kernel Tuner writes `correctness: 1` for failures too."""

    def __init__(self, entries: Iterable[Mapping[str, Any]]) -> None:
        self._table = ResultTable()
        # The rows whose time is in the file's overall unit. That unit may be stated after them.
        self._unscaled: list[int] = []
        for entry in entries:
            self._table.add(entry["configuration"], self._outcome(entry))

    def _outcome(self, entry: Mapping[str, Any]) -> Outcome:
        word = entry["invalidity"].lower()
        if word != "correct":
            if word not in _FAILURES:
                raise ValueError(f"{word!r} is no invalidity of T4's")
            return Outcome(_FAILURES[word], word)
        measured = {each["name"].lower(): each for each in entry.get("measurements", ())}
        time = next((measured[name] for name in _TIME_NAMES if name in measured), None)
        time = time or {"value": entry["times"].get("runtimes")}
        amount, unit = time["value"], time.get("unit")
        if isinstance(amount, list):
            amount = statistics.fmean(amount) if amount else None
        if not unit:
            self._unscaled.append(len(self._table.outcomes))
            return stated(amount)
        outcome = stated(amount, in_ms(unit))
        if outcome.time_ms and measured.keys() >= {*_PHASES.values()}:
            phases = {
                key: float(measured[name]["value"]) * in_ms(unit) for key, name in _PHASES.items()
            }
            return Outcome("ok", "", outcome.time_ms, **phases)
        return outcome

    def search(self, header: Mapping[str, Any], notes: list[str]) -> StoredSearch:
        metadata, outcomes = header.get("metadata", {}), self._table.outcomes
        if self._unscaled and not metadata.get("timeunit"):
            notes.append("It states no unit, so its times were taken for milliseconds.")
        if (scale := in_ms(metadata.get("timeunit") or "ms")) != 1:
            for row in self._unscaled:
                if time := outcomes[row].time_ms:
                    outcomes[row] = stated(time, scale)
        own = metadata.get("cltune", {})
        return self._table.search(
            Header(**{f.name: str(own.get(f.name, "")) for f in fields(Header)})
        )


def render_t4(head: Header, trials: Iterable[Trial]) -> str:
    metadata = json.dumps({"timeunit": "milliseconds", "cltune": vars(head)})
    results = ",\n".join(json.dumps(_entry(trial)) for trial in trials)
    return f'{{"schema_version": "1.0.0", "metadata": {metadata}, "results": [\n{results}\n]}}\n'


def _entry(trial: Trial) -> dict[str, Any]:
    runtimes = [sample.time_ms for sample in trial.samples] or [trial.ms()] * trial.right
    names = {"time_ms": "time", **(_PHASES if trial.time_ms != trial.kernel_ms else {})}
    failure = trial.message if trial.message in _FAILURES else _INVALIDITY.get(trial.status)
    return {
        "configuration": trial.config,
        "times": {"runtimes": runtimes},
        "invalidity": "correct" if trial.right else failure,
        "correctness": int(trial.right),
        "measurements": [
            {"name": name, "value": trial.ms(phase), "unit": "ms"}
            for phase, name in names.items()
            if trial.right
        ],
        "objectives": ["time"],
    }


# The JSON of CLBlast's tuners, and of the C++ library CLTune from which they derive

_CLBLAST = "CLBlast or CLTune JSON"

_DTYPES = {
    "16": "float16",
    "32": "float32",
    "64": "float64",
    "3232": "complex64",
    "6464": "complex128",
}
_FACTORS = ("arg_alpha", "arg_beta")


class _ClblastResults:
    def __init__(self, entries: Iterable[Mapping[str, Any]]) -> None:
        self._table, self._kernels = ResultTable(), []
        for entry in entries:
            self._kernels.append(str(entry.get("kernel", "")))
            self._table.add(entry["parameters"], stated(entry["time"]))

    def search(self, header: Mapping[str, Any]) -> StoredSearch:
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
        return table.search(head)


# Telling the formats apart


def read_json(stream: JsonStream, notes: list[str]) -> tuple[str, StoredSearch]:
    """Returns the name of the format and the search. Adds remarks for the user to `notes`."""
    header: dict[str, Any] = {}
    body: ResultTable | _T4Results | _ClblastResults | None = None
    ended = True
    try:
        for key in stream.keys():  # noqa: SIM118
            if key == "cache" and "tune_params_keys" in header:
                _read_cache(stream, header, body := ResultTable())
            elif key == "results":
                entries = stream.items()
                if (first := next(entries, None)) is None:
                    raise ValueError("it has no configs")
                reader = _T4Results if "configuration" in first else _ClblastResults
                body = reader(chain([first], entries))
            else:
                header[key] = stream.value()
    except EOFError:
        if not isinstance(body, ResultTable):
            raise
        ended = False
        notes.append("The run that wrote it had not ended. Its whole entries were read.")
    if body is None and "cache" in header:
        # The file was saved with sorted keys, so the entries came before the parameter names.
        entries_again = JsonStream(io.StringIO(json.dumps(header["cache"])))
        _read_cache(entries_again, header, body := ResultTable())
    match body:
        case ResultTable():
            name, search = _KERNEL_TUNER, body.search(_cache_header(header))
        case _T4Results():
            name, search = _T4, body.search(header, notes)
        case _ClblastResults():
            name, search = _CLBLAST, body.search(header)
        case None:
            raise ValueError("it is JSON, but not Kernel Tuner's cache, T4, CLBlast's or CLTune's")
    if ended and stream.peek():
        raise ValueError("more follows the end of its JSON. Keep one document in a file")
    return name, search
