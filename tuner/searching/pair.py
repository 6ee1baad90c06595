"""A search on two devices: tunes each, and then the share of a call that each should get."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner.errors import RequestError
from tuner.hardware.device import Device, one_of_each_model
from tuner.measure.pool import WorkerPool
from tuner.measure.setup import Clock
from tuner.opencl.discovery import open_queue
from tuner.runtime.devices import distinct_pair
from tuner.runtime.placement import ARRAY_KINDS, Placement, Timed, checked_share
from tuner.space.plan import Arrays
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.store.database import database_path, writing
from tuner.store.reader import open_reader
from tuner.store.writer import add_shares
from tuner.trial import SHARE, slower
from tuner.tuning.batch import run_search
from tuner.tuning.request import DEFAULT_SECONDS, Options
from tuner.tuning.result import Interrupted, Result

# The parts of the time for each device's search, and for the rounds of each kind of arrays.
_EACH_DEVICE, _EACH_KIND, _LEAST_SECONDS = 0.4, 0.02, 0.2


def search_pair(
    space: Space, selectors: tuple[str, str], size: Any, options: Options, started: WorkerPool
) -> Result:
    clock, sized, path = Clock(), options.size(space, size), database_path(options.db)
    if options.objective != "call" or not isinstance(sized, Size):
        raise RequestError(
            "Two devices share whole calls of one size. For a range or another objective, search "
            "each device on its own. load() then times the shares itself."
        )
    values = dict(options.set or {})
    shares = _listed(values.pop(SHARE)) if SHARE in values else None
    seconds = options.time or (None if options.trials else DEFAULT_SECONDS)
    own = replace(options, set=values, time=seconds and _EACH_DEVICE * seconds)
    with open_reader(path) as reader:
        devices = distinct_pair(reader, space.name, selectors)
    # A mistake for the second device must show before the first is searched.
    setup, _ = (own.task(space, sized, device).setup for device in devices)
    if setup.may_need_real_inputs:
        raise RequestError(
            f"Random values may not be valid inputs of {space.name}. Give inputs, or a fill."
        )
    first, *others = one_of_each_model(devices)
    results = {first.model: run_search(space, first, size, own, None, started=started)}
    results |= {other.model: run_search(space, other, size, own, None) for other in others}
    parts = [replace(results[device.model], device=device) for device in devices]
    faster = min(parts, key=lambda part: part.best.ms())
    rounds_seconds = max(_EACH_KIND * (seconds or clock.elapsed), _LEAST_SECONDS)
    try:
        timed, is_shareable = _time_shares(faster, devices, setup.given, shares, rounds_seconds)
    except KeyboardInterrupt:
        raise Interrupted(faster) from None
    plain, direct = timed["ordinary"], timed["direct"]
    unshared = f"{space.name} cannot be split at this size, so a call runs on one device."
    return replace(
        faster,
        best=plain.best,
        baseline=plain.alone,
        ties=[],
        finalists=[],
        trials=plain.trials,
        resumed=0,
        seconds={"total": clock.elapsed},
        roofline=None,
        notes=[] if is_shareable else [unshared],
        direct=direct.best,
        direct_gain=plain.best.ms() / direct.best.ms() if slower(plain.best, direct.best) else 1.0,
        parts=parts,
    )


def _listed(given: Any) -> list[float]:
    values = given.split(",") if isinstance(given, str) else given
    return [*map(checked_share, values if hasattr(values, "__iter__") else [values])]


def _time_shares(
    like: Result,
    devices: Sequence[Device],
    given: Arrays,
    shares: Sequence[float] | None,
    seconds: float,
) -> tuple[dict[str, Timed], bool]:
    """Stores a share for each kind of arrays. Also returns whether a call can be split at all."""
    space, size, path = like.space, like.size, database_path(like.db)
    queues = [(device, open_queue(device)) for device in devices]
    placement = Placement.of(space, queues, path, shares=True)
    subject = {"space": space.name, "size": size.text, "dtype": size.dtype}
    subject["devices"] = " + ".join(device.name for device in devices)
    timed, rows = {}, []
    for kind in ARRAY_KINDS:
        request = placement.sample_request(size, kind, given)
        timed[kind] = own = placement.timed(request, seconds, shares)
        found = {"share": own.best.config[SHARE], "time_ms": own.best.time_ms}
        rows.append({"key": placement.key(request), **subject, "arrays": kind, **found})
    with writing(path) as db:
        add_shares(db, rows)
    return timed, request.can_share
