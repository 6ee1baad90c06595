"""The revealing cases of a problem: tests that show what its ordinary test data would hide.

A run-off and an application's check run them. `Evaluator.try_case` says when one is left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from tuner.measure import revealing_data
from tuner.measure.case_sizes import small_problem
from tuner.measure.data import Change
from tuner.measure.setup import Setup, Sizing
from tuner.space.catalog import is_generated
from tuner.space.fields import has_floats, is_constant, may_hold_indices
from tuner.space.formula import Scalars
from tuner.space.plan import BufferPlan, Plan
from tuner.space.problem import Problem
from tuner.space.scalars import describe_scalars, sets_to_test
from tuner.trial import Config, config_key

# An input with this many times as many values as an output is summed, or the like.
_MANY_TERMS = 64
_MOST_INVENTED = 6
# Spikes show gross errors. They also change how a sum rounds, which must not count.
_SPIKE_RTOL = 2.0**-8


@dataclass(frozen=True)
class Case:
    """One test of several configs. It is plain data, so it can go to a cluster."""

    # Completes "With ...", in a message. It is empty for the ordinary test.
    name: str
    sizing: Sizing
    # By `config_key`, the plan of each config that can run at that size.
    plans: Mapping[str, Plan]
    baseline: Plan
    scalars: Scalars = field(default_factory=dict)
    # Changes the numbers of each input that is named in `changed`.
    change: Change | None = None
    changed: Sequence[str] = ()
    # The least relative error that it allows.
    least_rtol: float = 0
    special_values: Literal["finite", "all"] | None = None
    on_crops: bool = False
    # The user has promised that it is valid. Then it is never left out, and includes transfers.
    is_promised: bool = False
    checks_reuse: bool = False
    # Whether the baseline's outputs count as right, even if there is a reference.
    by_baseline: bool = False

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
    if not is_generated(problem.space):
        for each in [*_invented_scalars(setup)][:_MOST_INVENTED]:
            cases.append(replace(usual, name=describe_scalars(each), scalars=each))
    cases += _with_other_data(usual, setup)
    small = _at_a_small_size(problem, setup, configs, baseline)
    if small:
        cases.append(small)
    if any(plan.pitched_rows for plan in usual.plans.values()):
        # At a small size it costs less. But only the usual size is sure to be valid.
        like = small if small and is_generated(problem.space) else usual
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
    inputs = [buffer for buffer in setup.buffers if buffer.is_input]
    least = min(buffer.count for buffer in setup.buffers if buffer.is_output)
    summed = [b.name for b in inputs if b.count >= _MANY_TERMS * least and _may_change(b, setup)]
    if summed:
        changed = replace(usual, changed=summed, least_rtol=_SPIKE_RTOL)
        name, change = "spikes at the ends of the data", revealing_data.spikes_at_the_ends
        yield replace(changed, name=name, change=change)
        name, change = "the least value at an end of the data", revealing_data.least_value_at_an_end
        yield replace(changed, name=name, change=change)

    constant = [b.name for b in inputs if _may_change(b, setup) and _needs_variety(b, setup)]
    if constant:
        name = "varied values in place of constant ones"
        yield replace(usual, name=name, change=revealing_data.varied, changed=constant)

    # Only the automatic tolerance grows with an offset, and random data has none.
    is_automatic = setup.rtol is None and setup.atol is None and not setup.verify
    offset = [b.name for b in inputs if b not in setup.random_inputs and _may_have_offset(b, setup)]
    if offset and is_automatic:
        change = revealing_data.without_offset
        yield replace(usual, name="the data moved close to zero", change=change, changed=offset)

    if setup.valid_values == "any":
        # One NaN would hide all else in a sum.
        if least < max(buffer.count for buffer in setup.buffers):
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
    return buffer.role == "in" or len(setup.fills) == 1 or bool(given.any())


def _may_have_offset(buffer: BufferPlan, setup: Setup) -> bool:
    """What a `fill` makes is not known yet."""
    given = setup.given.get(buffer.name)
    if given is None or given.dtype.names or given.dtype.kind == "c":
        return has_floats(buffer)
    return given.dtype.kind == "f" and revealing_data.has_offset(np.asarray(given))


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
