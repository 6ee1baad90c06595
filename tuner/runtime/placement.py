"""Decides where a call runs: on the fastest device, or shared between two.

The choice comes from a search, or from a brief timing that is remembered in the user's cache.
"""

import math
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tuner import host
from tuner.errors import CltuneError, RequestError
from tuner.expr.formula import Scalars
from tuner.hardware.device import KINDS, Device
from tuner.measure.data import DataGenerator
from tuner.measure.setup import Setup
from tuner.objective import Objective
from tuner.opencl.direct import Pool, pool_of
from tuner.runtime.call import direct_parameters
from tuner.runtime.checks import CheckedLookup
from tuner.runtime.query import Found, Query
from tuner.runtime.routes import Executor, Route, SharedRoute, can_share, shared_route
from tuner.space.fingerprint import fingerprint
from tuner.space.plan import Arrays
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.store.reader import open_reader
from tuner.system import cache, machine
from tuner.system.shared_memory import SharedMemory
from tuner.trial import HOST_PHASES, SHARE, Timing, Trial, with_interval

# A call with `out=`, a call without it, and a call on arrays from `Tuned.empty`.
ARRAY_KINDS = ("ordinary", "new results", "direct")

# Stored times decide only if they are this far apart. They were not measured in turn.
_CLEARLY_APART = 1.5
# Sizes share a choice if each dimension falls in the same of this many steps of a doubling.
_STEPS_PER_DOUBLING = 4
_BRIEF_SECONDS = 0.15
# Sharing must gain this much, or it is not worth a second device and the risk of noise.
_WORTH_SHARING = 1.05
# The host takes this long to start and end the second part.
_LEAST_SHARED_MS = 0.3
_SHARE_STEPS = 64


@dataclass(frozen=True)
class OnDevice:
    # Among the devices that can take the call.
    index: int


@dataclass(frozen=True)
class Shared:
    # The first device's part of the rows.
    fraction: float


Choice = OnDevice | Shared


class Placed(NamedTuple):
    route: Route | SharedRoute
    # With two devices that share, the first one's part.
    share: float | None = None


class TimedChoices(NamedTuple):
    """Each trial's config is a `SHARE`, as `Placement` stores it."""

    placed: Placed
    best: Trial
    # The faster device's trial.
    alone: Trial
    trials: dict[Choice, Trial]


@dataclass(eq=False)
class CallToPlace:
    """A call that needs a place, with the routes that have been built for it."""

    queries: Mapping[Executor, Query]
    # The host parameters that take their values for direct arrays.
    direct: Collection[str]
    arrays: Arrays
    scalars: Scalars | None
    # The routes for ordinary arrays. All calls of one size share them.
    plain: dict[Executor, Route] = field(default_factory=dict)
    _routes: dict[Executor, Route] = field(default_factory=dict)

    @property
    def query(self) -> Query:
        """The first device's. All have the same space and size."""
        return next(iter(self.queries.values()))

    def inputs(self) -> Arrays:
        return {buffer.name: self.arrays[buffer.name] for buffer in self.query.space.inputs}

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

    def time_in_turn(
        self, routes: Mapping[Choice, Route | SharedRoute], pool: Pool, seconds: float
    ) -> dict[Choice, list[Timing]]:
        # Imported here, because a call on one device never needs it.
        from tuner.measure.rounds import WARM_UP_BELOW_MS, briefly, run_rounds

        # The caller's in-place arrays must change only once, in the real call.
        in_place = [buffer.name for buffer in self.query.space.inputs if buffer.role == "inout"]
        arrays = dict(self.arrays)
        for name in in_place:
            own = arrays[name]
            arrays[name] = pool.empty(own.shape, own.dtype) if pool.holds(own) else own.copy()

        def run(choice: Choice) -> Timing:
            for name in in_place:
                host.copy(arrays[name], self.arrays[name])
            started = time.perf_counter()
            timer = routes[choice].call(arrays, self.scalars)
            wall_ms = (time.perf_counter() - started) * 1e3
            return timer().scaled_to(wall_ms)

        def warm_run(choice: Choice, earlier: Sequence[Timing]) -> Timing:
            # The first call allocates, and so may a shared call after one with another share.
            if not earlier or earlier[-1].time_ms < WARM_UP_BELOW_MS or isinstance(choice, Shared):
                run(choice)
            return run(choice)

        return run_rounds(routes, warm_run, partial(briefly, seconds))


@dataclass(frozen=True)
class Placement:
    """The devices of a loaded space."""

    executors: Sequence[Executor]
    # The executor whose queue and memory the caller sees.
    main: Executor
    pool: Pool
    db: Path
    # Whether the two devices may share a call, and the share if the user has stated it.
    shares: bool = False
    stated: float | None = None

    @classmethod
    def of(
        cls,
        space: BaseSpace,
        queues: Sequence[tuple[Device, Any]],
        db: Path,
        *,
        objective: Objective | None = None,
        lookup: Callable[[Path], CheckedLookup] = CheckedLookup,
        shares: bool = False,
        stated: float | None = None,
        times_host_calls: bool = False,
    ) -> Self:
        executors = [
            Executor(space, device, queue, objective, lookup(db), times_host_calls)
            for device, queue in queues
        ]
        # Page-locked memory is page-aligned too, so it suits every device.
        main = min(executors, key=lambda each: KINDS.index(each.device.kind))
        pool = pool_of(main.queue, locks=not main.device.shares_host)
        return cls(executors, main, pool, db, shares, stated)

    def queries(
        self, size: Size, preferred: Objective, scalars: Scalars | None = None
    ) -> dict[Executor, Query]:
        """For the devices that can take the size. Raises if none can."""
        queries, refusals = {}, []
        for executor in self.executors:
            try:
                queries[executor] = executor.query(size, preferred, scalars or {})
            except RequestError as error:
                refusals.append(error)
        if not queries:
            raise refusals[0]
        return queries

    def request(
        self,
        queries: Mapping[Executor, Query],
        arrays: Arrays,
        scalars: Scalars | None,
        routes: dict[Executor, Route],
    ) -> CallToPlace:
        buffers = next(iter(queries.values())).problem("call").buffers
        direct = direct_parameters(buffers, [self.pool.holds(arrays[b.name]) for b in buffers])
        return CallToPlace(queries, direct, arrays, scalars, routes)

    def sample_request(self, size: Size, kind: str, given: Arrays | None = None) -> CallToPlace:
        """A call on a search's test data. `kind` is one of `ARRAY_KINDS`."""
        queries = self.queries(size, "call")
        problem = next(iter(queries.values())).problem("call")
        setup, arrays = Setup.of(problem, given, seed=0), {}
        if setup.may_need_real_inputs:
            raise RequestError(f"Random values may not be valid inputs of {problem.space.name}.")
        for buffer in problem.buffers:
            is_result = kind == "new results" and buffer.role == "out"
            empty = partial(self.pool.empty, is_result=is_result)
            allocate = empty if is_result or kind == "direct" else np.empty
            arrays[buffer.name] = allocate(buffer.shape, buffer.dtype)
        with closing(SharedMemory()) as memory:
            for name, values in DataGenerator(setup, memory).dataset().open_inputs().items():
                host.copy(arrays[name], values)
        return self.request(queries, arrays, None, {})

    def place(self, request: CallToPlace) -> Placed:
        if len(request.queries) == 1:
            return self._alone(request, OnDevice(0))
        number = self._known(request) if self.stated is None else self.stated
        if number is None:
            return self.decide(request).placed
        if not self.shares:
            return self._alone(request, OnDevice(int(number)))
        if 0 < number < 1 and (route := request.shared(number)):
            return Placed(route, number)
        return self._alone(request, OnDevice(0 if number >= 0.5 else 1))

    def fastest_for_stream(self, size: Size) -> Executor:
        """A stream has one device, and no data yet. So the devices are timed on test data."""
        first, *others = queries = self.queries(size, "call")
        if not others or Setup.of(queries[first].problem("call")).may_need_real_inputs:
            return first
        alone = replace(self, shares=False, stated=None)
        route = alone.place(self.sample_request(size, "direct")).route
        assert isinstance(route, Route)
        return route.executor

    def _alone(self, request: CallToPlace, choice: OnDevice) -> Placed:
        executor = list(request.queries)[choice.index]
        share = 1.0 if executor is self.executors[0] else 0.0
        return Placed(request.route(executor), share if self.shares else None)

    def _as_number(self, choice: Choice) -> float:
        """How a choice is stored: a device's index, or for two that share, the first one's part."""
        if isinstance(choice, Shared):
            return choice.fraction
        return float(1 - choice.index if self.shares else choice.index)

    def key(self, request: CallToPlace) -> str:
        """The key of a stored choice. It covers the configs, so a new search changes it."""
        space, size = request.query.space, request.query.size
        lengths = {
            name: n if name in size.defaults else round(_STEPS_PER_DOUBLING * math.log2(n or 0.5))
            for name, n in size.dims.items()
        }
        found = self._found(request)
        devices = [(each.device.model, each.config, each.direct) for each in found]
        # A count of steps changes how long the kernels take, and not the transfers.
        outline = request.query.problem(found[0].objective).outline(found[0].config)
        repeats = outline.counts(request.scalars or {})
        kind = (sorted(request.direct), self.shares, machine.cores(), repeats)
        return fingerprint(
            repr((space.name, space.fingerprint, devices, lengths, size.dtype, kind))
        )

    def _found(self, request: CallToPlace) -> list[Found]:
        return [executor.lookup.first(query) for executor, query in request.queries.items()]

    def _known(self, request: CallToPlace) -> float | None:
        """The choice that a search or an earlier timing has made, as a number."""
        key = self.key(request)
        if self.shares:
            with open_reader(self.db) as reader:
                number = reader.share(key)
        else:
            number = self._clearly_fastest(request)
        if number is None:
            number = cache.read_json(f"placed/{key}")
        most = 1 if self.shares else len(request.queries) - 1
        return number if isinstance(number, int | float) and 0 <= number <= most else None

    def _clearly_fastest(self, request: CallToPlace) -> int | None:
        """By the user's own searches of this size. The starter results had another host."""
        times, sides = [], len(HOST_PHASES.keys() & request.direct)
        for found in self._found(request):
            if not (found.is_exact and found.objective == "call" and found.time_ms):
                return None
            if found.starter or (sides and not found.direct_ms):
                return None
            times.append(found.time_ms + ((found.direct_ms or 0) - found.time_ms) * sides / 2)
        least, second = sorted(times)[:2]
        return times.index(least) if second >= _CLEARLY_APART * least else None

    def decide(self, request: CallToPlace) -> TimedChoices:
        """Times the choices briefly, and remembers the best."""
        timed = self.timed(request)
        cache.write_json(f"placed/{self.key(request)}", timed.best.config[SHARE])
        return timed

    def timed(
        self,
        request: CallToPlace,
        seconds: float | None = None,
        shares: Sequence[float] | None = None,
    ) -> TimedChoices:
        """Times the choices on the request's arrays. With `seconds`, it tries many shares."""
        # Imported here, because a call on one device never needs it.
        from tuner.measure.rounds import pick

        places = self._each_alone(request)

        def in_turn(choices: Iterable[Choice]) -> dict[Choice, Trial]:
            routes = {choice: places[choice].route for choice in choices}
            samples = request.time_in_turn(routes, self.pool, seconds or _BRIEF_SECONDS)
            return {
                choice: with_interval(Trial.timed({SHARE: self._as_number(choice)}, "ok", own))
                for choice, own in samples.items()
            }

        def fastest(trials: Mapping[Choice, Trial]) -> Choice:
            return min(trials, key=lambda choice: trials[choice].ms())

        try:
            trials = in_turn(places)
            chosen = alone = fastest(trials)
            if self.shares and len(trials) == 2:
                first_ms, second_ms = map(Trial.ms, trials.values())
                for share in shares or _shares_to_try(first_ms, second_ms, every=bool(seconds)):
                    if route := request.shared(share):
                        places[Shared(share)] = Placed(route, share)
                trials |= in_turn(choice for choice in places if isinstance(choice, Shared))
            final = trials
            if (leader := fastest(trials)) != alone:
                # Again and in turn, because the least of many noisy times is too low.
                final = in_turn([alone, leader])
                if pick([final[alone], final[leader]], _WORTH_SHARING) is final[leader]:
                    chosen = leader
        finally:
            for executor in request.queries:
                executor.runner.release()
        return TimedChoices(places[chosen], final[chosen], final[alone], trials)

    def _each_alone(self, request: CallToPlace) -> dict[Choice, Placed]:
        places: dict[Choice, Placed] = {}
        errors = {}
        for index, executor in enumerate(request.queries):
            try:
                places[OnDevice(index)] = self._alone(request, OnDevice(index))
            except CltuneError as error:
                errors[executor.device] = error
        if not places:
            raise next(iter(errors.values()))
        for device, cause in errors.items():
            warnings.warn(f"{device} is left out. {cause}", RuntimeWarning, stacklevel=2)
        return places


def checked_share(given: object) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= (share := float(str(given))) <= 1:
            return share
    raise RequestError(f"share is {given!r}. Give the first device's part of a call, from 0 to 1.")


def _shares_to_try(first_ms: float, second_ms: float, every: bool) -> list[float]:
    """Around the share at which both devices would end together, if neither slowed the other."""
    even = second_ms / (first_ms + second_ms)
    smaller = min(even, 1 - even)
    is_hopeless = smaller < 1 - 1 / _WORTH_SHARING or min(first_ms, second_ms) < _LEAST_SHARED_MS
    near = [] if is_hopeless else [even + smaller * step / 4 for step in range(-2, 3)]
    wanted = near + [step / 16 for step in range(16)] if every else near
    return sorted({round(share * _SHARE_STEPS) / _SHARE_STEPS for share in wanted} - {0, 1})
