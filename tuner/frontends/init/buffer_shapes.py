"""The shapes that a kernel's subscripts need, and lengths at which it is quick enough to tune."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tuner.clc.polynomial import Polynomial, greatest
from tuner.frontends.init.subscripts import Access, Subscripts, unknowns

# By the number of the grid's axes: the first lengths to try. Powers of two fill every work-group.
GRID_LENGTHS = {1: 2**20, 2: 1024, 3: 128}
_OTHER_LENGTHS = {1: 4096, 2: 1024, 3: 128}
# These are odd, so that a filter has a middle.
_WINDOW_LENGTHS = {1: 31, 2: 7, 3: 3}
# A plain matrix product of this many steps takes about a second on two CPU cores.
_MOST_BYTES, _MOST_STEPS = 32 * 2**20, 2**28


@dataclass(frozen=True)
class BufferShape:
    # The length of an axis is the greatest of its list, as in max(n, lda).
    axes: list[list[Polynomial]]
    # False if the subscripts stop short of the end of an axis.
    is_reached: bool = True

    @property
    def names(self) -> set[str]:
        return {name for axis in self.axes for length in axis for name in length.names}

    @property
    def spelt(self) -> list[str | int]:
        """As a space has it."""
        return [_spelt(axis) for axis in self.axes]

    def count(self, lengths: dict[str, int]) -> int:
        return math.prod(max(length.at(lengths) for length in axis) for axis in self.axes)


def _spelt(axis: Sequence[Polynomial]) -> str | int:
    if len(axis) > 1:
        return f"max({', '.join(map(str, axis))})"
    return str(axis[0]) if axis[0].names else axis[0].constant


def shape_of(buffer: str, kernel: Subscripts) -> BufferShape | None:
    """None if some subscript has no known bound, as in `x[column[j]]`."""
    accesses = list(dict.fromkeys(kernel.accesses[buffer]))
    if buffer in kernel.lost or not accesses:
        return None
    in_rows = _shape(accesses, _strides(accesses), kernel)
    return in_rows or _shape(accesses, [Polynomial.of(1)], kernel)


def _shape(
    accesses: Sequence[Access], strides: Sequence[Polynomial], kernel: Subscripts
) -> BufferShape | None:
    indices = [_indices(access, strides, kernel) for access in accesses]
    axes, is_reached = [], True
    for number, stride in enumerate(strides):
        reached = []
        for access, own in zip(accesses, indices, strict=True):
            if (most := kernel.highest(own[number], access.facts)) is None:
                return None
            reached.append(most + 1)
        lengths = [_whole_dimension(length) for length in reached]
        if number:
            row = divmod(strides[number - 1], stride)[0]
            if any(x.degree > row.degree or x.is_at_least(row + 1) for x in lengths):
                # The index runs on into the next row.
                return None
            lengths.insert(0, row)
        axes.append(greatest(lengths))
        is_reached &= len(axes[-1]) == 1 and axes[-1][0] in reached
    if any(not (length.names or length.constant > 0) for axis in axes for length in axis):
        return None
    return _with_channels(BufferShape(axes, is_reached), indices)


def _factors(subscripts: Iterable[Polynomial]) -> set[Polynomial]:
    """What their unknowns are multiplied by, without the signs."""
    factors = (each.coefficient(name) for each in subscripts for name in unknowns(each))
    return {factor if factor.terms[0][1] > 0 else -factor for factor in factors}


def _strides(accesses: Sequence[Access]) -> list[Polynomial]:
    """For `(z * h + y) * w + x`, they are `h * w`, `w` and 1."""
    strides = [Polynomial.of(1)]
    factors = _factors(access.subscript for access in accesses)
    for factor in sorted(factors, key=lambda x: (x.degree, len(x.terms), x.terms)):
        times, rest = divmod(factor, strides[0])
        if times.names and not rest:
            strides.insert(0, factor)
    return strides


def _indices(access: Access, strides: Sequence[Polynomial], kernel: Subscripts) -> list[Polynomial]:
    """A subscript's index on each axis."""
    indices, rest = [], access.subscript
    for stride, _ in pairwise(strides):
        index, rest = divmod(rest, stride)
        most = kernel.highest(rest, access.facts)
        if most is not None and (-most).is_at_least(1):
            # In `y * w + (w - 1 - x)`, the second w belongs to the row.
            index, rest = index - 1, rest + stride
        indices.append(index)
    return [*indices, rest]


def _whole_dimension(length: Polynomial) -> Polynomial:
    """A kernel that leaves out the border reaches `n - 1`, and its buffer still has `n`."""
    whole = length + length.subtracted
    return whole if whole.is_a_name else length


def _with_channels(shape: BufferShape, indices: Sequence[Sequence[Polynomial]]) -> BufferShape:
    """For `rgb[3 * i + 2]`, the last axis `3 * n` becomes `n` and 3."""
    *outer, last = shape.axes
    # A factor that the rows have too is a step, as in a kernel that halves an image.
    factors = _factors(x[-1] for x in indices) - _factors(y for x in indices for y in x[:-1])
    channels = max((factor.constant for factor in factors if not factor.names), default=1)
    if channels == 1 or len(last) > 1:
        return shape
    unused = -last[0].constant % channels
    count, rest = divmod(last[0] + unused, Polynomial.of(channels))
    if rest:
        return shape
    return BufferShape(
        [*outer, [count], [Polynomial.of(channels)]], shape.is_reached and not unused
    )


def unguarded_axes(kernel: Subscripts) -> list[int]:
    """The grid's axes on which a work-item past the end would still use a buffer."""
    axes = set()
    for accesses in kernel.accesses.values():
        for subscript, facts in accesses:
            for axis, name in enumerate(kernel.global_ids):
                is_guarded = any(fact.coefficient(name).is_at_least(1) for fact in facts)
                if name in subscript.names and not is_guarded:
                    axes.add(axis)
    return sorted(axes)


def default_lengths(
    dims: Sequence[str],
    in_grid: Collection[str],
    kernel: Subscripts,
    buffers: Sequence[tuple[BufferShape, int]],
    keeps_ratios: bool,
) -> dict[str, int]:
    """Halves lengths until the buffers and the work fit. Each shape comes with an element's bytes.

    A shape that is only a guess is most likely to be large enough with `keeps_ratios`.
    """
    rank = len(kernel.global_ids)
    # What a shape subtracts must be small too, as in `n - size + 1`.
    axes = [length for shape, _ in buffers for axis in shape.axes for length in axis]
    windows = kernel.windows.union(kernel.odd, *(x.subtracted.names for x in axes)) - set(in_grid)
    first = {name: (GRID_LENGTHS if name in in_grid else _OTHER_LENGTHS)[rank] for name in dims}
    lengths = {name: _WINDOW_LENGTHS[rank] if name in windows else first[name] for name in dims}
    while True:
        too_large = _too_large(lengths, buffers, kernel.steps)
        can_shrink = [name for name in dims if name not in windows and lengths[name] > 1]
        causes = [name for name in can_shrink if name in too_large]
        if not causes:
            return {name: n | 1 if name in kernel.odd else n for name, n in lengths.items()}
        # In a tie, shorten the last dimension, because the grid's dimensions come first.
        least_shortened = max(reversed(causes), key=lambda name: lengths[name] / first[name])
        for name in can_shrink if keeps_ratios else [least_shortened]:
            lengths[name] //= 2


def _too_large(
    lengths: dict[str, int], buffers: Sequence[tuple[BufferShape, int]], steps: Sequence[Polynomial]
) -> set[str]:
    """The dimensions of each buffer that is too large, and of each loop that is too long."""
    large = [shape for shape, nbytes in buffers if shape.count(lengths) * nbytes > _MOST_BYTES]
    long = [count for count in steps if count.at(lengths) > _MOST_STEPS]
    return set[str]().union(*(shape.names for shape in large), *(count.names for count in long))
