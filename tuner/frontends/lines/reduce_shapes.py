"""Sees a reduction's arrays as stacks of matrices, whose columns or rows are reduced."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tuner.errors import RequestError
from tuner.frontends.lines.line import Line, index_dims
from tuner.frontends.lines.shapes import common_shape, index_shape, table_size
from tuner.frontends.lines.typed_line import POSITIONS
from tuner.space.layout import Layout, Shape

# Rows of up to so many terms have a kernel of their own, with their length written into it.
SHORT = 8

Arranged = tuple[dict[str, int], list[Layout], Shape]


def arrange(
    line: Line, /, *layouts: Layout, axis: Any = None, keepdims: bool = False
) -> Arranged | None:
    given = dict(zip(line.inputs, layouts, strict=True))
    whole = common_shape(given[name] for name in line.element_inputs)
    views = [given[name].broadcast_to(whole) for name in line.element_inputs]
    lead = next((x for x in views if all(x.strides)), views[0])
    is_plain = all(x.shape == whole for x in layouts) and (lead.is_contiguous or len(whole) != 2)
    if axis is None and not keepdims and is_plain and 0 not in whole and not line.tables:
        return None
    return _arranged_like(lead, line, given, axis, keepdims)[0]


def arrange_by_index(
    line: Line, /, *layouts: Layout, axis: Any = None, keepdims: bool = False, shape: Any = None
) -> Arranged:
    given = dict(zip(line.inputs, layouts, strict=True))
    whole = index_shape(line, given, shape)
    lead = Layout.in_c_order(whole, np.dtype("uint8"))
    (dims, views, result), (_, inner, after) = _arranged_like(lead, line, given, axis, keepdims)
    dims |= dict(zip(index_dims(line.given.index), whole, strict=True))
    if after and after[0] < inner[-1]:
        # The reduced axes have others between them, so the kernel must know which they are.
        dims["gathered"] = sum(2**each for each in inner)
    return dims, views, result


def _arranged_like(
    lead: Layout, line: Line, given: Mapping[str, Layout], axis: Any, keepdims: bool
) -> tuple[Arranged, "_Axes"]:
    """`lead` has the shape of all terms, and the order in which they are best read."""
    op, whole = line.given.op, lead.shape
    summed = _reduced_axes(whole, axis)
    if op != "sum" and any(whole[x] == 0 for x in summed):
        raise RequestError(
            f"An array of the shape {whole} has no {op[-3:]}imum along an empty axis. "
            "Give at least one value."
        )
    shape = tuple(
        1 if x in summed else n for x, n in enumerate(whole) if keepdims or x not in summed
    )
    axes = _sorted_axes(lead, summed, keeps_order=op in POSITIONS)
    dims, views = _matrix_size(whole, axes) | table_size(line, given), dict(given)
    is_short = dims.get("axis") == 1 and dims["width"] <= SHORT and len(line.element_inputs) > 1
    for name in line.element_inputs:
        view = given[name].broadcast_to(whole)
        if is_short and not any(view.strides[x] for x in (*axes.before, *axes.after)):
            dims[f"{name}_repeats"] = 1
            views[name] = view.transpose(axes.inner)
        else:
            views[name] = view.transpose([*axes.before, *axes.inner, *axes.after])
    return (dims, [*views.values()], shape), axes


def _reduced_axes(shape: Shape, axis: Any) -> Collection[int]:
    rank = len(shape)
    try:
        return range(rank) if axis is None else normalize_axis_tuple(axis, rank)
    except (TypeError, ValueError):
        raise RequestError(
            f"axis cannot be {axis!r} for the shape {shape}. Give a whole number from "
            f"{-rank} to {rank - 1}, or a tuple of different ones."
        ) from None


class _Axes(NamedTuple):
    """An array's axes in the order of the stack, without those of length 1. `inner` is reduced."""

    before: list[int]
    inner: list[int]
    after: list[int]


def _sorted_axes(lead: Layout, summed: Collection[int], keeps_order: bool) -> _Axes:
    # The axes in the order of memory, so that a transposed view needs no copy.
    axes = (x for x, length in enumerate(lead.shape) if length != 1)
    order = sorted(axes, key=lambda x: -abs(lead.strides[x]))
    kept, inner = sorted(x for x in order if x not in summed), [x for x in order if x in summed]
    start = order.index(inner[0]) if inner else len(kept)
    return _Axes(kept[:start], sorted(inner) if keeps_order else inner, kept[start:])


def _matrix_size(shape: Shape, axes: _Axes) -> dict[str, int]:
    outer, length, rest = (math.prod(shape[x] for x in part) for part in axes)
    if not (axes.before or axes.after):
        width = shape[axes.inner[-1]] if axes.inner else 1
        return {"height": length // max(width, 1), "width": width}
    if rest == 1:
        return {"height": outer, "width": length, "axis": 1}
    return {"height": length, "width": rest, "axis": 0, "batch": outer}
