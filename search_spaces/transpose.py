"""The transpose of a matrix, equal to `numpy.ascontiguousarray(a.T)`."""

import numpy as np

import tuner

from ._common import IMAGE, steps, template


def group_fits_tile(vec: int, tile: int, group_x: int, group_y: int, local_tile: str) -> bool:
    return group_x * vec <= tile and group_y * (vec if local_tile == "none" else 1) <= tile


space = tuner.Space(
    "transpose",
    description="numpy.ascontiguousarray(a.T)",
    template=template("transpose"),
    dims={"height": 4096, "width": 4096},
    dtypes=["float32", "float64"],
    params={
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
    constraints=[
        lambda coalesce, local_tile: (coalesce == "both") == (local_tile != "none"),
        group_fits_tile,
        # A CPU driver keeps a whole group's rows on a thread's stack.
        lambda group_x, group_y: group_x * group_y <= 1024,
    ],
    buffers=[tuner.Buffer("a", "in", IMAGE), tuner.Buffer("out", "out", IMAGE[::-1])],
    launches=[
        tuner.Launch(
            "transpose",
            args=["a", "out", "height", "width"],
            global_size=lambda height, width, tile, group_x, group_y: (
                steps(height, tile) * steps(width, tile) * group_x,
                group_y,
            ),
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
