"""Runs a plan's chunks on several queues at once, each driven by a host thread of its own.

While one lane stages or uploads its chunk, others compute or download theirs.
"""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from time import perf_counter

import numpy as np
import pyopencl as cl

from tuner.host import run_together
from tuner.opencl.discovery import beside
from tuner.opencl.lane import Lane
from tuner.opencl.program import Program
from tuner.space.plan import Arrays, Plan
from tuner.system import machine
from tuner.trial import Timing

_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# The first, a middle and the last chunk can differ in size.
_PLANS_KEPT = 3


def lane_count(chunks: int) -> int:
    """Three keep both directions and the device busy. More speed up the staging copies."""
    return min(chunks, max(3, min(machine.cores(), 8)))


class Lanes:
    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._lanes: list[Lane] = []

    def call(
        self,
        program: Program,
        plan: Plan,
        arrays: Arrays,
        *,
        in_place: bool = False,
        stepwise: bool = False,
    ) -> Callable[[], Timing]:
        """As `Lane.call`. With `in_place`, the arrays of a `pinned` side are page-locked."""
        started = perf_counter()
        overlap = plan.overlap
        assert overlap
        chunks, count = overlap.chunks, lane_count(len(overlap.chunks))
        while len(self._lanes) < count:
            self._lanes.append(Lane(beside(self._queue), _PLANS_KEPT))
        parts = {
            buffer.name: np.empty((len(chunks), *buffer.shape), buffer.dtype)
            for buffer in plan.buffers
            if buffer.is_output and buffer.name not in overlap.cut
        }
        # Memory that several chunks touch cannot be wrapped by each of them.
        staged = [name for name in arrays if overlap.has_halo or name not in overlap.cut]

        def run(number: int) -> Callable[[], Timing]:
            chunk = chunks[number]
            own = {**arrays, **{name: part[number, ...] for name, part in parts.items()}}
            for buffer in (buffer for buffer in plan.buffers if buffer.name in overlap.cut):
                rows = chunk.rows if buffer.is_input else chunk.kept
                own[buffer.name] = arrays[buffer.name][rows.start : rows.stop]
            return self._lanes[number % count].call(
                program,
                _unstaged(chunk.plan) if in_place else chunk.plan,
                own,
                staged=staged,
                skip=chunk.kept.start - chunk.rows.start,
                stepwise=stepwise,
            )

        def drive(lane: int) -> list[Callable[[], Timing]]:
            return [run(number) for number in range(lane, len(chunks), count)]

        driven = run_together([partial(drive, lane) for lane in range(count)])
        for name, part in parts.items():
            arrays[name][...] = _COMBINE[str(overlap.combine)].reduce(part)
        wall_ms = (perf_counter() - started) * 1e3

        def timing() -> Timing:
            phases = zip(*(astuple(each()) for lane in driven for each in lane), strict=True)
            return Timing(*map(sum, phases)).scaled_to(wall_ms)

        return timing

    def spoil_outputs(self, plan: Plan) -> None:
        for lane in self._lanes:
            lane.spoil_outputs(plan)

    def release(self) -> None:
        for lane in self._lanes:
            lane.release()


def _unstaged(plan: Plan) -> Plan:
    sides = ("copy" if name == "pinned" else name for name in (plan.memory_in, plan.memory_out))
    return replace(plan, memory_in=next(sides), memory_out=next(sides))
