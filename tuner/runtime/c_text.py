"""Spells text, types and numbers in C, so that none of it can be read as code."""

import re
from typing import Any

import numpy as np

from tuner.space.bounds import comparable
from tuner.space.plan import BufferPlan

_TYPES = {
    **{"int8": "cl_char", "int16": "cl_short", "int32": "cl_int", "int64": "cl_long"},
    **{"uint8": "cl_uchar", "uint16": "cl_ushort", "uint32": "cl_uint", "uint64": "cl_ulong"},
    **{"float32": "float", "float64": "double"},
}
_ESCAPES = {"\n": r"\n", "\t": r"\t", '"': r"\"", "\\": r"\\"}


def identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"kernel_{name}".rstrip("_")


def string(text: str) -> str:
    spelt = (
        _ESCAPES.get(chr(byte)) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}")
        for byte in text.encode()
    )
    # Two question marks in a row would start a trigraph.
    return '"' + re.sub(r"(?<=\?)\?", r"\\?", "".join(spelt)) + '"'


def comment(text: str) -> str:
    """One line that can neither end nor continue a comment of either style."""
    line = " ".join(text.split())
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line).rstrip("\\ ")


def type_of(dtype: np.dtype[Any]) -> str:
    return _TYPES.get(dtype.name, "void")


def number_type(dtype: np.dtype[Any]) -> str:
    return type_of(comparable(dtype))


def number_count(buffer: BufferPlan) -> int:
    return buffer.nbytes // comparable(buffer.dtype).itemsize


def constant(name: str, value: np.generic) -> str:
    """The declaration of a kernel's scalar argument, as bytes where C has no literal for it."""
    kind, number = type_of(value.dtype), value.item()
    if kind == "void" or not abs(number) < (2**63 if value.dtype.kind in "iu" else np.inf):
        return f"const unsigned char {name}[] = {{{', '.join(map(str, value.tobytes()))}}}"
    return f"const {kind} {name} = {f'({kind})' if kind == 'float' else ''}{number!r}"
