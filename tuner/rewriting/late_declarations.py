"""Moves a declaration to where its variable gets a value, so that C89 reads like C99.

int i, sum;                    int sum = 0;
sum = 0;                 ->    for (int i = 0; ...)
for (i = 0; ...)               for (int i2 = 0; ...)
for (i = 0; ...)
"""

from pycparser import c_ast

from tuner.clc.printing import printed
from tuner.clc.tree import Node, find, replaced, with_children
from tuner.clc.types import Number, Pointer
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.syntax import (
    block,
    renamed,
    statements_of,
    variables,
    with_blocks,
    with_values,
)


def with_late_declarations(kernel: Kernel) -> Kernel:
    body = kernel.function.body
    for declaration in [x for each in find(body, c_ast.Compound) for x in statements_of(each)]:
        if not isinstance(declaration, c_ast.Decl) or declaration.init is not None:
            continue
        name = declaration.name
        if not isinstance(kernel.types.of(declaration), Number | Pointer) or name in kernel.escaped:
            continue
        if starts := _starts(body, name):
            names = [name, *(kernel.names.new(name) for _ in starts[1:])]
            body = _without(
                _declared(body, declaration, dict(zip(starts, names, strict=True))), name
            )
    return kernel.with_body(statements_of(body))


def _gives_a_new_value(node: Node | None, name: str) -> bool:
    if not (isinstance(node, c_ast.Assignment) and node.op == "="):
        return False
    return printed(node.lvalue) == name and name not in variables(node.rvalue)


def _starts(node: Node, name: str) -> list[Node] | None:
    """The loops and assignments that start each life of a variable. None if a use has no start."""
    if name not in variables(node):
        return []
    if isinstance(node, c_ast.ID):
        return None
    if isinstance(node, c_ast.For) and _gives_a_new_value(node.init, name):
        return [node]
    users = [each for each in node if name in variables(each)]
    if isinstance(node, c_ast.Compound) and _gives_a_new_value(users[0], name):
        return [users[0]]
    found = []
    for each in users:
        if (starts := _starts(each, name)) is None:
            return None
        found += starts
    return found


def _declared(node: Node, old: Node, names: dict[Node, str]) -> Node:
    """Turns each start into a declaration. `names` has the variable's name from that start on."""
    if isinstance(node, c_ast.For) and node in names:
        first = c_ast.DeclList([_declaration(old, node.init, names[node])])
        return with_values(replaced(node, init=first), {old.name: c_ast.ID(names[node])})
    if isinstance(node, c_ast.Compound):
        statements = statements_of(node)
        for at, each in enumerate(statements):
            if each in names and not isinstance(each, c_ast.For):
                statements[at] = _declaration(old, each, names[each])
                return with_values(block(statements), {old.name: c_ast.ID(names[each])})
    return with_children(node, lambda child: _declared(child, old, names))


def _declaration(old: Node, assignment: Node, name: str) -> Node:
    return replaced(renamed(old, name), init=assignment.rvalue, coord=assignment.coord)


def _without(body: Node, name: str) -> Node:
    def is_the_old_one(node: Node) -> bool:
        return isinstance(node, c_ast.Decl) and node.name == name and node.init is None

    return with_blocks(body, lambda statements: [x for x in statements if not is_the_old_one(x)])
