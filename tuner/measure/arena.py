"""Arrays that the searching process writes once and every worker maps."""

import math
import mmap
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.space.plan import Array


@dataclass(frozen=True)
class SharedArray:
    descriptor: int
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def open(self, writable: bool = False) -> Array:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        mapping = mmap.mmap(self.descriptor, self.nbytes, access=access, offset=self.offset)
        return np.frombuffer(mapping, self.dtype).reshape(self.shape)


class Arena:
    """A file with no name, so that nothing is left behind however the search ends."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            # A file on disk would be written back in the middle of the timings.
            self.descriptor = os.memfd_create("cltune")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        self._end = 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> SharedArray:
        shared = SharedArray(self.descriptor, self._end, shape, dtype)
        self._end += -(-shared.nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        os.ftruncate(self.descriptor, self._end)
        return shared

    def close(self) -> None:
        os.close(self.descriptor)
