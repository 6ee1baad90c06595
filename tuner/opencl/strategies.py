"""Memory strategies: the ways of getting one buffer to a kernel and back.

A strategy lends host memory through `writing` and `reading`. The kernel may run only outside those
blocks. `upload` and `download` copy from and to the caller's own array.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyopencl as cl

from tuner import host
from tuner.opencl import direct
from tuner.space.plan import Array, BufferPlan, Plan

_READ, _OVERWRITE = cl.map_flags.READ, cl.map_flags.WRITE_INVALIDATE_REGION
_USE_HOST_PTR = cl.mem_flags.USE_HOST_PTR
POCL = "Portable Computing Language"
# On these platforms, an `ALLOC_HOST_PTR` buffer is faster than a wrapped array.
_OWN_HOST_MEMORY = ("AMD Accelerated", "ARM", "NVIDIA", "QUALCOMM")
# pyopencl has no constant for it, and other platforms give this bit another meaning.
_USE_PERSISTENT_MEM_AMD = 1 << 6
# A pyopencl that was built for OpenCL 1.2, as on macOS, has no names for these.
_SVM_COARSE_GRAIN_BUFFER, _SVM_FINE_GRAIN_BUFFER, _SVM_FINE_GRAIN_SYSTEM = 1, 2, 4
_MEM_SVM_FINE_GRAIN_BUFFER = 1 << 10


class Memory(ABC):
    """The memory of one buffer. Each subclass is a strategy."""

    name: ClassVar[str]
    # Whether the kernel can work on the caller's own array.
    adopts: ClassVar[bool] = False
    # Whether it lends ordinary cached memory. A driver's own can be slow for the host.
    lends_plain: ClassVar[bool] = False
    # What the kernel is given.
    argument: Any
    # Whether it has allocated anything yet.
    has_own = True
    # The upload that may still be reading the caller's array.
    sent: cl.Event | None = None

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
    def _lent(self, flags: int) -> AbstractContextManager[Array]:
        """Lends host memory, to `_READ` or to `_OVERWRITE`."""

    def writing(self) -> AbstractContextManager[Array]:
        return self._lent(_OVERWRITE)

    def reading(self) -> AbstractContextManager[Array]:
        return self._lent(_READ)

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

    @contextmanager
    def _lent(self, flags: int) -> Iterator[Array]:
        mapping = self._map(flags, self.buffer.count, self.buffer.dtype)
        try:
            yield mapping.reshape(self.buffer.shape)
        finally:
            mapping.base.release(self.queue)

    def _map(self, flags: Any, count: int, dtype: np.dtype[Any], waits: bool = True) -> Any:
        queue, memory = self.queue, self.argument
        return cl.enqueue_map_buffer(queue, memory, flags, 0, (count,), dtype, is_blocking=waits)[0]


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
    _adopted: "Wrap | None" = None

    def allocate(self) -> Any:
        device = self.queue.device
        # Rusticl 22 aborts if a mapping is released before the map command has run.
        self._waits_for_maps = device.platform.name == "rusticl"
        # PoCL's kernels write the array itself. A map would cost a quarter of a short call.
        self._is_pocl_on_a_cpu = device.platform.name == POCL and device.type == cl.device_type.CPU
        return None

    def prepare(self) -> None:
        if self._own is None:
            buffer = self.buffer
            raw = host.page_aligned((direct.padded(buffer.nbytes),), direct.BYTE)
            self._array = raw[: buffer.nbytes].view(buffer.dtype).reshape(buffer.shape)
            self._own_wrap = wrap(self.context, self.access, raw)
            # Without a wrap, `_lent` copies between the array and a device buffer.
            self._own = self._own_wrap.buffer if self._own_wrap else super().allocate()
            self.has_own = True
        self.argument = self._own

    @contextmanager
    def _lent(self, flags: int) -> Iterator[Array]:
        if self._own_wrap and self._is_pocl_on_a_cpu:
            self.queue.finish()
            yield self._array
            return
        # Lend the array itself. A view of the mapping would not keep the memory alive.
        with super()._lent(flags) as mapping:
            if not self._own_wrap and flags == _READ:
                host.copy(self._array, mapping)
            yield self._array
            if not self._own_wrap and flags == _OVERWRITE:
                host.copy(mapping, self._array)

    def adopt(self, array: Array, alignment: int) -> bool:
        if not _usable_in_place(array, alignment):
            return False
        # Wrap it anew for each call, because the host may not touch memory that a buffer owns.
        self._adopted = wrap(self.context, self.access, direct.padded_bytes(array))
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
        mapping = self._map(_READ, self.argument.size, direct.BYTE, self._waits_for_maps)
        mapping.base.release(self.queue)

    def release(self) -> None:
        if self._own is not None:
            self._own.release()
            self._own_wrap = None


class Copy(Memory):
    """A device buffer, written and read by the driver."""

    name = "copy"
    lends_plain = True
    # Events are kept, because dropping one waits for its copy while holding the interpreter's lock.
    _staged: cl.Event | None = None
    _fetched: cl.Event | None = None
    _prefetched: cl.Event | None = None

    def allocate(self) -> Any:
        return cl.Buffer(self.context, self.access, self.buffer.nbytes)

    @cached_property
    def staging(self) -> Array:
        return host.page_aligned(self.buffer.shape, self.buffer.dtype)

    def moves_alone(self, array: Array) -> bool:
        return is_moved_alone(array)

    def _skips_staging(self, array: Array) -> bool:
        """Whether the driver gets the caller's own array."""
        return array.flags.c_contiguous or _has_long_rows(array)

    def prefetch(self) -> None:
        target, source = self.staging, self.argument
        self._prefetched = cl.enqueue_copy(self.queue, target, source, is_blocking=False)

    @contextmanager
    def _lent(self, flags: int) -> Iterator[Array]:
        if flags == _READ and self._prefetched:
            self._prefetched.wait()
            self._prefetched = None
        elif flags == _READ:
            cl.enqueue_copy(self.queue, self.staging, self.argument)
        yield self.staging
        if flags == _OVERWRITE:
            target, source = self.argument, self.staging
            self._staged = cl.enqueue_copy(self.queue, target, source, is_blocking=False)

    def upload(self, array: Array) -> None:
        if self._skips_staging(array):
            self.sent = send(self.queue, self.argument, array)
        else:
            super().upload(array)

    def download(self, array: Array, skip: int = 0) -> None:
        if self._skips_staging(array):
            self._fetched = fetch(self.queue, self.argument, array, skip)
        else:
            super().download(array, skip)

    def disown(self) -> None:
        self._fetched = self.sent = self._staged = None

    def release(self) -> None:
        vars(self).pop("staging", None)
        self._staged = self._prefetched = None
        # Page-locked memory is freed once its unmapping has run.
        self.queue.finish()
        super().release()


class Pinned(Copy):
    """A device buffer, staged through page-locked memory that stays mapped."""

    name = "pinned"

    def _skips_staging(self, array: Array) -> bool:
        return is_moved_alone(array)

    @cached_property
    def staging(self) -> Array:
        return direct.page_locked(self.queue, self.buffer.shape, self.buffer.dtype)

    def prepare(self) -> None:
        self.staging  # noqa: B018 (reading it allocates it)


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

    @contextmanager
    def _lent(self, flags: int) -> Iterator[Array]:
        with self._allocation.map(self.queue, flags=flags):
            yield self.array


class SvmFine(SvmCoarse):
    """Shared virtual memory that is current whenever the queue is idle."""

    name = "svm_fine"
    needs = _SVM_FINE_GRAIN_BUFFER
    grain = _MEM_SVM_FINE_GRAIN_BUFFER

    @contextmanager
    def _lent(self, flags: int) -> Iterator[Array]:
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


def _usable_in_place(array: Array, alignment: int) -> bool:
    return array.flags.c_contiguous and host.address(array) % alignment == 0


# The memory that a stream lends


def for_stream(plan: Plan, buffer: BufferPlan, queue: cl.CommandQueue) -> type[Memory]:
    strategy = STRATEGIES[plan.memory(buffer)]
    if plan.overlap:
        return PageLocked if strategy is Pinned else HostOnly
    # An input is unmapped for its kernel while the user may still hold its array, and a driver may
    # then free or reuse the mapping. So lend host memory that lives as long as the buffer: the
    # driver's where that is its fast way, and otherwise our own.
    if buffer.is_input and strategy in (Map, AllocHost, Persistent):
        return AllocHost if queue.device.platform.name.startswith(_OWN_HOST_MEMORY) else UseHost
    return strategy


class HostOnly(Memory):
    """Plain host memory. A stream lends it when chunks move the data to and from the device."""

    def allocate(self) -> Any:
        self.array = host.page_aligned(self.buffer.shape, self.buffer.dtype)

    def _lent(self, flags: int) -> AbstractContextManager[Array]:
        return nullcontext(self.array)

    def release(self) -> None:
        pass


class PageLocked(HostOnly):
    """Host memory that a GPU can fetch by itself."""

    def allocate(self) -> Any:
        self.array = direct.page_locked(self.queue, self.buffer.shape, self.buffer.dtype)


# Wrapping host memory, with `USE_HOST_PTR`

# The first address of each wrap, and the one after its last.
_spans: dict["weakref.ref[Wrap]", tuple[int, int]] = {}


class Wrap:
    """A buffer that uses the host's memory in place. While it lives, no other wraps that memory.

    OpenCL does not define what commands do while two such buffers overlap. Frames in flight,
    threads, two devices and a stream's arrays could all cause that.
    """

    __slots__ = ("__weakref__", "buffer")
    buffer: cl.Buffer


def wrap(context: cl.Context, access: Any, array: Array) -> Wrap | None:
    """None if the memory is wrapped already, or if the driver refuses it. Then copy the array."""
    made, start = Wrap(), host.address(array)
    own, stop = weakref.ref(made, _spans.pop), start + array.nbytes
    # Add the span before looking. Of two threads, at least one then sees the other, with no lock.
    _spans[own] = (start, stop)
    for other, (other_start, other_stop) in _spans.copy().items():
        if other is not own and other_start < stop and start < other_stop:
            return None
    try:
        made.buffer = cl.Buffer(context, access | _USE_HOST_PTR, array.nbytes, array)
    except cl.Error:
        # Intel's GPUs refuse memory that their driver allocated.
        return None
    return made


# The driver's copies between a buffer and a host array, which may be a crop

# A driver pays for each row of a rectangle, so shorter ones are gathered on the host.
_LEAST_ROW_BYTES = 256
# `enqueue_copy` calls these, but first spends microseconds to tell its many cases apart.
_write: Callable[..., cl.Event] = cl._enqueue_write_buffer  # type: ignore[attr-defined]
_read: Callable[..., cl.Event] = cl._enqueue_read_buffer  # type: ignore[attr-defined]


def _has_long_rows(array: Array) -> bool:
    """Whether the array is a crop that `send` and `fetch` take."""
    rows = host.as_rows(array)
    return rows is not None and rows.row_bytes >= _LEAST_ROW_BYTES


def is_moved_alone(array: Array) -> bool:
    """Whether a GPU's copy engines can move the array while the host goes on."""
    return direct.is_locked(array) and (array.flags.c_contiguous or _has_long_rows(array))


def send(queue: cl.CommandQueue, buffer: Any, array: Array) -> cl.Event:
    """Uploads into the buffer. It does not wait.

    Keep the event. Dropping it would wait, and hold the interpreter's lock meanwhile.
    """
    if array.flags.c_contiguous:
        return _write(queue, buffer, array, 0, None, False)
    span, rectangle = _as_rectangle(array, 0)
    return cl.enqueue_copy(queue, buffer, span, is_blocking=False, **rectangle)


def fetch(
    queue: cl.CommandQueue,
    buffer: Any,
    array: Array,
    skip: int = 0,
    after: Sequence[cl.Event] | None = None,
) -> cl.Event:
    """Downloads the buffer without its first `skip` rows. It waits, unless the array is locked."""
    offset = skip * array[0].nbytes if skip else 0
    waits = not direct.is_locked(array)
    if array.flags.c_contiguous:
        return _read(queue, buffer, array, offset, after, waits)
    span, rectangle = _as_rectangle(array, offset)
    return cl.enqueue_copy(queue, span, buffer, wait_for=after, is_blocking=waits, **rectangle)


def _as_rectangle(array: Array, offset: int) -> tuple[Array, dict[str, Any]]:
    """The arguments of a copy between a crop and a dense buffer, from its byte `offset` on."""
    rows = host.as_rows(array)
    assert rows
    row, byte_in_row = divmod(offset, rows.row_bytes)
    return rows.span, {
        "buffer_origin": (byte_in_row, row),
        "host_origin": (0, 0),
        "region": (rows.row_bytes, rows.height),
        "buffer_pitches": (rows.row_bytes,),
        "host_pitches": (rows.pitch_bytes,),
    }
