"""Memory strategies: the ways of getting one buffer to a kernel and back.

A strategy lends host memory through `writing` and `reading`. The kernel may run only outside those
blocks. `upload` and `download` copy from and to the caller's own array.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyopencl as cl

from tuner import host
from tuner.space.plan import Array, BufferPlan

_READ, _OVERWRITE = cl.map_flags.READ, cl.map_flags.WRITE_INVALIDATE_REGION
_USE_HOST_PTR = cl.mem_flags.USE_HOST_PTR
POCL = "Portable Computing Language"
# pyopencl has no constant for it, and other platforms give this bit another meaning.
_USE_PERSISTENT_MEM_AMD = 1 << 6
# A pyopencl that was built for OpenCL 1.2, as on macOS, has no names for these.
_SVM_COARSE_GRAIN_BUFFER, _SVM_FINE_GRAIN_BUFFER, _SVM_FINE_GRAIN_SYSTEM = 1, 2, 4
_MEM_SVM_FINE_GRAIN_BUFFER = 1 << 10
# A driver pays for each row of a rectangle, so shorter ones are gathered on the host.
_LEAST_ROW_BYTES = 256


class Memory(ABC):
    name: ClassVar[str]
    # Whether the kernel can work on the caller's own array.
    adopts: ClassVar[bool] = False
    # What the kernel is given.
    argument: Any
    # Whether it has allocated anything yet.
    has_own = True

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

    def prepare(self) -> None:  # noqa: B027
        """Prepares the strategy's own memory. It is called when no array was adopted."""

    def settle(self) -> None:  # noqa: B027
        """Makes an adopted output array up to date once the queue is idle."""

    def disown(self) -> None:  # noqa: B027
        """Lets go of the caller's array. The queue is idle."""

    def upload(self, array: Array) -> None:
        """The caller must not change the array until the queue is idle."""
        with self.writing() as lent:
            host.copy(lent, array)

    def download(self, array: Array, skip: int = 0) -> None:
        """Fills `array`, leaving out the first `skip` rows."""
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
    adopts = True
    has_own = False
    _own: cl.Buffer | None = None

    def allocate(self) -> Any:
        # Rusticl 22 aborts if a mapping is released before the map command has run.
        device = self.queue.device
        self._waits_for_maps = device.platform.name == "rusticl"
        # There, a kernel writes the array itself, and a map would cost a quarter of a short call.
        self._is_pocl_on_a_cpu = device.platform.name == POCL and device.type == cl.device_type.CPU
        return None

    def _wrap(self, array: Array, nbytes: int) -> cl.Buffer:
        return cl.Buffer(self.context, self.access | _USE_HOST_PTR, nbytes, array)

    def prepare(self) -> None:
        if self._own is None:
            # Intel's GPUs avoid a copy only if the length is also a multiple of 64.
            nbytes = -(-self.buffer.nbytes // 64) * 64
            raw = host.page_aligned((nbytes,), np.dtype("uint8"))
            self._array = (
                raw[: self.buffer.nbytes].view(self.buffer.dtype).reshape(self.buffer.shape)
            )
            self._own, self.has_own = self._wrap(raw, nbytes), True
        self.argument = self._own

    @contextmanager
    def _mapped(self, flags: int) -> Iterator[Array]:
        # Lend the array itself. A view of the mapping would not keep the memory alive.
        with super()._mapped(flags):
            yield self._array

    def adopt(self, array: Array, alignment: int) -> bool:
        if not _usable_in_place(array, alignment):
            return False
        # Wrap it anew for each call, because the host may not touch memory that a buffer owns.
        self.argument = self._wrap(array, array.nbytes)
        return True

    def disown(self) -> None:
        if self.argument is not None and self.argument is not self._own:
            self.argument.release()
        self.argument = None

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


class Copy(Memory):
    """A device buffer, written and read by the driver."""

    name = "copy"
    _sent: cl.Event | None = None

    def allocate(self) -> Any:
        return cl.Buffer(self.context, self.access, self.buffer.nbytes)

    @cached_property
    def staging(self) -> Array:
        return host.page_aligned(self.buffer.shape, self.buffer.dtype)

    @contextmanager
    def writing(self) -> Iterator[Array]:
        yield self.staging
        self._send(self.staging)

    def _send(self, array: Array, **shape: Any) -> None:
        # Keep the event. Dropping it would wait for the copy while holding the interpreter's lock.
        self._sent = cl.enqueue_copy(self.queue, self.argument, array, is_blocking=False, **shape)

    def disown(self) -> None:
        self._sent = None

    @contextmanager
    def reading(self) -> Iterator[Array]:
        cl.enqueue_copy(self.queue, self.staging, self.argument)
        yield self.staging

    def upload(self, array: Array) -> None:
        if array.flags.c_contiguous:
            self._send(array)
        elif rows := _long_rows(array):
            self._send(rows.span, **_rectangle(rows, 0))
        else:
            super().upload(array)

    def download(self, array: Array, skip: int = 0) -> None:
        offset = skip and skip * array[0].nbytes
        if array.flags.c_contiguous:
            cl.enqueue_copy(self.queue, array, self.argument, src_offset=offset)
        elif rows := _long_rows(array):
            cl.enqueue_copy(self.queue, rows.span, self.argument, **_rectangle(rows, offset))
        else:
            super().download(array, skip)


def _long_rows(array: Array) -> host.Rows | None:
    rows = host.as_rows(array)
    return rows if rows and rows.row_bytes >= _LEAST_ROW_BYTES else None


def _rectangle(rows: host.Rows, offset: int) -> dict[str, Any]:
    """The arguments of a copy between those rows and a dense buffer, from its byte `offset` on."""
    return {
        "buffer_origin": divmod(offset, rows.row_bytes)[::-1],
        "host_origin": (0, 0),
        "region": (rows.row_bytes, rows.height),
        "buffer_pitches": (rows.row_bytes,),
        "host_pitches": (rows.pitch_bytes,),
    }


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
    """Host memory that a GPU can fetch by itself. It stays mapped while any view of it lives."""

    def allocate(self) -> Any:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        locked = cl.Buffer(self.context, flags, self.buffer.nbytes)
        mapping = _map(self.queue, locked, _READ | cl.map_flags.WRITE, self.buffer)
        self.array = mapping.reshape(self.buffer.shape)


class Pinned(Copy):
    """A device buffer, staged through page-locked memory that stays mapped."""

    name = "pinned"

    def allocate(self) -> Any:
        self.staging = PageLocked(self.queue, self.buffer).array
        return super().allocate()

    def upload(self, array: Array) -> None:
        Memory.upload(self, array)

    def download(self, array: Array, skip: int = 0) -> None:
        Memory.download(self, array, skip)

    def release(self) -> None:
        del self.staging
        self.queue.finish()
        super().release()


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
    adopts = True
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


def _usable_in_place(array: Array, alignment: int) -> bool:
    return array.flags.c_contiguous and host.address(array) % alignment == 0


def _map(
    queue: cl.CommandQueue, memory: cl.Buffer, flags: Any, buffer: BufferPlan, blocking: bool = True
) -> Any:
    shape, dtype = (buffer.count,), buffer.dtype
    return cl.enqueue_map_buffer(queue, memory, flags, 0, shape, dtype, is_blocking=blocking)[0]
