"""Arguments that a kernel takes by value: numbers, vectors and structs, fixed or given by name."""

import keyword
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.expr.formula import ITERATION, Scalars
from tuner.space.argument_types import ANYTHING, check_fields, list_of, shown
from tuner.space.dtypes import PADDING, field_names, leaves, native
from tuner.space.plan import Array

LANES = (2, 3, 4, 8, 16)
MAX_TEST_VALUES = 16
# The keywords that a call or a stream has for itself, and the name of a repetition's number.
RESERVED_NAMES = ("self", "out", "size", "dtype", ITERATION)


def vector_dtype(number: np.dtype[Any], lanes: int) -> np.dtype[Any]:
    """The dtype of an OpenCL vector, equal to the one in `pyopencl.cltypes`."""
    names: list[Any] = [f"s{lane}" for lane in range(lanes)]
    # The first four lanes have a second name.
    names[:4] = zip("xyzw", names, strict=False)
    if lanes == 3:
        names.append(PADDING)
    return np.dtype([(name, number) for name in names])


def by_value(given: Any) -> np.generic | None:
    """Returns a number, a vector or a struct as one NumPy scalar. None for anything else."""
    if isinstance(given, np.generic) and not given.dtype.names:
        return None if isinstance(given, np.character) else given
    if not isinstance(given, np.ndarray | np.void) or given.dtype.hasobject:
        return None
    array = np.asarray(given)
    if array.ndim == 1 and array.size in LANES and array.dtype.kind in "iuf":
        dtype = vector_dtype(native(array.dtype), array.size)
        return typed("A vector", dtype, array)
    if array.ndim and not (array.dtype.names and array.size == 1):
        return None
    # A copy with zeros in its padding has the same bytes in every process.
    return typed("An argument", native(array.dtype), array.reshape(()))


def typed(
    label: str, dtype: np.dtype[Any], given: Any, start: np.generic | None = None
) -> np.generic:
    """Converts a number, a list or a dict. Fields that it leaves out are those of `start`, or 0."""
    target: Any = np.zeros((), dtype) if start is None else _copy(start)
    try:
        _assign(target, given)
    except (ValueError, TypeError) as error:
        raise RequestError(f"{label} cannot be {shown(given)}. {error}") from None
    value: np.generic = target[()]
    return value


def _assign(target: Array, given: Any) -> None:
    """Fills `target`. Raises `ValueError` rather than cut off a fraction or let a number wrap."""
    names = field_names(target.dtype)
    if not names:
        numbers = np.asarray(given)
        kinds = "biufc" if target.dtype.kind == "c" else "biuf"
        if numbers.dtype.kind not in kinds or numbers.shape != target.shape:
            raise ValueError(f"Give {target.size} numbers." if target.ndim else "Give a number.")
        with np.errstate(all="ignore"):
            target[...] = numbers
        rounds = target.dtype.kind in "fc"
        if np.any(np.isfinite(target) != np.isfinite(numbers) if rounds else target != numbers):
            raise ValueError(f"Give a value that {target.dtype} can hold.")
    elif isinstance(given, np.ndarray | np.void) and given.dtype.names:
        _assign(target, {name: given[name] for name in field_names(given.dtype)})
    elif isinstance(given, Mapping):
        for name, value in given.items():
            if name not in (target.dtype.fields or ()):
                raise ValueError(f"It has no field {name!r}. {suggestion(str(name), names)}")
            _assign(target[name], value)
    elif list_of("", ANYTHING).fits(given) and len(given) == len(names):
        _assign(target, dict(zip(names, given, strict=True)))
    else:
        raise ValueError(f"Give {len(names)} values, or a dict with some of {', '.join(names)}.")


@dataclass(frozen=True, eq=False)
class Scalar:
    """A kernel argument that each call can set by keyword. Changing it compiles nothing.

    Args:
        name: The keyword in a call, in a stream and in the reference.
        default: A NumPy number, vector or struct. It gives the type, and the value for tuning.
        test_values: Other values at which the winner must be right too.
        optional: Makes it a field of a C header's state, and not an argument of each call.

    Example:
        tuner.Scalar("a", np.float32(3), test_values=[0, -1.5])
    """

    name: str
    default: Any
    _: KW_ONLY
    test_values: Sequence[Any] = ()
    optional: bool = False

    def __post_init__(self) -> None:
        check_fields(self, default=ANYTHING, test_values=list_of("a list of values", ANYTHING))
        if keyword.iskeyword(self.name) or self.name in RESERVED_NAMES:
            raise RequestError(f"A scalar cannot have the name {self.name!r}. Choose another.")
        if len(self.tests) > MAX_TEST_VALUES:
            raise RequestError(
                f"Give the scalar {self.name} at most {MAX_TEST_VALUES} test_values."
            )

    @cached_property
    def value(self) -> np.generic:
        """The default, as the kernel gets it."""
        if number := {int: np.int32, float: np.float32}.get(type(self.default)):
            return typed(f"The default of the scalar {self.name}", np.dtype(number), self.default)
        if (value := by_value(self.default)) is None:
            raise RequestError(
                f"The default of the scalar {self.name} cannot be {shown(self.default)}. "
                "Give a NumPy number, vector or struct, such as np.float32(3)."
            )
        return value

    @property
    def tests(self) -> list[np.generic]:
        label, start = f"One of the test_values of {self.name}", self.value
        return [typed(label, start.dtype, each, start) for each in self.test_values]

    def converted(self, given: Any) -> np.generic:
        """A call's value in the scalar's type. Fields that a dict leaves out keep their default."""
        kind = type(self.value)
        # The usual cases skip the general checks, which take longer than a launch.
        if type(given) is kind and kind is not np.void:
            return given
        if type(given) in (int, float) and abs(given) < self._safe_limits.get(type(given), 0):
            return kind(given)
        return typed(f"The scalar {self.name}", self.value.dtype, given, self.value)

    @cached_property
    def _safe_limits(self) -> dict[type, float]:
        dtype: Any = self.value.dtype
        if dtype.kind == "f":
            return dict.fromkeys((int, float), float(np.finfo(dtype).max))
        return {int: np.iinfo(dtype).max} if dtype.kind == "i" else {}

    def in_python(self, value: np.generic) -> Any:
        """The value as a reference gets it. A Python number takes on the precision of an array."""
        if not value.dtype.names:
            return value.item()
        if isinstance(self.default, np.ndarray) and not self.default.dtype.names:
            return np.array([lane for _, lane in leaves(_copy(value))])
        return _copy(value)[()]


def _copy(value: np.generic) -> Array:
    return np.frombuffer(bytearray(value.tobytes()), value.dtype).reshape(())


def declared_scalars(given: Iterable[Any]) -> dict[str, Scalar]:
    """Picks out the scalars. Several launches may declare one, if they do it alike."""
    found: dict[str, Scalar] = {}
    for scalar in (each for each in given if isinstance(each, Scalar)):
        first = found.setdefault(scalar.name, scalar)
        one, other = (
            [(v.dtype, v.tobytes()) for v in (s.value, *s.tests)] for s in (first, scalar)
        )
        if one != other:
            raise RequestError(
                f"The scalar {scalar.name} is declared in two ways. Declare it once, and give "
                f"its name {scalar.name!r} elsewhere."
            )
    return found


def take_scalars(declared: Mapping[str, Scalar], keywords: dict[str, Any]) -> Scalars:
    """Removes the scalars from a call's keywords, and returns them in their declared types."""
    return {
        name: scalar.converted(keywords.pop(name))
        for name, scalar in declared.items()
        if name in keywords
    }


def sets_to_test(declared: Collection[Scalar]) -> list[Scalars]:
    """Each test value, on its own. The other scalars keep their defaults."""
    return [{scalar.name: value} for scalar in declared for value in scalar.tests]


def describe_scalars(scalars: Scalars) -> str:
    return ", ".join(f"{name}={value!s}" for name, value in scalars.items())
