"""The revealing cases of a problem: tests that show what its ordinary test data would hide.

A run-off and an application's check run them. `Evaluator.try_case` says when one is left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from tuner.expr.formula import Scalars
from tuner.measure.case_sizes import small_problem
from tuner.measure.data import Change, orders
from tuner.measure.setup import Setup, Sizing
from tuner.space.dtypes import has_floats, is_constant, may_hold_indices
from tuner.space.plan import Array, BufferPlan, Plan
from tuner.space.problem import Problem
from tuner.space.scalars import describe_scalars, sets_to_test
from tuner.trial import Config, config_key

# An input with this many times as many values as an output is summed, or the like.
_MANY_TERMS = 64
# The most cases with scalar values that cltune has made up.
_MOST_INVENTED = 6
# Spikes show gross errors. They also change how a sum rounds, which must not count.
_SPIKE_RTOL = 2.0**-8

# A spike is this many times the largest value, and all other values add up to a few spikes.
_SPIKE, _OTHERS = 16, 128
_LEAD = 1 / 32
# If over this share of the values are 0, as in a triangular matrix, their places matter.
_MANY_ZEROS = 1 / 8


@dataclass(frozen=True)
class Case:
    """One test of several configs. It is plain data, so it can go to a cluster."""

    # Completes "With ..." in a message. The ordinary test has no name.
    name: str
    sizing: Sizing
    # By `config_key`, the plan of each config that can run at that size.
    plans: Mapping[str, Plan]
    baseline: Plan
    scalars: Scalars = field(default_factory=dict)
    # Changes the numbers of each input that is named in `changed`.
    change: Change | None = None
    changed: Sequence[str] = ()
    # The least relative error that the case allows.
    least_rtol: float = 0
    special_values: Literal["finite", "all"] | None = None
    on_crops: bool = False
    # A case that the user has promised to be valid is never left out, and includes transfers.
    is_promised: bool = False
    checks_reuse: bool = False
    # Whether the baseline's outputs count as right, even if there is a reference.
    by_baseline: bool = False

    @property
    def is_invented(self) -> bool:
        """Whether cltune made up its data or its scalars, which may then not be valid."""
        return bool(self.change or self.scalars) and not self.is_promised

    @classmethod
    def of(cls, problem: Problem, configs: Sequence[Config], baseline: Config | None) -> Self:
        """The ordinary test data at the problem's size."""
        plans = {config_key(each): problem.plan(each) for each in configs if problem.allows(each)}
        if baseline is None or not problem.allows(baseline):
            baseline = problem.baseline
        return cls("", Sizing.of(problem), plans, problem.plan(baseline))


def revealing_cases(
    problem: Problem, setup: Setup, configs: Sequence[Config], baseline: Config | None = None
) -> list[Case]:
    """`baseline` takes the place of the space's, if that is not right on the ordinary data."""
    usual = Case.of(problem, configs, baseline)
    setup = setup.for_case(usual.sizing)
    cases = [
        replace(usual, name=describe_scalars(each), scalars=each, is_promised=True)
        for each in sets_to_test(setup.scalars.values())
    ]
    if not problem.space.is_generated:
        for each in [*_invented_scalars(setup)][:_MOST_INVENTED]:
            cases.append(replace(usual, name=describe_scalars(each), scalars=each))
    cases += _with_other_data(usual, setup)
    if setup.valid_values == "any":
        cases += _with_special_values(usual, setup)
    small = _at_a_small_size(problem, setup, configs, baseline)
    if small:
        cases.append(small)
    if any(plan.pitched_rows for plan in usual.plans.values()):
        # A small size costs less. But for a user's kernel, only the usual size is sure to be valid.
        like = small if small and problem.space.is_generated else usual
        cases.append(replace(like, name="crops of larger arrays", on_crops=True))
    return cases


def _invented_scalars(setup: Setup) -> Iterator[Scalars]:
    """Values a little under the defaults. A larger one could be out of range, and 0 could hang."""
    # A scalar that the reference does not take may be derived from another, as 1 / dt is.
    if len(setup.scalars) > 1 and not all(map(setup.reference_takes, setup.scalars)):
        return
    defaults = setup.scalar_defaults
    floats = {name: value for name, value in defaults.items() if value.dtype.kind == "f"}
    if floats:
        yield {name: x.dtype.type(0.7 * (x.item() or 1)) for name, x in floats.items()}
    for name, value in defaults.items():
        if value.dtype.kind in "iu" and value.item() > 1:
            # One less leaves the longest rest of an unrolled loop, and 1 leaves nothing else.
            for other in dict.fromkeys([value.item() - 1, 1]):
                yield {name: value.dtype.type(other)}


def _with_other_data(usual: Case, setup: Setup) -> Iterator[Case]:
    changeable = [buffer for buffer in setup.inputs if _may_change(buffer, setup)]
    least = min(buffer.count for buffer in setup.outputs)
    if summed := [buffer.name for buffer in changeable if buffer.count >= _MANY_TERMS * least]:
        spiked = replace(usual, changed=summed, least_rtol=_SPIKE_RTOL)
        yield replace(spiked, name="spikes at the ends of the data", change=_spikes_at_the_ends)
        name = "the least value at an end of the data"
        yield replace(spiked, name=name, change=_least_value_at_an_end)

    if constant := [buffer.name for buffer in changeable if _needs_variety(buffer, setup)]:
        name = "varied values in place of constant ones"
        yield replace(usual, name=name, change=_varied, changed=constant)

    # Only the automatic tolerance grows with an offset, and random data has none.
    is_automatic = setup.rtol is None and setup.atol is None and not setup.verify
    users_own = [buffer for buffer in setup.inputs if buffer not in setup.random_inputs]
    offset = [buffer.name for buffer in users_own if _may_have_offset(buffer, setup)]
    if offset and is_automatic:
        name = "the data moved close to zero"
        yield replace(usual, name=name, change=_without_offset, changed=offset)


def _with_special_values(usual: Case, setup: Setup) -> Iterator[Case]:
    # One NaN would hide all else in a sum.
    if min(b.count for b in setup.outputs) < max(b.count for b in setup.buffers):
        name = "zeros and huge and tiny values among the inputs"
        yield replace(usual, name=name, special_values="finite")
    name = "special values such as NaN and 0 among the inputs"
    yield replace(usual, name=name, special_values="all")


def _may_change(buffer: BufferPlan, setup: Setup) -> bool:
    if setup.valid_values == "unknown":
        return False
    return setup.valid_values == "any" or not may_hold_indices(buffer)


def _needs_variety(buffer: BufferPlan, setup: Setup) -> bool:
    given = setup.given.get(buffer.name)
    if given is None or given.dtype.names or not is_constant(given):
        return False
    # Zeros are usual in an array that a kernel only fills or adds to.
    return buffer.role == "in" or len(setup.inputs) == 1 or bool(given.any())


def _may_have_offset(buffer: BufferPlan, setup: Setup) -> bool:
    """What a `fill` makes is not known yet."""
    given = setup.given.get(buffer.name)
    if given is None or given.dtype.names or given.dtype.kind == "c":
        return has_floats(buffer)
    return given.dtype.kind == "f" and _has_offset(np.asarray(given))


def _at_a_small_size(
    problem: Problem, setup: Setup, configs: Sequence[Config], baseline: Config | None
) -> Case | None:
    if not problem.space.any_size:
        return None
    small = small_problem(problem, configs[0])
    case = Case.of(small, configs, baseline)
    if small.size == problem.size or not setup.has_data_for(case.sizing):
        return None
    return replace(case, name=f"the size {small.size.text}")


# Each change below alters the numbers of one input in place. It keeps what a right kernel may rely
# on: an order along an axis, and a pattern of zeros.


def _spikes_at_the_ends(numbers: Array, rng: np.random.Generator) -> None:
    """Lets the ends decide a sum or a maximum. One of a million equal terms would not be missed."""
    directions = {*orders(numbers).values()}
    if numbers.dtype.kind == "f":
        spike = _damp(numbers)
        if 1 not in directions:
            _set_end(numbers, 0, spike / 2)
        if -1 not in directions:
            _set_end(numbers, -1, spike)
    elif not directions:
        # A sum of integers is exact anyway.
        _move_extremes(numbers, first=numbers.min(), last=numbers.max())


def _least_value_at_an_end(numbers: Array, rng: np.random.Generator) -> None:
    directions = {*orders(numbers).values()}
    if not directions:
        _move_extremes(numbers, first=numbers.max(), last=numbers.min())
    elif numbers.dtype.kind == "f" and len(directions) == 1:
        # The low end of sorted data got no spike.
        spike = _damp(numbers)
        _set_end(numbers, 0 if directions == {1} else -1, -spike)


def _damp(numbers: Array) -> float:
    """Makes the numbers small, and returns the height of a spike among them."""
    spike = min(_SPIKE * float(np.abs(numbers).max()), float(np.finfo(numbers.dtype).max))
    numbers *= min(_OTHERS / numbers.size, 1)
    return spike


def _has_many_zeros(numbers: Array) -> bool:
    return bool(np.count_nonzero(numbers) < (1 - _MANY_ZEROS) * numbers.size)


def _set_end(numbers: Array, place: int, value: Any) -> None:
    if numbers.flat[place] or not _has_many_zeros(numbers):
        numbers.flat[place] = value


def _move_extremes(numbers: Array, first: Any, last: Any) -> None:
    """Makes the two extremes occur only at the ends. Of floats, `first` is the largest."""
    half = (float(last) - float(first)) / 2
    middle = float(first) + (half if numbers.dtype.kind == "f" else int(half))
    is_extreme = (numbers == first) | (numbers == last)
    if _has_many_zeros(numbers):
        is_extreme &= numbers != 0
    numbers[is_extreme] = middle
    if numbers.dtype.kind == "f":
        # The next value may be within rounding of an extreme.
        first, last = first + _LEAD * abs(first), last - _LEAD * abs(last)
    _set_end(numbers, 0, first)
    _set_end(numbers, -1, last)


def _varied(numbers: Array, rng: np.random.Generator) -> None:
    """Replaces constant data by values up to that constant, or up to 1 if it is 0."""
    if numbers.min() == numbers.max():
        values = (float(numbers.flat[0]) or 1) * rng.uniform(0.125, 1, numbers.shape)
        numbers[...] = values if numbers.dtype.kind == "f" else np.rint(values)


def _has_offset(numbers: Array) -> bool:
    """Whether the numbers are like 1000 ± 1. The offset's rounding errors then hide real ones."""
    low, high = float(numbers.min()), float(numbers.max())
    return numbers.dtype.kind == "f" and 0 < 4 * (high - low) < max(low, -high)


def _without_offset(numbers: Array, rng: np.random.Generator) -> None:
    """Moves the values close to zero. They keep their sign."""
    if _has_offset(numbers):
        low, high = numbers.min(), numbers.max()
        margin = (high - low) / 8
        numbers -= low - margin if low > 0 else high + margin
