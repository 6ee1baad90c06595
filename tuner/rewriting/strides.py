"""How each value differs between neighbours: merged work-items, or iterations of a loop.

A stride of 0 means that a value is uniform: the same for all. Another number means that it grows
by so much from one neighbour to the next. None means that nothing is known.
"""

from collections.abc import Iterable, Iterator, Mapping

from pycparser import c_ast

from tuner.clc.editing import block, new_value
from tuner.clc.pragmas import without_pragmas
from tuner.clc.tree import (
    LOOPS,
    Node,
    called_name,
    declared,
    escaping_jumps,
    find,
    is_binary,
    is_simple,
    is_unary,
    operands,
    statements_of,
    target_of,
    without_casts,
)
from tuner.clc.types import INT, LONG, UINT, Array, Pointer, Type, scalar_dtype, usual_type
from tuner.rewriting.kernel import Kernel

Stride = int | None
# In `if (AGREED(c))`, merged work-items that disagree on c run one by one from their start.
AGREED = "cltune_agreed"
_LONGEST = 2**16
_MOST_GUESSES = 8
# A loop is taken to run this many times.
_TRIPS = 16
# Elements that are up to so far apart share most of their cache lines.
_NEAR = 4


def is_way_out(node: Node) -> bool:
    """Whether it is a rewrite's own `if (c) { goto one_by_one; }` or `if (c) { return; }`."""
    if not isinstance(node, c_ast.If) or node.iffalse:
        return False
    return any(isinstance(x, c_ast.Goto | c_ast.Return) for x in statements_of(node.iftrue))


class Strides:
    """`seeds` has the variables from which all differences come."""

    def __init__(
        self, kernel: Kernel, seeds: Mapping[str, Stride], region: Iterable[Node] | None = None
    ) -> None:
        self._kernel, self._types, self._seeds = kernel, kernel.types, seeds
        statements = kernel.body if region is None else [*region]
        escaped = kernel.escaped & declared(block(statements))
        self.of_variable: dict[str, Stride] = {**dict.fromkeys(escaped), **seeds}
        # The variables whose arithmetic may wrap around between neighbours.
        self._wrapping: set[str] = set()
        # The branches and loops in which neighbours may take different ways.
        self.divergent: set[Node] = set()
        # A loop carries what is found back to its start, so repeat until nothing changes.
        while True:
            before = dict(self.of_variable), {*self._wrapping}, {*self.divergent}
            self._known: dict[Node, Stride] = {}
            self._visit_all(statements)
            if before == (self.of_variable, self._wrapping, self.divergent):
                break

    def varies(self, node: Node) -> bool:
        return self.of(node) != 0

    def is_replicated(self, statement: Node) -> bool:
        """Whether a simple statement has work that is not the same for all."""
        if isinstance(statement, c_ast.Decl):
            return self.of_variable.get(statement.name, 0) != 0
        return self.varies(statement)

    # Statements

    def _visit_all(self, statements: Iterable[Node]) -> None:
        for node in without_pragmas(statements):
            if isinstance(node, c_ast.Compound):
                self._visit_all(statements_of(node))
            elif isinstance(node, c_ast.If) and not is_way_out(node):
                self._test(node.cond, node)
                self._visit_all([node.iftrue, *statements_of(node.iffalse)])
            elif isinstance(node, LOOPS):
                self._loop(node)
            elif isinstance(node, c_ast.Switch):
                self._diverge(node)
                self.of_variable |= dict.fromkeys(declared(node))
            elif is_simple(node):
                self._simple(node)

    def _test(self, test: Node | None, owner: Node) -> None:
        if test is not None:
            self._simple(test)
            if self.varies(test):
                self._diverge(owner)

    def _loop(self, loop: Node) -> None:
        self._visit_all(statements_of(getattr(loop, "init", None)))
        self._test(loop.cond, loop)
        steps = statements_of(getattr(loop, "next", None))
        self._visit_all([loop.stmt, *steps])
        jumps = escaping_jumps(loop.stmt)
        for inner in find(loop.stmt, c_ast.If, c_ast.Switch):
            if inner in self.divergent and {*jumps} & {*escaping_jumps(inner)}:
                self._diverge(loop)
        continues = any(isinstance(jump, c_ast.Continue) for jump in jumps)
        if continues and any(map(self.is_replicated, steps)):
            self._diverge(loop)

    def _diverge(self, node: Node) -> None:
        """Only some neighbours make its assignments. Its own variables end with it."""
        self.divergent.add(node)
        self.of_variable |= dict.fromkeys({*self._kernel.assigned(node)} - declared(node))

    def _simple(self, node: Node) -> None:
        kernel = self._kernel
        name, value = None, None
        if isinstance(node, c_ast.Decl):
            name, value = node.name, node.init
        elif (target := target_of(node)) and isinstance(target, c_ast.ID):
            name, value = kernel.variable_of(target), new_value(node)
        if name and value is not None and kernel.is_pure(value):
            c_type = self._types.of(node)
            self._assign(name, self._converted(c_type, value), self._may_wrap_in(c_type, value))
            return
        changed = [*kernel.assigned(node), *declared(node)]
        is_varying = any(self.of_variable.get(each, 0) != 0 for each in changed)
        if isinstance(node, c_ast.Decl) and node.init is None:
            return
        if is_varying or self.varies(node.init if isinstance(node, c_ast.Decl) else node):
            self.of_variable |= dict.fromkeys(changed)
        else:
            for each in changed:
                self._assign(each, 0, may_wrap=False)

    def _assign(self, name: str, stride: Stride, may_wrap: bool) -> None:
        if name in self._seeds:
            return
        if self.of_variable.setdefault(name, stride) != stride:
            self.of_variable[name] = None
        if may_wrap:
            self._wrapping.add(name)

    # Expressions

    def of(self, node: Node) -> Stride:
        if isinstance(node, c_ast.ID):
            return self.of_variable.get(node.name, 0)
        if node not in self._known:
            stride = self._computed(node)
            self._known[node] = None if stride is None or abs(stride) > _LONGEST else stride
        return self._known[node]

    def _computed(self, node: Node) -> Stride:
        if called_name(node) == AGREED:
            return 0
        if called_name(node) and self._kernel.has_effects_per_run(node):
            return None
        if all(self.of(each) == 0 for each in operands(node)):
            return 0
        c_type = self._types.of(node)
        match node:
            case c_ast.Cast():
                return self._converted(c_type, node.expr)
            case c_ast.UnaryOp(op="&") if isinstance(node.expr, c_ast.ArrayRef):
                return None if self.index_may_wrap(node.expr) else self.of_address(node.expr)
            case c_ast.BinaryOp(op="+" | "-") if isinstance(c_type, Pointer):
                stride = _sum(node.op, self.of(node.left), self.of(node.right))
                return None if self.index_may_wrap(node) else stride
            case c_ast.BinaryOp(op="+" | "-"):
                left, right = (self._converted(c_type, each) for each in (node.left, node.right))
                return _sum(node.op, left, right)
            case c_ast.BinaryOp(op="*"):
                for part, other in ((node.left, node.right), (node.right, node.left)):
                    stride, factor = self._converted(c_type, part), self._types.value(other)
                    if stride is not None and factor is not None:
                        return stride * factor
        return None

    def of_address(self, access: Node) -> Stride:
        """In elements. If its `index_may_wrap`, this holds only where all neighbours use it."""
        if isinstance(access, c_ast.ArrayRef):
            is_flat = isinstance(self._types.of(access.name), Pointer | Array)
            if is_flat:
                return _sum("+", self.of(access.name), self.of(access.subscript))
        elif is_unary(access, "*"):
            return self.of(access.expr)
        return None if self.varies(access) else 0

    def is_monotone(self, test: Node) -> bool:
        """Whether it is a comparison that changes at most once from neighbour to neighbour."""
        if not is_binary(test, "<", "<=", ">", ">="):
            return False
        common = usual_type(self._types.of(test.left), self._types.of(test.right))
        return all(
            self._converted(common, side) is not None and not self._may_wrap_in(common, side)
            for side in (test.left, test.right)
        )

    def index_may_wrap(self, address: Node) -> bool:
        """Whether its index may wrap around, as that of `a[i - 1u]` does where i is 0."""
        dtypes = {each: self._kernel.dtype(each) for each in operands(address)}
        return any(self._may_wrap(x) for x, dtype in dtypes.items() if dtype in (INT, UINT))

    def _converted(self, wanted: Type, node: Node) -> Stride:
        stride, c_type = self.of(node), self._types.of(node)
        if not stride:
            return stride
        if isinstance(wanted, Pointer):
            return stride if isinstance(c_type, Pointer) and c_type.to == wanted.to else None
        source, target = scalar_dtype(c_type), scalar_dtype(wanted)
        if source is None or target is None or target.kind not in "iu" or target.itemsize < 4:
            return None
        return None if target.itemsize > source.itemsize and self._may_wrap(node) else stride

    def _may_wrap(self, node: Node) -> bool:
        """Signed arithmetic must not overflow, and an id in the grid fits any type."""
        if not self.of(node):
            return False
        if isinstance(node, c_ast.ID):
            return node.name in self._wrapping
        if isinstance(node, c_ast.Cast):
            return self._may_wrap_in(self._types.of(node), node.expr)
        dtype = self._kernel.dtype(node)
        return dtype is None or dtype.kind == "u" or any(map(self._may_wrap, operands(node)))

    def _may_wrap_in(self, wanted: Type, node: Node) -> bool:
        if wanted == self._types.of(node):
            return self._may_wrap(node)
        if (scalar_dtype(wanted), self._kernel.dtype(node)) == (LONG, INT):
            return self._may_wrap(node)
        return bool(self.of(node)) and not self._is_a_seed(node)

    def _is_a_seed(self, node: Node) -> bool:
        """Whether it is an id in the grid, under any name and type."""
        node = without_casts(node)
        if not isinstance(node, c_ast.ID):
            return False
        if node.name in self._seeds:
            return node.name in self._kernel.definitions
        value = self._kernel.definitions.get(node.name)
        return value is not None and self._is_a_seed(value)

    def likely(self, node: Node, depth: int = _MOST_GUESSES) -> Stride:
        """The stride that an integer has for most neighbours, as in `clamp(x + 1, 0, width - 1)`.

        Nothing may rely on it. It only says which check is worth making when the kernel runs.
        """
        if (known := self.of(node)) is not None:
            return known
        if not depth or not self._kernel.is_integer(node) or self._kernel.is_access(node):
            return None
        if isinstance(node, c_ast.ID):
            value = getattr(self._kernel.declarations.get(node.name), "init", None)
            return None if value is None else self.likely(value, depth - 1)
        parts = [node.iftrue, node.iffalse] if isinstance(node, c_ast.TernaryOp) else operands(node)
        guesses = [self.likely(each, depth) for each in parts]
        if None in guesses:
            return None
        match node:
            case c_ast.BinaryOp(op="+" | "-"):
                return _sum(node.op, *guesses)
            case c_ast.BinaryOp(op="%" | "&"):
                return guesses[0]
            case c_ast.BinaryOp(op="/" | ">>"):
                return 0
            case c_ast.Cast() | c_ast.TernaryOp() | c_ast.FuncCall():
                return max((guess or 0 for guess in guesses), default=0)
        return None if any(guesses) else 0


def _sum(op: str, left: Stride, right: Stride) -> Stride:
    if left is None or right is None:
        return None
    return left + right if op == "+" else left - right


# Which way a kernel walks through memory. This guides choices, and no result depends on it.


def scattered_accesses(kernel: Kernel, item_id: str) -> int:
    """About how often neighbours along this axis touch memory that lies far apart."""
    strides = Strides(kernel, {item_id: 1})
    found = _accesses(kernel, kernel.function.body)
    return sum(_TRIPS ** len(loops) for each, loops in found if _is_scattered(strides, each))


def is_along_a_row(kernel: Kernel, item_id: str) -> bool:
    """Whether its loops read adjacent values from one iteration to the next, unlike neighbours."""
    across = Strides(kernel, {item_id: 1})
    for access, loops in _accesses(kernel, kernel.function.body):
        if loops and getattr(loops[-1], "init", None) and _is_scattered(across, access):
            along = Strides(kernel, dict.fromkeys(declared(loops[-1].init), 1), [loops[-1].stmt])
            if along.varies(access) and not _is_scattered(along, access):
                return True
    return False


def _accesses(
    kernel: Kernel, node: Node, loops: tuple[Node, ...] = ()
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each subscript of a buffer, with the loops around it."""
    if isinstance(node, c_ast.ArrayRef) and kernel.memory_of(node) and kernel.is_access(node):
        yield node, loops
    for each in operands(node):
        yield from _accesses(kernel, each, (*loops, node) if isinstance(node, LOOPS) else loops)


def _is_scattered(strides: Strides, access: Node) -> bool:
    stride = strides.of_address(access)
    if stride is None and not strides.varies(access.name):
        stride = strides.likely(access.subscript)
    return stride is None or abs(stride) > _NEAR
