"""Tells whether a space still judges outputs as it did."""

import numbers
from types import CodeType
from typing import Any

from tuner.space.plan import digest
from tuner.space.space import Space


def check_key(space: Space) -> str:
    """Changes with the tolerance, the reference's code and the kernel's constant scalars."""
    scalars = [launch.constants for launch in space.launches]
    return digest(_essence(space.reference), _essence(space.atol), space.rtol, scalars)


def _essence(thing: Any) -> object:
    """Free of addresses and line numbers, so that it is the same in the next process."""
    code = getattr(thing, "__code__", thing)
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_essence(constant) for constant in code.co_consts]
    if isinstance(thing, numbers.Number | str):
        return repr(thing)
    return getattr(thing, "__name__", type(thing).__name__)
