"""OpenCL's own functions and constants: their types, and how to call a function with vectors."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from tuner.clc.types import (
    BOOL,
    DOUBLE,
    FLOAT,
    HALF,
    INT,
    UINT,
    ULONG,
    UNKNOWN,
    Array,
    Dtype,
    Number,
    Opaque,
    Pointer,
    Type,
    limits,
    named_type,
    promoted,
    truth_type,
    unsigned,
    usual_type,
)
from tuner.space.c_types import c_number
from tuner.space.source import render_own_template


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_APPROXIMATE = _names("cos divide exp exp2 exp10 log log2 log10 powr recip rsqrt sin sqrt tan")
# Each argument and the result have one float type.
ON_FLOATS = _names(
    "acos acosh acospi asin asinh asinpi atan atan2 atanh atanpi atan2pi cbrt ceil copysign cos "
    "cosh cospi degrees erf erfc exp exp2 exp10 expm1 fabs fdim floor fma fmax fmin fmod hypot "
    "lgamma log log2 log10 log1p logb mad maxmag minmag mix nextafter pow powr radians remainder "
    "rint round rsqrt sign sin sinh sinpi smoothstep sqrt step tan tanh tanpi tgamma trunc"
) | {f"{start}_{name}" for start in ("native", "half") for name in _APPROXIMATE}
# The second argument is an int.
WITH_AN_INT = _names("pown rootn ldexp")
# A driver may compute these in another way for a vector, so that they round differently.
INEXACT = (ON_FLOATS | WITH_AN_INT) - _names(
    "ceil copysign fabs fdim floor fma fmax fmin fmod ldexp logb mad maxmag minmag nextafter "
    "remainder rint round sign sqrt step trunc"
)
# The last argument points to a second result.
WITH_A_POINTER = _names("sincos fract modf frexp remquo lgamma_r")
FLOAT_TESTS = _names(
    "isnan isinf isfinite isnormal signbit isequal isnotequal isgreater isgreaterequal isless "
    "islessequal islessgreater isordered isunordered"
)
# Each argument has one integer type, whose width matters.
ON_INTEGERS = _names(
    "abs_diff add_sat sub_sat mad_sat hadd rhadd mul_hi mad_hi rotate clz ctz popcount mul24 mad24"
)
EXTREMES = _names("min max clamp")
# Their results depend on how the work is spread over work-items.
OF_WORK_ITEMS = re.compile(
    r"get_(work_dim|num_\w*groups|\w*(global|local|group)_\w+)|barrier|wait_group_events"
    r"|(async_|intel_)?(work|sub)_group_\w+"
)
CONVERSION = re.compile(r"(?:convert|as)_(?P<type>[a-z]+\d*)(?P<sat>_sat)?(?P<rounding>_rt[ezpn])?")

_FIXED: dict[str, Type] = {
    r"get_(work_dim|\w*sub_group\w*)": Number(UINT),
    r"get_((enqueued_)?(global|local|group)_\w+|num_groups|image_array_size)": Number(ULONG),
    r"any|all|printf|get_image_(width|height|depth|channel_\w+)": Number(INT),
    r"barrier|\w*mem_fence|vstore\w+|write_image\w+|prefetch|wait_group_events": Opaque("void"),
    r"async_work_group_\w*copy": Opaque("event_t"),
    r"atomic_compare_exchange_\w+": Number(BOOL),
    "read_imagef": Number(FLOAT, 4),
    "read_imageh": Number(HALF, 4),
    "read_imagei": Number(INT, 4),
    "read_imageui": Number(UINT, 4),
}
_INTEGER_LIMITS = {"CHAR": "i1", "SCHAR": "i1", "UCHAR": "u1", "SHRT": "i2", "USHRT": "u2"}
_INTEGER_LIMITS |= {"INT": "i4", "UINT": "u4", "LONG": "i8", "ULONG": "u8"}
_MATH = r"M_(E|LOG2E|LOG10E|LN2|LN10|PI(_[24])?|[12]_PI|2_SQRTPI|SQRT(2|1_2))"
_CONSTANTS = {
    rf"{_MATH}_F|FLT_(MAX|MIN|EPSILON)|INFINITY|NAN|MAXFLOAT|HUGE_VALF": FLOAT,
    rf"{_MATH}|DBL_(MAX|MIN|EPSILON)|HUGE_VAL": DOUBLE,
    rf"{_MATH}_H|HALF_(MAX|MIN|EPSILON)": HALF,
    r"FP_ILOGB(0|NAN)|CLK_\w+|NULL|memory_(order|scope)_\w+": INT,
}
_WHOLE_CONSTANTS = {"true": (BOOL, 1), "false": (BOOL, 0), "CHAR_BIT": (INT, 8)}
_FLOAT_FACTS = ("RADIX", "DIG", "MANT_DIG", "MIN_EXP", "MAX_EXP", "MIN_10_EXP", "MAX_10_EXP")
_WHOLE_CONSTANTS |= {
    f"{start}_{fact}": (INT, value)
    for start, values in (
        ("HALF", (2, 3, 11, -13, 16, -4, 4)),
        ("FLT", (2, 6, 24, -125, 128, -37, 38)),
        ("DBL", (2, 15, 53, -1021, 1024, -307, 308)),
    )
    for fact, value in zip(_FLOAT_FACTS, values, strict=True)
}
_OTHERS = (
    r"(fast_)?(length|distance|normalize)|dot|cross|select|bitselect|abs|ilogb|nan|upsample"
    r"|shuffle2?|vloada?(_half)?\d*|atom(ic)?_\w+|get_image_dim"
)


def is_function(name: str) -> bool:
    """Whether the OpenCL standard has it."""
    listed = (ON_FLOATS, WITH_AN_INT, WITH_A_POINTER, FLOAT_TESTS, ON_INTEGERS, EXTREMES)
    patterns = (CONVERSION.pattern, _OTHERS, *_FIXED)
    return any(name in each for each in listed) or any(re.fullmatch(x, name) for x in patterns)


def constant(name: str) -> tuple[Dtype, int | None] | None:
    """The type of a constant such as M_PI_F, and its value if that is a known integer."""
    if (name.islower() and not name.startswith("memory_")) or name in _WHOLE_CONSTANTS:
        return _WHOLE_CONSTANTS.get(name)
    start, _, end = name.partition("_")
    if start in _INTEGER_LIMITS and end in ("MIN", "MAX"):
        dtype = np.dtype(_INTEGER_LIMITS[start])
        low, high = limits(dtype)
        return promoted(dtype), high if end == "MAX" else low
    dtypes = (dtype for pattern, dtype in _CONSTANTS.items() if re.fullmatch(pattern, name))
    return next(((dtype, None) for dtype in dtypes), None)


def result_type(name: str, arguments: Sequence[Type]) -> Type:
    if found := CONVERSION.fullmatch(name):
        return named_type(found["type"]) or UNKNOWN
    if arguments and (result := _of_arguments(name, arguments)):
        return result
    return next((x for pattern, x in _FIXED.items() if re.fullmatch(pattern, name)), UNKNOWN)


def _of_arguments(name: str, arguments: Sequence[Type]) -> Type | None:
    first = arguments[0]
    # These have few overloads, to which their arguments are converted.
    if name in ON_FLOATS and name.startswith(("native_", "half_")):
        return Number(FLOAT, max(getattr(each, "lanes", 1) for each in arguments))
    if name in ("mul24", "mad24"):
        return usual_type(*arguments)
    if name in ON_FLOATS | ON_INTEGERS | EXTREMES and name != "abs_diff":
        return first if len(set(arguments)) == 1 else usual_type(*arguments)
    if name in FLOAT_TESTS:
        return truth_type(first)
    if found := re.fullmatch(r"vloada?(_half)?(\d*)", name):
        element = arguments[-1].to if isinstance(arguments[-1], Pointer | Array) else UNKNOWN
        if not isinstance(element, Number):
            return UNKNOWN
        return Number(FLOAT if found[1] else element.dtype, int(found[2] or 1))
    if isinstance(first, Pointer | Array):
        return first.to if re.fullmatch(r"atom(ic)?_(?!compare).*", name) else None
    if name == "get_image_dim":
        return Number(INT, 4 if first == Opaque("image3d_t") else 2)
    return _of_numbers(name, first, arguments[-1]) if isinstance(first, Number) else None


def _of_numbers(name: str, first: Number, last: Type) -> Type | None:
    dtype, lanes = first.dtype, first.lanes
    plain = name.removeprefix("fast_")
    if plain in (*WITH_AN_INT, *WITH_A_POINTER, "select", "bitselect", "cross", "normalize"):
        return first
    if name.startswith(("work_group_", "sub_group_")) and not name.endswith("barrier"):
        return first
    if plain in ("dot", "length", "distance"):
        return Number(dtype)
    if name in ("abs", "abs_diff"):
        return Number(unsigned(dtype), lanes)
    if name == "ilogb":
        return Number(INT, lanes)
    if name == "nan":
        return Number(DOUBLE if dtype.itemsize == 8 else FLOAT, lanes)
    if name == "upsample" and dtype.kind in "iu" and dtype.itemsize < 8:
        return Number(np.dtype(f"{dtype.kind}{2 * dtype.itemsize}"), lanes)
    if name in ("shuffle", "shuffle2") and isinstance(last, Number):
        return Number(dtype, last.lanes)
    return None


class Signature(NamedTuple):
    """A function of OpenCL's, with the names of its types on numbers."""

    name: str
    parameters: tuple[str, ...]
    result: str
    # Whether its vectors get only plain values, as vector_function.mako arranges.
    is_guarded: bool = False

    @classmethod
    def of(cls, name: str, parameters: Sequence[Dtype], result: Dtype) -> Self:
        return cls(name, tuple(map(c_number, parameters)), c_number(result))

    @property
    def guarded(self) -> Self | None:
        is_on_floats = self.name in ON_FLOATS and {*self.parameters} == {self.result}
        return self._replace(is_guarded=True) if is_on_floats else None

    def stand_in(self, lanes: int) -> tuple[str, str]:
        """The name and the code of a function of vectors that does not rely on the driver's."""
        name = "_".join(["cltune_safe", self.name, *self.parameters, str(lanes)])
        values = {"name": name, "function": self, "lanes": lanes}
        return name, render_own_template("kernels/vector_function.mako", **values)

    def vector_name(self, lanes: int) -> str:
        return re.sub(r"^((convert|as)_[a-z]+)", rf"\g<1>{lanes}", self.name)
