"""The test data and the comparisons that a file can state without code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.expr.expression import Expression, Scope
from tuner.space.dtypes import as_test_data, comparable, is_uniform, leaves
from tuner.space.plan import Array

# An expression is evaluated once for each value, which takes some seconds for this many.
MAX_COMPUTED_VALUES = 2**26


def read_npy(path: Path) -> Array:
    try:
        # Map the file, so that one that is too large is refused without being read.
        return np.lib.format.open_memmap(path.expanduser(), mode="r")
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, EOFError):
        raise RequestError(
            f"{path} is not a whole .npy file of numbers. Write one with numpy.save(path, array)."
        ) from None


def read_raw(path: Path, dtype: np.dtype[Any]) -> Array:
    """A file of values in the host's byte order, with no header."""
    try:
        if not (nbytes := path.stat().st_size) or nbytes % dtype.itemsize:
            raise RequestError(
                f"{path} has {nbytes:,} bytes, and each value takes {dtype.itemsize}. "
                "Check the file and the type."
            )
        return np.memmap(path, dtype, "r")
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def as_type(array: Array, dtype: np.dtype[Any]) -> Array:
    """Converts a file's array. A last axis may hold the lanes of a vector."""
    lanes = dtype.itemsize // comparable(dtype).itemsize
    if dtype.names and not array.dtype.names and is_uniform(dtype) and array.shape[-1:] == (lanes,):
        return as_type(array, comparable(dtype)).view(dtype)[..., 0]
    if (own := as_test_data(array, dtype)) is not None:
        # A copy, so that the file may be written again while the space lives.
        return np.array(own, order="C")
    raise RequestError(f"Its values are {array.dtype}, and do not fit {dtype}. Check the type.")


@dataclass(frozen=True)
class Uniform:
    """Random values from `low` up to `high`, without `high`. Both are numbers or expressions."""

    low: Expression
    high: Expression
    # None stands for the size's dtype.
    is_whole: bool | None
    seed: int | None = None

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...], /, **size: Any) -> Array:
        rng = rng if self.seed is None else np.random.default_rng(self.seed)
        low, high = self.low(size), self.high(size)
        values = low + (high - low) * rng.random(shape)
        is_whole = size["dtype"].kind in "biu" if self.is_whole is None else self.is_whole
        return np.asarray(np.floor(values) if is_whole else values)


@dataclass(frozen=True)
class ByIndex:
    """An expression for each value. `i` is its place in the flat array."""

    value: Expression

    @classmethod
    def of(cls, label: str, given: Any, scope: Scope) -> "ByIndex":
        return cls(Scope(("i", *scope.names), scope.constants).expression(label, given))

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...], /, **size: Any) -> Array:
        value, count = self.value, math.prod(shape)
        if "i" not in value.needs:
            return np.broadcast_to(value(size), shape)
        if count > MAX_COMPUTED_VALUES:
            raise RequestError(
                f"{value.label} can make {MAX_COMPUTED_VALUES:,} values. Use a file."
            )
        parts = []
        # In parts, because Python's numbers take four times the memory.
        for start in range(0, count, 2**16):
            indices = range(start, min(start + 2**16, count))
            needs = (indices if name == "i" else repeat(size[name]) for name in value.needs)
            parts.append(np.array(list(map(value.function, *needs))))
        return np.concatenate(parts).reshape(shape)


@dataclass(frozen=True)
class Comparison:
    """How one output is compared, where bounds for each value will not do."""

    rtol: float = 0
    atol: float = 0
    # Whether `atol` limits the sum of all differences, and not each one.
    is_total: bool = False
    is_unordered: bool = False
    # The place among the outputs of the one that tells how many elements count.
    length: int | None = None

    def holds(self, got: Array, expected: Array) -> bool:
        expected = np.reshape(expected, (-1, *got.shape[1:]))
        ours, theirs = (self._table(np.atleast_1d(array)) for array in (got, expected))
        return len(ours) == len(theirs) and all(map(self._is_close, ours, theirs))

    def _table(self, array: Array) -> list[Array]:
        """One flat array for each field. If order does not count, the elements are sorted."""
        if not self.is_unordered:
            return [view.ravel() for _, view in leaves(array)]
        rows = (view.reshape(len(view), math.prod(view.shape[1:])) for _, view in leaves(array))
        table = [column for each in rows for column in each.T]
        order = np.lexsort(table)
        return [column[order] for column in table]

    def _is_close(self, got: Array, expected: Array) -> bool:
        if got.shape != expected.shape:
            return False
        if self.is_total:
            return bool(np.abs(got - expected.astype(float)).sum() <= self.atol)
        if got.dtype.kind not in "fc" and not self.atol:
            return np.array_equal(got, expected)
        return bool(np.allclose(got, expected.astype(got.dtype), self.rtol, self.atol, True))


@dataclass(frozen=True)
class Comparisons:
    """A `verify` function with one comparison for each output."""

    each: tuple[Comparison, ...]

    def __call__(self, got: Any, expected: Any) -> bool:
        if len(self.each) == 1:
            got, expected = (got,), (expected,)
        for comparison, ours, theirs in zip(self.each, got, expected, strict=True):
            if theirs is not None and comparison.length is not None:
                # Without an expected count, all of the expected elements count.
                wanted = expected[comparison.length]
                ours = ours[: got[comparison.length].item()]
                theirs = theirs[: None if wanted is None else int(wanted.item())]
            if theirs is not None and not comparison.holds(ours, theirs):
                return False
        return True


def materialised(fill: Any, shape: tuple[int, ...], dtype: Any, size: Mapping[str, Any]) -> Array:
    """Expected outputs hold only for inputs that are the same in every run."""
    array = np.empty(shape, dtype)
    try:
        array[...] = fill(np.random.default_rng(0), shape, **size)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise RequestError(f"Its values cannot be made: {error}") from None
    return array
