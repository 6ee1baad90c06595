"""The numbers inside an element, and arrays of another type than their buffer's.

A struct with fields of several types is compared as columns: one plain array for each field, with a
name such as `bodies.mass`. Any other array is its own single column.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tuner.space.plan import Array, Arrays, BufferPlan

# pyopencl's name for the unused fourth lane of a `float3`.
PADDING = "padding0"


def field_names(dtype: np.dtype[Any]) -> list[str]:
    """The fields of a struct, without those that only fill space."""
    return [
        name
        for name in dtype.names or ()
        if name != PADDING and (dtype[name].base.kind != "V" or dtype[name].base.names)
    ]


def leaves(array: Array, path: str = "") -> Iterator[tuple[str, Array]]:
    """Yields a view of each innermost field, with its path. A plain array yields itself."""
    if not array.dtype.names:
        yield path, array
    for name in field_names(array.dtype):
        yield from leaves(array[name], f"{path}.{name}")


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    # `newbyteorder` would drop a vector's names x, y, z and w.
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def comparable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the plain number type that an element is made of, such as float32 for complex64."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    if dtype.fields:
        return comparable(dtype[0].base)
    return np.dtype("uint8") if dtype.kind == "b" else dtype


@cache
def number_types(dtype: np.dtype[Any]) -> frozenset[np.dtype[Any]]:
    return frozenset(comparable(view.dtype) for _, view in leaves(np.empty(1, dtype)))


@cache
def is_uniform(dtype: np.dtype[Any]) -> bool:
    """False for a struct with fields of several types, or with padding."""
    used = sum(view.nbytes for _, view in leaves(np.empty(1, dtype)))
    return len(number_types(dtype)) == 1 and used == dtype.itemsize


def has_floats(array: Array | BufferPlan) -> bool:
    return any(number.kind == "f" for number in number_types(array.dtype))


def may_hold_indices(array: Array | BufferPlan) -> bool:
    """Bytes are taken to be pixels, and wider integers to be indices, offsets or counts."""
    return any(n.kind in "iu" and n.itemsize > 1 for n in number_types(array.dtype))


def is_constant(array: Array) -> bool:
    return array.size > 1 and all((view == view.flat[0]).all() for _, view in leaves(array))


def as_numbers(column: Array) -> Array:
    return column.reshape(-1).view(comparable(column.dtype))


def scale_floats(array: Array, factor: float) -> None:
    for _, view in leaves(array):
        if view.dtype.kind in "fc":
            view *= factor


def column_views(name: str, array: Array) -> Arrays:
    return {name: array} if is_uniform(array.dtype) else dict(leaves(array, name))


def columns(arrays: Mapping[str, Array]) -> Arrays:
    """The columns of all arrays. A field is copied, so that it is contiguous."""
    return {
        path: view if path == name else view.copy()
        for name, array in arrays.items()
        for path, view in column_views(name, array).items()
    }


def column_plans(buffers: Iterable[BufferPlan]) -> list[BufferPlan]:
    return [
        replace(buffer, name=path, shape=buffer.shape + view.shape, dtype=view.dtype)
        for buffer in buffers
        for path, view in column_views(buffer.name, np.empty((), buffer.dtype)).items()
    ]


def joined(buffer: BufferPlan, parts: Mapping[str, Array]) -> Array:
    """Puts a buffer's columns together again."""
    if buffer.name in parts:
        return parts[buffer.name]
    array = np.zeros(buffer.shape, buffer.dtype)
    for path, view in leaves(array, buffer.name):
        view[...] = parts[path]
    return array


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
    digits, astype = np.finfo(widest).precision, f".astype({widest.name!r})"
    return f"{widest} keeps {digits} digits. If that is enough, round the array with {astype}."
