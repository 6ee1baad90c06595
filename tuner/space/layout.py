"""Finds a call's size from its arrays' shapes and strides, and which array fills which buffer."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.space.argument_types import ArgumentNameError
from tuner.space.dtypes import advice, converted, is_equivalent
from tuner.space.plan import Array, BufferPlan
from tuner.space.size import Named, Size, SizeLike
from tuner.space.space import BaseSpace, checked_dtype

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A view of one of a call's inputs, without its data. A space's `arrange` gets these."""

    # The input's place in the call.
    position: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]

    @classmethod
    def in_c_order(cls, shape: Shape, dtype: np.dtype[Any], position: int = 0) -> "Layout":
        strides = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(position, shape, tuple(strides), dtype)

    @cached_property
    def extent(self) -> tuple[int, int]:
        """Its first byte and the one after its last, counted from its first element."""
        reach = [stride * (n - 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        start = sum(each for each in reach if each < 0)
        return start, start + sum(map(abs, reach)) + self.dtype.itemsize

    @cached_property
    def is_contiguous(self) -> bool:
        step = self.dtype.itemsize
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if length > 1 and stride != step:
                return False
            step *= length
        return True

    def transpose(self, axes: Sequence[int]) -> "Layout":
        """Puts the axes in this order. An axis that is left out is read at its first index."""
        shape, strides = (tuple(own[axis] for axis in axes) for own in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast_to(self, shape: Shape) -> "Layout":
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise RequestError(f"The shape {self.shape} cannot be broadcast to {shape}.")
        own = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))

    def view(self, array: Array) -> Array:
        if (array.shape, array.strides) == (self.shape, self.strides):
            return array
        return np.lib.stride_tricks.as_strided(array, self.shape, self.strides, writeable=False)


@dataclass(frozen=True)
class Arrangement:
    size: Size
    # For each input buffer, the view whose elements fill it in C order.
    inputs: Sequence[Layout]
    # The shapes in which the caller sees outputs, where they differ from the buffers'.
    shapes: Mapping[str, Shape]


def arrange(
    space: BaseSpace,
    layouts: Sequence[Layout],
    size: SizeLike,
    options: Mapping[str, Any],
    out_dtypes: Sequence[Any] = (),
) -> Arrangement:
    """`out_dtypes` are those of the arrays that the caller gave for the results."""
    names = [buffer.name for buffer in space.inputs]
    if len(layouts) != len(names):
        message = f"{space.name} takes the arrays ({', '.join(names)}), and got {len(layouts)}."
        if len(layouts) > len(names):
            example = "axis" if "axis" in space.optional_dims else next(iter(space.scalars), "out")
            message += f" Other arguments go by name, such as {example}=."
        raise RequestError(message)
    own_options = dict(options)
    choices = take_choices(space, own_options)
    _check_keywords(space, own_options)
    given = {name: x.dtype for name, x in zip(names, layouts, strict=True)}
    input_dtypes = space.converted_dtypes(given)
    lead = next((input_dtypes[b.name] for b in space.inputs if b.dtype is None), None)
    if typed := space.typed_dims(input_dtypes):
        size = {**space.stated_dims(size), **typed}
    if axes := output_dims(space):
        stated = space.stated_dims(size)
        if stated.keys() >= {*axes}:
            own_options.setdefault("shape", [stated[axis] for axis in axes])
    own = space.arrange(*layouts, **own_options) if space.arrange else None
    arranged = _as_told(space, size, lead, *own) if own else _by_shapes(space, size, lead, layouts)
    results = (buffer.name for buffer in space.buffers if buffer.role == "out")
    dtypes = [*input_dtypes.items(), *zip(results, out_dtypes, strict=False)]
    shown = {f"{name}_dtype": dtype.name for name, dtype in dtypes if isinstance(dtype, np.dtype)}
    arranged = replace(arranged, size=with_choices(space, arranged.size, {**shown, **choices}))
    buffers = [space.buffer_plan(buffer, arranged.size.context) for buffer in space.inputs]
    check_dtypes(buffers, input_dtypes)
    if own and not space.is_empty(arranged.size.values):
        _check_element_counts(space, arranged)
    return arranged


def output_dims(space: BaseSpace) -> list[str]:
    """For a line whose outputs have the call's `shape`: its dimensions. `out=` tells it too."""
    if not (space.is_a_line and space.arrange and "shape" in _keywords(space.arrange, 0)):
        return []
    shape = space.outputs[0].shape
    return [] if callable(shape) else [*map(str, shape)]


def call_keywords(space: BaseSpace) -> list[str]:
    """Those that the space's own `arrange` takes, such as `axis`."""
    return _keywords(space.arrange, len(space.inputs)) if space.arrange else []


def _check_keywords(space: BaseSpace, options: Mapping[str, Any]) -> None:
    names, known = [buffer.name for buffer in space.inputs], call_keywords(space)
    if not (unknown := [name for name in options if name not in known]):
        return
    if unknown[0] in names:
        raise ArgumentNameError(f"{unknown[0]} is given by position and by name. Give it once.")
    offered = ["out", "size", *names, *space.scalars, *known, *choices_of(space)]
    hint = suggestion(unknown[0], offered)
    raise ArgumentNameError(f"{space.name} has no argument {unknown[0]!r}. {hint}")


def _check_element_counts(space: BaseSpace, arranged: Arrangement) -> None:
    """Checks the shapes that a space's own `arrange` gave."""
    pairs = zip(space.inputs, arranged.inputs, strict=True)
    shapes = {buffer.name: layout.shape for buffer, layout in pairs} | dict(arranged.shapes)
    for buffer in (buffer for buffer in space.buffers if buffer.name in shapes):
        planned = space.buffer_plan(buffer, arranged.size.context)
        if math.prod(shapes[buffer.name]) != planned.count:
            raise RequestError(
                f"arrange gave {buffer.name} the shape {shapes[buffer.name]}, and at "
                f"{arranged.size.text} it has {planned.shape}. Both must have as many elements."
            )


def _keywords(function: Callable[..., Any], positional: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [
        x.name for at, x in enumerate(parameters) if at >= positional or x.kind is x.KEYWORD_ONLY
    ]


def choices_of(space: BaseSpace) -> dict[str, Named]:
    return {name: x for name, x in space.optional_dims.items() if isinstance(x, Named)}


def take_choices(space: BaseSpace, keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes those of a call's keywords that name a choice, such as `border`, and returns them."""
    given = {name: keywords.pop(name) for name in choices_of(space) if name in keywords}
    return {
        name: checked_dtype(value).name if name.endswith("_dtype") else str(value)
        for name, value in given.items()
        if value is not None
    }


def with_choices(space: BaseSpace, size: Size, choices: Mapping[str, Any]) -> Size:
    """A choice called `NAME_dtype` is the type of that buffer. It is set only if that differs."""
    typed = {f"{buffer.name}_dtype": buffer for buffer in space.buffers}
    for name, default in choices_of(space).items():
        present = space.dtype_of(typed[name], size.context).name if name in typed else None
        if name in choices and choices[name] != present:
            dims = {**size.dims, name: default.index(name, choices[name])}
            size = space.size(dims, size.dtype, may_be_empty=space.is_empty(size.values))
    return size


def _as_told(
    space: BaseSpace,
    size: SizeLike,
    dtype: np.dtype[Any] | None,
    dims: Mapping[str, int],
    inputs: Sequence[Layout],
    shape: Sequence[int],
) -> Arrangement:
    is_empty = any(0 in x.shape for x in inputs) or any(dims.get(x) == 0 for x in space.dims)
    stated = space.stated_dims(size, is_empty)
    sized = space.size({**stated, **dims}, dtype, may_be_empty=is_empty)
    # The arrays say nothing of a choice, such as a border.
    implied = {name: n for name, n in space.optional_dims.items() if not isinstance(n, Named)}
    for name, value in stated.items():
        if value != (shown := {**stated, **implied, **dims}[name]):
            raise RequestError(f"size= has {name}={value}, and the arrays {shown}. Leave it out.")
    outputs = (buffer.name for buffer in space.buffers if buffer.role == "out")
    return Arrangement(sized, inputs, dict.fromkeys(outputs, tuple(shape)))


def _by_shapes(
    space: BaseSpace, size: SizeLike, dtype: np.dtype[Any] | None, layouts: Sequence[Layout]
) -> Arrangement:
    stand_ins, shapes = {}, {}
    for buffer, layout in zip(space.inputs, layouts, strict=True):
        shape = layout.shape
        if space.any_shape and shape != layouts[0].shape:
            raise RequestError(
                f"{buffer.name} has the shape {shape}, and must have {layouts[0].shape}."
            )
        seen = folded(shape) if space.any_shape else shape
        stand_ins[buffer.name] = np.broadcast_to(np.empty((), layout.dtype), seen)
    if space.any_shape and layouts:
        shapes = {b.name: layouts[0].shape for b in space.buffers if b.shape == tuple(space.dims)}
    is_empty = any(0 in x.shape for x in layouts)
    return Arrangement(space.size(size, dtype, stand_ins, is_empty), layouts, shapes)


def folded(shape: Shape) -> Shape:
    """Reshapes any shape to two axes, as near to a square as a power of two allows."""
    count = math.prod(shape)
    if not count:
        return 0, 1
    if len(shape) == 2:
        return shape
    width = math.gcd(count, 1 << (count.bit_length() - 1) // 2)
    return count // width, width


def as_planned(buffer: BufferPlan, array: Array) -> Array:
    """Converts the array to the plan's dtype and shape. It is a view where possible."""
    if array.shape == buffer.shape and array.dtype == buffer.dtype:
        return array
    return converted(array, buffer.dtype).reshape(buffer.shape)


def check_dtypes(buffers: Sequence[BufferPlan], dtypes: Mapping[str, np.dtype[Any]]) -> None:
    for buffer in (buffer for buffer in buffers if buffer.name in dtypes):
        given = dtypes[buffer.name]
        if not is_equivalent(given, buffer.dtype):
            way_out = advice(given, [buffer.dtype])
            raise RequestError(f"{buffer.name} is {given}, and must be {buffer.dtype}. {way_out}")
