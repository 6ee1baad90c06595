"""Routes: built configs that run a call on one device, or on two that share it."""

import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

from tuner.errors import RequestError
from tuner.expr.formula import Scalars
from tuner.hardware.device import Device
from tuner.objective import Objective, is_resident
from tuner.opencl.chunks import Pieces
from tuner.opencl.device_arrays import DeviceQueue
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import Pending, QueueRunner, Timer
from tuner.opencl.runner import Runner, summed
from tuner.opencl.strategies import is_moved_alone
from tuner.runtime.checks import CheckedLookup
from tuner.runtime.query import Found, Query
from tuner.runtime.verification import CallInputs
from tuner.space.geometry import ROUND_ROWS
from tuner.space.plan import Arrays, Plan
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.trial import CHUNKS, HOST_PHASES, MEMORY_IN, Config

_BUFFER_SETS_KEPT = 4
# A call in this many chunks shows whether the space's `Split` is right. A device's part of a shared
# call has no more, because the other device waits while they are enqueued.
_SHARED_CHUNKS = 4


@dataclass(frozen=True, eq=False)
class Route:
    """How a call runs on one device."""

    executor: "Executor"
    query: Query
    found: Found
    # The config of `found`, or a variant for direct arrays or for a part of the call.
    config: Config
    program: Program
    plan: Plan

    def call(self, arrays: Arrays, scalars: Scalars | None) -> Timer:
        return self.executor.runner.call(self.given(scalars), self.plan, arrays)

    def given(self, scalars: Scalars | None) -> Program:
        return self.program.given(scalars) if scalars else self.program


class Executor:
    """One device of a loaded space. It looks up configs, and builds their routes.

    With `times_host_calls`, calls on host arrays get a queue of their own, which profiles. So the
    calls that report no timing do not pay for it.
    """

    def __init__(
        self,
        space: BaseSpace,
        device: Device,
        queue: Any,
        objective: Objective | None,
        lookup: CheckedLookup,
        times_host_calls: bool,
    ) -> None:
        self._space, self._objective = space, objective
        self.device, self.queue, self.lookup = device, queue, lookup
        host_queue = sibling_queue(queue, profiling=True) if times_host_calls else queue
        self.runner = Runner(host_queue, _BUFFER_SETS_KEPT)
        self.on_device = DeviceQueue(QueueRunner(queue, _BUFFER_SETS_KEPT))
        self._programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
        self._spare_runners: list[QueueRunner] = []

    def take_runner(self) -> QueueRunner:
        """A runner with a queue of its own, for a call that is in flight beside others."""
        if self._spare_runners:
            return self._spare_runners.pop()
        return QueueRunner(sibling_queue(self.queue), 1)

    def return_runner(self, runner: QueueRunner) -> None:
        self._spare_runners.append(runner)

    def query(self, size: Size, preferred: Objective, scalars: Scalars) -> Query:
        """Raises if the device cannot take that size."""
        query = Query(self._space, size, self.device, self._objective, preferred, scalars)
        query.problem(preferred)
        return query

    def route(self, query: Query, inputs: CallInputs | None = None) -> Route:
        """The best config that is right, for ordinary arrays."""
        found, plan = self.lookup.choose(query, inputs)
        return Route(self, query, found, found.config, self._program(plan), plan)

    def for_direct(self, route: Route, names: Collection[str], inputs: CallInputs | None) -> Route:
        """The route with these host parameters as they are best for direct arrays."""
        found = route.found
        changes = {
            name: value
            for name, value in found.direct.items()
            if name in names and value != found.config.get(name)
        }
        # `pinned` moves a page-locked array just as the baseline's `copy` does.
        strategies = {changes[side] for side in HOST_PHASES if side in changes} - {"pinned"}
        needs_check = changes.get(CHUNKS, 1) != 1 or bool(strategies and not found._direct_ran)
        # A caller who has never asked for direct arrays must not wait for a second check.
        if not changes or (needs_check and MEMORY_IN not in names):
            return route
        return self.varied(route, route.query, changes, inputs, needs_check) or route

    def varied(
        self,
        route: Route,
        query: Query,
        changes: Config,
        inputs: CallInputs | None,
        needs_check: bool = True,
    ) -> Route | None:
        """The same kernel at the query's size, with other host parameters. None if it is wrong."""
        objective = "call" if is_resident(route.found.objective) else route.found.objective
        problem = query.problem(objective)
        if (config := problem.adapted({**route.config, **changes})) is None:
            return None
        if needs_check and not self.lookup.passes(query, objective, config, inputs):
            return None
        plan = problem.plan(config)
        if not route.plan.pitched_rows:
            plan = plan.without_pitches()
        return replace(route, query=query, config=config, program=self._program(plan), plan=plan)

    def _program(self, plan: Plan) -> Program:
        key = plan.program_key
        program = self._programs[key] = self._programs.get(key) or Program(self.queue, plan)
        program.check(plan)
        return program


class SharedRoute:
    """How two devices share a call, along the axis of the space's `Split`.

    Each device gets its own rows and no halo, so both can work on the caller's arrays in place. The
    rows beside the cut then lack their neighbours. A third, tiny call computes those: the seam.
    """

    def __init__(
        self, whole: Route, parts: Sequence[Route], seam: Route | None, row: int, halo: int
    ) -> None:
        """`row` is the second part's first row."""
        split = whole.query.space.split
        assert split
        total = whole.query.size.dims[split.axis]
        self._split, self._parts, self._seam = split, parts, seam
        self._row, self._halo = row, halo
        self._rows = [range(row), range(row, total)]
        self._buffers = [buffer for buffer in whole.plan.buffers if buffer.role != "scratch"]
        larger = parts[0] if 2 * row >= total else parts[1]
        self.found = larger.found

    def call(self, arrays: Arrays, scalars: Scalars | None) -> Timer:
        started, seam, row, halo = perf_counter(), self._seam, self._row, self._halo
        pieces = Pieces(self._buffers, self._split.cut, arrays, len(self._parts))
        seam_arrays = self._beside_the_cut(arrays) if seam else {}
        timers: list[Timer] = []

        def wait_for(pending: Pending) -> None:
            timers.append(pending.wait())

        # The stack waits for the first part last. Waiting for a GPU can keep a core busy, which the
        # CPU's part may still need.
        with ExitStack() as in_flight:
            for at in sorted(range(2), key=lambda at: self._turn(self._parts[at], arrays)):
                part, own = self._parts[at], pieces.piece(at, self._rows[at], self._rows[at])
                pending = part.executor.runner.submit(part.given(scalars), part.plan, own)
                in_flight.callback(wait_for, pending)
            if seam:
                self._seam_runner.submit(seam.given(scalars), seam.plan, seam_arrays).wait()
        for buffer in self._buffers:
            if seam and buffer.is_output:
                arrays[buffer.name][row - halo : row + halo] = seam_arrays[buffer.name][halo:-halo]
        pieces.combine(self._split.combine)
        return partial(summed, timers, (perf_counter() - started) * 1e3)

    def _beside_the_cut(self, arrays: Arrays) -> Arrays:
        """The seam's arrays. They are copies, because a part may wrap the same memory."""
        around = slice(self._row - 2 * self._halo, self._row + 2 * self._halo)
        cut = self._split.cut
        return {name: (x[around] if name in cut else x).copy() for name, x in arrays.items()}

    @cached_property
    def _seam_runner(self) -> QueueRunner:
        assert self._seam
        return self._seam.executor.take_runner()

    def _turn(self, route: Route, arrays: Arrays) -> int:
        """A discrete GPU starts first, unless the host must copy its arrays."""
        if route.query.device.shares_host:
            return 1
        return 0 if all(is_moved_alone(arrays[name]) for name in self._split.cut) else 2


def can_share(route: Route, inputs: CallInputs) -> bool:
    """Whether the space can be split at this size, and gives the right result when it is."""
    query, config = route.query, {**route.config, CHUNKS: _SHARED_CHUNKS}
    split, problem = query.space.split, query.problem("call")
    if not (split and CHUNKS in problem.choices and split.when.holds(problem.context)):
        return False
    try:
        is_cut = problem.plan(config).overlap is not None
    except RequestError:
        return False
    return is_cut and route.executor.lookup.passes(query, "call", config, inputs)


def shared_route(routes: Sequence[Route], share: float, inputs: CallInputs) -> SharedRoute | None:
    """`share` is the first route's part of the rows. None if a part cannot run at its size."""
    query = routes[0].query
    split = query.space.split
    assert split
    total, halo = query.size.dims[split.axis], split.halo(query.problem("call").context)
    step = ROUND_ROWS if total >= 32 * ROUND_ROWS else 1
    row = round(share * total / step) * step
    if min(row, total - row) < max(2 * halo, 1):
        return None

    def part(route: Route, rows: range, most_chunks: int = _SHARED_CHUNKS) -> Route | None:
        size = query.size.changed({split.axis: len(rows)})

        def own_inputs() -> Arrays:
            own = slice(rows.start, rows.stop)
            return {name: x[own] if name in split.cut else x for name, x in inputs().items()}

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
    if halo and seam is None:
        return None
    return SharedRoute(routes[0], [first, second], seam, row, halo)
