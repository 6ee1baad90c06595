"""A kernel in normal form, and what its statements read and change.

In that form each variable has a name of its own, so the analyses can go by names. Each body is a
block, no argument is changed, and there is no `return`. `normal_form.py` makes it. A kernel that is
not `is_analysable` keeps its returns, and `grid.py` adds some at the edges.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from pycparser import c_ast

from tuner.clc.editing import block, cast, replaced, substituted
from tuner.clc.inference import TreeTypes
from tuner.clc.tree import (
    LOOPS,
    Node,
    arguments_of,
    called_name,
    called_names,
    declared,
    find,
    is_unary,
    operands,
    parameters_of,
    statements_of,
    target_of,
    variables,
    walk,
)
from tuner.clc.types import (
    UNKNOWN,
    Array,
    Dtype,
    Number,
    Opaque,
    Pointer,
    Type,
    has_floats,
    named_type,
)

ATOMIC = re.compile(r"atom(ic)?_\w+")
_READS_MEMORY = re.compile(r"vload\w+|read_image\w+|cltune_load_\w+")
_ONLY_LOOKS = re.compile(r"vload\w+|read_image\w+|get_image_\w+|prefetch|cltune_(load|gather)_\w+")
# Stands for what `printf` writes to.
_OUTPUT = "the terminal"
# Each level of variables can double the size of an expression that is written out.
_MOST_LEVELS = 6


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


class _KernelTypes(TreeTypes):
    def _result(self, call: Node) -> Type:
        if called_name(call).startswith("cltune_load_"):
            return named_type(called_name(call).rpartition("_")[2]) or UNKNOWN
        return super()._result(call)

    def _declared(self, node: Node) -> Type | None:
        # Each compiler picks the integer type of an enum's variables, so no rewrite may assume one.
        return Opaque("enum") if isinstance(node, c_ast.Enum) else super()._declared(node)


@dataclass(frozen=True, eq=False)
class Kernel:
    # The types, constants and functions that it uses.
    file_scope: tuple[Node, ...]
    function: Node
    # What OpenCL allows only in a kernel's outermost block, such as local arrays.
    outermost: tuple[Node, ...]
    # For each argument that is a pointer or an image, the buffers that it may be.
    buffers: Mapping[str, frozenset[str]]
    names: NameSupply

    @property
    def body(self) -> list[Node]:
        return statements_of(self.function.body)

    @cached_property
    def loops(self) -> list[Node]:
        return find(self.function.body, *LOOPS)

    def with_body(self, statements: Iterable[Node]) -> "Kernel":
        return replace(self, function=replaced(self.function, body=block(statements)))

    def with_own_names(self) -> "Kernel":
        """A copy for one variant, so that its names do not depend on the variants before it."""
        return replace(self, names=NameSupply(self.names.taken))

    def with_outermost(self, declarations: Iterable[Node]) -> "Kernel":
        return replace(self, outermost=(*self.outermost, *declarations))

    @property
    def parameters(self) -> list[Node]:
        return parameters_of(self.function)

    def with_parameters(self, parameters: Iterable[Node]) -> "Kernel":
        declaration = self.function.decl
        signature = replaced(declaration.type, args=c_ast.ParamList([*parameters]))
        function = replaced(self.function, decl=replaced(declaration, type=signature))
        return replace(self, function=function)

    @cached_property
    def types(self) -> TreeTypes:
        return _KernelTypes(c_ast.FileAST([*self.file_scope, *self.outermost, self.function]))

    def dtype(self, node: Node) -> Dtype | None:
        return self.types.dtype(node)

    def is_integer(self, node: Node) -> bool:
        dtype = self.dtype(node)
        return dtype is not None and dtype.kind in "iub"

    def is_address(self, node: Node) -> bool:
        c_type = self.types.of(node)
        is_image = isinstance(c_type, Opaque) and c_type.name.startswith("image")
        return is_image or isinstance(c_type, Pointer | Array)

    def addresses_in(self, call: Node) -> list[Node]:
        return [*filter(self.is_address, arguments_of(call))]

    # Variables

    @cached_property
    def declarations(self) -> dict[str, Node]:
        """The work-item's own variables."""
        return {each.name: each for each in find(self.function.body, c_ast.Decl)}

    @cached_property
    def _non_private(self) -> set[str]:
        """The variables in local or constant memory."""
        found = (x for x in (*self.file_scope, *self.outermost) if isinstance(x, c_ast.Decl))
        names = {x.name for x in found if self.types.of(x) != Opaque("sampler_t")}
        return names - {each.name for each in self.parameters}

    def variable_of(self, node: Node) -> str | None:
        """The private variable that an expression is, or is a part of."""
        if isinstance(node, c_ast.ID):
            return None if node.name in self._non_private else str(node.name)
        is_field = isinstance(node, c_ast.StructRef) and node.type == "."
        is_element = isinstance(node, c_ast.ArrayRef)
        if is_field or (is_element and not isinstance(self.types.of(node.name), Pointer)):
            return self.variable_of(node.name)
        return None

    @cached_property
    def escaped(self) -> set[str]:
        """The private variables that a pointer may point to."""
        found = set()
        for node in walk(self.function.body):
            for part in operands(node):
                is_subscripted = isinstance(node, c_ast.ArrayRef) and part is node.name
                is_place = isinstance(part, c_ast.ID | c_ast.ArrayRef | c_ast.StructRef)
                decays = is_place and not is_subscripted and isinstance(self.types.of(part), Array)
                if decays or is_unary(node, "&"):
                    found.add(self.variable_of(part))
        return {name for name in found if name}

    def assigned(self, node: Node) -> list[str]:
        """The variable of each assignment and increment."""
        targets = filter(None, map(target_of, walk(node)))
        return [name for name in map(self.variable_of, targets) if name]

    @cached_property
    def definitions(self) -> dict[str, Node]:
        """The value of each number and pointer that keeps the one that it is declared with."""
        changed = {*self.assigned(self.function.body), *self.escaped}
        counts = Counter(each.name for each in find(self.function.body, c_ast.Decl))
        return {
            name: each.init
            for name, each in self.declarations.items()
            if each.init and name not in changed and counts[name] == 1
            if isinstance(self.types.of(each), Number | Pointer)
            if not isinstance(each.init, c_ast.InitList)
        }

    def expanded(self, node: Node, among: Collection[str], levels: int = _MOST_LEVELS) -> Node:
        """Puts the definitions of these variables in their places."""

        def definition(use: Node) -> Node | None:
            name = use.name if isinstance(use, c_ast.ID) else None
            if not (levels and name in among and name in self.definitions):
                return None
            value, c_type = self.definitions[name], self.types.of(self.declarations[name])
            if not self.is_pure(value):
                return None
            written = self.expanded(value, among, levels - 1)
            if c_type == self.types.of(value):
                return written
            return cast(str(c_type), written) if isinstance(c_type, Number) else None

        return substituted(node, definition)

    # Memory

    def is_access(self, node: Node) -> bool:
        """Whether it is a value in memory, and not in a private variable."""
        if _READS_MEMORY.fullmatch(called_name(node)):
            return True
        is_place = isinstance(node, c_ast.ID | c_ast.ArrayRef | c_ast.StructRef)
        if not (is_place or is_unary(node, "*")):
            return False
        return self.variable_of(node) is None and not isinstance(self.types.of(node), Array)

    def reads_memory(self, node: Node) -> bool:
        is_given_memory = called_name(node) and self.addresses_in(node)
        if is_given_memory and not called_name(node).startswith("get_image_"):
            return True
        return self.is_access(node) or any(map(self.reads_memory, operands(node)))

    @cached_property
    def _targets(self) -> dict[str, frozenset[str]]:
        targets = {**{name: frozenset([name]) for name in self._non_private}, **self.buffers}
        flows = [(each.name, each.init) for each in find(self.function.body, c_ast.Decl)]
        for each in find(self.function.body, c_ast.Assignment):
            flows.append((self.variable_of(each.lvalue), each.rvalue))
        flows = [(name, value) for name, value in flows if value and self.is_address(value)]
        # Each round follows one more assignment from pointer to pointer.
        for _ in flows:
            before = dict(targets)
            for name, value in flows:
                targets[name] = targets.get(name, frozenset()) | self._memory_of(value, targets)
            if targets == before:
                break
        return targets

    def memory_of(self, node: Node) -> frozenset[str]:
        """The buffers and shared variables that an access or a pointer may refer to."""
        return self._memory_of(node, self._targets)

    def _memory_of(self, node: Node, targets: Mapping[str, frozenset[str]]) -> frozenset[str]:
        if isinstance(node, c_ast.ID):
            return targets.get(node.name, frozenset())
        parts = operands(node)
        if isinstance(node, c_ast.ArrayRef | c_ast.StructRef | c_ast.UnaryOp):
            parts = parts[:1]
        else:
            parts = [*filter(self.is_address, parts)]
        return frozenset().union(*(self._memory_of(part, targets) for part in parts))

    def name_of(self, memory: str) -> str:
        """The argument by which the kernel knows a buffer."""
        return next((name for name, buffers in self.buffers.items() if memory in buffers), memory)

    def memory_at(self, node: Node) -> set[str]:
        """The memory that this very node may read or write, without its operands."""
        if called_name(node):
            return {name for each in self.addresses_in(node) for name in self.memory_of(each)}
        return {*self.memory_of(node)} if self.is_access(node) else set()

    def memory_used(self, node: Node) -> set[str]:
        """The memory that it may read or write."""
        return self.memory_at(node).union(*map(self.memory_used, operands(node)))

    def memory_written(self, node: Node) -> set[str]:
        found: set[str] = set()
        for each in walk(node):
            if (target := target_of(each)) and not self.variable_of(target):
                found |= self.memory_of(target)
            elif called_name(each) and self._may_write(each):
                found |= self.memory_at(each)
                if "printf" in self.called_by(each):
                    found.add(_OUTPUT)
        return found

    @cached_property
    def all_written(self) -> set[str]:
        return self.memory_written(self.function.body)

    def uses_written_memory(self, node: Node) -> bool:
        """Whether it writes memory, or reads any that the kernel writes."""
        return bool(self.memory_written(node) or self.memory_used(node) & self.all_written)

    # Calls

    def called_by(self, node: Node) -> set[str]:
        """The names of all that it calls, also through the source's own functions."""
        return {name for each in self.types.with_callees(node) for name in called_names(each)}

    def _may_write(self, call: Node) -> bool:
        name = called_name(call)
        if name not in self.types.functions:
            takes_memory = bool(self.addresses_in(call))
            return name == "printf" or (takes_memory and not _ONLY_LOOKS.fullmatch(name))
        for each in (x for function in self.types.functions[name] for x in walk(function.body)):
            if (target := target_of(each)) and not self.variable_of(target):
                return True
            if called_name(each) and self._may_write(each):
                return True
        return False

    def is_pure(self, node: Node) -> bool:
        """Whether evaluating it changes nothing."""
        for each in walk(node):
            if target_of(each) or called_name(each) == "barrier":
                return False
            if called_name(each) and self._may_write(each):
                return False
        return True

    def has_effects_per_run(self, node: Node) -> bool:
        """Whether running it twice with the same values differs from running it once."""
        for each in find(node, c_ast.FuncCall):
            name = called_name(each)
            is_own = name in self.types.functions
            if ATOMIC.fullmatch(name) or name == "printf" or (is_own and self._may_write(each)):
                return True
        return False

    def is_invariant(self, node: Node, region: Node, but_for: Collection[str] = ()) -> bool:
        """Whether an expression has one value all through a region, but for some variables."""
        changing = {*self.assigned(region), *declared(region), *self.escaped} - {*but_for}
        if self.escaped and any(map(self._may_point_to_a_variable, walk(node))):
            return False
        return changing.isdisjoint(variables(node)) and self.is_pure(node)

    def _may_point_to_a_variable(self, node: Node) -> bool:
        c_type = self.types.of(node)
        spaces = {"global", "local", "constant"}
        return isinstance(c_type, Pointer) and spaces.isdisjoint(c_type.qualifiers)

    def may_fault(self, node: Node) -> bool:
        """Whether it could crash, hang or change memory, in a work-item that would not run it."""
        return any(map(self._is_a_risk, walk(node)))

    def _is_a_risk(self, node: Node) -> bool:
        if isinstance(node, c_ast.BinaryOp | c_ast.Assignment) and node.op[0] in "/%":
            is_float = has_floats(self.types.of(node))
            return not is_float and (self.types.value(operands(node)[1]) or 0) <= 0
        if name := called_name(node):
            if name == "printf" or self.addresses_in(node):
                return True
            return any(self.may_fault(each.body) for each in self.types.functions.get(name, ()))
        if isinstance(node, c_ast.ID):
            return node.name in self._non_private and node.name not in self._constants
        return isinstance(node, (c_ast.ArrayRef, *LOOPS)) or self.is_access(node)

    @cached_property
    def _constants(self) -> set[str]:
        return {each.name for each in self.file_scope if isinstance(each, c_ast.Decl)}
