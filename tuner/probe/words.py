"""Kernels that read and write whole buffers of a known pattern, each checked by its sum."""

from collections.abc import Callable

import numpy as np

from tuner.opencl.memory import Memory
from tuner.probe.rig import Rig, contents, insist

WIDTHS = (1, 2, 4, 8, 16)
LINE_WORDS, LINES_PER_ITEM = 32, 8
_WORDS_PER_ITEM = 64
PERIOD = 2**16


def pattern_sum(count: int, seed: int, step: int = 1) -> int:
    """Of every `step`th word."""
    return count // PERIOD * sum(range(0, PERIOD, step)) + count // step * seed


class Words:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        # On a CPU too, since a smaller group would take less time than starting it.
        self.group = min(256, rig.device.max_group_size)
        self.program = rig.program(
            "memory",
            lanes=4 if rig.group > 1 else 16,
            words_per_item=_WORDS_PER_ITEM,
            widths=WIDTHS,
            line_words=LINE_WORDS,
            lines_per_item=LINES_PER_ITEM,
        )

    def read_ms(
        self, memory: Memory, total: int, blame: str = "read_all", timed: bool = True
    ) -> float:
        rig, items = self._rig, memory.buffer.count // _WORDS_PER_ITEM
        sums = rig.memory(items)
        launch = (self.program, "read_all", [memory, sums], items, self.group)
        ms = rig.least_ms(rig.timer_of(*launch)) if timed else rig.launch(*launch)
        insist(contents(sums).sum(dtype=np.uint64) == total, blame)
        return ms

    def check(self, memory: Memory, total: int, blame: str) -> None:
        self.read_ms(memory, total, blame, timed=False)

    def writer(self, memory: Memory, seed: int) -> Callable[[], float]:
        items = memory.buffer.count // _WORDS_PER_ITEM
        return self._rig.timer_of(self.program, "write_all", [memory, seed], items, self.group)

    def write_ms(self, memory: Memory, seed: int) -> float:
        ms = self._rig.least_ms(self.writer(memory, seed))
        self.check(memory, pattern_sum(memory.buffer.count, seed), "write_all")
        return ms

    def touch(self, source: Memory, target: Memory) -> float:
        return self._rig.launch(self.program, "touch", [source, target], 1, 1)
