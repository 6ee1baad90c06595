"""2-D filtering, equal to `scipy.ndimage.correlate(image, weights, mode="constant")`."""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner

_BAND_PIXELS = 2**19


def reference(image: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    from scipy import ndimage

    radius = len(weights) // 2
    rows = max(4 * radius, _BAND_PIXELS // image.shape[1], 1)
    result = np.empty_like(image)

    def fill(top: int) -> None:
        start = max(top - radius, 0)
        band = ndimage.correlate(image[start : top + rows + radius], weights, mode="constant")
        result[top : top + rows] = band[top - start : top - start + rows]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, range(0, len(image), rows)))
    return result


def rounding_bound(image: NDArray[Any], weights: NDArray[Any]) -> float:
    """The worst error of a sum of that many products, in any order."""
    peak = max(float(image.max()), -float(image.min()))
    if not np.isfinite(peak):
        peak = float(np.abs(image[np.isfinite(image)]).max(initial=0))
    return float(weights.size * np.finfo(image.dtype).eps * np.abs(weights).sum()) * peak


def tile_bytes(
    vec: int,
    group_x: int,
    group_y: int,
    tile_x: int,
    tile_y: int,
    local_tile: str,
    filter: int,
    dtype: np.dtype[Any],
) -> int:
    # Rounding the halo up to whole loads adds at most 3 columns a side, and padding 4 more.
    columns = group_x * tile_x * vec + filter - 1 + 10
    rows = group_y * tile_y + filter - 1
    return 0 if local_tile == "none" else columns * rows * dtype.itemsize


def compiles_quickly(
    vec: int, tile_x: int, tile_y: int, unroll_x: bool, unroll_y: bool, filter: int, device: Any
) -> bool:
    statements = tile_x * tile_y * filter ** (unroll_x + unroll_y)
    return bool(statements * max(1, vec // device.vector_width) <= 3200)


def has_few_checked_vectors(
    vec: int,
    tile_x: int,
    tile_y: int,
    unroll_x: bool,
    unroll_y: bool,
    window: bool,
    local_tile: str,
    interior: bool,
    filter: int,
) -> bool:
    """A vector load with edge checks is long code. Hundreds take many seconds to compile."""
    if vec == 1 or window or interior or local_tile != "none":
        return True
    columns, rows = filter if unroll_x else 1, tile_y + filter - 1 if unroll_y else tile_y
    return tile_x * columns * rows <= 64


space = tuner.Space(
    "convolution",
    description='scipy.ndimage.correlate(image, weights, mode="constant")',
    template=Path(str(resources.files("tuner.templates"))) / "kernels" / "convolution.cl.mako",
    dims={"height": 2048, "width": 2048, "filter": 7},
    dtypes=["float32", "float64"],
    size_limits={
        "the filter must be odd, from 1 to 31": lambda filter: filter % 2 and filter <= 31
    },
    params={
        "vec": [1, 2, 4, 8, 16],
        "group_x": [1, 4, 8, 16, 32, 64, 128, 256],
        "group_y": [1, 2, 4, 8, 16],
        "tile_x": [1, 2, 4],
        "tile_y": [1, 2, 4, 8, 16],
        "strided": [False, True],
        "unroll_x": [False, True],
        "unroll_y": [False, True],
        "window": [False, True],
        "local_tile": ["none", "plain", "padded"],
        "weights_in": ["global", "constant"],
        "interior": [False, True],
    },
    baseline={"group_x": 16, "group_y": 16},
    constraints=[
        # These would repeat another config's code.
        lambda strided, tile_x, group_x: not strided or (tile_x > 1 and group_x > 1),
        lambda window, unroll_x, vec: not window or (unroll_x and vec > 1),
        # More sums than this cannot stay in registers.
        lambda vec, tile_x, tile_y, device: (
            vec * tile_x * tile_y <= max(64, 16 * device.vector_width)
        ),
        # A CPU driver keeps a whole group's sums on a thread's stack, several times over.
        lambda group_x, group_y: group_x * group_y <= 1024,
        lambda vec, tile_x, tile_y, group_x, group_y, dtype: (
            vec * tile_x * tile_y * group_x * group_y * dtype.itemsize <= 2**19
        ),
        compiles_quickly,
        has_few_checked_vectors,
        lambda weights_in, filter, dtype, device: (
            weights_in == "global" or filter**2 * dtype.itemsize <= device.constant_memory
        ),
    ],
    buffers=[
        tuner.Buffer("image", "in", ("height", "width")),
        tuner.Buffer("weights", "in", ("filter", "filter")),
        tuner.Buffer("out", "out", ("height", "width")),
    ],
    launches=[
        tuner.Launch(
            "convolve",
            args=["image", "weights", "out", "height", "width"],
            global_size=lambda height, width, vec, tile_x, tile_y: (
                -(-width // (vec * tile_x)),
                -(-height // tile_y),
            ),
            local_size=lambda group_x, group_y: (group_x, group_y),
            local_bytes=tile_bytes,
        )
    ],
    reference=reference,
    atol=rounding_bound,
    flops=lambda height, width, filter: 2 * height * width * filter**2,
    alignment=16,
    any_size=True,
)
