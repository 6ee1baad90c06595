"""A device as plain data, and how a `--device` value selects one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from tuner.errors import RequestError
from tuner.system import machine, shell

Kind = Literal["dgpu", "apu", "cpu"]
# In the order in which a default device is chosen.
KINDS: tuple[Kind, ...] = get_args(Kind)
# A layered driver runs on another API, such as Direct3D. An accelerator is no CPU and no GPU.
Standing = Literal["native", "layered", "accelerator", "emulated"]
# The index of a device that is known only from stored results.
ABSENT = -1


@dataclass(frozen=True)
class Device:
    """One OpenCL device under one driver. Sizes are in bytes.

    Attributes:
        index: Its number in `cltune devices`, or -1 if it is known only from stored results.
        id: The same for all devices of one model, under any driver.
        name: Its product name.
        vendor: Such as `"AMD"` or `"NVIDIA"`.
        kind: `"cpu"`, `"apu"` or `"dgpu"`.
        architecture: Such as `"gfx1103"` or `"Hopper sm_90"`.
        compute_capability: NVIDIA's, such as 90 for `sm_90`. Other devices have 0.
        driver: The platform's name and the driver's version.
        compute_units: Its cores or multiprocessors.
        vector_width: The number of floats in its native vector.
        max_group_size: The most work-items in a work-group.
        local_memory: The local memory of a work-group.
        constant_memory: The largest constant buffer.
        global_memory: All of its memory.
        max_buffer: The largest buffer.
        float64: Whether it has double precision.
        max_image: The most rows and columns of an image, or zeros if it has no images.
        memory: Each memory strategy that it offers, with the most bytes for one direction.
        fault: Why it cannot be used, or `""`. Only `devices` checks that.
        timer_fault: What is wrong with its event timer, or `""`. Only `devices` checks that.
    """

    index: int
    id: str
    name: str
    vendor: str
    kind: Kind
    kind_reason: str
    architecture: str
    driver: str
    compute_units: int
    vector_width: int
    max_group_size: int
    max_group_shape: tuple[int, ...]
    local_memory: int
    constant_memory: int
    global_memory: int
    cache: int
    max_buffer: int
    float64: bool
    max_image: tuple[int, int]
    memory: Mapping[str, int] = field(hash=False)
    # The index of its platform and its index there, as the OpenCL loader numbers them.
    position: tuple[int, int]
    # The shortest `--device` value that names this device and no other.
    selector: str = ""
    standing: Standing = "native"
    fault: str = ""
    timer_fault: str = field(default="", compare=False)
    # Differs between the devices of one machine. It is the PCI address, if the driver gives one.
    slot: str = ""
    # In a cluster: its machine's identity and name, and the Dask workers that can see it.
    machine: str = ""
    host: str = ""
    workers: tuple[str, ...] = ()
    # The work-items that run in step: a warp or a wavefront.
    group_multiple: int = field(default=1, compare=False)

    @property
    def model(self) -> tuple[str, str]:
        """Devices with the same model share a search."""
        return self.id, self.driver

    @property
    def is_here(self) -> bool:
        """Whether this process can run kernels on it."""
        return self.index != ABSENT and not self.workers

    @property
    def place(self) -> tuple[str, str]:
        """The hardware that must be otherwise idle during a timing."""
        return self.machine, "host" if self.shares_host else self.slot

    @property
    def pci_numbers(self) -> tuple[int, ...]:
        """NVIDIA's domain, bus and slot, or AMD's function, bus and device. Otherwise none."""
        parts = self.slot.split("-")
        return tuple(int(part, 16) for part in parts[1:]) if parts[0] == "pci" else ()

    @property
    def compute_capability(self) -> int:
        _, mark, number = self.architecture.rpartition("sm_")
        return int(number) if mark and number.isdecimal() else 0

    @property
    def shares_host(self) -> bool:
        """Whether work on the host's cores disturbs a timing."""
        return self.kind != "dgpu"

    @property
    def cuts_loops(self) -> bool:
        """Mesa's llvmpipe silently ends a work-item's loops after 65,535 iterations in total."""
        return "llvmpipe" in self.name

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"


Selector = Device | str | int | None
Selectors = Selector | Sequence[Device | str | int]


class NoSuchDeviceError(RequestError):
    """Holds the devices that are present, so that a command can suggest one."""

    def __init__(self, cause: str, present: Sequence[Device], advice: str = "") -> None:
        self.cause, self.present, self.advice = cause, present, advice
        self.alternative = preferred(present)[0].selector
        super().__init__(self.explain(f"device={self.alternative!r}"))

    def explain(self, remedy: str) -> str:
        lines = [
            f"  {device.index}  {device}" + (f", unusable: {device.fault}" if device.fault else "")
            for device in self.present
        ]
        if self.advice:
            lines.append(self.advice)
        return "\n".join([f"{self.cause} The devices here are:", *lines, f"Try: {remedy}"])


def preferred(devices: Sequence[Device]) -> list[Device]:
    """The one order in which devices are chosen. A GPU goes before a CPU, even through a layer."""

    def drawbacks(device: Device) -> tuple[int, ...]:
        return (
            bool(device.fault),
            device.standing == "emulated",
            device.standing == "accelerator",
            device.kind == "cpu",
            device.standing == "layered",
            KINDS.index(device.kind),
        )

    return sorted(devices, key=drawbacks)


def without_stand_ins(devices: Sequence[Device]) -> list[Device]:
    """Leaves out an emulator beside a real device, and a layered GPU beside a native one."""

    def replaces(other: Device, device: Device) -> bool:
        if other.fault or other.machine != device.machine:
            return False
        if device.standing == "layered":
            return other.standing == "native" and other.kind != "cpu"
        return device.standing == "emulated" and other.standing != "emulated"

    return [device for device in devices if not any(replaces(other, device) for other in devices)]


def one_of_each_model(devices: Sequence[Device]) -> list[Device]:
    """The preferred ones first."""
    first: dict[tuple[str, str], Device] = {}
    for device in preferred(devices):
        first.setdefault(device.model, device)
    return [*first.values()]


def as_list(selectors: Selectors) -> list[Device | str | int]:
    if isinstance(selectors, Device | str | int):
        return [selectors]
    return list(selectors or ())


def _folded(selector: object) -> str:
    return "" if selector is None else str(selector).strip().casefold()


def is_all(given: object) -> bool:
    return isinstance(given, str) and _folded(given) == "all"


def is_fastest(given: object) -> bool:
    return isinstance(given, str) and _folded(given) == "fastest"


def pair_named(given: object, present: Callable[[], Sequence[Device]]) -> tuple[str, str] | None:
    """The two selectors in "cpu+gpu". None for a name that has a plus, as in "gfx90a:xnack+"."""
    if not (isinstance(given, str) and "+" in given):
        return None
    text = _folded(given)
    sides = [side.strip() for side in text.split("+")]
    if not all(sides) or any(_is_part_of_name(text, device) for device in present()):
        return None
    if len(sides) > 2:
        raise RequestError(f"{given!r} names {len(sides)} devices. At most two can share a call.")
    return sides[0], sides[1]


def is_index(selector: Selector) -> bool:
    """An index has one or two digits. A longer number, such as 4090, is part of a name."""
    text = _folded(selector)
    return text.isdecimal() and len(text) < 3


def kinds_named(selector: Selector) -> tuple[str, ...]:
    """The kinds that a selector asks for. There are none if it is a name, an id or an index."""
    text = _folded(selector)
    if text == "gpu":
        return ("dgpu", "apu")
    return (text,) if text in KINDS else ()


def matching(selector: Selector, present: Sequence[Device]) -> list[Device]:
    """Returns the matching devices, the preferred one first. Raises if there are none."""
    if isinstance(selector, Device):
        return matching(selector.id, present) if selector.index == ABSENT else [selector]
    text = _folded(selector)
    if not text:
        found = list(present)
    elif kinds := kinds_named(text):
        found = [device for device in present if device.kind in kinds]
    elif is_index(text):
        found = [device for device in present if device.index == int(text)]
    else:
        found = _named(text, present)
    if found:
        return preferred(found)
    if is_fastest(text):
        cause = f"{shell.quote(text)} is taken only by load and best."
    elif pair_named(text, lambda: present):
        cause = f"{shell.quote(text)} is taken only by load, and by a search of one space and size."
    else:
        cause = f"No device matches {shell.quote(text)}."
    advice = ""
    if kinds_named(text):
        whose = "CPU" if text == "cpu" else "GPU"
        advice = f"The {whose}'s OpenCL runtime may be missing. {machine.runtime_advice()}"
    raise NoSuchDeviceError(cause, present, advice)


def _named(text: str, present: Sequence[Device]) -> list[Device]:
    """Matches an id or a whole name, or else a part of a name. Raises if several models fit."""
    found = [device for device in present if text in (device.id, device.name.casefold())]
    found = found or [device for device in present if _is_part_of_name(text, device)]
    # One GPU can have another id under a layered or a broken driver.
    working = {device.name for device in found if not device.fault}
    meant = [d for d in without_stand_ins(found) if not (d.fault and d.name in working)]
    if len({device.id for device in meant}) > 1:
        raise NoSuchDeviceError(f"Several devices match {shell.quote(text)}.", present)
    return found


def _is_part_of_name(text: str, device: Device) -> bool:
    return text in f"{device.name} {device.architecture}".casefold()
