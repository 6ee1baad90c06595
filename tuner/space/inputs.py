"""The user's own arrays as a search's inputs."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tuner.errors import RequestError
from tuner.space.argument_types import as_array
from tuner.space.plan import Array, Arrays, BufferPlan

InputLike = ArrayLike | os.PathLike[str]


def read_inputs(given: Mapping[str, InputLike]) -> Arrays:
    arrays = {}
    for name, value in given.items():
        read = _from_file(Path(value)) if isinstance(value, str | os.PathLike) else value
        array = as_array(f"inputs[{name!r}]", read)
        if array.dtype.kind not in "biufc":
            raise RequestError(f"The input {name} holds {array.dtype}. Give an array of numbers.")
        arrays[name] = array
    return arrays


def converted(buffer: BufferPlan, array: Array) -> Array:
    if not np.can_cast(array.dtype, buffer.dtype, "same_kind"):
        raise RequestError(
            f"The input {buffer.name} is {array.dtype}, not {buffer.dtype}. Convert it first."
        )
    return array.astype(buffer.dtype, copy=False)


def _from_file(path: Path) -> Array:
    try:
        # Mapped, so that a file too large to tune on is refused without being read.
        return np.lib.format.open_memmap(path.expanduser(), mode="r")
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, EOFError):
        raise RequestError(
            f"{path} is not a whole .npy file of numbers. Write one with numpy.save(path, array)."
        ) from None
