"""What each memory strategy costs, learnt from the phases of all trials that used it."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tuner.trial import CHUNKS, HOST_PHASES, Trial, Value

# A side, its strategy, and the number of chunks, on which a strategy's cost depends.
Way = tuple[str, Value, Value]


class Transfers:
    def __init__(self, trials: Iterable[Trial]) -> None:
        self._samples: dict[Way, list[float]] = defaultdict(list)
        for trial in trials:
            # A hopeless kernel is cut short before any transfer is timed.
            sides = ways(trial.config) if trial.upload_ms or trial.download_ms else []
            for way in sides:
                # A space with one side only, as for in-place arrays, pays both phases through it.
                phases = [HOST_PHASES[way[0]]] if len(sides) == 2 else HOST_PHASES.values()
                self._samples[way].append(sum(map(trial.ms, phases)))
        self._medians = {key: statistics.median(times) for key, times in self._samples.items()}

    def typical_ms(self, config: Mapping[str, Value]) -> float:
        """Infinite for a strategy that has never worked."""
        return sum(self._medians.get(key, float("inf")) for key in ways(config))

    def hopeful_ms(self, config: Mapping[str, Value]) -> float:
        """What the transfers may cost, if their few timings so far were unlucky."""
        return sum(
            self._medians[key] * (1 - 0.35 / len(self._samples[key]))
            if key in self._medians
            else float("inf")
            for key in ways(config)
        )

    def steady_ms(self, trial: Trial) -> float:
        """The trial's time without the noise of its own transfers, which can hide the kernel."""
        return trial.calm_kernel_ms + self.typical_ms(trial.config)


def ways(config: Mapping[str, Value]) -> list[Way]:
    return [(side, config[side], config.get(CHUNKS, 1)) for side in HOST_PHASES if side in config]
