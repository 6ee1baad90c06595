"""A sound config of `gemm` for each class of shape, for devices that have no results."""

from typing import Any

from ._common import steps
from ._gemm_geometry import Dtype, computed_in

Config = dict[str, Any]


def default_config(
    m: int, n: int, k: int, batch: int, b_transposed: int, dtype: Dtype, device: Any
) -> Config:
    itemsize = computed_in(dtype).itemsize
    if device.kind == "cpu":
        return _for_a_cpu(m, n, k, batch, b_transposed, itemsize, device)
    return _for_a_gpu(m, n, k, batch, b_transposed, itemsize, device)


def _at_most(limit: int, *values: int) -> int:
    return max([values[0], *(value for value in values if value <= limit)])


def _for_a_cpu(
    m: int, n: int, k: int, batch: int, b_transposed: int, itemsize: int, device: Any
) -> Config:
    vec = _at_most(device.vector_width * 4 // itemsize, 2, 4, 8, 16)
    has_32_registers = device.vector_width >= 16
    few_outputs = batch * m * n < 4096 * device.compute_units
    alone = {"group_x": 1, "group_y": 1, "depth": 4, "split_k": 16 * (few_outputs and k >= 4096)}
    if k >= 2 * vec and (n == 1 or (b_transposed and min(m, n) <= 8)):
        tile = {"tile_m": _at_most(m, 1, 2, 4), "tile_n": _at_most(n, 1, 2, 4)}
        return {**alone, "family": "matvec", "vec": vec, **tile}
    vec = _at_most(n, 1, 2, 4, vec) if n < vec else vec
    if m * n * k <= 2**15:
        tile = {"tile_m": _at_most(m, 1, 2, 4, 8), "tile_n": _at_most(n // vec, 1, 2)}
        return {**alone, "family": "small", "vec": vec, **tile, "group_x": 64, "split_k": 0}
    if m <= 2:
        tile = {"tile_m": m, "tile_n": _at_most(n // vec, 1, 2, 4, 8)}
        return {**alone, "family": "vecmat", "vec": vec, **tile, "split_k": 256 * (k >= 256)}
    tile_n = _at_most(steps(n, vec), 1, 2, 4 if has_32_registers else 2)
    tile = {"tile_m": 4 if m <= 4 else 6 if tile_n > 1 else 8, "tile_n": tile_n}
    packs = b_transposed or (m >= 48 and n > tile_n * vec)
    if packs and (b_transposed or not alone["split_k"]):
        return {**alone, "vec": vec, **tile, "group_y": 8, "pack_b": True, "split_k": 0}
    return {**alone, "vec": vec, **tile, "group_y": 8, "split_k": 64 * (k >= 1024 and m < 256)}


def _for_a_gpu(
    m: int, n: int, k: int, batch: int, b_transposed: int, itemsize: int, device: Any
) -> Config:
    vec, units = 16 // itemsize, device.compute_units
    if k >= 32 and (n <= 4 or (b_transposed and m <= 4)):
        tile = {"tile_m": _at_most(m, 1, 2, 4) if n > 1 else 1, "tile_n": _at_most(n, 1, 2, 4)}
        across = 8 if k < 256 else 32 if k < 2048 or batch * m * n > 64 * units else 256
        group = {"group_x": across, "group_y": 256 // across}
        return {
            "family": "matvec",
            "vec": vec,
            **tile,
            **group,
            "depth": 4,
            "split_k": 4 * (k > 2**15),
        }
    if k >= 32 and m <= 4:
        shape = {"tile_m": _at_most(m + 1, 1, 2, 4) if m > 1 else 1, "group_x": 8, "group_y": 64}
        return {"family": "vecmat", "vec": vec, **shape, "depth": 8, "split_k": 2 * (k > 4096)}
    if k < 8 or (max(m, n) <= 24 and k <= 256) or (min(m, n) <= 4 and k < 32):
        tile = {"vec": vec if n >= vec else 1, "tile_m": _at_most(m // 2, 1, 2, 4)}
        if m * n * k <= 2**24:
            return {"family": "small", **tile, "group_x": 128, "group_y": 1, "depth": 4}
    tiled = {"vec": vec, "local_tiles": "double", "padded": True, "zigzag": True, "depth": 16}
    outputs = batch * m * n
    if min(m, n) >= 128 and outputs >= 2**15 * units and itemsize == 4:
        return {**tiled, "tile_m": 16, "tile_n": 2, "group_x": 16, "group_y": 8, "depth": 8}
    if min(m, n) >= 64 and outputs >= 2**12 * units:
        return {**tiled, "tile_m": 4, "tile_n": 2, "group_x": 8, "group_y": 16}
    split = {"split_k": 4 * (k >= 1024)}
    if min(m, n) <= 16:
        narrow = {"group_x": 4, "group_y": 16} if n <= 16 else {"group_x": 16, "group_y": 4}
        return {**tiled, "tile_m": 4, "tile_n": 4 // vec, **narrow, "zigzag": False, **split}
    edge = 16 if min(m, n) > 32 and (k >= 1024 or outputs >= 2**11 * units) else 8
    return {**tiled, "tile_m": 4, "tile_n": 4 // vec, "group_x": edge, "group_y": edge, **split}
