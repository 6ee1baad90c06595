"""The product of two matrices, equal to `a @ b`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner

from ._common import steps, template

Dtype = np.dtype[Any]

# The steps along k that a work-item of `pack_a` copies, as in the template.
_PACKED_STEPS = 16
_PACKING_GROUP = (8, 8)


def rounding_bound(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Errors add up as a random walk, and no partial sum exceeds the product of the norms."""
    rows, columns = (np.linalg.norm(x.astype(float), axis=axis) for x, axis in ((a, 1), (b, 0)))
    return np.outer(float(np.finfo(a.dtype).eps) * (4 + math.sqrt(len(b))) * rows, columns)


def length(k: int, depth: int, local_tiles: str) -> int:
    return k if local_tiles == "none" else steps(k, depth) * depth


def packed_a(
    m: int, k: int, tile_m: int, group_y: int, depth: int, local_tiles: str, pack_a: bool
) -> tuple[int, int]:
    panel = tile_m * (1 if local_tiles == "none" else group_y)
    return (steps(m, panel) * panel, length(k, depth, local_tiles)) if pack_a else (1, 1)


def packed_b(
    n: int, k: int, vec: int, tile_n: int, group_x: int, depth: int, local_tiles: str, pack_b: bool
) -> tuple[int, int]:
    panel = vec * tile_n * (1 if local_tiles == "none" else group_x)
    return (steps(n, panel) * panel, length(k, depth, local_tiles)) if pack_b else (1, 1)


def grid_of_pack_a(
    m: int, k: int, tile_m: int, group_y: int, depth: int, local_tiles: str, dtype: Dtype
) -> tuple[int, int]:
    rows, columns = packed_a(m, k, tile_m, group_y, depth, local_tiles, True)
    run = tile_m if local_tiles == "none" else math.gcd(tile_m, 16 // dtype.itemsize)
    return rows // run, steps(columns, _PACKED_STEPS)


def grid_of_pack_b(
    n: int, k: int, vec: int, tile_n: int, group_x: int, depth: int, local_tiles: str
) -> tuple[int, int]:
    columns, rows = packed_b(n, k, vec, tile_n, group_x, depth, local_tiles, True)
    return columns // (vec * (tile_n if local_tiles == "none" else 1)), rows


def tile_bytes(
    vec: int,
    tile_m: int,
    tile_n: int,
    group_x: int,
    group_y: int,
    depth: int,
    local_tiles: str,
    padded: bool,
    dtype: Dtype,
) -> int:
    line = (tile_m * group_y + vec * tile_n * group_x) * dtype.itemsize + 16 * padded
    # NVIDIA's driver takes 16 bytes of its own.
    return ("none", "single", "double").index(local_tiles) * depth * line + 16


def tiles_load_evenly(
    vec: int,
    tile_m: int,
    tile_n: int,
    group_x: int,
    group_y: int,
    depth: int,
    local_tiles: str,
    dtype: Dtype,
) -> bool:
    """A group loads a tile in whole lines of 16-byte pieces, at most 8 for each work-item."""
    wide, threads = 16 // dtype.itemsize, group_x * group_y
    return local_tiles == "none" or all(
        edge.bit_count() == 1
        and 16 <= edge <= threads * wide
        and edge * depth <= 8 * threads * wide
        for edge in (tile_m * group_y, vec * tile_n * group_x)
    )


def sums_fit_registers(vec: int, tile_m: int, tile_n: int, dtype: Dtype, device: Any) -> bool:
    return bool(vec * tile_m * tile_n * dtype.itemsize <= 4 * max(128, 28 * device.vector_width))


space = tuner.Space(
    "gemm",
    description="a @ b",
    template=template("gemm"),
    dims={"m": 1024, "n": 1024, "k": 1024},
    dtypes=["float32", "float64"],
    params={
        "vec": [1, 2, 4, 8, 16],
        "tile_m": [1, 2, 4, 6, 8, 12, 16],
        "tile_n": [1, 2, 3, 4],
        "group_x": [1, 4, 8, 16, 32],
        "group_y": [1, 4, 8, 16, 32],
        "depth": [1, 4, 8, 16, 32],
        "local_tiles": ["none", "single", "double"],
        "padded": [False, True],
        "zigzag": [False, True],
        "pack_a": [False, True],
        "pack_b": [False, True],
    },
    baseline={"group_x": 16, "group_y": 16},
    constraints=[
        # Without these, several configs would generate the same code.
        lambda padded, local_tiles, pack_a: not padded or (local_tiles != "none" and not pack_a),
        lambda zigzag, local_tiles, group_x, group_y: (
            not zigzag or (local_tiles != "none" and group_x >= 8 and group_y >= 4)
        ),
        lambda local_tiles, depth: depth <= 8 if local_tiles == "none" else depth >= 8,
        # Local memory is read 16 bytes at a time, and several narrower reads would gain nothing.
        lambda local_tiles, vec, tile_n, dtype: (
            local_tiles == "none"
            or vec * dtype.itemsize == 16
            or (vec * dtype.itemsize < 16 and tile_n == 1)
        ),
        lambda local_tiles, group_x, group_y: (
            group_x * group_y <= 256 if local_tiles == "none" else 64 <= group_x * group_y <= 512
        ),
        sums_fit_registers,
        tiles_load_evenly,
        # Longer loop bodies take many seconds to compile, and outgrow an instruction cache.
        lambda vec, tile_m, tile_n, depth, local_tiles: (
            local_tiles == "none" or vec * tile_m * tile_n * depth <= 2048
        ),
    ],
    buffers=[
        tuner.Buffer("a", "in", ("m", "k")),
        tuner.Buffer("b", "in", ("k", "n")),
        tuner.Buffer("packed_a", "scratch", packed_a),
        tuner.Buffer("packed_b", "scratch", packed_b),
        tuner.Buffer("out", "out", ("m", "n")),
    ],
    launches=[
        tuner.Launch(
            "pack_a",
            when=lambda pack_a: pack_a,
            args=["a", "packed_a", "m", "k"],
            global_size=grid_of_pack_a,
            local_size=_PACKING_GROUP,
        ),
        tuner.Launch(
            "pack_b",
            when=lambda pack_b: pack_b,
            args=["b", "packed_b", "n", "k"],
            global_size=grid_of_pack_b,
            local_size=_PACKING_GROUP,
        ),
        tuner.Launch(
            "gemm",
            args=[
                lambda pack_a: "packed_a" if pack_a else "a",
                lambda pack_b: "packed_b" if pack_b else "b",
                *("out", "m", "n", "k"),
            ],
            global_size=lambda m, n, vec, tile_m, tile_n: (
                steps(n, vec * tile_n),
                steps(m, tile_m),
            ),
            local_size=lambda group_x, group_y: (group_x, group_y),
            local_bytes=tile_bytes,
        ),
    ],
    reference=np.matmul,
    atol=rounding_bound,
    flops=lambda m, n, k: 2 * m * n * k,
    alignment=16,
    any_size=True,
)
