"""Gives a model of device one name and one id, whichever driver describes it."""

import hashlib
import re
from dataclasses import dataclass
from typing import NamedTuple

from tuner.hardware.device import Kind

VENDOR_WORDS = {
    "AMD": ("amd", "authenticamd", "advanced micro"),
    "Intel": ("intel", "genuineintel"),
    "NVIDIA": ("nvidia",),
    "Apple": ("apple",),
    "Arm": ("arm",),
    "Qualcomm": ("qualcomm",),
}
# Three letters could be a part of another word, so those must stand alone.
VENDORS = {
    name: re.compile("|".join(rf"\b{word}\b" if len(word) == 3 else word for word in words), re.I)
    for name, words in VENDOR_WORDS.items()
}
POCL = re.compile(r"^(?:pthread|cpu|basic)(?:-[a-z0-9_]+(?=-))*-")
ROCM = re.compile(r"(gfx[0-9a-f]+)[-:+]")
MESA = re.compile(r"(.*?) ?\(([^()]*\b(?:LLVM|DRM) \d[^()]*)\)")
MESA_PART = re.compile(r"(?:^|, )(?!(?:radeonsi|ACO)(?:, |$))([A-Za-z]\w*)(?=, |$)")
# AMD's chips by ROCm's name, with the names that Mesa and AMD's older drivers have for them.
_AMD_CHIPS = {
    "gfx600": "tahiti",
    "gfx601": "pitcairn capeverde verde",
    "gfx602": "oland hainan",
    "gfx700": "kaveri spectre spooky",
    "gfx701": "hawaii",
    "gfx703": "kabini kalindi mullins",
    "gfx704": "bonaire",
    "gfx801": "carrizo",
    "gfx802": "tonga iceland",
    "gfx803": "fiji polaris10 polaris11 polaris12 vegam ellesmere baffin",
    "gfx810": "stoney",
    "gfx900": "vega10",
    "gfx902": "raven picasso",
    "gfx904": "vega12",
    "gfx906": "vega20",
    "gfx908": "arcturus mi100",
    "gfx909": "raven2",
    "gfx90a": "aldebaran mi200",
    "gfx90c": "renoir",
    "gfx1010": "navi10",
    "gfx1011": "navi12",
    "gfx1012": "navi14",
    "gfx1030": "navi21 sienna_cichlid",
    "gfx1031": "navi22 navy_flounder",
    "gfx1032": "navi23 dimgrey_cavefish",
    "gfx1033": "vangogh",
    "gfx1034": "navi24 beige_goby",
    "gfx1035": "rembrandt yellow_carp",
    "gfx1036": "raphael_mendocino gfx1037",
    "gfx1100": "navi31",
    "gfx1101": "navi32",
    "gfx1102": "navi33",
    "gfx1103": "phoenix phoenix2 hawk_point1 hawk_point2 gfx1103_r1 gfx1103_r2",
    "gfx1150": "strix1",
    "gfx1151": "strix_halo",
    "gfx1152": "krackan1",
    "gfx1200": "navi44",
    "gfx1201": "navi48",
}
CHIP_OF = {name: chip for chip, names in _AMD_CHIPS.items() for name in names.split()}
# From RDNA on, Mesa counts compute units, but AMD's drivers count pairs of them by default. This is
# the most pairs that a product with each chip has. A higher count must be of single units.
MOST_PAIRS = {
    **{"gfx1010": 20, "gfx1011": 20, "gfx1012": 12, "gfx1030": 40, "gfx1031": 20, "gfx1032": 16},
    **{"gfx1033": 4, "gfx1034": 8, "gfx1035": 6, "gfx1036": 1, "gfx1100": 48, "gfx1101": 30},
    **{"gfx1102": 16, "gfx1103": 6, "gfx1150": 8, "gfx1151": 20, "gfx1152": 4},
    **{"gfx1200": 16, "gfx1201": 32},
}
# ROCm 4 mistakes Renoir for Raven, and reports this many compute units too many.
RENOIR_SURPLUS = 20

# PoCL calls one Arm core "pthread-cortex-a76", "cpu--cortex-a76" or "cpu-cortex-a76-0xd0b".
# `model_name` leaves "a76", "-cortex-a76" and "0xd0b" of those, and databases hold these names.
CPU_CORE = re.compile(r"-?(?:cortex-|neoverse-|x-gene-)?(.*)")
# Arm's cores by their part numbers. Other vendors use the same numbers for other cores.
ARM_CORES = {
    **{"0xc05": "a5", "0xc07": "a7", "0xc08": "a8", "0xc09": "a9", "0xc0e": "a17", "0xc0f": "a15"},
    **{"0xd01": "a32", "0xd03": "a53", "0xd04": "a35", "0xd05": "a55", "0xd07": "a57"},
    **{"0xd08": "a72", "0xd09": "a73", "0xd0a": "a75", "0xd0b": "a76", "0xd0c": "n1"},
    **{"0xd0d": "a77", "0xd40": "v1", "0xd41": "a78", "0xd42": "a78ae", "0xd44": "x1"},
    **{"0xd46": "a510", "0xd47": "a710", "0xd48": "x2", "0xd49": "n2", "0xd4b": "a78c"},
    **{"0xd4d": "a715", "0xd4e": "x3", "0xd4f": "v2", "0xd80": "a520", "0xd81": "a720"},
}
# Where PoCL cannot read the processor's name, as on macOS, it gives that of its own backend.
POCL_BACKENDS = {"pthread": "cpu", "basic": "minimal"}

# The platforms whose driver version is known to change with each update.
VERSIONED_PLATFORMS = re.compile(
    r"NVIDIA CUDA|AMD Accelerated|Intel|Portable Computing Language|rusticl|Clover"
)
PLATFORM_BUILD = re.compile(r"(?:OpenCL \d+\.\d+ ?)?(.*)")

GFX = re.compile(r"gfx[0-9a-f]{3,4}")
# Mesa: "board (chip)", or "amd chip" for a board that it does not know.
MESA_CHIP = re.compile(r".*\((\w+)\)|amd (\w+)")
# Intel's drivers may append "[0x9a49]". Mesa prepends "Mesa", and appends a part like "(TGL GT2)".
DECORATED = re.compile(r"(?:mesa )?((?:intel|apple).*?)(?: \[0x\w+\]| \(\w+(?: [\w.]+)?\))?")


@dataclass(frozen=True)
class Facts:
    """What a driver reports about a device. A fact that it does not report is None."""

    name: str | None
    board: str | None = None
    vendor: str | None = None
    type: str | None = None
    unified_memory: bool | None = None
    nvidia_integrated: bool | None = None
    compute_capability: str | None = None
    compute_units: int | None = None
    global_memory: int | None = None


class Model(NamedTuple):
    """The facts that tell one model of device from another. The name is in lower case."""

    vendor: str
    name: str
    compute_units: int | None
    # Zero unless the device has memory of its own.
    gibibytes: int
    is_cpu: bool

    @property
    def id(self) -> str:
        """For a `canonical` model, this is the same under any driver."""
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:12]


def chip_name(name: str) -> str:
    return CHIP_OF.get(name.casefold(), name.casefold())


def canonical(model: Model) -> Model:
    """Returns the model as ROCm, PoCL, and NVIDIA's and Intel's current drivers name it."""
    mesa = MESA_CHIP.fullmatch(model.name)
    chip = chip_name(mesa[1] or mesa[2] if mesa else model.name)
    if GFX.fullmatch(chip):
        return _of_amd_chip(model, chip, from_mesa=bool(mesa))
    if model.is_cpu:
        return _of_cpu(model)
    if model.vendor == "NVIDIA":
        name = model.name.removeprefix("nvidia ")
        prefix = "" if name.startswith(("tesla", "quadro")) else "nvidia "
        return model._replace(name=prefix + name)
    plain = DECORATED.fullmatch(model.name)
    # Many chips are called "Intel(R) Graphics". Only the appended part tells them apart.
    if plain and plain[1] != "intel(r) graphics":
        return model._replace(name=plain[1])
    return model


def _of_cpu(model: Model) -> Model:
    name = CPU_CORE.sub(r"\1", model.name)
    name = POCL_BACKENDS.get(name, name)
    if model.vendor == "Arm":
        name = ARM_CORES.get(name, name)
    # Intel's runtime names itself as the vendor of AMD's processors too.
    return model._replace(name=name, vendor="AMD" if name.startswith("amd ") else model.vendor)


def _of_amd_chip(model: Model, chip: str, from_mesa: bool) -> Model:
    units = model.compute_units
    if units and chip in ("gfx902", "gfx90c") and units > RENOIR_SURPLUS:
        chip, units = "gfx90c", units - RENOIR_SURPLUS
    is_rdna = len(chip) == len("gfx1010")
    if units and is_rdna and (from_mesa or units > MOST_PAIRS.get(chip, units)):
        units = (units + 1) // 2
    return model._replace(vendor="AMD", name=chip, compute_units=units)


def tidy(text: str | None) -> str:
    return " ".join((text or "").replace("\0", " ").split())


def model_name(facts: Facts) -> str:
    """The device's name without the parts that a driver update changes."""
    name = tidy(facts.name) or tidy(facts.board)
    # PoCL: "pthread-haswell-AMD EPYC", later "cpu-haswell-AMD EPYC".
    name = POCL.sub("", name)
    # ROCm: "gfx902-xnack", "gfx902:xnack+".
    name = rocm[1] if (rocm := ROCM.match(name)) else name
    # Mesa: "(radeonsi, renoir, LLVM 18.1.8, DRM 3.54, 6.6.62)". Only the chip stays.
    mesa = MESA.fullmatch(name)
    if mesa:
        chip = MESA_PART.search(mesa[2])
        return f"{mesa[1]} ({chip[1].lower()})" if chip else mesa[1]
    return name


def vendor_name(facts: Facts) -> str:
    said = tidy(facts.vendor) or f"{tidy(facts.name)} {tidy(facts.board)}"
    known = (name for name, pattern in VENDORS.items() if pattern.search(said))
    return next(known, tidy(facts.vendor))


def driver_name(platform: str, platform_version: str, driver_version: str) -> str:
    """Returns a text that changes when the driver is updated.

    Apple's driver version is always "1.2 1.0", and that of Arm's Mali is just OpenCL's. They give
    their build in the platform's version.
    """
    name = tidy(f"{platform} {driver_version}")
    build = PLATFORM_BUILD.sub(r"\1", tidy(platform_version))
    if VERSIONED_PLATFORMS.match(name) or build in name:
        return name
    return f"{name} {build}"


def as_reported(facts: Facts, detected: Kind) -> Model:
    """Returns the model as its own driver names it."""
    # Cards with one name come with different memory sizes. Shared memory is left out: it varies.
    gibibytes = round((facts.global_memory or 0) / 2**30) if detected == "dgpu" else 0
    name = model_name(facts).casefold()
    return Model(vendor_name(facts), name, facts.compute_units, gibibytes, detected == "cpu")
