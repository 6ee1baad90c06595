"""A sound config of `gemm` for each class of shape, for devices that have no results."""

from typing import Any

from tuner.space.built_in_geometry import steps

from ._gemm_geometry import Dtype, computed_in

Config = dict[str, Any]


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
    itemsize = computed_in(dtype).itemsize
    if device.kind == "cpu":
        return _for_a_cpu(m, n, k, batch, a_transposed, b_transposed, itemsize, device)
    return _for_a_gpu(m, n, k, batch, b_transposed, itemsize, device)


def _at_most(limit: int, *values: int) -> int:
    return max([values[0], *(value for value in values if value <= limit)])


def _register_tile(m: int, vectors: int, sums: int) -> Config:
    """The tile that covers the output in the fewest cycles. Rows and vectors past its end count."""

    def cost(tile: tuple[int, int]) -> float:
        rows, columns = tile
        # Fewer than 8 sums wait for each other's results. A vector of b costs more than a scalar.
        step = max(rows * columns, 8) + (rows + 3 * columns) / 4
        return steps(m, rows) * steps(vectors, columns) * step

    tiles = [(i, j) for i in (1, 2, 4, 6, 8) for j in (1, 2, 3, 4) if i * j <= sums]
    return dict(zip(("tile_m", "tile_n"), min(tiles, key=cost), strict=True))


def _by_limits(value: int, choices: tuple[tuple[int, int], ...], otherwise: int) -> int:
    """The first choice whose limit the value is under."""
    for limit, choice in choices:
        if value < limit:
            return choice
    return otherwise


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
    vec = _at_most(device.vector_width * 4 // itemsize, 2, 4, 8, 16)
    avx512 = device.vector_width >= 16
    # AVX-512 has 32 registers, and AVX2 has 16. An unrolled loop spills sums that fill them.
    sums, depth = (24, 4) if avx512 else (12, 1)
    is_long = k >= 8192 and batch * m * n <= 8192 * device.compute_units
    alone = {"group_x": 1, "group_y": 1, "depth": depth}
    if _suits_dot_products(m, n, k, a_transposed, b_transposed, vec):
        return {**alone, **_dot_products(m, n, vec, sums), "split_k": 16 if is_long else 0}
    # A row of 3 goes into one vector of 4, and a row of 5 into two.
    vec = min(vec, _at_most(n + (n == 3), 1, 2, 4, 8, 16))
    vectors = steps(n, vec)
    tile = {"vec": vec, **_register_tile(m, vectors, sums), "depth": 1}
    if m * n * k <= 2**15:
        return {**alone, "family": "small", **tile, "group_x": 64}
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
        "tile_m": _at_most(m, 1, 2, 4 if n > 1 else 8),
        "tile_n": min(n, sums // 4, 4),
        "group_y": 1 if n <= 8 else _by_limits(m, ((9, 1), (49, 4)), 16),
    }


def _whole_rows(m: int, vec: int) -> Config:
    rows = _at_most(m + (m == 3), 1, 2, 4)
    tile = {"tile_m": rows, "tile_n": 8 // rows, "depth": 8 if m <= 2 else 4}
    return {"family": "axpy", "vec": vec, **tile, "split_k": 4}


def _vector_times_matrix(m: int, n: int, k: int, vec: int, sums: int) -> Config:
    tile = {"tile_m": m, "tile_n": _at_most(min(n // vec, sums // m), 1, 2, 4, 8)}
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


def _for_a_gpu(
    m: int, n: int, k: int, batch: int, b_transposed: int, itemsize: int, device: Any
) -> Config:
    vec, fits_the_cache = 16 // itemsize, batch * max(m, n) * k <= 2**22
    if m * n * k <= 2**24 and (k < 16 or (max(m, n) <= 24 and k <= 128 and min(m, n) > 1)):
        tile = {"vec": vec if n >= vec else 1, "tile_m": _at_most(m // 2, 1, 2, 4)}
        return {"family": "small", **tile, "group_x": 128, "group_y": 1, "depth": 4}
    long = {"split_k": 4 if k >= 8192 else 0}
    if n == 1:
        across = _by_limits(k, ((512, 8), (1536, 32)), 256)
        group = {"group_x": across, "group_y": 256 // across, "depth": 4}
        return {"family": "matvec", "vec": vec, "tile_m": min(m, 2), **group, **long}
    few = 8 if fits_the_cache else 4
    if k >= 512 and (n <= few or (b_transposed and m <= few)):
        tile = {"vec": vec if b_transposed else 1, "tile_m": 4, "tile_n": min(n, 4)}
        return {"family": "matvec", **tile, "group_x": 128, "group_y": 1, "depth": 2, **long}
    if m <= few and k >= 64 and not b_transposed:
        rows = {"family": "vecmat", "vec": vec, "tile_m": 4 if m > 2 else m, "depth": 8}
        if k <= 4096:
            return {**rows, "group_x": 8, "group_y": 32}
        return {**rows, "group_x": 16, "group_y": 16, "split_k": 4}
    return _local_tiles(m, n, k, batch, itemsize, device)


def _local_tiles(m: int, n: int, k: int, batch: int, itemsize: int, device: Any) -> Config:
    vec = 16 // itemsize
    tiles = {
        "local_tiles": "double",
        "padded": True,
        **_tiles(m, n, k, batch, device.compute_units),
    }
    tiles |= {"vec": vec, "tile_n": tiles["tile_n"] * 4 // vec, "zigzag": tiles["group_x"] >= 8}
    if itemsize == 8:
        plain = dict.fromkeys(("serpentine", "eager_fetch", "scalar_stores"), False)
        tiles |= {
            "tile_m": min(tiles["tile_m"], 4),
            "group_x": min(tiles["group_x"], 16),
            "depth": 8,
            **plain,
        }
    return {**tiles, "split_k": tiles["split_k"] if k >= 512 else 0}


def _tiles(m: int, n: int, k: int, batch: int, units: int) -> Config:
    """More work for each compute unit gets larger tiles."""

    def tiles(tile: tuple[int, int], group: tuple[int, int], depth: int, split_k: int) -> Config:
        shape = {"tile_m": tile[0], "tile_n": tile[1], "group_x": group[0], "group_y": group[1]}
        return {**shape, "depth": depth, "split_k": split_k}

    work, outputs = batch * m * n * k // units, batch * m * n // units
    if n <= 32 < m:
        return tiles((4, 1), (4, 16), 32, 4) if n <= 16 else tiles((4, 1), (8, 16), 16, 8)
    if m <= 32 < n:
        return tiles((4, 1), (16, 4 if m <= 16 else 8), 16, 8)
    if work <= 2**18 and k <= 1024:
        return tiles((2, 1), (8, 16), 32, 0)
    if work <= 2**20 and k <= 1024 and m > 32:
        return tiles((4, 1), (16, 8), 32, 0)
    if outputs <= 64 or max(m, n) <= 32:
        return tiles((4, 1), (8, 8), 16, 8)
    if work <= 2**24 or min(m, n) <= 64:
        return tiles((8, 1), (16, 8), 16, 4)
    split_k = 4
    if k >= 2048:
        split_k = 16 if outputs >= 2**12 else 8
    if n % 4 or k % 4:
        return tiles((8, 2), (16, 8), 16, split_k)
    reordered = {"serpentine": True, "scalar_stores": k >= 1024}
    # The largest tile is the fastest, but only if its last round still fills the compute units.
    rounds = steps(batch * steps(m, 128) * steps(n, 256), units)
    if k >= 1024 and outputs >= 0.93 * rounds * 128 * 256:
        return tiles((16, 2), (32, 8), 8, 0) | reordered
    return tiles((8, 2), (16, 8), 8, split_k) | reordered | {"eager_fetch": True}
