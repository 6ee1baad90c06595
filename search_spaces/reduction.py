"""The sum of an array's elements, equal to `a.sum()`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner

from ._common import IMAGE, element_count, grid_size, group_count, template


def rounding_bound(a: NDArray[Any]) -> float:
    """No term passes through more than 128 roundings, at any size."""
    return 64 * float(np.finfo(a.dtype).eps) * float(np.abs(a).sum(dtype=float))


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
    description="a.sum()",
    template=template("reduction"),
    dims={"height": 4096, "width": 4096},
    dtypes=["float32", "float64"],
    params={
        "vec": [1, 2, 4, 8, 16],
        "group": [1, 16, 64, 128, 256, 512, 1024],
        "groups_per_unit": [1, 2, 4, 8, 16, 32, 128],
        "accumulators": [1, 2, 4, 8],
        "spread": ["contiguous", "group", "grid"],
        "tree": [False, True],
        "second_stage": ["tree", "serial", "last_group"],
    },
    baseline={"group": 256, "groups_per_unit": 4, "spread": "grid", "tree": True},
    constraints=[
        # Without these, several configs would generate the same code.
        lambda spread, group: spread != "group" or group > 1,
        lambda second_stage, group: second_stage != "tree" or group > 1,
        # One work-item has nothing to add up, and a long serial sum would lose accuracy.
        lambda tree, group: group > 1 if tree else group <= 16,
    ],
    buffers=[
        tuner.Buffer("a", "in", IMAGE),
        tuner.Buffer("parts", "scratch", group_count),
        tuner.Buffer("board", "scratch", board_words, dtype=np.uint32, zeroed=True),
        tuner.Buffer("out", "out", ()),
    ],
    launches=[
        tuner.Launch(
            "sum_array",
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
            when=lambda second_stage: second_stage != "last_group",
            global_size=second_group,
            local_size=second_group,
            local_bytes=lambda group, dtype: group * dtype.itemsize,
        ),
    ],
    reference=np.sum,
    atol=rounding_bound,
    flops=lambda height, width: height * width,
    alignment=16,
    any_size=True,
    any_shape=True,
    split=tuner.Split("height", combine="sum"),
)
