"""Calls of OpenCL's own functions in a line. Each gets arguments of the types that it takes."""

from collections.abc import Sequence
from dataclasses import replace

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.tree import call, cast
from tuner.clc.types import BOOL, FLOAT, INT, Dtype, Number, scalar_dtype
from tuner.lines.arithmetic import Arithmetic, as_written, converted, helper, truth, without_bool
from tuner.lines.values import Value, any_value, numpy_dtype_of

# OpenCL leaves the first three undefined for NaN and infinity, and has no `abs` of a float.
_FOR_FLOATS = {"min": "fmin", "max": "fmax", "clamp": "fclamp", "abs": "fabs"}
_ROUNDINGS = {"_rte": "rint", "_rtp": "ceil", "_rtn": "floor"}
_COUNTS = ("clz", "ctz", "popcount")


def built_in_call(
    name: str, arguments: Sequence[Value], c_dtypes: Sequence[Dtype], arithmetic: Arithmetic
) -> Value | None:
    """`c_dtypes` are the types that C gives the arguments. None if it is no function of numbers."""
    has_floats = any(value.is_float for value in arguments)
    name = _FOR_FLOATS.get(name, name) if has_floats else name
    if name in built_ins.ON_FLOATS or name == "fclamp":
        return _on_floats(name, as_floats(arguments, arithmetic))
    if name in built_ins.FLOAT_TESTS:
        return truth(call(name, *(value.node for value in as_floats(arguments, arithmetic))))
    if name in built_ins.WITH_AN_INT and len(arguments) == 2:
        (value,) = as_floats(arguments[:1], arithmetic)
        return replace(value, node=call(name, value.node, converted(arguments[1], INT).node))
    if name in built_ins.EXTREMES and len(arguments) == 2 + (name == "clamp"):
        result = _extreme("max" if name == "clamp" else name, arguments[0], arguments[1])
        return _extreme("min", result, arguments[2]) if name == "clamp" else result
    if name == "abs" and len(arguments) == 1:
        return arithmetic.absolute(arguments[0])
    if name.startswith("convert_") and len(arguments) == 1:
        return _conversion(name, arguments[0])
    # The other functions depend on the width of a type, so what was widened gets its type back.
    arguments = [
        value if value.is_float and not name.startswith("as_") else converted(value, dtype)
        for value, dtype in zip(arguments, c_dtypes, strict=True)
    ]
    return _on_bits(name, arguments)


def as_floats(arguments: Sequence[Value], arithmetic: Arithmetic) -> list[Value]:
    """Integers become the float type that they would have beside a number such as 0.5."""
    any_float = Value(None, FLOAT, FLOAT, is_weak=True)
    return arithmetic.in_one_type([*arguments, any_float])[:-1]


def _on_floats(name: str, values: Sequence[Value]) -> Value:
    first, nodes = values[0], [value.node for value in values]
    # NVIDIA's own smoothstep of doubles is only as exact as a float.
    if (name, len(nodes)) in (("fmin", 2), ("fmax", 2), ("smoothstep", 3)):
        return replace(first, node=helper(name, [first.dtype], *nodes))
    if name == "fclamp" and len(nodes) == 3:
        raised = helper("fmax", [first.dtype], *nodes[:2])
        return replace(first, node=helper("fmin", [first.dtype], raised, nodes[2]))
    if name == "step" and len(nodes) == 2:
        # Drivers differ on a NaN.
        is_reached = c_ast.UnaryOp("!", c_ast.BinaryOp("<", nodes[1], nodes[0]))
        return replace(first, node=cast(str(Number(first.dtype)), is_reached))
    if name.startswith(("native_", "half_")) and first.dtype != FLOAT:
        # These exist only for floats.
        first, nodes = converted(first, FLOAT), [converted(each, FLOAT).node for each in values]
    return replace(first, node=call(name, *nodes))


def _extreme(name: str, one: Value, other: Value) -> Value:
    dtype = one.dtype
    results = Arithmetic().in_one_type([one, other])
    if results[0].is_float:
        return _on_floats(f"f{name}", results)
    if dtype != other.dtype or dtype == BOOL:
        dtype = results[0].dtype
    nodes = [
        given.node if given.dtype == dtype else cast(str(Number(dtype)), given.node)
        for given in (one, other)
    ]
    pick = min if name == "min" else max
    result = results[0].within(pick(x.low for x in results), pick(x.high for x in results))
    return replace(result, node=call(name, *nodes), dtype=dtype)


def _conversion(name: str, value: Value) -> Value | None:
    found = built_ins.CONVERSION.fullmatch(name)
    dtype = scalar_dtype(built_ins.result_type(name, []))
    if found is None or dtype is None:
        return None
    value = without_bool(value)
    if found["sat"] or (dtype.kind == "f" and found["rounding"]):
        is_wide = value.is_from_wide_integers and not value.is_float
        return replace(any_value(call(name, value.node), dtype), is_from_wide_integers=is_wide)
    if value.is_float and found["rounding"] in _ROUNDINGS:
        value = replace(value, node=call(_ROUNDINGS[found["rounding"]], value.node))
    return as_written(value, dtype)


def _on_bits(name: str, arguments: Sequence[Value]) -> Value | None:
    if name in built_ins.ON_INTEGERS and len({value.dtype for value in arguments}) > 1:
        common = numpy_dtype_of(arguments)
        # Otherwise the compiler asks for a cast.
        if common.kind in "iu" and all(value.fits(common) for value in arguments):
            arguments = [converted(value, common) for value in arguments]
    arguments = [without_bool(value) for value in arguments]
    dtype = scalar_dtype(built_ins.result_type(name, [Number(value.dtype) for value in arguments]))
    if dtype is None:
        return None
    result = any_value(call(name, *(value.node for value in arguments)), dtype)
    if name in _COUNTS:
        return result.within(0, 8 * dtype.itemsize)
    is_wide = any(value.is_from_wide_integers for value in arguments)
    return replace(result, is_from_wide_integers=is_wide)
