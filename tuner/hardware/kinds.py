"""Tells a device's kind and architecture from its facts, and keeps the user's overrides."""

import json
import os
import re
from pathlib import Path

import platformdirs

from tuner.errors import RequestError
from tuner.hardware.device import KINDS, Facts, Kind, model_name, tidy, vendor_name

# ROCm before 6.2 denies unified memory on real APUs, so these must be known by name.
_INTEGRATED_CHIPS = re.compile(
    r"\b(gfx(?:70[03]|705|801|810|90[29c]|1013|103[356]|1103|115\d)"
    r"|beavercreek|winterpark|loveland|devastator|scrapper|spectre|spooky|kalindi|mullins"
    r"|kaveri|kabini|carrizo|bristol|stoney|raven2?|picasso|renoir|lucienne|cezanne|vangogh"
    r"|rembrandt|raphael\w*|mendocino|phoenix\d?|strix\w*)(?![0-9a-z])",
    re.I,
)
_INTEGRATED_BOARDS = re.compile(
    r"Radeon(?:\(TM\))? (?:(?:R\d|RX Vega \d+|Vega \d+) )?Graphics|Radeon HD \d{4}[DG]\b"
    r"|Radeon(?:\(TM\))? (?:[678]\d0M|80\d0S)\b|\bRyzen\b|\bAPU\b"
    r"|Intel.*\b(?:U?HD Graphics|Iris(?!.*\bMAX\b))|Apple M\d|\bMali\b|\bAdreno\b|\bTegra\b",
    re.I,
)
_NAMED_CHIPS = re.compile(r"gfx[0-9a-f]{3}|\((?:radeonsi, )?(?:navi|polaris|vega)\d", re.I)
_POCL_TARGET = re.compile(r"(?:pthread|cpu|basic)((?:-[a-z0-9_]+(?=-))+)")
_NVIDIA_GENERATIONS = {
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
    """The kind, and the reason for it."""
    names = f"{tidy(facts.name)} | {tidy(facts.board)}"
    if facts.type == "CPU":
        return "cpu", "its driver reports a CPU"
    if facts.nvidia_integrated:
        return "apu", "NVIDIA's driver reports an integrated GPU"
    if facts.unified_memory:
        return "apu", "a GPU that reports memory unified with the host's"
    if chip := _INTEGRATED_CHIPS.search(names):
        return "apu", f"{chip[0]} is an integrated architecture"
    # Drivers call any card that they do not know "Radeon Graphics", so a named chip decides.
    named_chip = _NAMED_CHIPS.search(names)
    if not named_chip and (board := _INTEGRATED_BOARDS.search(names)):
        return "apu", f"{board[0]!r} names an integrated GPU"
    return "dgpu", "a GPU with no sign of sharing the host's memory"


def architecture(facts: Facts) -> str:
    """The best name that the facts give, which may be no more than the model's."""
    if capability := facts.compute_capability:
        major = capability.partition(".")[0]
        generation = _NVIDIA_GENERATIONS.get(capability) or _NVIDIA_GENERATIONS.get(major, "")
        return f"{generation} sm_{capability.replace('.', '')}".strip()
    if pocl := _POCL_TARGET.match(tidy(facts.name)):
        return pocl[1][1:]
    name = model_name(facts)
    chip = re.search(r"\((\w+)\)$", name) if vendor_name(facts) == "AMD" else None
    return chip[1] if chip else name


def _overrides_path() -> Path:
    return platformdirs.user_config_path("cltune", appauthor=False) / "kinds.json"


def overrides() -> dict[str, Kind]:
    """The kinds that the user has set, by device id."""
    path = _overrides_path()
    try:
        # `Path.exists` raises for a home folder that may not be read.
        text = path.read_bytes() if os.path.exists(path) else b"{}"  # noqa: PTH110
        kinds: dict[str, Kind] = json.loads(text)
        if all(kind in KINDS for kind in kinds.values()):
            return kinds
    except (ValueError, AttributeError):
        pass
    raise RequestError(f"{path} must map device ids to {', '.join(KINDS)}. Mend it or delete it.")


def override(device_id: str, kind: Kind | None) -> None:
    """Sets a device's kind for this user. None goes back to the detected one."""
    kinds = {**overrides(), device_id: kind}
    path = _overrides_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({key: value for key, value in kinds.items() if value}, indent=2))
