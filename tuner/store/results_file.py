"""A device's searches, rules and probe as text: JSON, a line for each trial.

The first line names the format and the device. Each search is an object, and its trials are the
arrays that follow. docs/results.md describes the fields.
"""

import json
import re
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from tuner.errors import RequestError
from tuner.space.size import Size
from tuner.store.migrations import current_device
from tuner.store.records import (
    DEVICE_COLUMNS,
    TIMES,
    StoredDevice,
    StoredProbe,
    StoredRule,
    StoredSearch,
    StoredTrial,
    checked_search,
    checked_trial,
)
from tuner.system.files import decoded
from tuner.text import printable
from tuner.trial import Trial

# Gives a context in which an error from damaged content names the file.
Blaming = Callable[[], AbstractContextManager[None]]

FORMAT, VERSION = "cltune-results", 3
MAX_BYTES = 256 * 2**20
# These two also hold for other tuners' files. Blank lines count.
MAX_LINES, MAX_SEARCHES = 5_000_000, 50_000
_LONGEST_LINE = 2**24
_OBJECT_LINE = re.compile(r"\n[ \t]*(\{[^\n]*)")
_MISSHAPEN = (LookupError, TypeError, AttributeError, ArithmeticError)
_UNREADABLE = (OSError, EOFError, zlib.error, sqlite3.Error, RecursionError, MemoryError)


@dataclass(frozen=True)
class DeviceResults:
    """What one results file holds."""

    device: StoredDevice
    driver: str
    searches: Sequence[StoredSearch]
    probe: Mapping[str, Any] | None
    rules: Sequence[StoredRule] = ()

    @property
    def probes(self) -> list[StoredProbe]:
        if not self.probe:
            return []
        return [StoredProbe(self.device, self.driver, self.probe, starter=True)]


def render(results: DeviceResults) -> str:
    device = {**results.device.row(), "limits": json.loads(results.device.limits)}
    lines: list[Any] = [
        {"format": FORMAT, "version": VERSION, "device": device, "driver": results.driver}
    ]
    lines += [{"probe": name, "value": value} for name, value in (results.probe or {}).items()]
    rules = sorted(results.rules, key=lambda r: (r.space, r.rule.sizes, r.dtype, r.objective))
    lines += [{"rule": stored.row()} for stored in rules]
    for search in sorted(results.searches, key=lambda s: (s.space, str(s.size), s.objective)):
        if winner := next(search.candidates(), None):
            lines += _search_lines(search, winner)
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def _search_lines(search: StoredSearch, winner: StoredTrial) -> Iterator[Any]:
    names = list(winner.config)

    def row(trial: Trial) -> list[Any]:
        times = [getattr(trial, name) for name in TIMES]
        rounded = [None if ms is None else _rounded(ms) for ms in times]
        values: list[Any] = [*(trial.config.get(name) for name in names), trial.status, *rounded]
        if trial.metrics or trial.launch_ms:
            values.append(trial.metrics)
        if trial.launch_ms:
            values.append({kernel: _rounded(ms) for kernel, ms in trial.launch_ms.items()})
        return values

    line = {
        "space": search.space,
        "size": search.size.text,
        "dtype": search.size.dtype,
        "objective": search.objective,
        "fingerprint": search.fingerprint,
        "flops": search.flops,
        "bytes": search.traffic,
        "columns": [*names, "status", *TIMES],
        "winner": row(winner),
        "plan_key": winner.plan_key,
        "run_offs": [[*map(row, entrants)] for entrants in search.run_offs() if len(entrants) > 1],
    }
    if direct := search.direct():
        line["direct"] = row(direct)
    yield line
    yield from map(row, search.read_trials(None))


def _rounded(ms: float) -> float:
    return float(f"{ms:.4g}")


def read(path: Path) -> DeviceResults:
    """Trials are parsed only when they are asked for."""
    with blaming(path), decoded(path.open("rb")) as stream:
        return parse(stream, path.stat().st_size, partial(blaming, path))


def require_at_most(most: int, count: int, things: str, remedy: str = "Split it") -> None:
    if count > most:
        raise ValueError(f"it is over the limit of {most:,} {things}. {remedy}")


def _loads(line: str) -> Any:
    require_at_most(_LONGEST_LINE, len(line), "characters in a line", "Shorten that")
    return json.loads(line)


def parse(stream: TextIO, nbytes: int, blaming: Blaming) -> DeviceResults:
    (head, _), *sections = _sections(stream, nbytes) or [({}, "")]
    if head.get("format") != FORMAT:
        raise ValueError("its first line does not name the format")
    if head["version"] > VERSION:
        raise ValueError(f"its version {head['version']} needs a newer cltune")
    names = {name: str(head["device"][name]) for name in DEVICE_COLUMNS}
    limits = json.dumps(head["device"].get("limits", {}))
    device, driver = current_device(StoredDevice(**names, limits=limits)), str(head["driver"])
    searches, probe, rules = [], {}, []
    for line, body in sections:
        if "probe" in line:
            probe[line["probe"]] = line["value"]
        elif "rule" in line:
            rules.append(StoredRule.of(line["rule"], device, driver, starter=True))
        else:
            searches.append(_search(blaming, device, driver, line, body))
    return DeviceResults(device, driver, searches, probe or None, rules)


def _sections(stream: TextIO, nbytes: int) -> list[tuple[dict[str, Any], str]]:
    """Returns each line that is an object, with the unparsed text up to the next such line."""
    # A pipe or a device does not tell its size, so the text is measured too.
    text = "" if nbytes > MAX_BYTES else "\n" + stream.read(MAX_BYTES + 1)
    if max(nbytes, len(text) - 1) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB for a results file")
    require_at_most(MAX_LINES, text.count("\n"), "lines")
    found = list(islice(_OBJECT_LINE.finditer(text), MAX_SEARCHES + 1))
    require_at_most(MAX_SEARCHES, len(found), "searches")
    ends = [match.start() for match in found[1:]] + [len(text)]
    return [
        (_loads(match[1]), text[match.end() : end]) for match, end in zip(found, ends, strict=False)
    ]


def _search(
    blaming: Blaming, device: StoredDevice, driver: str, line: dict[str, Any], body: str
) -> StoredSearch:
    trial = partial(_trial, line["columns"][: -1 - len(TIMES)])
    winner = StoredTrial.of(trial(line["winner"]), str(line["plan_key"]))
    if not winner.right:
        raise ValueError(f"the winner of {line['space']!r} has a wrong status or time")
    direct = trial(line["direct"]) if "direct" in line else None
    if direct and not direct.right:
        raise ValueError(f"the direct winner of {line['space']!r} has a wrong status or time")

    def trials(most: int | None) -> Iterator[Trial]:
        with blaming():
            lines = [text for text in body.splitlines() if text.strip()]
            for text in lines[-most:] if most else lines:
                yield trial(_loads(text))

    def candidates() -> Iterator[StoredTrial]:
        yield winner
        for other in sorted((t for t in trials(None) if t.status == "ok"), key=Trial.ms):
            yield StoredTrial.of(other)

    def run_offs() -> list[list[Trial]]:
        with blaming():
            return [[*map(trial, entrants)] for entrants in line.get("run_offs", [])]

    search = StoredSearch(
        space=line["space"],
        fingerprint=line["fingerprint"],
        device=device,
        driver=driver,
        size=Size.parse(line["size"], line["dtype"]),
        objective=line["objective"],
        flops=line["flops"],
        traffic=line["bytes"],
        starter=True,
        candidates=candidates,
        read_trials=trials,
        run_offs=run_offs,
        direct=lambda: direct,
    )
    return checked_search(search)


def _trial(names: Sequence[str], row: Sequence[Any]) -> Trial:
    end = len(names) + 1 + len(TIMES)
    # The metrics may follow the columns, and the launches' times may follow those.
    extras = row[end:]
    if len(row) < end or len(extras) > 2 or not all(isinstance(x, dict) for x in extras):
        raise ValueError(f"the trial {json.dumps(row)} does not fit its search's columns")
    metrics = extras[0] if extras else {}
    launch_ms = extras[1] if len(extras) > 1 else {}
    values, status, times = row[: len(names)], row[len(names)], row[len(names) + 1 : end]
    timed = dict(zip(TIMES, times, strict=True))
    config = dict(zip(names, values, strict=True))
    return checked_trial(Trial(config, status, metrics=metrics, launch_ms=launch_ms, **timed))


def blaming(path: Path) -> AbstractContextManager[None]:
    remedy = "Write it again with `cltune export --format results --out FILE`, or move it away."
    return naming_the_file(f"the results file {path}", remedy)


@contextmanager
def naming_the_file(label: str, remedy: str) -> Iterator[None]:
    """Turns any error from reading a damaged file into a `RequestError` that names the file."""
    try:
        yield
    except RequestError:
        raise
    except (ValueError, *_UNREADABLE, *_MISSHAPEN) as error:
        cause = printable(_cause(error)).rstrip(".")
        raise RequestError(f"Cannot read {label}: {cause}. {remedy}") from None


def _cause(error: BaseException) -> str:
    match error:
        case UnicodeDecodeError():
            return "it is not UTF-8 text. Save it as UTF-8"
        case json.JSONDecodeError() if rest := error.doc[error.pos :].strip():
            return f"its JSON is broken at {rest[:30]!r}"
        case json.JSONDecodeError() | EOFError() | zlib.error():
            return "it is cut short, or damaged"
        case OSError():
            return error.strerror or str(error)
        case RecursionError():
            return "it is nested too deeply"
        case MemoryError():
            return "there is not enough memory for it. Split it"
        case KeyError():
            return f"the field {error} is missing"
    return "a field holds the wrong kind of value" if isinstance(error, _MISSHAPEN) else str(error)
