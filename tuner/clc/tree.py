"""The syntax tree. Its nodes are pycparser's, and nothing changes a node after parsing."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from pycparser import c_ast

from tuner.errors import RequestError
from tuner.space.source import locate

Node = Any
LOOPS = (c_ast.For, c_ast.While, c_ast.DoWhile)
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


def call(name: str, *arguments: Node) -> Node:
    return c_ast.FuncCall(c_ast.ID(name), c_ast.ExprList([*arguments]))


def cast(type_name: str, operand: Node) -> Node:
    declaration = c_ast.TypeDecl(None, [], None, c_ast.IdentifierType([type_name]))
    return c_ast.Cast(c_ast.Typename(None, [], None, declaration), operand)


def called_name(node: Node) -> str:
    """The function that a node calls, or ""."""
    is_call = isinstance(node, c_ast.FuncCall) and isinstance(node.name, c_ast.ID)
    return node.name.name if is_call else ""


def arguments_of(node: Node) -> list[Node]:
    return node.args.exprs if node.args else []


def parameters_of(function: Node) -> list[Node]:
    listed = function.decl.type.args
    return [each for each in listed.params if isinstance(each, c_ast.Decl)] if listed else []


def changed_by(node: Node) -> Node | None:
    """What an assignment or an increment changes, or what `&` lets other code change."""
    if isinstance(node, c_ast.Assignment):
        return node.lvalue
    if isinstance(node, c_ast.UnaryOp) and node.op in (*INCREMENTS, "&"):
        return node.expr
    return None
