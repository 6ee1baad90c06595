"""Chooses the stored results for a header that serves many sizes or devices, and checks them."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from tuner.codegen.included import IncludedSizes
from tuner.codegen.stored_tables import kinds_served
from tuner.errors import NotTunedError, RequestError
from tuner.hardware.device import KINDS, Device, Kind, is_all, is_index, kinds_named, preferred
from tuner.runtime.devices import device_for, present_devices
from tuner.runtime.query import Query
from tuner.runtime.relevance import Source
from tuner.space import catalog
from tuner.space.space import Space
from tuner.store.reader import Reader
from tuner.store.selection import of_device
from tuner.trial import Config

# A config is checked at the first of these lengths that it takes. The first fills no tile evenly.
_LENGTHS = (357, 356, 368, 384, 512)


def chosen_results(
    reader: Reader, space: Space, selectors: Sequence[Device | str | int]
) -> tuple[list[Source], list[Kind]]:
    """The results for these devices, and their kinds. A stored device's name gives only its own."""
    stored = reader.sources(space)
    if any(map(is_all, selectors)) or not (selectors or present_devices()):
        return stored, [*KINDS]
    chosen: list[Source] = []
    kinds: set[str] = set()
    for selector in [*selectors] or [""]:
        text = str(selector).strip().casefold()
        is_name = text and not (isinstance(selector, Device) or is_index(text) or kinds_named(text))
        if named := is_name and of_device(selector, stored):
            chosen += named
            kinds.update(source.device.kind for source in named)
        else:
            own = kinds_named(text) or [device_for(reader, space.name, selector).kind]
            chosen += [x for x in stored if {*own} & {*kinds_served(x.device.kind)}]
            kinds.update(own)
    return [x for x in stored if x in chosen], [x for x in KINDS if x in kinds] or [*KINDS]


def checker(
    space: Space, sizes: IncludedSizes, sources: Sequence[Source], path: Path
) -> Callable[[Config], bool]:
    """A header checks no result. So a user's kernel is checked now, if its device is here."""
    is_built_in = space.origin in catalog.built_in_names()
    tuned = {source.device.id for source in sources}
    here = [] if is_built_in else [x for x in preferred(present_devices()) if x.id in tuned]
    verdicts: dict[tuple[object, ...], bool] = {}

    def is_right(config: Config) -> bool:
        key = tuple(config.values())
        if here and key not in verdicts:
            verdicts[key] = _is_right(space, sizes, here[0], config, path)
        return verdicts.get(key, True)

    return is_right


def _is_right(
    space: Space, sizes: IncludedSizes, device: Device, config: Config, path: Path
) -> bool:
    # Imported here, because it loads OpenCL.
    from tuner.runtime.checks import CheckedLookup, can_check

    free = [name for name in space.dims if sizes.values[name] is None]
    tried = (
        sizes.example.changed({x: min(n, space.dims[x] // 64 * 64 + n % 64 or n) for x in free})
        for n in _LENGTHS
    )
    for size in [*tried, sizes.example]:
        query = Query(space, size, device, "kernel")
        try:
            problem = query.problem("kernel")
            if not space.broken_limit(size) and problem.allows(config) and can_check(problem):
                CheckedLookup(path, False, config=config).choose(query)
                break
        except NotTunedError as error:
            warnings.warn(f"{space.name}: Left out of the header. {error}", RuntimeWarning, 2)
            return False
        except RequestError:
            continue
    return True
