"""Picks the stored searches that can be compared with each other, and says which are left out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tuner.errors import RequestError
from tuner.hardware.device import Device, Selectors, as_list, kinds_named
from tuner.objective import objective_rank
from tuner.runtime.devices import as_stored
from tuner.space import catalog
from tuner.space.space import Space
from tuner.store.own_results import Result, own_results
from tuner.store.records import StoredSearch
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


@dataclass(frozen=True)
class Request:
    name: str | None
    # None if only the space's name is known.
    space: Space | None
    devices: list[Device | str | int]
    wanted: SearchFilter
    # True if only the space's own results count, and not all those under its name.
    is_particular: bool = False

    @classmethod
    def of(cls, space: catalog.SpaceLike | None, devices: Selectors, wanted: SearchFilter) -> Self:
        selectors = [as_stored(selector) or selector for selector in as_list(devices)]
        known = None if space is None else catalog.find(space)
        name = known.name if known else None if space is None else str(space)
        is_particular = space is not None and catalog.particular(space) is not None
        return cls(name, known, selectors, wanted, is_particular)

    def own(self, stored: Sequence[Result], template: str | None) -> list[Result]:
        """Asking for another `template` selects among all results under the name."""
        space = self.space
        if space and self.is_particular and space.fingerprint.startswith(template or ""):
            return own_results(space, stored)
        return list(stored)

    def named(self, stored: Sequence[Stored], what: str) -> list[Stored]:
        """Returns the requested devices' results, in the user's order or else by generation."""
        parts = (require_device(selector, stored, what) for selector in self.devices or ["all"])
        return list(dict.fromkeys(each for part in parts for each in in_order(part)))

    def of_unknown_kind(self, stored: Sequence[Stored]) -> list[str]:
        """Names the devices that a request for a kind leaves out, though they may be of it."""
        if not any(kinds_named(str(selector).strip().casefold()) for selector in self.devices):
            return []
        named = [each for selector in self.devices for each in of_device(selector, stored)]
        names = (x.device.name for x in stored if x not in named and not kind(x.device))
        return [
            f"{name}, whose name does not tell its kind: --device {shell.quote(name)}"
            for name in dict.fromkeys(names)
        ]


def _conditions(search: StoredSearch) -> tuple[object, ...]:
    return search.size, search.objective, search.fingerprint


def _place(search: StoredSearch) -> tuple[object, ...]:
    return search.model, *_conditions(search)


def comparable(searches: Sequence[StoredSearch], space: Space | None) -> list[list[StoredSearch]]:
    """Groups the searches that have winners, one for each device and driver. The best is first."""
    first: dict[tuple[object, ...], StoredSearch] = {}
    for search in (search for search in searches if next(search.candidates(), None)):
        first.setdefault(_place(search), search)
    groups: dict[tuple[object, ...], list[StoredSearch]] = defaultdict(list)
    for search in first.values():
        groups[_conditions(search)].append(search)

    def merit(group: Sequence[StoredSearch]) -> tuple[int, ...]:
        return (
            len(group) > 1,
            not all(search.starter for search in group),
            len(group),
            bool(space and group[0].fingerprint == space.fingerprint),
            bool(space and group[0].size.dims == space.dims),
            -objective_rank(group[0].objective),
        )

    return sorted(groups.values(), key=merit, reverse=True)


def alike(
    searches: Sequence[StoredSearch], wanted: SearchFilter, space: Space | None
) -> tuple[list[StoredSearch], list[str]]:
    """Returns one comparable search for each device and driver, and a description of the rest."""
    if not (groups := comparable(searches, space)):
        raise RequestError(f"No config of {searches[0].space} has worked yet. Search again.")
    admitted = wanted.among([group[0] for group in groups])[0]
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

    def options(search: StoredSearch) -> dict[str, str]:
        return {
            "size": search.size.text,
            "dtype": search.size.dtype,
            "objective": search.objective,
            "template": search.fingerprint,
        }

    other = {
        name: text for name, text in options(group[0]).items() if text != options(chosen)[name]
    }
    words = [f"--{name} {shell.quote(text)}" for name, text in other.items()]
    names = ", ".join(dict.fromkeys(search.device.name for search in group))
    return f"Another {' and '.join(other)}, on {names}: {' '.join(words)}"
