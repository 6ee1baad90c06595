"""2-D filtering of each channel and frame, equal to `scipy.ndimage.correlate`.

Dimensions:
    height, width: The image's rows and columns.
    filter: The filter's rows.
    channels, batch: The number of interleaved channels, and of frames.
    filter_width: The filter's columns. 0 means as many as `filter`.
    border: What lies outside the image.
    out_dtype: The result's type. `usual` is that of the image.

A group has at most 1,024 work-items, because PoCL keeps their private values on one thread's stack.

Parameters:
    vec: The elements in a vector.
    group_x, group_y: The work-group's shape.
    tile_x, tile_y: The vectors that a work-item keeps in registers.
    strided: Whether those vectors are one group width apart (coalesced), or adjacent.
    unroll_x, unroll_y: Whether the filter's columns and rows are unrolled.
    window: Whether aligned loads are shifted in registers. Otherwise each tap has a load.
    local_tile: No local memory, a plain tile or a padded one.
    weights_in: The memory that holds the weights.
    read_from: The buffer, or an image object that is filled from it on the device. That copy
        counts as kernel time. It takes only one grey image of float32 or uint8.
    interior: Whether there is a separate path without edge checks. Other borders than `constant`
        need this or a local tile, except in the plainest variants.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner
from tuner.space.built_in_geometry import steps, template

from . import _images
from ._images import computed_in

_MOST_TAPS = 31


def arrange(image: Any, weights: Any, channel_axis: bool | None = None) -> _images.Arranged:
    if len(weights.shape) != 2:
        remedy = "For one row, pass weights[None]." if len(weights.shape) == 1 else "Give one."
        raise tuner.RequestError(
            f"weights has the shape {weights.shape}, and must have 2 axes. "
            f"One filter serves every channel and frame. {remedy}"
        )
    rows, columns = weights.shape
    return _images.size_of(image, rows, columns, channel_axis), [image, weights], image.shape


def reference(image: NDArray[Any], weights: NDArray[Any], **options: Any) -> NDArray[Any]:
    return _images.correlated(image, [weights], options)


def rounding_bound(image: NDArray[Any], weights: NDArray[Any], **options: Any) -> float:
    return _images.rounding_bound(image, [weights], options)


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
    filter_width: int,
) -> bool:
    """An image is read one pixel at a time. So outputs must share reads, and unroll only few."""
    if read_from == "buffer" or local_tile != "none":
        return True
    columns = filter_width or filter
    rows = tile_y + filter - 1 if unroll_y else tile_y * filter
    in_a_row = vec + columns - 1 if window else vec * columns
    written = tile_x * (in_a_row if unroll_x else vec) * (rows if unroll_y else tile_y)
    return rows * in_a_row <= 2 * max(filter, columns) * vec * tile_y and written <= 128


def fits_an_image(
    read_from: str, height: int, width: int, channels: int, batch: int, dtype: Any, device: Any
) -> bool:
    return read_from == "buffer" or (
        dtype.name in ("float32", "uint8")
        and channels * batch == 1
        and height <= device.max_image[0]
        and width <= device.max_image[1]
    )


def tile_bytes(
    vec: int,
    group_x: int,
    group_y: int,
    tile_x: int,
    tile_y: int,
    local_tile: str,
    filter: int,
    filter_width: int,
    channels: int,
    dtype: np.dtype[Any],
) -> int:
    # Rounding the halo up to whole loads adds at most 3 columns a side, and padding 4 more.
    columns = group_x * tile_x * vec + (filter_width or filter) // 2 * 2 * channels + 10
    rows = group_y * tile_y + filter - 1
    return 0 if local_tile == "none" else columns * rows * computed_in(dtype).itemsize


def compiles_quickly(
    vec: int,
    tile_x: int,
    tile_y: int,
    unroll_x: bool,
    unroll_y: bool,
    filter: int,
    filter_width: int,
    device: Any,
) -> bool:
    taps = ((filter_width or filter) if unroll_x else 1) * (filter if unroll_y else 1)
    return bool(tile_x * tile_y * taps * max(1, vec // device.vector_width) <= 3200)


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
    filter_width: int,
) -> bool:
    """A vector load with edge checks is long code. Hundreds take many seconds to compile."""
    if vec == 1 or window or interior or local_tile != "none":
        return True
    columns = (filter_width or filter) if unroll_x else 1
    return tile_x * columns * (tile_y + filter - 1 if unroll_y else tile_y) <= 64


def grid(
    height: int,
    width: int,
    channels: int,
    batch: int,
    vec: int,
    tile_x: int,
    tile_y: int,
    group_x: int,
) -> tuple[int, int]:
    return batch * steps(width * channels, vec * tile_x * group_x) * group_x, steps(height, tile_y)


def default_config(
    filter: int, filter_width: int, channels: int, dtype: np.dtype[Any], device: Any
) -> dict[str, Any]:
    columns = filter_width or filter
    shared = {"unroll_x": columns <= 15, "unroll_y": filter <= 10, "interior": True}
    if device.kind == "cpu":
        tile_y = 8 if device.vector_width >= 8 else 4
        return {
            **shared,
            "unroll_y": filter <= 5 and columns <= 7,
            "vec": 16,
            "group_x": 32,
            "group_y": 1,
            "tile_y": tile_y,
        }
    if filter > 10 or columns > 10:
        # Arithmetic is the limit. With 16 pixels of a row each, one load serves many taps.
        tile: dict[str, Any] = {"vec": 8, "tile_x": 2, "tile_y": 1, "local_tile": "padded"}
        tile |= {"group_x": 4, "group_y": 16}
        size: dict[str, Any] = {
            "filter": filter,
            "filter_width": filter_width,
            "channels": channels,
        }
        if tile_bytes(**tile, **size, dtype=dtype) <= device.local_memory:
            return {**tile, "strided": True, "unroll_x": True, "window": True}
    return {
        **shared,
        "vec": 4,
        "group_x": 32,
        "group_y": 4,
        "tile_y": 4,
        "window": columns <= 15 and columns * channels <= 28,
    }


space = _images.Filter(
    "convolution",
    description="scipy.ndimage.correlate(image, weights)",
    template=template("convolution"),
    dims={"height": 2048, "width": 2048, "filter": 7},
    optional_dims=_images.OPTIONAL_DIMS,
    dtypes=_images.DTYPES,
    size_limits=_images.size_limits(_MOST_TAPS),
    scalars=[_images.CVAL],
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
        fits_an_image,
        # Only a constant border is cheap enough to check in every load.
        lambda border, interior, local_tile, vec, unroll_x, unroll_y: (
            not border or interior or local_tile != "none" or not (vec > 1 or unroll_x or unroll_y)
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
        lambda weights_in, filter, filter_width, dtype, device: (
            weights_in == "global"
            or filter * (filter_width or filter) * computed_in(dtype).itemsize
            <= device.constant_memory
        ),
    ],
    buffers=[
        _images.INPUT,
        _images.weights("weights", ("filter", "filter"), "(filter, filter_width)"),
        _images.OUTPUT,
    ],
    launches=[
        tuner.Launch(
            "convolve",
            args=[
                lambda read_from: tuner.Image("image") if read_from == "image" else "image",
                *("weights", "out", "height", "width", _images.CVAL_ARGUMENT),
                lambda read_from, channels, device: (
                    np.int64(0)
                    if read_from == "image"
                    else _images.pitch("image", channels, device)
                ),
                _images.out_pitch,
            ],
            global_size=grid,
            local_size=lambda group_x, group_y: (group_x, group_y),
            local_bytes=tile_bytes,
        )
    ],
    reference=reference,
    atol=rounding_bound,
    flops="2 * batch * height * width * channels * filter * (filter_width or filter)",
    alignment=16,
    any_size=True,
    arrange=arrange,
    split=_images.SPLIT,
)
