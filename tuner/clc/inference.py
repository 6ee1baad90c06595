"""What a tree's nodes mean: each name's declaration, each node's type, each constant's value."""

import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.editing import cast
from tuner.clc.reading import attribute
from tuner.clc.tree import (
    COMPARISONS,
    INCREMENTS,
    Node,
    arguments_of,
    called_name,
    find,
    parameters_of,
    walk,
)
from tuner.clc.types import (
    BOOL,
    INT,
    LONG,
    ULONG,
    UNKNOWN,
    Array,
    Dtype,
    Number,
    Opaque,
    Pointer,
    Struct,
    Type,
    limits,
    literal,
    named_type,
    scalar_dtype,
    truth_type,
    usual_type,
)


def _quotient(left: int, right: int) -> int:
    """C's division, which rounds towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _quotient,
    "%": lambda left, right: left - _quotient(left, right) * right,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
}
_SIGNS: dict[str, Callable[[int], int]] = {"+": operator.pos, "-": operator.neg, "~": operator.inv}
_STRING = Pointer(Number(np.dtype("i1")), frozenset({"constant"}))
_HOLDING_A_TYPE = (
    c_ast.Decl,
    c_ast.Typename,
    c_ast.TypeDecl,
    c_ast.AttributedType,
    c_ast.FuncDecl,
    c_ast.CompoundLiteral,
)


class Names:
    """Finds the declaration that each name in a tree refers to."""

    def __init__(self, tree: Node) -> None:
        # For a variable, a function, an enum's value, a typedef's name or a struct's tag.
        self.declaration: dict[Node, Node] = {}
        # The variables and types that the tree uses and does not declare, in order.
        self.undeclared: list[Node] = []
        # A name has several if it is overloaded.
        self.functions: dict[str, list[Node]] = {}
        # The value before each of an enum's values, or None for the first.
        self.previous: dict[Node, Node | None] = {}
        self._scope: ChainMap[str, Node] = ChainMap()
        self._visit(tree)
        self.at_file_scope = self._scope.maps[0]

    def built_in_name(self, node: Node) -> str:
        """The function that a node calls, or "" if the tree itself defines that function."""
        return "" if called_name(node) in self.functions else called_name(node)

    def with_callees(self, node: Node) -> list[Node]:
        """The node, and the tree's own functions that it calls, also through others."""
        found, waiting = [node], [node]
        while waiting:
            for call in find(waiting.pop(), c_ast.FuncCall):
                new = [x for x in self.functions.get(called_name(call), ()) if x not in found]
                found += new
                waiting += new
        return found

    def is_recursive(self, function: Node) -> bool:
        return function in self.with_callees(function.body)

    def _visit(self, node: Node) -> None:
        match node:
            case c_ast.ID():
                self._use(node, node.name)
            case c_ast.IdentifierType():
                self._use(node, node.names[-1])
            case c_ast.FuncCall() if called_name(node):
                self._visit_all([node.args])
            case c_ast.StructRef():
                self._visit(node.name)
            case c_ast.NamedInitializer():
                self._visit(node.expr)
            case c_ast.Decl() | c_ast.Typedef():
                self._visit(node.type)
                self._scope[node.name or ""] = node
                self._visit_all([getattr(node, "init", None)])
            case c_ast.Struct() | c_ast.Union():
                self._visit_struct(node)
            case c_ast.EnumeratorList():
                values = [each for each in node if isinstance(each, c_ast.Enumerator)]
                for before, value in zip([None, *values], values, strict=False):
                    self._visit_all([value.value])
                    self._scope[value.name], self.previous[value] = value, before
            case c_ast.FuncDef():
                self._visit(node.decl)
                self.functions.setdefault(node.decl.name, []).append(node)
                self._in_a_scope([node.body], {each.name: each for each in parameters_of(node)})
            case c_ast.Compound() | c_ast.For() | c_ast.ParamList():
                self._in_a_scope([*node], {})
            case _:
                self._visit_all([*node])

    def _visit_all(self, nodes: list[Node | None]) -> None:
        for node in nodes:
            if node is not None:
                self._visit(node)

    def _in_a_scope(self, nodes: list[Node], declared: dict[str, Node]) -> None:
        self._scope = self._scope.new_child(declared)
        self._visit_all(nodes)
        self._scope = self._scope.parents

    def _use(self, node: Node, name: str) -> None:
        if name in self._scope:
            self.declaration[node] = self._scope[name]
        else:
            self.undeclared.append(node)

    def _visit_struct(self, node: Node) -> None:
        tag = f"struct {node.name}"
        earlier = self._scope.get(tag) if node.name else None
        if node.decls is None and earlier:
            self.declaration[node] = earlier
            return
        if earlier and earlier.decls is None:
            # As in `typedef struct point Point;` before the struct's fields are given.
            self.declaration[earlier] = node
        self._scope[tag] = node
        self._visit_all([getattr(field, "type", None) for field in node.decls or ()])


class TreeTypes(Names):
    """`given` has the types of names that the tree does not declare."""

    def __init__(self, tree: Node, given: Mapping[str, Type] | None = None) -> None:
        super().__init__(tree)
        self._given = given or {}
        self._known: dict[Node, Type] = {}

    def of(self, node: Node) -> Type:
        """For a function, the type of its result."""
        if node not in self._known:
            # A declaration that refers to itself ends here.
            self._known[node] = UNKNOWN
            self._known[node] = self._declared(node) or self._computed(node)
        return self._known[node]

    def dtype(self, node: Node) -> Dtype | None:
        """None unless the node is a single number."""
        return scalar_dtype(self.of(node))

    def in_type(self, wanted: Type, node: Node) -> Node:
        """The node, with a cast if it has another type."""
        return node if self.of(node) == wanted else cast(str(wanted), node)

    def definition(self, call: Node) -> Node | None:
        """The tree's own function that a call runs. Of overloads, the one with these very types."""
        functions = self.functions.get(called_name(call), [])
        if len(functions) > 1:
            types = [*map(self.of, arguments_of(call))]
            functions = [x for x in functions if [*map(self.of, parameters_of(x))] == types]
        return functions[0] if functions else None

    def qualifiers(self, node: Node) -> frozenset[str]:
        """Those of a declared type, with those that it has through a typedef."""
        own = frozenset(word.strip("_") for word in getattr(node, "quals", ()))
        if isinstance(node, c_ast.IdentifierType) and node in self.declaration:
            return self.qualifiers(self.declaration[node].type)
        if isinstance(node, c_ast.TypeDecl | c_ast.ArrayDecl | c_ast.AttributedType):
            return own | self.qualifiers(node.type)
        return own

    def _declared(self, node: Node) -> Type | None:
        match node:
            case c_ast.FuncDef():
                return self.of(node.decl)
            case c_ast.Typedef():
                named = self.of(node.type)
                if isinstance(named, Struct) and not named.is_renamed:
                    named.name, named.is_renamed = node.name, True
                return self._as_a_vector(named, node)
            case _ if isinstance(node, _HOLDING_A_TYPE):
                return self.of(node.type)
            case c_ast.PtrDecl():
                return Pointer(self.of(node.type), self.qualifiers(node.type))
            case c_ast.ArrayDecl():
                length = self.value(node.dim) if node.dim else None
                return Array(self.of(node.type), length, self.qualifiers(node.type))
            case c_ast.TypeOf():
                return self.of(node.expr)
            case c_ast.Enum() | c_ast.Enumerator():
                return Number(INT)
            case _ if node in self.declaration:
                return self.of(self.declaration[node])
            case c_ast.IdentifierType():
                return _spelt_type(node.names)
            case c_ast.Struct() | c_ast.Union():
                return self._struct(node)
        return None

    def _as_a_vector(self, named: Type, typedef: Node) -> Type:
        """Applies clang's attribute for vectors of one's own."""
        arguments = attribute(typedef, "ext_vector_type")
        lanes = self.value(arguments[0]) if arguments else None
        return Number(named.dtype, lanes) if lanes and isinstance(named, Number) else named

    def _struct(self, node: Node) -> Struct:
        # Known before its fields, which may point to it.
        self._known[node] = struct = Struct(node.name or "", isinstance(node, c_ast.Union))
        for field in node.decls or ():
            if isinstance(field, c_ast.Decl) and field.name:
                struct.fields[field.name] = self.of(field)
            elif isinstance(unnamed := self.of(field), Struct):
                struct.fields |= unnamed.fields
                struct.is_union |= unnamed.is_union
        return struct

    def _computed(self, node: Node) -> Type:
        match node:
            case c_ast.Constant():
                return _STRING if node.type == "string" else Number(literal(node.value)[0])
            case c_ast.ID():
                constant = built_ins.constant(node.name)
                return Number(constant[0]) if constant else self._given.get(node.name, UNKNOWN)
            case c_ast.Cast():
                return self.of(node.to_type)
            case c_ast.Assignment():
                return self.of(node.lvalue)
            case c_ast.ExprList():
                return self.of(node.exprs[-1])
            case c_ast.UnaryOp():
                return self._unary(node.op, node.expr)
            case c_ast.BinaryOp():
                return _binary(node.op, self.of(node.left), self.of(node.right))
            case c_ast.TernaryOp():
                return _choice(self.of(node.cond), self.of(node.iftrue), self.of(node.iffalse))
            case c_ast.ArrayRef():
                return _element(self.of(node.name))
            case c_ast.StructRef():
                whole = self.of(node.name)
                return _field(_element(whole) if node.type == "->" else whole, node.field.name)
            case c_ast.FuncCall():
                return self._result(node)
        return UNKNOWN

    def _unary(self, op: str, operand: Node) -> Type:
        if op.isidentifier():
            return Number(INT if op == "vec_step" else ULONG)
        own = self.of(operand)
        if op in INCREMENTS:
            return own
        if op == "&":
            return Pointer(own, self._place(operand))
        if op == "*":
            return _element(own)
        return truth_type(own) if op == "!" else usual_type(own)

    def _place(self, node: Node) -> frozenset[str]:
        """The qualifiers of the memory that an expression names."""
        if isinstance(node, c_ast.ID) and node in self.declaration:
            return self.qualifiers(self.declaration[node].type)
        if not isinstance(node, c_ast.ArrayRef | c_ast.StructRef | c_ast.UnaryOp):
            return frozenset()
        whole = node.expr if isinstance(node, c_ast.UnaryOp) else node.name
        own = self.of(whole)
        if isinstance(own, Pointer):
            return own.qualifiers
        return self._place(whole)

    def _result(self, call: Node) -> Type:
        name = called_name(call)
        if function := self.definition(call):
            return self.of(function)
        if name in self.functions:
            results = {*map(self.of, self.functions[name])}
            if len(results) == 1 and name not in built_ins.ON_FLOATS | built_ins.EXTREMES:
                return results.pop()
        result = built_ins.result_type(name, [*map(self.of, arguments_of(call))])
        if result == UNKNOWN and name in self.at_file_scope and name not in self.functions:
            return self.of(self.at_file_scope[name])
        return result

    def value(self, node: Node) -> int | None:
        """The value of an integer expression that is known before the kernel runs."""
        dtype = self.dtype(node)
        if dtype is None or dtype.kind == "f" or (value := self._unwrapped(node)) is None:
            return None
        low, high = limits(dtype)
        return int(bool(value)) if dtype == BOOL else (value - low) % (high - low + 1) + low

    def _unwrapped(self, node: Node) -> int | None:
        match node:
            case c_ast.Constant():
                return literal(node.value)[1]
            case c_ast.ID() if node in self.declaration:
                return self.value(self.declaration[node])
            case c_ast.ID():
                return (built_ins.constant(node.name) or (None, None))[1]
            case c_ast.Decl() if node.init and self.qualifiers(node.type) & {"const", "constant"}:
                uses_itself = any(self.declaration.get(x) is node for x in walk(node.init))
                return None if uses_itself else self.value(node.init)
            case c_ast.Enumerator() if node.value:
                return self.value(node.value)
            case c_ast.Enumerator():
                before = self.value(self.previous[node]) if self.previous[node] else -1
                return None if before is None else before + 1
            case c_ast.Cast():
                return self.value(node.expr)
            case c_ast.UnaryOp() if node.op in _SIGNS:
                value = self.value(node.expr)
                return None if value is None else _SIGNS[node.op](value)
            case c_ast.BinaryOp() if node.op in OPERATIONS:
                return self._operation(node)
        return None

    def _operation(self, node: Node) -> int | None:
        right = self.value(node.right)
        left = None if right is None else self.value(node.left)
        dtype = self.dtype(node)
        if left is None or right is None or dtype is None or (node.op in "/%" and not right):
            return None
        if node.op in ("<<", ">>"):
            right %= 8 * dtype.itemsize
        elif dtype.kind == "u":
            left, right = left & limits(dtype)[1], right & limits(dtype)[1]
        return OPERATIONS[node.op](left, right)


def _spelt_type(words: Sequence[str]) -> Type:
    """For the words of a type such as `unsigned long int`."""
    plain = [word for word in words if word not in ("signed", "unsigned", "int")] or ["int"]
    name = "bool" if plain[-1] == "_Bool" else plain[-1]
    if "unsigned" in words:
        name = f"u{name}"
    return named_type(name) or Opaque(name)


def _binary(op: str, left: Type, right: Type) -> Type:
    if op in (*COMPARISONS, "&&", "||"):
        return truth_type(usual_type(left, right))
    pointers = [each for each in (left, right) if isinstance(each, Pointer | Array)]
    if len(pointers) == 2:
        return Number(LONG)
    if pointers:
        return Pointer(pointers[0].to, pointers[0].qualifiers)
    return usual_type(left) if op in ("<<", ">>") else usual_type(left, right)


def _choice(test: Type, yes: Type, no: Type) -> Type:
    if not (isinstance(yes, Number) and isinstance(no, Number)):
        return no if isinstance(yes, Number) else yes
    result = usual_type(yes, no)
    if isinstance(test, Number) and isinstance(result, Number) and test.lanes > result.lanes:
        return Number(result.dtype, test.lanes)
    return result


def _element(whole: Type) -> Type:
    if isinstance(whole, Pointer | Array):
        return whole.to
    return Number(whole.dtype) if isinstance(whole, Number) and whole.lanes > 1 else UNKNOWN


def _field(whole: Type, name: str) -> Type:
    """A struct's field, or a swizzle of a vector."""
    if isinstance(whole, Struct):
        return whole.fields.get(name, UNKNOWN)
    if not isinstance(whole, Number) or whole.lanes == 1:
        return UNKNOWN
    if name in ("lo", "hi", "even", "odd"):
        return Number(whole.dtype, (whole.lanes + 1) // 2)
    lanes = name[1:] if name[0] in "sS" else name
    return Number(whole.dtype, len(lanes))
