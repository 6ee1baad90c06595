"""What a bench needs of a problem. It holds no template and no file, so it can travel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tuner.hardware.device import Device
from tuner.space.plan import Arrays, BufferPlan, Plan
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import Tolerance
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
    rtol: Tolerance | None
    atol: Tolerance | Callable[..., Any] | None
    # Whether the space takes floats too, for which its rtol is then meant.
    has_float_dtype: bool
    timeout: float
    seed: int | None
    most_workers: int = 1
    # How many devices of this machine are searched at once.
    neighbours: int = 1
    # A folder for locks that no other search shares.
    private_locks: str | None = None

    @property
    def invented(self) -> list[BufferPlan]:
        """The inputs that get cltune's own random values."""
        inputs = (b for b in self.buffers if b.is_input and b.name not in self.given)
        return [buffer for buffer in inputs if not self.fills[buffer.name]]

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
            len(space.dtypes) > 1 and any(np.dtype(each).kind in "fc" for each in space.dtypes),
            timeout,
            seed,
        )
