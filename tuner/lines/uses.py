"""What a line does with its names: which it reads first, which it writes, and where it may hang."""

from collections.abc import Callable, Collection, Iterator

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.inference import Types
from tuner.clc.tree import (
    INCREMENTS,
    LOOPS,
    Node,
    arguments_of,
    called_name,
    changed_by,
    find,
    parameters_of,
    walk,
)
from tuner.clc.types import Number, Pointer, Type

# The names that are sure to have been assigned, whichever way the code took.
Assigned = frozenset[str]
_STEPS, _DIVISIONS = ("+", "-", "+=", "-=", *INCREMENTS), ("/", "%", "/=", "%=")


class Uses:
    """Follows every path through `body`. `name_of` gives the name that a node stands for, or ""."""

    def __init__(
        self,
        body: Node,
        name_of: Callable[[Node], str],
        types: Types,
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
            after = self._after(
                node.cond, self._after(node.stmt, before).intersection(*self._at_breaks)
            )
        else:
            after = tested = self._after(
                node.cond, self._after(getattr(node, "init", None), before)
            )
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
            is_an_address = isinstance(argument, c_ast.UnaryOp) and argument.op == "&"
            name = self._name_of(argument.expr) if is_an_address else ""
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
            if isinstance(node, c_ast.UnaryOp) and node.op == "*" and is_the_pointer(node.expr):
                return "target"
            if isinstance(node, c_ast.ArrayRef) and is_the_pointer(node.name):
                return "target"
            return "pointer" if is_the_pointer(node) else ""

        own = Uses(function.body, name_of, self._types, [*self._callers, function])
        # What becomes of a pointer that is passed on is not followed.
        may_write = bool(own.written) or "pointer" in own.read_first
        return bool(own.read_first), may_write, "target" in own.always_written


def functions_used(function: Node, types: Types) -> list[Node]:
    """The function, and each one of the tree that it can reach."""
    used = [function]
    for each in used:
        for call in find(each, c_ast.FuncCall):
            used += [x for x in types.functions.get(called_name(call), []) if x not in used]
    return used


def is_safe_for_all_values(function: Node, types: Types, scalars: Collection[str]) -> bool:
    """False if some data could make the function loop for ever, leave an array or divide by 0."""
    counters = {*_counters(function, types)}

    def is_steady(node: Node) -> bool:
        """Whether its value is the same for all data."""
        names = (
            each
            for each in find(node, c_ast.ID)
            if each in types.declaration or each in types.undeclared
        )
        return all(
            types.declaration.get(name) in counters
            or types.value(name) is not None
            or (name.name in scalars and name not in types.declaration)
            for name in names
        )

    def is_counted(loop: Node) -> bool:
        if not (isinstance(loop, c_ast.For) and loop.cond and loop.next and is_steady(loop.next)):
            return False
        return any(find(test, c_ast.ID) and is_steady(test) for test in _joined_by_and(loop.cond))

    while unsteady := {each for each in counters if not is_steady(each.init)}:
        counters -= unsteady
    for node in walk(function):
        if isinstance(node, c_ast.Goto) or called_name(node).startswith(("vload", "vstore")):
            return False
        if isinstance(node, LOOPS) and not is_counted(node):
            return False
        if isinstance(node, c_ast.ArrayRef) and not is_steady(node.subscript):
            return False
        if getattr(node, "op", "") in _STEPS and isinstance(types.of(node), Pointer):
            return False
        if getattr(node, "op", "") in _DIVISIONS and _is_a_vector_of_integers(types.of(node)):
            return False
    return True


def _is_a_vector_of_integers(own: Type) -> bool:
    return isinstance(own, Number) and own.lanes > 1 and own.dtype.kind != "f"


def _counters(function: Node, types: Types) -> Iterator[Node]:
    """The variables that a `for` declares, and that its body leaves alone."""
    for loop in find(function, c_ast.For):
        changed = {types.declaration.get(changed_by(node)) for node in walk(loop.stmt)}
        if isinstance(loop.init, c_ast.DeclList):
            yield from (each for each in loop.init.decls if each.init and each not in changed)


def _joined_by_and(test: Node) -> list[Node]:
    if isinstance(test, c_ast.BinaryOp) and test.op == "&&":
        return [*_joined_by_and(test.left), *_joined_by_and(test.right)]
    return [test]
