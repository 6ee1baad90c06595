"""What an evaluator needs to know of a problem, how many workers that allows, and its clock."""

import inspect
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from tuner.errors import RequestError
from tuner.expr.formula import Scalars
from tuner.hardware.device import Device
from tuner.objective import Objective, is_resident
from tuner.space.criterion import Allowance
from tuner.space.dtypes import may_hold_indices
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.problem import Problem
from tuner.space.reference import Answer, AnyReference, ReferencePlan, reference_of
from tuner.space.scalars import Scalar
from tuner.space.size import Size
from tuner.space.space import Tolerance, ValidValues
from tuner.system import machine
from tuner.trial import Config

DEFAULT_TIMEOUT = 30.0

Job = tuple[Config, Plan]
# A config that takes this many times as long as the best is `slow`, and is not timed further.
SLOW_FACTOR = 3.0
# A config that takes ten times as long as the best, and more than this, is not run again.
_LONG_RUN_MS = 200
# Drivers leak memory for every program, so a worker is replaced after this many.
PROGRAMS_PER_WORKER = 100
# A worker keeps the buffers of this many pairs of strategies, which is enough for a run-off.
PLANS_KEPT = 4

_MOST_WORKERS = 14
_PROCESS_BYTES = 2**29
_GIB = 2**30


@dataclass(frozen=True)
class Sizing:
    """The part of a setup that changes with the size."""

    size: Size
    buffers: tuple[BufferPlan, ...]
    reference_plan: ReferencePlan | None

    @classmethod
    def of(cls, problem: Problem) -> Self:
        reference = reference_of(problem)
        plan = reference if isinstance(reference, ReferencePlan) else None
        return cls(problem.size, problem.buffers, plan)


@dataclass(frozen=True)
class Setup:
    device: Device
    size: Size
    objective: Objective
    buffers: tuple[BufferPlan, ...]
    scalars: Mapping[str, Scalar]
    # An input's values come from the first of these four that has it, or else they are random:
    # the user's own test data, the space's fill, the buffer's fill, or an array of another size.
    given: Arrays
    fill: Callable[..., Any] | None
    fills: Mapping[str, Callable[..., Any]]
    examples: Arrays
    reference: AnyReference
    verify: Callable[..., Any] | None
    allowance: Allowance
    rtol: Tolerance | None
    atol: Tolerance | Callable[..., Any] | None
    # Whether the space also has a float dtype. Its rtol then does not apply to integers.
    has_float_dtype: bool
    timeout: float
    seed: int | None
    valid_values: ValidValues
    most_workers: int = 1
    # Whether another search follows, which can use the same workers.
    keeps_workers: bool = False
    # How many devices of this machine are searched at once.
    neighbours: int = 1
    # A folder for locks that are not shared with other searches.
    private_locks: str | None = None
    # How long a run-off may spend on measuring energy. With zero, it measures none.
    energy_seconds: float = 0

    @property
    def inputs(self) -> list[BufferPlan]:
        return [buffer for buffer in self.buffers if buffer.is_input]

    @property
    def outputs(self) -> list[BufferPlan]:
        return [buffer for buffer in self.buffers if buffer.is_output]

    @property
    def random_inputs(self) -> list[BufferPlan]:
        """The inputs that get cltune's own random values."""
        covered = {*self.given, *self.fills, *self.examples}
        return [] if self.fill else [b for b in self.inputs if b.name not in covered]

    @property
    def has_resampled_inputs(self) -> bool:
        """Whether values are drawn from a user's array, which can lose what they had in common."""
        return any(name not in self.given for name in self.examples)

    @property
    def may_need_real_inputs(self) -> bool:
        """Random integers are seldom valid indices, and a loop may never end on random values."""
        if self.valid_values == "unknown":
            return bool(self.random_inputs)
        return self.valid_values == "usual" and any(map(may_hold_indices, self.random_inputs))

    @property
    def scalar_defaults(self) -> Scalars:
        return {name: scalar.value for name, scalar in self.scalars.items()}

    @property
    def sizing(self) -> Sizing:
        plan = self.reference if isinstance(self.reference, ReferencePlan) else None
        return Sizing(self.size, self.buffers, plan)

    def resized(self, sizing: Sizing) -> Self:
        if sizing.size == self.size:
            return self
        same = None if isinstance(self.reference, Answer) else self.reference
        reference = sizing.reference_plan or same
        return replace(
            self, size=sizing.size, buffers=sizing.buffers, given={}, reference=reference
        )

    def for_case(self, sizing: Sizing) -> Self:
        """As `resized`. A smaller size gets the corners of the user's arrays, which stay valid."""
        resized = self.resized(sizing)
        if resized is self or any(map(may_hold_indices, self.given.values())):
            return resized
        shapes = {buffer.name: buffer.shape for buffer in sizing.buffers}
        corners = {}
        for name, array in self.given.items():
            is_alike = array.ndim == len(shapes[name])
            corners[name] = array[tuple(map(slice, shapes[name]))] if is_alike else array
        fits = all(corner.shape == shapes[name] for name, corner in corners.items())
        return replace(resized, given=corners) if fits else resized

    def has_data_for(self, sizing: Sizing) -> bool:
        """Whether cltune can make test data at that size which is like the present data."""
        other = self.for_case(sizing)
        lost = [b for b in other.random_inputs if b.name in self.given]
        return not (lost or other.may_need_real_inputs)

    def reference_takes(self, scalar: str) -> bool:
        if isinstance(self.reference, ReferencePlan):
            return scalar in self.reference.plan.scalars
        if self.reference is None or isinstance(self.reference, Answer):
            return False
        parameters = _unfilled(self.reference, 0)
        return any(each.name == scalar or each.kind is each.VAR_KEYWORD for each in parameters)

    def with_dims(self, fill: Callable[..., Any], positional: int) -> Callable[..., Any]:
        """Passes the dimensions that a fill names after its first arguments, or all to `**size`."""
        takes_all = any(each.kind is each.VAR_KEYWORD for each in _unfilled(fill, positional))
        return partial(fill, **(self.size.context if takes_all else self._named(fill, positional)))

    def _named(self, function: Callable[..., Any], positional: int) -> dict[str, Any]:
        named = [p.name for p in _unfilled(function, positional) if p.default is p.empty]
        return {name: value for name, value in self.size.context.items() if name in named}

    def with_names(
        self, function: Callable[..., Any], positional: int, scalars: Scalars
    ) -> Callable[..., Any]:
        """Binds the scalars and dimensions that a function names, and the optional ones in use."""
        values = {n: x.in_python(scalars[n]) for n, x in self.scalars.items()}
        parameters = _unfilled(function, 0)
        # A function may list a scalar among its arrays, in the order of the kernel's arguments.
        places: dict[int, Any] = {}
        for place, parameter in enumerate(parameters):
            is_early = place < positional + len(places) and parameter.kind < parameter.KEYWORD_ONLY
            if is_early and parameter.name in values:
                places[place] = values.pop(parameter.name)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            values = {each.name: values[each.name] for each in parameters if each.name in values}
        values |= {**self._named(function, positional + len(places)), **self.size.optional}

        def call(*arrays: Any) -> Any:
            arguments = list(arrays)
            for place, value in places.items():
                arguments.insert(place, value)
            return function(*arguments, **values)

        return call

    @classmethod
    def of(
        cls,
        problem: Problem,
        inputs: Arrays | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        seed: int | None = None,
    ) -> Self:
        space = problem.space
        own_examples = space.examples if problem.is_default_size else {}
        without_fill = (b.name for b in space.inputs if not b.fill and b.name in space.examples)
        has_floats = any(np.dtype(each).kind in "fc" for each in space.dtypes)
        is_answer_void = inputs and isinstance(space.reference, Answer)
        return cls(
            device=problem.device,
            size=problem.size,
            objective=problem.objective,
            buffers=problem.buffers,
            scalars=space.scalars,
            given={**own_examples, **(inputs or {})},
            fill=space.fill,
            fills={buffer.name: buffer.fill for buffer in space.inputs if buffer.fill},
            examples={
                n: space.examples[n] for n in without_fill if _can_be_resampled(space.examples[n])
            },
            reference=None if is_answer_void else reference_of(problem),
            verify=space.verify,
            allowance=Allowance(space.mismatches, advice=space.advice),
            rtol=space.rtol,
            atol=space.atol,
            has_float_dtype=len(space.dtypes) > 1 and has_floats,
            timeout=timeout,
            seed=seed,
            valid_values=space.valid_values,
        )


def _can_be_resampled(example: Array) -> bool:
    """Indices would not suit another size, unless all are zero."""
    return not (may_hold_indices(example) and np.ravel(example).view(np.uint8).any())


def _unfilled(function: Callable[..., Any], positional: int) -> list[inspect.Parameter]:
    """The parameters that are left after so many arguments by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    by_name = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)
    return [p for at, p in enumerate(parameters) if at >= positional or p.kind in by_name]


def too_slow_to_repeat(ms: float, best_ms: float) -> bool:
    return ms > max(_LONG_RUN_MS, 10 * best_ms)


def _sizes(setup: Setup) -> tuple[int, int]:
    return sum(b.nbytes for b in setup.inputs), sum(b.nbytes for b in setup.outputs)


def _per_worker(setup: Setup) -> tuple[int, int]:
    """Returns bytes on the device and on the host. An input has a backup, an output two bounds."""
    inputs, outputs = _sizes(setup)
    transfers = 0 if is_resident(setup.objective) else PLANS_KEPT * (inputs + outputs)
    on_device = 2 * inputs + 3 * outputs + transfers
    return on_device, transfers + (on_device if setup.device.shares_host else 0)


def require_fit(setup: Setup) -> None:
    def require(needed: int, place: str, there: int) -> None:
        if needed > there:
            raise RequestError(
                f"Tuning {setup.size} with verification needs {needed / _GIB:,.1f} GiB on "
                f"{place}, which has {there / _GIB:,.1f} GiB. Choose a smaller size."
            )

    inputs, outputs = _sizes(setup)
    on_device, on_host = _per_worker(setup)
    require(on_device, setup.device.name, setup.device.global_memory)
    # The host also holds two sets of shared test data, and the reference's float64 copies.
    require(on_host + 4 * inputs + 6 * outputs, "the host", machine.physical_memory())


def usable_cores(neighbours: int = 1) -> int:
    """The cores for one device's workers, if so many devices are searched at once."""
    cores = machine.cores()
    return min((cores if cores <= 4 else cores - 1) // neighbours, _MOST_WORKERS)


def room_for_workers(device: Device, bytes_of_each: int = 0) -> int:
    """How many workers fit in a third of the device's memory. Even an empty context takes some."""
    return max(1, device.global_memory // 3 // (bytes_of_each + _PROCESS_BYTES))


def worker_count(setup: Setup) -> int:
    """One worker for each core, as far as they fit in a third of the device's and host's memory."""
    on_device, on_host = _per_worker(setup)
    most = min(
        setup.most_workers,
        usable_cores(setup.neighbours),
        room_for_workers(setup.device, on_device),
        machine.physical_memory() // 3 // setup.neighbours // (on_host + _PROCESS_BYTES),
    )
    return max(1, most)


class Clock:
    """Adds up the time of each activity of a search, from all of its threads."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self.seconds: dict[str, float] = defaultdict(float)
        self.counts: dict[str, int] = defaultdict(int)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @contextmanager
    def spend(self, activity: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self.seconds[activity] += time.monotonic() - started
                self.counts[activity] += 1

    def take(self) -> list[tuple[str, float, int]]:
        """Returns and resets the times, so that a clock in another process can add them."""
        with self._lock:
            spent = [(name, seconds, self.counts[name]) for name, seconds in self.seconds.items()]
            self.seconds.clear()
            self.counts.clear()
        return spent

    def add(self, spent: Iterable[tuple[str, float, int]]) -> None:
        with self._lock:
            for name, seconds, count in spent:
                self.seconds[name] += seconds
                self.counts[name] += count

    def move(self, seconds: float, booked: str, actual: str) -> None:
        with self._lock:
            self.seconds[booked] -= seconds
            self.seconds[actual] += seconds
