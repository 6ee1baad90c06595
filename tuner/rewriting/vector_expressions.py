"""Translates a kernel's expressions to vectors, with one lane for each neighbour.

What is uniform stays a number. What has a stride is computed for the first lane alone. Anything
that has no form for vectors is computed lane by lane, so the translation cannot fail on it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.editing import call, cast, code, expression, number
from tuner.clc.printing import printed
from tuner.clc.tree import (
    COMPARISONS,
    Node,
    arguments_of,
    called_name,
    is_binary,
    operands,
    terms,
    walk,
)
from tuner.clc.types import BOOL, INT, Array, Dtype, Number, Pointer, promoted, signed, usual_dtype
from tuner.rewriting.kernel import Kernel, ObstacleError
from tuner.rewriting.strides import Stride, Strides
from tuner.rewriting.vector_values import Lanes, Vector, is_lane_wise

# Elements that lie further apart are loaded, or stored, one by one.
_LONGEST_STRIDE, _MOST_CHANNELS = 8, 4


class UntranslatableError(ObstacleError):
    """The statement must run lane by lane, or else one around it."""

    def __init__(self) -> None:
        super().__init__("a statement has no form for vectors")


class Mask(NamedTuple):
    """The variable, a vector of ints, that says which lanes run a piece of code."""

    name: str
    may_be_empty: bool

    @property
    def vector(self) -> Vector:
        return Vector(c_ast.ID(self.name), INT, is_mask=True)

    def lane(self, item: int) -> Node:
        return expression(f"{self.name}.s{item:x}")


def lane_dtype(kernel: Kernel, node: Node) -> Dtype | None:
    """The node's type, if there are vectors of it."""
    dtype = kernel.dtype(node)
    return None if dtype is None or dtype.name == "float16" else dtype


@dataclass
class VectorExpressions:
    kernel: Kernel
    strides: Strides
    lanes: Lanes
    # The variables that are vectors, or arrays of vectors.
    vectors: set[str]
    # Gives an expression as one neighbour computes it.
    for_one: Callable[[Node, int], Node]
    # Gives a call of one of the source's functions on vectors.
    own_call: Callable[[Node, Mask | None], Vector]
    # Declarations that must run before the statement that is being translated.
    before: list[Node]
    # The loads that are sure to be made along with the present statement.
    sure_loads: list[Node] = field(default_factory=list)

    def as_type(self, dtype: Dtype, node: Node, mask: Mask | None) -> Vector:
        source = lane_dtype(self.kernel, node)
        if not self.strides.varies(node) and source is not None and source != dtype:
            node = cast(str(Number(dtype)), node)
        return self.lanes.converted(dtype, self.of(node, mask))

    def of(self, node: Node, mask: Mask | None) -> Vector:
        """Lanes outside the mask get any value, but they touch no memory and cannot trap."""
        dtype, lanes = lane_dtype(self.kernel, node), self.lanes
        if dtype is None:
            raise UntranslatableError
        if (stride := self.strides.of(node)) is not None:
            first = lanes.broadcast(self._unless_empty(node, node, number(0), mask), dtype)
            if stride == 0:
                return first
            steps = lanes.counting(stride, dtype)
            return Vector(c_ast.BinaryOp("+", first.node, steps.node), dtype)
        try:
            return self._translated(node, dtype, mask)
        except UntranslatableError:
            return self._lane_by_lane(node, dtype, mask)

    def narrowed(self, mask: Mask | None, test: Vector, name: str = "active") -> Mask:
        if mask:
            test = self.lanes.logical("&", mask.vector, test)
        return Mask(self._kept(name, self.lanes.mask(test, INT)).node.name, may_be_empty=True)

    def is_vector(self, node: Node) -> bool:
        """Whether it is a variable that is a vector, or the same element for all lanes of one."""
        while isinstance(node, c_ast.ArrayRef) and not self.strides.varies(node.subscript):
            node = node.name
        return isinstance(node, c_ast.ID) and node.name in self.vectors

    def _kept(self, name: str, value: Vector) -> Vector:
        if isinstance(value.node, c_ast.ID) and value.node.name not in self.vectors:
            return value
        name = self.kernel.names.new(name)
        declaration = f"const {self.lanes.type_name(value.dtype)} {name} = $value;"
        self.before += code(declaration, value=value.node)
        return value._replace(node=c_ast.ID(name))

    def _unless_empty(self, node: Node, value: Node, otherwise: Node, mask: Mask | None) -> Node:
        if mask and mask.may_be_empty and self.kernel.may_fault(node):
            return c_ast.TernaryOp(self.lanes.in_any(mask.vector), value, otherwise)
        return value

    def _lane_by_lane(self, node: Node, dtype: Dtype, mask: Mask | None) -> Vector:
        values = [self.for_one(node, item) for item in range(self.lanes.count)]
        if mask and self.kernel.may_fault(node):
            values = [c_ast.TernaryOp(mask.lane(at), x, number(0)) for at, x in enumerate(values)]
        if dtype == BOOL:
            values = [cast("uchar", each) for each in values]
        return self.lanes.of_each(values, dtype)

    def _translated(self, node: Node, dtype: Dtype, mask: Mask | None) -> Vector:
        lanes = self.lanes
        if self.is_vector(node):
            zero = lanes.constant(0, dtype).node
            return Vector(self._unless_empty(node, node, zero, mask), dtype)
        if self.kernel.is_access(node):
            return self._load(node, dtype, mask)
        match node:
            case c_ast.UnaryOp(op="!"):
                return lanes.negated(self.of(node.expr, mask))
            case c_ast.UnaryOp(op="+" | "-" | "~"):
                operand = self.as_type(dtype, node.expr, mask)
                return Vector(c_ast.UnaryOp(node.op, operand.node), dtype)
            case c_ast.Cast():
                return self.as_type(dtype, node.expr, mask)
            case c_ast.BinaryOp(op="&&" | "||"):
                return self._short_circuit(node, mask)
            case c_ast.BinaryOp():
                return self._binary(node, dtype, mask)
            case c_ast.TernaryOp():
                return self._choice(node, dtype, mask)
            case c_ast.FuncCall() if called_name(node) in self.kernel.types.functions:
                return self.own_call(node, mask)
            case c_ast.FuncCall():
                return self._built_in(node, dtype, mask)
        raise UntranslatableError

    def _short_circuit(self, node: Node, mask: Mask | None) -> Vector:
        left = self.of(node.left, mask)
        if self.kernel.may_fault(node.right):
            left = self._kept("test", self.lanes.mask(left))
            mask = self.narrowed(mask, left if node.op == "&&" else self.lanes.negated(left))
        return self.lanes.logical(node.op[0], left, self.of(node.right, mask))

    def _choice(self, node: Node, dtype: Dtype, mask: Mask | None) -> Vector:
        test = self.of(node.cond, mask)
        if self.kernel.may_fault(node.iftrue) or self.kernel.may_fault(node.iffalse):
            test = self._kept("test", self.lanes.mask(test))
        sides = []
        for side, runs in ((node.iftrue, test), (node.iffalse, self.lanes.negated(test))):
            side_mask = self.narrowed(mask, runs) if self.kernel.may_fault(side) else mask
            sides.append(self.as_type(dtype, side, side_mask))
        return self.lanes.choice(test, *sides)

    def _binary(self, node: Node, dtype: Dtype, mask: Mask | None) -> Vector:
        of_left, of_right = lane_dtype(self.kernel, node.left), lane_dtype(self.kernel, node.right)
        if of_left is None or of_right is None:
            raise UntranslatableError
        if node.op in COMPARISONS:
            dtype = usual_dtype(of_left, of_right)
        left, right = (self._operand(node, each, dtype, mask) for each in (node.left, node.right))
        is_safe_divisor = dtype.kind == "f" or (self.kernel.types.value(node.right) or 0) > 0
        if mask and node.op in ("/", "%") and not is_safe_divisor:
            right = self.lanes.choice(mask.vector, right, self.lanes.constant(1, dtype))
        result = c_ast.BinaryOp(node.op, left.node, right.node)
        if node.op in COMPARISONS:
            return Vector(result, signed(dtype), is_mask=True)
        return Vector(result, dtype)

    def _operand(self, whole: Node, node: Node, dtype: Dtype, mask: Mask | None) -> Vector:
        """A compiler fuses `a * b + c`. That rounds the same only if the product stays in place."""
        is_added_product = is_binary(node, "*") and is_binary(whole, "+", "-")
        if is_added_product and dtype.kind == "f" and self.kernel.dtype(node) == dtype:
            return self._binary(node, dtype, mask)
        return self.as_type(dtype, node, mask)

    def _built_in(self, node: Node, result: Dtype, mask: Mask | None) -> Vector:
        name, arguments = called_name(node), arguments_of(node)
        dtypes = [dtype for each in arguments if (dtype := lane_dtype(self.kernel, each))]
        if len(dtypes) < len(arguments) or not dtypes or BOOL in dtypes:
            raise UntranslatableError
        if name in built_ins.ON_FLOATS and {x for x in dtypes if x.kind == "f"} == {result}:
            # As in `pow(x, 2)`.
            dtypes = [result] * len(dtypes)
        is_mixed = len({*dtypes}) > 1 and name not in built_ins.WITH_AN_INT
        # The compiler converts the arguments of such a call, by the overloads that it has.
        if name in built_ins.ON_FLOATS | built_ins.ON_INTEGERS and name != "abs_diff":
            is_mixed |= dtypes[0] != result
        if is_mixed or not (is_lane_wise(name) or name == "clamp"):
            raise UntranslatableError
        given = [self.as_type(dtype, x, mask) for dtype, x in zip(dtypes, arguments, strict=True)]
        if name != "clamp":
            return self.lanes.built_in(name, given, result)
        start = "f" if result.kind == "f" else ""
        raised = self.lanes.built_in(f"{start}max", given[:2], result)
        return self.lanes.built_in(f"{start}min", [raised, given[2]], result)

    # Memory

    def _load(self, node: Node, dtype: Dtype, mask: Mask | None) -> Vector:
        lanes = self.lanes
        if strided := self._strided_load(node, dtype, mask):
            return strided
        pointer, index, usual = self._addresses(node, dtype, mask)
        value = None
        if usual == 1:
            load = lanes.helper("load", dtype, self._space(node))
            value = call(load, self._first(pointer, index))
        elif usual == 0:
            value = lanes.broadcast(c_ast.UnaryOp("*", self._first(pointer, index)), dtype).node
        test = None if usual is None else self._is_usual(index, usual, mask)
        if test or value is None:
            gather = lanes.helper("gather", dtype, self._space(node), index.dtype if index else INT)
            gathered = call(gather, pointer, *self._scattered(index, mask))
            value = c_ast.TernaryOp(test, value, gathered) if test else gathered
        return Vector(self._unless_empty(node, value, lanes.constant(0, dtype).node, mask), dtype)

    def _strided_load(self, node: Node, dtype: Dtype, mask: Mask | None) -> Vector | None:
        """Elements that lie a few apart, as one channel of pixels does, come from whole vectors."""
        kernel, lanes, stride = self.kernel, self.lanes, self.strides.of_address(node)
        if stride is None or stride in (0, 1) or abs(stride) > _LONGEST_STRIDE:
            return None
        # Nothing may write the elements between them, which are read too.
        if dtype == BOOL or not self._space(node) or kernel.uses_written_memory(node):
            return None
        if mask and self.strides.index_may_wrap(node):
            return None
        base, offset = self._offset(node)
        channel = offset % stride if stride > 0 else 0
        # If all channels are read, they can share the loads of whole pixels.
        sure = [*map(self._offset, self.sure_loads)] if node in self.sure_loads else []
        is_whole = stride > 0 and all((base, offset - channel + at) in sure for at in range(stride))
        job = "load_pixels" if is_whole else "load"
        load = lanes.helper(job, dtype, self._space(node), stride=stride, channel=channel)
        first = c_ast.UnaryOp("&", node)
        value = call(load, first)
        if mask:
            gather = lanes.helper("gather", dtype, self._space(node))
            gathered = call(gather, first, lanes.counting(stride, INT).node, mask.vector.node)
            value = c_ast.TernaryOp(lanes.in_all(mask.vector), value, gathered)
        return Vector(self._unless_empty(node, value, lanes.constant(0, dtype).node, mask), dtype)

    def _offset(self, access: Node) -> tuple[list[str], int]:
        """For `p[3 * i + 2]`: the texts of `p` and `3 * i`, and 2."""
        if not isinstance(access, c_ast.ArrayRef):
            return [printed(access)], 0
        texts, offset = [printed(access.name)], 0
        for term in terms("+", access.subscript):
            if (value := self.kernel.types.value(term)) is None:
                texts.append(printed(term))
            else:
                offset += value
        return texts, offset

    def interleaved_stores(self, statements: list[Node], start: int) -> list[Node]:
        """The statements from `start` on, if they are like `p[2 * i] = a; p[2 * i + 1] = b;`."""
        kernel, first = self.kernel, getattr(statements[start], "lvalue", None)
        if not (isinstance(first, c_ast.ArrayRef) and self._space(first)):
            return []
        count = self.strides.of_address(first) or 0
        stores = statements[start : start + max(count, 0)]
        if not 2 <= len(stores) == count <= _MOST_CHANNELS or self.strides.index_may_wrap(first):
            return []
        if lane_dtype(kernel, first) in (None, BOOL):
            return []
        base, offset = self._offset(first)
        for at, each in enumerate(stores):
            if not (isinstance(each, c_ast.Assignment) and each.op == "="):
                return []
            # All values are computed before the first is stored.
            parts = [each.rvalue, *operands(each.lvalue)]
            if any(kernel.uses_written_memory(x) or not kernel.is_pure(x) for x in parts):
                return []
            is_next = self._offset(each.lvalue) == (base, offset + at)
            if not (is_next and lane_dtype(kernel, each.rvalue)):
                return []
        return stores

    def store_interleaved(self, stores: list[Node]) -> Node:
        first = stores[0].lvalue
        dtype = lane_dtype(self.kernel, first)
        assert dtype is not None
        values = [self.as_type(dtype, each.rvalue, None).node for each in stores]
        store = self.lanes.helper("store", dtype, self._space(first), stride=len(stores))
        return call(store, *values, c_ast.UnaryOp("&", first))

    def store(self, target: Node, value: Vector, mask: Mask | None) -> list[Node]:
        pointer, index, usual = self._addresses(target, value.dtype, mask)
        if usual != 1:
            raise UntranslatableError
        test = self._is_usual(index, usual, mask)
        stored = self._kept("result", value).node if test else value.node
        space = self._space(target)
        store = self.lanes.helper("store", value.dtype, space)
        whole = call(store, stored, self._first(pointer, index))
        if not test:
            return [whole]
        scatter = self.lanes.helper("scatter", value.dtype, space, index.dtype if index else INT)
        parts = call(scatter, stored, pointer, *self._scattered(index, mask))
        return code("if ($test) { $whole; } else { $parts; }", test=test, whole=whole, parts=parts)

    def _addresses(
        self, node: Node, dtype: Dtype, mask: Mask | None
    ) -> tuple[Node, Vector | None, Stride]:
        """A pointer, each lane's index from it, and the stride that those usually have.

        There is no index if the stride is sure to be 1.
        """
        if dtype == BOOL or not self._space(node):
            raise UntranslatableError
        if self.strides.of_address(node) == 1 and not (mask and self.strides.index_may_wrap(node)):
            return c_ast.UnaryOp("&", node), None, 1
        if not isinstance(node, c_ast.ArrayRef) or self.strides.varies(node.name):
            raise UntranslatableError
        usual, index_type = self.strides.likely(node.subscript), self.kernel.dtype(node.subscript)
        if usual not in (0, 1):
            usual = None
        # A plain index such as `i * n + k` is quicker to compute for each lane.
        is_plain = not any(self.is_vector(x) or called_name(x) for x in walk(node.subscript))
        if index_type is None or (usual is None and is_plain and not mask):
            raise UntranslatableError
        index = self.as_type(promoted(index_type), node.subscript, mask)
        return node.name, self._kept("index", index), usual

    def _first(self, pointer: Node, index: Vector | None) -> Node:
        if index is None:
            return pointer
        return expression("$pointer + $index.s0", pointer=pointer, index=index.node)

    def _is_usual(self, index: Vector | None, usual: int, mask: Mask | None) -> Node | None:
        """The test that all lanes run, with addresses of the usual stride. None if that is sure."""
        lanes = self.lanes
        if index is None:
            return lanes.in_all(mask.vector) if mask else None
        steps = lanes.counting(usual, index.dtype).node
        same = expression("$index == $index.s0 + $steps", index=index.node, steps=steps)
        test = Vector(same, signed(index.dtype), is_mask=True)
        return lanes.in_all(lanes.logical("&", mask.vector, test) if mask else test)

    def _scattered(self, index: Vector | None, mask: Mask | None) -> list[Node]:
        indices = index or self.lanes.counting(1, INT)
        return [indices.node, (mask.vector if mask else self.lanes.constant(-1, INT)).node]

    def _space(self, access: Node) -> str:
        """The address space of `p[i]` or `*p`, or "" for any other access."""
        if not isinstance(access, c_ast.ArrayRef | c_ast.UnaryOp):
            return ""
        whole = self.kernel.types.of(operands(access)[0])
        if not isinstance(whole, Pointer | Array) or "volatile" in whole.qualifiers:
            return ""
        return min(whole.qualifiers & {"global", "local", "constant"}, default="")
