"""Says in sentences what differs between devices' winners, and what carrying one over costs."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, permutations
from typing import NamedTuple

from tuner.reporting.names import DeviceKey
from tuner.reporting.record import Record
from tuner.store.records import config_id
from tuner.text import counted, listed, number, percent
from tuner.trial import PLAIN_HOST, Config, Value, host_part

# A change matters if it is worth this share of the speed.
_MATTERS = 0.05
_MOST_NAMED = 3
# Speeds within this ratio are called level.
_LEVEL = 1.05


class _Cost(NamedTuple):
    """The share of the speed that a device loses with another device's value of one parameter."""

    share: float
    on: Record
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


def _optimum(record: Record) -> Config:
    """The best kernel's parameters, with the winner's memory strategies and chunks."""
    return {**record.kernel.config, **host_part(record.winner.config)}


def _cost(record: Record, name: str, other: Value) -> _Cost | None:
    if name in PLAIN_HOST:
        share, fit = record.cell({**record.winner.config, name: other}).share, record.fit
    else:
        kernel, times, fit = record.kernel, record.kernel_times, record.kernel_fit
        swapped = times.get(config_id({**kernel.config, name: other}))
        share = swapped and times.get(config_id(kernel.config), kernel.ms) / swapped
    if share is not None:
        return _Cost(max(1 - share, 0), record, True)
    fitted = fit.cost(name, _optimum(record)[name], other)
    return None if fitted is None else _Cost(fitted, record, False)


def _changes(first: Record, second: Record) -> list[_Change]:
    """Returns the parameters that differ, the costliest first."""
    changes, earlier = [], _optimum(first)
    for name, after in _optimum(second).items():
        if (before := earlier.get(name, after)) != after:
            costs = filter(None, [_cost(second, name, before), _cost(first, name, after)])
            worst = max(costs, key=lambda cost: cost.share, default=None)
            changes.append(_Change(name, before, after, worst))
    return sorted(changes, key=lambda change: -change.weight)


def in_words(records: Sequence[Record], names: Mapping[DeviceKey, str]) -> tuple[str, list[str]]:
    """Returns a summary, and with three devices or more the step from each to the next."""
    changes = {pair: _changes(*pair) for pair in pairwise(records)}
    steps = [" ".join(_step(*pair, own, names)) for pair, own in changes.items()]
    if len(records) < 3:
        return "".join(steps), []
    return _summary(records, [change for own in changes.values() for change in own], names), steps


def _step(
    first: Record, second: Record, changes: Sequence[_Change], names: Mapping[DeviceKey, str]
) -> Iterator[str]:
    a, b = names[first.search.model], names[second.search.model]
    named = [
        f"{name} from {before} to {after}, worth {'about ' * (not cost.is_measured)}"
        f"{percent(cost.share)} on {names[cost.on.search.model]}"
        for name, before, after, cost in changes[:_MOST_NAMED]
        if cost and cost.share >= _MATTERS
    ]
    if named:
        which = f"{counted(len(changes), 'parameter')}{', above all' * (len(changes) > len(named))}"
        yield f"From {a} to {b}, the winners differ in {which}: {'; '.join(named)}."
    else:
        yield f"From {a} to {b}, {_nothing_matters(changes)}."
    if first.winner.config != second.winner.config:
        there, back = _fate(first, second, b), _fate(second, first, a)
        yield f"The winner of {a} {there}, and that of {b} {back}."
    if "chunks" not in (first.kernel.source, second.kernel.source):
        ratio = first.kernel.ms / second.kernel.ms
        factor, faster = max(ratio, 1 / ratio), b if ratio > 1 else a
        if factor > _LEVEL:
            yield f"The best kernel is {number(factor)}x as fast on {faster}."
        else:
            yield "The best kernels are level."


def _fate(origin: Record, target: Record, name: str) -> str:
    cell = target.cell(origin.winner.config)
    if cell.state == "infeasible":
        return f"does not work on {name}"
    return f"{_loses(cell.share) if cell.share else 'has not been timed'} on {name}"


def _nothing_matters(changes: Sequence[_Change]) -> str:
    names = list(dict.fromkeys(change.name for change in changes))
    if not names:
        return "the best config stays the same"
    which = listed(names) if len(names) <= _MOST_NAMED else counted(len(names), "parameter")
    if all(change.cost is None for change in changes):
        return f"the winners differ in {which}, with too few trials to tell what that is worth"
    return f"the winners differ in {which}, but no one change is known to be worth {_MATTERS:.0%}"


def _loses(share: float) -> str:
    return "loses nothing" if share >= 0.995 else f"loses {percent(1 - share)} of the speed"


def _summary(
    records: Sequence[Record], changes: Sequence[_Change], names: Mapping[DeviceKey, str]
) -> str:
    weights: dict[str, float] = {}
    for change in changes:
        weights[change.name] = weights.get(change.name, 0) + change.weight
    differ = _nothing_matters(changes)
    if most := sorted(filter(weights.get, weights), key=lambda name: -weights[name])[:_MOST_NAMED]:
        among = f"{len(weights)} parameters, above all in " * (len(weights) > len(most))
        differ = f"the winners differ in {among}{listed(most)}"
    return f"Over {len(records)} devices, {differ}. {_carrying(records, names)}"


def _carrying(records: Sequence[Record], names: Mapping[DeviceKey, str]) -> str:
    cells = {(a, b): b.cell(a.winner.config) for a, b in permutations(records, 2)}
    shares = {pair: cell.share for pair, cell in cells.items() if cell.share}
    failing = sum(cell.state == "infeasible" for cell in cells.values())
    failures = f" In {counted(failing, 'case')} it does not work there." * bool(failing)
    if not shares:
        return f"No winner has a time on another device.{failures}"
    a, b = worst = min(shares, key=shares.__getitem__)
    typical = (
        f"Carried to another device, a winner {_loses(statistics.median(shares.values()))}, as the "
        f"median of {counted(len(shares), 'measured pair')}."
    )
    place = f"that of {names[a.search.model]} loses {percent(1 - shares[worst])}"
    at_worst = f" At worst, {place} on {names[b.search.model]}." * (shares[worst] < 0.995)
    return typical + at_worst + failures
