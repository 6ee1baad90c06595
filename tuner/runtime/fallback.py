"""The configs that may answer a question, from the surest to the space's default."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import get_args

from tuner.hardware import identity
from tuner.hardware.device import Device
from tuner.runtime import consensus
from tuner.runtime.found import Answer, Found, Match, Question
from tuner.space.fingerprint import verdict_key
from tuner.store.reader import Reader
from tuner.store.records import RECENT_TRIALS, Candidate, StoredSearch, split_key
from tuner.trial import OBJECTIVES, Trial

# So far down a search's ranks it is worth looking for a config that is feasible here.
_RANKS = 50
_STEPS: tuple[Match, ...] = get_args(Match)


def answers(reader: Reader, question: Question, slow_too: bool = False) -> Iterator[Answer]:
    """Each is feasible for the question's device and size. A config can come up twice.

    `slow_too` is for when a winner has proved wrong: it may have made the right configs look slow.
    """
    space, size, device = question.space, question.size, question.device
    # The usual case needs one indexed query, however much is stored.
    own = reader.own(
        space=space.name,
        device_id=device.id,
        fingerprint=space.fingerprint,
        driver=device.driver,
        size=size.text,
        dtype=size.dtype,
    )
    for search in _by_nearness(own, question):
        if question.objective in (None, search.objective):
            slow = (t for t in search.read_trials(RECENT_TRIALS) if t.status == "slow")
            rest = (
                [Candidate(trial, "") for trial in sorted(slow, key=Trial.ms)] if slow_too else []
            )
            for answer in _of_one_device(search, question, "nearest_size", rest):
                if not answer.found.outdated:
                    yield answer

    def rank(search: StoredSearch) -> tuple[bool, int, bool]:
        other_objective = question.objective not in (None, search.objective)
        outdated = search.fingerprint != space.fingerprint
        return other_objective, _STEPS.index(_relation(search, device)), outdated

    usable = [search for search in reader.searches(space.name) if _may_lend(search, question)]
    for (other_objective, step, _), group in groupby(sorted(usable, key=rank), rank):
        match = "other_objective" if other_objective else _STEPS[step]
        yield from _of_a_group(_by_nearness(list(group), question), question, match)

    problem = question.problem(question.preferred)
    yield Answer(Found(problem.baseline, "default", device, size, problem.objective), problem)


def _may_lend(search: StoredSearch, question: Question) -> bool:
    akin = search.device.id == question.device.id or search.device.kind == question.device.kind
    comparable = question.space.any_size and search.size.dims.keys() == question.size.dims.keys()
    return akin and not search.foreign and (comparable or search.size == question.size)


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


def _by_nearness(searches: Sequence[StoredSearch], question: Question) -> list[StoredSearch]:
    size, objectives = question.size, (question.preferred, *OBJECTIVES)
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


def _of_a_group(
    searches: Sequence[StoredSearch], question: Question, match: Match
) -> Iterator[Answer]:
    by_device = defaultdict(list)
    for search in searches:
        by_device[search.model].append(search)
    # Times compare only under one objective.
    nearest = [own[0] for own in by_device.values() if own[0].objective == searches[0].objective]
    if len(nearest) > 1:
        for search, candidate in consensus.ranked(nearest):
            if answer := _answer(search, candidate, question, match):
                yield answer
    for search in searches:
        yield from _of_one_device(search, question, match)


def _of_one_device(
    search: StoredSearch, question: Question, match: Match, rest: Sequence[Candidate] = ()
) -> Iterator[Answer]:
    for candidate in chain(islice(search.candidates(), _RANKS), rest[:_RANKS]):
        if answer := _answer(search, candidate, question, match):
            yield answer


def _answer(
    search: StoredSearch, candidate: Candidate, question: Question, match: Match
) -> Answer | None:
    problem = question.problem(search.objective)
    config = problem.adapted(candidate.trial.config)
    if config is None:
        return None
    outdated = search.fingerprint != question.space.fingerprint
    verified_key, void = "", False
    if match == "nearest_size" and search.size == question.size:
        match, (key, verdict) = "exact", split_key(candidate.plan_key)
        outdated |= config != candidate.trial.config
        outdated |= bool(key) and not key.startswith(problem.launch_key(config))
        if not outdated and not search.starter:
            void = verdict != verdict_key(problem, config, question.check_key)
            verified_key = key if candidate.confirmed and not void else ""
    found = Found.of(
        replace(candidate.trial, config=config), match, question.device, search, outdated
    )
    return Answer(found, problem, verified_key, void)
