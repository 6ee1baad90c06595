"""Finds the stored searches that a request names. No device needs to be present."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.hardware import kinds
from tuner.hardware.device import Device, is_all, kinds_named
from tuner.objective import objective_rank
from tuner.space.size import Size, SizeLike, parse_stored
from tuner.space.space import BaseSpace, checked_dtype
from tuner.store.namesakes import ran_on
from tuner.store.records import AnyStored, StoredDevice, StoredRule, StoredSearch
from tuner.system import shell
from tuner.text import printable

Stored = TypeVar("Stored", bound=AnyStored)


def label(stored: AnyStored) -> str:
    name = stored.device.name or "an unnamed device"
    return printable(f"{name} ({stored.driver})" if stored.driver else name)


def generation(device: StoredDevice) -> kinds.Generation | None:
    found = kinds.generation_of(f"{device.architecture} {device.name}")
    return found if found and found.vendor == device.vendor else None


def kind(device: StoredDevice) -> str:
    """Another tuner's device has the kind that its name suggests, or none."""
    return device.kind or kinds.kind_by_name(f"{device.name} {device.architecture}") or ""


def in_order(stored: Sequence[Stored]) -> list[Stored]:
    """Sorts by vendor and generation, and then by the numbers in names and drivers."""

    def natural(text: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), text.casefold())

    def key(each: Stored) -> tuple[object, ...]:
        device, known = each.device, generation(each.device)
        return (
            not device.vendor,
            device.vendor.casefold(),
            kind(device) != "cpu",
            (known.year, known.name) if known else (9999, ""),
            natural(device.name),
            natural(each.driver),
            natural(device.architecture),
        )

    return sorted(stored, key=key)


def of_device(selector: Device | str | int, stored: Sequence[Stored]) -> list[Stored]:
    """Selects by kind, id, name or part of a name. `NAME@DRIVER` also selects the driver."""
    if isinstance(selector, Device):
        return [s for s in stored if ran_on(s, selector)]
    if is_all(selector):
        return list(stored)
    text = str(selector).strip().casefold()
    if kinds_named(text) and (found := [s for s in stored if kind(s.device) in kinds_named(text)]):
        return found
    found = [s for s in stored if text in (s.device.id, s.device.name.casefold())]
    found = found or [
        s for s in stored if text in f"{s.device.name} {s.device.architecture}".casefold()
    ]
    # Try this last, because a name can contain an @, as Intel's do.
    name, at, driver = text.rpartition("@")
    if at and not found:
        return [s for s in of_device(name, stored) if driver.strip() in s.driver.casefold()]
    return found


def require_device(
    selector: Device | str | int, stored: Sequence[Stored], what: str
) -> list[Stored]:
    if found := of_device(selector, stored):
        return found
    raise RequestError(
        f"There is no {what} on a device that matches {str(selector)!r}. "
        f"Name one of these, or NAME@DRIVER:{labels(stored)}"
    )


def labels(stored: Sequence[Stored]) -> str:
    chips = {each.chip: each for each in in_order(stored)}.values()
    lines = []
    for each in chips:
        # Only the architecture selects one of two CPU generations that have one name.
        has_a_namesake = sum(other.model == each.model for other in chips) > 1
        prefix = f"{printable(each.device.architecture)}, for " if has_a_namesake else ""
        lines.append(f"\n  {prefix}{label(each)}")
    return "".join(dict.fromkeys(lines))


def conditions(size: Size, objective: str, template: str | None = None) -> str:
    stated = f"{size.text or 'no stated size'} {size.dtype}".strip()
    stated += f", objective {objective}"
    return stated if template is None else f"{stated}, template {template}"


def options_of(search: StoredSearch) -> dict[str, str]:
    """The values of the options that select a search's conditions."""
    return {
        "size": search.size.text,
        "dtype": search.size.dtype,
        "objective": search.objective,
        "template": search.fingerprint,
    }


def as_words(options: Mapping[str, str]) -> str:
    return " ".join(f"--{name} {shell.quote(text)}" for name, text in options.items())


def title(search: StoredSearch) -> str:
    return f"{search.space} on {label(search)}, {conditions(search.size, search.objective)}"


@dataclass(frozen=True)
class SearchFilter:
    """None matches anything. An empty size or dtype matches results that state none."""

    size: SizeLike = None
    dtype: DTypeLike | None = None
    objective: str | None = None
    template: str | None = None

    def admits(self, stored: StoredSearch | StoredRule) -> bool:
        """A rule has no size, so it passes only if no size is asked for."""
        is_named = self.dtype is not None and self.dtype != ""
        dtype = checked_dtype(self.dtype).name if is_named else self.dtype
        if isinstance(stored, StoredRule):
            fits = self.size is None and dtype in (None, stored.dtype)
        else:
            fits = dtype in (None, stored.size.dtype) and self._has_size(stored)
        is_of_template = stored.fingerprint.startswith(self.template or "")
        return fits and is_of_template and self.objective in (None, stored.objective)

    def among(self, searches: Sequence[StoredSearch]) -> list[StoredSearch]:
        if found := [search for search in searches if self.admits(search)]:
            return found
        held = dict.fromkeys(as_words(options_of(search)) for search in searches)
        raise RequestError("\n  ".join(["No stored search fits. Ask for one of:", *held]))

    def _has_size(self, search: StoredSearch) -> bool:
        dims = search.size.dims
        if self.size == "":
            return not dims
        try:
            return parse_stored(self.size, dims).items() <= dims.items()
        except RequestError:
            return False


def only_one(
    searches: Sequence[StoredSearch],
    device: Device | str | int | None,
    wanted: SearchFilter,
    space: BaseSpace | None = None,
) -> StoredSearch:
    """Picks one search of one space on one device.

    It prefers the default size of `space`, then the first objective, and then the latest.
    """
    if len(spaces := sorted({search.space for search in searches})) > 1:
        raise RequestError(f"There are several spaces. Give --space one of {', '.join(spaces)}.")
    found = wanted.among(searches if device is None else require_device(device, searches, "search"))
    if kinds_named(device):
        # A kind that was guessed from a name must not displace one that a driver gave.
        found = [search for search in found if search.device.kind] or found
    found = [search for search in found if not search.starter] or found
    if len({search.chip for search in found}) > 1:
        raise RequestError(
            f"Several devices fit. Give --device one of these, or NAME@DRIVER:{labels(found)}"
        )
    if space:
        found = [search for search in found if search.size == space.size()] or found
    return min(found, key=lambda search: objective_rank(search.objective))
