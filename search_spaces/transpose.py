"""The transpose of a matrix, equal to `numpy.ascontiguousarray(a.T)`.

Dimensions:
    height, width: The rows and columns of `a`.

Parameters:
    family: Square `tiles`, or `narrow` where one side is at most 16. That shuffles whole vectors
        in registers, and is compiled for each length of the short side.
    vec: The elements in a vector.
    tile: The edge of a group's tile.
    group_x, group_y: The work-group's shape.
    local_tile: Whether the tile is transposed in registers, or in a plain or a padded local tile.
    coalesce: The side that is coalesced. With a local tile, both are.
    order: How the groups walk over the tiles.
    streaming: Whether stores bypass the caches, where the compiler can do that.
"""

from typing import Any

import numpy as np

import tuner
from tuner.space.built_in_geometry import IMAGE, steps, template

_MOST_SIDE = 16


def suits_the_family(
    family: str,
    vec: int,
    tile: int,
    group_x: int,
    group_y: int,
    local_tile: str,
    coalesce: str,
    order: str,
) -> bool:
    if family == "narrow":
        return (tile, local_tile, coalesce, order) == (16, "none", "reads", "rows")
    return group_x * vec <= tile and group_y * (vec if local_tile == "none" else 1) <= tile


def grid(
    family: str, height: int, width: int, vec: int, tile: int, group_x: int, group_y: int
) -> tuple[int, int]:
    if family == "narrow":
        return steps(max(height, width), vec * group_x * group_y) * group_x, group_y
    return steps(height, tile) * steps(width, tile) * group_x, group_y


def default_config(height: int, width: int, dtype: np.dtype[Any], device: Any) -> dict[str, Any]:
    is_cpu, side = device.kind == "cpu", min(height, width)
    if side <= _MOST_SIDE:
        vec = 8 if is_cpu else 16 // dtype.itemsize
        return {"family": "narrow", "vec": vec, "group_x": 64, "group_y": 4}
    if is_cpu:
        if side >= 2048:
            return {"vec": 16, "tile": 256, "group_x": 1, "group_y": 4}
        return {"vec": 8, "tile": 64 if side >= 256 else 32, "group_x": 1, "group_y": 4}
    tile = 64 if side >= 256 and dtype.itemsize == 4 else 32
    staged = {"local_tile": "padded", "coalesce": "both", "order": "columns"}
    return {"tile": tile, "group_x": 32, "group_y": 8, **staged}


space = tuner.Space(
    "transpose",
    description="numpy.ascontiguousarray(a.T)",
    template=template("transpose"),
    dims={"height": 4096, "width": 4096},
    dtypes=["float32", "float64"],
    params={
        "family": ["tiles", "narrow"],
        "vec": [1, 2, 4, 8, 16],
        "tile": [16, 32, 64, 128, 256],
        "group_x": [1, 4, 8, 16, 32, 64],
        "group_y": [1, 2, 4, 8, 16, 32],
        "local_tile": ["none", "plain", "padded"],
        "coalesce": ["reads", "writes", "both"],
        "order": ["rows", "columns", "diagonal"],
        "streaming": [False, True],
    },
    baseline={"group_x": 16, "group_y": 16},
    default_config=default_config,
    constraints=[
        lambda family, height, width: family == "tiles" or min(height, width) <= _MOST_SIDE,
        lambda coalesce, local_tile: (coalesce == "both") == (local_tile != "none"),
        suits_the_family,
        # A CPU driver keeps a whole group's rows on a thread's stack.
        lambda group_x, group_y: group_x * group_y <= 1024,
    ],
    buffers=[tuner.Buffer("a", "in", IMAGE), tuner.Buffer("out", "out", IMAGE[::-1])],
    launches=[
        tuner.Launch(
            "transpose",
            args=["a", "out", "height", "width"],
            global_size=grid,
            local_size=lambda group_x, group_y: (group_x, group_y),
            local_bytes=lambda tile, local_tile, dtype: (
                (local_tile != "none") * tile * (tile + (local_tile == "padded")) * dtype.itemsize
            ),
        )
    ],
    reference=np.transpose,
    rtol=0,
    alignment=16,
    any_size=True,
)
