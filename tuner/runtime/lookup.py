"""Finds the stored configs that can answer a query, from an exact match down to the default."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Literal, get_args

from tuner.errors import NotTunedError
from tuner.hardware import identity
from tuner.hardware.device import Device
from tuner.space.fingerprint import check_key, verdict_key
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.store.reader import Reader
from tuner.store.records import RECENT_TRIALS, Candidate, StoredSearch, split_key
from tuner.system import shell
from tuner.trial import OBJECTIVES, Config, Objective, Trial

# In the order in which they are tried.
Match = Literal[
    "exact",
    "nearest_size",
    "other_driver",
    "same_architecture",
    "same_vendor",
    "same_kind",
    "other_objective",
    "default",
]


@dataclass(frozen=True)
class Query:
    space: Space
    size: Size
    device: Device
    # None for any. Then `preferred` goes first.
    objective: Objective | None
    preferred: Objective = "call"

    @cached_property
    def check_key(self) -> str:
        return check_key(self.space)

    def problem(self, found_under: Objective) -> Problem:
        return Problem(self.space, self.size, self.device, self.objective or found_under)


@dataclass(frozen=True)
class Found:
    """A config for `device`. The fields after that describe the search that it comes from."""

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

    @classmethod
    def of(
        cls, trial: Trial, match: Match, device: Device, search: StoredSearch, outdated: bool
    ) -> "Found":
        return cls(
            trial.config,
            match,
            device,
            search.size,
            search.objective,
            trial.time_ms,
            trial.kernel_ms,
            f"{search.device.name}, {search.driver}",
            outdated,
            search.starter,
        )

    @property
    def is_exact(self) -> bool:
        return self.match == "exact" and not self.outdated


@dataclass(frozen=True)
class Answer:
    found: Found
    problem: Problem
    # The key of the plan, if it won a run-off of this very problem on the user's own machine.
    verified_key: str = ""
    # Whether it is the user's own exact result, but was verified as something else.
    void: bool = False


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


# So far down a search's ranks it is worth looking for a config that is feasible here.
_RANKS = 50
_STEPS: tuple[Match, ...] = get_args(Match)


def answers(reader: Reader, query: Query, slow_too: bool = False) -> Iterator[Answer]:
    """Each is feasible for the query's device and size. A config can come up twice.

    `slow_too` is for when a winner has proved wrong: it may have made the right configs look slow.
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
            rest = (
                [Candidate(trial, "") for trial in sorted(slow, key=Trial.ms)] if slow_too else []
            )
            for answer in _of_one_device(search, query, "nearest_size", rest):
                if not answer.found.outdated:
                    yield answer

    def rank(search: StoredSearch) -> tuple[bool, int, bool]:
        other_objective = query.objective not in (None, search.objective)
        outdated = search.fingerprint != space.fingerprint
        return other_objective, _STEPS.index(_relation(search, device)), outdated

    usable = [search for search in reader.searches(space.name) if _may_lend(search, query)]
    for (other_objective, step, _), group in groupby(sorted(usable, key=rank), rank):
        match = "other_objective" if other_objective else _STEPS[step]
        yield from _of_a_group(_by_nearness(list(group), query), query, match)

    problem = query.problem(query.preferred)
    yield Answer(Found(problem.baseline, "default", device, size, problem.objective), problem)


def _may_lend(search: StoredSearch, query: Query) -> bool:
    akin = search.device.id == query.device.id or search.device.kind == query.device.kind
    comparable = query.space.any_size and search.size.dims.keys() == query.size.dims.keys()
    return akin and not search.foreign and (comparable or search.size == query.size)


def _relation(search: StoredSearch, device: Device) -> Match:
    other = search.device
    if other.id == device.id and search.driver != device.driver:
        return "other_driver"
    # Virtual CPUs of several generations go by one name.
    if other.id == device.id and (other.architecture == device.architecture or not search.starter):
        return "nearest_size"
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


def _of_a_group(searches: Sequence[StoredSearch], query: Query, match: Match) -> Iterator[Answer]:
    by_device = defaultdict(list)
    for search in searches:
        by_device[search.model].append(search)
    # Times compare only under one objective.
    nearest = [own[0] for own in by_device.values() if own[0].objective == searches[0].objective]
    if len(nearest) > 1:
        for search, candidate in _ranked_across_devices(nearest):
            if answer := _answer(search, candidate, query, match):
                yield answer
    for search in searches:
        yield from _of_one_device(search, query, match)


def _of_one_device(
    search: StoredSearch, query: Query, match: Match, rest: Sequence[Candidate] = ()
) -> Iterator[Answer]:
    for candidate in chain(islice(search.candidates(), _RANKS), rest[:_RANKS]):
        if answer := _answer(search, candidate, query, match):
            yield answer


def _answer(
    search: StoredSearch, candidate: Candidate, query: Query, match: Match
) -> Answer | None:
    problem = query.problem(search.objective)
    config = problem.adapted(candidate.trial.config)
    if config is None:
        return None
    outdated = search.fingerprint != query.space.fingerprint
    verified_key, void = "", False
    if match == "nearest_size" and search.size == query.size:
        match, (key, verdict) = "exact", split_key(candidate.plan_key)
        outdated |= config != candidate.trial.config
        outdated |= bool(key) and not key.startswith(problem.launch_key(config))
        if not outdated and not search.starter:
            void = verdict != verdict_key(problem, config, query.check_key)
            verified_key = key if candidate.confirmed and not void else ""
    found = Found.of(replace(candidate.trial, config=config), match, query.device, search, outdated)
    return Answer(found, problem, verified_key, void)


_NOMINEES = 8
# An untried config is taken for the most similar tried one, less this for each other value.
_DOUBT = 0.9


def _ranked_across_devices(
    searches: Sequence[StoredSearch],
) -> list[tuple[StoredSearch, Candidate]]:
    """Each search's best few, by the product of their shares of each device's best speed."""
    tried = [_shares(search.trials(RECENT_TRIALS)) for search in searches]
    nominees = [(s, candidate) for s in searches for candidate in islice(s.candidates(), _NOMINEES)]
    return sorted(
        nominees, key=lambda each: -math.prod(_share(each[1].trial.config, own) for own in tried)
    )


def _shares(trials: Sequence[Trial]) -> list[tuple[Config, float]]:
    """Of the whole call and of the kernel, since transfers can hide a kernel in their noise."""
    costs = [math.sqrt(trial.ms() * trial.ms("kernel_ms")) for trial in trials]
    least = min(costs, default=math.inf)
    pairs = zip(trials, costs, strict=True)
    return [(trial.config, least / cost if trial.right else 0.0) for trial, cost in pairs]


def _share(config: Config, tried: Sequence[tuple[Config, float]]) -> float:
    items = config.items()
    apart = [
        len(config) - sum(other.get(name) == value for name, value in items) for other, _ in tried
    ]
    fewest = min(apart, default=0)
    alike = [share for (_, share), count in zip(tried, apart, strict=True) if count == fewest]
    return _DOUBT**fewest * sum(alike) / len(alike) if alike else 1.0
