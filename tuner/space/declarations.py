"""The parts from which users declare a space: buffers, launches, splits and parameters."""

import ast
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.space.argument_types import (
    DTYPE,
    FUNCTION,
    TEXT,
    WHOLE,
    as_array,
    check_fields,
    instance,
    list_of,
)
from tuner.space.expression import parse
from tuner.space.plan import Array, Role
from tuner.trial import PLAIN_HOST, Value

# A string such as "n // VEC", or a callable such as `lambda n, VEC: n // VEC`.
ExpressionLike = str | Callable[..., Any]
Extent = int | Sequence[int | str] | ExpressionLike


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array that a space's kernels work on.

    `role` is "in", "out", "inout", or "scratch" for what only passes between launches.
    `shape` lists dimension names and numbers, or is a callable. `dtype` defaults to the size's,
    and may be a function of it.
    `fill(rng, shape)` makes test data, in place of uniform random values.
    A `zeroed` scratch buffer starts as zeros, and each run must leave it so.
    """

    name: str
    role: Role
    shape: Sequence[str | int] | ExpressionLike
    _: KW_ONLY
    dtype: DTypeLike | Callable[..., DTypeLike] | None = None
    fill: Callable[[np.random.Generator, tuple[int, ...]], ArrayLike] | None = None
    zeroed: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.shape, str):
            tree = parse(f"The shape of {self.name}", self.shape)
            axes = tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]
            object.__setattr__(self, "shape", tuple(map(ast.unparse, axes)))
        shape = list_of('a list of dimensions and numbers, such as ("n",)', TEXT | WHOLE)
        check_fields(self, shape=shape | FUNCTION, dtype=DTYPE | FUNCTION)


@dataclass(frozen=True)
class Local:
    """A `__local` pointer argument, of so many bytes."""

    nbytes: int | ExpressionLike

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class Split:
    """Says that a space may be cut into chunks along the dimension `axis`.

    Buffers whose first axis that is are cut, and each chunk reads `halo` more rows on either
    side. Other inputs go to every chunk. Other outputs are merged by `combine`.
    """

    axis: str
    _: KW_ONLY
    halo: int | ExpressionLike = 0
    combine: Literal["sum", "min", "max"] | None = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch. The global size is rounded up to a multiple of the local size.

    Each of `args` is a buffer's name, a dimension's name (passed as `int`), a NumPy scalar,
    `Local`, `Image`, or a callable that gives a scalar, a buffer's name or an `Image`.
    `local_bytes` states the `__local` arrays that the kernel declares itself, so that oversized
    configs are left out before compiling. A config for which `when` is false skips the launch.
    """

    kernel: str
    _: KW_ONLY
    args: Sequence[Any]
    global_size: Extent
    local_size: Extent | None = None
    local_bytes: int | ExpressionLike = 0
    when: bool | ExpressionLike = True

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, eq=False)
class _Wrapped:
    array: Array

    def __post_init__(self) -> None:
        name = f"The array of {type(self).__name__}"
        instance("a NumPy array", np.ndarray).require(name, self.array)
        as_array(name, self.array)


class In(_Wrapped):
    """An array that the kernel reads."""


class Out(_Wrapped):
    """An array that the kernel writes in full. Only its shape and dtype are used."""


class InOut(_Wrapped):
    """An array that the kernel changes in place. Tuning leaves the caller's copy as it is."""


Choices = dict[str, tuple[Value, ...]]

MAX_VALUES = 4096
_RESERVED = ("dtype", "device", *PLAIN_HOST)


def check_name(name: object, taken: Iterable[str]) -> None:
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise RequestError(f"{name!r} cannot be a name. Use letters, digits and underscores.")
    if name in (*_RESERVED, *taken):
        raise RequestError(f"The name {name!r} is already in use. Choose another.")


def declared_choices(params: Mapping[str, Iterable[Any]], dims: Iterable[str]) -> Choices:
    if not params:
        raise RequestError("There is nothing to tune. Give params, such as {'WG': [32, 64]}.")
    choices = {}
    for name, given in params.items():
        check_name(name, dims)
        listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        values = [_plain(name, value) for value in islice(listed, MAX_VALUES + 1)]
        if not 1 <= len(values) <= MAX_VALUES:
            raise RequestError(f"Give the parameter {name} from 1 to {MAX_VALUES} values.")
        choices[name] = tuple(dict.fromkeys(values))
    return choices


def declared_constants(constants: Mapping[str, Any], taken: Collection[str]) -> dict[str, Value]:
    for name in constants:
        check_name(name, taken)
    return {name: _plain(name, value, "constant") for name, value in constants.items()}


def _plain(name: str, given: Any, noun: str = "parameter") -> Value:
    value = given.item() if isinstance(given, np.generic) else given
    if isinstance(value, str) and value.isprintable() and not value.rstrip().endswith("\\"):
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise RequestError(
        f"The {noun} {name} cannot be {value!r}. "
        "Use integers, finite floats, booleans or strings of one line."
    )


def narrow_choices(choices: Choices, wanted: Mapping[str, Any]) -> Choices:
    """Wanted values may be spelt as text, as on a command line."""
    result = dict(choices)
    for name, given in wanted.items():
        if name not in choices:
            raise RequestError(f"Unknown parameter {name!r}. {suggestion(name, choices)}")
        if isinstance(given, str) and given not in choices[name]:
            given = [part.strip() for part in given.split(",")]
        listed = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        picked = {_pick(name, value, choices[name]) for value in listed}
        if not picked:
            raise RequestError(f"No value is left for {name}. Give at least one.")
        result[name] = tuple(value for value in choices[name] if value in picked)
    return result


def _pick(name: str, wanted: Any, values: tuple[Value, ...]) -> Value:
    for value in values:
        if value == wanted:
            return value
    for value in values:
        spellings = [str(value).lower()] + ([] if isinstance(value, str) else [f"{value:g}"])
        if str(wanted).lower() in spellings:
            return value
    offered = ", ".join(map(str, values))
    raise RequestError(f"{name} cannot be {wanted!r} here. Choose from {offered}.")
