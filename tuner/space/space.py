"""One tunable operation."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, get_args

import numpy as np
from numpy.typing import DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.space import declarations
from tuner.space.argument_types import SOURCE, ArgumentType, checked, instance, list_of
from tuner.space.axes import solve_axes
from tuner.space.conversion import advice
from tuner.space.declarations import Buffer, ExpressionLike, Launch, Split, declared_constants
from tuner.space.expression import Scope
from tuner.space.fields import native
from tuner.space.geometry import LaunchRule, SplitRule, extent, whole_numbers
from tuner.space.plan import Array, Arrays, BufferPlan, Role, digest
from tuner.space.scalars import Scalar, declared_scalars
from tuner.space.size import Named, Size, SizeLike, parse_dims
from tuner.space.source import Source, TemplateSource, assumed_alignment, option_words
from tuner.space.swap import copy_kernels
from tuner.trial import Config, Value

Number = float | ExpressionLike
# One number for all outputs, or one for each output by name.
Tolerance = float | Mapping[str, float]
# The inputs on which a kernel is defined: all, those like random test data, or nobody knows.
ValidValues = Literal["any", "usual", "unknown"]
ARGUMENT_TYPES = {
    "template": SOURCE,
    "scalars": list_of("a list of tuner.Scalar", instance("", Scalar)),
    "reference": ArgumentType(
        "a function or a space", lambda x: callable(x) or isinstance(x, Space)
    ),
}
_FIXED_SIZE = "its arrays fixed its size. Name its dimensions, or define and tune it again"


def dims_of(buffer: str, shape: Sequence[int]) -> dict[str, int]:
    """A dimension for each axis of a buffer whose shape is fixed."""
    return {f"{buffer}_dim{axis}": length for axis, length in enumerate(shape)}


def fixed_size(dims: Mapping[str, int]) -> dict[str, ExpressionLike]:
    """The `size_limits` of a space that has only its default size."""
    return {_FIXED_SIZE: lambda **size: all(size[name] == n for name, n in dims.items())}


class StartingPoint(NamedTuple):
    space: "Space"
    size: Size
    # Turns a config of that space into one of the space that starts from it.
    translated: Callable[[Config], Config]


class Rewriting(Protocol):
    """What a space asks of `tuner.rewriting`."""

    # The first value of each turns it off.
    params: declarations.Choices

    def render(self, config: Config, context: Mapping[str, Any]) -> str: ...

    def options(self, config: Config) -> tuple[str, ...]: ...

    def openings(self, baseline: Config, context: Mapping[str, Any]) -> Iterable[Config]: ...

    def without_each(self, config: Config) -> Iterable[tuple[str, Config]]: ...


class Space:
    """One tunable operation: its source, parameters, buffers, launches and reference.

    An expression is a string such as `"n // VEC"`, or a callable such as `lambda n, VEC: n // VEC`.

    Args:
        name: The name under which results are stored.
        source: OpenCL C, as text or a `Path`. Parameters reach it as macros.
        template: A Mako template, as text or a `Path`, in place of `source`.
        params: The values to try for each parameter, such as `{"WG": [32, 64]}`.
        rewrite: `True`, `False` or a list of rewrites to search. Default: `True` without `params`.
        dims: Each dimension of the problem, with its default length.
        optional_dims: Dimensions that a size may leave out: each one's default, or its choices.
        buffers: The arrays that the kernels use, as a list of `Buffer`.
        launches: The kernel launches of one call, as a list of `Launch`.
        scalars: Each `Scalar` that launches use only by its name, or in an expression.
        dtypes: The element types that the space takes. The first is the default.
        constraints: Expressions that must be true for a config to be tried.
        constants: More names for expressions, such as `{"n": 1000}`.
        size_limits: Expressions that must be true for a size, each under its error message.
        baseline: Values for the first trial. The default is each parameter's first value.
        default_config: A function of the size and `device` that gives a config for untuned devices.
        fill: Makes related inputs together, as `fill(rng, n)`. It returns a dict, or all in order.
        reference: A function of the inputs, or another kernel's `Space`. Default: the first config.
        verify: Your own test, as `verify(got, expected)`. It returns True if `got` is right.
        rtol: The allowed relative error: a number, or a dict by output. By default it is measured.
        atol: The allowed absolute error: a number, a dict by output, or a function of the inputs.
        mismatches: The share of an output's values that may be out of those bounds.
        flops: The floating-point operations in one call, for the GFLOP/s in summaries.
        traffic: The bytes that one call moves. Default: each input and output, per repetition.
        options: Compiler options, as a string or a list. A parameter's name stands for its value.
        include_dirs: Folders to search for `#include` files, after the source's own.
        alignment: The bytes to which buffers must be aligned. By default, the widest vector type.
        any_size: Promises that a config that is right at one size is right at every size.
        any_shape: Lets a call take inputs of any shape, such as (3, 5, 7), for element-wise work.
        arrange: A function that finds the size from the layouts and keywords of a call.
        split: A `Split`, which lets transfers and kernels overlap.
        description: One line for `cltune spaces`.

    Example:
        space = tuner.Space(
            "ones",
            source="kernel void ones(global float *y, int n)"
                   "{ int i = get_global_id(0); if (i < n) y[i] = 1; }",
            params={"WG": [16, 64]},
            dims={"n": 1000},
            buffers=[tuner.Buffer("y", "out", ["n"])],
            launches=[tuner.Launch("ones", args=["y", "n"], global_size="n", local_size="WG")],
        )
    """

    valid_values: ValidValues = "usual"
    is_a_line = False
    rewriter: Rewriting | None = None

    @checked(
        **ARGUMENT_TYPES,
        buffers=list_of("a list of tuner.Buffer", instance("", Buffer)),
        launches=list_of("a list of tuner.Launch", instance("", Launch)),
        split=instance("a tuner.Split", Split),
    )
    def __init__(
        self,
        name: str,
        *,
        source: str | Path | None = None,
        template: str | Path | None = None,
        params: Mapping[str, Iterable[Any]] | None = None,
        rewrite: bool | Sequence[str] | None = None,
        dims: Mapping[str, int],
        optional_dims: Mapping[str, int | Sequence[str]] | None = None,
        buffers: Sequence[Buffer],
        launches: Sequence[Launch],
        scalars: Sequence[Scalar] = (),
        dtypes: Sequence[DTypeLike] = ("float32",),
        constraints: Sequence[ExpressionLike] = (),
        constants: Mapping[str, Value] | None = None,
        size_limits: Mapping[str, ExpressionLike] | None = None,
        baseline: Mapping[str, Value] | None = None,
        default_config: Callable[..., Mapping[str, Value]] | None = None,
        fill: Callable[..., Any] | None = None,
        reference: "Callable[..., Any] | Space | None" = None,
        verify: Callable[..., Any] | None = None,
        rtol: Tolerance | None = None,
        atol: Tolerance | Callable[..., Any] | None = None,
        mismatches: float = 0,
        flops: Number | None = None,
        traffic: Number | None = None,
        options: str | Sequence[str] = (),
        include_dirs: Sequence[str | Path] = (),
        alignment: int | None = None,
        any_size: bool = False,
        any_shape: bool = False,
        arrange: Callable[..., Any] | None = None,
        split: Split | None = None,
        description: str = "",
    ) -> None:
        self.name, self.description, self.any_size = name, description, any_size
        self.any_shape, self.arrange = any_shape, arrange
        if not (name and name.isprintable()):
            raise RequestError(f"The name cannot be {name!r}. Give one line of text.")
        self.reference, self.rtol, self.atol, self.alignment = reference, rtol, atol, alignment
        self.fill, self.verify, self.mismatches = fill, verify, float(mismatches)
        for dimension in dims:
            declarations.check_name(dimension, ())
        self.dims = parse_dims(dims, list(dims))
        self.optional_dims = {
            name: Named.first_of(n) if isinstance(n, Sequence) else int(n)
            for name, n in (optional_dims or {}).items()
        }
        for dimension in self.optional_dims:
            declarations.check_name(dimension, dims)
        self._all_dims = [*self.dims, *self.optional_dims]
        self.dtypes = tuple(checked_dtype(dtype).name for dtype in dtypes)
        if any(name.startswith("void") for name in self.dtypes):
            raise RequestError(
                "dtypes takes plain numbers. Give a struct as the dtype of its buffer."
            )
        if not self.dtypes:
            raise RequestError("dtypes is empty. Give at least one, such as float32.")
        self.params = declarations.declared_choices(params or {}, self._all_dims)
        stated = declarations.narrow_choices(
            self.params, {k: [v] for k, v in (baseline or {}).items()}
        )
        self.baseline = {name: values[0] for name, values in stated.items()}
        if source is not None and template is None:
            self.source = Source(source, include_dirs, options)
        elif template is not None and source is None:
            self.source = self._template_source(template, include_dirs, options)
        else:
            raise RequestError("Give either source= (OpenCL C) or template= (Mako).")
        self.source.check_names([*self.params, *self._all_dims])
        self._check_options()

        constants = declared_constants(constants or {}, [*self.params, *self._all_dims])
        self._declare_scalars(scalars, launches, [*constants, *(b.name for b in buffers)])
        self._sized = sized = Scope((*self._all_dims, "dtype"), constants, [*self.scalars])
        every = Scope((*self.params, *sized.names, "device"), constants, [*self.scalars])
        self.constraints = [
            every.expression(f"constraint {number}", constraint)
            for number, constraint in enumerate(constraints, 1)
        ]
        self.size_limits = [sized.expression(*limit) for limit in (size_limits or {}).items()]
        placed = Scope((*sized.names, "device"), constants)
        self.default_config = default_config and placed.expression("default_config", default_config)
        # These describe the timed runs, in which each scalar has its default.
        numbers = {n: x.item() for n, x in self.scalar_defaults.items() if x.dtype.kind in "biuf"}
        timed = Scope(sized.names, {**constants, **numbers})
        self.flops = timed.expression("flops", flops)
        self.traffic = timed.expression("traffic", traffic)
        self.buffers = tuple(buffers)
        self._check_buffers()
        self._check_criterion()
        self._declare_shapes(sized, every)
        if (split or any_shape) and not any_size:
            raise RequestError(
                "split and any_shape run a config at other sizes. Add any_size=True."
            )
        if any_shape and (len(dims) != 2 or any(b.shape != tuple(dims) for b in self.inputs)):
            raise RequestError(
                "any_shape needs two dimensions, and every input must have those as its shape."
            )
        self.split = (
            SplitRule(split, self.buffers, self.dims, self.optional_dims, sized) if split else None
        )
        if not launches:
            raise RequestError(f"The space {name} has no launch. Give at least one.")
        self.launches = [
            LaunchRule(x, {b.name: b for b in buffers}, self._all_dims, every, self.scalar_defaults)
            for x in launches
        ]
        if split and split.halo and any(launch.repeats_by_scalar for launch in self.launches):
            raise RequestError(
                "A split's halo cannot grow with a scalar that repeats a launch. "
                "Leave out the split, or repeat by a dimension."
            )
        # What a search's summary should say about this space.
        self.notes: list[str] = []
        if rewrite and template is not None:
            raise RequestError("rewrite takes plain OpenCL C. Give source= in place of template=.")
        if rewrite or (rewrite is None and template is None and not params):
            self._add_rewrites(rewrite or True)
        self.fingerprint = digest(
            self.source.fingerprint,
            sorted(self.params),
            list(self.dims),
            [launch.kernel for launch in launches],
        )
        # The caller's own test data, where `tuner.define` made this space.
        self.examples: Arrays = {}
        # The built-in name or the file by which a command finds this space.
        self.origin = ""
        # A T1 file's default budget: "time", "trials", or the "share" of all configs to try.
        self.budget: dict[str, float] = {}

    def _add_rewrites(self, rewrite: bool | Sequence[str]) -> None:
        # The rewriter asks devices about their compilers, so its package builds on this one.
        rewriter = importlib.import_module("tuner.rewriting.rewriter").Rewriter(self, rewrite)
        self.notes += rewriter.notes
        if rewriter.params:
            self.rewriter, self.launches = rewriter, rewriter.launches
            self.params = {**self.params, **rewriter.params}
            self.constraints += rewriter.constraints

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

    def _template_source(
        self, template: str | Path, include_dirs: Sequence[str | Path], options: str | Sequence[str]
    ) -> Source:
        return TemplateSource(template, include_dirs, options)

    def _declare_scalars(
        self, listed: Sequence[Scalar], launches: Sequence[Launch], taken: Sequence[str]
    ) -> None:
        uses = (each for launch in launches for each in (*launch.args, launch.repeat))
        self.scalars = declared_scalars([*listed, *uses])
        self.scalar_defaults = {name: scalar.value for name, scalar in self.scalars.items()}
        for name in self.scalars:
            declarations.check_name(name, [*self.params, *self._all_dims, *taken])

    def _declare_shapes(self, sized: Scope, every: Scope) -> None:
        buffers = self.buffers
        self.shapes = {
            b.name: (every if b.role == "scratch" else sized).expression(
                f"The shape of {b.name}", b.shape
            )
            for b in buffers
        }
        self.extended_shapes = {
            b.name: sized.expression(f"The extended shape of {b.name}", b.extended_shape)
            for b in buffers
            if b.extended_shape is not None
        }
        self.buffer_dtypes = {
            b.name: Scope([*self.optional_dims, "dtype"]).expression(
                f"the dtype of {b.name}", b.dtype
            )
            for b in buffers
            if inspect.isfunction(b.dtype)
        }

    def _check_options(self) -> None:
        for name in self.source.option_parameters(self.params).values():
            for value in self.params[name]:
                option_words(name, value)

    def _check_buffers(self) -> None:
        for position, buffer in enumerate(self.buffers):
            earlier = [other.name for other in self.buffers[:position]]
            declarations.check_name(buffer.name, [*self._all_dims, *earlier])
            if buffer.role not in get_args(Role):
                raise RequestError(f"The role of {buffer.name} must be one of {get_args(Role)}.")
            if buffer.zeroed and buffer.role != "scratch":
                raise RequestError(f"{buffer.name} is no scratch buffer, so it cannot be zeroed.")
        if not self.outputs:
            raise RequestError(f"{self.name} has no output to check. Mark one as out or in-out.")

    def _check_criterion(self) -> None:
        outputs = [buffer.name for buffer in self.outputs]
        for keyword, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            for named in tolerance if isinstance(tolerance, Mapping) else ():
                if named.partition(".")[0] not in outputs:
                    hint = suggestion(named, outputs)
                    raise RequestError(f"{keyword} names {named!r}, which is no output. {hint}")
        if self.verify and (self.rtol is not None or self.atol is not None or self.mismatches):
            raise RequestError(
                "verify alone decides what is right. Leave out rtol, atol and mismatches."
            )
        if isinstance(self.reference, Space) and self.reference.has_fixed_size and self.any_size:
            raise RequestError(
                f"{self.name} takes any size, and its reference {self.reference.name} only one. "
                "Name the reference's dimensions too."
            )

    @property
    def constants(self) -> Mapping[str, Value]:
        return self._sized.constants

    @property
    def advice(self) -> str:
        """What to do about a wrong value, if the space's format has no rtol and atol."""
        return ""

    @property
    def has_fixed_size(self) -> bool:
        return any(limit.label == _FIXED_SIZE for limit in self.size_limits)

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
        found = solve_axes(axes, self._sized, known)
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
        return text + (copy_kernels() if any(launch.swaps for launch in self.launches) else "")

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
