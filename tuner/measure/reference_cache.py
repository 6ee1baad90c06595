"""Keeps a slow reference's inputs and outputs on disk, so that a resumed search starts at once.

Only trials use them. A run-off computes the reference anew, and so does a trial that seems wrong.
"""

import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from tuner.space.plan import Arrays
from tuner.system import machine

# A quicker reference is not worth the disk.
LEAST_SECONDS = 1.0
_MOST_BYTES, _MOST_BYTES_IN_ALL = 2**29, 2**31
_PARTS = ("in", "out")


def _path(key: str) -> Path:
    return machine.cache_folder() / "references" / f"{key}.npz"


def load(key: str) -> tuple[Arrays, Arrays] | None:
    """The inputs and the outputs. None if they are missing or damaged."""
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(_path(key)) as file:
        inputs, outputs = (
            {name.partition(" ")[2]: file[name] for name in file if name.startswith(f"{part} ")}
            for part in _PARTS
        )
        return inputs, outputs
    return None


def save(key: str, inputs: Arrays, outputs: Arrays) -> None:
    """Removes the oldest others if the folder grows too large."""
    pairs = zip(_PARTS, (inputs, outputs), strict=True)
    arrays = {f"{part} {name}": array for part, own in pairs for name, array in own.items()}
    if sum(array.nbytes for array in arrays.values()) > _MOST_BYTES:
        return
    with suppress(OSError):
        path, total = _path(key), 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        for each in sorted(path.parent.iterdir(), key=lambda each: -each.stat().st_mtime):
            if (total := total + each.stat().st_size) > _MOST_BYTES_IN_ALL:
                each.unlink()


def forget(key: str) -> None:
    with suppress(OSError):
        _path(key).unlink()
