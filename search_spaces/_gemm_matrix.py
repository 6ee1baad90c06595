"""Where `gemm` can use a GPU's matrix units, and with which tiles."""

from functools import cache
from typing import Any

import numpy as np

import tuner

from ._gemm_geometry import MATRIX_FAMILIES, Config, Dtype, computed_in, stage_bytes


def _tiles(tile: tuple[int, int], group: tuple[int, int], depth: int, stages: int) -> Config:
    shape = {"tile_m": tile[0], "tile_n": tile[1], "group_x": group[0], "group_y": group[1]}
    return {**shape, "depth": depth, "stages": stages}


# By family and dtype, the faster family first. float32 is missing, because the matrix units would
# round its operands to 11 bits. The large tiles also serve as the test.
LARGE_TILES = {
    ("wgmma", "float16"): _tiles((2, 4), (32, 4), 32, 3),
    ("mma", "float16"): _tiles((4, 2), (64, 2), 32, 3),
    ("mma", "float64"): _tiles((2, 1), (64, 2), 16, 3),
}
SMALL_TILES = {
    ("wgmma", "float16"): _tiles((1, 2), (32, 4), 64, 3),
    ("mma", "float16"): _tiles((2, 1), (64, 2), 64, 3),
    ("mma", "float64"): _tiles((1, 1), (32, 2), 16, 4),
}
# The test has ragged edges, rows that need padding, and more tiles along k than there are stages.
_M, _N, _K = 150, 139, 165


def has_instruction(family: str, dtype: Dtype, device: Any) -> bool:
    """A device that is not here is taken at its word."""
    if family not in MATRIX_FAMILIES:
        return True
    capability = device.compute_capability
    if family == "wgmma":
        is_stated = dtype.name == "float16" and capability == 90
    elif dtype.name == "float16":
        is_stated = capability >= 80
    else:
        is_stated = dtype.name == "float64" and capability >= 90
    return bool(is_stated and (not device.is_here or _passes_the_test(family, dtype.name, device)))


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
    # In the end, the tiles' memory holds eight rows of each warp's sums.
    room = stages * stage_bytes(tile_m, tile_n, group_x, group_y, depth, dtype)
    return fits_registers and copies_evenly and 8 * group_y * (columns + 8) * sum_bytes <= room
