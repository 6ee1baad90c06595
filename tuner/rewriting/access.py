"""Which way a kernel walks through memory. It guides choices, and no result depends on it."""

from collections.abc import Iterator

from pycparser import c_ast

from tuner.clc.tree import LOOPS, Node
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.strides import Stride, Strides
from tuner.rewriting.syntax import declared, operands

# A loop is taken to run this many times.
_TRIPS = 16
# Elements that are up to so far apart share most of their cache lines.
_NEAR = 4


def _accesses(
    kernel: Kernel, node: Node, loops: tuple[Node, ...] = ()
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each subscript of a buffer, with the loops around it."""
    if isinstance(node, c_ast.ArrayRef) and kernel.memory_of(node) and kernel.is_access(node):
        yield node, loops
    for each in operands(node):
        yield from _accesses(kernel, each, (*loops, node) if isinstance(node, LOOPS) else loops)


def _usual_stride(strides: Strides, access: Node) -> Stride:
    stride = strides.of_address(access)
    if stride is None and not strides.varies(access.name):
        return strides.likely(access.subscript)
    return stride


def _is_scattered(strides: Strides, access: Node) -> bool:
    stride = _usual_stride(strides, access)
    return stride is None or abs(stride) > _NEAR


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
