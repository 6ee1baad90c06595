"""From `--device` and `--cluster` to the teams that search."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tuner.errors import CltuneError
from tuner.fleet.fleet import Fleet, Machine, Team, connected
from tuner.hardware.device import Device, Selector, is_all, is_index, matching, preferred
from tuner.measure import health
from tuner.space.argument_types import checked

if TYPE_CHECKING:
    from tuner.fleet.fleet import Address


@checked()
def devices(cluster: "Address | None" = None) -> list[Device]:
    """Every OpenCL device, here or in a cluster. One that cannot build a kernel has a `fault`."""
    if cluster is None:
        return health.devices()
    with connected(cluster) as fleet:
        for note in fleet.notes:
            logging.getLogger("tuner").warning(note)
        return fleet.present()


@contextmanager
def teams(selectors: Sequence[Selector], cluster: "Address | None") -> Iterator[list[Team]]:
    """One for each model, the preferred first. In a cluster a kind or a name means all that fit."""
    if cluster is None:
        every = health.devices() if any(map(is_all, selectors)) else []
        chosen = [*every, *(health.choose(each) for each in selectors if not is_all(each))]
        yield _by_model(Machine(chosen), chosen, fixed=chosen)
        return
    with connected(cluster) as fleet:
        present = fleet.present()
        found = [(each, matching(None if is_all(each) else each, present)) for each in selectors]
        loose = [d for each, fitting in found if not _is_one(each) for d in fitting]
        chosen = [device for _, fitting in found for device in fitting]
        yield _by_model(fleet, chosen, fixed=[d for d in chosen if d not in loose])


def _is_one(selector: Selector) -> bool:
    return is_index(selector) or isinstance(selector, Device)


def _by_model(fleet: Fleet, chosen: Sequence[Device], fixed: Sequence[Device]) -> list[Team]:
    fleet.notes += [f"{device} was left out: {device.fault}." for device in chosen if device.fault]
    if not (working := preferred([device for device in chosen if not device.fault])):
        raise CltuneError(
            "\n".join([*fleet.notes, "Install another OpenCL runtime, or a newer one."])
        )
    found = []
    for model in dict.fromkeys(device.model for device in working):
        own = [device for device in working if device.model == model]
        places = frozenset(d.place for d in own) if all(d in fixed for d in own) else None
        found.append(Team(fleet, own[0], places, working))
    return found
