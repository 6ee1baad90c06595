"""Runs a user's FILE.py, and keeps its space until a file changes."""

import ast
import runpy
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tuner.errors import RequestError
from tuner.space.space import Space


class _Loaded(NamedTuple):
    space: Space
    # The time and size of each file that it was made from.
    stamps: dict[Path, tuple[int, int]]


_loaded: dict[Path, _Loaded] = {}


def load(path: Path, anew: bool) -> Space:
    key = path.absolute()
    kept = _loaded.get(key)
    if anew or kept is None or kept.stamps != _stamps(kept.stamps):
        space = _run(path)
        kept = _loaded[key] = _Loaded(space, _stamps([key, *space.source.files, *_named_in(key)]))
    return kept.space


def _stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for path in paths:
        with suppress(OSError, ValueError):
            status = path.stat()
            stamps[path] = (status.st_mtime_ns, status.st_size)
    return stamps


def _named_in(path: Path) -> list[Path]:
    """What the file may read by itself, as in `Path("kernel.cl").read_text()`."""
    nodes = ast.walk(ast.parse(path.read_bytes()))
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    names = [text for text in constants if isinstance(text, str) and Path(text).suffix]
    return [folder / name for folder in {path.resolve().parent, Path.cwd()} for name in names]


def _run(path: Path) -> Space:
    if not path.is_file():
        raise RequestError(f"There is no file {path}. Check the path.")
    filename = str(path.resolve())
    # As when Python runs a script, the file can import its neighbours.
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        names = runpy.run_path(filename)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == filename]
        where = f"{path}, line {frames[-1].lineno}" if frames else path
        kind = "" if isinstance(error, RequestError) else f"{type(error).__name__}: "
        raise RequestError(f"{where}: {kind}{error}") from error
    finally:
        sys.path.remove(folder)
    found = [value for value in names.values() if isinstance(value, Space)]
    if isinstance(chosen := names.get("space"), Space):
        return chosen
    if len(found) != 1:
        raise RequestError(f"{path} must define one space, as `space = tuner.Space(...)`.")
    return found[0]
