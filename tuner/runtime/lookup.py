"""Finds the stored configs that can answer a query, from an exact match down to the default."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice, takewhile

from tuner.errors import RequestError
from tuner.hardware import identity
from tuner.hardware.device import Device
from tuner.objective import is_other, is_resident
from tuner.runtime.query import Found, Match, Query, Relation, found_in
from tuner.runtime.relevance import (
    ALIKE,
    StoredResult,
    is_relevant,
    relation,
    serves_other_sizes,
    sort_key,
)
from tuner.space.fingerprint import verdict_key
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.store.namesakes import ran_on
from tuner.store.reader import Reader
from tuner.store.records import (
    PASSED_CASES,
    RECENT_TRIALS,
    StoredDevice,
    StoredRule,
    StoredSearch,
    StoredTrial,
    split_key,
)
from tuner.trial import CHUNKS, PLAIN_HOST, Config, Trial, host_part, kernel_part

# How many of a search's best configs are tried, until one is feasible here.
_RANKS = 50
# How many configs each device nominates, where several devices qualify.
_NOMINEES = 8
# A config that a device did not try gets the speed of the most similar one that it did try,
# times this for each value that differs.
_DISCOUNT = 0.9


def answers(reader: Reader, query: Query, slow_too: bool = False) -> Iterator[Found]:
    """Yields configs that are feasible for the query, the most trustworthy first. May repeat one.

    Pass `slow_too` after a winner has proved wrong. Right configs may have looked slow beside it.
    """
    space, size, device = query.space, query.size, query.device
    yield from _own_exact_answers(reader, query, slow_too)

    searches = reader.for_space(space)
    results: list[StoredResult] = [*searches, *reader.rules(space.name)]
    relevant = [result for result in results if is_relevant(result, query)]
    memory = cache(partial(_own_memory, reader, searches, query))
    for result in sorted(relevant, key=partial(sort_key, query=query)):
        if isinstance(result, StoredRule):
            yield from _of_a_rule(result, query, memory)
        else:
            yield from _of_a_search(result, searches, query, memory)

    yield from _of_a_built_in(reader, query)
    problem = query.problem(query.preferred)
    if default := problem.default and problem.adapted({**problem.default, **memory()}):
        yield Found(default, "default", device, size, problem.objective)
    yield Found(problem.baseline, "default", device, size, problem.objective)


def _own_exact_answers(reader: Reader, query: Query, slow_too: bool) -> Iterator[Found]:
    """The usual case. It needs one indexed query, however much is stored."""
    searches = reader.own_on(
        query.device,
        space=query.space.name,
        fingerprint=query.space.fingerprint,
        driver=query.device.driver,
        size=query.size.text,
        dtype=query.size.dtype,
    )
    for search in sorted(searches, key=partial(sort_key, query=query)):
        if is_other(search.objective, query.objective):
            continue
        for trial in _best_trials(search, slow_too):
            found = _adapted(search, trial, query, "nearest_size")
            if found and not found.outdated:
                yield found


def _best_trials(search: StoredSearch, slow_too: bool = False) -> Iterator[StoredTrial]:
    yield from islice(search.candidates(), _RANKS)
    if slow_too:
        slow = [trial for trial in search.read_trials(RECENT_TRIALS) if trial.status == "slow"]
        yield from map(StoredTrial.of, sorted(slow, key=Trial.ms)[:_RANKS])


def _match(result: StoredResult, query: Query) -> Match:
    if is_other(result.objective, query.objective):
        return "other_objective"
    return relation(result, query.device)


def _of_a_rule(stored: StoredRule, query: Query, memory: Callable[[], Config]) -> Iterator[Found]:
    problem, match = query.problem(query.preferred), _match(stored, query)
    is_other_kind = relation(stored, query.device) == "other_kind"
    for chosen in stored.rule.choices(query.size, problem.default):
        if is_other_kind or is_resident(stored.objective):
            chosen = {**kernel_part(chosen), **memory()}
        if config := problem.adapted(chosen):
            yield Found(
                config,
                "rule" if match == "nearest_size" else match,
                query.device,
                query.size,
                problem.objective,
                tuned_on=f"{stored.device.name}, {stored.driver}",
                outdated=stored.fingerprint != query.space.fingerprint,
                starter=stored.starter,
                added=stored.added,
                rule=stored.rule.sizes,
            )


def _of_a_search(
    search: StoredSearch,
    searches: Sequence[StoredSearch],
    query: Query,
    memory: Callable[[], Config],
) -> Iterator[Found]:
    related = relation(search, query.device)
    peers = peers_of(search, searches, query.space, related)
    for origin, trial in ranked_trials(search, peers):
        found = _adapted(origin, trial, query, _match(search, query))
        if found and related == "other_kind":
            problem = query.problem(query.preferred)
            if config := problem.adapted({**kernel_part(found.config), **memory()}):
                yield replace(found, config=config, objective=problem.objective)
        elif found:
            yield found


def _of_a_built_in(reader: Reader, query: Query) -> Iterator[Found]:
    """A space from one line starts from the results of the built-in space that is most like it."""
    if not (start := query.space.starting_point(query.size)):
        return
    theirs = answers(reader, replace(query, space=start.space, size=start.size))
    for found in islice(takewhile(lambda each: each.match != "default", theirs), _NOMINEES):
        if config := query.problem(found.objective).adapted(start.translated(found.config)):
            yield Found(
                config,
                "built_in",
                query.device,
                query.size,
                found.objective,
                tuned_on=found.tuned_on,
                starter=found.starter,
                added=found.added,
            )


def _adapted(search: StoredSearch, trial: StoredTrial, query: Query, match: Match) -> Found | None:
    """The stored config, fitted to the query's space, size and device. None if it cannot fit."""
    config = query.problem(search.objective).adapted(trial.config)
    if config is None:
        return None
    outdated = search.fingerprint != query.space.fingerprint
    found = replace(found_in(search, trial, match, query.device), config=config, outdated=outdated)
    if match == "nearest_size" and search.size == query.size:
        found = _as_exact(found, trial, query)
    if ran_on(search, query.device) and (direct := search.direct()):
        found = _with_direct_winner(found, direct, query)
    return found


def _as_exact(found: Found, trial: StoredTrial, query: Query) -> Found:
    """Compares the keys that the search stored with those of today."""
    problem, config = query.problem(found.objective), found.config
    plan_key, verdict = split_key(trial.plan_key)
    has_other_launches = bool(plan_key) and not plan_key.startswith(problem.launch_key(config))
    if found.outdated or config != trial.config or has_other_launches:
        return replace(found, match="exact", outdated=True)
    if found.starter:
        return replace(found, match="exact")
    had_cases = trial.plan_key.endswith(PASSED_CASES) or query.space.is_generated
    won_without_cases = trial.won_run_off and not had_cases
    if won_without_cases or verdict != verdict_key(problem, config, query.check_key):
        return replace(found, match="exact", _stale=True)
    return replace(found, match="exact", _verified_key=plan_key if trial.won_run_off else "")


def _with_direct_winner(found: Found, winner: Trial, query: Query) -> Found:
    """The winner's chunks and its time hold only for the size of its search."""
    host = host_part(winner.config)
    if not found.is_exact:
        host.pop(CHUNKS, None)
    choices = query.problem(found.objective).choices
    offered = {name: value for name, value in host.items() if value in choices.get(name, ())}
    direct_ms = winner.time_ms if found.is_exact else None
    return replace(found, direct=offered, direct_ms=direct_ms, _direct_ran=offered == host)


def peers_of(
    search: StoredSearch, searches: Iterable[StoredSearch], space: BaseSpace, related: Relation
) -> list[StoredSearch]:
    """Searches like this one, on other devices that are `related` to the query's in the same way.

    Each of those devices gives the search whose size is the nearest.
    """
    if related == "nearest_size":
        return []
    size = Size(search.size.dims, search.size.dtype, space.optional_dims)
    traits = _traits(search, space, related)
    alike = [
        other
        for other in searches
        if other.model != search.model
        and _traits(other, space, related) == traits
        and _can_stand_for(other, size, space)
    ]
    nearest: dict[tuple[str, str], StoredSearch] = {}
    for other in sorted(alike, key=lambda other: size.distance(other.size.dims)):
        nearest.setdefault(other.model, other)
    return [*nearest.values()]


def _traits(search: StoredSearch, space: BaseSpace, related: Relation) -> tuple[object, ...]:
    """What peers have in common. Times can be compared only under one objective."""
    device = search.device
    family = {
        "other_driver": device.id,
        "same_architecture": identity.chip_name(device.architecture),
        "same_vendor": device.vendor,
    }
    return (
        family.get(related),
        device.kind,
        device.vector_width if device.kind == "cpu" and search.starter else None,
        search.layer,
        search.foreign,
        search.fingerprint == space.fingerprint,
        search.objective,
        search.size.dtype,
    )


def _can_stand_for(search: StoredSearch, size: Size, space: BaseSpace) -> bool:
    if search.size == size:
        return True
    dims = search.size.dims
    if not (size.is_comparable(dims) and serves_other_sizes(search, space, size.dtype)):
        return False
    return not space.default_config or size.is_within(ALIKE, dims)


def ranked_trials(
    search: StoredSearch, peers: Sequence[StoredSearch]
) -> Iterator[tuple[StoredSearch, StoredTrial]]:
    """The trials to try, each with its search. Those that are fast on all devices go first."""
    if peers:
        searches = [search, *peers]
        speeds = [_relative_speeds(each) for each in searches]
        nominees = [(s, trial) for s in searches for trial in islice(s.candidates(), _NOMINEES)]

        def overall_speed(nominee: tuple[StoredSearch, StoredTrial]) -> float:
            return math.prod(_estimated_speed(nominee[1].config, own) for own in speeds)

        yield from sorted(nominees, key=overall_speed, reverse=True)
    for trial in _best_trials(search):
        yield search, trial


def _relative_speeds(search: StoredSearch) -> list[tuple[Config, float]]:
    """Each config's share of the top speed. The kernel counts too, as noisy transfers hide it."""
    trials = search.trials(RECENT_TRIALS)
    costs = [math.sqrt(trial.ms() * trial.ms("kernel_ms")) for trial in trials]
    least = min(costs, default=math.inf)
    pairs = zip(trials, costs, strict=True)
    return [(trial.config, least / cost if trial.right else 0.0) for trial, cost in pairs]


def _estimated_speed(config: Config, tried: Sequence[tuple[Config, float]]) -> float:
    if not tried:
        return 1.0
    items = config.items()
    apart = [sum(other.get(name) != value for name, value in items) for other, _ in tried]
    fewest = min(apart)
    alike = [speed for (_, speed), count in zip(tried, apart, strict=True) if count == fewest]
    return _DISCOUNT**fewest * sum(alike) / len(alike)


def _own_memory(reader: Reader, searches: Sequence[StoredSearch], query: Query) -> Config:
    """Strategies for a kernel that has none, or has those of another kind of device."""
    problem, device = query.problem(query.preferred), query.device
    if is_resident(problem.objective):
        return {}
    if device.shares_host:
        latest = latest_memory(reader, device, device.driver, problem.objective)
        return {**problem.default_memory, **latest}
    nbytes = sum(buffer.nbytes for buffer in problem.buffers)

    def factor(search: StoredSearch) -> float:
        other = moved_bytes(query.space, search)
        return max(nbytes, other) / min(nbytes, other) if other else math.inf

    similar = [s for s in searches if s.device.id == device.id and factor(s) <= ALIKE * ALIKE]
    return {**problem.default_memory, **winning_memory(sorted(similar, key=factor))}


def latest_memory(
    reader: Reader, device: Device | StoredDevice, driver: str, objective: str
) -> Config:
    """Of any space: which memory is zero-copy depends on the driver, and not on the kernel."""
    latest = reader.own_on(device, 1, driver=driver, objective=objective)
    return {name: value for name, value in winning_memory(latest).items() if name != CHUNKS}


def winning_memory(searches: Sequence[StoredSearch]) -> Config:
    """The strategies and chunks of the first search that has a winner."""
    winner = next((trial.config for search in searches for trial in search.candidates()), {})
    return {name: winner[name] for name in PLAIN_HOST if name in winner}


def moved_bytes(space: BaseSpace, search: StoredSearch) -> int:
    """The bytes of the host's arrays in a call of that search. Zero if it moved none."""
    if is_resident(search.objective):
        return 0
    try:
        return space.host_bytes(space.size(search.size.dims, search.size.dtype))
    except RequestError:
        return 0
