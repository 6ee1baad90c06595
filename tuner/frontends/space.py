"""`Space`: checks a user's declarations, and resolves the names in them."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from numpy.typing import DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Scope
from tuner.space import declarations
from tuner.space.argument_types import SOURCE, TEXT, ArgumentType, checked, instance, list_of
from tuner.space.declarations import (
    REPEAT,
    Buffer,
    ExpressionLike,
    Launch,
    Split,
    declared_constants,
)
from tuner.space.geometry import LaunchRule, SplitRule
from tuner.space.plan import GROUP_ITERATION, Array, Role, digest
from tuner.space.reference import Answer
from tuner.space.repeats import GroupRule
from tuner.space.scalars import Scalar, declared_scalars
from tuner.space.size import Named, parse_dims
from tuner.space.source import Source, TemplateSource, option_words
from tuner.space.space import FIXED_SIZE, BaseSpace, Tolerance, checked_dtype
from tuner.trial import Value

Number = float | ExpressionLike
ARGUMENT_TYPES = {
    "template": SOURCE,
    "scalars": list_of("a list of tuner.Scalar", instance("", Scalar)),
    "reference": ArgumentType(
        "a function or a space", lambda x: callable(x) or isinstance(x, BaseSpace)
    ),
}


def dims_of(buffer: str, shape: Sequence[int]) -> dict[str, int]:
    """A dimension for each axis of a buffer whose shape is fixed."""
    return {f"{buffer}_dim{axis}": length for axis, length in enumerate(shape)}


def fixed_size(dims: Mapping[str, int]) -> dict[str, ExpressionLike]:
    """The `size_limits` of a space that has only its default size."""
    return {FIXED_SIZE: lambda **size: all(size[name] == n for name, n in dims.items())}


class Space(BaseSpace):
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
        repeat: How often all launches run in turn: a number, a `Scalar`, or an expression.
        swap: The buffer that they read and the one that they write, which then trade places.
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

    @checked(
        **ARGUMENT_TYPES,
        buffers=list_of("a list of tuner.Buffer", instance("", Buffer)),
        launches=list_of("a list of tuner.Launch", instance("", Launch)),
        repeat=REPEAT,
        swap=list_of('two names as in ("u", "v"), or a list of pairs', TEXT | list_of("", TEXT)),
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
        repeat: int | Scalar | ExpressionLike | None = None,
        swap: Sequence[str] | Sequence[Sequence[str]] = (),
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
        if not (name and name.isprintable()):
            raise RequestError(f"The name cannot be {name!r}. Give one line of text.")
        self.name, self.description = name, description
        self.any_size, self.any_shape, self.arrange = any_size, any_shape, arrange
        self.reference, self.verify, self.fill = reference, verify, fill
        self.rtol, self.atol, self.mismatches = rtol, atol, float(mismatches)
        self.alignment, self.buffers = alignment, tuple(buffers)
        self.notes = []

        self._declare_sizes(dims, optional_dims or {}, dtypes)
        self._declare_parameters(params or {}, baseline or {})
        self._declare_source(source, template, include_dirs, options)
        self.constants = declared_constants(constants or {}, [*self.params, *self._dimensions])
        self._declare_scalars(scalars, launches, repeat)
        self._declare_conditions(constraints, size_limits or {}, default_config)
        self._declare_work(flops, traffic)
        self._check_buffers()
        self._check_criterion()
        self._declare_shapes()
        self._declare_split(split)
        self._declare_group(repeat, swap, launches)
        self._declare_launches(launches, split)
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

    @property
    def _dimensions(self) -> list[str]:
        return [*self.dims, *self.optional_dims]

    @property
    def _config_scope(self) -> Scope:
        """The names for an expression that may depend on the config and the device."""
        names = (*self.params, *self.size_scope.names, "device")
        return Scope(names, self.constants, [*self.scalars])

    def _declare_sizes(
        self,
        dims: Mapping[str, int],
        optional_dims: Mapping[str, int | Sequence[str]],
        dtypes: Sequence[DTypeLike],
    ) -> None:
        for name in dims:
            declarations.check_name(name, ())
        self.dims = parse_dims(dims, list(dims))
        self.optional_dims = {}
        for name, given in optional_dims.items():
            declarations.check_name(name, dims)
            self.optional_dims[name] = (
                Named.first_of(given) if isinstance(given, Sequence) else int(given)
            )
        self.dtypes = tuple(checked_dtype(dtype).name for dtype in dtypes)
        if any(name.startswith("void") for name in self.dtypes):
            raise RequestError(
                "dtypes takes plain numbers. Give a struct as the dtype of its buffer."
            )
        if not self.dtypes:
            raise RequestError("dtypes is empty. Give at least one, such as float32.")

    def _declare_parameters(
        self, params: Mapping[str, Iterable[Any]], baseline: Mapping[str, Value]
    ) -> None:
        self.params = declarations.declared_choices(params, self._dimensions)
        wanted = {name: [value] for name, value in baseline.items()}
        narrowed = declarations.narrow_choices(self.params, wanted)
        self.baseline = {name: values[0] for name, values in narrowed.items()}

    def _declare_source(
        self,
        source: str | Path | None,
        template: str | Path | None,
        include_dirs: Sequence[str | Path],
        options: str | Sequence[str],
    ) -> None:
        if source is not None and template is None:
            self.source = Source(source, include_dirs, options)
        elif template is not None and source is None:
            self.source = self._template_source(template, include_dirs, options)
        else:
            raise RequestError("Give either source= (OpenCL C) or template= (Mako).")
        self.source.check_names([*self.params, *self._dimensions])
        for name in self.source.option_parameters(self.params).values():
            for value in self.params[name]:
                option_words(name, value)

    def _template_source(
        self, template: str | Path, include_dirs: Sequence[str | Path], options: str | Sequence[str]
    ) -> Source:
        return TemplateSource(template, include_dirs, options)

    def _declare_scalars(
        self, listed: Sequence[Scalar], launches: Sequence[Launch], repeat: object
    ) -> None:
        uses = (each for launch in launches for each in (*launch.args, launch.repeat))
        self.scalars = declared_scalars([*listed, *uses, repeat])
        self.scalar_defaults = {name: scalar.value for name, scalar in self.scalars.items()}
        buffers = [buffer.name for buffer in self.buffers]
        for name in self.scalars:
            declarations.check_name(
                name, [*self.params, *self._dimensions, *self.constants, *buffers]
            )

    def _declare_conditions(
        self,
        constraints: Sequence[ExpressionLike],
        size_limits: Mapping[str, ExpressionLike],
        default_config: Callable[..., Mapping[str, Value]] | None,
    ) -> None:
        self.constraints = [
            self._config_scope.expression(f"constraint {number}", constraint)
            for number, constraint in enumerate(constraints, 1)
        ]
        self.size_limits = [
            self.size_scope.expression(message, limit) for message, limit in size_limits.items()
        ]
        if default_config:
            scope = Scope((*self.size_scope.names, "device"), self.constants)
            self.default_config = scope.expression("default_config", default_config)

    def _declare_work(self, flops: Number | None, traffic: Number | None) -> None:
        """These describe the timed runs, in which each scalar has its default."""
        numbers = {n: x.item() for n, x in self.scalar_defaults.items() if x.dtype.kind in "biuf"}
        scope = Scope(self.size_scope.names, {**self.constants, **numbers})
        self.flops = scope.expression("flops", flops)
        self.traffic = scope.expression("traffic", traffic)

    def _check_buffers(self) -> None:
        for position, buffer in enumerate(self.buffers):
            earlier = [other.name for other in self.buffers[:position]]
            declarations.check_name(buffer.name, [*self._dimensions, *earlier])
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
        if (
            isinstance(self.reference, BaseSpace)
            and self.reference.has_fixed_size
            and self.any_size
        ):
            raise RequestError(
                f"{self.name} takes any size, and its reference {self.reference.name} only one. "
                "Name the reference's dimensions too."
            )

    def _declare_shapes(self) -> None:
        self.shapes, self.extended_shapes, self.buffer_dtypes = {}, {}, {}
        for buffer in self.buffers:
            name = buffer.name
            scope = self._config_scope if buffer.role == "scratch" else self.size_scope
            self.shapes[name] = scope.expression(f"The shape of {name}", buffer.shape)
            if buffer.extended_shape is not None:
                label = f"The extended shape of {name}"
                self.extended_shapes[name] = self.size_scope.expression(
                    label, buffer.extended_shape
                )
            if inspect.isfunction(buffer.dtype):
                scope = Scope([*self.optional_dims, "dtype"])
                self.buffer_dtypes[name] = scope.expression(f"the dtype of {name}", buffer.dtype)

    def _declare_split(self, split: Split | None) -> None:
        if (split or self.any_shape) and not self.any_size:
            raise RequestError(
                "split and any_shape run a config at other sizes. Add any_size=True."
            )
        axes = tuple(self.dims)
        if self.any_shape and (len(axes) != 2 or any(b.shape != axes for b in self.inputs)):
            raise RequestError(
                "any_shape needs two dimensions, and every input must have those as its shape."
            )
        if split:
            self.split = SplitRule(
                split, self.buffers, self.dims, self.optional_dims, self.size_scope
            )

    def _declare_group(self, repeat: Any, swap: Any, launches: Sequence[Launch]) -> None:
        if repeat is None and not swap:
            return
        buffers, scope = {buffer.name: buffer for buffer in self.buffers}, self._config_scope
        if GROUP_ITERATION in (*scope.names, *self.constants, *self.scalars, *buffers):
            raise RequestError(f"With repeat, the name {GROUP_ITERATION} is taken. Choose another.")
        self.group = GroupRule(repeat, swap, launches, buffers, scope, self.scalar_defaults)

    def _declare_launches(self, launches: Sequence[Launch], split: Split | None) -> None:
        if not launches:
            raise RequestError(f"The space {self.name} has no launch. Give at least one.")
        buffers = {buffer.name: buffer for buffer in self.buffers}
        scope, scalars = self._config_scope, self.formula_defaults
        self.launches = [
            LaunchRule(launch, buffers, self._dimensions, scope, scalars, bool(self.group))
            for launch in launches
        ]
        if split and split.halo and any(rule.repeats_by_scalar for rule in self.repeat_rules):
            raise RequestError(
                "A split's halo cannot grow with a scalar that repeats a launch. "
                "Leave out the split, or repeat by a dimension."
            )

    def _add_rewrites(self, rewrite: bool | Sequence[str]) -> None:
        # Imported here, because it loads the reader of OpenCL C.
        from tuner.rewriting.rewriter import Rewriter

        rewriter = Rewriter(self, rewrite)
        self.notes += rewriter.notes
        if rewriter.params:
            self.rewriter, self.launches = rewriter, rewriter.launches
            self.params = {**self.params, **rewriter.params}
            self.constraints += rewriter.constraints

    def use_test_data(self, arrays: Mapping[str, Array]) -> None:
        """Takes the user's arrays, which must have the shapes of its default size."""
        size = self.size()
        for buffer in (buffer for buffer in self.buffers if buffer.name in arrays):
            self.check_shape(buffer, arrays[buffer.name], size)
        self.examples = {b.name: arrays[b.name] for b in self.inputs if b.name in arrays}
        if not isinstance(self.reference, Answer):
            return
        if missing := [buffer.name for buffer in self.inputs if buffer.name not in arrays]:
            raise RequestError(
                f"Expected outputs hold only for known inputs. Give data for {missing[0]}."
            )
        if varied := [name for name, scalar in self.scalars.items() if scalar.test_values]:
            raise RequestError(
                f"Expected outputs hold only for the default of {varied[0]}. "
                "Leave out its test_values, or give a reference that computes."
            )
        outputs = [buffer.name for buffer in self.outputs]
        answers = self.reference.outputs
        if len(answers) != len(outputs) or all(answer is None for answer in answers):
            raise RequestError(
                f"The reference must hold the expected {', '.join(outputs)}, in that order. "
                "Give None for an output that is not to be compared."
            )
        unchecked = [name for name, answer in zip(outputs, answers, strict=True) if answer is None]
        if unchecked:
            self.notes.append(f"Not compared, for lack of expected values: {', '.join(unchecked)}.")
