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
from tuner.expr.expression import parse
from tuner.space.argument_types import (
    ANYTHING,
    ARRAY,
    DTYPE,
    EXPRESSION,
    FLAG,
    FUNCTION,
    NAMES,
    TEXT,
    WHOLE,
    ArgumentType,
    as_array,
    check_fields,
    instance,
    list_of,
    one_of,
)
from tuner.space.plan import Role
from tuner.space.scalars import Scalar
from tuner.trial import PLAIN_HOST, Value

# A string such as "n // VEC", or a callable such as `lambda n, VEC: n // VEC`.
ExpressionLike = str | Callable[..., Any]
Extent = int | Sequence[int | str] | ExpressionLike
Choices = dict[str, tuple[Value, ...]]

MAX_VALUES = 4096
TAKEN_NAMES = ("dtype", "device", *PLAIN_HOST)
_SHAPE = list_of('a list of dimensions and numbers, such as ("n",)', TEXT | WHOLE)
_PAIR = ArgumentType("", lambda x: isinstance(x, list | tuple) and len(x) == 2 and NAMES.fits(x))
REPEAT = WHOLE | EXPRESSION | instance("a tuner.Scalar", Scalar)
_ADDRESSING = ("none", "clamp", "clamp_to_edge", "repeat", "mirrored_repeat")


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array that a space's kernels work on.

    Args:
        name: The name by which launches refer to it.
        role: `"in"`, `"out"`, `"inout"`, or `"scratch"` for data that only passes between launches.
        shape: A list of dimensions, numbers and expressions. Only scratch may use parameters.
        dtype: Its element type, or a function of `dtype` and optional dimensions. Default: `dtype`.
        fill: Makes test data, as `fill(rng, shape)`. It may name dimensions too. Default: random.
        zeroed: Makes a scratch buffer start as zeros. Each run must leave it as zeros.
        extended_shape: An expression for its shape, once an optional dimension in it is used.

    Example:
        tuner.Buffer("counts", "out", ["height", 256], dtype=np.uint32)
    """

    name: str
    role: Role
    shape: Sequence[str | int] | ExpressionLike
    _: KW_ONLY
    dtype: DTypeLike | Callable[..., DTypeLike] | None = None
    fill: Callable[..., ArrayLike] | None = None
    zeroed: bool = False
    extended_shape: ExpressionLike | None = None

    def __post_init__(self) -> None:
        _split_shape(self, f"The shape of {self.name}")
        check_fields(self, shape=_SHAPE | FUNCTION, dtype=DTYPE | FUNCTION)


def _split_shape(declaration: Any, label: str) -> None:
    if isinstance(declaration.shape, str):
        tree = parse(label, declaration.shape)
        axes = tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]
        object.__setattr__(declaration, "shape", tuple(map(ast.unparse, axes)))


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
        when: An expression for the sizes that can be cut. Default: no optional dimension is used.

    Example:
        tuner.Split("height", halo="filter // 2")
    """

    axis: str
    _: KW_ONLY
    halo: int | ExpressionLike = 0
    combine: Literal["sum", "min", "max"] | None = None
    when: bool | ExpressionLike | None = None

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class Pitch:
    """A kernel argument of the type `long`: the elements from one row of a buffer to the next.

    It is 0 if the rows are adjacent. With it, `use_host` runs on a crop in place. The kernel must
    then rely on no more than the alignment of one element.

    Args:
        name: The name of a buffer.
        row_axes: How many of its last axes make a row, such as 2 for (height, width, channels).

    Example:
        tuner.Pitch("image")
    """

    name: str
    row_axes: int = 1

    def __post_init__(self) -> None:
        check_fields(self, row_axes=WHOLE)


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch.

    Args:
        kernel: The name of the kernel function.
        args: Names, expressions, numbers, `Scalar`, `Local`, `Image`, `Sampler`, `Pitch` or `None`.
        global_size: The grid: 1 to 3 numbers, or an expression. It is rounded up to whole groups.
        local_size: The work-group's shape, in the same form. By default, the driver chooses.
        local_bytes: The size of the kernel's own `__local` arrays. Oversized configs are skipped.
        when: An expression. A config for which it is false leaves this launch out.
        repeat: How often it runs: a number, a `Scalar`, or an expression such as `"steps"`.
        swap: The buffer that it reads and the one that it writes. They trade places between runs.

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
    repeat: int | Scalar | ExpressionLike | None = None
    swap: Sequence[str] | Sequence[Sequence[str]] = ()

    def __post_init__(self) -> None:
        pairs = (_PAIR | list_of("", _PAIR)).called(
            'two names as in ("u", "v"), or a list of pairs'
        )
        check_fields(self, repeat=REPEAT, swap=pairs)
        if _PAIR.fits(self.swap):
            object.__setattr__(self, "swap", (self.swap,))
        names = [name for pair in self.swap for name in pair]
        if len(set(names)) < len(names):
            raise RequestError(f"swap of {self.kernel} names a buffer twice. Name each once.")
        if names and self.repeat is None:
            raise RequestError(f"{self.kernel} has swap and no repeat. Say how often it runs.")


@dataclass(frozen=True, eq=False)
class _Wrapped:
    # Any library's array. It is replaced by a NumPy view of the same memory.
    array: Any
    shape: Sequence[str | int] | str | None = None
    _: KW_ONLY
    name: str | None = None

    def __post_init__(self) -> None:
        name = f"The array of {type(self).__name__}"
        ARRAY.require(name, self.array)
        array = as_array(name, self.array)
        object.__setattr__(self, "array", array)
        _split_shape(self, f"The shape of {type(self).__name__}")
        check_fields(self, array=ANYTHING, shape=_SHAPE)
        if self.shape is not None and len(self.shape) != array.ndim:
            raise RequestError(
                f"shape={list(self.shape)} does not fit an array of the shape {array.shape}. "
                "Give one entry for each axis."
            )


class In(_Wrapped):
    """An array that the kernel reads.

    Args:
        array: The test data: a NumPy array, or any other with DLPack or the buffer protocol.
        shape: Names its axes, as `["height", "width"]` or `"rows + 1"` do, so that they may vary.
        name: Its name in messages, in `swap` and in a header. The default is `arg0`, `arg1`, ...

    Example:
        tuner.In(np.ones(1000, np.float32))
    """


class Out(_Wrapped):
    """An array that the kernel writes in full.

    Args:
        array: Only its shape and dtype are used.
        shape: As for `In`.
        name: As for `In`.

    Example:
        tuner.Out(np.ones(1000, np.float32))
    """


class InOut(_Wrapped):
    """An array that the kernel changes in place, adds to, or writes only in part.

    Args:
        array: The test data. Tuning does not change it.
        shape: As for `In`.
        name: As for `In`.

    Example:
        tuner.InOut(np.ones(1000, np.float32))
    """


@dataclass(frozen=True)
class Image:
    """A kernel argument that passes a buffer as an `image2d_t` or an `image3d_t`.

    The buffer is copied to or from the image on the device. That copy counts as kernel time.

    Args:
        name: The name of a buffer. In `define`, the array's `In`, `Out` or `InOut` instead.
        access: `"read"`, `"write"` for all pixels, or `"read_write"`. `Out` and `InOut` set it.
        channel_axis: Whether the last of three axes has the channels. Default: if it has 1 to 4.
        normalized: Lets the kernel see 8-bit and 16-bit integers as floats from 0 (or -1) to 1.

    Example:
        tuner.Image(tuner.In(np.zeros((480, 640, 4), np.uint8)), normalized=True)
    """

    name: str | In | Out | InOut
    _: KW_ONLY
    access: Literal["read", "write", "read_write"] | None = None
    channel_axis: bool | None = None
    normalized: bool = False

    def __post_init__(self) -> None:
        name = instance("a buffer's name, or an array in tuner.In, Out or InOut", str, _Wrapped)
        access = one_of("read", "write", "read_write")
        check_fields(self, name=name, access=access, channel_axis=FLAG, normalized=FLAG)


@dataclass(frozen=True)
class Sampler:
    """A kernel argument of the type `sampler_t`.

    Args:
        addressing: `"clamp_to_edge"`, `"clamp"`, `"none"`, `"repeat"` or `"mirrored_repeat"`.
        filter: `"nearest"` or `"linear"`.
        normalized: Makes coordinates run from 0 to 1. The two repeating modes need that.

    Example:
        tuner.Sampler("clamp_to_edge", filter="linear")
    """

    addressing: str = "clamp_to_edge"
    _: KW_ONLY
    filter: str = "nearest"
    normalized: bool = False

    def __post_init__(self) -> None:
        filters = one_of("nearest", "linear")
        check_fields(self, addressing=one_of(*_ADDRESSING), filter=filters, normalized=FLAG)
        if self.addressing.endswith("repeat") and not self.normalized:
            raise RequestError(f"The addressing {self.addressing!r} needs normalized=True.")


def check_name(name: object, taken: Iterable[str]) -> None:
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise RequestError(f"{name!r} cannot be a name. Use letters, digits and underscores.")
    if name in (*TAKEN_NAMES, *taken):
        raise RequestError(f"The name {name!r} is already in use. Choose another.")


def declared_choices(params: Mapping[str, Iterable[Any]], dims: Iterable[str]) -> Choices:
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
