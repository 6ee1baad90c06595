"""Reads a user's line: which arrays it reads and where, and which it writes."""

import re
from collections.abc import Collection, Mapping, Sequence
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
    Node,
    SourceError,
    changed_by,
    deep_trees,
    find,
    is_unary,
    line_number,
    statements_of,
    walk,
)
from tuner.clc.types import Array, Pointer
from tuner.errors import RequestError
from tuner.frontends.lines.uses import Uses, is_safe_for_all_values, names_in_values
from tuner.space.source import AS_WRITTEN, Includes, origin_mark, split_options

MOST_CHARACTERS, MOST_ARRAYS, MOST_OFFSET, MOST_TAPS = 20_000, 12, 31, 512
# A guard repeats its subscripts, so each level of nesting doubles their code.
MOST_AXES, _MOST_NESTED_SUBSCRIPTS = 8, 6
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
    # That of a reduction. Its last statement may be a bare expression.
    op: str = ""
    # The names of the element's coordinates.
    index: tuple[str, ...] = ()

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
    # The inputs that have subscripts, each with its number of axes. They have no taps.
    tables: Mapping[str, int]
    # The inputs whose values reach an output, and not only a subscript.
    value_inputs: tuple[str, ...]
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
    def element_inputs(self) -> list[str]:
        """The inputs without subscripts."""
        return [name for name in self.inputs if name not in self.tables]

    @property
    def lengths(self) -> list[str]:
        """The names for the lengths of the index's axes and of the tables' axes."""
        return _lengths(self.given.index, self.tables)

    @property
    def summary(self) -> str:
        return " ".join(without_comments(self.given.statements).split())

    @property
    def is_a_bare_array(self) -> bool:
        """As in `reduce("x")`."""
        first, *rest = self.tree.ext[-1].body.block_items
        value = getattr(first, "rvalue", None)
        array = value.name if isinstance(value, c_ast.ArrayRef) else value
        return not rest and isinstance(array, c_ast.ID)

    @property
    def macros(self) -> list[str]:
        """Those from the options. The compiler defines them too, also for the generated code."""
        names = option_macros(split_options(self.given.options)[0])
        return [name.partition("(")[0] for name in names]

    @property
    def table_reads(self) -> list[Node]:
        return [*filter(self.is_a_table_read, walk(self.tree.ext[-1]))]

    def is_a_table_read(self, node: Node) -> bool:
        """Whether it is like `u[y, x]`, in the line's statements or in a lowered form of them."""
        return isinstance(node, c_ast.ArrayRef) and getattr(node.name, "name", "") in self.tables

    def reach(self, axis: int) -> int:
        return max(abs(tap.offset[axis]) for tap in self.taps)


def index_dims(index: Sequence[str]) -> list[str]:
    return [f"{name}_size" for name in index]


def table_dims(name: str, rank: int) -> list[str]:
    return [f"{name}_dim{axis}" for axis in range(rank)]


def _lengths(index: Sequence[str], tables: Mapping[str, int]) -> list[str]:
    of_tables = [dim for name, rank in tables.items() for dim in table_dims(name, rank)]
    return index_dims(index) + of_tables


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
    if not (line.inputs or line.given.index):
        return "reads no array, so nothing tells its size. Write it as in: out = 2 * x"
    if not (line.element_inputs or line.given.index):
        return (
            "has subscripts on every input, so nothing tells its size. Name the coordinates, as "
            'in index="y,x". For offsets from the element, use tuner.stencil.'
        )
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
        self._tables: dict[str, int] = {}

    def _refuse(self, node: Node, cause: str) -> NoReturn:
        raise SourceError(cause, self._given.source, line_number(node))

    def line(self) -> Line:
        *preamble, function = self._tree.ext
        if not (isinstance(function, c_ast.FuncDef) and function.decl.name == FUNCTION):
            self._refuse(function, "A } closes nothing. Check its brackets.")
        function = self._with_result(function)
        self._types = TreeTypes(c_ast.FileAST([*preamble, function]))
        self._check(function)
        if not self._given.has_offsets:
            self._find_tables(function)
        self._numbers = {*self._given.scalars, *self._given.index}
        self._numbers.update(_lengths(self._given.index, self._tables))
        if self._tables or self._given.index:
            self._check_declarations(function)
        function = rewritten(function, self._with_taps)
        tree = c_ast.FileAST([*preamble, function])
        types = TreeTypes(tree)

        def name_of(node: Node) -> str:
            if node in self._taps:
                return self._taps[node].array
            return node.name if node in self._free and node.name in self._numbers else ""

        uses = Uses(function.body, name_of, types)
        self._check_targets(uses.written)
        elements = sorted((node for node in walk(function) if node in self._taps), key=_place)
        taps = [self._taps[node] for node in elements]
        centre = (0,) * (self._rank or 0)
        taps = [Tap(name, offset or centre) for name, offset in taps if name in uses.read_first]
        tables = [node for node in self._free if node.name in self._tables]
        read = [*tables, *(node for node in elements if name_of(node) in uses.read_first)]
        inputs = dict.fromkeys(name_of(node) or node.name for node in sorted(read, key=_place))
        in_values = names_in_values(function.body, self._tables) if self._tables else inputs
        return Line(
            given=self._given,
            tree=tree,
            inputs=tuple(inputs),
            outputs=tuple(sorted(uses.written, key=lambda name: _place(uses.written[name]))),
            taps=tuple(dict.fromkeys(taps)),
            rank=len(centre),
            tables={name: self._tables[name] for name in inputs if name in self._tables},
            value_inputs=tuple(name for name in inputs if name in in_values),
            own_names=tuple(x for x in types.at_file_scope if x.isidentifier() and x != FUNCTION),
            is_safe_for_all_values=all(
                is_safe_for_all_values(each, types, self._numbers)
                for each in types.with_callees(function)
            ),
        )

    def _with_result(self, function: Node) -> Node:
        body = [x for x in function.body.block_items if not isinstance(x, c_ast.EmptyStatement)]
        if self._given.op and body and isinstance(body[-1], _EXPRESSIONS):
            place = next(each.coord for each in walk(body[-1]) if each.coord)
            body[-1] = c_ast.Assignment("=", c_ast.ID("out", place), body[-1], place)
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
                        "over work-items in its own way. Name the element's coordinates with "
                        'index=, as in index="y,x".',
                    )

    @cached_property
    def _free(self) -> set[Node]:
        """The names that nothing declares: the arrays and the scalars."""
        names = (node for node in self._types.undeclared if isinstance(node, c_ast.ID))
        return {node for node in names if not built_ins.constant(node.name)}

    def _find_tables(self, function: Node) -> None:
        """The names that have subscripts."""
        reads = [node for node in find(function, c_ast.ArrayRef) if node.name in self._free]
        for node in reads:
            name, count = node.name.name, len(statements_of(node.subscript))
            if name in self._given.scalars or name in self._given.index:
                self._refuse(node, f"{name} is a number, so it takes no subscript.")
            if self._tables.setdefault(name, count) != count or count > MOST_AXES:
                cause = (
                    f"Give {name} one subscript for each axis, everywhere, and at most {MOST_AXES}."
                )
                self._refuse(node, cause)
            self._check_subscripts(node)
        subscripted = {node.name for node in reads}
        for node in walk(function):
            if isinstance(node, c_ast.ArrayRef) and node.name in reads:
                self._refuse(node, "Give all subscripts in one bracket, as in u[y, x].")
            self._check_table_use(node, subscripted)

    def _check_subscripts(self, read: Node) -> None:
        if any(changed_by(each) for each in walk(read.subscript)):
            self._refuse(read, "A subscript changes a variable. Do that in a statement before it.")
        if _nesting(read) > _MOST_NESTED_SUBSCRIPTS:
            cause = f"Subscripts are nested over {_MOST_NESTED_SUBSCRIPTS} deep. Use a variable."
            self._refuse(read, cause)
        values = [self._types.value(each) for each in statements_of(read.subscript)]
        if not self._given.index and any(value is not None and value < 0 for value in values):
            self._refuse(
                read,
                "A negative subscript is outside the array, and does not count from its end. For "
                f"the last element, write {read.name.name}_dim0 - 1. For offsets from the element, "
                "use tuner.stencil.",
            )

    def _check_table_use(self, node: Node, subscripted: Collection[Node]) -> None:
        target: Node = changed_by(node)
        target = target.name if isinstance(target, c_ast.ArrayRef) else target
        if target in self._free and target.name in self._tables:
            self._refuse(
                node,
                f"{target.name} has subscripts, so it can only be read. Assign to an array without "
                'subscripts. To write channels, give them an axis, as in index="y,x,c".',
            )
        is_bare = node in self._free and node.name in self._tables and node not in subscripted
        if is_bare and self._tables[node.name] != len(self._given.index):
            cause = (
                f"{node.name} is read with subscripts and without. Give it subscripts everywhere, "
                "or pass the array twice under two names. For neighbours, use tuner.stencil."
            )
            self._refuse(node, cause)

    def _check_declarations(self, function: Node) -> None:
        """A guard would take the wrong one of two things with the same name."""
        of_tables = {*self._tables, *_lengths((), self._tables)}
        of_tables |= {f"{name}_cval" for name in self._tables}
        for name, node in self._types.at_file_scope.items():
            if name in of_tables | self._numbers:
                self._refuse(node, f"The line gets {name} from its call. Choose another name.")
        subscripted = {node.name for node in find(function, c_ast.ArrayRef)}
        has_a_bare_table = any(node.name in self._tables for node in self._free - subscripted)
        for node in find(function, c_ast.Decl, c_ast.Enumerator):
            if node.name in of_tables:
                self._refuse(node, f"The name {node.name} belongs to an input. Choose another.")
            if node.name in self._given.index and has_a_bare_table:
                self._refuse(node, f"The name {node.name} is a coordinate. Choose another.")

    def _with_taps(self, node: Node) -> Node:
        if node in self._free and node.name in self._tables:
            # Without subscripts, it is the element at the index.
            own = c_ast.ExprList([c_ast.ID(name, node.coord) for name in self._given.index])
            return c_ast.ArrayRef(node, own, node.coord)
        if isinstance(node, c_ast.ArrayRef) and isinstance(node.name, c_ast.ArrayRef):
            table = node.name.name
            return replaced(node, name=table) if table in self._free else node
        if node in self._free and node.name not in self._numbers:
            self._taps[node] = Tap(node.name, ())
        if not (isinstance(node, c_ast.ArrayRef) and node.name in self._taps):
            return node
        tap = Tap(self._taps[node.name].array, self._offset(node))
        name = c_ast.ID(tap.name, node.coord)
        self._taps[name] = tap
        return name

    def _offset(self, node: Node) -> tuple[int, ...]:
        name, earlier = self._taps[node.name]
        stated = statements_of(node.subscript)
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
            if name in self._numbers:
                kind = "scalar" if name in self._given.scalars else "index or length"
                self._refuse(node, f"The line assigns to the {kind} {name}. Use another name.")
            if any(self._taps[node].offset):
                self._refuse(node, f"The line writes a neighbour. Assign to {name} with no offset.")
            if any(tap.array == name and any(tap.offset) for tap in self._taps.values()):
                cause = (
                    f"The line writes {name} while its neighbours are read. Write to another array."
                )
                self._refuse(node, cause)


def _place(name: Node) -> tuple[int, int]:
    return name.coord.line, name.coord.column


def _nesting(node: Node) -> int:
    deepest = max(map(_nesting, node), default=0)
    return deepest + 1 if isinstance(node, c_ast.ArrayRef) else deepest
