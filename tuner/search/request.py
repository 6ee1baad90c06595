"""A search's options, checked, and what they come to for one space, size and device."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from tuner.hardware.device import Device
from tuner.measure.setup import DEFAULT_TIMEOUT, Setup, require_fit
from tuner.space.domain import Domain
from tuner.space.inputs import converted
from tuner.space.plan import Arrays
from tuner.space.problem import Problem, checked_objective
from tuner.space.size import Size, SizeLike
from tuner.space.space import Space
from tuner.trial import Trial

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler


@dataclass(frozen=True, eq=False)
class Task:
    problem: Problem
    domain: Domain
    setup: Setup


@dataclass(frozen=True)
class Options:
    """The keywords of `search` that hold for every device and size."""

    dtype: DTypeLike | None = None
    inputs: Arrays = field(default_factory=dict)
    objective: str = "call"
    trials: int | None = None
    time: float | None = None
    memory: str | Sequence[str] | None = None
    set: Mapping[str, Any] | None = None
    sampler: "str | BaseSampler" = "model"
    timeout: float = DEFAULT_TIMEOUT
    seed: int | None = None
    fresh: bool = False
    db: str | os.PathLike[str] | None = None
    progress: bool | None = None
    on_trial: Callable[[Trial], object] | None = None

    def __post_init__(self) -> None:
        checked_objective(self.objective)

    def size(self, space: Space, size: SizeLike) -> Size:
        dtype = self.dtype
        if dtype is None and any(a.dtype.name not in space.dtypes for a in self.inputs.values()):
            # Test data such as an 8-bit photograph is converted.
            dtype = space.dtypes[0]
        return space.size(size, dtype, self.inputs)

    def task(self, space: Space, size: Size, device: Device) -> Task:
        problem = Problem(space, size, device, checked_objective(self.objective))
        given = [buffer for buffer in problem.buffers if buffer.name in self.inputs]
        arrays = {buffer.name: converted(buffer, self.inputs[buffer.name]) for buffer in given}
        domain = problem.narrowed(self.set or {}, self.memory)
        setup = Setup.of(problem, arrays, self.timeout, self.seed)
        # A worker in a cluster knows its own host's memory.
        if not device.workers:
            require_fit(setup)
        return Task(problem, domain, setup)
