"""The syntax tree, and questions about its form. Its nodes are pycparser's."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pycparser import c_ast

from tuner.errors import RequestError
from tuner.space.source import locate

Node = Any
LOOPS = (c_ast.For, c_ast.While, c_ast.DoWhile)
JUMPS = (c_ast.Return, c_ast.Break, c_ast.Continue, c_ast.Goto)
INCREMENTS = ("++", "--", "p++", "p--")
# Each comparison, with the one that means the same when its sides change places.
MIRRORED = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "==": "==", "!=": "!="}
# Each comparison of integers, with the one that holds when it does not.
OPPOSITE = {"<": ">=", ">=": "<", ">": "<=", "<=": ">", "==": "!=", "!=": "=="}
COMPARISONS = tuple(MIRRORED)

# A sum of n terms is a tree of depth n, and each level takes a few calls.
MOST_DEPTH, _RECURSION_LIMIT = 1200, 15_000
_recursion_lock = threading.RLock()


class SourceError(RequestError):
    """A mistake at a line of `source`. The message names the user's own file and line."""

    def __init__(self, cause: str, source: str, line: int) -> None:
        super().__init__(cause, source, line)
        self.cause = cause
        self.place, text = locate(source, line) or ("The source", "")
        self.text = text.strip()[:200]

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}\n    {self.text}"


@contextmanager
def deep_trees() -> Iterator[None]:
    """Lets Python recurse through the deepest tree that is allowed."""
    with _recursion_lock:
        before = sys.getrecursionlimit()
        sys.setrecursionlimit(max(before, _RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(before)


# Walking


def walk(node: Node) -> Iterator[Node]:
    """The node and all below it, in the order of the source."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        yield node
        waiting += reversed([*node])


def find(node: Node, *kinds: type) -> list[Node]:
    return [each for each in walk(node) if isinstance(each, kinds)]


def line_number(node: Node) -> int:
    return next((int(each.coord.line) for each in walk(node) if each.coord), 1)


def size_of(node: Node) -> int:
    return sum(1 for _ in walk(node))


def operands(node: Node) -> list[Node]:
    """Its children, without the name of a field or a function."""
    match node:
        case c_ast.StructRef():
            return [node.name]
        case c_ast.FuncCall():
            return statements_of(node.args)
        case c_ast.NamedInitializer() | c_ast.Cast():
            return [node.expr]
    return [*node]


def certain_parts(node: Node) -> Iterator[Node]:
    """The parts of an expression that are evaluated whenever it is, the outer ones first."""
    yield node
    parts = operands(node)
    if isinstance(node, c_ast.TernaryOp) or getattr(node, "op", "") in ("&&", "||"):
        parts = parts[:1]
    elif isinstance(node, c_ast.UnaryOp) and (node.op == "&" or node.op.isidentifier()):
        parts = []
    for part in parts:
        yield from certain_parts(part)


def variables(node: Node) -> list[str]:
    """The name of each use of a variable."""
    if isinstance(node, c_ast.ID):
        return [node.name]
    return [name for each in operands(node) for name in variables(each)]


def declared(node: Node) -> set[str]:
    return {each.name for each in find(node, c_ast.Decl)}


def called_names(node: Node) -> set[str]:
    return {called_name(call) for call in find(node, c_ast.FuncCall)}


# Expressions


def is_unary(node: Node | None, *ops: str) -> bool:
    return isinstance(node, c_ast.UnaryOp) and node.op in ops


def is_binary(node: Node | None, *ops: str) -> bool:
    return isinstance(node, c_ast.BinaryOp) and node.op in ops


def called_name(node: Node) -> str:
    """The function that a node calls, or ""."""
    is_call = isinstance(node, c_ast.FuncCall) and isinstance(node.name, c_ast.ID)
    return node.name.name if is_call else ""


def arguments_of(node: Node) -> list[Node]:
    return node.args.exprs if node.args else []


def terms(op: str, node: Node) -> list[Node]:
    """The operands of `a op b op c`."""
    return [*terms(op, node.left), *terms(op, node.right)] if is_binary(node, op) else [node]


def without_casts(node: Node) -> Node:
    while isinstance(node, c_ast.Cast):
        node = node.expr
    return node


def target_of(node: Node) -> Node | None:
    """What an assignment or an increment changes."""
    if isinstance(node, c_ast.Assignment):
        return node.lvalue
    return node.expr if is_unary(node, *INCREMENTS) else None


def changed_by(node: Node) -> Node | None:
    """Its target, or what `&` lets other code change."""
    return node.expr if is_unary(node, "&") else target_of(node)


# Statements


def statements_of(node: Node | None) -> list[Node]:
    """The statements of a block, of a branch, or of the first or last clause of a `for`."""
    match node:
        case None:
            return []
        case c_ast.Compound():
            return [*(node.block_items or ())]
        case c_ast.DeclList():
            return [*node.decls]
        case c_ast.ExprList():
            return [*node.exprs]
    return [node]


def all_statements(node: Node) -> list[Node]:
    """The statements of each block in it, the outer blocks first."""
    return [each for block in find(node, c_ast.Compound) for each in statements_of(block)]


def is_simple(statement: Node) -> bool:
    """Whether it is a declaration or an expression."""
    with_statements = (c_ast.If, c_ast.Compound, c_ast.Switch, c_ast.Case, c_ast.Default, *LOOPS)
    return not isinstance(statement, (*with_statements, *JUMPS, c_ast.Label, c_ast.Pragma))


def escaping_jumps(node: Node) -> list[Node]:
    """Each `break` and `continue` that belongs to a loop around the node."""
    if isinstance(node, c_ast.Break | c_ast.Continue):
        return [node]
    if isinstance(node, LOOPS):
        return []
    jumps = [jump for each in node for jump in escaping_jumps(each)]
    if isinstance(node, c_ast.Switch):
        return [jump for jump in jumps if isinstance(jump, c_ast.Continue)]
    return jumps


def has_inner_loop(loop: Node) -> bool:
    return bool(find(loop.stmt, *LOOPS))


def counter_of(loop: Node) -> Node | None:
    """The declaration in `for (int i = 0; ...)`. None unless there is just one, with a value."""
    first = statements_of(loop.init) if isinstance(loop, c_ast.For) else []
    if len(first) == 1 and isinstance(first[0], c_ast.Decl) and first[0].init:
        return first[0]
    return None


# Functions


def parameters_of(function: Node) -> list[Node]:
    listed = function.decl.type.args
    return [each for each in listed.params if isinstance(each, c_ast.Decl)] if listed else []


def kernels_of(tree: Node) -> dict[str, Node]:
    functions = [node for node in tree.ext if isinstance(node, c_ast.FuncDef)]
    return {x.decl.name: x for x in functions if {"kernel", "__kernel"} & {*x.decl.funcspec}}
