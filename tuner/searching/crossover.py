"""Tells which of several tuned devices wins, and from which size."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from tuner.errors import CltuneError
from tuner.hardware.device import Device
from tuner.space.size import Size
from tuner.store.database import database_path
from tuner.trial import SHARE
from tuner.tuning.result import Result, device_names

# For each size in rising order, each device's time.
Times = Mapping[Size, Mapping[Device, float]]

# A shorter dimension, such as a filter's length, is not scaled.
_LEAST_LENGTH, _LEAST_ELEMENTS = 64, 64 * 64
# Going down in size, a device keeps the lead until another is this much faster.
_CLEAR = 1.1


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
                tables = _timed(own, devices) or tables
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


def _timed(results: Sequence[Result], devices: Sequence[Device]) -> dict[str, Times]:
    """`device="fastest"` remembers these timings."""
    # Imported here, because the client of a cluster may have no OpenCL.
    from tuner.opencl.discovery import open_queue
    from tuner.runtime.placement import Placement

    largest = max(results, key=lambda result: result.traffic)
    queues = [(device, open_queue(device)) for device in devices]
    placement = Placement.of(largest.space, queues, database_path(largest.db))
    labels = {"new results": "", "direct": ", on arrays from tuned.empty()"}
    tables: dict[str, dict[Size, dict[Device, float]]] = defaultdict(dict)
    for size in [*_ladder(largest)][::-1]:
        for kind, label in labels.items():
            request = placement.sample_request(size, kind)
            able, trials = [*request.queries], placement.decide(request).trials
            tables[label][size] = {able[int(t.config[SHARE])].device: t.ms() for t in trials}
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
        sizes = f"every size from {start.short} to " * (start != largest)
        leads = f"{names[first]} wins at {sizes}{largest.short}."
    least, second, *_ = [*sorted(row.values()), math.nan]
    margin = f" At {largest.short} it is {second / least:.2f}x as fast as the next."
    return leads + margin * (len(row) > 1)
