"""Decides where a call runs: on the fastest device, or shared between two.

A choice is a device's number, or with two devices that share, the first one's part of the rows. It
comes from a search, or from a brief timing that is remembered in the user's cache folder.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tuner import host
from tuner.errors import CltuneError, RequestError
from tuner.hardware.device import KINDS, Device
from tuner.measure.data import DataGenerator
from tuner.measure.setup import Setup
from tuner.objective import Objective
from tuner.opencl.direct import Pool, pool_of
from tuner.runtime.call import direct_parameters
from tuner.runtime.checks import CheckedLookup
from tuner.runtime.executor import Executor, Route
from tuner.runtime.query import Found, Query
from tuner.runtime.request import Placed, Request, Rounds
from tuner.space.fingerprint import fingerprint
from tuner.space.formula import Scalars
from tuner.space.plan import Arrays, LaunchPlan
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.store.reader import open_reader
from tuner.system import machine
from tuner.system.shared_memory import SharedMemory
from tuner.trial import HOST_PHASES, SHARE, Trial, slower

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


class Timed(NamedTuple):
    placed: Placed
    best: Trial
    # The faster device's trial.
    alone: Trial
    trials: list[Trial]


@dataclass(frozen=True)
class Placement:
    """The devices of a loaded space."""

    executors: Sequence[Executor]
    # The one whose queue and memory the caller sees.
    main: Executor
    pool: Pool
    db: Path
    # Whether the two devices may share a call, and the share if the user has stated it.
    shares: bool = False
    stated: float | None = None

    @classmethod
    def of(
        cls,
        space: Space,
        queues: Sequence[tuple[Device, Any]],
        db: Path,
        *,
        objective: Objective | None = None,
        lookup: Callable[[Path], CheckedLookup] = CheckedLookup,
        shares: bool = False,
        stated: float | None = None,
    ) -> Self:
        executors = [Executor(space, *each, objective, lookup(db)) for each in queues]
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
    ) -> Request:
        buffers = next(iter(queries.values())).problem("call").buffers
        direct = direct_parameters(buffers, [self.pool.holds(arrays[b.name]) for b in buffers])
        return Request(queries, direct, arrays, scalars, routes)

    def sample_request(self, size: Size, kind: str, given: Arrays | None = None) -> Request:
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

    def place(self, request: Request) -> Placed:
        able = [*request.queries]
        if len(able) == 1:
            return self._alone(request, able[0])
        choice = self.stated if self.stated is not None else self._known(request)
        if choice is None:
            return self.decide(request).placed
        if self.shares and 0 < choice < 1 and (route := request.shared(choice)):
            return Placed(route, choice)
        return self._alone(request, able[choice < 0.5] if self.shares else able[int(choice)])

    def fastest_for_stream(self, size: Size) -> Executor:
        """A stream has one device, and no data yet. So the devices are timed on test data."""
        first, *others = queries = self.queries(size, "call")
        if not others or Setup.of(queries[first].problem("call")).may_need_real_inputs:
            return first
        alone = replace(self, shares=False, stated=None)
        route = alone.place(self.sample_request(size, "direct")).route
        assert isinstance(route, Route)
        return route.executor

    def _alone(self, request: Request, executor: Executor) -> Placed:
        share = float(executor is self.executors[0]) if self.shares else None
        return Placed(request.route(executor), share)

    def key(self, request: Request) -> str:
        """A new search on any of the devices changes it, because the configs are part of it."""
        query = next(iter(request.queries.values()))
        space, size = query.space, query.size
        lengths = {
            name: n if name in size.defaults else round(_STEPS_PER_DOUBLING * math.log2(n or 0.5))
            for name, n in size.dims.items()
        }
        found = self._found(request)
        devices = [(each.device.model, each.config, each.direct) for each in found]
        # A count of steps changes how long the kernels take, and not the transfers.
        scalars = {**space.scalar_defaults, **(request.scalars or {})}
        repeats = [launch.count(scalars) for launch in _launches(query, found[0])]
        kind = (sorted(request.direct), self.shares, machine.cores(), repeats)
        return fingerprint(
            repr((space.name, space.fingerprint, devices, lengths, size.dtype, kind))
        )

    def _found(self, request: Request) -> list[Found]:
        return [executor.lookup.first(query) for executor, query in request.queries.items()]

    def _known(self, request: Request) -> float | None:
        key, most = self.key(request), 1 if self.shares else len(request.queries) - 1
        choice = self._searched_share(key) if self.shares else self._clearly_fastest(request)
        with suppress(OSError, ValueError, TypeError):
            choice = float(_memo(key).read_text() if choice is None else choice)
            return choice if 0 <= choice <= most else None
        return None

    def _searched_share(self, key: str) -> float | None:
        with open_reader(self.db) as reader:
            return reader.share(key)

    def _clearly_fastest(self, request: Request) -> int | None:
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

    def decide(self, request: Request) -> Timed:
        """Times the choices briefly, and remembers the best."""
        timed = self.timed(request)
        # Without a writable cache, the next process just times them again.
        with suppress(OSError):
            memo = _memo(self.key(request))
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(repr(timed.best.config[SHARE]))
        return timed

    def timed(
        self, request: Request, seconds: float | None = None, shares: Sequence[float] | None = None
    ) -> Timed:
        """Times the choices on the request's arrays. With `seconds`, it tries many shares."""
        options = self._each_alone(request)
        rounds = Rounds(request, self.pool, seconds or _BRIEF_SECONDS)
        try:
            trials = rounds.run(options)
            best = alone = min(trials, key=Trial.ms)
            if self.shares and len(trials) == 2:
                tried = shares or _shares_to_try(trials[0].ms(), trials[1].ms(), bool(seconds))
                shared = {x: Placed(route, x) for x in tried if (route := request.shared(x))}
                options |= shared
                trials += rounds.run(shared)
            if (leader := min(trials, key=Trial.ms)) is not alone:
                # Again and in turn, because the least of many noisy times is too low.
                finalists = (float(trial.config[SHARE]) for trial in (alone, leader))
                alone, leader = rounds.run({choice: options[choice] for choice in finalists})
                gains = slower(alone, leader) and alone.ms() >= _WORTH_SHARING * leader.ms()
                best = leader if gains else alone
        finally:
            for executor in request.queries:
                executor.runner.release()
        return Timed(options[float(best.config[SHARE])], best, alone, trials)

    def _each_alone(self, request: Request) -> dict[float, Placed]:
        options, errors = {}, {}
        for number, executor in enumerate(request.queries):
            choice = float(1 - number if self.shares else number)
            try:
                options[choice] = self._alone(request, executor)
            except CltuneError as error:
                errors[executor.device] = error
        if not options:
            raise next(iter(errors.values()))
        for device, cause in errors.items():
            warnings.warn(f"{device} is left out. {cause}", RuntimeWarning, stacklevel=2)
        return options


def checked_share(given: object) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= (share := float(str(given))) <= 1:
            return share
    raise RequestError(f"share is {given!r}. Give the first device's part of a call, from 0 to 1.")


def _launches(query: Query, found: Found) -> Sequence[LaunchPlan]:
    return query.problem(found.objective).outline(found.config).launches


def _memo(key: str) -> Path:
    return machine.cache_folder() / "placed" / key


def _shares_to_try(first_ms: float, second_ms: float, every: bool) -> list[float]:
    """Around the share at which both devices would end together, if neither slowed the other."""
    even = second_ms / (first_ms + second_ms)
    smaller = min(even, 1 - even)
    is_hopeless = smaller < 1 - 1 / _WORTH_SHARING or min(first_ms, second_ms) < _LEAST_SHARED_MS
    near = [] if is_hopeless else [even + smaller * step / 4 for step in range(-2, 3)]
    wanted = [*near, *(step / 16 for step in range(16) if every)]
    return sorted({round(share * _SHARE_STEPS) / _SHARE_STEPS for share in wanted} - {0, 1})
