"""A space bound to a size, a device and an objective: config to plan."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tuner.errors import RequestError
from tuner.hardware.device import Device
from tuner.space import parameters
from tuner.space.declarations import Buffer
from tuner.space.domain import Domain
from tuner.space.formula import Formula
from tuner.space.plan import Plan
from tuner.space.size import Size
from tuner.space.source import assumed_alignment
from tuner.space.space import Space, size_context
from tuner.trial import MEMORY_IN, MEMORY_OUT, OBJECTIVES, Config, Objective


def checked_objective(objective: str) -> Objective:
    for known in OBJECTIVES:
        if objective == known:
            return known
    raise RequestError(f"Unknown objective {objective!r}. Choose from {', '.join(OBJECTIVES)}.")


class Problem:
    def __init__(self, space: Space, size: Size, device: Device, objective: Objective) -> None:
        self.space, self.size, self.device, self.objective = space, size, device, objective
        self.context = {**size_context(size), "device": device}
        # The buffers that the host sees, which are the same for every config.
        self.buffers = tuple(
            space.buffer_plan(buffer, self.context)
            for buffer in space.buffers
            if buffer.role != "scratch"
        )
        if size.dtype == "float64" and not device.float64:
            raise RequestError(f"{device} has no float64. Use float32, or another device.")
        for buffer in self.buffers:
            if buffer.nbytes > device.max_buffer:
                raise RequestError(
                    f"{buffer.name} needs {buffer.nbytes / 2**30:,.1f} GiB, and {device} allows "
                    f"{device.max_buffer / 2**30:,.1f} GiB in a buffer. Choose a smaller size."
                )
        self.choices = {**space.params, **self._memory_choices()}
        self._constraints = [
            *space.constraints,
            *(limit for launch in space.launches for limit in launch.limits(device)),
            *(self._scratch_limit(buffer) for buffer in space.buffers if buffer.role == "scratch"),
        ]
        self.domain = Domain(self.choices, self._constraints, self.context)

    def _memory_choices(self) -> parameters.Choices:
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
            if nbytes and self.objective != "kernel"
        }

    def _scratch_limit(self, buffer: Buffer) -> Formula:
        def fits(**values: Any) -> bool:
            plan = self.space.buffer_plan(buffer, {**self.context, **values})
            return plan.nbytes <= self.device.max_buffer

        return Formula(f"the size of {buffer.name}", self.space.shapes[buffer.name].needs, fits)

    def narrowed(self, values: Mapping[str, Any], memory: Any = None) -> Domain:
        """The domain with only the given values of some parameters, and only those strategies."""
        sides = [side for side in (MEMORY_IN, MEMORY_OUT) if side in self.choices]
        if memory is not None:
            offered: parameters.Choices = {"memory": tuple(self.device.memory)}
            allowed = parameters.narrowed(offered, {"memory": memory})["memory"]
            kept = {
                side: [name for name in allowed if name in self.choices[side]] for side in sides
            }
            values = {**kept, **values}
        if not values:
            return self.domain
        return Domain(parameters.narrowed(self.choices, values), self._constraints, self.context)

    @cached_property
    def baseline(self) -> Config:
        """What a programmer writes first, or the nearest that the device can run."""
        return self.domain.closest({**self.space.baseline, MEMORY_IN: "copy", MEMORY_OUT: "copy"})

    @property
    def flops(self) -> float | None:
        stated = self.space.flops(self.context)
        return None if stated is None else float(stated)

    @property
    def traffic(self) -> float:
        """The bytes that must move: by default each input read and each output written once."""
        least = sum(buffer.nbytes * (buffer.is_input + buffer.is_output) for buffer in self.buffers)
        return float(self.space.traffic(self.context) or least)

    def own(self, stored: Mapping[str, Any]) -> Config | None:
        """A stored config in the space's own values: stored text never reaches a kernel."""
        row = self.domain.row(stored)
        return self.domain.config(row) if row is not None and stored in self.domain else None

    def plan(self, config: Config) -> Plan:
        own = {name: config[name] for name in self.space.params}
        values = {**own, **self.context}
        source = self.space.source.render(own, self.context)
        options = self.space.source.options
        return Plan(
            source=source,
            options=options,
            launches=tuple(launch.plan(values) for launch in self.space.launches),
            buffers=tuple(self.space.buffer_plan(buffer, values) for buffer in self.space.buffers),
            memory_in=str(config.get(MEMORY_IN, "copy")),
            memory_out=str(config.get(MEMORY_OUT, "copy")),
            alignment=self.space.alignment or assumed_alignment(" ".join([source, *options])),
        )
