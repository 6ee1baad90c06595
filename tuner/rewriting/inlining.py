"""Puts a helper function's code in place of its call, so that the rewrites can see into it."""

from collections.abc import Mapping

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.inference import Types
from tuner.clc.tree import (
    LOOPS,
    Node,
    arguments_of,
    called_name,
    cast,
    find,
    parameters_of,
    replaced,
    walk,
    with_children,
)
from tuner.clc.types import Number, Opaque, Pointer, Struct
from tuner.rewriting.jumps import with_jumps_last, without_returns
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.syntax import (
    certain_parts,
    declared,
    is_simple,
    operands,
    renamed,
    size_of,
    statements_of,
    substituted,
    unrestricted,
    with_blocks,
    without_notes,
)

# Calls inside calls multiply the size of an expression, and of a kernel.
_MOST_EXPRESSION_NODES, _MOST_NODES_AFTER_INLINING = 200, 1500


def _only_function(kernel: Kernel, call: Node) -> Node | None:
    """The function that is called, if its code means the same inside the kernel."""
    functions = kernel.types.functions.get(called_name(call), [])
    if len(functions) != 1 or len(parameters_of(functions[0])) != len(arguments_of(call)):
        return None
    (function,) = functions
    # The kernel may have a variable with the name of something that the function uses.
    used = {x.name for x in find(function, c_ast.ID)}
    used |= {x.names[-1] for x in find(function, c_ast.IdentifierType)}
    from_outside = {
        name
        for name in used
        if name not in declared(function) or name in kernel.types.at_file_scope
    }
    hidden = from_outside & {*kernel.declarations, *(each.name for each in kernel.parameters)}
    return None if hidden or function in kernel.functions_called_by(function.body) else function


# Functions that are one expression


def with_expressions_inlined(kernel: Kernel) -> Kernel:
    """Such a function often computes an index, whose form the rewrites need."""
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
    body = without_notes(statements_of(function.body))
    if len(body) != 1 or not isinstance(body[0], c_ast.Return) or body[0].expr is None:
        return None
    value, types = body[0].expr, map(kernel.types.of, (function, *parameters_of(function)))
    takes_addresses = any(each.op == "&" for each in find(value, c_ast.UnaryOp))
    are_numbers = all(isinstance(each, Number) for each in types)
    return value if are_numbers and kernel.is_pure(value) and not takes_addresses else None


def _as(types: Types, declaration: Node, value: Node, written: Node) -> Node:
    """`written` in the type of the declaration. It has the type of `value`."""
    wanted = types.of(declaration)
    return written if types.of(value) == wanted else cast(str(wanted), written)


# Functions with statements


def with_statements_inlined(kernel: Kernel) -> Kernel:
    """The functions' bodies must be blocks. One on plain numbers stays, as vectors can call it."""
    while True:
        room = _MOST_NODES_AFTER_INLINING - size_of(kernel.function.body)
        statements = (
            x for y in find(kernel.function.body, c_ast.Compound) for x in statements_of(y)
        )
        calls = ((x, call) for x in statements for call in _movable_calls(kernel, x))
        found = next(((x, call) for x, call in calls if _is_worth_it(kernel, call, room)), None)
        if found is None:
            return kernel
        kernel = _inlined(kernel, *found)


def _movable_calls(kernel: Kernel, statement: Node) -> list[Node]:
    """The calls that may as well run before the rest of the statement."""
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


def _is_worth_it(kernel: Kernel, call: Node, room: int) -> bool:
    function, types = _only_function(kernel, call), kernel.types
    if function is None or size_of(function) > room:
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
    in_use = {*kernel.declarations, *(x.name for x in (*kernel.parameters, *kernel.outermost))}
    in_use |= {*types.at_file_scope, *kernel.called_by(kernel.function), *kernel.names.reserved}
    names: dict[Node, str] = {}
    for each in (*parameters_of(function), *find(function.body, c_ast.Decl)):
        names[each] = kernel.names.new(each.name) if each.name in in_use else each.name
        in_use.add(names[each])
    # Images and samplers are used in place, and so is `x` where `&x` is only followed.
    in_place: dict[Node, Node] = {}
    first = []
    for parameter, argument in zip(parameters_of(function), arguments_of(call), strict=True):
        c_type = types.of(parameter)
        is_handle = isinstance(c_type, Opaque) and c_type.name != "enum"
        if is_handle or _is_only_followed(kernel, function, parameter, argument):
            in_place[parameter] = argument
        else:
            first.append(
                replaced(unrestricted(renamed(parameter, names[parameter])), init=argument)
            )

    def visit(node: Node) -> Node:
        if isinstance(node, c_ast.ID) and (declaration := types.declaration.get(node)) in names:
            return in_place.get(declaration) or replaced(node, name=names[declaration])
        changed = with_children(node, visit)
        if getattr(changed, "op", "") == "*" and _is_an_address(getattr(changed, "expr", None)):
            return changed.expr.expr
        if isinstance(changed, c_ast.StructRef) and _is_an_address(changed.name):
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

    def with_the_code(statements: list[Node]) -> list[Node]:
        return [x for each in statements for x in (new if each is statement else [each])]

    return kernel.with_body(statements_of(with_blocks(kernel.function.body, with_the_code)))


def _is_an_address(node: Node | None) -> bool:
    return isinstance(node, c_ast.UnaryOp) and node.op == "&"


def _is_only_followed(kernel: Kernel, function: Node, parameter: Node, argument: Node) -> bool:
    """Whether the argument is `&x`, and the function only has `*p` and `p->field`."""
    types = kernel.types
    if not (_is_an_address(argument) and isinstance(argument.expr, c_ast.ID)):
        return False
    pointer = types.of(parameter)
    if not (isinstance(pointer, Pointer) and pointer.to == types.of(argument.expr)):
        return False
    followed = [x.expr for x in find(function.body, c_ast.UnaryOp) if x.op == "*"]
    followed += [x.name for x in find(function.body, c_ast.StructRef) if x.type == "->"]
    uses = [x for x in walk(function.body) if types.declaration.get(x) is parameter]
    return all(each in followed for each in uses)
