"""Remembers the checks that an application's configs have passed, for its next start.

Each is an empty file in the user's cache folder. The database would not do: an application must
not wait for a search's lock on it, and may have no right to write it.
"""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs


def _mark(key: str) -> Path:
    return platformdirs.user_cache_path("cltune", appauthor=False) / "passed" / key


def has_passed(key: str) -> bool:
    # `Path.exists` raises for a folder that may not be read.
    return os.path.exists(_mark(key))  # noqa: PTH110


def remember(key: str) -> None:
    # Without a cache, the next start only checks again.
    with suppress(OSError):
        _mark(key).parent.mkdir(parents=True, exist_ok=True)
        _mark(key).touch()
