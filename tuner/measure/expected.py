"""What counts as right for one set of test data, and whether a wrong kernel could pass that."""

import operator
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tuner.errors import RequestError, UsersCodeError, suggestion
from tuner.measure import tolerance
from tuner.measure.data import Dataset, users_code
from tuner.measure.reference_calls import Reference
from tuner.measure.setup import Setup
from tuner.measure.tolerance import Rounding, RoundingEstimator, rounding_from_shapes
from tuner.space.criterion import Bounds
from tuner.space.dtypes import as_numbers, column_plans, columns, comparable, has_floats, is_uniform
from tuner.space.plan import Array, Arrays, BufferPlan
from tuner.system.shared_memory import SharedArray, SharedMemory

# Gets a function that computes the reference's results. It may keep those, or supply its own.
ResultsOf = Callable[[Callable[[], Arrays]], Arrays]

_QUICK_SECONDS = 0.1
# Up to this share of wrong values, `mismatches` is suggested.
_FEW = 0.01

# The usual data tests the accuracy. On special values, a result only has to be about right.
_ROUGHLY = 2.0**-10
_NUDGE, _NUDGES, _NUDGE_FACTOR = 2.0**-18, 3, 8

_SAMPLE_SIZE = 4096


def comparable_outputs(setup: Setup) -> list[BufferPlan]:
    """The columns of the outputs."""
    outputs = column_plans(setup.outputs)
    for buffer in outputs:
        number = comparable(buffer.dtype)
        if number.kind not in "iuf" or number.itemsize > 8:
            raise RequestError(
                f"The output {buffer.name} has the dtype {buffer.dtype}, which cannot be "
                "compared. Use numbers of up to 64 bits, or a struct of those."
            )
    names = [path for buffer in outputs for path in tolerance.enclosing(buffer.name)]
    for keyword, stated in (("rtol", setup.rtol), ("atol", setup.atol)):
        if isinstance(stated, Mapping) and (unknown := [x for x in stated if x not in names]):
            hint = suggestion(unknown[0], dict.fromkeys(names))
            raise RequestError(
                f"{keyword} names {unknown[0]!r}, which is not compared on its own. {hint}"
            )
    return outputs


class Expected:
    """What counts as right. Its `dataset` has all that a worker needs to judge a run."""

    # Whether measuring the full tolerance early would pay, and whether it has been measured.
    is_worth_widening = widened = False

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def widen(self) -> bool:
        """Measures the full tolerance. Returns False if nothing was left to measure."""
        return False

    def ignored_input(self) -> str:
        return ""

    def is_finite(self) -> bool:
        return all(
            np.isfinite(each.high).all() for each in self.dataset.criterion().bounds.values()
        )

    def admits(self, outputs: Arrays) -> bool:
        def is_right() -> bool:
            return not self.dataset.criterion().error(outputs)

        return is_right() or (self.widen() and is_right())

    def advice(self, results: Sequence[Arrays]) -> str:
        """Says what to do about `results`, which agree with each other and were rejected."""
        return "Fix whichever is wrong."


class ByVerify(Expected):
    """The user's function gets each run's outputs beside whatever the reference returned."""

    def __init__(self, setup: Setup, dataset: Dataset, reference: Reference) -> None:
        assert setup.verify
        self._verify = setup.with_names(setup.verify, 2, dataset.scalars)
        self._outputs = setup.outputs
        # The user's function need not be safe for the threads of several workers.
        self._lock = threading.Lock()
        inputs = reference.arguments(dataset.open_inputs())
        with _naming_random_inputs(setup):
            self.returned = reference.outputs(inputs)
        # A function that accepts any garbage cannot be left to say which values count.
        garbage = {b.name: np.ndarray(b.shape, b.dtype, b"\x7b" * b.nbytes) for b in self._outputs}
        is_blind = not self._error(garbage)
        super().__init__(replace(dataset, verifier=self._error, needs_all_values=is_blind))

    def _error(self, outputs: Arrays) -> str:
        got = tuple(outputs[buffer.name].copy() for buffer in self._outputs)
        # Copies, because a function that sorts may do so in place.
        expected = tuple(
            x.copy() if isinstance(x, np.ndarray) else x for x in self.returned.values()
        )
        try:
            with self._lock, np.errstate(all="ignore"):
                if len(got) == 1:
                    verdict: Any = self._verify(got[0], expected[0])
                else:
                    verdict = self._verify(got, expected)
        except Exception as error:
            return f"verify raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if np.asarray(verdict).dtype.kind not in "biu":
            raise RequestError(
                f"verify returned {type(verdict).__name__}. Let it return True if the outputs are "
                "right, and False if they are not."
            )
        return "" if np.all(verdict) else "verify returned False."


@contextmanager
def _naming_random_inputs(setup: Setup) -> Iterator[None]:
    try:
        yield
    except UsersCodeError as error:
        if not (names := ", ".join(buffer.name for buffer in setup.random_inputs)):
            raise
        raise UsersCodeError(
            f"{error} cltune filled {names} with random values. If those are not valid, give "
            "the Buffer a fill=, or give the search inputs= (--input)."
        ) from error


class ByBounds(Expected):
    """The reference's outputs, and the bounds around them.

    The bounds start narrow, from the shapes alone, and most right kernels stay within them. When a
    value lies outside, `widen` measures the full tolerance before the kernel is judged.
    """

    def __init__(
        self,
        setup: Setup,
        memory: SharedMemory,
        dataset: Dataset,
        reference: Reference,
        results_of: ResultsOf = operator.call,
        least_rtol: float = 0,
    ) -> None:
        super().__init__(dataset)
        self._least_rtol = least_rtol
        self._memory, self._buffers = memory, column_plans(setup.buffers)
        arrays = dataset.open_inputs()
        inputs, started = columns(arrays), time.monotonic()
        with _naming_random_inputs(setup):
            results = results_of(lambda: reference(reference.arguments(inputs)))
        seconds = time.monotonic() - started
        outputs = [buffer for buffer in comparable_outputs(setup) if buffer.name in results]
        atol = setup.atol
        if callable(atol):
            with users_code("atol"):
                atol = setup.with_names(atol, len(arrays), dataset.scalars)(*arrays.values())
        self._stated = {b.name: tolerance.stated(setup, atol, b) for b in outputs}
        automatic = [buffer for buffer in outputs if self._stated[buffer.name] is None]
        self._unmeasured = automatic if any(map(has_floats, outputs)) else []
        # Keep copies, because a reference may return the same array from every call.
        keep = bool(self._unmeasured or setup.given)
        self._exact = {name: as_numbers(x.copy() if keep else x) for name, x in results.items()}
        self._estimator = RoundingEstimator(reference, inputs, self._exact)
        self._set_bounds({b: rounding_from_shapes(b, self._buffers) for b in outputs})
        # Results of both signs suggest cancellation.
        samples = (self._exact[buffer.name][::97] for buffer in self._unmeasured)
        is_quick = seconds < _QUICK_SECONDS
        self.is_worth_widening = is_quick and any(x.min() < 0 < x.max() for x in samples)

    def widen(self) -> bool:
        outputs, self._unmeasured = self._unmeasured, []
        if outputs:
            measured = self._estimator.measure(outputs, self._buffers)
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
            if self._least_rtol and dtype.kind == "f":
                tolerance.allow_at_least(bounds, exact, self._least_rtol)
        self.dataset = replace(self.dataset, bounds=pairs)

    def ignored_input(self) -> str:
        return self._estimator.ignored_input()

    def advice(self, results: Sequence[Arrays]) -> str:
        needs, found = {}, [columns(result) for result in results]
        for name, exact in self._exact.items():
            need = tolerance.passing(exact, [as_numbers(each[name]) for each in found])
            if need is None:
                return "They differ in NaN or infinite values, which no tolerance covers."
            needs[name] = need
        if own := self.dataset.allowance.advice:
            return f"{super().advice(results)} {own}"
        words = []
        for position, keyword in enumerate(("rtol", "atol")):
            amounts = {name: need[position] for name, need in needs.items() if any(need)}
            if any(amounts.values()):
                alone = len(needs) == 1
                words.append(f"{keyword}={next(iter(amounts.values())) if alone else amounts}")
        advice = f"{super().advice(results)} If that is only rounding, pass {', '.join(words)}."
        bounds = self.dataset.criterion().bounds
        share = max(x.share_outside(each[name]) for name, x in bounds.items() for each in found)
        if share < _FEW:
            wanted = tolerance.rounded_up(2 * share)
            advice += (
                f" If a few values may flip, as at a threshold, pass mismatches={wanted} instead."
            )
        return advice


class ByPlainKernel(Expected):
    """For special values, the baseline decides. A user's reference may treat NaN in another way.

    The bounds start exact. `widen` then allows for results that hang on the last bit, such as the
    sine of a huge number or a sum in which huge numbers cancel.
    """

    def __init__(self, memory: SharedMemory, dataset: Dataset, reference: Reference) -> None:
        super().__init__(dataset)
        self._memory, self._reference = memory, reference
        self._inputs = columns(dataset.open_inputs())
        self._exact, self._is_final = self._results(self._inputs), False
        self._set_bounds({name: (exact, exact) for name, exact in self._exact.items()})

    def _results(self, inputs: Arrays) -> Arrays:
        return {name: as_numbers(each) for name, each in self._reference(inputs).items()}

    def _set_bounds(self, ranges: dict[str, tuple[Array, Array]]) -> None:
        pairs = {}
        for name, (low, high) in ranges.items():
            shared_low = self._shared(low)
            pairs[name] = shared_low, shared_low if high is low else self._shared(high)
        self.dataset = replace(self.dataset, bounds=pairs)

    def _shared(self, bound: Array) -> SharedArray:
        shared = self._memory.allocate(bound.shape, bound.dtype)
        shared.open(writable=True)[:] = bound
        return shared

    @np.errstate(all="ignore")
    def widen(self) -> bool:
        if self._is_final:
            return False
        self._is_final, rng = True, np.random.default_rng(0)
        # Integer results of integers are exact.
        kinds = "fiu" if any(x.dtype.kind == "f" for x in self._exact.values()) else "f"
        ranges = {name: (exact, exact) for name, exact in self._exact.items()}
        for _ in range(_NUDGES):
            inputs = {
                n: _nudged(x, rng) if x.dtype.kind in kinds else x for n, x in self._inputs.items()
            }
            for name, result in self._results(inputs).items():
                ranges[name] = np.fmin(ranges[name][0], result), np.fmax(ranges[name][1], result)
        self._set_bounds({name: _with_slack(self._exact[name], *x) for name, x in ranges.items()})
        return True


def _nudged(array: Array, rng: np.random.Generator) -> Array:
    shares = _NUDGE * rng.random(array.shape, np.float32)
    if array.dtype.kind != "f":
        return np.asarray(array - (array * shares).astype(array.dtype))
    return np.asarray(array * (1 - _NUDGE + 2 * shares.astype(float)), array.dtype)


def _with_slack(exact: Array, low: Array, high: Array) -> tuple[Array, Array]:
    if exact.dtype.kind != "f":
        # An integer that a nudge moves was made from a float, and may have wrapped.
        facts, is_steady = np.iinfo(exact.dtype), low == high
        return np.where(is_steady, low, facts.min), np.where(is_steady, high, facts.max)
    is_finite = np.isfinite(exact)
    typical = np.median(np.abs(exact[is_finite])) if is_finite.any() else 0
    slack = _NUDGE_FACTOR * (high - low) + _ROUGHLY * np.maximum(np.abs(exact), typical)
    slack += np.finfo(exact.dtype).tiny
    return np.where(is_finite, low - slack, exact), np.where(is_finite, high + slack, exact)


def weakness(dataset: Dataset, by_kernel: bool, has_scratch: bool) -> str:
    """Returns a note if a wrong kernel could pass. With `by_kernel`, a config is the reference."""
    causes = [*_of_inputs(dataset, has_scratch)] or [*_of_outputs(dataset, by_kernel)]
    return f"The check is weak: {'; '.join(causes)}." if causes else ""


def _of_inputs(dataset: Dataset, has_scratch: bool) -> Iterator[str]:
    arrays = dataset.open_inputs()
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
    if dataset.verifier and dataset.needs_all_values:
        yield "verify accepts outputs that hold only garbage, so let it compare them"
    inputs = dataset.open_inputs()
    # One field of a struct may well be constant, or stay as it is.
    whole = {name: x for name, x in dataset.criterion().bounds.items() if "." not in name}
    for name, bounds in whole.items():
        if by_kernel and (count := np.count_nonzero(np.isnan(bounds.low))):
            yield f"{count:,} values of {name} are NaN in the first config, so give a reference"
        elif name in inputs and bounds.holds(inputs[name]):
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
