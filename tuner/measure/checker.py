"""Keeps a bench's test data and its right outputs, and explains the verdicts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from tuner.errors import VariantError
from tuner.measure.dataset import Dataset
from tuner.measure.expected import Expected, comparable_outputs
from tuner.measure.reference import Reference
from tuner.measure.setup import Job
from tuner.measure.station import Shared
from tuner.measure.weakness import weakness
from tuner.measure.workload import Workload
from tuner.space.plan import Arrays, Plan
from tuner.system.shared_memory import SharedMemory


class Checker:
    """Publishes the data as `shared.dataset`. `capture` runs a plan and gives its outputs."""

    def __init__(
        self, shared: Shared, memory: SharedMemory, capture: Callable[[Plan, Dataset], Arrays]
    ) -> None:
        self._shared, self._memory, self._capture = shared, memory, capture
        self._setup = setup = shared.setup
        outputs = comparable_outputs(setup)
        self._reference = None if setup.reference is None else Reference(setup.reference, outputs)
        self._workload = Workload(setup, memory)
        # None until there is a reference.
        self.expected: Expected | None = None
        # The config whose output stands in for a missing reference.
        self.anchor: Job | None = None
        self.notes: list[str] = []

    def load(self, fresh: bool) -> None:
        was_widened, self.expected = bool(self.expected and self.expected.widened), None
        with self._shared.gate.on_host(), self._shared.clock.spend("reference"):
            self._shared.dataset = dataset = self._workload.dataset(fresh)
            if self._reference:
                self._expect(Expected(self._setup, self._memory, dataset, self._reference))
        if self.anchor and not self.expected:
            self.take_reference_from(self.anchor)
        if was_widened:
            self.widen()

    def _expect(self, expected: Expected) -> None:
        self.expected, self._shared.dataset = expected, expected.dataset

    def take_reference_from(self, job: Job) -> None:
        self._expect(self._expected_of(job[1]))
        self.anchor = job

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
        return self._capture(plan, self._workload.holding(dataset, inputs) if inputs else dataset)

    @contextmanager
    def _probing(self) -> Iterator[None]:
        # A kernel that serves as the reference takes the gate in its station's thread.
        gate = self._shared.gate.on_host() if self._reference else nullcontext()
        with gate, self._shared.clock.spend("tolerance"):
            yield

    def widen(self) -> bool:
        """Measures the tolerance. False where that was done, or the user has stated it."""
        assert self.expected
        with self._probing():
            widened = self.expected.widen()
        self._expect(self.expected)
        return widened

    def back_to_given_data(self) -> bool:
        """Where rescaling may have broken a relation, as of an array and its reciprocals."""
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
        return weakness(self.expected.dataset, not self._reference, has_scratch)

    def agreement(self, plans: Sequence[Plan]) -> str:
        """If wrong plans differ from the reference alone, that or the tolerance may be at fault."""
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
            return f"{finding} Mend whichever is wrong. If that is only rounding, pass {passing}."
        return f"{finding} They differ in NaN or infinite values, which no tolerance covers."
