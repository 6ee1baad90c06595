"""Makes a space of one kernel and the arrays that a user already has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.space import catalog
from tuner.space.argument_types import SOURCE, checked, documented_like
from tuner.space.declarations import Buffer, ExpressionLike, Extent, In, InOut, Launch, Out
from tuner.space.plan import Arrays, Role, digest
from tuner.space.space import Space, Tolerance
from tuner.trial import Value

_ROLES: dict[type, Role] = {In: "in", Out: "out", InOut: "inout"}


@documented_like(Space)
@checked(template=SOURCE)
def define(
    *,
    kernel: str,
    args: Sequence[Any],
    params: Mapping[str, Iterable[Any]],
    global_size: Extent,
    local_size: Extent | None = None,
    source: str | Path | None = None,
    template: str | Path | None = None,
    name: str | None = None,
    constraints: Sequence[ExpressionLike] = (),
    constants: Mapping[str, Value] | None = None,
    local_bytes: int | ExpressionLike = 0,
    baseline: Mapping[str, Value] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | Callable[..., Any] | None = None,
    flops: float | ExpressionLike | None = None,
    options: str | Sequence[str] = (),
    include_dirs: Sequence[str | Path] = (),
    alignment: int | None = None,
) -> Space:
    """Makes a `Space` from one kernel and the arrays that you already have. Its size is fixed.

    Args:
        kernel: The name of the kernel function.
        args: The kernel's arguments in order: `In`, `Out`, `InOut`, `Local` and NumPy scalars.
        global_size: The grid: 1 to 3 numbers, or an expression. It is rounded up to whole groups.
        local_size: The work-group's shape, in the same form. By default, the driver chooses.
        name: The name under which results are stored. The default is the kernel's.
        local_bytes: The size of the kernel's own `__local` arrays. Oversized configs are skipped.

    Example:
        y = np.empty(1000, np.float32)
        space = tuner.define(
            source="kernel void ones(global float *y) { y[get_global_id(0)] = 1; }",
            kernel="ones", args=[tuner.Out(y)], params={"WG": [10, 50]},
            constants={"n": y.size}, global_size="n", local_size="WG",
        )
    """
    buffers, launch_args = [], []
    dims: dict[str, int] = {}
    examples: Arrays = {}
    for position, given in enumerate(args):
        if not isinstance(given, In | Out | InOut):
            launch_args.append(given)
            continue
        label, array = f"arg{position}", np.asarray(given.array)
        if not array.size:
            raise RequestError(f"Argument {position} must wrap a NumPy array that holds numbers.")
        axes = [f"{label}_dim{axis}" for axis in range(array.ndim)]
        dims.update(zip(axes, array.shape, strict=True))
        buffers.append(Buffer(label, _ROLES[type(given)], axes, dtype=array.dtype))
        launch_args.append(label)
        if not isinstance(given, Out):
            examples[label] = array

    dtypes = [given.array.dtype for given in args if isinstance(given, In | Out | InOut)]
    launch = Launch(
        kernel,
        args=launch_args,
        global_size=global_size,
        local_size=local_size,
        local_bytes=local_bytes,
    )
    space = Space(
        name or kernel,
        source=source,
        template=template,
        params=params,
        dims=dims,
        dtypes=[next((dtype for dtype in dtypes if dtype.kind in "iufc"), np.dtype("uint8"))],
        buffers=buffers,
        launches=[launch],
        constraints=constraints,
        constants=constants,
        size_limits={
            "its arrays fixed its size. Define and tune it again with arrays of the new size": (
                lambda **size: all(size[axis] == length for axis, length in dims.items())
            )
        },
        baseline=baseline,
        reference=reference,
        rtol=rtol,
        atol=atol,
        flops=flops,
        options=options,
        include_dirs=include_dirs,
        alignment=alignment,
    )
    # Integer scalars are usually sizes, so a different value makes a different search.
    counts = [int(given) for given in args if isinstance(given, np.integer)]
    space.fingerprint = digest(space.fingerprint, counts, [dtype.str for dtype in dtypes])
    space.examples = examples
    catalog.remember(space)
    return space
