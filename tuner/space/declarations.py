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
Choices = dict[str, tuple[Value, ...]]

MAX_VALUES = 4096
_RESERVED = ("dtype", "device", *PLAIN_HOST)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array that a space's kernels work on.

    Args:
        name: The name by which launches refer to it.
        role: `"in"`, `"out"`, `"inout"`, or `"scratch"` for data that only passes between launches.
        shape: A list of dimensions, numbers and expressions. Only scratch may use parameters.
        dtype: Its element type, or a function of the size's `dtype`. The default is the size's.
        fill: A function `fill(rng, shape)` that makes test data. By default it is uniform random.
        zeroed: Makes a scratch buffer start as zeros. Each run must leave it as zeros.
        extended_shape: An expression for its shape at a size with an optional dimension.

    Example:
        tuner.Buffer("counts", "out", ["height", 256], dtype=np.uint32)
    """

    name: str
    role: Role
    shape: Sequence[str | int] | ExpressionLike
    _: KW_ONLY
    dtype: DTypeLike | Callable[..., DTypeLike] | None = None
    fill: Callable[[np.random.Generator, tuple[int, ...]], ArrayLike] | None = None
    zeroed: bool = False
    extended_shape: ExpressionLike | None = None

    def __post_init__(self) -> None:
        if isinstance(self.shape, str):
            tree = parse(f"The shape of {self.name}", self.shape)
            axes = tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]
            object.__setattr__(self, "shape", tuple(map(ast.unparse, axes)))
        shape = list_of('a list of dimensions and numbers, such as ("n",)', TEXT | WHOLE)
        check_fields(self, shape=shape | FUNCTION, dtype=DTYPE | FUNCTION)


@dataclass(frozen=True)
class Local:
    """A kernel argument that points to `__local` memory.

    Args:
        nbytes: Its size in bytes: a number or an expression.

    Example:
        tuner.Local("4 * WG")
    """

    nbytes: int | ExpressionLike

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class Split:
    """Lets a call be cut into chunks, so that one chunk moves while another is computed.

    Args:
        axis: The dimension to cut along. Buffers whose shape starts with it are cut.
        halo: How many more rows each chunk must read on either side: a number or an expression.
        combine: How the chunks' values of an uncut output are merged: `"sum"`, `"min"` or `"max"`.

    Example:
        tuner.Split("height", halo="filter // 2")
    """

    axis: str
    _: KW_ONLY
    halo: int | ExpressionLike = 0
    combine: Literal["sum", "min", "max"] | None = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch.

    Args:
        kernel: The name of the kernel function.
        args: Names of buffers and dimensions, NumPy scalars, `Local`, `Image`, or expressions.
        global_size: The grid: 1 to 3 numbers, or an expression. It is rounded up to whole groups.
        local_size: The work-group's shape, in the same form. By default, the driver chooses.
        local_bytes: The size of the kernel's own `__local` arrays. Oversized configs are skipped.
        when: An expression. A config for which it is false leaves this launch out.

    Example:
        tuner.Launch("scale", args=["y", "n", "float32(1 / n)"], global_size="n", local_size="WG")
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
    """An array that the kernel reads.

    Args:
        array: The test data.

    Example:
        tuner.In(np.ones(1000, np.float32))
    """


class Out(_Wrapped):
    """An array that the kernel writes in full.

    Args:
        array: Only its shape and dtype are used.

    Example:
        tuner.Out(np.ones(1000, np.float32))
    """


class InOut(_Wrapped):
    """An array that the kernel changes in place, adds to, or writes only in part.

    Args:
        array: The test data. Tuning does not change it.

    Example:
        tuner.InOut(np.ones(1000, np.float32))
    """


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
    """Keeps only the wanted values of some parameters. They may be text, as from a command line."""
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
