"""Filtering along y and along x, equal to `convolution` with the outer product of both filters.

Dimensions:
    height, width: The image's rows and columns.
    filter: The taps along y.
    channels, batch: The number of interleaved channels, and of frames.
    filter_width: The taps along x. 0 means as many as `filter`.
    border: What lies outside the image.
    out_dtype: The result's type. `usual` is that of the image.

Parameters:
    family: With `local`, a group filters a tile along y into local memory, and from there along x.
        With `registers`, a work-item filters each row along x, and adds it to its sums along y.
        `two_passes` has two launches, with a scratch buffer of floats between them.
    vec: The elements in a vector.
    group: The work-items in a work-group.
    tile_x: For `local`, the vectors of a row for each work-item.
    tile_y: The rows for each work-item, which share their loads.
    window: Whether the pass along x shifts aligned loads in registers, or loads each tap.
"""

import math
from typing import Any

from numpy.typing import NDArray

import tuner
from tuner.space.built_in_geometry import steps, template

from . import _images
from ._images import Array, Dtype, computed_in

_MOST_TAPS = 63


def arrange(
    image: Any, along_y: Any, along_x: Any, channel_axis: bool | None = None
) -> _images.Arranged:
    for name, taps in (("along_y", along_y), ("along_x", along_x)):
        # OpenCV gives its filters as columns.
        if sum(length > 1 for length in taps.shape) > 1:
            raise tuner.RequestError(
                f"{name} has the shape {taps.shape}, and must have one axis. "
                "For a filter with two, use the space convolution."
            )
    rows, columns = math.prod(along_y.shape), math.prod(along_x.shape)
    return (
        _images.size_of(image, rows, columns, channel_axis),
        [image, along_y, along_x],
        image.shape,
    )


def reference(image: Array, along_y: Array, along_x: Array, **options: Any) -> NDArray[Any]:
    return _images.correlated(image, [along_y[:, None], along_x[None]], options)


def rounding_bound(image: Array, along_y: Array, along_x: Array, **options: Any) -> float:
    return _images.rounding_bound(image, [along_y, along_x], options)


def halo(vec: int, filter: int, filter_width: int, channels: int) -> int:
    """The vectors on either side of the outputs that the pass along x reads."""
    return steps((filter_width or filter) // 2 * channels, vec)


def suits_the_family(
    family: str,
    vec: int,
    group: int,
    tile_x: int,
    tile_y: int,
    window: bool,
    filter: int,
    filter_width: int,
    channels: int,
    device: Any,
) -> bool:
    both_halos = 2 * halo(vec, filter, filter_width, channels)
    if family == "two_passes":
        return tile_x == 1 and (vec > 1 or not window)
    if family == "local":
        # At most half of a tile is halo.
        return group * tile_x >= 2 * both_halos and (vec > 1 or not window)
    # Each row of the halo is filtered along x again, so this suits only short filters.
    taps = (tile_y + filter - 1) * (filter_width or filter)
    return window and tile_x == 1 and taps * max(1, vec // device.vector_width) <= 2048


def compiles_quickly(vec: int, tile_y: int, filter: int, filter_width: int, device: Any) -> bool:
    taps = filter + (filter_width or filter)
    return bool(tile_y * taps * max(1, vec // device.vector_width) <= 2048)


def grid(
    family: str,
    vec: int,
    group: int,
    tile_x: int,
    tile_y: int,
    height: int,
    width: int,
    filter: int,
    filter_width: int,
    channels: int,
    batch: int,
) -> int:
    halo_vectors = halo(vec, filter, filter_width, channels)
    # The first of two passes also fills the halo.
    vectors = steps(width * channels, vec) + (2 * halo_vectors if family == "two_passes" else 0)
    outputs = group * tile_x - (2 * halo_vectors if family == "local" else 0)
    return batch * steps(height, tile_y) * steps(vectors, max(outputs, 1)) * group


def halfway_length(
    family: str,
    vec: int,
    tile_y: int,
    height: int,
    width: int,
    filter: int,
    filter_width: int,
    channels: int,
    batch: int,
) -> int:
    """The elements of the buffer between two passes. Each row has its halos."""
    vectors = steps(width * channels, vec) + 2 * halo(vec, filter, filter_width, channels)
    return batch * steps(height, tile_y) * tile_y * vectors * vec if family == "two_passes" else 1


def tile_bytes(family: str, vec: int, group: int, tile_x: int, tile_y: int, dtype: Dtype) -> int:
    # NVIDIA's driver takes some bytes of its own.
    nbytes = group * tile_x * vec * tile_y * computed_in(dtype).itemsize + 64
    return nbytes if family == "local" else 0


def default_config(filter: int, filter_width: int, dtype: Dtype, device: Any) -> dict[str, Any]:
    itemsize = computed_in(dtype).itemsize
    if device.kind == "cpu":
        fits_eight_rows = device.vector_width >= 16 and device.local_memory >= 2**16
        tile = {"tile_x": 64, "tile_y": 8 if fits_eight_rows else 4}
        return {"family": "local", "vec": 64 // itemsize, "group": 1, **tile}
    shared = {"family": "local", "group": 128, "window": True}
    if max(filter, filter_width) > 21:
        return {**shared, "vec": 16 // itemsize, "tile_x": 2, "tile_y": 4}
    return {**shared, "vec": 8 if dtype.itemsize == 1 else 16 // itemsize, "tile_y": 6}


def launch(kernel: str, when: str, *buffers: str) -> tuner.Launch:
    return tuner.Launch(
        kernel,
        when=when,
        args=[
            *(*buffers, "height", "width", _images.CVAL_ARGUMENT),
            lambda channels, device: _images.pitch("image", channels, device),
            _images.out_pitch,
        ],
        global_size=grid,
        local_size="group",
        local_bytes=tile_bytes,
    )


space = _images.Filter(
    "separable",
    description="scipy.ndimage.correlate(image, numpy.outer(along_y, along_x))",
    template=template("separable"),
    dims={"height": 2048, "width": 2048, "filter": 7},
    optional_dims=_images.OPTIONAL_DIMS,
    dtypes=_images.DTYPES,
    size_limits=_images.size_limits(_MOST_TAPS),
    scalars=[_images.CVAL],
    params={
        "family": ["two_passes", "local", "registers"],
        "vec": [1, 2, 4, 8, 16],
        "group": [1, 16, 32, 64, 128, 256, 512],
        "tile_x": [1, 2, 4, 16, 32, 64, 128, 256],
        "tile_y": [1, 2, 3, 4, 6, 8, 12, 16],
        "window": [False, True],
    },
    baseline={"group": 64},
    default_config=default_config,
    constraints=[
        suits_the_family,
        # Long loops suit a group of one, which is how a CPU works.
        lambda group, tile_x: group == 1 or tile_x <= 4,
        # More sums than this cannot stay in registers.
        lambda vec, tile_y, device: vec * tile_y <= max(192, 16 * device.vector_width),
        compiles_quickly,
    ],
    buffers=[
        _images.INPUT,
        _images.weights("along_y", ["filter"]),
        _images.weights("along_x", ["filter"], "(filter_width,)"),
        tuner.Buffer("halfway", "scratch", halfway_length, dtype=computed_in),
        _images.OUTPUT,
    ],
    launches=[
        launch("filter_both", "family != 'two_passes'", "image", "along_y", "along_x", "out"),
        launch("filter_columns", "family == 'two_passes'", "image", "along_y", "halfway"),
        launch(
            "filter_rows", "family == 'two_passes'", "image", "along_y", "halfway", "along_x", "out"
        ),
    ],
    reference=reference,
    atol=rounding_bound,
    flops="2 * batch * height * width * channels * (filter + (filter_width or filter))",
    alignment=16,
    any_size=True,
    arrange=arrange,
    split=_images.SPLIT,
)
