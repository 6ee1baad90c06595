"""Holds the expected outputs for the test data, and warns when that data proves little."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from tuner.errors import RequestError, UsersCodeError, VariantError
from tuner.measure import tolerance
from tuner.measure.client import SharedState
from tuner.measure.data import DataGenerator, Dataset, Reference, users_code
from tuner.measure.setup import Job, Setup
from tuner.measure.tolerance import Evaluate, Rounding, RoundingEstimator, rounding_from_shapes
from tuner.space.bounds import Bounds, as_numbers, comparable, holds_floats, is_uniform
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.system.shared_memory import SharedMemory

_QUICK_SECONDS = 0.1
_SAMPLE_SIZE = 4096


def comparable_outputs(setup: Setup) -> list[BufferPlan]:
    outputs = [buffer for buffer in setup.buffers if buffer.is_output]
    for buffer in outputs:
        number = comparable(buffer.dtype)
        if number.kind not in "iuf" or number.itemsize > 8 or not is_uniform(buffer.dtype):
            raise RequestError(
                f"The output {buffer.name} has the dtype {buffer.dtype}, which cannot be "
                "compared. Use numbers of one type, up to 64 bits."
            )
    return outputs


class Expected:
    """The reference's outputs for one set of test data, and the bounds around them.

    The bounds start narrow, from the shapes alone, and most right kernels stay within them. When a
    value lies outside, `widen` measures the full tolerance before the kernel is judged.
    """

    def __init__(
        self, setup: Setup, memory: SharedMemory, dataset: Dataset, evaluate: Evaluate
    ) -> None:
        self._setup, self._memory, self.dataset = setup, memory, dataset
        self._outputs = comparable_outputs(setup)
        inputs = {name: shared.open() for name, shared in dataset.inputs.items()}
        started = time.monotonic()
        results = self._first_results(evaluate, inputs)
        self._seconds, self.widened = time.monotonic() - started, False
        atol = setup.atol
        if callable(atol):
            with users_code("atol"):
                atol = setup.with_dims(atol)(*inputs.values())
        self._stated = {b.name: tolerance.stated(setup, atol, b) for b in self._outputs}
        automatic = [buffer for buffer in self._outputs if self._stated[buffer.name] is None]
        self._unmeasured = automatic if any(map(holds_floats, self._outputs)) else []
        # Keep copies, because a reference may return the same array from every call.
        keep = bool(self._unmeasured or setup.given)
        self._exact = {name: as_numbers(x.copy() if keep else x) for name, x in results.items()}
        self._estimator = RoundingEstimator(evaluate, inputs, self._exact)
        self._set_bounds(
            {buffer: rounding_from_shapes(buffer, setup.buffers) for buffer in self._outputs}
        )

    def _first_results(self, evaluate: Evaluate, inputs: Arrays) -> Arrays:
        try:
            return evaluate(
                evaluate.arguments(inputs) if isinstance(evaluate, Reference) else inputs
            )
        except UsersCodeError as error:
            if not (names := ", ".join(buffer.name for buffer in self._setup.random_inputs)):
                raise
            raise UsersCodeError(
                f"{error} cltune filled {names} with random values. If those are not valid, give "
                "the Buffer a fill=, or give the search inputs= (--input)."
            ) from error

    @property
    def is_worth_widening(self) -> bool:
        """True if the reference is quick, and results of both signs suggest cancellation."""
        samples = (self._exact[buffer.name][::97] for buffer in self._unmeasured)
        return self._seconds < _QUICK_SECONDS and any(x.min() < 0 < x.max() for x in samples)

    def widen(self) -> bool:
        """Measures the full tolerance. Returns False if nothing was left to measure."""
        outputs, self._unmeasured = self._unmeasured, []
        if outputs:
            measured = self._estimator.measure(outputs, self._setup.buffers)
            self._set_bounds(dict(zip(outputs, measured, strict=True)))
            self.widened = True
        return bool(outputs)

    def _set_bounds(self, roundings: Mapping[BufferPlan, Rounding]) -> None:
        pairs = dict(self.dataset.bounds)
        for buffer, rounding in roundings.items():
            exact, dtype = self._exact[buffer.name], comparable(buffer.dtype)
            # Use new arrays, because a running trial may be comparing with the old ones.
            low, high = (self._memory.allocate(exact.shape, dtype) for _ in range(2))
            pairs[buffer.name] = (low, high)
            bounds = Bounds(low.open(writable=True), high.open(writable=True))
            if stated := self._stated[buffer.name]:
                with users_code("rtol or atol"):
                    tolerance.fill_stated(bounds, exact, *stated)
            else:
                tolerance.fill_automatic(bounds, exact, rounding)
        self.dataset = replace(self.dataset, bounds=pairs)

    def ignored_input(self) -> str:
        return self._estimator.ignored_input()

    def admits(self, outputs: Arrays) -> bool:
        def within() -> bool:
            return all(b.holds(outputs[name]) for name, b in self.dataset.open_bounds().items())

        return within() or (self.widen() and within())

    def passing_tolerance(self, results: Sequence[Arrays]) -> str:
        """Returns the rtol and atol under which all `results` would pass, as text, or ""."""
        needs = {}
        for name, exact in self._exact.items():
            need = tolerance.passing(exact, [as_numbers(result[name]) for result in results])
            if need is None:
                return ""
            needs[name] = need
        words = []
        for position, keyword in enumerate(("rtol", "atol")):
            amounts = {name: need[position] for name, need in needs.items() if any(need)}
            if any(amounts.values()):
                alone = len(needs) == 1
                words.append(f"{keyword}={next(iter(amounts.values())) if alone else amounts}")
        return ", ".join(words)


class Checker:
    """Keeps `shared.dataset` up to date. `capture` runs a plan and returns its outputs."""

    def __init__(
        self, shared: SharedState, memory: SharedMemory, capture: Callable[[Plan, Dataset], Arrays]
    ) -> None:
        self._shared, self._memory, self._capture = shared, memory, capture
        self._setup = setup = shared.setup
        outputs = comparable_outputs(setup)
        self._reference = (
            None
            if setup.reference is None
            else Reference(setup.with_dims(setup.reference), outputs)
        )
        self._generator = DataGenerator(setup, memory)
        # None until there is a reference.
        self.expected: Expected | None = None
        # Without a reference function, this config's outputs serve as the reference.
        self.reference_job: Job | None = None
        self.notes: list[str] = []

    def load(self, fresh: bool) -> None:
        was_widened, self.expected = bool(self.expected and self.expected.widened), None
        with self._shared.locks.for_host_work(), self._shared.clock.spend("reference"):
            self._shared.dataset = dataset = self._generator.dataset(fresh)
            if self._reference:
                self._expect(Expected(self._setup, self._memory, dataset, self._reference))
        if self.reference_job and not self.expected:
            self.take_reference_from(self.reference_job)
        if was_widened:
            self.widen()

    def _expect(self, expected: Expected) -> None:
        self.expected, self._shared.dataset = expected, expected.dataset

    def take_reference_from(self, job: Job) -> None:
        self._expect(self._expected_of(job[1]))
        self.reference_job = job

    def _expected_of(self, plan: Plan) -> Expected:
        assert self._shared.dataset
        dataset = replace(self._shared.dataset, bounds={})
        expected = Expected(self._setup, self._memory, dataset, partial(self._outputs_of, plan))
        for name, bounds in expected.dataset.open_bounds().items():
            if np.isnan(bounds.low).all():
                raise VariantError(
                    "wrong", f"Every value of {name} is NaN. If that is right, give a reference."
                )
        return expected

    def _outputs_of(self, plan: Plan, inputs: Arrays | None = None) -> Arrays:
        assert self._shared.dataset
        dataset = replace(self._shared.dataset, bounds={})
        return self._capture(plan, self._generator.holding(dataset, inputs) if inputs else dataset)

    @contextmanager
    def _probing(self) -> Iterator[None]:
        # If a kernel is the reference, its worker's thread takes the lock instead.
        locks = self._shared.locks.for_host_work() if self._reference else nullcontext()
        with locks, self._shared.clock.spend("tolerance"):
            yield

    def widen(self) -> bool:
        """Measures the full tolerance. Returns False if that is done, or the user stated one."""
        assert self.expected
        with self._probing():
            widened = self.expected.widen()
        self._expect(self.expected)
        return widened

    def back_to_given_data(self) -> bool:
        """Stops rescaling the user's arrays if one may be derived from another, such as 1 / x."""
        assert self.expected
        with self._probing():
            name = len(self._setup.given) > 1 and self.expected.ignored_input()
        if name:
            self.notes.append(
                f"The reference ignores {name}, which may be derived from your other inputs. So "
                "the run-off used them as given, and did not rescale them."
            )
            self.load(fresh=False)
        return bool(name)

    def weakness(self, plans: Sequence[Plan]) -> str:
        buffers = (buffer for plan in plans for buffer in plan.buffers)
        has_scratch = any(buffer.role == "scratch" and not buffer.zeroed for buffer in buffers)
        if not self.expected:
            return ""
        return _weakness(self.expected.dataset, not self._reference, has_scratch)

    def agreement(self, plans: Sequence[Plan]) -> str:
        """Returns a note if the rejected plans all agree, as the reference may then be wrong."""
        if not (plans and self._reference and self.expected):
            return ""
        try:
            results = [self._outputs_of(plan) for plan in plans]
            first = self._expected_of(plans[0])
        except VariantError:
            return ""
        if self.expected.admits(results[0]) or not all(map(first.admits, results[1:])):
            return ""
        finding = (
            f"The {len(plans)} configs that were compared agree with each other, and not with the "
            "reference."
            if plans[1:]
            else "The kernel and the reference disagree."
        )
        if passing := self.expected.passing_tolerance(results):
            return f"{finding} Fix whichever is wrong. If that is only rounding, pass {passing}."
        return f"{finding} They differ in NaN or infinite values, which no tolerance covers."


def _weakness(dataset: Dataset, by_kernel: bool, has_scratch: bool) -> str:
    """Returns a note if a wrong kernel could pass. With `by_kernel`, a config is the reference."""
    causes = [*_of_inputs(dataset, has_scratch)] or [*_of_outputs(dataset, by_kernel)]
    return f"The check is weak: {'; '.join(causes)}." if causes else ""


def _of_inputs(dataset: Dataset, has_scratch: bool) -> Iterator[str]:
    arrays = {name: shared.open() for name, shared in dataset.inputs.items()}
    arrays = {n: as_numbers(x) for n, x in arrays.items() if x.size > 1 and is_uniform(x.dtype)}
    constant = [name for name, x in arrays.items() if _one_value_fits(x, x)]
    read = [buffer.name for buffer in dataset.buffers if buffer.role == "in"]
    # Zeros are normal for an in-place array that the kernel adds to, so those are not reported.
    for name in constant:
        if len(constant) == len(arrays) or (name in read and not arrays[name][0]):
            value = "the same" if arrays[name][0] else "0"
            yield f"every value of {name} is {value}, so give it varied data"
    if has_scratch and dataset.inputs and not dataset.scalable:
        yield (
            "cltune cannot vary your integer inputs, so a result that an earlier call left in a "
            "scratch buffer would pass"
        )


def _of_outputs(dataset: Dataset, by_kernel: bool) -> Iterator[str]:
    for name, bounds in dataset.open_bounds().items():
        if by_kernel and (count := np.count_nonzero(np.isnan(bounds.low))):
            yield f"{count:,} values of {name} are NaN in the first config, so give a reference"
        elif name in dataset.inputs and bounds.holds(dataset.inputs[name].open()):
            yield f"a kernel that leaves {name} as it is would pass, so give other data"
        elif _is_trivial(bounds):
            yield (
                f"a kernel that fills {name} with one constant would pass, so give other data or a "
                "tighter tolerance"
            )


def _is_trivial(bounds: Bounds) -> bool:
    if bounds.low.size == 1:
        return not (bounds.low[0] > 0 or bounds.high[0] < 0)
    return _one_value_fits(bounds.low, bounds.high)


def _one_value_fits(low: Array, high: Array) -> bool:
    """Whether one constant lies within all bounds, ignoring NaNs. Tries a small sample first."""
    steps = (low.size // _SAMPLE_SIZE + 1, 1)
    return all(not np.fmax.reduce(low[::step]) > np.fmin.reduce(high[::step]) for step in steps)
