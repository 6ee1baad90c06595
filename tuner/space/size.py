"""Named problem dimensions and a dtype."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion

SizeLike = str | int | Sequence[int] | Mapping[str, int] | None

# Dimensions reach kernels as `int`. This limit leaves room to round a grid up.
MAX_DIMENSION = 2**30
_TIMES = re.compile("[xX×]")


@dataclass(frozen=True)
class Size:
    dims: Mapping[str, int]
    dtype: str

    @classmethod
    def parse(cls, text: str, dtype: str) -> "Size":
        pairs = (part.split("=") for part in text.split(",") if part)
        return cls({name: int(length) for name, length in pairs}, dtype)

    def __hash__(self) -> int:
        return hash((self.text, self.dtype))

    @property
    def text(self) -> str:
        """The form that `--size` takes and the database stores."""
        return ",".join(f"{name}={value}" for name, value in self.dims.items())

    @property
    def short(self) -> str:
        return "x".join(map(str, self.dims.values()))

    @property
    def context(self) -> dict[str, Any]:
        """The values that a space's expressions can use."""
        return {**self.dims, "dtype": np.dtype(self.dtype)}

    def distance(self, dims: Mapping[str, int]) -> float:
        """How different two sizes are, on a log scale."""
        return sum(abs(math.log(self.dims[name] / value)) for name, value in dims.items())

    def __str__(self) -> str:
        return f"{self.text} {self.dtype}"


def hashable(given: SizeLike) -> SizeLike:
    """Returns the same size in a form that can be a dict key."""
    if given is None or isinstance(given, str | int | tuple):
        return given
    if isinstance(given, Mapping):
        return ",".join(f"{name}={value}" for name, value in given.items()) or None
    plain = given.tolist() if isinstance(given, np.ndarray) else given
    return tuple(plain) if isinstance(plain, Iterable) else plain


def parse_dims(given: SizeLike, names: Sequence[str]) -> dict[str, int]:
    """Returns the dimensions that `given` states. It may leave out some of `names`."""
    try:
        pairs = _pairs(given)
    except (TypeError, ValueError):
        example = ",".join(f"{name}=N" for name in names)
        raise RequestError(
            f"Cannot read the size {given!r}. Give whole numbers, as in 2048x1024 or {example}."
        ) from None
    if len(pairs) > len(names):
        raise RequestError(f"The size {given!r} has too many parts. Give {', '.join(names)}.")
    dims: dict[str, int] = {}
    for position, (stated, value) in enumerate(pairs):
        name = stated or names[position]
        if name not in names:
            raise RequestError(f"Unknown dimension {name!r}. {suggestion(name, names)}")
        if name in dims:
            raise RequestError(f"The size {given!r} gives {name} twice. Give it once.")
        if not 1 <= value <= MAX_DIMENSION:
            raise RequestError(f"{name}={value} is out of range. Use 1 to {MAX_DIMENSION}.")
        dims[name] = value
    return dims


def _pairs(given: SizeLike) -> list[tuple[str, int]]:
    if given is None:
        return []
    if isinstance(given, str):
        parts = given.split(",") if "=" in given else _TIMES.split(given)
        return [(name.strip(), int(n)) for name, _, n in (part.rpartition("=") for part in parts)]
    if isinstance(given, Mapping):
        return [(name, operator.index(value)) for name, value in given.items()]
    lengths: Sequence[Any] = list(given) if isinstance(given, Iterable) else [given]
    return [("", operator.index(length)) for length in lengths]
