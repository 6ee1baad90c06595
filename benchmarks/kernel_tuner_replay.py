"""Runs Kernel Tuner's own search strategies against a recorded table."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from kernel_tuner import util
from kernel_tuner.interface import Options, strategy_map
from kernel_tuner.searchspace import Searchspace

from tuner.tuning.replay import RecordedSpace


class KernelTunerReplay:
    """Takes the place of its simulation runner: a distinct config counts once, failed or not."""

    def __init__(self, table: RecordedSpace) -> None:
        self._choices = {name: list(values) for name, values in table.choices.items()}
        self._times = {tuple(trial.config.values()): trial.time_ms for trial in table.trials}
        cache = {str(number): trial.config for number, trial in enumerate(table.trials)}
        recorded = {"tune_params": self._choices, "cache": cache}
        self._space = Searchspace(None, None, None, from_cache=recorded)
        self._tried: dict[tuple[Any, ...], float | None] = {}

    def search(self, strategy: str, trials: int, seed: int) -> list[float | None]:
        random.seed(seed)
        np.random.seed(seed)
        self._tried = {}
        options = Options(
            tune_params=self._choices,
            objective=["time"],
            objective_higher_is_better=[False],
            strategy_options=Options(max_fevals=trials),
            max_fevals=trials,
            budget=util.TuningBudget(None, trials),
            verbose=False,
        )
        strategy_map[strategy].tune(self._space, self, options)
        return list(self._tried.values())

    def add_strategy_time(self, seconds: float) -> None:
        pass

    def run(self, configs: Sequence[Sequence[Any]], options: Options) -> list[Any]:
        return [None if options.budget.is_done() else self._one(tuple(c), options) for c in configs]

    def _one(self, config: tuple[Any, ...], options: Options) -> dict[str, Any]:
        if config not in self._tried:
            options.budget.add_evaluations(1)
        time = self._tried[config] = self._times[config]
        outcome = {"__error__": util.RuntimeFailedConfig()} if time is None else {"time": time}
        return {**dict(zip(self._choices, config, strict=True)), **outcome}
