"""Follows a kernel's statements, to find the subscripts of its buffers and the trips of its loops.

Each integer and each pointer becomes a polynomial, with three kinds of names:

    n     an integer argument of the kernel
    #7    an unknown, such as a work-item's id, a loop's counter or a value from memory
    &a    the start of the buffer `a`

A fact is a polynomial that is at most 0. Inside `if (i < n)`, `i - n + 1` is a fact.

The results are guesses for `init`, and no proofs: they ignore overflow and negative dividends.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc.inference import TreeTypes
from tuner.clc.polynomial import Polynomial, greatest, product_of
from tuner.clc.tree import (
    COMPARISONS,
    INCREMENTS,
    JUMPS,
    OPPOSITE,
    Node,
    arguments_of,
    called_name,
    changed_by,
    find,
    is_binary,
    parameters_of,
    walk,
)
from tuner.clc.types import Number, Pointer, is_whole

Facts = tuple[Polynomial, ...]
_ID_FUNCTIONS = ("get_global_id", "get_local_id", "get_group_id", "get_local_size")


class Access(NamedTuple):
    subscript: Polynomial
    facts: Facts


def unknowns(value: Polynomial) -> list[str]:
    """In the order in which they arose."""
    return sorted(name for name in value.names if name.startswith("#"))


class Subscripts:
    """`integers` has the name in the space of each integer argument."""

    def __init__(
        self,
        kernel: Node,
        types: TreeTypes,
        integers: Mapping[str, str],
        grid: Sequence[Polynomial],
    ) -> None:
        self.accesses: dict[str, list[Access]] = defaultdict(list)
        # The buffers with a use that could not be followed.
        self.lost: set[str] = set()
        # For the kernel and for each loop, how often all work-items together run its body.
        self.steps = [product_of(grid)]
        # The arguments that say how far a loop goes around a work-item, as a filter's size does.
        self.windows: set[str] = set()
        # The arguments that must be odd, because a loop goes from `-size / 2` to `size / 2`.
        self.odd: set[str] = set()

        self._types, self._grid = types, grid
        self._count = 0
        # The facts that hold wherever their unknown exists.
        self._always: list[Polynomial] = []
        self._operations: dict[tuple[str, Polynomial, Polynomial], Polynomial] = {}
        self._trips: dict[str, Polynomial] = {}
        self._steps_here = self.steps[0]
        self._running = [kernel]
        self._ids = [{name: self._unknown() for name in _ID_FUNCTIONS} for _ in grid]
        self.global_ids = [unknowns(ids["get_global_id"])[0] for ids in self._ids]
        for name, length in zip(self.global_ids, grid, strict=True):
            self._always += [-Polynomial.of(name), Polynomial.of(name) - length + 1]
        self._values: dict[Node, Polynomial] = {}
        for parameter in parameters_of(kernel):
            if parameter.name in integers:
                self._values[parameter] = Polynomial.of(integers[parameter.name])
            elif isinstance(types.of(parameter), Pointer):
                self._values[parameter] = Polynomial.of(f"&{parameter.name}")
        self._run(kernel.body, ())

    def highest(self, value: Polynomial, facts: Facts) -> Polynomial | None:
        """A bound without unknowns. Each step replaces the newest unknown by one of its limits."""
        if not unknowns(value):
            return value
        name = unknowns(value)[-1]
        wanted, bounds = value.coefficient(name), []
        for fact in dict.fromkeys([*reversed(facts), *self._always]):
            if unknowns(fact)[-1:] != [name]:
                continue
            times, rest = divmod(wanted, fact.coefficient(name))
            if not rest and times.is_at_least(0):
                bounds.append(self.highest(value - fact * times, facts))
        # Of several bounds, take the lowest. If that is not clear, the innermost condition's.
        lowest = greatest(-bound for bound in bounds if bound is not None)
        return -lowest[0] if lowest else None

    def _run(self, node: Node | None, facts: Facts) -> Facts:
        """Follows a statement, and returns the facts that hold after it."""
        match node:
            case None:
                pass
            case c_ast.Compound() | c_ast.DeclList():
                for statement in node:
                    facts = self._run(statement, facts)
            case c_ast.Decl() if node.init:
                self._values[node] = self._value(node.init, facts)
            case c_ast.If():
                return self._run_if(node, facts)
            case c_ast.For() | c_ast.While():
                self._run_loop(node, facts)
            case c_ast.DoWhile() | c_ast.Switch() | c_ast.Case() | c_ast.Default() | c_ast.Label():
                self._forget(node)
                for part in node:
                    self._run(part, facts)
                self._forget(node)
            case _:
                self._value(node, facts)
        return facts

    def _run_if(self, node: Node, facts: Facts) -> Facts:
        before, ends = self._values, []
        yes, no = self._if(node.cond, True, facts), self._if(node.cond, False, facts)
        for branch, known in ((node.iftrue, yes), (node.iffalse, no)):
            self._values = dict(before)
            known = self._run(branch, known)
            if not _jumps(branch):
                ends.append((self._values, known))
        if len(ends) == 1:
            self._values, facts = ends[0]
        elif ends:
            (first, yes), (second, no) = ends
            both = [variable for variable in first if variable in second]
            self._values = {x: self._either((first[x], yes), (second[x], no)) for x in both}
        return facts

    def _run_loop(self, loop: Node, facts: Facts) -> None:
        self._run(getattr(loop, "init", None), facts)
        start = end = None
        step = self._step_of(loop)
        if step:
            # The limits come first, because `highest` replaces an unknown only by older ones.
            start, end = self._value(loop.cond.left, facts), self._value(loop.cond.right, facts)
        self._forget(loop)
        inside, outer_steps = self._if(loop.cond, True, facts), self._steps_here
        if start is not None and end is not None:
            counter = self._value(loop.cond.left, facts)
            inside += (start - counter if step > 0 else counter - start,)
            if start == -end and loop.cond.op == "<=":
                self._assume_a_middle(end)
            span = self.highest(end - start if step > 0 else start - end, facts)
            if span and (span.names or span.constant > 0):
                trips = span + 1 if loop.cond.op in ("<=", ">=") else span
                self._trips |= dict.fromkeys(unknowns(counter), trips)
                self._steps_here *= trips
                self.steps.append(self._steps_here)
        self._run(loop.stmt, inside)
        self._run(getattr(loop, "next", None), inside)
        self._steps_here = outer_steps
        self._forget(loop)

    def _step_of(self, loop: Node) -> int:
        """What a loop like `for (...; i < n; i += 2)` adds to its counter. 0 for any other."""
        if not (isinstance(loop, c_ast.For) and loop.next and is_binary(loop.cond, *COMPARISONS)):
            return 0
        counter = self._types.declaration.get(loop.cond.left)
        for change in walk(loop.next):
            if counter and self._types.declaration.get(changed_by(change)) is counter:
                amount = 1 if change.op in INCREMENTS else self._types.value(change.rvalue) or 0
                if "-" in change.op:
                    return -amount
                return amount if "+" in change.op else 0
        return 0

    def _assume_a_middle(self, radius: Polynomial) -> None:
        for (op, size, divisor), result in self._operations.items():
            is_half = (op, divisor, result) == ("/", Polynomial.of(2), radius)
            if is_half and size.is_a_name and not unknowns(size):
                self.odd |= size.names
                self._always.append(radius * 2 - size + 1)

    def _forget(self, node: Node) -> None:
        """Each variable that the node changes gets an unknown value."""
        for change in walk(node):
            variable = self._types.declaration.get(changed_by(change))
            if variable in self._values:
                self._values[variable] = self._unknown(self._values[variable])

    def _if(self, test: Node | None, outcome: bool, facts: Facts) -> Facts:
        """The facts, with those that follow from this outcome of a test."""
        match test:
            case None:
                pass
            case c_ast.UnaryOp(op="!"):
                return self._if(test.expr, not outcome, facts)
            case c_ast.BinaryOp(op="&&" | "||"):
                goes_on = test.op == "&&"
                after_both = self._if(test.right, outcome, self._if(test.left, goes_on, facts))
                return after_both if outcome == goes_on else facts
            case c_ast.BinaryOp() if is_binary(test, *COMPARISONS):
                excess = self._value(test.left, facts) - self._value(test.right, facts)
                op = test.op if outcome else OPPOSITE[test.op]
                return facts + self._compared(excess, op, facts)
            case _:
                self._value(test, facts)
        return facts

    def _compared(self, excess: Polynomial, op: str, facts: Facts) -> Facts:
        """The facts that follow from `excess op 0`."""
        if op == "!=":
            # This tells something only at an end of the range, as `x != width - 1` does.
            return tuple(x + 1 for x in (excess, -excess) if self.highest(x, facts) == Polynomial())
        return {
            "<": (excess + 1,),
            "<=": (excess,),
            ">": (-excess + 1,),
            ">=": (-excess,),
            "==": (excess, -excess),
        }[op]

    def _value(self, node: Node, facts: Facts) -> Polynomial:
        """Follows an expression, and notes its accesses."""
        match node:
            case c_ast.ID() if self._types.declaration.get(node) in self._values:
                return self._values[self._types.declaration[node]]
            case c_ast.ID() | c_ast.Constant() if (number := self._types.value(node)) is not None:
                return Polynomial.of(number)
            case c_ast.ArrayRef() | c_ast.UnaryOp(op="*"):
                self._access(self._address(node, facts), facts)
                loaded = self._unknown()
                if str(self._types.of(node)) == "uchar":
                    self._always += [-loaded, loaded - 255]
                return loaded
            case c_ast.UnaryOp(op="&", expr=c_ast.ArrayRef()):
                return self._address(node.expr, facts)
            case c_ast.StructRef(type="->"):
                self._access(self._value(node.name, facts), facts)
                return self._unknown()
        return self._computed(node, facts)

    def _computed(self, node: Node, facts: Facts) -> Polynomial:
        """Follows an expression that is neither a name nor a place in memory."""
        match node:
            case c_ast.UnaryOp(op="-"):
                return -self._value(node.expr, facts)
            case c_ast.Cast() if self._keeps_its_value(node):
                return self._value(node.expr, facts)
            case c_ast.BinaryOp(op="&&" | "||"):
                self._if(node, True, facts)
                return self._unknown()
            case c_ast.BinaryOp():
                left, right = self._value(node.left, facts), self._value(node.right, facts)
                c_type = self._types.of(node)
                if isinstance(c_type, Number) and not is_whole(c_type):
                    return self._unknown()
                return self._operation(node.op, left, right, facts)
            case c_ast.TernaryOp() if node.iftrue:
                yes, no = self._if(node.cond, True, facts), self._if(node.cond, False, facts)
                first, second = self._value(node.iftrue, yes), self._value(node.iffalse, no)
                return self._either((first, yes), (second, no))
            case c_ast.FuncCall():
                return self._call(node, facts)
            case _ if changed_by(node):
                return self._change(node, facts)
        return self._unknown(*(self._value(child, facts) for child in node))

    def _change(self, node: Node, facts: Facts) -> Polynomial:
        old = self._value(changed_by(node), facts)
        if node.op == "&":
            new = self._unknown(old)
        elif node.op in INCREMENTS:
            new = old + (1 if "+" in node.op else -1)
        elif node.op == "=":
            new = self._value(node.rvalue, facts)
        else:
            new = self._operation(node.op[:-1], old, self._value(node.rvalue, facts), facts)
        if variable := self._types.declaration.get(changed_by(node)):
            self._values[variable] = new
            return old if node.op.startswith("p") else new
        return self._unknown(new)

    def _operation(self, op: str, left: Polynomial, right: Polynomial, facts: Facts) -> Polynomial:
        if op in ("+", "-"):
            result = left + right if op == "+" else left - right
            self._note_windows(result)
            return result
        if op in ("<<", ">>") and not right.names and 0 <= right.constant < 64:
            op, right = "*" if op == "<<" else "/", Polynomial.of(2**right.constant)
        if op == "*" and not (unknowns(left) and unknowns(right)):
            return left * right
        if op == "/" and right and not (left.names or right.names):
            return Polynomial.of(int(left.constant / right.constant))
        for ids in self._ids:
            if op == "*" and {left, right} == {ids["get_group_id"], ids["get_local_size"]}:
                return ids["get_global_id"] - ids["get_local_id"]
        # The same operation gives the same unknown, so that a test of it bounds a later use.
        if (op, left, right) not in self._operations:
            result = self._operations[op, left, right] = self._unknown(left, right)
            if right and not unknowns(right):
                self._always += self._limits(op, left, right, result, facts)
        return self._operations[op, left, right]

    def _limits(
        self, op: str, left: Polynomial, right: Polynomial, result: Polynomial, facts: Facts
    ) -> list[Polynomial]:
        if op == "%":
            return [-result, result - right + 1]
        if op == "&" and right.is_at_least(0):
            return [-result, result - right]
        if op != "/":
            return []
        limits = [-result, result * right - left]
        if (most := self.highest(left, facts)) is not None:
            # If i is under w * h, then i / w is under h.
            end, rest = divmod(most + 1, right)
            if not rest:
                limits.append(result - end + 1)
        if not unknowns(left):
            limits.append(result - left)
        return limits

    def _call(self, node: Node, facts: Facts) -> Polynomial:
        name, given = called_name(node), [self._value(x, facts) for x in arguments_of(node)]
        if (function := self._types.definition(node)) and function not in self._running:
            return self._inlined(function, given, facts)
        vector = re.fullmatch(r"v(?:load|store)(?:_half)?(\d*)", name)
        match name, given:
            case "get_global_size", [axis] if axis in map(Polynomial.of, range(len(self._grid))):
                return self._grid[axis.constant]
            case _, [axis] if name in _ID_FUNCTIONS and not axis.names:
                if 0 <= axis.constant < len(self._ids):
                    return self._ids[axis.constant][name]
            case "mul24", [left, right]:
                return self._operation("*", left, right, facts)
            case "mad24", [left, right, added]:
                return self._operation("*", left, right, facts) + added
            case "max", [left, right]:
                return self._either((left, facts), (right, facts))
            case "min", [left, right]:
                result = self._unknown()
                self._always += [result - right, result - left]
                return result
            case "clamp", [_, low, high]:
                result = self._unknown()
                self._always += [low - result, result - high]
                return result
            case _, [*_, offset, pointer] if vector:
                lanes = int(vector[1] or 1)
                self._access(pointer + offset * lanes + lanes - 1, facts)
                return self._unknown()
            case _, [pointer, *_] if name.startswith("atom"):
                self._access(pointer, facts)
                return self._unknown()
        return self._unknown(*given)

    def _inlined(self, function: Node, given: Sequence[Polynomial], facts: Facts) -> Polynomial:
        self._running.append(function)
        self._values |= dict(zip(parameters_of(function), given, strict=False))
        statements, returns = list(function.body), find(function.body, c_ast.Return)
        if returns and returns == statements[-1:] and returns[0].expr:
            for statement in statements[:-1]:
                facts = self._run(statement, facts)
            result = self._value(returns[0].expr, facts)
        else:
            self._run(function.body, facts)
            result = self._unknown()
        self._running.pop()
        return result

    def _either(self, *cases: tuple[Polynomial, Facts]) -> Polynomial:
        """One of some values, each with the facts under which it is taken."""
        values = [value for value, _ in cases]
        if len(set(values)) == 1:
            return values[0]
        result, bounds = self._unknown(*values), [self.highest(x, facts) for x, facts in cases]
        most = greatest(bound for bound in bounds if bound is not None)
        if None not in bounds and len(most) == 1:
            self._always.append(result - most[0])
        return result

    def _unknown(self, *made_from: Polynomial) -> Polynomial:
        for value in made_from:
            self.lost.update(name[1:] for name in value.names if name.startswith("&"))
        self._count += 1
        return Polynomial.of(f"#{self._count:08}")

    def _address(self, element: Node, facts: Facts) -> Polynomial:
        if isinstance(element, c_ast.ArrayRef):
            return self._value(element.name, facts) + self._value(element.subscript, facts)
        return self._value(element.expr, facts)

    def _access(self, address: Polynomial, facts: Facts) -> None:
        for name in address.names:
            if name.startswith("&"):
                self.accesses[name[1:]].append(Access(address - Polynomial.of(name), facts))

    def _note_windows(self, total: Polynomial) -> None:
        """In `x + dx`, a loop's counter has the same weight as the work-item's id."""
        weights = [total.coefficient(name) for name in self.global_ids if name in total.names]
        for counter in total.names & self._trips.keys():
            if total.coefficient(counter) in weights or -total.coefficient(counter) in weights:
                self.windows |= self._trips[counter].names

    def _keeps_its_value(self, cast: Node) -> bool:
        old, new = self._types.of(cast.expr), self._types.of(cast)
        if isinstance(old, Pointer) and isinstance(new, Pointer):
            return old.to == new.to
        return is_whole(old) and is_whole(new)


def _jumps(branch: Node | None) -> bool:
    if isinstance(branch, c_ast.Compound) and branch.block_items:
        return _jumps(branch.block_items[-1])
    return isinstance(branch, JUMPS)
