"""Makes new nodes and changed copies of trees. Nothing changes a node that is in a tree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache, reduce
from typing import Any

from pycparser import c_ast

from tuner.clc.reading import parse
from tuner.clc.tree import Node, statements_of

_CONSTANT = ("const", "__const")


# Changing a tree


def replaced(node: Node, **fields: Any) -> Node:
    changed = copy(node)
    for name, value in fields.items():
        setattr(changed, name, value)
    return changed


def with_children(node: Node, change: Callable[[Node], Node]) -> Node:
    """The node with each child changed. If none changes, it is the node itself."""
    fields = {}
    for name in node.__slots__:
        old = new = getattr(node, name)
        if isinstance(old, c_ast.Node):
            new = change(old)
        elif isinstance(old, list):
            new = [change(each) if isinstance(each, c_ast.Node) else each for each in old]
        if new != old:
            fields[name] = new
    return replaced(node, **fields) if fields else node


def rewritten(tree: Node, change: Callable[[Node], Node]) -> Node:
    """Applies `change` to each node, after its children."""
    # In `struct {...} a, b;` both names share one node, and must go on sharing it.
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in done:
            done[node] = change(with_children(node, visit))
        return done[node]

    return visit(tree)


def substituted(node: Node, change: Callable[[Node], Node | None]) -> Node:
    """From the top down, replaces each node for which `change` gives another."""

    def visit(each: Node) -> Node:
        if (new := change(each)) is not None:
            return new
        if isinstance(each, c_ast.StructRef):
            # A field's name is no variable.
            return replaced(each, name=visit(each.name))
        if isinstance(each, c_ast.FuncCall):
            return replaced(each, args=each.args and visit(each.args))
        if isinstance(each, c_ast.NamedInitializer):
            return replaced(each, expr=visit(each.expr))
        return with_children(each, visit)

    return visit(node)


def with_values(node: Node, values: Mapping[str, Node]) -> Node:
    """Replaces variables."""
    return substituted(node, lambda x: values.get(x.name) if isinstance(x, c_ast.ID) else None)


def with_statements(
    statements: Iterable[Node], change: Callable[[Node], list[Node] | None]
) -> list[Node]:
    """From the top down, replaces each statement of a block for which `change` gives a list."""

    def visit(node: Node) -> Node:
        if isinstance(node, c_ast.Compound):
            return block(with_statements(statements_of(node), change))
        return with_children(node, visit)

    result = []
    for statement in statements:
        new = change(statement)
        result += [visit(statement)] if new is None else new
    return result


def with_bodies(node: Node, change: Callable[[list[Node]], list[Node]]) -> Node:
    """Applies `change` to the statements directly inside a block, an `if` or a loop."""
    if isinstance(node, c_ast.Compound):
        return block(change(statements_of(node)))
    if isinstance(node, c_ast.If):
        otherwise = node.iffalse and with_bodies(node.iffalse, change)
        return replaced(node, iftrue=with_bodies(node.iftrue, change), iffalse=otherwise)
    return replaced(node, stmt=with_bodies(node.stmt, change))


# Making nodes


def code(text: str, **parts: Node | Sequence[Node]) -> list[Node]:
    """Parses statements. `$name` stands for a part: an expression, or a list of statements."""

    def filled(node: Node) -> Node:
        if isinstance(node, c_ast.ID) and node.name.startswith("$"):
            return parts[node.name[1:]]
        node = replaced(with_children(node, filled), coord=None)
        if isinstance(node, c_ast.Compound):
            items = (each if isinstance(each, list) else [each] for each in statements_of(node))
            node.block_items = [statement for item in items for statement in item]
        return node

    return statements_of(filled(_parsed(text)))


@lru_cache(4096)
def _parsed(text: str) -> Node:
    function = f"void f(void) {{ {text} }}"
    return parse(function, function).ext[0].body


def expression(text: str, **parts: Node) -> Node:
    return code(f"{text};", **parts)[0]


def block(statements: Iterable[Node]) -> Node:
    return c_ast.Compound([*statements])


def number(value: int) -> Node:
    digits = c_ast.Constant("int", str(abs(value)))
    return c_ast.UnaryOp("-", digits) if value < 0 else digits


def plus(node: Node, amount: int) -> Node:
    if amount == 0:
        return node
    return c_ast.BinaryOp("+" if amount > 0 else "-", node, number(abs(amount)))


def joined(op: str, operands: Iterable[Node]) -> Node:
    return reduce(lambda left, right: c_ast.BinaryOp(op, left, right), operands)


def call(name: str, *arguments: Node) -> Node:
    return c_ast.FuncCall(c_ast.ID(name), c_ast.ExprList([*arguments]))


def cast(type_name: str, operand: Node) -> Node:
    declaration = c_ast.TypeDecl(None, [], None, c_ast.IdentifierType([type_name]))
    return c_ast.Cast(c_ast.Typename(None, [], None, declaration), operand)


def new_value(node: Node) -> Node:
    """The value that an assignment or an increment gives to its target."""
    if isinstance(node, c_ast.UnaryOp):
        return c_ast.BinaryOp(node.op[-1], node.expr, number(1))
    return node.rvalue if node.op == "=" else c_ast.BinaryOp(node.op[:-1], node.lvalue, node.rvalue)


# Changing a declaration


def renamed(declaration: Node, name: str) -> Node:
    def with_name(node: Node) -> Node:
        if isinstance(node, c_ast.TypeDecl):
            return replaced(node, declname=name)
        return replaced(node, type=with_name(node.type))

    return replaced(declaration, name=name, type=with_name(declaration.type))


def assignable(declaration: Node) -> Node:
    """The declaration without its value, and without `const`."""
    declarator = declaration.type
    if isinstance(declarator, c_ast.ArrayDecl):
        element = assignable(replaced(declaration, type=declarator.type)).type
        declarator = replaced(declarator, type=element)
    if isinstance(declarator, c_ast.TypeDecl | c_ast.PtrDecl):
        declarator = replaced(
            declarator, quals=[word for word in declarator.quals if word not in _CONSTANT]
        )
    return replaced(declaration, type=declarator, init=None)


def unrestricted(parameter: Node) -> Node:
    """For a variable that copies a pointer, which `restrict` would forbid."""
    if not isinstance(parameter.type, c_ast.PtrDecl):
        return parameter
    quals = [word for word in parameter.type.quals if "restrict" not in word]
    return replaced(parameter, type=replaced(parameter.type, quals=quals))
