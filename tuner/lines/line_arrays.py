"""The arrays and scalars of a line: their types at each size, and their buffers."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.lines.line import Line, read_line
from tuner.lines.typed_line import TypedLine
from tuner.lines.vectors import Dtype
from tuner.space.built_in_geometry import real_argument
from tuner.space.declarations import Buffer
from tuner.space.plan import digest
from tuner.space.scalars import Scalar
from tuner.space.space import checked_dtype

DTYPES = (
    *("float32", "float64", "uint8", "int8", "uint16", "int16"),
    *("uint32", "int32", "uint64", "int64", "bool"),
)
# Gives the type of an output from the typed inputs, and from whether it gets a float.
OutputRule = Callable[[TypedLine, bool], Dtype]


def like_the_inputs(line: TypedLine, gets_a_float: bool) -> Dtype:
    inputs = [line.types[name] for name in line.inputs]
    if floats := [dtype for dtype in inputs if dtype.kind == "f"]:
        return np.result_type(*floats)
    return line.float_type if gets_a_float else np.result_type(*inputs)


def _named(function: Callable[..., Any], names: Iterable[str]) -> Callable[..., Any]:
    """Gives a function of `**values` a signature, so that it is asked only for these."""
    parameters = [
        inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in dict.fromkeys(names)
    ]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def _scalar(name: str, given: Any) -> Scalar:
    if isinstance(given, Scalar):
        scalar = Scalar(name, given.default, test_values=given.test_values)
    else:
        scalar = Scalar(name, np.float64(given) if type(given) is float else given)
    if scalar.value.dtype.name not in DTYPES:
        raise RequestError(f"The scalar {name} must be a plain number, such as np.float32(1).")
    if scalar.test_values or scalar.value.dtype.kind != "f" or scalar.value not in (0, 1):
        return scalar
    # A kernel that ignored it would pass at 0 or 1.
    return Scalar(name, scalar.value, test_values=[0.625])


class LineArrays:
    """A line, with the rules for its types.

    The first input without a stated type has the size's dtype. Each other such array has the
    optional dimension `NAME_dtype`, which a call sets if the array's type is not the usual one.
    """

    def __init__(
        self, given: Mapping[str, Any], output_rule: OutputRule = like_the_inputs, **reading: Any
    ) -> None:
        stated = given["scalars"] or {}
        self.scalars = [_scalar(name, default) for name, default in stated.items()]
        # As in NumPy, a Python float takes on the precision of the arrays.
        self._weak = [name for name, default in stated.items() if type(default) is float]
        self.line: Line = read_line(given["line"], given["preamble"], stated, **reading)
        self._rule, self._stated = output_rule, dict(self._checked(given["types"] or {}))
        free = [name for name in self.line.arrays if name not in self._stated]
        self._lead = next((name for name in free if name in self.line.inputs), None)
        self.dtypes = [checked_dtype(each).name for each in given["dtypes"] or DTYPES]
        if self._lead is None:
            self.dtypes = [self._stated[self.line.inputs[0]]]
        for name in (name for name in self.dtypes if name not in DTYPES):
            raise RequestError(f"A line cannot take {name}. Choose from {', '.join(DTYPES)}.")
        self.type_dims = {f"{x}_dtype": ["usual", *DTYPES] for x in free if x != self._lead}

    def _checked(self, types: Mapping[str, DTypeLike]) -> Iterable[tuple[str, str]]:
        arrays = self.line.arrays
        for name, given in types.items():
            if name not in arrays:
                raise RequestError(
                    f"types names {name!r}, which is no array. {suggestion(name, arrays)}"
                )
            if isinstance(given, str) and given in self.line.inputs and given not in types:
                yield name, given
            elif (dtype := checked_dtype(given).name) in DTYPES:
                yield name, dtype
            else:
                raise RequestError(f"{name} cannot be {dtype}. Choose from {', '.join(DTYPES)}.")

    @property
    def key(self) -> str:
        """Changes when the same config would give another kernel."""
        scalars = [(x.name, x.value.dtype.name, x.name in self._weak) for x in self.scalars]
        return digest(self.line.summary, self.line.preamble.split(), self._stated, scalars)

    def typed(self, values: Mapping[str, Any]) -> TypedLine:
        chosen = ((dim.removesuffix("_dtype"), int(values[dim])) for dim in self.type_dims)
        return _typed(self, values["dtype"].name, tuple((x, DTYPES[n - 1]) for x, n in chosen if n))

    def with_types(self, dtype: str, chosen: Mapping[str, str]) -> TypedLine:
        line, names = self.line, [scalar.name for scalar in self.scalars]
        known = {**dict.fromkeys(line.inputs, dtype), **chosen}
        known |= {name: known.get(x, x) for name, x in self._stated.items()}
        known |= {scalar.name: scalar.value.dtype.name for scalar in self.scalars}
        known |= dict.fromkeys(self._weak, "float64" if dtype == "float64" else "float32")
        types = {name: np.dtype(each) for name, each in known.items()}
        inputs, floats = TypedLine(line, types, names), set[str]()
        # An output that gets a float can pass it on to another.
        while True:
            usual = {x: self._rule(inputs, x in floats) for x in line.outputs if x not in types}
            typed = TypedLine(line, {**types, **usual}, names)
            if (found := typed.float_outputs()) <= floats:
                return typed
            floats |= found

    def given_the_line(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes an expression of a function that also takes the size's `TypedLine`, as `line`."""
        names = [name for name in inspect.signature(function).parameters if name != "line"]

        def expression(**values: Any) -> Any:
            return function(**{name: values[name] for name in names}, line=self.typed(values))

        return _named(expression, [*names, "dtype", *self.type_dims])

    def dtype_of(self, name: str) -> Any:
        return None if name == self._lead else self.given_the_line(lambda line: line.types[name])

    def buffer(self, name: str, shape: Sequence[str], extended_shape: str | None = None) -> Buffer:
        is_read, is_written = name in self.line.inputs, name in self.line.outputs
        role: Any = "in" * is_read + "out" * is_written
        return Buffer(name, role, shape, dtype=self.dtype_of(name), extended_shape=extended_shape)

    def arguments(self, arrays: Sequence[str]) -> list[str]:
        """The arguments of a launch that `parameters` in lines.mako declares."""
        names = (scalar.name for scalar in self.scalars)
        return [*arrays, *(real_argument(x) if x in self._weak else x for x in names)]


# Not kept in the object, because fingerprints read that, and must not change as it is used.
@lru_cache(256)
def _typed(arrays: LineArrays, dtype: str, chosen: tuple[tuple[str, str], ...]) -> TypedLine:
    return arrays.with_types(dtype, dict(chosen))
