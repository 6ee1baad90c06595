"""Where `gemm` can use a GPU's matrix units, and with which tiles."""

from functools import cache
from typing import Any

import numpy as np

import tuner

from ._gemm_geometry import MATRIX_FAMILIES, Config, Dtype, computed_in, stage_bytes

_NAMES = ("tile_m", "tile_n", "group_x", "group_y", "depth", "stages")


def _tiles(*values: int) -> Config:
    return dict(zip(_NAMES, values, strict=True))


# The default tiles by family and dtype, the faster family first. float32 is missing, because the
# matrix units would round its operands to 11 bits.
LARGE_TILES = {
    ("wgmma", "float16"): _tiles(2, 4, 32, 4, 32, 3),
    ("mma", "float16"): _tiles(4, 2, 64, 2, 32, 3),
    ("mma", "float64"): _tiles(2, 1, 64, 2, 16, 3),
}
SMALL_TILES = {
    ("wgmma", "float16"): _tiles(1, 2, 32, 4, 64, 3),
    ("mma", "float16"): _tiles(2, 1, 64, 2, 64, 3),
    ("mma", "float64"): _tiles(1, 1, 32, 2, 16, 4),
}
# A driver's test product has ragged edges, rows that need padding, and more tiles than stages.
_M, _N, _K = 150, 139, 165


def is_offered(family: str, dtype: Dtype, device: Any) -> bool:
    """By the compute capability. A device that is here must also pass a test, once."""
    if family not in MATRIX_FAMILIES:
        return True
    capability = device.compute_capability
    if family == "wgmma":
        has_it = dtype.name == "float16" and capability == 90
    elif dtype.name == "float16":
        has_it = capability >= 80
    else:
        has_it = dtype.name == "float64" and capability >= 90
    return bool(has_it and (not device.is_here or _passes_the_test(family, dtype.name, device)))


@cache
def _passes_the_test(family: str, dtype: str, device: tuner.Device) -> bool:
    """Multiplies small whole numbers, whose product is exact. Not every driver takes PTX."""
    # Imported here, because gemm.py imports this module, and most lookups need no test.
    from tuner.measure.driver_queries import gives_exactly

    from .gemm import space

    config = {"family": family, **LARGE_TILES[family, dtype]}
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (_M, _K)), rng.integers(-3, 4, (_K, _N))
    arrays = {"a": a.astype(dtype), "b": b.astype(dtype), "out": (a @ b).astype(dtype)}
    return gives_exactly(space, space.size((_M, _N, _K), dtype), device, config, arrays)


def suits_matrix_units(
    family: str,
    tile_m: int,
    tile_n: int,
    group_x: int,
    group_y: int,
    depth: int,
    stages: int,
    dtype: Dtype,
) -> bool:
    if family not in MATRIX_FAMILIES:
        return True
    if tile_m.bit_count() > 1 or tile_n.bit_count() > 1:
        return False
    # Four warps, one below the other, run one `wgmma` together.
    if family == "wgmma" and (group_x > 32 or group_y < 4):
        return False
    rows, columns, threads = 16 * tile_m * group_y, tile_n * group_x, group_x * group_y
    sum_bytes, line_bytes = computed_in(dtype).itemsize, depth * dtype.itemsize
    # A work-item has 16 sums for each unit of its tile, and registers for 512 bytes of them.
    fits_registers = 16 * tile_m * tile_n * sum_bytes <= 512
    # A group copies a tile in whole lines of 16-byte pieces, and each work-item takes part.
    copies_evenly = (
        64 <= line_bytes <= 128
        and min(rows, columns) * line_bytes >= 16 * threads
        and max(rows, columns) * dtype.itemsize <= 16 * threads
    )
    # In the end, the tiles' memory is the template's array `gathered`.
    room = stages * stage_bytes(tile_m, tile_n, group_x, group_y, depth, dtype)
    return fits_registers and copies_evenly and 8 * group_y * (columns + 8) * sum_bytes <= room
