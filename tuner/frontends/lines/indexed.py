"""`elementwise` with `index=`: a plain kernel with one work-item for each element.

The rewriter makes its variants.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tuner.frontends.lines.line import Line, index_dims
from tuner.frontends.lines.line_arrays import LineArrays
from tuner.frontends.lines.line_space import LineSpace
from tuner.frontends.lines.shapes import (
    MOST_CHANNELS,
    aligned,
    index_shape,
    require_in_place_shapes,
    table_size,
)
from tuner.frontends.lines.typed_line import TypedLine
from tuner.space.built_in_geometry import template
from tuner.space.declarations import Launch
from tuner.space.layout import Layout, Shape, output_dims
from tuner.space.size import MAX_DIMENSION, Size

# NVIDIA allows only so many groups along y and z. On a longer axis, a work-item takes several.
_MOST_GROUPS = 65_535
_REWRITES = ["local_size", "merge", "vector", "vector_loop", "swap_axes", "unroll"]


class _IndexedSpace(LineSpace):
    def size(self, *given: Any, **options: Any) -> Size:
        size = super().size(*given, **options)
        return size.changed(_tallness([size.dims[dim] for dim in output_dims(self)]))


def _tallness(shape: Sequence[int]) -> dict[str, int]:
    """A dimension of its own keeps the kernel the same when a check shortens the long axis."""
    _, *others = _lengths_on_the_grid(shape)
    return {"is_tall": 1} if max(others, default=0) > _MOST_GROUPS else {}


def indexed(arrays: LineArrays, given: Mapping[str, Any]) -> LineSpace:
    """`given` has the arguments of `elementwise`."""
    line = arrays.line
    dims, rank = index_dims(line.given.index), len(line.given.index)
    repeats = {name: f"{name}_repeats" for name in line.element_inputs if name not in line.outputs}
    launch = Launch(
        "elementwise",
        args=arrays.arguments(line.arrays),
        global_size=arrays.given_the_line(_grid),
        local_size=(64, 1, 1)[:rank],
    )
    size_limits = {f"{x} must be under {2**rank}": f"{x} < {2**rank}" for x in repeats.values()}
    if rank > 3:
        message = f"the axes before the last two may have {MAX_DIMENSION:,} elements in all"
        size_limits[message] = f"{' * '.join(dims[:-2])} <= {MAX_DIMENSION}"
    return _IndexedSpace(
        kind="elementwise",
        arrays=arrays,
        given=given,
        names={"most_groups": _MOST_GROUPS},
        rewrites=_REWRITES,
        template=template("indexed"),
        dims={},
        optional_dims={"is_tall": 0, **dict.fromkeys(repeats.values(), 0)},
        size_limits=size_limits,
        default_config=arrays.given_the_line(_default_config),
        buffers=[
            arrays.buffer(name, dims, _repeated_shape(dims, repeats.get(name)))
            for name in line.arrays
        ],
        launches=[launch],
        arrange=partial(_arrange, line),
    )


def _repeated_shape(dims: Sequence[str], repeats: str | None) -> str | None:
    """The last axis has the lowest bit of `repeats`."""
    if repeats is None:
        return None
    bits = [2**axis for axis in reversed(range(len(dims)))]
    lengths = (f"1 if {repeats} & {bit} else {dim}" for dim, bit in zip(dims, bits, strict=True))
    return f"({', '.join(lengths)},)"


def _arrange(
    line: Line, *layouts: Layout, shape: Any = None
) -> tuple[dict[str, int], list[Layout], Shape]:
    given = dict(zip(line.inputs, layouts, strict=True))
    dims = table_size(line, given)
    shape = index_shape(line, given, shape)
    require_in_place_shapes(line, given, shape)
    dims |= dict(zip(index_dims(line.given.index), shape, strict=True))
    dims |= _tallness(shape)
    for name in line.element_inputs:
        padded = aligned(given[name].shape, shape)
        repeated = [axis for axis, length in enumerate(shape) if padded[axis] != length]
        if repeated:
            dims[f"{name}_repeats"] = sum(2 ** (len(shape) - 1 - axis) for axis in repeated)
    return dims, [*layouts], shape


def _lengths_on_the_grid(shape: Sequence[int]) -> list[int]:
    """Along x, y and z. A work-item does all channels, and z stands for all leading axes."""
    axes = [*reversed(shape)]
    if len(shape) > 1 and shape[-1] <= MOST_CHANNELS:
        axes = [*axes[1:], 1]
    return axes if len(axes) <= 3 else [*axes[:2], math.prod(axes[2:])]


def _grid(shape: Sequence[int]) -> tuple[int, ...]:
    x, *others = _lengths_on_the_grid(shape)
    return x, *(min(length, _MOST_GROUPS) for length in others)


def _default_config(shape: Sequence[int], device: Any, line: TypedLine) -> dict[str, int]:
    width, height, *_ = [*_lengths_on_the_grid(shape), 1]
    if device.kind == "cpu":
        across, down = (256, 1) if height < 64 else (4, 32) if width < 512 else (128, 4)
        return {"vector": 16, "local_x": across, "local_y": down, "local_z": 1}
    config = {"vector": 4 if line.itemsize < 4 else 1, "local_z": 1}
    if height < 64:
        return {**config, "merge_x": 4, "strided_x": True, "local_x": 128, "local_y": 1}
    return {**config, "merge_y": 4, "local_x": 32, "local_y": 4}
