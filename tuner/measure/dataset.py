"""Test data as it travels to a worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuner.space.plan import BufferPlan
from tuner.system.shared_memory import SharedArray


@dataclass(frozen=True, eq=False)
class Dataset:
    buffers: tuple[BufferPlan, ...]
    inputs: Mapping[str, SharedArray]
    # The low and high bound of each output. Empty until there is a reference.
    bounds: Mapping[str, tuple[SharedArray, SharedArray]] = field(default_factory=dict)
