"""`compare`: computes a comparison from stored searches, and sums it up in sentences."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, permutations
from typing import NamedTuple

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.frontends.catalog import SPACE, SpaceLike
from tuner.hardware.device import Selectors
from tuner.reporting.comparison import (
    Comparison,
    Compromise,
    DeviceNames,
    Optimum,
    Probed,
    Suggestion,
)
from tuner.reporting.review import Review
from tuner.reporting.scope import Commands, ReportScope, reviews_to_compare, short_names
from tuner.space.argument_types import DEVICES, checked
from tuner.space.size import SizeLike
from tuner.store.database import require_database
from tuner.store.location import database_path
from tuner.store.reader import Reader, open_reader, stored_objective
from tuner.store.records import AnyStored, DeviceKey, StoredProbe, config_id
from tuner.store.selection import SearchFilter, generation, kind
from tuner.text import counted, listed, number, percent
from tuner.trial import PLAIN_HOST, Config, Value, host_part

ShortNames = Mapping[DeviceKey, str]

# A change matters if it is worth this share of the speed.
_MATTERS = 0.05
_MOST_NAMED = 3
# Speeds within this ratio are called level.
_LEVEL = 1.05
# A winner with this share of the best speed is said to lose nothing.
_ALL_THE_SPEED = 0.995


@checked(space=SPACE, device=DEVICES)
def compare(
    space: SpaceLike | None = None,
    *,
    device: Selectors = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    template: str | None = None,
    probe: bool = False,
    measure: bool = False,
    memory: str | Sequence[str] | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Puts the stored winners of several devices side by side. It needs no device.

    Args:
        space: The space whose results are compared. It may be left out with `probe`.
        device: Only these devices, in this order: by kind, id, part of a name, or `NAME@DRIVER`.
        size: Compares results of this size. By default, the one that most devices have.
        dtype: Compares results of this element type.
        objective: Compares results of this objective.
        template: Compares results of this version of the source, as `left_out` names it.
        probe: Adds the probes' memory tables.
        measure: First times the other devices' winners on the devices that are present.
        memory: The only memory strategies that `measure` may run.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.

    Example:
        print(tuner.compare("gemm", device=["h100", "h200"]))
    """
    if space is None and (measure or not probe):
        raise RequestError("Give a --space to compare its optima, or --probe for memory tables.")
    if memory is not None and not measure:
        raise RequestError("--memory limits what --measure runs. Give both, or neither.")
    if not measure:
        require_database(db)
    path = database_path(db)
    wanted = SearchFilter(size, dtype, stored_objective(objective, path), template)
    scope = ReportScope.of(space, device, wanted)
    notes = []
    if measure:
        from tuner.opencl.discovery import list_devices
        from tuner.reporting.portability import measure_cells

        notes = measure_cells(path, scope, memory, list_devices())
    with open_reader(path) as reader:
        return _build(reader, scope, probe, notes, Commands(db))


def _build(
    reader: Reader, scope: ReportScope, probe: bool, notes: Sequence[str], commands: Commands
) -> Comparison:
    found, left_out = reviews_to_compare(reader, scope) if scope.name is not None else ([], [])
    probes = []
    if probe:
        if not (stored := reader.probes()):
            raise RequestError(f"No probe is stored. Run: {commands.line('probe')}")
        probes = scope.of_the_devices(stored, "probe")
    names = short_names([*(review.search for review in found), *probes])
    result = comparison_of(found, names, commands) if found else Comparison()
    return replace(
        result, probes=probed(probes, names), left_out=left_out, notes=[*notes, *result.notes]
    )


def probed(stored: Sequence[StoredProbe], names: ShortNames) -> list[Probed]:
    return [
        Probed(**vars(_named(position, probe, names)), figures=dict(probe.figures))
        for position, probe in enumerate(stored)
    ]


def comparison_of(found: Sequence[Review], names: ShortNames, commands: Commands) -> Comparison:
    first, winners = found[0], [review.winner.config for review in found]
    search, parameters = first.search, parameter_order(first, winners)
    notes = []
    if first.space and not first.is_current and not search.foreign:
        notes.append(f"These searches ran another version of {search.space} than today's.")
    if len(found) == 1:
        notes.append("There is one device only. Search or import another to compare it with.")
    portability = [[review.cell(winner) for review in found] for winner in winners]
    has_gaps = any(cell.state == "not measured" for row in portability for cell in row)
    summary, steps = _in_words(found, names)
    return Comparison(
        space=search.space,
        size=search.size,
        objective=search.objective,
        template=search.fingerprint,
        devices=[_optimum(found, at, parameters, names) for at in range(len(found))],
        portability=portability,
        compromise=_compromise(found, parameters),
        notes=notes,
        summary=summary,
        steps=steps,
        suggestions=list(_suggestions(found, has_gaps, names, commands)),
    )


def parameter_order(review: Review, configs: Sequence[Config]) -> list[str]:
    """The space's own order if that is known, and the host's parameters last."""
    order = [*review.space.params] if review.space and review.is_current else []
    return sorted(
        dict.fromkeys(name for config in configs for name in config),
        key=lambda name: (name in PLAIN_HOST, order.index(name) if name in order else 0),
    )


def _suggestions(
    found: Sequence[Review], has_gaps: bool, names: ShortNames, commands: Commands
) -> Iterator[Suggestion]:
    first = found[0]
    if has_gaps and first.space and first.is_current and first.space.origin:
        text = "To fill a device's ? cells, run this on that device:"
        yield Suggestion(text, commands.measure(first.space, first.search))
    for review in found:
        search = review.search
        if review.kernel.gbs and not review.probe and not search.starter:
            text = f"For a share of the roofline, run this on {names[search.model]}:"
            yield Suggestion(text, commands.probe(search.device))


def _letters(position: int) -> str:
    """As a spreadsheet names its columns: A to Z, and then AA."""
    rounds, last = divmod(position, 26)
    return (_letters(rounds - 1) if rounds else "") + chr(ord("A") + last)


def _named(position: int, stored: AnyStored, names: ShortNames) -> DeviceNames:
    device, known = stored.device, generation(stored.device)
    origin = "own" if device.kind else "imported"
    return DeviceNames(
        letter=_letters(position),
        name=device.name,
        short_name=names[stored.model],
        driver=stored.driver,
        vendor=device.vendor,
        kind=kind(device),
        generation=known.name if known else "",
        origin="starter" if stored.starter else origin,
    )


def _optimum(
    found: Sequence[Review],
    position: int,
    parameters: Sequence[str],
    names: ShortNames,
) -> Optimum:
    review, before = found[position], found[max(position - 1, 0)].winner.config
    best, kernel = review.winner, review.kernel
    return Optimum(
        **vars(_named(position, review.search, names)),
        config={name: best.config[name] for name in parameters if name in best.config},
        changed=[name for name in parameters if best.config.get(name) != before.get(name)],
        time_ms=best.ms(),
        retimed_ms=review.retimed_ms,
        kernel_config={name: kernel.config[name] for name in parameters if name in kernel.config},
        kernel_source=kernel.source,
        kernel_ms=kernel.ms,
        gflops=kernel.gflops,
        gbs=kernel.gbs,
        roofline_share=kernel.roofline_share,
        trials=len(review.trials),
        importance=review.fit.importance,
        kernel_importance=review.kernel_fit.importance,
        metrics=best.metrics,
    )


def _compromise(found: Sequence[Review], parameters: Sequence[str]) -> Compromise | None:
    """Finds the config with the least total time, where each device's best time counts as 1."""
    shares = [{key: x.share for key, x in review.cells.items() if x.share} for review in found]
    everywhere = [
        key for key in shares[0] if len(key) == len(parameters) and all(key in s for s in shares)
    ]
    if len(found) < 2 or not everywhere:
        return None
    best = min(everywhere, key=lambda key: sum(1 / own[key] for own in shares))
    values = dict(zip(sorted(parameters), best, strict=True))
    config = {name: values[name] for name in parameters}
    return Compromise(config, [own[best] for own in shares], len(everywhere))


# What differs between the winners, and what carrying one over costs


def _in_words(reviews: Sequence[Review], names: ShortNames) -> tuple[str, list[str]]:
    """Returns a summary, and with three devices or more the step from each to the next."""
    changes = {pair: _changes(*pair) for pair in pairwise(reviews)}
    steps = [" ".join(_step(*pair, own, names)) for pair, own in changes.items()]
    if len(reviews) < 3:
        return "".join(steps), []
    return _summary(reviews, [change for own in changes.values() for change in own], names), steps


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


def _best_config(review: Review) -> Config:
    """The best kernel's parameters, with the winner's memory strategies and chunks."""
    return {**review.kernel.config, **host_part(review.winner.config)}


def _cost(review: Review, name: str, other: Value) -> _Cost | None:
    if name in PLAIN_HOST:
        share, fit = review.cell({**review.winner.config, name: other}).share, review.fit
    else:
        kernel, times, fit = review.kernel, review.kernel_times, review.kernel_fit
        swapped = times.get(config_id({**kernel.config, name: other}))
        share = swapped and times.get(config_id(kernel.config), kernel.ms) / swapped
    if share is not None:
        return _Cost(max(1 - share, 0), review, True)
    fitted = fit.cost(name, _best_config(review)[name], other)
    return None if fitted is None else _Cost(fitted, review, False)


def _changes(first: Review, second: Review) -> list[_Change]:
    """Returns the parameters that differ, the costliest first."""
    changes, earlier = [], _best_config(first)
    for name, after in _best_config(second).items():
        if (before := earlier.get(name, after)) != after:
            costs = filter(None, [_cost(second, name, before), _cost(first, name, after)])
            worst = max(costs, key=lambda cost: cost.share, default=None)
            changes.append(_Change(name, before, after, worst))
    return sorted(changes, key=lambda change: -change.weight)


def _step(
    first: Review, second: Review, changes: Sequence[_Change], names: ShortNames
) -> Iterator[str]:
    a, b = names[first.search.model], names[second.search.model]
    named = []
    for name, before, after, cost in changes[:_MOST_NAMED]:
        if cost and cost.share >= _MATTERS:
            worth = percent(cost.share) if cost.is_measured else f"about {percent(cost.share)}"
            place = names[cost.on.search.model]
            named.append(f"{name} from {before} to {after}, worth {worth} on {place}")
    if named:
        which = counted(len(changes), "parameter")
        if len(changes) > len(named):
            which += ", above all"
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


def _fate(origin: Review, target: Review, name: str) -> str:
    cell = target.cell(origin.winner.config)
    if cell.state == "infeasible":
        return f"does not work on {name}"
    return f"{_loses(cell.share)} on {name}" if cell.share else f"has not been timed on {name}"


def _nothing_matters(changes: Sequence[_Change]) -> str:
    names = list(dict.fromkeys(change.name for change in changes))
    if not names:
        return "the best config stays the same"
    which = listed(names) if len(names) <= _MOST_NAMED else counted(len(names), "parameter")
    if all(change.cost is None for change in changes):
        return f"the winners differ in {which}, with too few trials to tell what that is worth"
    return f"the winners differ in {which}, but no one change is known to be worth {_MATTERS:.0%}"


def _loses(share: float) -> str:
    return (
        "loses nothing" if share >= _ALL_THE_SPEED else f"loses {percent(1 - share)} of the speed"
    )


def _summary(reviews: Sequence[Review], changes: Sequence[_Change], names: ShortNames) -> str:
    weights: dict[str, float] = {}
    for change in changes:
        weights[change.name] = weights.get(change.name, 0) + change.weight
    most = sorted(filter(weights.get, weights), key=lambda name: -weights[name])[:_MOST_NAMED]
    if not most:
        differ = _nothing_matters(changes)
    elif len(weights) > len(most):
        differ = f"the winners differ in {len(weights)} parameters, above all in {listed(most)}"
    else:
        differ = f"the winners differ in {listed(most)}"
    return f"Over {len(reviews)} devices, {differ}. {_carrying(reviews, names)}"


def _carrying(reviews: Sequence[Review], names: ShortNames) -> str:
    cells = {(a, b): b.cell(a.winner.config) for a, b in permutations(reviews, 2)}
    shares = {pair: cell.share for pair, cell in cells.items() if cell.share}
    sentences = []
    if shares:
        sentences.append(
            f"Carried to another device, a winner {_loses(statistics.median(shares.values()))}, "
            f"as the median of {counted(len(shares), 'measured pair')}."
        )
        (origin, target), worst = min(shares.items(), key=lambda item: item[1])
        if worst < _ALL_THE_SPEED:
            sentences.append(
                f"At worst, that of {names[origin.search.model]} loses {percent(1 - worst)} "
                f"on {names[target.search.model]}."
            )
    else:
        sentences.append("No winner has a time on another device.")
    if failing := sum(cell.state == "infeasible" for cell in cells.values()):
        sentences.append(f"In {counted(failing, 'case')} it does not work there.")
    return " ".join(sentences)
