"""`reduce`: a space that takes the sum, the minimum or the maximum of an expression."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.frontends.lines.elementwise import elementwise
from tuner.frontends.lines.line_space import (
    ARGUMENT_TYPES,
    LineArrays,
    LineSpace,
    common_shape,
    from_built_in,
)
from tuner.frontends.lines.typed_line import TypedLine
from tuner.frontends.space import Number, Space
from tuner.space.argument_types import WHOLE as WHOLE_NUMBER
from tuner.space.argument_types import checked, documented_like, list_of, one_of
from tuner.space.built_in_geometry import (
    IMAGE,
    PADDING,
    adding_grid,
    adding_group,
    element_count,
    grid_size,
    group_count,
    outputs_of_a_group,
    span_of_a_part,
    steps,
    template,
)
from tuner.space.declarations import Buffer, Launch, Split
from tuner.space.layout import Layout
from tuner.space.size import Size
from tuner.space.space import StartingPoint, Tolerance

# The default of the dimension `axis`, which sums everything.
WHOLE = -1


@documented_like(elementwise)
@checked(
    **ARGUMENT_TYPES,
    op=one_of("sum", "min", "max"),
    axis=WHOLE_NUMBER | list_of("a tuple of them", WHOLE_NUMBER),
)
def reduce(
    line: str,
    op: str = "sum",
    *,
    axis: int | Sequence[int] | None = None,
    scalars: Mapping[str, Any] | None = None,
    types: Mapping[str, DTypeLike] | None = None,
    preamble: str = "",
    name: str | None = None,
    dtypes: Sequence[DTypeLike] | None = None,
    reference: Callable[..., Any] | Space | None = None,
    fill: Callable[..., Any] | None = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | Callable[..., Any] | None = None,
    mismatches: float = 0,
    flops: Number | None = None,
    options: str | Sequence[str] = (),
    description: str = "",
) -> Space:
    """Returns a space that reduces an OpenCL C expression. A call takes `axis` and `keepdims`.

    Args:
        line: The expression. Statements that declare variables may come before it.
        op: `"sum"`, `"min"` or `"max"`.
        axis: The default of a call's `axis`, as in NumPy. `None` reduces all axes.

    Example:
        x = np.ones((30, 40), np.float32)
        tuner.load(tuner.reduce("x * y", op="sum"))(x, x, axis=0)
    """
    given = locals()
    arrays = LineArrays(given, op=op)
    read = arrays.line
    if len(read.outputs) > 1 or read.outputs != tuple(read.fresh_outputs):
        raise RequestError(
            f"The line assigns to {' and '.join(read.outputs)}, and a reduction has one result "
            f"and changes no input. Declare a variable, as in: float d = x - y; d * d"
            f"\n    {read.summary}"
        )
    (result,) = read.outputs
    computed_dtype = arrays.given_the_line(lambda line: line.types[result])
    scratch = [
        Buffer("parts", "scratch", _parts, dtype=computed_dtype),
        Buffer("board", "scratch", _board_words, dtype=np.uint32, zeroed=True),
    ]
    # As in the built-in `reduction`, a float array that is reduced to its own type needs none.
    stated = (types or {}).get(result)
    is_bare = read.is_a_bare_array and isinstance(stated, str) and stated in read.inputs
    may_convert = not (is_bare and all(np.dtype(each).kind == "f" for each in arrays.dtypes))
    totals = arrays.given_the_line(lambda line: "cltune_totals" if _converts(line) else result)
    launches = [*_whole_launches(arrays, totals), *_axis_launches(arrays, totals)]
    if may_convert:
        scratch.append(Buffer("cltune_totals", "scratch", _result_count, dtype=computed_dtype))
        launches.append(_conversion(arrays))
    # Chunks would each be converted.
    splits = arrays.given_the_line(lambda axis, line: axis == WHOLE and not _converts(line))
    stacked = "(batch, height, width) if batch > 1 else (height, width)"
    return LineSpace(
        kind="reduce",
        arrays=arrays,
        given=given,
        names={"op": op},
        start=_start,
        keywords=_axis_of_the_buffers,
        template=template("reduce"),
        dims={"height": 4096, "width": 4096},
        optional_dims={"axis": WHOLE, "batch": 1},
        size_limits={
            "axis must be 0 or 1": lambda axis: axis <= 1,
            "a batch needs axis=0": lambda axis, batch: batch == 1 or axis == 0,
            "a sum cannot be a bool": arrays.given_the_line(
                lambda line: op != "sum" or line.array_dtype(result).kind != "b"
            ),
        },
        params={
            "vec": [1, 2, 4, 8, 16],
            "group": [1, 16, 64, 128, 256, 512, 1024],
            "groups_per_unit": [1, 2, 4, 8, 16, 32, 128],
            "accumulators": [1, 2, 4, 8],
            "spread": ["contiguous", "group", "grid"],
            "tree": [False, True],
            "second_stage": ["tree", "serial", "last_group"],
            "lanes": [1, 2, 4, 8, 16, 32, 64, 128, 256],
        },
        baseline={"group": 256, "groups_per_unit": 4, "spread": "grid", "tree": True},
        default_config=arrays.given_the_line(_default_config),
        constraints=[
            _suits_the_axis,
            # Without these, several configs would generate the same code.
            lambda spread, group: spread != "group" or group > 1,
            # One work-item has nothing to add up, and a long serial sum would lose accuracy.
            lambda tree, group: group > 1 if tree else group <= 16,
        ],
        buffers=[
            *(arrays.buffer(each, IMAGE, stacked) for each in read.inputs),
            *scratch,
            arrays.buffer(
                result, (), "(height,) if axis else (batch, width) if batch > 1 else (width,)"
            ),
        ],
        launches=launches,
        any_shape=True,
        arrange=partial(_arrange, op, axis=axis),
        split=Split("height", combine=op, when=splits),  # type: ignore[arg-type]
    )


def _arrange(
    op: str, /, *layouts: Layout, axis: Any = None, keepdims: bool = False
) -> tuple[dict[str, int], list[Layout], tuple[int, ...]] | None:
    """Sees the arrays as stacks of matrices, whose columns or rows are reduced."""
    whole = common_shape(layouts)
    views, rank = [layout.broadcast_to(whole) for layout in layouts], len(whole)
    lead = next((x for x in views if all(x.strides)), views[0])
    is_plain = all(x.shape == whole for x in layouts) and (lead.is_contiguous or rank != 2)
    if axis is None and not keepdims and is_plain and 0 not in whole:
        return None
    try:
        summed = range(rank) if axis is None else normalize_axis_tuple(axis, rank)
    except (TypeError, ValueError):
        raise RequestError(
            f"axis cannot be {axis!r} for the shape {lead.shape}. Give a whole number from "
            f"{-rank} to {rank - 1}, or a tuple of different ones."
        ) from None
    if op != "sum" and any(whole[x] == 0 for x in summed):
        raise RequestError(
            f"An array of the shape {whole} has no {op}imum along an empty axis. "
            "Give at least one value."
        )
    shape = tuple(
        1 if x in summed else n for x, n in enumerate(lead.shape) if keepdims or x not in summed
    )
    dims, order = _as_matrices(lead, summed)
    return dims, [view.transpose(order) for view in views], shape


def _as_matrices(lead: Layout, summed: Collection[int]) -> tuple[dict[str, int], list[int]]:
    """The size of the stack, and the order of the array's axes in it."""
    # The axes in the order of memory, so that a transposed view needs no copy.
    axes = (x for x, length in enumerate(lead.shape) if length != 1)
    order = sorted(axes, key=lambda x: -abs(lead.strides[x]))
    kept, inner = sorted(x for x in order if x not in summed), [x for x in order if x in summed]
    start = order.index(inner[0]) if inner else len(kept)
    before, after = kept[:start], kept[start:]
    shape = lead.shape
    outer, length, rest = (math.prod(shape[x] for x in part) for part in (before, inner, after))
    if not kept:
        width = shape[inner[-1]] if inner else 1
        dims = {"height": length // max(width, 1), "width": width}
    elif rest == 1:
        dims = {"height": outer, "width": length, "axis": 1}
    else:
        dims = {"height": length, "width": rest, "axis": 0, "batch": outer}
    return dims, [*before, *inner, *after]


def _suits_the_axis(
    axis: int, group: int, lanes: int, spread: str, tree: bool, second_stage: str
) -> bool:
    """Along an axis, only `lanes` shapes the kernel. The other three are fixed."""
    if axis == WHOLE:
        return lanes == 1 and (second_stage != "tree" or group > 1)
    return lanes <= group and (spread, tree, second_stage) == ("grid", group > 1, "serial")


def _default_config(
    height: int, width: int, axis: int, batch: int, device: Any, line: TypedLine
) -> dict[str, Any]:
    if axis != WHOLE:
        piece = min(16 // line.itemsize, 4)
        along = _default_along_an_axis(height, width, axis, batch, piece, device)
        return {"second_stage": "serial", "tree": device.kind != "cpu", **along}
    shared = {"accumulators": 4, "second_stage": "last_group"}
    if device.kind == "cpu":
        return {"vec": 16, "group": 1, "tree": False, "spread": "contiguous", **shared}
    return {"vec": 4, **shared}


def _default_along_an_axis(
    height: int, width: int, axis: int, batch: int, piece: int, device: Any
) -> dict[str, int]:
    """`piece` is the number of elements in 16 bytes."""
    units = device.compute_units
    if device.kind == "cpu":
        vec = _by_width(width, {16: 16, 2: 4})
        sums = _by_width(width, {512: 8, 64: 4})
        return {"vec": vec, "accumulators": sums, "group": 1, "groups_per_unit": 32}
    if axis:
        lanes = _by_width(width, {129: 32, 17: 4})
        if width >= 2048 and height < 16 * units:
            lanes = 256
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


def _by_width(width: int, values: Mapping[int, int]) -> int:
    """`values` has the least width for each value, the widest first. Below them all, it is 1."""
    for least, value in values.items():
        if width >= least:
            return value
    return 1


def _start(line: TypedLine, size: Size) -> StartingPoint:
    dims = {name: size.values[name] for name in (*IMAGE, "axis", "batch") if name in size.dims}
    return from_built_in("reduction", dims, line, dict)


def _axis_of_the_buffers(dims: Mapping[str, Any]) -> dict[str, Any]:
    return {"axis": dims["axis"] - 2 if "axis" in dims else None}


def _parts(**values: Any) -> int:
    if values["axis"] != WHOLE:
        return axis_scratch(values)
    return group_count(*(values[x] for x in ("groups_per_unit", "group", "vec", *IMAGE, "device")))


# Reducing all axes


def _whole_launches(arrays: LineArrays, totals: Any) -> list[Launch]:
    (result,) = arrays.line.outputs
    local_bytes = arrays.given_the_line(
        lambda group, line: (group + 4) * line.types[result].itemsize
    )
    first = Launch(
        "sum_array",
        when=lambda axis: axis == WHOLE,
        args=[
            *arrays.arguments(arrays.line.inputs),
            lambda second_stage: "board" if second_stage == "last_group" else "parts",
            totals,
            element_count,
        ],
        global_size=grid_size,
        local_size=lambda group: group,
        local_bytes=local_bytes,
    )
    second = Launch(
        "sum_parts",
        args=["parts", totals, _part_count],
        when=lambda axis, second_stage: axis == WHOLE and second_stage != "last_group",
        global_size=_second_group,
        local_size=_second_group,
        local_bytes=local_bytes,
    )
    return [first, second]


def _part_count(
    groups_per_unit: int, group: int, vec: int, height: int, width: int, device: Any
) -> np.int64:
    return np.int64(group_count(groups_per_unit, group, vec, height, width, device))


def _board_words(groups_per_unit: int, device: Any) -> int:
    """One word counts the finished groups. Two more for each group hold its partial result."""
    return int(1 + 2 * groups_per_unit * device.compute_units)


def _second_group(second_stage: str, group: int) -> int:
    return group if second_stage == "tree" else 1


# Reducing along an axis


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


def _axis_launches(arrays: LineArrays, totals: Any) -> list[Launch]:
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
            totals,
            "parts",
            *IMAGE,
            "batch",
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
            "parts",
            totals,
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


# Converting the result


def _conversion(arrays: LineArrays) -> Launch:
    """The last launch, if the result has another type than it is computed in."""
    return Launch(
        "convert_result",
        when=arrays.given_the_line(_converts),
        args=[
            "cltune_totals",
            arrays.line.outputs[0],
            lambda height, width, axis, batch: np.int64(_result_count(height, width, axis, batch)),
        ],
        global_size=_result_count,
    )


def _converts(line: TypedLine) -> bool:
    return line.converts_to is not None


def _result_count(height: int, width: int, axis: int, batch: int) -> int:
    return 1 if axis == WHOLE else sum_count(height, width, axis, batch)
