"""Reads a user's line: which arrays it reads, at which offsets, and which it writes."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, NoReturn

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.editing import replaced, rewritten
from tuner.clc.inference import TreeTypes
from tuner.clc.reading import ANY_DEVICE, option_macros, read, without_comments
from tuner.clc.tree import (
    INCREMENTS,
    LOOPS,
    Node,
    SourceError,
    arguments_of,
    called_name,
    changed_by,
    deep_trees,
    find,
    is_unary,
    line_number,
    parameters_of,
    terms,
    walk,
)
from tuner.clc.types import Array, Number, Pointer, has_floats
from tuner.errors import RequestError
from tuner.space.source import AS_WRITTEN, Includes, origin_mark, split_options

MOST_CHARACTERS, MOST_ARRAYS, MOST_OFFSET, MOST_TAPS = 20_000, 12, 31, 512
# The function that holds the line's statements, at the end of its tree.
FUNCTION = "cltune_line"
_CODE = "your code"
_PYTHON = "This is OpenCL C, and not Python. Write &&, ||, ! and pow(x, y)."
_EXPRESSIONS = (
    c_ast.ID,
    c_ast.Constant,
    c_ast.UnaryOp,
    c_ast.BinaryOp,
    c_ast.TernaryOp,
    c_ast.Cast,
    c_ast.FuncCall,
    c_ast.ArrayRef,
    c_ast.StructRef,
    c_ast.ExprList,
)
_STEPS, _DIVISIONS = ("+", "-", "+=", "-=", *INCREMENTS), ("/", "%", "/=", "%=")

# The names that are sure to have been assigned, whichever way the code took.
Assigned = frozenset[str]


class Tap(NamedTuple):
    """One value that a line reads. Outside a stencil, its offset is empty."""

    array: str
    offset: tuple[int, ...]

    @property
    def name(self) -> str:
        """What the rewritten line calls it. The element itself keeps the array's name."""
        steps = (f"m{-n}" if n < 0 else str(n) for n in self.offset)
        return "_".join([self.array, "at", *steps]) if any(self.offset) else self.array


@dataclass(frozen=True)
class LineText:
    """A line as the user gave it."""

    statements: str
    preamble: str
    options: str | Sequence[str]
    scalars: Collection[str]
    has_offsets: bool = False
    # If the last statement is a bare expression, it is assigned to this name.
    result: str = ""

    @cached_property
    def source(self) -> str:
        """The preamble, and then the statements as a function, with marks for error messages."""
        folders = [Path(), *map(Path, split_options(self.options)[1])]
        label, lines = "your preamble", self.statements.split("\n")
        preamble = origin_mark(label, 1) + Includes(folders).expand(self.preamble, label)
        # An error at the function's own braces shows the first or the last line.
        return (
            f"{preamble}\n"
            f"{origin_mark(_CODE, 1)}void {FUNCTION}(void) {{{AS_WRITTEN}{lines[0]} \n"
            f"{origin_mark(_CODE, 1)}{self.statements}\n"
            f"{origin_mark(_CODE, len(lines))};}}{AS_WRITTEN}{lines[-1]} \n"
        )


@dataclass(frozen=True)
class Line:
    given: LineText
    # The preamble and the function, with a tap's name in place of each `u[-1,0]`.
    tree: Node
    # Each in the order of first use. An array that changes in place is in both.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    taps: tuple[Tap, ...]
    # The number of offsets in a tap.
    rank: int
    # What the preamble declares.
    own_names: tuple[str, ...]
    # False if some values could make it hang or crash.
    is_safe_for_all_values: bool

    @property
    def fresh_outputs(self) -> list[str]:
        return [name for name in self.outputs if name not in self.inputs]

    @property
    def arrays(self) -> list[str]:
        return [*self.inputs, *self.fresh_outputs]

    @property
    def summary(self) -> str:
        return " ".join(without_comments(self.given.statements).split())

    @property
    def is_a_bare_array(self) -> bool:
        """As in `reduce("x")`."""
        first, *rest = self.tree.ext[-1].body.block_items
        return not rest and isinstance(getattr(first, "rvalue", None), c_ast.ID)

    @property
    def macros(self) -> list[str]:
        """Those from the options. The compiler defines them too, also for the generated code."""
        names = option_macros(split_options(self.given.options)[0])
        return [name.partition("(")[0] for name in names]

    def reach(self, axis: int) -> int:
        return max(abs(tap.offset[axis]) for tap in self.taps)


@deep_trees()
def read_line(given: LineText, device_macros: Sequence[str] = ANY_DEVICE) -> Line:
    if len(given.statements) + len(given.preamble) > MOST_CHARACTERS:
        raise RequestError(
            f"The line and its preamble have over {MOST_CHARACTERS:,} characters. "
            "For a longer kernel, use tuner.define."
        )
    statements, preamble = (
        text.lstrip("\ufeff").replace("\r\n", "\n") for text in (given.statements, given.preamble)
    )
    given = replace(given, statements=statements, preamble=preamble)
    try:
        tree = read(given.source, split_options(given.options)[0], device_macros)
    except SourceError as error:
        if re.search(r"\b(and|or|not)\b|\bif\b[^(]+\belse\b", without_comments(error.text)):
            error.cause = _PYTHON
        raise
    line = _LineReader(given, tree).line()
    if cause := _fault_of(line):
        raise RequestError(f"The line {cause}\n    {line.summary}")
    return line


def _fault_of(line: Line) -> str:
    if not line.outputs:
        return "assigns to no array. Write it as in: out = 2 * x"
    if not line.inputs:
        return "reads no array, so nothing tells its size. Write it as in: out = 2 * x"
    if line.given.has_offsets and not line.rank:
        return "has no offset, so nothing tells its dimensions. Write one as in u[-1,0]."
    if len(line.arrays) > MOST_ARRAYS or len(line.taps) > MOST_TAPS:
        return f"may have at most {MOST_ARRAYS} arrays and read {MOST_TAPS} values. Split it."
    # A scalar may be used only in a macro, or only on some devices.
    words = re.findall(r"\w+", f"{without_comments(line.given.source)} {line.given.options}")
    if unused := [name for name in line.given.scalars if name not in words]:
        return f"does not use the scalar {unused[0]!r}. Check its spelling, or leave it out."
    return ""


class _LineReader:
    def __init__(self, given: LineText, tree: Node) -> None:
        self._given, self._tree = given, tree
        self._rank: int | None = None
        # The offsets of each name that stands for an element of an array.
        self._taps: dict[Node, Tap] = {}

    def _refuse(self, node: Node, cause: str) -> NoReturn:
        raise SourceError(cause, self._given.source, line_number(node))

    def line(self) -> Line:
        *preamble, function = self._tree.ext
        if not (isinstance(function, c_ast.FuncDef) and function.decl.name == FUNCTION):
            self._refuse(function, "A } closes nothing. Check its brackets.")
        function = self._with_result(function)
        self._types = TreeTypes(c_ast.FileAST([*preamble, function]))
        self._check(function)
        function = rewritten(function, self._with_taps)
        tree = c_ast.FileAST([*preamble, function])
        types = TreeTypes(tree)

        def name_of(node: Node) -> str:
            if node in self._taps:
                return self._taps[node].array
            return node.name if node in self._free and node.name in self._given.scalars else ""

        uses = _Uses(function.body, name_of, types)
        self._check_targets(uses.written)
        elements = sorted((node for node in walk(function) if node in self._taps), key=_place)
        taps = [self._taps[node] for node in elements]
        centre = (0,) * (self._rank or 0)
        taps = [Tap(name, offset or centre) for name, offset in taps if name in uses.read_first]
        scalars = self._given.scalars
        return Line(
            given=self._given,
            tree=tree,
            inputs=tuple(dict.fromkeys(tap.array for tap in taps)),
            outputs=tuple(sorted(uses.written, key=lambda name: _place(uses.written[name]))),
            taps=tuple(dict.fromkeys(taps)),
            rank=len(centre),
            own_names=tuple(x for x in types.at_file_scope if x.isidentifier() and x != FUNCTION),
            is_safe_for_all_values=all(
                _is_safe_for_all_values(each, types, scalars)
                for each in types.with_callees(function)
            ),
        )

    def _with_result(self, function: Node) -> Node:
        body = [x for x in function.body.block_items if not isinstance(x, c_ast.EmptyStatement)]
        if self._given.result and body and isinstance(body[-1], _EXPRESSIONS):
            place = next(each.coord for each in walk(body[-1]) if each.coord)
            body[-1] = c_ast.Assignment("=", c_ast.ID(self._given.result, place), body[-1], place)
        return replaced(function, body=replaced(function.body, block_items=body))

    def _check(self, function: Node) -> None:
        for node in find(function, c_ast.Return, c_ast.Goto):
            word = type(node).__name__.lower()
            self._refuse(node, f"The line has a {word}. Assign the result, as in: out = 2 * x")
        for node in find(function, c_ast.BinaryOp):
            is_a_power = node.op == "*" and is_unary(node.right, "*")
            if is_a_power and not isinstance(self._types.of(node.right.expr), Pointer | Array):
                self._refuse(node, _PYTHON)
        for each in self._types.with_callees(function):
            for call in find(each, c_ast.FuncCall):
                name = self._types.built_in_name(call)
                if built_ins.OF_WORK_ITEMS.fullmatch(name):
                    self._refuse(
                        call,
                        f"A line cannot call {name}, because each variant spreads the elements "
                        "over work-items in its own way. For an index, add np.arange(n) as input.",
                    )

    @cached_property
    def _free(self) -> set[Node]:
        """The names that nothing declares: the arrays and the scalars."""
        names = (node for node in self._types.undeclared if isinstance(node, c_ast.ID))
        return {node for node in names if not built_ins.constant(node.name)}

    def _with_taps(self, node: Node) -> Node:
        if node in self._free and node.name not in self._given.scalars:
            self._taps[node] = Tap(node.name, ())
        if not (isinstance(node, c_ast.ArrayRef) and node.name in self._taps):
            return node
        tap = Tap(self._taps[node.name].array, self._offset(node))
        name = c_ast.ID(tap.name, node.coord)
        self._taps[name] = tap
        return name

    def _offset(self, node: Node) -> tuple[int, ...]:
        name, earlier = self._taps[node.name]
        if not self._given.has_offsets:
            cause = (
                f"The line indexes {name}. Write {name} alone. For neighbours, use tuner.stencil."
            )
            self._refuse(node, cause)
        is_a_list = isinstance(node.subscript, c_ast.ExprList)
        stated = node.subscript.exprs if is_a_list else [node.subscript]
        offset = tuple(n for n in map(self._types.value, stated) if n is not None)
        if earlier or len(offset) < len(stated) or len(offset) > 3:
            self._refuse(node, f"Give 1 to 3 whole numbers as offsets, as in {name}[-1,0].")
        if max(map(abs, offset)) > MOST_OFFSET:
            cause = f"The line reaches too far. Use offsets from -{MOST_OFFSET} to {MOST_OFFSET}."
            self._refuse(node, cause)
        if self._rank not in (None, len(offset)):
            cause = (
                f"The line mixes {self._rank} and {len(offset)} offsets. Give as many everywhere."
            )
            self._refuse(node, cause)
        self._rank = len(offset)
        return offset

    def _check_targets(self, written: dict[str, Node]) -> None:
        for name, node in written.items():
            if name in self._given.scalars:
                self._refuse(node, f"The line assigns to the scalar {name}. Use another name.")
            if any(self._taps[node].offset):
                self._refuse(node, f"The line writes a neighbour. Assign to {name} with no offset.")
            if any(tap.array == name and any(tap.offset) for tap in self._taps.values()):
                cause = (
                    f"The line writes {name} while its neighbours are read. Write to another array."
                )
                self._refuse(node, cause)


def _place(name: Node) -> tuple[int, int]:
    return name.coord.line, name.coord.column


# Which names a line reads first, and which it writes


class _Uses:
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

        own = _Uses(function.body, name_of, self._types, [*self._callers, function])
        # What becomes of a pointer that is passed on is not followed.
        may_write = bool(own.written) or "pointer" in own.read_first
        return bool(own.read_first), may_write, "target" in own.always_written


# Where a line may hang or crash


def _is_safe_for_all_values(function: Node, types: TreeTypes, scalars: Collection[str]) -> bool:
    """False if some data could make the function loop for ever, leave an array or divide by 0."""
    counters = {*_counters(function, types)}

    def is_steady(node: Node) -> bool:
        """Whether its value is the same for all data."""
        return all(map(is_a_steady_name, find(node, c_ast.ID)))

    def is_a_steady_name(name: Node) -> bool:
        if name in types.declaration:
            return types.declaration[name] in counters or types.value(name) is not None
        is_a_field_or_function = name not in types.undeclared
        return is_a_field_or_function or name.name in scalars or types.value(name) is not None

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
        return not is_steady(node.subscript)
    if getattr(node, "op", "") in _STEPS:
        return isinstance(types.of(node), Pointer)
    if getattr(node, "op", "") in _DIVISIONS:
        own = types.of(node)
        return isinstance(own, Number) and own.lanes > 1 and not has_floats(own)
    return called_name(node).startswith(("vload", "vstore"))


def _counters(function: Node, types: TreeTypes) -> Iterator[Node]:
    """The variables that a `for` declares, and that its body leaves alone."""
    for loop in find(function, c_ast.For):
        changed = {types.declaration.get(changed_by(node)) for node in walk(loop.stmt)}
        if isinstance(loop.init, c_ast.DeclList):
            yield from (each for each in loop.init.decls if each.init and each not in changed)
