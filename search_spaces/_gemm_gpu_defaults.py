"""A sound config of `gemm` on a GPU. The numbers were fitted to 300 shapes on an H100."""

from typing import Any, NamedTuple

from tuner.space.built_in_geometry import span_of_a_part, steps

from ._gemm_geometry import (
    Config,
    Dtype,
    at_most,
    by_limits,
    computed_in,
    is_whole_pieces,
    least_parts,
)
from ._gemm_matrix import LARGE_TILES, SMALL_TILES, is_offered

# A variant of the family `blocked`, for float32: tile_m, tile_n, group_x, group_y and depth.
Variant = tuple[int, int, int, int, int]

# Each with its slowness: 130 means that it takes 1.3 times as long as the hardware's peak allows.
_USUAL = [
    ((8, 2, 8, 16, 8), 129),
    ((8, 2, 16, 8, 8), 129),
    ((8, 1, 16, 8, 16), 145),
    ((4, 1, 16, 8, 32), 176),
]
_LARGEST, _LARGEST_SLOWNESS = (16, 2, 32, 8, 8), 126
_SPLITS = (0, 2, 3, 4, 6, 8, 12)
# The launch that adds the parts, and each value that it adds, cost so many multiply-adds.
_SECOND_LAUNCH, _ADDED_VALUE = 1_000_000, 54
# The host needs as long to enqueue two launches, so a shorter product gains nothing by a split.
_TWO_ENQUEUES = 4_500_000
# Loading a value costs so many more multiply-adds if its tile is turned on the way to local memory.
# A row that is not aligned costs the same again.
_SLOW_LOAD = 6


class _Operand(NamedTuple):
    """How the rows of a or b lie in memory."""

    is_along_k: bool
    is_aligned: bool

    @property
    def load_cost(self) -> int:
        return _SLOW_LOAD * (self.is_along_k + (not self.is_aligned))


def for_a_gpu(
    m: int,
    n: int,
    k: int,
    batch: int,
    a_transposed: int,
    b_transposed: int,
    dtype: Dtype,
    device: Any,
) -> Config:
    vec = 16 // computed_in(dtype).itemsize
    if m * n * k <= 2**24 and (k < 16 or (max(m, n) <= 24 and k <= 128 and min(m, n) > 1)):
        tile = {"vec": vec if n >= vec else 1, "tile_m": at_most(m // 2, 1, 2, 4)}
        return {"family": "small", **tile, "group_x": 128, "group_y": 1, "depth": 4}
    a = _Operand(not a_transposed, is_whole_pieces(m if a_transposed else k, dtype))
    b = _Operand(bool(b_transposed), is_whole_pieces(k if b_transposed else n, dtype))
    is_aligned = a.is_aligned and b.is_aligned
    for family, name in LARGE_TILES:
        suits = dtype.name == name and _gains_by_matrix_units(m, n, k, batch, is_aligned)
        parts = least_parts(family, k, dtype)
        has_room = parts == 1 or 4 * parts * batch * m * n <= device.max_buffer // 2
        if suits and has_room and is_offered(family, dtype, device):
            return _matrix_tiles(family, m, n, k, batch, dtype, device.compute_units)

    long = {"split_k": 4 if k >= 8192 else 0}
    if n == 1:
        return {**_matrix_times_vector(m, k, vec, dtype), **long}
    few = 8 if batch * max(m, n) * k <= 2**22 else 4
    if n <= 8 and min(m, k) >= 1024 and not (a_transposed or b_transposed):
        tile = {"tile_m": 2 * vec, "tile_n": min(n, 4), "depth": 4}
        return {"family": "matvec", **tile, "group_x": 128, "group_y": 1, **long}
    if k >= 512 and (n <= few or (b_transposed and m <= few)):
        tile = {"vec": vec if b_transposed else 1, "tile_m": 4, "tile_n": min(n, 4)}
        return {"family": "matvec", **tile, "group_x": 128, "group_y": 1, "depth": 2, **long}
    if m <= few and k >= 64 and not b_transposed:
        return _few_rows(m, n, k, vec, device)
    variant, split_k = _variant_and_split(m, n, k, batch, a, b, device)
    return {**_local_tiles(variant, dtype), "split_k": split_k}


def _gains_by_matrix_units(m: int, n: int, k: int, batch: int, is_aligned: bool) -> bool:
    if is_aligned:
        return min(m, n) >= (8 if batch == 1 else 64)
    # The first pass, which pads the rows, must be short beside the product.
    return min(m, n) >= 64 and batch * m * n * k >= 2**27


def _matrix_tiles(
    family: str, m: int, n: int, k: int, batch: int, dtype: Dtype, units: int
) -> Config:
    """Large tiles need enough sums to give most compute units a group or two."""
    least = 10_000 if dtype.itemsize == 2 else 6_000
    least_split = 1 if least_parts(family, k, dtype) > 1 else 0
    if min(m, n) >= 64 and batch * m * n >= least * units:
        return {"family": family, **LARGE_TILES[family, dtype.name], "split_k": least_split}
    edge, groups = (64, units) if dtype.itemsize == 2 else (32, 2 * units)
    splits = k >= 2048 and batch * steps(m, edge) * steps(n, edge) < groups
    split_k = 4 if splits else least_split
    return {"family": family, **SMALL_TILES[family, dtype.name], "split_k": split_k}


def _matrix_times_vector(m: int, k: int, vec: int, dtype: Dtype) -> Config:
    across = by_limits(k, ((512, 8), (1536, 32)), 256)
    shape = {"family": "matvec", "tile_m": min(m, 2), "group_x": across, "group_y": 256 // across}
    # Single values are as fast as vectors on long rows, and need no alignment.
    if k >= 1536 and dtype.itemsize == 4:
        return {**shape, "vec": 1, "depth": 8}
    return {**shape, "vec": vec, "depth": 4}


def _few_rows(m: int, n: int, k: int, vec: int, device: Any) -> Config:
    rows = {"family": "vecmat", "vec": vec, "tile_m": 4 if m > 2 else m, "depth": 8}
    units = device.compute_units
    if m == 1 and k >= 1024 and n >= 2 * vec * units and device.max_group_size >= 512:
        # One round of large groups keeps the most loads in flight, and needs no second launch.
        across = 8 if n <= 8 * vec * units else 16
        return {**rows, "group_x": across, "group_y": 512 // across}
    if k <= 4096:
        return {**rows, "group_x": 8, "group_y": 32}
    return {**rows, "group_x": 16, "group_y": 16, "split_k": 4}


def _variant_and_split(
    m: int, n: int, k: int, batch: int, a: _Operand, b: _Operand, device: Any
) -> tuple[Variant, int]:
    units, is_long = device.compute_units, k >= 512
    if n <= 32 < m:
        variant = (4, 1, 4, 16, 32) if n <= 16 else (4, 1, 8, 16, 16)
        return variant, 6 if is_long else 0
    if m <= 32 < n:
        across, split_k = (32, 4) if n > 64 else (16, 8)
        return (4 if m <= 16 else 8, 1, across, 4, 16), split_k if is_long else 0
    if batch * m * n * k <= 2**18 * units and k <= 1024:
        return (2, 1, 8, 16, 32), 0
    if batch * m * n <= 24 * units or max(m, n) <= 32:
        return (4, 1, 8, 8, 16), 8 if is_long else 0

    choices = [(*each, split_k) for each in _USUAL for split_k in _SPLITS]
    # The largest variant has no registers to spare for rows that are not aligned.
    if a.is_aligned and b.is_aligned and k >= 1024 and device.local_memory >= 48 * 1024:
        choices.append((_LARGEST, _LARGEST_SLOWNESS, 0))
    variant, _, split_k = min(choices, key=lambda x: _cost(x, m, n, k, batch, a, b, device))
    return variant, split_k


def _cost(
    choice: tuple[Variant, int, int],
    m: int,
    n: int,
    k: int,
    batch: int,
    a: _Operand,
    b: _Operand,
    device: Any,
) -> int:
    """The busiest compute unit's time, in multiply-adds. A nearly empty last wave counts whole."""
    (tile_m, tile_n, group_x, group_y, _), slowness, split_k = choice
    rows, columns = tile_m * group_y, 4 * tile_n * group_x
    units, blocks = device.compute_units, batch * steps(m, rows) * steps(n, columns)
    span = span_of_a_part(k, blocks, split_k, 32, device) if split_k else k
    parts = steps(k, span)
    waves = steps(blocks * parts, units)
    percent = 100 * waves
    if group_x * group_y < 256:
        # A few small groups cannot hide each other's waits: one alone takes 1.4 times as long.
        percent += 40 // waves
    step = rows * columns * slowness // 100 + rows * a.load_cost + columns * b.load_cost
    time = step * span * percent // 100
    if split_k:
        time += _SECOND_LAUNCH + _ADDED_VALUE * (parts * batch * m * n // units)
        time = max(time, _TWO_ENQUEUES)
    return time


def _local_tiles(variant: Variant, dtype: Dtype) -> Config:
    tile_m, tile_n, group_x, group_y, depth = variant
    config: Config = {"family": "blocked", "local_tiles": "double", "padded": True}
    config |= {"group_y": group_y, "zigzag": group_x >= 8}
    if dtype.itemsize == 8:
        # Doubles take twice the registers.
        tile = {"vec": 2, "tile_m": min(tile_m, 4), "tile_n": 2 * tile_n, "depth": 8}
        return {**config, **tile, "group_x": min(group_x, 16)}
    sums = 4 * tile_m * tile_n
    config |= {"vec": 4, "tile_m": tile_m, "tile_n": tile_n, "depth": depth, "group_x": group_x}
    config |= {"scalar_stores": sums >= 16, "serpentine": sums >= 64, "eager_fetch": sums == 64}
    if sums == 32 and group_y == 8:
        # Half the local memory lets more of these groups share a compute unit.
        config["local_tiles"] = "single"
    return config
