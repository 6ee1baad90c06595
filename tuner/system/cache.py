"""The user's cache folder: small results that save time, and that can all be made again.

An entry's name is its path in that folder, such as `passed/KEY`. No function here raises for a
missing, damaged or unwritable entry. The caller then just does the work again.
"""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.system import machine
from tuner.system.files import write_atomically


def path_of(name: str) -> Path:
    return machine.cache_folder() / name


def read(name: str) -> bytes:
    """Returns no bytes if there is no such entry."""
    try:
        return path_of(name).read_bytes()
    except OSError:
        return b""


def write(name: str, content: bytes) -> None:
    path = path_of(name)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(content, path)


def read_json(name: str) -> Any:
    """Returns None if the entry is missing or is no JSON."""
    try:
        return json.loads(read(name))
    except ValueError:
        return None


def write_json(name: str, value: object) -> None:
    write(name, json.dumps(value).encode())


def age_seconds(name: str) -> float | None:
    """Returns None if there is no such entry."""
    try:
        return time.time() - path_of(name).stat().st_mtime
    except OSError:
        return None


def forget(name: str) -> None:
    with suppress(OSError):
        path_of(name).unlink()


def trim(folder: str, most_bytes: int) -> None:
    """Removes the oldest entries of a folder until the rest fit."""
    total = 0
    with suppress(OSError):
        entries = path_of(folder).iterdir()
        for entry in sorted(entries, key=lambda each: each.stat().st_mtime, reverse=True):
            total += entry.stat().st_size
            if total > most_bytes:
                entry.unlink()
