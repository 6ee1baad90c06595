"""Tells which stored results say something about a query, and how close they are to it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tuner.errors import RequestError
from tuner.hardware import identity
from tuner.hardware.device import KINDS, Device, Kind
from tuner.objective import is_resident
from tuner.runtime.query import Match, Query
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.store.reader import Reader
from tuner.store.records import StoredRule, StoredSearch
from tuner.trial import CHUNKS, PLAIN_HOST, Config

# Sizes are alike if no dimension differs by more than a factor of two.
ALIKE = 2.001

Source = StoredSearch | StoredRule


def kinds_served(kind: str) -> list[Kind]:
    """The kinds that can use a result. An APU is like a discrete GPU, except for its memory."""
    return [each for each in KINDS if each == kind or (each, kind) == ("apu", "dgpu")]


def is_relevant(source: Source, query: Query) -> bool:
    device, other, space = query.device, source.device, query.space
    if other.id != device.id and device.kind not in kinds_served(other.kind):
        return False
    if isinstance(source, StoredSearch) and source.size == query.size:
        return not source.foreign
    # A default follows its template and the device's vectors, so it is the better guess here.
    still_fits = source.fingerprint == space.fingerprint and has_like_vectors(source, device)
    if source.starter and space.default_config and not still_fits:
        return False
    if isinstance(source, StoredRule):
        nearest = source.rule.nearest(query.size) if space.any_size else None
        if source.dtype != query.size.dtype and space.default_config:
            return False
        return nearest is not None and _is_of_one_class(nearest, query)
    if source.foreign or not space.any_size:
        return False
    return query.size.is_comparable(source.size.dims) and _is_of_one_class(source.size, query)


def class_dimensions(space: Space) -> list[str]:
    """The optional dimensions that call for other configs. A border, for one, does not."""
    asked = space.default_config.needs if space.default_config else ()
    return [name for name in space.optional_dims if name in asked]


def _is_of_one_class(other: Size, query: Query) -> bool:
    """A winner for squares is no guide to a vector. The space's default tells the two apart.

    It also tells whether another dtype matters, as it does for the width of a vector.
    """
    default, size = query.space.default_config, query.size
    if default is None:
        return True
    if size.is_within(ALIKE, other.dims):
        if other.dtype == size.dtype:
            return True
        other = replace(size, dtype=other.dtype)
    if any((name in size.dims) != (name in other.dims) for name in class_dimensions(query.space)):
        return False
    own = {**size.context, "device": query.device}
    # A switch, such as unrolling, only refines a kernel. So it does not make another class.
    ours, theirs = (
        {name: value for name, value in default(values).items() if not isinstance(value, bool)}
        for values in (own, {**own, **size.defaults, **other.context})
    )
    return ours == theirs


def has_like_vectors(source: Source, device: Device) -> bool:
    """Virtual CPUs of different generations share one name, and need different kernels."""
    if device.kind != "cpu" or not source.starter:
        return True
    return source.device.vector_width in (None, device.vector_width)


def own_memory(reader: Reader, searches: Sequence[StoredSearch], query: Query) -> Config:
    """Strategies for a kernel that has none, or has those of another kind of device."""
    problem = query.problem(query.preferred)
    if is_resident(problem.objective):
        return {}
    device, nbytes = problem.device, sum(buffer.nbytes for buffer in problem.buffers)

    def apart(search: StoredSearch) -> float:
        other = host_bytes(query.space, search)
        return max(nbytes, other) / min(nbytes, other) if other else math.inf

    if device.shares_host:
        winner = latest_winner(reader, device.model, problem.objective)
    else:
        here = (s for s in searches if s.device.id == device.id and not is_resident(s.objective))
        winner = first_winner(sorted((s for s in here if apart(s) <= ALIKE * ALIKE), key=apart))
    names = [name for name in PLAIN_HOST if name != CHUNKS or not device.shares_host]
    return {**problem.default_memory, **{name: winner[name] for name in names if name in winner}}


def latest_winner(reader: Reader, model: tuple[str, str], objective: str) -> Config:
    """Of any space: which memory is zero-copy depends on the driver, and not on the kernel."""
    return first_winner(reader.own(1, device_id=model[0], driver=model[1], objective=objective))


def first_winner(searches: Sequence[StoredSearch]) -> Config:
    return next((trial.config for search in searches for trial in search.candidates()), {})


def host_bytes(space: Space, search: StoredSearch) -> int:
    """The bytes of the arrays in a call of that search. Zero if the space has no such size."""
    try:
        context = space.size(search.size.dims, search.size.dtype).context
        shared = (buffer for buffer in space.buffers if buffer.role != "scratch")
        return sum(space.buffer_plan(buffer, context).nbytes for buffer in shared)
    except RequestError:
        return 0


def relation(search: Source, device: Device) -> Match:
    other = search.device
    if other.id == device.id and search.driver != device.driver:
        return "other_driver"
    # Virtual CPUs of different generations share one name, so also compare the architecture.
    if other.id == device.id and (other.architecture == device.architecture or not search.starter):
        return "nearest_size"
    if other.id != device.id and other.kind != device.kind:
        return "other_kind"
    if identity.chip_name(other.architecture) == identity.chip_name(device.architecture):
        return "same_architecture"
    return "same_vendor" if other.vendor == device.vendor else "same_kind"
