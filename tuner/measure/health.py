"""Finds out which devices can build a kernel. A worker tries, in case the driver crashes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from tuner.errors import CltuneError, VariantError
from tuner.hardware.device import Device, NoSuchDeviceError, Selector, matching
from tuner.measure.client import WorkerClient, WorkerPool, timer_fault
from tuner.measure.worker import BuildTrivialKernel, Open
from tuner.opencl.discovery import OTHER_RUNTIME, absent_devices, list_devices
from tuner.space.fingerprint import fingerprint
from tuner.system import cache

_TIMEOUT = 60.0
# A fault can end under the same driver, as when a missing package is installed.
_FAULT_SECONDS = 3600


def _entry(device: Device) -> str:
    """The cache's entry with the fault that the device's last check found, or with nothing."""
    return f"faults/{fingerprint(device.model, device.slot, device.position)}"


def _remember(device: Device) -> Device:
    cache.write(_entry(device), device.fault.encode())
    return device


def works(device: Device, was_tuned: bool = False) -> bool:
    """For lookups, which must be quick: only a device of which nothing is known is checked."""
    if device.fault:
        return False
    age = cache.age_seconds(_entry(device))
    if age is None:
        return was_tuned or not _checked(device).fault
    if not cache.read(_entry(device)):
        return True
    return age >= _FAULT_SECONDS and not _checked(device).fault


def _checked(device: Device, with_timer: bool = False) -> Device:
    return device if device.fault else _remember(_tried(device, with_timer))


def _tried(device: Device, with_timer: bool) -> Device:
    with closing(WorkerClient()) as client:
        try:
            client.ask(Open(device), _TIMEOUT)
            client.ask(BuildTrivialKernel(), _TIMEOUT)
        except VariantError as error:
            return replace(device, fault=f"it cannot build a trivial kernel ({error})")
        check = partial(client.ask, timeout=_TIMEOUT)
        try:
            return replace(device, timer_fault=timer_fault(device, check)) if with_timer else device
        except VariantError as error:
            return replace(device, fault=f"it cannot run a trivial kernel ({error})")


def devices() -> list[Device]:
    """Every OpenCL device. One that cannot build a trivial kernel has a `fault`."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(_checked, with_timer=True), list_devices()))


def open_preferred(selector: Selector, pool: WorkerPool) -> None:
    """Starts `pool` on the device that `choose` will probably return. `choose` reports errors."""
    with suppress(CltuneError):
        pool.open(matching(selector, list_devices())[0])


def choose(selector: Selector, pool: WorkerPool | None = None) -> Device:
    """Returns the preferred working device that matches `selector`. `pool` may test it."""
    try:
        candidates = matching(selector, list_devices())
    except NoSuchDeviceError as error:
        # Check the devices, so that the one that the message suggests really works.
        cause = " ".join([error.cause, *absent_devices()])
        raise NoSuchDeviceError(cause, devices(), error.advice) from None
    first = candidates[0]
    if len(candidates) == 1 and not first.fault:
        # With only one candidate, skip the check. The search's own workers will find any fault.
        return first
    if pool and pool.builds_on(first):
        return _remember(first)
    faults = []
    for device in map(_checked, candidates):
        if not device.fault:
            return device
        faults.append(f"{device}: {device.fault}.")
    raise CltuneError("\n".join([*faults, OTHER_RUNTIME]))
