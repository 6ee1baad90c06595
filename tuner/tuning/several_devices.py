"""What a search does with several devices once each is tuned.

`search_pair` finds the share of a call that each of two devices should get. `fastest_devices` tells
which device wins, and from which size.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tuner import text
from tuner.errors import CltuneError, RequestError
from tuner.hardware.device import Device, one_of_each_model
from tuner.measure.client import WorkerPool
from tuner.measure.setup import Clock
from tuner.opencl.discovery import open_queue
from tuner.runtime.devices import distinct_pair
from tuner.runtime.placement import ARRAY_KINDS, OnDevice, Placement, TimedChoices, checked_share
from tuner.space.plan import Arrays
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.store.database import writing
from tuner.store.location import database_path
from tuner.store.reader import open_reader
from tuner.store.writer import add_shares
from tuner.trial import SHARE
from tuner.tuning.batch import run_search
from tuner.tuning.explore import DEFAULT_SECONDS
from tuner.tuning.interrupted import Interrupted
from tuner.tuning.options import Options
from tuner.tuning.result import Result, device_names
from tuner.tuning.run_off import clear_gain

# The parts of the time for each device's search, and for the rounds of each kind of arrays.
_EACH_DEVICE, _EACH_KIND, _LEAST_SECONDS = 0.4, 0.02, 0.2

# For each size in rising order, each device's time.
Times = Mapping[Size, Mapping[Device, float]]

# A shorter dimension, such as a filter's length, is not scaled.
_LEAST_LENGTH, _LEAST_ELEMENTS = 64, 64 * 64
# Going down in size, a device keeps the lead until another is this much faster.
_CLEAR = 1.1


def search_pair(
    space: BaseSpace, selectors: tuple[str, str], size: Any, options: Options, started: WorkerPool
) -> Result:
    clock, sized, path = Clock(), options.size(space, size), database_path(options.db)
    if options.objective != "call" or not isinstance(sized, Size):
        raise RequestError(
            "Two devices share whole calls of one size. For a range or another objective, search "
            "each device on its own. load() then times the shares itself."
        )
    values = dict(options.set or {})
    shares = _listed_shares(values.pop(SHARE)) if SHARE in values else None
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
    results = {first.model: run_search(space, first, size, own, started=started)}
    results |= {other.model: run_search(space, other, size, own) for other in others}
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
        trials=list(plain.trials.values()),
        resumed=0,
        seconds={"total": clock.elapsed},
        roofline=None,
        notes=[] if is_shareable else [unshared],
        direct=direct.best,
        direct_gain=clear_gain(direct.best, plain.best),
        parts=parts,
    )


def _listed_shares(given: Any) -> list[float]:
    values = given.split(",") if isinstance(given, str) else given
    return [*map(checked_share, values if hasattr(values, "__iter__") else [values])]


def _time_shares(
    like: Result,
    devices: Sequence[Device],
    given: Arrays,
    shares: Sequence[float] | None,
    seconds: float,
) -> tuple[dict[str, TimedChoices], bool]:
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


def fastest_devices(
    searches: Sequence[Result], times_more_sizes: bool, say: Callable[[str], None]
) -> list[str]:
    """A sentence for each space. `times_more_sizes` times whole calls at smaller sizes too."""
    by_space: dict[object, list[Result]] = defaultdict(list)
    for result in searches:
        by_space[result.space, result.size.dtype].append(result)
    names, sentences = device_names(searches), []
    for own in by_space.values():
        space, devices = own[0].space, [*dict.fromkeys(result.device for result in own)]
        tables: dict[str, Times] = {"": _as_searched(own)}
        can_time = all(device.is_here for device in devices) and own[0].objective == "call"
        if times_more_sizes and len(devices) > 1 and can_time and space.any_size:
            say(f"Timing {space.name} on each device at more sizes")
            # The searched sizes still give an answer.
            with suppress(CltuneError):
                tables = _timed_at_more_sizes(own, devices) or tables
        for arrays, times in tables.items():
            if len(devices) > 1 and any(len(row) > 1 for row in times.values()):
                sentences.append(f"{space.name}{arrays}: {_in_words(times, names)}")
        if len(devices) == 1 and times_more_sizes:
            sentences.append(f"{space.name}: {names[devices[0]]} is the only device that ran it.")
    return sentences


def _as_searched(results: Sequence[Result]) -> Times:
    times: dict[Size, dict[Device, float]] = defaultdict(dict)
    for result in sorted(results, key=lambda each: each.traffic):
        if not result.rule:
            times[result.size][result.device] = result.best.ms()
    return times


def _timed_at_more_sizes(results: Sequence[Result], devices: Sequence[Device]) -> dict[str, Times]:
    """`device="fastest"` remembers these timings."""
    largest = max(results, key=lambda result: result.traffic)
    queues = [(device, open_queue(device)) for device in devices]
    placement = Placement.of(largest.space, queues, database_path(largest.db))
    labels = {"new results": "", "direct": ", on arrays from tuned.empty()"}
    tables: dict[str, dict[Size, dict[Device, float]]] = defaultdict(dict)
    for size in [*_ladder(largest)][::-1]:
        for kind, label in labels.items():
            request = placement.sample_request(size, kind)
            trials = placement.decide(request).trials
            tables[label][size] = {
                executor.device: trials[OnDevice(index)].ms()
                for index, executor in enumerate(request.queries)
                if OnDevice(index) in trials
            }
    return {**tables}


def _ladder(result: Result) -> Iterator[Size]:
    """From the searched size, or the default if that is larger, down by a factor of four or so."""
    space, size = result.space, result.size
    scaled = [name for name, length in space.dims.items() if length >= _LEAST_LENGTH]
    dims = {name: size.dims[name] for name in scaled}
    factor = 4 if len(scaled) == 1 else 2
    while dims and math.prod(dims.values()) * factor ** len(dims) <= math.prod(
        space.dims[name] for name in scaled
    ):
        dims = {name: length * factor for name, length in dims.items()}
    while not space.broken_limit(size := size.changed(dims)):
        yield size
        dims = {name: max(length // factor, 1) for name, length in dims.items()}
        if math.prod(dims.values()) < max(_LEAST_ELEMENTS, _LEAST_LENGTH ** len(dims)):
            return


def _in_words(times: Times, names: Mapping[Device, str]) -> str:
    # The smallest size of each stretch that one device leads, from the largest sizes down.
    stretches: list[tuple[Device, Size]] = []
    for size, row in [*times.items()][::-1]:
        leader = min(row, key=row.__getitem__)
        if stretches and row.get(stretches[-1][0], math.inf) <= _CLEAR * row[leader]:
            leader = stretches.pop()[0]
        stretches.append((leader, size))
    largest, row = [*times.items()][-1]
    (first, start), *later = stretches[::-1]
    if later:
        others = ", and ".join(f"{names[device]} from {size.short}" for device, size in later)
        leads = f"{names[first]} wins from {start.short}, and {others}."
    else:
        sizes = "" if start == largest else f"every size from {start.short} to "
        leads = f"{names[first]} wins at {sizes}{largest.short}."
    if len(row) == 1:
        return leads
    least, second = sorted(row.values())[:2]
    return f"{leads} At {largest.short} it is {text.times(second / least)} as fast as the next."
