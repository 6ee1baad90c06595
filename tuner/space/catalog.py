"""Finds a space by name or by file."""

import importlib
import os
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tuner import folders
from tuner.errors import RequestError
from tuner.space import space_file
from tuner.space.argument_types import PATH, instance, list_of
from tuner.space.formula import suggestion
from tuner.space.space import Space

SpaceLike = Space | str | Path
SPACE = (instance("", Space) | PATH).called("a space's name, its FILE.py, or a tuner.Space")
SPACES = SPACE | list_of("a list of those", SPACE)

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


def find(given: SpaceLike, anew: bool = False) -> Space | None:
    """None for a name that is neither built in nor defined in this process.

    A file is run again once it has changed, or with `anew`.
    """
    if isinstance(given, Space):
        return given
    if not isinstance(given, str) or given.lower().endswith(".py"):
        space = space_file.load(Path(given).expanduser(), anew)
        space.origin = str(given)
        return space
    if given in _defined and given in built_in_names():
        warnings.warn(
            f"{given!r} means the built-in space. For your own kernel of that name, give the "
            "result of tuner.define() in place of the name.",
            stacklevel=2,
        )
    return by_name(given)


def by_name(name: str) -> Space | None:
    """Runs no file, so the name may come from a database."""
    return _built_in(name) if name in built_in_names() else _defined.get(name)


def as_spaces(given: SpaceLike | Sequence[SpaceLike]) -> list[SpaceLike]:
    return [given] if isinstance(given, Space | str | os.PathLike) else list(given)


def name_of(given: SpaceLike) -> str:
    known = find(given)
    return known.name if known else str(given)


def resolve(given: SpaceLike, anew: bool = False) -> Space:
    space = find(given, anew)
    if space is None:
        raise unknown(str(given))
    return space


def unknown(name: str) -> RequestError:
    return RequestError(
        f"Unknown space {name!r}. {suggestion(name, [*built_in_names(), *_defined])} "
        "For a kernel of your own, give its FILE.py, or in Python the result of tuner.define()."
    )
