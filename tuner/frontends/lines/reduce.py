"""`reduce`: a space that takes the sum of an expression, an extreme, or the position of one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.frontends.lines.elementwise import elementwise
from tuner.frontends.lines.line_arrays import LineArrays
from tuner.frontends.lines.line_space import ARGUMENT_TYPES, LineSpace, from_built_in
from tuner.frontends.lines.reduce_shapes import SHORT, arrange, arrange_by_index
from tuner.frontends.lines.typed_line import POSITIONS, TypedLine
from tuner.frontends.space import Number, Space
from tuner.space.argument_types import WHOLE as WHOLE_NUMBER
from tuner.space.argument_types import checked, documented_like, list_of, one_of
from tuner.space.built_in_geometry import (
    IMAGE,
    PADDING,
    adding_grid,
    adding_group,
    element_count,
    grid_size,
    group_count,
    outputs_of_a_group,
    span_of_a_part,
    steps,
    template,
)
from tuner.space.declarations import Buffer, Launch, Split
from tuner.space.size import Size
from tuner.space.space import StartingPoint, Tolerance

# The default of the dimension `axis`, which sums everything.
WHOLE = -1


@documented_like(elementwise)
@checked(
    **ARGUMENT_TYPES,
    op=one_of("sum", "min", "max", *POSITIONS),
    axis=WHOLE_NUMBER | list_of("a tuple of them", WHOLE_NUMBER),
)
def reduce(
    line: str,
    op: str = "sum",
    *,
    axis: int | Sequence[int] | None = None,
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
    """Returns a space that reduces an OpenCL C expression. A call takes `axis` and `keepdims`.

    Args:
        line: The expression. Statements that declare variables may come before it.
        op: `"sum"`, `"min"`, `"max"`, `"argmin"` or `"argmax"`.
        index: Names a term's coordinates, as in `"y,x"`. A call then takes `shape`.
        axis: The default of a call's `axis`, as in NumPy. `None` reduces all axes.

    Example:
        x = np.ones((30, 40), np.float32)
        tuner.load(tuner.reduce("x * y", op="sum"))(x, x, axis=0)
    """
    given = locals()
    arrays = LineArrays(given, op=op)
    read = arrays.line
    if len(read.outputs) > 1 or read.outputs != tuple(read.fresh_outputs):
        raise RequestError(
            f"The line assigns to {' and '.join(read.outputs)}, and a reduction has one result "
            f"and changes no input. Declare a variable, as in: float d = x - y; d * d"
            f"\n    {read.summary}"
        )
    (result,) = read.outputs
    computed_dtype = arrays.given_the_line(lambda line: line.total_dtype)
    scratch = [
        Buffer("parts", "scratch", _parts, dtype=computed_dtype),
        Buffer("board", "scratch", _board_words, dtype=np.uint32, zeroed=True),
    ]
    # As in the built-in `reduction`, a float array that is reduced to its own type needs none.
    stated = (types or {}).get(result)
    is_bare = read.is_a_bare_array and isinstance(stated, str) and stated in read.inputs
    may_convert = op in POSITIONS or not (is_bare and {*arrays.dtypes} <= {"float32", "float64"})
    totals = arrays.given_the_line(lambda line: "cltune_totals" if _converts(line) else result)
    launches = [*_whole_launches(arrays, totals), *_axis_launches(arrays, totals)]
    launches.append(_short_launch(arrays, totals))
    if may_convert:
        scratch.append(Buffer("cltune_totals", "scratch", _result_count, dtype=computed_dtype))
        launches.append(_conversion(arrays))
    split = None
    if not (op in POSITIONS or index):
        # Chunks would each be converted.
        splits = arrays.given_the_line(lambda axis, line: axis == WHOLE and not _converts(line))
        split = Split("height", combine=op, when=splits)  # type: ignore[arg-type]
    repeats = {}
    if len(read.element_inputs) > 1:
        repeats = {name: f"{name}_repeats" for name in read.element_inputs}
    optional_dims = {"axis": WHOLE, "batch": 1, **dict.fromkeys(repeats.values(), 0)}
    if len(read.given.index) > 2:
        optional_dims["gathered"] = 0
    return LineSpace(
        kind="reduce",
        arrays=arrays,
        given=given,
        names={"op": op, "short": SHORT},
        start=_start,
        keywords=_axis_of_the_buffers,
        template=template("reduce"),
        dims={"height": 4096, "width": 4096},
        optional_dims=optional_dims,
        size_limits=_size_limits(arrays, repeats.values()),
        params={
            "vec": [1, 2, 4, 8, 16],
            "group": [1, 16, 64, 128, 256, 512, 1024],
            "groups_per_unit": [1, 2, 4, 8, 16, 32, 128],
            "accumulators": [1, 2, 4, 8],
            "spread": ["contiguous", "group", "grid"],
            "tree": [False, True],
            "second_stage": ["tree", "serial", "last_group"],
            "lanes": [1, 2, 4, 8, 16, 32, 64, 128, 256],
        },
        baseline={"group": 256, "groups_per_unit": 4, "spread": "grid", "tree": True},
        default_config=arrays.given_the_line(_default_config),
        constraints=[
            _suits_the_axis,
            _keeps_a_cpu_busy,
            arrays.given_the_line(_suits_pairs),
            # Without these, several configs would generate the same code.
            lambda spread, group: spread != "group" or group > 1,
            # One work-item has nothing to add up, and a long serial sum would lose accuracy.
            lambda tree, group: group > 1 if tree else group <= 16,
        ],
        buffers=[
            *(arrays.buffer(each, IMAGE, _input_shape(repeats.get(each))) for each in read.inputs),
            *scratch,
            arrays.buffer(
                result, (), "(height,) if axis else (batch, width) if batch > 1 else (width,)"
            ),
        ],
        launches=launches,
        any_shape=True,
        arrange=partial(arrange if index is None else arrange_by_index, read, axis=axis),
        split=split,
    )


def _input_shape(repeats: str | None) -> str:
    stacked = "(batch, height, width) if batch > 1 else (height, width)"
    return f"(width,) if {repeats} else {stacked}" if repeats else stacked


def _size_limits(arrays: LineArrays, repeats: Iterable[str]) -> dict[str, Any]:
    op, (result,) = arrays.line.given.op, arrays.line.outputs
    limits: dict[str, Any] = {
        "axis must be 0 or 1": lambda axis: axis <= 1,
        "a batch needs axis=0": lambda axis, batch: batch == 1 or axis == 0,
    }
    for name in repeats:
        message = f"{name} must be 1, and needs axis=1 and a width of up to {SHORT}"
        limits[message] = f"{name} == 0 or ({name} == 1 and axis == 1 and width <= {SHORT})"
    if op == "sum":
        limits["a sum cannot be a bool"] = arrays.given_the_line(
            lambda line: line.array_dtype(result).kind != "b"
        )
    if op in POSITIONS:
        limits["a position needs an integer of 32 or 64 bits"] = arrays.given_the_line(
            lambda line: line.array_dtype(result).name in ("int32", "uint32", "int64", "uint64")
        )
        limits[f"{op} takes under 2^31 terms. Split the array"] = lambda height, width, batch: (
            height * width * batch < 2**31
        )
    return limits


# Configs


def _is_short(axis: int, width: int) -> bool:
    return axis == 1 and width <= SHORT


def _keeps_a_cpu_busy(
    axis: int, height: int, width: int, group: int, lanes: int, device: Any
) -> bool:
    """A CPU runs idle work-items one after another, so a group must not dwarf what it reduces."""
    if axis == WHOLE or device.kind != "cpu":
        return True
    return lanes <= width and (axis == 1 or group <= lanes * height)


def _most_lanes_of_pairs(axis: int, width: int, line: TypedLine) -> int:
    """Only long rows that are loaded as they lie have vectors of pairs."""
    return 1 if axis == 0 or _is_short(axis, width) or line.given.index else 8


def _suits_pairs(axis: int, width: int, vec: int, second_stage: str, line: TypedLine) -> bool:
    if not line.has_pairs:
        return True
    return vec <= _most_lanes_of_pairs(axis, width, line) and second_stage != "last_group"


def _suits_the_axis(
    axis: int,
    width: int,
    group: int,
    lanes: int,
    accumulators: int,
    spread: str,
    tree: bool,
    second_stage: str,
) -> bool:
    """Along an axis, only `lanes` shapes the kernel. The other three are fixed."""
    if axis == WHOLE:
        return lanes == 1 and (second_stage != "tree" or group > 1)
    if _is_short(axis, width) and (lanes > 1 or accumulators > 1):
        return False
    return lanes <= group and (spread, tree, second_stage) == ("grid", group > 1, "serial")


def _default_config(
    height: int, width: int, axis: int, batch: int, device: Any, line: TypedLine
) -> dict[str, Any]:
    is_cpu, piece = device.kind == "cpu", min(16 // line.itemsize, 4)
    config: dict[str, Any]
    if axis != WHOLE:
        along = _default_along_an_axis(height, width, axis, batch, piece, device)
        config = {"second_stage": "serial", "tree": along.get("group") != 1, **along}
    else:
        config = {"vec": 4, "accumulators": 4, "second_stage": "last_group"}
        if is_cpu:
            config |= {"vec": 16, "group": 1, "tree": False, "spread": "contiguous"}
    if line.has_pairs:
        config["vec"] = min(config["vec"], _most_lanes_of_pairs(axis, width, line))
        config["second_stage"] = "serial" if is_cpu or axis != WHOLE else "tree"
    return config


def _default_along_an_axis(
    height: int, width: int, axis: int, batch: int, piece: int, device: Any
) -> dict[str, int]:
    """`piece` is the number of elements in 16 bytes."""
    units = device.compute_units
    if _is_short(axis, width):
        if device.kind == "cpu":
            return {"vec": 16 if width <= 4 else 8, "group": 1, "groups_per_unit": 8}
        return {"vec": piece if width <= 4 else 1, "groups_per_unit": 32}
    if device.kind == "cpu":
        vec = _by_width(width, {16: 16, 8: 8, 2: 4})
        sums = _by_width(width, {512: 8, 64: 4})
        config = {"vec": vec, "accumulators": sums, "group": 1, "groups_per_unit": 32}
        # Starting a group costs as much as adding several hundred terms.
        if axis and width < 512:
            config["group"] = 64
        elif not axis and height <= SHORT and width >= 4096:
            config |= {"group": 64, "lanes": 64, "accumulators": 1}
        return config
    if axis:
        lanes = _by_width(width, {129: 32, 17: 4})
        if width >= 2048 and height < 16 * units:
            lanes = 256
        return {"vec": piece if width % 4 == 0 else 1, "lanes": lanes, "accumulators": 4}
    vec = piece if width >= 8 else 1
    if height <= SHORT and width >= 1024:
        return {"vec": vec, "lanes": 256}
    if batch * width > 64 * units:
        return {"vec": vec, "lanes": 8 if width >= 32 else 4}
    # Large groups on narrow strips need no second launch, unless the columns are long and few.
    return {
        "vec": vec,
        "lanes": 4 if width <= 2048 else 8,
        "group": 1024 if device.max_group_size >= 1024 else 256,
        "groups_per_unit": 1,
        "accumulators": 2 if width > 32 * units and device.local_memory > 2**15 else 1,
    }


def _by_width(width: int, values: Mapping[int, int]) -> int:
    """`values` has the least width for each value, the widest first. Below them all, it is 1."""
    for least, value in values.items():
        if width >= least:
            return value
    return 1


def _start(line: TypedLine, size: Size) -> StartingPoint:
    dims = {name: size.values[name] for name in (*IMAGE, "axis", "batch") if name in size.dims}
    return from_built_in("reduction", dims, line, dict)


def _axis_of_the_buffers(dims: Mapping[str, Any]) -> dict[str, Any]:
    return {"axis": dims["axis"] - 2 if "axis" in dims else None}


def _parts(**values: Any) -> int:
    if values["axis"] != WHOLE:
        return axis_scratch(values)
    return group_count(*(values[x] for x in ("groups_per_unit", "group", "vec", *IMAGE, "device")))


# Reducing all axes


def _whole_launches(arrays: LineArrays, totals: Any) -> list[Launch]:
    local_bytes = arrays.given_the_line(lambda group, line: (group + 4) * line.total_dtype.itemsize)
    first = Launch(
        "sum_array",
        when=lambda axis: axis == WHOLE,
        args=[
            *arrays.arguments(arrays.line.inputs),
            lambda second_stage: "board" if second_stage == "last_group" else "parts",
            totals,
            element_count,
        ],
        global_size=grid_size,
        local_size=lambda group: group,
        local_bytes=local_bytes,
    )
    second = Launch(
        "sum_parts",
        args=["parts", totals, _part_count],
        when=lambda axis, second_stage: axis == WHOLE and second_stage != "last_group",
        global_size=_second_group,
        local_size=_second_group,
        local_bytes=local_bytes,
    )
    return [first, second]


def _part_count(
    groups_per_unit: int, group: int, vec: int, height: int, width: int, device: Any
) -> np.int64:
    return np.int64(group_count(groups_per_unit, group, vec, height, width, device))


def _board_words(groups_per_unit: int, device: Any) -> int:
    """One word counts the finished groups. Two more for each group hold its partial result."""
    return int(1 + 2 * groups_per_unit * device.compute_units)


def _second_group(second_stage: str, group: int) -> int:
    return group if second_stage == "tree" else 1


# Reducing along an axis


def _is_along_an_axis(axis: int, width: int) -> bool:
    return axis != WHOLE and not _is_short(axis, width)


def sum_count(height: int, width: int, axis: int, batch: int) -> int:
    return height if axis else batch * width


def axis_groups(values: dict[str, Any]) -> int:
    """The groups that cover the sums, without a split."""
    if values["axis"]:
        return steps(values["height"], max(values["group"] // values["lanes"], 1))
    strip = values["lanes"] * values["vec"] * values["accumulators"]
    return int(values["batch"] * steps(values["width"], strip))


def span(values: dict[str, Any]) -> int:
    along_a_row = values["lanes"] * values["vec"] * values["accumulators"]
    least = 16 * (along_a_row if values["axis"] else max(values["group"] // values["lanes"], 1))
    terms = values["width" if values["axis"] else "height"]
    return span_of_a_part(
        terms, axis_groups(values), values["groups_per_unit"], least, values["device"]
    )


def axis_parts(values: dict[str, Any]) -> int:
    return steps(values["width" if values["axis"] else "height"], span(values))


def is_split(**values: Any) -> bool:
    return bool(_is_along_an_axis(values["axis"], values["width"]) and axis_parts(values) > 1)


def axis_scratch(values: dict[str, Any]) -> int:
    sums = sum_count(*(values[name] for name in (*IMAGE, "axis", "batch")))
    return axis_parts(values) * sums + PADDING if axis_parts(values) > 1 else 1


def _axis_launches(arrays: LineArrays, totals: Any) -> list[Launch]:
    """`totals` is the argument for the buffer that gets the results."""

    def local_bytes(
        axis: int, group: int, lanes: int, vec: int, accumulators: int, line: Any
    ) -> int:
        sums = 1 if axis else vec * accumulators * (group > lanes)
        return int(group * line.total_dtype.itemsize * sums + 16)

    first = Launch(
        "sum_axis",
        when=_is_along_an_axis,
        args=[
            *arrays.arguments(arrays.line.inputs),
            totals,
            "parts",
            *IMAGE,
            "batch",
            lambda **values: np.int32(span(values)),
        ],
        global_size=lambda **values: axis_groups(values) * axis_parts(values) * values["group"],
        local_size=lambda group: group,
        local_bytes=arrays.given_the_line(local_bytes),
    )
    second = Launch(
        "add_parts",
        when=is_split,
        args=[
            "parts",
            totals,
            lambda height, width, axis, batch: np.int64(sum_count(height, width, axis, batch)),
            lambda **values: np.int32(axis_parts(values)),
            lambda height, width, axis, batch, device: np.int32(
                outputs_of_a_group(sum_count(height, width, axis, batch), device)
            ),
        ],
        global_size=lambda height, width, axis, batch, device: adding_grid(
            sum_count(height, width, axis, batch), device
        ),
        local_size=adding_group,
    )
    return [first, second]


def _short_launch(arrays: LineArrays, totals: Any) -> Launch:
    return Launch(
        "sum_short_rows",
        when=_is_short,
        args=[*arrays.arguments(arrays.line.inputs), totals, "height"],
        global_size=lambda groups_per_unit, group, vec, height, device: grid_size(
            groups_per_unit, group, vec, height, 1, device
        ),
        local_size=lambda group: group,
    )


# Converting the result


def _conversion(arrays: LineArrays) -> Launch:
    """The last launch, if the result has another type than it is computed in."""
    args = [
        "cltune_totals",
        arrays.line.outputs[0],
        lambda height, width, axis, batch: np.int64(_result_count(height, width, axis, batch)),
    ]
    if arrays.line.given.op in POSITIONS:
        args += [lambda axis, width: np.int64(width if axis == 0 else 1), _term_count]
    return Launch(
        "convert_result",
        when=arrays.given_the_line(_converts),
        args=args,
        global_size=_result_count,
    )


def _term_count(height: int, width: int, axis: int) -> np.int64:
    """Of one result."""
    return np.int64(height * width if axis == WHOLE else width if axis else height)


def _converts(line: TypedLine) -> bool:
    return line.converts_to is not None


def _result_count(height: int, width: int, axis: int, batch: int) -> int:
    return 1 if axis == WHOLE else sum_count(height, width, axis, batch)
