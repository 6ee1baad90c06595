"""Finds a space: built in, defined in this process, or in a user's Python, TOML or T1 file."""

import ast
import os
import re
import runpy
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import RequestError, suggestion
from tuner.frontends.capture.recording import is_recording
from tuner.frontends.registry import by_name, defined_names
from tuner.space.argument_types import PATH, instance, list_of
from tuner.space.space import BaseSpace, built_in_names
from tuner.system import shell

SpaceLike = BaseSpace | str | Path
SPACE = (instance("", BaseSpace) | PATH).called("a space's name, its file, or a tuner.Space")
SPACES = SPACE | list_of("a list of those", SPACE)

_DOCUMENTS = (".toml", ".json")
_GUARD = '`if __name__ == "__main__":`'


def find(given: SpaceLike, anew: bool = False) -> BaseSpace | None:
    """Returns None for a name that is neither built in nor defined in this process.

    A file is run again if it has changed, or if `anew` is set.
    """
    if isinstance(given, BaseSpace):
        return given
    if is_recording(given) and not by_name(str(given)):
        raise RequestError(
            f"{given} is a recording, which only the commands search, export and report take. Name "
            "one of its kernels, as in --space PROGRAM:KERNEL."
        )
    # An imported space may be named after a JSON file that is no longer there.
    is_a_document = str(given).lower().endswith(_DOCUMENTS) and Path(given).expanduser().is_file()
    if not isinstance(given, str) or given.lower().endswith(".py") or is_a_document:
        space = _load_file(Path(given).expanduser(), anew)
        space.origin = str(given)
        return space
    if given in defined_names() and given in built_in_names():
        warnings.warn(
            f"{given!r} means the built-in space. For your own kernel of that name, give the "
            "result of tuner.define() in place of the name.",
            stacklevel=2,
        )
    return by_name(given)


def as_spaces(given: SpaceLike | Sequence[SpaceLike]) -> list[SpaceLike]:
    return [given] if isinstance(given, BaseSpace | str | os.PathLike) else list(given)


def name_of(given: SpaceLike) -> str:
    known = find(given)
    return known.name if known else str(given)


def particular(given: SpaceLike) -> BaseSpace | None:
    """The user's space, if given as a file or an object. A name stands for all of its results."""
    if isinstance(given, str) and by_name(given):
        return None
    space = find(given)
    return None if space is None or space.is_built_in else space


def resolve(given: SpaceLike, anew: bool = False) -> BaseSpace:
    """A caller that is about to measure the space sets `anew`, and gets it as it is now."""
    if anew:
        stop_a_running_file(given)
    space = find(given, anew)
    if space is None:
        raise unknown(str(given))
    return space


class _SearchStarts(BaseException):
    """It is no `Exception`, so that the user's own `except` lets it pass."""


@dataclass(eq=False)
class _RunningFile:
    # The file did not start these, so their searches go ahead.
    other_threads: set[threading.Thread]
    # It is kept here, because a thread or a bare `except` may swallow it.
    stop: _SearchStarts | None = None


_running_files: list[_RunningFile] = []


def stop_a_running_file(searched: SpaceLike) -> None:
    """Call it before a search. A file that is run only for its space must not search."""
    for file in _running_files[::-1]:
        if threading.current_thread() not in file.other_threads:
            stop = _SearchStarts(searched)
            file.stop = file.stop or stop
            raise stop


def unknown(name: str) -> RequestError:
    if name.lower().endswith(_DOCUMENTS):
        return _no_file(name)
    if name.lower().endswith(".cl"):
        return RequestError(
            f"{name} is only a kernel's source. cltune needs a .toml file that says how to launch "
            f"it. To get one, run: cltune init {shell.quote(name)}"
        )
    if re.fullmatch(r"[^:/\\]+(:\w+)+", name):
        return RequestError(
            f"{name} looks like a kernel of a program. To tune or export it, give the recording's "
            "folder as --space. The search's summary names it after 'Recorded'."
        )
    return RequestError(
        f"Unknown space {name!r}. {suggestion(name, [*built_in_names(), *defined_names()])} "
        "For a kernel of your own, give its .py, .toml or T1 file, or in Python the result of "
        "tuner.define(). For a program, give the folder after 'Recorded' in its "
        "search's summary."
    )


def _no_file(path: str | Path) -> RequestError:
    return RequestError(f"There is no file {path}. Check the path.")


class _Loaded(NamedTuple):
    space: BaseSpace
    # The modification time and size of each file that the space was made from.
    stamps: dict[Path, tuple[int, int]]


_loaded: dict[Path, _Loaded] = {}


def _load_file(path: Path, anew: bool) -> BaseSpace:
    key = path.absolute()
    kept = _loaded.get(key)
    if anew or kept is None or kept.stamps != _stamps(kept.stamps):
        space, files = _read(path)
        stamps = _stamps([key, *(file.absolute() for file in [*files, *space.files])])
        space.origin_files = [*stamps]
        kept = _loaded[key] = _Loaded(space, stamps)
    return kept.space


def _read(path: Path) -> tuple[BaseSpace, list[Path]]:
    """Returns the space, and the other files that it may be made from."""
    if not path.is_file():
        raise _no_file(path)
    suffix = path.suffix.lower()
    if suffix == ".cl":
        raise unknown(str(path))
    if suffix not in _DOCUMENTS:
        return _run_file(path), _named_in(path.absolute())
    # Imported here, because most lookups need neither.
    from tuner.frontends.t1_file import read_t1
    from tuner.frontends.toml_file import read_toml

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


def _run_file(path: Path) -> BaseSpace:
    filename = str(path.resolve())
    # As when Python runs a script, the file can import its neighbours.
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    file = _RunningFile({*threading.enumerate()} - {threading.current_thread()})
    _running_files.append(file)
    try:
        with suppress(_SearchStarts):
            names = runpy.run_path(filename)
    except Exception as error:
        if not file.stop:
            kind = "" if isinstance(error, RequestError) else f"{type(error).__name__}: "
            raise RequestError(f"{_place(path, error)[0]}: {kind}{error}") from error
    finally:
        _running_files.remove(file)
        sys.path.remove(folder)
    if file.stop:
        return _space_at_the_search(path, file.stop)
    if space := _space_among(names):
        return space
    raise RequestError(
        f"{path} must define one space, as `space = tuner.define(...)`, outside of {_GUARD}."
    )


def _place(path: Path, error: BaseException) -> tuple[str, dict[str, Any]]:
    """Returns the line at which the file stopped, and the names that it had defined by then."""
    filename = str(path.resolve())
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        if frame.f_code.co_filename == filename:
            return f"{path}, line {line}", frame.f_globals
    return str(path), {}


def _space_among(names: dict[str, Any]) -> BaseSpace | None:
    if isinstance(chosen := names.get("space"), BaseSpace):
        return chosen
    found = [value for value in names.values() if isinstance(value, BaseSpace)]
    return found[0] if len(found) == 1 else None


def _space_at_the_search(path: Path, stop: _SearchStarts) -> BaseSpace:
    where, names = _place(path, stop)
    (searched,) = stop.args
    if isinstance(searched, str):
        searched = by_name(searched)
    is_its_own = isinstance(searched, BaseSpace) and not searched.is_built_in
    if is_its_own and not isinstance(names.get("space"), BaseSpace):
        names = {"space": searched}
    way_out = (
        "To have the whole file read, write `space = tuner.define(...)` at its top level, and put "
        f"`tuner.search(space)` under {_GUARD}."
    )
    if not (space := _space_among(names)):
        raise RequestError(
            f"{where}, starts a search before the file has defined a space of its own. That "
            f"search was not run. {way_out}"
        )
    warnings.warn(
        f"{where}, starts a search, which was not run. cltune read the file up to there, and "
        f"uses its space {space.name!r}. {way_out}",
        stacklevel=2,
    )
    return space
