"""Short names for devices, as in "H100" or "EPYC (PoCL 7.1)"."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from tuner.hardware.identity import Facts, model_name
from tuner.store.records import StoredDevice, StoredProbe, StoredRule, StoredSearch

# A device's id and its driver.
DeviceKey = tuple[str, str]
AnyStored = StoredSearch | StoredRule | StoredProbe

_LONGEST = 28
_FILLER = re.compile(
    r"\((?:R|TM)\)|\b(?:Processor|GeForce|Tesla|Instinct|Generation|\d+-Core|\d+th Gen)\b"
    r"|\bCPU\b(?= @| E\d)|@ [\d.]+ ?GHz|\bw(?:ith|/) Radeon.*|[ -](?:SXM\d?|PCIE)?[ -]?\d+ ?GB\b.*"
    r"|(?<=Laptop) GPU|\[0x\w+\]",
    re.I,
)
_DRIVERS = {"Portable Computing Language": "PoCL", "NVIDIA CUDA": "driver", "+debian": ""}


def _product(device: StoredDevice) -> str:
    name = " ".join(_FILLER.sub(" ", model_name(Facts(device.name)).replace("_", " ")).split())
    short = name.removeprefix(f"{device.vendor} ") or device.name
    return short if len(short) <= _LONGEST else f"{short[: _LONGEST - 3]}..."


def _driver(stored: AnyStored) -> str:
    driver = stored.driver
    for words, short in _DRIVERS.items():
        driver = driver.replace(words, short)
    return driver


# What is added to tell devices of one name apart, in this order.
_DETAILS: tuple[Callable[[AnyStored], str], ...] = (
    lambda stored: "" if stored.device.kind else "imported",
    _driver,
    lambda stored: stored.device.architecture,
    lambda stored: stored.device.name,
    lambda stored: stored.driver,
    lambda stored: stored.device.id,
)


def short_names(stored: Iterable[AnyStored]) -> dict[DeviceKey, str]:
    """Gives each device and driver a name that none of the others has."""
    models = {each.model: each for each in stored}
    parts = {model: [_product(each.device)] for model, each in models.items()}
    for detail in _DETAILS:
        namesakes: dict[tuple[str, ...], list[DeviceKey]] = defaultdict(list)
        for model, own in parts.items():
            namesakes[tuple(own)].append(model)
        for group in namesakes.values():
            details = {model: detail(models[model]) for model in group}
            for model in group if len({*details.values()}) > 1 else ():
                parts[model] += filter(None, [details[model]])
    return {
        model: f"{name} ({', '.join(rest)})" if rest else name
        for model, (name, *rest) in parts.items()
    }
