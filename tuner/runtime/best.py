"""`best`: looks up a config, and caches the answer until the database changes."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from tuner.errors import NotTunedError, RequestError
from tuner.frontends import catalog
from tuner.hardware.device import Device, Selector, is_fastest
from tuner.objective import objective_rank
from tuner.runtime.devices import contenders, device_for, present_devices
from tuner.runtime.lookup import answers
from tuner.runtime.query import Found, Query, found_in, not_tuned
from tuner.space.argument_types import checked
from tuner.space.size import Size, SizeLike, hashable, parse_stored
from tuner.space.space import BaseSpace, checked_dtype
from tuner.store.database import stamp
from tuner.store.location import PathLike, database_path
from tuner.store.namesakes import is_same_device
from tuner.store.reader import Reader, open_reader, stored_objective
from tuner.store.starter import Paths, added_paths, stamps

_ANSWERS_KEPT = 1024


@checked(space=catalog.SPACE)
def best(
    space: catalog.SpaceLike,
    *,
    device: Selector = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    exact: bool = False,
    results: Paths = None,
    db: PathLike = None,
) -> Found:
    """Looks up the best known config for a device and a size.

    A device that has stored results need not be present, if you give its name.

    Args:
        space: A built-in name, the path of a `.py` file, a `Space`, or the name of a tuned kernel.
        device: A kind such as `"gpu"`, an index, part of a name, a `Device`, or `"fastest"`.
        size: Such as `(1080, 1920)`, `"1080x1920"` or `{"height": 1080}`.
        dtype: One of the space's element types.
        objective: Prefers results of this objective. By default, `"call"` goes first.
        exact: Raises `NotTunedError` unless this device, size and source have been tuned.
        results: Results files, or folders of them, that go in front of the starter results.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.

    Example:
        found = tuner.best("gemm", size=(512, 512, 512))
        print(found.config, found.match)
    """
    path, added = database_path(db), added_paths(results)
    state = (stamp(path), stamps(added))
    known = catalog.find(space)
    # A weak reference, so that the cache does not keep a space's arrays alive.
    subject = weakref.ref(known) if known else str(space)
    element: Any = dtype if dtype is None else checked_dtype(dtype)
    found = _look_up(subject, device, hashable(size), element, objective, exact, path, added, state)
    copies = {name: dict(getattr(found, name)) for name in ("config", "direct", "metrics")}
    return Found(**{**vars(found), **copies})


@lru_cache(_ANSWERS_KEPT)
def _look_up(
    subject: weakref.ref[BaseSpace] | str,
    selector: Selector,
    size: SizeLike,
    dtype: Any,
    objective: str | None,
    exact: bool,
    path: Path,
    added: tuple[Path, ...],
    state: object,
) -> Found:
    goal = stored_objective(objective, path, added)
    space = subject if isinstance(subject, str) else subject()
    assert space is not None
    if is_fastest(selector):
        return _fastest(
            lambda each: _look_up(subject, each, size, dtype, objective, exact, path, added, state)
        )
    with open_reader(path, added) as reader:
        device = device_for(reader, space if isinstance(space, str) else space.name, selector)
        if isinstance(space, str):
            return _by_name(reader, space, device, size, dtype, goal, exact)
        query = Query(space, size_for(reader, space, device, size, dtype), device, goal)
        found = query.with_direct(next(answers(reader, query)))
    # A stale result is checked before it is returned. That needs the device.
    if found._stale and device.is_here:
        from tuner.runtime.checks import CheckedLookup

        return CheckedLookup(path, exact, results=added).choose(query)[0]
    if exact and not found.is_exact:
        raise not_tuned(query, found)
    return found


def _fastest(look_up: Callable[[Selector], Found]) -> Found:
    """`best` runs nothing. So each device needs a time that the user has measured at this size."""
    found, refusals = [], []
    devices: Sequence[Selector] = contenders(present_devices()) or [None]
    for device in devices:
        try:
            found.append(look_up(device))
        except RequestError as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    if len(found) == 1:
        return found[0]
    timed = [each for each in found if each.is_exact and not each.starter]
    if len(timed) < len(found) or len({(each.size, each.objective) for each in timed}) != 1:
        raise NotTunedError(
            "Not every device is tuned at this size, so the fastest is not known. Search with "
            '--device all, or call load(device="fastest"), which times the devices itself.'
        )
    return min(timed, key=lambda each: each.time_ms or math.inf)


def size_for(
    reader: Reader, space: BaseSpace, device: Device, size: SizeLike, dtype: DTypeLike | None
) -> Size:
    """Fills in a missing size or dtype: with the default, unless the user has tuned only others."""
    asked = space.size(size, dtype)
    if size is not None and dtype is not None:
        return asked
    mine = {"space": space.name, "fingerprint": space.fingerprint}
    added = [
        search
        for search in reader.added(space.name)
        if is_same_device(search.device, device) and search.fingerprint == space.fingerprint
    ]
    # The many sizes of a range search are only samples, so none of them stands in for the default.
    has_rule = size is None and (reader.own_rules(space.name) or reader.added_rules(space.name))
    for sized in [{"size": asked.text}, *([] if has_rule else [{}])]:
        for name in space.dtypes if dtype is None else [asked.dtype]:
            fitting = (s for s in added if s.size.dtype == name)
            fitting = (s for s in fitting if not sized or s.size.dims == asked.dims)
            for search in chain(reader.own_on(device, 1, **mine, **sized, dtype=name), fitting):
                tuned = Size(search.size.dims if size is None else asked.dims, name, asked.defaults)
                return asked if space.broken_limit(tuned) else tuned
    return asked


def _by_name(
    reader: Reader,
    name: str,
    device: Device,
    size: SizeLike,
    dtype: DTypeLike | None,
    objective: str | None,
    exact: bool,
) -> Found:
    """Looks up a name without its space. That can only answer for a tuned device and size."""
    stored = [*reader.own(space=name), *reader.added(name)]
    if not stored:
        raise catalog.unknown(name)
    here = [search for search in stored if is_same_device(search.device, device)]
    # The source that was tuned last counts as current.
    current = {search.size: search.fingerprint for search in reversed(here)}
    fitting = [
        search
        for search in here
        if search.fingerprint == current[search.size]
        and objective in (None, search.objective)
        and (dtype is None or checked_dtype(dtype).name == search.size.dtype)
        and parse_stored(size, search.size.dims).items() <= search.size.dims.items()
        and (search.driver == device.driver or not exact)
    ]
    fitting.sort(key=lambda s: (s.driver != device.driver, objective_rank(s.objective)))
    for search in fitting:
        for candidate in search.candidates():
            same = search.driver == device.driver
            return found_in(search, candidate, "exact" if same else "other_driver", device)
    sizes = "; ".join(dict.fromkeys(f"{s.size} under {s.objective}" for s in here)) or "nothing"
    raise NotTunedError(
        f"No winner of {name} fits. On {device} it was searched for {sizes}. "
        "Tune it, or give the space itself: a name alone finds only exact sizes."
    )
