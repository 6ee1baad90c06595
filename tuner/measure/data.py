"""Makes test data: from the user's arrays and fills, at random, or with special values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import RequestError, UsersCodeError, suggestion
from tuner.expr.formula import Scalars
from tuner.measure.setup import Setup
from tuner.space.argument_types import as_array
from tuner.space.array_protocols import is_array
from tuner.space.criterion import Allowance, Bounds, Criterion, Verifier
from tuner.space.dtypes import (
    as_numbers,
    column_views,
    converted,
    has_floats,
    is_equivalent,
    scale_floats,
)
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.space.reference import Answer
from tuner.system.shared_memory import SharedArray, SharedMemory

Change = Callable[[Array, np.random.Generator], None]

# Two values in so many become special, all in the second half. The first half stays free of NaN.
_SPACING, _MOST_VALUES = 32, 2**16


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
        self._inputs = setup.inputs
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
            elif fill := setup.fills.get(buffer.name):
                with users_code(f"fill of {buffer.name}"):
                    made = setup.with_dims(fill, 2)(self._rng, buffer.shape)
                    _store(array, as_array("Its result", made))
            elif buffer.name in setup.examples:
                _store(array, _resampled(setup.examples[buffer.name], self._rng, buffer.shape))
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
            if unknown := [name for name in made if name not in names]:
                hint = suggestion(str(unknown[0]), names)
                raise RequestError(f"fill returned {unknown[0]!r}, which is no input. {hint}")
            return made
        listed = [made] if is_array(made) else made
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
            least = 1 if is_positive and most > 1 else 0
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
    """Pairs a struct's fields by their names. NumPy would pair them by their positions."""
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


def orders(numbers: Array) -> dict[int, int]:
    """For each axis along which the numbers are sorted: 1 if they rise, and -1 if they fall."""
    found = {}
    for axis in range(numbers.ndim):
        along = np.moveaxis(numbers, axis, 0)
        rises, falls = (along[1:] > along[:-1]).any(), (along[1:] < along[:-1]).any()
        if rises != falls:
            found[axis] = 1 if rises else -1
    return found


def _resampled(example: Array, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draws values for another size from the user's array, and keeps their range and order."""
    if shape == example.shape:
        return example
    if example.dtype.kind == "f" and example.ndim == len(shape) == 1 and orders(example):
        # Drawn values would repeat, and a table's must not.
        places = np.linspace(0, example.size - 1, shape[0])
        return np.asarray(np.interp(places, np.arange(example.size), example), example.dtype)
    # A short last axis has coordinates or channels, which may each have a range of their own.
    kept = shape[-1:] if len(shape) > 1 and shape[-1:] == example.shape[-1:] else ()
    rows = example.reshape(-1, *kept)
    drawn: Array = rows[rng.integers(len(rows), size=shape[: len(shape) - len(kept)])]
    if example.dtype.kind not in "iuf" or example.ndim != len(shape):
        return drawn
    for axis, direction in orders(example).items():
        drawn = np.flip(np.sort(drawn, axis), axis if direction < 0 else ())
    return drawn


def special_values(dtype: np.dtype[Any], only_finite: bool = False) -> Array:
    if dtype.kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([low, low + 1, max(low, -1), 0, 1, high - 1, high], dtype)
    facts = np.finfo(dtype)
    # A product of three must not overflow, or the order of a sum would decide between inf and NaN.
    huge = float(facts.max) ** 0.3
    sizes = [0, facts.smallest_subnormal, facts.tiny, 1 / huge, 1, huge]
    if not only_finite:
        sizes += [np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes)], dtype)


def add_special_values(dataset: Dataset, rng: np.random.Generator, only_finite: bool) -> None:
    """Changes the inputs in place. Arrays of one size share half of the places, so pairs occur."""
    shared = rng.random(_MOST_VALUES // 2)
    for name, stored in dataset.inputs.items():
        for view in column_views(name, stored.open(writable=True)).values():
            if view.dtype.kind not in "iuf":
                continue
            count = min(view.size // _SPACING + 1, shared.size)
            shares = np.concatenate([shared[:count], rng.random(count)])
            # The last values have code of their own in most kernels.
            places = [*((1 + shares) / 2 * view.size).astype(int), view.size - 1]
            view.flat[places] = rng.choice(special_values(view.dtype, only_finite), len(places))
