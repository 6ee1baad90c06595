"""Gives a forked child its own copy of arrays that live in a driver's memory.

NVIDIA maps page-locked memory as shared, and some drivers keep theirs out of a child altogether.
The parent must keep those pages, because the device knows them. So it copies them before the fork,
and the child moves the copy to their address. This needs Linux.
"""

import ctypes
import mmap
import os
import re
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tuner.system.machine import PAGE

_REGION = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) r..([ps]) .*?^VmFlags:(.*?)$", re.M | re.S)
_MREMAP_MAYMOVE_FIXED = 3


class Owner(Protocol):
    @property
    def memory(self) -> NDArray[Any]:
        """Contiguous, and valid while the owner lives."""


class _CopiedPages(NamedTuple):
    owner: Owner
    address: int
    pages: mmap.mmap


_owners: set["weakref.ref[Owner]"] = set()
# Two threads may fork at once.
_forking = threading.local()


def keep_private(owner: Owner) -> None:
    """While the owner lives, each process has its own values in that memory after a fork."""
    _owners.add(weakref.ref(owner, _owners.discard))


def _regions_that_fork_does_not_copy() -> list[tuple[int, int]]:
    regions = _REGION.findall(Path("/proc/self/smaps").read_bytes())
    return [
        (int(start, 16), int(stop, 16))
        for start, stop, sharing, flags in regions
        if sharing == b"s" or b"dc" in flags.split()
    ]


def _copy_pages() -> None:
    _forking.copies = []
    owners = [owner for reference in _owners.copy() if (owner := reference())]
    if not owners:
        return
    regions = _regions_that_fork_does_not_copy()
    for owner in owners:
        first = owner.memory.ctypes.data
        end = first + owner.memory.nbytes
        for region_start, region_stop in regions:
            start = max(first - first % PAGE, region_start)
            stop = min(end + -end % PAGE, region_stop)
            if start < stop:
                pages = mmap.mmap(-1, stop - start, access=mmap.ACCESS_COPY)
                pages.write((ctypes.c_char * len(pages)).from_address(start))
                _forking.copies.append(_CopiedPages(owner, start, pages))


def _drop_copies() -> None:
    _forking.copies = []


def _move_copies_in() -> None:
    for copy in _forking.copies:
        # Never free it, even at exit. Its pages have moved, and its owner would call the driver.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
        source, size = ctypes.c_char.from_buffer(copy.pages), ctypes.c_size_t(len(copy.pages))
        target = ctypes.c_void_p(copy.address)
        ctypes.CDLL(None).mremap(ctypes.byref(source), size, size, _MREMAP_MAYMOVE_FIXED, target)


if sys.platform == "linux":
    os.register_at_fork(
        before=_copy_pages, after_in_parent=_drop_copies, after_in_child=_move_copies_in
    )
