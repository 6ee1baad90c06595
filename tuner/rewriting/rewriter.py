"""Gives a space the rewrites of its kernels as parameters, and makes each config's source."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tuner.clc.reading import ANY_DEVICE, option_macros
from tuner.clc.tree import Node, deep_trees
from tuner.errors import RequestError, suggestion
from tuner.hardware.device import Device
from tuner.measure.compiler_macros import compiler_macros, tested_macros
from tuner.rewriting import openings
from tuner.rewriting.kernel import Kernel
from tuner.rewriting.launches import LONGEST_AXIS, VariantLaunches, lengths_of, whole_grid
from tuner.rewriting.obstacles import use_of_the_group
from tuner.rewriting.offers import Offer, cause_of
from tuner.rewriting.program import Buffers, Program, program_of
from tuner.rewriting.rewrites import CONSTRAINTS, FAST_MATH, OFF, REWRITES, Rewrites
from tuner.rewriting.staging import NothingSharedError
from tuner.rewriting.syntax import ObstacleError, size_of
from tuner.rewriting.trusted_functions import with_trusted_functions
from tuner.rewriting.variant import OriginalLaunch, variant
from tuner.space.declarations import Choices, Image
from tuner.space.expression import Expression
from tuner.space.formula import is_deferred
from tuner.space.geometry import LaunchRule
from tuner.space.source import assumed_alignment, render_own_template
from tuner.space.space import Space
from tuner.trial import Config

# The nodes of a kernel, times the work-items that are merged. More takes too long to compile.
_MOST_NODES = 16_000
_MOST_MERGED = 128


def allowed_rewrites(rewrite: bool | Sequence[str]) -> list[str]:
    usual = [name for name in REWRITES if name != "fast_math"]
    if isinstance(rewrite, str):
        rewrite = [rewrite]
    listed = rewrite if isinstance(rewrite, Iterable) else ["all"]
    for name in listed:
        if name not in (*REWRITES, "all"):
            raise RequestError(f"{name!r} is no rewrite. {suggestion(name, [*REWRITES, 'all'])}")
    return [x for x in REWRITES if x in listed or ("all" in listed and x in usual)]


@dataclass
class _Launched:
    """A kernel that gets rewrites."""

    rule: LaunchRule
    buffers: Buffers
    rank: int
    keeps_groups: bool
    # The name in the space of each of its parameters.
    names: dict[str, str]

    def rewrites(self, config: Mapping[str, Any]) -> Rewrites:
        return Rewrites(**{own: config[name] for own, name in self.names.items()})


class Rewriter:
    """It reads the space as it was declared. The space then takes over what it offers."""

    @deep_trees()
    def __init__(self, space: Space, rewrite: bool | Sequence[str]) -> None:
        self._source, self._own_params = space.source, [*space.params]
        self._options_of = space.options_of
        self._kernel_names = tuple(rule.kernel for rule in space.launches)
        # The values that are the same in each call of a config.
        self._fixed = {*space.params, *(space.dims if space.has_fixed_size else ())}
        self._launched: list[_Launched] = []
        self._fast_math = ""
        self.params: Choices = {}
        self.constraints: list[Expression] = []
        self.launches: list[LaunchRule] = []
        self.notes: list[str] = []
        self._taken = {*space.params, *space.dims, *space.optional_dims, *space.scalars}
        self._taken |= {*space.constants, *(buffer.name for buffer in space.buffers)}

        allowed = allowed_rewrites(rewrite)
        values = {**space.defaults, **space.size().context}
        for rule in space.launches:
            try:
                self.launches += self._add(rule, space, values, allowed)
            except ObstacleError as obstacle:
                cause = cause_of(obstacle, self._own_source(values)).rstrip(".")
                self.notes.append(f"{rule.kernel} was not rewritten: {cause}.")
                self.launches.append(rule)
        if "fast_math" in allowed:
            self._fast_math = self._add_parameter("fast_math", (False, True))

    def _add_parameter(self, name: str, values: tuple[Any, ...]) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        self.params[name] = values
        return name

    def _add(
        self, rule: LaunchRule, space: Space, values: Mapping[str, Any], allowed: list[str]
    ) -> list[LaunchRule]:
        if self._kernel_names.count(rule.kernel) > 1:
            raise ObstacleError("it is launched in several ways")
        if "device" in (*rule.global_size.needs, *rule.local_size.needs):
            raise ObstacleError("its grid depends on the device")
        source, buffers = self._own_source(values), _buffers_of(rule, space, values)
        kernel = self._program(source, values, None).kernel(rule.kernel, buffers)
        try:
            grid = whole_grid(rule.global_size(values), rule.local_size(values))
        except (RequestError, ValueError, TypeError):
            raise ObstacleError("its grid cannot be computed for the first parameters") from None
        if not 1 <= len(grid) <= 3:
            raise ObstacleError("its grid has over three axes")
        launched = _Launched(rule, buffers, len(grid), use_of_the_group(kernel) is not None, {})
        launch = self._launch(launched, values)
        own = [name for name in allowed if name != "fast_math"]
        offer = Offer(kernel, launch, own, has_group=rule.local_size(values) is not None)
        if notes := offer.notes(source):
            self.notes.append(f"Rewrites left out of {rule.kernel}: {'. '.join(notes)}.")
        prefix = f"{rule.kernel}_" if len(self._kernel_names) > 1 else ""
        for name, listed in offer.params.items():
            launched.names[name] = self._add_parameter(prefix + name, listed)
        self._launched.append(launched)

        launches = VariantLaunches(rule, launched.rank, launched.names, launched.keeps_groups)
        self.constraints += _constraints(launched, offer, size_of(kernel.function.body))
        is_countable = (
            launch.grid is not None and max(grid) <= LONGEST_AXIS and not self._own_params
        )
        self.constraints += launches.constraints(is_countable)
        return launches.rules(passes_grid=launch.grid is None and not launched.keeps_groups)

    # One config

    def options(self, config: Config) -> tuple[str, ...]:
        return (FAST_MATH,) if config.get(self._fast_math) else ()

    def _own_source(self, values: Mapping[str, Any]) -> str:
        return self._source.render({name: values[name] for name in self._own_params}, values)

    def _program(self, source: str, config: Mapping[str, Any], device: Any) -> Program:
        macros = compiler_macros(device, source) if isinstance(device, Device) else ANY_DEVICE
        return program_of(source, self._options_of({**config}), macros, self._kernel_names)

    def _launch(self, launched: _Launched, values: Mapping[str, Any]) -> OriginalLaunch:
        rule = launched.rule

        def is_fixed(expression: Expression) -> bool:
            return self._fixed.issuperset(expression.needs) and not is_deferred(expression)

        group = grid = None
        if is_fixed(rule.local_size):
            group = rule.local_size(values)
            if is_fixed(rule.global_size):
                grid = tuple(map(int, whole_grid(rule.global_size(values), group)))
        constants = {
            at: int(value)
            for at, each in enumerate(rule.args)
            if isinstance(each, Expression) and is_fixed(each)
            if isinstance(value := each(values), np.integer)
        }
        group = None if group is None else tuple(map(int, lengths_of(group)))
        return OriginalLaunch(launched.rank, grid, group, launched.keeps_groups, constants)

    @deep_trees()
    def render(self, config: Config, context: Mapping[str, Any]) -> str:
        """The user's own text, if the config has no rewrite of a kernel."""
        values, device = {**config, **context}, context["device"]
        source = self._own_source(values)
        chosen = [(x, x.rewrites(config)) for x in self._launched]
        chosen = [(each, rewrites) for each, rewrites in chosen if rewrites != Rewrites()]
        if not chosen:
            return source
        try:
            program = self._program(source, config, device)
            variants = {
                each.rule.kernel: _variant(
                    program.kernel(each.rule.kernel, each.buffers),
                    self._launch(each, values),
                    rewrites,
                    device,
                )
                for each, rewrites in chosen
            }
        except ObstacleError as obstacle:
            # The user's parameters, or the device's macros, have made another kernel of it.
            cause = "".join(x for x in cause_of(obstacle, source) if x.isalnum() or x in " ,.()_")
            return f'#error "This config cannot be rewritten: {cause}"\n'
        is_asked = isinstance(device, Device) and device.is_here
        return render_own_template(
            "rewriting/variant.mako",
            kernels=[(x.rule.kernel, y, self._launch(x, values), x.rule) for x, y in chosen],
            alignment=assumed_alignment(" ".join([source, *self._options_of(config)])),
            expanded_macros=[
                name.partition("(")[0] for name in option_macros(self._options_of(config))
            ],
            unknown_macros=[] if is_asked else tested_macros(source),
            code=program.text(variants),
        )

    # Guiding a search

    @deep_trees()
    def openings(self, baseline: Config, context: Mapping[str, Any]) -> Iterator[Config]:
        """Configs to try first. With several kernels, each config changes all of them."""
        values, device = {**baseline, **context}, context["device"]
        try:
            program = self._program(self._own_source(values), baseline, device)
            own = [self._openings(each, program, values) for each in self._launched]
        except ObstacleError:
            return
        for at in range(max(map(len, own), default=0)):
            yield {
                **baseline,
                **{k: v for each in own if each for k, v in each[at % len(each)].items()},
            }

    def _openings(
        self, launched: _Launched, program: Program, values: Mapping[str, Any]
    ) -> list[Config]:
        rule, names = launched.rule, launched.names
        kernel = program.kernel(rule.kernel, launched.buffers)
        swap = openings.best_swap(kernel, launched.rank) if "swap_axes" in names else "none"
        group = rule.local_size(values)
        grid = whole_grid(rule.global_size(values), group)
        found = []
        for each in openings.openings(kernel, grid, swap, values["device"]):
            if any(
                getattr(each, x) != OFF[x] and x not in names for x in ("split_sum", "local_tile")
            ):
                continue
            # Any other rewrite that the kernel lacks leaves a config that is still worth a try.
            each = Rewrites(
                **{name: value for name, value in asdict(each).items() if name in names}
            )
            if launched.keeps_groups and group is not None:
                each = openings.within(each, lengths_of(group))
            each = each.tidied()
            found.append({name: getattr(each, own) for own, name in names.items()})
        return found

    def without_each(self, config: Config) -> Iterator[tuple[str, Config]]:
        """Each rewrite that a config has, with the config that lacks only that one."""
        for launched in self._launched:
            rewrites, names = launched.rewrites(config), launched.names
            prefix = f"{launched.rule.kernel} " if len(self._kernel_names) > 1 else ""
            for rewrite in filter(rewrites.uses, REWRITES):
                other = replace(
                    rewrites, **{name: OFF[name] for name in REWRITES[rewrite]}
                ).tidied()
                own = {name: getattr(other, each) for each, name in names.items()}
                yield prefix + rewrite, {**config, **own}
        if config.get(self._fast_math):
            yield "fast_math", {**config, self._fast_math: False}


def _variant(
    kernel: Kernel, launch: OriginalLaunch, rewrites: Rewrites, device: Any
) -> tuple[Node, Mapping[str, str]]:
    known = device if isinstance(device, Device) else None
    count = rewrites.vector * rewrites.vector_loop
    try:
        return with_trusted_functions(known, count, partial(variant, kernel, launch, rewrites))
    except NothingSharedError:
        # A group of this shape has no use for local memory. The launch is the same without it.
        return _variant(kernel, launch, replace(rewrites, local_tile=0), device)


def _buffers_of(rule: LaunchRule, space: Space, values: Mapping[str, Any]) -> Buffers:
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


def _constraints(launched: _Launched, offer: Offer, nodes: int) -> Iterator[Expression]:
    names, most = launched.names, min(max(_MOST_NODES // nodes, 4), _MOST_MERGED)

    def is_small(merge_x: int, merge_y: int, merge_z: int, vector: int) -> bool:
        return merge_x * merge_y * merge_z * (vector // 8 + 1) <= most

    checks = {f"rule {at} of the rewrites": each for at, each in enumerate(CONSTRAINTS, 1)}
    checks["the size of the merged kernel"] = is_small
    for label, check in checks.items():
        wanted = inspect.signature(check).parameters
        if own := [name for name in wanted if name in names]:
            off = {name: OFF[name] for name in wanted if name not in names}
            needs = tuple(names[name] for name in own)
            yield Expression(label, needs, partial(_in_order, check, own, off), positional=True)
    for other in ("local_y", "local_z"):
        if other in names:
            needs = names["local_x"], names[other]
            yield Expression("a local size for each axis", needs, _are_both_off, positional=True)
    for name in offer.needs_private_sum():
        needs = names[name], names["private_sum"]
        label = f"{name}, which needs private_sum,"
        yield Expression(label, needs, partial(_is_off_or, OFF[name]), positional=True)


def _in_order(check: Any, names: Sequence[str], off: Mapping[str, Any], *values: Any) -> Any:
    return check(**dict(zip(names, values, strict=True)), **off)


def _are_both_off(first: int, second: int) -> bool:
    return (first == 0) == (second == 0)


def _is_off_or(off: Any, value: Any, other: bool) -> bool:
    return value == off or other
