"""The references that are no function: another kernel, or the expected outputs themselves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.errors import RequestError
from tuner.space.declarations import Buffer
from tuner.space.plan import Array, Plan
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import BaseSpace


@dataclass(frozen=True, eq=False)
class Answer:
    """The outputs for a space's own test data. An output that is None is not compared."""

    outputs: tuple[Array | None, ...]

    def __call__(self, *inputs: Array, **scalars: Any) -> tuple[Array | None, ...]:
        return self.outputs


@dataclass(frozen=True)
class ReferencePlan:
    """A kernel whose outputs count as right."""

    name: str
    plan: Plan
    # For each of its inputs and outputs, the buffer of the tuned space that it stands for.
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]

    @classmethod
    def of_a_config(cls, plan: Plan) -> "ReferencePlan":
        inputs = {buffer.name: buffer.name for buffer in plan.buffers if buffer.is_input}
        outputs = {buffer.name: buffer.name for buffer in plan.buffers if buffer.is_output}
        return cls("", plan, inputs, outputs)


AnyReference = Callable[..., Any] | ReferencePlan | None


def reference_of(problem: Problem) -> AnyReference:
    """Returns None where the first config that runs must serve."""
    reference = problem.space.reference
    if isinstance(reference, BaseSpace):
        return _planned(reference, problem)
    return None if isinstance(reference, Answer) and not problem.is_default_size else reference


def _planned(reference: BaseSpace, problem: Problem) -> ReferencePlan:
    inputs, outputs = _pairs(reference, problem.space)
    other = Problem(reference, _size(reference, problem, inputs), problem.device, "kernel")
    ours = {buffer.name: buffer for buffer in problem.buffers}
    for buffer in other.buffers:
        names = [pairs[buffer.name] for pairs in (inputs, outputs) if buffer.name in pairs]
        for own in (ours[name] for name in names):
            is_alike = np.can_cast(own.dtype, buffer.dtype, "same_kind")
            if own.count != buffer.count or not is_alike:
                raise RequestError(
                    f"{buffer.name} of the reference {reference.name} is {buffer.dtype} "
                    f"{buffer.shape}. It stands for {own.name}, which is {own.dtype} {own.shape}. "
                    "Give both the same arrays in the same order, or the same names."
                )
    return ReferencePlan(reference.name, other.plan(other.baseline), inputs, outputs)


def _size(reference: BaseSpace, problem: Problem, inputs: Mapping[str, str]) -> Size:
    if reference.has_fixed_size:
        return reference.size()
    ours, size = {buffer.name: buffer for buffer in problem.buffers}, problem.size
    dtype = size.dtype if size.dtype in reference.dtypes else reference.dtypes[0]
    stand_ins = {}
    for buffer in reference.inputs:
        shape = ours[inputs[buffer.name]].shape
        if not callable(buffer.shape) and len(buffer.shape) == len(shape):
            stand_ins[buffer.name] = np.broadcast_to(0, shape)
    known = reference.dims.keys() | reference.optional_dims.keys()
    shared = {name: length for name, length in size.dims.items() if name in known}
    return reference.size({} if problem.space.has_fixed_size else shared, dtype, stand_ins)


def _pairs(reference: BaseSpace, space: BaseSpace) -> tuple[dict[str, str], dict[str, str]]:
    """Pairs buffers by the user's names. Or else in order: within each role, if that can be."""

    def names(buffers: Sequence[Buffer], *roles: str) -> list[str]:
        return [buffer.name for buffer in buffers if buffer.role in roles]

    def in_order(*groups: tuple[str, ...]) -> dict[str, str]:
        return {
            theirs: ours
            for roles in groups
            for theirs, ours in zip(
                names(reference.buffers, *roles), names(space.buffers, *roles), strict=True
            )
        }

    read, written = ("in", "inout"), ("out", "inout")
    inputs, outputs = names(reference.buffers, *read), names(reference.buffers, *written)
    are_named = not any(name.removeprefix("arg").isdecimal() for name in (*inputs, *outputs))
    our_inputs, our_outputs = names(space.buffers, *read), names(space.buffers, *written)
    if are_named and set(inputs) <= set(our_inputs) and set(outputs) == set(our_outputs):
        return {name: name for name in inputs}, {name: name for name in outputs}
    # `in_order` raises if one space has more buffers of a role than the other.
    with suppress(ValueError):
        return in_order(("in",), ("inout",)), in_order(("out",), ("inout",))
    with suppress(ValueError):
        return in_order(read), in_order(written)
    raise RequestError(
        f"The reference {reference.name} reads ({', '.join(inputs)}) and writes "
        f"({', '.join(outputs)}). {space.name} reads ({', '.join(our_inputs)}) and writes "
        f"({', '.join(our_outputs)}). Give both as many of each."
    )
