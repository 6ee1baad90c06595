"""Reductions along an axis: how a call becomes a size, and its launches and defaults."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tuner.errors import RequestError
from tuner.lines.line_arrays import LineArrays
from tuner.lines.line_space import common_shape
from tuner.space.built_in_geometry import (
    IMAGE,
    PADDING,
    adding_grid,
    adding_group,
    outputs_of_a_group,
    span_of_a_part,
    steps,
)
from tuner.space.declarations import Launch
from tuner.space.layout import Layout

# The default of the dimension `axis`, which sums everything.
WHOLE = -1


def arrange(
    op: str, /, *layouts: Layout, axis: Any = None, keepdims: bool = False
) -> tuple[dict[str, int], list[Layout], tuple[int, ...]] | None:
    """Sees the arrays as stacks of matrices, whose columns or rows are reduced."""
    whole = common_shape(layouts)
    views, rank = [layout.broadcast_to(whole) for layout in layouts], len(whole)
    a = next((x for x in views if all(x.strides)), views[0])
    is_plain = all(x.shape == whole for x in layouts) and (a.is_contiguous or rank != 2)
    if axis is None and not keepdims and is_plain and 0 not in whole:
        return None
    try:
        summed = range(rank) if axis is None else normalize_axis_tuple(axis, rank)
    except (TypeError, ValueError):
        raise RequestError(
            f"axis cannot be {axis!r} for the shape {a.shape}. Give a whole number from "
            f"{-rank} to {rank - 1}, or a tuple of different ones."
        ) from None
    if op != "sum" and any(whole[x] == 0 for x in summed):
        raise RequestError(
            f"An array of the shape {whole} has no {op}imum along an empty axis. "
            "Give at least one value."
        )
    shape = tuple(
        1 if x in summed else n for x, n in enumerate(a.shape) if keepdims or x not in summed
    )
    # The axes in the order of memory, so that a transposed view needs no copy.
    order = sorted((x for x in range(rank) if a.shape[x] != 1), key=lambda x: -abs(a.strides[x]))
    kept, inner = sorted(x for x in order if x not in summed), [x for x in order if x in summed]
    start = order.index(inner[0]) if inner else len(kept)
    before, after = kept[:start], kept[start:]
    outer, length, rest = (math.prod(a.shape[x] for x in part) for part in (before, inner, after))
    if not kept:
        width = a.shape[inner[-1]] if inner else 1
        dims = {"height": length // max(width, 1), "width": width}
    elif rest == 1:
        dims = {"height": outer, "width": length, "axis": 1}
    else:
        dims = {"height": length, "width": rest, "axis": 0, "batch": outer}
    return dims, [view.transpose([*before, *inner, *after]) for view in views], shape


def sum_count(height: int, width: int, axis: int, batch: int) -> int:
    return height if axis else batch * width


def axis_groups(values: dict[str, Any]) -> int:
    """The groups that cover the sums, without a split."""
    if values["axis"]:
        return steps(values["height"], max(values["group"] // values["lanes"], 1))
    strip = values["lanes"] * values["vec"] * values["accumulators"]
    return int(values["batch"] * steps(values["width"], strip))


def span(values: dict[str, Any]) -> int:
    along_a_row = values["lanes"] * values["vec"] * values["accumulators"]
    least = 16 * (along_a_row if values["axis"] else max(values["group"] // values["lanes"], 1))
    terms = values["width" if values["axis"] else "height"]
    return span_of_a_part(
        terms, axis_groups(values), values["groups_per_unit"], least, values["device"]
    )


def axis_parts(values: dict[str, Any]) -> int:
    return steps(values["width" if values["axis"] else "height"], span(values))


def is_split(**values: Any) -> bool:
    return bool(values["axis"] != WHOLE and axis_parts(values) > 1)


def axis_scratch(values: dict[str, Any]) -> int:
    sums = sum_count(*(values[name] for name in (*IMAGE, "axis", "batch")))
    return axis_parts(values) * sums + PADDING if axis_parts(values) > 1 else 1


def default_along_an_axis(
    height: int, width: int, axis: int, batch: int, piece: int, device: Any
) -> dict[str, int]:
    """`piece` is the number of elements in 16 bytes."""
    units = device.compute_units
    if device.kind == "cpu":
        vec = 16 if width >= 16 else 4 if width > 1 else 1
        sums = 8 if width >= 512 else 4 if width >= 64 else 1
        return {"vec": vec, "accumulators": sums, "group": 1, "groups_per_unit": 32}
    if axis:
        lanes = 1 if width <= 16 else 4 if width <= 128 else 32
        lanes = 256 if width >= 2048 and height < 16 * units else lanes
        return {"vec": piece if width % 4 == 0 else 1, "lanes": lanes, "accumulators": 4}
    vec = piece if width >= 8 else 1
    if batch * width > 64 * units:
        return {"vec": vec, "lanes": 8 if width >= 32 else 4}
    # Large groups on narrow strips need no second launch, unless the columns are long and few.
    return {
        "vec": vec,
        "lanes": 4 if width <= 2048 else 8,
        "group": 1024 if device.max_group_size >= 1024 else 256,
        "groups_per_unit": 1,
        "accumulators": 2 if width > 32 * units and device.local_memory > 2**15 else 1,
    }


def axis_launches(arrays: LineArrays, totals: Any) -> list[Launch]:
    """`totals` is the argument for the buffer that gets the results."""

    def local_bytes(
        axis: int, group: int, lanes: int, vec: int, accumulators: int, line: Any
    ) -> int:
        sums = 1 if axis else vec * accumulators * (group > lanes)
        return int(group * line.types[line.outputs[0]].itemsize * sums + 16)

    first = Launch(
        "sum_axis",
        when=lambda axis: axis != WHOLE,
        args=[
            *arrays.arguments(arrays.line.inputs),
            *(totals, "parts", *IMAGE, "batch"),
            lambda **values: np.int32(span(values)),
        ],
        global_size=lambda **values: axis_groups(values) * axis_parts(values) * values["group"],
        local_size=lambda group: group,
        local_bytes=arrays.given_the_line(local_bytes),
    )
    second = Launch(
        "add_parts",
        when=is_split,
        args=[
            *("parts", totals),
            lambda height, width, axis, batch: np.int64(sum_count(height, width, axis, batch)),
            lambda **values: np.int32(axis_parts(values)),
            lambda height, width, axis, batch, device: np.int32(
                outputs_of_a_group(sum_count(height, width, axis, batch), device)
            ),
        ],
        global_size=lambda height, width, axis, batch, device: adding_grid(
            sum_count(height, width, axis, batch), device
        ),
        local_size=adding_group,
    )
    return [first, second]
