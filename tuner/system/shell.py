"""Quotes and splits words as this system's shell does."""

import os
import shlex
import sys
from collections.abc import Iterable

_ON_WINDOWS = sys.platform == "win32"


def quote(word: str) -> str:
    if not _ON_WINDOWS:
        return shlex.quote(word)
    # Both of Windows' shells take double quotes. PowerShell splits a bare word at a comma.
    plain = word and all(letter.isalnum() or letter in "-_=.:/\\" for letter in word)
    return word if plain else '"' + word.replace('"', '""') + '"'


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def cltune(command: str, *flags: str, **options: str | os.PathLike[str] | None) -> str:
    """A command line for the user to copy. An option without a value is left out."""
    words = ["cltune", command]
    for name, value in options.items():
        if value:
            words += [f"--{name}", os.fspath(value)]
    return join([*words, *flags])


def split(text: str) -> list[str]:
    """On Windows a backslash is part of a path, and escapes nothing."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = "" if _ON_WINDOWS else "\\"
    return list(words)
