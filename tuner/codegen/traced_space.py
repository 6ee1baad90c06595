"""A space's buffers, launches and constraints as symbols, for all sizes and configs of a header.

`Problem` computes the same things for real numbers.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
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
from tuner.space.plan import BufferPlan, Choice, ImagePlan, LaunchPlan, LocalBytes, SamplerPlan
from tuner.space.size import MAX_DIMENSION
from tuner.space.space import BaseSpace
from tuner.space.swap import SwapRule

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
        self.launches = [launch for rule in space.launches for launch in self._launches(rule)]
        self.conditions.append(("a launch", any_of(*(x.when for x in self.launches))))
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

        count = self._number(rule.repeat, _whole, [] if rule.repeats_by_scalar else needs)
        if not rule.repeats_by_scalar:
            needs += [count >= 0, count <= MAX_DIMENSION]
        args = [self._argument(rule, argument, needs) for argument in rule.args]
        launches = []
        for pair in rule.swaps:
            choices, copies = self._swap(pair, rule.kernel, count)
            args = [tracing.mapped(tree, partial(self._swapped, choices, count)) for tree in args]
            launches += [self._copy(copy, when, count) for copy in copies]
        numbered = [self._numbered(tree, needs) for tree in args]
        fits = any_of(negation(when), all_of(*needs))
        self.conditions.append((f"the limits of {rule.kernel}", fits))
        runs_once = not (isinstance(count, Symbol) or count != 1 or _uses_the_iteration(rule))
        own = TracedLaunch(
            kernel=rule.kernel,
            when=when,
            count=None if runs_once else count,
            rank=rank,
            grid=tuple(grid),
            group=tuple(group),
            args=numbered,
        )
        return [*launches, own]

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

    def _swap(
        self, pair: SwapRule, kernel: str, count: Any
    ) -> tuple[dict[str, Any], list[LaunchPlan]]:
        """Returns the choice that takes the place of each of the two buffers, and the copies."""
        names, dtype = (pair.source, pair.target), self.dtypes[pair.source]
        like = BufferPlan("", "scratch", (self.nbytes[pair.source] // dtype.itemsize,), dtype)
        repeat = _COUNT if isinstance(count, Symbol) else count
        copies, swapped = pair.applied(
            LaunchPlan(kernel, names, (1,), None, repeat), lambda _: like
        )
        self.buffers[pair.spare] = replace(
            self.buffers[pair.target], name=pair.spare, role="scratch"
        )
        self.nbytes[pair.spare], self.dtypes[pair.spare] = self.nbytes[pair.target], dtype
        self._originals[pair.spare] = pair.target
        return dict(zip(names, swapped.args, strict=True)), copies

    def _formula(self, formula: Formula | int, count: Any) -> Any:
        if not isinstance(formula, Formula):
            return formula
        return tracing.merged(
            self.tree(formula.expression, _whole, count=count, iteration=self._iteration)
        )

    def _swapped(self, choices: Mapping[str, Choice], count: Any, argument: Any) -> Any:
        name = argument.name if isinstance(argument, ImagePlan) else argument
        if not (isinstance(name, str) and name in choices):
            return argument
        index, tree = self._formula(choices[name].index, count), FAILED
        for number, option in reversed([*enumerate(choices[name].options)]):
            own = replace(argument, name=str(option)) if isinstance(argument, ImagePlan) else option
            tree = tracing.branch(index == number, own, tree)
        return tree

    def _copy(self, copy: LaunchPlan, when: Any, count: Any) -> TracedLaunch:
        args = [self._numbered(argument, []) for argument in copy.args]
        grid = (*copy.global_size, 0, 0)
        return TracedLaunch(
            copy.kernel, when, self._formula(copy.repeat, count), 1, grid, (0, 0, 0), args
        )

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
