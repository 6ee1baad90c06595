"""Writes text, types and numbers as C literals, so that user text can never become code."""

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
# C guarantees only 4095 bytes in a literal, and a character takes up to four.
_MOST_LETTERS = 1000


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


def strings(text: str) -> list[str]:
    """Returns one literal for each line. A very long line is split into several."""
    return [
        string(line[start : start + _MOST_LETTERS])
        for line in text.splitlines(True)
        for start in range(0, len(line), _MOST_LETTERS)
    ]


def comment(text: str) -> str:
    """Returns one line of ASCII that cannot end or continue a C comment."""
    line = " ".join(text.split()).encode("ascii", "backslashreplace").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line).rstrip("\\ ")


def type_of(dtype: np.dtype[Any]) -> str:
    return _TYPES.get(dtype.name, "void")


def number_type(dtype: np.dtype[Any]) -> str:
    return type_of(comparable(dtype))


def number_count(buffer: BufferPlan) -> int:
    return buffer.nbytes // comparable(buffer.dtype).itemsize


def constant(name: str, value: np.generic) -> str:
    """Declares a kernel's scalar argument. A value that has no C literal is given as bytes."""
    kind, number = type_of(value.dtype), value.item()
    # MSVC reads the 2147483648 in -2147483648 as unsigned.
    limit = 2**63 if value.dtype.kind in "iu" else np.inf
    if kind == "void" or not abs(number) < limit or number == -(2**31):
        return f"const unsigned char {name}[] = {{{', '.join(map(str, value.tobytes()))}}}"
    return f"const {kind} {name} = {f'({kind})' if kind == 'float' else ''}{number!r}"
