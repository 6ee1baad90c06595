"""Arrays of another type than their buffer's: which are the same data, and what to advise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.space.fields import field_names, leaves
from tuner.space.plan import Array

Dtype = np.dtype[Any]


def is_equivalent(given: Dtype, wanted: Dtype) -> bool:
    """Whether both differ only in byte order, and in the order and offsets of their fields."""
    if not (given.names and wanted.names):
        return given.shape == wanted.shape and np.can_cast(given, wanted, "equiv")
    names = field_names(wanted)
    if set(field_names(given)) != set(names):
        return False
    return all(
        given[name].shape == wanted[name].shape
        and is_equivalent(given[name].base, wanted[name].base)
        for name in names
    )


def assign(target: Array, source: Array) -> None:
    """As `target[...] = source`, but fields go by their names. NumPy pairs them by position."""
    if target.dtype == source.dtype:
        target[...] = source
        return
    values = dict(leaves(source))
    for path, view in leaves(target):
        view[...] = values[path]


def converted(array: Array, dtype: Dtype) -> Array:
    """As `astype`, with fields by their names. It is the same array if that has the type."""
    if array.dtype == dtype or not dtype.names:
        return array.astype(dtype, copy=False)
    result = np.zeros(array.shape, dtype)
    assign(result, array)
    return result


def as_test_data(array: Array, dtype: Dtype) -> Array | None:
    """Floats may be rounded. None if an integer would change, or a part would be lost."""
    if array.dtype.names or dtype.names:
        return converted(array, dtype) if is_equivalent(array.dtype, dtype) else None
    if {array.dtype.kind, dtype.kind} <= set("biu"):
        return own if np.array_equal(own := converted(array, dtype), array) else None
    return converted(array, dtype) if np.can_cast(array.dtype, dtype, "same_kind") else None


def _holds(wanted: Dtype, given: Dtype) -> bool:
    """Whether every value stays the same. NumPy calls a cast from int64 to float64 safe."""
    is_rounded = given.kind in "iu" and given.itemsize == 8 and wanted.kind in "fc"
    return np.can_cast(given, wanted, "safe") and not is_rounded


def advice(given: Dtype, choices: Sequence[Dtype]) -> str:
    """The way from an array of the type `given` to one of `choices`.

    It names `astype` only where that drops no imaginary part, fraction, high bit or field.
    """
    if choices[0].names:
        return "Give a struct whose fields have those names and types, in any order."
    if given.kind == "V":
        return "Give an array of plain numbers, such as one field at a time."
    for wanted in choices:
        if _holds(wanted, given):
            return f"Convert the array with .astype({wanted.name!r})."
    widest = max(choices, key=lambda each: ("buifc".find(each.kind), each.itemsize))
    if given.kind == "c" and widest.kind != "c":
        return "Give real numbers, such as its .real and its .imag in one call each."
    if widest.kind == "b":
        return "Give True and False, such as the result of a comparison."
    if widest.kind in "iu":
        least, most = np.iinfo(widest).min, np.iinfo(widest).max
        return f"Make the array as {widest}, which holds only whole numbers from {least} to {most}."
    if widest == np.float16:
        return "Make the array as float16, which holds only 3 digits and no number over 65504."
    digits = np.finfo(widest).precision
    return f"If {digits} digits are enough, round the array with .astype({widest.name!r})."
