"""Recognises loops that count up, and those whose iterations may run in any order."""

from dataclasses import dataclass
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc.printing import printed
from tuner.clc.tree import Node, arguments_of, call, called_name, cast, replaced, walk
from tuner.clc.types import Dtype, Number, usual_dtype, usual_type
from tuner.rewriting.comments import as_remainder
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.strides import Strides
from tuner.rewriting.syntax import (
    ObstacleError,
    code,
    declared,
    escaping_jumps,
    expression,
    new_value,
    number,
    operands,
    plus,
    statements_of,
    target_of,
    variables,
    without_notes,
)

_EXTREMES = ("fmin", "fmax", "min", "max")


@dataclass(frozen=True)
class CountedLoop:
    """`for (T counter = start; counter < end; counter++)`, which nothing leaves early."""

    node: Node
    declaration: Node
    end: Node

    @property
    def counter(self) -> str:
        return str(self.declaration.name)

    @property
    def start(self) -> Node:
        return self.declaration.init

    @property
    def body(self) -> list[Node]:
        return statements_of(self.node.stmt)

    def in_steps(self, kernel: Kernel, count: int, body: list[Node]) -> list[Node]:
        """A loop whose `body` does `count` iterations at once, and then the loop for the rest."""
        c_type, stop = kernel.types.of(self.declaration), kernel.names.new(f"{self.counter}_stop")
        start = (
            self.start if kernel.types.of(self.start) == c_type else cast(str(c_type), self.start)
        )
        first, last = kernel.types.value(start), kernel.types.value(self.end)
        if first is None or last is None:
            text = f"$start < $end ? $end - ($end - $start) % {count} : $start"
            value = expression(text, start=start, end=self.end)
        else:
            value = number(first + max(last - first, 0) // count * count)
        header = f"for (; {self.counter} < {stop}; {self.counter} += {count})"
        declaration, whole = code(
            f"const {c_type} {stop} = $value; {header} {{ $body; }}", value=value, body=body
        )
        whole.init = c_ast.DeclList([self.declaration])
        if first is not None and last is not None and (last - first) % count == 0:
            return [declaration, whole]
        rest = replaced(
            self.node, init=c_ast.DeclList([replaced(self.declaration, init=c_ast.ID(stop))])
        )
        return [declaration, whole, *as_remainder([rest])]


def counted(kernel: Kernel, loop: Node) -> CountedLoop:
    if not (_counts_up(kernel, loop) and _has_fixed_bounds(kernel, loop)):
        raise ObstacleError(
            "the loop has no counter of its own that goes up by 1 to a fixed end", loop
        )
    if jumps := escaping_jumps(loop.stmt):
        raise ObstacleError("the loop has a break or a continue", jumps[0])
    end = loop.cond.right
    if loop.cond.op == "<=":
        compared = usual_type(kernel.types.of(loop.cond.left), kernel.types.of(end))
        end = plus(end if compared == kernel.types.of(end) else cast(str(compared), end), 1)
    return CountedLoop(loop, loop.init.decls[0], end)


def _counts_up(kernel: Kernel, loop: Node) -> bool:
    first = statements_of(loop.init) if isinstance(loop, c_ast.For) else []
    if len(first) != 1 or not isinstance(first[0], c_ast.Decl) or first[0].init is None:
        return False
    name, test, step = first[0].name, loop.cond, loop.next
    if not (isinstance(test, c_ast.BinaryOp) and test.op in ("<", "<=") and target_of(step)):
        return False
    return (
        printed(test.left) == printed(target_of(step)) == name
        and printed(new_value(step)) == f"{name} + 1"
        and name not in (*kernel.assigned(loop.stmt), *kernel.escaped)
    )


def _has_fixed_bounds(kernel: Kernel, loop: Node) -> bool:
    """The rewrites compute the start and the end several times, and in several work-items."""
    counter, end = loop.init.decls[0], loop.cond.right
    dtype, other = kernel.dtype(counter), kernel.dtype(end)
    if dtype is None or other is None or "f" in (dtype.kind, other.kind) or dtype.itemsize < 4:
        return False
    # Compared with an unsigned end, a negative counter would be huge.
    is_mixed = dtype.kind == "i" and usual_dtype(dtype, other).kind == "u"
    start = kernel.types.value(counter.init)
    if is_mixed and (start is None or start < 0):
        return False
    if "barrier" in kernel.called_by(loop) and kernel.reads_memory(end):
        return False
    read = kernel.memory_used(counter.init) | kernel.memory_used(end)
    is_unchanged = read.isdisjoint(kernel.memory_written(loop))
    return is_unchanged and kernel.is_pure(counter.init) and kernel.is_invariant(end, loop)


class Reduction(NamedTuple):
    """A variable that a loop only adds to, or in which it keeps the least or the greatest value."""

    name: str
    dtype: Dtype
    # "+", a function such as "fmax", or the ">" of `if (x > most) most = x;`.
    op: str

    def of_both(self, left: Node, right: Node) -> Node:
        if self.op in _EXTREMES:
            return call(self.op, left, right)
        if self.op == "+":
            return c_ast.BinaryOp("+", left, right)
        return expression(f"$right {self.op} $left ? $right : $left", left=left, right=right)

    def first_part(self) -> Node:
        """What a part of the total starts from. -0 is the float that changes no sum."""
        if self.op != "+":
            return c_ast.ID(self.name)
        return expression("-0.0f" if self.dtype.kind == "f" else "0")

    def as_its_type(self, node: Node) -> Node:
        return cast(str(Number(self.dtype)), node)


def reductions_of(kernel: Kernel, loop: CountedLoop) -> list[Reduction]:
    """Raises unless these totals are all that passes from one iteration to the next."""
    body = loop.node.stmt
    if kernel.has_effects_per_run(body) or "barrier" in kernel.called_by(body):
        raise ObstacleError("the order of the loop's iterations may matter", loop.node)
    if (kernel.escaped - declared(body)) & {*variables(body)} or _has_private_pointer(kernel, body):
        raise ObstacleError("the loop may change a variable through a pointer", loop.node)
    _require_own_elements(kernel, loop)
    carried = dict.fromkeys(x for x in kernel.assigned(body) if x not in declared(body))
    return [_total(kernel, name, body) for name in carried]


def _has_private_pointer(kernel: Kernel, body: Node) -> bool:
    return any(kernel.is_access(each) and not kernel.memory_of(each) for each in walk(body))


def _require_own_elements(kernel: Kernel, loop: CountedLoop) -> None:
    """Each iteration may have one element of its own in each buffer that the loop writes."""
    body = loop.node.stmt
    written, strides = kernel.memory_written(body), Strides(kernel, {loop.counter: 1}, loop.body)
    forms: dict[str, str] = {}
    for node in walk(body):
        if called_name(node):
            places = filter(kernel.is_address, arguments_of(node))
            memory = {name for place in places for name in kernel.memory_of(place)}
        else:
            memory = {*kernel.memory_of(node)} if kernel.is_access(node) else set()
        for name in memory & written:
            form = kernel.expanded(node, declared(body))
            is_own = isinstance(node, c_ast.ArrayRef) and bool(strides.of_address(node))
            is_own = is_own and kernel.is_invariant(form, loop.node, but_for=[loop.counter])
            is_own = is_own and not any(map(kernel.reads_memory, operands(form)))
            if not is_own or forms.setdefault(name, printed(form)) != printed(form):
                raise ObstacleError("the loop's iterations may use the same element", node)


def _total(kernel: Kernel, name: str, body: Node) -> Reduction:
    statements = [x for y in walk(body) if isinstance(y, c_ast.Compound) for x in statements_of(y)]
    updates = {each: op for each in statements if (op := _update(kernel, name, each))}
    inner = {x for each in updates for x in walk(each) if x is not each}
    uses = sum(variables(each).count(name) for each in updates if each not in inner)
    declaration = kernel.declarations.get(name)
    dtype = declaration and kernel.dtype(declaration)
    is_a_number = dtype is not None and dtype.kind != "b" and dtype.name != "float16"
    if not is_a_number or len({*updates.values()}) != 1 or uses != variables(body).count(name):
        use = next(x for x in walk(body) if isinstance(x, c_ast.ID) and x.name == name)
        raise ObstacleError(f"each iteration needs the {name} of the one before", use)
    assert dtype is not None
    return Reduction(name, dtype, next(iter(updates.values())))


def _update(kernel: Kernel, name: str, statement: Node) -> str:
    """The `op` of a total, if the statement adds a term to it and does nothing else with it."""
    if isinstance(statement, c_ast.If):
        return _conditional_update(kernel, name, statement)
    target = target_of(statement)
    if target is None or printed(target) != name:
        return ""
    value = new_value(statement)
    if variables(value).count(name) != 1 or not kernel.is_pure(value):
        return ""
    function = "" if called_name(value) in kernel.types.functions else called_name(value)
    if function in _EXTREMES:
        is_direct = name in map(printed, arguments_of(value))
        return function if is_direct and kernel.dtype(value) == kernel.dtype(target) else ""
    # An integer that gets a float is rounded at each step.
    if kernel.is_integer(target) != kernel.is_integer(value):
        return ""
    return "+" if _adds_to(kernel, name, value) else ""


def _adds_to(kernel: Kernel, name: str, value: Node) -> bool:
    if called_name(value) in {"fma", "mad"} - {*kernel.types.functions}:
        return _adds_to(kernel, name, arguments_of(value)[-1])
    if isinstance(value, c_ast.BinaryOp) and value.op in ("+", "-"):
        sides = [value.left, value.right] if value.op == "+" else [value.left]
        return any(_adds_to(kernel, name, side) for side in sides)
    return isinstance(value, c_ast.ID) and value.name == name


def _conditional_update(kernel: Kernel, name: str, branch: Node) -> str:
    body, test = without_notes(statements_of(branch.iftrue)), branch.cond
    if branch.iffalse or len(body) != 1 or not isinstance(body[0], c_ast.Assignment):
        return ""
    target, value = body[0].lvalue, body[0].rvalue
    if printed(target) != name or body[0].op != "=" or name in variables(value):
        return ""
    if kernel.dtype(target) != kernel.dtype(value) or not kernel.is_pure(value):
        return ""
    for op, mirrored in ((">", "<"), ("<", ">")):
        forms = (c_ast.BinaryOp(op, value, target), c_ast.BinaryOp(mirrored, target, value))
        if printed(test) in map(printed, forms):
            return op
    return ""
