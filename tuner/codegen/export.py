"""`export`: writes a winner for programs in other languages, or stored results for other tools."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from tuner.codegen import c_text, comparison, plan_text, sections
from tuner.codegen.header import header_text
from tuner.codegen.included import IncludedSizes, is_any
from tuner.errors import NotTunedError, RequestError
from tuner.formats import csv_table, t4
from tuner.formats.table import Header
from tuner.frontends import catalog
from tuner.hardware.device import Device, Selector, Selectors, as_list, is_all
from tuner.objective import Objective
from tuner.runtime.best import best, size_for
from tuner.runtime.devices import as_stored, device_for
from tuner.runtime.lookup import answers
from tuner.runtime.query import Found, Query, not_tuned
from tuner.space.argument_types import DEVICES, DTYPE, checked, documented_like, list_of
from tuner.space.plan import Plan
from tuner.space.size import SizeLike
from tuner.space.space import BaseSpace
from tuner.store import results_file
from tuner.store.location import PathLike, database_path
from tuner.store.namesakes import ran_on
from tuner.store.outputs import output_path, write_output
from tuner.store.own_results import own_results
from tuner.store.reader import Reader, open_reader, stored_objective
from tuner.store.records import StoredDevice, StoredRule, StoredSearch
from tuner.store.selection import SearchFilter, only_one, title
from tuner.store.starter import Paths, added_paths, all_files
from tuner.trial import Config, Value

_TABLE_FORMATS = ("t4", "csv")
FORMATS = ("c", "cl", "json", "results", *_TABLE_FORMATS)


@dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Attributes:
        text: The exported text.
        found: The `Found` of the exported config. `None` if the text has several, or results.
        source: For `t4` and `csv`, names the search whose trials were written.
        notes: Sentences on the sizes that it serves. For several configs, also on their devices.
    """

    text: str
    found: Found | None
    source: str = ""
    notes: tuple[str, ...] = ()


@documented_like(best)
@checked(space=catalog.SPACE, device=DEVICES, dtype=DTYPE | list_of("a list of those", DTYPE))
def export(
    space: catalog.SpaceLike | None = None,
    *,
    format: str = "c",
    out: str | os.PathLike[str] | None = None,
    device: Selectors = None,
    size: SizeLike = None,
    dtype: DTypeLike | Sequence[DTypeLike] | None = None,
    include: Mapping[str, str | int | Sequence[int]] | None = None,
    objective: str | None = None,
    exact: bool = False,
    config: Mapping[str, Value] | None = None,
    name: str | None = None,
    results: Paths = None,
    db: PathLike = None,
) -> Exported:
    """Writes the best known config for a program in another language, or writes stored results.

    Args:
        space: A built-in name, the path of a space's file, a `Space`, or a name given to `define`.
        format: `"c"`, `"cl"` or `"json"` for a config. `"results"`, `"t4"` or `"csv"` for results.
        out: A file to write the text to.
        device: As for `best`. A C header also takes a list, or `"all"`.
        size: As for `best`. A C header also takes `"any"`.
        dtype: One of the space's element types. A C header also takes a list.
        include: With `size="any"`, the values of some dimensions, such as `{"filter": [3, 5]}`.
        config: Your own config, to export after its check. Missing values are the baseline's.
        name: The prefix of the names in a C header. The default is the space's name.

    Example:
        tuner.export("add", size=(256, 256), out="add.h")
        tuner.export("add", size="any", device="all", out="add.h")
    """
    path, added = database_path(db), added_paths(results)
    devices, dtypes = as_list(device), _listed(dtype)
    _check_words(format, name, size, include)
    has_several = _asks_for_several(format, size, devices, dtypes)
    if (has_several and (exact or config is not None)) or (exact and config is not None):
        raise RequestError(
            "exact and config each need one size, one type and one device, and exclude each other."
        )
    if space is None and format != "results":
        raise RequestError(f"The format {format} needs a space. Give one, such as convolution.")
    target, selector = None, next(iter(devices), None)
    if out is not None:
        # A results file is written from the database alone, often into a folder of such files.
        read = added if format == "results" else all_files(added)
        target = output_path(out, path, [None if space is None else catalog.find(space)], read)
    goal = stored_objective(objective, path, added)
    query = plain = None
    with open_reader(path, added) as reader:
        if space is None or format == "results":
            exported = Exported(_results(reader, space, selector, path), None)
        elif format in _TABLE_FORMATS:
            own, wanted = catalog.particular(space), SearchFilter(size, dtypes[0], goal)
            searches = own_results(own, reader.require(catalog.name_of(space)))
            search = only_one(searches, as_stored(selector), wanted, own)
            exported = Exported(_trials_as_table(search, format), None, title(search))
        elif has_several:
            resolved = catalog.resolve(space)
            sizes = [_included(resolved, size, each, include or {}) for each in dtypes]
            exported = _many_configs(reader, resolved, devices, sizes, goal, name, path)
        else:
            resolved = catalog.resolve(space)
            chosen = device_for(reader, resolved.name, selector)
            plain = comparison.plain_config(resolved, reader.own(space=resolved.name))
            query = Query(
                resolved, size_for(reader, resolved, chosen, size, dtypes[0]), chosen, goal
            )
    # The database is not held open during a check.
    if query:
        found, plan = _chosen(query, path, added, exact, config)
        exported = _winner(query, found, plan, format, name, plain)
    if target:
        write_output(target, exported.text)
    return exported


def _check_words(format: str, name: str | None, size: SizeLike, include: object) -> None:
    if format not in FORMATS:
        raise RequestError(f"Unknown format {format!r}. Choose from {', '.join(FORMATS)}.")
    if name is not None and name != c_text.identifier(name):
        raise RequestError(f"{name!r} cannot start a C name. Try {c_text.identifier(name)!r}.")
    names_any = isinstance(size, str) and any(map(is_any, re.split("[,=x]", size)))
    if (include or names_any) and not is_any(size):
        raise RequestError("Give --size any, and narrow it with --include NAME=LIST (include=).")


def _asks_for_several(
    format: str, size: SizeLike, devices: Sequence[Any], dtypes: Sequence[Any]
) -> bool:
    """Whether the header needs several configs. No other format can hold them."""
    has_several = is_any(size) or len(devices) > 1 or len(dtypes) > 1
    if format == "c":
        return has_several or any(map(is_all, devices))
    if has_several:
        raise RequestError(
            f"The format {format} holds one size, one type and one device. Give one of each."
        )
    return False


def _listed(dtype: Any) -> list[Any]:
    if isinstance(dtype, str):
        return [*map(str.strip, dtype.split(","))]
    if isinstance(dtype, list | tuple):
        return [*dtype] or [None]
    return [dtype]


def _included(
    space: BaseSpace, size: SizeLike, dtype: Any, include: Mapping[str, Any]
) -> IncludedSizes:
    if is_any(size):
        return IncludedSizes.any(space, space.size(None, dtype), include)
    return IncludedSizes.only(space.size(size, dtype))


def _many_configs(
    reader: Reader,
    space: BaseSpace,
    devices: Sequence[Device | str | int],
    sizes: Sequence[IncludedSizes],
    objective: Objective | None,
    name: str | None,
    path: Path,
) -> Exported:
    prefix = name or c_text.identifier(space.name)
    by_dtype = {each.example.dtype: each for each in sizes}
    parts = []
    for dtype, own in by_dtype.items():
        own_prefix = f"{prefix}_{dtype}" if len(by_dtype) > 1 else prefix
        parts.append(
            sections.of_stored_results(reader, space, devices, own, objective, own_prefix, path)
        )
    notes = tuple(line for section in parts for line in section.summary[1:])
    return Exported(header_text(prefix, parts), None, notes=notes)


def _chosen(
    query: Query, path: Path, added: Sequence[Path], exact: bool, config: Mapping[str, Value] | None
) -> tuple[Found, Plan]:
    """The config is checked if its device is here."""
    if query.device.is_here:
        # Imported here, because it loads OpenCL.
        from tuner.runtime.checks import CheckedLookup

        return CheckedLookup(path, exact, None, config, added).choose(query)
    with open_reader(path, added) as reader:
        found = next(answers(reader, query)) if config is None else query.given(config)
    if exact and not found.is_exact:
        raise not_tuned(query, found)
    return found, query.plan(found)


def _winner(
    query: Query, found: Found, plan: Plan, format: str, name: str | None, plain: Config | None
) -> Exported:
    if format == "c":
        prefix = name or c_text.identifier(query.space.name)
        text = plan_text.as_header(query, found, prefix, plain)
    elif format == "cl":
        text = plan_text.as_kernel(query, found, plan)
    else:
        text = plan_text.as_json(query, found, plan)
    return Exported(text, found, notes=(f"It was exported for {query.size}.",))


def _results(
    reader: Reader, space: catalog.SpaceLike | None, selector: Selector, path: Path
) -> str:
    named = {} if space is None else {"space": catalog.name_of(space)}
    device = device_for(reader, named.get("space", ""), selector)
    searches = reader.own_on(device, **named, driver=device.driver)
    rules = [r for r in reader.own_rules(named.get("space")) if ran_on(r, device)]
    if space is not None:
        stored: list[StoredSearch | StoredRule] = [*searches, *rules]
        own = own_results(catalog.particular(space), stored)
        searches = [each for each in own if isinstance(each, StoredSearch)]
        rules = [each for each in own if isinstance(each, StoredRule)]
    probe = reader.own_probe(device)
    if not (searches or rules) and (named or not probe):
        raise NotTunedError(f"{path} holds no such results for {device}. Run a search first.")
    return results_file.render(
        results_file.DeviceResults(StoredDevice.of(device), device.driver, searches, probe, rules)
    )


def _trials_as_table(search: StoredSearch, format: str) -> str:
    device, size, trials = search.device, search.size, search.trials()
    head = Header(
        search.space,
        device.name,
        device.vendor,
        device.architecture,
        search.driver,
        size.text,
        size.dtype,
        search.objective,
    )
    if format == "t4":
        return t4.render(head, trials)
    names = dict.fromkeys(name for trial in trials for name in trial.config)
    return csv_table.render(head, list(names), trials)
