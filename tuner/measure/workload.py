"""Makes a search's test data, and from the reference the bounds that outputs must keep."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import RequestError
from tuner.measure import tolerance
from tuner.measure.dataset import Dataset
from tuner.measure.setup import Setup
from tuner.space.bounds import Bounds, as_numbers, comparable
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.system.shared_memory import SharedMemory

# With fewer values than this, their median says little about the size of what was added up.
_FEW_OUTPUTS = 32


class Workload:
    def __init__(self, setup: Setup, memory: SharedMemory) -> None:
        self._setup, self._buffers, self._given = setup, setup.buffers, setup.given
        self._memory, self._rng = memory, np.random.default_rng(setup.seed)
        self._outputs = [buffer for buffer in setup.buffers if buffer.is_output]
        for buffer in self._outputs:
            number = comparable(buffer.dtype)
            fields = [buffer.dtype[name].base for name in buffer.dtype.names or ()]
            if number.kind not in "iuf" or number.itemsize > 8 or any(f != number for f in fields):
                raise RequestError(
                    f"The output {buffer.name} has the dtype {buffer.dtype}, which cannot be "
                    "compared. Use numbers of one type, up to 64 bits."
                )

    def dataset(self, fresh: bool = False) -> Dataset:
        """New random inputs. Given arrays are used as they are, or rescaled if `fresh`."""
        inputs = {}
        for buffer in (buffer for buffer in self._buffers if buffer.is_input):
            inputs[buffer.name] = self._memory.allocate(buffer.shape, buffer.dtype)
            array = inputs[buffer.name].open(writable=True)
            if buffer.name in self._given:
                host.copy(array, self._given[buffer.name])
                if fresh and buffer.dtype.kind in "fc":
                    # One factor keeps order, signs, zeros and symmetry, which kernels may rely on.
                    array *= self._rng.uniform(0.6, 0.9)
            elif fill := self._setup.fills[buffer.name]:
                with _users_code(f"fill of {buffer.name}"):
                    array[...] = fill(self._rng, buffer.shape)
            else:
                self._randomise(as_numbers(array), buffer)
        dataset = Dataset(self._buffers, inputs)
        return dataset if self._setup.reference is None else self.with_bounds(dataset)

    def _randomise(self, numbers: Array, buffer: BufferPlan) -> None:
        if numbers.dtype.kind == "f":
            # Both signs, and a mean that a sum does not cancel.
            numbers[:] = self._rng.random(numbers.size, "f8" if numbers.itemsize == 8 else "f4")
            numbers -= 0.25
        else:
            most = 1 if buffer.dtype.kind == "b" else min(np.iinfo(numbers.dtype).max, 255)
            numbers[:] = self._rng.integers(most, size=numbers.size, dtype=np.uint8, endpoint=True)

    def with_bounds(self, dataset: Dataset, captured: Arrays | None = None) -> Dataset:
        """Bounds around the reference's outputs, or around the `captured` ones of a config."""
        inputs = [shared.open() for shared in dataset.inputs.values()]
        expected = self._reference(inputs) if captured is None else captured
        atol = self._setup.atol
        if callable(atol):
            with _users_code("atol"):
                atol = atol(*inputs)
        pairs = {}
        for buffer in self._outputs:
            exact, dtype = as_numbers(expected[buffer.name]), comparable(buffer.dtype)
            low, high = (self._memory.allocate(exact.shape, dtype) for _ in range(2))
            pairs[buffer.name] = (low, high)
            bounds = Bounds(low.open(writable=True), high.open(writable=True))
            if atol is None and self._setup.rtol is None and dtype.kind == "f":
                terms = tolerance.terms_in(buffer, self._buffers)
                if exact.size < _FEW_OUTPUTS < terms and captured is None:
                    floor: Any = self._sensitivity(inputs, buffer.name, exact)
                else:
                    floor = tolerance.typical_magnitude(exact)
                tolerance.fill_bounds(
                    bounds, exact, tolerance.relative_error(dtype, terms), 0, floor
                )
            else:
                with _users_code("rtol or atol"):
                    tolerance.fill_bounds(
                        bounds, exact, self._setup.rtol or 0, 0 if atol is None else atol
                    )
        return replace(dataset, bounds=pairs)

    def _sensitivity(self, inputs: Sequence[Array], name: str, exact: Array) -> Array:
        """The size of a sum's terms taken together, which a sum near zero hides."""
        step = 2.0**-24
        moves = []
        for _ in range(3):
            moved = [
                x * (1 + step * self._rng.standard_normal(x.shape)) if x.dtype.kind in "fc" else x
                for x in inputs
            ]
            moves.append(np.abs(as_numbers(self._reference(moved)[name]) - exact) / step)
        return np.asarray(np.nan_to_num(2 * np.max(moves, axis=0), posinf=0))

    def _reference(self, inputs: Sequence[Array]) -> Arrays:
        # Integer results of floats hang on how those round, so there the inputs keep their type.
        widen = any(comparable(buffer.dtype).kind == "f" for buffer in self._outputs)
        copies = []
        for array in inputs:
            wide = widen and array.dtype.kind in "fc"
            copies.append(
                np.empty(array.shape, np.result_type(array, float) if wide else array.dtype)
            )
            host.copy(copies[-1], array)
        assert self._setup.reference is not None
        with _users_code("The reference"):
            returned = self._setup.reference(*copies)
        names = [buffer.name for buffer in self._outputs]
        if isinstance(returned, Mapping):
            returned = [returned.get(name) for name in names]
        elif len(names) == 1 and not (isinstance(returned, tuple) and len(returned) == 1):
            returned = [returned]
        if not isinstance(returned, tuple | list) or len(returned) != len(names):
            raise RequestError(f"The reference must return a tuple of {', '.join(names)}.")
        return {b.name: _shaped(b, value) for b, value in zip(self._outputs, returned, strict=True)}


def _shaped(buffer: BufferPlan, value: Any) -> Array:
    array = np.asarray(value)
    flat = 1 in (array.ndim, len(buffer.shape)) or array.size == 1
    fits = array.size == buffer.count and (flat or array.shape == buffer.shape)
    if not fits or array.dtype.kind in "OSU" or (array.dtype.kind == "c" != buffer.dtype.kind):
        what = "None" if value is None else f"{array.dtype} of shape {array.shape}"
        raise RequestError(
            f"The reference returned {what} for {buffer.name}. "
            f"Return numbers of the shape {buffer.shape}."
        )
    return np.ascontiguousarray(array, complex if buffer.dtype.kind == "c" else None)


@contextmanager
def _users_code(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RequestError(
            f"{label} raised {type(error).__name__}: {error}. docs/spaces.md says what it is given."
        ) from error
