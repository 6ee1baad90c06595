"""Reads a device's energy: from NVML, or from Linux's powercap and hwmon files."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

from tuner.errors import CltuneError, RequestError
from tuner.hardware.device import Device

T = TypeVar("T")


class BurstLength(NamedTuple):
    # A load must last this long to be measured.
    seconds: float
    # Its start does not count, because clocks and sensors still follow the load before it.
    settling_seconds: float


_POLL_SECONDS = 0.004
# A counter that stands still for this long is taken to be dead, as in many virtual machines.
_PATIENCE_SECONDS = 1.5
# At its power limit, a GPU swings by a fifth about once a second. So a burst spans two swings.
_GPU_BURST = BurstLength(2.0, 0.3)
_CPU_BURST = BurstLength(0.3, 0.1)
# A driver averages the power, for up to a second.
_AVERAGED_BURST = BurstLength(3.0, 1.0)
# The power is the median over the spans between so many first and last moves of a counter.
_ENDS = 3
_CPU_DRIVERS = ("amd_energy", "zenergy")
_GPU_DRIVERS = {"AMD": ("amdgpu",), "INTEL": ("i915", "xe")}
_PCI_VENDORS = {"AMD": "0x1002", "INTEL": "0x8086"}
# Intel's integrated GPU always has this address, and never a sensor in hwmon.
_INTEL_INTEGRATED = "0000:00:02.0"


class _UnavailableError(Exception):
    pass


@dataclass(frozen=True)
class Sensor:
    # Returns joules since any start, or watts if it is not `cumulative`.
    read: Callable[[], float]
    cumulative: bool = True
    # The joules at which it starts again from zero.
    wraps_at: float = float("inf")

    def watts(self, readings: Sequence[tuple[float, float]]) -> float:
        """The mean power, from times and values. A slow counter is exact only when it moves."""
        if not self.cumulative:
            return statistics.fmean(value for _, value in readings)
        moves = [after for before, after in pairwise(readings) if after[1] != before[1]]
        steps = ((after[1] - before[1]) % self.wraps_at for before, after in pairwise(moves))
        totals = [*zip((at for at, _ in moves), accumulate(steps, initial=0), strict=False)]
        # One reading can take 60 ms, so no single one may decide when the counter moved.
        spans = [(a, b) for a in totals[:_ENDS] for b in totals[-_ENDS:] if a < b]
        return statistics.median([(b[1] - a[1]) / (b[0] - a[0]) for a, b in spans] or [0])


@dataclass(frozen=True)
class Meter:
    """Sensors whose sum is the device's energy."""

    # Says where the figures come from, and what they cover.
    source: str
    sensors: Sequence[Sensor]
    burst: BurstLength

    def watts_during(self, load: Callable[[], T]) -> tuple[float, T]:
        """Runs a steady load of at least `burst.seconds`. Returns its mean power and result."""
        readings: list[list[tuple[float, float]]] = [[] for _ in self.sensors]
        ended = threading.Event()

        def watch() -> None:
            ended.wait(self.burst.settling_seconds)
            with suppress(_UnavailableError):
                while not ended.wait(_POLL_SECONDS):
                    for own, counter in zip(readings, self.sensors, strict=True):
                        value = counter.read()
                        own.append((time.perf_counter(), value))

        watcher = threading.Thread(target=watch, name="cltune-energy")
        watcher.start()
        try:
            result = load()
        finally:
            ended.set()
            watcher.join()
        parts = [c.watts(own) if own else 0 for c, own in zip(self.sensors, readings, strict=True)]
        if not 0 < sum(parts) < float("inf"):
            raise CltuneError(
                f"The energy counter ({self.source}) stopped or could not be read. "
                "Trials stored so far are kept. Run the search again."
            )
        return sum(parts), result


def open_meter(device: Device) -> Meter:
    """Raises if the device has no readable counter, with the reason for each that was tried."""
    sources: dict[str, Callable[[], Meter]] = {}
    if device.vendor.upper() == "NVIDIA" and device.kind != "cpu":
        sources["NVML"] = partial(_nvml, device)
    else:
        if device.shares_host:
            sources["powercap"] = _powercap
        sources["hwmon"] = partial(_hwmon, device)
    reasons = []
    for name, source in sources.items():
        try:
            return _if_alive(source())
        except _UnavailableError as error:
            reasons.append(f"\n  {name}: {error}")
    raise RequestError(
        f"The energy of {device} cannot be read. Choose another objective, or fix one of these:"
        + "".join(reasons)
    )


def _if_alive(meter: Meter) -> Meter:
    first, deadline = [c.read() for c in meter.sensors], time.monotonic() + _PATIENCE_SECONDS
    pairs = [*zip(meter.sensors, first, strict=True)]
    while not any(c.read() != value if c.cumulative else c.read() > 0 for c, value in pairs):
        if time.monotonic() > deadline:
            raise _UnavailableError("Its counter stands still, as it may in a virtual machine.")
        time.sleep(_POLL_SECONDS)
    return meter


def _nvml(device: Device) -> Meter:
    try:
        import pynvml
    except ModuleNotFoundError:
        raise _UnavailableError(
            'It needs nvidia-ml-py. In cltune\'s folder, run: pip install ".[energy]"'
        ) from None

    @contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except pynvml.NVMLError as error:
            raise _UnavailableError(f"{error}. Check that nvidia-smi shows the power.") from None

    @explained()
    def read(query: Callable[[object], int]) -> float:
        return query(handle) / 1e3

    with explained():
        pynvml.nvmlInit()
        handles = [*map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))]
        places = [*map(pynvml.nvmlDeviceGetPciInfo, handles)]
    handle = handles[_position(device, [(x.domain, x.bus, x.device) for x in places])]
    joules = Sensor(partial(read, pynvml.nvmlDeviceGetTotalEnergyConsumption))
    try:
        joules.read()
    except _UnavailableError:
        # GPUs before Volta count no energy.
        watts = Sensor(partial(read, pynvml.nvmlDeviceGetPowerUsage), cumulative=False)
        return Meter("NVML's power, of the GPU's board without the host", [watts], _AVERAGED_BURST)
    return Meter("NVML, of the GPU's board without the host", [joules], _GPU_BURST)


def _position(device: Device, addresses: Sequence[tuple[int, int, int]]) -> int:
    """Finds an NVIDIA GPU among domains, buses and devices. OpenCL may order them differently."""
    fitting = list(range(len(addresses)))
    if device.pci_numbers:
        domain, bus, slot = device.pci_numbers
        fitting = [at for at in fitting if addresses[at][1] == bus]
        # An old driver gives no domain. A slot is the device's number, with or without a function.
        for part, wanted in ((0, domain), (2, slot), (2, slot >> 3)):
            fitting = [at for at in fitting if addresses[at][part] == wanted] or fitting
    if len(fitting) != 1:
        raise _UnavailableError(f"It lists {len(addresses)} GPUs, and cannot tell which this is.")
    return fitting[0]


def _sysfs(*parts: str) -> Path:
    return Path(os.environ.get("CLTUNE_SYSFS", "/sys"), *parts)


def _folders(kind: str) -> list[Path]:
    root = _sysfs("class", kind)
    if not (found := sorted(path.parent for path in root.glob("*/name"))):
        raise _UnavailableError(
            f"{root} is empty or missing. Only Linux has it, and seldom in a virtual machine."
        )
    return found


def _text(file: Path) -> str:
    try:
        return file.read_text().strip()
    except PermissionError:
        raise _UnavailableError(
            f"You may not read {file}. An administrator can allow it with chmod a+r."
        ) from None
    except OSError as error:
        raise _UnavailableError(f"Cannot read {file}: {error.strerror}.") from None


def _millionths(file: Path) -> float:
    if not (text := _text(file)).isdecimal():
        raise _UnavailableError(f"{file} holds no number.")
    return int(text) / 1e6


def _powercap() -> Meter:
    """The other zones are parts of a package, or count it a second time."""
    zones = {zone: _text(zone / "name") for zone in _folders("powercap") if "mmio" not in zone.name}
    packages = [zone for zone, name in zones.items() if name.startswith("package")]
    memory = [zone for zone, name in zones.items() if name == "dram"]
    if not packages:
        raise _UnavailableError("It has no zone for a processor's package.")
    sensors = [
        Sensor(
            partial(_millionths, zone / "energy_uj"),
            wraps_at=_millionths(zone / "max_energy_range_uj"),
        )
        for zone in packages + memory
    ]
    covered = "the whole processor and its memory" if memory else "the whole processor"
    return Meter(f"powercap, of {covered}", sensors, _CPU_BURST)


def _chips(drivers: Sequence[str]) -> list[Path]:
    if not (chips := [chip for chip in _folders("hwmon") if _text(chip / "name") in drivers]):
        raise _UnavailableError(f"It has no sensor of {' or '.join(drivers) or 'this vendor'}.")
    return chips


def _socket_files() -> list[Path]:
    labels = (label for chip in _chips(_CPU_DRIVERS) for label in chip.glob("energy*_label"))
    sockets = (label for label in labels if _text(label).startswith("Esocket"))
    return [label.with_name(label.name.replace("label", "input")) for label in sockets]


def _gpu_files(device: Device) -> list[Path]:
    vendor = device.vendor.upper()
    if device.standing == "accelerator" or (vendor == "INTEL" and device.shares_host):
        raise _UnavailableError("It has a sensor only for a discrete GPU, or for AMD's APU.")
    chips = _chips(_GPU_DRIVERS.get(vendor, ()))
    if device.pci_numbers:
        function, bus, number = device.pci_numbers
        # AMD's driver gives no domain.
        address = f":{bus:02x}:{number:02x}.{function}"
        chips = [chip for chip in chips if (chip / "device").resolve().name.endswith(address)]
        if not chips:
            raise _UnavailableError(f"It has no sensor of the GPU at PCI address {address[1:]}.")
    # Without an address, even an only sensor may be that of another GPU.
    if len(chips) > 1 or (not device.pci_numbers and len(_pci_gpus(vendor)) > 1):
        raise _UnavailableError("Several GPUs fit, and the driver does not tell which this is.")
    names = ("energy1_input", "power1_input", "power1_average")
    return [file for file in (chips[0] / name for name in names) if file.exists()][:1]


def _pci_gpus(vendor: str) -> list[Path]:
    """The vendor's GPUs that could have a sensor. Class 3 is that of display controllers."""
    return [
        folder
        for folder in _sysfs("bus", "pci", "devices").glob("*")
        if _text(folder / "class").startswith("0x03")
        and _text(folder / "vendor") == _PCI_VENDORS[vendor]
        and (vendor, folder.name) != ("INTEL", _INTEL_INTEGRATED)
    ]


def _hwmon(device: Device) -> Meter:
    is_cpu = device.kind == "cpu"
    files = _socket_files() if is_cpu else _gpu_files(device)
    if not files:
        raise _UnavailableError("The device's sensor has no file of energy or power.")
    counts = files[0].name.startswith("energy")
    sensors = [Sensor(partial(_millionths, file), counts) for file in files]
    covered = "the whole processor" if device.shares_host else "the GPU without the host"
    gpu_burst = _GPU_BURST if counts else _AVERAGED_BURST
    return Meter(f"hwmon, of {covered}", sensors, _CPU_BURST if is_cpu else gpu_burst)
