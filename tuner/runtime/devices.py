"""Finds the device that a lookup is for: one that is present, or one that has stored results."""

from collections.abc import Sequence

from tuner.errors import CltuneError, RequestError
from tuner.hardware.device import (
    Device,
    NoSuchDeviceError,
    Selector,
    is_index,
    kinds_named,
    matching,
    one_of_each_model,
    without_stand_ins,
)
from tuner.store import starter
from tuner.store.reader import Reader
from tuner.store.records import StoredRule, StoredSearch
from tuner.store.selection import labels, of_device, require_device


def present_device(
    reader: Reader, name: str, selector: Selector, other: Device | None = None
) -> Device:
    """If several devices match, returns a working one, if possible one with the user's results.

    `other` is the first device of a pair, which cannot be chosen again.
    """
    listed = listed_devices()
    devices = [device for device in matching(selector, listed) if device != other]
    if not devices:
        raise NoSuchDeviceError(f"Both sides of the + name {other}. Give two devices.", listed)
    if len(devices) == 1:
        return devices[0]
    # Prefer the driver that was tuned with, because one device can be listed under two.
    as_tuned = [d for d in devices if reader.own_on(d, 1, space=name, driver=d.driver)]
    updated = [d for d in devices if reader.own_on(d, 1, space=name)]
    ordered = dict.fromkeys([*as_tuned, *updated, *devices])
    return next((d for d in ordered if _works(d, d in as_tuned)), devices[0])


def contenders(devices: Sequence[Device]) -> list[Device]:
    """The devices among which the fastest is sought, the preferred one first."""
    models = one_of_each_model(devices)
    if len(models) == 1:
        return models
    return without_stand_ins([device for device in models if _works(device)]) or models[:1]


def _works(device: Device, was_tuned: bool = False) -> bool:
    # Imported here, because that module loads OpenCL.
    from tuner.measure.health import works

    return works(device, was_tuned)


def distinct_pair(reader: Reader, name: str, selectors: tuple[str, str]) -> list[Device]:
    """The side with fewer matches chooses first, so that "cpu+0" finds another CPU."""
    first, second = selectors
    if len(matching(second, listed_devices())) < len(matching(first, listed_devices())):
        return distinct_pair(reader, name, (second, first))[::-1]
    device = present_device(reader, name, first)
    return [device, present_device(reader, name, second, device)]


def listed_devices() -> list[Device]:
    try:
        # Imported here, because pyopencl needs an OpenCL library, which a build server may lack.
        from tuner.opencl.discovery import list_devices
    except ImportError as error:
        raise CltuneError(f"OpenCL cannot be loaded: {error}. Install a runtime.") from None
    return list_devices()


def as_stored(selector: Selector) -> Selector:
    """Replaces an index by its device, because stored results know no indices."""
    return matching(selector, listed_devices())[0] if is_index(selector) else selector


def present_devices() -> list[Device]:
    """Empty if there is no OpenCL."""
    try:
        return listed_devices()
    except RequestError:
        raise
    except CltuneError:
        return []


def device_for(reader: Reader, name: str, selector: Selector) -> Device:
    """A present device if one matches, and else one that has results of the space.

    Without a name, the user's searches of any space count.
    """
    if isinstance(selector, Device):
        return selector
    try:
        return present_device(reader, name, selector)
    except CltuneError as error:
        stored = _with_limits(reader, name)
        text, has_opencl = str(selector or "").strip().casefold(), bool(present_devices())
        if not stored or is_index(text):
            raise
        if has_opencl:
            # A kind asks what this machine has. Programs rely on the error to try another.
            if kinds_named(text) or not (found := of_device(text, stored)):
                raise
            return _only_one(found)
        if not text and all(each.layer == starter.LAYER for each in stored):
            raise CltuneError(f"{error} Or give a stored device:{labels(stored)}") from None
        return _only_one(require_device(text, stored, f"result of {name or 'any space'}"))


def _with_limits(reader: Reader, name: str) -> list[StoredSearch | StoredRule]:
    """The results whose devices have stored limits, which a lookup needs."""
    stored: list[StoredSearch | StoredRule]
    stored = [*reader.searches(name), *reader.rules(name)] if name else [*reader.own()]
    return [each for each in stored if each.device.as_device(each.driver)]


def _only_one(stored: Sequence[StoredSearch | StoredRule]) -> Device:
    """Prefers the user's own results, and then the driver of the latest search."""
    first = min(stored, key=lambda each: each.layer)
    if any(each.layer == first.layer and each.device.id != first.device.id for each in stored):
        raise RequestError(
            f"Several stored devices fit. Give one of these, or NAME@DRIVER:{labels(stored)}"
        )
    device = first.device.as_device(first.driver)
    assert device is not None
    return device
