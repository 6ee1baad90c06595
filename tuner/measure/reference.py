"""Calls a user's reference, and checks what it returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import RequestError, UsersCodeError
from tuner.space.bounds import comparable
from tuner.space.plan import Array, Arrays, BufferPlan


class Reference:
    def __init__(self, function: Callable[..., Any], outputs: Sequence[BufferPlan]) -> None:
        self._function, self._outputs = function, outputs
        # Integer results of floats hang on how those round, so there the inputs keep their type.
        self.widens = any(comparable(buffer.dtype).kind == "f" for buffer in outputs)

    def arguments(self, inputs: Arrays) -> Arrays:
        """Copies, with floats as float64."""
        copies = {}
        for name, array in inputs.items():
            wide = self.widens and array.dtype.kind in "fc"
            copies[name] = np.empty(
                array.shape, np.result_type(array, float) if wide else array.dtype
            )
            host.copy(copies[name], array)
        return copies

    def __call__(self, arguments: Arrays) -> Arrays:
        """The function may change `arguments`."""
        with users_code("The reference"):
            returned = self._function(*arguments.values())
        names = [buffer.name for buffer in self._outputs]
        if isinstance(returned, Mapping):
            returned = [returned.get(name) for name in names]
        elif len(names) == 1 and not (isinstance(returned, tuple) and len(returned) == 1):
            returned = [returned]
        if not isinstance(returned, tuple | list) or len(returned) != len(names):
            raise RequestError(f"The reference must return a tuple of {', '.join(names)}.")
        return {b.name: _shaped(b, value) for b, value in zip(self._outputs, returned, strict=True)}


def _shaped(buffer: BufferPlan, value: Any) -> Array:
    with users_code(f"Reading the reference's {buffer.name}"):
        array = np.asarray(value)
    flat = 1 in (array.ndim, len(buffer.shape)) or array.size == 1
    fits = array.size == buffer.count and (flat or array.shape == buffer.shape)
    if not fits or array.dtype.kind in "OSU" or (array.dtype.kind == "c" != buffer.dtype.kind):
        what = "None" if value is None else f"{array.dtype} of shape {array.shape}"
        raise RequestError(
            f"The reference returned {what} for {buffer.name}. "
            f"Return numbers of the shape {buffer.shape}."
        )
    if np.ma.is_masked(value):
        raise RequestError(
            f"The reference returned masked values for {buffer.name}, and every value is compared. "
            "Return .filled(VALUE) of that array."
        )
    complex_type = np.result_type(array, np.complex64) if buffer.dtype.kind == "c" else None
    return np.ascontiguousarray(array, complex_type)


@contextmanager
def users_code(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsersCodeError(
            f"{label} raised {type(error).__name__}: {error}. docs/spaces.md says what it is given."
        ) from error
