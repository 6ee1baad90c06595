"""Plays the application under the objectives that include the host."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tuner import host
from tuner.errors import VariantError
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.bounds import Bounds
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.source import NUMPY_ALIGNMENT
from tuner.trial import Objective, Timing


class Caller:
    def __init__(
        self,
        runner: Runner,
        objective: Objective,
        buffers: Sequence[BufferPlan],
        inputs: Arrays,
        bounds: Mapping[str, Bounds],
        beat: Callable[[], None],
    ) -> None:
        self._beat = beat
        self._runner, self._objective = runner, objective
        self._inputs, self._bounds = inputs, bounds
        self._in_place = {buffer.name for buffer in buffers if buffer.role == "inout"}
        # Aligned as NumPy aligns a large array, and no better.
        self._arrays = {
            b.name: host.page_aligned(b.shape, b.dtype, NUMPY_ALIGNMENT) for b in buffers
        }
        self._halved = False

    def run(self, program: Program, plan: Plan, stepwise: bool = False) -> Timing:
        """One call, on other contents than the call before."""
        self._write_inputs(halved=not self._halved)
        return self._call(program, plan, keep_outputs=False, stepwise=stepwise)

    def verify(self, program: Program, plan: Plan) -> Timing:
        """A call on other data comes first, so that a stale buffer cannot hold the right answer."""
        self._write_inputs(halved=True)
        self._call(program, plan, keep_outputs=False)
        for name, bounds in self._bounds.items():
            if name not in self._in_place:
                bounds.poison(self._arrays[name])
        self._write_inputs(halved=False)
        timing = self._call(program, plan, keep_outputs=True)
        for name, bounds in self._bounds.items():
            if complaint := bounds.complaint(name, self._arrays[name]):
                raise VariantError("wrong", f"From host to host: {complaint}")
        return timing

    def _write_inputs(self, halved: bool) -> None:
        self._halved = halved
        for name, original in self._inputs.items():
            if halved and original.dtype.kind in "fc":
                host.in_parts(
                    lambda x, out: np.multiply(x, 0.5, out=out), original, self._arrays[name]
                )
            else:
                host.copy(self._arrays[name], original)

    def _call(
        self, program: Program, plan: Plan, keep_outputs: bool, stepwise: bool = False
    ) -> Timing:
        self._beat()
        if self._objective != "stream":
            keep = self._objective == "call"
            return self._runner.call(program, plan, self._arrays, keep, stepwise)()

        def write(name: str, lent: Array) -> None:
            host.copy(lent, self._arrays[name])

        def read(name: str, lent: Array) -> None:
            if keep_outputs:
                host.copy(self._arrays[name], lent)
            else:
                host.in_parts(np.max, lent.reshape(-1).view(np.uint8))

        return self._runner.stream(program, plan, write, read, stepwise)
