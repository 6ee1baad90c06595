"""Memory strategies: the ways of getting one buffer to a kernel and back.

A strategy lends host memory through `writing` and `reading`. The kernel may run only outside those
blocks. `upload` and `download` copy from and to the caller's own array.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyopencl as cl

from tuner import host
from tuner.opencl import direct
from tuner.opencl.transfers import can_move, fetch, is_moved_alone, send
from tuner.opencl.wraps import Wrap, wrap
from tuner.space.plan import Array, BufferPlan

_READ, _OVERWRITE = cl.map_flags.READ, cl.map_flags.WRITE_INVALIDATE_REGION
POCL = "Portable Computing Language"
# On these platforms, an `ALLOC_HOST_PTR` buffer is faster than a wrapped array.
_OWN_HOST_MEMORY = ("AMD Accelerated", "ARM", "NVIDIA", "QUALCOMM")
# pyopencl has no constant for it, and other platforms give this bit another meaning.
_USE_PERSISTENT_MEM_AMD = 1 << 6
# A pyopencl that was built for OpenCL 1.2, as on macOS, has no names for these.
_SVM_COARSE_GRAIN_BUFFER, _SVM_FINE_GRAIN_BUFFER, _SVM_FINE_GRAIN_SYSTEM = 1, 2, 4
_MEM_SVM_FINE_GRAIN_BUFFER = 1 << 10


class Memory(ABC):
    name: ClassVar[str]
    # Whether the kernel can work on the caller's own array.
    adopts: ClassVar[bool] = False
    # Whether it lends ordinary cached memory. A driver's own can be slow for the host.
    lends_plain: ClassVar[bool] = False
    # What the kernel is given.
    argument: Any
    # Whether it has allocated anything yet.
    has_own = True
    # The transfers from and to the caller's arrays since the last `disown`.
    transfers: Sequence[cl.Event] = ()

    @classmethod
    def capacity(cls, device: cl.Device, svm: int) -> int:
        """The most bytes of inputs, or of outputs. Zero if the device lacks this strategy."""
        return device.global_mem_size

    def __init__(self, queue: cl.CommandQueue, buffer: BufferPlan) -> None:
        self.queue, self.context, self.buffer = queue, queue.context, buffer
        self.access = cl.mem_flags.READ_ONLY if buffer.role == "in" else cl.mem_flags.READ_WRITE
        self.argument = self.allocate()

    @abstractmethod
    def allocate(self) -> Any: ...

    @abstractmethod
    def writing(self) -> AbstractContextManager[Array]: ...

    @abstractmethod
    def reading(self) -> AbstractContextManager[Array]: ...

    def adopt(self, array: Array, alignment: int) -> bool:
        """Lets the kernel use the caller's array until `disown`. Returns False if it cannot."""
        return False

    def moves_alone(self, array: Array) -> bool:
        """Whether the driver moves this array while the host goes on, with no memory of ours."""
        return False

    def prepare(self) -> None:  # noqa: B027
        """Prepares the strategy's own memory. It is called for an array that needs it."""

    def prefetch(self) -> None:  # noqa: B027
        """Starts what the next `reading` would wait for."""

    def settle(self) -> None:  # noqa: B027
        """Makes an adopted output array up to date once the queue is idle."""

    def disown(self) -> None:  # noqa: B027
        """Lets go of the caller's array. No command needs it any more."""

    def upload(self, array: Array) -> None:
        """The caller must not change the array until the queue is idle."""
        with self.writing() as lent:
            host.copy(lent, array)

    def download(self, array: Array, skip: int = 0) -> None:
        """Fills `array` without the first `skip` rows. If it `moves_alone`, this does not wait."""
        with self.reading() as lent:
            host.copy(array, lent if lent.shape == array.shape else lent[skip : skip + len(array)])

    def release(self) -> None:
        """Frees the memory. The queue is idle."""
        self.argument.release()


class Map(Memory):
    """A device buffer, mapped and unmapped."""

    name = "map"
    placement: ClassVar[int] = 0

    def allocate(self) -> Any:
        return cl.Buffer(self.context, self.access | self.placement, self.buffer.nbytes)

    def writing(self) -> AbstractContextManager[Array]:
        return self._mapped(_OVERWRITE)

    def reading(self) -> AbstractContextManager[Array]:
        return self._mapped(_READ)

    @contextmanager
    def _mapped(self, flags: int) -> Iterator[Array]:
        mapping = _map(self.queue, self.argument, flags, self.buffer)
        try:
            yield mapping.reshape(self.buffer.shape)
        finally:
            mapping.base.release(self.queue)


class AllocHost(Map):
    """The kernel works on host memory that the driver allocates."""

    name = "alloc_host"
    placement = cl.mem_flags.ALLOC_HOST_PTR


class Persistent(Map):
    """Device memory that the host can address."""

    name = "persistent"
    placement = _USE_PERSISTENT_MEM_AMD

    @classmethod
    def capacity(cls, device: cl.Device, svm: int) -> int:
        on_amd = device.platform.name.startswith("AMD Accelerated Parallel Processing")
        return 64 * 2**20 if on_amd and device.type & cl.device_type.GPU else 0


class UseHost(Map):
    """The kernel works on the caller's array, or else on page-aligned memory of our own."""

    name = "use_host"
    adopts = lends_plain = True
    has_own = False
    _own: cl.Buffer | None = None
    _adopted: Wrap | None = None

    def allocate(self) -> Any:
        # Rusticl 22 aborts if a mapping is released before the map command has run.
        device = self.queue.device
        self._waits_for_maps = device.platform.name == "rusticl"
        # There, a kernel writes the array itself, and a map would cost a quarter of a short call.
        self._is_pocl_on_a_cpu = device.platform.name == POCL and device.type == cl.device_type.CPU
        return None

    def _wrap(self, array: Array) -> Wrap | None:
        return wrap(self.context, self.access, array)

    def prepare(self) -> None:
        if self._own is None:
            raw = host.page_aligned((direct.padded(self.buffer.nbytes),), np.dtype("uint8"))
            self._array = (
                raw[: self.buffer.nbytes].view(self.buffer.dtype).reshape(self.buffer.shape)
            )
            self._own_wrap, self.has_own = self._wrap(raw), True
            self._own = self._own_wrap.buffer if self._own_wrap else super().allocate()
        self.argument = self._own

    @contextmanager
    def _mapped(self, flags: int) -> Iterator[Array]:
        if self._own_wrap and self._is_pocl_on_a_cpu:
            self.queue.finish()
            yield self._array
            return
        # Lend the array itself. A view of the mapping would not keep the memory alive.
        with super()._mapped(flags) as mapping:
            if not self._own_wrap and flags == _READ:
                host.copy(self._array, mapping)
            yield self._array
            if not self._own_wrap and flags == _OVERWRITE:
                host.copy(mapping, self._array)

    def adopt(self, array: Array, alignment: int) -> bool:
        if not _usable_in_place(array, alignment):
            return False
        # Wrap it anew for each call, because the host may not touch memory that a buffer owns.
        self._adopted = self._wrap(direct.padded_bytes(array))
        if self._adopted is None:
            return False
        self.argument = self._adopted.buffer
        return True

    def disown(self) -> None:
        if self._adopted:
            self._adopted.buffer.release()
        self.argument = self._adopted = None

    def settle(self) -> None:
        if self._is_pocl_on_a_cpu:
            return
        # The host's copy is current only after a map.
        whole = BufferPlan("", "out", (self.argument.size,), np.dtype("uint8"))
        mapping = _map(self.queue, self.argument, _READ, whole, self._waits_for_maps)
        mapping.base.release(self.queue)

    def release(self) -> None:
        if self._own is not None:
            self._own.release()
            self._own_wrap = None


class Copy(Memory):
    """A device buffer, written and read by the driver."""

    name = "copy"
    lends_plain = True
    # Whether the driver gets the caller's array, and not the staging copy.
    _takes = staticmethod(can_move)
    _staged: cl.Event | None = None
    _prefetched: cl.Event | None = None

    def allocate(self) -> Any:
        return cl.Buffer(self.context, self.access, self.buffer.nbytes)

    @cached_property
    def staging(self) -> Array:
        return host.page_aligned(self.buffer.shape, self.buffer.dtype)

    def moves_alone(self, array: Array) -> bool:
        return is_moved_alone(array)

    @contextmanager
    def writing(self) -> Iterator[Array]:
        yield self.staging
        # Keep the event. Dropping it would wait for the copy while holding the interpreter's lock.
        self._staged = cl.enqueue_copy(self.queue, self.argument, self.staging, is_blocking=False)

    def prefetch(self) -> None:
        target, source = self.staging, self.argument
        self._prefetched = cl.enqueue_copy(self.queue, target, source, is_blocking=False)

    @contextmanager
    def reading(self) -> Iterator[Array]:
        if self._prefetched:
            self._prefetched.wait()
            self._prefetched = None
        else:
            cl.enqueue_copy(self.queue, self.staging, self.argument)
        yield self.staging

    def upload(self, array: Array) -> None:
        if self._takes(array):
            self.transfers = (send(self.queue, self.argument, array),)
        else:
            super().upload(array)

    def download(self, array: Array, skip: int = 0) -> None:
        if self._takes(array):
            self.transfers = (*self.transfers, fetch(self.queue, self.argument, array, skip))
        else:
            super().download(array, skip)

    def disown(self) -> None:
        self.transfers = ()
        self._staged = None

    def release(self) -> None:
        vars(self).pop("staging", None)
        self._staged = self._prefetched = None
        # Page-locked memory is freed once its unmapping has run.
        self.queue.finish()
        super().release()


class HostOnly(Memory):
    """Plain host memory. A stream lends it when chunks move the data to and from the device."""

    def allocate(self) -> Any:
        self.array = host.page_aligned(self.buffer.shape, self.buffer.dtype)

    def writing(self) -> AbstractContextManager[Array]:
        return nullcontext(self.array)

    def reading(self) -> AbstractContextManager[Array]:
        return nullcontext(self.array)

    def release(self) -> None:
        pass


class PageLocked(HostOnly):
    """Host memory that a GPU can fetch by itself."""

    def allocate(self) -> Any:
        self.array = direct.page_locked(self.queue, self.buffer.shape, self.buffer.dtype)


class Pinned(Copy):
    """A device buffer, staged through page-locked memory that stays mapped."""

    name = "pinned"
    _takes = staticmethod(is_moved_alone)

    @cached_property
    def staging(self) -> Array:
        return direct.page_locked(self.queue, self.buffer.shape, self.buffer.dtype)

    def prepare(self) -> None:
        self.staging  # noqa: B018


class SvmCoarse(Memory):
    """Shared virtual memory that is mapped and unmapped."""

    name = "svm_coarse"
    needs: ClassVar[int] = _SVM_COARSE_GRAIN_BUFFER
    grain: ClassVar[int] = 0

    @classmethod
    def capacity(cls, device: cl.Device, svm: int) -> int:
        return device.global_mem_size if svm & cls.needs else 0

    def allocate(self) -> Any:
        flags = self.access | self.grain
        self._allocation = cl.SVMAllocation(self.context, self.buffer.nbytes, 0, flags)
        flat = np.frombuffer(self._allocation.buf, self.buffer.dtype)
        self.array: Array = flat.reshape(self.buffer.shape)
        return self._allocation

    def release(self) -> None:
        # The memory is freed with its last view, because an application may still hold one.
        self.argument = None
        del self._allocation, self.array

    def writing(self) -> AbstractContextManager[Array]:
        return self._mapped(_OVERWRITE)

    def reading(self) -> AbstractContextManager[Array]:
        return self._mapped(_READ)

    @contextmanager
    def _mapped(self, flags: int) -> Iterator[Array]:
        with self._allocation.map(self.queue, flags=flags):
            yield self.array


class SvmFine(SvmCoarse):
    """Shared virtual memory that is current whenever the queue is idle."""

    name = "svm_fine"
    needs = _SVM_FINE_GRAIN_BUFFER
    grain = _MEM_SVM_FINE_GRAIN_BUFFER

    @contextmanager
    def _mapped(self, flags: int) -> Iterator[Array]:
        if flags == _READ:
            self.queue.finish()
        yield self.array


class SvmSystem(SvmFine):
    """The kernel can use any host pointer, including the caller's array."""

    name = "svm_system"
    adopts = lends_plain = True
    needs = _SVM_FINE_GRAIN_SYSTEM

    def allocate(self) -> Any:
        self.array = host.page_aligned(self.buffer.shape, self.buffer.dtype)
        return None

    def prepare(self) -> None:
        self.argument = cl.SVM(self.array)

    def adopt(self, array: Array, alignment: int) -> bool:
        if not (_usable_in_place(array, alignment) and array.flags.writeable):
            return False
        self.argument = cl.SVM(array)
        return True

    def disown(self) -> None:
        self.argument = None

    def release(self) -> None:
        pass


STRATEGIES: dict[str, type[Memory]] = {
    strategy.name: strategy
    for strategy in (
        Copy,
        Map,
        Pinned,
        AllocHost,
        UseHost,
        Persistent,
        SvmCoarse,
        SvmFine,
        SvmSystem,
    )
}


def for_stream(strategy: str, buffer: BufferPlan, device: cl.Device) -> type[Memory]:
    """An input is unmapped for its kernel while the user may still hold its array.

    A driver may then free or reuse the mapping. So a stream lends host memory that lives as long as
    the buffer: the driver's where that is its fast way, and otherwise our own.
    """
    if buffer.is_input and STRATEGIES[strategy] in (Map, AllocHost, Persistent):
        return AllocHost if device.platform.name.startswith(_OWN_HOST_MEMORY) else UseHost
    return STRATEGIES[strategy]


def _usable_in_place(array: Array, alignment: int) -> bool:
    return array.flags.c_contiguous and host.address(array) % alignment == 0


def _map(
    queue: cl.CommandQueue, memory: cl.Buffer, flags: Any, buffer: BufferPlan, blocking: bool = True
) -> Any:
    shape, dtype = (buffer.count,), buffer.dtype
    return cl.enqueue_map_buffer(queue, memory, flags, 0, shape, dtype, is_blocking=blocking)[0]
