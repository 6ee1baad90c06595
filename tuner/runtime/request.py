"""A call that needs a place, and the timing of the places that it could have."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tuner import host
from tuner.opencl.direct import Pool
from tuner.runtime.executor import Executor, Route
from tuner.runtime.query import Query
from tuner.runtime.sharing import SharedRoute, can_share, shared_route
from tuner.space.formula import Scalars
from tuner.space.plan import Arrays
from tuner.trial import SHARE, Timing, Trial, with_interval

_LEAST_ROUNDS, _MOST_ROUNDS, _WARM_UP_BELOW_MS = 6, 51, 20


class Placed(NamedTuple):
    route: Route | SharedRoute
    # With two devices that share, the first one's part.
    share: float | None = None


@dataclass(eq=False)
class Request:
    """A call that needs a place, with the routes that have been built for it."""

    queries: Mapping[Executor, Query]
    # The host parameters that take their values for direct arrays.
    direct: Collection[str]
    arrays: Arrays
    scalars: Scalars | None
    # The routes for ordinary arrays. All requests of one size share them.
    plain: dict[Executor, Route] = field(default_factory=dict)
    _routes: dict[Executor, Route] = field(default_factory=dict)

    def inputs(self) -> Arrays:
        space = next(iter(self.queries.values())).space
        return {buffer.name: self.arrays[buffer.name] for buffer in space.inputs}

    def route(self, executor: Executor) -> Route:
        if executor not in self.plain:
            self.plain[executor] = executor.route(self.queries[executor], self.inputs)
        if executor not in self._routes:
            plain = self.plain[executor]
            self._routes[executor] = executor.for_direct(plain, self.direct, self.inputs)
        return self._routes[executor]

    @cached_property
    def can_share(self) -> bool:
        return can_share(self.route(next(iter(self.queries))), self.inputs)

    def shared(self, share: float) -> SharedRoute | None:
        routes = [self.route(executor) for executor in self.queries]
        return shared_route(routes, share, self.inputs) if self.can_share else None


class Rounds:
    """Times routes in turn, so that noise affects all alike."""

    def __init__(self, request: Request, pool: Pool, seconds: float) -> None:
        self._scalars, self._seconds = request.scalars, seconds
        space = next(iter(request.queries.values())).space
        # The caller's in-place arrays must change only once, in the real call.
        self._originals = {
            b.name: request.arrays[b.name] for b in space.inputs if b.role == "inout"
        }
        copies = {
            name: pool.empty(x.shape, x.dtype) if pool.holds(x) else x.copy()
            for name, x in self._originals.items()
        }
        self._arrays = {**request.arrays, **copies}

    def run(self, options: Mapping[float, Placed]) -> list[Trial]:
        samples: dict[float, list[Timing]] = {choice: [] for choice in options}
        running, spent = [*options], 0.0
        for number in range(_MOST_ROUNDS if options else 0):
            for choice in running:
                own, call = samples[choice], options[choice].route.call
                # The first call allocates. A short one is affected by whatever ran before it.
                if not own or own[-1].time_ms < _WARM_UP_BELOW_MS or choice % 1:
                    self._sample(call)
                own.append(self._sample(call))
                spent += own[-1].time_ms / 1e3
            times = {x: statistics.median(each.time_ms for each in samples[x]) for x in running}
            behind = 4 if number < 2 else 1.5
            running = [x for x in running if times[x] <= behind * min(times.values())]
            is_enough = number + 1 >= _LEAST_ROUNDS and spent > self._seconds
            if is_enough or (len(running) == 1 and (number >= 2 or spent > self._seconds)):
                break
        return [with_interval(Trial.timed({SHARE: x}, "ok", own)) for x, own in samples.items()]

    def _sample(self, call: Callable[..., Callable[[], Timing]]) -> Timing:
        for name, original in self._originals.items():
            host.copy(self._arrays[name], original)
        started = time.perf_counter()
        timer = call(self._arrays, self._scalars)
        wall_ms = (time.perf_counter() - started) * 1e3
        return timer().scaled_to(wall_ms)
