"""Which stored results a comparison or a report covers, and how its text refers to them.

Devices get short names, and other searches are named by the options that select them.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from tuner.errors import RequestError
from tuner.frontends import catalog
from tuner.hardware.device import Device, Selectors, as_list, kinds_named
from tuner.hardware.identity import Facts, model_name
from tuner.objective import objective_rank
from tuner.reporting.review import Review, Reviews
from tuner.runtime.devices import as_stored
from tuner.space.space import BaseSpace
from tuner.store.location import PathLike
from tuner.store.own_results import SearchOrRule, older_versions, own_results
from tuner.store.reader import Reader
from tuner.store.records import AnyStored, Chip, StoredDevice, StoredSearch
from tuner.store.selection import (
    SearchFilter,
    Stored,
    as_words,
    in_order,
    kind,
    label,
    of_device,
    options_of,
    require_device,
)
from tuner.system import shell
from tuner.text import listed

ShortNames = Mapping[Chip, str]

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

    def older_on_other_devices(
        self, searches: Sequence[StoredSearch], own: Sequence[AnyStored]
    ) -> list[StoredSearch]:
        """A device stays in a comparison, though it was last searched before the space changed."""
        if not (self.space and self.is_particular):
            return []
        chips = {each.chip for each in own}
        return older_versions(self.space, [s for s in searches if s.chip not in chips])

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


# Searches that are compared


class Selection(NamedTuple):
    # One for each device and driver.
    reviews: list[Review]
    # Describes the devices that are not among them.
    missing: list[str]
    # Describes the other stored searches.
    others: list[str]


def reviews_to_compare(reader: Reader, scope: ReportScope) -> Selection:
    assert scope.name is not None
    every = reader.require(scope.name)
    stored = scope.of_the_space(every, scope.wanted.template)
    stored += scope.older_on_other_devices(every, stored)
    ordered = scope.of_the_devices(stored, f"search of {scope.name}")
    searches = [search for search in stored if search in ordered]
    groups = comparable(searches, scope.space)
    if not groups:
        raise RequestError(f"No config of {scope.name} has worked yet. Search again.")
    admitted = scope.wanted.among([search for group in groups for search in group])
    chosen = side_by_side([search for search in searches if search in admitted], scope.space)
    reviews = Reviews(stored, scope.space, reader.probes())
    found = [reviews.of(search) for search in ordered if search in chosen]
    missing, others = _not_chosen(searches, groups, found)
    return Selection(found, missing + scope.of_unknown_kind(stored), others)


def is_yours(stored: AnyStored) -> bool:
    """Whether cltune measured it for the user. Another tuner's device has no kind."""
    return bool(stored.device.kind) and not stored.is_shipped


def conditions_of(search: StoredSearch) -> tuple[object, ...]:
    """Times compare like for like only between searches that agree in these."""
    return search.size, search.objective, search.fingerprint


def _unlikeness(search: StoredSearch, other: StoredSearch) -> tuple[float, ...]:
    """A sort key. The type counts most, and the version of the source least."""
    size, dims = search.size, other.size.dims
    return (
        size.dtype != other.size.dtype,
        size.distance(dims) if size.is_comparable(dims) else math.inf,
        search.objective != other.objective,
        search.fingerprint != other.fingerprint,
    )


def comparable(
    searches: Sequence[StoredSearch], space: BaseSpace | None
) -> list[list[StoredSearch]]:
    """Groups the searches that have winners by their conditions, the most telling group first.

    A group has one search for each device and driver.
    """
    won = [search for search in searches if next(search.candidates(), None)]
    groups: dict[tuple[object, ...], dict[Chip, StoredSearch]] = defaultdict(dict)
    for search in won:
        groups[conditions_of(search)].setdefault(search.chip, search)
    yours = [search for search in won if is_yours(search)]

    def rank(group: Sequence[StoredSearch]) -> tuple[object, ...]:
        first = group[0]
        return (
            # Several devices, with the user's own or imported results, or else nearest to those.
            len(group) == 1,
            not any(map(is_yours, group)),
            all(search.starter for search in group),
            min((_unlikeness(first, search) for search in yours), default=()),
            -len(group),
            # Then what a search without options would run.
            not (space and first.fingerprint == space.fingerprint),
            not (space and first.size.dims == space.dims),
            not (space and first.size.dtype == space.size().dtype),
            objective_rank(first.objective),
        )

    return sorted((list(group.values()) for group in groups.values()), key=rank)


def side_by_side(searches: Sequence[StoredSearch], space: BaseSpace | None) -> list[StoredSearch]:
    """Returns the most telling group, with the nearest search of each device of the user's."""
    groups = comparable(searches, space)
    if not groups:
        return []
    chosen = {search.chip: search for search in groups[0]}
    yours = [search for group in groups for search in group if is_yours(search)]
    for search in sorted(yours, key=lambda search: _unlikeness(search, groups[0][0])):
        if search.chip not in chosen or not is_yours(chosen[search.chip]):
            chosen[search.chip] = search
    return list(chosen.values())


def typical(reviews: Sequence[Review]) -> Review:
    """Returns one with the commonest conditions. In a tie, the user's own counts as differing."""
    counts = Counter(conditions_of(review.search) for review in reviews)
    return max(reviews, key=lambda r: (counts[conditions_of(r.search)], not is_yours(r.search)))


def as_addressed(searches: Sequence[StoredSearch], names: ShortNames) -> ShortNames:
    """Among other people's devices, the user's EPYC is called "your EPYC"."""
    if all(map(is_yours, searches)):
        return names
    yours = [search.chip for search in searches if is_yours(search)]
    return {**names, **{chip: f"your {names[chip]}" for chip in yours}}


def _not_chosen(
    searches: Sequence[StoredSearch],
    groups: Sequence[Sequence[StoredSearch]],
    found: Sequence[Review],
) -> tuple[list[str], list[str]]:
    """Describes the devices that are missing from a comparison, and the other searches."""
    usual, chosen = typical(found).search, [review.search for review in found]
    names = as_addressed(searches, short_names(searches))
    shown = {search.chip for search in chosen if not search.is_shipped}
    missing, others = [], []
    for group in groups:
        rest = [search for search in group if search not in chosen]
        if not rest or conditions_of(rest[0]) == conditions_of(usual):
            continue
        absent = [search for search in rest if not search.is_shipped and search.chip not in shown]
        if absent:
            missing.append(_left_out(absent, usual, names))
            shown |= {search.chip for search in absent}
        else:
            others.append(_left_out(rest, usual, names))
    failed = (s for s in searches if not s.is_shipped and s.chip not in shown and s.trials(1))
    missing += dict.fromkeys(f"{label(search)}: no config worked" for search in failed)
    shown |= {search.chip for search in chosen}
    shipped = (search for search in searches if search.is_shipped and search.chip not in shown)
    if unshown := dict.fromkeys(names[search.chip] for search in shipped):
        missing.append(f"{listed(unshown)}: no such search ships with cltune")
    return _abridged(missing), _abridged(others)


def _abridged(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[:_MOST_LINES], f"{len(lines) - _MOST_LINES} more sets of searches"]


def differences(search: StoredSearch, usual: StoredSearch) -> dict[str, str]:
    """The options that select a search, of those in which it differs from the usual one."""
    shown = options_of(usual)
    return {name: text for name, text in options_of(search).items() if text != shown[name]}


def _left_out(group: Sequence[StoredSearch], usual: StoredSearch, names: ShortNames) -> str:
    """Describes a group of searches, with the options that would select it."""
    other = differences(group[0], usual)
    devices = ", ".join(names[search.chip] for search in group)
    return f"Another {' and '.join(other)}, on {devices}: {as_words(other)}"


# Suggested commands


@dataclass(frozen=True)
class Commands:
    """Writes the commands that are suggested, complete enough to be run as they are."""

    # As the user gave it, or None for the default one.
    db: PathLike
    # True if `compare` picks the searches at hand without any option.
    is_default_choice: bool = False

    def line(self, command: str, *flags: str, **options: str) -> str:
        return shell.cltune(command, *flags, **options, db=self.db)

    def probe(self, device: StoredDevice) -> str:
        return self.line("probe", device=device.id)

    def search(self, space: BaseSpace, like: StoredSearch, device: str = "") -> str:
        """Searches under the same conditions, by default on the machine's strongest device."""
        size = like.size
        return self.line(
            "search",
            space=space.origin,
            device=device,
            size="" if size.dims == space.dims else size.text,
            dtype="" if size.dtype == space.size().dtype else size.dtype,
            objective="" if like.objective == "call" else like.objective,
        )

    def measure(self, space: BaseSpace, searches: Sequence[StoredSearch]) -> str:
        """Selects these searches again, by the conditions that all of them share."""
        options = {} if self.is_default_choice else options_of(searches[0])
        for search in searches:
            for name in differences(search, searches[0]):
                options.pop(name, None)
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


def short_names(stored: Iterable[AnyStored]) -> dict[Chip, str]:
    """Gives each device and driver a name that none of the others has."""
    chips = {each.chip: each for each in stored}
    parts = {chip: [_product(each.device)] for chip, each in chips.items()}
    for detail in _DETAILS:
        by_name: dict[tuple[str, ...], list[Chip]] = defaultdict(list)
        for chip, own in parts.items():
            by_name[tuple(own)].append(chip)
        for group in by_name.values():
            details = {chip: detail(chips[chip]) for chip in group}
            if len(set(details.values())) == 1:
                continue
            for chip, text in details.items():
                if text:
                    parts[chip].append(text)
    return {
        chip: f"{name} ({', '.join(rest)})" if rest else name
        for chip, (name, *rest) in parts.items()
    }
