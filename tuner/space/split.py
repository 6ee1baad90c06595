"""How a problem is cut into chunks whose transfers and kernels can overlap."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tuner.errors import RequestError
from tuner.space.declarations import Buffer, Split
from tuner.space.formula import formula, suggestion

CHUNK_COUNTS = (1, 4, 8, 16, 32)
# A smaller chunk takes less time to move than to enqueue.
LEAST_CHUNK_BYTES = 2**18
_COMBINATIONS = ("sum", "min", "max")
# Chunks of so many rows start as well aligned as their array does.
_ROUND_ROWS = 16


class SplitRule:
    """A `Split` with its names resolved."""

    def __init__(
        self, split: Split, buffers: Sequence[Buffer], dims: Collection[str], known: Collection[str]
    ) -> None:
        self.axis, self.combine = split.axis, split.combine
        if self.axis not in dims:
            hint = suggestion(str(self.axis), dims)
            raise RequestError(f"The split's axis {self.axis!r} is no dimension. {hint}")
        self.halo = formula("the split's halo", split.halo, known)
        shared = [buffer for buffer in buffers if buffer.role != "scratch"]
        self.cut = tuple(buffer.name for buffer in shared if self._is_cut(buffer, known))
        if not self.cut:
            raise RequestError(f"No buffer's shape starts with {self.axis}. Split another axis.")
        for buffer in shared:
            if complaint := self._complaint(buffer, has_halo=bool(split.halo)):
                raise RequestError(f"The split cannot work: {buffer.name} {complaint}.")

    def _is_cut(self, buffer: Buffer, known: Collection[str]) -> bool:
        shape = buffer.shape
        elsewhere = formula("a shape", shape, known).needs if callable(shape) else shape[1:]
        if self.axis in elsewhere:
            raise RequestError(
                f"The split cannot cut {buffer.name}. List its shape, with {self.axis} first alone."
            )
        return not callable(shape) and self.axis in shape

    def _complaint(self, buffer: Buffer, has_halo: bool) -> str:
        whole = buffer.name not in self.cut
        if buffer.role == "inout" and (whole or has_halo):
            return "is changed in place while other chunks read it. Make it an input and an output"
        if buffer.role == "out" and whole and has_halo:
            return "would count the rows of a halo twice. Leave the halo out"
        if buffer.role == "out" and whole and self.combine not in _COMBINATIONS:
            return f"gets a value from each chunk. Give combine= one of {', '.join(_COMBINATIONS)}"
        return ""

    def ranges(self, count: int, context: Mapping[str, Any]) -> list[tuple[range, range]]:
        """For up to `count` chunks, the rows that each reads and the rows that it answers for."""
        total, halo = context[self.axis], self.halo(context)
        if not isinstance(halo, int) or halo < 0:
            raise RequestError(f"The split's halo is {halo!r}. Give a whole number from 0 up.")
        step = -(-total // count)
        if step >= 4 * _ROUND_ROWS:
            step += -step % _ROUND_ROWS
        kept = [range(start, min(start + step, total)) for start in range(0, total, step)]
        return [(range(max(k.start - halo, 0), min(k.stop + halo, total)), k) for k in kept]
