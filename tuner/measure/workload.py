"""Makes a search's test data."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from tuner import host
from tuner.measure.dataset import Dataset
from tuner.measure.reference import users_code
from tuner.measure.setup import Setup
from tuner.space.argument_types import as_array
from tuner.space.bounds import as_numbers
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.system.shared_memory import SharedArray, SharedMemory


class Workload:
    def __init__(self, setup: Setup, memory: SharedMemory) -> None:
        self._setup, self._memory = setup, memory
        self._rng = np.random.default_rng(setup.seed)
        self._inputs = [buffer for buffer in setup.buffers if buffer.is_input]

    def dataset(self, fresh: bool = False) -> Dataset:
        """New random inputs. Given arrays are used as they are, or rescaled if `fresh`."""
        setup, inputs = self._setup, self._allocate()
        # One factor for all keeps order, signs, zeros, and equal values in different arrays.
        factor = self._rng.uniform(0.6, 0.9) if fresh else 1
        for buffer in self._inputs:
            array = inputs[buffer.name].open(writable=True)
            if buffer.name in setup.given:
                host.copy(array, setup.given[buffer.name])
                if fresh and buffer.dtype.kind in "fc":
                    array *= factor
            elif fill := setup.fills[buffer.name]:
                with users_code(f"fill of {buffer.name}"):
                    array[...] = as_array("Its result", fill(self._rng, buffer.shape))
            else:
                self._randomise(as_numbers(array), buffer)
        # A user's integers may be indices or offsets, with which any other value is unsafe.
        free = (b.name for b in self._inputs if b.dtype.kind in "fc" or b in setup.invented)
        return Dataset(setup.buffers, inputs, frozenset(free))

    def holding(self, dataset: Dataset, arrays: Arrays) -> Dataset:
        """With other inputs and no bounds. The next call overwrites them."""
        for name, array in arrays.items():
            host.copy(self._spare[name].open(writable=True), array)
        return replace(dataset, inputs=self._spare, bounds={})

    @cached_property
    def _spare(self) -> dict[str, SharedArray]:
        return self._allocate()

    def _allocate(self) -> dict[str, SharedArray]:
        return {b.name: self._memory.allocate(b.shape, b.dtype) for b in self._inputs}

    def _randomise(self, numbers: Array, buffer: BufferPlan) -> None:
        if numbers.dtype.kind == "f":
            # Both signs, and a mean that a sum does not cancel.
            numbers[:] = self._rng.random(numbers.size, "f8" if numbers.itemsize == 8 else "f4")
            numbers -= 0.25
        else:
            most = 1 if buffer.dtype.kind == "b" else min(np.iinfo(numbers.dtype).max, 255)
            numbers[:] = self._rng.integers(most, size=numbers.size, dtype=np.uint8, endpoint=True)
