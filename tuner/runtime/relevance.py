"""Tells which stored results can answer a query, and puts them in order with one sort key.

A C header gets each part of the key that depends on neither the size nor the device from here.
`templates/host/lookup.h` computes the rest.
"""

from dataclasses import replace
from typing import get_args

from tuner.hardware import identity
from tuner.hardware.device import KINDS, Device, Kind
from tuner.objective import Objective, is_other, objective_rank
from tuner.runtime.query import Query, Relation
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.store.namesakes import is_same_device
from tuner.store.records import StoredRule, StoredSearch

# Sizes are alike if no dimension differs by more than a factor of two.
ALIKE = 2.001
RELATIONS: tuple[Relation, ...] = get_args(Relation)

StoredResult = StoredSearch | StoredRule


def sort_key(result: StoredResult, query: Query) -> tuple[object, ...]:
    """The result with the least key is tried first."""
    size = query.size
    nearest = _nearest_size(result, size) or size
    return (
        is_other(result.objective, query.objective),
        not has_like_vectors(result, query.device),
        RELATIONS.index(relation(result, query.device)),
        result.fingerprint != query.space.fingerprint,
        not _is_tuned_at(result, size),
        tier(result, size.dtype, query.preferred),
        size.distance(nearest.dims),
        tie_break(result, query.preferred),
    )


def tier(result: StoredResult, dtype: str, preferred: Objective) -> tuple[int, ...]:
    """The user's own results go first. A rule was fitted to many sizes, so it beats a search."""
    if isinstance(result, StoredRule):
        return result.layer, 0, result.dtype != dtype
    return result.layer, 1, result.size.dtype != dtype, _preference(result.objective, preferred)


def tie_break(result: StoredResult, preferred: Objective) -> tuple[float, ...]:
    """Of two rules that are equally near, the one with the narrower range is more precise."""
    width = result.rule.width if isinstance(result, StoredRule) else 0
    return _preference(result.objective, preferred), width


def _preference(objective: Objective, preferred: Objective) -> int:
    return -1 if objective == preferred else objective_rank(objective)


def relation(result: StoredResult, device: Device) -> Relation:
    """How close the device of a result is to `device`."""
    other = result.device
    if other.id == device.id and result.driver != device.driver:
        return "other_driver"
    if is_same_device(other, device):
        return "nearest_size"
    if other.id != device.id and other.kind != device.kind:
        return "other_kind"
    if identity.chip_name(other.architecture) == identity.chip_name(device.architecture):
        return "same_architecture"
    return "same_vendor" if other.vendor == device.vendor else "same_kind"


def kinds_served(kind: str) -> list[Kind]:
    """The kinds that can use a result. An APU is like a discrete GPU, except for its memory."""
    return [each for each in KINDS if each == kind or (each, kind) == ("apu", "dgpu")]


def has_like_vectors(result: StoredResult, device: Device) -> bool:
    """Virtual CPUs of different generations share one name, and need different kernels."""
    if device.kind != "cpu" or not result.starter:
        return True
    return result.device.vector_width in (None, device.vector_width)


def is_relevant(result: StoredResult, query: Query) -> bool:
    device, space = query.device, query.space
    if result.device.id != device.id and device.kind not in kinds_served(result.device.kind):
        return False
    if isinstance(result, StoredSearch) and result.foreign:
        return False
    if _is_tuned_at(result, query.size):
        return True
    if not serves_other_sizes(result, space, query.size.dtype):
        return False
    # The default follows the device's vectors, so it is the better guess.
    if space.default_config and not has_like_vectors(result, device):
        return False
    nearest = _nearest_size(result, query.size)
    return nearest is not None and _is_of_one_class(nearest, query)


def serves_other_sizes(result: StoredResult, space: BaseSpace, dtype: str) -> bool:
    """A default follows today's template and the dtype, so it beats a result that does not."""
    if not space.any_size:
        return False
    if not space.default_config:
        return True
    if result.starter and result.fingerprint != space.fingerprint:
        return False
    return isinstance(result, StoredSearch) or result.dtype == dtype


def _is_tuned_at(result: StoredResult, size: Size) -> bool:
    return isinstance(result, StoredSearch) and result.size == size


def _nearest_size(result: StoredResult, size: Size) -> Size | None:
    """The result's size that is nearest to `size`. None if their dimensions differ."""
    if isinstance(result, StoredRule):
        return result.rule.nearest(size)
    return result.size if size.is_comparable(result.size.dims) else None


def class_dimensions(space: BaseSpace) -> list[str]:
    """The optional dimensions that call for other configs. A border, for one, does not."""
    asked = space.default_config.needs if space.default_config else ()
    return [name for name in space.optional_dims if name in asked]


def _is_of_one_class(other: Size, query: Query) -> bool:
    """A winner for squares is no guide to a vector. The space's default tells the two apart.

    The default also tells whether another dtype matters, as it does for the width of a vector.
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

    def class_of(size: Size) -> dict[str, object]:
        config = default({**query.size.defaults, **size.context, "device": query.device})
        # A switch, such as unrolling, only refines a kernel. So it does not make another class.
        return {name: value for name, value in config.items() if not isinstance(value, bool)}

    return class_of(size) == class_of(other)
