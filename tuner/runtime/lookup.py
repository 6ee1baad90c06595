"""Finds the stored configs that can answer a query, from an exact match down to the default."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, groupby, islice, takewhile
from typing import get_args

from tuner.objective import Objective, is_other, is_resident, objective_rank
from tuner.runtime.query import Found, Match, Query, found_in
from tuner.runtime.relevance import Source, has_like_vectors, is_relevant, own_memory, relation
from tuner.space.catalog import is_generated
from tuner.space.fingerprint import verdict_key
from tuner.store.reader import Reader
from tuner.store.records import (
    PASSED_CASES,
    RECENT_TRIALS,
    StoredRule,
    StoredSearch,
    StoredTrial,
    split_key,
)
from tuner.trial import CHUNKS, Config, Trial, host_part

_STEPS: tuple[Match, ...] = get_args(Match)
# How many of a search's best configs are tried, until one is feasible here.
RANKS = 50
# How many configs each device nominates, where several devices qualify.
NOMINEES = 8
# A config that a device did not try gets the speed of the most similar one that it did try,
# times this for each value that differs.
_DISCOUNT = 0.9


def answers(reader: Reader, query: Query, slow_too: bool = False) -> Iterator[Found]:
    """Yields configs that are feasible for the query, the most trustworthy first. May repeat one.

    Pass `slow_too` after a winner has proved wrong. Right configs may have looked slow beside it.
    """
    space, size, device = query.space, query.size, query.device
    # The usual case needs one indexed query, however much is stored.
    own = reader.own(
        space=space.name,
        device_id=device.id,
        fingerprint=space.fingerprint,
        driver=device.driver,
        size=size.text,
        dtype=size.dtype,
    )
    for search in _by_nearness(own, query):
        if not is_other(search.objective, query.objective):
            slow = (t for t in search.read_trials(RECENT_TRIALS) if t.status == "slow")
            rest = map(StoredTrial.of, sorted(slow, key=Trial.ms)) if slow_too else ()
            found = _of_one_device(search, query, "nearest_size", rest)
            yield from (each for each in found if not each.outdated)

    def rank(source: Source) -> tuple[bool, bool, int, bool]:
        other_objective = is_other(source.objective, query.objective)
        step = _STEPS.index(relation(source, device))
        outdated = source.fingerprint != space.fingerprint
        return other_objective, not has_like_vectors(source, device), step, outdated

    searches, rules = reader.for_space(space), reader.rules(space.name)
    sources: list[Source] = [*searches, *rules]
    usable = [source for source in sources if is_relevant(source, query)]
    memory = cache(partial(own_memory, reader, searches, query))
    for (other_objective, _, step, _), members in groupby(sorted(usable, key=rank), rank):
        match, group = "other_objective" if other_objective else _STEPS[step], list(members)
        sized = _by_nearness([each for each in group if isinstance(each, StoredSearch)], query)
        if ruled := _by_range([each for each in group if isinstance(each, StoredRule)], query):
            # A rule was fitted for this size, so only an exact result or the user's own beats it.
            ahead = [s for s in sized if s.size == size or s.layer < ruled[0].layer]
            yield from _of_a_group(ahead, query, match, memory)
        for stored in ruled:
            yield from _of_a_rule(stored, query, match, memory)
        yield from _of_a_group(sized, query, match, memory)

    yield from _of_a_built_in(reader, query)
    problem = query.problem(query.preferred)
    if default := problem.default and problem.adapted({**problem.default, **memory()}):
        yield Found(default, "default", device, size, problem.objective)
    yield Found(problem.baseline, "default", device, size, problem.objective)


def _of_a_built_in(reader: Reader, query: Query) -> Iterator[Found]:
    """A space from one line starts from the results of the built-in space that is most like it."""
    if not (start := query.space.starting_point(query.size)):
        return
    theirs = answers(reader, replace(query, space=start.space, size=start.size))
    for found in islice(takewhile(lambda each: each.match != "default", theirs), NOMINEES):
        if config := query.problem(found.objective).adapted(start.translated(found.config)):
            facts = (query.device, query.size, found.objective)
            yield Found(config, "built_in", *facts, tuned_on=found.tuned_on, starter=found.starter)


def _preference(objective: Objective, query: Query) -> int:
    return -1 if objective == query.preferred else objective_rank(objective)


def _by_nearness(searches: Sequence[StoredSearch], query: Query) -> list[StoredSearch]:
    size = query.size
    return sorted(
        searches,
        key=lambda search: (
            search.size != size,
            search.size.dtype != size.dtype,
            search.layer,
            _preference(search.objective, query),
            size.distance(search.size.dims),
        ),
    )


def _by_range(rules: Sequence[StoredRule], query: Query) -> list[StoredRule]:
    """The user's own first. Then the nearest, and of those the one with the narrowest range."""
    size = query.size

    def key(stored: StoredRule) -> tuple[object, ...]:
        distance = size.distance((stored.rule.nearest(size) or size).dims)
        other_dtype = stored.dtype != size.dtype
        return (
            stored.layer,
            other_dtype,
            distance,
            _preference(stored.objective, query),
            stored.rule.width,
        )

    return sorted(rules, key=key)


def _of_a_rule(
    stored: StoredRule, query: Query, match: Match, memory: Callable[[], Config]
) -> Iterator[Found]:
    problem = query.problem(query.preferred)
    has_memory = not is_resident(stored.objective) and stored.device.kind == query.device.kind
    for chosen in stored.rule.choices(query.size, problem.default):
        if config := problem.adapted(chosen if has_memory else {**chosen, **memory()}):
            yield Found(
                config,
                "rule" if match == "nearest_size" else match,
                query.device,
                query.size,
                problem.objective,
                tuned_on=f"{stored.device.name}, {stored.driver}",
                outdated=stored.fingerprint != query.space.fingerprint,
                starter=stored.starter,
                rule=stored.rule.sizes,
            )


def _of_a_group(
    searches: Sequence[StoredSearch], query: Query, match: Match, memory: Callable[[], Config]
) -> Iterator[Found]:
    problem = query.problem(query.preferred)
    for found in _of_devices(searches, query, match):
        if not (query.device.kind == "apu" and all(s.device.kind == "dgpu" for s in searches)):
            yield found
        elif config := problem.adapted({**found.config, CHUNKS: 1, **memory()}):
            yield replace(found, config=config, objective=problem.objective)


def _of_devices(searches: Sequence[StoredSearch], query: Query, match: Match) -> Iterator[Found]:
    by_device = defaultdict(list)
    for search in searches:
        by_device[search.model].append(search)
    # Times can be compared only under one objective.
    kind = searches and objective_rank(searches[0].objective)
    nearest = [own[0] for own in by_device.values() if objective_rank(own[0].objective) == kind]
    if len(nearest) > 1:
        for search, candidate in _ranked_across_devices(nearest):
            if found := _adapted(search, candidate, query, match):
                yield found
    for search in searches:
        yield from _of_one_device(search, query, match)


def _of_one_device(
    search: StoredSearch, query: Query, match: Match, rest: Iterable[StoredTrial] = ()
) -> Iterator[Found]:
    for trial in chain(islice(search.candidates(), RANKS), islice(rest, RANKS)):
        if found := _adapted(search, trial, query, match):
            yield found


def _adapted(search: StoredSearch, trial: StoredTrial, query: Query, match: Match) -> Found | None:
    """The stored config, fitted to the query's space, size and device. None if it cannot fit."""
    problem = query.problem(search.objective)
    config = problem.adapted(trial.config)
    if config is None:
        return None
    outdated = search.fingerprint != query.space.fingerprint
    verified_key, stale = "", False
    if match == "nearest_size" and search.size == query.size:
        match, (key, verdict) = "exact", split_key(trial.plan_key)
        outdated |= config != trial.config
        outdated |= bool(key) and not key.startswith(problem.launch_key(config))
        if not outdated and not search.starter:
            stale = verdict != verdict_key(problem, config, query.check_key)
            had_cases = trial.plan_key.endswith(PASSED_CASES) or is_generated(query.space)
            verified_key = key if trial.won_run_off and had_cases and not stale else ""
    found = found_in(search, trial, match, query.device)
    if search.model == query.device.model and (direct := search.direct()):
        # The chunks and the time hold only for that size.
        is_exact = match == "exact" and not outdated
        host = {n: x for n, x in host_part(direct.config).items() if is_exact or n != CHUNKS}
        offered = {n: x for n, x in host.items() if x in problem.choices.get(n, ())}
        direct_ms = direct.time_ms if is_exact else None
        found = replace(found, direct=offered, direct_ms=direct_ms, _direct_ran=offered == host)
    return replace(
        found, config=config, outdated=outdated, _verified_key=verified_key, _stale=stale
    )


def _ranked_across_devices(
    searches: Sequence[StoredSearch],
) -> list[tuple[StoredSearch, StoredTrial]]:
    """Each search's best few configs, by the product of their shares of each device's top speed."""
    tried = [*map(shares, searches)]
    nominees = [(s, trial) for s in searches for trial in islice(s.candidates(), NOMINEES)]
    return sorted(nominees, key=lambda n: -math.prod(share(n[1].config, own) for own in tried))


def shares(search: StoredSearch) -> list[tuple[Config, float]]:
    """Counts the kernel's time as well as the call's, because noisy transfers can hide it."""
    trials = search.trials(RECENT_TRIALS)
    costs = [math.sqrt(trial.ms() * trial.ms("kernel_ms")) for trial in trials]
    least = min(costs, default=math.inf)
    pairs = zip(trials, costs, strict=True)
    return [(trial.config, least / cost if trial.right else 0.0) for trial, cost in pairs]


def share(config: Config, tried: Sequence[tuple[Config, float]]) -> float:
    """A config's share of a search's top speed. It has three digits, as it has in a C header."""
    items = config.items()
    apart = [sum(other.get(name) != value for name, value in items) for other, _ in tried]
    fewest = min(apart, default=0)
    alike = [own for (_, own), count in zip(tried, apart, strict=True) if count == fewest]
    return float(f"{_DISCOUNT**fewest * sum(alike) / len(alike):.3g}") if alike else 1.0
