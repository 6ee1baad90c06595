"""`export`: writes a winner for programs in other languages, or stored results for other tools."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import DTypeLike

from tuner.codegen import c_text, plan_text
from tuner.errors import NotTunedError, RequestError
from tuner.formats import csv_table, json_formats
from tuner.formats.table import Header
from tuner.hardware.device import Device, Selector, matching
from tuner.opencl.discovery import as_stored, list_devices
from tuner.runtime.best import best, device_for, size_for
from tuner.runtime.checks import CheckedLookup
from tuner.runtime.query import Found, Query
from tuner.space import catalog
from tuner.space.argument_types import checked, documented_like
from tuner.space.problem import checked_objective
from tuner.space.size import SizeLike
from tuner.store import results_file
from tuner.store.database import PathLike, database_path, output_path, write_output
from tuner.store.reader import open_reader
from tuner.store.records import StoredDevice, StoredSearch
from tuner.store.selection import SearchFilter, only_one, title
from tuner.trial import Value

_TABLE_FORMATS = ("t4", "csv")
FORMATS = ("c", "cl", "json", "results", *_TABLE_FORMATS)


@dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Attributes:
        text: The exported text.
        found: The `Found` of the exported config. `None` for the formats that hold results.
        source: For `t4` and `csv`, names the search whose trials were written.
    """

    text: str
    found: Found | None
    source: str = ""


@documented_like(best)
@checked(space=catalog.SPACE)
def export(
    space: catalog.SpaceLike | None = None,
    *,
    format: str = "c",
    out: str | os.PathLike[str] | None = None,
    device: Selector = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    exact: bool = False,
    config: Mapping[str, Value] | None = None,
    name: str | None = None,
    db: PathLike = None,
) -> Exported:
    """Writes the best known config for a program in another language, or writes stored results.

    Args:
        format: `"c"`, `"cl"` or `"json"` for a config. `"results"`, `"t4"` or `"csv"` for results.
        out: A file to write the text to.
        config: Your own config, to export after its check. Missing values are the baseline's.
        name: The prefix of the names in a C header. The default is the space's name.

    Example:
        tuner.export("add", size=(256, 256), out="add.h")
    """
    path = database_path(db)
    if format not in FORMATS:
        raise RequestError(f"Unknown format {format!r}. Choose from {', '.join(FORMATS)}.")
    if name is not None and name != c_text.identifier(name):
        raise RequestError(f"{name!r} cannot start a C name. Try {c_text.identifier(name)!r}.")
    target = None if out is None else output_path(out, path)
    if format == "results":
        exported = Exported(_results(space, matching(device, list_devices())[0], path), None)
    elif space is None:
        raise RequestError(f"The format {format} needs a space. Give one, such as convolution.")
    elif format in _TABLE_FORMATS:
        with open_reader(path) as reader:
            searches = reader.require(catalog.name_of(space))
            search = only_one(searches, as_stored(device), SearchFilter(size, dtype, objective))
            exported = Exported(_trials_as_table(search, format), None, title(search))
    else:
        resolved = catalog.resolve(space)
        goal = None if objective is None else checked_objective(objective)
        with open_reader(path) as reader:
            chosen = device_for(reader, resolved.name, device)
            query = Query(resolved, size_for(reader, resolved, chosen, size, dtype), chosen, goal)
        exported = _winner(query, CheckedLookup(path, exact, config=config), format, name)
    if target:
        write_output(target, exported.text)
    return exported


def _winner(query: Query, lookup: CheckedLookup, format: str, name: str | None) -> Exported:
    found, plan = lookup.choose(query)
    if format == "c":
        prefix = name or c_text.identifier(query.space.name)
        return Exported(plan_text.as_header(query, found, plan, prefix), found)
    render = plan_text.as_kernel if format == "cl" else plan_text.as_json
    return Exported(render(query, found, plan), found)


def _results(space: catalog.SpaceLike | None, device: Device, path: Path) -> str:
    wanted = {"device_id": device.id, "driver": device.driver}
    if space is not None:
        wanted["space"] = catalog.name_of(space)
    with open_reader(path) as reader:
        searches, probe = reader.own(**wanted), reader.own_probe(device)
        rules = [r for r in reader.own_rules(wanted.get("space")) if r.model == device.model]
        if not (searches or rules) and (space is not None or not probe):
            raise NotTunedError(f"{path} holds no such results for {device}. Run a search first.")
        stored = StoredDevice.of(device)
        return results_file.render(
            results_file.DeviceResults(stored, device.driver, searches, probe, rules)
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
        return json_formats.render_t4(head, trials)
    names = dict.fromkeys(name for trial in trials for name in trial.config)
    return csv_table.render(head, list(names), trials)
