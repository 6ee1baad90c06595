"""Checks a config that was never verified here, in a worker and beside any search."""

import tempfile
from dataclasses import dataclass, replace

from tuner.errors import CltuneError, MachineError, VariantError
from tuner.measure.evaluator import Evaluator
from tuner.measure.setup import Clock, Setup
from tuner.space.bounds import comparable
from tuner.space.plan import Arrays
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.trial import Config

_TIMEOUT = 60.0
# A longer dimension is cut to this plus its remainder, so that its alignment stays as it is.
_SHORT, _REMAINDER = 512, 64


@dataclass(frozen=True)
class Finding:
    # Why the config must not be used, or nothing.
    complaint: str = ""
    # Why passing says little, or nothing.
    weakness: str = ""


def check(problem: Problem, config: Config, inputs: Arrays | None = None) -> Finding:
    """On `inputs`, or else on the space's own test data."""
    jobs = [(each, problem.plan(each)) for each in (problem.baseline, config)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # A search can be suspended while it holds the shared locks.
        setup = replace(Setup.of(problem, inputs, _TIMEOUT, seed=0), private_locks=folder)
        with Evaluator(setup, Clock()) as evaluator:
            try:
                return Finding(weakness=evaluator.verify(jobs[1][1], jobs))
            except MachineError as error:
                raise CltuneError(f"Cannot check {problem.space.name}. {error}") from None
            except VariantError as error:
                return Finding(f"{error.status}: {problem.space.source.placed(error.message)}")


def invents_data(problem: Problem) -> bool:
    return bool(Setup.of(problem).invented)


def may_invent_indices(problem: Problem) -> bool:
    """Random indices, offsets or counts are seldom valid. Bytes are taken for pixels."""
    numbers = (comparable(buffer.dtype) for buffer in Setup.of(problem).invented)
    return any(number.kind in "iu" and number.itemsize > 1 for number in numbers)


def holds_at_any_size(problem: Problem) -> bool:
    """Whether a check at one size stands for the others."""
    return problem.space.any_size and not problem.device.cuts_loops


def smallest(problem: Problem, config: Config) -> Problem:
    """The problem itself, unless a smaller one can stand for it."""
    space, size = problem.space, problem.size
    dims = {name: min(n, _SHORT + n % _REMAINDER) for name, n in size.dims.items()}
    if holds_at_any_size(problem) and not space.broken_limit(Size(dims, size.dtype)):
        small = Problem(space, Size(dims, size.dtype), problem.device, problem.objective)
        if small.allows(config):
            return small
    return problem
