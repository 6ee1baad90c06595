"""The sum of an array's elements, or its sums along an axis, equal to `a.sum(axis)`."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

import tuner

from ._common import IMAGE, element_count, grid_size, group_count, steps, template
from ._split_sum import PADDING, adding_grid, adding_group, outputs_of_a_group, span_of_a_part

# The default of the dimension `axis`, which sums everything.
_WHOLE = -1


def reference(a: NDArray[Any], axis: int = _WHOLE, batch: int = 1) -> Any:
    return a.sum(None if axis == _WHOLE else axis - 2, dtype=float)


def rounding_bound(a: NDArray[Any], **dims: int) -> Any:
    """No term passes through more than 128 roundings, at any size."""
    return 64 * float(np.finfo(a.dtype).eps) * reference(np.abs(a), **dims)


def arrange(
    a: Any, axis: Any = None, keepdims: bool = False
) -> tuple[dict[str, int], list[Any], tuple[int, ...]] | None:
    """Sees the array as a stack of matrices, whose columns or rows are summed."""
    rank = len(a.shape)
    if axis is None and not keepdims and (a.is_contiguous or rank != 2):
        return None
    try:
        summed = range(rank) if axis is None else normalize_axis_tuple(axis, rank)
    except (TypeError, ValueError):
        raise tuner.RequestError(
            f"axis cannot be {axis!r} for the shape {a.shape}. Give a whole number from "
            f"{-rank} to {rank - 1}, or a tuple of different ones."
        ) from None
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
    return dims, [a.transpose([*before, *inner, *after])], shape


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
    return bool(values["axis"] != _WHOLE and axis_parts(values) > 1)


def parts(**values: Any) -> int:
    if values["axis"] == _WHOLE:
        return group_count(
            *(values[x] for x in ("groups_per_unit", "group", "vec", *IMAGE, "device"))
        )
    if axis_parts(values) == 1:
        return 1
    return axis_parts(values) * sum_count(*(values[x] for x in (*IMAGE, "axis", "batch"))) + PADDING


def suits_the_axis(
    axis: int, group: int, lanes: int, spread: str, tree: bool, second_stage: str
) -> bool:
    """Along an axis, only `lanes` shapes the kernel. The other three are fixed."""
    if axis == _WHOLE:
        return lanes == 1 and (second_stage != "tree" or group > 1)
    return lanes <= group and (spread, tree, second_stage) == ("grid", group > 1, "serial")


def default_config(
    height: int, width: int, axis: int, batch: int, dtype: np.dtype[Any], device: Any
) -> dict[str, Any]:
    is_cpu = device.kind == "cpu"
    if axis == _WHOLE and is_cpu:
        alone = {"group": 1, "tree": False, "spread": "contiguous", "second_stage": "last_group"}
        return {"vec": 16, "accumulators": 4, **alone}
    if axis == _WHOLE:
        return {"vec": 4, "accumulators": 4, "second_stage": "last_group"}
    fixed = {"second_stage": "serial", "tree": not is_cpu}
    if is_cpu:
        vec = 16 if width >= 16 else 4 if width > 1 else 1
        sums = 8 if width >= 512 else 4 if width >= 64 else 1
        return {"vec": vec, "accumulators": sums, "group": 1, "groups_per_unit": 32, **fixed}
    vec = 16 // dtype.itemsize
    if axis:
        lanes = 1 if width <= 16 else 4 if width <= 128 else 32
        lanes = 256 if width >= 2048 and height < 16 * device.compute_units else lanes
        return {"vec": vec if width % 4 == 0 else 1, "lanes": lanes, "accumulators": 4, **fixed}
    # Large groups on narrow strips need no second launch, unless the columns are long and few.
    large = {"group": 1024 if device.max_group_size >= 1024 else 256, "groups_per_unit": 1}
    lanes = 4 if width <= 2048 else 8
    if batch * width > 64 * device.compute_units:
        return {"vec": vec if width >= 8 else 1, "lanes": 8 if width >= 32 else 4, **fixed}
    large["accumulators"] = 1 + (width > 32 * device.compute_units and device.local_memory > 2**15)
    return {"vec": vec if width >= 8 else 1, "lanes": lanes, **large, **fixed}


def part_count(
    groups_per_unit: int, group: int, vec: int, height: int, width: int, device: Any
) -> np.int64:
    return np.int64(group_count(groups_per_unit, group, vec, height, width, device))


def board_words(groups_per_unit: int, device: Any) -> int:
    """One word counts the finished groups. Two more for each group hold its partial sum."""
    return int(1 + 2 * groups_per_unit * device.compute_units)


def second_group(second_stage: str, group: int) -> int:
    return group if second_stage == "tree" else 1


space = tuner.Space(
    "reduction",
    description="a.sum(axis)",
    template=template("reduction"),
    dims={"height": 4096, "width": 4096},
    optional_dims={"axis": _WHOLE, "batch": 1},
    dtypes=["float32", "float64"],
    size_limits={
        "axis must be 0 or 1": lambda axis: axis <= 1,
        "a batch needs axis=0": lambda axis, batch: batch == 1 or axis == 0,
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
    default_config=default_config,
    constraints=[
        suits_the_axis,
        # Without these, several configs would generate the same code.
        lambda spread, group: spread != "group" or group > 1,
        # One work-item has nothing to add up, and a long serial sum would lose accuracy.
        lambda tree, group: group > 1 if tree else group <= 16,
    ],
    buffers=[
        tuner.Buffer(
            "a",
            "in",
            IMAGE,
            extended_shape="(batch, height, width) if batch > 1 else (height, width)",
        ),
        tuner.Buffer("parts", "scratch", parts),
        tuner.Buffer("board", "scratch", board_words, dtype=np.uint32, zeroed=True),
        tuner.Buffer(
            "out",
            "out",
            (),
            extended_shape="(height,) if axis else (batch, width) if batch > 1 else (width,)",
        ),
    ],
    launches=[
        tuner.Launch(
            "sum_array",
            when=lambda axis: axis == _WHOLE,
            args=[
                "a",
                lambda second_stage: "board" if second_stage == "last_group" else "parts",
                *("out", element_count),
            ],
            global_size=grid_size,
            local_size=lambda group: group,
            local_bytes=lambda group, dtype: (group + 1) * dtype.itemsize,
        ),
        tuner.Launch(
            "sum_parts",
            args=["parts", "out", part_count],
            when=lambda axis, second_stage: axis == _WHOLE and second_stage != "last_group",
            global_size=second_group,
            local_size=second_group,
            local_bytes=lambda group, dtype: group * dtype.itemsize,
        ),
        tuner.Launch(
            "sum_axis",
            when=lambda axis: axis != _WHOLE,
            args=[
                *("a", "out", "parts", *IMAGE, "batch"),
                lambda **values: np.int32(span(values)),
            ],
            global_size=lambda **values: axis_groups(values) * axis_parts(values) * values["group"],
            local_size=lambda group: group,
            local_bytes=lambda axis, group, lanes, vec, accumulators, dtype: (
                group * dtype.itemsize * (1 if axis else vec * accumulators * (group > lanes)) + 16
            ),
        ),
        tuner.Launch(
            "add_parts",
            when=is_split,
            args=[
                "parts",
                "out",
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
        ),
    ],
    reference=reference,
    atol=rounding_bound,
    flops=lambda height, width, batch: height * width * batch,
    alignment=16,
    any_size=True,
    any_shape=True,
    arrange=arrange,
    split=tuner.Split("height", combine="sum"),
)
