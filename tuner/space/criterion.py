"""Decides whether a run's outputs are right: by bounds, or by the user's own function."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tuner.space.bounds import Bounds
from tuner.space.fields import column_views, columns
from tuner.space.plan import Array, Arrays

# Returns what is wrong with the outputs, or "".
Verifier = Callable[[Arrays], str]


@dataclass(frozen=True)
class Allowance:
    """How many of an output's values may be out of bounds."""

    share: float = 0.0
    # On data that the user has not seen, the count may be higher by chance.
    has_margin: bool = False
    # What to do about a wrong value, for a space that has no rtol and atol.
    advice: str = ""

    def of(self, values: int) -> int:
        expected = self.share * values
        margin = 4 * math.sqrt(expected) + 1 if self.has_margin and self.share else 0
        # A product such as 0.29 * 100 falls just short of the whole number.
        return min(math.floor(expected + margin + 1e-9), values - 1)


@dataclass(frozen=True)
class Criterion:
    # By column. It is empty until there is a reference, and if `verifier` decides.
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    allowance: Allowance = Allowance()
    verifier: Verifier | None = None
    # False where the verifier decides which values count, as in a compaction.
    needs_all_values: bool = True

    def covers(self, name: str) -> bool:
        return bool(self.verifier) or any(path.partition(".")[0] == name for path in self.bounds)

    def poison(self, name: str, output: Array) -> None:
        """Fills an output with values that are wrong."""
        if name in self.bounds:
            return self.bounds[name].poison(output)
        output.reshape(-1).view(np.uint8)[:] = 0xFF
        for path, view in column_views(name, output).items():
            if path in self.bounds:
                self.bounds[path].poison(column := view.copy())
                view[...] = column
        return None

    def holds(self, outputs: Arrays) -> bool:
        """Whether every value is within its bounds, with no mismatch excused."""
        return all(bounds.holds(column) for _, bounds, column in self._bounded(outputs))

    def error(self, outputs: Arrays) -> str:
        """Returns what is wrong, or ""."""
        if self.verifier:
            return self.verifier(outputs)
        allowance = self.allowance
        errors = (
            bounds.describe_mismatch(path, column, allowance.of(bounds.low.size), allowance.advice)
            for path, bounds, column in self._bounded(outputs)
        )
        return next(filter(None, errors), "")

    def _bounded(self, outputs: Arrays) -> list[tuple[str, Bounds, Array]]:
        return [(n, self.bounds[n], x) for n, x in columns(outputs).items() if n in self.bounds]
