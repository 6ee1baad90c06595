"""One device of a loaded space: looks up configs, builds them, and runs calls."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from tuner.hardware.device import Device
from tuner.objective import Objective, is_resident
from tuner.opencl.arrays import DeviceQueue
from tuner.opencl.discovery import sibling_queue
from tuner.opencl.program import Program
from tuner.opencl.queue_runner import Halves, QueueRunner
from tuner.opencl.runner import Runner, Timer
from tuner.runtime.checks import CallInputs, CheckedLookup
from tuner.runtime.query import Found, Query
from tuner.space.formula import Scalars
from tuner.space.plan import Arrays, Plan
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.trial import CHUNKS, HOST_PHASES, MEMORY_IN, Config

_BUFFER_SETS_KEPT = 4


@dataclass(frozen=True, eq=False)
class Route:
    """How a call runs on one device."""

    executor: "Executor"
    query: Query
    found: Found
    # That of `found`, or a variant for direct arrays or for a part of the call.
    config: Config
    program: Program
    plan: Plan

    def call(self, arrays: Arrays, scalars: Scalars | None) -> Timer:
        return self.executor.runner.call(self.given(scalars), self.plan, arrays)

    def halves(
        self, runner: Runner | QueueRunner, arrays: Arrays, scalars: Scalars | None
    ) -> Halves:
        """A `QueueRunner` runs the plan in one piece, even if it has chunks."""
        return runner.halves(self.given(scalars), self.plan, arrays)

    def given(self, scalars: Scalars | None) -> Program:
        return self.program.given(scalars) if scalars else self.program


class Executor:
    def __init__(
        self,
        space: Space,
        device: Device,
        queue: Any,
        objective: Objective | None,
        lookup: CheckedLookup,
    ) -> None:
        self._space, self._objective = space, objective
        self.device, self.queue, self.lookup = device, queue, lookup
        self.runner = Runner(queue, _BUFFER_SETS_KEPT)
        self.on_device = DeviceQueue(self.runner.unchunked)
        self._programs: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
        # Runners with queues of their own, for calls in flight beside others.
        self.spare_runners: list[QueueRunner] = []

    def spare_runner(self) -> QueueRunner:
        spares = self.spare_runners
        return spares.pop() if spares else QueueRunner(sibling_queue(self.queue), 1)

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
        changes = {n: x for n, x in found.direct.items() if n in names and x != found.config.get(n)}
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
