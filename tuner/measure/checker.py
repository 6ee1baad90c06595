"""Keeps the test data and what is expected of it up to date, as a search goes on."""

import operator
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tuner.errors import VariantError
from tuner.measure.cases import Case
from tuner.measure.client import SharedState
from tuner.measure.data import DataGenerator, Dataset, add_special_values
from tuner.measure.expected import (
    ByBounds,
    ByPlainKernel,
    ByVerify,
    Expected,
    ResultsOf,
    comparable_outputs,
    weakness,
)
from tuner.measure.reference_calls import Capture, FunctionReference, KernelReference, Reference
from tuner.measure.setup import Job
from tuner.space.plan import Arrays, Plan
from tuner.space.reference import ReferencePlan
from tuner.system import cache
from tuner.system.shared_memory import SharedMemory

# A quicker reference is not worth the disk.
_WORTH_KEEPING_SECONDS = 1.0
_MOST_KEPT_BYTES, _MOST_KEPT_BYTES_IN_ALL = 2**29, 2**31


class Checker:
    """Keeps `shared.dataset` up to date. `capture` runs a plan and returns its outputs."""

    def __init__(
        self, shared: SharedState, memory: SharedMemory, capture: Capture, rng: np.random.Generator
    ) -> None:
        self._shared, self._memory, self._capture = shared, memory, capture
        self._setup = setup = shared.setup
        comparable_outputs(setup)
        self._rng = rng
        self._generator = DataGenerator(setup, memory, rng)
        # None until there is a reference.
        self.expected: Expected | None = None
        # Without a reference, this config's outputs serve as one.
        self.reference_job: Job | None = None
        # The key under which the present reference was found in the cache, if it was.
        self._kept_under = ""
        self._least_rtol = 0.0
        # Whether the present data has the user's arrays with other values.
        self.is_rescaled = False
        # How long the reference took on the present data.
        self.reference_seconds = 0.0
        self.notes: list[str] = []

    def load(self, fresh: bool, key: str = "") -> None:
        """Makes new test data, with each scalar at its default.

        With a `key`, a slow reference's inputs and outputs are kept in the cache, so that a resumed
        search starts at once. A run-off computes them anew, and so does a trial that seems wrong.
        """
        self.is_rescaled = fresh and bool(self._setup.given)
        key = key if callable(self._setup.reference) and not self._setup.verify else ""
        with self._shared.locks.for_host_work(), self._shared.clock.spend("data"):
            # Made in any case, or a seed would give the run-off the data that was kept.
            dataset = self._generator.dataset(fresh)
            kept_inputs, kept_outputs = _read_kept(key) if key else ({}, {})
            for name, array in kept_inputs.items():
                dataset.inputs[name].open(writable=True)[...] = array

        def results_of(compute: Callable[[], Arrays]) -> Arrays:
            started = time.monotonic()
            results = kept_outputs or compute()
            if key and time.monotonic() > started + _WORTH_KEEPING_SECONDS:
                inputs = dataset.open_inputs()
                _keep(key, {n: x for n, x in inputs.items() if n not in self._setup.given}, results)
            return results

        self._use(dataset, results_of)
        if kept_outputs and self.expected:
            self._kept_under, self.expected.is_worth_widening = key, False
            self.reference_seconds = _WORTH_KEEPING_SECONDS

    def load_case(self, case: Case) -> bool:
        """Makes a case's test data. Returns False if that is just the ordinary data."""
        with self._shared.locks.for_host_work(), self._shared.clock.spend("data"):
            dataset = self._generator.dataset()
            dataset = replace(dataset, scalars={**dataset.scalars, **case.scalars})
            if case.change:
                altered = [dataset.change(name, case.change, self._rng) for name in case.changed]
                if not any(altered):
                    return False
        self._least_rtol = case.least_rtol
        if case.special_values:
            self._use_special_values(dataset, case)
            return True
        # Without a reference, a promised case falls back on a config if the baseline cannot run.
        plans = [case.baseline, *case.plans.values()] if case.is_promised else [case.baseline]
        for plan in plans[:-1]:
            with suppress(VariantError):
                self.reference_job = {}, plan
                self._use(dataset)
                return True
        self.reference_job = {}, plans[-1]
        self._use(dataset)
        return True

    def _use_special_values(self, dataset: Dataset, case: Case) -> None:
        with self._shared.clock.spend("reference"):
            rng = np.random.default_rng(self._setup.seed)
            add_special_values(dataset, rng, only_finite=case.special_values == "finite")
            kernel = ReferencePlan.of_a_config(case.baseline)
            reference = KernelReference(kernel, dataset, self._generator, self._capture)
            self._expect(ByPlainKernel(self._memory, dataset, reference))

    def _plain_dataset(self) -> Dataset:
        assert self._shared.dataset
        needs_all_values = not self._setup.verify
        return replace(
            self._shared.dataset, bounds={}, verifier=None, needs_all_values=needs_all_values
        )

    def _use(self, dataset: Dataset, results_of: ResultsOf = operator.call) -> None:
        self._kept_under = ""
        was_widened, self.expected = bool(self.expected and self.expected.widened), None
        self._shared.dataset, stated = dataset, self._setup.reference
        started = time.monotonic()
        if stated is not None:
            with self._running_the_reference("reference"):
                self._expect(self._expected_of(stated, results_of))
        elif self.reference_job:
            self.take_reference_from(self.reference_job)
        self.reference_seconds = time.monotonic() - started
        if was_widened:
            self.widen()

    def _expect(self, expected: Expected) -> None:
        self.expected, self._shared.dataset = expected, expected.dataset

    def _expected_of(
        self, stated: Callable[..., Any] | ReferencePlan, results_of: ResultsOf = operator.call
    ) -> Expected:
        setup, dataset = self._setup, self._plain_dataset()
        reference: Reference = (
            KernelReference(stated, dataset, self._generator, self._capture)
            if isinstance(stated, ReferencePlan)
            else FunctionReference(setup, stated, dataset.scalars)
        )
        if setup.verify:
            return ByVerify(setup, dataset, reference)
        return ByBounds(setup, self._memory, dataset, reference, results_of, self._least_rtol)

    def take_reference_from(self, job: Job) -> None:
        self._expect(self._expected_of_a_config(job[1]))
        self.reference_job = job

    def _expected_of_a_config(self, plan: Plan) -> Expected:
        expected = self._expected_of(ReferencePlan.of_a_config(plan))
        criterion = expected.dataset.criterion()
        if isinstance(expected, ByVerify) and (error := criterion.error(expected.returned)):
            raise VariantError("wrong", error)
        for name, bounds in criterion.bounds.items():
            if np.isnan(bounds.low).all():
                raise VariantError(
                    "wrong", f"Every value of {name} is NaN. If that is right, give a reference."
                )
        return expected

    @contextmanager
    def _running_the_reference(self, activity: str) -> Iterator[None]:
        # If a kernel is the reference, its worker's thread takes the lock instead.
        on_host = callable(self._setup.reference)
        locks = self._shared.locks.for_host_work() if on_host else nullcontext()
        with locks, self._shared.clock.spend(activity):
            yield

    def widen(self) -> bool:
        """Measures the full tolerance. Returns False if that is done, or the user stated one."""
        assert self.expected
        if self._kept_under:
            # The reference may depend on something that its key misses, such as a file.
            cache.forget(_entry(self._kept_under))
            self._use(self._plain_dataset())
            return True
        with self._running_the_reference("tolerance"):
            widened = self.expected.widen()
        self._expect(self.expected)
        return widened

    def may_be_invalid(self, case: Case) -> bool:
        """Whether the case's data may break a rule of the user's that a right kernel relies on."""
        assert self.expected
        if not case.is_invented:
            return False
        if not self.expected.is_finite():
            return True
        return bool(case.change and self._derived_input())

    def _derived_input(self) -> str:
        """An input that the reference ignores. It may be derived from another, such as 1 / x."""
        assert self.expected
        if len(self._setup.given) < 2 and not self._setup.fill:
            return ""
        with self._running_the_reference("tolerance"):
            return self.expected.ignored_input()

    def back_to_given_data(self) -> bool:
        """Stops rescaling the user's arrays if one may be derived from another."""
        name = self._derived_input() if self.is_rescaled else ""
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
        return weakness(self.expected.dataset, self._setup.reference is None, has_scratch)

    def agreement(self, plans: Sequence[Plan]) -> str:
        """Returns a note if the rejected plans all agree, as the reference may then be wrong."""
        if not (plans and self._setup.reference and self.expected) or self._setup.verify:
            return ""
        try:
            results = [self._capture(plan, self._plain_dataset()) for plan in plans]
            first = self._expected_of_a_config(plans[0])
        except VariantError:
            return ""
        if self.expected.admits(results[0]) or not all(map(first.admits, results[1:])):
            return ""
        finding = (
            f"The {len(plans)} configs that were compared agree with each other, and not with the "
            "reference."
            if len(plans) > 1
            else "The kernel and the reference disagree."
        )
        return f"{finding} {self.expected.advice(results)}"


def _entry(key: str) -> str:
    return f"references/{key}.npz"


def _read_kept(key: str) -> tuple[Arrays, Arrays]:
    """A kept reference's inputs and outputs. Both are empty if the entry is missing or damaged."""
    parts: dict[str, Arrays] = {"in": {}, "out": {}}
    try:
        with cache.path_of(_entry(key)).open("rb") as stored, np.load(stored) as file:
            for label, array in file.items():
                part, _, name = label.partition(" ")
                parts[part][name] = array
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return {}, {}
    return parts["in"], parts["out"]


def _keep(key: str, inputs: Arrays, outputs: Arrays) -> None:
    arrays: dict[str, Any] = {f"in {name}": array for name, array in inputs.items()}
    arrays |= {f"out {name}": array for name, array in outputs.items()}
    if sum(array.nbytes for array in arrays.values()) <= _MOST_KEPT_BYTES:
        # Straight into the file, because the arrays are large. Its checksums show any damage.
        path = cache.path_of(_entry(key))
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **arrays)
        cache.trim("references", _MOST_KEPT_BYTES_IN_ALL)
