"""A line's arrays and scalars: their types, buffers and launch arguments at each size."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.clc.reading import ANY_DEVICE, without_comments
from tuner.clc.tree import is_binary, variables, walk
from tuner.clc.types import INT
from tuner.errors import RequestError, suggestion
from tuner.expr.formula import BoundedFormula, Formula
from tuner.frontends.lines.borders import Border, border_value
from tuner.frontends.lines.bounds import Spans
from tuner.frontends.lines.line import MOST_AXES, Line, LineText, index_dims, read_line, table_dims
from tuner.frontends.lines.shapes import usual_table_size
from tuner.frontends.lines.typed_line import TypedLine, with_a_python_int, with_types
from tuner.space.declarations import Buffer
from tuner.space.dtypes import advice
from tuner.space.plan import Role, digest
from tuner.space.scalars import Scalar
from tuner.space.space import checked_dtype

DTYPES = (
    "float32", "float64", "uint8", "int8", "uint16", "int16",
    "uint32", "int32", "uint64", "int64", "bool", "float16",
)  # fmt: skip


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
            op=op,
            index=_index_names(given.get("index"), stated),
        )
        self.line: Line = read_line(text)
        self.border = Border(given)
        self.has_a_border = has_offsets or bool(self.line.tables)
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
            self.dtypes = [self._stated.get(self.line.arrays[0], DTYPES[0])]
        elif not given["dtypes"] and _needs_integers(self.line, self._lead):
            self.dtypes.sort(key=lambda name: name != "uint8")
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
        return digest(self.line.summary, preamble, self._stated, scalars, *self.line.given.index)

    def typed_dims(self, dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, str]:
        """The inputs of another type than the usual one, with which the line may be refused."""
        dims: dict[str, str] = {}
        if self._lead is None:
            return dims
        for name, dtype in dtypes.items():
            usual = self._usual_dtype(name, dtypes[self._lead].name)
            if f"{name}_dtype" not in self.type_dims or dtype.name == usual:
                continue
            if dtype.name not in DTYPES:
                way_out = advice(dtype, [np.dtype(each) for each in DTYPES])
                raise RequestError(f"{name} is {dtype}, which a line cannot take. {way_out}")
            dims[f"{name}_dtype"] = dtype.name
        return dims

    def _usual_dtype(self, name: str, of_the_lead: str) -> str:
        """An input that only says where to read has integers."""
        is_a_subscript = name != self._lead and name not in self.line.value_inputs
        return "int32" if is_a_subscript and np.dtype(of_the_lead).kind == "f" else of_the_lead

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
        if _arrays_of(line) != _arrays_of(self.line):
            raise RequestError(
                "An #if gives the line other arrays or offsets on this device than on others. Use "
                f"the same in each branch.\n    {line.summary}"
            )
        known = {name: self._usual_dtype(name, dtype) for name in line.inputs} | dict(chosen)
        known |= dict.fromkeys([*line.given.index, *line.lengths], "int32")
        known |= {name: known.get(x, x) for name, x in self._stated.items()}
        known |= {scalar.name: scalar.value.dtype.name for scalar in self.scalars}
        types = {name: np.dtype(each) for name, each in known.items()}
        typed = with_types(line, types, self._weak, self._op)
        for scalar in self.scalars:
            if scalar.name in self._weak and scalar.name not in self._weak_floats:
                typed = with_a_python_int(typed, scalar, types, self._op)
        return typed

    def given_the_line(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes an expression of a function that may also take `line` and `shape`.

        Those are the size's `TypedLine`, and the lengths of the index's axes.
        """
        wanted, dims = inspect.signature(function).parameters, index_dims(self.line.given.index)
        names = [name for name in wanted if name not in ("line", "shape")]

        def expression(**values: Any) -> Any:
            given = {name: values[name] for name in names}
            if "line" in wanted:
                given["line"] = self.typed(values)
            if "shape" in wanted:
                given["shape"] = [values[dim] for dim in dims]
            return function(**given)

        needs = [*names, *dims] if "shape" in wanted else [*names]
        if "line" in wanted:
            needs += ["dtype", *self.type_dims]
        return named(expression, needs)

    def dtype_of(self, name: str) -> Any:
        if name == self._lead:
            return None
        return self.given_the_line(lambda line: line.array_dtype(name))

    def buffer(self, name: str, shape: Sequence[str], extended_shape: str | None = None) -> Buffer:
        """An input with subscripts has a shape of its own."""
        if name in self.line.tables:
            shape, extended_shape = table_dims(name, self.line.tables[name]), None
        role: Role = "in"
        if name in self.line.outputs:
            role = "inout" if name in self.line.inputs else "out"
        return Buffer(name, role, shape, dtype=self.dtype_of(name), extended_shape=extended_shape)

    def arguments(self, arrays: Sequence[str]) -> list[Any]:
        """The arguments of a launch that `parameters` in lines.mako declares."""
        found: list[Any] = [name for name in arrays if name not in self.line.tables]
        for scalar in self.scalars:
            is_weak = scalar.name in self._weak
            found.append(self._weak_argument(scalar.name) if is_weak else scalar.name)
        found += self.line.lengths
        for name in self.line.tables:
            found += [name, self.border_value(name)]
        return found

    def border_value(self, name: str) -> Callable[..., Formula]:
        return self.given_the_line(partial(border_value, name))

    def table_size(self, shape: Sequence[int]) -> dict[str, int]:
        """For a search that has only the index's shape, lengths that suit the subscripts."""
        if not self.line.tables:
            return {}
        numbers = {scalar.name: scalar.value.dtype for scalar in self.scalars}
        numbers |= dict.fromkeys([*self.line.given.index, *self.line.lengths], INT)
        spans = Spans(self.line, {**dict.fromkeys(self.line.arrays, INT), **numbers})
        return usual_table_size(self.line, spans, shape)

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


def _arrays_of(line: Line) -> tuple[object, ...]:
    return line.taps, line.tables, line.inputs, line.outputs, line.value_inputs


def _index_names(index: str | Sequence[str] | None, scalars: Collection[str]) -> tuple[str, ...]:
    if index is None:
        return ()
    names = tuple(x.strip() for x in (index.split(",") if isinstance(index, str) else index))
    are_names = all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in names)
    if not (are_names and 1 <= len({*names}) == len(names) <= MOST_AXES):
        raise RequestError(
            f'index cannot be {index!r}. Give 1 to {MOST_AXES} different names, as in "y,x".'
        )
    if taken := [name for name in names if name in scalars]:
        raise RequestError(f"{taken[0]} is in index and in scalars. Give one of them another name.")
    return names


def _needs_integers(line: Line, lead: str) -> bool:
    """Whether a search that states no dtype had better take bytes than floats."""
    if not (line.tables or line.given.index):
        return False
    has_bit_operations = any(
        is_binary(x, ">>", "<<", "&", "|", "^") for x in walk(line.tree.ext[-1])
    )
    in_subscripts = {name for read in line.table_reads for name in variables(read.subscript)}
    return has_bit_operations or lead in in_subscripts


def named(
    function: Callable[..., Any], names: Iterable[str], takes_more: bool = False
) -> Callable[..., Any]:
    """Gives a function of `**values` a signature, so that it is asked for these."""
    kinds = inspect.Parameter
    parameters = [kinds(name, kinds.KEYWORD_ONLY) for name in dict.fromkeys(names)]
    if takes_more:
        arrays, others = kinds("arrays", kinds.VAR_POSITIONAL), kinds("others", kinds.VAR_KEYWORD)
        parameters = [arrays, *parameters, others]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


def _scalar(name: str, given: Any, may_vary: bool) -> Scalar:
    if isinstance(given, Scalar):
        scalar = Scalar(name, given.default, test_values=given.test_values)
    else:
        scalar = Scalar(name, np.float64(given) if type(given) is float else given)
    if scalar.value.dtype == np.float16:
        # No kernel takes a half as an argument.
        scalar = Scalar(name, np.float32(scalar.value), test_values=scalar.test_values)
    if scalar.value.dtype.name not in DTYPES:
        raise RequestError(f"The scalar {name} must be a plain number, such as np.float32(1).")
    is_neutral = scalar.value.dtype.kind == "f" and scalar.value in (0, 1)
    if scalar.test_values or not (is_neutral and may_vary):
        return scalar
    # A kernel that ignored it would pass at 0 or 1.
    return Scalar(name, scalar.value, test_values=[0.625])
