"""`elementwise`: a space that runs a line on each element."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress, groupby
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.frontends.lines.indexed import indexed
from tuner.frontends.lines.line import Line
from tuner.frontends.lines.line_arrays import LineArrays
from tuner.frontends.lines.line_space import ARGUMENT_TYPES, LineSpace, from_built_in, widened
from tuner.frontends.lines.shapes import aligned, common_shape, require_in_place_shapes, table_size
from tuner.frontends.lines.typed_line import TypedLine
from tuner.frontends.space import Number, Space
from tuner.space.argument_types import checked, documented_like
from tuner.space.built_in_geometry import IMAGE, steps, template
from tuner.space.declarations import Launch, Split
from tuner.space.layout import Layout, Shape, folded
from tuner.space.size import MAX_DIMENSION, Size
from tuner.space.space import StartingPoint, Tolerance
from tuner.trial import Config

# Each axis with its bit in the dimension `NAME_repeats`, which says where an input repeats.
_AXES = {"batch": 4, "height": 2, "width": 1}


def _arrange(line: Line, *layouts: Layout) -> tuple[dict[str, int], list[Layout], Shape] | None:
    """Merges neighbouring axes along which the same inputs repeat, until three are left."""
    given = dict(zip(line.inputs, layouts, strict=True))
    dims, elements = table_size(line, given), line.element_inputs
    shape = common_shape(given[name] for name in elements)
    if all(given[name].shape == shape for name in elements):
        matrix = dict(zip(IMAGE, folded(shape), strict=True))
        return (matrix | dims, [*layouts], shape) if line.tables else None
    require_in_place_shapes(line, given, shape)
    padded = [aligned(given[x].shape, shape) for x in elements]
    runs = _runs_of_axes(shape, padded)
    dims |= {name: math.prod(shape[x] for x in run) for name, run in zip(_AXES, runs, strict=True)}
    for name, own in zip(elements, padded, strict=True):
        repeats = [bool(run) and all(own[axis] == 1 for axis in run) for run in runs]
        kept = [axis for run, skips in zip(runs, repeats, strict=True) if not skips for axis in run]
        given[name] = given[name].broadcast_to(shape).transpose(kept)
        if any(repeats):
            dims[f"{name}_repeats"] = sum(compress(_AXES.values(), repeats))
    return dims, [*given.values()], shape


def _runs_of_axes(shape: Shape, padded: Sequence[Shape]) -> list[list[int]]:
    """The axes that become the batch, the height and the width."""
    axes = (axis for axis, length in enumerate(shape) if length != 1)
    runs = [[*run] for _, run in groupby(axes, lambda axis: [own[axis] == 1 for own in padded])]
    # The input of a rare pattern with more runs is copied along the leading ones.
    runs = [[], [], *runs]
    return [[axis for run in runs[:-2] for axis in run], runs[-2], runs[-1]]


def _extended_shape(repeats: str) -> str:
    batch, *rest = (f"1 if {repeats} & {bit} else {axis}" for axis, bit in _AXES.items())
    return f"({batch}, {', '.join(rest)}) if batch > 1 else ({', '.join(rest)})"


def _default_config(device: Any, line: TypedLine) -> dict[str, int]:
    if device.kind == "cpu":
        return {"vec": 16, "group": 64, "items": 4}
    return {"vec": widened(4, line)}


def _start(line: TypedLine, size: Size) -> StartingPoint:
    values = size.values
    dims = {
        "height": min(values["batch"] * values["height"], MAX_DIMENSION),
        "width": values["width"],
    }

    def translated(config: Config) -> Config:
        return {**config, "vec": widened(config["vec"], line)}

    return from_built_in("add", dims, line, translated)


@documented_like(Space)
@checked(**ARGUMENT_TYPES)
def elementwise(
    line: str,
    *,
    index: str | Sequence[str] | None = None,
    border: str = "constant",
    cval: float = 0,
    scalars: Mapping[str, Any] | None = None,
    types: Mapping[str, DTypeLike] | None = None,
    preamble: str = "",
    name: str | None = None,
    dtypes: Sequence[DTypeLike] | None = None,
    reference: Callable[..., Any] | Space | None = None,
    fill: Callable[..., Any] | None = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | Callable[..., Any] | None = None,
    mismatches: float = 0,
    flops: Number | None = None,
    options: str | Sequence[str] = (),
    description: str = "",
) -> Space:
    """Returns a space that runs OpenCL C statements on each element. Inputs broadcast as in NumPy.

    Args:
        line: The statements. A name that they read is an input, and one that they assign an output.
        index: Names the output's coordinates, as in `"y,x"`. A call then takes `shape`.
        border: `"constant"`, `"nearest"`, `"reflect"`, `"mirror"` or `"wrap"`, as in SciPy.
        cval: The value outside an array, for `"constant"`.
        scalars: The default of each name that a call gives as a number, such as `{"a": 2.0}`.
        types: Fixes an array's type: a dtype, or the name of an input that has the same.
        preamble: Helper functions, types and macros that the line uses.
        name: The name under which results are stored. By default, it is made from the line.
        dtypes: The types that the first input may have. A search takes the first. Default: all.
        reference: A function of the inputs, or a `Space`. Default: the line as plain scalar code.

    Example:
        space = tuner.elementwise("out = fmax(a * x + y, 0)", scalars={"a": np.float32(1)})
        tuner.load(space)(np.ones((30, 40), np.float32), np.ones(40, np.float32), a=0.5)
    """
    given = locals()
    arrays = LineArrays(given)
    read = arrays.line
    if index is not None:
        return indexed(arrays, given)
    repeats = {}
    if len(read.element_inputs) > 1:
        repeats = {x: f"{x}_repeats" for x in read.element_inputs if x not in read.outputs}
    launch = Launch(
        "elementwise",
        args=[
            *arrays.arguments(read.arrays),
            lambda batch, height, width: np.int64(batch * height * width),
            *IMAGE,
        ],
        global_size=lambda batch, height, width, vec, items: steps(
            batch * height * width, vec * items
        ),
        local_size=lambda group: group,
    )
    return LineSpace(
        kind="elementwise",
        arrays=arrays,
        given=given,
        names={},
        start=_start,
        template=template("elementwise"),
        dims={"height": 4096, "width": 4096},
        optional_dims={"batch": 1, **dict.fromkeys(repeats.values(), 0)},
        size_limits={f"{x} must be from 0 to 7": f"{x} <= 7" for x in repeats.values()},
        params={
            "vec": [1, 2, 4, 8, 16],
            "group": [1, 16, 64, 128, 256, 512, 1024],
            "items": [1, 2, 4, 8, 16],
            "strided": [False, True],
            "streaming": [False, True],
        },
        baseline={"group": 256},
        default_config=arrays.given_the_line(_default_config),
        constraints=[
            # Without this, two configs would generate the same code.
            lambda strided, items, group: not strided or (items > 1 and group > 1),
            # A group with less work costs more to start than to run.
            lambda vec, items, group: vec * items * group >= 64,
        ],
        buffers=[
            arrays.buffer(x, IMAGE, _extended_shape(repeats.get(x, "0"))) for x in read.arrays
        ],
        launches=[launch],
        any_shape=True,
        arrange=partial(_arrange, read),
        split=Split(
            "height",
            when=" and ".join(["batch == 1", *(f"{x} & 2 == 0" for x in repeats.values())]),
        ),
    )
