"""Shares one call between two devices, along the axis of the space's `Split`.

Each device gets its own rows and no halo, so both can work on the caller's arrays in place. The
rows beside the cut then lack their neighbours. A third, tiny call computes those: the seam.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter

from tuner.errors import RequestError
from tuner.opencl.queue_runner import QueueRunner, completed
from tuner.opencl.runner import Pieces, Timer, summed
from tuner.opencl.transfers import is_moved_alone
from tuner.runtime.checks import CallInputs
from tuner.runtime.executor import Route
from tuner.space.formula import Scalars
from tuner.space.geometry import ROUND_ROWS
from tuner.space.plan import Arrays
from tuner.trial import CHUNKS, Config

# A call in this many chunks shows whether the space's `Split` is right. A part has no more, because
# the other device waits while they are enqueued.
_CHUNKS = 4


class SharedRoute:
    def __init__(
        self, whole: Route, parts: Sequence[Route], seam: Route | None, row: int, halo: int
    ) -> None:
        split = whole.query.space.split
        assert split
        self._split, self._parts, self._seam = split, parts, seam
        self._row, self._halo, total = row, halo, whole.query.size.dims[split.axis]
        self._rows = [range(row), range(row, total)]
        self._buffers = [buffer for buffer in whole.plan.buffers if buffer.role != "scratch"]
        # Of the device that does most.
        self.found = parts[2 * row < total].found

    def call(self, arrays: Arrays, scalars: Scalars | None) -> Timer:
        started, row, halo = perf_counter(), self._row, self._halo
        pieces = Pieces(self._buffers, self._split.cut, arrays, len(self._parts))
        beside = self._beside_the_cut(arrays) if self._seam else {}
        with ExitStack() as in_flight:
            steps = []
            for at in sorted(range(2), key=lambda at: self._turn(self._parts[at], arrays)):
                route, own = self._parts[at], pieces.piece(at, self._rows[at], self._rows[at])
                halves = route.halves(route.executor.runner, own, scalars)
                steps.append(in_flight.enter_context(closing(halves)))
                next(halves)
            if self._seam:
                completed(self._seam.halves(self._seam_runner, beside, scalars))
            # Waiting for a GPU can keep a core busy, which the CPU's part may still need.
            timers = [completed(halves) for halves in steps[::-1]]
        for name in (b.name for b in self._buffers if b.is_output and b.name in beside):
            arrays[name][row - halo : row + halo] = beside[name][halo:-halo]
        pieces.combine(self._split.combine)
        return partial(summed, timers, (perf_counter() - started) * 1e3)

    def _beside_the_cut(self, arrays: Arrays) -> Arrays:
        """The seam's arrays. They are copies, because a part may wrap the same memory."""
        around = slice(self._row - 2 * self._halo, self._row + 2 * self._halo)
        return {n: (x[around] if n in self._split.cut else x).copy() for n, x in arrays.items()}

    @cached_property
    def _seam_runner(self) -> QueueRunner:
        assert self._seam
        return self._seam.executor.spare_runner()

    def _turn(self, route: Route, arrays: Arrays) -> int:
        """A discrete GPU starts first, unless the host must copy its arrays."""
        if route.query.device.shares_host:
            return 1
        return 0 if all(is_moved_alone(arrays[name]) for name in self._split.cut) else 2


def can_share(route: Route, inputs: CallInputs) -> bool:
    """Whether the space can be split at this size, and gives the right result when it is."""
    query, config = route.query, {**route.config, CHUNKS: _CHUNKS}
    split, problem = query.space.split, query.problem("call")
    if not (split and CHUNKS in problem.choices and split.when.holds(problem.context)):
        return False
    try:
        is_cut = problem.plan(config).overlap is not None
    except RequestError:
        return False
    return is_cut and route.executor.lookup.passes(query, "call", config, inputs)


def shared_route(
    routes: Sequence[Route], share: float, inputs: Callable[[], Arrays]
) -> SharedRoute | None:
    """`share` is the first route's part of the rows. None if a part cannot run at its size."""
    query = routes[0].query
    split = query.space.split
    assert split
    total, halo = query.size.dims[split.axis], split.halo(query.problem("call").context)
    step = ROUND_ROWS if total >= 32 * ROUND_ROWS else 1
    row = round(share * total / step) * step
    if min(row, total - row) < max(2 * halo, 1):
        return None

    def part(route: Route, rows: range, most_chunks: int = _CHUNKS) -> Route | None:
        size = query.size.changed({split.axis: len(rows)})

        def own_inputs() -> Arrays:
            given = inputs().items()
            return {n: x[rows.start : rows.stop] if n in split.cut else x for n, x in given}

        if query.space.broken_limit(size):
            return None
        changes: Config = {CHUNKS: min(int(route.config.get(CHUNKS, 1)), most_chunks)}
        return route.executor.varied(route, replace(route.query, size=size), changes, own_inputs)

    first, second = part(routes[0], range(row)), part(routes[1], range(row, total))
    if not (first and second):
        return None
    # The seam is quickest where nothing crosses a bus.
    nearest = max(routes, key=lambda route: route.query.device.shares_host)
    seam = part(nearest, range(row - 2 * halo, row + 2 * halo), 1) if halo else None
    return SharedRoute(routes[0], [first, second], seam, row, halo) if seam or not halo else None
