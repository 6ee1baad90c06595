"""Writes `#include` files into the source, and finds its lines again in them.

A self-contained source is never served stale by a driver's cache, and needs no `-I`.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from tuner.errors import RequestError
from tuner.space.plan import digest

MAX_SOURCE_BYTES = 16 * 2**20
# The label of what a template has rendered.
GENERATED = "generated source"

# Comments and strings come first, so that a directive inside one is passed over.
_INCLUDE = re.compile(
    r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"'
    r'|^[ \t]*#[ \t]*include[ \t]*(?:["<](?P<file>[^">\n]+)[">]|(?P<macro>\w+))',
    re.M | re.S,
)
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.M)
# A comment and not `#line`, which some compilers ignore.
_ORIGIN = re.compile(r"// from (?P<file>.+), line (?P<line>\d+)")


def read_source(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise RequestError(f"{path} is over the limit of 16 MiB for a source file.")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if "\0" in text:
        raise RequestError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def origin_mark(label: str, line: int) -> str:
    return f"// from {' '.join(label.split())}, line {line}\n"


def locate(source: str, line: int) -> tuple[str, str] | None:
    """Where a line of the assembled source was written, and its text."""
    lines = source.split("\n")
    if not 1 <= line <= len(lines):
        return None
    for above in range(line - 2, -1, -1):
        if mark := _ORIGIN.fullmatch(lines[above]):
            return f"{mark['file']}, line {int(mark['line']) + line - above - 2}", lines[line - 1]
    return f"{GENERATED}, line {line}", lines[line - 1]


class Includes:
    """Reads each file once, so that an edit in mid-search cannot mix two versions."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        self.texts: dict[Path, str] = {}

    def find(self, name: str, beside: Path | None = None) -> Path | None:
        for directory in [beside, *self._directories] if beside else self._directories:
            path = (directory / name).resolve()
            if path in self.texts or path.is_file():
                if path not in self.texts:
                    self.texts[path] = read_source(path)
                return path
        return None

    def expand(self, text: str, label: str, open_files: tuple[Path, ...] = ()) -> str:
        def replace(match: re.Match[str]) -> str:
            if match["macro"]:
                raise RequestError(
                    f"{label} includes the macro {match['macro']}, so changes to that file cannot "
                    "be tracked. Name each file, and choose between them with #if."
                )
            beside = open_files[-1].parent if open_files else None
            path = self.find(match["file"], beside) if match["file"] else None
            if path is None:
                # It may sit in a dead #if branch. If not, the compiler names it.
                return match[0]
            body = "" if path in open_files else self._body(path, open_files)
            return f"{body}\n{origin_mark(label, text.count(chr(10), 0, match.end()) + 1)}"

        return _INCLUDE.sub(replace, text) if "include" in text else text

    def _body(self, path: Path, open_files: tuple[Path, ...]) -> str:
        text, once = _ONCE.subn("", self.texts[path])
        body = origin_mark(path.name, 1) + self.expand(text, path.name, (*open_files, path))
        guard = f"CLTUNE_ONCE_{digest(path.name, text)}"
        return f"#ifndef {guard}\n#define {guard}\n{body}\n#endif" if once else body
