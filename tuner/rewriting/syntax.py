"""Builds and inspects small pieces of a tree."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce

from pycparser import c_ast

from tuner.clc.reading import parse
from tuner.clc.tree import INCREMENTS, LOOPS, Node, find, replaced, rewritten, walk, with_children

AXES = "xyz"
_CONSTANT = ("const", "__const")


class ObstacleError(Exception):
    """The condition of a rewrite does not hold. `node` is the cause, if there is one."""

    def __init__(self, cause: str, node: Node | None = None) -> None:
        super().__init__(cause)
        self.node = node


class NameSupply:
    """Gives out names that the source does not have."""

    # The rewrites call these functions, so no variable may hide them.
    reserved = frozenset({"min", "max", "fmin", "fmax", "clamp", "barrier"})

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = {*taken, *self.reserved}

    def new(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self.taken:
            count += 1
            name = f"{wanted}_v{count}" if wanted[-1].isdigit() else f"{wanted}{count}"
        self.taken.add(name)
        return name


@lru_cache(4096)
def _parsed(text: str) -> Node:
    function = f"void f(void) {{ {text} }}"
    return parse(function, function).ext[0].body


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


def expression(text: str, **parts: Node) -> Node:
    return code(f"{text};", **parts)[0]


def number(value: int) -> Node:
    return expression(str(value))


def plus(node: Node, amount: int) -> Node:
    if amount == 0:
        return node
    return c_ast.BinaryOp("+" if amount > 0 else "-", node, number(abs(amount)))


def joined(op: str, operands: Iterable[Node]) -> Node:
    return reduce(lambda left, right: c_ast.BinaryOp(op, left, right), operands)


def terms(op: str, node: Node) -> list[Node]:
    """The operands of `a op b op c`."""
    if isinstance(node, c_ast.BinaryOp) and node.op == op:
        return [*terms(op, node.left), *terms(op, node.right)]
    return [node]


def block(statements: Iterable[Node]) -> Node:
    return c_ast.Compound([*statements])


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


def without_notes(statements: Iterable[Node]) -> list[Node]:
    """Comments and hints to unroll travel through the rewrites as pragmas."""
    return [each for each in statements if not isinstance(each, c_ast.Pragma)]


def comment(text: str) -> Node:
    return c_ast.Pragma(f"// {text}")


def is_comment(node: Node) -> bool:
    return isinstance(node, c_ast.Pragma) and str(node.string).startswith("//")


def with_blocks(node: Node, change: Callable[[list[Node]], list[Node]]) -> Node:
    """Applies `change` to the statements of each block, the inner ones first."""

    def changed(each: Node) -> Node:
        return block(change(statements_of(each))) if isinstance(each, c_ast.Compound) else each

    return rewritten(node, changed)


def with_bodies(node: Node, change: Callable[[list[Node]], list[Node]]) -> Node:
    """Applies `change` to the statements directly inside a block, an `if` or a loop."""
    if isinstance(node, c_ast.Compound):
        return block(change(statements_of(node)))
    if isinstance(node, c_ast.If):
        otherwise = node.iffalse and with_bodies(node.iffalse, change)
        return replaced(node, iftrue=with_bodies(node.iftrue, change), iffalse=otherwise)
    return replaced(node, stmt=with_bodies(node.stmt, change))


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


def variables(node: Node) -> list[str]:
    """The name of each use of a variable."""
    if isinstance(node, c_ast.ID):
        return [node.name]
    return [name for each in operands(node) for name in variables(each)]


def declared(node: Node) -> set[str]:
    return {each.name for each in find(node, c_ast.Decl)}


def target_of(node: Node) -> Node | None:
    """What an assignment or an increment changes."""
    if isinstance(node, c_ast.Assignment):
        return node.lvalue
    return node.expr if isinstance(node, c_ast.UnaryOp) and node.op in INCREMENTS else None


def new_value(node: Node) -> Node:
    """The value that an assignment or an increment gives to its target."""
    if isinstance(node, c_ast.UnaryOp):
        return c_ast.BinaryOp(node.op[-1], node.expr, number(1))
    return node.rvalue if node.op == "=" else c_ast.BinaryOp(node.op[:-1], node.lvalue, node.rvalue)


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


def is_simple(statement: Node) -> bool:
    """Whether it is a declaration or an expression."""
    with_statements = (c_ast.If, c_ast.Compound, c_ast.Switch, c_ast.Case, c_ast.Default, *LOOPS)
    jumps = (c_ast.Goto, c_ast.Return, c_ast.Break, c_ast.Continue)
    return not isinstance(statement, (*with_statements, *jumps, c_ast.Label, c_ast.Pragma))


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


def size_of(node: Node) -> int:
    return sum(1 for _ in walk(node))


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
