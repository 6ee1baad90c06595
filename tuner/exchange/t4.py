"""Reads and writes T4, the Open Autotuning Results Schema."""

import json
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from tuner.exchange.sheet import Head, Outcome, Sheet, in_ms, stated
from tuner.store.records import TIMES, StoredSearch
from tuner.trial import Status, Trial

NAME = "T4 results"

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


class Results:
    """Trusts `invalidity`, since Kernel Tuner writes a `correctness` of 1 for failures too."""

    def __init__(self, entries: Iterable[Mapping[str, Any]]) -> None:
        self._sheet = Sheet()
        # The rows in the file's own unit, which may be stated only after them.
        self._unscaled: list[int] = []
        for entry in entries:
            self._sheet.add(entry["configuration"], self._outcome(entry))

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
            self._unscaled.append(len(self._sheet.outcomes))
            return stated(amount)
        outcome = stated(amount, in_ms(unit))
        if outcome.time_ms and measured.keys() >= {*_PHASES.values()}:
            phases = {
                key: float(measured[name]["value"]) * in_ms(unit) for key, name in _PHASES.items()
            }
            return Outcome("ok", "", outcome.time_ms, **phases)
        return outcome

    def search(self, header: Mapping[str, Any], notes: list[str]) -> StoredSearch:
        metadata, outcomes = header.get("metadata", {}), self._sheet.outcomes
        if self._unscaled and not metadata.get("timeunit"):
            notes.append("It states no unit, so its times were taken for milliseconds.")
        if (scale := in_ms(metadata.get("timeunit") or "ms")) != 1:
            for row in self._unscaled:
                if time := outcomes[row].time_ms:
                    outcomes[row] = stated(time, scale)
        own = metadata.get("cltune", {})
        return self._sheet.search(Head(**{f.name: str(own.get(f.name, "")) for f in fields(Head)}))


def render(head: Head, trials: Iterable[Trial]) -> str:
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
