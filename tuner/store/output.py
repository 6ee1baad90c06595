"""Writes the file that a command was asked for, and never over the database."""

import os
from pathlib import Path

from tuner.errors import RequestError


def output_path(out: str | os.PathLike[str], database: Path) -> Path:
    target = Path(out).expanduser()
    if target.resolve() == database.resolve():
        raise RequestError(f"{target} is the database. Choose another output file.")
    return target


def write_output(target: Path, text: str) -> None:
    try:
        target.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror}. Check the path.") from None
