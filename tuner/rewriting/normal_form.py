"""Brings a kernel's tree into the normal form that `kernel.py` describes."""

import re
from dataclasses import replace

from pycparser import c_ast

from tuner.clc.editing import (
    block,
    code,
    expression,
    number,
    renamed,
    replaced,
    rewritten,
    substituted,
    unrestricted,
    with_children,
    with_statements,
    with_values,
)
from tuner.clc.pragmas import is_comment, is_hint, without_pragmas
from tuner.clc.printing import printed
from tuner.clc.tree import (
    COMPARISONS,
    LOOPS,
    OPPOSITE,
    Node,
    all_statements,
    called_name,
    called_names,
    certain_parts,
    find,
    is_binary,
    is_simple,
    is_unary,
    statements_of,
    terms,
    variables,
)
from tuner.clc.types import Number, Opaque, Pointer
from tuner.rewriting.control_flow import (
    with_expressions_inlined,
    with_jumps_last,
    with_statements_inlined,
    without_returns,
)
from tuner.rewriting.kernel import Kernel, ObstacleError
from tuner.rewriting.obstacles import is_analysable


def in_normal_form(kernel: Kernel) -> Kernel:
    kernel = _with_unchanged_arguments(in_blocks(kernel))
    kernel = kernel.with_body(statements_of(rewritten(kernel.function.body, _as_global_id)))
    if not is_analysable(kernel):
        return kernel
    kernel = with_expressions_inlined(_with_outermost(kernel))
    helpers = [
        _with_block_bodies(x) if isinstance(x, c_ast.FuncDef) else x for x in kernel.file_scope
    ]
    inlined = with_statements_inlined(replace(kernel, file_scope=tuple(helpers)))
    # The inlined code may have calls of its own.
    kernel = with_expressions_inlined(inlined)
    kernel = _with_late_declarations(_with_increments_apart(kernel))
    body = without_returns(statements_of(with_jumps_last(kernel.function.body)), kernel.names)
    kernel = kernel.with_body(body)

    def without_empty_branch(node: Node) -> Node:
        if not isinstance(node, c_ast.If):
            return node
        if not without_pragmas(statements_of(node.iffalse)):
            return replaced(node, iffalse=None)
        if not without_pragmas(statements_of(node.iftrue)):
            return c_ast.If(_negated(kernel, node.cond), node.iffalse, None, node.coord)
        return node

    return kernel.with_body(statements_of(rewritten(kernel.function.body, without_empty_branch)))


def in_blocks(kernel: Kernel) -> Kernel:
    """The least that the analyses need: each body is a block, and each variable has its name."""
    return _with_unique_names(replace(kernel, function=_with_block_bodies(kernel.function)))


def as_a_kernel(function: Node, caller: Kernel, result: str) -> Kernel:
    """One of the source's functions in normal form. It leaves its value in `result`."""
    others = tuple(each for each in caller.file_scope if each is not function)
    callee = _with_unchanged_arguments(in_blocks(Kernel(others, function, (), {}, caller.names)))
    body = statements_of(with_jumps_last(callee.function.body))
    first = code(f"{caller.types.of(function)} {result} = 0;")
    return callee.with_body([*first, *without_returns(body, callee.names, result)])


def with_float_literals(tree: Node) -> Node:
    """For a compiler that takes `0.5` as a float."""

    def changed(node: Node) -> Node:
        is_double = isinstance(node, c_ast.Constant) and node.type == "double"
        if is_double and node.value[-1] not in "hH":
            return replaced(node, type="float", value=f"{node.value}f")
        return node

    return rewritten(tree, changed)


def with_pointer_parameters(tree: Node) -> Node:
    """In C, a parameter that looks like an array is a pointer."""

    def as_a_pointer(parameter: Node) -> Node:
        declarator = getattr(parameter, "type", None)
        if not isinstance(declarator, c_ast.ArrayDecl):
            return parameter
        return replaced(parameter, type=c_ast.PtrDecl([*declarator.dim_quals], declarator.type))

    def changed(node: Node) -> Node:
        is_a_list = isinstance(node, c_ast.ParamList)
        return replaced(node, params=[*map(as_a_pointer, node.params)]) if is_a_list else node

    return rewritten(tree, changed)


def _negated(kernel: Kernel, test: Node) -> Node:
    if is_unary(test, "!"):
        return test.expr
    if is_binary(test, "&&", "||"):
        op = "||" if test.op == "&&" else "&&"
        return c_ast.BinaryOp(op, _negated(kernel, test.left), _negated(kernel, test.right))
    # With NaN, a comparison and its opposite are both false.
    if (
        is_binary(test, *COMPARISONS)
        and kernel.is_integer(test.left)
        and kernel.is_integer(test.right)
    ):
        return replaced(test, op=OPPOSITE[test.op])
    return c_ast.UnaryOp("!", test)


def _with_block_bodies(function: Node) -> Node:
    def as_block(node: Node) -> Node:
        return node if isinstance(node, c_ast.Compound) else block(_flattened([node]))

    def changed(node: Node) -> Node:
        match node:
            case c_ast.AttributedStatement():
                return next(iter(node))
            case c_ast.If():
                otherwise = node.iffalse and as_block(node.iffalse)
                return replaced(node, iftrue=as_block(node.iftrue), iffalse=otherwise)
            case c_ast.For() | c_ast.While() | c_ast.DoWhile() | c_ast.Switch():
                return replaced(node, stmt=as_block(node.stmt))
            case c_ast.Compound():
                return block(_flattened(statements_of(node)))
        return node

    return replaced(function, body=rewritten(function.body, changed))


def _flattened(statements: list[Node]) -> list[Node]:
    """Splits `a, b;`, and moves a hint to unroll into its loop, so that the two stay together."""
    result: list[Node] = []
    hints: list[Node] = []
    for node in statements:
        if is_hint(node):
            # A variable that it names may get another name.
            hints = [] if re.search(r"unroll\b.*[A-Za-z_]", str(node.string)) else [node]
        elif isinstance(node, LOOPS):
            result.append(replaced(node, stmt=block([*hints, *statements_of(node.stmt)])))
            hints = []
        elif isinstance(node, c_ast.ExprList):
            result += _flattened(node.exprs)
        elif isinstance(node, c_ast.Pragma):
            # Any other pragma before a loop is a hint too.
            if is_comment(node) or "OPENCL" in str(node.string):
                result.append(node)
        elif not isinstance(node, c_ast.EmptyStatement):
            result.append(node)
    return result


def _with_unique_names(kernel: Kernel) -> Kernel:
    types, body = kernel.types, kernel.function.body
    fields = {x for struct in find(body, c_ast.Struct, c_ast.Union) for x in struct.decls or ()}
    taken = {*types.at_file_scope, *(each.name for each in kernel.parameters)}
    taken |= called_names(body) | kernel.names.reserved
    new: dict[Node, str] = {}
    for each in find(body, c_ast.Decl):
        if each.name and each not in fields and not isinstance(each.type, c_ast.FuncDecl):
            if each.name in taken:
                new[each] = kernel.names.new(each.name)
            taken.add(each.name)
    clashing = [x for x in kernel.parameters if x.name in kernel.names.reserved]
    new |= {each: kernel.names.new(each.name) for each in clashing}

    def visit(node: Node) -> Node:
        if isinstance(node, c_ast.ID) and types.declaration.get(node) in new:
            return replaced(node, name=new[types.declaration[node]])
        changed = with_children(node, visit)
        return renamed(changed, new[node]) if node in new else changed

    names = {each.name: new[each] for each in clashing}
    buffers = {names.get(name, name): memory for name, memory in kernel.buffers.items()}
    return replace(kernel, function=visit(kernel.function), buffers=buffers)


def _with_outermost(kernel: Kernel) -> Kernel:
    types = kernel.types

    def is_outermost(node: Node) -> bool:
        if not isinstance(node, c_ast.Decl) or isinstance(types.of(node), Pointer):
            return False
        is_shared = bool(types.qualifiers(node.type) & {"local", "constant"})
        return is_shared or types.of(node) == Opaque("sampler_t")

    def value(node: Node) -> Node | None:
        if not isinstance(node, c_ast.ID) or node.name not in kernel.declarations:
            return None
        if (known := types.value(node)) is None:
            raise ObstacleError("a constant is made from a variable", node)
        return number(known)

    outermost = [each for each in kernel.body if is_outermost(each)]
    rest = [each for each in kernel.body if each not in outermost]
    moved = tuple(substituted(each, value) for each in outermost)
    return replace(kernel.with_body(rest), outermost=moved)


def _with_unchanged_arguments(kernel: Kernel) -> Kernel:
    """An argument that the kernel changes gets a new name, and a variable takes the old one."""
    changed = {*kernel.assigned(kernel.function.body), *kernel.escaped}
    parameters, copies, buffers = [], [], dict(kernel.buffers)
    for each in kernel.parameters:
        if each.name in changed:
            given = kernel.names.new(f"{each.name}_given")
            copy = replaced(unrestricted(each), init=c_ast.ID(given))
            if isinstance(each.type, c_ast.PtrDecl):
                buffers[given] = buffers.pop(each.name, frozenset([given]))
            copies.append(copy)
            each = renamed(each, given)
        parameters.append(each)
    kernel = kernel.with_parameters(parameters).with_body([*copies, *kernel.body])
    return replace(kernel, buffers=buffers)


def _as_global_id(node: Node) -> Node:
    """Turns `group_id * local_size + local_id`, as ports from CUDA have it, into the global id."""
    if not is_binary(node, "+"):
        return node
    if "get_local_id" not in (called_name(node.left), called_name(node.right)):
        return node
    products = sorted(sorted(map(printed, terms("*", side))) for side in (node.left, node.right))
    for axis in range(3):
        spelt_out = [
            [f"get_group_id({axis})", f"get_local_size({axis})"],
            [f"get_local_id({axis})"],
        ]
        if products == spelt_out:
            return expression(f"get_global_id({axis})")
    return node


def _with_increments_apart(kernel: Kernel) -> Kernel:
    """Turns `a[k++] = v;` into two statements, so that k can stay uniform where v is not."""

    def apart(statement: Node) -> list[Node] | None:
        if not is_simple(statement):
            return None
        for part in certain_parts(statement):
            if part is statement or not is_unary(part, "p++", "p--"):
                continue
            name = printed(part.expr)
            is_own = name in kernel.declarations and name not in kernel.escaped
            if is_own and variables(statement).count(name) == 1:
                rest = substituted(statement, {part: part.expr}.get)
                return [*with_statements([rest], apart), part]
        return None

    return kernel.with_body(with_statements(kernel.body, apart))


# Late declarations


def _with_late_declarations(kernel: Kernel) -> Kernel:
    """Moves a declaration to where its variable gets a value, so that C89 reads like C99.

    int i, sum;                    int sum = 0;
    sum = 0;                 ->    for (int i = 0; ...)
    for (i = 0; ...)               for (int i2 = 0; ...)
    for (i = 0; ...)
    """
    body = kernel.function.body
    for declaration in all_statements(body):
        if not isinstance(declaration, c_ast.Decl) or declaration.init is not None:
            continue
        name = declaration.name
        if not isinstance(kernel.types.of(declaration), Number | Pointer) or name in kernel.escaped:
            continue
        if starts := _starts(body, name):
            names = [name, *(kernel.names.new(name) for _ in starts[1:])]
            body = _declared(body, declaration, dict(zip(starts, names, strict=True)))
            body = _without_empty_declaration(body, name)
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


def _without_empty_declaration(body: Node, name: str) -> Node:
    empty = (x for x in find(body, c_ast.Decl) if x.name == name and x.init is None)
    return block(with_statements(statements_of(body), {each: list[Node]() for each in empty}.get))
