"""What a user asks of a search: its options and own test data, and the tasks that follow."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tuner.errors import RequestError
from tuner.frontends.file_data import read_npy
from tuner.hardware.device import Device
from tuner.measure.energy import open_meter
from tuner.measure.setup import DEFAULT_TIMEOUT, Setup, require_fit
from tuner.objective import checked_objective, figure
from tuner.space import dtypes
from tuner.space.argument_types import as_array
from tuner.space.declarations import ExpressionLike
from tuner.space.domain import Domain
from tuner.space.layout import Arrangement, Layout, arrange, as_planned
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.space.problem import Problem
from tuner.space.reference import Answer
from tuner.space.size import Size
from tuner.space.size_range import SizeRange, is_range, parse_range
from tuner.space.space import BaseSpace, checked_dtype
from tuner.trial import Trial
from tuner.tuning.metrics import Metrics

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler as BaseSampler

InputLike = ArrayLike | os.PathLike[str]
_LEAST_WORKERS, _TRIALS_OF_A_WORKER = 4, 5


@dataclass(frozen=True, eq=False)
class Task:
    """One search to run: a space on a device, at a size or over a range."""

    problem: Problem
    domain: Domain
    setup: Setup
    metrics: Metrics
    # In a range search, `problem` has the largest of the sizes.
    range: SizeRange | None = None
    sizes: Sequence[Size] = ()


@dataclass(frozen=True)
class Options:
    """The arguments of `search` that are the same for every device and size."""

    dtype: DTypeLike | None = None
    inputs: Arrays = field(default_factory=dict)
    objective: str = "call"
    metrics: Mapping[str, ExpressionLike] = field(default_factory=dict)
    trials: int | None = None
    time: float | None = None
    memory: str | Sequence[str] | None = None
    set: Mapping[str, Any] | None = None
    sampler: "str | BaseSampler" = "model"
    timeout: float = DEFAULT_TIMEOUT
    seed: int | None = None
    fresh: bool = False
    db: str | os.PathLike[str] | None = None
    progress: bool | None = None
    on_trial: Callable[[Trial], object] | None = None

    @classmethod
    def from_arguments(cls, given: Mapping[str, Any]) -> Self:
        values = {each.name: given[each.name] for each in fields(cls)}
        values["metrics"] = metrics = given["metrics"] or {}
        of_metrics = [f"call:{name}" for name in metrics]
        values["objective"] = checked_objective(given["objective"], lambda: of_metrics)
        values["inputs"] = read_inputs(given["inputs"] or {})
        return cls(**values)

    @property
    def most_workers(self) -> int:
        """The model learns nothing from trials in flight, so a short search has fewer workers."""
        trials = self.trials or sys.maxsize
        by_model = max(_LEAST_WORKERS, trials // _TRIALS_OF_A_WORKER)
        return min(trials, by_model) if self.sampler == "model" else trials

    def with_budget_of(self, task: Task) -> Self:
        """A file's own budget counts if the user gave none."""
        stated, domain = task.problem.space.budget, task.domain
        if not stated or self.trials is not None or self.time is not None:
            return self
        listed = domain.listed
        configs = math.prod(map(len, domain.choices.values())) if listed is None else len(listed)
        trials = min(stated.get("trials", math.inf), stated.get("share", math.inf) * configs)
        return replace(
            self, time=stated.get("time"), trials=math.ceil(trials) if trials < math.inf else None
        )

    def size(self, space: BaseSpace, size: Any) -> Size | SizeRange:
        dtype = self.dtype
        if is_range(size):
            if self.inputs:
                raise RequestError("Your own test data has one size. Leave it out of a range.")
            return parse_range(space, size, dtype)
        if arranged := self._arranged(space, size):
            return arranged.size
        if dtype is None and any(a.dtype.name not in space.dtypes for a in self.inputs.values()):
            # Test data of another type, such as an 8-bit photograph, is converted.
            dtype = space.dtypes[0]
        try:
            return space.size(size, dtype, self.inputs)
        except RequestError:
            # The inputs may be incomplete, such as a colour image without a filter.
            if arranged := self._arranged(space, size, completes=True):
                return arranged.size
            raise

    def _arranged(self, space: BaseSpace, size: Any, completes: bool = False) -> Arrangement | None:
        """Reads test data as a call reads its arrays. `completes` supplies the missing ones."""
        names = {buffer.name for buffer in space.inputs}
        is_enough = self.inputs.keys() <= names if completes else self.inputs.keys() == names
        if not (space.arrange and self.inputs and is_enough):
            return None
        with suppress(RequestError):
            given = (self.inputs[b.name] for b in space.inputs if b.name in self.inputs)
            lead = next(given, None) if completes else None
            context = space.size(size, self.dtype or getattr(lead, "dtype", None)).context
            arrays = (self.inputs.get(b.name, space.buffer_plan(b, context)) for b in space.inputs)
            layouts = [Layout.in_c_order(x.shape, x.dtype, at) for at, x in enumerate(arrays)]
            arranged = arrange(space, layouts, size, {})
            if self.dtype is None or checked_dtype(self.dtype).name == arranged.size.dtype:
                return arranged
        return None

    def task(self, space: BaseSpace, size: Size | SizeRange, device: Device) -> Task:
        objective = checked_objective(self.objective)
        if isinstance(size, SizeRange):
            if figure(objective) or self.metrics:
                raise RequestError(
                    "A range is tuned for time alone. For energy or metrics, give single sizes."
                )
            sizes = size.sample(space, device)
            problems = (Problem(space, each, device, objective) for each in sizes)
            largest = max(problems, key=lambda each: sum(b.nbytes for b in each.buffers))
            return replace(self.task(space, largest.size, device), range=size, sizes=sizes)
        problem = Problem(space, size, device, objective)
        if isinstance(space.reference, Answer) and (self.inputs or not problem.is_default_size):
            raise RequestError(
                f"The expected outputs of {space.name} hold only for its own inputs. Leave out "
                "the size and the inputs, or give it a reference that computes."
            )
        arrays = self._test_data(problem)
        domain = problem.narrowed(self.set or {}, self.memory)
        setup = Setup.of(problem, arrays, self.timeout, self.seed)
        metrics = Metrics(problem, self.metrics)
        # On a cluster, the worker checks these, because only it knows its host.
        if not device.workers:
            require_fit(setup)
            if metrics.needs_energy:
                open_meter(device)
        return Task(problem, domain, setup, metrics)

    def _test_data(self, problem: Problem) -> Arrays:
        """The user's inputs, with the types and shapes of the problem's buffers."""
        given = [buffer for buffer in problem.buffers if buffer.name in self.inputs]
        arrays = {buffer.name: _converted(buffer, self.inputs[buffer.name]) for buffer in given}
        if arranged := self._arranged(problem.space, problem.size.dims):
            views = zip(given, arranged.inputs, strict=True)
            inputs = [np.asarray(self.inputs[buffer.name], order="C") for buffer in given]
            arrays = {b.name: as_planned(b, x.view(inputs[x.position])) for b, x in views}
        return arrays


def read_inputs(given: Mapping[str, InputLike]) -> Arrays:
    arrays = {}
    for name, value in given.items():
        read = read_npy(Path(value)) if isinstance(value, str | os.PathLike) else value
        array = as_array(f"inputs[{name!r}]", read)
        if array.dtype.kind not in "biufc" and not array.dtype.names:
            raise RequestError(f"The input {name} holds {array.dtype}. Give an array of numbers.")
        arrays[name] = array
    return arrays


def _converted(buffer: BufferPlan, array: Array) -> Array:
    if (own := dtypes.as_test_data(array, buffer.dtype)) is None:
        hint = dtypes.advice(array.dtype, [buffer.dtype])
        raise RequestError(f"The input {buffer.name} is {array.dtype}, not {buffer.dtype}. {hint}")
    return own
