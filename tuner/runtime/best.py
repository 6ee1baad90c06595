"""Finds the stored winner that answers a request."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from numpy.typing import DTypeLike

from tuner.errors import NotTunedError
from tuner.hardware.device import Device
from tuner.hardware.selection import Selector, matching
from tuner.opencl.discovery import list_devices
from tuner.space import catalog
from tuner.space.problem import Problem, checked_objective
from tuner.space.size import Size, SizeLike, parse_dims
from tuner.space.space import Space, checked_dtype
from tuner.store import lookup
from tuner.store.database import PathLike, database_path, reading
from tuner.store.lookup import StoredSearch
from tuner.trial import OBJECTIVES, Config, Objective, Trial


@dataclass(frozen=True)
class Found:
    """A stored winner. `size`, `objective` and the times are those of the search that found it."""

    config: Config
    match: Literal["exact", "nearest_size"]
    device: Device
    size: Size
    objective: Objective
    time_ms: float
    kernel_ms: float


@dataclass(frozen=True)
class Winner:
    device: Device
    search: StoredSearch
    trial: Trial

    def found(self, exact: bool) -> Found:
        return Found(
            self.trial.config,
            "exact" if exact else "nearest_size",
            self.device,
            self.search.size,
            self.search.objective,
            self.trial.ms(),
            self.trial.ms("kernel_ms"),
        )


def best(
    space: catalog.SpaceLike,
    *,
    device: Selector = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    db: PathLike = None,
) -> Found:
    """The best known config. Raises `NotTunedError` where there is none that may be served."""
    known = catalog.find(space)
    winners = stored_winners(known or str(space), device, objective, database_path(db))
    if dtype is not None:
        wanted = known.size(size, dtype).dtype if known else checked_dtype(dtype).name
        winners = _of_dtype(winners, wanted)
    if known is None:
        return _by_name(winners, size)
    dtypes = {winner.search.size.dtype for winner in winners}
    asked = known.size(size, next(name for name in known.dtypes if name in dtypes))
    if size is None and all(winner.search.size != asked for winner in winners):
        return winners[0].found(exact=True)
    return serve(known, winners, asked)[0]


def stored_winners(
    space: Space | str, selector: Selector, objective: str | None, path: Path
) -> list[Winner]:
    """The winners of the first matching device that has any: by objective, then the newest."""
    objectives = OBJECTIVES if objective is None else (checked_objective(objective),)
    devices = matching(selector, list_devices())
    name = space if isinstance(space, str) else space.name
    with reading(path) as db:
        stored = lookup.searches(db, name) if db else []
        if isinstance(space, str) and not stored:
            raise catalog.unknown(name)
        for device in devices:
            winners = [
                Winner(device, search, trial)
                for search, problem in _current(stored, space, device, objectives)
                if db and (trial := lookup.winner(db, search.id, problem))
            ]
            if winners:
                return sorted(winners, key=lambda winner: objectives.index(winner.search.objective))
    outdated = any(s.device_id == devices[0].id and s.objective in objectives for s in stored)
    why = " Its earlier searches found none, or had another source or driver." if outdated else ""
    under = f" under {objective}" if objective else ""
    raise NotTunedError(
        f"{path} holds no winner for {name} on {devices[0]}{under}.{why} "
        + _remedy(space, devices[0], "--objective", objective)
    )


def _current(
    stored: Sequence[StoredSearch], space: Space | str, device: Device, objectives: Sequence[str]
) -> Iterator[tuple[StoredSearch, Problem | None]]:
    newest: dict[Size, str] = {}
    for search in stored:
        if (search.device_id, search.driver) != (device.id, device.driver):
            continue
        if isinstance(space, str):
            # With only a name to go by, the source that was tuned last counts as current.
            current = newest.setdefault(search.size, search.fingerprint) == search.fingerprint
            if current and search.objective in objectives:
                yield search, None
        elif search.fingerprint == space.fingerprint and search.objective in objectives:
            yield search, Problem(space, search.size, device, search.objective)


def serve(space: Space, winners: Sequence[Winner], size: Size) -> tuple[Found, Problem]:
    """The winner for `size`, or the nearest that the space allows and that is feasible there."""
    winners = _of_dtype(winners, size.dtype)
    # Only `call` has chosen its strategies for a caller's arrays, so it is lent first.
    for winner in sorted(
        winners,
        key=lambda w: (
            w.search.size != size,
            OBJECTIVES.index(w.search.objective),
            size.distance(w.search.size.dims),
        ),
    ):
        exact = winner.search.size == size
        if exact or space.any_size:
            problem = Problem(space, size, winner.device, winner.search.objective)
            if problem.own(winner.trial.config):
                return winner.found(exact), problem
    reason = "is feasible" if space.any_size else "was verified (the space lacks any_size=True)"
    raise NotTunedError(
        f"No winner of {space.name} {reason} at {size.text}. It is tuned for {_sizes(winners)}. "
        + _remedy(space, winners[0].device, "--size", size.text)
    )


def _by_name(winners: Sequence[Winner], size: SizeLike) -> Found:
    for winner in winners:
        dims = winner.search.size.dims
        if parse_dims(size, list(dims)).items() <= dims.items():
            return winner.found(exact=True)
    raise NotTunedError(f"It is tuned only for {_sizes(winners)}. Tune it for {size} too.")


def _of_dtype(winners: Sequence[Winner], dtype: str) -> list[Winner]:
    fitting = [winner for winner in winners if winner.search.size.dtype == dtype]
    if not fitting:
        raise NotTunedError(
            f"There is no winner for {dtype}, only for {_sizes(winners)}. "
            f"Search again with --dtype {dtype}, or convert the arrays."
        )
    return fitting


def _sizes(winners: Sequence[Winner]) -> str:
    return "; ".join(dict.fromkeys(str(winner.search.size) for winner in winners))


def _remedy(space: Space | str, device: Device, flag: str, value: str | None) -> str:
    if isinstance(space, str) or not space.origin:
        return "Tune it first."
    words = [
        "--device",
        device.selector,
        "--space",
        space.origin,
        *([flag, value] if value else []),
    ]
    return f"Run: cltune search {shlex.join(words)}"
