"""The parameters, constraints and launches that rewrites add to a space, and its sources."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pycparser import c_ast

from tuner.clc.reading import ANY_DEVICE, option_macros
from tuner.clc.tree import deep_trees, find, line_number, size_of, walk
from tuner.errors import RequestError
from tuner.expr.expression import Expression
from tuner.expr.formula import is_deferred
from tuner.hardware.device import Device
from tuner.measure.driver_queries import compiler_macros, tested_macros
from tuner.rewriting.kernel import Kernel, ObstacleError
from tuner.rewriting.launches import LONGEST_AXIS, VariantLaunches, lengths_of, whole_grid
from tuner.rewriting.obstacles import use_of_the_group
from tuner.rewriting.openings import openings
from tuner.rewriting.rewrites import (
    FAST_MATH,
    OFF,
    REWRITES,
    Rewrites,
    allowed_rewrites,
    constraints_of,
    values_of,
)
from tuner.rewriting.source_file import Buffers, SourceFile, Variant, read_source_file
from tuner.rewriting.variant import OriginalLaunch, variant
from tuner.rewriting.vector_values import Lanes, with_trusted_functions
from tuner.space.declarations import Choices, Image
from tuner.space.geometry import LaunchRule
from tuner.space.source import assumed_alignment, locate, render_own_template
from tuner.space.space import BaseSpace
from tuner.text import Detail
from tuner.trial import Config, Value


@dataclass
class _Launched:
    """A kernel that gets rewrites."""

    rule: LaunchRule
    buffers: Buffers
    rank: int
    keeps_groups: bool
    # For each field of `Rewrites` that the kernel has, the name of its parameter in the space.
    names: dict[str, str]

    def rewrites(self, config: Mapping[str, Any]) -> Rewrites:
        return Rewrites(**{field: config[name] for field, name in self.names.items()})

    def config(self, rewrites: Rewrites) -> Config:
        return {name: getattr(rewrites, field) for field, name in self.names.items()}


class Rewriter:
    """`space` is as its user declared it. The space then adopts `params`, `launches` and more."""

    # If set, no vector goes to a function that may round it differently from a single number.
    keeps_bits = False

    @deep_trees()
    def __init__(self, space: BaseSpace, rewrite: bool | Sequence[str]) -> None:
        self._source, self._users_params = space.source, [*space.params]
        self._options_of = space.options_of
        self._kernel_names = tuple(rule.kernel for rule in space.launches)
        # The values that are the same in each call of a config.
        self._fixed = {*space.params, *(space.dims if space.has_fixed_size else ())}
        self._launched: list[_Launched] = []
        self._taken = {*space.params, *space.dims, *space.optional_dims, *space.scalars}
        self._taken |= {*space.constants, *(buffer.name for buffer in space.buffers)}
        self.params: Choices = {}
        self.constraints: list[Expression] = []
        self.launches: list[LaunchRule] = []
        self.notes: list[str] = []

        allowed = allowed_rewrites(rewrite)
        values = {**space.defaults, **space.size().context}
        for rule in space.launches:
            try:
                self.launches += self._add(rule, space, values, allowed)
            except ObstacleError as obstacle:
                cause = _cause_of(obstacle, self._users_source(values)).rstrip(".")
                self.notes.append(f"{rule.kernel} was not rewritten: {cause}.")
                self.launches.append(rule)
        # An option holds for all kernels at once.
        self._fast_math = ""
        if FAST_MATH in allowed:
            self._fast_math = self._add_parameter(FAST_MATH, (False, True))

    def _add_parameter(self, name: str, values: tuple[Value, ...]) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self.params[name] = values
        return name

    def _add(
        self, rule: LaunchRule, space: BaseSpace, values: Mapping[str, Any], allowed: list[str]
    ) -> list[LaunchRule]:
        """Adds one kernel's parameters and constraints, and returns its new launches."""
        if self._kernel_names.count(rule.kernel) > 1:
            raise ObstacleError("it is in more than one launch")
        if "device" in (*rule.global_size.needs, *rule.local_size.needs):
            raise ObstacleError("its grid depends on the device")
        try:
            grid = whole_grid(rule.global_size(values), rule.local_size(values))
            buffers = _buffers_of(rule, space, values)
        except (RequestError, ValueError, TypeError, ZeroDivisionError):
            raise ObstacleError("its launch cannot be computed for the first parameters") from None
        if not 1 <= len(grid) <= 3:
            raise ObstacleError("its grid has over three axes")
        source = self._users_source(values)
        kernel = self._file(source, values, None).kernel(rule.kernel, buffers)
        launched = _Launched(rule, buffers, len(grid), use_of_the_group(kernel) is not None, {})
        launch = self._launch(launched, values)

        group = rule.local_size(values)
        offer = _Offer(kernel, launch, allowed, has_group=group is not None)
        if notes := offer.notes(source):
            self.notes.append(Detail(f"Rewrites left out of {rule.kernel}: {'. '.join(notes)}."))
        prefix = f"{rule.kernel}_" if len(self._kernel_names) > 1 else ""
        for field, listed in offer.params.items():
            launched.names[field] = self._add_parameter(prefix + field, listed)
        self._launched.append(launched)

        nodes = sum(map(size_of, kernel.types.with_callees(kernel.function)))
        size = None if group is None else prod(lengths_of(group))
        # Merging within its own groups adds no work to a group.
        size = 1 if launched.keeps_groups else size
        self.constraints += constraints_of(launched.names, nodes, offer.needs_private_sum(), size)
        launches = VariantLaunches(rule, launched.rank, launched.names, launched.keeps_groups)
        has_one_grid = launch.grid is not None and not self._users_params
        self.constraints += launches.constraints(has_one_grid and max(grid) <= LONGEST_AXIS)
        return launches.rules(passes_grid=launch.grid is None and not launched.keeps_groups)

    @property
    def params_by_kernel(self) -> dict[str, list[str]]:
        return {each.rule.kernel: [*each.names.values()] for each in self._launched}

    # One config

    def rewrites(self, config: Config) -> list[Rewrites]:
        """Those of each kernel that can be rewritten."""
        return [each.rewrites(config) for each in self._launched]

    def options(self, config: Config) -> tuple[str, ...]:
        return ("-cl-fast-relaxed-math",) if config.get(self._fast_math) else ()

    def _users_source(self, values: Mapping[str, Any]) -> str:
        return self._source.render({name: values[name] for name in self._users_params}, values)

    def _file(self, source: str, config: Mapping[str, Any], device: Device | None) -> SourceFile:
        macros = compiler_macros(device, source) if device else ANY_DEVICE
        return read_source_file(source, self._options_of({**config}), macros, self._kernel_names)

    def _launch(self, launched: _Launched, values: Mapping[str, Any]) -> OriginalLaunch:
        rule = launched.rule

        def is_fixed(expression: Expression) -> bool:
            return self._fixed.issuperset(expression.needs) and not is_deferred(expression)

        group = grid = None
        if is_fixed(rule.local_size):
            group = rule.local_size(values)
            if is_fixed(rule.global_size):
                grid = tuple(map(int, whole_grid(rule.global_size(values), group)))
        if group is not None:
            group = tuple(map(int, lengths_of(group)))
        constants = {}
        for at, argument in enumerate(rule.args):
            if isinstance(argument, Expression) and is_fixed(argument):
                value = argument(values)
                if isinstance(value, np.integer):
                    constants[at] = int(value)
        return OriginalLaunch(launched.rank, grid, group, launched.keeps_groups, constants)

    @deep_trees()
    def render(self, config: Config, context: Mapping[str, Any]) -> str:
        """Returns the config's source. With no rewrite on, that is the user's text."""
        values = {**config, **context}
        source = self._users_source(values)
        changed = [each for each in self._launched if each.rewrites(config) != Rewrites()]
        if not changed:
            return source
        # For a header that serves many devices, the device is a stand-in with only a few facts.
        device = context["device"] if isinstance(context["device"], Device) else None
        try:
            file, variants, aliases = self._file(source, config, device), {}, {}
            for each in changed:
                kernel = file.kernel(each.rule.kernel, each.buffers)
                launch, rewrites = self._launch(each, values), each.rewrites(config)
                variants[each.rule.kernel] = self._variant(kernel, launch, rewrites, device)
                aliases[each.rule.kernel] = _written_aliases(kernel)
        except ObstacleError as obstacle:
            # With these parameters or device macros, the kernel no longer meets a condition.
            cause = "".join(x for x in _cause_of(obstacle, source) if x.isalnum() or x in " ,.()_")
            return f'#error "This config cannot be rewritten: {cause}"\n'
        options = self._options_of(config)
        return render_own_template(
            "rewriting/variant.mako",
            variants=variants,
            aliases=aliases,
            alignment=assumed_alignment(" ".join([source, *options])),
            expanded_macros=[name.partition("(")[0] for name in option_macros(options)],
            unknown_macros=[] if device and device.is_here else tested_macros(source),
            code=file.text(variants),
        )

    def _variant(
        self, kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites, device: Device | None
    ) -> Variant:
        count = rewrites.vector * rewrites.vector_loop
        make = partial(variant, kernel, launch, rewrites)
        try:
            function, helpers = with_trusted_functions(device, count, make, self.keeps_bits)
        except ObstacleError:
            # These two may not apply beside other rewrites, or in a group of some shape. The launch
            # is the same without them.
            if not (rewrites.local_tile or rewrites.clamp_edges):
                raise
            plainer = replace(rewrites, local_tile=0, clamp_edges=False)
            return self._variant(kernel, launch, plainer, device)
        return Variant(function, helpers, rewrites, launch)

    # Guiding a search

    @deep_trees()
    def openings(self, baseline: Config, context: Mapping[str, Any]) -> Iterator[Config]:
        """Configs to try first. With several kernels, each config changes all of them."""
        values, device = {**baseline, **context}, context["device"]
        per_kernel = []
        for each in self._launched:
            try:
                file = self._file(self._users_source(values), baseline, device)
                kernel = file.kernel(each.rule.kernel, each.buffers)
            except ObstacleError:
                return
            group = each.rule.local_size(values)
            grid = whole_grid(each.rule.global_size(values), group)
            kept_group = lengths_of(group) if each.keeps_groups and group is not None else None
            if found := openings(kernel, each.names, grid, kept_group, device):
                per_kernel.append([*map(each.config, found)])
        for at in range(max(map(len, per_kernel), default=0)):
            config = dict(baseline)
            for configs in per_kernel:
                # A shorter list repeats.
                config.update(configs[at % len(configs)])
            yield config

    def without_each(self, config: Config) -> Iterator[tuple[str, Config]]:
        """Each rewrite that a config has, with the config that lacks only that one."""
        for launched in self._launched:
            rewrites = launched.rewrites(config)
            prefix = f"{launched.rule.kernel} " if len(self._kernel_names) > 1 else ""
            for rewrite in filter(rewrites.uses, REWRITES):
                yield prefix + rewrite, {**config, **launched.config(rewrites.without(rewrite))}
        if config.get(self._fast_math):
            yield FAST_MATH, {**config, self._fast_math: False}


def _written_aliases(kernel: Kernel) -> list[tuple[str, str]]:
    """The pairs of arguments for which the launch may give one buffer that the kernel writes."""
    pairs = combinations(kernel.buffers.items(), 2)
    return [(a, b) for (a, own), (b, other) in pairs if own & other & kernel.all_written]


def _buffers_of(rule: LaunchRule, space: BaseSpace, values: Mapping[str, Any]) -> Buffers:
    """The buffers that each argument may be. One that an expression picks may be any."""
    every = frozenset(buffer.name for buffer in space.buffers)
    found = []
    for each in rule.args:
        if isinstance(each, str):
            found.append(frozenset([each]))
        elif each in rule.local_bytes:
            found.append(frozenset())
        elif each.needs:
            found.append(every)
        else:
            value = each(values)
            name = value.name if isinstance(value, Image) else value
            found.append(frozenset([name] if isinstance(name, str) else []))
    return tuple(found)


# Which rewrites a kernel can have, and why it cannot have the others


class _Sample(NamedTuple):
    """A config with a rewrite. If it can be made, so can those with the rewrite's other values."""

    rewrite: str
    config: Rewrites
    needs_a_loop: bool = False
    # The rewrite's parameters that it stands for, if not all.
    fields: tuple[str, ...] = ()


_A_GROUP = Rewrites(local_x=4, local_y=4, local_z=2)
_SAMPLES = [
    # It comes first, because the other rewrites of loops may apply only after it.
    _Sample("private_sum", Rewrites(private_sum=True), needs_a_loop=True),
    _Sample("local_size", _A_GROUP),
    _Sample("merge", Rewrites(merge_x=2), fields=("merge_x", "strided_x")),
    _Sample("merge", Rewrites(merge_y=2), fields=("merge_y", "strided_y")),
    _Sample("merge", Rewrites(merge_z=2), fields=("merge_z", "strided_z")),
    _Sample("vector", Rewrites(vector=2)),
    _Sample("vector_loop", Rewrites(vector_loop=2), needs_a_loop=True),
    _Sample("swap_axes", Rewrites(swap_axes="xy")),
    _Sample("split_sum", replace(_A_GROUP, split_sum=4), needs_a_loop=True),
    _Sample("local_memory", replace(_A_GROUP, local_tile=8), needs_a_loop=True),
    _Sample("clamp_edges", Rewrites(merge_x=2, clamp_edges=True), needs_a_loop=True),
    _Sample("restrict", Rewrites(restrict=True)),
    _Sample("constant_sizes", Rewrites(constant_sizes=True)),
    _Sample("unroll", Rewrites(unroll=2), needs_a_loop=True),
]


def _cause_of(obstacle: ObstacleError, source: str) -> str:
    """With the user's own file and line, if the obstacle has one."""
    if obstacle.node is None or not any(each.coord for each in walk(obstacle.node)):
        return str(obstacle)
    found = locate(source, line_number(obstacle.node))
    return f"{obstacle} ({found[0]})" if found else str(obstacle)


class _Offer:
    """The parameters that one kernel gets. `allowed` has the rewrites that the user allows."""

    def __init__(
        self, kernel: Kernel, launch: OriginalLaunch, allowed: Collection[str], has_group: bool
    ) -> None:
        self._kernel, self._has_group = kernel, has_group
        # With no lengths known, each edge counts. So a sample stands for all sizes.
        self._launch = replace(launch, grid=None, group=None)
        self.params: dict[str, tuple[Value, ...]] = {}
        # By each rewrite that was left out, or that axis of `merge`.
        self._obstacles: dict[str, ObstacleError] = {}
        for sample in _SAMPLES:
            fields = sample.fields or REWRITES[sample.rewrite]
            values = {field: values_of(field, launch.rank) for field in fields}
            values = {field: listed for field, listed in values.items() if len(listed) > 1}
            if sample.rewrite in allowed and values:
                try:
                    self._try(sample, after_private_sum="private_sum" in self.params)
                    self.params |= values
                except ObstacleError as obstacle:
                    self._obstacles[fields[0] if sample.fields else sample.rewrite] = obstacle
        # On a CPU, the arrays of a large group that the driver chooses could overflow the stack.
        functions = kernel.types.with_callees(kernel.function)
        if not has_group or any(find(each.body, c_ast.ArrayDecl) for each in functions):
            self.params.pop("local_by_driver", None)
        self.params = {field: self.params[field] for field in OFF if field in self.params}

    def _try(self, sample: _Sample, after_private_sum: bool) -> None:
        config = replace(sample.config, private_sum=True) if after_private_sum else sample.config
        if sample.needs_a_loop and not self._kernel.loops:
            raise ObstacleError("it has no loop")
        if self._launch.keeps_groups and not self._has_group and config.changes_the_grid:
            raise ObstacleError("it uses its work-group, whose size the launch does not give")
        variant(self._kernel, self._launch, config, Lanes(2, trusted=()))
        if sample.rewrite in ("split_sum", "local_memory") and "local_x" not in self.params:
            raise ObstacleError("they need the rewrite local_size")

    def needs_private_sum(self) -> list[str]:
        """The parameters whose conditions hold only after `private_sum`."""
        if "private_sum" not in self.params:
            return []
        found = []
        for sample in _SAMPLES:
            field = REWRITES[sample.rewrite][0]
            if sample.needs_a_loop and field in self.params:
                try:
                    self._try(sample, after_private_sum=False)
                except ObstacleError:
                    found.append(field)
        return found

    def notes(self, source: str) -> list[str]:
        by_cause = defaultdict(list)
        for name, obstacle in self._obstacles.items():
            by_cause[_cause_of(obstacle, source)].append(name)
        return [f"{', '.join(names)}: {cause}" for cause, names in by_cause.items()]
