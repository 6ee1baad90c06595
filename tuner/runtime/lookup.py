"""Finds the stored configs that can answer a query, from an exact match down to the default."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain, groupby, islice
from typing import Literal, get_args

from tuner.errors import NotTunedError
from tuner.hardware import identity
from tuner.hardware.device import Device
from tuner.space.fingerprint import check_key, verdict_key
from tuner.space.plan import Plan
from tuner.space.problem import Problem
from tuner.space.size import Size, gap
from tuner.space.size_range import from_text
from tuner.space.space import Space
from tuner.store.reader import Reader
from tuner.store.records import RECENT_TRIALS, StoredRule, StoredSearch, StoredTrial, split_key
from tuner.system import shell
from tuner.trial import CHUNKS, OBJECTIVES, PLAIN_HOST, Config, Objective, Trial

# The steps of a lookup, in the order in which they are tried.
Match = Literal[
    "exact",
    "rule",
    "nearest_size",
    "other_driver",
    "same_architecture",
    "same_vendor",
    "same_kind",
    "other_kind",
    "other_objective",
    "default",
]
_STEPS: tuple[Match, ...] = get_args(Match)
# How many of a search's best configs are tried, until one is feasible here.
_RANKS = 50
# How many configs each device nominates, where several devices qualify.
_NOMINEES = 8
# A config that a device did not try gets the speed of the most similar one that it did try,
# times this for each value that differs.
_DISCOUNT = 0.9
# Sizes are alike if no dimension differs by more than a factor of two.
_ALIKE = math.log(2.001)

Source = StoredSearch | StoredRule


@dataclass(frozen=True)
class Found:
    """The config that a lookup chose, and the search that it comes from.

    Attributes:
        config: The value of each parameter, and the memory strategies.
        match: The step of the lookup that answered, such as `"exact"` or `"nearest_size"`.
        device: The device that the config is meant for.
        size: The size that it was tuned at, with `dims` and `dtype`.
        objective: The objective that it was tuned for.
        time_ms: Its time in that search. `None` for the default config, and for a rule's.
        kernel_ms: Its kernel's time in that search.
        tuned_on: The device and driver of that search.
        outdated: Whether the space's source or launches have changed since.
        starter: Whether it comes from the starter results and not from your database.
        rule: The range of the rule that chose it, or `None` if it won at a single size.
    """

    config: Config
    match: Match
    device: Device
    size: Size
    objective: Objective
    time_ms: float | None = None
    kernel_ms: float | None = None
    tuned_on: str | None = None
    outdated: bool = False
    starter: bool = False
    rule: str | None = None
    # The plan's key, if this config won a run-off of this very problem in the user's database.
    _verified_key: str = field(default="", repr=False, compare=False)
    # True for the user's own exact result, if it was verified against another reference or scalar.
    _stale: bool = field(default=False, repr=False, compare=False)

    @property
    def is_exact(self) -> bool:
        return self.match == "exact" and not self.outdated


def found_in(search: StoredSearch, trial: Trial, match: Match, device: Device) -> Found:
    tuned_on = f"{search.device.name}, {search.driver}"
    facts = (search.size, search.objective, trial.time_ms, trial.kernel_ms, tuned_on)
    return Found(trial.config, match, device, *facts, starter=search.starter)


@dataclass(frozen=True)
class Query:
    space: Space
    size: Size
    device: Device
    # None accepts any objective, and tries `preferred` first.
    objective: Objective | None
    preferred: Objective = "call"
    _problems: dict[Objective, Problem] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def check_key(self) -> str:
        return check_key(self.space)

    def problem(self, tuned_for: Objective) -> Problem:
        objective = self.objective or tuned_for
        if objective not in self._problems:
            self._problems[objective] = Problem(self.space, self.size, self.device, objective)
        return self._problems[objective]

    def plan(self, found: Found) -> Plan:
        return self.problem(found.objective).plan(found.config)


def not_tuned(query: Query, nearest: Found) -> NotTunedError:
    space, device, size = query.space, query.device, query.size
    words = ["--device", device.selector, "--space", space.origin, "--size", size.text]
    words += ["--dtype", size.dtype] * (size.dtype != space.dtypes[0])
    words += ["--objective", query.objective] if query.objective else []
    remedy = f"Run: cltune search {shell.join(words)}" if space.origin else "Tune it first."
    stale = ", from an outdated source" if nearest.outdated else ""
    return NotTunedError(
        f"{space.name} is not tuned for {size} on {device}. "
        f"Without `exact`, the match would be {nearest.match}{stale}. {remedy}"
    )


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
        if query.objective in (None, search.objective):
            slow = (t for t in search.read_trials(RECENT_TRIALS) if t.status == "slow")
            rest = map(StoredTrial.of, sorted(slow, key=Trial.ms)) if slow_too else ()
            found = _of_one_device(search, query, "nearest_size", rest)
            yield from (each for each in found if not each.outdated)

    def rank(source: Source) -> tuple[bool, bool, int, bool]:
        other_objective = query.objective not in (None, source.objective)
        step = _STEPS.index(_relation(source, device))
        outdated = source.fingerprint != space.fingerprint
        return other_objective, not _has_like_vectors(source, device), step, outdated

    searches, rules = reader.for_space(space), reader.rules(space.name)
    sources: list[Source] = [*searches, *rules]
    usable = [source for source in sources if _is_relevant(source, query)]
    memory = cache(partial(_own_memory, reader, searches, query))
    for (other_objective, _, step, _), members in groupby(sorted(usable, key=rank), rank):
        match, group = "other_objective" if other_objective else _STEPS[step], list(members)
        sized = _by_nearness([each for each in group if isinstance(each, StoredSearch)], query)
        if ruled := _by_range([each for each in group if isinstance(each, StoredRule)], query):
            # A rule was fitted for this size, so only an exact result or the user's own beats it.
            ahead = [s for s in sized if s.size == size or (ruled[0].starter and not s.starter)]
            yield from _of_a_group(ahead, query, match, memory)
        for stored in ruled:
            yield from _of_a_rule(stored, query, match, memory)
        yield from _of_a_group(sized, query, match, memory)

    problem = query.problem(query.preferred)
    if default := problem.default and problem.adapted({**problem.default, **memory()}):
        yield Found(default, "default", device, size, problem.objective)
    yield Found(problem.baseline, "default", device, size, problem.objective)


def _is_relevant(source: Source, query: Query) -> bool:
    device, other, space = query.device, source.device, query.space
    # An APU's GPU is like a discrete one, except for its memory.
    kinds = (device.kind, "dgpu") if device.kind == "apu" else (device.kind,)
    if other.id != device.id and other.kind not in kinds:
        return False
    if isinstance(source, StoredRule):
        nearest = source.rule.nearest(query.size) if space.any_size else None
        fits = source.dtype == query.size.dtype and _has_like_vectors(source, device)
        if not (fits or space.default_config is None):
            return False
        return nearest is not None and _is_of_one_class(nearest.dims, query)
    if source.foreign or source.size == query.size:
        return not source.foreign
    dims = source.size.dims
    return space.any_size and query.size.is_comparable(dims) and _is_of_one_class(dims, query)


def _is_of_one_class(dims: Mapping[str, int], query: Query) -> bool:
    """A winner for squares is no guide to a vector. The space's default tells the two apart."""
    default, size = query.space.default_config, query.size
    if default is None or max(size.gaps(dims), default=0) <= _ALIKE:
        return True
    if size.optional.keys() != dims.keys() & size.defaults.keys():
        return False
    own = {**size.context, "device": query.device}
    return bool(default(own) == default({**own, **size.defaults, **dims}))


def _has_like_vectors(source: Source, device: Device) -> bool:
    """Virtual CPUs of different generations share one name, and need different kernels."""
    if device.kind != "cpu" or not source.starter:
        return True
    return source.device.vector_width in (None, device.vector_width)


def _own_memory(reader: Reader, searches: Sequence[StoredSearch], query: Query) -> Config:
    """Strategies for a kernel that has none, or has those of another kind of device."""
    problem = query.problem(query.preferred)
    if problem.objective == "kernel":
        return {}
    device, traffic = problem.device, problem.traffic

    def apart(search: StoredSearch) -> float:
        return abs(math.log((search.traffic or traffic) / traffic))

    here = [s for s in searches if s.device.id == device.id and s.objective != "kernel"]
    if device.shares_host:
        # Which memory is zero-copy depends on the driver, and not on the kernel or the size.
        here = reader.own(1, device_id=device.id, driver=device.driver, objective=problem.objective)
    near = (s for s in sorted(here, key=apart) if device.shares_host or apart(s) <= 2 * _ALIKE)
    winner = next((trial.config for s in near for trial in s.candidates()), {})
    names = [name for name in PLAIN_HOST if name != CHUNKS or not device.shares_host]
    return {**problem.default_memory, **{name: winner[name] for name in names if name in winner}}


def _relation(search: Source, device: Device) -> Match:
    other = search.device
    if other.id == device.id and search.driver != device.driver:
        return "other_driver"
    # Virtual CPUs of different generations share one name, so also compare the architecture.
    if other.id == device.id and (other.architecture == device.architecture or not search.starter):
        return "nearest_size"
    if other.id != device.id and other.kind != device.kind:
        return "other_kind"
    if identity.chip_name(other.architecture) == identity.chip_name(device.architecture):
        return "same_architecture"
    return "same_vendor" if other.vendor == device.vendor else "same_kind"


def _by_nearness(searches: Sequence[StoredSearch], query: Query) -> list[StoredSearch]:
    size, objectives = query.size, (query.preferred, *OBJECTIVES)
    return sorted(
        searches,
        key=lambda search: (
            search.size != size,
            search.size.dtype != size.dtype,
            search.starter,
            objectives.index(search.objective),
            size.distance(search.size.dims),
        ),
    )


def _by_range(rules: Sequence[StoredRule], query: Query) -> list[StoredRule]:
    """The user's own first. Then the nearest, and of those the one with the narrowest range."""
    size, objectives = query.size, (query.preferred, *OBJECTIVES)

    def key(stored: StoredRule) -> tuple[object, ...]:
        distance = size.distance((stored.rule.nearest(size) or size).dims)
        width = sum(gap(*ends) for ends in from_text(stored.rule.sizes).values())
        other_dtype = stored.dtype != size.dtype
        return stored.starter, other_dtype, distance, objectives.index(stored.objective), width

    return sorted(rules, key=key)


def _of_a_rule(
    stored: StoredRule, query: Query, match: Match, memory: Callable[[], Config]
) -> Iterator[Found]:
    problem = query.problem(query.preferred)
    has_memory = stored.objective != "kernel" and stored.device.kind == query.device.kind
    for chosen in stored.rule.choices(query.size):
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
    nearest = [own[0] for own in by_device.values() if own[0].objective == searches[0].objective]
    if len(nearest) > 1:
        for search, candidate in _ranked_across_devices(nearest):
            if found := _adapted(search, candidate, query, match):
                yield found
    for search in searches:
        yield from _of_one_device(search, query, match)


def _of_one_device(
    search: StoredSearch, query: Query, match: Match, rest: Iterable[StoredTrial] = ()
) -> Iterator[Found]:
    for trial in chain(islice(search.candidates(), _RANKS), islice(rest, _RANKS)):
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
            verified_key = key if trial.won_run_off and not stale else ""
    found = found_in(search, trial, match, query.device)
    return replace(
        found, config=config, outdated=outdated, _verified_key=verified_key, _stale=stale
    )


def _ranked_across_devices(
    searches: Sequence[StoredSearch],
) -> list[tuple[StoredSearch, StoredTrial]]:
    """Each search's best few configs, by the product of their shares of each device's top speed."""
    tried = [_shares(search.trials(RECENT_TRIALS)) for search in searches]
    nominees = [(s, trial) for s in searches for trial in islice(s.candidates(), _NOMINEES)]
    return sorted(nominees, key=lambda n: -math.prod(_share(n[1].config, own) for own in tried))


def _shares(trials: Sequence[Trial]) -> list[tuple[Config, float]]:
    """Counts the kernel's time as well as the call's, because noisy transfers can hide it."""
    costs = [math.sqrt(trial.ms() * trial.ms("kernel_ms")) for trial in trials]
    least = min(costs, default=math.inf)
    pairs = zip(trials, costs, strict=True)
    return [(trial.config, least / cost if trial.right else 0.0) for trial, cost in pairs]


def _share(config: Config, tried: Sequence[tuple[Config, float]]) -> float:
    items = config.items()
    apart = [sum(other.get(name) != value for name, value in items) for other, _ in tried]
    fewest = min(apart, default=0)
    alike = [share for (_, share), count in zip(tried, apart, strict=True) if count == fewest]
    return _DISCOUNT**fewest * sum(alike) / len(alike) if alike else 1.0
