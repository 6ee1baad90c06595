"""The driver's copies between a device buffer and a host array, which may be a crop."""

from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from tuner import host
from tuner.opencl.direct import is_locked
from tuner.space.plan import Array

# A driver pays for each row of a rectangle, so shorter ones are gathered on the host.
_LEAST_ROW_BYTES = 256
# What `enqueue_copy` ends in. Telling its many cases apart costs microseconds in each call.
_write: Callable[..., cl.Event] = cl._enqueue_write_buffer  # type: ignore[attr-defined]
_read: Callable[..., cl.Event] = cl._enqueue_read_buffer  # type: ignore[attr-defined]


def can_move(array: Array) -> bool:
    """Whether `send` and `fetch` take the array."""
    if array.flags.c_contiguous:
        return True
    rows = host.as_rows(array)
    return rows is not None and rows.row_bytes >= _LEAST_ROW_BYTES


def is_moved_alone(array: Array) -> bool:
    """Whether a GPU's copy engines can move the array while the host goes on."""
    return is_locked(array) and can_move(array)


def send(queue: cl.CommandQueue, buffer: Any, array: Array, skip: int = 0) -> cl.Event:
    """Leaves out the buffer's first `skip` rows, and does not wait.

    Keep the event. Dropping it would wait, and hold the interpreter's lock meanwhile.
    """
    offset = skip and skip * array[0].nbytes
    if array.flags.c_contiguous:
        return _write(queue, buffer, array, offset, None, False)
    span, rectangle = _as_rectangle(array, offset)
    return cl.enqueue_copy(queue, buffer, span, is_blocking=False, **rectangle)


def fetch(
    queue: cl.CommandQueue,
    buffer: Any,
    array: Array,
    skip: int = 0,
    after: Sequence[cl.Event] | None = None,
) -> cl.Event:
    """Leaves out the buffer's first `skip` rows. It waits, unless the array is page-locked."""
    offset = skip and skip * array[0].nbytes
    waits = not is_locked(array)
    if array.flags.c_contiguous:
        return _read(queue, buffer, array, offset, after, waits)
    span, rectangle = _as_rectangle(array, offset)
    return cl.enqueue_copy(queue, span, buffer, wait_for=after, is_blocking=waits, **rectangle)


def _as_rectangle(array: Array, offset: int) -> tuple[Array, dict[str, Any]]:
    """The arguments of a copy between a crop and a dense buffer, from its byte `offset` on."""
    rows = host.as_rows(array)
    assert rows
    return rows.span, {
        "buffer_origin": divmod(offset, rows.row_bytes)[::-1],
        "host_origin": (0, 0),
        "region": (rows.row_bytes, rows.height),
        "buffer_pitches": (rows.row_bytes,),
        "host_pitches": (rows.pitch_bytes,),
    }
