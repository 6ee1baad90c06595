"""Reads users' files, and writes files that other processes may read at any moment."""

import io
import os
import uuid
from pathlib import Path
from typing import IO, TextIO


def file_exists(path: Path) -> bool:
    """False under a home folder that may not be read, where `Path.exists` would raise."""
    return os.path.exists(path)  # noqa: PTH110


def decoded(file: IO[bytes], errors: str = "strict") -> TextIO:
    """Reads a user's file as UTF-8, with or without a byte-order mark, and with any line ends."""
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors=errors)


def write_atomically(content: bytes, path: str | Path) -> None:
    """Replaces the file in one step, so that a reader or a killed process never sees half of it."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
