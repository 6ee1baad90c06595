"""`import_`: merges files of results into the database, all of them or none."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.formats import sources
from tuner.formats.sources import Source
from tuner.formats.table import foreign_device, free_size
from tuner.hardware.identity import tidy
from tuner.space.argument_types import TEXT, checked
from tuner.space.size import Size, SizeLike
from tuner.space.space import checked_dtype
from tuner.store import writer
from tuner.store.database import PathLike, database_path, transaction, writing
from tuner.store.records import StoredSearch
from tuner.store.writer import Database
from tuner.text import printable

File = str | os.PathLike[str]

_UNCHANGED = "Nothing was imported."


@dataclass(frozen=True)
class Imported:
    """What `import_` took from one file.

    Attributes:
        file: The path of the file.
        format: The name of its format.
        spaces: The names of its spaces.
        devices: The names of its devices.
        searches: How many searches it holds.
        new_trials: How many of its trials the database did not have yet.
        new_probes: How many of its probes the database did not have yet.
        notes: Remarks on how it was read.
        new_rules: How many of its rules the database did not have yet.
    """

    file: str
    format: str
    spaces: list[str]
    devices: list[str]
    searches: int
    new_trials: int
    new_probes: int
    notes: list[str]
    new_rules: int = 0


@checked(space=TEXT)
def import_(
    files: File | Sequence[File],
    *,
    space: str | None = None,
    device_name: str | None = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    from_file_names: bool = False,
    db: PathLike = None,
) -> list[Imported]:
    """Merges files of results into the database. If one file is bad, none is imported.

    Args:
        files: cltune's databases and results files, other tuners' JSON files, or CSV tables.
        space: A name for other tuners' results. It picks one space of several, or of cltune's own.
        device_name: The name of the device, for files that name none.
        size: The size, for files that state none.
        dtype: The element type, for files that state none.
        from_file_names: Takes missing names from file names of the form `SPACE-DEVICE.csv`.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.

    Example:
        tuner.export("add", device="h100", format="csv", out="add.csv")
        tuner.import_("add.csv", space="from_a_table")
    """
    given = [files] if isinstance(files, str | os.PathLike) else files
    paths, target = [Path(file).expanduser() for file in given], database_path(db)
    if not paths:
        raise RequestError("There is nothing to import. Give at least one file.")
    if any(path.resolve() == target.resolve() for path in paths):
        raise RequestError(f"{target} is the database itself. Name another one to import into.")
    space, device_name = printable(tidy(space)), tidy(device_name)
    dims, element = free_size(size), "" if dtype is None else checked_dtype(dtype).name
    with ExitStack() as held:
        read: list[Source] = []
        for path in paths:
            members = held.enter_context(sources.open_sources(path, _UNCHANGED))
            read += _holding(space, members, path)
        renames = _renames(read, device_name)
        for source in read:
            if source.native:
                _select(source, space, bool(device_name or dims or element))
                continue
            if space and len({search.space for search in source.searches.values()}) > 1:
                _select(source, space, renaming=False)
            for key, search in source.searches.items():
                stated = Size(dims or search.size.dims, element or search.size.dtype)
                name = device_name if renames else search.device.name or device_name
                named = _named(source, search, space or search.space, name, from_file_names)
                source.searches[key] = replace(named, size=stated)
        with writing(target) as opened, transaction(opened.conn):
            return [_merge(opened, source) for source in read]


def _holding(space: str, members: list[Source], archive: Path) -> list[Source]:
    """In an archive of several kernels, `space` picks the files of one, or those that name none."""
    held = sorted(set().union(*map(_spaces, members)) - {""})
    if not space or len(members) == 1 or len(held) < 2:
        return members
    unnamed = [source for source in members if "" in _spaces(source)]
    if unnamed and space not in held:
        return unnamed
    _require_space(archive, space, held)
    return [source for source in members if space in _spaces(source)]


def _spaces(source: Source) -> set[str]:
    return {each.space for each in source.searches.values()} | {r.space for r in source.rules}


def _require_space(path: Path, space: str, held: Sequence[str]) -> None:
    if space not in held:
        raise RequestError(
            f"{path} has no search of {space}, only of {', '.join(held) or 'nothing'}. "
            f"Leave --space out to import it whole. {_UNCHANGED}"
        )


def _renames(read: Sequence[Source], device_name: str) -> bool:
    """Whether `device_name` replaces the files' own names. It does only if every file has one."""
    names = {
        s.device.name for source in read if not source.native for s in source.searches.values()
    }
    if device_name and "" not in names and len(names) > 1:
        raise RequestError(
            f"{_UNCHANGED} The files are of {len(names)} devices, and {device_name!r} would make "
            "them one. Import them apart, or leave --device-name out."
        )
    return bool(device_name) and "" not in names


def _named(
    source: Source, search: StoredSearch, space: str, name: str, from_file_names: bool
) -> StoredSearch:
    stem = Path(source.path.name.removesuffix(".gz")).stem
    before, _, after = printable(stem).partition("-")
    if from_file_names and before and after:
        space, name = space or before, name or after
    lacking = {"kernel": ("--space NAME", space), "device": ("--device-name NAME", name)}
    if missing := {thing: flag for thing, (flag, known) in lacking.items() if not known}:
        shortcut = ", or name it SPACE-DEVICE and give --from-file-names"
        raise RequestError(
            f"{source.path} names no {' and no '.join(missing)}. "
            f"Give {' and '.join(missing.values())}{shortcut}. {_UNCHANGED}"
        )
    device = foreign_device(name, search.device.vendor, search.device.architecture)
    return replace(search, space=space, device=device)


def _select(source: Source, space: str, renaming: bool) -> None:
    """`space` selects and does not rename: lookups need the names, and kernels must not mix."""
    if renaming:
        source.notes.append("It keeps its own device names and sizes.")
    if space:
        _require_space(source.path, space, sorted(_spaces(source)))
        source.searches = {key: s for key, s in source.searches.items() if s.space == space}
        source.rules = [rule for rule in source.rules if rule.space == space]


def _merge(db: Database, source: Source) -> Imported:
    # A database lists the latest search first. Merge it last, so that it stays the latest.
    searches = [*source.searches.items()][:: -1 if source.db else 1]
    if source.db:
        trials = sum(writer.copy_search(db, source.db, key, search) for key, search in searches)
        probes = writer.copy_probes(db, source.db)
    else:
        trials = sum(writer.merge_search(db, search) for _, search in searches)
        probes = sum(writer.merge_probe(db, probe) for probe in source.probes)
    devices = [s.device.name for _, s in searches] + [probe.device.name for probe in source.probes]
    devices += [rule.device.name for rule in source.rules]
    return Imported(
        str(source.path),
        source.format,
        sorted(_spaces(source)),
        sorted(set(devices)),
        len(searches),
        trials,
        probes,
        source.notes,
        sum(writer.merge_rule(db, rule) for rule in reversed(source.rules)),
    )
