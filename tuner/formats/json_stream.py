"""Reads a JSON file piece by piece."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

_CHUNK = 2**20
_LARGEST_VALUE = 16 * _CHUNK
_NOT_BLANK = re.compile(r"\S")
_decode = json.JSONDecoder().raw_decode


class JsonStream:
    """Reads JSON one member at a time, because results files can be gigabytes long.

    Python's own decoder parses each member. Streaming parsers refuse the NaN and Infinity that
    tuners write. Raises `EOFError` if the text ends in the middle of a value.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at = stream, "", 0

    def _read_more(self) -> bool:
        more = self._stream.read(_CHUNK)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """Returns the next character that is not blank, or "" at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, allowed: str) -> str:
        if not (mark := self.peek()):
            raise EOFError
        if mark not in allowed:
            raise json.JSONDecodeError("", self._text, self._at)
        self._at += 1
        return mark

    def value(self) -> Any:
        self.peek()
        # A number that is cut off at the end of the buffer would parse as a wrong number.
        if len(self._text) - self._at < 64:
            self._read_more()
        while True:
            try:
                found, self._at = _decode(self._text, self._at)
                return found
            except json.JSONDecodeError:
                if len(self._text) - self._at > _LARGEST_VALUE:
                    raise
                if not self._read_more():
                    if "}" in self._text:
                        raise
                    raise EOFError from None

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self._take("," + closing) == closing:
                return
        self._take(closing)

    def keys(self) -> Iterator[str]:
        """Yields the keys of an object. The caller must read each key's value."""
        for _ in self._entries("{", "}"):
            key = self.value()
            self._take(":")
            yield key

    def items(self) -> Iterator[Any]:
        """Yields the items of an array."""
        return (self.value() for _ in self._entries("[", "]"))

    def positions(self) -> Iterator[None]:
        """Yields before each item of an array. The caller must read the item."""
        return self._entries("[", "]")
