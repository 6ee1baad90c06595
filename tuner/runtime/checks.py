"""Picks the config that an application will run. Verifies it first, unless that has been done."""

import tempfile
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from tuner.errors import CltuneError, NotTunedError, RequestError, UsersCodeError
from tuner.measure.setup import Setup
from tuner.objective import Objective
from tuner.runtime.coverage import Coverage, scalar_classes, scope_of
from tuner.runtime.lookup import answers
from tuner.runtime.query import Found, Query, not_tuned
from tuner.runtime.verification import Verdict, verify
from tuner.space.catalog import is_generated
from tuner.space.fields import is_constant
from tuner.space.fingerprint import check_key
from tuner.space.plan import Arrays, Plan
from tuner.space.problem import Problem
from tuner.space.scalars import describe_scalars, sets_to_test
from tuner.store.reader import open_reader
from tuner.trial import Config, describe
from tuner.tuning.batch import run_search
from tuner.tuning.request import Options

# After this many configs have failed, only the default is tried.
_MOST_FAILURES = 6
# After two failures, the next config is chosen from among this many.
_ALTERNATIVES = 100

# Returns the input arrays of the application's present call.
CallInputs = Callable[[], Arrays]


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
        # By `scope_of`.
        self._coverages: dict[str, Coverage] = {}
        # By scope, the error of each config that has failed on the space's own test data.
        self._errors: dict[str, Verdict] = {}
        # By call, the other verdicts that no `Coverage` holds: weak ones, and a last resort's.
        self._verdicts: dict[Hashable, Verdict] = {}

    def first(self, query: Query) -> Found:
        """What `choose` would try first. It runs nothing."""
        return query.with_direct(self._next(query, []))

    def choose(self, query: Query, inputs: CallInputs | None = None) -> tuple[Found, Plan]:
        """Returns the best config that is right. Uses `inputs` where random data will not do."""
        found, plan = self._choose(query, inputs)
        if _needs_a_pitch_test(query, plan):
            scope = scope_of(query.problem(found.objective), found.config, query.check_key)
            if not self._coverage(scope).takes_crops:
                plan = plan.without_pitches()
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
            if weakness and inputs and _is_warm_up(inputs()):
                found = replace(found, _is_provisional=True)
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
            if query.scalars:
                # It won with other scalars. The plain config is the likeliest to take any.
                first = replace(first, config=query.problem(first.objective).baseline)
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
                scalars = f" with {describe_scalars(query.scalars)}" if query.scalars else ""
                raise NotTunedError(
                    f"No known config of {query.space.name} is right at {query.size}{scalars}. "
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

    def _coverage(self, scope: str) -> Coverage:
        return self._coverages.setdefault(scope, Coverage())

    def _check(self, query: Query, found: Found, plan: Plan, inputs: CallInputs | None) -> Verdict:
        """Runs the config only if no run-off, earlier call or earlier process covers this call."""
        problem, config = query.problem(found.objective), found.config
        has_won, needs_pitch = plan.key == found._verified_key, _needs_a_pitch_test(query, plan)
        if has_won and not (query.scalars or needs_pitch):
            return Verdict()
        coverage = self._coverage(scope := scope_of(problem, config, query.check_key))
        coverage.read(scope)
        if has_won:
            for scalars in [{}, *sets_to_test(query.space.scalars.values())]:
                coverage.add(problem, scalars)
        is_covered = coverage.has_size(problem) and (
            is_generated(query.space) or coverage.has_scalars(problem, query.scalars)
        )
        if is_covered and not (needs_pitch and coverage.takes_crops is None):
            return Verdict()

        arrays = inputs() if inputs else None
        # A verdict on a call's data says nothing of the next call's, unless both are constant.
        is_repeatable = arrays is None or _is_warm_up(arrays)
        this_call = (scope, plan.key, scalar_classes(query.scalars), arrays is None)
        if arrays is None and scope in self._errors:
            return self._errors[scope]
        if is_repeatable and this_call in self._verdicts:
            return self._verdicts[this_call]

        coverage = deepcopy(coverage)
        verdict = verify(problem, config, query.scalars, arrays, coverage)
        is_last_resort = found.match == "given" or config == problem.baseline
        if not (verdict.error or verdict.weakness):
            self._coverages[scope] = coverage
            # A reference that keeps a cache or a counter has another key now that it has run.
            for each in {scope, scope_of(problem, config, check_key(query.space))}:
                coverage.write(each)
        elif verdict.error and arrays is None and not is_last_resort:
            self._errors[scope] = verdict
        elif is_repeatable:
            self._verdicts[this_call] = verdict
        return verdict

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


def _is_warm_up(inputs: Arrays) -> bool:
    return all(is_constant(array) or array.size == 1 for array in inputs.values())


def _needs_a_pitch_test(query: Query, plan: Plan) -> bool:
    """A user's kernel gets a crop in place only after it has shown that it heeds the pitch."""
    return bool(plan.pitched_rows) and not is_generated(query.space)


def verify_anew(problem: Problem, config: Config) -> str:
    """Returns why the config is wrong, or "". It trusts no earlier check."""
    return verify(problem, config, {}, None, Coverage()).error
