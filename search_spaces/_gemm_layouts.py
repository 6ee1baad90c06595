"""How the operands of `a @ b` lie in memory: vectors, stacks and transposed views."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner
from tuner.space.built_in_geometry import steps

OPTIONAL_DIMS = {"batch": 1, "a_transposed": 0, "b_transposed": 0, "a_repeats": 1, "b_repeats": 1}
_MOST_ROWS = 2**30


def shape_of_a(m: int, k: int, batch: int, a_transposed: int, a_repeats: int) -> tuple[int, ...]:
    return _stacked(steps(batch, a_repeats), (k, m) if a_transposed else (m, k))


def shape_of_b(n: int, k: int, batch: int, b_transposed: int, b_repeats: int) -> tuple[int, ...]:
    return _stacked(steps(batch, b_repeats), (n, k) if b_transposed else (k, n))


def shape_of_out(m: int, n: int, batch: int) -> tuple[int, ...]:
    return _stacked(batch, (m, n))


def _stacked(count: int, shape: tuple[int, int]) -> tuple[int, ...]:
    return (count, *shape) if count > 1 else shape


def operands(a: NDArray[Any], b: NDArray[Any], **dims: int) -> list[NDArray[Any]]:
    """Turns the buffers into operands for `numpy.matmul`."""
    batch, result = dims.get("batch", 1), []
    for name, stored in (("a", a), ("b", b)):
        array = stored.swapaxes(-1, -2) if dims.get(f"{name}_transposed") else stored
        repeats = array.ndim == 3 and len(array) < batch
        result.append(array[np.arange(batch) % len(array)] if repeats else array)
    return result


def arrange(a: Any, b: Any) -> tuple[dict[str, int], list[Any], tuple[int, ...]] | None:
    """Finds the size of `a @ b`, and views of both that need no copy if there are such."""
    if not (a.shape and b.shape):
        raise tuner.RequestError("gemm takes no scalars. Give arrays of one axis or more.")
    inner = b.shape[-2:][0]
    if a.shape[-1] != inner:
        if len(a.shape) == len(b.shape) == 2:
            return None
        raise tuner.RequestError(
            f"a has the shape {a.shape}, and b {b.shape}. For a @ b, a's last axis must have "
            f"{inner} elements."
        )
    try:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise tuner.RequestError(
            f"The stacks {a.shape[:-2]} of a and {b.shape[:-2]} of b cannot be broadcast. "
            "Give each axis the same length in both, or 1 in one of them."
        ) from None
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    m, n, batch = math.prod(rows), math.prod(columns), math.prod(stack)
    if not batch * m * n * inner:
        return {"m": m, "n": n, "k": inner, "batch": batch}, [a, b], (*stack, *rows, *columns)
    b = b if columns else _turned(b.broadcast_to((1, inner)))
    a, b = _distinct(a, stack, (m, inner)), _distinct(b, stack, (inner, n))
    # With a vector, the transposed product has the same memory, and needs no transposed operand.
    if (n == 1 and _is_transposed(a)) or (m == 1 and _is_transposed(b)):
        a, b, m, n = _turned(b), _turned(a), n, m
    counts = [math.prod(x.shape[:-2]) for x in (a, b)]
    # A stack times one matrix is one tall product.
    if counts == [batch, 1] and not _is_transposed(a) and m * batch <= _MOST_ROWS:
        m, batch, counts = m * batch, 1, [1, 1]
    dims = {"m": m, "n": n, "k": inner, "batch": batch}
    for name, operand, count in zip("ab", (a, b), counts, strict=True):
        dims[f"{name}_transposed"] = int(_is_transposed(operand))
        dims[f"{name}_repeats"] = batch // count
    views = [_turned(x) if _is_transposed(x) else x for x in (a, b)]
    return dims, views, (*stack, *rows, *columns)


def _distinct(operand: Any, stack: tuple[int, ...], matrix: tuple[int, int]) -> Any:
    """Broadcasts the operand, and leaves out the leading axes along which it only repeats."""
    whole = operand.broadcast_to((*stack, *matrix))
    first = next((axis for axis in range(len(stack)) if whole.strides[axis]), len(stack))
    return whole.transpose(range(first, len(stack) + 2))


def _turned(operand: Any) -> Any:
    return operand.transpose([*range(len(operand.shape) - 2), -1, -2])


def _is_transposed(operand: Any) -> bool:
    return bool(min(operand.shape[-2:]) > 1 and abs(operand.strides[-2]) < abs(operand.strides[-1]))
