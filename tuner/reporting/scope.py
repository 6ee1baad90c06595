"""Which stored results a comparison or a report covers, and how its text refers to them.

Devices get short names, and other searches are named by the options that select them.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from tuner.errors import RequestError
from tuner.frontends import catalog
from tuner.hardware.device import Device, Selectors, as_list, kinds_named
from tuner.hardware.identity import Facts, model_name
from tuner.objective import objective_rank
from tuner.reporting.review import Review, Reviews
from tuner.runtime.devices import as_stored
from tuner.space.space import BaseSpace
from tuner.store.location import PathLike
from tuner.store.own_results import SearchOrRule, own_results
from tuner.store.reader import Reader
from tuner.store.records import AnyStored, DeviceKey, StoredDevice, StoredSearch
from tuner.store.selection import (
    SearchFilter,
    Stored,
    in_order,
    kind,
    label,
    of_device,
    require_device,
)
from tuner.system import shell

_MOST_LINES = 8
_LONGEST_NAME = 28
_FILLER = re.compile(
    r"\((?:R|TM)\)|\b(?:Processor|GeForce|Tesla|Instinct|Generation|\d+-Core|\d+th Gen)\b"
    r"|\bCPU\b(?= @| E\d)|@ [\d.]+ ?GHz|\bw(?:ith|/) Radeon.*|[ -](?:SXM\d?|PCIE)?[ -]?\d+ ?GB\b.*"
    r"|(?<=Laptop) GPU|\[0x\w+\]",
    re.I,
)
_DRIVERS = {"Portable Computing Language": "PoCL", "NVIDIA CUDA": "driver", "+debian": ""}


@dataclass(frozen=True)
class ReportScope:
    """The space, the devices and the conditions that the user asked for."""

    # The space's name, or None if no space was given.
    name: str | None
    # None if only the space's name is known.
    space: BaseSpace | None
    devices: list[Device | str | int]
    wanted: SearchFilter
    # True if only the space's own results count, and not all those under its name.
    is_particular: bool = False

    @classmethod
    def of(cls, space: catalog.SpaceLike | None, devices: Selectors, wanted: SearchFilter) -> Self:
        selectors = [as_stored(selector) or selector for selector in as_list(devices)]
        if space is None:
            return cls(None, None, selectors, wanted)
        known, is_particular = catalog.find(space), catalog.particular(space) is not None
        return cls(known.name if known else str(space), known, selectors, wanted, is_particular)

    def of_the_space(
        self, stored: Sequence[SearchOrRule], template: str | None
    ) -> list[SearchOrRule]:
        """Asking for another `template` selects among all results under the name."""
        space = self.space
        if space and self.is_particular and space.fingerprint.startswith(template or ""):
            return own_results(space, stored)
        return list(stored)

    def of_the_devices(self, stored: Sequence[Stored], what: str) -> list[Stored]:
        """Returns the requested devices' results, in the user's order or else by generation."""
        parts = (require_device(selector, stored, what) for selector in self.devices or ["all"])
        return list(dict.fromkeys(each for part in parts for each in in_order(part)))

    def of_unknown_kind(self, stored: Sequence[Stored]) -> list[str]:
        """Names the devices that a request for a kind leaves out, though they may be of it."""
        if not any(kinds_named(selector) for selector in self.devices):
            return []
        named = [each for selector in self.devices for each in of_device(selector, stored)]
        names = (x.device.name for x in stored if x not in named and not kind(x.device))
        return [
            f"{name}, whose name does not tell its kind: --device {shell.quote(name)}"
            for name in dict.fromkeys(names)
        ]


# Searches that can be compared


def reviews_to_compare(reader: Reader, scope: ReportScope) -> tuple[list[Review], list[str]]:
    """Returns one search for each device and driver, and a description of those left out."""
    assert scope.name is not None
    stored = scope.of_the_space(reader.require(scope.name), scope.wanted.template)
    ordered = scope.of_the_devices(stored, f"search of {scope.name}")
    chosen, left_out = _choose_group([s for s in stored if s in ordered], scope)
    reviews = Reviews(stored, scope.space, reader.probes())
    return [reviews.of(s) for s in ordered if s in chosen], left_out + scope.of_unknown_kind(stored)


def _conditions(search: StoredSearch) -> tuple[object, ...]:
    """Times can be compared only between searches that agree in these."""
    return search.size, search.objective, search.fingerprint


def comparable(
    searches: Sequence[StoredSearch], space: BaseSpace | None
) -> list[list[StoredSearch]]:
    """Groups the searches that have winners by their conditions, the most telling group first.

    A group has one search for each device and driver.
    """
    groups: dict[tuple[object, ...], dict[DeviceKey, StoredSearch]] = defaultdict(dict)
    for search in searches:
        if next(search.candidates(), None):
            groups[_conditions(search)].setdefault(search.model, search)

    def merit(group: Sequence[StoredSearch]) -> tuple[int, ...]:
        return (
            len(group) > 1,
            not all(search.starter for search in group),
            len(group),
            bool(space and group[0].fingerprint == space.fingerprint),
            bool(space and group[0].size.dims == space.dims),
            -objective_rank(group[0].objective),
        )

    return sorted((list(group.values()) for group in groups.values()), key=merit, reverse=True)


def _choose_group(
    searches: Sequence[StoredSearch], scope: ReportScope
) -> tuple[list[StoredSearch], list[str]]:
    """Returns the group of comparable searches to show, and a description of the rest."""
    if not (groups := comparable(searches, scope.space)):
        raise RequestError(f"No config of {searches[0].space} has worked yet. Search again.")
    admitted = scope.wanted.among([group[0] for group in groups])[0]
    chosen = next(group for group in groups if group[0] is admitted)
    others = [group for group in groups if group is not chosen]
    # First list the groups with a device that is missing from the comparison.
    shown = {search.device.id for search in chosen}
    others.sort(key=lambda group: all(search.device.id in shown for search in group))
    lines = [_left_out(group, chosen[0]) for group in others[:_MOST_LINES]]
    if rest := others[_MOST_LINES:]:
        lines.append(
            f"{sum(map(len, rest))} more searches, at other sizes, objectives or templates"
        )
    lines += [
        f"{label(search)}: no config worked"
        for search in searches
        if _conditions(search) == _conditions(chosen[0])
        and all(search.model != other.model for other in chosen)
        and search.trials(1)
    ]
    return chosen, lines


def _left_out(group: Sequence[StoredSearch], chosen: StoredSearch) -> str:
    """Describes a group of searches, with the options that would select it."""
    shown = _options(chosen)
    other = {name: text for name, text in _options(group[0]).items() if text != shown[name]}
    words = [f"--{name} {shell.quote(text)}" for name, text in other.items()]
    names = ", ".join(dict.fromkeys(search.device.name for search in group))
    return f"Another {' and '.join(other)}, on {names}: {' '.join(words)}"


# Options and commands


def _options(search: StoredSearch) -> dict[str, str]:
    """The values of the options that select a search's conditions."""
    return {
        "size": search.size.text,
        "dtype": search.size.dtype,
        "objective": search.objective,
        "template": search.fingerprint,
    }


@dataclass(frozen=True)
class Commands:
    """Writes the commands that are suggested, complete enough to be run as they are."""

    # As the user gave it, or None for the default one.
    db: PathLike

    def line(self, command: str, *flags: str, **options: str) -> str:
        """An option with an empty value is left out."""
        words = ["cltune", command]
        for name, text in options.items():
            if text:
                words += [f"--{name}", text]
        words += flags
        if self.db:
            words += ["--db", os.fspath(self.db)]
        return shell.join(words)

    def probe(self, device: StoredDevice) -> str:
        return self.line("probe", device=device.id)

    def search(self, space: BaseSpace, like: StoredSearch) -> str:
        """Searches under the same conditions on the machine's strongest device."""
        options = {**_options(like), "template": ""}
        return self.line("search", space=space.origin, **options)

    def measure(self, space: BaseSpace, like: StoredSearch) -> str:
        options = {**_options(like), "template": like.fingerprint[:8]}
        return self.line("compare", "--measure", space=space.origin, **options)


# Short names for devices, as in "H100" or "EPYC (PoCL 7.1)"


def _product(device: StoredDevice) -> str:
    name = " ".join(_FILLER.sub(" ", model_name(Facts(device.name)).replace("_", " ")).split())
    short = name.removeprefix(f"{device.vendor} ") or device.name
    return short if len(short) <= _LONGEST_NAME else f"{short[: _LONGEST_NAME - 3]}..."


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
            if len(set(details.values())) == 1:
                continue
            for model, text in details.items():
                if text:
                    parts[model].append(text)
    return {
        model: f"{name} ({', '.join(rest)})" if rest else name
        for model, (name, *rest) in parts.items()
    }
