"""Writes a command's output file, and never over one of its inputs."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tuner.errors import RequestError
from tuner.space.space import BaseSpace


def output_path(
    out: str | os.PathLike[str],
    database: Path,
    spaces: Iterable[BaseSpace | None],
    results: Iterable[Path],
) -> Path:
    """Raises if `out` is the database, a file of one of the spaces, or one of the results files."""
    target = Path(out).expanduser()
    inputs = {Path(f"{database}{log}"): "the database" for log in ("", "-wal", "-shm")}
    inputs |= dict.fromkeys(results, "a results file that is read")
    for space in filter(None, spaces):
        inputs |= dict.fromkeys(space.files, f"a file of the space {space.name}")
    for path, role in inputs.items():
        if _is_same(target, path):
            raise RequestError(f"{target} is {role}. It is untouched: choose another output file.")
    return target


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
