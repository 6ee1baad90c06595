"""A problem is a space with a size, a device and an objective. It turns configs into plans."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tuner.errors import RequestError
from tuner.expr.expression import Expression
from tuner.hardware.device import Device
from tuner.objective import Objective, is_resident
from tuner.space import declarations
from tuner.space.argument_types import AMOUNT, ANYTHING, dict_of, optional
from tuner.space.declarations import Buffer
from tuner.space.domain import Answers, Domain
from tuner.space.geometry import CHUNK_COUNTS, LEAST_CHUNK_BYTES
from tuner.space.plan import BufferPlan, Chunk, LaunchPlan, Overlap, Plan, buffer_name, launch_key
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.trial import CHUNKS, MEMORY_IN, MEMORY_OUT, PLAIN_HOST, Config, config_key, describe

_PLANS_KEPT = 32
_MOST_LISTED_ANSWERS = 200_000
WORTH_PINNING_BYTES = 2**24
# On an H100, a chunk takes 70 µs to enqueue, and these bytes take as long to cross the bus.
USEFUL_CHUNK_BYTES = 2**21
# Enqueueing takes longer while other threads copy, because all need the interpreter's lock.
MOST_DIRECT_CHUNKS, MOST_STAGED_CHUNKS = 8, 4


class Problem:
    def __init__(self, space: BaseSpace, size: Size, device: Device, objective: Objective) -> None:
        self.space, self.size, self.device, self.objective = space, size, device, objective
        self.context = {**size.context, "device": device}
        # The buffers that the host sees, which are the same for every config.
        self.buffers = tuple(
            space.buffer_plan(buffer, self.context) for buffer in space.host_buffers
        )
        if size.dtype == "float64" and not device.float64:
            raise RequestError(f"{device} has no float64. Use float32, or another device.")
        for buffer in self.buffers:
            if buffer.nbytes > device.max_buffer:
                raise RequestError(
                    f"{buffer.name} needs {buffer.nbytes / 2**30:,.1f} GiB, and {device} allows "
                    f"{device.max_buffer / 2**30:,.1f} GiB in a buffer. Choose a smaller size."
                )
        self._plans: dict[str, Plan] = {}
        self.choices = {**space.params, **self._chunk_choices(), **self._memory_choices()}
        self._limits = [
            *(limit for launch in space.launches for limit in launch.limits(device)),
            *(self._scratch_limit(buffer) for buffer in space.buffers if buffer.role == "scratch"),
        ]
        self._constraints = [*space.constraints, *self._limits]
        self._answers: list[Answers] = [{} for _ in self._constraints]

    def at(self, size: Size) -> "Problem":
        """The same problem at another size. It shares what is known of the constraints."""
        other = Problem(self.space, size, self.device, self.objective)
        other._answers = self._answers
        return other

    @property
    def is_default_size(self) -> bool:
        """A space's own test arrays, if it has any, fit only this size."""
        return self.size.dims == self.space.dims and self.size.dtype == self.space.dtypes[0]

    @cached_property
    def domain(self) -> Domain:
        return self._domain_of(self.choices)

    def _chunk_choices(self) -> declarations.Choices:
        split = self.space.split
        if split is None or is_resident(self.objective):
            return {}
        if not split.when.holds(self.context):
            return {CHUNKS: (1,)}
        nbytes = sum(buffer.nbytes for buffer in self.buffers if buffer.name in split.cut)
        rows = self.size.dims[split.axis]
        most = min(nbytes // LEAST_CHUNK_BYTES, rows // max(1, 2 * split.halo(self.context)))
        return {CHUNKS: tuple(count for count in CHUNK_COUNTS if count <= max(most, 1))}

    def _memory_choices(self) -> declarations.Choices:
        sides = {
            MEMORY_IN: sum(buffer.nbytes for buffer in self.buffers if buffer.is_input),
            MEMORY_OUT: sum(buffer.nbytes for buffer in self.buffers if not buffer.is_input),
        }
        return {
            side: tuple(
                name
                for name, most in self.device.memory.items()
                if nbytes <= most or name == "copy"
            )
            for side, nbytes in sides.items()
            if nbytes and not is_resident(self.objective)
        }

    def _scratch_limit(self, buffer: Buffer) -> Expression:
        def fits(**values: Any) -> bool:
            plan = self.space.buffer_plan(buffer, {**self.context, **values})
            return plan.nbytes <= self.device.max_buffer

        return Expression(f"the size of {buffer.name}", self.space.shapes[buffer.name].needs, fits)

    def narrowed(self, values: Mapping[str, Any], memory: Any = None) -> Domain:
        """Returns the domain, limited to the given parameter values and memory strategies."""
        choices = self.narrowed_choices(values, memory)
        return self.domain if choices == self.choices else self._domain_of(choices)

    def narrowed_choices(self, values: Mapping[str, Any], memory: Any) -> declarations.Choices:
        sides = [side for side in (MEMORY_IN, MEMORY_OUT) if side in self.choices]
        if memory is not None:
            offered: declarations.Choices = {"memory": tuple(self.device.memory)}
            allowed = declarations.narrow_choices(offered, {"memory": memory})["memory"]
            kept = {
                side: [name for name in allowed if name in self.choices[side]] for side in sides
            }
            values = {**kept, **values}
        return self._narrow(self.choices, values)

    def _narrow(
        self, choices: declarations.Choices, wanted: Mapping[str, Any]
    ) -> declarations.Choices:
        """An unknown parameter may be that of a rewrite which the kernel cannot have."""
        try:
            return declarations.narrow_choices(choices, wanted)
        except RequestError as error:
            if self.space.rewriter and wanted.keys() - choices.keys():
                raise RequestError(" ".join([str(error), *self.space.notes])) from None
            raise

    def _domain_of(self, choices: declarations.Choices) -> Domain:
        """Sizes of grids and scratch buffers seldom rule a config out, and may be slow to list."""
        if not choices:
            advice = "Give params, such as {'WG': [32, 64]}."
            raise RequestError(" ".join(["There is nothing to tune.", *self.space.notes, advice]))

        def is_costly(limit: Expression) -> bool:
            count = math.prod(len(choices.get(name, [0])) for name in limit.needs)
            uses_the_size = any(name in self.size.values for name in limit.needs)
            return uses_the_size and count > _MOST_LISTED_ANSWERS

        deferred = [limit for limit in self._limits if is_costly(limit)]
        listed = {at: x for at, x in enumerate(self._constraints) if x not in deferred}
        answers = [self._answers[at] for at in listed]
        return Domain(choices, [*listed.values()], self.context, deferred, answers)

    @cached_property
    def baseline(self) -> Config:
        """The space's baseline config, or the nearest one that the device can run."""
        stated = self.from_stored(self._plainest)
        return self.domain.closest(self._plainest) if stated is None else stated

    @cached_property
    def default(self) -> Config | None:
        """The space's `default_config`, if it has one that the device can run."""
        if self.space.default_config is None:
            return None
        stated = self.space.default_config(self.context)
        dict_of("a dict of parameter values", ANYTHING).require("default_config's result", stated)
        values = declarations.narrow_choices(self.space.params, {n: [v] for n, v in stated.items()})
        return self.adapted({**{name: values[name][0] for name in stated}, **self.default_memory})

    @cached_property
    def openings(self) -> list[Config]:
        """For a space with rewrites: configs that suit the device and the kernel's accesses."""
        rewriter = self.space.rewriter
        stated = rewriter.openings(self.baseline, self.context) if rewriter else ()
        configs = (self.adapted({**config, **self.default_memory}) for config in stated)
        return [config for config in configs if config]

    @cached_property
    def default_memory(self) -> Config:
        """The strategies that suit this kind of device, where none has been measured."""
        if self.device.kind == "dgpu":
            if sum(buffer.nbytes for buffer in self.buffers) < WORTH_PINNING_BYTES:
                return {MEMORY_IN: "copy", MEMORY_OUT: "copy"}
            pinned: Config = {MEMORY_IN: "pinned", MEMORY_OUT: "pinned"}
            # Only a search can tell whether a user's kernel gains by chunks, and is right in them.
            if self.space.is_built_in and CHUNKS in self.choices:
                pinned[CHUNKS] = self._useful_chunks(MOST_STAGED_CHUNKS)
            return pinned
        # The GPUs of Arm and NVIDIA avoid a copy only in memory that their drivers allocate.
        allocates = self.device.kind == "apu" and self.device.vendor.upper() in ("ARM", "NVIDIA")
        return dict.fromkeys((MEMORY_IN, MEMORY_OUT), "alloc_host" if allocates else "use_host")

    @cached_property
    def default_direct(self) -> Config:
        """The strategies and chunks for direct arrays, where none have been measured."""
        if self.device.shares_host:
            wanted = {CHUNKS: 1, **self.default_memory}
        else:
            chunks = self._useful_chunks(MOST_DIRECT_CHUNKS)
            wanted = {CHUNKS: chunks, MEMORY_IN: "pinned", MEMORY_OUT: "pinned"}
        return {name: value for name, value in wanted.items() if name in self.choices}

    def _useful_chunks(self, most: int) -> int:
        """Chunks pay if much goes both ways, and little must go to each queue whole."""
        cut = self.space.split.cut if self.space.split else ()
        up = sum(b.nbytes for b in self.buffers if b.is_input and b.name in cut)
        down = sum(b.nbytes for b in self.buffers if b.is_output and b.name in cut)
        whole = sum(b.nbytes for b in self.buffers if b.name not in cut)
        most = min(min(up, down) // USEFUL_CHUNK_BYTES, most)
        offered = self.choices.get(CHUNKS, ()) if 8 * whole <= up else ()
        return max((count for count in map(int, offered) if count <= most), default=1)

    @cached_property
    def _plainest(self) -> Config:
        return {**self.space.defaults, **PLAIN_HOST}

    @property
    def flops(self) -> float | None:
        stated = self.space.flops(self.context)
        optional(AMOUNT).require("flops", stated)
        return None if stated is None else float(stated)

    @property
    def traffic(self) -> float:
        """The bytes that must move: by default each input and each output, once for each repeat."""
        least = sum(buffer.nbytes * (buffer.is_input + buffer.is_output) for buffer in self.buffers)
        stated = self.space.traffic(self.context)
        optional(AMOUNT).require("traffic", stated)
        if stated:
            return float(stated)
        counts = self.outline(self.baseline).counts({})
        # A launch that repeats within a group seldom uses all buffers, so only the group counts.
        return float(least * max(1, counts[-1] if self.space.group else max(counts)))

    def from_stored(self, stored: Mapping[str, Any]) -> Config | None:
        """Maps a stored config to the space's own values, so stored text never reaches a kernel.

        Returns None if a value is unknown or the config is infeasible.
        """
        try:
            config = {name: vs[vs.index(stored[name])] for name, vs in self.choices.items()}
        except (KeyError, ValueError):
            return None
        return config if self.allows(config) else None

    def adapted(self, stored: Mapping[str, Any]) -> Config | None:
        """Like `from_stored`, but a missing parameter or strategy gets its default."""
        config = {**self._plainest, **stored}
        for name in self.choices.keys() & PLAIN_HOST.keys():
            if config[name] not in self.choices[name]:
                # A smaller problem offers fewer chunks.
                config[name] = self.choices[name][-1] if name == CHUNKS else PLAIN_HOST[name]
        return self.from_stored(config)

    def completed(self, given: Mapping[str, Any]) -> Config:
        """A user's own config, with defaults for what it leaves out. Raises if it cannot run."""
        memory = dict.fromkeys((MEMORY_IN, MEMORY_OUT), tuple(self.device.memory))
        offered = {**self.space.params, CHUNKS: CHUNK_COUNTS, **memory}
        values = self._narrow(offered, {name: [x] for name, x in given.items()})
        defaults = {**self._plainest, **self.default_memory, CHUNKS: 1}
        stated = {**defaults, **{name: values[name][0] for name in given}}
        if (config := self.adapted(stated)) is None:
            broken = next(x for x in self._constraints if not x.holds({**stated, **self.context}))
            own = describe({name: stated[name] for name in self.space.params})
            raise RequestError(f"{broken.label} rules out {own} at {self.size}. Give other values.")
        return config

    def allows(self, config: Config) -> bool:
        """Whether the kernel's parameters meet every constraint."""
        values = {**config, **self.context}
        return all(constraint.holds(values) for constraint in self._constraints)

    def launch_key(self, config: Config) -> str:
        return launch_key(*self._geometry(config))

    def plan(self, config: Config) -> Plan:
        """Keeps the latest plans, because a search needs each one again to store its trial."""
        key = config_key(config)
        plan = self._plans.get(key) or self._plan(config, self.space.render(config, self.context))
        self._plans = {**dict([*self._plans.items()][-_PLANS_KEPT:]), key: plan}
        return plan

    def outline(self, config: Config) -> Plan:
        """Returns the plan without its source. Rendering that would be too slow for a lookup."""
        return self._plan(config, "")

    def _plan(self, config: Config, source: str) -> Plan:
        launches, buffers = self._geometry(config)
        options = self.space.options_of(config)
        whole = Plan(
            source=source,
            options=options,
            launches=launches,
            buffers=buffers,
            memory_in=str(config.get(MEMORY_IN, "copy")),
            memory_out=str(config.get(MEMORY_OUT, "copy")),
            alignment=self.space.alignment_of(source, options),
            scalars=self.space.formula_defaults,
        )
        return replace(whole, overlap=self._overlap(config, whole))

    def _geometry(self, config: Config) -> tuple[tuple[LaunchPlan, ...], tuple[BufferPlan, ...]]:
        values = {**config, **self.context}
        declared = {buffer.name: buffer for buffer in self.space.buffers}

        def buffer_of(name: str) -> BufferPlan:
            return self.space.buffer_plan(declared[name], values)

        rules = [rule for rule in self.space.launches if rule.when.holds(values)]
        if not rules:
            raise RequestError(f"No launch is left for {config}. Loosen a `when`.")
        launches = [launch for rule in rules for launch in rule.plans(values, buffer_of)]
        swaps = [swap for rule in rules for swap in rule.swaps]
        if group := self.space.group:
            launches = group.plans(launches, values, buffer_of)
            swaps += group.swaps
        used = {buffer_name(each) for launch in launches for each in launch.possible_arguments}
        buffers = [buffer_of(n) for n, b in declared.items() if b.role != "scratch" or n in used]
        spares = {swap.spare: swap.target for swap in swaps}
        buffers += [
            replace(buffer_of(like), name=spare, role="scratch")
            for spare, like in spares.items()
            if spare in used
        ]
        return tuple(launches), tuple(buffers)

    def _overlap(self, config: Config, whole: Plan) -> Overlap | None:
        """Returns None for one chunk, or if the config cannot run at the size of a chunk."""
        split = self.space.split
        ranges = split.ranges(int(config.get(CHUNKS, 1)), self.context) if split else []
        if split is None or len(ranges) < 2:
            return None
        plans = {}
        for length in {len(rows) for rows, _ in ranges}:
            size = self.size.changed({split.axis: length})
            part = self.at(size)
            if self.space.broken_limit(size) or not part.allows(config):
                return None
            if whole.source and self.space.render(config, part.context) != whole.source:
                raise RequestError(
                    f"The template of {self.space.name} writes {split.axis} into the source, and "
                    "chunks must share one. Pass it to the kernel as an argument."
                )
            launches, buffers = part._geometry(config)
            plans[length] = replace(whole, launches=launches, buffers=buffers)
        chunks = tuple(Chunk(rows, kept, plans[len(rows)]) for rows, kept in ranges)
        return Overlap(chunks, split.cut, split.combine)
