"""Writes text, types and numbers as C literals, so that user text can never become code."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tuner.space.dtypes import comparable, field_names
from tuner.space.scalars import LANES, vector_dtype

_TYPES = {
    **{"int8": "cl_char", "int16": "cl_short", "int32": "cl_int", "int64": "cl_long"},
    **{"uint8": "cl_uchar", "uint16": "cl_ushort", "uint32": "cl_uint", "uint64": "cl_ulong"},
    **{"float32": "float", "float64": "double"},
}
_ESCAPES = {"\n": r"\n", "\t": r"\t", '"': r"\"", "\\": r"\\"}
# C guarantees only 4095 bytes in a literal, and a character takes up to four.
_MOST_LETTERS = 1000
WIDTH = 110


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


def pieces(text: str) -> list[str]:
    """Returns its lines, each short enough for a literal. A very long one is split into several."""
    return [
        line[start : start + _MOST_LETTERS]
        for line in text.splitlines(True)
        for start in range(0, len(line), _MOST_LETTERS)
    ]


def word_list(words: Iterable[str]) -> str:
    """The text in which `cltune_mentions` takes several words."""
    return "".join(f"{word}\n" for word in dict.fromkeys(words) if word)


def literal(value: Any) -> str:
    """A number, a text or NULL. A tuple or a list gives an initializer in braces."""
    if isinstance(value, tuple | list):
        return f"{{{', '.join(map(literal, value))}}}"
    if isinstance(value, str):
        return string(value)
    return "NULL" if value is None else number(value)


def rows(items: Iterable[str]) -> str:
    """The items of an array, with several in each line."""
    lines = ["   "]
    for item in items:
        if len(lines[-1]) + len(item) > WIDTH:
            lines.append("   ")
        lines[-1] += f" {item},"
    return "\n".join(lines)


def number(value: Any) -> str:
    return repr(value) if isinstance(value, float) else str(int(value))


def comment(text: str) -> str:
    """Returns one line of ASCII that cannot end or continue a C comment."""
    line = " ".join(text.split()).encode("ascii", "backslashreplace").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line).rstrip("\\ ")


def type_of(dtype: np.dtype[Any]) -> str:
    return _TYPES.get(dtype.name, "void")


def value_type(dtype: np.dtype[Any]) -> str:
    """The C type of a number or a vector, or "" for a struct."""
    element = comparable(dtype)
    name = {**_TYPES, "float16": "cl_half"}.get(element.name, "")
    lanes = 2 if dtype.kind == "c" else len(field_names(dtype))
    if not (lanes and name):
        return "" if dtype.names else name
    is_vector = dtype.kind == "c" or (lanes in LANES and dtype == vector_dtype(element, lanes))
    return f"cl_{name.removeprefix('cl_')}{lanes}" if is_vector and name != "cl_half" else ""


def variable(name: str, dtype: np.dtype[Any]) -> str:
    kind = value_type(dtype)
    return f"{kind} {name}" if kind else f"unsigned char {name}[{dtype.itemsize}]"


def parameter(name: str, dtype: np.dtype[Any]) -> str:
    """A struct comes by pointer, so that the caller can use a type of their own."""
    return variable(name, dtype) if value_type(dtype) else f"const void *{name}"


def layout(dtype: np.dtype[Any]) -> str:
    """Describes a dtype to a C programmer."""
    if not dtype.names or value_type(dtype):
        return value_type(dtype) if dtype.names else str(dtype)
    places: Any = dtype.fields
    fields = []
    for name in field_names(dtype):
        field, offset = places[name][:2]
        lengths = "".join(f"[{n}]" for n in field.shape)
        fields.append(f"{layout(field.base)} {name}{lengths} at {offset}")
    return f"struct of {dtype.itemsize} bytes ({', '.join(fields)})"


def number_type(dtype: np.dtype[Any]) -> str:
    return type_of(comparable(dtype))


def constant(name: str, value: np.generic) -> str:
    """Declares a kernel's scalar argument. A value that has no C literal is given as bytes."""
    kind, item = type_of(value.dtype), value.item()
    # MSVC reads the 2147483648 in -2147483648 as unsigned.
    limit = 2**63 if value.dtype.kind in "iu" else np.inf
    if kind == "void" or not abs(item) < limit or item == -(2**31):
        return f"const unsigned char {name}[] = {{{', '.join(map(str, value.tobytes()))}}}"
    return f"const {kind} {name} = {f'({kind})' if kind == 'float' else ''}{item!r}"
