"""A device as plain data, and its identity."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from tuner.hardware.spelling import Model, canonical

Kind = Literal["dgpu", "apu", "cpu"]
# In the order in which a default device is chosen.
KINDS: tuple[Kind, ...] = get_args(Kind)

_VENDOR_WORDS = {
    "AMD": r"\bamd\b|authenticamd|advanced micro",
    "Intel": "intel",
    "NVIDIA": "nvidia",
    "Apple": "apple",
    "Arm": r"\barm\b",
    "Qualcomm": "qualcomm",
}
_VENDORS = {name: re.compile(words, re.I) for name, words in _VENDOR_WORDS.items()}
_POCL = re.compile(r"^(?:pthread|cpu|basic)(?:-[a-z0-9_]+(?=-))*-")
_ROCM = re.compile(r"(gfx[0-9a-f]+)[-:+]")
_MESA = re.compile(r"(.*?) ?\(([^()]*\b(?:LLVM|DRM) \d[^()]*)\)")


@dataclass(frozen=True)
class Facts:
    """What a driver says of a device. None stands for a fact that it does not give."""

    name: str | None
    board: str | None = None
    vendor: str | None = None
    type: str | None = None
    unified_memory: bool | None = None
    nvidia_integrated: bool | None = None
    compute_capability: str | None = None
    compute_units: int | None = None
    global_memory: int | None = None


@dataclass(frozen=True)
class Device:
    """One OpenCL device under one driver. Sizes are in bytes."""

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
    # The most rows and columns of an image object. Zeros where there are none.
    max_image: tuple[int, int]
    # Each memory strategy on offer, with the most bytes that one direction may put in it.
    memory: Mapping[str, int] = field(hash=False)
    # Platform and device, as the OpenCL loader numbers them.
    position: tuple[int, int]
    # The shortest `--device` value that names this device and no other.
    selector: str = ""
    # Why the device cannot be used. Empty when it can, or when nobody has checked.
    fault: str = ""
    # What is wrong with its event timer. Empty when that is sound, or when nobody has checked.
    timer_fault: str = field(default="", compare=False)
    # The id that release 0.1 gave it under this driver.
    former_id: str = field(default="", compare=False)
    # Tells it from the other devices of its machine: its PCI address, where the driver gives that.
    slot: str = ""
    # In a cluster: its machine's identity and name, and the Dask workers that can see it.
    machine: str = ""
    host: str = ""
    workers: tuple[str, ...] = ()

    @property
    def model(self) -> tuple[str, str]:
        """Devices that have this in common share a search."""
        return self.id, self.driver

    @property
    def place(self) -> tuple[str, str]:
        """The hardware that a timing needs to itself."""
        return self.machine, "host" if self.shares_host else self.slot

    @property
    def shares_host(self) -> bool:
        """Whether work on the host's cores disturbs a timing."""
        return self.kind != "dgpu"

    @property
    def cuts_loops(self) -> bool:
        """Mesa's llvmpipe silently ends a work-item's loops after 65,535 turns in all."""
        return self.name.startswith("llvmpipe")

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"


def tidy(text: str | None) -> str:
    return " ".join((text or "").replace("\0", " ").split())


def model_name(facts: Facts) -> str:
    """The device's name without the parts that a driver update changes."""
    name = tidy(facts.name) or tidy(facts.board)
    # PoCL: "pthread-haswell-AMD EPYC", later "cpu-haswell-AMD EPYC".
    name = _POCL.sub("", name)
    # ROCm: "gfx902-xnack", "gfx902:xnack+".
    name = rocm[1] if (rocm := _ROCM.match(name)) else name
    # Mesa: "(radeonsi, renoir, LLVM 18.1.8, DRM 3.54, 6.6.62)". Only the chip stays.
    mesa = _MESA.fullmatch(name)
    if mesa:
        chips = [part for part in mesa[2].split(", ") if re.fullmatch(r"[A-Za-z]\w*", part)]
        chips = [chip.lower() for chip in chips if chip not in ("radeonsi", "ACO")]
        return f"{mesa[1]} ({chips[0]})" if chips else mesa[1]
    return name


def vendor_name(facts: Facts) -> str:
    said = tidy(facts.vendor) or f"{tidy(facts.name)} {tidy(facts.board)}"
    known = (name for name, pattern in _VENDORS.items() if pattern.search(said))
    return next(known, tidy(facts.vendor))


def as_spelt(facts: Facts, detected: Kind) -> Model:
    """The model in its driver's own words."""
    # Cards of one name come with different memory. Shared memory varies with the host's load.
    gibibytes = round((facts.global_memory or 0) / 2**30) if detected == "dgpu" else 0
    name = model_name(facts).casefold()
    return Model(vendor_name(facts), name, facts.compute_units, gibibytes, detected == "cpu")


def identity(facts: Facts, detected: Kind) -> str:
    """The same for one model of device under any driver."""
    return canonical(as_spelt(facts, detected)).id
