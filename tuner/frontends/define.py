"""Makes a space of one kernel and the arrays that a user already has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from tuner.errors import RequestError
from tuner.frontends import registry
from tuner.frontends.space import ARGUMENT_TYPES, Space, dims_of, fixed_size
from tuner.space.argument_types import (
    ANYTHING,
    ARRAY,
    ArgumentType,
    as_array,
    checked,
    documented_like,
    list_of,
    optional,
)
from tuner.space.array_protocols import is_array
from tuner.space.declarations import (
    REPEAT,
    Buffer,
    ExpressionLike,
    Extent,
    Image,
    In,
    InOut,
    Launch,
    Out,
)
from tuner.space.dtypes import comparable
from tuner.space.geometry import has_channel_axis
from tuner.space.plan import Arrays, Role, digest
from tuner.space.reference import Answer
from tuner.space.scalars import Scalar
from tuner.space.size import default_dims
from tuner.space.space import Tolerance
from tuner.trial import Value

Reference = Callable[..., Any] | Space | ArrayLike | Sequence[ArrayLike | None]
Swap = Sequence[int | str] | Sequence[Sequence[int | str]]

_Wrapper = In | Out | InOut
_ROLES: dict[type, Role] = {In: "in", Out: "out", InOut: "inout"}
_ACCESS: dict[type, Literal["read", "write", "read_write"]] = {
    In: "read",
    Out: "write",
    InOut: "read_write",
}
# A larger integer argument that equals a dimension is hardly a coincidence.
_MOST_BY_COINCIDENCE = 16
_ARRAY = ARRAY.called("the expected output")
DEFINE_TYPES: dict[str, ArgumentType] = {
    **ARGUMENT_TYPES,
    "reference": ARGUMENT_TYPES["reference"]
    | _ARRAY
    | list_of("a list of those", optional(_ARRAY)),
    "repeat": REPEAT,
    "swap": list_of("two positions in args or two names, as in (0, 1)", ANYTHING),
}


@documented_like(Launch, Space)
@checked(**DEFINE_TYPES)
def define(
    *,
    kernel: str,
    args: Sequence[Any],
    params: Mapping[str, Iterable[Any]] | None = None,
    rewrite: bool | Sequence[str] | None = None,
    global_size: Extent,
    local_size: Extent | None = None,
    source: str | Path | None = None,
    template: str | Path | None = None,
    name: str | None = None,
    dims: Mapping[str, int] | None = None,
    scalars: Sequence[Scalar] = (),
    repeat: int | Scalar | ExpressionLike | None = None,
    swap: Swap = (),
    constraints: Sequence[ExpressionLike] = (),
    constants: Mapping[str, Value] | None = None,
    local_bytes: int | ExpressionLike = 0,
    baseline: Mapping[str, Value] | None = None,
    fill: Callable[..., Any] | None = None,
    reference: Reference | None = None,
    verify: Callable[..., Any] | None = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | Callable[..., Any] | None = None,
    mismatches: float = 0,
    flops: float | ExpressionLike | None = None,
    options: str | Sequence[str] = (),
    include_dirs: Sequence[str | Path] = (),
    alignment: int | None = None,
) -> Space:
    """Makes a `Space` from one kernel and the arrays that you already have.

    Its size is that of the arrays. If you name its dimensions, it takes any size.

    Args:
        args: The kernel's arguments in order: `In`, `Out`, `InOut`, and all that `Launch` takes.
        name: The name under which results are stored. The default is the kernel's.
        dims: Dimensions, such as `{"n": 1000}`. An axis of that length gets that dimension.
        repeat: How often it runs: a number, a `Scalar`, or an expression such as `"steps"`.
        swap: The array that it reads and the one that it writes, by name or by place in `args`.
        reference: A function of the inputs, another kernel's `Space`, or the expected outputs.

    Example:
        y = np.empty(1000, np.float32)
        space = tuner.define(
            source="kernel void ones(global float *y) { y[get_global_id(0)] = 1; }",
            kernel="ones", args=[tuner.Out(y)], params={"WG": [10, 50]},
            constants={"n": y.size}, global_size="n", local_size="WG",
        )
    """
    declared = _Arguments(args, dims or {}, constants or {})
    launch = Launch(
        kernel,
        args=declared.args,
        global_size=global_size,
        local_size=local_size,
        local_bytes=local_bytes,
        repeat=repeat,
        swap=declared.named(swap),
    )
    dtypes = [array.dtype for array in declared.arrays.values()]
    numbers = [*dtypes, *map(comparable, dtypes if declared.any_size else ())]
    space = Space(
        name or kernel,
        source=source,
        template=template,
        params=params,
        rewrite=rewrite,
        dims=declared.dims,
        dtypes=[next((dtype for dtype in numbers if dtype.kind in "iufc"), np.dtype("uint8"))],
        buffers=declared.buffers,
        launches=[launch],
        scalars=scalars,
        constraints=constraints,
        constants=constants,
        size_limits=None if declared.any_size else fixed_size(declared.dims),
        baseline=baseline,
        fill=fill,
        reference=_as_reference(reference),
        verify=verify,
        rtol=rtol,
        atol=atol,
        mismatches=mismatches,
        flops=flops,
        options=options,
        include_dirs=include_dirs,
        alignment=alignment,
        any_size=declared.any_size,
    )
    # Integer scalars are usually sizes, so a different value makes a different search.
    counts = [int(given) for given in args if isinstance(given, np.integer)]
    space.fingerprint = digest(space.fingerprint, counts, [dtype.str for dtype in dtypes])
    space.use_test_data(declared.arrays)
    registry.remember(space)
    return space


def _as_reference(given: Any) -> Callable[..., Any] | Space | None:
    """Turns expected outputs into an `Answer`. NumPy's arrays stay as they are, for `verify`."""
    if not (is_array(given) or isinstance(given, Sequence)):
        return cast("Callable[..., Any] | Space | None", given)
    outputs = [given] if is_array(given) else list(given)
    for at, output in enumerate(outputs):
        if output is not None and not isinstance(output, np.ndarray):
            outputs[at] = as_array("reference", output)
    return Answer(tuple(outputs))


class _Arguments:
    """Sorts `args` into buffers, dimensions and the arguments of a launch."""

    def __init__(
        self, args: Sequence[Any], dims: Mapping[str, int], constants: Mapping[str, Value]
    ) -> None:
        wrapped = [given.name if isinstance(given, Image) else given for given in args]
        arrays = [each for each in wrapped if isinstance(each, _Wrapper)]
        self.any_size = bool(dims) or any(each.shape is not None for each in arrays)
        self.buffers: list[Buffer] = []
        self.arrays: Arrays = {}
        shapes = [(each.shape, each.array.shape) for each in arrays if each.shape is not None]
        self.dims = default_dims(shapes, dims, constants)
        self.args = [self._argument(position, given) for position, given in enumerate(args)]

    def _argument(self, position: int, given: Any) -> Any:
        if isinstance(given, Image) and isinstance(given.name, _Wrapper):
            access = given.access or _ACCESS[type(given.name)]
            channel_axis = has_channel_axis(given, given.name.array.shape)
            name = self._argument(position, given.name)
            return replace(given, name=name, access=access, channel_axis=channel_axis)
        if isinstance(given, _Wrapper):
            given = self._buffer(position, given)
        if isinstance(given, Buffer):
            self.buffers.append(given)
            return given.name
        if self.any_size and isinstance(given, np.integer) and given > _MOST_BY_COINCIDENCE:
            self._refuse_a_length(position, given)
        return given

    def _refuse_a_length(self, position: int, given: np.integer[Any]) -> None:
        if name := next((name for name, length in self.dims.items() if length == given), ""):
            raise RequestError(
                f"Argument {position} would stay {given} when the dimension {name} changes. "
                f'Give "{name}" in its place. If it must stay, give "{given.dtype}({given})".'
            )

    def _buffer(self, position: int, given: _Wrapper) -> Buffer:
        name, array = given.name or f"arg{position}", given.array
        if not array.size:
            raise RequestError(f"Argument {position} must wrap a NumPy array that holds numbers.")
        self.arrays[name], axes = array, given.shape
        if not self.any_size:
            self.dims |= (own := dims_of(name, array.shape))
            axes = list(own)
        elif axes is None:
            axes = [self._axis(name, length) for length in array.shape]
        return Buffer(name, _ROLES[type(given)], axes, dtype=array.dtype)

    def _axis(self, buffer: str, length: int) -> str | int:
        """An axis without a name is the dimension of its length, or else it is fixed."""
        fitting = [name for name, default in self.dims.items() if default == length]
        if len(fitting) > 1:
            raise RequestError(
                f"An axis of {buffer} could be {' or '.join(fitting)}, as all are {length}. "
                "Name its axes with shape=."
            )
        return fitting[0] if fitting else length

    def named(self, swap: Any) -> Any:
        """Replaces each position in `args` by the name of the buffer there."""
        if isinstance(swap, list | tuple):
            return [*map(self.named, swap)]
        if not (isinstance(swap, int) and 0 <= swap < len(self.args)):
            return swap
        argument = self.args[swap]
        return argument.name if isinstance(argument, Image) else argument
