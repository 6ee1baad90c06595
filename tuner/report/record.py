"""All that one search says of its device: its winner, and how any other config does there."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tuner.errors import RequestError
from tuner.report.comparison import Cell
from tuner.space.problem import Problem
from tuner.space.space import Space
from tuner.store.records import ZERO_TIME, ConfigId, StoredSearch, config_id, fastest, split_key
from tuner.trial import HOST_PHASES, Config, Trial


class Record:
    def __init__(
        self,
        search: StoredSearch,
        twins: Sequence[StoredSearch],
        space: Space | None,
        probe: Mapping[str, Any],
    ) -> None:
        """`twins` are the same search elsewhere, whose run-offs count where this has none."""
        self.search, self.probe, self._space = search, probe, space
        self.winner = next(search.candidates())
        self.trials = search.trials()
        best = self.winner.trial
        self.cells = {key: _cell(trial, best) for key, trial in fastest(self.trials).items()}
        # A ratio of times that were taken in turn is surer than one of times taken apart.
        for source in [*twins, search]:
            for entrants in source.run_offs():
                beside = next((t for t in entrants if t.config == best.config and t.right), None)
                if beside or source is search:
                    self.cells |= {config_id(t.config): _cell(t, beside or best) for t in entrants}
        self.cells[config_id(best.config)] = _cell(best, best)

    @cached_property
    def problem(self) -> Problem | None:
        """None unless the space is at hand as it was, and the device's limits are known."""
        search, space = self.search, self._space
        device = search.device.revived(search.driver)
        if space and device and space.fingerprint == search.fingerprint:
            with suppress(RequestError):
                size = space.size(search.size.dims, search.size.dtype)
                return Problem(space, size, device, search.objective)
        return None

    def cell(self, config: Config) -> Cell:
        if known := self.cells.get(config_id(config)):
            return known
        if self.problem is None or self.problem.own(config):
            return Cell("not measured")
        return Cell("infeasible", cause=_obstacle(self.problem, config))

    def measured(self) -> dict[ConfigId, float]:
        return {key: cell.share for key, cell in self.cells.items() if cell.share}

    def source(self) -> str | None:
        """The winner's kernel, if the space still renders what was measured."""
        if self.problem and (config := self.problem.own(self.winner.trial.config)):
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
