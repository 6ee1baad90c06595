"""Named dimensions and a dtype, as a user states them or as the axes of arrays give them."""

import ast
import math
import operator
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Expression, Scope, parse

SizeLike = str | int | Sequence[int] | Mapping[str, int | str] | None

# Dimensions reach kernels as `int`. This limit leaves room to round a grid up.
MAX_DIMENSION = 2**30
_TIMES = re.compile("[xX×]")


class Named(int):
    """The default of a dimension that chooses one of `names`. A value is an index among them."""

    names: tuple[str, ...]

    @classmethod
    def first_of(cls, names: Iterable[str]) -> "Named":
        default = cls(0)
        default.names = tuple(names)
        return default

    def index(self, dimension: str, given: int | str) -> int:
        if given in self.names:
            return self.names.index(given)
        if isinstance(given, int) and 0 <= given < len(self.names):
            return given
        raise RequestError(f"{dimension} cannot be {given!r}. Choose from {', '.join(self.names)}.")


@dataclass(frozen=True)
class Size:
    # An optional dimension is here only if it differs from its default.
    dims: Mapping[str, int]
    dtype: str
    # The defaults of the space's optional dimensions. A stored size does not know them.
    defaults: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str, dtype: str) -> "Size":
        pairs = (part.split("=") for part in text.split(",") if part)
        return cls({name: int(length) for name, length in pairs}, dtype)

    def __hash__(self) -> int:
        return hash((self.text, self.dtype))

    @property
    def text(self) -> str:
        """The form that `--size` takes and the database stores."""
        return ",".join(f"{name}={value}" for name, value in self.dims.items())

    def spelling(self, name: str) -> str:
        """A dimension's value, or the name of its choice."""
        default, value = self.defaults.get(name), self.values[name]
        return default.names[value] if isinstance(default, Named) else str(value)

    @property
    def spelt(self) -> str:
        """As `text`, with names for choices."""
        return ",".join(f"{name}={self.spelling(name)}" for name in self.dims)

    @property
    def short(self) -> str:
        return self.spelt if self.optional else "x".join(map(str, self.dims.values()))

    @property
    def optional(self) -> dict[str, int]:
        """The optional dimensions that are in use."""
        return {name: value for name, value in self.dims.items() if name in self.defaults}

    @property
    def values(self) -> dict[str, int]:
        """Every dimension, including the optional ones."""
        return {**self.defaults, **self.dims}

    @property
    def context(self) -> dict[str, Any]:
        """The values that a space's expressions can use."""
        return {**self.values, "dtype": np.dtype(self.dtype)}

    def changed(self, dims: Mapping[str, int]) -> "Size":
        merged = {**self.dims, **dims}
        kept = {name: value for name, value in merged.items() if name not in self.defaults}
        for name, default in self.defaults.items():
            if merged.get(name, default) != default:
                kept[name] = merged[name]
        return Size(kept, self.dtype, self.defaults)

    def is_comparable(self, dims: Mapping[str, int]) -> bool:
        return dims.keys() | self.defaults.keys() == self.values.keys()

    def _ratios(self, dims: Mapping[str, int]) -> list[tuple[int, int]]:
        own, other = self.values, {**self.defaults, **dims}
        return [_ratio(own[name], value) for name, value in other.items()]

    def is_within(self, factor: float, dims: Mapping[str, int]) -> bool:
        """Whether no dimension differs from that of a comparable size by more than `factor`."""
        return all(larger <= factor * smaller for larger, smaller in self._ratios(dims))

    def distance(self, dims: Mapping[str, int]) -> float:
        """The product of the factors by which the dimensions differ from a comparable size's."""
        # One division, so that equal distances tie exactly.
        larger, smaller = zip((1, 1), *self._ratios(dims), strict=True)
        return math.prod(larger) / math.prod(smaller)

    def __str__(self) -> str:
        return f"{self.spelt} {self.dtype}"


def _ratio(value: int, other: int) -> tuple[int, int]:
    """A value under 1 is a choice, such as a layout or an axis. It is far from any other."""
    if min(value, other) < 1:
        return 1 if value == other else MAX_DIMENSION, 1
    return max(value, other), min(value, other)


def gap(value: int, other: int) -> float:
    """How far two values of a dimension are apart, on a log scale."""
    return math.log(operator.truediv(*_ratio(value, other)))


def hashable(given: SizeLike) -> SizeLike:
    """Returns the same size in a form that can be a dict key."""
    if given is None or isinstance(given, str | int | tuple):
        return given
    if isinstance(given, Mapping):
        return ",".join(f"{name}={value}" for name, value in given.items()) or None
    plain = given.tolist() if isinstance(given, np.ndarray) else given
    return tuple(plain) if isinstance(plain, Iterable) else plain


def parse_dims(
    given: SizeLike,
    names: Sequence[str],
    optional: Mapping[str, int] | None = None,
    may_be_empty: bool = False,
) -> dict[str, int]:
    """Returns the dimensions that `given` states. It may leave out some of `names`.

    `optional` has the defaults of dimensions that go only by name. One under 1 allows a 0.
    """
    optional = optional or {}
    try:
        pairs = [
            (name, n if isinstance(optional.get(name), Named) else operator.index(n))
            for name, n in _pairs(given)
        ]
    except (TypeError, ValueError):
        example = ",".join(f"{name}=N" for name in names)
        raise RequestError(
            f"Cannot read the size {given!r}. Give whole numbers, as in 2048x1024 or {example}."
        ) from None
    required = [name for name, _ in pairs if name not in optional]
    unnamed = [position for position, (name, _) in enumerate(pairs) if not name]
    if len(required) > len(names) or any(position >= len(names) for position in unnamed):
        raise RequestError(f"The size {given!r} has too many parts. Give {', '.join(names)}.")
    dims: dict[str, int] = {}
    for position, (stated, value) in enumerate(pairs):
        name = stated or names[position]
        if name not in names and name not in optional:
            hint = suggestion(name, [*names, *optional])
            raise RequestError(f"Unknown dimension {name!r}. {hint}")
        if name in dims:
            raise RequestError(f"The size {given!r} gives {name} twice. Give it once.")
        if isinstance(default := optional.get(name), Named):
            value = default.index(name, value)
        least = 0 if may_be_empty or optional.get(name, 1) < 1 else 1
        if not least <= value <= MAX_DIMENSION:
            raise RequestError(f"{name}={value} is out of range. Use {least} to {MAX_DIMENSION}.")
        dims[name] = value
    return dims


def lengths_in(given: SizeLike) -> tuple[int, ...]:
    """The lengths of a size that names no dimension, such as "3x5x7". Empty for any other."""
    with suppress(TypeError, ValueError):
        pairs = _pairs(given)
        if all(not name and isinstance(n, int) and n > 0 for name, n in pairs):
            return tuple(n for _, n in pairs)
    return ()


def parse_stored(given: SizeLike, stored: Mapping[str, int]) -> dict[str, int]:
    """As `parse_dims`, where only a stored size tells the names."""
    return parse_dims(given, list(stored), {name: n for name, n in stored.items() if n < 1})


def _number_or_name(text: str) -> int | str:
    return text.strip() if text.strip().isidentifier() else int(text)


def _pairs(given: SizeLike) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if isinstance(given, str):
        parts = given.split(",") if "=" in given else [given]
        # As in 1080x1920x5,channels=3.
        parts[:1] = parts[:1] if "=" in parts[0] else _TIMES.split(parts[0])
        pairs = (part.rpartition("=") for part in parts)
        return [(name.strip(), _number_or_name(n)) for name, _, n in pairs]
    if isinstance(given, Mapping):
        return [(name, n if isinstance(n, str) else operator.index(n)) for name, n in given.items()]
    lengths: Sequence[Any] = list(given) if isinstance(given, Iterable) else [given]
    return [("", operator.index(length)) for length in lengths]


def _names_in(label: str, text: str) -> list[str]:
    """The names of values in an expression, without those of functions."""
    nodes = list(ast.walk(parse(label, text)))
    called = [x for node in nodes if isinstance(node, ast.Call) for x in ast.walk(node.func)]
    return [node.id for node in nodes if isinstance(node, ast.Name) and node not in called]


def default_dims(
    shapes: Sequence[tuple[Sequence[str | int], Sequence[int]]],
    stated: Mapping[str, int],
    constants: Mapping[str, Any],
) -> dict[str, int]:
    """Adds to `stated` the dimensions that shapes name. Each comes with an array's lengths."""
    pairs = (pair for shape, lengths in shapes for pair in zip(shape, lengths, strict=True))
    axes = [(axis, length) for axis, length in pairs if isinstance(axis, str)]
    names = [x for axis, _ in axes for x in _names_in("A shape", axis) if x not in constants]
    found = solve_axes(axes, Scope(names, constants), stated)
    if missing := [name for name in names if name not in found]:
        raise RequestError(f"The arrays do not tell the dimension {missing[0]}. Give it in dims.")
    return {**stated, **{name: found[name] for name in names}}


def solve_axes(
    axes: Sequence[tuple[str, int]], scope: Scope, known: Mapping[str, Any]
) -> dict[str, Any]:
    """Adds to `known` each dimension for which just one value gives an axis its length."""
    found = dict(known)
    for axis, length in axes:
        if axis in scope.names:
            found.setdefault(axis, length)
    rules = [(scope.expression("A shape", axis), n) for axis, n in axes if axis not in scope.names]
    # One solution can make another axis solvable.
    for _ in rules:
        for rule, length in rules:
            unknown = [name for name in rule.needs if name not in found]
            if len(unknown) == 1 and (value := _solution(rule, unknown[0], length, found)):
                found[unknown[0]] = value
    return found


def _solution(rule: Expression, name: str, length: int, known: Mapping[str, Any]) -> int | None:
    """Assumes that the axis grows with the dimension."""

    def axis(value: int) -> Any:
        return rule({**known, name: value})

    try:
        high = next(
            2**bits for bits in range(MAX_DIMENSION.bit_length()) if axis(2**bits) >= length
        )
        value = bisect_left(range(high + 1), length, lo=1, key=axis)
        return value if axis(value) == length != axis(value + 1) else None
    except (RequestError, StopIteration, TypeError):
        return None
