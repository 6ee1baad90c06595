"""The shapes in a call of a line: that of its elements, and those of the inputs with subscripts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pycparser import c_ast

from tuner.clc.tree import statements_of, variables
from tuner.errors import RequestError
from tuner.frontends.lines.bounds import Span, Spans, bounds_of
from tuner.frontends.lines.guards import Addressing
from tuner.frontends.lines.line import MOST_AXES, Line, index_dims, table_dims
from tuner.frontends.lines.typed_line import TypedLine
from tuner.space.argument_types import SHAPE
from tuner.space.built_in_geometry import IMAGE
from tuner.space.layout import Layout, Shape

# A last axis of up to this length holds channels. Its length is written into the kernel.
MOST_CHANNELS = 4
_CHANNELS = [*range(1, MOST_CHANNELS + 1)]
# By the number of axes of the index.
DEFAULT_SHAPES: dict[int, Shape] = {0: (), 1: (2**24,), 2: (4096, 4096), 3: (256, 256, 256)}
DEFAULT_SHAPES |= {rank: (*[2] * (rank - 2), 512, 512) for rank in range(4, MOST_AXES + 1)}
# Random integers are under this, so a table of this length has a value for each.
_TABLE_LENGTH = 256

# A call's inputs by name.
Given = Mapping[str, Layout]


def common_shape(layouts: Iterable[Layout]) -> Shape:
    shapes = [layout.shape for layout in layouts]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise RequestError(
            f"The shapes {listed} cannot be broadcast. Give each axis the same length, or 1."
        ) from None


def aligned(own: Shape, shape: Shape) -> Shape:
    """`own` with leading axes of length 1, up to as many axes as `shape` has."""
    return (1,) * (len(shape) - len(own)) + own


def require_in_place_shapes(line: Line, given: Given, shape: Shape) -> None:
    for name in line.inputs:
        if name in line.outputs and aligned(given[name].shape, shape) != shape:
            raise RequestError(f"{name} is changed in place, so it must have the shape {shape}.")


def table_size(line: Line, given: Given) -> dict[str, int]:
    dims: dict[str, int] = {}
    for name, rank in line.tables.items():
        shape = given[name].shape
        if len(shape) != rank:
            raise RequestError(
                f"{name} has the shape {shape}, and the line gives it {rank} "
                f"{'subscript' if rank == 1 else 'subscripts'}. Give one for each axis."
            )
        dims |= dict(zip(table_dims(name, rank), shape, strict=True))
    return dims


def index_shape(line: Line, given: Given, stated: Any) -> Shape:
    """The length of each axis of the index. `stated` is the call's `shape`, or None."""
    index = line.given.index
    plain = common_shape(given[name] for name in line.element_inputs)
    if stated is None:
        shape = _usual_shape(line, given, plain)
    else:
        SHAPE.require("shape", stated)
        shape = tuple(map(int, np.atleast_1d(stated)))
    if len(shape) != len(index):
        cause = "No input tells the shape" if stated is None else f"The shape cannot be {shape}"
        raise RequestError(f"{cause}. Give shape= with a length for each of {', '.join(index)}.")
    if not _repeats_to(plain, shape):
        raise RequestError(
            f"The inputs without subscripts have the shape {plain}, which cannot be broadcast to "
            f"{shape}. Give them subscripts, or give another shape=."
        )
    return shape


def _usual_shape(line: Line, given: Given, plain: Shape) -> Shape:
    """That of the inputs with subscripts, unless those without need another."""
    index = line.given.index
    if any(name in line.outputs for name in line.inputs) and len(plain) == len(index):
        return plain
    tables = (given[name].shape for name in line.tables if line.tables[name] >= len(index))
    lengths = dict(zip(index, next(tables, ()), strict=False))
    if line.given.op:
        # A result does not show the shape of its terms, so a wrong guess would go unseen.
        lengths |= _lengths_of_subscripted_axes(line, given)
    if len(plain) == len(index):
        lengths = dict(zip(index, plain, strict=True)) | lengths
    shape = tuple(lengths[name] for name in index if name in lengths)
    return shape if _repeats_to(plain, shape) or len(plain) != len(index) else plain


def _lengths_of_subscripted_axes(line: Line, given: Given) -> dict[str, int]:
    """For each coordinate, the length of the first axis that has it as a whole subscript."""
    lengths: dict[str, int] = {}
    for read in line.table_reads:
        pairs = zip(statements_of(read.subscript), given[read.name.name].shape, strict=True)
        for subscript, length in pairs:
            if isinstance(subscript, c_ast.ID) and subscript.name in line.given.index:
                lengths.setdefault(subscript.name, length)
    return lengths


def _repeats_to(own: Shape, shape: Shape) -> bool:
    with suppress(ValueError):
        return np.broadcast_shapes(own, shape) == shape
    return False


def usual_table_size(line: Line, spans: Spans, shape: Sequence[int]) -> dict[str, int]:
    """For a search that has only the index's shape: lengths that suit the subscripts."""
    lengths = dict(zip(line.given.index, shape, strict=False))
    dims: dict[str, int] = {}
    for read in line.table_reads:
        subscripts = statements_of(read.subscript)
        is_an_image = len(subscripts) >= len(lengths) > 1
        others = [*shape] if is_an_image else []
        for axis, dim in enumerate(table_dims(read.name.name, len(subscripts))):
            length = _suitable_length(spans.of(subscripts[axis]), lengths)
            length = length or (others[axis] if axis < len(others) else _TABLE_LENGTH)
            dims[dim] = max(dims.get(dim, 1), length)
    return dims


def _suitable_length(span: Span | None, lengths: Mapping[str, int]) -> int:
    """0 if the subscript does not tell."""
    if span is None:
        return 0
    if not span.high.names:
        return max(span.high.constant + 1, 0)
    used = span.high.names & lengths.keys()
    return sum(abs(span.high.coefficient(name).constant) * lengths[name] for name in used)


def addressing(typed: TypedLine, borders: Sequence[str], values: Mapping[str, Any]) -> Addressing:
    """For a header, `values` has symbols, and each comparison of one makes two programs."""
    line = typed.line
    border = borders[values["border"]] if line.tables else borders[0]
    index, channels = index_dims(line.given.index), {}
    if len(index) > 1 and not line.given.op:
        channels = _channels(values, index[-1], _CHANNELS)
    if _is_huge(line, values):
        return Addressing(border, tuple(channels.items()), is_huge=True)

    counts = _CHANNELS
    if not getattr(values["device"], "is_here", False):
        # Each count is one more program in a header, so only the usual ones get one.
        counts = [*channels.values()] or [3, 4]
    # Neighbouring elements are near in memory, unless the last axis itself has channels.
    along_rows = set() if channels else _read_along_rows(line)
    for name, rank in line.tables.items():
        if rank > 1 and name not in along_rows:
            channels |= _channels(values, table_dims(name, rank)[-1], counts)
    return Addressing(border, tuple(channels.items()), is_inside=bounds_of(typed).hold_at(values))


def _is_huge(line: Line, values: Mapping[str, Any]) -> bool:
    shapes = [table_dims(name, rank) for name, rank in line.tables.items()]
    if line.given.index:
        shapes.append(["batch", *IMAGE] if line.given.op else index_dims(line.given.index))
    counts = (math.prod((values[dim] for dim in dims), start=1.0) for dims in shapes)
    return bool(sum(count >= 2**31 for count in counts))


def _channels(values: Mapping[str, Any], dim: str, counts: Sequence[int]) -> dict[str, int]:
    for count in counts:
        if values[dim] == count:
            return {dim: count}
    return {}


def _read_along_rows(line: Line) -> set[str]:
    """The tables whose last subscript has the last coordinate."""
    last = line.given.index[-1:]
    reads = line.table_reads
    return {x.name.name for x in reads if {*last} & {*variables(statements_of(x.subscript)[-1])}}
