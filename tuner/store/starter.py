"""Finds the results files that a lookup reads: those that a user adds, and the starter results."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from tuner import folders
from tuner.errors import RequestError
from tuner.store import results_file
from tuner.store.results_file import DeviceResults

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
_FILES_KEPT = 256
# The `layer` of the starter results' searches and rules.
LAYER = 2


def added_paths(results: Paths) -> tuple[Path, ...]:
    """The argument `results` as absolute paths, which a later change of folder cannot affect."""
    if results is None:
        return ()
    listed = [results] if isinstance(results, str | os.PathLike) else results
    return tuple(Path(each).expanduser().absolute() for each in listed)


def stamps(added: Sequence[Path] = ()) -> tuple[object, ...]:
    """Changes when one of the `added` files does, or one of the two environment variables."""
    files = [_stamp(file) for path in added for file in _files(path, "results")]
    return os.environ.get("CLTUNE_RESULTS"), _starter_is_off(), *files


def added_results(added: Sequence[Path]) -> list[DeviceResults]:
    return [_read(_stamp(file), True) for file in _added_files(added)]


def starter_results() -> list[DeviceResults]:
    return [_read(_stamp(file), False) for file in _starter_files()]


def all_files(added: Sequence[Path] = ()) -> list[Path]:
    return [*_added_files(added), *_starter_files()]


def _added_files(added: Sequence[Path]) -> list[Path]:
    """The `added` files, and then those that `CLTUNE_RESULTS` lists."""
    setting = os.environ.get("CLTUNE_RESULTS", "")
    listed = added_paths(filter(None, setting.split(os.pathsep)))
    files = [file for path in added for file in _files(path, "results")]
    files += [file for path in listed for file in _files(path, "CLTUNE_RESULTS")]
    return list(dict.fromkeys(files))


def _starter_files() -> list[Path]:
    return [] if _starter_is_off() else _files(folders.RESULTS, "The installation")


def _starter_is_off() -> bool:
    return os.environ.get("CLTUNE_STARTER_RESULTS") == "0"


def _files(path: Path, named_by: str) -> list[Path]:
    try:
        if not path.is_dir():
            path.stat()
            return [path]
        # Copying from a Mac can leave "._" files beside the real ones.
        return sorted(x for x in path.iterdir() if x.suffix == ".jsonl" and x.name[0] != ".")
    except OSError as error:
        raise RequestError(
            f"{named_by} names {path}: {error.strerror}. Give a results file, or a folder of them."
        ) from None


def _stamp(path: Path) -> tuple[Path, int, int]:
    with results_file.blaming(path):
        status = path.stat()
    return path, status.st_mtime_ns, status.st_size


@lru_cache(_FILES_KEPT)
def _read(stamp: tuple[Path, int, int], added: bool) -> DeviceResults:
    results = results_file.read(stamp[0])
    if not added:
        return results
    searches = [replace(search, added=True) for search in results.searches]
    return replace(
        results, searches=searches, rules=[replace(x, added=True) for x in results.rules]
    )
