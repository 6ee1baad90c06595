"""What `elementwise`, `reduce` and `stencil` share: a line as a space."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.clc.reading import ANY_DEVICE, without_comments
from tuner.errors import RequestError, suggestion
from tuner.expr.formula import BoundedFormula, Formula
from tuner.frontends import registry
from tuner.frontends.lines.line import Line, LineText, read_line
from tuner.frontends.lines.typed_line import TypedLine, with_a_python_int, with_types
from tuner.frontends.space import Space
from tuner.hardware.device import Device
from tuner.measure.driver_queries import compiler_macros
from tuner.space.argument_types import ANYTHING, ArgumentType, dict_of
from tuner.space.built_in_geometry import IMAGE
from tuner.space.declarations import Buffer
from tuner.space.dtypes import advice
from tuner.space.layout import Layout, Shape, folded
from tuner.space.plan import Array, Role, digest
from tuner.space.scalars import Scalar
from tuner.space.size import Size, SizeLike, lengths_in
from tuner.space.source import Source, TemplateSource
from tuner.space.space import StartingPoint, built_in_names, checked_dtype
from tuner.trial import Config, Value

DTYPES = (
    "float32", "float64", "uint8", "int8", "uint16", "int16",
    "uint32", "int32", "uint64", "int64", "bool",
)  # fmt: skip
ARGUMENT_TYPES = {
    "scalars": dict_of("a dict of defaults, such as {'a': np.float32(1)}", ANYTHING),
    "reference": ArgumentType(
        "a function or a space", lambda x: callable(x) or isinstance(x, Space)
    ),
}
# The arguments of `Space` that the three functions pass on.
_PASSED_ON = ("description", "reference", "fill", "rtol", "atol", "mismatches", "flops", "options")
# With one of these options, the compiler may assume that there are no special values.
_FAST_MATH = {
    "-cl-fast-relaxed-math",
    "-cl-finite-math-only",
    "-cl-unsafe-math-optimizations",
    "-cl-no-signed-zeros",
    "-cl-mad-enable",
}
# Every device allows a buffer of this size.
_SURE_BYTES = 2**27


class LineArrays:
    """A line, with the rules for its types.

    The first input without a stated type has the size's dtype. Each other such array has the
    optional dimension `NAME_dtype`, which a call sets if the array's type is not the usual one.
    """

    def __init__(self, given: Mapping[str, Any], has_offsets: bool = False, op: str = "") -> None:
        """`given` has the public function's arguments, and `op` is that of a reduction."""
        stated = given["scalars"] or {}
        text = LineText(
            statements=given["line"],
            preamble=given["preamble"],
            options=given["options"],
            scalars=tuple(stated),
            has_offsets=has_offsets,
            result="out" if op else "",
        )
        self.line: Line = read_line(text)
        self.scalars = [
            _scalar(name, stated[name], self.line.is_safe_for_all_values) for name in stated
        ]
        # As in NumPy, a Python number takes on the type of the arrays.
        self._weak = [name for name, default in stated.items() if type(default) in (int, float)]
        self._weak_floats = [name for name in self._weak if type(stated[name]) is float]
        self._op, self._stated = op, dict(self._checked(given["types"] or {}))
        free = [name for name in self.line.arrays if name not in self._stated]
        self._lead = next((name for name in free if name in self.line.inputs), None)
        self.dtypes = [checked_dtype(each).name for each in given["dtypes"] or DTYPES]
        if self._lead is None:
            self.dtypes = [self._stated[self.line.inputs[0]]]
        if unknown := [name for name in self.dtypes if name not in DTYPES]:
            raise RequestError(f"A line cannot take {unknown[0]}. Choose from {', '.join(DTYPES)}.")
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
        scalars = [(x.name, x.value.dtype.name, x.name in self._weak_floats) for x in self.scalars]
        preamble = without_comments(self.line.given.preamble).split()
        return digest(self.line.summary, preamble, self._stated, scalars)

    def typed_dims(self, dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, str]:
        """The inputs of another type than the first. With its type, the line may be refused."""
        dims: dict[str, str] = {}
        if self._lead is None:
            return dims
        for name, dtype in dtypes.items():
            if f"{name}_dtype" not in self.type_dims or dtype.name == dtypes[self._lead].name:
                continue
            if dtype.name not in DTYPES:
                way_out = advice(dtype, [np.dtype(each) for each in DTYPES])
                raise RequestError(f"{name} is {dtype}, which a line cannot take. {way_out}")
            dims[f"{name}_dtype"] = dtype.name
        return dims

    def typed(
        self, values: Mapping[str, Any], device_macros: tuple[str, ...] = ANY_DEVICE
    ) -> TypedLine:
        numbers = {dim.removesuffix("_dtype"): int(values[dim]) for dim in self.type_dims}
        chosen = tuple((name, DTYPES[n - 1]) for name, n in numbers.items() if n)
        typed = _typed(self, values["dtype"].name, chosen, ANY_DEVICE)
        if device_macros == ANY_DEVICE:
            return typed
        # An `#if` may take another branch on this device.
        own = _typed(self, values["dtype"].name, chosen, device_macros)
        result = own.outputs[0]
        if own.types != typed.types or own.array_dtype(result) != typed.array_dtype(result):
            raise RequestError(
                "An #if gives the line other types on this device than on others. State the type "
                f"of each output with types=, and give NumPy numbers as scalars.\n    {own.summary}"
            )
        return own

    def with_types(
        self, dtype: str, chosen: Mapping[str, str], device_macros: Sequence[str]
    ) -> TypedLine:
        line = self.line
        if device_macros != ANY_DEVICE:
            line = read_line(line.given, device_macros)
        if (line.taps, line.outputs) != (self.line.taps, self.line.outputs):
            raise RequestError(
                "An #if gives the line other arrays or offsets on this device than on others. Use "
                f"the same in each branch.\n    {line.summary}"
            )
        known = {**dict.fromkeys(line.inputs, dtype), **chosen}
        known |= {name: known.get(x, x) for name, x in self._stated.items()}
        known |= {scalar.name: scalar.value.dtype.name for scalar in self.scalars}
        types = {name: np.dtype(each) for name, each in known.items()}
        typed = with_types(line, types, self._weak, self._op)
        for scalar in self.scalars:
            if scalar.name in self._weak and scalar.name not in self._weak_floats:
                typed = with_a_python_int(typed, scalar, types, self._op)
        return typed

    def given_the_line(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes an expression of a function that also takes the size's `TypedLine`, as `line`."""
        names = [name for name in inspect.signature(function).parameters if name != "line"]

        def expression(**values: Any) -> Any:
            return function(**{name: values[name] for name in names}, line=self.typed(values))

        return _named(expression, [*names, "dtype", *self.type_dims])

    def dtype_of(self, name: str) -> Any:
        if name == self._lead:
            return None
        return self.given_the_line(lambda line: line.array_dtype(name))

    def buffer(self, name: str, shape: Sequence[str], extended_shape: str | None = None) -> Buffer:
        role: Role = "in"
        if name in self.line.outputs:
            role = "inout" if name in self.line.inputs else "out"
        return Buffer(name, role, shape, dtype=self.dtype_of(name), extended_shape=extended_shape)

    def arguments(self, arrays: Sequence[str]) -> list[Any]:
        """The arguments of a launch that `parameters` in lines.mako declares."""
        names = (scalar.name for scalar in self.scalars)
        return [*arrays, *(self._weak_argument(x) if x in self._weak else x for x in names)]

    def _weak_argument(self, name: str) -> Callable[..., Formula]:
        def formula(line: TypedLine) -> Formula:
            if name not in line.scalar_limits:
                return Formula(f"{line.types[name].name}({name})", (name,))
            low, high = line.scalar_limits[name]
            # A header has only the text. It refuses a call whose argument is no int32.
            text = f"int32({name} if {low} <= {name} <= {min(high, 2**31 - 1)} else {name} + 2**32)"
            advice = "For other values, make its default an np.int32."
            return BoundedFormula(text, (name,), low, high, advice)

        return self.given_the_line(formula)


# The cache is outside `LineArrays`, because a fingerprint digests that object's attributes.
@lru_cache(256)
def _typed(
    arrays: LineArrays, dtype: str, chosen: tuple[tuple[str, str], ...], macros: tuple[str, ...]
) -> TypedLine:
    return arrays.with_types(dtype, dict(chosen), macros)


def _named(function: Callable[..., Any], names: Iterable[str]) -> Callable[..., Any]:
    """Gives a function of `**values` a signature, so that it is asked only for these."""
    parameters = [
        inspect.Parameter(x, inspect.Parameter.KEYWORD_ONLY) for x in dict.fromkeys(names)
    ]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def _scalar(name: str, given: Any, may_vary: bool) -> Scalar:
    if isinstance(given, Scalar):
        scalar = Scalar(name, given.default, test_values=given.test_values)
    else:
        scalar = Scalar(name, np.float64(given) if type(given) is float else given)
    if scalar.value.dtype.name not in DTYPES:
        raise RequestError(f"The scalar {name} must be a plain number, such as np.float32(1).")
    is_neutral = scalar.value.dtype.kind == "f" and scalar.value in (0, 1)
    if scalar.test_values or not (is_neutral and may_vary):
        return scalar
    # A kernel that ignored it would pass at 0 or 1.
    return Scalar(name, scalar.value, test_values=[0.625])


class LineSpace(Space):
    """`given` has the public function's arguments. Its template also sees `names`.

    `keywords` gives what a user's reference gets beside the scalars, at a size's optional dims.
    """

    is_a_line = True

    def __init__(
        self,
        kind: str,
        arrays: LineArrays,
        given: Mapping[str, Any],
        names: Mapping[str, Any],
        start: Callable[[TypedLine, Size], StartingPoint],
        keywords: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda dims: {},
        **parts: Any,
    ) -> None:
        self._line = (arrays, names, start)
        own = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
        own["description"] = own.get("description") or arrays.line.summary
        parts["scalars"] = [*arrays.scalars, *parts.get("scalars", ())]
        parts["optional_dims"] = {**parts["optional_dims"], **arrays.type_dims}
        for key in ("reference", "atol"):
            if callable(own.get(key)):
                own[key] = _with_keywords(own[key], [x.name for x in parts["scalars"]], keywords)
        name = given["name"] or f"{kind}_{digest(arrays.key, names)[:6]}"
        # `add` and `reduction` are what the others start from.
        self._is_built_in = name in built_in_names()
        super().__init__(name, dtypes=arrays.dtypes, alignment=16, any_size=True, **parts, **own)
        if not arrays.line.is_safe_for_all_values:
            self.valid_values = "unknown"
        elif not (self.fill or _FAST_MATH.intersection(self.source.options)):
            self.valid_values = "any"
        if self.reference is None:
            self.reference = plain = copy(self)
            plain.name = "kernel, which runs the line as written,"
        if not self._is_built_in:
            registry.remember(self)

    def _template_source(self, template: Any, include_dirs: Any, options: Any) -> Source:
        arrays, names, _ = self._line
        return _LineSource(template, options, arrays, names)

    def starting_point(self, size: Size) -> StartingPoint | None:
        arrays, _, start = self._line
        return None if self._is_built_in else start(arrays.typed(size.context), size)

    def converted_dtypes(self, given: Mapping[str, np.dtype[Any]]) -> Mapping[str, np.dtype[Any]]:
        # In a user's line, each input keeps its own type.
        return self.common_dtypes(given) if self._is_built_in else given

    def typed_dims(self, dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, str]:
        return self._line[0].typed_dims(dtypes)

    def sums_nothing(self, values: Mapping[str, int]) -> bool:
        return self._line[1].get("op") == "sum"

    def size(
        self,
        given: SizeLike = None,
        dtype: DTypeLike | None = None,
        arrays: Mapping[str, Array] | None = None,
        may_be_empty: bool = False,
    ) -> Size:
        """A count or a shape means what it would in a call. For `add`, one number is a height."""
        if self.any_shape and not (self._is_built_in or arrays):
            if given is None:
                # The default shape may not have the axis to reduce.
                with suppress(RequestError):
                    given = self._size_of_a_call((*self.dims.values(),))
            elif shape := lengths_in(given):
                given = self._size_of_a_call(shape)
        return super().size(given, dtype, arrays, may_be_empty)

    def _size_of_a_call(self, shape: Shape) -> SizeLike:
        assert self.arrange
        layouts = [Layout.in_c_order(shape, np.dtype("uint8")) for _ in self.inputs]
        own = self.arrange(*layouts)
        return dict(own[0]) if own else folded(shape)


class _LineSource(TemplateSource):
    def __init__(
        self, path: Path, options: Any, arrays: LineArrays, names: Mapping[str, Any]
    ) -> None:
        super().__init__(path, (), options)
        self._arrays, self._names = arrays, names
        self.fingerprint = digest(self.fingerprint, arrays.key, names)

    def render(self, parameters: Mapping[str, Value], context: Mapping[str, Any]) -> str:
        # Imported here, because a lookup renders nothing.
        from tuner.frontends.lines.line_code import code_of

        device = context["device"]
        source = self._arrays.line.given.source
        macros = compiler_macros(device, source) if isinstance(device, Device) else ANY_DEVICE
        line = code_of(self._arrays.typed(context, macros), device)
        return super().render(parameters, {**context, **self._names, "line": line}) + line.ending


def _with_keywords(
    function: Callable[..., Any],
    scalars: Collection[str],
    keywords: Callable[[Mapping[str, Any]], dict[str, Any]],
) -> Callable[..., Any]:
    """A user's function gets the scalars that it names, and no dimension of the generator's."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        parameters = inspect.Signature().parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    by_position = [x.name for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]

    def call(*arrays: Any, **values: Any) -> Any:
        own = {x: values[x] for x in scalars if takes_all or x in parameters}
        plain = keywords({})
        own |= {
            k: x
            for k, x in keywords(values).items()
            if k in parameters or takes_all or x != plain[k]
        }
        # A scalar may stand among the arrays, as in `lambda a, x, y`.
        arguments = [*arrays]
        for place, name in enumerate(by_position):
            if name in own and place < len(arguments):
                arguments.insert(place, own.pop(name))
        return function(*arguments, **own)

    return call


def common_shape(layouts: Sequence[Layout]) -> Shape:
    try:
        return np.broadcast_shapes(*(layout.shape for layout in layouts))
    except ValueError:
        shapes = " and ".join(str(layout.shape) for layout in layouts)
        raise RequestError(
            f"The shapes {shapes} cannot be broadcast. Give each axis the same length, or 1."
        ) from None


def from_built_in(
    name: str, dims: Mapping[str, int], line: TypedLine, translated: Callable[[Config], Config]
) -> StartingPoint:
    """Starts from a built-in space, at the size whose elements are most like the line's."""
    space = registry.built_in(name)
    dtype = "float64" if line.types[line.inputs[0]].name == "float64" else "float32"
    # Its floats may be wider than the line's elements, and its arrays must fit the device too.
    dims, axes = dict(dims), [axis for axis in ("batch", *IMAGE) if axis in dims]
    narrowest = min(line.types[array].itemsize for array in line.arrays)
    most = max(math.prod(dims[axis] for axis in axes) * narrowest, _SURE_BYTES)
    while math.prod(dims[axis] for axis in axes) * np.dtype(dtype).itemsize > most:
        dims[max(axes, key=dims.__getitem__)] //= 2
    return StartingPoint(space, space.size(dims, dtype), translated)


def widened(vec: Value, line: TypedLine) -> int:
    """The lanes that have the bytes of `vec` floats. At least 4, as a line may compute much."""
    return min(max(int(vec), 4) * max(4 // line.itemsize, 1), 16)
