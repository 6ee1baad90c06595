"""Takes short vectors of floats apart, such as a body's position, so that each part is a number.

Only numbers can become the lanes of a vector across work-items, or totals that a group shares.
"""

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.editing import block, call, cast, code, joined, replaced, substituted
from tuner.clc.tree import (
    Node,
    all_statements,
    arguments_of,
    declared,
    is_binary,
    is_unary,
    operands,
    statements_of,
    target_of,
    variables,
    walk,
)
from tuner.clc.types import DOUBLE, FLOAT, Number
from tuner.rewriting.kernel import Kernel

_LETTERS = "xyzw"


def with_components(kernel: Kernel) -> Kernel:
    """Outside loops a short vector is better left whole, as a pixel is."""
    in_loops = {x for loop in kernel.loops for x in (*kernel.assigned(loop), *declared(loop))}
    names = [name for name in kernel.declarations if _can_be_split(kernel, name)]
    if in_loops.isdisjoint(names):
        return kernel
    splitter = _Splitter(kernel, names)
    return kernel.with_body(statements_of(splitter.whole(kernel.function.body)))


def _short_vector(kernel: Kernel, node: Node) -> Number | None:
    c_type = kernel.types.of(node)
    if isinstance(c_type, Number) and c_type.dtype in (FLOAT, DOUBLE) and 1 < c_type.lanes <= 4:
        return c_type
    return None


def _swizzle(kernel: Kernel, node: Node) -> list[int] | None:
    """The lanes that `v.xy` or `v.s01` takes from a short vector."""
    is_a_field = isinstance(node, c_ast.StructRef) and node.type == "."
    if not (is_a_field and _short_vector(kernel, node.name)):
        return None
    field = node.field.name
    letters, known = (field[1:], "0123") if field[0] in "sS" else (field, _LETTERS)
    return [*map(known.index, letters)] if {*letters} <= {*known} else None


def _can_be_split(kernel: Kernel, name: str) -> bool:
    declaration, body = kernel.declarations[name], kernel.function.body
    if not _short_vector(kernel, declaration) or name in kernel.escaped:
        return False
    # One load of a whole vector is faster than one for each part.
    if name in kernel.definitions and kernel.is_access(declaration.init):
        return False
    statements = {*all_statements(body)}
    value = declaration.init
    if declaration not in statements or isinstance(value, c_ast.InitList):
        return False
    for each in walk(body):
        if (target := target_of(each)) and kernel.variable_of(target) == name:
            whole = target.name if _swizzle(kernel, target) else target
            is_plain = isinstance(each, c_ast.Assignment) and isinstance(whole, c_ast.ID)
            if not (is_plain and each in statements and kernel.is_pure(each.rvalue)):
                return False
    return value is None or kernel.is_pure(value)


class _Splitter:
    def __init__(self, kernel: Kernel, names: list[str]) -> None:
        self._kernel = kernel
        self._parts = {}
        for name in names:
            c_type = _short_vector(kernel, kernel.declarations[name])
            letters = _LETTERS[: c_type.lanes if c_type else 0]
            self._parts[name] = [kernel.names.new(f"{name}_{letter}") for letter in letters]

    def whole(self, node: Node) -> Node:
        """The same statement or value, made from the parts."""
        return substituted(node, self._changed)

    def _changed(self, node: Node) -> Node | None:
        kernel = self._kernel
        if isinstance(node, c_ast.Compound):
            return block(new for each in statements_of(node) for new in self._statement(each))
        if isinstance(node, c_ast.ID) and node.name in self._parts:
            parts = c_ast.ExprList([*map(c_ast.ID, self._parts[node.name])])
            return cast(str(kernel.types.of(node)), parts)
        lanes = _swizzle(kernel, node)
        if lanes and len(lanes) == 1 and kernel.variable_of(node) in self._parts:
            return self._part(node.name, lanes[0])
        if kernel.types.built_in_name(node) == "dot" and kernel.is_pure(node):
            left, right = arguments_of(node)
            if (c_type := _short_vector(kernel, left)) and c_type == kernel.types.of(right):
                products = (
                    c_ast.BinaryOp("*", self._part(left, lane), self._part(right, lane))
                    for lane in range(c_type.lanes)
                )
                return joined("+", products)
        return None

    def _statement(self, node: Node) -> list[Node]:
        kernel, target = self._kernel, target_of(node)
        if isinstance(node, c_ast.Decl) and node.name in self._parts:
            element, declarations = self._element(node), []
            for lane, part in enumerate(self._parts[node.name]):
                value = node.init and self._operand(node.init, lane, element)
                declarations.append(replaced(code(f"{element} {part};")[0], init=value))
            return declarations
        name = target and kernel.variable_of(target)
        if name not in self._parts:
            return [self.whole(node)]
        parts = self._parts[name]
        parts = [parts[lane] for lane in _swizzle(kernel, target) or range(len(parts))]
        if len(parts) == 1:
            return [replaced(node, lvalue=c_ast.ID(parts[0]), rvalue=self.whole(node.rvalue))]
        element, first = self._element(target), []
        values = [self._operand(node.rvalue, lane, element) for lane in range(len(parts))]
        # In `v = v.yx`, one part needs the old value of another.
        if any({*variables(x)} & {*parts[:lane]} for lane, x in enumerate(values)):
            for lane, part in enumerate(parts):
                new = kernel.names.new(f"new_{part}")
                first += code(f"const {element} {new} = $value;", value=values[lane])
                values[lane] = c_ast.ID(new)
        pairs = zip(parts, values, strict=True)
        return [*first, *(c_ast.Assignment(node.op, c_ast.ID(x), value) for x, value in pairs)]

    def _element(self, node: Node) -> Number:
        c_type = _short_vector(self._kernel, node)
        assert c_type
        return Number(c_type.dtype)

    def _operand(self, node: Node, lane: int, element: Number) -> Node:
        """A number that meets a vector takes the type of its lanes."""
        c_type = self._kernel.types.of(node)
        if not (isinstance(c_type, Number) and c_type.lanes == 1):
            return self._part(node, lane)
        return self.whole(node) if c_type == element else cast(str(element), self.whole(node))

    def _part(self, node: Node, lane: int) -> Node:
        kernel, c_type = self._kernel, _short_vector(self._kernel, node)
        if isinstance(node, c_ast.ID) and node.name in self._parts:
            return c_ast.ID(self._parts[node.name][lane])
        if lanes := _swizzle(kernel, node):
            return self._part(node.name, lanes[lane])
        if c_type and isinstance(node, c_ast.Cast):
            return self._of_a_literal(node, lane, Number(c_type.dtype))
        function = kernel.types.built_in_name(node)
        is_arithmetic = is_binary(node, "+", "-", "*", "/") or is_unary(node, "+", "-", "*")
        is_lane_wise = function in built_ins.ON_FLOATS | built_ins.EXTREMES or is_arithmetic
        are_numbers = all(isinstance(kernel.types.of(each), Number) for each in operands(node))
        if not (c_type and is_lane_wise and are_numbers):
            return c_ast.StructRef(self.whole(node), ".", c_ast.ID(_LETTERS[lane]))
        parts = [self._operand(each, lane, Number(c_type.dtype)) for each in operands(node)]
        return call(function, *parts) if function else type(node)(node.op, *parts)

    def _of_a_literal(self, node: Node, lane: int, element: Number) -> Node:
        given, left = statements_of(node.expr), lane
        for each in given:
            c_type = self._kernel.types.of(each)
            if not isinstance(c_type, Number):
                break
            if left < c_type.lanes or len(given) == 1:
                return self._operand(each, left, element)
            left -= c_type.lanes
        return c_ast.StructRef(self.whole(node), ".", c_ast.ID(_LETTERS[lane]))
