"""Reads a JSON file piece by piece."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from tuner.store.results_file import require_at_most

_CHUNK = 2**20
_LARGEST_VALUE = 2**24
# No number or word of JSON is longer.
_TOKEN = 64
_NOT_BLANK = re.compile(r"\S")
_decode = json.JSONDecoder().raw_decode


class JsonStream:
    """Reads JSON one member at a time, because results files can be gigabytes long.

    Python's own decoder parses each member. Streaming parsers refuse the NaN and Infinity that
    tuners write. Raises `EOFError` if the text ends in the middle of a value.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at = stream, "", 0
        # The characters of the latest value.
        self.last_length = 0

    def _read_more(self, least: int = 0) -> bool:
        more = self._stream.read(max(least, _CHUNK))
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
        if len(self._text) - self._at < _TOKEN:
            self._read_more()
        while True:
            try:
                found, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                self._read_rest_of_value(error)
            else:
                self.last_length, self._at = end - self._at, end
                return found

    def _read_rest_of_value(self, error: json.JSONDecodeError) -> None:
        """Reads on, because the buffer may end in the value. Raises if that cannot help."""
        is_cut = "Unterminated" in error.msg or error.pos > len(self._text) - _TOKEN
        length = len(self._text) - self._at
        if is_cut:
            require_at_most(_LARGEST_VALUE, length + 1, "characters in a value", "Remove that")
        # Doubling keeps the attempts few.
        if length < _LARGEST_VALUE and self._read_more(min(length, _LARGEST_VALUE - length)):
            return
        raise error if "}" in self._text else EOFError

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
