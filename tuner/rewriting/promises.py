"""Tells the compiler which buffers are apart, what the sizes are, and what to unroll."""

import math
import re
from collections.abc import Mapping

import numpy as np
from pycparser import c_ast

from tuner.clc.tree import LOOPS, Node, called_name, find, replaced, with_children
from tuner.rewriting.comments import is_hint
from tuner.rewriting.kernel import ATOMIC, Kernel
from tuner.rewriting.syntax import (
    ObstacleError,
    assignable,
    block,
    expression,
    has_inner_loop,
    new_value,
    renamed,
    statements_of,
    target_of,
    variables,
)

_MOST_UNROLLED_BRANCHES, _BRANCHES_IN_A_CALL = 64, 8


def with_restrict(kernel: Kernel, shares_writes: bool) -> Kernel:
    """A buffer that only one argument names is `restrict`, and one that is only read is `const`.

    A call never lets an output overlap another array. But a compiler may move the accesses of a
    `restrict` pointer past a barrier. So a written buffer gets none if work-items share it.
    """
    called = kernel.called_by(kernel.function)
    shares_writes |= "barrier" in called or any(map(ATOMIC.fullmatch, called))
    parameters = []
    for each in kernel.parameters:
        memory = kernel.buffers.get(each.name, frozenset())
        words = (
            kernel.types.qualifiers(each.type.type) if isinstance(each.type, c_ast.PtrDecl) else ()
        )
        is_apart = all(
            memory.isdisjoint(x) for name, x in kernel.buffers.items() if name != each.name
        )
        is_written = bool(memory & kernel.all_written)
        if (
            "global" in words
            and "volatile" not in words
            and not (is_written and (shares_writes or not is_apart))
        ):
            pointer = each.type
            if not any("restrict" in word for word in pointer.quals):
                pointer = replaced(pointer, quals=[*pointer.quals, "restrict"])
            if not is_written and "const" not in words and _is_only_subscripted(kernel, each):
                pointer = replaced(
                    pointer, type=replaced(pointer.type, quals=[*pointer.type.quals, "const"])
                )
            each = each if pointer is each.type else replaced(each, type=pointer)
        parameters.append(each)
    if parameters == kernel.parameters:
        raise ObstacleError("no pointer can be made restrict, or all already are")
    return kernel.with_parameters(parameters)


def _is_only_subscripted(kernel: Kernel, parameter: Node) -> bool:
    """A `const` pointer cannot be given to a variable or a function that takes a plain one."""
    body = kernel.function.body
    if not isinstance(parameter.type.type, c_ast.TypeDecl):
        return False
    elements = [
        x for x in find(body, c_ast.ArrayRef) if getattr(x.name, "name", "") == parameter.name
    ]
    addresses = [x for x in find(body, c_ast.UnaryOp) if x.op == "&"]
    if any(parameter.name in variables(each) for each in addresses):
        return False
    is_plain = kernel.dtype(elements[0]) is not None if elements else False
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
            constant = replaced(plain.type, quals=[*plain.type.quals, "const"])
            suffix = "UL" if value >= 2**63 else ""
            constants.append(replaced(plain, type=constant, init=expression(f"{value}{suffix}")))
            each = renamed(each, kernel.names.new(f"{each.name}_unused"))
        parameters.append(each)
    if not constants:
        raise ObstacleError("no integer argument has a fixed value")
    return kernel.with_parameters(parameters).with_body([*constants, *kernel.body])


def with_unrolling(kernel: Kernel, count: int) -> Kernel:
    """Hints to unroll the innermost loops. A short loop around short ones is unrolled whole."""

    def steps(loop: Node) -> float:
        inner = max(map(steps, find(loop.stmt, *LOOPS)), default=1)
        return (_trips(kernel, loop) or math.inf) * inner

    def changed(node: Node) -> Node:
        new = with_children(node, changed)
        if isinstance(node, LOOPS) and not has_inner_loop(node):
            return _with_hint(new, f"unroll {count}")
        if isinstance(node, LOOPS) and steps(node) <= count * count:
            return _with_hint(new, "unroll")
        return new

    if not find(kernel.function.body, *LOOPS):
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
        branches = len(find(node, c_ast.If, c_ast.TernaryOp, c_ast.Case))
        branches += sum(
            _BRANCHES_IN_A_CALL for x in find(node, c_ast.FuncCall) if _is_a_helper(kernel, x)
        )
        most = min(int(stated[0]), max(_MOST_UNROLLED_BRANCHES // (branches + 1), 1))
        trips = _trips(kernel, node) or 0
        return _with_hint(new, f"unroll {max(n for n in range(1, most + 1) if trips % n == 0)}")

    return kernel.with_body(map(changed, kernel.body))


def _is_a_helper(kernel: Kernel, call: Node) -> bool:
    return called_name(call) in kernel.types.functions or "lanes_" in called_name(call)


def _with_hint(loop: Node, hint: str) -> Node:
    body = [each for each in statements_of(loop.stmt) if not is_hint(each)]
    return replaced(loop, stmt=block([c_ast.Pragma(hint), *body]))


def _trips(kernel: Kernel, loop: Node) -> int | None:
    """How often a loop such as `for (int i = 0; i < 10; i += 2)` runs. It only decides a hint."""
    first = statements_of(getattr(loop, "init", None))
    if len(first) != 1 or not getattr(first[0], "init", None) or not target_of(loop.next):
        return None
    step = new_value(loop.next)
    are_binary = isinstance(loop.cond, c_ast.BinaryOp) and isinstance(step, c_ast.BinaryOp)
    if not (are_binary and step.op in ("+", "-")):
        return None
    start, end, by = map(kernel.types.value, (first[0].init, loop.cond.right, step.right))
    if start is None or end is None or not by:
        return None
    return math.ceil((abs(end - start) + (loop.cond.op in ("<=", ">="))) / abs(by))
