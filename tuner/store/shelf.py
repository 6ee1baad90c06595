"""Everything that is known: the user's database, and behind it the starter results."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from tuner import folders
from tuner.errors import RequestError, suggestion
from tuner.hardware.device import Device
from tuner.space.problem import Problem
from tuner.store import devices, lookup, results_file
from tuner.store.database import reading
from tuner.store.results_file import DeviceResults
from tuner.store.stored import RECENT_TRIALS, StoredProbe, StoredSearch
from tuner.trial import Trial

_HISTORY_SEARCHES = 8


def starter_results() -> list[DeviceResults]:
    return _read_folder(os.environ.get("CLTUNE_RESULTS", ""))


@cache
def _read_folder(given: str) -> list[DeviceResults]:
    folder = Path(given).expanduser() if given else folders.RESULTS
    if not folder.is_dir():
        raise RequestError(f"CLTUNE_RESULTS names {folder}, which is no folder. Mend or unset it.")
    files = sorted(path for path in folder.iterdir() if path.suffix == ".jsonl")
    # Copying from a Mac can leave "._" files beside the real ones.
    return [results_file.read(path) for path in files if not path.name.startswith(".")]


class Shelf:
    def __init__(self, db: Database | None) -> None:
        self._db = db

    def own(self, most: int = -1, /, **equal: str) -> list[StoredSearch]:
        """The user's searches whose columns have the given values, the latest first."""
        allowed = {column: [value] for column, value in equal.items()}
        if wanted := equal.get("device_id"):
            allowed["device_id"] += [old for old, new in self._new_ids.items() if new == wanted]
        return [*lookup.searches(self._db, most, allowed).values()] if self._db else []

    @cached_property
    def _new_ids(self) -> dict[str, str]:
        stored = devices.read(self._db) if self._db else {}
        return {key: device.id for key, device in stored.items() if key != device.id}

    def searches(self, space: str) -> list[StoredSearch]:
        shipped = (s for results in starter_results() for s in results.searches if s.space == space)
        return [*self.own(space=space), *shipped]

    def require(self, space: str) -> list[StoredSearch]:
        if searches := self.searches(space):
            return searches
        raise RequestError(
            f"No search of {space!r} is stored. {suggestion(space, self.space_names())} "
            "Run `cltune search` or `cltune import` first."
        )

    def space_names(self) -> list[str]:
        """The user's own first."""
        shipped = (search for results in starter_results() for search in results.searches)
        own = sorted({search.space for search in self.own()})
        return [*dict.fromkeys([*own, *sorted(search.space for search in shipped)])]

    def own_probe(self, device: Device) -> Mapping[str, Any] | None:
        own = lookup.probes(self._db) if self._db else []
        return next((p.figures for p in own if p.model == device.model), None)

    def probes(self) -> list[StoredProbe]:
        """One for each device and driver: the user's latest, or else the starter results'."""
        own = lookup.probes(self._db) if self._db else []
        shipped = [probe for results in starter_results() for probe in results.probes]
        return [*{p.model: p for p in reversed([*own, *shipped])}.values()]

    def history(self, problem: Problem) -> list[list[Trial]]:
        """The trials of the space's other searches that are most like this one."""
        device, space = problem.device, problem.space
        this = (space.fingerprint, device.model, problem.size, problem.objective)

        def unlikeness(search: StoredSearch) -> tuple[object, ...]:
            comparable = search.size.dims.keys() == problem.size.dims.keys()
            return (
                search.device.id != device.id,
                search.fingerprint != space.fingerprint,
                search.size.dtype != problem.size.dtype,
                problem.size.distance(search.size.dims) if comparable else math.inf,
            )

        others = [
            s
            for s in self.searches(space.name)
            if s.starter or (s.fingerprint, s.model, s.size, s.objective) != this
        ]
        # What suits a GPU is slow on a CPU, so another kind is only better than nothing.
        others = [s for s in others if s.device.kind == device.kind] or others
        tried = (search.trials(RECENT_TRIALS) for search in sorted(others, key=unlikeness))
        return list(islice((t for t in tried if any(x.right for x in t)), _HISTORY_SEARCHES))


@contextmanager
def opened(path: Path) -> Iterator[Shelf]:
    with reading(path) as db:
        yield Shelf(db)
