"""Tells the compiler which buffers are apart, what the sizes are, and what to unroll."""

import math
import re
from collections.abc import Mapping

import numpy as np
from pycparser import c_ast

from tuner.clc.editing import assignable, block, expression, renamed, replaced, with_children
from tuner.clc.pragmas import is_hint
from tuner.clc.tree import LOOPS, Node, called_name, find, has_inner_loop, statements_of, variables
from tuner.rewriting.kernel import ATOMIC, Kernel, ObstacleError
from tuner.rewriting.loops import trip_count

_MOST_UNROLLED_BRANCHES, _BRANCHES_IN_A_CALL = 64, 8


def with_restrict(kernel: Kernel, shares_writes: bool) -> Kernel:
    """A buffer that only one argument names is `restrict`, and one that is only read is `const`.

    A call never lets an output overlap another array. But a compiler may move the accesses of a
    `restrict` pointer past a barrier. So a written buffer gets none if work-items share it.
    """
    called = kernel.called_by(kernel.function)
    shares_writes |= "barrier" in called or any(map(ATOMIC.fullmatch, called))
    parameters = [_restricted(kernel, each, shares_writes) for each in kernel.parameters]
    if parameters == kernel.parameters:
        raise ObstacleError("no pointer can be made restrict, or all already are")
    return kernel.with_parameters(parameters)


def _restricted(kernel: Kernel, parameter: Node, shares_writes: bool) -> Node:
    """The parameter itself if nothing can be promised of it."""
    pointer = parameter.type
    if not isinstance(pointer, c_ast.PtrDecl):
        return parameter
    words = kernel.types.qualifiers(pointer.type)
    if "global" not in words or "volatile" in words:
        return parameter
    memory = kernel.buffers.get(parameter.name, frozenset())
    others = [each for name, each in kernel.buffers.items() if name != parameter.name]
    is_written = bool(memory & kernel.all_written)
    if is_written and (shares_writes or any(memory & each for each in others)):
        return parameter
    if not any("restrict" in word for word in pointer.quals):
        pointer = _qualified(pointer, "restrict")
    if not is_written and "const" not in words and _is_only_subscripted(kernel, parameter):
        pointer = replaced(pointer, type=_qualified(pointer.type, "const"))
    return parameter if pointer is parameter.type else replaced(parameter, type=pointer)


def _qualified(declarator: Node, word: str) -> Node:
    return replaced(declarator, quals=[*declarator.quals, word])


def _is_only_subscripted(kernel: Kernel, parameter: Node) -> bool:
    """A `const` pointer cannot be given to a variable or a function that takes a plain one."""
    body = kernel.function.body
    if not isinstance(parameter.type.type, c_ast.TypeDecl):
        return False
    subscripts = find(body, c_ast.ArrayRef)
    elements = [x for x in subscripts if getattr(x.name, "name", "") == parameter.name]
    addresses = [x for x in find(body, c_ast.UnaryOp) if x.op == "&"]
    if any(parameter.name in variables(each) for each in addresses):
        return False
    is_plain = bool(elements) and kernel.dtype(elements[0]) is not None
    return is_plain and len(elements) == variables(body).count(parameter.name)


def with_constants(kernel: Kernel, values: Mapping[int, int]) -> Kernel:
    """The integer arguments at these positions become constants. The launch stays as it is."""
    parameters, constants = [], []
    for at, each in enumerate(kernel.parameters):
        dtype = kernel.dtype(each)
        if at in values and dtype is not None and dtype.kind in "iu":
            # The kernel gets the bytes of its argument, whose sign it may take another way.
            value = int(np.array(values[at]).astype(dtype))
            plain = assignable(each)
            constant = _qualified(plain.type, "const")
            suffix = "UL" if value >= 2**63 else ""
            constants.append(replaced(plain, type=constant, init=expression(f"{value}{suffix}")))
            each = renamed(each, kernel.names.new(f"{each.name}_unused"))
        parameters.append(each)
    if not constants:
        raise ObstacleError(
            'no integer argument has a fixed value. To fix one, write it in args as "int32(64)"'
        )
    return kernel.with_parameters(parameters).with_body([*constants, *kernel.body])


def with_unrolling(kernel: Kernel, count: int) -> Kernel:
    """Hints to unroll the innermost loops. A short loop around short ones is unrolled whole."""

    def steps(loop: Node) -> float:
        inner = max(map(steps, find(loop.stmt, *LOOPS)), default=1)
        return (trip_count(kernel, loop) or math.inf) * inner

    def changed(node: Node) -> Node:
        new = with_children(node, changed)
        if isinstance(node, LOOPS) and not has_inner_loop(node):
            return _with_hint(new, f"unroll {count}")
        if isinstance(node, LOOPS) and steps(node) <= count * count:
            return _with_hint(new, "unroll")
        return new

    if not kernel.loops:
        raise ObstacleError("it has no loop")
    return kernel.with_body(map(changed, kernel.body))


def with_modest_hints(kernel: Kernel) -> Kernel:
    """Lowers the counts of hints to unroll, where they could keep PoCL busy for a minute.

    That happens with many branches, and with a count that leaves a rest of a known length.
    """

    def changed(node: Node) -> Node:
        new = with_children(node, changed)
        if not isinstance(node, LOOPS):
            return new
        hints = " ".join(each.string for each in statements_of(node.stmt) if is_hint(each))
        if not (stated := re.search(r"\b[1-9]\d{0,3}\b", hints)):
            return new
        helper_calls = [x for x in find(node, c_ast.FuncCall) if _is_a_helper(kernel, x)]
        branches = len(find(node, c_ast.If, c_ast.TernaryOp, c_ast.Case))
        branches += _BRANCHES_IN_A_CALL * len(helper_calls)
        most = min(int(stated[0]), max(_MOST_UNROLLED_BRANCHES // (branches + 1), 1))
        trips = trip_count(kernel, node) or 0
        return _with_hint(new, f"unroll {max(n for n in range(1, most + 1) if trips % n == 0)}")

    return kernel.with_body(map(changed, kernel.body))


def _is_a_helper(kernel: Kernel, call: Node) -> bool:
    return called_name(call) in kernel.types.functions or "lanes_" in called_name(call)


def _with_hint(loop: Node, hint: str) -> Node:
    body = [each for each in statements_of(loop.stmt) if not is_hint(each)]
    return replaced(loop, stmt=block([c_ast.Pragma(hint), *body]))
