"""Tells a space's own results from those of other spaces and versions with the same name.

Spaces with one source and size even share a stored search, if they differ only in their values,
constraints, launches or data. Each trial's key then tells whose it is.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TypeVar, cast

from tuner.errors import RequestError
from tuner.space.fingerprint import check_key, verdict_key
from tuner.space.problem import Problem
from tuner.space.space import BaseSpace
from tuner.store.records import EVERY_TRIAL, StoredRule, StoredSearch, split_key, stored_key
from tuner.system import shell
from tuner.trial import Trial, kernel_part

SearchOrRule = TypeVar("SearchOrRule", bound=StoredSearch | StoredRule)

_BEFORE_ANY_VERDICT = ("compile_error", "launch_error")


def own_results(space: BaseSpace | None, stored: Sequence[SearchOrRule]) -> list[SearchOrRule]:
    """Narrows the results under a space's name to its own. Without a space, all count."""
    if space is None:
        return list(stored)
    own = [part for part in _own_parts(space, stored) if part]
    # Shipped results outlive a change to the source, because their user may lack the devices.
    own = own or [each for each in stored if each.starter and _may_be_older(space, each)]
    if stored and not own:
        raise RequestError(
            f"{space.origin or 'The space'} or its kernel has changed since {space.name} was "
            "searched, or another space has that name. Search it first. For the old results, give "
            f"the name alone: --space {shell.quote(space.name)}"
        )
    return own


def older_versions(space: BaseSpace, stored: Sequence[StoredSearch]) -> list[StoredSearch]:
    others = (s for s in stored if s.fingerprint != space.fingerprint and not s.foreign)
    return [search for search in others if _may_be_older(space, search)]


def own_winners_first(space: BaseSpace, stored: Sequence[SearchOrRule]) -> list[SearchOrRule]:
    """Where the space has a winner of its own on a device, leaves out other spaces' there.

    A winner at another size stays if an older version could have found it, as lookups serve it.
    """
    searches = [each for each in stored if isinstance(each, StoredSearch)]
    won = {
        search: part
        for search, part in zip(searches, _own_parts(space, searches), strict=True)
        if part and any(trial.won_run_off for trial in islice(part.candidates(), 1))
    }
    models = {search.model for search in won}
    places = {(search.model, search.size) for search in won}
    kept: list[StoredSearch | StoredRule] = []
    for each in stored:
        if not isinstance(each, StoredSearch) or each.model not in models:
            kept.append(each)
        elif each in won:
            kept.append(won[each])
        elif (each.model, each.size) not in places and _may_be_older(space, each):
            kept.append(each)
    return cast(list[SearchOrRule], kept)


def _own_parts(space: BaseSpace, stored: Sequence[SearchOrRule]) -> Iterator[SearchOrRule | None]:
    """Yields, for each result, the part of it that belongs to the space, or None."""
    judged_by = check_key(space)
    for each in stored:
        if isinstance(each, StoredSearch) and each.foreign:
            yield each if _has_same_parameters(space, each) else None
        elif each.fingerprint != space.fingerprint:
            yield None
        elif isinstance(each, StoredSearch):
            yield cast(SearchOrRule | None, _own_part(space, each, judged_by))
        else:
            yield each


def _may_be_older(space: BaseSpace, stored: StoredSearch | StoredRule) -> bool:
    """Whether the space has each dimension of a search, and each value of its winner."""
    if isinstance(stored, StoredRule) or not (winner := next(stored.candidates(), None)):
        return False
    values = kernel_part(winner.config).items()
    has_values = all(value in space.params.get(name, ()) for name, value in values)
    return has_values and stored.size.dims.keys() <= {*space.dims, *space.optional_dims}


def _has_same_parameters(space: BaseSpace, search: StoredSearch) -> bool:
    """Another tuner's results tell only the parameters' names of their space."""
    theirs = {name.lower() for trial in search.trials(1) for name in kernel_part(trial.config)}
    return theirs == {name.lower() for name in space.params}


def _own_part(space: BaseSpace, search: StoredSearch, judged_by: str) -> StoredSearch | None:
    """Returns the search with only the trials that the space would run as they were run."""
    device = search.device.as_device(search.driver)
    if device is None:
        return search
    try:
        size = space.size(search.size.dims, search.size.dtype)
        problem = Problem(space, size, device, search.objective)
    except RequestError:
        return None

    def is_planned_alike(trial: Trial) -> bool:
        config, plan_key = problem.adapted(trial.config), split_key(stored_key(trial))[0]
        if config is None:
            return False
        return not plan_key or plan_key.startswith(problem.launch_key(config))

    def is_judged_alike(trial: Trial) -> bool:
        config, verdict = problem.adapted(trial.config), split_key(stored_key(trial))[1]
        return config is not None and verdict == verdict_key(problem, config, judged_by)

    def trials() -> Iterator[Trial]:
        return chain(islice(search.candidates(), 1), search.read_trials(EVERY_TRIAL))

    # A results file has a key only for its winner.
    has_keys = any(map(stored_key, trials()))

    def planned() -> Iterator[Trial]:
        return filter(is_planned_alike, filter(stored_key, trials()) if has_keys else trials())

    if not any(planned()):
        return None
    # After a change of tolerance no verdict's key fits, and the trials are still the space's own.
    has_verdicts = any(map(is_judged_alike, planned()))

    def is_own(trial: Trial) -> bool:
        was_judged = split_key(stored_key(trial))[1] and trial.status not in _BEFORE_ANY_VERDICT
        if has_verdicts and was_judged:
            return is_judged_alike(trial)
        return is_planned_alike(trial)

    return _narrowed(search, is_own)


def _narrowed(search: StoredSearch, is_own: Callable[[Trial], bool]) -> StoredSearch:
    def trials(most: int | None) -> Iterator[Trial]:
        own = filter(is_own, search.read_trials(EVERY_TRIAL if most else None))
        return own if most in (None, EVERY_TRIAL) else iter(deque(own, most))

    def run_offs() -> list[list[Trial]]:
        kept = ([*filter(is_own, entrants)] for entrants in search.run_offs())
        return [entrants for entrants in kept if entrants]

    def direct() -> Trial | None:
        winner = next(search.candidates(), None)
        return search.direct() if winner and is_own(winner) else None

    return replace(
        search,
        candidates=lambda: filter(is_own, search.candidates()),
        read_trials=trials,
        run_offs=run_offs,
        direct=direct,
    )
