"""Gives jumps a form that the other rewrites can reason about."""

from pycparser import c_ast

from tuner.clc.tree import LOOPS, Node, find, replaced, with_children
from tuner.rewriting.syntax import (
    NameSupply,
    block,
    code,
    statements_of,
    with_blocks,
    with_bodies,
    without_notes,
)

_JUMPS = (c_ast.Return, c_ast.Break, c_ast.Continue)


def with_jumps_last(body: Node) -> Node:
    """Turns `if (c) { A; jump; } B` into `if (c) { A; jump; } else { B }`.

    A `continue` at the end of a loop is then dropped. All variables must have different names.
    """
    return _without_last_continues(with_blocks(body, _jumps_last))


def _always_jumps(node: Node | None) -> bool:
    if isinstance(node, c_ast.If):
        return _always_jumps(node.iftrue) and _always_jumps(node.iffalse)
    if isinstance(node, c_ast.Compound):
        return any(map(_always_jumps, statements_of(node)))
    return isinstance(node, _JUMPS)


def _jumps_last(statements: list[Node]) -> list[Node]:
    for at, node in enumerate(statements):
        before, rest = statements[:at], statements[at + 1 :]
        if _always_jumps(node):
            return [*before, node]
        if not (isinstance(node, c_ast.If) and without_notes(rest)):
            continue
        if _always_jumps(node.iftrue):
            rest = _jumps_last([*statements_of(node.iffalse), *rest])
            return [*before, replaced(node, iffalse=block(rest))]
        if _always_jumps(node.iffalse):
            rest = _jumps_last([*statements_of(node.iftrue), *rest])
            return [*before, replaced(node, iftrue=block(rest))]
    return statements


def last_statements(statements: list[Node]) -> list[Node]:
    """Those after which nothing else in the list runs."""
    nodes = without_notes(statements)
    if not nodes:
        return []
    last = nodes[-1]
    if isinstance(last, c_ast.If):
        branches = (statements_of(last.iftrue), statements_of(last.iffalse))
        return [each for branch in branches for each in last_statements(branch)]
    return last_statements(statements_of(last)) if isinstance(last, c_ast.Compound) else [last]


def _with_replacements(statements: list[Node], new: dict[Node, list[Node]]) -> list[Node]:
    def changed(nodes: list[Node]) -> list[Node]:
        return [each for statement in nodes for each in new.get(statement, [statement])]

    return statements_of(with_blocks(block(statements), changed))


def _without_last_continues(node: Node) -> Node:
    node = with_children(node, _without_last_continues)
    if not isinstance(node, LOOPS):
        return node
    body = statements_of(node.stmt)
    last = [each for each in last_statements(body) if isinstance(each, c_ast.Continue)]
    return replaced(node, stmt=block(_with_replacements(body, {each: [] for each in last})))


def without_returns(statements: list[Node], names: NameSupply, result: str = "") -> list[Node]:
    """Removes each `return`. Its value, if it has one, goes to the variable `result`."""

    def in_its_place(jump: Node) -> list[Node]:
        if jump.expr is None:
            return []
        return code(f"{result} = $value;", value=jump.expr) if result else [jump.expr]

    last = [each for each in last_statements(statements) if isinstance(each, c_ast.Return)]
    statements = _with_replacements(statements, {jump: in_its_place(jump) for jump in last})
    if not find(block(statements), c_ast.Return):
        return statements
    flag = names.new("returned")

    def inside_a_loop(nodes: list[Node]) -> list[Node]:
        return [new for each in nodes for new in breaking(each)]

    def breaking(node: Node) -> list[Node]:
        if isinstance(node, c_ast.Return):
            return [*in_its_place(node), *code(f"{flag} = 1;"), c_ast.Break()]
        if not find(node, c_ast.Return):
            return [node]
        if isinstance(node, c_ast.Case | c_ast.Default):
            return [replaced(node, stmts=inside_a_loop(node.stmts))]
        if isinstance(node, c_ast.If | c_ast.Compound):
            return [with_bodies(node, inside_a_loop)]
        return [with_bodies(node, inside_a_loop), *code(f"if ({flag}) {{ break; }}")]

    def outside_loops(nodes: list[Node]) -> list[Node]:
        for at, node in enumerate(nodes):
            if isinstance(node, c_ast.Return):
                return [*nodes[:at], *in_its_place(node), *code(f"{flag} = 1;")]
            if find(node, c_ast.Return):
                is_branch = isinstance(node, c_ast.If | c_ast.Compound)
                changed = with_bodies(node, outside_loops if is_branch else inside_a_loop)
                rest = outside_loops(nodes[at + 1 :])
                guarded = code(f"if (!{flag}) {{ $rest; }}", rest=rest) if rest else []
                return [*nodes[:at], changed, *guarded]
        return nodes

    return [*code(f"int {flag} = 0;"), *with_jumps_last(block(outside_loops(statements)))]
