"""Writes files that other processes may read at any moment."""

import uuid
from pathlib import Path


def write_atomically(content: bytes, path: str | Path) -> None:
    """Replaces the file in one step, so that a reader or a killed process never sees half of it."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
