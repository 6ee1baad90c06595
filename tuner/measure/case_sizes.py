"""Finds other sizes at which a config can be verified: shorter, longer or more ragged ones."""

import math
from collections.abc import Iterable, Mapping

from tuner.errors import RequestError
from tuner.measure.setup import Setup, require_fit
from tuner.space.problem import Problem
from tuner.trial import Config

# The tiles, vectors and unrolled loops of kernels have lengths that divide this.
_TILES = 2**16 * 3**2 * 5**4 * 7
# A first check cuts a long dimension to 512 plus its remainder by 64, which keeps its alignment.
_SHORT, _REMAINDER = 512, 64
# Several tiles and a rest, and too few values for rounding to hide a missing one.
RAGGED, SMALL = 357, 37
# An optional dimension is a count, such as that of frames, and a few of those are enough.
_FEW = 11
# The most ragged length is taken from among so many that follow each other.
TRIED_LENGTHS = 12


def roundness(length: int) -> int:
    """The largest tile that divides the length. Rounder lengths leave a kernel fewer edge cases."""
    return math.gcd(length, _TILES)


def as_round_as(length: int, least: int) -> int:
    """The first length from `least` up that the same tiles divide, or at least the small ones."""
    step = roundness(length)
    if step >= 2 * least:
        step = math.gcd(step, 1024)
    return math.ceil(least / step) * step


def fits(problem: Problem) -> bool:
    """Whether the memory has room for the problem's test data."""
    try:
        require_fit(Setup.of(problem))
    except RequestError:
        return False
    return True


def holds_at_any_size(problem: Problem) -> bool:
    return problem.space.any_size and not problem.device.cuts_loops


def kernel_names(problem: Problem, config: Config) -> set[str]:
    return {launch.kernel for launch in problem.outline(config).launches}


def lengths(problem: Problem) -> dict[str, int]:
    """The dimensions that count something. An optional one with a default under 1 is a choice."""
    defaults = problem.size.defaults
    return {
        name: n
        for name, n in problem.size.dims.items()
        if name not in defaults or (defaults[name] >= 1 and n > 1)
    }


def resized(problem: Problem, config: Config, dims: Mapping[str, int]) -> Problem | None:
    """None if the config cannot run at that size, or would not run the same code."""
    size = problem.size.changed(dims)
    try:
        if problem.space.broken_limit(size):
            return None
        other = problem.at(size)
        # A launch can depend on the size, as the second stage of a split sum does.
        if not other.allows(config) or kernel_names(problem, config) - kernel_names(other, config):
            return None
        is_same_program = other.plan(config).program_key == problem.plan(config).program_key
        return other if is_same_program and fits(other) else None
    except RequestError:
        return None


def shortened(problem: Problem, config: Config, dims: Mapping[str, int]) -> Problem:
    for name, length in dims.items():
        if length < problem.size.dims[name]:
            problem = resized(problem, config, {name: length}) or problem
    return problem


def short_problem(problem: Problem, config: Config) -> Problem:
    """The size of a first check, which is quick whatever the call's size is."""
    if not holds_at_any_size(problem) or (problem.is_default_size and problem.space.examples):
        return problem
    dims = {
        name: _FEW if name in problem.size.defaults else _SHORT + length % _REMAINDER
        for name, length in lengths(problem).items()
    }
    return shortened(problem, config, dims)


def small_problem(problem: Problem, config: Config) -> Problem:
    """A small size that is just as ragged. So a kernel for round sizes stays right at one."""
    dims = {}
    for name, length in lengths(problem).items():
        step = roundness(length)
        dims[name] = step * _most_ragged(math.ceil(SMALL / step), 1)
    return shortened(problem, config, dims)


def ragged_problem(problem: Problem, config: Config, names: Iterable[str], least: int) -> Problem:
    """Gives these dimensions a length from `least` up, as ragged as the config's program allows."""
    for number, name in enumerate(names):
        own = problem.size.dims[name]
        # Different lengths, because a kernel may mix up two dimensions.
        start = least + number * least // 8
        if name in problem.size.defaults:
            start = min(least, _FEW)
        problem = with_length(problem, config, name, start, own) or problem
    return problem


def with_length(
    problem: Problem, config: Config, name: str, least: int, like: int
) -> Problem | None:
    """Keeps as little of the remainder of `like` as gives the same program."""
    for step in sorted({1, 2, 4, 8, 16, _REMAINDER, math.gcd(like, 1024), roundness(like)}):
        first_with_that_remainder = least + (like - least) % step
        length = _most_ragged(first_with_that_remainder, step)
        if other := resized(problem, config, {name: length}):
            return other
    return None


def _most_ragged(first: int, step: int) -> int:
    return min(range(first, first + TRIED_LENGTHS * step, step), key=roundness)
