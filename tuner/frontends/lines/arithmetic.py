"""The operations of a line. Each picks its type, and spells itself so that C defines its result.

A type that the user wrote means what it means in C. Where C's rules would lose a value that NumPy
keeps, as in int32 + uint32, the operands are widened. docs/lines.md lists the rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.editing import call, cast, number
from tuner.clc.inference import OPERATIONS
from tuner.clc.printing import printed
from tuner.clc.tree import MIRRORED, Node
from tuner.clc.types import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    ULONG,
    Dtype,
    Number,
    limits,
    promoted,
    scalar_dtype,
    unsigned,
    usual_dtype,
)
from tuner.errors import RequestError

_BITWISE = ("&", "|", "^")
# OpenCL leaves the first three undefined for NaN and infinity, and has no `abs` of a float.
_FOR_FLOATS = {"min": "fmin", "max": "fmax", "clamp": "fclamp", "abs": "fabs"}
_ROUNDINGS = {"_rte": "rint", "_rtp": "ceil", "_rtn": "floor"}
_COUNTS = ("clz", "ctz", "popcount")


# Values


@dataclass(frozen=True)
class Operand:
    """What is known of a value in a line: its type in C, its type in NumPy, and its range."""

    node: Node
    dtype: Dtype
    # The type that NumPy would give it. Bytes are added as `int` in C, and as bytes in NumPy.
    numpy_dtype: Dtype
    # The least and the largest that it can be. A float has no use for them.
    low: int = 0
    high: int = 0
    # Like a Python number in NumPy, a weak value takes on the type of what it meets.
    is_weak: bool = False
    # Whether the user wrote its type, in a cast, a declaration or a suffix. C's rules then hold.
    is_written: bool = False
    # Whether it comes from an array of integers that a float cannot hold.
    is_from_wide_integers: bool = False
    # The node itself, if it casts the result of an unsigned operation back to a signed type.
    cast_back: Node | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def needs_a_double(self) -> bool:
        return self.is_from_wide_integers and not self.is_float and not self.fits(FLOAT)

    def fits(self, dtype: Dtype) -> bool:
        """Whether the type holds each value that this one can have."""
        if self.is_float:
            return dtype.kind == "f" and dtype.itemsize >= self.numpy_dtype.itemsize
        if dtype.kind == "f":
            return bool(max(-self.low, self.high) <= 2 ** (np.finfo(dtype).nmant + 1))
        return limits(dtype)[0] <= self.low and self.high <= limits(dtype)[1]

    def within(self, low: int, high: int) -> "Operand":
        return replace(self, low=low, high=high)


def any_value(node: Node, dtype: Dtype, is_written: bool = True) -> Operand:
    low, high = (0, 0) if dtype.kind == "f" else limits(dtype)
    return Operand(node, dtype, dtype, low, high, is_written=is_written)


def either(one: Operand, other: Operand) -> Operand:
    """What is known of a variable where two paths meet."""
    return replace(
        one.within(min(one.low, other.low), max(one.high, other.high)),
        is_from_wide_integers=one.is_from_wide_integers or other.is_from_wide_integers,
    )


def _numpy_dtype_of(values: Sequence[Operand], always_adapts: bool = False) -> Dtype:
    """NumPy's result type. A literal that the other type cannot hold widens the result."""
    strong = [value.numpy_dtype for value in values if not value.is_weak]
    dtype = np.result_type(*strong) if strong else LONG
    for value in values:
        if value.is_weak and dtype == BOOL:
            dtype = LONG
        elif value.is_weak and value.low == value.high and not (always_adapts or value.fits(dtype)):
            dtype = np.result_type(dtype, value.dtype)
    return dtype


def _range_of(op: str, left: Operand, right: Operand) -> tuple[int, int]:
    """The range of an operation on integers, before it wraps."""
    if op in ("+", "-", "*") or (op == "/" and right.low > 0):
        ends = [(a, b) for a in (left.low, left.high) for b in (right.low, right.high)]
        results = [OPERATIONS[op](a, b) for a, b in ends]
        return min(results), max(results)
    most, is_signed = max(-left.low, left.high), min(left.low, right.low) < 0
    if op == "/":
        return (-most, most) if is_signed else (0, most)
    if op == "%":
        most = min(most, max(-right.low, right.high, 1) - 1)
        return (-most, most) if left.low < 0 else (0, most)
    if op == "&" and max(left.low, right.low) >= 0:
        return 0, min(each.high for each in (left, right) if each.low >= 0)
    top = 2 ** max(left.high, right.high, ~left.low, ~right.low, 0).bit_length()
    return (-top, top - 1) if is_signed else (0, top - 1)


def range_where(op: str, value: Operand, other: Operand) -> Operand:
    """Narrows an integer's range to where `value op other` is true."""
    low, high = value.low, value.high
    if op in ("<", "<=", "=="):
        high = min(high, other.high - 1 if op == "<" else other.high)
    if op in (">", ">=", "=="):
        low = max(low, other.low + 1 if op == ">" else other.low)
    return value.within(low, high) if low <= high else value


# Conversions and operators


def _helper(kind: str, dtypes: Sequence[Dtype], *arguments: Node) -> Node:
    """A call of one of the functions in line_helpers.mako."""
    return call("_".join(["cltune", kind, *(str(Number(each)) for each in dtypes)]), *arguments)


def converted(value: Operand, dtype: Dtype) -> Operand:
    """C leaves a float that is out of an integer's range undefined, and variants would differ."""
    if value.dtype == dtype:
        return value
    node = value.node
    if value.is_float and dtype in (INT, LONG, ULONG):
        node = _helper("to", [dtype, value.dtype], node)
    elif value.is_float and dtype.kind in "iu":
        # The other types wrap, so they need only the low bits of a wider one.
        wider = INT if dtype.itemsize < 4 else LONG
        node = cast(str(Number(dtype)), _helper("bits", [wider, value.dtype], node))
    elif node is value.cast_back and dtype == unsigned(value.dtype):
        # A long sum would otherwise be nested deeper than compilers allow.
        node = value.node.expr
    else:
        node = cast(str(Number(dtype)), node)
    result = replace(value, node=node, dtype=dtype)
    is_kept = not value.is_float and value.fits(dtype)
    return result if is_kept or dtype.kind == "f" else result.within(*limits(dtype))


def as_written(value: Operand, dtype: Dtype) -> Operand:
    """The value after a cast to a type that the user wrote."""
    is_wide = value.is_from_wide_integers or (dtype.itemsize == 8 and not value.is_weak)
    return replace(
        converted(value, dtype),
        numpy_dtype=dtype,
        is_weak=False,
        is_written=True,
        is_from_wide_integers=is_wide and not value.is_float,
    )


def _without_bool(value: Operand) -> Operand:
    """OpenCL's functions take no bool."""
    return converted(value, INT) if value.dtype == BOOL else value


def truth(node: Node) -> Operand:
    return Operand(node, INT, BOOL, 0, 1)


@dataclass(frozen=True)
class Arithmetic:
    """The rules within one expression."""

    # The type of what the expression is assigned to, if the user chose that.
    target: Dtype | None = None
    # In a reduction, a term does not wrap at 32 bits.
    is_in_a_reduction: bool = False
    # Below `>>`, `&` and the like, as in a hash or a sign extension, an overflow is meant.
    is_below_bit_operation: bool = False

    def wraps(self, dtype: Dtype, in_numpy: Dtype) -> bool:
        """Whether a result that is too large for `dtype` wraps. If not, it gets 64 bits.

        It wraps where NumPy's would, except in a reduction, and except if it is signed and goes
        to a float or to 64 bits.
        """
        if in_numpy != dtype:
            return False
        if self.is_below_bit_operation or dtype.itemsize == 8:
            return True
        target = INT if self.target is None else self.target
        has_room = target.kind == "f" or target.itemsize == 8
        return not (self.is_in_a_reduction or (dtype.kind == "i" and has_room))

    def in_one_type(self, values: Sequence[Operand], op: str = "") -> list[Operand]:
        """Converts operands to a type that holds them all. Each gets the flags of the result."""
        dtype = usual_dtype(*(value.dtype for value in values))
        is_written = any(value.is_written and value.dtype == dtype for value in values)
        if dtype.kind == "f":
            dtype, in_numpy = self._float_dtypes(values, dtype, is_written)
        elif is_written:
            in_numpy = dtype
        else:
            dtype, in_numpy = self._integer_dtypes(values, dtype, op)
        return [
            replace(
                _as_operand(value, dtype),
                numpy_dtype=in_numpy,
                is_weak=all(each.is_weak for each in values),
                is_written=is_written,
                is_from_wide_integers=any(each.is_from_wide_integers for each in values),
            )
            for value in values
        ]

    def _float_dtypes(
        self, values: Sequence[Operand], dtype: Dtype, is_written: bool
    ) -> tuple[Dtype, Dtype]:
        goes_to_a_float = self.target is not None and self.target == FLOAT
        asks_for_a_float = goes_to_a_float or (dtype == FLOAT and is_written)
        if any(value.needs_a_double for value in values) and not asks_for_a_float:
            return DOUBLE, DOUBLE
        floats = [value.numpy_dtype for value in values if value.is_float and not value.is_weak]
        return dtype, usual_dtype(FLOAT, *floats)

    def _integer_dtypes(
        self, values: Sequence[Operand], dtype: Dtype, op: str
    ) -> tuple[Dtype, Dtype]:
        in_numpy = _numpy_dtype_of(values, always_adapts=op in _BITWISE)
        negative = [value for value in values if value.low < 0]
        # As in `x & ~7`, a negative number may lose its sign where the result wraps anyway.
        if op in _BITWISE:
            is_harmless = in_numpy == dtype
        else:
            is_harmless = op in ("+", "-", "*") and self.wraps(dtype, in_numpy)
        if dtype.kind == "u" and negative and not is_harmless:
            dtype = LONG if dtype.itemsize == 4 else self._beside_a_ulong(values, negative, op)
        return dtype, dtype if in_numpy.kind == "f" or dtype.kind == "f" else in_numpy

    def _beside_a_ulong(
        self, values: Sequence[Operand], negative: Sequence[Operand], op: str
    ) -> Dtype:
        """No integer holds both a ulong and a negative number."""
        if all(value.fits(LONG) for value in values):
            return LONG
        is_stated = self.target is not None and self.target.kind in "iu"
        is_a_scalar = all(value.is_weak and value.low < value.high for value in negative)
        if is_a_scalar or (is_stated and op in ("+", "-", "*", "?", *_BITWISE)):
            return ULONG
        if op in ("/", "%", *_BITWISE) or any(value.is_weak for value in negative):
            raise RequestError(
                f"No type holds both a uint64 and {printed(negative[0].node)}, which can be "
                "negative. If the uint64 x is under 2^63, write (long)x. If the other value k is "
                "never negative, write (ulong)k. For + - * & | ^ and ?:, you can also give the "
                "output an integer type with types=."
            )
        return DOUBLE

    def binary(self, op: str, left: Operand, right: Operand) -> Operand:
        if op in MIRRORED:
            return self._comparison(op, left, right)
        if op in ("<<", ">>"):
            return self._shift(op, left, right)
        is_constant = right.is_weak and right.low == right.high
        left, right = self.in_one_type([left, right], op)
        if left.is_float:
            return replace(left, node=c_ast.BinaryOp(op, left.node, right.node))
        if left.numpy_dtype == BOOL and op in ("-", "/", "%"):
            left = replace(left, numpy_dtype=LONG)
        exact = left.within(*_range_of(op, left, right))
        if op not in ("/", "%"):
            return self._without_overflow(op, exact, left, right)
        node = c_ast.BinaryOp(op, left.node, right.node)
        # A CPU traps on a division by zero, and on the least integer divided by -1.
        if not is_constant or right.low in (0, -1):
            kind = "quotient" if op == "/" else "remainder"
            node = _helper(kind, [left.dtype], left.node, right.node)
            exact = exact.within(min(exact.low, 0), max(exact.high, 0))
        return _wrapped(replace(exact, node=node))

    def _without_overflow(self, op: str, exact: Operand, left: Operand, right: Operand) -> Operand:
        """`exact` has the type of the operands, and the range of the true result."""
        dtype = exact.dtype
        is_meant_to_wrap = self.wraps(dtype, exact.numpy_dtype)
        is_meant_to_wrap |= dtype.kind == "u" and exact.is_written
        if dtype.itemsize == 4 and not (exact.fits(dtype) or is_meant_to_wrap):
            dtype = ULONG if exact.low >= 0 and not exact.fits(LONG) else LONG
        # Signed overflow is undefined in C, so one variant could wrap and another not.
        computed = dtype if exact.fits(dtype) else unsigned(dtype)
        operands = [_as_operand(each, computed).node for each in (left, right)]
        node = c_ast.BinaryOp(op, operands[0], right.node if op == "<<" else operands[1])
        if computed != dtype:
            node = cast(str(Number(dtype)), node)
            exact = replace(exact, cast_back=node)
        return _wrapped(replace(exact, node=node, dtype=dtype))

    def _shift(self, op: str, left: Operand, right: Operand) -> Operand:
        in_numpy = _numpy_dtype_of([left, right]) if left.is_weak else left.numpy_dtype
        dtype = promoted(left.dtype)
        if left.is_weak and right.is_weak:
            in_numpy = dtype
        elif left.is_weak and in_numpy.itemsize == 8 and dtype.itemsize == 4:
            dtype = LONG if left.low < 0 else in_numpy
        result = replace(
            _as_operand(left, dtype),
            numpy_dtype=LONG if in_numpy == BOOL else in_numpy,
            is_weak=left.is_weak and right.is_weak,
        )
        # OpenCL takes the count modulo the type's width, so such a shift cannot be widened.
        is_plain = right.low >= 0 and right.high < 8 * dtype.itemsize
        counts = (right.low, right.high) if is_plain else (0, 8 * dtype.itemsize - 1)
        ends = [x << n if op == "<<" else x >> n for x in (left.low, left.high) for n in counts]
        exact = result.within(min(ends), max(ends))
        is_widened = not self.is_below_bit_operation and (
            exact.numpy_dtype.itemsize == 8 or not self.wraps(dtype, dtype)
        )
        if op == "<<" and is_plain and is_widened:
            return self._without_overflow(op, exact, result, right)
        return _wrapped(replace(exact, node=c_ast.BinaryOp(op, result.node, right.node)))

    def _comparison(self, op: str, left: Operand, right: Operand) -> Operand:
        is_with_a_literal = any(x.is_weak and x.low == x.high for x in (left, right))
        if op in ("==", "!=") and is_with_a_literal and not (left.is_float or right.is_float):
            # For an unsigned x, `x == -1` is C's way to ask for its largest value.
            return truth(c_ast.BinaryOp(op, left.node, right.node))
        if right.dtype == ULONG and left.low < 0:
            op, left, right = MIRRORED[op], right, left
        is_mixed = left.dtype == ULONG and not (left.is_written or right.is_float) and right.low < 0
        if is_mixed:
            order = _helper("order", [ULONG], left.node, converted(right, LONG).node)
            return truth(c_ast.BinaryOp(op, order, number(0)))
        # What a comparison's result is assigned to says nothing about its operands.
        left, right = Arithmetic().in_one_type([left, right])
        return truth(c_ast.BinaryOp(op, left.node, right.node))

    def unary(self, op: str, value: Operand) -> Operand:
        if op == "!" or (op == "~" and value.numpy_dtype == BOOL):
            return truth(c_ast.UnaryOp("!", value.node))
        result = replace(value, node=c_ast.UnaryOp(op, value.node), dtype=promoted(value.dtype))
        if op == "+" or value.is_float:
            return result
        if op == "~":
            top = limits(result.dtype)[1] if result.dtype.kind == "u" else -1
            return result.within(top - value.high, top - value.low)
        in_numpy = LONG if value.numpy_dtype == BOOL else value.numpy_dtype
        result = replace(result, numpy_dtype=in_numpy).within(-value.high, -value.low)
        if result.fits(result.dtype):
            return result
        zero = Operand(number(0), INT, INT, is_weak=True)
        return self.binary("-", zero, value)

    def choice(self, test: Node, yes: Operand, no: Operand) -> Operand:
        yes, no = self.in_one_type([yes, no], "?")
        result = yes.within(min(yes.low, no.low), max(yes.high, no.high))
        # As np.where gives an array, a choice of two integers does not adapt to bytes beside it.
        is_weak = yes.is_weak and yes.is_float
        return replace(result, node=c_ast.TernaryOp(test, yes.node, no.node), is_weak=is_weak)

    def absolute(self, value: Operand) -> Operand:
        """OpenCL's `abs` is unsigned, so `abs(x) - 5` would never be negative."""
        value = _without_bool(value)
        result = replace(value, node=call("abs", value.node), dtype=unsigned(value.dtype))
        result = result.within(max(value.low, -value.high, 0), max(-value.low, value.high))
        if value.dtype.kind == "i" and (result.fits(value.dtype) or value.dtype == LONG):
            return converted(result, value.dtype)
        return replace(result, is_written=False)


def _as_operand(value: Operand, dtype: Dtype) -> Operand:
    """As `converted`, with no cast for what C promotes by itself."""
    if promoted(value.dtype) == dtype:
        return replace(value, dtype=dtype)
    return converted(value, dtype)


def _wrapped(value: Operand) -> Operand:
    return value if value.fits(value.dtype) else value.within(*limits(value.dtype))


# Calls of OpenCL's own functions. Each gets arguments of the types that it takes.


def built_in_call(
    name: str, arguments: Sequence[Operand], c_dtypes: Sequence[Dtype], arithmetic: Arithmetic
) -> Operand | None:
    """`c_dtypes` are the types that C gives the arguments. None if it is no function of numbers."""
    takes_floats = any(value.is_float for value in arguments)
    name = _FOR_FLOATS.get(name, name) if takes_floats else name
    if name in built_ins.ON_FLOATS or name == "fclamp":
        return _on_floats(name, as_floats(arguments, arithmetic))
    if name in built_ins.FLOAT_TESTS:
        return truth(call(name, *(value.node for value in as_floats(arguments, arithmetic))))
    if name in built_ins.WITH_AN_INT and len(arguments) == 2:
        (value,) = as_floats(arguments[:1], arithmetic)
        return replace(value, node=call(name, value.node, converted(arguments[1], INT).node))
    if name in ("min", "max") and len(arguments) == 2:
        return _extreme(name, arguments[0], arguments[1])
    if name == "clamp" and len(arguments) == 3:
        return _extreme("min", _extreme("max", arguments[0], arguments[1]), arguments[2])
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


def as_floats(arguments: Sequence[Operand], arithmetic: Arithmetic) -> list[Operand]:
    """Integers become the float type that they would have beside a number such as 0.5."""
    any_float = Operand(None, FLOAT, FLOAT, is_weak=True)
    return arithmetic.in_one_type([*arguments, any_float])[:-1]


def _on_floats(name: str, values: Sequence[Operand]) -> Operand:
    first, nodes = values[0], [value.node for value in values]
    # NVIDIA's own smoothstep of doubles is only as exact as a float.
    if (name, len(nodes)) in (("fmin", 2), ("fmax", 2), ("smoothstep", 3)):
        return replace(first, node=_helper(name, [first.dtype], *nodes))
    if name == "fclamp" and len(nodes) == 3:
        raised = _helper("fmax", [first.dtype], *nodes[:2])
        return replace(first, node=_helper("fmin", [first.dtype], raised, nodes[2]))
    if name == "step" and len(nodes) == 2:
        # Drivers differ on a NaN.
        is_reached = c_ast.UnaryOp("!", c_ast.BinaryOp("<", nodes[1], nodes[0]))
        return replace(first, node=cast(str(Number(first.dtype)), is_reached))
    if name.startswith(("native_", "half_")) and first.dtype != FLOAT:
        # These exist only for floats.
        first, nodes = converted(first, FLOAT), [converted(each, FLOAT).node for each in values]
    return replace(first, node=call(name, *nodes))


def _extreme(name: str, one: Operand, other: Operand) -> Operand:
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


def _conversion(name: str, value: Operand) -> Operand | None:
    found = built_ins.CONVERSION.fullmatch(name)
    dtype = scalar_dtype(built_ins.result_type(name, []))
    if found is None or dtype is None:
        return None
    value = _without_bool(value)
    if found["sat"] or (dtype.kind == "f" and found["rounding"]):
        is_wide = value.is_from_wide_integers and not value.is_float
        return replace(any_value(call(name, value.node), dtype), is_from_wide_integers=is_wide)
    if value.is_float and found["rounding"] in _ROUNDINGS:
        value = replace(value, node=call(_ROUNDINGS[found["rounding"]], value.node))
    return as_written(value, dtype)


def _on_bits(name: str, arguments: Sequence[Operand]) -> Operand | None:
    if name in built_ins.ON_INTEGERS and len({value.dtype for value in arguments}) > 1:
        common = _numpy_dtype_of(arguments)
        # Otherwise the compiler asks for a cast.
        if common.kind in "iu" and all(value.fits(common) for value in arguments):
            arguments = [converted(value, common) for value in arguments]
    arguments = [_without_bool(value) for value in arguments]
    dtype = scalar_dtype(built_ins.result_type(name, [Number(value.dtype) for value in arguments]))
    if dtype is None:
        return None
    result = any_value(call(name, *(value.node for value in arguments)), dtype)
    if name in _COUNTS:
        return result.within(0, 8 * dtype.itemsize)
    is_wide = any(value.is_from_wide_integers for value in arguments)
    return replace(result, is_from_wide_integers=is_wide)
