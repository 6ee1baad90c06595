"""A line with a type for each array."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from pycparser import c_ast

from tuner.clc.printing import printed
from tuner.clc.tree import (
    Node,
    SourceError,
    called_name,
    called_names,
    deep_trees,
    find,
    line_number,
    walk,
)
from tuner.clc.types import (
    BOOL,
    DOUBLE,
    FLOAT,
    HALF,
    INT,
    LONG,
    ULONG,
    Dtype,
    limits,
    promoted,
    usual_dtype,
)
from tuner.errors import RequestError
from tuner.frontends.lines.arithmetic import Operand
from tuner.frontends.lines.line import Line
from tuner.frontends.lines.lowering import Lowering
from tuner.space.scalars import Scalar, vector_dtype

# The reductions whose result is the position of a term.
POSITIONS = ("argmin", "argmax")


@dataclass(frozen=True, eq=False)
class TypedLine:
    """It also has the attributes of its `Line`."""

    line: Line
    # The type in which the line computes with each array, scalar, coordinate and length.
    types: Mapping[str, Dtype]
    # The outputs whose type the user chose.
    chosen: Collection[str]
    # The scalars that were given as Python numbers.
    weak: Collection[str]
    has_doubles: bool
    # For a reduction: the type of its result, where that is not the type that it is computed in.
    converts_to: Dtype | None = None
    # The values that a call may give a scalar, where others would be lost.
    scalar_limits: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # The arrays of float16. The line has their values as float32.
    halves: Collection[str] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.line, name)

    @cached_property
    def lowering(self) -> Lowering:
        return Lowering(
            self.line, self.types, self.chosen, self.weak, self.has_doubles, self.halves
        )

    def array_dtype(self, name: str) -> Dtype:
        """The type of the caller's array."""
        is_converted = self.converts_to is not None and name in self.line.outputs
        return np.dtype(self.converts_to) if is_converted else self.stored_dtype(name)

    def stored_dtype(self, name: str) -> Dtype:
        return HALF if name in self.halves else self.types[name]

    @cached_property
    def kernel_types(self) -> dict[str, Dtype]:
        """A kernel moves a float16 as its bits, so that it needs no extension."""
        return {**self.types, **dict.fromkeys(self.halves, np.dtype("uint16"))}

    @property
    def total_dtype(self) -> Dtype:
        """What a reduction combines. For a position, that is a term's rank and its place."""
        term = self.types[self.line.outputs[0]]
        if self.line.given.op not in POSITIONS:
            return term
        return vector_dtype(ULONG, 2) if self.has_pairs else ULONG

    @property
    def has_pairs(self) -> bool:
        """Whether a term's rank and its place need 64 bits each."""
        return self.line.given.op in POSITIONS and self.types[self.line.outputs[0]].itemsize == 8

    @property
    def itemsize(self) -> int:
        """Of the widest array."""
        return max(self.stored_dtype(name).itemsize for name in self.line.arrays)

    def piece(self, lanes: int) -> int:
        """The most elements in one aligned access, which has up to 16 bytes."""
        return min(lanes, 16 // min(self.stored_dtype(name).itemsize for name in self.line.arrays))


@deep_trees()
def with_types(line: Line, known: Mapping[str, Dtype], weak: Collection[str], op: str) -> TypedLine:
    """Finds the types that are not `known`. `op` is that of a reduction, or ""."""
    result = line.outputs[0]
    as_floats = {name: FLOAT if dtype == HALF else dtype for name, dtype in known.items()}
    halves = [name for name in line.arrays if known.get(name, INT) == HALF]
    if op in POSITIONS:
        as_floats.pop(result, None)
    typed = _with_computed_types(line, as_floats, weak, op)
    # A sum would soon overflow a float16.
    if op != "sum" and _are_like_halves([known[name] for name in line.value_inputs]):
        halves += [name for name in line.outputs if name not in known and _fits_a_half(typed, name)]
    if op in POSITIONS:
        typed = replace(typed, converts_to=known.get(result, LONG))
    elif op and result in halves:
        typed = replace(typed, converts_to=HALF)
    return replace(typed, halves=[name for name in halves if not (op and name == result)])


def _are_like_halves(dtypes: Sequence[Dtype]) -> bool:
    return HALF in dtypes and np.result_type(*dtypes) == HALF


def _fits_a_half(typed: TypedLine, output: str) -> bool:
    values = [value for name, value in typed.lowering.assigned if name == output]
    return typed.types[output] == FLOAT and all(x.is_float or x.fits(HALF) for x in values)


def _with_computed_types(
    line: Line, known: Mapping[str, Dtype], weak: Collection[str], op: str
) -> TypedLine:
    floats = [name for name in weak if known[name].kind == "f"]
    gets_doubles = any(known[name] == DOUBLE for name in known if name not in floats)
    has_doubles = gets_doubles or _names_doubles(line.tree)
    chosen = [name for name in line.outputs if name in known]
    free = [name for name in line.outputs if name not in known]
    values: dict[str, list[Operand]] = {name: [] for name in free}
    types = {**known, **{name: _output_dtype(line, known, [], op) for name in free}}
    # An output can pass its type on to another, and a double changes the literals.
    while True:
        types |= dict.fromkeys(floats, DOUBLE if has_doubles else FLOAT)
        typed = TypedLine(line, dict(types), chosen, weak, has_doubles)
        lowering = typed.lowering
        types = _next_types(typed, values, op)
        if types != typed.types:
            continue
        needs_doubles = any(types[x] == DOUBLE for x in free) or _names_doubles(lowering.tree)
        if has_doubles or not needs_doubles:
            break
        has_doubles = True
    for name in free:
        _require_a_number(line, lowering, name)
    _check_pointers(typed)
    return _converted_once(typed, op) if op and chosen else typed


def _next_types(typed: TypedLine, values: Mapping[str, list[Operand]], op: str) -> dict[str, Dtype]:
    """The types after the first change. `values` gathers what each free output is assigned."""
    lowering, types = typed.lowering, dict(typed.types)
    types |= {name: dtype for name, dtype in lowering.pointed_to.items() if name in values}
    for name, value in lowering.assigned:
        # What follows a change of type was worked out with the old type.
        if types != typed.types:
            break
        if name in values and name not in lowering.pointed_to:
            values[name].append(value)
            types[name] = _output_dtype(typed.line, types, values[name], op)
    return types


@deep_trees()
def with_a_python_int(
    typed: TypedLine, scalar: Scalar, known: Mapping[str, Dtype], op: str
) -> TypedLine:
    """As in NumPy, a Python int takes on the integer type of the arrays, and must then fit it.

    If its default does not fit, it is an int32. A limit is set only where the result would differ.
    """
    integers = [known[name] for name in typed.value_inputs if known[name].kind in "iu"]
    if not integers or (common := np.result_type(*integers)).kind == "f" or common in (INT, LONG):
        return typed
    low, high = limits(common)
    weak = [name for name in typed.weak if name != scalar.name]
    fits = all(low <= int(value) <= high for value in (scalar.value, *scalar.tests))
    limited = replace(typed, scalar_limits={**typed.scalar_limits, scalar.name: (low, high)})
    try:
        as_int32 = with_types(typed.line, known, weak, op)
    except RequestError:
        # It meets a uint64, which has no common type with a negative number.
        if fits:
            return limited
        raise
    loses_its_sign = common.itemsize >= 4 and _text(as_int32) != _text(typed)
    if as_int32.types == typed.types and not loses_its_sign:
        return typed
    return limited if fits else replace(as_int32, scalar_limits=typed.scalar_limits)


def _text(typed: TypedLine) -> str:
    return printed(typed.lowering.tree)


def _check_pointers(typed: TypedLine) -> None:
    """Compilers only warn of a pointer to another type, and the result would be nonsense."""
    for name, wanted in typed.lowering.pointed_to.items():
        if (own := typed.types.get(name, wanted)) != wanted:
            raise RequestError(
                f"The line passes &{name} as a pointer to {wanted}, and {name} is {own}. "
                f"Pass the address of a variable instead.\n    {typed.summary}"
            )


def _require_a_number(line: Line, lowering: Lowering, output: str) -> None:
    if node := lowering.untyped.get(output):
        unknown = [called_name(x) for x in walk(node) if called_name(x) and not lowering.knows(x)]
        cause = f"{printed(node)[:60]} is not one number. Check it"
        if unknown:
            cause = (
                f"{unknown[-1]} is no function of OpenCL's or of the preamble. Check its spelling. "
                "If your driver has it, cast its result"
            )
        raise SourceError(
            f"{cause}, or give {output} a type with types=.", line.given.source, line_number(node)
        )


def _output_dtype(line: Line, types: Mapping[str, Dtype], values: list[Operand], op: str) -> Dtype:
    """An output is like the inputs, unless that would lose one of its values."""
    inputs = [types[name] for name in line.value_inputs]
    floats = [dtype for dtype in inputs if dtype.kind == "f"]
    gets_a_float = any(value.is_float for value in values)
    if gets_a_float and not floats:
        floats = [FLOAT, *(types[name] for name in line.given.scalars if types[name].kind == "f")]
    usual = np.result_type(*(floats or inputs or [INT]))
    if op and not gets_a_float:
        # Whole numbers are counted in 64 bits. Their extremes have the type that C computes in.
        if op in POSITIONS:
            usual = INT
        elif op == "sum" or usual.kind == "f":
            usual = usual if usual == ULONG else LONG
        elif usual.itemsize < 4 and not line.is_a_bare_array:
            usual = INT
    return _holding_dtype(usual, values, may_wrap=not op)


def _holding_dtype(usual: Dtype, values: Sequence[Operand], may_wrap: bool) -> Dtype:
    """The type of an output: `usual`, unless that loses one of the values that are assigned.

    With `may_wrap`, it may lose what NumPy would lose too, as in a sum of two bytes.
    """

    def holds(dtype: Dtype, value: Operand) -> bool:
        if value.fits(dtype):
            return True
        wraps_in_numpy = dtype.kind != "f" and np.can_cast(value.numpy_dtype, dtype)
        return may_wrap and wraps_in_numpy and not value.is_weak

    if any(value.is_float for value in values):
        choices = [FLOAT, DOUBLE]
    else:
        in_numpy = np.result_type(BOOL, *(value.numpy_dtype for value in values))
        size = max((promoted(value.dtype).itemsize for value in values), default=4)
        choices = [dtype for dtype in (INT, LONG, ULONG) if dtype.itemsize >= size]
        if may_wrap and in_numpy.kind != "f" and in_numpy.itemsize <= size:
            choices.insert(0, in_numpy)
    holding = (x for x in (usual, *choices) if all(holds(x, value) for value in values))
    return next(holding, DOUBLE)


def _converted_once(typed: TypedLine, op: str) -> TypedLine:
    """A reduction is computed in a type that holds its terms. Only its result gets the user's."""
    (result,), line = typed.line.outputs, typed.line
    stated, terms = typed.types[result], [value for _, value in typed.lowering.assigned]
    own = _output_dtype(line, typed.types, terms, op)
    if own.kind == "f" and stated.kind == "f":
        of_the_terms = usual_dtype(*(term.numpy_dtype for term in terms))
        own = max(of_the_terms, stated, key=lambda dtype: dtype.itemsize)
    elif own.kind == "f" and op == "sum":
        # The rounding errors of floats would move the whole number.
        own = DOUBLE
    if own == stated or not terms:
        return typed
    known = {**typed.types, result: own}
    computed = _with_computed_types(line, known, typed.weak, "")
    return replace(
        computed, converts_to=stated, has_doubles=computed.has_doubles or stated == DOUBLE
    )


def _names_doubles(tree: Node) -> bool:
    names = [node.names[-1] for node in find(tree, c_ast.IdentifierType)]
    names += called_names(tree)
    return any(re.fullmatch(r"(convert_|as_)?double\d*(_rt[ezpn])?", name) for name in names)
