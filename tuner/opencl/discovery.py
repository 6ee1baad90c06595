"""Lists the OpenCL devices and opens one. Explains why a runtime has none, or cannot work."""

import os
import re
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.errors import CltuneError, RequestError
from tuner.hardware import kinds
from tuner.hardware.device import Device, Kind, Selector, matching
from tuner.hardware.identity import Facts, as_reported, canonical, driver_name, model_name, tidy
from tuner.opencl.strategies import POCL, STRATEGIES
from tuner.system import machine

OTHER_RUNTIME = "Install another OpenCL runtime, or a newer one."

_PATIENCE_SECONDS = 2.0
# Before OpenCL 3.0, only the vendors' own queries give it without a kernel.
_GROUP_MULTIPLES = ("warp_size_nv", "wavefront_width_amd", "preferred_work_group_size_multiple")
# Whether the driver works, by the number of forks that lead to this process.
_works: dict[int, bool] = {}

machine.pin_pocl_threads()
if not machine.can_write_in(machine.cache_folder().parent):
    # pyopencl reads PYOPENCL_NO_CACHE on import, and fails at its first kernel without a cache.
    cl._PYOPENCL_NO_CACHE = True


class _Queue(cl.CommandQueue):
    """An in-order queue."""

    def __init__(self, context: cl.Context, device: cl.Device, profiling: bool = True) -> None:
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
        super().__init__(context, device, properties)
        # Keep the context alive. Intel's CPU runtime frees it even while a queue still uses it.
        self._context = context


def _platforms() -> list[list[cl.Device]]:
    def devices_of(platform: cl.Platform) -> list[cl.Device]:
        try:
            return list(platform.get_devices())
        except cl.Error:
            return []

    try:
        return [devices_of(platform) for platform in cl.get_platforms()]
    except cl.Error:
        return []


def _handle(device: Device) -> cl.Device:
    platform, index = device.position
    return _platforms()[platform][index]


def driver_words(device: Device) -> str:
    """The device's name and its driver's versions, as `device_words` in the layer has them."""
    handle = _handle(device)
    facts = (handle.name, handle.driver_version, handle.platform.version)
    words = " | ".join(each.partition("\0")[0] for each in facts)
    return re.sub(rb'[^ -~]|["\\]', b"_", words.encode()).decode()


def load_drivers() -> None:
    _platforms()


def list_devices() -> list[Device]:
    """Lists each device once. It builds no kernel, so a `fault` is one that a driver admits."""
    overrides = kinds.overrides()
    devices: list[Device] = []
    seen = set()
    for platform_index, handles in enumerate(_platforms()):
        listing = tuple((h.platform.name, h.platform.version, h.name) for h in handles)
        if listing not in seen:
            seen.add(listing)
            for index, handle in enumerate(handles):
                devices.append(_describe(handle, len(devices), (platform_index, index), overrides))
    if not devices:
        advice = "\n".join(absent_devices()) or machine.runtime_advice()
        raise CltuneError(f"No OpenCL device was found. {advice}")
    alike = Counter(device.kind for device in devices)
    return [replace(d, selector=d.kind if alike[d.kind] == 1 else str(d.index)) for d in devices]


def set_kind(device: Device, kind: Kind | None) -> None:
    """Overrides the device's kind from now on. None goes back to the detected one."""
    facts = _facts(_handle(device))
    detected, _ = kinds.classify(facts)
    kinds.override(as_reported(facts, detected), kind)


def absent_devices() -> list[str]:
    """Returns an explanation for each runtime that is installed but lists no device."""
    listed = _platforms()
    names = [platform.name for platform in cl.get_platforms()] if listed else []
    empty = (name for name, handles in zip(names, listed, strict=True) if not handles)
    return [_why_no_device(name) for name in dict.fromkeys(empty)]


def open_queue(device: Device, profiling: bool = True) -> cl.CommandQueue:
    if device.fault:
        raise CltuneError(f"{device} cannot be used: {device.fault}. {OTHER_RUNTIME}")
    handle = _handle(device)
    require_working_driver(handle)
    return _Queue(cl.Context([handle]), handle, profiling)


def sibling_queue(queue: cl.CommandQueue, profiling: bool = False) -> cl.CommandQueue:
    """A new in-order queue to the same device. It profiles if asked to, or if `queue` does."""
    profiles = queue.properties & cl.command_queue_properties.PROFILING_ENABLE
    return _Queue(queue.context, queue.device, profiling or bool(profiles))


def adopt(
    context: Any, queue: Any, selector: Selector, profiling: bool
) -> tuple[Device, cl.CommandQueue]:
    """Returns the device and an in-order queue for an application's own context or queue."""
    is_context = isinstance(context, cl.Context | None)
    is_queue = isinstance(queue, cl.CommandQueue | None)
    if not (is_context and is_queue):
        raise RequestError("Give context= a pyopencl.Context, and queue= a pyopencl.CommandQueue.")
    if queue is not None and context is not None and queue.context != context:
        raise RequestError("The queue belongs to another context. Give only the queue.")
    require_working_driver((context or queue.context).devices[0])
    listed = list_devices()
    offered = context.devices if queue is None else [queue.device]
    handles = {_listed_as(handle, listed): handle for handle in offered}
    device = matching(selector, list(handles))[0]
    if device not in handles:
        raise RequestError(f"{device} is not in the given context. Leave device= out.")
    if queue is None:
        return device, _Queue(context, handles[device], profiling)
    unordered = queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    return device, _Queue(queue.context, queue.device, profiling) if unordered else queue


def _listed_as(handle: cl.Device, listed: Sequence[Device]) -> Device:
    """Finds the listed device. A sub-device counts as its parent."""
    while (parent := _optional(handle, "parent_device")) is not None:
        handle = parent
    model = _describe(handle, 0, (0, 0), {}).model
    alike = [device for device in listed if device.model == model]
    return next((device for device in alike if _handle(device) == handle), alike[0])


def _optional(handle: cl.Device, name: str) -> Any:
    """Returns None if the device lacks the extension or the OpenCL version for this query."""
    try:
        return getattr(handle, name)
    except (cl.Error, AttributeError):
        return None


def _type(handle: cl.Device) -> str:
    if handle.type & cl.device_type.CPU:
        return "CPU"
    return "GPU" if handle.type & cl.device_type.GPU else "ACCELERATOR"


def _admitted_fault(handle: cl.Device) -> str:
    if handle.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
        return f"its driver has {tidy(handle.version)}, and cltune needs OpenCL 1.2"
    if not handle.compiler_available:
        return "its driver has no compiler"
    if not handle.available:
        return "its driver reports that it is not available"
    return ""


def _facts(handle: cl.Device) -> Facts:
    nvidia = "cl_nv_device_attribute_query" in handle.extensions
    amd = "cl_amd_device_attribute_query" in handle.extensions
    return Facts(
        name=handle.name,
        board=_optional(handle, "board_name_amd") if amd else None,
        vendor=handle.vendor,
        type=_type(handle),
        unified_memory=bool(_optional(handle, "host_unified_memory")),
        nvidia_integrated=bool(nvidia and handle.integrated_memory_nv),
        compute_capability=(
            f"{handle.compute_capability_major_nv}.{handle.compute_capability_minor_nv}"
            if nvidia
            else None
        ),
        compute_units=handle.max_compute_units,
        global_memory=handle.global_mem_size,
    )


def _pci_address(handle: cl.Device) -> str:
    """Identifies a GPU across processes. Its position can differ, as with CUDA_VISIBLE_DEVICES."""
    if "cl_nv_device_attribute_query" in handle.extensions:
        parts = [_optional(handle, f"pci_{part}_id_nv") for part in ("domain", "bus", "slot")]
    elif "cl_amd_device_attribute_query" in handle.extensions:
        topology = _optional(handle, "topology_amd")
        if topology is None:
            return ""
        # The bus comes as a signed byte.
        parts = [topology.function, topology.bus & 0xFF, topology.device]
    else:
        return ""
    return "" if parts[1] is None else "pci-" + "-".join(f"{part or 0:x}" for part in parts)


def _describe(
    handle: cl.Device, index: int, position: tuple[int, int], overrides: dict[str, Kind]
) -> Device:
    facts = _facts(handle)
    detected, reason = kinds.classify(facts)
    reported = as_reported(facts, detected)
    model = canonical(reported)
    standing = kinds.standing(facts, handle.platform.name)
    # The id keeps the driver's own kind, because stored results have that id.
    if standing == "emulated" and detected != "cpu":
        detected, reason = "cpu", "an emulator, which runs on the host's processor"
    chosen = kinds.overridden_kind(reported, overrides)
    name, board = model_name(facts), tidy(facts.board)
    svm = _optional(handle, "svm_capabilities") or 0
    capacities = {strategy.name: strategy.capacity(handle, svm) for strategy in STRATEGIES.values()}
    return Device(
        index=index,
        id=model.id,
        name=f"{board} ({name})" if board and board != name else name,
        vendor=model.vendor,
        kind=chosen or detected,
        kind_reason=f"set by you; detected as {detected}" if chosen else reason,
        architecture=kinds.architecture(facts),
        driver=driver_name(handle.platform.name, handle.platform.version, handle.driver_version),
        compute_units=handle.max_compute_units,
        vector_width=max(1, handle.native_vector_width_float),
        max_group_size=handle.max_work_group_size,
        max_group_shape=tuple(handle.max_work_item_sizes),
        local_memory=handle.local_mem_size,
        constant_memory=handle.max_constant_buffer_size,
        global_memory=handle.global_mem_size,
        cache=handle.global_mem_cache_size,
        max_buffer=handle.max_mem_alloc_size,
        float64=bool(_optional(handle, "double_fp_config")),
        max_image=(
            (handle.image2d_max_height, handle.image2d_max_width)
            if handle.image_support
            else (0, 0)
        ),
        memory={name: capacity for name, capacity in capacities.items() if capacity},
        position=position,
        standing=standing,
        fault=_admitted_fault(handle),
        slot=_pci_address(handle) or f"{model.id}-{position[1]}",
        group_multiple=next(filter(None, (_optional(handle, x) for x in _GROUP_MULTIPLES)), 1),
    )


def _why_no_device(platform: str) -> str:
    if platform == "rusticl":
        enabled = os.environ.get("RUSTICL_ENABLE")
        state = (
            f"RUSTICL_ENABLE={enabled} names no device" if enabled else "RUSTICL_ENABLE is not set"
        )
        return (
            f"Mesa's Rusticl is installed, but {state}. "
            "Set it to radeonsi for an AMD GPU, iris for an Intel GPU, or llvmpipe for the CPU. "
            "radeonsi needs Mesa 23.1 or later, which Debian 12 has only in bookworm-backports."
        )
    if platform == POCL:
        folder = machine.pocl_cache()
        if not machine.can_write_in(folder):
            return (
                f"PoCL is installed, but cannot write its cache in {folder}. "
                "Set HOME or POCL_CACHE_DIR to a folder that you can write."
            )
        if wanted := os.environ.get("POCL_DEVICES"):
            return f"PoCL is installed, but POCL_DEVICES={wanted} leaves it no device. Unset that."
    remedy = "Check the hardware's driver, and that you may use it."
    return f"{platform} is installed, but has no device. {remedy}"


def require_working_driver(handle: Any) -> None:
    """Raises in a forked process that lost the driver's threads, where commands would never end."""
    forks = machine.forks()
    if forks and forks not in _works:
        done = threading.Event()
        threading.Thread(target=_try_a_command, args=(handle, done), daemon=True).start()
        _works[forks] = done.wait(_PATIENCE_SECONDS)
    if not _works.get(forks, True):
        raise CltuneError(
            "OpenCL was started before this process was forked, and does not work in it. Start "
            'processes with spawn, as in multiprocessing.get_context("spawn").Pool().'
        )


def _try_a_command(handle: Any, done: threading.Event) -> None:
    with suppress(cl.Error):
        context = cl.Context([handle])
        queue, memory = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
        cl.enqueue_fill_buffer(queue, memory, np.zeros(1, np.uint8), 0, 4).wait()
        done.set()
