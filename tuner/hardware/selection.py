"""Finds the devices that a `--device` value names."""

from collections.abc import Sequence

from tuner.errors import RequestError
from tuner.hardware.device import KINDS, Device
from tuner.system import shell

Selector = Device | str | int | None
Selectors = Selector | Sequence[Device | str | int]


class NoSuchDeviceError(RequestError):
    """Carries the devices that are there, so that a command can suggest one."""

    def __init__(self, cause: str, present: Sequence[Device]) -> None:
        self.cause, self.present = cause, present
        self.alternative = preferred(present)[0].selector
        super().__init__(self.explain(f"device={self.alternative!r}"))

    def explain(self, remedy: str) -> str:
        lines = [
            f"  {device.index}  {device}" + (f", unusable: {device.fault}" if device.fault else "")
            for device in self.present
        ]
        return "\n".join([f"{self.cause} The devices here are:", *lines, f"Try: {remedy}"])


def preferred(devices: Sequence[Device]) -> list[Device]:
    return sorted(devices, key=lambda device: (bool(device.fault), KINDS.index(device.kind)))


def as_list(selectors: Selectors) -> list[Device | str | int]:
    if isinstance(selectors, Device | str | int):
        return [selectors]
    return list(selectors or ())


def is_all(given: object) -> bool:
    return isinstance(given, str) and given.strip().casefold() == "all"


def is_index(selector: Selector) -> bool:
    """A longer number is part of a name, such as 4090."""
    text = str(selector).strip()
    return text.isdecimal() and len(text) < 3


def kinds_named(text: str) -> tuple[str, ...]:
    return ("dgpu", "apu") if text == "gpu" else (text,) if text in KINDS else ()


def matching(selector: Selector, present: Sequence[Device]) -> list[Device]:
    """The devices that fit, the preferred first. Never empty, and never another kind."""
    if isinstance(selector, Device):
        return [selector]
    text = "" if selector is None else str(selector).strip().casefold()
    if kinds := kinds_named(text):
        found = [device for device in present if device.kind in kinds]
    elif is_index(text):
        found = [device for device in present if device.index == int(text)]
    else:
        found = [d for d in present if text and text in (d.id, d.former_id, d.name.casefold())]
        # Under release 0.1 this id may have named one driver alone.
        found.sort(key=lambda device: device.former_id != text)
        found = found or [d for d in present if text in f"{d.name} {d.architecture}".casefold()]
        if text and len({device.id for device in found}) > 1:
            raise NoSuchDeviceError(f"Several devices match {shell.quote(text)}.", present)
    if not found:
        raise NoSuchDeviceError(f"No device matches {shell.quote(text)}.", present)
    return preferred(found)
