"""OpenCL's types as dtypes: their names, the layout of structs, and the formats of images."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tuner.errors import RequestError, SignatureError, suggestion
from tuner.space.dtypes import is_uniform, leaves
from tuner.space.plan import BufferPlan, ImagePlan
from tuner.space.scalars import LANES, vector_dtype

NUMBERS = {
    **{"char": "int8", "short": "int16", "int": "int32", "long": "int64"},
    **{"uchar": "uint8", "ushort": "uint16", "uint": "uint32", "ulong": "uint64"},
    **{"half": "float16", "float": "float32", "double": "float64"},
}
_NUMPY_NAMES = (*NUMBERS.values(), "bool", "complex64", "complex128")
_VECTOR = re.compile(rf"(\w+?)x?({'|'.join(map(str, LANES))})")
_MOST_STRUCT_BYTES = 2**20


def built_in(c_type: str) -> tuple[np.dtype[Any], int] | None:
    """The type of each lane and the number of lanes, for a name as OpenCL C means it."""
    name = c_type.rstrip("0123456789")
    lanes = int(c_type.removeprefix(name) or 1)
    return (np.dtype(NUMBERS[name]), lanes) if name in NUMBERS and lanes in (1, *LANES) else None


def c_number(dtype: np.dtype[Any]) -> str:
    """OpenCL's name of a plain number. A `bool` in memory is a byte."""
    return "uchar" if dtype.kind == "b" else next(c for c, own in NUMBERS.items() if dtype == own)


def stored_lanes(lanes: int) -> int:
    """A vector of three takes the memory of four."""
    return 4 if lanes == 3 else lanes


class Types:
    """The types that a file can name. Where NumPy and OpenCL differ, as on int8, NumPy wins."""

    def __init__(self) -> None:
        # Each struct, with its alignment.
        self._structs: dict[str, tuple[np.dtype[Any], int]] = {}

    def dtype(self, name: str) -> np.dtype[Any]:
        return self._aligned(name.strip())[0]

    def add_struct(self, name: str, fields: Mapping[str, str]) -> None:
        """A field's type may end in lengths, as in `float[3]`."""
        formats, offsets, end, most = [], [], 0, 1
        for text in fields.values():
            element, *lengths = re.split(r"\s*\[\s*([1-9]\d{0,5})\s*\]\s*", text.strip())
            dtype, alignment = self._aligned(element + "".join(lengths[1::2]))
            shape = tuple(map(int, lengths[::2]))
            offsets.append(end + -end % alignment)
            end, most = offsets[-1] + dtype.itemsize * math.prod(shape), max(most, alignment)
            formats.append((dtype, shape))
        if not 0 < end <= _MOST_STRUCT_BYTES:
            raise RequestError(
                f"A struct has from 1 to {_MOST_STRUCT_BYTES:,} bytes. Check its fields."
            )
        layout: Any = {"names": [*fields], "formats": formats, "offsets": offsets}
        layout["itemsize"] = end + -end % most
        self._structs[name] = np.dtype(layout), most

    def _aligned(self, name: str) -> tuple[np.dtype[Any], int]:
        if name in self._structs:
            return self._structs[name]
        if name in (*_NUMPY_NAMES, *NUMBERS):
            dtype = np.dtype(NUMBERS.get(name, name))
        elif (found := _VECTOR.fullmatch(name)) and found[1] in (*NUMBERS, *NUMBERS.values()):
            dtype = vector_dtype(np.dtype(NUMBERS.get(found[1], found[1])), int(found[2]))
        else:
            hint = suggestion(name, [*_NUMPY_NAMES, *self._structs])
            raise RequestError(f"{name!r} is no type. {hint} OpenCL's, such as float4, work too.")
        return dtype, dtype.itemsize


# OpenCL's names, without the `CL_`.
ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
_TYPES = {
    **{"float32": "FLOAT", "float16": "HALF_FLOAT"},
    **{f"uint{bits}": f"UNSIGNED_INT{bits}" for bits in (8, 16, 32)},
    **{f"int{bits}": f"SIGNED_INT{bits}" for bits in (8, 16, 32)},
}
_NORMALIZED_TYPES = {
    **{f"uint{bits}": f"UNORM_INT{bits}" for bits in (8, 16)},
    **{f"int{bits}": f"SNORM_INT{bits}" for bits in (8, 16)},
}


class ImageFormat(NamedTuple):
    order: str
    channel_type: str
    # The width, the height, and for a 3-D image the depth.
    region: tuple[int, ...]


def image_format(image: ImagePlan, buffer: BufferPlan) -> ImageFormat:
    def refusal(remedy: str) -> SignatureError:
        return SignatureError("launch_error", f"{buffer.name} cannot be an image. {remedy}")

    lanes = [view for _, view in leaves(np.empty(1, buffer.dtype))]
    shape, channels = buffer.shape, sum(view.size for view in lanes)
    if channels == 1 and (image.has_channel_axis or len(shape) == 4):
        shape, channels = shape[:-1], shape[-1]
    if len(shape) not in (2, 3):
        raise refusal(f"Give two or three axes, and one more for channels. It has {buffer.shape}.")
    if channels not in ORDERS:
        raise refusal(f"It has {channels} channels. Give 1, 2 or 4: RGB needs a fourth.")
    types = _NORMALIZED_TYPES if image.normalized else _TYPES
    if not is_uniform(buffer.dtype) or lanes[0].dtype.name not in types:
        raise refusal(f"It is {buffer.dtype}. Give one of {', '.join(types)}.")
    return ImageFormat(ORDERS[channels], types[lanes[0].dtype.name], shape[::-1])
