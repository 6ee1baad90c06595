"""The right outputs for one set of test data, and the bounds that follow from them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tuner.errors import RequestError, UsersCodeError
from tuner.measure import tolerance
from tuner.measure.dataset import Dataset
from tuner.measure.reference import Reference, users_code
from tuner.measure.rounding import Evaluate, Probes, Rounding, guessed
from tuner.measure.setup import Setup
from tuner.space.bounds import Bounds, as_numbers, comparable, holds_floats, is_uniform
from tuner.space.plan import Arrays, BufferPlan
from tuner.system.shared_memory import SharedMemory

_QUICK_SECONDS = 0.1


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
    """`dataset` starts with the part of the tolerance that needs no measuring.

    Most right kernels stay within that. `widen` measures the rest once a value lies outside, so
    the verdicts are those of the whole tolerance.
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
                atol = atol(*inputs.values())
        self._stated = {b.name: tolerance.stated(setup, atol, b) for b in self._outputs}
        automatic = [buffer for buffer in self._outputs if self._stated[buffer.name] is None]
        self._unmeasured = automatic if any(map(holds_floats, self._outputs)) else []
        # Copies, since a reference may hand out the same array at each call.
        keep = bool(self._unmeasured or setup.given)
        self._exact = {name: as_numbers(x.copy() if keep else x) for name, x in results.items()}
        self._probes = Probes(evaluate, inputs, self._exact)
        self._set_bounds({buffer: guessed(buffer, setup.buffers) for buffer in self._outputs})

    def _first_results(self, evaluate: Evaluate, inputs: Arrays) -> Arrays:
        try:
            return evaluate(
                evaluate.arguments(inputs) if isinstance(evaluate, Reference) else inputs
            )
        except UsersCodeError as error:
            if not (names := ", ".join(buffer.name for buffer in self._setup.invented)):
                raise
            raise UsersCodeError(
                f"{error} cltune filled {names} with random values. If those are not valid, give "
                "the Buffer a fill=, or give the search inputs= (--input)."
            ) from error

    @property
    def is_worth_widening(self) -> bool:
        """Ahead of need: the reference is quick, and results of both signs hint at cancellation."""
        glances = (self._exact[buffer.name][::97] for buffer in self._unmeasured)
        return self._seconds < _QUICK_SECONDS and any(x.min() < 0 < x.max() for x in glances)

    def widen(self) -> bool:
        """Whether there was anything left to measure."""
        outputs, self._unmeasured = self._unmeasured, []
        if outputs:
            measured = self._probes.measure(outputs, self._setup.buffers)
            self._set_bounds(dict(zip(outputs, measured, strict=True)))
            self.widened = True
        return bool(outputs)

    def _set_bounds(self, roundings: Mapping[BufferPlan, Rounding]) -> None:
        pairs = dict(self.dataset.bounds)
        for buffer, rounding in roundings.items():
            exact, dtype = self._exact[buffer.name], comparable(buffer.dtype)
            # New arrays, since a trial may be comparing with the old ones.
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
        return self._probes.ignored_input()

    def admits(self, outputs: Arrays) -> bool:
        def within() -> bool:
            return all(b.holds(outputs[name]) for name, b in self.dataset.open_bounds().items())

        return within() or (self.widen() and within())

    def passing_tolerance(self, results: Sequence[Arrays]) -> str:
        """The arguments under which all `results` would be right, or nothing."""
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
