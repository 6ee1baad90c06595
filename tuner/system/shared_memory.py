"""Arrays that the searching process writes once and every worker maps.

Nothing is left behind, however the search ends. Workers map them read-only, so that a stray write
of a kernel cannot reach them. `multiprocessing.shared_memory` gives neither guarantee.
"""

import math
import mmap
import os
import secrets
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class SharedArray:
    # The arguments by which `mmap` finds the memory.
    place: dict[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def open(self, writable: bool = False) -> NDArray[Any]:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(**self.place, access=access), self.dtype).reshape(self.shape)


class _NamelessFile:
    """A file that workers inherit, by `descriptors`. macOS would allow only a short name."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            # A file on disk could be flushed in the middle of a timing.
            self._file = os.memfd_create("cltune")
        else:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())
        self.descriptors: tuple[int, ...] = (self._file,)
        self._end = 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> SharedArray:
        start, nbytes = self._end, math.prod(shape) * dtype.itemsize
        self._end += nbytes + -nbytes % mmap.ALLOCATIONGRANULARITY
        os.ftruncate(self._file, self._end)
        return SharedArray({"fileno": self._file, "length": nbytes, "offset": start}, shape, dtype)

    def clear(self) -> None:
        """Frees all arrays. Nobody may touch them again."""
        self._end = 0
        os.ftruncate(self._file, 0)

    def close(self) -> None:
        if self.descriptors:
            self.descriptors = ()
            os.close(self._file)


class _NamedMappings:
    """The same on Windows. The system frees a named mapping when its last handle closes."""

    descriptors: tuple[int, ...] = ()

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> SharedArray:
        nbytes, name = math.prod(shape) * dtype.itemsize, f"cltune-{secrets.token_hex(16)}"
        place: dict[str, Any] = {"fileno": -1, "length": nbytes, "tagname": name}
        self._mappings.append(mmap.mmap(**place))
        return SharedArray(place, shape, dtype)

    def clear(self) -> None:
        self._mappings.clear()

    close = clear


if sys.platform == "win32":
    SharedMemory = _NamedMappings
else:
    SharedMemory = _NamelessFile
