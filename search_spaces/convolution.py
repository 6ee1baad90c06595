"""2-D filtering, equal to `scipy.ndimage.correlate(image, weights, mode="constant")`."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner

from ._common import IMAGE, steps, template

_BAND_PIXELS = 2**17


def computed_in(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of the weights and the sums."""
    return np.result_type(dtype, np.float32)


def reference(image: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    """Computes in float64. Bytes are left unrounded, because the tolerance covers rounding."""
    padded = np.pad(image, len(weights) // 2)
    rows = max(_BAND_PIXELS // image.shape[1], 1)
    result = np.empty(image.shape)

    def fill(top: int) -> None:
        band = padded[top : top + rows + len(weights) - 1].astype(float, copy=False)
        windows = np.lib.stride_tricks.sliding_window_view(band, weights.shape)
        np.einsum("yxij,ij->yx", windows, weights.astype(float), out=result[top : top + rows])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, range(0, len(image), rows)))
    return result.clip(0, 255, result) if image.dtype == np.uint8 else result


def rounding_bound(image: NDArray[Any], weights: NDArray[Any]) -> float:
    """The worst error of a sum of that many products, in any order, and of rounding to a byte."""
    peak = max(float(image.max()), -float(image.min()))
    if not np.isfinite(peak):
        peak = float(np.abs(image[np.isfinite(image)]).max(initial=0))
    summing = float(weights.size * np.finfo(weights.dtype).eps * np.abs(weights).sum()) * peak
    return summing + (0.5 if image.dtype == np.uint8 else 0)


def unit_gain(rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[Any]:
    """Makes test weights with which a few bytes saturate at 0 or 255, but most do not."""
    weights = rng.standard_normal(shape) / shape[0]
    return np.asarray(weights + (rng.uniform(0.9, 1.2) - weights.sum()) / weights.size)


def suits_an_image(
    read_from: str,
    vec: int,
    tile_x: int,
    tile_y: int,
    unroll_x: bool,
    unroll_y: bool,
    window: bool,
    local_tile: str,
    filter: int,
) -> bool:
    """An image is read one pixel at a time. So outputs must share reads, and unroll only few."""
    if read_from == "buffer" or local_tile != "none":
        return True
    rows = tile_y + filter - 1 if unroll_y else tile_y * filter
    in_a_row = vec + filter - 1 if window else vec * filter
    written = tile_x * (in_a_row if unroll_x else vec) * (rows if unroll_y else tile_y)
    return rows * in_a_row <= 2 * filter * vec * tile_y and written <= 128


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
    return 0 if local_tile == "none" else columns * rows * computed_in(dtype).itemsize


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


def default_config(filter: int, device: Any) -> dict[str, Any]:
    shared = {"unroll_x": filter <= 15, "unroll_y": filter <= 9, "interior": True}
    if device.kind == "cpu":
        tile_y = 8 if device.vector_width >= 8 else 4
        return {
            **shared,
            "unroll_y": filter <= 5,
            "vec": 16,
            "group_x": 32,
            "group_y": 1,
            "tile_y": tile_y,
        }
    return {**shared, "vec": 4, "group_x": 32, "group_y": 4, "tile_y": 4, "window": filter <= 15}


space = tuner.Space(
    "convolution",
    description='scipy.ndimage.correlate(image, weights, mode="constant")',
    template=template("convolution"),
    dims={"height": 2048, "width": 2048, "filter": 7},
    dtypes=["float32", "float64", "uint8"],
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
        "read_from": ["buffer", "image"],
        "interior": [False, True],
    },
    baseline={"group_x": 16, "group_y": 16},
    default_config=default_config,
    constraints=[
        # Without these, several configs would generate the same code.
        lambda strided, tile_x, group_x: not strided or (tile_x > 1 and group_x > 1),
        lambda window, unroll_x, vec: not window or (unroll_x and vec > 1),
        lambda read_from, interior: read_from == "buffer" or not interior,
        lambda read_from, height, width, dtype, device: (
            read_from == "buffer"
            or (
                dtype != "float64"
                and height <= device.max_image[0]
                and width <= device.max_image[1]
            )
        ),
        # More sums than this cannot stay in registers.
        lambda vec, tile_x, tile_y, device: (
            vec * tile_x * tile_y <= max(64, 16 * device.vector_width)
        ),
        # A CPU driver keeps a whole group's sums on a thread's stack, several times over.
        lambda group_x, group_y: group_x * group_y <= 1024,
        lambda vec, tile_x, tile_y, group_x, group_y, dtype: (
            vec * tile_x * tile_y * group_x * group_y * computed_in(dtype).itemsize <= 2**19
        ),
        compiles_quickly,
        has_few_checked_vectors,
        suits_an_image,
        lambda weights_in, filter, dtype, device: (
            weights_in == "global"
            or filter**2 * computed_in(dtype).itemsize <= device.constant_memory
        ),
    ],
    buffers=[
        tuner.Buffer("image", "in", IMAGE),
        tuner.Buffer("weights", "in", ("filter", "filter"), dtype=computed_in, fill=unit_gain),
        tuner.Buffer("out", "out", IMAGE),
    ],
    launches=[
        tuner.Launch(
            "convolve",
            args=[
                lambda read_from: tuner.Image("image") if read_from == "image" else "image",
                *("weights", "out", "height", "width"),
            ],
            global_size=lambda height, width, vec, tile_x, tile_y: (
                steps(width, vec * tile_x),
                steps(height, tile_y),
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
    split=tuner.Split("height", halo=lambda filter: filter // 2),
)
