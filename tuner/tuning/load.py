"""`load`: finds the devices, and makes a `Tuned`, which may search at a new size."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tuner.errors import RequestError
from tuner.frontends import catalog
from tuner.hardware.device import Device, Selector, is_fastest, pair_named
from tuner.opencl import discovery
from tuner.runtime.best import best
from tuner.runtime.checks import CheckedLookup
from tuner.runtime.devices import contenders, distinct_pair, present_device
from tuner.runtime.placement import Placement, checked_share
from tuner.runtime.query import Query
from tuner.runtime.tuned import Tuned
from tuner.space.argument_types import checked, documented_like
from tuner.space.plan import Arrays
from tuner.store.location import PathLike, database_path
from tuner.store.outputs import output_path
from tuner.store.reader import open_reader, stored_objective
from tuner.store.starter import Paths, added_paths, added_results
from tuner.trial import SHARE, Value


@documented_like(best)
@checked(space=catalog.SPACE)
def load(
    space: catalog.SpaceLike,
    *,
    device: Selector = None,
    objective: str | None = None,
    exact: bool = False,
    tune: float | None = None,
    config: Mapping[str, Value] | None = None,
    context: Any = None,
    queue: Any = None,
    profiling: bool | None = None,
    record: str | os.PathLike[str] | None = None,
    results: Paths = None,
    db: PathLike = None,
) -> Tuned:
    """Returns a function that runs the best known config for the size of each call's arrays.

    Args:
        space: A built-in name, the path of a space's file, a `Space`, or a name given to `define`.
        device: As for `best`. Or `"fastest"`, or two that share each call, as in `"cpu+gpu"`.
        tune: Seconds to search on the first call at a size that has not been tuned.
        config: Your own config, to run after its check. Missing values are the baseline's.
        context: Your own `pyopencl.Context` to run in.
        queue: Your own `pyopencl.CommandQueue` to run on.
        profiling: Whether cltune's own queues profile. By default, only calls on host arrays do.
        record: A CSV file that counts the calls of each size, for `size="@FILE"` in a search.

    Example:
        add = tuner.load("add")
        total = add(np.ones((30, 40), np.float32), np.ones((30, 40), np.float32))
    """
    resolved, path = catalog.resolve(space), database_path(db)
    added = added_paths(results)
    goal = stored_objective(objective, path, added)
    # A wrong file should show now, and not at the first call.
    if added:
        added_results(added)
    pair = pair_named(device, discovery.list_devices)
    if context is None and queue is None:
        chosen = _devices(resolved.name, device, pair, path)
        queues = [(each, discovery.open_queue(each, bool(profiling))) for each in chosen]
    elif pair or is_fastest(device):
        raise RequestError(f"device={device!r} makes its own queues. Leave out context and queue.")
    else:
        queues = [discovery.adopt(context, queue, device, bool(profiling))]
    share, config = _stated_share(config) if pair else (None, config)
    sizes = None if record is None else output_path(record, path, [resolved], added)
    search = None if tune is None else partial(_search, tune, path)
    lookup = partial(CheckedLookup, exact=exact, tune=search, config=config, results=added)
    placement = Placement.of(
        resolved,
        queues,
        path,
        objective=goal,
        lookup=lookup,
        shares=bool(pair),
        stated=share,
        # The user's own queue runs every call, so that they stay in order with the user's commands.
        times_host_calls=profiling is None and queues[0][1] is not queue,
    )
    return Tuned(resolved, placement, sizes)


def _search(seconds: float, db: Path, query: Query, inputs: Arrays) -> None:
    # Imported here, because most programs that call `load` never search.
    from tuner.tuning.batch import tune_for_a_call

    tune_for_a_call(seconds, db, query, inputs)


def _devices(name: str, selector: Selector, pair: tuple[str, str] | None, db: Path) -> list[Device]:
    if is_fastest(selector):
        return contenders(discovery.list_devices())
    with open_reader(db) as reader:
        if pair:
            return distinct_pair(reader, name, pair)
        return [present_device(reader, name, selector)]


def _stated_share(
    config: Mapping[str, Value] | None,
) -> tuple[float | None, Mapping[str, Value] | None]:
    """Returns the share in a user's config, and the rest of it."""
    if config is None or SHARE not in config:
        return None, config
    rest = {name: value for name, value in config.items() if name != SHARE}
    return checked_share(config[SHARE]), rest or None
