"""Finds a space: built in, defined in this process, or in a user's Python, TOML or T1 file."""

import ast
import importlib
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tuner import folders
from tuner.errors import RequestError, suggestion
from tuner.space.argument_types import PATH, instance, list_of
from tuner.space.space import Space
from tuner.system import shell

SpaceLike = Space | str | Path
SPACE = (instance("", Space) | PATH).called("a space's name, its file, or a tuner.Space")
SPACES = SPACE | list_of("a list of those", SPACE)

_DOCUMENTS = (".toml", ".json")
# The database holds no code. So a name can only mean a space that this process has defined.
_defined: dict[str, Space] = {}


def remember(space: Space) -> None:
    _defined[space.name] = space


@cache
def built_in_names() -> list[str]:
    files = (path for path in folders.SEARCH_SPACES.iterdir() if path.suffix == ".py")
    return sorted(path.stem for path in files if not path.name.startswith("_"))


def is_built_in(space: Space) -> bool:
    return space.origin in built_in_names()


def is_generated(space: Space) -> bool:
    """Whether cltune wrote its kernels. Their faults are then a driver's, and not a user's."""
    return space.is_a_line or is_built_in(space)


@cache
def _built_in(name: str) -> Space:
    space: Space = importlib.import_module(f"tuner.search_spaces.{name}").space
    space.origin = name
    return space


def spaces() -> list[Space]:
    """Lists the built-in spaces.

    Example:
        print([space.name for space in tuner.spaces()])
    """
    return [_built_in(name) for name in built_in_names()]


def find(given: SpaceLike, anew: bool = False) -> Space | None:
    """Returns None for a name that is neither built in nor defined in this process.

    A file is run again if it has changed, or if `anew` is set.
    """
    if isinstance(given, Space):
        return given
    # An imported space may be named after a JSON file that is no longer there.
    is_a_document = str(given).lower().endswith(_DOCUMENTS) and Path(given).expanduser().is_file()
    if not isinstance(given, str) or given.lower().endswith(".py") or is_a_document:
        space = _load_file(Path(given).expanduser(), anew)
        space.origin = str(given)
        return space
    if given in _defined and given in built_in_names():
        warnings.warn(
            f"{given!r} means the built-in space. For your own kernel of that name, give the "
            "result of tuner.define() in place of the name.",
            stacklevel=2,
        )
    return by_name(given)


def by_name(name: str) -> Space | None:
    """Never runs a file, so it is safe for a name from a database."""
    return _built_in(name) if name in built_in_names() else _defined.get(name)


def as_spaces(given: SpaceLike | Sequence[SpaceLike]) -> list[SpaceLike]:
    return [given] if isinstance(given, Space | str | os.PathLike) else list(given)


def name_of(given: SpaceLike) -> str:
    known = find(given)
    return known.name if known else str(given)


def particular(given: SpaceLike) -> Space | None:
    """The user's space, if given as a file or an object. A name stands for all of its results."""
    if isinstance(given, str) and by_name(given):
        return None
    space = find(given)
    return None if space is None or is_built_in(space) else space


def resolve(given: SpaceLike, anew: bool = False) -> Space:
    space = find(given, anew)
    if space is None:
        raise unknown(str(given))
    return space


def unknown(name: str) -> RequestError:
    if name.lower().endswith(_DOCUMENTS):
        return _no_file(name)
    if name.lower().endswith(".cl"):
        return RequestError(
            f"{name} is a kernel, and no space. Start with: cltune init {shell.quote(name)}"
        )
    return RequestError(
        f"Unknown space {name!r}. {suggestion(name, [*built_in_names(), *_defined])} "
        "For a kernel of your own, give its .py, .toml or T1 file, or in Python the result of "
        "tuner.define()."
    )


def _no_file(path: str | Path) -> RequestError:
    return RequestError(f"There is no file {path}. Check the path.")


class _Loaded(NamedTuple):
    space: Space
    # The modification time and size of each file that the space was made from.
    stamps: dict[Path, tuple[int, int]]


_loaded: dict[Path, _Loaded] = {}


def files_of(space: Space) -> list[Path]:
    """The files that the space is made from."""
    kernels = [space, *([space.reference] if isinstance(space.reference, Space) else [])]
    loaded = (path for kept in _loaded.values() if kept.space is space for path in kept.stamps)
    return [*loaded, *(file for each in kernels for file in each.source.files)]


def _load_file(path: Path, anew: bool) -> Space:
    key = path.absolute()
    kept = _loaded.get(key)
    if anew or kept is None or kept.stamps != _stamps(kept.stamps):
        space, files = _read(path)
        files += files_of(space)
        kept = _loaded[key] = _Loaded(space, _stamps([key, *(file.absolute() for file in files)]))
    return kept.space


def _read(path: Path) -> tuple[Space, list[Path]]:
    """Returns the space, and the other files that it may be made from."""
    if not path.is_file():
        raise _no_file(path)
    suffix = path.suffix.lower()
    if suffix == ".cl":
        raise unknown(str(path))
    if suffix not in _DOCUMENTS:
        return _run_file(path), _named_in(path.absolute())
    # Imported here, because most lookups need neither.
    from tuner.space.t1_file import read_t1
    from tuner.space.toml_file import read_toml

    try:
        return (read_toml if suffix == ".toml" else read_t1)(path)
    except RequestError as error:
        raise RequestError(f"{path}: {error}") from None


def _stamps(paths: Iterable[Path]) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for path in paths:
        with suppress(OSError, ValueError):
            status = path.stat()
            stamps[path] = (status.st_mtime_ns, status.st_size)
    return stamps


def _named_in(path: Path) -> list[Path]:
    """Returns the files that the file names, as in `Path("kernel.cl").read_text()`, or imports."""
    names = {*_file_names(ast.parse(path.read_bytes()))}
    return [folder / name for folder in {path.resolve().parent, Path.cwd()} for name in names]


def _file_names(node: ast.AST) -> Iterator[str]:
    match node:
        # Skip the files that it writes, and the part that runs only as a script.
        case ast.keyword(arg="out" | "record"):
            return
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
            return
        case ast.Constant(value=str(text)) if Path(text).suffix:
            yield text
        case ast.alias(name=module) | ast.ImportFrom(module=str(module)):
            yield f"{module.replace('.', '/')}.py"
    for child in ast.iter_child_nodes(node):
        yield from _file_names(child)


def _run_file(path: Path) -> Space:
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
