"""The sizes that a header serves: all of them, or only some values of some dimensions."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from tuner.errors import RequestError, suggestion
from tuner.space.size import MAX_DIMENSION, Named, Size, parse_dims
from tuner.space.size_range import SPAN
from tuner.space.space import BaseSpace

# Each value can need programs of its own.
MOST_VALUES = 64
# The length of an array in the C code.
MOST_DIMENSIONS = 32
# If a space or a config takes none of these, it is taken to need a small value.
_LARGE = (*range(MOST_VALUES + 1, 3 * MOST_VALUES), 256, 1000, 1024, 4096, 2**16, 2**20)
PROBED_VALUES = (*range(MOST_VALUES + 1), *_LARGE)
# For some dimensions, the only values at which a config is needed.
Extent = Mapping[str, frozenset[int]]


def is_any(given: object) -> bool:
    return isinstance(given, str) and given.strip().casefold() == "any"


@dataclass(frozen=True)
class IncludedSizes:
    # One of them.
    example: Size
    # For every dimension, the optional ones last: its values, or None for any.
    values: Mapping[str, tuple[int, ...] | None]
    can_resize: bool

    def __post_init__(self) -> None:
        if len(self.values) > MOST_DIMENSIONS:
            raise RequestError(
                f"A header takes at most {MOST_DIMENSIONS} dimensions, and this space has "
                f"{len(self.values)}. Let its arrays share named dimensions, with dims=."
            )

    @classmethod
    def only(cls, size: Size) -> "IncludedSizes":
        names = dict.fromkeys([*(x for x in size.dims if x not in size.defaults), *size.defaults])
        return cls(size, {name: (size.values[name],) for name in names}, can_resize=False)

    @classmethod
    def any(cls, space: BaseSpace, size: Size, include: Mapping[str, Any]) -> "IncludedSizes":
        """`size` is the space's default. `include` lists values, or says "any"."""
        if not space.any_size:
            raise RequestError(
                f"{space.name} does not promise that a config is right at every size. "
                "Name its dimensions and give it any_size=True, or export one size."
            )
        values = {**cls.only(size).values, **dict.fromkeys(space.dims)}
        for name, given in include.items():
            if name not in values:
                raise RequestError(f"Unknown dimension {name!r}. {suggestion(name, values)}")
            values[name] = None if is_any(given) else _listed(space, name, given)
            if isinstance(default := space.optional_dims.get(name), Named) and not values[name]:
                values[name] = tuple(range(len(default.names)))
        listed = {name: own for name, own in values.items() if own}
        example = size.changed({n: x[0] for n, x in listed.items() if size.values[n] not in x})
        for name, own in values.items():
            if own is None:
                values[name] = _few_values(space, name, size.values[name])
            elif name in include:
                values[name] = taken = _allowed(space, name, own)
                if not taken:
                    limit = space.broken_limit(example.changed({name: own[0]}))
                    raise RequestError(f"{space.name} cannot take {name}={own[0]}: {limit}.")
                if example.values[name] not in taken:
                    example = example.changed({name: taken[0]})
        _require_fixed_types(space, example, values)
        return cls(example, values, can_resize=True)

    def has(self, size: Size) -> bool:
        stated = {**self.example.defaults, **size.dims}
        fits = (own is None or stated.get(name) in own for name, own in self.values.items())
        return size.dtype == self.example.dtype and all(fits)

    @property
    def variable_options(self) -> list[str]:
        """The optional dimensions that can have several values."""
        return [name for name in self.example.defaults if len(self.values[name] or ()) != 1]

    def __str__(self) -> str:
        if not self.can_resize:
            return str(self.example)
        texts = (
            f"any {name}" if own is None else f"{name}={_as_text(own)}"
            for name, own in self.values.items()
            if name in self.variable_options or name in self.example.dims
        )
        return f"{'; '.join(texts)}; {self.example.dtype}"


def _allowed(space: BaseSpace, name: str, values: Iterable[int]) -> tuple[int, ...]:
    """Those values of a dimension that meet the limits on it alone."""
    limits = [limit for limit in space.size_limits if limit.needs == (name,)]
    return tuple(x for x in values if all(limit.holds({name: x}) for limit in limits))


def _few_values(space: BaseSpace, name: str, default: int) -> tuple[int, ...] | None:
    """All values of a dimension that takes only small ones, as a filter's does. Else None."""
    # Only a choice, whose default is under 1, can be 0.
    probed = [x for x in PROBED_VALUES if x >= 1 or default < 1]
    taken = _allowed(space, name, sorted({default, *probed}))
    return taken if taken and max(taken) <= MOST_VALUES else None


def _as_text(values: tuple[int, ...]) -> str:
    is_a_span = len(values) > 4 and values[-1] - values[0] == len(values) - 1
    return f"{values[0]}..{values[-1]}" if is_a_span else ",".join(map(str, values))


def _require_fixed_types(
    space: BaseSpace, example: Size, values: Mapping[str, tuple[int, ...] | None]
) -> None:
    """A C function has one type for each array."""
    for name, buffer in product(space.optional_dims, space.buffers):
        tried = values[name] or PROBED_VALUES
        if len({space.dtype_of(buffer, {**example.context, name: x}) for x in tried}) > 1:
            raise RequestError(
                f"{name} changes the type of {buffer.name}. Include one value of it in a header."
            )


def _listed(space: BaseSpace, name: str, given: Any) -> tuple[int, ...]:
    values: set[int] = set()
    for value in _numbers(name, given, isinstance(space.optional_dims.get(name), Named)):
        values |= {*parse_dims({name: value}, list(space.dims), space.optional_dims).values()}
        if len(values) > MOST_VALUES:
            raise RequestError(f"Include at most {MOST_VALUES} values of {name}, or else any.")
    if not values:
        raise RequestError(f"No value of {name} is included. Give at least one.")
    return tuple(sorted(values))


def _numbers(name: str, given: Any, has_names: bool) -> Iterator[Any]:
    if not isinstance(given, str):
        yield from given if isinstance(given, Iterable) else [given]
        return
    for part in map(str.strip, given.split(",")):
        if span := SPAN.fullmatch(part):
            yield from range(int(span[1][:12]), int(span[2][:12]) + 1)
        elif part.isdecimal():
            yield min(int(part[:12]), MAX_DIMENSION + 1)
        elif has_names:
            yield part
        else:
            raise RequestError(f"Cannot read {name}={given}. Write it as 3,5,7 or 3..7 or any.")
