"""A device's searches and its probe as text: JSON, a line for each trial.

The first line names the format and the device. Each search is an object, and its trials are the
arrays that follow. docs/results.md describes the fields.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

from tuner.errors import RequestError
from tuner.space.size import Size
from tuner.store.stored import TIMES, Candidate, StoredDevice, StoredSearch, as_trial
from tuner.trial import OBJECTIVES, Status, Trial

FORMAT, VERSION = "cltune-results", 1
MAX_BYTES = 64 * 2**20
_OBJECT_LINE = re.compile(r"\n[ \t]*(\{[^\n]*)")


@dataclass(frozen=True)
class DeviceResults:
    device: StoredDevice
    driver: str
    searches: Sequence[StoredSearch]
    probe: Mapping[str, Any] | None


def render(results: DeviceResults) -> str:
    head = {"format": FORMAT, "version": VERSION, "device": asdict(results.device)}
    lines: list[Any] = [{**head, "driver": results.driver}]
    lines += [{"probe": name, "value": value} for name, value in (results.probe or {}).items()]
    for search in sorted(results.searches, key=lambda s: (s.space, str(s.size), s.objective)):
        if winner := next(search.candidates(), None):
            lines += _search_lines(search, winner)
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def _search_lines(search: StoredSearch, winner: Candidate) -> Iterator[Any]:
    names = list(winner.trial.config)

    def row(trial: Trial) -> list[Any]:
        times = [getattr(trial, name) for name in TIMES]
        rounded = [None if ms is None else float(f"{ms:.4g}") for ms in times]
        return [*(trial.config.get(name) for name in names), trial.status, *rounded]

    yield {
        "space": search.space,
        "size": search.size.text,
        "dtype": search.size.dtype,
        "objective": search.objective,
        "fingerprint": search.fingerprint,
        "flops": search.flops,
        "bytes": search.traffic,
        "columns": [*names, "status", *TIMES],
        "winner": row(winner.trial),
        "plan_key": winner.plan_key,
    }
    yield from map(row, search.trials())


def read(path: Path) -> DeviceResults:
    """Trials are parsed only when they are asked for."""
    with _blaming(path):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is over the limit of 64 MiB")
        text = "\n" + path.read_text(encoding="utf-8-sig")
        found = list(_OBJECT_LINE.finditer(text))
        head, *objects = [json.loads(match[1]) for match in found] or [{}]
        if head.get("format") != FORMAT:
            raise ValueError("its first line does not name the format")
        if head["version"] > VERSION:
            raise ValueError(f"its version {head['version']} needs a newer cltune")
        device = StoredDevice(**{name: str(value) for name, value in head["device"].items()})
        ends = [match.start() for match in found[2:]] + [len(text)]
        searches = [
            _search(path, device, str(head["driver"]), line, text[match.end() : end])
            for line, match, end in zip(objects, found[1:], ends, strict=False)
            if "probe" not in line
        ]
        probe = {line["probe"]: line["value"] for line in objects if "probe" in line}
        return DeviceResults(device, str(head["driver"]), searches, probe or None)


def _search(
    path: Path, device: StoredDevice, driver: str, line: dict[str, Any], body: str
) -> StoredSearch:
    trial = partial(_trial, line["columns"][: -1 - len(TIMES)])
    winner = Candidate(trial(line["winner"]), str(line["plan_key"]))
    size = Size.parse(line["size"], line["dtype"])
    if line["objective"] not in OBJECTIVES or min(size.dims.values(), default=1) < 1:
        raise ValueError(f"the search of {line['space']} has a wrong objective or size")

    def trials() -> list[Trial]:
        with _blaming(path):
            return [trial(json.loads(text)) for text in body.splitlines() if text.strip()]

    def candidates() -> Iterator[Candidate]:
        yield winner
        for other in sorted((t for t in trials() if t.status == "ok"), key=Trial.ms):
            yield Candidate(other, "")

    return StoredSearch(
        line["space"],
        line["fingerprint"],
        device,
        driver,
        size,
        line["objective"],
        line["flops"],
        line["bytes"],
        starter=True,
        candidates=candidates,
        trials=trials,
    )


def _trial(names: Sequence[str], row: Sequence[Any]) -> Trial:
    values, status, times = row[: len(names)], row[len(names)], row[len(names) + 1 :]
    timed = dict(zip(TIMES, times, strict=True))
    trial = as_trial(dict(zip(names, values, strict=True)), {"status": status, **timed})
    sound = not trial.right or (0 < trial.ms() < math.inf and 0 < trial.ms("kernel_ms") < math.inf)
    if status not in get_args(Status) or not sound:
        raise ValueError(f"the trial {json.dumps(row)} has a wrong status or time")
    return trial


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise RequestError(
            f"Cannot read the results file {path}: {cause}. "
            "Write it again with `cltune export --format results`, or move it away."
        ) from None
