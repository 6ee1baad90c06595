"""A space's buffers, launches and constraints as symbols, for all sizes and configs of a header.

`Problem` computes the same things for real numbers.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.expr import tracing
from tuner.expr.expression import Expression
from tuner.expr.formula import ITERATION, Formula, is_deferred, undeferred
from tuner.expr.operations import LARGEST
from tuner.expr.stand_ins import trace
from tuner.expr.symbols import Symbol, Typed, Variable, all_of, any_of, is_number, negation, select
from tuner.expr.tracing import FAILED, UntraceableError
from tuner.space.c_types import ImageFormat, image_format
from tuner.space.declarations import Buffer
from tuner.space.geometry import LaunchRule
from tuner.space.plan import GROUP_ITERATION, BufferPlan, Choice, ImagePlan, LocalBytes, SamplerPlan
from tuner.space.repeats import RepeatRule
from tuner.space.size import MAX_DIMENSION
from tuner.space.space import BaseSpace
from tuner.space.swap import chosen

_AXES = 3
_COUNT = Formula("count", ("count",))


@dataclass(frozen=True, eq=False)
class TracedLaunch:
    kernel: str
    when: Any
    # How often it runs. None if it runs once, and no argument asks for the repetition.
    count: Any
    rank: Any
    grid: tuple[Any, ...]
    # Zeros let the driver choose.
    group: tuple[Any, ...]
    # Trees. A leaf is a buffer's number, a named scalar's `Formula`, a `Typed`, or as in a plan.
    args: list[Any]
    is_grouped: bool = False
    # Whether its count may differ between the repetitions of its group.
    count_varies: bool = False


@dataclass(frozen=True, eq=False)
class TracedImage:
    buffer: int
    format: ImageFormat
    region: tuple[Any, ...]


def untraceable(label: str, error: UntraceableError) -> RequestError:
    if error.variable is not None and error.variable.origin.startswith("v->size"):
        name = error.variable.name.removesuffix("_")
        return RequestError(
            f"{label} needs the value of {name} itself, so the header cannot take any {name}. "
            f"List the values to include, as in --include {name}=64,128."
        )
    return RequestError(
        f"{label} cannot be written in C. Use arithmetic, comparisons, min and max, on scalars "
        "that are no halves. Or export one size for one device."
    )


def _whole(given: Any) -> Any:
    return +given if isinstance(given, Symbol) and given.kind != "float" else operator.index(given)


def _lengths(given: Any) -> tuple[Any, ...]:
    return tuple(map(_whole, given if isinstance(given, Iterable) else [given]))


def _padded(given: Any) -> tuple[Any, ...]:
    """The number of axes, and then three lengths."""
    lengths = () if given is None else _lengths(given)
    return len(lengths), *(*lengths, 0, 0, 0)[:_AXES]


def _elements(given: Any) -> Any:
    """Zero if an axis is empty."""
    lengths = _lengths(given)
    return select(all_of(*(length >= 1 for length in lengths)), math.prod(lengths), 0)


class TracedSpace:
    """`values` has a symbol or a real value for each name, and `example` a real one."""

    def __init__(
        self,
        space: BaseSpace,
        values: Mapping[str, Any],
        example: Mapping[str, Any],
        values_of: tracing.ValuesOf,
    ) -> None:
        self.space, self._values_of = space, values_of
        self._iteration = Variable(ITERATION, "", (0, MAX_DIMENSION))
        scalars = {name: _scalar(name, x.dtype) for name, x in space.scalar_defaults.items()}
        defaults = {name: x.item() for name, x in space.scalar_defaults.items()}
        self._values = {ITERATION: self._iteration, **scalars, **values}
        self._example = {ITERATION: 0, **defaults, **example}
        # What a size must meet, and what a config must meet at that size on a device.
        self.size_conditions = [(x.label, self._holds(x)) for x in space.size_limits]
        self.conditions = [(x.label, self._holds(x)) for x in space.constraints]

        self.buffers = {buffer.name: buffer for buffer in space.buffers}
        self.dtypes = {b.name: self._dtype(b) for b in space.buffers}
        self.nbytes = {buffer.name: self._nbytes(buffer) for buffer in space.buffers}
        # It is negative at a size that cannot be cut into chunks.
        self.halo = -1
        if space.split:
            halo = self._number(space.split.halo, _whole, [])
            self.halo = select(self._holds(space.split.when), halo, -1)
        self.images: dict[ImagePlan, TracedImage] = {}
        self.samplers: list[SamplerPlan] = []
        # The buffer whose shape each spare one of a swap has.
        self._originals: dict[str, str] = {}
        # None unless the launches repeat together.
        self.group_count: Any = None
        copies = self._start_group(space.group) if space.group else []
        launches = [launch for rule in space.launches for launch in self._launches(rule)]
        self.launches = [*copies, *launches]
        self.conditions.append(("a launch", any_of(*(launch.when for launch in launches))))
        self.fits = all_of(*(holds for _, holds in self.conditions))

    def place(self, name: str) -> int:
        return list(self.buffers).index(name)

    def tree(self, expression: Expression, convert: Callable[[Any], Any], **more: Any) -> Any:
        whole, example = undeferred(expression), {**dict.fromkeys(more, 1), **self._example}
        try:
            return trace(whole, {**self._values, **more}, example, convert, self._values_of)
        except UntraceableError as error:
            raise untraceable(expression.label, error) from None

    def _holds(self, condition: Expression) -> Any:
        return tracing.merged(tracing.mapped(self.tree(condition, bool), lambda x: x, False))

    def _number(
        self,
        expression: Expression,
        convert: Callable[[Any], Any],
        needs: list[Any],
        failed: Any = 0,
    ) -> Any:
        """Adds the condition under which the expression has a value to `needs`."""
        tree = self.tree(expression, convert)
        needs.append(tracing.succeeds(tree))
        return failed if (value := tracing.merged(tree)) is FAILED else value

    def _dtype(self, buffer: Buffer) -> np.dtype[Any]:
        return self.space.dtype_of(buffer, self._example)

    def _shape(self, buffer: Buffer, convert: Callable[[Any], Any], needs: list[Any]) -> Any:
        space = self.space
        is_extended = any_of(*(self._values[x] != n for x, n in space.extending(buffer).items()))
        plain = extended = FAILED
        if is_extended is not False:
            extended = self.tree(space.extended_shapes[buffer.name], convert)
        if is_extended is not True:
            plain = self.tree(space.shapes[buffer.name], convert)
        tree = tracing.branch(is_extended, extended, plain)
        needs.append(tracing.succeeds(tree))
        return tracing.merged(tree)

    def _nbytes(self, buffer: Buffer) -> Any:
        needs: list[Any] = []
        count = self._shape(buffer, _elements, needs)
        nbytes = 0 if count is FAILED else count * self.dtypes[buffer.name].itemsize
        label = f"the size of {buffer.name}"
        if buffer.role == "scratch":
            fits = nbytes <= self._values["device"].max_buffer
            self.conditions.append((label, all_of(*needs, nbytes >= 1, fits)))
        else:
            self.size_conditions.append((label, all_of(*needs, nbytes >= 1)))
        return nbytes

    def _start_group(self, rule: RepeatRule) -> list[TracedLaunch]:
        """Sets the group's count and its counter, and returns the copies that its swaps need."""
        needs: list[Any] = []
        self.group_count = self._count(rule, needs)
        self.conditions.append((rule.repeat.label, all_of(*needs)))
        self._values[GROUP_ITERATION] = Variable(GROUP_ITERATION, "", (0, MAX_DIMENSION))
        self._example[GROUP_ITERATION] = 0
        copies = self._copies(rule, self.group_count, when=True)
        return [self._with_numbers(copy, []) for copy in copies]

    def _launches(self, rule: LaunchRule) -> list[TracedLaunch]:
        if (when := self._holds(rule.when)) is False:
            return []
        needs: list[Any] = []
        rank, *grid = self._number(rule.global_size, _padded, needs, _padded(None))
        axes, *group = self._number(rule.local_size, _padded, needs, _padded(None))
        local_bytes = sum(self._number(part, operator.pos, needs) for part in rule.local_bytes)
        device = self._values["device"]
        needs += _grid_limits(rank, grid, axes, group, device)
        needs.append(local_bytes <= device.local_memory)

        count = self._count(rule, needs)
        args = [self._argument(rule, argument, needs) for argument in rule.args]
        runs_once = not (isinstance(count, Symbol) or count != 1 or _uses_the_iteration(rule))
        own = TracedLaunch(
            kernel=rule.kernel,
            when=when,
            count=None if runs_once else count,
            rank=rank,
            grid=tuple(grid),
            group=tuple(group),
            args=args,
        )
        launches = self._copies(rule, count, when)
        launches.append(self._with_swaps(own, rule, count, ITERATION))
        if rule.when_in_a_call:
            now = self._holds(rule.when_in_a_call)
            launches = [_only_if(launch, now) for launch in launches]
        if outer := self.space.group:
            varies = rule.when_in_a_call or GROUP_ITERATION in undeferred(rule.repeat).needs
            launches = [
                self._with_swaps(launch, outer, self.group_count, GROUP_ITERATION)
                for launch in launches
            ]
            launches = [replace(x, is_grouped=True, count_varies=bool(varies)) for x in launches]
        launches = [self._with_numbers(launch, needs) for launch in launches]
        fits = any_of(negation(when), all_of(*needs))
        self.conditions.append((f"the limits of {rule.kernel}", fits))
        return launches

    def _count(self, rule: RepeatRule, needs: list[Any]) -> Any:
        if rule.repeats_by_scalar:
            return self._number(rule.repeat, _whole, [])
        count = self._number(rule.repeat, _whole, needs)
        needs += [count >= 0, count <= MAX_DIMENSION]
        return count

    def _argument(self, rule: LaunchRule, argument: str | Expression, needs: list[Any]) -> Any:
        if isinstance(argument, str):
            return argument
        if argument in rule.local_bytes:
            return LocalBytes(self._number(argument, _whole, needs))
        if is_deferred(argument):
            formula = argument(self._example)
            if formula.text in self.space.scalars:
                return formula

        def planned(value: Any) -> Any:
            return value if isinstance(value, Typed) else rule.planned(argument, value)

        tree = self.tree(argument, planned)
        if isinstance(tree, Formula):
            # A function gave a formula of the scalars, as a line's does for the types in use.
            if (tree := self.tree(tree.expression, planned)) is FAILED:
                raise untraceable(argument.label, UntraceableError())
        elif not is_deferred(argument):
            needs.append(tracing.merged(tracing.mapped(tree, _is_in_range, False)))
        elif tree is FAILED:
            raise untraceable(argument.label, UntraceableError())
        return tree

    def _copies(self, rule: RepeatRule, count: Any, when: Any) -> list[TracedLaunch]:
        """The launches that go before the rule's first repetition. Adds its spare buffers."""
        launches = []
        for pair in rule.swaps:
            dtype = self.dtypes[pair.source]
            spare = replace(self.buffers[pair.target], name=pair.spare, role="scratch")
            self.buffers[pair.spare], self._originals[pair.spare] = spare, pair.target
            self.nbytes[pair.spare], self.dtypes[pair.spare] = self.nbytes[pair.target], dtype
            like = BufferPlan("", "scratch", (self.nbytes[pair.source] // dtype.itemsize,), dtype)
            for copy in pair.copies(_as_repeat(count), like):
                times, grid = self._formula(copy.repeat, count), (*copy.global_size, 0, 0)
                launches.append(
                    TracedLaunch(copy.kernel, when, times, 1, grid, (0, 0, 0), [*copy.args])
                )
        return launches

    def _formula(self, formula: Formula | int, count: Any) -> Any:
        if not isinstance(formula, Formula):
            return formula
        return tracing.merged(
            self.tree(formula.expression, _whole, count=count, iteration=self._iteration)
        )

    def _with_swaps(
        self, launch: TracedLaunch, rule: RepeatRule, count: Any, counter: str
    ) -> TracedLaunch:
        """Puts a tree of buffers in place of each buffer that the rule swaps."""
        choices: dict[str, Choice] = {}
        for pair in rule.swaps:
            choices |= pair.choices(_as_repeat(count), counter)

        def as_tree(argument: Any) -> Any:
            choice = chosen(argument, choices)
            if not isinstance(choice, Choice):
                return argument
            index, tree = self._formula(choice.index, count), FAILED
            for number, option in reversed([*enumerate(choice.options)]):
                tree = tracing.branch(index == number, option, tree)
            return tree

        return replace(launch, args=[tracing.mapped(tree, as_tree) for tree in launch.args])

    def _with_numbers(self, launch: TracedLaunch, needs: list[Any]) -> TracedLaunch:
        return replace(launch, args=[self._numbered(tree, needs) for tree in launch.args])

    def _numbered(self, tree: Any, needs: list[Any]) -> Any:
        """Gives buffers their numbers, and lists the images and samplers. Merges what it can."""

        def numbered(leaf: Any) -> Any:
            if isinstance(leaf, ImagePlan) and leaf not in self.images:
                self.images[leaf] = self._image(leaf, needs)
            if isinstance(leaf, SamplerPlan) and leaf not in self.samplers:
                self.samplers.append(leaf)
            if isinstance(leaf, str):
                return self.place(leaf)
            return -1 if leaf is None else leaf

        tree = tracing.mapped(tree, numbered)
        kinds = {
            "buffer" if type(x) is int else getattr(x, "dtype", None) for x in tracing.leaves(tree)
        }
        try:
            return tracing.merged(tree) if len(kinds) == 1 else tree
        except UntraceableError:
            return tree

    def _image(self, image: ImagePlan, needs: list[Any]) -> TracedImage:
        buffer = self.buffers[self._originals.get(image.name, image.name)]
        example = self.space.buffer_plan(buffer, self._example)
        form, shape = image_format(image, example), self._shape(buffer, _lengths, needs)
        rank = len(form.region)
        # The number of channels is part of the format.
        needs += map(operator.eq, shape[rank:], example.shape[rank:])
        return TracedImage(self.place(image.name), form, (*shape[:rank][::-1], 1)[:_AXES])


def _grid_limits(rank: Any, grid: list[Any], axes: Any, group: list[Any], device: Any) -> list[Any]:
    """The grid has `rank` axes. The group has `axes` of them, or none if the driver chooses it."""
    limits = [rank >= 1, rank <= _AXES, any_of(axes == 0, axes == rank)]
    for axis, most in enumerate(device.max_group_shape[:_AXES]):
        limits.append(any_of(rank <= axis, all_of(grid[axis] >= 1, grid[axis] <= 2**62)))
        limits.append(any_of(axes <= axis, all_of(group[axis] >= 1, group[axis] <= most)))
    items = math.prod(select(axes > axis, side, 1) for axis, side in enumerate(group))
    return [*limits, items <= device.max_group_size]


def _as_repeat(count: Any) -> Any:
    return _COUNT if isinstance(count, Symbol) else count


def _only_if(launch: TracedLaunch, condition: Any) -> TracedLaunch:
    return replace(launch, count=select(condition, 1 if launch.count is None else launch.count, 0))


def _uses_the_iteration(rule: LaunchRule) -> bool:
    deferred = [x for x in rule.args if isinstance(x, Expression) and is_deferred(x)]
    return bool(rule.swaps) or any(ITERATION in undeferred(x).needs for x in deferred)


def _scalar(name: str, dtype: np.dtype[Any]) -> Any:
    origin = f"scalars->{name}_value"
    if dtype.kind == "f" and dtype.itemsize > 2:
        return Variable(f"{name}_", origin, kind="float")
    if dtype.kind in "iu":
        return Variable(
            f"{name}_", f"(long long){origin}", (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
    # No expression can compute with it.
    return object()


def _is_in_range(argument: Any) -> Any:
    """NumPy refuses a whole number that its type cannot hold."""
    if not (
        isinstance(argument, Typed) and argument.dtype.kind in "iu" and is_number(argument.value)
    ):
        return True
    limits, value = np.iinfo(argument.dtype), argument.value
    return all_of(value >= max(limits.min, -LARGEST), value <= min(limits.max, LARGEST))
