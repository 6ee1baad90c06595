"""The memory behind a stream's arrays. It is reused only after the user has dropped them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from tuner import host
from tuner.opencl.memory import Memory
from tuner.space.plan import Array
from tuner.system import forks


class _Loan:
    """The last `base` of a lent array and of all its views. It keeps their memory valid."""

    def __init__(self, lent: Array, source: "_Source") -> None:
        # Through `base`, a call recognises page-locked memory.
        self.memory = self.base = lent
        self._source = source
        data, shape = (host.address(lent), False), (lent.nbytes,)
        self.__array_interface__ = {"version": 3, "data": data, "shape": shape, "typestr": "|u1"}


class _Source:
    """One allocation, and the arrays that were lent from it."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        # A result stays mapped for as long as the user may look at it.
        self.mapping = ExitStack()
        self.loans: list[weakref.ref[_Loan]] = []

    @property
    def is_kept(self) -> bool:
        return any(loan() for loan in self.loans)

    def lend(self, lent: Array) -> Array:
        loan = _Loan(lent, self)
        forks.keep_private(loan)
        self.loans.append(weakref.ref(loan))
        array: Array = np.ndarray(lent.shape, lent.dtype, np.asarray(loan))
        return array

    def take_back(self) -> None:
        self.loans.clear()
        self.mapping.close()


class Lender:
    """Lends one buffer, frame after frame.

    The usual loop alternates between two allocations, because its `as` variable still holds the
    previous frame. A user who keeps `most_kept` frames gets ordinary arrays, which are copied.
    """

    def __init__(self, allocate: Callable[[], Memory], most_kept: int) -> None:
        self._allocate, self._most_kept = allocate, most_kept
        self._current = _Source(allocate())
        self._sources = [self._current]
        self._copies = False

    @property
    def memory(self) -> Memory:
        """That of the present frame."""
        return self._current.memory

    def next_frame(self) -> None:
        """Moves to memory that no array of the user's is in."""
        free = [source for source in self._sources if not source.is_kept]
        self._copies = len(self._sources) - len(free) >= self._most_kept
        if not free:
            free.append(_Source(self._allocate()))
            self._sources += free
        self._current = free[0]
        self._current.take_back()

    @contextmanager
    def writing(self) -> Iterator[Array]:
        with self.memory.writing() as lent:
            array = np.empty_like(lent) if self._copies else self._current.lend(lent)
            try:
                yield array
            finally:
                array.flags.writeable = False
            if self._copies:
                host.copy(lent, array)

    def read(self) -> Array:
        lent = self._current.mapping.enter_context(self.memory.reading())
        array = lent.copy() if self._copies else self._current.lend(lent)
        array.flags.writeable = False
        return array
