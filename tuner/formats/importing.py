"""`import_`: merges files of results into the database, all of them or none."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.formats.files import OpenedFile, open_files
from tuner.formats.table import foreign_device, free_size
from tuner.hardware.identity import tidy
from tuner.space.argument_types import TEXT, checked
from tuner.space.size import Size, SizeLike
from tuner.space.space import checked_dtype
from tuner.store import writer
from tuner.store.database import transaction, writing
from tuner.store.location import PathLike, database_path
from tuner.store.records import AnyStored, StoredSearch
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


@dataclass(frozen=True)
class _GivenNames:
    """What the user states about the files. Any of it may be empty."""

    space: str
    device: str
    dims: dict[str, int]
    dtype: str
    from_file_names: bool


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
    names = _GivenNames(
        space=printable(tidy(space)),
        device=tidy(device_name),
        dims=free_size(size),
        dtype="" if dtype is None else checked_dtype(dtype).name,
        from_file_names=from_file_names,
    )
    with ExitStack() as held:
        opened: list[OpenedFile] = []
        for path in paths:
            members = held.enter_context(open_files(path, _UNCHANGED))
            opened += _holding(names.space, members, path)
        renames_device = _renames_device(opened, names.device)
        for file in opened:
            _apply_names(file, names, renames_device)
        with writing(target) as database, transaction(database.conn):
            return [_merge(database, file) for file in opened]


def _holding(space: str, members: list[OpenedFile], archive: Path) -> list[OpenedFile]:
    """In an archive of several kernels, `space` picks the files of one, or those that name none."""
    held = {name for file in members for name in file.spaces if name}
    if not space or len(members) == 1 or len(held) < 2:
        return members
    unnamed = [file for file in members if "" in file.spaces]
    if unnamed and space not in held:
        return unnamed
    _require_space(archive, space, held)
    return [file for file in members if space in file.spaces]


def _require_space(path: Path, space: str, held: set[str]) -> None:
    if space not in held:
        raise RequestError(
            f"{path} has no search of {space}, only of {', '.join(sorted(held)) or 'nothing'}. "
            f"Leave --space out to import it whole. {_UNCHANGED}"
        )


def _renames_device(files: Sequence[OpenedFile], device_name: str) -> bool:
    """Whether `device_name` replaces the files' own names. It does only if every file has one."""
    names = {search.device.name for file in files if not file.native for search in file.searches}
    if not device_name or "" in names:
        return False
    if len(names) > 1:
        raise RequestError(
            f"{_UNCHANGED} The files are of {len(names)} devices, and {device_name!r} would make "
            "them one. Import them apart, or leave --device-name out."
        )
    return True


def _apply_names(file: OpenedFile, names: _GivenNames, renames_device: bool) -> None:
    # Here `space` selects and does not rename: lookups need the names, and kernels must not mix.
    if names.space and (file.native or len(file.spaces) > 1):
        _require_space(file.path, names.space, file.spaces)
        file.searches = [search for search in file.searches if search.space == names.space]
        file.rules = [rule for rule in file.rules if rule.space == names.space]
    if not file.native:
        file.searches = [_named(each, file.path, names, renames_device) for each in file.searches]
    elif names.device or names.dims or names.dtype:
        file.notes.append("It keeps its own device names and sizes.")


def _named(
    search: StoredSearch, path: Path, names: _GivenNames, renames_device: bool
) -> StoredSearch:
    """Completes another tuner's search with the user's names. Raises if one is still missing."""
    space = names.space or search.space
    device = names.device if renames_device else search.device.name or names.device
    stem = Path(path.name.removesuffix(".gz")).stem
    before, _, after = printable(stem).partition("-")
    if names.from_file_names and before and after:
        space, device = space or before, device or after
    missing = {}
    if not space:
        missing["kernel"] = "--space NAME"
    if not device:
        missing["device"] = "--device-name NAME"
    if missing:
        raise RequestError(
            f"{path} names no {' and no '.join(missing)}. Give {' and '.join(missing.values())}, "
            f"or name it SPACE-DEVICE and give --from-file-names. {_UNCHANGED}"
        )
    return replace(
        search,
        space=space,
        device=foreign_device(device, search.device.vendor, search.device.architecture),
        size=Size(names.dims or search.size.dims, names.dtype or search.size.dtype),
    )


def _merge(db: Database, file: OpenedFile) -> Imported:
    # A database lists the latest first. Merge that last, so that it stays the latest.
    searches = file.searches[::-1] if file.db else file.searches
    new_trials = sum(writer.merge_search(db, search, file.db) for search in searches)
    new_probes = sum(writer.merge_probe(db, probe) for probe in reversed(file.probes))
    new_rules = sum(writer.merge_rule(db, rule) for rule in reversed(file.rules))
    stored: list[AnyStored] = [*searches, *file.probes, *file.rules]
    return Imported(
        file=str(file.path),
        format=file.format,
        spaces=sorted(file.spaces),
        devices=sorted({each.device.name for each in stored}),
        searches=len(searches),
        new_trials=new_trials,
        new_probes=new_probes,
        notes=file.notes,
        new_rules=new_rules,
    )
