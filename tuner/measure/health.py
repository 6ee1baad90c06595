"""Finds out which devices can build a kernel. A worker tries, in case the driver crashes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from tuner.errors import CltuneError, VariantError
from tuner.hardware.device import Device, NoSuchDeviceError, Selector, matching
from tuner.measure.client import WorkerClient, timer_fault
from tuner.measure.pool import WorkerPool
from tuner.measure.worker import BuildTrivialKernel, Open
from tuner.opencl.discovery import absent_devices, list_devices

_TIMEOUT = 60.0


def _checked(device: Device, with_timer: bool = False) -> Device:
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
        raise NoSuchDeviceError(cause, devices()) from None
    if len(candidates) == 1:
        # With only one candidate, skip the check. The search's own workers will find any fault.
        return candidates[0]
    if pool and pool.builds_on(candidates[0]):
        return candidates[0]
    faults = []
    for device in map(_checked, candidates):
        if not device.fault:
            return device
        faults.append(f"{device}: {device.fault}.")
    raise CltuneError("\n".join([*faults, "Install another OpenCL runtime, or a newer one."]))
