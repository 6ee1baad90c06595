"""What a call's arrays must be like, and which size they make."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.space.size import Size, SizeLike
from tuner.space.space import Space

Shape = tuple[int, ...]
# An array's shape and dtype.
Form = tuple[Shape, np.dtype[Any]]


def size_of(space: Space, forms: Sequence[Form], size: SizeLike) -> Size:
    names = [buffer.name for buffer in space.inputs]
    if len(forms) != len(names):
        listed = ", ".join(names)
        raise RequestError(f"{space.name} takes the arrays ({listed}), and got {len(forms)}.")
    if space.any_shape:
        for name, (shape, _) in zip(names, forms, strict=True):
            if shape != forms[0][0]:
                raise RequestError(f"{name} has the shape {shape}, and must have {forms[0][0]}.")
        forms = [(_folded(shape), dtype) for shape, dtype in forms]
    stand_ins = (np.broadcast_to(np.empty((), dtype), shape) for shape, dtype in forms)
    return space.size(size, arrays=dict(zip(names, stand_ins, strict=True)))


def _folded(shape: Shape) -> Shape:
    """Two axes, as near to a square as a power of two makes them."""
    if len(shape) == 2:
        return shape
    count = math.prod(shape)
    width = math.gcd(count, 1 << (count.bit_length() - 1) // 2) if count else 1
    return count // width, width


def check_dtypes(buffers: Sequence[BufferPlan], dtypes: Mapping[str, np.dtype[Any]]) -> None:
    for buffer in (buffer for buffer in buffers if buffer.name in dtypes):
        if not np.can_cast(dtypes[buffer.name], buffer.dtype, "equiv"):
            raise RequestError(
                f"{buffer.name} is {dtypes[buffer.name]}, and must be {buffer.dtype}. "
                f"Convert it with .astype({str(buffer.dtype)!r})."
            )


def as_planned(buffer: BufferPlan, array: Array) -> Array:
    """A view where that is possible."""
    return array.astype(buffer.dtype, copy=False).reshape(buffer.shape)


def require_writable(buffer: BufferPlan, shape: Shape, array: Any, kind: type) -> None:
    if not (
        isinstance(array, kind)
        and (array.shape, array.dtype) == (shape, buffer.dtype)  # type: ignore[attr-defined]
        and (not isinstance(array, np.ndarray) or _is_writable(array))
    ):
        name = f"out= for {buffer.name}" if buffer.role == "out" else buffer.name
        raise RequestError(
            f"{name} must be a writable {buffer.dtype} {kind.__module__} array "
            f"of the shape {shape}, with no mask."
        )


def _is_writable(array: Array) -> bool:
    flags = array.flags
    if type(array) is np.ndarray and flags.c_contiguous:
        return flags.writeable
    repeats = any(step == 0 and n > 1 for step, n in zip(array.strides, array.shape, strict=True))
    return flags.writeable and not repeats and not np.ma.is_masked(array)


def require_apart(written: Arrays) -> None:
    for (name, array), (other_name, other) in combinations(written.items(), 2):
        if np.shares_memory(array, other):
            raise RequestError(f"{name} and {other_name} share memory, and both are written.")
