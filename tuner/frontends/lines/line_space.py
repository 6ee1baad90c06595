"""What `elementwise`, `reduce` and `stencil` share: a line as a space."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.clc.reading import ANY_DEVICE
from tuner.errors import RequestError
from tuner.expr.expression import Expression
from tuner.frontends import registry
from tuner.frontends.lines.line import index_dims, table_dims
from tuner.frontends.lines.line_arrays import LineArrays, named
from tuner.frontends.lines.shapes import DEFAULT_SHAPES, addressing
from tuner.frontends.lines.typed_line import TypedLine
from tuner.frontends.space import Space
from tuner.hardware.device import Device
from tuner.measure.driver_queries import compiler_macros
from tuner.space.argument_types import ANYTHING, NAMES, REAL, TEXT, ArgumentType, dict_of, one_of
from tuner.space.built_in_geometry import BORDERS, IMAGE
from tuner.space.layout import Layout, Shape, folded
from tuner.space.plan import Array, digest
from tuner.space.size import Size, SizeLike, lengths_in
from tuner.space.source import Source, TemplateSource
from tuner.space.space import StartingPoint, built_in_names
from tuner.trial import Config, Value

ARGUMENT_TYPES = {
    "scalars": dict_of("a dict of defaults, such as {'a': np.float32(1)}", ANYTHING),
    "border": one_of(*BORDERS),
    "cval": REAL,
    "index": TEXT | NAMES,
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
        start: Callable[[TypedLine, Size], StartingPoint] | None = None,
        keywords: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda dims: {},
        rewrites: Sequence[str] = (),
        **parts: Any,
    ) -> None:
        line = arrays.line
        self._arrays, self._start = arrays, start
        # Its size is a matrix, and a call may have any shape.
        self._folds_shapes = parts.pop("any_shape", False)
        parts["any_shape"] = self._folds_shapes and not line.lengths
        parts["scalars"] = [*arrays.scalars]
        shape = DEFAULT_SHAPES[len(line.given.index)]
        parts["dims"] |= dict(zip(index_dims(line.given.index), shape, strict=True))
        parts["dims"] |= arrays.table_size(shape)
        if arrays.has_a_border:
            parts["scalars"].append(arrays.border.scalar)
            parts["optional_dims"] = {"border": arrays.border.names, **parts["optional_dims"]}
            names = {"borders": arrays.border.names, **names}
        parts["optional_dims"] |= arrays.type_dims
        self._names = names
        own = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
        own["description"] = own.get("description") or line.summary
        for key in ("reference", "atol"):
            if callable(own.get(key)):
                own[key] = _with_keywords(own[key], arrays, keywords)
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
        if rewrites:
            self._add_variants(rewrites)
        if not self._is_built_in:
            registry.remember(self)

    def _add_variants(self, rewrites: Sequence[str]) -> None:
        # The reference is a shallow copy of this space, and must not share what the rewrites add.
        self.constraints, self.notes = [*self.constraints], []
        self._add_rewrites(rewrites)
        # The kernel is not the user's, so its lines would mean nothing to them.
        self.notes = []
        if stated := self.default_config:

            def offered(**values: Any) -> Config:
                return {name: x for name, x in stated(values).items() if name in self.params}

            self.default_config = Expression(stated.label, stated.needs, offered)

    def _template_source(self, template: Any, include_dirs: Any, options: Any) -> Source:
        return _LineSource(template, options, self._arrays, self._names)

    def starting_point(self, size: Size) -> StartingPoint | None:
        if self._is_built_in or self._start is None:
            return None
        return self._start(self._arrays.typed(size.context), size)

    def converted_dtypes(self, given: Mapping[str, np.dtype[Any]]) -> Mapping[str, np.dtype[Any]]:
        # In a user's line, each input keeps its own type.
        return self.common_dtypes(given) if self._is_built_in else given

    def typed_dims(self, dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, str]:
        return self._arrays.typed_dims(dtypes)

    def sums_nothing(self, values: Mapping[str, int]) -> bool:
        has_no_terms = any(values.get(name) == 0 for name in ("batch", *IMAGE))
        return self._arrays.line.given.op == "sum" and has_no_terms

    def size(
        self,
        given: SizeLike = None,
        dtype: DTypeLike | None = None,
        arrays: Mapping[str, Array] | None = None,
        may_be_empty: bool = False,
    ) -> Size:
        """A count or a shape means what it would in a call. For `add`, one number is a height."""
        line = self._arrays.line
        fixed = (arrays or {}).keys()
        if self._folds_shapes and not self._is_built_in and fixed <= line.tables.keys():
            if given is None:
                # The default shape may not have the axis to reduce.
                with suppress(RequestError):
                    given = self._size_of_a_call(
                        DEFAULT_SHAPES[len(line.given.index)] or (4096, 4096)
                    )
            elif shape := lengths_in(given):
                given = self._size_of_a_call(shape)
        if line.tables:
            given = self._with_table_size(self.stated_dims(given, may_be_empty), fixed)
        return super().size(given, dtype, arrays, may_be_empty)

    def _with_table_size(self, stated: dict[str, int], fixed: Collection[str]) -> dict[str, int]:
        """The tables in `fixed` come as arrays, which tell their own lengths."""
        line = self._arrays.line
        shape = [stated.get(dim, self.dims[dim]) for dim in index_dims(line.given.index)]
        dims = self._arrays.table_size(shape) | stated
        of_arrays = [
            dim for x in line.tables if x in fixed for dim in table_dims(x, line.tables[x])
        ]
        return {name: length for name, length in dims.items() if name not in of_arrays}

    def _size_of_a_call(self, shape: Shape) -> SizeLike:
        assert self.arrange
        line, usual = self._arrays.line, self._arrays.table_size(shape)
        shapes = dict.fromkeys(line.inputs, shape)
        for name, rank in line.tables.items():
            shapes[name] = tuple(usual[dim] for dim in table_dims(name, rank))
        layouts = [Layout.in_c_order(own, np.dtype("uint8")) for own in shapes.values()]
        own = self.arrange(*layouts, shape=shape) if line.given.index else self.arrange(*layouts)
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

        # The rewriter first reads the kernel without a device.
        context = {"device": SimpleNamespace(kind="cpu"), **context}
        arrays, device = self._arrays, context["device"]
        source = arrays.line.given.source
        macros = compiler_macros(device, source) if isinstance(device, Device) else ANY_DEVICE
        typed = arrays.typed(context, macros)
        line = code_of(typed, addressing(typed, arrays.border.names, context), device)
        return super().render(parameters, {**context, **self._names, "line": line}) + line.ending


def _with_keywords(
    function: Callable[..., Any],
    line_arrays: LineArrays,
    own_keywords: Callable[[Mapping[str, Any]], dict[str, Any]],
) -> Callable[..., Any]:
    """A user's function gets the scalars that it names, and no dimension of the generator's."""
    scalars = [scalar.name for scalar in line_arrays.scalars]
    border = line_arrays.border if line_arrays.has_a_border else None
    line = line_arrays.line
    dims = index_dims(line.given.index)

    def keywords(values: Mapping[str, Any]) -> dict[str, Any]:
        return {**(border.keywords(values) if border else {}), **own_keywords(values)}

    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        parameters = inspect.Signature().parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    by_position = [x.name for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]

    def call(*arrays: Any, **values: Any) -> Any:
        own = {x: values[x] for x in scalars if takes_all or x in parameters}
        if dims and "shape" in parameters:
            own["shape"] = tuple(values[dim] for dim in dims)
        plain = keywords({})
        own |= {
            k: x
            for k, x in keywords(values).items()
            if k in parameters or takes_all or x != plain[k]
        }
        arguments = [*arrays]
        for place, name in enumerate(line.inputs):
            # The terms of a reduction all have one shape.
            if line.given.op and values.get(f"{name}_repeats"):
                arguments[place] = np.tile(arrays[place], (values["height"], 1))
        # A scalar may stand among the arrays, as in `lambda a, x, y`.
        for place, name in enumerate(by_position):
            if name in own and place < len(arguments):
                arguments.insert(place, own.pop(name))
        return function(*arguments, **own)

    needs = [*dims, "height"] if line.given.op and len(line.inputs) > 1 else dims
    return named(call, needs, takes_more=True) if needs else call


def from_built_in(
    name: str, dims: Mapping[str, int], line: TypedLine, translated: Callable[[Config], Config]
) -> StartingPoint:
    """Starts from a built-in space, at the size whose elements are most like the line's."""
    space = registry.built_in(name)
    dtype = "float64" if line.types[line.arrays[0]].name == "float64" else "float32"
    # Its floats may be wider than the line's elements, and its arrays must fit the device too.
    dims, axes = dict(dims), [axis for axis in ("batch", *IMAGE) if axis in dims]
    narrowest = min(line.stored_dtype(array).itemsize for array in line.arrays)
    most = max(math.prod(dims[axis] for axis in axes) * narrowest, _SURE_BYTES)
    while math.prod(dims[axis] for axis in axes) * np.dtype(dtype).itemsize > most:
        dims[max(axes, key=dims.__getitem__)] //= 2
    return StartingPoint(space, space.size(dims, dtype), translated)


def widened(vec: Value, line: TypedLine) -> int:
    """The lanes that have the bytes of `vec` floats. At least 4, as a line may compute much."""
    return min(max(int(vec), 4) * max(4 // line.itemsize, 1), 16)
