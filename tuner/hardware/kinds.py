"""Classifies a device by kind, architecture and generation. The user can override the kind."""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import platformdirs

from tuner.errors import RequestError
from tuner.hardware.device import KINDS, Kind, Standing
from tuner.hardware.identity import GFX, Facts, Model, canonical, model_name, tidy, vendor_name
from tuner.system.files import file_exists

# ROCm before 6.2 reports no unified memory on real APUs, so these are recognized by name.
# Each is the start of a word.
INTEGRATED_CHIP_WORDS = (
    "gfx700", "gfx703", "gfx705", "gfx801", "gfx810", "gfx902", "gfx909", "gfx90c", "gfx1013",
    "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx115", "beavercreek", "winterpark", "loveland",
    "devastator", "scrapper", "spectre", "spooky", "kalindi", "mullins", "kaveri", "kabini",
    "carrizo", "bristol", "stoney", "raven", "picasso", "renoir", "lucienne", "cezanne", "vangogh",
    "rembrandt", "raphael", "mendocino", "phoenix", "strix",
)  # fmt: skip
INTEGRATED_CHIPS = re.compile(rf"\b(?:{'|'.join(INTEGRATED_CHIP_WORDS)})[0-9a-z]*", re.I)
INTEGRATED_BOARDS = re.compile(
    r"Radeon(?: ?\(TM\))? (?:(?:R\d|RX Vega \d+|Vega \d+) )?Graphics|Radeon HD \d{4}[DG]\b"
    r"|Radeon(?: ?\(TM\))? (?:[678]\d0M|80\d\dS)\b|\bVega (?:\d|1[01]|Mobile)\b|\bRyzen\b|\bAPU\b"
    r"|\bU?HD Graphics|\bIris\b(?!.*\bMAX\b)"
    r"|\bArc(?: ?\(TM\))? (?:Pro )?(?:Graphics|1\d0[TV]|B3\d0)"
    r"|Apple [AM]\d|\b(?:Mali|Adreno|PowerVR|Tegra|Jetson|Xavier|Orin|Thor|GB10)\b"
    r"|\bsm.(?:32|53|62|72|87|101|110|121)\b",
    re.I,
)
NAMED_CHIPS = re.compile(r"gfx[0-9a-f]{3}|\((?:radeonsi, )?(?:navi|polaris|vega)\d", re.I)
# These run on the host's processor, though most report a GPU or an accelerator.
EMULATOR_WORDS = (
    "emulat",
    "simulator",
    "llvmpipe",
    "softpipe",
    "swiftshader",
    "basic render driver",
)
EMULATORS = re.compile("|".join(EMULATOR_WORDS), re.I)
# Names of platforms and of GPUs. PoCL reaches a GPU through CUDA, Level Zero or Vulkan.
_LAYERS = re.compile(r"OpenCLOn12|\bclvk\b|\bzink\b|\bD3D12\b|\bANGLE\b|Portable Computing", re.I)
POCL_TARGET = re.compile(r"(?:pthread|cpu|basic)((?:-[a-z0-9_]+(?=-))+)")
LAST_CHIP = re.compile(r"\((\w+)\)$")
NVIDIA_GENERATIONS = {
    "3": "Kepler",
    "5": "Maxwell",
    "6": "Pascal",
    "7": "Volta",
    "7.5": "Turing",
    "8": "Ampere",
    "8.9": "Ada",
    "9": "Hopper",
    "10": "Blackwell",
    "12": "Blackwell",
}


def classify(facts: Facts) -> tuple[Kind, str]:
    """Returns the kind of device, and the reason for it."""
    names = f"{tidy(facts.name)} | {tidy(facts.board)}"
    if facts.type == "CPU":
        return "cpu", "its driver reports a CPU"
    if facts.nvidia_integrated:
        return "apu", "NVIDIA's driver reports an integrated GPU"
    if facts.unified_memory:
        return "apu", "a GPU that reports memory unified with the host's"
    if chip := INTEGRATED_CHIPS.search(names):
        return "apu", f"{chip[0]} is an integrated architecture"
    # Drivers call any unknown card "Radeon Graphics". So if the chip is named, that decides.
    named_chip = NAMED_CHIPS.search(names)
    if not named_chip and (board := INTEGRATED_BOARDS.search(names)):
        return "apu", f"{board[0]!r} names an integrated GPU"
    return "dgpu", "a GPU with no sign of sharing the host's memory"


def standing(facts: Facts, platform: str) -> Standing:
    if EMULATORS.search(tidy(facts.name)):
        return "emulated"
    if facts.type == "ACCELERATOR":
        return "accelerator"
    if facts.type == "GPU" and _LAYERS.search(f"{platform} | {facts.name}"):
        return "layered"
    return "native"


def architecture(facts: Facts) -> str:
    """Returns the architecture's name, or the model's name if the facts give nothing better."""
    if capability := facts.compute_capability:
        major = capability.partition(".")[0]
        generation = NVIDIA_GENERATIONS.get(capability) or NVIDIA_GENERATIONS.get(major, "")
        return f"{generation} sm_{capability.replace('.', '')}".strip()
    if pocl := POCL_TARGET.match(tidy(facts.name)):
        return pocl[1][1:]
    name = model_name(facts)
    chip = LAST_CHIP.search(name) if vendor_name(facts) == "AMD" else None
    return chip[1] if chip else name


def _overrides_path() -> Path:
    return platformdirs.user_config_path("cltune", appauthor=False) / "kinds.json"


def overrides() -> dict[str, Kind]:
    """The kinds that the user has set, by device id."""
    path = _overrides_path()
    try:
        kinds: dict[str, Kind] = json.loads(path.read_bytes()) if file_exists(path) else {}
        if all(kind in KINDS for kind in kinds.values()):
            return kinds
    except (ValueError, AttributeError):
        pass
    raise RequestError(f"{path} must map device ids to {', '.join(KINDS)}. Fix it or delete it.")


def overridden_kind(reported: Model, kinds: Mapping[str, Kind]) -> Kind | None:
    """The file may hold the id of the model as its driver reports it, which release 0.1 used."""
    return kinds.get(canonical(reported).id) or kinds.get(reported.id)


def override(reported: Model, kind: Kind | None) -> None:
    """Sets a device's kind for this user. None goes back to the detected one."""
    kinds, device_id = overrides(), canonical(reported).id
    kinds.pop(reported.id, None)
    kinds.pop(device_id, None)
    if kind:
        kinds[device_id] = kind
    path = _overrides_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(kinds, indent=2))


class Generation(NamedTuple):
    vendor: str
    name: str
    # The year of its first products. It orders generations across a vendor's product lines.
    year: int


# The first match counts, so narrower patterns come first.
_GENERATIONS = {
    ("NVIDIA", "Blackwell", 2024): r"blackwell|g?b[123]00|rtx 50[5-9]0",
    ("NVIDIA", "Hopper", 2023): r"hopper|g?h[128]00",
    ("NVIDIA", "Ada", 2022): r"ada|rtx 40[5-9]0|l40?s?",
    (
        "NVIDIA",
        "Ampere",
        2020,
    ): r"ampere|rtx 30[5-9]0|a(?:[18]00|[34]0|10g|[2456][05]00)|nvidia a\d+",
    ("NVIDIA", "Turing", 2018): r"turing|rtx 20[6-8]0|gtx 16\d0|titan rtx|rtx titan|quadro rtx|t4",
    ("NVIDIA", "Volta", 2017): r"volta|g?v100|titan v",
    ("NVIDIA", "Pascal", 2016): r"pascal|gtx 10[3-8]0|p100|titan xp|tesla p\d+",
    ("NVIDIA", "Maxwell", 2014): r"maxwell|gtx (?:9\d0|750|titan x)|tesla m\d+",
    ("NVIDIA", "Kepler", 2012): r"kepler|gtx (?:[67]\d0|titan)|k[248]0[cmx]?",
    ("AMD", "RDNA 4", 2025): r"gfx12\w\w|navi4\d|rx 90\d0",
    ("AMD", "CDNA 4", 2025): r"gfx950|mi35\dx",
    ("AMD", "CDNA 3", 2023): r"gfx94\d|mi3\d\d[ax]?",
    ("AMD", "RDNA 3", 2022): r"gfx11\w\w|navi3\d|phoenix\d?|strix\w*|(?:rx |w)7[5-9]00",
    ("AMD", "CDNA 2", 2021): r"gfx90a|mi2[15]0x?",
    ("AMD", "CDNA", 2020): r"gfx908|mi100",
    ("AMD", "RDNA 2", 2020): r"gfx103\w|navi2\d|vangogh|rembrandt|raphael\w*|(?:rx |w)6[3-9][05]0",
    ("AMD", "RDNA", 2019): r"gfx101\w|navi1\d|(?:rx |w)5[3-7]00",
    ("AMD", "GCN 5", 2017): r"gfx90\w|vega\d*|raven2?|picasso|renoir|cezanne|mi[56]0|radeon vii",
    ("AMD", "GCN 4", 2016): r"gfx803|polaris\d*|ellesmere|baffin|rx [45][5-9]0",
    ("AMD", "GCN 3", 2014): r"gfx8\w\w|fiji|tonga|carrizo|bristol|stoney",
    ("AMD", "GCN 2", 2013): r"gfx7\w\w|hawaii|bonaire|kaveri|kabini|spectre|spooky|kalindi|mullins",
    ("AMD", "GCN", 2012): r"gfx6\w\w|tahiti|pitcairn|capeverde|oland",
    ("AMD", "TeraScale 3", 2010): r"cayman|devastator|scrapper",
    ("AMD", "TeraScale 2", 2009): r"cypress|juniper|turks|beavercreek|winterpark|loveland",
    ("AMD", "Zen 5", 2024): r"znver5",
    ("AMD", "Zen 4", 2022): r"znver4",
    ("AMD", "Zen 3", 2020): r"znver3",
    ("AMD", "Zen 2", 2019): r"znver2",
    ("AMD", "Zen", 2017): r"znver1",
    ("Intel", "Xe2", 2024): r"arc(?:\(tm\))? b\d{3}",
    ("Intel", "Xe-HPG", 2022): r"arc(?:\(tm\))? a\d{3}m?",
    ("Intel", "Xe-LP", 2020): r"iris(?:\(r\))? xe|uhd graphics 7\d0",
    ("Intel", "Gen9", 2015): r"u?hd graphics [56]\d[05]",
}


_CPU_NAMES = re.compile(r"\b(?:znver\d|cpu|xeon|epyc|ryzen \d|\d+-core)\b|core\(tm\)", re.I)
# A brand such as Radeon, Arc or GeForce does not tell, because integrated GPUs have it too.
_CARD_NAMES = re.compile(
    r"\b(?:tesla|quadro|firepro|[gr]tx|gts? \d{3}|mx ?\d{3}|rx ?\d{3}|r9 |pro (?:v|wx? ?)?\d{3}"
    r"|(?:rx|pro) vega|vega (?:56|64|frontier)|hd [5-7][7-9]\d0|data center gpu|xe max"
    r"|arc(?:\(tm\))? pro [ab]\d)",
    re.I,
)
# These generations are mostly cards, but have an APU of such a name.
_DOUBTFUL_NAMES = re.compile(r"\b(?:vega|mi300a|gfx117\d)\b", re.I)


@cache
def kind_by_name(names: str) -> Kind | None:
    """For a device of which another tuner kept only the name. None if that does not tell."""
    words = names.replace("_", " ")
    # ROCm gives an APU's GPU the name of its processor.
    is_processor = _CPU_NAMES.search(words) and not GFX.search(words)
    if is_processor or POCL_TARGET.match(names) or EMULATORS.search(words):
        return "cpu"
    if classify(Facts(words))[0] == "apu":
        return "apu"
    if _CARD_NAMES.search(words) or (generation_of(words) and not _DOUBTFUL_NAMES.search(words)):
        return "dgpu"
    return None


@cache
def generation_of(names: str) -> Generation | None:
    words = names.lower().replace("_", " ")
    for key, pattern in _GENERATIONS.items():
        if re.search(rf"\b(?:{pattern})\b", words):
            return Generation(*key)
    return None
