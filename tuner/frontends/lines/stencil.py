"""`stencil`: a space that runs a line on each element and its neighbours."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.frontends.lines.elementwise import elementwise
from tuner.frontends.lines.line import Line
from tuner.frontends.lines.line_arrays import LineArrays
from tuner.frontends.lines.line_space import ARGUMENT_TYPES, LineSpace, from_built_in, widened
from tuner.frontends.lines.typed_line import TypedLine
from tuner.frontends.space import Number, Space
from tuner.space.argument_types import TEXT, WHOLE, ArgumentType, checked, dict_of, documented_like
from tuner.space.built_in_geometry import template
from tuner.space.declarations import Launch, Split
from tuner.space.layout import Layout, Shape
from tuner.space.size import MAX_DIMENSION, Size
from tuner.space.space import StartingPoint, Tolerance
from tuner.trial import Config

_DIMS = {
    1: {"width": 2**24},
    2: {"height": 4096, "width": 4096},
    3: {"depth": 256, "height": 256, "width": 256},
}
_STEPS = ArgumentType("a whole number from 1 up", lambda x: WHOLE.fits(x) and x >= 1)


def _arrange(
    line: Line, *layouts: Layout, steps: int | None = None
) -> tuple[dict[str, int], Sequence[Layout], Shape]:
    shape = layouts[0].shape
    for name, layout in zip(line.inputs, layouts, strict=True):
        if len(layout.shape) != line.rank:
            raise RequestError(
                f"{name} has the shape {layout.shape}, and the line has {line.rank} offsets in a "
                "bracket. Give one offset for each axis, as in u[-1,0,0] for a colour image."
            )
        if layout.shape != shape:
            raise RequestError(f"{name} has the shape {layout.shape}, and must have {shape}.")
    dims = dict(zip(_DIMS[line.rank], shape, strict=True))
    if steps is not None:
        _STEPS.require("steps", steps)
        dims["steps"] = steps
    return dims, layouts, shape


def _pairs(line: Line, swap: Mapping[str, str] | None) -> list[tuple[str, str]]:
    """Each input with the output that takes its place in the next step."""
    read = [name for name in line.inputs if name not in line.outputs]
    if swap is None:
        # An array of coefficients has no offsets, so it comes after the field itself.
        read.sort(key=lambda name: not any(x.array == name and any(x.offset) for x in line.taps))
        return [*zip(read, line.fresh_outputs, strict=False)]
    _require_arrays(swap.keys(), read, "input")
    _require_arrays(swap.values(), line.fresh_outputs, "output")
    return [*swap.items()]


def _require_arrays(names: Iterable[str], known: Sequence[str], role: str) -> None:
    if unknown := [name for name in names if name not in known]:
        hint = suggestion(unknown[0], known)
        raise RequestError(f"swap names {unknown[0]!r}, which is no {role}. {hint}")


def _tile_bytes(
    vec: int, group_x: int, group_y: int, tile_y: int, local_tile: str, line: TypedLine
) -> int:
    offsets = [(0, 0, 0), *((0, 0, *tap.offset)[-3:] for tap in line.taps)]
    layers, tall, wide = (max(axis) - min(axis) for axis in zip(*offsets, strict=True))
    staged = {tap.array for tap in line.taps if any(tap.offset)}
    count = (layers + 1) * (group_y * tile_y + tall) * (group_x * vec + wide)
    if local_tile == "none":
        return 0
    return sum(count * line.array_dtype(name).itemsize + 16 for name in staged)


def _wants_a_window(line: TypedLine) -> bool:
    """A window needs no separate path at the side edges, but loads each side value alone."""
    return bool(0 < line.reach(-1) <= 4)


def _default_config(device: Any, line: TypedLine) -> dict[str, Any]:
    taps = len(line.taps)
    shared = {"tile_y": 1 if line.rank == 1 or taps > 32 else 4, "window": _wants_a_window(line)}
    if device.kind == "cpu":
        return {**shared, "vec": 16 if taps <= 128 else 4, "group_x": 64, "group_y": 1}
    if line.rank == 1:
        return {**shared, "vec": 4, "group_x": 256, "group_y": 1}
    return {**shared, "vec": 4, "group_x": 32, "group_y": 4}


def _start(line: TypedLine, size: Size) -> StartingPoint:
    *rows, width = (size.dims[name] for name in _DIMS[line.rank])
    dims = {"height": min(math.prod(rows), MAX_DIMENSION), "width": width}

    def vectors(config: Config) -> Config:
        return {"vec": widened(config["vec"], line), "window": _wants_a_window(line)}

    def from_add(config: Config) -> Config:
        group = {"group_x": min(max(int(config["group"]), 64), 256), "group_y": 1}
        return {**config, **group, **vectors(config)}

    def from_convolution(config: Config) -> Config:
        # A stencil has few taps for each load, so a local tile would not pay as it may there.
        return {**config, **vectors(config), "local_tile": "none"}

    if not rows:
        return from_built_in("add", dims, line, from_add)
    dims["filter"] = min(2 * max(line.reach(-1), line.reach(-2), 1) + 1, 31)
    return from_built_in("convolution", dims, line, from_convolution)


@documented_like(elementwise)
@checked(
    **ARGUMENT_TYPES,
    steps=_STEPS,
    swap=dict_of("a dict from an input to an output", TEXT),
)
def stencil(
    line: str,
    *,
    border: str = "constant",
    cval: float = 0,
    steps: int = 1,
    swap: Mapping[str, str] | None = None,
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
    """Returns a space that reads neighbours. A call may change `border`, `cval` and `steps`.

    Args:
        line: OpenCL C statements, in which `u[-1,0]` is the element of `u` one row up.
        steps: How often the line runs. Each step reads what the one before wrote.
        swap: The output that takes each input's place in the next step. Default: in order.

    Example:
        space = tuner.stencil("out = (u[-1,0] + u[1,0] + u[0,-1] + u[0,1]) / 4", border="nearest")
        tuner.load(space)(np.ones((30, 40), np.float32), steps=10)
    """
    given = locals()
    arrays = LineArrays(given, has_offsets=True)
    read, dims = arrays.line, _DIMS[arrays.line.rank]
    pairs, borders = _pairs(read, swap), arrays.border.names
    blocks = ["ceil_div(width, group_x * vec)", "ceil_div(height, group_y * tile_y)", "depth"]
    launch = partial(
        Launch,
        "stencil",
        args=[*arrays.arguments(read.arrays), *map(arrays.border_value, read.inputs), *dims],
        global_size=[" * ".join([*blocks[: read.rank], "group_x"]), "group_y"],
        local_size=["group_x", "group_y"],
        local_bytes=arrays.given_the_line(_tile_bytes),
    )
    split = None
    if len(read.fresh_outputs) == len(read.outputs):
        # With "wrap", a chunk's first row would wrap to the chunk's own last row.
        does_not_wrap = f"border != {borders.index('wrap')}"
        split = Split(next(iter(dims)), halo=f"{read.reach(0)} * steps", when=does_not_wrap)
    taps = len(read.taps)
    has_shifts, has_offsets = read.reach(-1) > 0, any(any(tap.offset) for tap in read.taps)

    return LineSpace(
        kind="stencil",
        arrays=arrays,
        given=given,
        names={"first_steps": steps, "pairs": pairs},
        start=_start,
        keywords=lambda values: {"steps": values.get("steps", steps)},
        template=template("stencil"),
        dims=dict(dims),
        optional_dims={"steps": steps},
        size_limits={
            "for several steps, an output must have the type of the input that it replaces, as "
            'with types={"out": "u"}': (
                arrays.given_the_line(
                    lambda steps, line: (
                        steps == 1
                        or all(line.array_dtype(x) == line.array_dtype(y) for x, y in pairs)
                    )
                )
            )
        },
        params={
            "vec": [1, 2, 4, 8, 16],
            "group_x": [1, 4, 8, 16, 32, 64, 128, 256],
            "group_y": [1, 2, 4, 8, 16] if read.rank > 1 else [1],
            "tile_y": [1, 2, 4, 8, 16] if read.rank > 1 else [1],
            "window": [False, True] if has_shifts else [False],
            "local_tile": ["none", "plain"] if has_offsets else ["none"],
            "streaming": [False, True],
        },
        baseline={"group_x": 16, "group_y": 16} if read.rank > 1 else {"group_x": 256},
        default_config=arrays.given_the_line(_default_config),
        constraints=[
            # Without this, several configs would generate the same code.
            lambda window, vec, local_tile: not window or (vec > 1 and local_tile == "none"),
            # A CPU driver keeps a whole group's values on a thread's stack.
            lambda group_x, group_y: group_x * group_y <= 1024,
            # Longer code takes many seconds to compile.
            lambda vec, tile_y: vec * tile_y * taps <= 2048,
        ],
        buffers=[arrays.buffer(each, [*dims]) for each in read.arrays],
        launches=[launch(when="steps == 1"), launch(when="steps > 1", repeat="steps", swap=pairs)],
        arrange=partial(_arrange, read),
        split=split,
    )
