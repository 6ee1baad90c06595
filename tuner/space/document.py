"""What the readers of TOML and T1 files share: tables that know their keys, and fixed sizes."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.errors import RequestError, suggestion
from tuner.space.argument_types import ANYTHING, TEXT, ArgumentType, instance, list_of
from tuner.space.declarations import MAX_VALUES, Buffer
from tuner.space.expression import Scope
from tuner.space.geometry import extent
from tuner.space.source import read_source
from tuner.space.space import dims_of

_TABLE = instance("a table of keys and values", dict)
NUMBER = instance("a number", int, float)
EXPRESSION_TEXT = TEXT.called("an expression in a string")

MAX_PARAMETERS = 200
# Of one list or table, such as the constraints. A parameter's values have their own limit.
_MAX_ENTRIES = 1000
_MAX_ITEMS = 200_000
# tomllib's memory grows with the square of a dotted key's parts.
_MAX_KEY_PARTS = 16
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{_MAX_KEY_PARTS}}}")
# TOML's strings and comments, which include JSON's strings. One that is not closed matches too.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.S,
)


class Table:
    """A TOML table or a JSON object. Each error names the whole key."""

    def __init__(
        self,
        key: str,
        items: Any,
        known: Collection[str] | None = None,
        ignored: dict[str, None] | None = None,
    ) -> None:
        """Refuses a key that is not `known`. With `ignored`, it is added to those instead."""
        _TABLE.require(key or "The file", items)
        self.key, self._ignored = key, ignored
        self.items: dict[str, Any] = items
        if known is None:
            return
        for name in items:
            if name in known:
                self.limit(name, MAX_VALUES if name == "Values" else _MAX_ENTRIES)
            elif ignored is None:
                raise UnknownKeyError(self.key_of(name), suggestion(name, known))
            else:
                ignored[self.key_of(name)] = None

    def limit(self, name: str, most: int) -> None:
        value = self.items.get(name)
        if isinstance(value, list | dict) and len(value) > most:
            raise RequestError(
                f"{self.key_of(name)} has {len(value):,} entries, and the limit is {most:,}. "
                "Give fewer."
            )

    def key_of(self, name: str) -> str:
        return f"{self.key}.{name}" if self.key else name

    def __contains__(self, name: str) -> bool:
        return self.items.get(name) is not None

    def get(self, name: str, kind: ArgumentType = ANYTHING, default: Any = None) -> Any:
        if name not in self:
            return default
        kind.require(self.key_of(name), self.items[name])
        return self.items[name]

    def require(self, name: str, kind: ArgumentType) -> Any:
        if name not in self:
            raise RequestError(f"{self.key_of(name)} is missing. Give {kind.wanted}.")
        return self.get(name, kind)

    def among(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.items.items() if name in names}

    def table(self, name: str, known: Collection[str] | None = None) -> "Table":
        return Table(self.key_of(name), self.get(name, default={}), known, self._ignored)

    def tables(self, name: str, known: Collection[str]) -> list["Table"]:
        listed = self.get(name, list_of("a list of tables", ANYTHING), [])
        key = self.key_of(name)
        return [Table(f"{key}[{at}]", x, known, self._ignored) for at, x in enumerate(listed)]

    @contextmanager
    def naming(self, name: str = "") -> Iterator[None]:
        """Puts the key in front of an error from code that does not know it."""
        key = self.key_of(name) if name else self.key
        try:
            yield
        except RequestError as error:
            if not key or str(error).startswith(key):
                raise
            raise RequestError(f"{key}: {error}") from None


class UnknownKeyError(RequestError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"{key} is unknown. {hint}")
        self.key = key


def read_document(path: Path, loads: Callable[[str], Any], remedy: str) -> Any:
    text = read_source(path)
    _check_extent(text)
    try:
        return loads(text)
    except RecursionError:
        raise RequestError(f"It is nested too deeply. {remedy}") from None
    except ValueError as error:
        raise RequestError(f"It cannot be read: {error}. {remedy}") from None


def _check_extent(text: str) -> None:
    """Refuses a text that would take its parser too much time or memory."""
    bare, strings = _STRING_OR_COMMENT.subn("s", text, _MAX_ITEMS + 1)
    if max(strings, sum(map(bare.count, ",.=[{\n"))) > _MAX_ITEMS:
        raise RequestError(
            f"It is over the limit of {_MAX_ITEMS:,} keys, values and lines in all. Shorten it."
        )
    if _LONG_KEY.search(bare):
        raise RequestError(f"A dotted key is over the limit of {_MAX_KEY_PARTS} parts. Shorten it.")


def with_fixed_dims(
    buffers: Sequence[Buffer], constants: Mapping[str, Any]
) -> tuple[list[Buffer], dict[str, int]]:
    """Gives each axis a dimension, as `define` does. So results of another size stay apart."""
    named = []
    dims: dict[str, int] = {}
    for buffer in buffers:
        if buffer.role != "scratch":
            shape = Scope((), constants).expression(f"The shape of {buffer.name}", buffer.shape)
            own = dims_of(buffer.name, extent(shape.label, shape({})))
            dims |= own
            buffer = replace(buffer, shape=list(own))
        named.append(buffer)
    return named, dims
