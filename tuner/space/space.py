"""What the rest of cltune knows of a space. `frontends/space.py` makes one from declarations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from tuner import folders
from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Expression, Scope
from tuner.space import declarations
from tuner.space.declarations import Buffer
from tuner.space.dtypes import advice, native
from tuner.space.geometry import LaunchRule, SplitRule, extent, whole_numbers
from tuner.space.plan import GROUP_ITERATION, Array, BufferPlan
from tuner.space.repeats import GroupRule, RepeatRule
from tuner.space.scalars import Scalar
from tuner.space.size import Size, SizeLike, parse_dims, solve_axes
from tuner.space.source import Source, assumed_alignment, option_words
from tuner.space.swap import copy_kernels
from tuner.trial import Config, Value

# One number for all outputs, or one for each output by name.
Tolerance = float | Mapping[str, float]
# The inputs on which a kernel is defined: all, those like random test data, or nobody knows.
ValidValues = Literal["any", "usual", "unknown"]
FIXED_SIZE = "its arrays fixed its size. Name its dimensions, or define and tune it again"


@cache
def built_in_names() -> list[str]:
    files = (path for path in folders.SEARCH_SPACES.iterdir() if path.suffix == ".py")
    return sorted(path.stem for path in files if not path.name.startswith("_"))


class StartingPoint(NamedTuple):
    space: "BaseSpace"
    size: Size
    # Turns a config of that space into one of the space that starts from it.
    translated: Callable[[Config], Config]


class Rewriting(Protocol):
    """What a space asks of `tuner.rewriting`."""

    # The first value of each turns it off.
    params: declarations.Choices

    @property
    def params_by_kernel(self) -> Mapping[str, Sequence[str]]: ...

    def render(self, config: Config, context: Mapping[str, Any]) -> str: ...

    def options(self, config: Config) -> tuple[str, ...]: ...

    def openings(self, baseline: Config, context: Mapping[str, Any]) -> Iterable[Config]: ...

    def without_each(self, config: Config) -> Iterable[tuple[str, Config]]: ...


class BaseSpace:
    """One tunable operation. `Space` documents the attributes that have its arguments' names."""

    name: str
    description: str
    # Changes when stored timings no longer hold.
    fingerprint: str
    # What a search's summary should say about this space.
    notes: list[str]
    # The built-in name or the file by which a command finds it, and the files that it came from.
    origin = ""
    origin_files: Sequence[Path] = ()
    is_a_line = False

    # Its sizes
    dims: dict[str, int]
    optional_dims: dict[str, int]
    dtypes: tuple[str, ...]
    size_limits: list[Expression]
    any_size: bool
    any_shape: bool
    arrange: Callable[..., Any] | None

    # Its configs
    params: declarations.Choices
    baseline: Config
    constraints: list[Expression]
    default_config: Expression | None = None
    # A T1 file's default budget: "time", "trials", or the "share" of all configs to try.
    budget: Mapping[str, float] = {}

    # What a config's plan is made from
    source: Source
    rewriter: Rewriting | None = None
    constants: Mapping[str, Value]
    scalars: dict[str, Scalar]
    scalar_defaults: dict[str, np.generic]
    buffers: tuple[Buffer, ...]
    shapes: dict[str, Expression]
    extended_shapes: dict[str, Expression]
    buffer_dtypes: dict[str, Expression]
    launches: list[LaunchRule]
    # Set if all launches repeat together.
    group: GroupRule | None = None
    split: SplitRule | None = None
    alignment: int | None
    flops: Expression
    traffic: Expression

    # How outputs are judged. `check_key` must cover each new attribute of this kind.
    reference: "Callable[..., Any] | BaseSpace | None"
    verify: Callable[..., Any] | None
    rtol: Tolerance | None
    atol: Tolerance | Callable[..., Any] | None
    mismatches: float
    fill: Callable[..., Any] | None
    valid_values: ValidValues = "usual"
    # The user's own test data, at the default size.
    examples: Mapping[str, Array] = {}

    def starting_point(self, size: Size) -> "StartingPoint | None":
        """Another space whose results serve this one, at a size that has none of its own."""
        return None

    def converted_dtypes(self, given: Mapping[str, np.dtype[Any]]) -> Mapping[str, np.dtype[Any]]:
        """The type to which a call converts each input, from the types that they have."""
        return given

    def common_dtypes(self, given: Mapping[str, np.dtype[Any]]) -> Mapping[str, np.dtype[Any]]:
        """For `converted_dtypes`: all inputs get their common type in NumPy, if it is allowed."""
        if all(dtype.kind in "biuf" for dtype in given.values()):
            common = np.result_type(*given.values())
            if common.name in self.dtypes:
                return dict.fromkeys(given, common)
        return given

    def typed_dims(self, dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, str]:
        """The dimensions that the types of a call's inputs set before anything is evaluated."""
        return {}

    def is_empty(self, values: Mapping[str, Any]) -> bool:
        """Whether a length is 0, as in a call on an empty array. No kernel runs at such a size."""
        lengths = [*self.dims, *(name for name, n in self.optional_dims.items() if n >= 1)]
        return any(values[name] == 0 for name in lengths)

    def sums_nothing(self, values: Mapping[str, int]) -> bool:
        """Whether every result at this empty size is a sum without terms, and so is 0."""
        return bool(self.split and self.split.combine == "sum" and values[self.split.axis] == 0)

    def __repr__(self) -> str:
        return f"<Space {self.name}>"

    @property
    def is_built_in(self) -> bool:
        return self.origin in built_in_names()

    @property
    def is_generated(self) -> bool:
        """Whether cltune wrote its kernels. Their faults are then a driver's, and not a user's."""
        return self.is_a_line or self.is_built_in

    @property
    def files(self) -> list[Path]:
        """All files that it is made from."""
        kernels = self.reference.source.files if isinstance(self.reference, BaseSpace) else []
        return [*self.origin_files, *self.source.files, *kernels]

    @property
    def size_scope(self) -> Scope:
        """The names for an expression that depends on the size alone."""
        return Scope((*self.dims, *self.optional_dims, "dtype"), self.constants, [*self.scalars])

    @property
    def advice(self) -> str:
        """What to do about a wrong value, if the space's format has no rtol and atol."""
        return ""

    @property
    def has_fixed_size(self) -> bool:
        return any(limit.label == FIXED_SIZE for limit in self.size_limits)

    @property
    def defaults(self) -> Config:
        """Each parameter's baseline value. A config from before a parameter existed gets it too."""
        return {name: self.baseline.get(name, values[0]) for name, values in self.params.items()}

    @property
    def outputs(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role in ("out", "inout")]

    @property
    def inputs(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role in ("in", "inout")]

    @property
    def host_buffers(self) -> list[Buffer]:
        """The buffers for which a call has arrays: all but the scratch ones."""
        return [buffer for buffer in self.buffers if buffer.role != "scratch"]

    @property
    def repeat_rules(self) -> list[RepeatRule]:
        return [*self.launches, self.group] if self.group else [*self.launches]

    @property
    def formula_defaults(self) -> dict[str, np.generic]:
        """What a plan's formulas may use, as it is at the start of a call with no keywords."""
        if self.group is None:
            return self.scalar_defaults
        return {**self.scalar_defaults, GROUP_ITERATION: np.int32(0)}

    def host_bytes(self, size: Size) -> int:
        return sum(self.buffer_plan(buffer, size.context).nbytes for buffer in self.host_buffers)

    def stated_dims(self, given: SizeLike, may_be_empty: bool = False) -> dict[str, int]:
        return parse_dims(given, list(self.dims), self.optional_dims, may_be_empty)

    def size(
        self,
        given: SizeLike = None,
        dtype: DTypeLike | None = None,
        arrays: Mapping[str, Array] | None = None,
        may_be_empty: bool = False,
    ) -> Size:
        """Returns the size from `given` and the input `arrays`, with defaults for the rest."""
        dims = self.stated_dims(given, may_be_empty)
        inputs = {buffer.name: buffer for buffer in self.inputs}
        axes: list[tuple[str, int]] = []
        for name, array in (arrays or {}).items():
            if name not in inputs:
                raise RequestError(f"{self.name} has no input {name!r}. {suggestion(name, inputs)}")
            shape = inputs[name].shape
            if not (callable(shape) or self._is_extended(inputs[name], dims)):
                _check_rank(name, shape, array)
                pairs = zip(shape, array.shape, strict=True)
                axes += [(axis, length) for axis, length in pairs if isinstance(axis, str)]
            if dtype is None and inputs[name].dtype is None:
                dtype = array.dtype
        dtype_name = self.dtypes[0] if dtype is None else checked_dtype(dtype).name
        if dtype_name not in self.dtypes:
            listed = " or ".join(filter(None, [", ".join(self.dtypes[:-1]), self.dtypes[-1]]))
            way_out = advice(checked_dtype(dtype), [np.dtype(name) for name in self.dtypes])
            raise RequestError(f"{self.name} takes {listed}, not {dtype_name}. {way_out}")
        known = {**self.optional_dims, **dims, "dtype": np.dtype(dtype_name)}
        found = solve_axes(axes, self.size_scope, known)
        dims |= {name: found[name] for name in self.dims if name in found}
        checked_dims = self.stated_dims(dims, may_be_empty)
        size = Size(self.dims, dtype_name, self.optional_dims).changed(checked_dims)
        if limit := self.broken_limit(size):
            raise RequestError(f"{self.name} cannot take {size.spelt}: {limit}.")
        for name, array in (arrays or {}).items():
            self.check_shape(inputs[name], array, size)
        return size

    def broken_limit(self, size: Size) -> str:
        """Returns why the space cannot take the size, or ""."""
        context = size.context
        return next((limit.label for limit in self.size_limits if not limit.holds(context)), "")

    def _is_extended(self, buffer: Buffer, values: Mapping[str, Any]) -> bool:
        return any(values.get(name, n) != n for name, n in self.extending(buffer).items())

    def extending(self, buffer: Buffer) -> dict[str, int]:
        """The optional dimensions that give a buffer its extended shape, with their defaults."""
        shape = self.extended_shapes.get(buffer.name)
        return {name: n for name, n in self.optional_dims.items() if shape and name in shape.needs}

    def check_shape(self, buffer: Buffer, array: Array, size: Size) -> None:
        wanted = self.buffer_plan(buffer, size.context).shape
        if array.shape != wanted:
            shape = buffer.shape
            axes = "" if callable(shape) or size.optional else f"({', '.join(map(str, shape))}) = "
            raise RequestError(
                f"{buffer.name} has the shape {array.shape}, and must have {axes}{wanted}."
            )

    def buffer_plan(self, buffer: Buffer, values: Mapping[str, Any]) -> BufferPlan:
        shapes = self.extended_shapes if self._is_extended(buffer, values) else self.shapes
        shape, dtype = shapes[buffer.name], self.dtype_of(buffer, values)
        lengths = whole_numbers(shape.label, shape(values))
        if any(n < 1 for n in lengths) and self.is_empty(values):
            lengths = tuple(max(n, 0) for n in lengths)
        else:
            lengths = extent(shape.label, lengths)
        return BufferPlan(buffer.name, buffer.role, lengths, dtype, buffer.zeroed)

    def dtype_of(self, buffer: Buffer, values: Mapping[str, Any]) -> np.dtype[Any]:
        of_dtype = self.buffer_dtypes.get(buffer.name)
        stated = of_dtype(values) if of_dtype else buffer.dtype
        return checked_dtype(values["dtype"] if stated is None else stated)

    def render(self, config: Config, context: Mapping[str, Any]) -> str:
        """The config's OpenCL C. `context` has the dimensions, `dtype` and `device`."""
        if self.rewriter:
            text = self.rewriter.render(config, context)
        else:
            text = self.source.render({name: config[name] for name in self.params}, context)
        return text + (copy_kernels() if any(rule.swaps for rule in self.repeat_rules) else "")

    def options_of(self, config: Config) -> tuple[str, ...]:
        """The compiler options with which the config's source is built."""
        parameters = self.source.option_parameters(self.params)
        options: list[str] = []
        for position, word in enumerate(self.source.options):
            if position in parameters:
                options += option_words(word, config[word])
            else:
                options.append(word)
        return (*options, *(self.rewriter.options(config) if self.rewriter else ()))

    def alignment_of(self, source: str, options: Sequence[str]) -> int:
        """`source` and `options` are those of one config, from `render` and `options_of`."""
        return self.alignment or assumed_alignment(" ".join([source, *options]))


def _check_rank(name: str, axes: Sequence[str | int], array: Array) -> None:
    if len(axes) != array.ndim:
        has_channels = array.ndim == len(axes) + 1 == 3 and array.shape[-1] <= 4
        remedy = (
            f"Pass one channel at a time, as {name}[..., 0]." if has_channels else "Reshape it."
        )
        raise RequestError(
            f"{name} has the shape {array.shape}, and must have ({', '.join(map(str, axes))}): "
            f"{len(axes)} {'axis' if len(axes) == 1 else 'axes'}. {remedy}"
        )


def checked_dtype(given: Any) -> np.dtype[Any]:
    try:
        return native(np.dtype(given))
    except (TypeError, ValueError, SyntaxError):
        raise RequestError(f"{given!r} is not a dtype. Use one such as float32.") from None
