"""Reads and writes T4, the Open Autotuning Results Schema."""

import json
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

from tuner.formats.cells import in_ms
from tuner.formats.columns import time_name
from tuner.formats.table import (
    Header,
    ResultTable,
    RowResult,
    objective_note,
    read_metadata,
    stated,
)
from tuner.objective import deciding_metric
from tuner.store.records import TIMES, StoredSearch
from tuner.trial import ENERGY_J, WATTS, Status, Trial

_FAILURES: dict[str, Status] = {
    "compile": "compile_error",
    "runtime": "launch_error",
    "correctness": "wrong",
    "timeout": "timeout",
    "constraints": "failed",
}
# T4 has no word for these, so cltune writes its own beside "runtime".
_OWN_FAILURES: dict[str, Status] = {"crash": "crash", "failed": "failed"}
_INVALIDITY = {status: word for word, status in _FAILURES.items() if status not in _OWN_FAILURES}
_UNITS = {ENERGY_J: "J", WATTS: "W"}
_PHASES = {phase: phase.removesuffix("_ms") for phase in TIMES[1:]}


def read(
    entries: Iterable[Mapping[str, Any]], header: Mapping[str, Any], notes: list[str]
) -> list[StoredSearch]:
    return _T4Reader(entries).searches(header, notes)


class _T4Reader:
    """Goes by `invalidity` first, because Kernel Tuner writes `correctness: 1` for failures too."""

    def __init__(self, entries: Iterable[Mapping[str, Any]]) -> None:
        self._table = ResultTable()
        # The rows whose time is in the file's overall unit. That unit may be stated after them.
        self._unscaled: list[int] = []
        self._incorrect: list[int] = []
        self._other_objectives: set[str] = set()
        for entry in entries:
            self._table.add(entry["configuration"], self._outcome(entry))

    def _outcome(self, entry: Mapping[str, Any]) -> RowResult:
        word, row = entry["invalidity"].lower(), len(self._table.outcomes)
        if word != "correct":
            if word not in _FAILURES:
                raise ValueError(f"{word!r} is no invalidity of T4's")
            if own := _OWN_FAILURES.get(entry.get("cltune_status", "")):
                return RowResult(own)
            return RowResult(_FAILURES[word], word)
        if entry.get("correctness") == 0:
            self._incorrect.append(row)
        measured = {each["name"]: each for each in entry.get("measurements", ())}
        amount, unit = self._time(entry, measured)
        if isinstance(amount, list):
            amount = statistics.fmean(amount) if amount else None
        if not unit:
            self._unscaled.append(row)
            return stated(amount)
        outcome = stated(amount, in_ms(unit))
        if outcome.time_ms and measured.keys() >= {*_PHASES.values()}:
            up, kernel, down = (float(measured[x]["value"]) * in_ms(unit) for x in _PHASES.values())
            return RowResult("ok", "", outcome.time_ms, up, kernel, down)
        return outcome

    def _time(self, entry: Mapping[str, Any], measured: Mapping[str, Any]) -> tuple[Any, str]:
        """The objective if that is a time, else the measurement that is, else the `runtimes`."""
        objectives = [each for each in entry.get("objectives", ()) if isinstance(each, str)]
        ranks, units = {}, {}
        for name, each in measured.items():
            unit = each.get("unit") or ""
            time = time_name(name) or (unit and time_name(f"{name} [{unit}]"))
            if time and (name in objectives or (time.rank is not None and time.is_sure)):
                ranks[name] = (name not in objectives, time.rank or 0)
                units[name] = unit or time.unit
        if objectives and objectives[0] not in ranks and not time_name(objectives[0]):
            self._other_objectives.add(objectives[0])
        if not ranks:
            return entry["times"].get("runtimes"), ""
        best = min(ranks, key=ranks.__getitem__)
        return measured[best]["value"], units[best]

    def searches(self, header: Mapping[str, Any], notes: list[str]) -> list[StoredSearch]:
        head, unit = read_metadata(header)
        outcomes = self._table.outcomes
        if self._unscaled and not unit:
            notes.append("It states no unit, so its times were taken for milliseconds.")
        self._table.scale(self._unscaled, in_ms(unit or "ms"))
        timed = sum(outcome.status == "ok" for outcome in outcomes)
        if self._other_objectives and not timed:
            raise ValueError(f"it has {min(self._other_objectives)}, and no times. Add the times")
        notes += map(objective_note, sorted(self._other_objectives))
        if self._incorrect and len(self._incorrect) >= timed:
            notes.append("Its correctness is 0 throughout, which was taken for: not checked.")
        else:
            for row in self._incorrect:
                outcomes[row] = RowResult("wrong", "correctness")
        if own := header.get("metadata", {}).get("cltune"):
            head = Header(**{field.name: str(own.get(field.name, "")) for field in fields(Header)})
        return [self._table.search(head)]


def render(head: Header, trials: Iterable[Trial]) -> str:
    metadata = json.dumps({"timeunit": "milliseconds", "cltune": vars(head)})
    goal = deciding_metric(head.objective)
    objectives = [goal, "time"] if goal else ["time"]
    results = ",\n".join(json.dumps({**_entry(x), "objectives": objectives}) for x in trials)
    return f'{{"schema_version": "1.0.0", "metadata": {metadata}, "results": [\n{results}\n]}}\n'


def _entry(trial: Trial) -> dict[str, Any]:
    runtimes = [sample.time_ms for sample in trial.samples]
    if trial.right and not runtimes:
        runtimes = [trial.ms()]
    entry = {
        "configuration": trial.config,
        "times": {"runtimes": runtimes},
        "invalidity": _invalidity(trial),
    }
    own_status = {"cltune_status": trial.status} if trial.status in _OWN_FAILURES else {}
    measurements = [{"name": n, "value": x, "unit": unit} for n, x, unit in _measurements(trial)]
    return {**entry, **own_status, "correctness": int(trial.right), "measurements": measurements}


def _invalidity(trial: Trial) -> str:
    if trial.right:
        return "correct"
    # A trial that was imported from T4 has that file's word as its message.
    if trial.message in _FAILURES:
        return trial.message
    return _INVALIDITY.get(trial.status, "runtime")


def _measurements(trial: Trial) -> Iterator[tuple[str, float, str]]:
    """Yields each name, value and unit."""
    if trial.right:
        yield "time", trial.ms(), "ms"
        if trial.time_ms != trial.kernel_ms:
            for phase, name in _PHASES.items():
                yield name, trial.ms(phase), "ms"
    for name, figure in trial.metrics.items():
        yield name, figure, _UNITS.get(name, "")
