"""Tells when a search has levelled off, so that more trials are unlikely to gain 1%."""

import math

from tuner.trial import Trial

_GAIN = 1.01
_LEAST_PATIENCE = 100


class Plateau:
    """It is reached after as many trials without a gain as led to the last one, and at least 100.

    A gain in the kernel counts too, because noisy transfers can hide it in the whole call.
    """

    def __init__(self) -> None:
        self._records = [math.inf, math.inf]
        self._trials = self._last_gain = 0

    def add(self, trial: Trial, is_new: bool = True) -> None:
        self._trials += is_new
        for at, ms in enumerate((trial.ms(), trial.calm_kernel_ms)):
            if ms * _GAIN < self._records[at]:
                self._records[at], self._last_gain = ms, self._trials

    @property
    def trials_since_gain(self) -> int:
        return self._trials - self._last_gain

    @property
    def is_reached(self) -> bool:
        has_a_winner = self._records[0] < math.inf
        return has_a_winner and self.trials_since_gain >= max(_LEAST_PATIENCE, self._last_gain)
