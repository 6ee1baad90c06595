"""What each memory strategy costs, learnt from the phases of all trials that used it."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tuner.trial import HOST_PHASES, MEMORY_IN, MEMORY_OUT, Trial, Value


class Transfers:
    def __init__(self, trials: Iterable[Trial]) -> None:
        self._samples: dict[tuple[str, Value], list[float]] = defaultdict(list)
        for trial in trials:
            sides = [side for side in HOST_PHASES if side in trial.config] if trial.right else []
            for side in sides:
                # A space with one side only, as for in-place arrays, pays both phases through it.
                phases = [HOST_PHASES[side]] if len(sides) == 2 else HOST_PHASES.values()
                self._samples[side, trial.config[side]].append(sum(map(trial.ms, phases)))
        self._medians = {key: statistics.median(times) for key, times in self._samples.items()}

    def typical_ms(self, config: Mapping[str, Value]) -> float:
        """Infinite for a strategy that has never worked."""
        return sum(self._medians.get(key, float("inf")) for key in _strategies(config))

    def hopeful_ms(self, config: Mapping[str, Value]) -> float:
        """What the transfers may cost, if their few timings so far were unlucky."""
        return sum(
            self._medians[key] * (1 - 0.35 / len(self._samples[key]))
            if key in self._medians
            else float("inf")
            for key in _strategies(config)
        )

    def steady_ms(self, trial: Trial) -> float:
        """The trial's time without the noise of its own transfers, which can hide the kernel."""
        return trial.calm_kernel_ms + self.typical_ms(trial.config)


def _strategies(config: Mapping[str, Value]) -> list[tuple[str, Value]]:
    return [(side, config[side]) for side in (MEMORY_IN, MEMORY_OUT) if side in config]
