"""Picks the config that an application will run. Verifies it first, unless a run-off already did.

A check that passes is remembered as an empty file in the user's cache folder. It is not kept in
the database, because an application may lack the right to write there, and must not wait for it.
"""

import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path

import platformdirs

from tuner.errors import CltuneError, MachineError, NotTunedError, UsersCodeError, VariantError
from tuner.measure.evaluator import Evaluator
from tuner.measure.setup import Clock, Setup
from tuner.runtime.lookup import Answer, Found, Query, answers, not_tuned
from tuner.space.bounds import comparable
from tuner.space.fingerprint import check_key, fingerprint, verdict_key
from tuner.space.plan import Arrays, Plan
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.store.reader import open_reader
from tuner.trial import Config, config_key, describe
from tuner.tuning.api import run_search
from tuner.tuning.request import Options

_TIMEOUT = 60.0
# A longer dimension is cut to this plus its remainder, so that its alignment stays as it is.
_SHORT, _REMAINDER = 512, 64


@dataclass(frozen=True)
class _CheckResult:
    # Why the config must not be used, or nothing.
    error: str = ""
    # Why passing says little, or nothing.
    weakness: str = ""


def _verify(problem: Problem, config: Config, inputs: Arrays | None = None) -> _CheckResult:
    """On `inputs`, or else on the space's own test data."""
    jobs = [(each, problem.plan(each)) for each in (problem.baseline, config)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # A search can be suspended while it holds the shared locks.
        setup = replace(Setup.of(problem, inputs, _TIMEOUT, seed=0), private_locks=folder)
        with Evaluator(setup, Clock()) as evaluator:
            try:
                return _CheckResult(weakness=evaluator.verify(jobs[1][1], jobs))
            except MachineError as error:
                raise CltuneError(f"Cannot check {problem.space.name}. {error}") from None
            except VariantError as error:
                return _CheckResult(f"{error.status}: {problem.space.source.placed(error.message)}")


def _uses_random_data(problem: Problem) -> bool:
    return bool(Setup.of(problem).invented)


def _may_need_valid_indices(problem: Problem) -> bool:
    """Random indices, offsets or counts are seldom valid. Bytes are taken for pixels."""
    numbers = (comparable(buffer.dtype) for buffer in Setup.of(problem).invented)
    return any(number.kind in "iu" and number.itemsize > 1 for number in numbers)


def _holds_at_any_size(problem: Problem) -> bool:
    """Whether a check at one size stands for the others."""
    return problem.space.any_size and not problem.device.cuts_loops


def _smallest_problem(problem: Problem, config: Config) -> Problem:
    """The problem itself, unless a smaller one can stand for it."""
    space, size = problem.space, problem.size
    dims = {name: min(n, _SHORT + n % _REMAINDER) for name, n in size.dims.items()}
    if _holds_at_any_size(problem) and not space.broken_limit(Size(dims, size.dtype)):
        small = Problem(space, Size(dims, size.dtype), problem.device, problem.objective)
        if small.allows(config):
            return small
    return problem


# After so many configs have failed, only the default is tried.
_MOST_FAILURES = 6
_PEERS = 100


@dataclass(frozen=True)
class Choice:
    found: Found
    plan: Plan
    # Why its check says little, or nothing.
    weakness: str = ""


class CheckedLookup:
    def __init__(self, path: Path, exact: bool, tune: float | None = None) -> None:
        self._path, self._exact, self._tune = path, exact, tune
        self._findings: dict[object, _CheckResult] = {}

    def choose(self, query: Query, callers: Callable[[], Arrays] | None = None) -> Choice:
        """`callers` gives the inputs of the call in hand, for where cltune's own will not do."""
        first = self._next(query, [])
        doubtful = _may_need_valid_indices(first.problem)
        if self._tune is not None and not first.found.is_exact:
            self._search(query, callers, doubtful)
            first = self._next(query, [])
        if self._exact and not first.found.is_exact:
            raise not_tuned(query, first.found)
        notes: list[str] = []
        try:
            if not (doubtful and callers):
                choice = self._on_own_data(query, first, notes, callers is not None)
                if choice:
                    return choice
            notes.clear()
            choice = self._first_right(query, first, notes, callers)
            notes += filter(None, [choice.weakness])
            return choice
        finally:
            for note in notes:
                warnings.warn(f"{query.space.name}: {note}", RuntimeWarning, stacklevel=2)

    def _on_own_data(
        self, query: Query, first: Answer, notes: list[str], has_callers: bool
    ) -> Choice | None:
        """None where the caller's data must decide."""
        found, problem = first.found, first.problem
        try:
            choice = self._first_right(query, first, notes, None)
            return None if choice.weakness and has_callers else choice
        except (UsersCodeError, NotTunedError) as error:
            unusable = isinstance(error, UsersCodeError) or _may_need_valid_indices(problem)
            # The user's own search found it right, perhaps on sorted data or the like.
            was_right = found.match != "default" and not found.starter
            if has_callers and (unusable or (was_right and _uses_random_data(problem))):
                return None
            if not (unusable and found.is_exact and was_right):
                raise
            notes[:] = [f"{describe(found.config)} could not be checked again. {error}"]
            return Choice(found, problem.plan(found.config))

    def _first_right(
        self,
        query: Query,
        answer: Answer,
        notes: list[str],
        callers: Callable[[], Arrays] | None,
    ) -> Choice:
        failed: list[Config] = []
        while True:
            found = answer.found
            plan = answer.problem.plan(found.config)
            finding = self._finding(query, answer, plan, callers)
            if not finding.error:
                return Choice(found, plan, finding.weakness)
            failure = (
                f"{describe(found.config)} failed its check on {query.device}: {finding.error}"
            )
            if found.match == "default":
                raise NotTunedError(
                    f"No known config of {query.space.name} is right at {query.size}. "
                    f"The default, {failure} Tune it for this size."
                )
            notes.append(failure)
            failed.append(found.config)
            answer = self._next(query, failed)
            if self._exact and not answer.found.is_exact:
                raise not_tuned(query, answer.found)

    def _next(self, query: Query, failed: Sequence[Config]) -> Answer:
        # Opened each time, so that no check holds the database for seconds.
        with open_reader(self._path) as reader:
            left = (
                answer
                for answer in answers(reader, query, slow_too=bool(failed))
                if answer.found.match == "default"
                or (len(failed) < _MOST_FAILURES and answer.found.config not in failed)
            )
            first = next(left)
            if len(failed) < 2:
                return first
            # The fastest configs are alike, and may all have the value that is at fault.
            suspects = {item for config in failed for item in config.items()}
            peers = takewhile(lambda each: each.found.match == first.found.match, left)
            return max(
                [first, *islice(peers, _PEERS)],
                key=lambda answer: len(answer.found.config.items() - suspects),
            )

    def _finding(
        self, query: Query, answer: Answer, plan: Plan, callers: Callable[[], Arrays] | None
    ) -> _CheckResult:
        if plan.key == answer.verified_key:
            return _CheckResult()
        problem, config = answer.problem, answer.found.config
        scope = plan.program_key if _holds_at_any_size(problem) else plan.key
        key = (scope, config_key(config), problem.size.dtype, callers is None)
        if key in self._findings:
            return self._findings[key]
        checked = problem if callers else _smallest_problem(problem, config)

        def mark(judged_by: str) -> str:
            place = (str(self._path.absolute()), problem.device.model)
            return fingerprint(place, plan.program_key, verdict_key(checked, config, judged_by))

        finding = _CheckResult()
        if not _has_passed(mark(query.check_key)):
            finding = _verify(checked, config, callers and callers())
            if finding == _CheckResult():
                # A reference that keeps a cache or a count has another key by now.
                for judged_by in {query.check_key, check_key(problem.space)}:
                    _remember_passed(mark(judged_by))
        # The next call's data may be better, or may not be at fault.
        if not (callers and finding != _CheckResult()):
            self._findings[key] = finding
        return finding

    def _search(self, query: Query, callers: Callable[[], Arrays] | None, doubtful: bool) -> None:
        def search(inputs: Arrays) -> None:
            # With the shared locks, the application would wait for other searches.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                options = Options(
                    dtype=query.size.dtype,
                    inputs=inputs,
                    objective=query.objective or query.preferred,
                    time=self._tune,
                    db=self._path,
                    progress=False,
                )
                run_search(query.space, query.device, query.size.dims, options, None, folder)

        try:
            search(callers() if callers and doubtful else {})
        except UsersCodeError:
            if doubtful or not callers:
                raise
            search(callers())


def _marker_file(key: str) -> Path:
    return platformdirs.user_cache_path("cltune", appauthor=False) / "passed" / key


def _has_passed(key: str) -> bool:
    # `Path.exists` raises for a folder that may not be read.
    return os.path.exists(_marker_file(key))  # noqa: PTH110


def _remember_passed(key: str) -> None:
    # Without a cache, the next start only checks again.
    with suppress(OSError):
        _marker_file(key).parent.mkdir(parents=True, exist_ok=True)
        _marker_file(key).touch()
