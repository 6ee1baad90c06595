"""The numbers inside an element: the parts of a complex number, and the fields of a struct.

A struct with fields of several types is compared as columns: one plain array for each field, with a
name such as `bodies.mass`. Any other array is its own single column.
"""

from collections.abc import Iterable, Iterator, Mapping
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
