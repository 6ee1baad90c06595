"""Turns a call's other arrays into NumPy views, and its results back into the caller's objects."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tuner.opencl.device_arrays import DeviceArray
from tuner.space.argument_types import as_array, as_output
from tuner.space.array_protocols import is_array
from tuner.space.plan import Array
from tuner.space.space import BaseSpace

# A call takes these as they are.
OWN_ARRAYS = (np.ndarray, DeviceArray)
# Each view that a call writes, with the caller's object that has its memory.
Views = list[tuple[Array, Any]]


class Viewer:
    """Makes the views for the calls of one space. It adds those that are written to `views`."""

    def __init__(self, space: BaseSpace) -> None:
        inputs = dict(enumerate(space.inputs))
        outputs = [buffer for buffer in space.host_buffers if buffer.role == "out"]
        # By position. A call with too many arrays gets its error later.
        self._input_names = {at: buffer.name for at, buffer in inputs.items()}
        self._output_names = {at: f"the output {buffer.name}" for at, buffer in enumerate(outputs)}
        self._in_place = {at for at, buffer in inputs.items() if buffer.role == "inout"}

    def input(self, position: int, inputs: Sequence[Any], views: Views) -> Array:
        given = inputs[position]
        if position in self._in_place:
            return _written(self._input_name(position), given, views)
        if type(given) in (int, float) and (dtype := self._first_dtype(inputs)) is not None:
            # As in NumPy, a Python number takes on the type of an array, if that can hold it.
            with suppress(OverflowError, TypeError):
                return np.asarray(given, np.result_type(dtype, given))
        return as_array(self._input_name(position), given)

    def output(self, position: int, given: Any, views: Views) -> Array:
        return _written(self._output_names.get(position, f"out[{position}]"), given, views)

    def _input_name(self, position: int) -> str:
        return self._input_names.get(position, f"Input {position}")

    def _first_dtype(self, inputs: Sequence[Any]) -> Any:
        for position, given in enumerate(inputs):
            if isinstance(given, OWN_ARRAYS):
                return given.dtype
            if type(given) not in (int, float) and is_array(given):
                return as_array(self._input_name(position), given).dtype
        return None


def _written(name: str, given: Any, views: Views) -> Array:
    view = as_output(name, given)
    views.append((view, given))
    return view


def as_given(result: Any, views: Views) -> Any:
    """Replaces each view among a call's results by the caller's own object, as NumPy does."""
    if isinstance(result, tuple):
        return tuple(as_given(each, views) for each in result)
    return next((given for view, given in views if view is result), result)
