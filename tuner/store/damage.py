"""Turns whatever a damaged file raises into an error that names the file."""

import json
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from tuner.errors import RequestError
from tuner.text import printable

_MISSHAPEN = (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@contextmanager
def blaming_file(label: str, remedy: str) -> Iterator[None]:
    """A reader states a cause of its own as a `ValueError`."""
    try:
        yield
    except RequestError:
        raise
    except (OSError, EOFError, zlib.error, sqlite3.Error, ValueError, *_MISSHAPEN) as error:
        cause = printable(_cause(error)).rstrip(".")
        raise RequestError(f"Cannot read {label}: {cause}. {remedy}") from None


def _cause(error: BaseException) -> str:
    match error:
        case UnicodeDecodeError():
            return "it is not UTF-8 text. Save it as UTF-8"
        case json.JSONDecodeError() if rest := error.doc[error.pos :].strip():
            return f"its JSON is broken at {rest[:30]!r}"
        case json.JSONDecodeError() | EOFError() | zlib.error():
            return "it is cut short, or damaged"
        case OSError():
            return error.strerror or str(error)
        case KeyError():
            return f"the field {error} is missing"
    return "a field holds the wrong kind of value" if isinstance(error, _MISSHAPEN) else str(error)
