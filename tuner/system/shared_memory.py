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


class _NamedMappings:
    """Shared memory on Windows. The system frees a named mapping when its last handle closes."""

    descriptors: tuple[int, ...] = ()

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def reserve(self, nbytes: int) -> dict[str, Any]:
        place: dict[str, Any] = {"fileno": -1, "length": nbytes}
        place["tagname"] = f"cltune-{secrets.token_hex(16)}"
        self._mappings.append(mmap.mmap(**place))
        return place

    def clear(self) -> None:
        self._mappings.clear()

    close = clear


class _NamelessFile:
    """A file that workers inherit. It has no name, because macOS allows only short ones."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            # A file on disk could be flushed in the middle of a timing.
            self._file = os.memfd_create("cltune")
        else:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())
        self.descriptors: tuple[int, ...] = (self._file,)
        self._end = 0

    def reserve(self, nbytes: int) -> dict[str, Any]:
        start = self._end
        self._end += -(-nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        os.ftruncate(self._file, self._end)
        return {"fileno": self._file, "length": nbytes, "offset": start}

    def clear(self) -> None:
        self._end = 0
        os.ftruncate(self._file, 0)

    def close(self) -> None:
        if self.descriptors:
            self.descriptors = ()
            os.close(self._file)


class SharedMemory:
    """A worker that maps these arrays must inherit `descriptors`."""

    def __init__(self) -> None:
        self._store = _NamedMappings() if sys.platform == "win32" else _NamelessFile()
        self.descriptors = self._store.descriptors

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> SharedArray:
        return SharedArray(self._store.reserve(math.prod(shape) * dtype.itemsize), shape, dtype)

    def clear(self) -> None:
        """Frees all arrays. Nobody may touch them again."""
        self._store.clear()

    def close(self) -> None:
        self._store.close()
