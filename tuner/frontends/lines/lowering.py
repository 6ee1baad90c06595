"""Rewrites a line, at given types, into OpenCL C whose result is defined for every input.

It follows the range of each integer on the way, which tells the type that an output needs.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import TypeVar

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.editing import call, cast, number, replaced, rewritten, with_children
from tuner.clc.inference import TreeTypes
from tuner.clc.printing import printed
from tuner.clc.tree import (
    COMPARISONS,
    INCREMENTS,
    LOOPS,
    MIRRORED,
    OPPOSITE,
    Node,
    SourceError,
    arguments_of,
    called_name,
    changed_by,
    find,
    is_binary,
    line_number,
    parameters_of,
    statements_of,
    walk,
)
from tuner.clc.types import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    UNKNOWN,
    Array,
    Dtype,
    Number,
    Pointer,
    Struct,
    Type,
    scalar_dtype,
    usual_dtype,
)
from tuner.frontends.lines.arithmetic import (
    Arithmetic,
    Operand,
    any_value,
    as_floats,
    as_written,
    built_in_call,
    converted,
    either,
    range_where,
    truth,
)
from tuner.frontends.lines.line import FUNCTION, Line
from tuner.space.size import MAX_DIMENSION

T = TypeVar("T")
# A variable is known by its declaration, and an array by its name.
Variable = Node | str
_HOLDING_STATEMENTS = (c_ast.Compound, c_ast.DeclList, c_ast.Switch, c_ast.Default, *LOOPS)
_ZERO = number(0)


def _spelt(node: Node, has_doubles: bool) -> Node:
    """Without doubles, 0.5 is a float. `long long` is `long`, where clang would take 128 bits."""
    if isinstance(node, c_ast.Constant) and node.type == "double" and not has_doubles:
        return replaced(node, value=f"{node.value}f") if node.value[-1] not in "hH" else node
    if isinstance(node, c_ast.Constant) and "long long" in node.type:
        return replaced(node, value=re.sub("ll|LL", "L", node.value))
    if isinstance(node, c_ast.IdentifierType) and node.names.count("long") == 2:
        return replaced(node, names=["ulong" if "unsigned" in node.names else "long"])
    is_a_constant = isinstance(node, c_ast.ID) and node.name.startswith("M_")
    if is_a_constant and built_ins.constant(f"{node.name}_F") and not has_doubles:
        return replaced(node, name=f"{node.name}_F")
    return node


def given_types(line: Line, dtypes: Mapping[str, Dtype]) -> dict[str, Type]:
    """The types in C of the names that a line does not declare."""
    types: dict[str, Type] = {name: Number(dtype) for name, dtype in dtypes.items()}
    return types | {name: Pointer(Number(dtypes[name])) for name in line.tables}


class Lowering:
    """`dtypes` has the arrays and the scalars, and `chosen` names the outputs with a user's type.

    The scalars in `weak` were given as Python numbers, and the arrays in `halves` are float16.
    """

    def __init__(
        self,
        line: Line,
        dtypes: Mapping[str, Dtype],
        chosen: Collection[str],
        weak: Collection[str],
        has_doubles: bool,
        halves: Collection[str],
    ) -> None:
        tree = rewritten(line.tree, lambda node: _spelt(node, has_doubles))
        self._dtypes = {**{tap.name: dtypes[tap.array] for tap in line.taps}, **dtypes}
        self._types = TreeTypes(tree, given_types(line, self._dtypes))
        self._line, self._chosen, self._weak, self._halves = line, chosen, weak, halves
        self._has_wide_integers = any(_is_wide(dtypes[name]) for name in line.value_inputs)
        # What is known of the variables at the present point of the code.
        self._known: dict[Variable, Operand] = {}
        self._unfollowed: set[Variable] = set()
        # What each function returns, and what is assigned to the outputs, in order.
        self._returned: dict[Node, Operand] = {}
        self.assigned: list[tuple[str, Operand]] = []
        # What is assigned to an output, and has no type that is a number.
        self.untyped: dict[str, Node] = {}
        # The type that a function needs an output to have, because it gets a pointer to it.
        self.pointed_to: dict[str, Dtype] = {}
        # By the node with a table's name, the type of each subscript there.
        self.subscript_types: dict[Node, list[Dtype]] = {}
        self.tree = c_ast.FileAST([self._at_file_scope(node) for node in tree.ext])

    def knows(self, call: Node) -> bool:
        return self._types.of(call) != UNKNOWN

    def _at_file_scope(self, node: Node) -> Node:
        if not isinstance(node, c_ast.FuncDef):
            return node
        self._function, self._known = node, {}
        self._unfollowed = {*map(self._variable, _hard_to_follow(node.body))}
        is_the_line = node.decl.name == FUNCTION
        self._plain = Arithmetic(is_in_a_reduction=is_the_line and bool(self._line.given.op))
        if is_the_line:
            for name in self._line.fresh_outputs:
                self._known[name] = self.argument(c_ast.ID(name)).within(0, 0)
        return replaced(node, body=self._statement(node.body))

    def _variable(self, node: Node) -> Variable | None:
        return self._types.declaration.get(node, node.name) if isinstance(node, c_ast.ID) else None

    def _is_an_array(self, node: Node) -> bool:
        return self._variable(node) in self._line.arrays

    # Statements

    def _statement(self, node: Node) -> Node:
        match node:
            case c_ast.Decl():
                return self._declaration(node)
            case c_ast.If():
                test = self._expression(node.cond)
                yes, no = self._branches(node, lambda each: each and self._statement(each))
                return replaced(node, cond=test, iftrue=yes, iffalse=no)
            case c_ast.Return() if node.expr:
                return self._return(node)
            case c_ast.Case():
                return replaced(node, stmts=[self._statement(each) for each in node.stmts])
            case _ if isinstance(node, _HOLDING_STATEMENTS):
                return with_children(node, self._statement)
            case c_ast.Label() | c_ast.AttributedStatement():
                return replaced(node, stmt=self._statement(node.stmt))
            case c_ast.UnaryOp() if node.op in INCREMENTS and self._is_an_array(node.expr):
                return replaced(self._expression(_as_assignment(node)), coord=node.coord)
        return replaced(self._expression(node), coord=node.coord)

    def _declaration(self, node: Node) -> Node:
        own, init = self._types.of(node), node.init
        if node.storage or not node.name or isinstance(node.type, c_ast.FuncDecl):
            return node
        # In C, a variable without an initial value would hold anything.
        if init is None and isinstance(own, Number):
            init = _ZERO
        elif init is None and isinstance(own, Array | Struct):
            init = c_ast.InitList([_ZERO])
        if init is None:
            return node
        if isinstance(init, c_ast.InitList):
            return replaced(node, init=self._initial(init, own))
        init, value = self._stored(init, scalar_dtype(own))
        if value:
            self._known[node] = value
        return replaced(node, init=init)

    def _initial(self, node: Node, own: Type) -> Node:
        if not isinstance(node, c_ast.InitList):
            return self._stored(node, scalar_dtype(own))[0]
        parts = [*own.fields.values()] if isinstance(own, Struct) and not own.is_union else []
        parts += [own.to if isinstance(own, Array) else UNKNOWN] * len(node.exprs)
        values = []
        for place, each in enumerate(node.exprs):
            lacks_braces = isinstance(parts[place], Array | Struct) and self._are_numbers(each)
            if lacks_braces or isinstance(each, c_ast.NamedInitializer):
                # From here on, a value's place does not tell its field.
                parts = [UNKNOWN] * len(parts)
            values.append(self._initial(each, parts[place]))
        return c_ast.InitList(values)

    def _return(self, node: Node) -> Node:
        function, dtype = self._function, self._types.dtype(self._function)
        result, value = self._stored(node.expr, dtype)
        if dtype is not None:
            value = value or any_value(result, dtype)
            self._returned[function] = either(self._returned.get(function, value), value)
        return replaced(node, expr=result)

    def _branches(self, node: Node, lowered: Callable[[Node], T]) -> list[T]:
        """Lowers both sides of an `if` or a `?:`, each with what its condition tells."""
        before, results, ends = self._known, [], []
        for side, holds in ((node.iftrue, True), (node.iffalse, False)):
            self._known = dict(before)
            self._assume(node.cond, holds)
            results.append(lowered(side))
            ends.append(self._known)
        self._known = {x: either(ends[0][x], ends[1][x]) for x in ends[0] if x in ends[1]}
        return results

    def _assume(self, test: Node, holds: bool) -> None:
        if not isinstance(test, c_ast.BinaryOp):
            return
        if test.op == ("&&" if holds else "||"):
            self._assume(test.left, holds)
            self._assume(test.right, holds)
        op = test.op if holds else OPPOSITE.get(test.op, "")
        sides = (test.left, test.right)
        is_plain = all(isinstance(x, c_ast.ID) or self._types.value(x) is not None for x in sides)
        if op not in COMPARISONS or not is_plain:
            return
        left, right = self._number_or_none(test.left), self._number_or_none(test.right)
        if not (left and right) or left.is_float or right.is_float:
            return
        # C may compare a negative number as an unsigned one.
        if min(left.low, right.low) < 0 and usual_dtype(left.dtype, right.dtype).kind == "u":
            return
        narrowed = (range_where(op, left, right), range_where(MIRRORED[op], right, left))
        for node, value in zip(sides, narrowed, strict=True):
            # A scalar with one possible value would look like a literal, and need no guard.
            if (variable := self._variable(node)) and not value.is_weak:
                self._known[variable] = value

    # Expressions

    def _expression(self, node: Node) -> Node:
        value = self._number_or_none(node)
        return value.node if value else self._non_number(node)

    def _stored(self, node: Node, dtype: Dtype | None) -> tuple[Node, Operand | None]:
        """Lowers what goes into something of a type that the user wrote."""
        value = self._number_or_none(node, replace(self._plain, target=dtype))
        if value is None:
            return self._non_number(node), None
        if dtype is None:
            return value.node, None
        result = as_written(value, dtype)
        is_plain = dtype != BOOL and not (value.is_float and dtype.kind != "f")
        return value.node if is_plain else result.node, result

    def _non_number(self, node: Node) -> Node:
        """Lowers the numbers within something else, such as a vector, a pointer or a struct."""
        match node:
            case c_ast.FuncCall():
                return self._call_of_any_function(node)
            case c_ast.StructRef():
                return replaced(node, name=self._expression(node.name))
            case c_ast.Cast() | c_ast.NamedInitializer():
                return replaced(node, expr=self._expression(node.expr))
            case c_ast.CompoundLiteral():
                return replaced(node, init=self._initial(node.init, self._types.of(node)))
            case c_ast.UnaryOp() if node.op.isidentifier():
                return node
            case c_ast.UnaryOp() | c_ast.BinaryOp() | c_ast.TernaryOp() | c_ast.Assignment():
                return with_children(node, self._expression)
            case c_ast.ArrayRef() | c_ast.ExprList() | c_ast.InitList():
                return with_children(node, self._expression)
            case c_ast.Compound():
                return self._statement(node)
        return node

    def _are_numbers(self, *nodes: Node) -> bool:
        return all(self._types.dtype(node) is not None for node in nodes)

    def _number_or_none(self, node: Node, arithmetic: Arithmetic | None = None) -> Operand | None:
        """Returns None, and does nothing, unless the node is a single number."""
        return self._number(node, arithmetic or self._plain) if self._are_numbers(node) else None

    def _number(self, node: Node, arithmetic: Arithmetic) -> Operand:
        dtype = self._types.dtype(node)
        assert dtype is not None
        value = self._by_the_rules(node, dtype, arithmetic)
        return value or self._unknown(self._non_number(node), dtype)

    def _unknown(self, node: Node, dtype: Dtype) -> Operand:
        return replace(any_value(node, dtype), is_from_wide_integers=self._has_wide_integers)

    def _by_the_rules(self, node: Node, dtype: Dtype, arithmetic: Arithmetic) -> Operand | None:
        """None for a number that the rules say nothing about, such as a struct's field."""
        match node:
            case c_ast.Constant() | c_ast.ID():
                return self._named(node, dtype)
            case c_ast.ArrayRef() if self._variable(node.name) in self._line.tables:
                return self._table_read(node)
            case c_ast.UnaryOp(op="sizeof"):
                return any_value(node, dtype).within(0, 2**24)
            case c_ast.UnaryOp(op="+" | "-" | "~" | "!") if self._are_numbers(node.expr):
                return arithmetic.unary(node.op, self._number(node.expr, arithmetic))
            case c_ast.UnaryOp() if node.op in INCREMENTS and self._is_an_array(node.expr):
                # This only notes the value, for the output's type.
                self._assignment(_as_assignment(node), dtype)
            case c_ast.BinaryOp(op="&&" | "||"):
                return truth(with_children(node, self._expression))
            case c_ast.BinaryOp() if self._are_numbers(node.left, node.right):
                return self._binary(node, arithmetic)
            case c_ast.TernaryOp() if self._are_numbers(node.cond, node.iftrue, node.iffalse):
                test = self._number(node.cond, self._plain)
                # OpenCL refuses a float as the condition.
                holds = c_ast.BinaryOp("!=", test.node, _ZERO) if test.is_float else test.node
                yes, no = self._branches(node, lambda side: self._number(side, arithmetic))
                return arithmetic.choice(holds, yes, no)
            case c_ast.Cast() if self._are_numbers(node.expr):
                inner = replace(arithmetic, target=dtype)
                return as_written(self._number(node.expr, inner), dtype)
            case c_ast.Assignment():
                return self._assignment(node, dtype)
            case c_ast.FuncCall():
                return self._call(node, dtype, arithmetic)
        return None

    def _table_read(self, node: Node) -> Operand:
        subscripts = []
        for each in statements_of(node.subscript):
            # A product such as `x * u_dim0` overflows an int on a long axis.
            products = (x for x in walk(each) if is_binary(x, "*"))
            is_wide = any(
                self._types.value(x.left) is self._types.value(x.right) is None for x in products
            )
            value = self._number_or_none(
                each, replace(self._plain, target=LONG if is_wide else None)
            )
            if value is None or value.is_float:
                cause = (
                    f"The subscript {printed(each)[:60]} is no integer. Check the types of its "
                    "arrays. To round a float, write (int)floor(v) or (int)rint(v)."
                )
                raise SourceError(cause, self._line.given.source, line_number(node))
            subscripts.append(value)
        self.subscript_types[node.name] = [value.dtype for value in subscripts]
        read = replaced(node, subscript=c_ast.ExprList([value.node for value in subscripts]))
        return replace(self.argument(node.name), node=read)

    def _binary(self, node: Node, arithmetic: Arithmetic) -> Operand:
        inner = arithmetic
        if node.op in (">>", "&", "|", "^", "%"):
            inner = replace(inner, is_below_bit_operation=True)
        if node.op in COMPARISONS:
            inner = replace(inner, target=None)
        left, right = self._number(node.left, inner), self._number(node.right, inner)
        return arithmetic.binary(node.op, left, right)

    def _named(self, node: Node, dtype: Dtype) -> Operand:
        """A literal, a constant, a variable, an array or a scalar."""
        variable, whole = self._variable(node), self._types.value(node)
        if variable in self._known and variable not in self._unfollowed:
            return replace(self._known[variable], node=node)
        if isinstance(variable, str) and variable in self._dtypes:
            return self.argument(node)
        is_declared = isinstance(variable, c_ast.Decl)
        if is_declared and whole is None:
            return self._unknown(node, dtype)
        if dtype.kind == "f":
            is_written = getattr(node, "type", "") == "float"
            return Operand(node, dtype, FLOAT, is_weak=not is_written, is_written=is_written)
        has_a_suffix = str(getattr(node, "value", "")).endswith(("l", "L"))
        is_written = is_declared or dtype.kind != "i" or has_a_suffix
        value = replace(any_value(node, dtype, is_written), is_weak=not is_written)
        return value if whole is None else value.within(whole, whole)

    def argument(self, node: Node) -> Operand:
        """An array's element, a scalar, a coordinate or a length."""
        dtype = self._dtypes[node.name]
        value = any_value(node, dtype, is_written=False)
        if node.name in self._line.given.index:
            return value.within(0, MAX_DIMENSION - 1)
        if node.name in self._line.lengths:
            return value.within(1, MAX_DIMENSION)
        if node.name not in self._line.given.scalars:
            return replace(value, is_from_wide_integers=_is_wide(dtype))
        # A float scalar does not decide the precision of an output.
        if dtype.kind == "f":
            return replace(value, numpy_dtype=FLOAT, is_weak=True)
        return replace(value, is_weak=node.name in self._weak)

    def _assignment(self, node: Node, dtype: Dtype) -> Operand | None:
        target, source = node.lvalue, node.rvalue
        if node.op != "=":
            if any(changed_by(each) or called_name(each) for each in walk(target)):
                return None
            source = c_ast.BinaryOp(node.op[:-1], target, source)
        variable = self._variable(target)
        if self._is_an_array(target):
            result, value = self._to_an_output(target, source, dtype)
        else:
            result, value = self._stored(source, dtype)
        assignment = c_ast.Assignment("=", self._non_number(target), result)
        value = replace(value or self._unknown(None, dtype), node=assignment)
        if variable:
            self._known[variable] = value
        return value

    def _to_an_output(
        self, target: Node, source: Node, dtype: Dtype
    ) -> tuple[Node, Operand | None]:
        chosen = dtype if target.name in self._chosen else None
        value = self._number_or_none(source, replace(self._plain, target=chosen))
        if value is None:
            self.untyped[target.name] = source
            return cast(str(Number(dtype)), self._non_number(source)), None
        self.assigned.append((target.name, value))
        if target.name in self._halves and value.dtype == DOUBLE:
            value = replace(value, node=call("cltune_odd_float", value.node), dtype=FLOAT)
        stored = converted(value, dtype)
        return stored.node, self.argument(target).within(stored.low, stored.high)

    def _call(self, node: Node, dtype: Dtype, arithmetic: Arithmetic) -> Operand | None:
        name, arguments = called_name(node), arguments_of(node)
        if function := self._types.definition(node):
            result = self._unknown(self._call_of_any_function(node), dtype)
            known = self._returned.get(function, result)
            return result.within(known.low, known.high)
        if name in self._types.at_file_scope or not arguments:
            return None
        if name in built_ins.WITH_A_POINTER and self._are_numbers(*arguments[:-1]):
            return self._with_a_pointer(name, arguments, arithmetic)
        if not self._are_numbers(*arguments):
            return None
        values = [self._number(each, arithmetic) for each in arguments]
        c_dtypes = [getattr(self._types.of(each), "dtype", INT) for each in arguments]
        plain = self._unknown(call(name, *(value.node for value in values)), dtype)
        return built_in_call(name, values, c_dtypes, arithmetic) or plain

    def _with_a_pointer(self, name: str, arguments: list[Node], arithmetic: Arithmetic) -> Operand:
        """The second result, as of `sincos(x, &out)`, counts as assigned."""
        *numbers, pointer = arguments
        values = as_floats([self._number(each, arithmetic) for each in numbers], arithmetic)
        variable = self._variable(changed_by(pointer))
        if isinstance(variable, str) and values:
            second = INT if name in ("frexp", "remquo", "lgamma_r") else values[0].dtype
            self.pointed_to[variable] = second
        nodes = [value.node for value in values]
        return replace(values[0], node=call(name, *nodes, self._expression(pointer)))

    def _call_of_any_function(self, node: Node) -> Node:
        function = self._types.definition(node)
        wanted = [*map(self._types.of, parameters_of(function))] if function else []
        arguments = []
        for argument, own in zip_longest(arguments_of(node), wanted[: len(arguments_of(node))]):
            variable = self._variable(changed_by(argument))
            pointed_to = own.to if isinstance(own, Pointer) else None
            if isinstance(variable, str) and isinstance(pointed_to, Number):
                self.pointed_to[variable] = pointed_to.dtype
            lowered, value = self._stored(argument, scalar_dtype(own) if own else None)
            arguments.append(value.node if value else lowered)
        return replaced(node, args=c_ast.ExprList(arguments))


def _as_assignment(increment: Node) -> Node:
    return c_ast.Assignment(f"{increment.op[-1]}=", increment.expr, number(1))


def _is_wide(dtype: Dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize >= 4


def _hard_to_follow(body: Node) -> list[Node]:
    """What changes in a loop, through a pointer or within an expression. It may hold anything."""
    plain = {body}
    for node in walk(body):
        if node in plain and isinstance(node, c_ast.Compound):
            plain |= {*node}
        elif node in plain and isinstance(node, c_ast.If):
            plain |= {node.iftrue, node.iffalse}
    if find(body, c_ast.Goto):
        plain = set()
    changes = (x for x in walk(body) if not (x in plain and isinstance(x, c_ast.Assignment)))
    return [changed for node in changes if (changed := changed_by(node))]
