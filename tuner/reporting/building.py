"""Computes a comparison from stored searches: optima, portability and parameter importance."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.errors import RequestError
from tuner.probing.figures import roofline
from tuner.reporting import grouping
from tuner.reporting.comparison import (
    Cell,
    Comparison,
    Compromise,
    Importance,
    Named,
    Optimum,
    Probed,
)
from tuner.reporting.grouping import Request
from tuner.space.problem import Problem
from tuner.space.space import Space
from tuner.store.reader import Reader
from tuner.store.records import (
    ZERO_TIME,
    ConfigId,
    StoredProbe,
    StoredSearch,
    config_id,
    fastest,
    split_key,
)
from tuner.store.selection import generation
from tuner.trial import HOST_PHASES, PLAIN_HOST, Config, Trial, Value

_MOST_TRIALS = 50_000
_MOST_LEVELS = 16
# The fit needs this many more trials than it has terms, or it would fit noise.
_SPARE_TRIALS = 10


class DeviceRecord:
    def __init__(
        self,
        search: StoredSearch,
        twins: Sequence[StoredSearch],
        space: Space | None,
        probe: Mapping[str, Any],
    ) -> None:
        """`twins` are other copies of this search. Their run-offs fill gaps in this one's."""
        self.search, self.probe, self._space = search, probe, space
        self.winner = next(search.candidates())
        self.trials = search.trials()
        best = self.winner
        self.cells = {key: _cell(trial, best) for key, trial in fastest(self.trials).items()}
        # Run-offs override single trials, because configs that were timed in turn compare better.
        for source in [*twins, search]:
            for entrants in source.run_offs():
                beside = next((t for t in entrants if t.config == best.config and t.right), None)
                if beside or source is search:
                    self.cells |= {config_id(t.config): _cell(t, beside or best) for t in entrants}
        self.cells[config_id(best.config)] = _cell(best, best)

    @cached_property
    def problem(self) -> Problem | None:
        """None unless this version of the space is available and the device's limits are stored."""
        search, space = self.search, self._space
        device = search.device.as_device(search.driver)
        if space and device and space.fingerprint == search.fingerprint:
            with suppress(RequestError):
                size = space.size(search.size.dims, search.size.dtype)
                return Problem(space, size, device, search.objective)
        return None

    def cell(self, config: Config) -> Cell:
        if known := self.cells.get(config_id(config)):
            return known
        if self.problem is None or self.problem.from_stored(config):
            return Cell("not measured")
        return Cell("infeasible", cause=_obstacle(self.problem, config))

    def measured(self) -> dict[ConfigId, float]:
        return {key: cell.share for key, cell in self.cells.items() if cell.share}

    def source(self) -> str | None:
        """Returns the winner's kernel source, if the space still generates what was measured."""
        if self.problem and (config := self.problem.from_stored(self.winner.config)):
            plan = self.problem.plan(config)
            if split_key(self.winner.plan_key)[0] in ("", plan.key):
                return plan.source
        return None


def _cell(trial: Trial, best: Trial) -> Cell:
    if trial.right:
        return Cell("measured", best.ms() / trial.ms(), trial.time_ms)
    if trial.status == "timeout" or trial.message == ZERO_TIME:
        return Cell(
            "not measured", cause="timeout" if trial.status == "timeout" else "a time of zero"
        )
    return Cell("infeasible", cause=trial.status)


def _obstacle(problem: Problem, config: Config) -> str:
    for side in HOST_PHASES.keys() & problem.choices.keys():
        if config.get(side) not in problem.choices[side]:
            return f"the device lacks {config.get(side)}"
    return "the space's constraints rule it out"


def records(reader: Reader, request: Request) -> tuple[list[DeviceRecord], list[str]]:
    """Returns the searches to compare, and a description of those that were left out."""
    assert request.name is not None
    stored = reader.require(request.name)
    ordered = request.named(stored, f"search of {request.name}")
    chosen, left_out = grouping.alike(
        [s for s in stored if s in ordered], request.wanted, request.space
    )
    probes = {probe.model: probe.figures for probe in reader.probes()}

    def record(search: StoredSearch) -> DeviceRecord:
        twins = [
            s for s in stored if s is not search and grouping.place(s) == grouping.place(search)
        ]
        return DeviceRecord(search, twins, request.space, probes.get(search.model, {}))

    return [record(search) for search in ordered if search in chosen], left_out


def build_comparison(
    reader: Reader, request: Request, probe: bool, notes: Sequence[str]
) -> Comparison:
    result = Comparison()
    if request.name is not None:
        result = of_records(*records(reader, request), request.space)
    if probe:
        if not (stored := reader.probes()):
            raise RequestError("No probe is stored. Run `cltune probe` first.")
        result = replace(result, probes=probed(request.named(stored, "probe")))
    return replace(result, notes=[*notes, *result.notes])


def probed(stored: Sequence[StoredProbe]) -> list[Probed]:
    return [Probed(**vars(_named(i, p)), figures=dict(p.figures)) for i, p in enumerate(stored)]


def of_records(
    found: Sequence[DeviceRecord], left_out: list[str], space: Space | None
) -> Comparison:
    search, winners = found[0].search, [record.winner.config for record in found]
    current = bool(space and space.fingerprint == search.fingerprint)
    order = [*space.params] if space and current else []
    names = sorted(
        dict.fromkeys(name for winner in winners for name in winner),
        key=lambda name: (name in PLAIN_HOST, order.index(name) if name in order else 0),
    )
    notes = []
    if space and not current and not search.foreign:
        notes.append(f"These searches ran another version of {space.name} than today's.")
    if len(found) == 1:
        notes.append("There is one device only. Search or import another to compare it with.")
    return Comparison(
        space=search.space,
        size=search.size,
        objective=search.objective,
        template=search.fingerprint,
        devices=[_optimum(found, position, names) for position in range(len(found))],
        portability=[[record.cell(winner) for record in found] for winner in winners],
        compromise=_compromise(found, names),
        left_out=left_out,
        notes=notes,
    )


def _letters(position: int) -> str:
    return (_letters(position // 26 - 1) if position >= 26 else "") + chr(ord("A") + position % 26)


def _named(position: int, stored: StoredSearch | StoredProbe) -> Named:
    device, known = stored.device, generation(stored.device)
    return Named(
        letter=_letters(position),
        name=device.name,
        driver=stored.driver,
        vendor=device.vendor,
        kind=device.kind,
        generation=known.name if known else "",
        origin="starter" if stored.starter else "own" if device.kind else "imported",
    )


def _optimum(found: Sequence[DeviceRecord], position: int, names: Sequence[str]) -> Optimum:
    record, before = found[position], found[max(position - 1, 0)].winner.config
    search, best = record.search, record.winner
    kernel_ms = best.ms("kernel_ms")
    roof = roofline(record.probe, search.size.dtype, search.flops, search.traffic or 0)
    return Optimum(
        **vars(_named(position, search)),
        config={name: best.config[name] for name in names if name in best.config},
        changed=[name for name in names if best.config.get(name) != before.get(name)],
        time_ms=best.ms(),
        kernel_ms=kernel_ms,
        gflops=search.flops / kernel_ms / 1e6 if search.flops else None,
        gbs=search.traffic / kernel_ms / 1e6 if search.traffic else None,
        roofline_share=roof.least_ms / kernel_ms if roof else None,
        trials=len(record.trials),
        importance=importance(record.trials, names),
    )


def _compromise(found: Sequence[DeviceRecord], names: Sequence[str]) -> Compromise | None:
    """Finds the config with the least total time, where each device's best time counts as 1."""
    shares = [record.measured() for record in found]
    everywhere = [
        key for key in shares[0] if len(key) == len(names) and all(key in s for s in shares)
    ]
    if len(found) < 2 or not everywhere:
        return None
    best = min(everywhere, key=lambda key: sum(1 / own[key] for own in shares))
    values = dict(zip(sorted(names), best, strict=True))
    config = {name: values[name] for name in names}
    return Compromise(config, [own[best] for own in shares], len(everywhere))


def importance(trials: Sequence[Trial], names: Sequence[str]) -> Importance:
    """Fits the logarithm of time by least squares, with one term for each value of a parameter.

    A parameter's importance is how much worse the fit gets without it. A search changes several
    parameters at once, and one that only changed along with another gets nothing.
    """
    right = [trial for trial in trials if trial.right]
    if len(right) > _MOST_TRIALS:
        right = [right[i] for i in np.random.default_rng(0).permutation(len(right))[:_MOST_TRIALS]]
    count = len(right)
    levels = {name: _levels([trial.config.get(name, "") for trial in right]) for name in names}
    blocks = {name: np.eye(own.max() + 1)[own, 1:] for name, own in levels.items() if own.any()}
    logs = np.log([trial.ms() for trial in right])
    if not blocks or not np.ptp(logs):
        return Importance({}, None, count)
    terms = np.hstack(list(blocks.values()))
    terms -= terms.mean(axis=0)
    logs -= logs.mean()
    gram, moments, total = terms.T @ terms, terms.T @ logs, float(logs @ logs)
    owners = np.repeat(list(blocks), [block.shape[1] for block in blocks.values()])

    def fit(kept: NDArray[np.bool_]) -> tuple[float, int]:
        weights, _, rank, _ = np.linalg.lstsq(gram[np.ix_(kept, kept)], moments[kept], rcond=1e-10)
        return float(weights @ moments[kept]), int(rank)

    whole, rank = fit(np.ones(len(owners), bool))
    if (spare := count - 1 - rank) < _SPARE_TRIALS:
        return Importance({}, None, count)
    # Any term explains this much variance by chance.
    noise = (total - whole) / spare

    def loss(*dropped: str) -> float:
        without, smaller = fit(~np.isin(owners, dropped))
        return max(whole - without - (rank - smaller) * noise, 0)

    losses = {name: loss(name) for name in blocks}
    if losses.keys() >= HOST_PHASES.keys():
        # A search usually changes both strategies at once. They share what they explain together.
        common = max(loss(*HOST_PHASES) - sum(losses[side] for side in HOST_PHASES), 0)
        losses |= {side: losses[side] + common / 2 for side in HOST_PHASES}
    explained = max(whole - rank * noise, 0) / total
    # The minimum keeps rounding errors from ranking parameters that always changed together.
    scale = explained / max(sum(losses.values()), 0.01 * total)
    return Importance({name: lost * scale for name, lost in losses.items()}, explained, count)


def _levels(values: Sequence[Value]) -> NDArray[np.int_]:
    """Numbers the distinct values. If there are many, neighbouring values share a number."""
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    count = min(len(distinct), _MOST_LEVELS)
    level = {value: place * count // len(distinct) for place, value in enumerate(distinct)}
    return np.array([level[value] for value in values], int)
