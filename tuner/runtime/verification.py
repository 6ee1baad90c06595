"""Verifies one config for an application's call, in a worker.

A short problem goes first. Then come other sizes, so that later calls need no check, then the
call's own size and scalars, and last the revealing cases.
"""

import math
import tempfile
from dataclasses import replace
from typing import NamedTuple

from tuner.errors import CltuneError, MachineError, RequestError, VariantError
from tuner.measure import case_sizes
from tuner.measure.cases import Case, revealing_cases
from tuner.measure.evaluator import Evaluator, Findings
from tuner.measure.setup import Clock, Setup
from tuner.runtime.coverage import PITCH, Coverage
from tuner.space.catalog import is_generated
from tuner.space.formula import Scalars
from tuner.space.plan import Arrays
from tuner.space.problem import Problem
from tuner.space.scalars import describe_scalars
from tuner.trial import Config

_TIMEOUT = 60.0
# How long the reference may take for one case, and then the baseline in its place.
_REFERENCE_SECONDS, _BASELINE_SECONDS = 1.0, 8.0
# cltune's own kernels take any length, so one check may as well cover an 8K frame.
_USUAL_LENGTH = 8192
# A smaller count keeps its remainder by this, and so what it leaves of an unrolled loop.
_KEPT_REMAINDER = 48


class Verdict(NamedTuple):
    # Why the config must not be used, or "".
    error: str = ""
    # Why passing the check proves little, or "".
    weakness: str = ""


class _Point(NamedTuple):
    problem: Problem
    scalars: Scalars

    @property
    def counts(self) -> dict[str, int]:
        """The numbers with which the work may grow."""
        scalars = {**self.problem.space.scalar_defaults, **self.scalars}
        whole = {name: x.item() for name, x in scalars.items() if x.dtype.kind in "iu"}
        return {name: max(n, 1) for name, n in {**self.problem.size.values, **whole}.items()}


def verify(
    problem: Problem, config: Config, scalars: Scalars, inputs: Arrays | None, coverage: Coverage
) -> Verdict:
    """Uses `inputs`, or else the space's own test data. Adds what has passed to `coverage`."""
    # Private locks, because a search can be suspended while it holds the shared ones.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        is_other_data = bool(inputs) or not problem.is_default_size
        setup = Setup.of(problem, inputs, _TIMEOUT, seed=0)
        allowance = replace(setup.allowance, has_margin=is_other_data)
        setup = replace(setup, allowance=allowance, private_locks=folder)
        with Evaluator(setup, Clock()) as evaluator:
            check = _Check(evaluator, setup, config, coverage)
            try:
                return Verdict(weakness=check.run(_Point(problem, scalars), not inputs))
            except MachineError as error:
                raise CltuneError(f"Cannot check {problem.space.name}. {error}") from None
            except VariantError as error:
                cause = problem.space.source.with_source_line(error.message)
                return Verdict(f"{error.status}: {cause}")


class _Check:
    def __init__(
        self, evaluator: Evaluator, setup: Setup, config: Config, coverage: Coverage
    ) -> None:
        self._evaluator, self._setup = evaluator, setup
        self._config, self._coverage = config, coverage

    def run(self, call: _Point, may_resize: bool) -> str:
        """Raises `VariantError` if the config is wrong. Returns why the check is weak, or ""."""
        problem, coverage = call.problem, self._coverage
        is_ours, is_new_size = is_generated(problem.space), not coverage.has_size(problem)
        may_resize = may_resize and case_sizes.holds_at_any_size(problem)
        short = case_sizes.short_problem(problem, self._config) if may_resize else problem

        self._first = largest = _Point(short, {})
        first = self._try(self._first, name="", is_promised=True, checks_reuse=True)
        self._first_seconds, weakness = first.reference_seconds, first.weakness
        if may_resize and is_new_size and self._passes_other_sizes(problem, short):
            # A tiny size can be too weak a test, which those then make up for.
            weakness = ""
        if not is_ours and (short is not problem or call.scalars):
            largest = self._climb(call, is_promised=True)
        if not coverage.has_size(problem):
            self._climb_each_dimension(problem, short)

        lacks_pitch = problem.plan(self._config).pitched_rows and not coverage.values(PITCH)
        if is_new_size or lacks_pitch:
            self._try_revealing_cases(largest.problem)
        coverage.add(*call)
        return weakness

    def _try(self, point: _Point, **details: object) -> Findings:
        """Raises if the case is promised, and the config fails it."""
        case = Case.of(point.problem, [self._config], None)
        name = ", ".join(filter(None, [point.problem.size.text, describe_scalars(point.scalars)]))
        case = replace(case, **{"name": name, "scalars": point.scalars, **details})  # type: ignore[arg-type]
        findings = self._evaluator.try_case(case)
        if case.is_promised:
            _raise_any_error(findings)
        if findings.passed:
            self._coverage.add(*point)
        return findings

    def _passes_other_sizes(self, problem: Problem, short: Problem) -> bool:
        """A failure here only means that other calls get checks of their own."""
        config, names = self._config, case_sizes.lengths(problem)
        is_ours = is_generated(problem.space)
        narrow = case_sizes.ragged_problem(short, config, names, case_sizes.SMALL)
        ragged = case_sizes.ragged_problem(narrow, config, names, case_sizes.RAGGED)
        if not self._setup.has_data_for(Case.of(ragged, [], None).sizing):
            return False
        findings = self._try(_Point(ragged, {}), checks_reuse=True)
        if not findings.passed:
            return False
        if not is_ours:
            self._try(_Point(case_sizes.ragged_problem(narrow, config, names, 1), {}))
        for name, length in names.items():
            # A user's kernel often has its limit at a power of two, so it stays under the next.
            power = 1 << (length - 1).bit_length()
            least = max(power, _USUAL_LENGTH) if is_ours else power - 12
            if least > max(self._coverage.values(name)) and least >= length:
                longer = case_sizes.with_length(narrow, config, name, least, length)
                if longer:
                    self._climb(_Point(longer, {}), is_promised=False)
        return not findings.weakness

    def _climb_each_dimension(self, problem: Problem, short: Problem) -> None:
        """Gives one dimension at a time its whole length, which takes far less work than all."""
        narrow = case_sizes.small_problem(short, self._config)
        for name, length in case_sizes.lengths(problem).items():
            if length > max(self._coverage.values(name)):
                starts = (
                    case_sizes.resized(x, self._config, {name: length}) for x in (narrow, short)
                )
                self._climb(_Point(next(filter(None, starts), problem), {}), is_promised=True)

    def _climb(self, goal: _Point, is_promised: bool) -> _Point:
        """Verifies on ever larger problems up to the goal, because the reference may be slow.

        When the reference takes too long or refuses, the baseline takes its place. When that takes
        too long too, the climb ends. Returns the last point that the reference has judged.
        """
        reached = judged = self._first
        seconds = self._first_seconds
        takes_scalars = all(map(self._setup.reference_takes, goal.scalars))
        for by_baseline, allowed in ((False, _REFERENCE_SECONDS), (True, _BASELINE_SECONDS)):
            while reached is not goal and (by_baseline or takes_scalars) and 4 * seconds < allowed:
                # This growth keeps even a quadratic reference within the allowed time.
                step = self._towards(goal, reached, math.sqrt(allowed / max(seconds, 1e-4)))
                if step is None:
                    break
                # The user has promised each size, but no scalar between the default and the call's.
                promised = is_promised and (step is goal or not step.scalars)
                try:
                    findings = self._try(step, is_promised=promised, by_baseline=by_baseline)
                except RequestError:
                    break
                if not (findings.passed or is_promised):
                    return judged
                reached, seconds = step, findings.reference_seconds
                judged = judged if by_baseline else step
            seconds = 0 if not takes_scalars else _BASELINE_SECONDS / 16
        return judged

    def _towards(self, goal: _Point, start: _Point, growth: float) -> _Point | None:
        """The point on the way that has `growth` times the work. None if it cannot run."""
        before, after = start.counts, goal.counts
        ratios = {name: after[name] / n for name, n in before.items() if after[name] > n}
        total = math.prod(ratios.values())
        problem, scalars = goal.problem, dict(goal.scalars)
        if total <= 1.5 * growth:
            return goal if case_sizes.resized(problem, self._config, {}) else None
        dims = {}
        for name, ratio in ratios.items():
            count = math.ceil(before[name] * ratio ** math.log(growth, total))
            if name in scalars:
                count += (after[name] - count) % _KEPT_REMAINDER
                scalars[name] = scalars[name].dtype.type(min(count, after[name]))
            else:
                step = case_sizes.roundness(after[name])
                step = step if step < 2 * count else math.gcd(step, 1024)
                dims[name] = min(count + -count % step, after[name])
        smaller = case_sizes.resized(problem, self._config, dims)
        return _Point(smaller, scalars) if smaller else None

    def _try_revealing_cases(self, problem: Problem) -> None:
        is_baseline = self._config == problem.baseline
        for case in revealing_cases(problem, self._setup, [self._config]):
            # A case that the baseline fails is left out, so it cannot fail those.
            if is_baseline and not (case.is_promised or case.on_crops):
                continue
            findings = self._evaluator.try_case(case)
            _raise_any_error(findings)
            if case.on_crops:
                self._coverage.add_value(PITCH, findings.passed)
            elif case.scalars and findings.passed:
                self._coverage.add(problem, case.scalars)


def _raise_any_error(findings: Findings) -> None:
    for error in findings.errors.values():
        raise error
