"""Picks the sizes at which a config is verified: small for speed, and ragged to reach the edges."""

from collections.abc import Sequence

from tuner.measure.setup import Setup
from tuner.space.plan import Plan
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.trial import Config

# For a check, a long dimension is cut to 512 plus its remainder by 64. That keeps its alignment.
_SHORT, REMAINDER = 512, 64
# A check for all sizes has dimensions near this one, which fills no tile or vector evenly.
_RAGGED, _MOST_BYTES = 357, 2**24
_MOST_OPTIONAL = 3


def ragged_size(problem: Problem, config: Config, names: Sequence[str]) -> Size | None:
    """A size for a check, at which these dimensions are ragged. None without valid test data."""
    start = smallest_problem(problem, config) if len(names) == len(problem.space.dims) else problem
    ragged = ragged_problem(start, config, start.plan(config), names)
    return ragged.size if ragged else None


def holds_at_any_size(problem: Problem) -> bool:
    return problem.space.any_size and not problem.device.cuts_loops


def smallest_problem(problem: Problem, config: Config) -> Problem:
    """A smaller problem on which a check is as good, or else the problem itself."""
    size = problem.size
    if problem.is_default_size and problem.space.examples:
        return problem
    if not holds_at_any_size(problem):
        return problem
    lengths = {name: n for name, n in size.dims.items() if name not in size.optional}
    dims = {name: min(n, _SHORT + n % REMAINDER) for name, n in lengths.items()}
    problem = _resized(problem, config, dims) or problem
    for name in (name for name, n in size.optional.items() if n > _MOST_OPTIONAL):
        # A count of frames may shrink. A choice that shapes the source, such as a border, may not.
        other = _resized(problem, config, {name: _MOST_OPTIONAL})
        if other and other.plan(config).program_key == problem.plan(config).program_key:
            problem = other
    return problem


def ragged_problem(
    problem: Problem, config: Config, plan: Plan, names: Sequence[str]
) -> Problem | None:
    """A size at which a check speaks for all others. A tiny or a round one would say little.

    Each named dimension becomes as ragged as it can without a change to the program.
    """
    for number, name in enumerate(names):
        own, ragged = problem.size.dims[name], _RAGGED + number * REMAINDER // 8
        for length in (ragged - ragged % kept + own % kept for kept in (1, 4, 16, REMAINDER)):
            other = _resized(problem, config, {name: length})
            is_small = other and sum(buffer.nbytes for buffer in other.buffers) <= _MOST_BYTES
            if other and is_small and other.plan(config).program_key == plan.program_key:
                problem = other
                break
    is_same_program = problem.plan(config).program_key == plan.program_key
    return problem if is_same_program and not Setup.of(problem).may_need_real_inputs else None


def _resized(problem: Problem, config: Config, dims: dict[str, int]) -> Problem | None:
    size = problem.size.changed(dims)
    if problem.space.broken_limit(size):
        return None
    other = problem.at(size)
    if not other.allows(config):
        return None
    # A launch can depend on the size, as the second stage of a split sum does. It must be checked.
    return (
        other
        if kernel_names(other.outline(config)) >= kernel_names(problem.outline(config))
        else None
    )


def kernel_names(plan: Plan) -> set[str]:
    return {launch.kernel for launch in plan.launches}
