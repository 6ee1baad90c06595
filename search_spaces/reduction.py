"""The sum of an array's elements, or its sums along an axis, equal to `a.sum(axis)`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner

from ._common import IMAGE, element_count, grid_size, group_count, template
from ._reduction_axis import AXIS_LAUNCHES, WHOLE, arrange, axis_scratch, default_along_an_axis


def reference(a: NDArray[Any], axis: int = WHOLE, batch: int = 1) -> Any:
    return a.sum(None if axis == WHOLE else axis - 2, dtype=float)


def rounding_bound(a: NDArray[Any], **dims: int) -> Any:
    """No term passes through more than 128 roundings, at any size."""
    return 64 * float(np.finfo(a.dtype).eps) * reference(np.abs(a), **dims)


def suits_the_axis(
    axis: int, group: int, lanes: int, spread: str, tree: bool, second_stage: str
) -> bool:
    """Along an axis, only `lanes` shapes the kernel. The other three are fixed."""
    if axis == WHOLE:
        return lanes == 1 and (second_stage != "tree" or group > 1)
    return lanes <= group and (spread, tree, second_stage) == ("grid", group > 1, "serial")


def default_config(
    height: int, width: int, axis: int, batch: int, dtype: np.dtype[Any], device: Any
) -> dict[str, Any]:
    if axis != WHOLE:
        along = default_along_an_axis(height, width, axis, batch, 16 // dtype.itemsize, device)
        return {"second_stage": "serial", "tree": device.kind != "cpu", **along}
    shared = {"accumulators": 4, "second_stage": "last_group"}
    if device.kind == "cpu":
        return {"vec": 16, "group": 1, "tree": False, "spread": "contiguous", **shared}
    return {"vec": 4, **shared}


def parts(**values: Any) -> int:
    if values["axis"] != WHOLE:
        return axis_scratch(values)
    return group_count(*(values[x] for x in ("groups_per_unit", "group", "vec", *IMAGE, "device")))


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
    optional_dims={"axis": WHOLE, "batch": 1},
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
            when=lambda axis: axis == WHOLE,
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
            when=lambda axis, second_stage: axis == WHOLE and second_stage != "last_group",
            global_size=second_group,
            local_size=second_group,
            local_bytes=lambda group, dtype: group * dtype.itemsize,
        ),
        *AXIS_LAUNCHES,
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
