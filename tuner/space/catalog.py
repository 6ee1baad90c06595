"""Finds a space by name or by file."""

import importlib
import runpy
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tuner import folders
from tuner.errors import RequestError
from tuner.space.formula import suggestion
from tuner.space.space import Space

SpaceLike = Space | str | Path

# Code is never taken from a database, so a name can only mean what this process has defined.
_defined: dict[str, Space] = {}


def remember(space: Space) -> None:
    _defined[space.name] = space


@cache
def built_in_names() -> list[str]:
    files = (path for path in folders.SEARCH_SPACES.iterdir() if path.suffix == ".py")
    return sorted(path.stem for path in files if not path.name.startswith("_"))


@cache
def _built_in(name: str) -> Space:
    space: Space = importlib.import_module(f"tuner.search_spaces.{name}").space
    space.origin = name
    return space


def spaces() -> list[Space]:
    """The built-in spaces."""
    return [_built_in(name) for name in built_in_names()]


def find(given: SpaceLike) -> Space | None:
    """None for a name that is neither built in nor defined in this process."""
    if isinstance(given, Space):
        return given
    if isinstance(given, Path) or given.lower().endswith(".py"):
        space = _from_file(Path(given).expanduser())
        space.origin = str(given)
        return space
    return by_name(given)


def by_name(name: str) -> Space | None:
    """Runs no file, so the name may come from a database."""
    if name in _defined or name not in built_in_names():
        return _defined.get(name)
    return _built_in(name)


def as_spaces(given: SpaceLike | Sequence[SpaceLike]) -> list[SpaceLike]:
    return [given] if isinstance(given, SpaceLike) else list(given)


def name_of(given: SpaceLike) -> str:
    known = find(given)
    return known.name if known else str(given)


def resolve(given: SpaceLike) -> Space:
    space = find(given)
    if space is None:
        raise unknown(str(given))
    return space


def unknown(name: str) -> RequestError:
    return RequestError(
        f"Unknown space {name!r}. {suggestion(name, [*built_in_names(), *_defined])} "
        "For a kernel of your own, give its FILE.py, or in Python the result of tuner.define()."
    )


def _from_file(path: Path) -> Space:
    if not path.is_file():
        raise RequestError(f"There is no file {path}. Check the path.")
    filename = str(path.resolve())
    # As when Python runs a script, the file can import its neighbours.
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        names = runpy.run_path(filename)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == filename]
        where = f"{path}, line {frames[-1].lineno}" if frames else path
        kind = "" if isinstance(error, RequestError) else f"{type(error).__name__}: "
        raise RequestError(f"{where}: {kind}{error}") from error
    finally:
        sys.path.remove(folder)
    found = [value for value in names.values() if isinstance(value, Space)]
    if isinstance(chosen := names.get("space"), Space):
        return chosen
    if len(found) != 1:
        raise RequestError(f"{path} must define one space, as `space = tuner.Space(...)`.")
    return found[0]
