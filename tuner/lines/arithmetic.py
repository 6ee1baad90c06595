"""The operations of a line. Each picks its type, and spells itself so that C defines its result.

A type that the user wrote means what it means in C. Where C's rules would lose a value that NumPy
keeps, as in int32 + uint32, the operands are widened. docs/lines.md lists the rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pycparser import c_ast

from tuner.clc.printing import printed
from tuner.clc.tree import MIRRORED, Node, call, cast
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
    unsigned,
    usual_dtype,
)
from tuner.errors import RequestError
from tuner.lines.values import Value, numpy_dtype_of, range_of

_BITWISE = ("&", "|", "^")


def helper(kind: str, dtypes: Sequence[Dtype], *arguments: Node) -> Node:
    """A call of one of the functions in line_helpers.mako."""
    return call("_".join(["cltune", kind, *(str(Number(each)) for each in dtypes)]), *arguments)


def converted(value: Value, dtype: Dtype) -> Value:
    """C leaves a float that is out of an integer's range undefined, and variants would differ."""
    if value.dtype == dtype:
        return value
    node = value.node
    if value.is_float and dtype in (INT, LONG, ULONG):
        node = helper("to", [dtype, value.dtype], node)
    elif value.is_float and dtype.kind in "iu":
        # The other types wrap, so they need only the low bits of a wider one.
        wider = INT if dtype.itemsize < 4 else LONG
        node = cast(str(Number(dtype)), helper("bits", [wider, value.dtype], node))
    elif node is value.cast_back and dtype == unsigned(value.dtype):
        # A long sum would otherwise be nested deeper than compilers allow.
        node = value.node.expr
    else:
        node = cast(str(Number(dtype)), node)
    result = replace(value, node=node, dtype=dtype)
    is_kept = not value.is_float and value.fits(dtype)
    return result if is_kept or dtype.kind == "f" else result.within(*limits(dtype))


def as_written(value: Value, dtype: Dtype) -> Value:
    """The value after a cast to a type that the user wrote."""
    is_wide = value.is_from_wide_integers or (dtype.itemsize == 8 and not value.is_weak)
    return replace(
        converted(value, dtype),
        numpy_dtype=dtype,
        is_weak=False,
        is_written=True,
        is_from_wide_integers=is_wide and not value.is_float,
    )


def without_bool(value: Value) -> Value:
    """OpenCL's functions take no bool."""
    return converted(value, INT) if value.dtype == BOOL else value


def truth(node: Node) -> Value:
    return Value(node, INT, BOOL, 0, 1)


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

    def in_one_type(self, values: Sequence[Value], op: str = "") -> list[Value]:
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
        self, values: Sequence[Value], dtype: Dtype, is_written: bool
    ) -> tuple[Dtype, Dtype]:
        goes_to_a_float = self.target is not None and self.target == FLOAT
        asks_for_a_float = goes_to_a_float or (dtype == FLOAT and is_written)
        if any(value.needs_a_double for value in values) and not asks_for_a_float:
            return DOUBLE, DOUBLE
        floats = [value.numpy_dtype for value in values if value.is_float and not value.is_weak]
        return dtype, usual_dtype(FLOAT, *floats)

    def _integer_dtypes(
        self, values: Sequence[Value], dtype: Dtype, op: str
    ) -> tuple[Dtype, Dtype]:
        in_numpy = numpy_dtype_of(values, always_adapts=op in _BITWISE)
        negative = [value for value in values if value.low < 0]
        # As in `x & ~7`, a negative number may lose its sign where the result wraps anyway.
        if op in _BITWISE:
            is_harmless = in_numpy == dtype
        else:
            is_harmless = op in ("+", "-", "*") and self.wraps(dtype, in_numpy)
        if dtype.kind == "u" and negative and not is_harmless:
            dtype = LONG if dtype.itemsize == 4 else self._beside_a_ulong(values, negative, op)
        return dtype, dtype if in_numpy.kind == "f" or dtype.kind == "f" else in_numpy

    def _beside_a_ulong(self, values: Sequence[Value], negative: Sequence[Value], op: str) -> Dtype:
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

    def binary(self, op: str, left: Value, right: Value) -> Value:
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
        exact = left.within(*range_of(op, left, right))
        if op not in ("/", "%"):
            return self._without_overflow(op, exact, left, right)
        node = c_ast.BinaryOp(op, left.node, right.node)
        # A CPU traps on a division by zero, and on the least integer divided by -1.
        if not is_constant or right.low in (0, -1):
            kind = "quotient" if op == "/" else "remainder"
            node = helper(kind, [left.dtype], left.node, right.node)
            exact = exact.within(min(exact.low, 0), max(exact.high, 0))
        return _wrapped(replace(exact, node=node))

    def _without_overflow(self, op: str, exact: Value, left: Value, right: Value) -> Value:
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

    def _shift(self, op: str, left: Value, right: Value) -> Value:
        in_numpy = numpy_dtype_of([left, right]) if left.is_weak else left.numpy_dtype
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

    def _comparison(self, op: str, left: Value, right: Value) -> Value:
        is_with_a_literal = any(x.is_weak and x.low == x.high for x in (left, right))
        if op in ("==", "!=") and is_with_a_literal and not (left.is_float or right.is_float):
            # For an unsigned x, `x == -1` is C's way to ask for its largest value.
            return truth(c_ast.BinaryOp(op, left.node, right.node))
        if right.dtype == ULONG and left.low < 0:
            op, left, right = MIRRORED[op], right, left
        is_mixed = left.dtype == ULONG and not (left.is_written or right.is_float) and right.low < 0
        if is_mixed:
            order = helper("order", [ULONG], left.node, converted(right, LONG).node)
            return truth(c_ast.BinaryOp(op, order, c_ast.Constant("int", "0")))
        # What a comparison's result is assigned to says nothing about its operands.
        left, right = Arithmetic().in_one_type([left, right])
        return truth(c_ast.BinaryOp(op, left.node, right.node))

    def unary(self, op: str, value: Value) -> Value:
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
        zero = Value(c_ast.Constant("int", "0"), INT, INT, is_weak=True)
        return self.binary("-", zero, value)

    def choice(self, test: Node, yes: Value, no: Value) -> Value:
        yes, no = self.in_one_type([yes, no], "?")
        result = yes.within(min(yes.low, no.low), max(yes.high, no.high))
        # As np.where gives an array, a choice of two integers does not adapt to bytes beside it.
        is_weak = yes.is_weak and yes.is_float
        return replace(result, node=c_ast.TernaryOp(test, yes.node, no.node), is_weak=is_weak)

    def absolute(self, value: Value) -> Value:
        """OpenCL's `abs` is unsigned, so `abs(x) - 5` would never be negative."""
        value = without_bool(value)
        result = replace(value, node=call("abs", value.node), dtype=unsigned(value.dtype))
        result = result.within(max(value.low, -value.high, 0), max(-value.low, value.high))
        if value.dtype.kind == "i" and (result.fits(value.dtype) or value.dtype == LONG):
            return converted(result, value.dtype)
        return replace(result, is_written=False)


def _as_operand(value: Value, dtype: Dtype) -> Value:
    """As `converted`, with no cast for what C promotes by itself."""
    if promoted(value.dtype) == dtype:
        return replace(value, dtype=dtype)
    return converted(value, dtype)


def _wrapped(value: Value) -> Value:
    return value if value.fits(value.dtype) else value.within(*limits(value.dtype))
