"""Picks the config that an application will run. Verifies it first, unless a run-off already did.

A check that passes is remembered as an empty file in the user's cache folder. It is not kept in
the database, because an application may lack the right to write there, and must not wait for it.
"""

import math
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import (
    CltuneError,
    MachineError,
    NotTunedError,
    RequestError,
    UsersCodeError,
    VariantError,
)
from tuner.measure.evaluator import Evaluator
from tuner.measure.setup import Clock, Setup, Sizing
from tuner.objective import Objective
from tuner.runtime.check_sizes import (
    REMAINDER,
    holds_at_any_size,
    kernel_names,
    ragged_problem,
    smallest_problem,
)
from tuner.runtime.lookup import answers
from tuner.runtime.query import Found, Query, not_tuned
from tuner.space.criterion import Allowance
from tuner.space.fingerprint import check_key, fingerprint, geometry_key, verdict_key
from tuner.space.plan import Arrays, Plan
from tuner.space.problem import Problem
from tuner.store.reader import open_reader
from tuner.system import machine
from tuner.trial import Config, config_key, describe
from tuner.tuning.batch import run_search
from tuner.tuning.request import Options

_TIMEOUT = 60.0
# After this many configs have failed, only the default is tried.
_MOST_FAILURES = 6
# After two failures, the next config is chosen from among this many.
_ALTERNATIVES = 100

# Returns the input arrays of the application's present call.
CallInputs = Callable[[], Arrays]


class _CheckResult(NamedTuple):
    # Why the config must not be used, or "".
    error: str = ""
    # Why passing the check proves little, or "".
    weakness: str = ""


class _PassedChecks:
    """The checks that one config's program has passed on one device.

    A `scope` turns the key of the reference and the tolerance into a digest of what was checked.
    """

    def __init__(self, query: Query, plan: Plan, config: Config) -> None:
        self._query = query
        self._key = (query.device.model, plan.program_key, config_key(config), query.size.dtype)

    def _marker(self, scope: str) -> Path:
        return machine.cache_folder() / "passed" / fingerprint(self._key, scope)

    def has(self, scope: Callable[[str], str]) -> bool:
        # `Path.exists` raises for a folder that may not be read.
        return os.path.exists(self._marker(scope(self._query.check_key)))  # noqa: PTH110

    def add(self, scope: Callable[[str], str]) -> None:
        # A reference that keeps a cache or a counter has another key now that it has run.
        for judged_by in {self._query.check_key, check_key(self._query.space)}:
            # Without a writable cache, the next process just checks again.
            with suppress(OSError):
                self._marker(scope(judged_by)).parent.mkdir(parents=True, exist_ok=True)
                self._marker(scope(judged_by)).touch()


class CheckedLookup:
    """With `config`, that one is checked and served, and nothing is looked up."""

    def __init__(
        self,
        path: Path,
        exact: bool = False,
        tune: float | None = None,
        config: Mapping[str, Any] | None = None,
        results: Sequence[Path] = (),
    ) -> None:
        if config is not None and (exact or tune):
            raise RequestError("config= takes the place of a lookup. Leave out exact and tune.")
        self._path, self._exact, self._tune, self._config = path, exact, tune, config
        self._files = results
        self._results: dict[object, _CheckResult] = {}
        # For each result and dimension, the least alignment of a checked length: 1 if one was odd.
        self._least_alignments: dict[object, list[int]] = {}

    def first(self, query: Query) -> Found:
        """What `choose` would try first. It runs nothing."""
        return query.with_direct(self._next(query, []))

    def choose(self, query: Query, inputs: CallInputs | None = None) -> tuple[Found, Plan]:
        """Returns the best config that is right. Uses `inputs` where random data will not do."""
        found, plan = self._choose(query, inputs)
        return query.with_direct(found), plan

    def passes(
        self, query: Query, objective: Objective, config: Config, inputs: CallInputs | None
    ) -> bool:
        """Checks a variant of a chosen config. The caller can do without it, so it only warns."""
        found = Found(config, "given", query.device, query.size, objective)
        plan, setup = query.plan(found), Setup.of(query.problem(objective))
        cause = "It needs the arrays of a call."
        # The call's arrays count only if the test data says nothing. They may be all zeros.
        datasets: list[CallInputs | None] = [] if setup.may_need_real_inputs else [None]
        if inputs:
            datasets.append(inputs)
        for data in datasets:
            try:
                error, weakness = self._check(query, found, plan, data)
            except CltuneError as unusable:
                error, weakness = "", str(unusable)
            if not (cause := error or weakness):
                return True
            if error:
                break
        note = f"{describe(config)} is not used at {query.size}. It failed its check: {cause}"
        warnings.warn(f"{query.space.name}: {note}", RuntimeWarning, stacklevel=2)
        return False

    def _choose(self, query: Query, inputs: CallInputs | None) -> tuple[Found, Plan]:
        first = self._next(query, [])
        setup = Setup.of(query.problem(first.objective))
        needs_inputs = setup.may_need_real_inputs
        if self._tune is not None and not first.is_exact:
            self._search(query, inputs, needs_inputs or setup.has_resampled_inputs)
            first = self._next(query, [])
        notes: list[str] = []
        try:
            tries_own_data = not (needs_inputs and inputs)
            if tries_own_data and (
                chosen := self._on_own_data(query, setup, first, notes, bool(inputs))
            ):
                return chosen
            notes.clear()
            found, plan, weakness = self._first_right(query, first, notes, inputs)
            notes += filter(None, [weakness])
            return found, plan
        finally:
            for note in notes:
                warnings.warn(f"{query.space.name}: {note}", RuntimeWarning, stacklevel=2)

    def _on_own_data(
        self, query: Query, setup: Setup, first: Found, notes: list[str], has_inputs: bool
    ) -> tuple[Found, Plan] | None:
        """Checks on the space's test data. Returns None if the call's inputs must decide."""
        try:
            found, plan, weakness = self._first_right(query, first, notes, None)
            return None if weakness and has_inputs else (found, plan)
        except (UsersCodeError, NotTunedError) as error:
            unusable = isinstance(error, UsersCodeError) or setup.may_need_real_inputs
            # The user's own search found it right, perhaps on special data such as sorted values.
            was_right = first.match != "default" and not first.starter
            may_be_unfit = setup.has_resampled_inputs or (was_right and setup.random_inputs)
            if has_inputs and (unusable or may_be_unfit):
                return None
            if not (unusable and first.is_exact and was_right):
                raise
            notes[:] = [f"{describe(first.config)} could not be checked again. {error}"]
            return first, query.plan(first)

    def _first_right(
        self, query: Query, found: Found, notes: list[str], inputs: CallInputs | None
    ) -> tuple[Found, Plan, str]:
        """Goes through the configs until one passes. Also returns why its check is weak, or ""."""
        failed: list[Config] = []
        while True:
            if self._exact and not found.is_exact:
                raise not_tuned(query, found)
            plan = query.plan(found)
            error, weakness = self._check(query, found, plan, inputs)
            if not error:
                return found, plan, weakness
            failure = f"{describe(found.config)} failed its check on {query.device}: {error}"
            if found.match == "given":
                raise NotTunedError(f"At {query.size}, your config {failure}")
            if _is_last_resort(found, query):
                raise NotTunedError(
                    f"No known config of {query.space.name} is right at {query.size}. "
                    f"The default, {failure} Tune it for this size."
                )
            notes.append(failure)
            failed.append(found.config)
            found = self._next(query, failed)

    def _next(self, query: Query, failed: Sequence[Config]) -> Found:
        if self._config is not None:
            return query.given(self._config)
        # Opened each time, so that the database is not held open during a check.
        with open_reader(self._path, self._files) as reader:
            left = (
                found
                for found in answers(reader, query, slow_too=bool(failed))
                if (found.config not in failed or _is_last_resort(found, query))
                and (found.match == "default" or len(failed) < _MOST_FAILURES)
            )
            first = next(left)
            if len(failed) < 2:
                return first
            # The fastest configs are similar, and may share the faulty value. Take a different one.
            suspects = {item for config in failed for item in config.items()}
            others = islice(takewhile(lambda each: each.match == first.match, left), _ALTERNATIVES)
            return max([first, *others], key=lambda found: len(found.config.items() - suspects))

    def _check(
        self, query: Query, found: Found, plan: Plan, inputs: CallInputs | None
    ) -> _CheckResult:
        """Runs the config only if no run-off, earlier call or earlier process has verified it."""
        if plan.key == found._verified_key:
            return _CheckResult()
        problem, config = query.problem(found.objective), found.config
        kernels = sorted(kernel_names(plan))
        scope = (plan.program_key, *kernels) if holds_at_any_size(problem) else plan.key
        rest = (config_key(config), problem.size.dtype, inputs is None)
        # A call's data has only its own size. That says little about a less aligned one.
        alignments = [math.gcd(length, REMAINDER) for length in problem.size.values.values()]
        least = [*map(min, alignments, self._least_alignments.get((scope, *rest), alignments))]
        if inputs and least != self._least_alignments.get((scope, *rest)):
            self._results.pop((scope, *rest), None)
        for key in ((scope, *rest), (plan.key, *rest)):
            if key in self._results:
                return self._results[key]
        passed = _PassedChecks(query, plan, config)
        # Launches and buffers follow from the space's expressions, which stand for all sizes.
        is_general = holds_at_any_size(problem) and not inputs
        geometry = geometry_key(query.space) if is_general else ""

        def everywhere(judged_by: str) -> str:
            return fingerprint(geometry, kernels, judged_by)

        result = _CheckResult()
        if not (is_general and passed.has(everywhere)):
            checked = problem if inputs else smallest_problem(problem, config)
            ragged = (
                ragged_problem(checked, config, plan, [*problem.space.dims]) if is_general else None
            )
            is_general = False
            if not passed.has(here := partial(verdict_key, checked, config)):
                result, is_general = _verify(checked, config, inputs and inputs(), ragged)
                if not result.error and (is_general or not result.weakness):
                    passed.add(everywhere if is_general else here)
            if ragged and not (is_general or result.error):
                # It may be right only at round sizes, so each size gets its own check.
                scope = plan.key
        # A bad result on this call's data is not kept, because the next call has other data.
        if not (inputs and any(result)):
            self._results[scope, *rest] = result
            self._least_alignments[scope, *rest] = least
        return result

    def _search(self, query: Query, inputs: CallInputs | None, needs_inputs: bool) -> None:
        def search(arrays: Arrays) -> None:
            options = Options(
                dtype=query.size.dtype,
                inputs=arrays,
                objective=query.objective or query.preferred,
                time=self._tune,
                db=self._path,
                progress=False,
            )
            # Private locks, or the application would wait for other searches.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                run_search(query.space, query.device, query.size.dims, options, None, folder)

        try:
            search(inputs() if inputs and needs_inputs else {})
        except UsersCodeError:
            if needs_inputs or not inputs:
                raise
            search(inputs())


def _is_last_resort(found: Found, query: Query) -> bool:
    return found.match == "default" and found.config == query.problem(found.objective).baseline


def _verify(
    problem: Problem, config: Config, inputs: Arrays | None, ragged: Problem | None
) -> tuple[_CheckResult, bool]:
    """Verifies the config in a worker: on `inputs`, or else on the space's own test data.

    Also returns whether it passed on the `ragged` problem too.
    """

    def verify(checked: Problem, setup: Setup) -> str:
        configs = [config] if setup.reference else [checked.baseline, config]
        jobs = [(each, checked.plan(each)) for each in configs]
        return evaluator.verify(jobs[-1][1], jobs)

    # Private locks, because a search can be suspended while it holds the shared ones.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        is_other_data = bool(inputs) or not problem.is_default_size
        setup = replace(
            Setup.of(problem, inputs, _TIMEOUT, seed=0),
            allowance=Allowance(problem.space.mismatches, is_other_data),
            private_locks=folder,
        )
        with Evaluator(setup, Clock()) as evaluator:
            try:
                result = _CheckResult(weakness=verify(problem, setup))
            except MachineError as error:
                raise CltuneError(f"Cannot check {problem.space.name}. {error}") from None
            except VariantError as error:
                cause = problem.space.source.with_source_line(error.message)
                return _CheckResult(f"{error.status}: {cause}"), False
            if ragged:
                with suppress(CltuneError):
                    evaluator.resize(sizing := Sizing.of(ragged))
                    # A tiny size can be too weak a test, which this one then makes up for.
                    if not verify(ragged, setup.resized(sizing)):
                        return _CheckResult(), True
            return result, False


def verify_anew(problem: Problem, config: Config) -> str:
    """Returns why the config is wrong, or "". It trusts no earlier check."""
    return _verify(smallest_problem(problem, config), config, None, None)[0].error
