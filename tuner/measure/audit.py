"""Checks a config that was never verified here, on a small problem and in a worker."""

from tuner.errors import VariantError
from tuner.measure.bench import Bench
from tuner.measure.clock import Clock
from tuner.measure.setup import Setup
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.trial import Config

_TIMEOUT = 60.0
# A longer dimension is cut to this plus its remainder, so that its alignment stays as it is.
_SHORT, _REMAINDER = 512, 64


def complaint(problem: Problem, config: Config) -> str:
    """Why the config must not be used, or nothing."""
    small = _small(problem, config)
    with Bench(Setup.of(small, timeout=_TIMEOUT, seed=0), Clock()) as bench:
        try:
            bench.verify(small.plan(config), (small.baseline, small.plan(small.baseline)))
        except VariantError as error:
            return f"{error.status}: {error}"
    return ""


def holds_at_any_size(problem: Problem) -> bool:
    """Whether a check at one size stands for the others."""
    return problem.space.any_size and not problem.device.cuts_loops


def _small(problem: Problem, config: Config) -> Problem:
    """The problem itself, unless a smaller one can stand for it."""
    space, size = problem.space, problem.size
    dims = {name: min(n, _SHORT + n % _REMAINDER) for name, n in size.dims.items()}
    if holds_at_any_size(problem) and not space.broken_limit(Size(dims, size.dtype)):
        small = Problem(space, Size(dims, size.dtype), problem.device, problem.objective)
        if small.allows(config):
            return small
    return problem
