"""Follows a line's code: which names it reads first, which it writes, and whether it may hang."""

from collections.abc import Callable, Collection, Iterator

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.inference import TreeTypes
from tuner.clc.tree import (
    INCREMENTS,
    LOOPS,
    Node,
    arguments_of,
    called_name,
    changed_by,
    find,
    is_unary,
    operands,
    parameters_of,
    target_of,
    terms,
    variables,
    walk,
)
from tuner.clc.types import Number, Pointer, has_floats

_STEPS, _DIVISIONS = ("+", "-", "+=", "-=", *INCREMENTS), ("/", "%", "/=", "%=")

# The names that are sure to have been assigned, whichever way the code took.
Assigned = frozenset[str]


class Uses:
    """Follows every path through `body`. `name_of` gives the name that a node stands for, or ""."""

    def __init__(
        self,
        body: Node,
        name_of: Callable[[Node], str],
        types: TreeTypes,
        callers: Collection[Node] = (),
    ) -> None:
        self._name_of, self._types, self._callers = name_of, types, callers
        # What some path reads before it has assigned it.
        self.read_first: set[str] = set()
        # In order, each with the node of its first assignment.
        self.written: dict[str, Node] = {}
        self._at_breaks: list[Assigned] = []
        self._at_returns: list[Assigned] = []
        self.always_written = self._after(body, frozenset()).intersection(*self._at_returns)

    def _after(self, node: Node | None, before: Assigned) -> Assigned:
        if node is None:
            return before
        if name := self._name_of(node):
            self.read_first |= {name} - before
            return before
        match node:
            case c_ast.Assignment(op="=") if self._name_of(node.lvalue):
                self._write(node.lvalue)
                return self._after(node.rvalue, before) | {self._name_of(node.lvalue)}
            case c_ast.If() | c_ast.TernaryOp():
                tested = self._after(node.cond, before)
                return self._after(node.iftrue, tested) & self._after(node.iffalse, tested)
            case c_ast.BinaryOp(op="&&" | "||"):
                tested = self._after(node.left, before)
                self._after(node.right, tested)
                return tested
            case c_ast.For() | c_ast.While() | c_ast.DoWhile() | c_ast.Switch():
                return self._after_a_block(node, before)
            case c_ast.FuncCall():
                return self._after_a_call(node, before)
        self._write(changed_by(node))
        for child in node:
            before = self._after(child, before)
        if isinstance(node, c_ast.Break | c_ast.Continue):
            self._at_breaks.append(before)
        elif isinstance(node, c_ast.Return | c_ast.Goto):
            self._at_returns.append(before)
        return before

    def _write(self, target: Node | None) -> None:
        if target is not None and (name := self._name_of(target)):
            self.written.setdefault(name, target)

    def _after_a_block(self, node: Node, before: Assigned) -> Assigned:
        outer, self._at_breaks = self._at_breaks, []
        if isinstance(node, c_ast.DoWhile):
            after_the_body = self._after(node.stmt, before).intersection(*self._at_breaks)
            after = self._after(node.cond, after_the_body)
        else:
            started = self._after(getattr(node, "init", None), before)
            after = tested = self._after(node.cond, started)
            cases = [*node.stmt] if isinstance(node, c_ast.Switch) else [node.stmt]
            ends = [self._after(case, tested) for case in cases]
            self._after(getattr(node, "next", None), tested)
            if any(isinstance(case, c_ast.Default) for case in cases):
                after = ends[-1].intersection(*self._at_breaks)
        self._at_breaks = outer
        return after

    def _after_a_call(self, call: Node, before: Assigned) -> Assigned:
        """A function can read or write through a pointer, as `sincos(x, &out)` does."""
        assigned = set()
        for position, argument in enumerate(arguments_of(call)):
            name = self._name_of(argument.expr) if is_unary(argument, "&") else ""
            if not name:
                before = self._after(argument, before)
                continue
            reads, writes, always_writes = self._through_a_pointer(call, position)
            if reads:
                self._after(argument.expr, before)
            if writes:
                self._write(argument.expr)
            if always_writes:
                assigned.add(name)
        return before | assigned

    def _through_a_pointer(self, call: Node, position: int) -> tuple[bool, bool, bool]:
        """Whether the function reads first, may write, and always writes."""
        function = self._types.definition(call)
        if function is None or function in self._callers:
            only_writes = called_name(call) in built_ins.WITH_A_POINTER
            return not only_writes, True, only_writes
        parameter = parameters_of(function)[position : position + 1]

        def is_the_pointer(node: Node) -> bool:
            return self._types.declaration.get(node) in parameter

        def name_of(node: Node) -> str:
            if is_unary(node, "*") and is_the_pointer(node.expr):
                return "target"
            if isinstance(node, c_ast.ArrayRef) and is_the_pointer(node.name):
                return "target"
            return "pointer" if is_the_pointer(node) else ""

        own = Uses(function.body, name_of, self._types, [*self._callers, function])
        # What becomes of a pointer that is passed on is not followed.
        may_write = bool(own.written) or "pointer" in own.read_first
        return bool(own.read_first), may_write, "target" in own.always_written


# Where a line may hang or crash


def is_safe_for_all_values(function: Node, types: TreeTypes, numbers: Collection[str]) -> bool:
    """False if some data could make the function loop for ever, leave an array or divide by 0.

    `numbers` has the names that the line gets and that are no arrays.
    """
    counters = {*loop_counters(function, types)}

    def is_steady(node: Node) -> bool:
        """Whether its value is the same for all data."""
        return all(map(is_a_steady_name, find(node, c_ast.ID)))

    def is_a_steady_name(name: Node) -> bool:
        if name in types.declaration:
            return types.declaration[name] in counters or types.value(name) is not None
        is_a_field_or_function = name not in types.undeclared
        return is_a_field_or_function or name.name in numbers or types.value(name) is not None

    while unsteady := {each for each in counters if not is_steady(each.init)}:
        counters -= unsteady
    return not any(_is_risky(node, types, is_steady) for node in walk(function))


def _is_risky(node: Node, types: TreeTypes, is_steady: Callable[[Node], bool]) -> bool:
    if isinstance(node, c_ast.For) and node.cond and node.next and is_steady(node.next):
        tests = (test for test in terms("&&", node.cond) if find(test, c_ast.ID))
        return not any(map(is_steady, tests))
    if isinstance(node, (c_ast.Goto, *LOOPS)):
        return True
    if isinstance(node, c_ast.ArrayRef):
        # The subscripts of an input are guarded.
        return node.name not in types.undeclared and not is_steady(node.subscript)
    if getattr(node, "op", "") in _STEPS:
        return isinstance(types.of(node), Pointer)
    if getattr(node, "op", "") in _DIVISIONS:
        own = types.of(node)
        return isinstance(own, Number) and own.lanes > 1 and not has_floats(own)
    return called_name(node).startswith(("vload", "vstore"))


def loop_counters(function: Node, types: TreeTypes) -> Iterator[Node]:
    """The variables that a `for` declares, and that its body leaves alone."""
    for loop in find(function, c_ast.For):
        changed = {types.declaration.get(changed_by(node)) for node in walk(loop.stmt)}
        if isinstance(loop.init, c_ast.DeclList):
            yield from (each for each in loop.init.decls if each.init and each not in changed)


# Which names only say where to read


def names_in_values(body: Node, tables: Collection[str]) -> set[str]:
    """Without those that only end up in subscripts of `tables`, as v does in `int i = v; t[i]`."""
    sources: dict[str, set[str]] = {}
    found: set[str] = set()

    def visit(node: Node, into: set[str]) -> None:
        if isinstance(node, c_ast.Decl) and node.init:
            visit(node.init, sources.setdefault(node.name, set()))
        elif isinstance(node, c_ast.ArrayRef) and getattr(node.name, "name", "") in tables:
            into.add(node.name.name)
        elif (target := target_of(node)) and {*variables(target)} <= sources.keys():
            for name in variables(target):
                visit(getattr(node, "rvalue", target), sources[name])
        elif isinstance(node, c_ast.ID):
            into.add(node.name)
        else:
            for each in operands(node):
                visit(each, into)

    visit(body, found)
    while used := found & sources.keys():
        found.update(*(sources.pop(name) for name in used))
    return found
