"""Sums a comparison up: who is faster, what differs, and what carrying a winner over costs."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, permutations
from typing import NamedTuple

from tuner.reporting.review import Review
from tuner.reporting.scope import ShortNames, as_addressed, differences, is_yours, typical
from tuner.store.records import StoredSearch, config_id
from tuner.text import counted, listed, percent, times
from tuner.trial import PLAIN_HOST, Value, host_part, kernel_part

# A change matters if it is worth this share of the speed.
_MATTERS = 0.05
_MOST_NAMED = 3
# Speeds within this ratio are called level.
_LEVEL = 1.05
# A winner with this share of the best speed is said to lose nothing.
_ALL_THE_SPEED = 0.995
# A search is too short with fewer trials than this, if another one has many times as many.
_FEW_TRIALS, _MANY_TIMES = 10, 10


class Summary(NamedTuple):
    text: str
    # With three devices or more, the step from each to the next.
    steps: list[str]
    # The parameters in which the winners differ, the costliest first.
    differing: list[str]


def summary_of(reviews: Sequence[Review], names: ShortNames) -> Summary:
    names = as_addressed([review.search for review in reviews], names)
    changes = {pair: _changes(*pair) for pair in pairwise(reviews)}
    steps = [_sentences(_step(*pair, own, names)) for pair, own in changes.items()]
    every = [change for own in changes.values() for change in own]
    weights: dict[str, float] = {}
    for change in every:
        weights[change.name] = weights.get(change.name, 0) + change.weight
    differing = sorted(weights, key=lambda name: (-weights[name], name not in PLAIN_HOST))
    caveats = [*_not_like_for_like(reviews, names), *_too_short(reviews, names)]
    if len(reviews) < 3:
        return Summary(_sentences([*caveats, *steps]), [], differing)
    costly = [name for name in differing if weights[name]][:_MOST_NAMED]
    if not costly:
        differ = _nothing_matters(every)
    elif len(differing) > len(costly):
        differ = f"the winners differ in {len(differing)} parameters, above all in {listed(costly)}"
    else:
        differ = f"the winners differ in {listed(costly)}"
    sentences = [*_who_is_fastest(reviews, names), f"Across {len(reviews)} devices, {differ}."]
    return Summary(_sentences([*caveats, *sentences, *_carrying(reviews, names)]), steps, differing)


def _sentences(parts: Iterable[str]) -> str:
    return " ".join("Y" + part[1:] if part.startswith("your ") else part for part in parts)


def _not_like_for_like(reviews: Sequence[Review], names: ShortNames) -> Iterator[str]:
    usual = typical(reviews).search
    unlike: dict[str, list[str]] = {}
    for review in reviews:
        if how := list(_how_it_ran(review, usual)):
            unlike.setdefault(listed(how), []).append(names[review.search.chip])
    if unlike:
        parts = (f"{listed(devices)} ran {how}" for how, devices in unlike.items())
        yield f"These figures are not like for like: {'; '.join(parts)}."


def _too_short(reviews: Sequence[Review], names: ShortNames) -> Iterator[str]:
    """A device looks slow if its search was much shorter than the others'."""
    most = max(len(review.trials) for review in reviews)
    for review in reviews:
        count = len(review.trials)
        if is_yours(review.search) and count < _FEW_TRIALS and count * _MANY_TIMES < most:
            yield (
                f"{names[review.search.chip]} has tried only {counted(count, 'config')}, so it may "
                "look too slow. Search again to go on."
            )


def _how_it_ran(review: Review, usual: StoredSearch) -> Iterator[str]:
    search = review.search
    differs = differences(search, usual)
    if "template" in differs:
        if usual.foreign:
            yield "another kernel than the imported results"
        elif review.is_current:
            yield "a newer version of the kernel's source"
        else:
            yield f"another version of the kernel's source (--template {search.fingerprint})"
    if "size" in differs:
        yield f"at {search.size.text or 'no stated size'}"
    if "dtype" in differs:
        yield f"with {search.size.dtype or 'no stated type'}"
    if "objective" in differs:
        yield f"under --objective {search.objective}"


def _is_same_work(first: Review, second: Review) -> bool:
    """Whether a ratio of their kernels' times means anything."""
    is_sum = "chunks" in (first.kernel.source, second.kernel.source)
    is_same_kernel = first.search.foreign == second.search.foreign
    return first.search.size == second.search.size and is_same_kernel and not is_sum


def _who_is_fastest(reviews: Sequence[Review], names: ShortNames) -> Iterator[str]:
    usual = typical(reviews)
    kernels = {review: review.kernel.ms for review in reviews if _is_same_work(review, usual)}
    if len(kernels) > 1:
        yield f"The kernel alone runs fastest on {_fastest(kernels, names)}."
    calls = {r: r.winner.ms() for r in kernels if r.search.objective == "call"}
    if len(calls) > 1:
        yield f"A whole call, with its copies, is fastest on {_fastest(calls, names)}."


def _fastest(ms: Mapping[Review, float], names: ShortNames) -> str:
    """Sets the fastest device beside the user's, or else beside the slowest."""
    fastest, *slower = sorted(ms, key=ms.__getitem__)
    other = next((review for review in slower if is_yours(review.search)), slower[-1])
    factor, name = ms[other] / ms[fastest], names[other.search.chip]
    beside = f"{times(factor)} as fast as on {name}" if factor > _LEVEL else f"level with {name}"
    return f"{names[fastest.search.chip]}, {beside}"


class _Cost(NamedTuple):
    """The share of the speed that a device loses with another device's value of one parameter."""

    share: float
    on: Review
    # False if it comes from a fit, because that very config was not timed.
    is_measured: bool


class _Change(NamedTuple):
    name: str
    before: Value
    after: Value
    cost: _Cost | None

    @property
    def weight(self) -> float:
        return self.cost.share if self.cost and self.cost.share >= _MATTERS else 0


def _cost(review: Review, name: str, other: Value) -> _Cost | None:
    """A kernel's parameter is judged by the kernel's time, as the transfers add noise."""
    winner = review.winner.config
    if name in PLAIN_HOST:
        share, fit = review.cell({**winner, name: other}).share, review.fit
    else:
        kernel, times, fit = kernel_part(winner), review.kernel_times, review.kernel_fit
        own, swapped = times.get(config_id(kernel)), times.get(config_id({**kernel, name: other}))
        share = own / swapped if own and swapped else None
    if share is not None:
        return _Cost(max(1 - share, 0), review, True)
    fitted = fit.cost(name, winner[name], other)
    return None if fitted is None else _Cost(fitted, review, False)


def _changes(first: Review, second: Review) -> list[_Change]:
    """Returns the parameters in which the winners differ, the costliest first."""
    changes = []
    for name, after in second.winner.config.items():
        if (before := first.winner.config.get(name, after)) != after:
            costs = filter(None, [_cost(second, name, before), _cost(first, name, after)])
            worst = max(costs, key=lambda cost: cost.share, default=None)
            changes.append(_Change(name, before, after, worst))
    return sorted(changes, key=lambda change: -change.weight)


def _step(
    first: Review, second: Review, changes: Sequence[_Change], names: ShortNames
) -> Iterator[str]:
    a, b = names[first.search.chip], names[second.search.chip]
    named = []
    for name, before, after, cost in changes[:_MOST_NAMED]:
        if cost and cost.share >= _MATTERS:
            loss = percent(cost.share) if cost.is_measured else f"about {percent(cost.share)}"
            if name not in PLAIN_HOST and host_part(cost.on.winner.config):
                loss += " of the kernel's speed"
            if cost.is_measured:
                loss += " in one trial"
            worse, place = before if cost.on is second else after, names[cost.on.search.chip]
            named.append(f"{name} from {before} to {after} (with {worse}, {place} loses {loss})")
    if named:
        which = counted(len(changes), "parameter")
        if len(changes) > len(named):
            which += ", above all"
        yield f"From {a} to {b}, the winners differ in {which}: {'; '.join(named)}."
    else:
        yield f"From {a} to {b}, {_nothing_matters(changes)}."
    if first.winner.config != second.winner.config:
        there, back = _fate(first, second, b), _fate(second, first, a)
        yield f"The winner of {a} {there}, and the winner of {b} {back}."
    if _is_same_work(first, second):
        ratio = first.kernel.ms / second.kernel.ms
        factor, faster = max(ratio, 1 / ratio), b if ratio > 1 else a
        if factor > _LEVEL:
            yield f"The best kernel is {times(factor)} as fast on {faster}."
        else:
            yield "The best kernels are level."


def _fate(origin: Review, target: Review, name: str) -> str:
    cell = target.cell(origin.winner.config)
    if cell.state == "infeasible":
        return f"does not work on {name}"
    return f"{_loses(cell.share)} on {name}" if cell.share else f"has not been timed on {name}"


def _nothing_matters(changes: Sequence[_Change]) -> str:
    names = list(dict.fromkeys(change.name for change in changes))
    if not names:
        return "the winners agree in every parameter that they share"
    which = listed(names) if len(names) <= _MOST_NAMED else counted(len(names), "parameter")
    if all(change.cost is None for change in changes):
        return f"the winners differ in {which}, with too few trials to tell what that is worth"
    return f"the winners differ in {which}, but no one change is known to cost {_MATTERS:.0%}"


def _loses(share: float) -> str:
    return (
        "loses nothing" if share >= _ALL_THE_SPEED else f"loses {percent(1 - share)} of the speed"
    )


def _carrying(reviews: Sequence[Review], names: ShortNames) -> Iterator[str]:
    cells = {(a, b): b.cell(a.winner.config) for a, b in permutations(reviews, 2)}
    shares = {pair: cell.share for pair, cell in cells.items() if cell.share}
    if not shares:
        yield "No winner has been timed on another device."
        return
    typically = _loses(statistics.median(shares.values()))
    pairs = counted(len(shares), "measured pair")
    yield f"On another device, a winner typically {typically} (the median of {pairs})."
    (origin, target), worst = min(shares.items(), key=lambda item: item[1])
    if worst < _ALL_THE_SPEED:
        yield (
            f"At worst, the winner of {names[origin.search.chip]} loses {percent(1 - worst)} "
            f"on {names[target.search.chip]}."
        )
