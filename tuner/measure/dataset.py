"""Test data as it travels to a worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuner.space.bounds import Bounds
from tuner.space.plan import BufferPlan
from tuner.system.shared_memory import SharedArray


@dataclass(frozen=True, eq=False)
class Dataset:
    buffers: tuple[BufferPlan, ...]
    inputs: Mapping[str, SharedArray]
    # The inputs that stay safe to run a kernel on when their values are halved.
    free: frozenset[str]
    # The low and high bound of each output. Empty until there is a reference.
    bounds: Mapping[str, tuple[SharedArray, SharedArray]] = field(default_factory=dict)

    def open_bounds(self) -> dict[str, Bounds]:
        return {name: Bounds(low.open(), high.open()) for name, (low, high) in self.bounds.items()}
