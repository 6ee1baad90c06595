"""Makes a search's test data, and calls the user's reference on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import RequestError, UsersCodeError
from tuner.measure.setup import Setup
from tuner.space.argument_types import as_array
from tuner.space.bounds import Bounds, as_numbers, comparable
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.system.shared_memory import SharedArray, SharedMemory


@dataclass(frozen=True, eq=False)
class Dataset:
    buffers: tuple[BufferPlan, ...]
    inputs: Mapping[str, SharedArray]
    # The inputs whose values can be halved without making a kernel unsafe to run.
    scalable: frozenset[str]
    # The low and high bound of each output. Empty until there is a reference.
    bounds: Mapping[str, tuple[SharedArray, SharedArray]] = field(default_factory=dict)

    def open_bounds(self) -> dict[str, Bounds]:
        return {name: Bounds(low.open(), high.open()) for name, (low, high) in self.bounds.items()}


class DataGenerator:
    def __init__(self, setup: Setup, memory: SharedMemory) -> None:
        self._setup, self._memory = setup, memory
        self._rng = np.random.default_rng(setup.seed)
        self._inputs = [buffer for buffer in setup.buffers if buffer.is_input]

    def dataset(self, fresh: bool = False) -> Dataset:
        """Makes new random inputs. The user's own arrays are copied, and rescaled if `fresh`."""
        setup, inputs = self._setup, self._allocate()
        # Using one factor for all arrays keeps their order, signs, zeros and equal values.
        factor = self._rng.uniform(0.6, 0.9) if fresh else 1
        for buffer in self._inputs:
            array = inputs[buffer.name].open(writable=True)
            if buffer.name in setup.given:
                host.copy(array, setup.given[buffer.name])
                if fresh and buffer.dtype.kind in "fc":
                    array *= factor
            elif fill := setup.fills[buffer.name]:
                with users_code(f"fill of {buffer.name}"):
                    array[...] = as_array("Its result", fill(self._rng, buffer.shape))
            else:
                self._randomise(as_numbers(array), buffer)
        # The user's integers may be indices or offsets, so it is not safe to change them.
        scalable = (
            b.name for b in self._inputs if b.dtype.kind in "fc" or b in setup.random_inputs
        )
        return Dataset(setup.buffers, inputs, frozenset(scalable))

    def holding(self, dataset: Dataset, arrays: Arrays) -> Dataset:
        """Returns the dataset with other inputs and no bounds. The next call reuses the memory."""
        for name, array in arrays.items():
            host.copy(self._spare[name].open(writable=True), array)
        return replace(dataset, inputs=self._spare, bounds={})

    @cached_property
    def _spare(self) -> dict[str, SharedArray]:
        return self._allocate()

    def _allocate(self) -> dict[str, SharedArray]:
        return {b.name: self._memory.allocate(b.shape, b.dtype) for b in self._inputs}

    def _randomise(self, numbers: Array, buffer: BufferPlan) -> None:
        if numbers.dtype.kind == "f":
            # The values have both signs, but their mean is not zero, so a sum does not cancel.
            numbers[:] = self._rng.random(numbers.size, "f8" if numbers.itemsize == 8 else "f4")
            numbers -= 0.25
        else:
            most = 1 if buffer.dtype.kind == "b" else min(np.iinfo(numbers.dtype).max, 255)
            numbers[:] = self._rng.integers(most, size=numbers.size, dtype=np.uint8, endpoint=True)


class Reference:
    def __init__(self, function: Callable[..., Any], outputs: Sequence[BufferPlan]) -> None:
        self._function, self._outputs = function, outputs
        # If all outputs are integers, they depend on how the floats round. So the types are kept.
        self.widens = any(comparable(buffer.dtype).kind == "f" for buffer in outputs)

    def arguments(self, inputs: Arrays) -> Arrays:
        """Returns copies of the inputs, with floats converted to float64."""
        copies = {}
        for name, array in inputs.items():
            wide = self.widens and array.dtype.kind in "fc"
            copies[name] = np.empty(
                array.shape, np.result_type(array, float) if wide else array.dtype
            )
            host.copy(copies[name], array)
        return copies

    def __call__(self, arguments: Arrays) -> Arrays:
        """Calls the reference and checks what it returns. It is allowed to change `arguments`."""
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
