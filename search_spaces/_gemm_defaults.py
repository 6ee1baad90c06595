"""A sound config of `gemm` for each class of shape, for devices that have no results."""

from typing import Any

from tuner.space.built_in_geometry import steps

from ._gemm_geometry import Config, Dtype, at_most, by_limits, computed_in
from ._gemm_gpu_defaults import for_a_gpu

# With so many cores, a launch takes about 0.1 ms, because the driver must wake a thread for each.
_MANY_CORES = 8


def default_config(
    m: int,
    n: int,
    k: int,
    batch: int,
    a_transposed: int,
    b_transposed: int,
    dtype: Dtype,
    device: Any,
) -> Config:
    if device.kind == "cpu":
        itemsize = computed_in(dtype).itemsize
        return _for_a_cpu(m, n, k, batch, a_transposed, b_transposed, itemsize, device)
    return for_a_gpu(m, n, k, batch, a_transposed, b_transposed, dtype, device)


def _register_tile(m: int, vectors: int, sums: int) -> Config:
    """The tile that covers the output in the fewest cycles. Rows and vectors past its end count."""

    def cost(tile: tuple[int, int]) -> float:
        rows, columns = tile
        # Fewer than 8 sums wait for each other's results. A vector of b costs more than a scalar.
        step = max(rows * columns, 8) + (rows + 3 * columns) / 4
        return steps(m, rows) * steps(vectors, columns) * step

    tiles = [(i, j) for i in (1, 2, 4, 6, 8) for j in (1, 2, 3, 4) if i * j <= sums]
    return dict(zip(("tile_m", "tile_n"), min(tiles, key=cost), strict=True))


def _for_a_cpu(
    m: int,
    n: int,
    k: int,
    batch: int,
    a_transposed: int,
    b_transposed: int,
    itemsize: int,
    device: Any,
) -> Config:
    vec = at_most(device.vector_width * 4 // itemsize, 2, 4, 8, 16)
    avx512 = device.vector_width >= 16
    # AVX-512 has 32 registers, and AVX2 has 16. An unrolled loop spills sums that fill them.
    sums, depth = (24, 4) if avx512 else (12, 1)
    is_long = k >= 8192 and batch * m * n <= 8192 * device.compute_units
    alone = {"group_x": 1, "group_y": 1, "depth": depth}
    if _suits_dot_products(m, n, k, a_transposed, b_transposed, vec):
        return {**alone, **_dot_products(m, n, vec, sums), "split_k": 16 if is_long else 0}
    # A row of 3 goes into one vector of 4, and a row of 5 into two.
    vec = min(vec, at_most(n + (n == 3), 1, 2, 4, 8, 16))
    vectors = steps(n, vec)
    tile = {"vec": vec, **_register_tile(m, vectors, sums), "depth": 1}
    if m * n * k <= 2**15:
        return {**alone, "family": "small", **tile, "group_x": 64}
    if _suits_one_launch(m, n, k, a_transposed or b_transposed, vectors, itemsize, device):
        if m <= 2:
            return {**alone, "family": "vecmat", "vec": vec, "tile_m": m, "tile_n": 4}
        return {**alone, **tile, "group_y": 8}
    # Whole rows make few groups, so k must be long enough to give each core a part.
    if m <= (8 if avx512 else 24) and n >= 4 * vec and k >= 256 and not b_transposed:
        return {**alone, **_whole_rows(m, vec)}
    if m <= 2 and not b_transposed:
        return {**alone, **_vector_times_matrix(m, n, k, vec, sums)}
    if b_transposed and m <= 24 and k >= 256:
        tile |= {"tile_m": 4 if m <= 4 else min(sums // 2, 8), "tile_n": 1, "depth": depth}
        return {**alone, **tile, "group_y": 8, "split_k": 64}
    # A transposed a has its steps far apart, which costs most once it outgrows the cache.
    packs_a = bool(a_transposed and not avx512 and (n >= 128 or m * k > 2**20))
    if (b_transposed or _reuses_b(m, n, vectors, is_long, packs_a)) and batch < 2**16:
        # A taller group reads each panel of b fewer times, but all cores need groups.
        tall = batch * steps(m, 32 * tile["tile_m"]) * vectors >= 16 * device.compute_units
        packing = _packing(n, k, a_transposed, b_transposed, itemsize, tall, avx512)
        return {**alone, **tile, **packing, "pack_a": packs_a}
    return {**alone, **_unpacked(m, n, k, a_transposed, itemsize, tile, is_long, device)}


def _suits_one_launch(
    m: int, n: int, k: int, is_transposed: int, vectors: int, itemsize: int, device: Any
) -> bool:
    """Few rows need no split if each core gets its own columns, and the cores' caches hold b."""
    units = device.compute_units
    is_cached = k * n * itemsize <= units * 2**20
    return bool(
        units >= _MANY_CORES
        and m <= 48
        and vectors >= 4 * units
        and is_cached
        and not is_transposed
    )


def _suits_dot_products(
    m: int, n: int, k: int, a_transposed: int, b_transposed: int, vec: int
) -> bool:
    # Packing a transposed b pays only if many rows use it.
    few_rows = m <= 8 or (m <= 64 and k >= 16 * vec and not a_transposed)
    return bool(k >= 2 * vec and (n == 1 or (b_transposed and (few_rows or n <= 8))))


def _dot_products(m: int, n: int, vec: int, sums: int) -> Config:
    return {
        "family": "matvec",
        "vec": vec,
        "tile_m": at_most(m, 1, 2, 4 if n > 1 else 8),
        "tile_n": min(n, sums // 4, 4),
        "group_y": 1 if n <= 8 else by_limits(m, ((9, 1), (49, 4)), 16),
    }


def _whole_rows(m: int, vec: int) -> Config:
    rows = at_most(m + (m == 3), 1, 2, 4)
    tile = {"tile_m": rows, "tile_n": 8 // rows, "depth": 8 if m <= 2 else 4}
    return {"family": "axpy", "vec": vec, **tile, "split_k": 4}


def _vector_times_matrix(m: int, n: int, k: int, vec: int, sums: int) -> Config:
    tile = {"tile_m": m, "tile_n": at_most(min(n // vec, sums // m), 1, 2, 4, 8)}
    return {"family": "vecmat", "vec": vec, **tile, "split_k": 256 if k >= 256 else 0}


def _reuses_b(m: int, n: int, vectors: int, is_long: bool, packs_a: bool) -> bool:
    return vectors > 2 and m >= 64 and not is_long and not (packs_a and n <= 64)


def _packing(
    n: int, k: int, a_transposed: int, b_transposed: int, itemsize: int, tall: bool, avx512: bool
) -> Config:
    b_is_cached = k <= 2048 and k * n * itemsize < 2**22
    group = {"group_x": 1, "group_y": (32 if tall else 8) // (2 if avx512 else 1)}
    if b_is_cached or (avx512 and a_transposed):
        # The last row of tall groups may be nearly empty, which leaves a core without work.
        group = {"group_x": 1 if avx512 else 4, "group_y": 4}
    # AVX-512's tiles read several cache lines of each row, so they gain less from packing.
    return {**group, "pack_b": bool(b_transposed or not (avx512 and b_is_cached))}


def _unpacked(
    m: int,
    n: int,
    k: int,
    a_transposed: int,
    itemsize: int,
    tile: Config,
    is_long: bool,
    device: Any,
) -> Config:
    vectors = steps(n, tile["vec"])
    if is_long and device.compute_units >= _MANY_CORES and not a_transposed:
        return {**tile, "group_x": 4, "group_y": 16, "split_k": 8}
    if k < 256 or (vectors <= 2 and not a_transposed):
        splits = is_long or (k >= 1024 and m < 256)
        return {**tile, "group_x": 1, "group_y": 8, "split_k": 64 if splits else 0}
    # Each step along k reads another row of a wide b, or of a transposed a. Few such rows fit the
    # cache, so a part is short, and its group reads much of each row.
    if device.vector_width < 16 and vectors not in (1, 2, 4):
        tile = {**tile, "tile_m": 4, "tile_n": 3}
    groups = steps(m, 16 * tile["tile_m"]) * steps(vectors, 4 * tile["tile_n"])
    # Rows that are a multiple of 2 KiB apart share few sets of the cache.
    most_steps = 512 if (n if vectors > 2 else m) * itemsize % 2048 else 64
    is_short = k * groups <= most_steps * 64 * device.compute_units
    return {**tile, "group_x": 4, "group_y": 16, "split_k": 64 if is_short else 256}
