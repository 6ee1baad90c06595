"""The types of OpenCL C, and C's rules for mixing numbers."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuner.space.c_types import built_in, c_number

Dtype = np.dtype[Any]
BOOL, INT, UINT, LONG, ULONG = map(np.dtype, ("?", "i4", "u4", "i8", "u8"))
HALF, FLOAT, DOUBLE = map(np.dtype, ("f2", "f4", "f8"))
_ALIASES = {
    "bool": BOOL,
    **dict.fromkeys(("size_t", "uintptr_t"), ULONG),
    **dict.fromkeys(("ptrdiff_t", "intptr_t"), LONG),
    **dict.fromkeys(("cl_mem_fence_flags", "atomic_uint"), UINT),
    **dict.fromkeys(("atomic_int", "memory_order", "memory_scope"), INT),
    **{"atomic_long": LONG, "atomic_ulong": ULONG, "atomic_float": FLOAT, "atomic_double": DOUBLE},
}
_OPAQUE = re.compile(
    r"(image[123]d(_array|_buffer|_msaa|_depth)*|sampler|event|queue|ndrange|clk_event|reserve_id)_t"
    r"|atomic_flag|void"
)


@dataclass(frozen=True)
class Number:
    """A number, or with several lanes a vector."""

    dtype: Dtype
    lanes: int = 1

    def __str__(self) -> str:
        name = "bool" if self.dtype == BOOL else c_number(self.dtype)
        return f"{name}{self.lanes}" if self.lanes > 1 else name


@dataclass(frozen=True)
class Pointer:
    to: "Type"
    # Those of what it points to, without underscores: `global`, `const` and the like.
    qualifiers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Array:
    to: "Type"
    # None if it is not stated, or is no constant.
    length: int | None
    qualifiers: frozenset[str] = frozenset()


@dataclass(eq=False)
class Struct:
    name: str
    is_union: bool
    # Whether the name is that of its first typedef, and not its tag.
    is_renamed: bool = False
    fields: "dict[str, Type]" = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Opaque:
    """A type with no parts, such as `void`, an image, or a name that nothing defines."""

    name: str


Type = Number | Pointer | Array | Struct | Opaque
# The type of what a compiler would refuse, and of what only a vendor's compiler knows.
UNKNOWN = Opaque("")


def named_type(name: str) -> Type | None:
    """The type of OpenCL's own that has this name."""
    if known := built_in(name):
        return Number(*known)
    if name in _ALIASES:
        return Number(_ALIASES[name])
    return Opaque(name) if _OPAQUE.fullmatch(name) else None


def scalar_dtype(given: Type) -> Dtype | None:
    """None unless it is a single number."""
    return given.dtype if isinstance(given, Number) and given.lanes == 1 else None


def is_whole(given: Type) -> bool:
    """Whether it is a single integer. A bool is none."""
    return isinstance(given, Number) and given.lanes == 1 and given.dtype.kind in "iu"


def has_floats(given: Type) -> bool:
    """Whether it is a float of any width, or a vector of them."""
    return isinstance(given, Number) and given.dtype.kind == "f"


def signed(dtype: Dtype) -> Dtype:
    return np.dtype(f"i{dtype.itemsize}")


def unsigned(dtype: Dtype) -> Dtype:
    return np.dtype(f"u{dtype.itemsize}")


def promoted(dtype: Dtype) -> Dtype:
    return INT if dtype.kind != "f" and dtype.itemsize < 4 else dtype


def usual_dtype(*dtypes: Dtype) -> Dtype:
    """C's usual arithmetic conversions."""
    return max(map(promoted, dtypes), key=lambda x: (x.kind == "f", x.itemsize, x.kind == "u"))


def usual_type(*types: Type) -> Type:
    """The same for operands that may be vectors. A number takes on the type of a vector."""
    numbers = [each for each in types if isinstance(each, Number)]
    if len(numbers) < len(types) or not numbers:
        return UNKNOWN
    vectors = (each for each in numbers if each.lanes > 1)
    return next(vectors, None) or Number(usual_dtype(*(each.dtype for each in numbers)))


def truth_type(operand: Type) -> Type:
    """The type of a comparison. In a vector, each lane is as wide as the operand's."""
    if isinstance(operand, Number) and operand.lanes > 1:
        return Number(signed(operand.dtype), operand.lanes)
    return Number(INT)


def limits(dtype: Dtype) -> tuple[int, int]:
    """Of an integer or a bool."""
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def literal(text: str) -> tuple[Dtype, int | None]:
    """The type of a literal, and its value if it is an integer."""
    if text.endswith("'"):
        escaped = text[text.index("'") + 1 : -1].encode().decode("unicode_escape", "replace")
        return INT, (ord(escaped[-1]) + 128) % 256 - 128
    text = text.lower()
    if not (whole := re.fullmatch(r"(0x[\da-f]+|0b[01]+|\d+)([ul]*)", text)):
        return {"f": FLOAT, "h": HALF}.get(text[-1], DOUBLE), None
    digits, suffix = whole.groups()
    value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    # Only a decimal number without a suffix must be signed.
    kinds = "iu" if digits[0] == "0" else "i"
    if "u" in suffix:
        kinds = "u"
    sizes = (8,) if "l" in suffix else (4, 8)
    dtypes = (np.dtype(f"{kind}{size}") for size in sizes for kind in kinds)
    return next((dtype for dtype in dtypes if value <= limits(dtype)[1]), ULONG), value
