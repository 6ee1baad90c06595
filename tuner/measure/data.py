"""Makes a search's test data."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import RequestError, UsersCodeError, suggestion
from tuner.measure.setup import Setup
from tuner.space.argument_types import as_array
from tuner.space.bounds import Bounds
from tuner.space.conversion import converted, is_equivalent
from tuner.space.criterion import Allowance, Criterion, Verifier
from tuner.space.fields import as_numbers, column_views, has_floats, scale_floats
from tuner.space.formula import Scalars
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.space.reference import Answer
from tuner.system.shared_memory import SharedArray, SharedMemory

Change = Callable[[Array, np.random.Generator], None]


@dataclass(frozen=True, eq=False)
class Dataset:
    buffers: tuple[BufferPlan, ...]
    inputs: Mapping[str, SharedArray]
    # The inputs whose values can be halved without making a kernel unsafe to run.
    scalable: frozenset[str]
    scalars: Scalars = field(default_factory=dict)
    # The rest is for `criterion`. Each column of an output has a low and a high bound.
    bounds: Mapping[str, tuple[SharedArray, SharedArray]] = field(default_factory=dict)
    allowance: Allowance = field(default_factory=Allowance)
    verifier: Verifier | None = None
    needs_all_values: bool = True

    def open_inputs(self) -> Arrays:
        return {name: shared.open() for name, shared in self.inputs.items()}

    def change(self, name: str, change: Change, rng: np.random.Generator) -> bool:
        """Lets a function change each column of an input. Returns whether that altered a value."""
        is_altered = False
        for view in column_views(name, self.inputs[name].open(writable=True)).values():
            column = view.copy()
            # The lanes of a vector, or the parts of a complex number, become a last axis.
            numbers = as_numbers(column).reshape(*column.shape, -1)
            if np.isfinite(numbers).all():
                change(numbers, rng)
                is_altered |= not np.array_equal(column, view)
                view[...] = column
        return is_altered

    def criterion(self) -> Criterion:
        bounds = {n: Bounds(low.open(), high.open()) for n, (low, high) in self.bounds.items()}
        return Criterion(bounds, self.allowance, self.verifier, self.needs_all_values)


class DataGenerator:
    def __init__(
        self, setup: Setup, memory: SharedMemory, rng: np.random.Generator | None = None
    ) -> None:
        self._setup, self._memory = setup, memory
        self._rng = rng or np.random.default_rng(setup.seed)
        self._inputs = [buffer for buffer in setup.buffers if buffer.is_input]
        self._spare: dict[BufferPlan, SharedArray] = {}

    def dataset(self, fresh: bool = False) -> Dataset:
        """Makes new random inputs. The user's own arrays are copied, and rescaled if `fresh`."""
        setup = self._setup
        inputs = {b.name: self._memory.allocate(b.shape, b.dtype) for b in self._inputs}
        # Using one factor for all arrays keeps their order, signs, zeros and equal values.
        factor = self._rng.uniform(0.6, 0.9) if fresh else 1
        related = self._related_inputs()
        for buffer in self._inputs:
            array = inputs[buffer.name].open(writable=True)
            if buffer.name in setup.given:
                host.copy(array, setup.given[buffer.name])
                if fresh and not isinstance(setup.reference, Answer):
                    scale_floats(array, factor)
            elif buffer.name in related:
                _store_filled(array, related[buffer.name], buffer)
            elif fill := setup.fills[buffer.name]:
                with users_code(f"fill of {buffer.name}"):
                    made = setup.with_dims(fill, 2)(self._rng, buffer.shape)
                    _store(array, as_array("Its result", made))
            else:
                for view in column_views(buffer.name, array).values():
                    self._randomise(view)
        # The user's integers may be indices or offsets, so it is not safe to change them.
        own = [] if setup.valid_values == "unknown" else setup.random_inputs
        scalable = (b.name for b in self._inputs if has_floats(b) or b in own)
        scalars = setup.scalar_defaults
        return Dataset(
            setup.buffers, inputs, frozenset(scalable), scalars, allowance=setup.allowance
        )

    def _related_inputs(self) -> Mapping[str, Any]:
        """Calls the space's own `fill`, which makes several inputs at once."""
        setup, names = self._setup, [buffer.name for buffer in self._inputs]
        if setup.fill is None or setup.given.keys() >= set(names):
            return {}
        with users_code("fill"):
            made = setup.with_dims(setup.fill, 1)(self._rng)
        if isinstance(made, Mapping):
            for name in (name for name in made if name not in names):
                hint = suggestion(str(name), names)
                raise RequestError(f"fill returned {name!r}, which is no input. {hint}")
            return made
        listed = [made] if isinstance(made, np.ndarray) else made
        if not isinstance(listed, tuple | list) or len(listed) != len(names):
            raise RequestError(
                f"fill must return a dict by name, or a tuple of {', '.join(names)}."
            )
        return dict(zip(names, listed, strict=True))

    def holding(self, dataset: Dataset, arrays: Arrays) -> Dataset:
        """Returns the dataset with other inputs. The next call reuses the memory."""
        inputs = {}
        for buffer in (buffer for buffer in dataset.buffers if buffer.is_input):
            if buffer not in self._spare:
                self._spare[buffer] = self._memory.allocate(buffer.shape, buffer.dtype)
            inputs[buffer.name] = spare = self._spare[buffer]
            host.copy(spare.open(writable=True), arrays[buffer.name].reshape(buffer.shape))
        return replace(dataset, inputs=inputs)

    def _randomise(self, column: Array) -> None:
        whole = column if column.flags.c_contiguous else np.empty(column.shape, column.dtype)
        numbers = as_numbers(whole)
        # A loop such as `while (v < 1) v *= 2` would never end at zero or below.
        is_positive = self._setup.valid_values == "unknown"
        if numbers.dtype.kind == "f":
            # The values have both signs, but their mean is not zero, so a sum does not cancel.
            numbers[:] = self._rng.random(numbers.size, "f8" if numbers.itemsize == 8 else "f4")
            numbers += 0.125 if is_positive else -0.25
        else:
            most = 1 if column.dtype.kind == "b" else min(np.iinfo(numbers.dtype).max, 255)
            least = int(is_positive and most > 1)
            numbers[:] = self._rng.integers(least, most, numbers.size, np.uint8, endpoint=True)
        if whole is not column:
            column[...] = whole


def _store_filled(array: Array, made: Any, buffer: BufferPlan) -> None:
    values = as_array(f"The {buffer.name} that fill returned", made)
    if values.ndim and values.shape != buffer.shape:
        raise UsersCodeError(
            f"fill returned {buffer.name} with the shape {values.shape}, and it must have "
            f"{buffer.shape}. Let fill name the dimensions that it needs."
        )
    with users_code(f"Reading the {buffer.name} that fill returned"):
        _store(array, values)


def _store(array: Array, values: Array) -> None:
    """NumPy would pair a struct's fields by their positions."""
    array[...] = (
        converted(values, array.dtype) if is_equivalent(values.dtype, array.dtype) else values
    )


@contextmanager
def users_code(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsersCodeError(
            f"{label} raised {type(error).__name__}: {error}. docs/spaces.md says what it is given."
        ) from error
