"""Chooses the stored results for a header that serves many sizes or devices, and checks them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tuner.codegen.included import IncludedSizes
from tuner.errors import NotTunedError, UsersCodeError
from tuner.hardware.device import KINDS, Device, Kind, is_all, is_index, kinds_named
from tuner.measure import case_sizes
from tuner.measure.setup import Setup
from tuner.runtime.devices import contenders, device_for, present_devices
from tuner.runtime.query import Query
from tuner.runtime.relevance import Source, kinds_served
from tuner.space import catalog
from tuner.space.problem import Problem
from tuner.space.space import Space
from tuner.store.reader import Reader
from tuner.store.records import StoredSearch
from tuner.store.selection import of_device
from tuner.trial import Config, Value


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
) -> Callable[[Config], bool] | None:
    """A header has no reference. So a user's kernel is checked now. None if that cannot be done."""
    tuned = {source.device.id for source in sources}
    is_built_in = catalog.is_built_in(space)
    here = [] if is_built_in else contenders([x for x in present_devices() if x.id in tuned])
    if not here:
        return None
    example = Problem(space, sizes.example, here[0], "kernel")
    if replace(Setup.of(example), given={}).may_need_real_inputs:
        return None
    # Imported here, because it loads OpenCL.
    from tuner.runtime.checks import CheckedLookup

    searched = (x.size for x in sources if isinstance(x, StoredSearch) and sizes.has(x.size))
    starts = [sizes.example, *(sizes.example.changed(size.dims) for size in searched)]
    free = [name for name in space.dims if sizes.values[name] is None]

    @cache
    def is_right(items: tuple[tuple[str, Value], ...]) -> bool:
        config = dict(items)
        try:
            problems = (Problem(space, size, here[0], "kernel") for size in starts)
            problem = next((each for each in problems if each.allows(config)), None)
            ragged = problem and case_sizes.ragged_problem(problem, config, free, case_sizes.RAGGED)
            if ragged and not Setup.of(ragged).may_need_real_inputs:
                query = Query(space, ragged.size, here[0], "kernel")
                CheckedLookup(path, False, config=config).choose(query)
        except NotTunedError as error:
            warnings.warn(f"{space.name}: Left out of the header. {error}", RuntimeWarning, 2)
            return False
        except UsersCodeError as error:
            warnings.warn(f"{space.name}: A config was not checked. {error}", RuntimeWarning, 2)
        return True

    return lambda config: is_right(tuple(config.items()))
