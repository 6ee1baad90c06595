"""What a bench needs of a problem. It holds no template and no file, so it can travel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tuner.hardware.device import Device
from tuner.space.plan import Arrays, BufferPlan, Plan
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import Number
from tuner.trial import Config, Objective

DEFAULT_TIMEOUT = 30.0

Job = tuple[Config, Plan]


@dataclass(frozen=True)
class Setup:
    device: Device
    size: Size
    objective: Objective
    buffers: tuple[BufferPlan, ...]
    # The user's own test data, and how to make the rest.
    given: Arrays
    fills: Mapping[str, Callable[..., Any] | None]
    reference: Callable[..., Any] | None
    rtol: float | None
    atol: Number | None
    timeout: float
    seed: int | None
    most_workers: int = 1
    # How many devices of this machine are searched at once.
    neighbours: int = 1

    @classmethod
    def of(
        cls,
        problem: Problem,
        inputs: Arrays | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        seed: int | None = None,
    ) -> Self:
        space = problem.space
        return cls(
            problem.device,
            problem.size,
            problem.objective,
            problem.buffers,
            {**space.examples, **(inputs or {})},
            {buffer.name: buffer.fill for buffer in space.inputs},
            space.reference,
            space.rtol,
            space.atol,
            timeout,
            seed,
        )
