"""Verifies one config for an application's call, in a worker, and remembers the verdict.

A short problem goes first. Then come other sizes, so that later calls need no check, then the
call's own size and scalars, and last the revealing cases.
"""

import math
import tempfile
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

from tuner.errors import CltuneError, MachineError, RequestError, VariantError
from tuner.expr.formula import Scalars
from tuner.measure import case_sizes
from tuner.measure.cases import Case, revealing_cases
from tuner.measure.setup import Clock, Setup
from tuner.runtime.coverage import Coverage, scalar_classes, scope_of
from tuner.space.dtypes import is_constant
from tuner.space.fingerprint import check_key
from tuner.space.plan import Arrays, Plan
from tuner.space.problem import Problem
from tuner.space.scalars import describe_scalars, sets_to_test
from tuner.trial import Config

if TYPE_CHECKING:
    from tuner.measure.evaluator import Evaluator, Findings

# Returns the input arrays of the application's present call.
CallInputs = Callable[[], Arrays]

_TIMEOUT = 60.0
# How long the reference may take for one case, and then the baseline in its place.
_REFERENCE_SECONDS, _BASELINE_SECONDS = 1.0, 8.0
# The baseline's speed is not known before its first step. This guess lets the work grow fourfold.
_FIRST_BASELINE_SECONDS = 0.5
# cltune's own kernels take any length, so one check may as well cover an 8K frame.
_USUAL_LENGTH = 8192
# A smaller count keeps its remainder by this, and so what it leaves of an unrolled loop.
_KEPT_REMAINDER = 48


class Verdict(NamedTuple):
    # Why the config must not be used, or "".
    error: str = ""
    # Why passing the check proves little, or "".
    weakness: str = ""


@dataclass(frozen=True)
class CallData:
    """What a config must be right for, besides its problem's size."""

    scalars: Scalars = field(default_factory=dict)
    # Without them, the space's own test data is used.
    inputs: CallInputs | None = None


def verify(
    problem: Problem, config: Config, data: CallData | None = None, coverage: Coverage | None = None
) -> Verdict:
    """Runs the config. It skips the sizes that `coverage` has, and adds those that pass."""
    # Imported here, because a first call with a search's own winner starts no worker.
    from tuner.measure.evaluator import Evaluator

    data = data or CallData()
    inputs = data.inputs() if data.inputs else None
    setup = Setup.of(problem, inputs, _TIMEOUT, seed=0)
    allowance = replace(setup.allowance, has_margin=bool(inputs) or not problem.is_default_size)
    # Private locks, because a search can be suspended while it holds the shared ones.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        setup = replace(setup, allowance=allowance, private_locks=folder)
        with Evaluator(setup, Clock()) as evaluator:
            call = _Point(problem, data.scalars)
            check = _Check(evaluator, setup, config, coverage or Coverage(), call)
            try:
                return Verdict(weakness=check.run(may_resize=not inputs))
            except MachineError as error:
                raise CltuneError(f"Cannot check {problem.space.name}. {error}") from None
            except VariantError as error:
                cause = problem.space.source.with_source_line(error.message)
                return Verdict(f"{error.status}: {cause}")


class VerdictCache:
    """The verdicts of one config, at all sizes that share its `scope_of`.

    What has passed is a `Coverage`, which later processes read too. Other verdicts stay in memory.
    """

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self.coverage = Coverage()
        self._error_on_own_data: Verdict | None = None
        self._by_call: dict[Hashable, Verdict] = {}

    def add_run_off(self, problem: Problem) -> None:
        """Records what a search's run-off has verified."""
        for scalars in [{}, *sets_to_test(problem.space.scalars.values())]:
            self.coverage.add(problem, scalars)

    def verdict(
        self, problem: Problem, config: Config, data: CallData, is_last_resort: bool
    ) -> Verdict:
        """Calls `verify` only if no run-off, earlier call or earlier process covers this call.

        A config that fails at one size is given up at all sizes, unless it is a last resort.
        """
        plan = problem.plan(config)
        self.coverage.read(self._scope)
        lacks_crops = needs_a_pitch_test(problem, plan) and self.coverage.takes_crops is None
        if self.coverage.covers(problem, data.scalars) and not lacks_crops:
            return Verdict()
        is_own_data = data.inputs is None
        if is_own_data and self._error_on_own_data and not is_last_resort:
            return self._error_on_own_data
        if data.inputs:
            # Fetching them from a device is slow, so that is done once.
            data = replace(data, inputs=cache(data.inputs))
        # A verdict on a call's data says nothing of the next call's, unless both are constant.
        is_repeatable = data.inputs is None or is_warm_up(data.inputs())
        this_call = (plan.key, scalar_classes(data.scalars), is_own_data)
        if is_repeatable and this_call in self._by_call:
            return self._by_call[this_call]

        coverage = deepcopy(self.coverage)
        verdict = verify(problem, config, data, coverage)
        if not (verdict.error or verdict.weakness):
            self.coverage = coverage
            # A reference that keeps a cache or a counter has another key now that it has run.
            for scope in {self._scope, scope_of(problem, config, check_key(problem.space))}:
                coverage.write(scope)
        elif verdict.error and is_own_data and not is_last_resort:
            self._error_on_own_data = verdict
        elif is_repeatable:
            self._by_call[this_call] = verdict
        return verdict


def is_warm_up(inputs: Arrays) -> bool:
    return all(is_constant(array) or array.size == 1 for array in inputs.values())


def needs_a_pitch_test(problem: Problem, plan: Plan) -> bool:
    """A user's kernel gets a crop in place only after it has shown that it heeds the pitch."""
    return bool(plan.pitched_rows) and not problem.space.is_generated


class _Point(NamedTuple):
    """A size and scalars to verify at."""

    problem: Problem
    scalars: Scalars

    @property
    def counts(self) -> dict[str, int]:
        """The numbers with which the work may grow."""
        scalars = {**self.problem.space.scalar_defaults, **self.scalars}
        whole = {name: x.item() for name, x in scalars.items() if x.dtype.kind in "iu"}
        return {name: max(n, 1) for name, n in {**self.problem.size.values, **whole}.items()}


class _Check:
    """Its methods raise `VariantError` if the config is wrong for the call."""

    def __init__(
        self, evaluator: "Evaluator", setup: Setup, config: Config, coverage: Coverage, call: _Point
    ) -> None:
        self._evaluator, self._setup = evaluator, setup
        self._config, self._coverage, self._call = config, coverage, call
        self._is_ours = call.problem.space.is_generated
        # The point of the first case, and how long the reference took there.
        self._first, self._first_seconds = call, 0.0

    def run(self, may_resize: bool) -> str:
        """Returns why the check is weak, or ""."""
        call, problem, coverage = self._call, self._call.problem, self._coverage
        is_new_size = not coverage.has_size(problem)
        may_resize = may_resize and case_sizes.holds_at_any_size(problem)
        short = case_sizes.short_problem(problem, self._config) if may_resize else problem
        try:
            weakness = self._start_at(_Point(short, {}))
        except (RequestError, VariantError) as error:
            if not call.scalars or isinstance(error, MachineError):
                raise
            # A scalar's default, such as an offset, may not suit that size. Only the call's counts.
            return self._start_at(call)

        if may_resize and is_new_size and self._try_other_sizes(short):
            # At a tiny size the check can be weak. The other sizes make up for that.
            weakness = ""
        largest = self._first
        if not self._is_ours and (short is not problem or call.scalars):
            largest = self._climb(call, must_pass=True)
        if not coverage.has_size(problem):
            self._climb_each_dimension(short)
        has_pitches = bool(problem.plan(self._config).pitched_rows)
        if is_new_size or (has_pitches and coverage.takes_crops is None):
            self._try_revealing_cases(largest.problem)
        coverage.add(call.problem, call.scalars)
        return weakness

    def _case(self, point: _Point) -> Case:
        name = ", ".join(filter(None, [point.problem.size.text, describe_scalars(point.scalars)]))
        case = Case.of(point.problem, [self._config], None)
        return replace(case, name=name, scalars=point.scalars)

    def _try(self, point: _Point, case: Case) -> "Findings":
        findings = self._evaluator.try_case(case)
        if case.is_promised:
            _raise_any_error(findings)
        if findings.passed:
            self._coverage.add(point.problem, point.scalars)
        return findings

    def _start_at(self, point: _Point) -> str:
        case = replace(self._case(point), is_promised=True, checks_reuse=True)
        if point.scalars:
            case = replace(case, by_baseline=not self._reference_takes(point))
        else:
            case = replace(case, name="")
        findings = self._try(point, case)
        self._first, self._first_seconds = point, findings.reference_seconds
        return findings.weakness

    def _reference_takes(self, point: _Point) -> bool:
        return all(map(self._setup.reference_takes, point.scalars))

    @cached_property
    def _baseline_is_right(self) -> bool:
        """Only a right baseline may take the reference's place."""
        problem = self._first.problem
        if self._config == problem.baseline or self._setup.reference is None:
            return True
        case = Case.of(problem, [problem.baseline], None)
        return self._evaluator.try_case(replace(case, is_promised=True)).passed

    def _try_other_sizes(self, short: Problem) -> bool:
        """Returns whether a ragged size passed. If not, other calls get checks of their own."""
        config, lengths = self._config, case_sizes.lengths(self._call.problem)
        narrow = case_sizes.ragged_problem(short, config, lengths, case_sizes.SMALL)
        ragged = _Point(case_sizes.ragged_problem(narrow, config, lengths, case_sizes.RAGGED), {})
        case = replace(self._case(ragged), checks_reuse=True)
        if not self._setup.has_data_for(case.sizing):
            return False
        findings = self._try(ragged, case)
        if not findings.passed:
            return False
        if not self._is_ours:
            tiny = _Point(case_sizes.ragged_problem(narrow, config, lengths, 1), {})
            self._try(tiny, self._case(tiny))
        thin = case_sizes.shortened(narrow, config, lengths)
        for name, length in lengths.items():
            # A user's kernel often has its limit at a power of two, so it stays under the next.
            power = 1 << (length - 1).bit_length()
            least = max(power, _USUAL_LENGTH) if self._is_ours else power - case_sizes.TRIED_LENGTHS
            if least > max(self._coverage.values(name)) and least >= length:
                # Beside a long dimension, widening the others would multiply the call's data.
                start = thin if least > _USUAL_LENGTH else narrow
                longer = case_sizes.with_length(start, config, name, least, length)
                if longer:
                    self._climb(_Point(longer, {}), must_pass=False)
        return not findings.weakness

    def _climb_each_dimension(self, short: Problem) -> None:
        """Gives one dimension at a time its whole length, which takes far less work than all."""
        problem, config = self._call.problem, self._config
        narrow = case_sizes.small_problem(short, config)
        for name, length in case_sizes.lengths(problem).items():
            if length > max(self._coverage.values(name)):
                long = case_sizes.resized(narrow, config, {name: length})
                long = long or case_sizes.resized(short, config, {name: length}) or problem
                self._climb(_Point(long, {}), must_pass=True)

    def _climb(self, goal: _Point, must_pass: bool) -> _Point:
        """Verifies on ever larger problems up to the goal, because the reference may be slow.

        The baseline goes on where the reference stops. Returns the reference's last point.
        """
        reached: _Point | None = self._first
        if self._reference_takes(goal):
            reached = self._steps(self._first, goal, must_pass, by_baseline=False)
        if reached is not None and reached is not goal and self._baseline_is_right:
            self._steps(reached, goal, must_pass, by_baseline=True)
        return reached or self._first

    def _steps(
        self, point: _Point, goal: _Point, must_pass: bool, by_baseline: bool
    ) -> _Point | None:
        """Goes on until a step would take too long. Returns the last, or None if it failed."""
        allowed = _BASELINE_SECONDS if by_baseline else _REFERENCE_SECONDS
        seconds = _FIRST_BASELINE_SECONDS if by_baseline else self._first_seconds
        while point is not goal and 4 * seconds < allowed:
            room = allowed / max(seconds, 1e-4)
            # That growth keeps even a quadratic reference within the allowed time.
            step = self._towards(goal, point, math.sqrt(room))
            # A constraint may forbid every size on the way.
            if step is None and (by_baseline or _growth(point, goal) <= room):
                step = goal
            if step is None or not case_sizes.fits(step.problem):
                break
            # The user has promised each size, but no scalar between the default and the call's.
            is_promised = must_pass and (step is goal or not step.scalars)
            case = replace(self._case(step), is_promised=is_promised, by_baseline=by_baseline)
            try:
                findings = self._try(step, case)
            except RequestError:
                # The reference has refused it, or has run out of memory.
                break
            if not (findings.passed or must_pass):
                return None
            point, seconds = step, findings.reference_seconds
        return point

    def _towards(self, goal: _Point, start: _Point, growth: float) -> _Point | None:
        """The point on the way that has `growth` times the work. None if it cannot run."""
        if (whole := _growth(start, goal)) <= 1.5 * growth:
            return goal
        dims, scalars, part = {}, dict(goal.scalars), math.log(growth, whole)
        for name, last in goal.counts.items():
            first = start.counts[name]
            if last <= first:
                continue
            count = math.ceil(first * (last / first) ** part)
            if name in scalars:
                count += (last - count) % _KEPT_REMAINDER
                scalars[name] = scalars[name].dtype.type(min(count, last))
            else:
                dims[name] = min(case_sizes.as_round_as(last, count), last)
        smaller = case_sizes.resized(goal.problem, self._config, dims)
        return _Point(smaller, scalars) if smaller else None

    def _try_revealing_cases(self, problem: Problem) -> None:
        is_baseline = self._config == problem.baseline
        # If the baseline is wrong, the config takes its place. Then only a promised case can fail.
        baseline = None if self._is_ours or self._baseline_is_right else self._config
        for case in revealing_cases(problem, self._setup, [self._config], baseline):
            # Any other case that the baseline failed would be left out.
            if is_baseline and not (case.is_promised or case.on_crops):
                continue
            findings = self._evaluator.try_case(case)
            _raise_any_error(findings)
            if case.on_crops:
                self._coverage.takes_crops = findings.passed
            elif case.scalars and findings.passed:
                self._coverage.add(problem, case.scalars)


def _growth(start: _Point, goal: _Point) -> float:
    return math.prod(max(last / start.counts[name], 1) for name, last in goal.counts.items())


def _raise_any_error(findings: "Findings") -> None:
    if findings.errors:
        raise next(iter(findings.errors.values()))
