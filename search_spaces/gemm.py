"""The product of matrices, vectors or stacks of matrices, equal to `a @ b`.

Dimensions:
    m, n, k: `a` is m by k, and `b` is k by n. A vector has `m=1` or `n=1`.
    batch: The number of products.
    a_transposed, b_transposed: With 1, memory holds the operand's transpose.
    a_repeats, b_repeats: How often the operand's stack repeats. One matrix for the whole batch
        repeats `batch` times.

A stack times one matrix becomes one tall product. A transposed matrix times a vector becomes the
vector times the matrix.

Families:
    blocked: For large and medium matrices, and skinny ones with narrow tiles. A work-item keeps a
        tile of the output in registers.
    matvec: For a matrix times a vector or a few columns. Work-items read along k, and `group_x` of
        them share a dot product.
    vecmat: For a vector or a few rows times a matrix. Work-items read along n, and `group_y` of
        them share k.
    axpy: The same on a CPU, for up to 64 rows, unless `b` is transposed. It adds `depth` whole
        rows of `b` at a time to sums in the cache.
    small: For stacks of small matrices. Work-items are numbered through the whole stack.
    mma: For NVIDIA's matrix units: float16 from compute capability 8.0, and float64 from 9.0. A
        warp multiplies tiles together.
    wgmma: The same for float16 on compute capability 9.0 only, with four warps together.

Parameters:
    family: The kind of kernel.
    vec: The elements in a vector.
    tile_m, tile_n: The rows and vectors that a work-item keeps in registers. In `matvec`, rows and
        columns. In `axpy`, rows and runs of 128 vectors. In `mma` and `wgmma`, a warp's blocks of
        16 rows and of 32 columns.
    group_x, group_y: The work-group's shape.
    depth: The steps along k that are unrolled, and that a local tile holds.
    stages: For `mma` and `wgmma`, the pairs of local tiles. Later ones are copied while one is
        multiplied.
    local_tiles: For `blocked`: none, one of each matrix, or two that are filled and used in turn.
    padded: A longer pitch for a local tile that is transposed on its way, against bank conflicts.
    zigzag: Whether 32 consecutive work-items cover 8 by 4 places, so that they share local loads.
    serpentine: For large tiles on a GPU, every other row is multiplied backwards. That changes how
        the compiler assigns registers.
    eager_fetch: To the same end, the next tile is fetched without a branch.
    scalar_stores: For local tiles on a GPU, results pass through local memory and are stored one
        by one. So rows of any length are coalesced.
    pack_a, pack_b: For `blocked`, a first launch copies the matrix into contiguous panels. That
        counts as kernel time.
    split_k: Cuts k into parts, until about this many groups run on each compute unit. A second
        launch adds the parts in a fixed order, so the result is the same in every run.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner
from tuner.space.built_in_geometry import template

from ._gemm_defaults import default_config
from ._gemm_geometry import LAUNCHES, MATRIX_FAMILIES, SCRATCH, Dtype, computed_in, least_parts
from ._gemm_layouts import OPTIONAL_DIMS, arrange, operands, shape_of_a, shape_of_b, shape_of_out
from ._gemm_matrix import is_offered, suits_matrix_units


def reference(a: NDArray[Any], b: NDArray[Any], **dims: int) -> NDArray[Any]:
    product = np.matmul(*operands(a, b, **dims))
    m, n = product.shape[-2:]
    return np.broadcast_to(product, shape_of_out(m, n, dims.get("batch", 1)))


def rounding_bound(a: NDArray[Any], b: NDArray[Any], **dims: int) -> NDArray[Any]:
    """Errors add up as a random walk, and no partial sum exceeds the product of the norms."""
    a, b = operands(a, b, **dims)
    rows = np.sqrt(np.einsum("...ik,...ik->...i", a, a, dtype=float))[..., None]
    columns = np.sqrt(np.einsum("...kj,...kj->...j", b, b, dtype=float))[..., None, :]
    unit = float(np.finfo(computed_in(a.dtype)).eps) * (4 + math.sqrt(a.shape[-1]))
    return reference(unit * rows, columns, batch=dims.get("batch", 1))


def suits_the_family(
    family: str, vec: int, tile_m: int, tile_n: int, group_x: int, group_y: int, device: Any
) -> bool:
    threads, sums = group_x * group_y, vec * tile_m * tile_n
    if family in MATRIX_FAMILIES:
        # Whole warps, and at most 256 work-items, because each needs many registers.
        return vec == 1 and group_x >= 32 and threads <= 256
    if family == "blocked":
        return max(group_x, group_y) <= 32 and tile_n <= 4
    if family == "axpy":
        # Its sums are in private memory, which only a CPU keeps in a cache.
        return device.kind == "cpu" and threads == 1 and tile_m * tile_n <= 8
    if (family == "small" and group_y > 1) or (family != "vecmat" and tile_n > 4) or tile_m > 8:
        return False
    if device.kind == "cpu":
        # On one core, work-items gain nothing by sharing a sum.
        return threads <= 64 and {"matvec": group_x, "vecmat": group_y}.get(family, 1) == 1
    return vec <= 8 and 32 <= threads <= 1024 and sums <= 64 and sums * threads <= 2**14


def suits_local_tiles(
    family: str,
    local_tiles: str,
    vec: int,
    tile_m: int,
    tile_n: int,
    group_x: int,
    group_y: int,
    dtype: Dtype,
) -> bool:
    threads, wide = group_x * group_y, 16 // computed_in(dtype).itemsize
    if local_tiles == "none":
        return family != "blocked" or threads <= 256
    # Local memory is read 16 bytes at a time, and several narrower reads would gain nothing.
    reads_well = vec == wide or (vec < wide and tile_n == 1)
    # A group loads a tile in whole lines of 16-byte pieces.
    edges = (tile_m * group_y, vec * tile_n * group_x)
    loads_evenly = all(edge.bit_count() == 1 and 16 <= edge <= threads * wide for edge in edges)
    return family == "blocked" and 64 <= threads <= 512 and reads_well and loads_evenly


def suits_the_depth(
    family: str,
    local_tiles: str,
    depth: int,
    vec: int,
    tile_m: int,
    tile_n: int,
    group_x: int,
    group_y: int,
    dtype: Dtype,
) -> bool:
    if local_tiles == "none":
        return depth <= 8 or family in MATRIX_FAMILIES
    edge, wide = max(tile_m * group_y, vec * tile_n * group_x), 16 // computed_in(dtype).itemsize
    # A work-item loads at most 128 bytes of a tile. Longer loop bodies take seconds to compile.
    few_pieces = edge * depth <= 8 * group_x * group_y * wide
    return 8 <= depth <= 32 and few_pieces and vec * tile_m * tile_n * depth <= 2048


def sums_fit_registers(vec: int, tile_m: int, tile_n: int, dtype: Dtype, device: Any) -> bool:
    nbytes = vec * tile_m * tile_n * computed_in(dtype).itemsize
    return bool(nbytes <= 4 * max(128, 28 * device.vector_width))


def suits_the_shape(family: str, m: int, n: int, k: int, batch: int, b_transposed: int) -> bool:
    """Leaves out families that would only waste a search's time. `small` counts in 32 bits."""
    if family == "small":
        return m * n * k <= 2**24 and batch * m * n < 2**31
    if family == "axpy":
        return m <= 64 and not b_transposed
    return family == "blocked" or family in MATRIX_FAMILIES or min(m, n) <= 64 or m * n <= 2**18


class Product(tuner.Space):
    def converted_dtypes(self, given: Mapping[str, Dtype]) -> Mapping[str, Dtype]:
        return self.common_dtypes(given)

    def sums_nothing(self, values: Mapping[str, int]) -> bool:
        return values["k"] == 0


space = Product(
    "gemm",
    description="a @ b",
    template=template("gemm"),
    dims={"m": 1024, "n": 1024, "k": 1024},
    optional_dims=OPTIONAL_DIMS,
    dtypes=["float32", "float64", "float16"],
    size_limits={
        "a_transposed and b_transposed must be 0 or 1": lambda a_transposed, b_transposed: (
            max(a_transposed, b_transposed) <= 1
        )
    },
    params={
        "family": ["blocked", "matvec", "vecmat", "small", "axpy", *MATRIX_FAMILIES],
        "vec": [1, 2, 4, 8, 16],
        "tile_m": [1, 2, 4, 6, 8, 12, 16],
        "tile_n": [1, 2, 3, 4, 8],
        "group_x": [1, 4, 8, 16, 32, 64, 128, 256],
        "group_y": [1, 2, 4, 8, 16, 32, 64, 128],
        "depth": [1, 2, 4, 8, 16, 32, 64],
        "stages": [1, 2, 3, 4, 6],
        "local_tiles": ["none", "single", "double"],
        "padded": [False, True],
        "zigzag": [False, True],
        "serpentine": [False, True],
        "eager_fetch": [False, True],
        "scalar_stores": [False, True],
        "pack_a": [False, True],
        "pack_b": [False, True],
        "split_k": [0, 1, 2, 3, 4, 6, 8, 12, 16, 64, 256],
    },
    baseline={"group_x": 16, "group_y": 16},
    default_config=default_config,
    constraints=[
        suits_the_shape,
        is_offered,
        lambda family, stages: (stages > 1) == (family in MATRIX_FAMILIES),
        sums_fit_registers,
        suits_the_family,
        lambda family, split_k, k, dtype: split_k > 0 or least_parts(family, k, dtype) == 1,
        suits_local_tiles,
        suits_the_depth,
        suits_matrix_units,
        # On a GPU, these two families keep the operands of `depth` steps in registers.
        lambda family, vec, tile_m, tile_n, depth, device: (
            device.kind == "cpu"
            or depth
            * {"matvec": vec * (tile_m + tile_n), "vecmat": tile_m + vec * tile_n}.get(family, 0)
            <= 96
        ),
        # Without these, several configs would generate the same code.
        lambda zigzag, local_tiles, group_x, group_y: (
            not zigzag or (local_tiles != "none" and group_x >= 8 and group_y >= 4)
        ),
        # These two change how a GPU's compiler assigns registers, which matters for large tiles.
        lambda serpentine, eager_fetch, local_tiles, vec, tile_m, tile_n, device: (
            not (serpentine or eager_fetch)
            or (local_tiles == "double" and vec * tile_m * tile_n >= 32 and device.kind != "cpu")
        ),
        lambda scalar_stores, local_tiles, device: (
            not scalar_stores or (local_tiles != "none" and device.kind != "cpu")
        ),
        # A stack is packed along the grid's z, where NVIDIA allows few groups.
        lambda family, pack_a, pack_b, batch: (
            not (pack_a or pack_b) or (family == "blocked" and batch < 2**16)
        ),
        lambda padded, local_tiles, pack_a, pack_b, a_transposed, b_transposed: (
            not padded or (local_tiles != "none" and (not pack_a or (b_transposed and not pack_b)))
        ),
        # A CPU gains from many short parts, which stay in its cache.
        lambda split_k, family, pack_a, pack_b, device: (
            not split_k
            or (
                family != "small"
                and not (pack_a or pack_b)
                and (split_k <= 16 or device.kind == "cpu")
            )
        ),
    ],
    buffers=[
        tuner.Buffer("a", "in", ("m", "k"), extended_shape=shape_of_a),
        tuner.Buffer("b", "in", ("k", "n"), extended_shape=shape_of_b),
        *SCRATCH,
        tuner.Buffer("out", "out", ("m", "n"), extended_shape=shape_of_out),
    ],
    launches=LAUNCHES,
    reference=reference,
    atol=rounding_bound,
    flops=lambda m, n, k, batch: 2 * m * n * k * batch,
    alignment=16,
    any_size=True,
    arrange=arrange,
)
