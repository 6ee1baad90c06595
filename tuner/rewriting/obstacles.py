"""What in a kernel stands in the way of whole groups of rewrites. Each function raises if so."""

import re
from collections.abc import Iterator

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.pragmas import is_comment
from tuner.clc.printing import printed
from tuner.clc.tree import (
    LOOPS,
    Node,
    all_statements,
    arguments_of,
    called_name,
    find,
    is_unary,
    statements_of,
    variables,
    walk,
)
from tuner.clc.types import UNKNOWN, Array, Number, Opaque, Pointer, Struct, Type
from tuner.rewriting.kernel import ATOMIC, Kernel, ObstacleError

GRID_FUNCTIONS = ("get_global_id", "get_global_size")
GROUP_FUNCTIONS = ("get_local_id", "get_local_size", "get_group_id", "get_num_groups")
_HARMLESS = ("get_work_dim", "get_global_offset", "printf")
_WAITS = re.compile(r"\w*mem_fence|atomic_(load|store|flag|work_item_fence)\w*")


def _all_nodes(kernel: Kernel) -> Iterator[Node]:
    for function in kernel.types.with_callees(kernel.function):
        yield from walk(function)


def require_known_ids(kernel: Kernel) -> None:
    """All that tells one work-item from another must be in sight, to be replaced."""
    in_the_kernel = {*walk(kernel.function)}
    for node in _all_nodes(kernel):
        name = called_name(node)
        if isinstance(node, c_ast.ID) and "(" in node.name:
            raise ObstacleError("it has assembly code", node)
        if not name or name in _HARMLESS or name in kernel.types.functions:
            continue
        if built_ins.OF_WORK_ITEMS.fullmatch(name):
            if name not in (*GRID_FUNCTIONS, *GROUP_FUNCTIONS, "barrier"):
                raise ObstacleError(f"it calls {name}", node)
            if node not in in_the_kernel:
                raise ObstacleError(f"a function calls {name}", node)
            if name != "barrier" and axis_of(kernel, node) is None:
                raise ObstacleError(f"the axis of {name} is no constant", node)
        elif not built_ins.is_function(name):
            raise ObstacleError(f"the function {name} is not known", node)


def axis_of(kernel: Kernel, call: Node) -> int | None:
    return next(map(kernel.types.value, arguments_of(call)), None)


def use_of_the_group(kernel: Kernel) -> Node | None:
    """The first thing by which the result may depend on the local size."""
    for node in walk(kernel.function.body):
        if called_name(node) in (*GROUP_FUNCTIONS, "barrier"):
            return node
    for node in (*kernel.parameters, *kernel.outermost, *kernel.declarations.values()):
        c_type = kernel.types.of(node)
        words = kernel.types.qualifiers(node.type)
        if isinstance(c_type, Pointer):
            words = c_type.qualifiers
        if "local" in words:
            return node
    return None


def is_analysable(kernel: Kernel) -> bool:
    try:
        require_analysable(kernel)
    except ObstacleError:
        return False
    return True


def require_analysable(kernel: Kernel) -> None:
    """The analyses must see where control goes, where pointers point, and what calls do."""
    for node in _all_nodes(kernel):
        if cause := _odd_control(node) or _odd_declaration(kernel, node):
            raise ObstacleError(cause, node)
        if _hides_a_pointer(kernel, node):
            raise ObstacleError("it is not clear where a pointer points", node)
    for node in kernel.file_scope:
        if cause := _odd_at_file_scope(kernel, node):
            raise ObstacleError(cause, node)


def _odd_control(node: Node) -> str:
    if isinstance(node, c_ast.Goto | c_ast.Label):
        return "it has a goto"
    if isinstance(node, c_ast.Pragma) and "OPENCL" in str(node.string) and not is_comment(node):
        return "it has a pragma for its own block"
    if isinstance(node, c_ast.Switch):
        inner = {x for each in find(node.stmt, c_ast.Switch) for x in walk(each)}
        if {*find(node, c_ast.Case, c_ast.Default)} - {*statements_of(node.stmt)} - inner:
            return "a case jumps into a block"
    bodies = [getattr(node, part, None) for part in ("stmt", "body")]
    if isinstance(node, c_ast.If):
        bodies = [node.iftrue, node.iffalse]
    if not isinstance(node, c_ast.Compound | c_ast.Case | c_ast.Default):
        blocks = [each for each in node if isinstance(each, c_ast.Compound)]
        if any(each not in bodies for each in blocks):
            return "it has statements inside an expression"
    return ""


def _odd_declaration(kernel: Kernel, node: Node) -> str:
    if isinstance(node, c_ast.Typedef | c_ast.EnumeratorList | c_ast.TypeOf):
        return "a function defines a type"
    if isinstance(node, c_ast.Struct | c_ast.Union) and node.decls:
        return "a function defines a type"
    if isinstance(node, c_ast.CompoundLiteral) and isinstance(kernel.types.of(node), Array):
        return "it has an array without a name"
    is_open = isinstance(node, c_ast.ArrayDecl) and node.dim and not kernel.types.value(node.dim)
    if is_open and not kernel.declarations.keys().isdisjoint(variables(node.dim)):
        return "an array's length comes from a variable"
    if isinstance(node, c_ast.Compound):
        declarators = [x.type for x in statements_of(node) if isinstance(x, c_ast.Decl)]
        if any(isinstance(each, c_ast.FuncDecl) for each in declarators):
            return "a function declares another"
    is_an_overload = isinstance(node, c_ast.FuncDef) and "overloadable" in printed(node.decl)
    if is_an_overload and built_ins.is_function(node.decl.name):
        return "it overloads a function of OpenCL's"
    return ""


def _odd_at_file_scope(kernel: Kernel, node: Node) -> str:
    qualifiers = kernel.types.qualifiers
    is_variable = isinstance(node, c_ast.Decl) and not isinstance(node.type, c_ast.FuncDecl)
    if is_variable and node.name and not {"constant", "const"} & qualifiers(node.type):
        return "it has a global variable"
    # A rewrite could not give such a variable its value under a condition.
    parts = [node] if isinstance(node, c_ast.Typedef) else []
    if not isinstance(node, c_ast.FuncDef):
        parts += [x for each in find(node, c_ast.Struct, c_ast.Union) for x in each.decls or ()]
    for part in parts:
        is_a_sampler = kernel.types.of(part) == Opaque("sampler_t")
        if "const" in qualifiers(getattr(part, "type", None)) and not is_a_sampler:
            return "a type has const built in"
    return ""


def _hides_a_pointer(kernel: Kernel, node: Node) -> bool:
    types = kernel.types
    match node:
        case c_ast.Decl():
            c_type = types.of(node)
            if isinstance(c_type, Pointer) and isinstance(node.init, c_ast.InitList):
                return True
            is_named_array = isinstance(c_type, Array) and isinstance(node.type, c_ast.TypeDecl)
            if is_named_array and node.name not in kernel.declarations:
                # A parameter whose typedef is an array is a pointer, and looks like none.
                return types.qualifiers(node.type).isdisjoint({"local", "constant"})
            return _holds_pointers(c_type.to if isinstance(c_type, Pointer) else c_type, set())
        case c_ast.Cast() if isinstance(types.of(node), Pointer):
            return not kernel.is_address(node.expr) and types.value(node.expr) != 0
        case c_ast.ArrayRef():
            whole = types.of(node.name)
            return whole == UNKNOWN or (isinstance(whole, Number) and whole.lanes == 1)
        case c_ast.UnaryOp(op="&"):
            return isinstance(types.of(node.expr), Pointer)
    return False


def _holds_pointers(c_type: Type, seen: set[Struct]) -> bool:
    if isinstance(c_type, Struct) and c_type not in seen:
        return any(_holds_pointers(each, {*seen, c_type}) for each in c_type.fields.values())
    if isinstance(c_type, Array):
        return _holds_pointers(c_type.to, seen)
    return isinstance(c_type, Pointer)


def require_no_waiting(kernel: Kernel) -> None:
    """A work-item that waits for another would wait for ever if the two were merged."""
    has_atomics = any(map(ATOMIC.fullmatch, kernel.called_by(kernel.function)))
    for node in (*kernel.outermost, *_all_nodes(kernel)):
        if _WAITS.fullmatch(called_name(node)):
            raise ObstacleError("work-items may wait for each other", node)
        if isinstance(node, LOOPS) and _uses_an_atomic_result(kernel, node):
            raise ObstacleError("a loop may wait for another work-item", node)
        if isinstance(node, c_ast.TypeDecl) and "volatile" in kernel.types.qualifiers(node):
            is_local = "local" in kernel.types.qualifiers(node)
            # The atomic functions take volatile pointers, so many kernels declare them so.
            if is_local or not has_atomics or _reads_volatile_memory(kernel):
                raise ObstacleError("it has volatile memory", node)


def _uses_an_atomic_result(kernel: Kernel, loop: Node) -> bool:
    for region in kernel.types.with_callees(loop):
        used_as_values = {*find(region, c_ast.FuncCall)} - {*all_statements(region)}
        if any(ATOMIC.fullmatch(called_name(each)) for each in used_as_values):
            return True
    return False


def _reads_volatile_memory(kernel: Kernel) -> bool:
    nodes = [*_all_nodes(kernel)]
    addresses = {x.expr for x in nodes if is_unary(x, "&")}
    for node in nodes:
        if isinstance(node, c_ast.ArrayRef | c_ast.UnaryOp) and node not in addresses:
            whole = kernel.types.of(next(iter(node)))
            if isinstance(whole, Pointer) and "volatile" in whole.qualifiers:
                return True
    return False
