"""Turns parameter values into OpenCL C: by `#define` for plain source, by Mako for templates.

Included files are copied into the source. A driver's cache then cannot serve an old version of
them, and the compiler needs no `-I`.

Mako is imported on first use. It takes a fifth of a worker's start, and workers render nothing.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from tuner import folders
from tuner.errors import RequestError
from tuner.space.plan import digest
from tuner.system import machine, shell
from tuner.system.files import decoded, write_atomically
from tuner.trial import Value

MAX_SOURCE_BYTES = 16 * 2**20
_MAX_OPTIONS, _MAX_INCLUDES = 100_000, 10_000
# What messages call the output of a template.
GENERATED = "generated source"
# Follows a line that was rewritten, so that a message can show the user's own text.
AS_WRITTEN = " // as written: "

# It also matches comments and strings, so that an #include inside one is skipped.
_INCLUDE = re.compile(
    r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"'
    r'|^[ \t]*#[ \t]*include[ \t]*(?:["<](?P<file>[^">\n]+)[">]|(?P<macro>\w+))',
    re.M | re.S,
)
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.M)
# Marks where the following lines come from. Some compilers ignore `#line`.
ORIGIN = re.compile(r"// from (?P<file>.+), line (?P<line>\d+)")
_MAKO_NAMES = {"local", "capture", "caller", "loop", "context", "self", "parent", "next"}
_FILE_REFERENCE = re.compile(r"""(?:<%\w+\s[^>]*?\bfile\s*=|#\s*include)\s*["'<]([^"'>\n]+)""")
_EXPRESSION = re.compile(r"\$\{(?:[^{}]|\{[^{}]*\})*\}")
_WIDE_TYPE = re.compile(r"\bu?(char|short|half|int|float|long|double)(2|3|4|8|16)\b")
# The vectors that a rewrite adds need only the alignment of an element.
_STATED_ALIGNMENT = re.compile(r"// Rewritten by cltune\. Buffers must be aligned to (\d+) bytes")
_SCALAR_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}
# The alignment of any NumPy array, and the alignment of OpenCL's widest type.
NUMPY_ALIGNMENT, FULL_ALIGNMENT = 16, 128


def read_source(path: Path) -> str:
    try:
        with decoded(path.open("rb"), errors="replace") as file:
            # A pipe or a device does not tell its size.
            text = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(text) > MAX_SOURCE_BYTES:
        raise RequestError(f"{path} is over the limit of 16 MiB for a source file.")
    if "\0" in text:
        raise RequestError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def render_own_template(path: str, /, **values: Any) -> str:
    """Renders one of cltune's own templates, by its path under `templates`."""
    return str(_own_template(path).render(**values))


@cache
def _own_template(path: str) -> Any:
    from mako.lookup import TemplateLookup

    lookup = TemplateLookup([str(folders.TEMPLATES)], strict_undefined=True, input_encoding="utf-8")
    return lookup.get_template(path)


def origin_mark(label: str, line: int) -> str:
    return f"// from {' '.join(label.split())}, line {line}\n"


def locate(source: str, line: int) -> tuple[str, str] | None:
    """Returns the file and line that a line of the assembled source comes from, and its text."""
    lines = source.split("\n")
    if not 1 <= line <= len(lines):
        return None
    for above in range(line - 2, -1, -1):
        if mark := ORIGIN.fullmatch(lines[above]):
            text = lines[line - 1].split(AS_WRITTEN, 1)[-1]
            return f"{mark['file']}, line {int(mark['line']) + line - above - 2}", text
    return f"{GENERATED}, line {line}", lines[line - 1]


class Includes:
    """Reads each file only once, so that an edit during a search cannot mix two versions."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        self.texts: dict[Path, str] = {}
        self._expansions = 0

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
                # It may be in an inactive #if branch. If it is not, the compiler reports it.
                return match[0]
            body = "" if path in open_files else self._body(path, open_files)
            return f"{body}\n{origin_mark(label, text.count(chr(10), 0, match.end()) + 1)}"

        if not open_files:
            self._expansions = 0
        return _INCLUDE.sub(replace, text) if "include" in text else text

    def _body(self, path: Path, open_files: tuple[Path, ...]) -> str:
        # Files that each include the next one twice would double the text each time.
        self._expansions += 1
        if self._expansions > _MAX_INCLUDES:
            raise RequestError(
                f"With {path.name}, the source is over the limit of {_MAX_INCLUDES:,} includes. "
                "Include each file in fewer places."
            )
        text, once = _ONCE.subn("", self.texts[path])
        body = origin_mark(path.name, 1) + self.expand(text, path.name, (*open_files, path))
        guard = f"CLTUNE_ONCE_{digest(path.name, text)}"
        return f"#ifndef {guard}\n#define {guard}\n{body}\n#endif" if once else body


def assumed_alignment(source: str) -> int:
    """The alignment that a kernel may rely on: the size of the widest type that it names."""
    if stated := _STATED_ALIGNMENT.match(source):
        return int(stated[1])
    # A macro could paste the name of any vector type together.
    if "##" in source:
        return FULL_ALIGNMENT
    widths = [
        _SCALAR_BYTES[scalar] * (4 if lanes == "3" else int(lanes))
        for scalar, lanes in _WIDE_TYPE.findall(source)
    ]
    return max([NUMPY_ALIGNMENT, *widths])


class Source:
    """Plain OpenCL C. It does not go through Mako, which would remove `##` and backslashes."""

    def __init__(
        self, given: str | Path, include_dirs: Sequence[str | Path], options: str | Sequence[str]
    ) -> None:
        if isinstance(given, str) and re.fullmatch(r"[^\n{};#]*\.\w+", given):
            raise RequestError(f"{given!r} looks like a file name. Pass Path({given!r}).")
        self.label = given.name if isinstance(given, Path) else "source"
        self.text = read_source(given) if isinstance(given, Path) else given.lstrip("\ufeff")
        self.options, from_options = split_options(options)
        listed = [include_dirs] if isinstance(include_dirs, str | Path) else include_dirs
        home = given.parent if isinstance(given, Path) else Path()
        self.directories = [Path(d).resolve() for d in (home, *listed, *from_options)]
        self._includes = Includes(self._search_path())
        self.fingerprint = digest(self.text, self.options, self._referenced(self.text, None, set()))
        self.files = [
            *self._includes.texts,
            *([given.absolute()] if isinstance(given, Path) else []),
        ]

    def _search_path(self) -> list[Path]:
        return self.directories

    def _referenced(self, text: str, beside: Path | None, seen: set[Path]) -> list[str]:
        texts = []
        for name in _FILE_REFERENCE.findall(text):
            path = self._includes.find(name, beside)
            if path and path not in seen:
                seen.add(path)
                own = self._includes.texts[path]
                texts += [own, *self._referenced(own, path.parent, seen)]
        return texts

    def check_names(self, names: Collection[str]) -> None:
        """Refuses names that this kind of source cannot take."""

    def option_parameters(self, names: Collection[str]) -> dict[int, str]:
        """The words of the options that stand for a parameter's value, by their position."""
        pairs = enumerate(pairwise(("", *self.options)))
        # After a lone -D or -U comes the name of a macro.
        return {
            position: word
            for position, (before, word) in pairs
            if word in names and before not in ("-D", "-U")
        }

    def with_source_line(self, message: str) -> str:
        """Rewrites a compiler's message so that it names the line in the user's file."""
        return message

    def render(self, parameters: Mapping[str, Value], context: Mapping[str, Any]) -> str:
        body = self._includes.expand(self.text, self.label)
        # Define only the macros in use, so configs that differ only in geometry share a program.
        uses = " ".join([body, *self.options, *map(str, parameters.values())])
        words = set(re.findall(r"\w+", uses))
        in_options = self.option_parameters(parameters).values()
        defines = [
            f"#define {name} {int(value) if isinstance(value, bool) else value}\n"
            for name, value in parameters.items()
            if (name in words or "##" in uses) and name not in in_options
        ]
        return "".join(defines) + origin_mark(self.label, 1) + body


class TemplateSource(Source):
    """A Mako template. It sees the parameters, the dimensions, `dtype` and `device`."""

    _caches = True

    @cached_property
    def _template(self) -> Any:
        """Compiled on first use, because a lookup does not need it."""
        from mako.exceptions import MakoException
        from mako.lookup import TemplateLookup
        from mako.template import Template

        directories = [str(directory) for directory in self._search_path()]
        settings = {"strict_undefined": True, "input_encoding": "utf-8"}
        modules = self._module_folder()
        # On Windows, Mako's own writer copies over a module that another process may be reading.
        lookup = TemplateLookup(
            directories,
            modules,
            filesystem_checks=False,
            module_writer=write_atomically,
            **settings,
        )
        try:
            if modules:
                return lookup.get_template(self.label)
            return Template(self.text, lookup=lookup, **settings)
        except (MakoException, SyntaxError) as error:
            raise RequestError(f"{self.label} is not a valid Mako template: {error}") from None

    def _module_folder(self) -> str | None:
        """Where Mako keeps a built-in template once compiled. That is half of a first call."""
        if self._caches and self.directories[0] == (folders.TEMPLATES / "kernels").resolve():
            return str(machine.cache_folder() / "templates" / self.fingerprint)
        return None

    def _search_path(self) -> list[Path]:
        return [*self.directories, folders.TEMPLATES / "kernels"]

    def check_names(self, names: Collection[str]) -> None:
        if taken := sorted(_MAKO_NAMES.intersection(names)):
            raise RequestError(f"Mako keeps the name {taken[0]!r} for itself. Choose another.")

    def with_source_line(self, message: str) -> str:
        """Mako does not track lines, so this finds template lines that could have made this one."""
        if not (found := re.fullmatch(rf"{GENERATED}, line \d+(: .*\n)(.*)", message)):
            return message
        files = {self.label: self.text, **{p.name: t for p, t in self._includes.texts.items()}}
        places: dict[int, list[str]] = defaultdict(list)
        for label, text in files.items():
            for number, line in enumerate(text.splitlines(), 1):
                fixed = _EXPRESSION.split(line.strip())
                pattern = "*".join(map(glob.escape, fixed))
                if any(fixed) and fnmatchcase(found[2].strip(), pattern):
                    places[len("".join(fixed))].append(f"{label}, line {number}")
        return " or ".join(places[max(places)][:3]) + found[1] + found[2] if places else message

    def render(self, parameters: Mapping[str, Value], context: Mapping[str, Any]) -> str:
        from mako.exceptions import RichTraceback

        try:
            text = self._template.render(**parameters, **context)
        except Exception as error:
            if self._module_folder():
                # The cache may be unwritable, full or damaged. That must only cost time.
                self._caches = False
                vars(self).pop("_template", None)
                return TemplateSource.render(self, parameters, context)
            if "_template" not in vars(self):
                raise
            raise RequestError(
                f"{self.label} failed near line {RichTraceback().lineno} with "
                f"{type(error).__name__}: {error}. It was given {dict(parameters)} "
                f"and {', '.join(context)}."
            ) from error
        return self._includes.expand(text.lstrip("\n"), GENERATED)


def split_options(options: str | Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """Returns the compiler options without `-I`, and the `-I` directories."""
    if len(options) > _MAX_OPTIONS:
        raise RequestError(
            f"The compiler options are over the limit of {_MAX_OPTIONS:,} characters. "
            "Move the macros into the source."
        )
    try:
        words = iter(shell.split(options) if isinstance(options, str) else options)
    except ValueError as error:
        raise RequestError(f"Cannot read options={options!r}: {error}. Give a list.") from None
    kept, directories = [], []
    for word in words:
        if word.startswith("-I"):
            directories.append(word[2:].strip() or next(words, "."))
        else:
            kept.append(word)
    return tuple(kept), directories


def option_words(name: str, value: Value) -> tuple[str, ...]:
    """The compiler options that one value of a parameter stands for."""
    if not isinstance(value, str):
        raise RequestError(
            f"{name} is a word of the options, so its values must be text, such as "
            f'"-cl-mad-enable" or "". It has {value!r}. For a macro, take it out of the options.'
        )
    try:
        words, directories = split_options(shell.split(value))
    except ValueError as error:
        raise RequestError(
            f"Cannot read {name}={value!r} as compiler options: {error}. Check its quotes."
        ) from None
    if directories:
        raise RequestError(
            f"{name} cannot be {value!r}, because all configs share their included files. "
            "Move -I to options or include_dirs, and choose between files with #if."
        )
    return words
