"""Inlines helper functions and removes `return`, so that the rewrites see all of the code."""

from collections.abc import Mapping
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.editing import (
    block,
    cast,
    code,
    renamed,
    replaced,
    rewritten,
    substituted,
    unrestricted,
    with_bodies,
    with_children,
    with_statements,
)
from tuner.clc.inference import TreeTypes
from tuner.clc.pragmas import without_pragmas
from tuner.clc.printing import printed
from tuner.clc.tree import (
    LOOPS,
    Node,
    all_statements,
    arguments_of,
    called_name,
    certain_parts,
    declared,
    find,
    is_simple,
    is_unary,
    operands,
    parameters_of,
    size_of,
    statements_of,
    walk,
)
from tuner.clc.types import Number, Opaque, Pointer, Struct
from tuner.rewriting.kernel import Kernel, NameSupply

# Calls inside calls multiply the size of an expression, and of a kernel.
_MOST_EXPRESSION_NODES, _MOST_NODES_AFTER_INLINING = 200, 1500
# The same for a function that asks to be inlined.
_MOST_NODES_ON_REQUEST = 8000


def _only_function(kernel: Kernel, call: Node) -> Node | None:
    """The function that is called, if its code means the same inside the kernel."""
    functions = kernel.types.functions.get(called_name(call), [])
    if len(functions) != 1 or len(parameters_of(functions[0])) != len(arguments_of(call)):
        return None
    (function,) = functions
    # The kernel may have a variable with the name of something that the function uses.
    used = {x.name for x in find(function, c_ast.ID)}
    used |= {x.names[-1] for x in find(function, c_ast.IdentifierType)}
    from_outside = used - (declared(function) - kernel.types.at_file_scope.keys())
    hidden = from_outside & {*kernel.declarations, *(each.name for each in kernel.parameters)}
    return None if hidden or kernel.types.is_recursive(function) else function


# Inlining functions that are one expression


def with_expressions_inlined(kernel: Kernel) -> Kernel:
    """A function of one expression often computes an index, whose form the rewrites need."""
    types = kernel.types

    def inlined(node: Node, given: Mapping[str, Node]) -> Node:
        def part(each: Node) -> Node | None:
            if isinstance(each, c_ast.ID):
                return given.get(each.name)
            function = _only_function(kernel, each)
            value = function and _returned(kernel, function)
            if value is None or not kernel.is_pure(each):
                return None
            pairs = zip(parameters_of(function), arguments_of(each), strict=True)
            values = {x.name: _as(types, x, y, inlined(y, given)) for x, y in pairs}
            result = _as(types, function, value, inlined(value, values))
            return result if size_of(result) <= _MOST_EXPRESSION_NODES else None

        return substituted(node, part)

    return kernel.with_body(statements_of(inlined(kernel.function.body, {})))


def _returned(kernel: Kernel, function: Node) -> Node | None:
    body = without_pragmas(statements_of(function.body))
    if len(body) != 1 or not isinstance(body[0], c_ast.Return) or body[0].expr is None:
        return None
    value, types = body[0].expr, map(kernel.types.of, (function, *parameters_of(function)))
    takes_addresses = any(each.op == "&" for each in find(value, c_ast.UnaryOp))
    are_numbers = all(isinstance(each, Number) for each in types)
    return value if are_numbers and kernel.is_pure(value) and not takes_addresses else None


def _as(types: TreeTypes, declaration: Node, value: Node, written: Node) -> Node:
    """`written` in the type of the declaration. It has the type of `value`."""
    wanted = types.of(declaration)
    return written if types.of(value) == wanted else cast(str(wanted), written)


# Inlining functions with statements


def with_statements_inlined(kernel: Kernel) -> Kernel:
    """A function on plain numbers stays, because vectors can call it. Bodies must be blocks."""
    while True:
        size = size_of(kernel.function.body)
        statements = all_statements(kernel.function.body)
        calls = ((x, call) for x in statements for call in _movable_calls(kernel, x))
        found = next(((x, call) for x, call in calls if _is_worth_it(kernel, call, size)), None)
        if found is None:
            return kernel
        kernel = _inlined(kernel, *found)


def _movable_calls(kernel: Kernel, statement: Node) -> list[Node]:
    """The calls that may as well run before the rest of the statement.

    A call in a condition, or under `?:`, `&&` or `||`, is not among them.
    """
    value = statement.init if isinstance(statement, c_ast.Decl) else statement
    if not is_simple(statement) or value is None:
        return []
    if isinstance(value, c_ast.Assignment) and kernel.is_pure(value.lvalue):
        is_a_variable = value.op == "=" and isinstance(value.lvalue, c_ast.ID)
        if not (is_a_variable or kernel.is_pure(value.rvalue)):
            return []
        value = value.rvalue
    calls = [each for each in certain_parts(value) if called_name(each)]
    waits = "barrier" in kernel.called_by(value)
    if kernel.is_pure(value) and not waits:
        return calls
    return [value] if value in calls and all(map(kernel.is_pure, operands(value))) else []


def _is_worth_it(kernel: Kernel, call: Node, size: int) -> bool:
    """`size` is that of the kernel so far."""
    function, types = _only_function(kernel, call), kernel.types
    if function is None:
        return False
    is_requested = "always_inline" in printed(function.decl)
    most = _MOST_NODES_ON_REQUEST if is_requested else _MOST_NODES_AFTER_INLINING
    if size + size_of(function) > most:
        return False
    result = types.of(function)
    if not (isinstance(result, Number | Struct) or result == Opaque("void")):
        return False
    parts = [*parameters_of(function), *find(function.body, c_ast.Decl)]
    # Images, samplers and constants cannot be variables inside a block.
    for each in parts:
        is_constant = "constant" in types.qualifiers(each.type)
        is_handle = isinstance(types.of(each), Opaque) and each not in parameters_of(function)
        if is_constant or is_handle or each.storage:
            return False
    is_on_numbers = all(kernel.dtype(each) for each in (function, *parameters_of(function)))
    uses_ids = any(map(built_ins.OF_WORK_ITEMS.fullmatch, kernel.called_by(call)))
    return not is_on_numbers or uses_ids or bool(find(function, *LOOPS))


def _inlined(kernel: Kernel, statement: Node, call: Node) -> Kernel:
    types, function = kernel.types, _only_function(kernel, call)
    assert function
    names = _free_names(kernel, function)
    # Images and samplers are used in place, and so is `x` where `&x` is only followed.
    in_place: dict[Node, Node] = {}
    first = []
    for parameter, argument in zip(parameters_of(function), arguments_of(call), strict=True):
        c_type = types.of(parameter)
        is_handle = isinstance(c_type, Opaque) and c_type.name != "enum"
        if is_handle or _is_only_followed(kernel, function, parameter, argument):
            in_place[parameter] = argument
        else:
            variable = unrestricted(renamed(parameter, names[parameter]))
            first.append(replaced(variable, init=argument))

    def visit(node: Node) -> Node:
        if isinstance(node, c_ast.ID) and (declaration := types.declaration.get(node)) in names:
            return in_place.get(declaration) or replaced(node, name=names[declaration])
        changed = with_children(node, visit)
        if is_unary(changed, "*") and is_unary(changed.expr, "&"):
            return changed.expr.expr
        if isinstance(changed, c_ast.StructRef) and is_unary(changed.name, "&"):
            return replaced(changed, name=changed.name.expr, type=".")
        # Always a copy, because the rewrites tell statements apart by their nodes.
        return renamed(changed, names[node]) if node in names else replaced(changed)

    result = ""
    if types.of(function) != Opaque("void"):
        result = kernel.names.new(f"{called_name(call)}_result")
        declarator = replaced(function.decl.type.type, quals=[])
        first.append(renamed(c_ast.Decl(result, [], [], [], [], declarator, None, None), result))
    body = statements_of(with_jumps_last(visit(function.body)))
    new = [*first, *without_returns(body, kernel.names, result)]
    if statement is not call:
        new.append(substituted(statement, lambda node: c_ast.ID(result) if node is call else None))
    return kernel.with_body(with_statements(kernel.body, {statement: new}.get))


def _free_names(kernel: Kernel, function: Node) -> dict[Node, str]:
    """For each of the function's variables, a name that the kernel does not use."""
    in_use = {*kernel.declarations, *(x.name for x in (*kernel.parameters, *kernel.outermost))}
    in_use |= {*kernel.types.at_file_scope, *kernel.names.reserved}
    in_use |= kernel.called_by(kernel.function)
    names: dict[Node, str] = {}
    for each in (*parameters_of(function), *find(function.body, c_ast.Decl)):
        names[each] = kernel.names.new(each.name) if each.name in in_use else each.name
        in_use.add(names[each])
    return names


def _is_only_followed(kernel: Kernel, function: Node, parameter: Node, argument: Node) -> bool:
    """Whether the argument is `&x`, and the function only has `*p` and `p->field`."""
    types = kernel.types
    if not (is_unary(argument, "&") and isinstance(argument.expr, c_ast.ID)):
        return False
    pointer = types.of(parameter)
    if not (isinstance(pointer, Pointer) and pointer.to == types.of(argument.expr)):
        return False
    followed = [x.expr for x in find(function.body, c_ast.UnaryOp) if x.op == "*"]
    followed += [x.name for x in find(function.body, c_ast.StructRef) if x.type == "->"]
    uses = [x for x in walk(function.body) if types.declaration.get(x) is parameter]
    return all(each in followed for each in uses)


# Jumps


def with_jumps_last(body: Node) -> Node:
    """Turns `if (c) { A; jump; } B` into `if (c) { A; jump; } else { B }`.

    A `continue` at the end of a loop is then dropped. All variables must have different names.
    """

    def changed(node: Node) -> Node:
        return block(_jumps_last(statements_of(node))) if isinstance(node, c_ast.Compound) else node

    return _without_last_continues(rewritten(body, changed))


def _always_jumps(node: Node | None) -> bool:
    if isinstance(node, c_ast.If):
        return _always_jumps(node.iftrue) and _always_jumps(node.iffalse)
    if isinstance(node, c_ast.Compound):
        return any(map(_always_jumps, statements_of(node)))
    return isinstance(node, c_ast.Return | c_ast.Break | c_ast.Continue)


def _jumps_last(statements: list[Node]) -> list[Node]:
    for at, node in enumerate(statements):
        before, rest = statements[:at], statements[at + 1 :]
        if _always_jumps(node):
            return [*before, node]
        if not (isinstance(node, c_ast.If) and without_pragmas(rest)):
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
    nodes = without_pragmas(statements)
    if not nodes:
        return []
    last = nodes[-1]
    if isinstance(last, c_ast.If):
        branches = (statements_of(last.iftrue), statements_of(last.iffalse))
        return [each for branch in branches for each in last_statements(branch)]
    return last_statements(statements_of(last)) if isinstance(last, c_ast.Compound) else [last]


def _without_last_continues(node: Node) -> Node:
    node = with_children(node, _without_last_continues)
    if not isinstance(node, LOOPS):
        return node
    body = statements_of(node.stmt)
    last = [each for each in last_statements(body) if isinstance(each, c_ast.Continue)]
    return replaced(node, stmt=block(with_statements(body, lambda x: [] if x in last else None)))


def without_returns(statements: list[Node], names: NameSupply, result: str = "") -> list[Node]:
    """Removes each `return`. Its value, if it has one, goes to the variable `result`."""
    last = [each for each in last_statements(statements) if isinstance(each, c_ast.Return)]
    statements = with_statements(statements, {x: _value_kept(x, result) for x in last}.get)
    if not find(block(statements), c_ast.Return):
        return statements
    flag = names.new("returned")
    body = with_jumps_last(block(_EarlyReturns(flag, result).outside_loops(statements)))
    return [*code(f"int {flag} = 0;"), *statements_of(body)]


def _value_kept(jump: Node, result: str) -> list[Node]:
    """What is left of a `return` without its jump."""
    if jump.expr is None:
        return []
    return code(f"{result} = $value;", value=jump.expr) if result else [jump.expr]


class _EarlyReturns(NamedTuple):
    """Each `return` sets the variable `flag` instead, and the code after it tests that."""

    flag: str
    result: str

    def outside_loops(self, nodes: list[Node]) -> list[Node]:
        for at, node in enumerate(nodes):
            if isinstance(node, c_ast.Return):
                return [*nodes[:at], *self._flagged(node)]
            if find(node, c_ast.Return):
                is_branch = isinstance(node, c_ast.If | c_ast.Compound)
                changed = with_bodies(node, self.outside_loops if is_branch else self._in_a_loop)
                rest = self.outside_loops(nodes[at + 1 :])
                guarded = code(f"if (!{self.flag}) {{ $rest; }}", rest=rest) if rest else []
                return [*nodes[:at], changed, *guarded]
        return nodes

    def _in_a_loop(self, nodes: list[Node]) -> list[Node]:
        return [new for each in nodes for new in self._breaking(each)]

    def _breaking(self, node: Node) -> list[Node]:
        if isinstance(node, c_ast.Return):
            return [*self._flagged(node), c_ast.Break()]
        if not find(node, c_ast.Return):
            return [node]
        if isinstance(node, c_ast.Case | c_ast.Default):
            return [replaced(node, stmts=self._in_a_loop(node.stmts))]
        if isinstance(node, c_ast.If | c_ast.Compound):
            return [with_bodies(node, self._in_a_loop)]
        return [with_bodies(node, self._in_a_loop), *code(f"if ({self.flag}) {{ break; }}")]

    def _flagged(self, jump: Node) -> list[Node]:
        return [*_value_kept(jump, self.result), *code(f"{self.flag} = 1;")]
