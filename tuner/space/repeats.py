"""What repeats: one launch, or all launches of a space as a group.

In a plan, `iteration` always numbers a launch's own repetitions, and `group_iteration` those of
its group. A user may write `iteration` for the group's too, wherever that is not ambiguous.
"""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tuner.errors import RequestError
from tuner.expr.expression import Scope, parse
from tuner.expr.formula import ITERATION, Formula, Scalars, deferred, is_deferred
from tuner.space.declarations import Buffer, Launch
from tuner.space.plan import (
    GROUP_ITERATION,
    THE_GROUP,
    BufferPlan,
    LaunchPlan,
    buffer_name,
    count_of,
    spelt_count,
)
from tuner.space.scalars import Scalar
from tuner.space.swap import SwapRule, with_choices

BufferOf = Callable[[str], BufferPlan]


class RepeatRule:
    """A `repeat` and a `swap` with their names resolved."""

    def __init__(
        self, declared: Launch, buffers: Mapping[str, Buffer], scope: Scope, scalars: Scalars
    ) -> None:
        self._subject, self._scalars = declared.kernel, scalars
        repeat = declared.repeat.name if isinstance(declared.repeat, Scalar) else declared.repeat
        label = f"repeat of {self._subject}"
        self.repeat = deferred(label, 1 if repeat is None else repeat, scope, scalars, False)
        self.repeats_by_scalar = is_deferred(self.repeat)
        self.swaps = [SwapRule(pair, buffers) for pair in declared.swap]

    def _count(self, values: Mapping[str, Any]) -> int | Formula:
        repeat = self.repeat(values)
        count = count_of(self._subject, repeat, self._scalars)
        return repeat if isinstance(repeat, Formula) else count

    def _swapped(
        self, launches: list[LaunchPlan], repeat: int | Formula, counter: str, buffer_of: BufferOf
    ) -> tuple[list[LaunchPlan], list[LaunchPlan]]:
        """Returns the copies that go first, and the launches with choices in place of the pairs."""
        copies = []
        for swap in self.swaps:
            copies += swap.copies(repeat, swap.checked_buffer(buffer_of))
            given = {buffer_name(argument) for launch in launches for argument in launch.args}
            if missing := {swap.source, swap.target} - given:
                raise RequestError(
                    f"swap names {min(missing)}, which {self._subject} is not given."
                )
            choices = swap.choices(repeat, counter)
            launches = [with_choices(launch, choices) for launch in launches]
        return copies, launches


class GroupRule(RepeatRule):
    """The `repeat` and the `swap` of a space."""

    def __init__(
        self,
        repeat: Any,
        swap: Any,
        launches: Sequence[Launch],
        buffers: Mapping[str, Buffer],
        scope: Scope,
        scalars: Scalars,
    ) -> None:
        # A group takes the same forms as a launch, so `Launch` checks them.
        declared = Launch(THE_GROUP, args=(), global_size=1, repeat=repeat, swap=swap)
        super().__init__(declared, buffers, scope, scalars)
        swapped = {name for pair in declared.swap for name in pair}
        for launch in launches:
            if both := swapped & {name for pair in launch.swap for name in pair}:
                raise RequestError(
                    f"{min(both)} is in the swap of {launch.kernel} and in that of the group. "
                    f"Give {launch.kernel} two buffers of its own."
                )

    def plans(
        self, launches: list[LaunchPlan], values: Mapping[str, Any], buffer_of: BufferOf
    ) -> list[LaunchPlan]:
        """The launches as a group, after the copies that its swaps need."""
        repeat = self._count(values)
        copies, launches = self._swapped(launches, repeat, GROUP_ITERATION, buffer_of)
        return [*copies, *(replace(launch, group_repeat=repeat) for launch in launches)]


def in_a_group(launch: Launch, taken: Sequence[str]) -> Launch:
    """Renames each `iteration` that means the group's. `taken` has the space's own names."""
    if ITERATION in taken:
        return launch
    args = launch.args if launch.repeat is not None else [*map(_renamed, launch.args)]
    return replace(launch, args=args, when=_renamed(launch.when), repeat=_renamed(launch.repeat))


def _renamed(given: Any) -> Any:
    if not (isinstance(given, str) and ITERATION in given):
        return given
    tree = parse(f"`{given}`", given)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == ITERATION:
            node.id = GROUP_ITERATION
    return ast.unparse(tree)


def split_condition(label: str, when: Any, scalars: Scalars) -> tuple[Any, str | None]:
    """Splits `a and b` into what a config decides, and what only a call can tell."""
    if not isinstance(when, str):
        return when, None
    tree = parse(label, when)
    is_and = isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And)
    early: list[str] = []
    late: list[str] = []
    for part in tree.values if is_and and isinstance(tree, ast.BoolOp) else [tree]:
        is_late = any(isinstance(x, ast.Name) and x.id in scalars for x in ast.walk(part))
        if is_late and isinstance(part, ast.Tuple | ast.List):
            raise RequestError(f"{label} gives several conditions. Join them into one with `and`.")
        (late if is_late else early).append(f"({ast.unparse(part)})")
    if not late:
        return when, None
    return " and ".join(early) or True, " and ".join(late)


def only_if(launch: LaunchPlan, condition: Formula) -> LaunchPlan:
    """The same launch, which repeats zero times where the condition is false."""
    count, names = spelt_count(launch.repeat)
    names = tuple(dict.fromkeys([*names, *condition.names]))
    return replace(launch, repeat=Formula(f"({count}) if ({condition.text}) else 0", names))
