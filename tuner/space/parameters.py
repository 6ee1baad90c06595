"""Checks parameter declarations, and narrows them to the values that a user asks for."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.space.formula import suggestion
from tuner.trial import PLAIN_HOST, Value

Choices = dict[str, tuple[Value, ...]]

MAX_VALUES = 4096
_RESERVED = ("dtype", "device", *PLAIN_HOST)


def check_name(name: object, taken: Iterable[str]) -> None:
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise RequestError(f"{name!r} cannot be a name. Use letters, digits and underscores.")
    if name in (*_RESERVED, *taken):
        raise RequestError(f"The name {name!r} is already in use. Choose another.")


def declared(params: Mapping[str, Iterable[Any]], dims: Iterable[str]) -> Choices:
    if not params:
        raise RequestError("There is nothing to tune. Give params, such as {'WG': [32, 64]}.")
    choices = {}
    for name, given in params.items():
        check_name(name, dims)
        listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        values = [_plain(name, value) for value in islice(listed, MAX_VALUES + 1)]
        if not 1 <= len(values) <= MAX_VALUES:
            raise RequestError(f"Give the parameter {name} from 1 to {MAX_VALUES} values.")
        choices[name] = tuple(dict.fromkeys(values))
    return choices


def _plain(name: str, given: Any) -> Value:
    value = given.item() if isinstance(given, np.generic) else given
    if isinstance(value, str) and value.isprintable() and not value.rstrip().endswith("\\"):
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise RequestError(
        f"The parameter {name} cannot be {value!r}. "
        "Use integers, finite floats, booleans or strings of one line."
    )


def narrowed(choices: Choices, wanted: Mapping[str, Any]) -> Choices:
    """Wanted values may be spelt as text, as on a command line."""
    result = dict(choices)
    for name, given in wanted.items():
        if name not in choices:
            raise RequestError(f"Unknown parameter {name!r}. {suggestion(name, choices)}")
        if isinstance(given, str) and given not in choices[name]:
            given = [part.strip() for part in given.split(",")]
        listed = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        picked = {_pick(name, value, choices[name]) for value in listed}
        if not picked:
            raise RequestError(f"No value is left for {name}. Give at least one.")
        result[name] = tuple(value for value in choices[name] if value in picked)
    return result


def _pick(name: str, wanted: Any, values: tuple[Value, ...]) -> Value:
    for value in values:
        if value == wanted:
            return value
    for value in values:
        spellings = [str(value).lower()] + ([] if isinstance(value, str) else [f"{value:g}"])
        if str(wanted).lower() in spellings:
            return value
    offered = ", ".join(map(str, values))
    raise RequestError(f"{name} cannot be {wanted!r} here. Choose from {offered}.")
