"""A device buffer between two guard bands."""

import numpy as np
import pyopencl as cl

from tuner.space.bounds import comparable
from tuner.space.plan import Array, BufferPlan

# A multiple of every device's sub-buffer alignment.
GUARD_BYTES = 16384


class Guarded:
    def __init__(self, queue: cl.CommandQueue, buffer: BufferPlan, number: int) -> None:
        self._queue, self.buffer = queue, buffer
        self.words = -(-buffer.nbytes // 4) + GUARD_BYTES // 2
        self.whole = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4 * self.words)
        self._pattern = _pattern(buffer, number)
        self._starts = {"before the start": 0, "past the end": GUARD_BYTES + buffer.nbytes}
        self.fill(0)
        for start in self._starts.values():
            cl.enqueue_copy(queue, self.whole, self._pattern, dst_offset=start)
        self.inner = self.whole.get_sub_region(GUARD_BYTES, buffer.nbytes)

    def fill(self, byte: int) -> None:
        cl.enqueue_fill_buffer(
            self._queue, self.whole, np.full(1, byte, np.uint8), GUARD_BYTES, self.buffer.nbytes
        )

    def write(self, array: Array) -> None:
        cl.enqueue_copy(self._queue, self.whole, array, dst_offset=GUARD_BYTES)

    def restore(self, original: cl.Buffer) -> None:
        """Copies the data back from a copy of `whole`. A breach of the bands stays visible."""
        cl.enqueue_copy(
            self._queue,
            self.whole,
            original,
            src_offset=GUARD_BYTES,
            dst_offset=GUARD_BYTES,
            byte_count=self.buffer.nbytes,
        )

    def read(self) -> Array:
        array = np.empty(self.buffer.shape, self.buffer.dtype)
        cl.enqueue_copy(self._queue, array, self.whole, src_offset=GUARD_BYTES)
        return array

    def breach(self) -> str:
        """Which band was written, or nothing."""
        band = np.empty_like(self._pattern)
        for side, start in self._starts.items():
            cl.enqueue_copy(self._queue, band, self.whole, src_offset=start)
            if not np.array_equal(band, self._pattern):
                return f"The kernel wrote {side} of {self.buffer.name}."
        return ""


def _pattern(buffer: BufferPlan, number: int) -> Array:
    """Differs from buffer to buffer, so that copying one band into another shows."""
    dtype = comparable(buffer.dtype)
    if dtype.kind != "f":
        return np.full(GUARD_BYTES, (0xA5 + 7 * number) % 256, np.uint8)
    # A signalling NaN: it spoils a result that reads it, and any arithmetic changes its bits.
    infinity = np.full(GUARD_BYTES // dtype.itemsize, np.inf, dtype).view(f"u{dtype.itemsize}")
    return np.asarray(infinity + (1 + number % 255)).view(np.uint8)
