"""Picks the config that an application will run. Verifies it first, unless that has been done."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from tuner.errors import CltuneError, NotTunedError, RequestError, UsersCodeError
from tuner.measure.setup import Setup
from tuner.objective import Objective
from tuner.runtime.coverage import scope_of
from tuner.runtime.lookup import answers
from tuner.runtime.query import Found, Query, not_tuned
from tuner.runtime.verification import (
    CallData,
    CallInputs,
    Verdict,
    VerdictCache,
    is_warm_up,
    needs_a_pitch_test,
)
from tuner.space.plan import Arrays, Plan
from tuner.space.scalars import describe_scalars
from tuner.store.reader import open_reader
from tuner.trial import Config, describe

# After this many configs have failed, only the default is tried.
_MOST_FAILURES = 6
# After two failures, the next config is chosen from among this many.
_ALTERNATIVES = 100

# Searches the query's size on the given test data, and stores the winner.
Tune = Callable[[Query, Arrays], None]


class CheckedLookup:
    """A given `config` takes the place of the lookup. `tune` is called for an untuned size."""

    def __init__(
        self,
        path: Path,
        exact: bool = False,
        tune: Tune | None = None,
        config: Mapping[str, Any] | None = None,
        results: Sequence[Path] = (),
    ) -> None:
        if config is not None and (exact or tune):
            raise RequestError("config= takes the place of a lookup. Leave out exact and tune.")
        self._path, self._exact, self._tune, self._config = path, exact, tune, config
        self._files = results
        # By `scope_of`.
        self._caches: dict[str, VerdictCache] = {}

    def first(self, query: Query) -> Found:
        """What `choose` would try first. It runs nothing."""
        return query.with_direct(self._next(query, []))

    def choose(self, query: Query, inputs: CallInputs | None = None) -> tuple[Found, Plan]:
        """Returns the best config that is right. Uses `inputs` where random data will not do."""
        found, plan = self._choose(query, inputs)
        is_in_doubt = needs_a_pitch_test(query.problem(found.objective), plan)
        if is_in_doubt and not self._cache_of(query, found).coverage.takes_crops:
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
            _tune_first(self._tune, query, inputs, needs_inputs or setup.has_resampled_inputs)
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
            if weakness:
                notes.append(weakness)
            if weakness and inputs and is_warm_up(inputs()):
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
            # The user's own search found the config right, perhaps on data such as sorted values.
            was_right = first.match != "default" and not first.starter
            may_be_unfit = setup.has_resampled_inputs or (was_right and setup.random_inputs)
            if has_inputs and (unusable or may_be_unfit):
                return None
            if not (unusable and first.is_exact and was_right):
                raise
            notes[:] = [f"{describe(first.config)} could not be checked again. {error}"]
            if query.scalars:
                # The config won with other scalars. The baseline is the likeliest to take any.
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
            if _is_last_answer(found, query):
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
                if (found.config not in failed or _is_last_answer(found, query))
                and (found.match == "default" or len(failed) < _MOST_FAILURES)
            )
            first = next(left)
            if len(failed) < 2:
                return first
            # The fastest configs are similar, and may share the faulty value. Take a different one.
            suspects = {item for config in failed for item in config.items()}
            others = islice(takewhile(lambda each: each.match == first.match, left), _ALTERNATIVES)
            return max([first, *others], key=lambda found: len(found.config.items() - suspects))

    def _check(self, query: Query, found: Found, plan: Plan, inputs: CallInputs | None) -> Verdict:
        problem, has_won = query.problem(found.objective), plan.key == found._verified_key
        if has_won and not (query.scalars or needs_a_pitch_test(problem, plan)):
            return Verdict()
        cache = self._cache_of(query, found)
        if has_won:
            cache.add_run_off(problem)
        is_last_resort = found.match == "given" or found.config == problem.baseline
        return cache.verdict(problem, found.config, CallData(query.scalars, inputs), is_last_resort)

    def _cache_of(self, query: Query, found: Found) -> VerdictCache:
        problem = query.problem(found.objective)
        scope = scope_of(problem, found.config, query.check_key)
        return self._caches.setdefault(scope, VerdictCache(scope))


def _tune_first(tune: Tune, query: Query, inputs: CallInputs | None, needs_inputs: bool) -> None:
    """Uses the call's inputs only where the space's own test data will not do."""
    try:
        tune(query, inputs() if inputs and needs_inputs else {})
    except UsersCodeError:
        if needs_inputs or not inputs:
            raise
        tune(query, inputs())


def _is_last_answer(found: Found, query: Query) -> bool:
    return found.match == "default" and found.config == query.problem(found.objective).baseline
