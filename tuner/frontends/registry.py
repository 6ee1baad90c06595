"""The spaces that have a name in this process: the built-in ones, and those that it defined."""

import importlib
from functools import cache

from tuner.frontends.space import Space
from tuner.space.space import built_in_names

# Nothing in the database is run. So a name can only mean a space that this process has defined.
_defined: dict[str, Space] = {}


def remember(space: Space) -> None:
    _defined[space.name] = space


@cache
def built_in(name: str) -> Space:
    space: Space = importlib.import_module(f"tuner.search_spaces.{name}").space
    space.origin = name
    return space


def spaces() -> list[Space]:
    """Lists the built-in spaces.

    Example:
        print([space.name for space in tuner.spaces()])
    """
    return [built_in(name) for name in built_in_names()]


def by_name(name: str) -> Space | None:
    """Never runs a file, so it is safe for a name from a database."""
    return built_in(name) if name in built_in_names() else _defined.get(name)


def defined_names() -> list[str]:
    return [*_defined]
