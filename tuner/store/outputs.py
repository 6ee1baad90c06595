"""Writes a command's output file, and never over one of its inputs or the user's own code."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tuner.errors import RequestError
from tuner.space.space import BaseSpace

_CODE_SUFFIX = re.compile(r"\.([ch]|cc|hh|[ch]pp|[ch]xx|inl|clh?|cuh?|py)", re.IGNORECASE)
# How an export's first comment starts. A kernel that the user pasted into a file does not match.
_SIGNATURE = re.compile(rb"\s*(//[^\n]*|/\*[^;]*),\W+(re)?written\W+by\W+cltune")
_SIGNATURE_WITHIN_BYTES = 1000


def output_path(
    out: str | os.PathLike[str],
    database: Path,
    spaces: Iterable[BaseSpace | None],
    results: Iterable[Path],
) -> Path:
    """Raises if `out` is the database, a file of a space, a results file, or the user's code."""
    target = Path(out).expanduser()
    inputs = {Path(f"{database}{log}"): "the database" for log in ("", "-wal", "-shm")}
    inputs |= dict.fromkeys(results, "a results file that is read")
    for space in filter(None, spaces):
        inputs |= dict.fromkeys(space.files, f"a file of the space {space.name}")
    for path, role in inputs.items():
        if _is_same(target, path):
            raise RequestError(f"{target} is {role}. It is untouched: choose another output file.")
    if _is_users_code(target):
        raise RequestError(
            f"{target} holds code that cltune did not write. It is untouched: choose another "
            "output file, or delete this one first."
        )
    return target


def _is_users_code(target: Path) -> bool:
    with suppress(OSError, ValueError):
        if _CODE_SUFFIX.fullmatch(target.suffix) and target.is_file():
            with target.open("rb") as file:
                start = file.read(_SIGNATURE_WITHIN_BYTES)
            return bool(start) and not _SIGNATURE.match(start)
    return False


def _is_same(target: Path, other: Path) -> bool:
    # Only `samefile` sees through hard links and letter case, but both files must exist.
    with suppress(OSError, ValueError):
        return target.resolve() == other.resolve() or target.samefile(other)
    return False


def write_output(target: Path, text: str) -> None:
    try:
        target.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror}. Check the path.") from None
