"""What `elementwise`, `reduce` and `stencil` share: a line as a space."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.clc.reading import ANY_DEVICE
from tuner.errors import RequestError
from tuner.hardware.device import Device
from tuner.lines.line_arrays import LineArrays
from tuner.lines.typed_line import TypedLine
from tuner.measure.compiler_macros import compiler_macros
from tuner.space import catalog
from tuner.space.argument_types import ANYTHING, ArgumentType, dict_of
from tuner.space.built_in_geometry import IMAGE
from tuner.space.layout import Layout, Shape, folded
from tuner.space.plan import Array, digest
from tuner.space.size import Size, SizeLike, lengths_in
from tuner.space.source import Source, TemplateSource
from tuner.space.space import Space, StartingPoint
from tuner.trial import Value

ARGUMENT_TYPES = {
    "scalars": dict_of("a dict of defaults, such as {'a': np.float32(1)}", ANYTHING),
    "reference": ArgumentType(
        "a function or a space", lambda x: callable(x) or isinstance(x, Space)
    ),
}
# The arguments of `Space` that the three functions pass on.
PASSED_ON = ("description", "reference", "fill", "rtol", "atol", "mismatches", "flops", "options")
# With one of these options, the compiler may assume that there are no special values.
_FAST_MATH = {
    *("-cl-fast-relaxed-math", "-cl-finite-math-only", "-cl-unsafe-math-optimizations"),
    *("-cl-no-signed-zeros", "-cl-mad-enable"),
}
# Every device allows a buffer of this size.
_SURE_BYTES = 2**27


def common_shape(layouts: Sequence[Layout]) -> Shape:
    try:
        return np.broadcast_shapes(*(layout.shape for layout in layouts))
    except ValueError:
        shapes = " and ".join(str(layout.shape) for layout in layouts)
        raise RequestError(
            f"The shapes {shapes} cannot be broadcast. Give each axis the same length, or 1."
        ) from None


class _LineSource(TemplateSource):
    def __init__(
        self, path: Path, options: Any, arrays: LineArrays, names: Mapping[str, Any]
    ) -> None:
        super().__init__(path, (), options)
        self._arrays, self._names = arrays, names
        self.fingerprint = digest(self.fingerprint, arrays.key, names)

    def render(self, parameters: Mapping[str, Value], context: Mapping[str, Any]) -> str:
        # Imported here, because a lookup renders nothing.
        from tuner.lines.line_code import code_of

        device = context["device"]
        source = self._arrays.line.given.source
        macros = compiler_macros(device, source) if isinstance(device, Device) else ANY_DEVICE
        line = code_of(self._arrays.typed(context, macros), device)
        return super().render(parameters, {**context, **self._names, "line": line}) + line.ending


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
        own = {name: given[name] for name in PASSED_ON if given.get(name) is not None}
        own["description"] = own.get("description") or arrays.line.summary
        parts["scalars"] = [*arrays.scalars, *parts.get("scalars", ())]
        parts["optional_dims"] = {**parts["optional_dims"], **arrays.type_dims}
        for key in (key for key in ("reference", "atol") if callable(own.get(key))):
            own[key] = _with_keywords(own[key], [x.name for x in parts["scalars"]], keywords)
        name = given["name"] or f"{kind}_{digest(arrays.key, names)[:6]}"
        # `add` and `reduction` are what the others start from.
        self._is_built_in = name in catalog.built_in_names()
        super().__init__(name, dtypes=arrays.dtypes, alignment=16, any_size=True, **parts, **own)
        if not arrays.line.is_safe_for_all_values:
            self.valid_values = "unknown"
        elif not (self.fill or _FAST_MATH.intersection(self.source.options)):
            self.valid_values = "any"
        if self.reference is None:
            self.reference = plain = copy(self)
            plain.name = "kernel, which runs the line as written,"
        if not self._is_built_in:
            catalog.remember(self)

    def _template_source(self, template: Any, include_dirs: Any, options: Any) -> Source:
        return _LineSource(template, options, *self._line[:2])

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
        own = self.arrange(*[Layout.in_c_order(shape, np.dtype("uint8"))] * len(self.inputs))
        return dict(own[0]) if own else folded(shape)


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


def built_in(name: str, dims: Mapping[str, int], line: TypedLine) -> tuple[Space, Size]:
    """A built-in space, at the size of it whose elements are most like the line's."""
    space = catalog.resolve(name)
    dtype = "float64" if line.types[line.inputs[0]].name == "float64" else "float32"
    # Its floats may be wider than the line's elements, and its arrays must fit the device too.
    dims, axes = dict(dims), [axis for axis in ("batch", *IMAGE) if axis in dims]
    narrowest = min(line.types[array].itemsize for array in line.arrays)
    most = max(math.prod(dims[axis] for axis in axes) * narrowest, _SURE_BYTES)
    while math.prod(dims[axis] for axis in axes) * np.dtype(dtype).itemsize > most:
        dims[max(axes, key=dims.__getitem__)] //= 2
    return space, space.size(dims, dtype)


def widened(vec: Value, line: TypedLine) -> int:
    """The lanes that have the bytes of `vec` floats. At least 4, as a line may compute much."""
    return min(max(int(vec), 4) * max(4 // line.itemsize, 1), 16)
