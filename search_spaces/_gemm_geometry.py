"""The launches and scratch buffers of `gemm`.

A config and a size come as one dict of values, because these functions need most of them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tuner
from tuner.space.built_in_geometry import (
    PADDING,
    adding_grid,
    adding_group,
    outputs_of_a_group,
    span_of_a_part,
    steps,
)

Config = dict[str, Any]
Dtype = np.dtype[Any]

# The steps along k that a work-item of `pack_a` and of `pack_b` copies, as in the template.
_PACKED_STEPS = {"a": 16, "b": 4}
_PACKING_GROUP, _PADDING_GROUP = (8, 8, 1), 128
# The vectors in a row of an `axpy` tile, for each unit of `tile_n`, as in the template.
_AXPY_VECTORS = 128
# The families that run on a GPU's matrix units, each named after its instruction.
MATRIX_FAMILIES = ("mma", "wgmma")
# The matrix units cut a float32 sum off and do not round it, so its error grows in step with k. A
# longer float16 product is split, and its parts are added with rounding. On an H100, `wgmma` left
# the space's rounding bound near k = 18,000. Older GPUs, which have only `mma`, cut off more.
_MOST_HALF_STEPS = {"wgmma": 8192, "mma": 2048}
# The matrix families copy rows in pieces of this many bytes.
_PIECE_BYTES = 16


def computed_in(dtype: Dtype) -> Dtype:
    return np.dtype("float32") if dtype.itemsize == 2 else dtype


def at_most(limit: int, *values: int) -> int:
    """The largest value that is within the limit, or else the first."""
    return max([values[0], *(value for value in values if value <= limit)])


def by_limits(value: int, choices: tuple[tuple[int, int], ...], otherwise: int) -> int:
    """The first choice whose limit the value is under."""
    for limit, choice in choices:
        if value < limit:
            return choice
    return otherwise


def blocks(values: dict[str, Any]) -> int:
    """The groups that cover the outputs, without a split."""
    rows, columns = values["tile_m"], values["tile_n"]
    if values["family"] in MATRIX_FAMILIES:
        rows *= 16 * values["group_y"]
    if values["family"] != "matvec":
        columns *= values["vec"] * (1 if values["family"] == "small" else values["group_x"])
    if values["family"] == "axpy":
        columns *= _AXPY_VECTORS
    if values["family"] in ("blocked", "matvec"):
        rows *= values["group_y"]
    count: int = values["batch"] * steps(values["m"], rows) * steps(values["n"], columns)
    return steps(count, values["group_x"]) if values["family"] == "small" else count


def least_parts(family: str, k: int, dtype: Dtype) -> int:
    if family in MATRIX_FAMILIES and dtype.itemsize == 2:
        return steps(k, _MOST_HALF_STEPS[family])
    return 1


def span(values: dict[str, Any]) -> int:
    if not values["split_k"]:
        return int(values["k"])
    sharers = {"matvec": values["group_x"] * values["vec"], "vecmat": values["group_y"]}
    least = max(32, values["depth"], 4 * sharers.get(values["family"], 1))
    k, parts = values["k"], least_parts(values["family"], values["k"], values["dtype"])
    filling = span_of_a_part(k, blocks(values), values["split_k"], least, values["device"])
    return min(filling, steps(steps(k, parts), least) * least)


def part_count(values: dict[str, Any]) -> int:
    return steps(values["k"], span(values))


def output_count(m: int, n: int, batch: int) -> int:
    return m * n * batch


def has_second_stage(**values: Any) -> bool:
    """The parts of a float16 product are float32, so even a single one must be converted."""
    return bool(values["split_k"] and (values["dtype"].itemsize == 2 or part_count(values) > 1))


def parts(**values: Any) -> int:
    count = part_count(values) * output_count(values["m"], values["n"], values["batch"])
    return count + PADDING if has_second_stage(**values) else 1


def length(k: int, depth: int, local_tiles: str) -> int:
    return k if local_tiles == "none" else steps(k, depth) * depth


def packed_a(**values: Any) -> tuple[int, int, int]:
    panel = values["tile_m"] * (1 if values["local_tiles"] == "none" else values["group_y"])
    return _packed(values, "a", steps(values["m"], panel) * panel)


def packed_b(**values: Any) -> tuple[int, int, int]:
    panel = (
        values["vec"]
        * values["tile_n"]
        * (1 if values["local_tiles"] == "none" else values["group_x"])
    )
    return _packed(values, "b", steps(values["n"], panel) * panel)


def _packed(values: dict[str, Any], side: str, edge: int) -> tuple[int, int, int]:
    if not values[f"pack_{side}"]:
        return 1, 1, 1
    count = steps(values["batch"], values[f"{side}_repeats"])
    return count, edge, length(values["k"], values["depth"], values["local_tiles"])


def grid_of_pack_a(**values: Any) -> tuple[int, int, int]:
    (count, rows, columns), run = packed_a(**values), values["tile_m"]
    if values["local_tiles"] != "none":
        run = math.gcd(run, 16 // computed_in(values["dtype"]).itemsize)
    return steps(rows, run), steps(columns, _PACKED_STEPS["a"]), count


def grid_of_pack_b(**values: Any) -> tuple[int, int, int]:
    count, columns, rows = packed_b(**values)
    strip = values["vec"] * (values["tile_n"] if values["local_tiles"] == "none" else 1)
    return steps(columns, strip), steps(rows, _PACKED_STEPS["b"]), count


def pads_a(family: str, m: int, k: int, a_transposed: int, dtype: Dtype) -> bool:
    return family in MATRIX_FAMILIES and not is_whole_pieces(m if a_transposed else k, dtype)


def pads_b(family: str, n: int, k: int, b_transposed: int, dtype: Dtype) -> bool:
    return family in MATRIX_FAMILIES and not is_whole_pieces(k if b_transposed else n, dtype)


def is_whole_pieces(length: int, dtype: Dtype) -> bool:
    return length * dtype.itemsize % _PIECE_BYTES == 0


def _rows(values: dict[str, Any], side: str) -> tuple[int, int]:
    """The number of rows in an operand's memory, and their length."""
    count, k = steps(values["batch"], values[f"{side}_repeats"]), values["k"]
    edge = values["m" if side == "a" else "n"]
    is_along_k = not values["a_transposed"] if side == "a" else values["b_transposed"]
    return (count * edge, k) if is_along_k else (count * k, edge)


def _pieces(values: dict[str, Any], side: str) -> int:
    rows, length = _rows(values, side)
    return rows * steps(length * values["dtype"].itemsize, _PIECE_BYTES)


def _padded(side: str) -> tuner.Buffer:
    """A plan has this buffer only if its padding runs."""

    def count(**values: Any) -> int:
        if values["family"] not in MATRIX_FAMILIES:
            return 1
        return int(_pieces(values, side) * _PIECE_BYTES // values["dtype"].itemsize)

    return tuner.Buffer(f"padded_{side}", "scratch", count)


def _padding(side: str, when: Callable[..., bool]) -> tuner.Launch:
    return tuner.Launch(
        "pad_rows",
        when=when,
        args=[
            side,
            f"padded_{side}",
            lambda **values: np.int64(_rows(values, side)[0]),
            lambda **values: np.int32(_rows(values, side)[1]),
        ],
        global_size=lambda **values: _pieces(values, side),
        local_size=_PADDING_GROUP,
    )


def source_of_a(family: str, pack_a: bool, m: int, k: int, a_transposed: int, dtype: Dtype) -> str:
    if pads_a(family, m, k, a_transposed, dtype):
        return "padded_a"
    return "packed_a" if pack_a else "a"


def source_of_b(family: str, pack_b: bool, n: int, k: int, b_transposed: int, dtype: Dtype) -> str:
    if pads_b(family, n, k, b_transposed, dtype):
        return "padded_b"
    return "packed_b" if pack_b else "b"


def stage_bytes(
    tile_m: int, tile_n: int, group_x: int, group_y: int, depth: int, dtype: Dtype
) -> int:
    """The two tiles of one stage of a matrix family."""
    return (16 * tile_m * group_y + tile_n * group_x) * depth * dtype.itemsize


def local_bytes(
    family: str,
    vec: int,
    tile_m: int,
    tile_n: int,
    group_x: int,
    group_y: int,
    depth: int,
    stages: int,
    local_tiles: str,
    padded: bool,
    scalar_stores: bool,
    dtype: Dtype,
) -> int:
    if family in MATRIX_FAMILIES:
        return stages * stage_bytes(tile_m, tile_n, group_x, group_y, depth, dtype)
    element = computed_in(dtype).itemsize
    line = (tile_m * group_y + vec * tile_n * group_x) * element + 32 * padded
    tiles = ("none", "single", "double").index(local_tiles) * depth * line
    lanes = {"matvec": group_x > 1, "vecmat": vec * (group_y > 1)}.get(family, 0)
    staged = group_y * (vec * tile_n * group_x + 1) * element if scalar_stores else 0
    # NVIDIA's driver takes 16 bytes of its own.
    return tiles + staged + lanes * tile_m * tile_n * group_x * group_y * element + 16


SCRATCH = [
    tuner.Buffer("packed_a", "scratch", packed_a, dtype=computed_in),
    tuner.Buffer("packed_b", "scratch", packed_b, dtype=computed_in),
    _padded("a"),
    _padded("b"),
    tuner.Buffer("parts", "scratch", parts, dtype=computed_in),
]
LAUNCHES = [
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
    _padding("a", pads_a),
    _padding("b", pads_b),
    tuner.Launch(
        "gemm",
        args=[
            source_of_a,
            source_of_b,
            *("out", lambda split_k: "parts" if split_k else "out"),
            *("m", "n", "k", lambda **values: np.int32(span(values)), "batch"),
            lambda batch, a_repeats: np.int32(steps(batch, a_repeats)),
            lambda batch, b_repeats: np.int32(steps(batch, b_repeats)),
        ],
        # Groups are numbered along x alone, because NVIDIA allows few along the other axes.
        global_size=lambda **values: (
            blocks(values) * part_count(values) * values["group_x"],
            values["group_y"],
        ),
        local_size=lambda group_x, group_y: (group_x, group_y),
        local_bytes=local_bytes,
    ),
    tuner.Launch(
        "add_parts",
        when=has_second_stage,
        args=[
            *("parts", "out", lambda m, n, batch: np.int64(output_count(m, n, batch))),
            lambda **values: np.int32(part_count(values)),
            lambda m, n, batch, device: np.int32(outputs_of_a_group(m * n * batch, device)),
        ],
        global_size=lambda m, n, batch, device: adding_grid(m * n * batch, device),
        local_size=adding_group,
    ),
]
