"""Expressions on vectors that mean in each lane what the expression on numbers means.

OpenCL's vectors have other rules than its numbers: a true comparison is -1, small integers are not
promoted, and types do not mix. So this spells out each conversion that C would make.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.signature import Signature
from tuner.clc.tree import Node, call, cast
from tuner.clc.types import BOOL, INT, Dtype, signed
from tuner.space.c_types import c_number
from tuner.space.source import render_own_template

# Each is an instruction or a few, and no library call that a driver could get wrong.
_SIMPLE = ("min", "max", "abs", "fabs", "copysign")
_LANE_WISE = built_ins.ON_FLOATS | built_ins.ON_INTEGERS | built_ins.WITH_AN_INT
_LANE_WISE |= {*built_ins.FLOAT_TESTS, *_SIMPLE, "ilogb"}


class Vector(NamedTuple):
    node: Node
    dtype: Dtype
    # Whether it is the result of a comparison, with -1 in its true lanes. In C it is an int.
    is_mask: bool = False


def is_lane_wise(function: str) -> bool:
    return function in _LANE_WISE or bool(built_ins.CONVERSION.fullmatch(function))


class Lanes:
    """Makes vectors of one width. Of OpenCL's functions, only the `trusted` ones get vectors."""

    def __init__(self, count: int, trusted: Collection[Signature]) -> None:
        self.count, self._trusted = count, trusted
        # The code of each function that the vectors need, after those that it calls.
        self.functions: dict[str, str] = {}
        # The functions of OpenCL's that would get vectors, if they were trusted.
        self.wanted: set[Signature] = set()

    def type_name(self, dtype: Dtype) -> str:
        return f"{c_number(dtype)}{self.count}"

    def broadcast(self, node: Node, dtype: Dtype) -> Vector:
        # A vector of `true` would have -1 in its lanes.
        value = cast("uchar", node) if dtype == BOOL else node
        return Vector(cast(self.type_name(dtype), c_ast.ExprList([value])), dtype)

    def of_each(self, nodes: Iterable[Node], dtype: Dtype) -> Vector:
        return Vector(cast(self.type_name(dtype), c_ast.ExprList([*nodes])), dtype)

    def constant(self, value: int, dtype: Dtype) -> Vector:
        return Vector(cast(self.type_name(dtype), c_ast.Constant("int", str(value))), dtype)

    def counting(self, step: int, dtype: Dtype) -> Vector:
        values = (c_ast.Constant("int", str(lane * step)) for lane in range(self.count))
        return self.of_each(values, dtype)

    def converted(self, dtype: Dtype, value: Vector) -> Vector:
        if dtype == BOOL and value.dtype != BOOL:
            value = self.mask(value)
        if value.is_mask:
            value = Vector(c_ast.UnaryOp("-", value.node), value.dtype)
        if c_number(value.dtype) == c_number(dtype):
            return value._replace(dtype=dtype)
        return Vector(call("CONVERT", value.node, c_ast.ID(self.type_name(dtype))), dtype)

    def mask(self, value: Vector, like: Dtype | None = None) -> Vector:
        """Whether each lane is true, in integers as wide as `like`."""
        if not value.is_mask:
            zero = self.constant(0, value.dtype)
            value = Vector(c_ast.BinaryOp("!=", value.node, zero.node), signed(value.dtype))
        wanted = value.dtype if like is None else signed(like)
        mask = self.converted(wanted, value._replace(is_mask=False))
        if wanted.itemsize == 8 and value.dtype != wanted:
            # Rusticl 22 loses the upper half of a mask that is widened to 64 bits.
            return self.mask(mask)
        return mask._replace(is_mask=True)

    def negated(self, value: Vector) -> Vector:
        mask = self.mask(value)
        return mask._replace(node=c_ast.UnaryOp("~", mask.node))

    def logical(self, op: str, left: Vector, right: Vector) -> Vector:
        mask = self.mask(left)
        return mask._replace(node=c_ast.BinaryOp(op, mask.node, self.mask(right, mask.dtype).node))

    def choice(self, test: Vector, yes: Vector, no: Vector) -> Vector:
        mask = self.mask(test, yes.dtype)
        return Vector(c_ast.TernaryOp(mask.node, yes.node, no.node), yes.dtype)

    def in_any(self, value: Vector) -> Node:
        return call(self.helper("any", INT), self.mask(value, INT).node)

    def in_all(self, value: Vector) -> Node:
        return call(self.helper("all", INT), self.mask(value, INT).node)

    def built_in(self, name: str, arguments: list[Vector], result: Dtype) -> Vector:
        signature = Signature.of(name, [each.dtype for each in arguments], result)
        given = [each.node for each in arguments]
        if name not in _SIMPLE and not name.startswith("as_"):
            self.wanted.add(signature)
            if signature not in self._trusted:
                guarded = signature.guarded
                used = guarded if guarded and guarded in self._trusted else signature
                name, definition = used.stand_in(self.count)
                self.functions[name] = definition
                return Vector(call(name, *given), result)
        node = call(signature.vector_name(self.count), *given)
        if name in built_ins.FLOAT_TESTS:
            return Vector(node, signed(arguments[0].dtype), is_mask=True)
        return Vector(node, result)

    def helper(self, job: str, dtype: Dtype, space: str = "", index: Dtype = INT) -> str:
        """The name of one of the functions in vector_helpers.mako."""
        name = "_".join(filter(None, ["cltune", job, space, self.type_name(dtype)]))
        if index != INT:
            name += f"_by_{c_number(index)}"
        if name not in self.functions:
            self.functions[name] = render_own_template(
                "rewriting/vector_helpers.mako",
                job=job,
                name=name,
                space=space,
                element=c_number(dtype),
                index=self.type_name(index),
                lanes=self.count,
            )
        return name
