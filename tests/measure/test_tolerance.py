"""The tolerance, on a table of kernels."""

from contextlib import closing

import numpy as np
import pytest
from kernel_table import FAMILIES

import tuner
from tuner.measure.data import DataGenerator
from tuner.measure.expected import ByBounds
from tuner.measure.reference_calls import FunctionReference
from tuner.measure.setup import Setup
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.problem import Problem
from tuner.system.shared_memory import SharedMemory


def verdicts(family, data, device, queue, seed=0):
    """As a search judges, but with no worker to start."""
    space = tuner.define(**family.arguments(data, seed))
    problem = Problem(space, space.size(), device, "kernel")
    setup, plans = Setup.of(problem), [problem.plan({"V": v}) for v in space.params["V"]]
    program, runner = Program(queue, plans[0]), Runner(queue, 1)
    with closing(SharedMemory()) as memory:
        reference = FunctionReference(setup, setup.reference, {})
        expected = ByBounds(setup, memory, DataGenerator(setup, memory).dataset(), reference)
        for name, plan in zip(family.bodies, plans, strict=True):
            out = {"arg0": np.empty(plan.buffers[0].shape, plan.buffers[0].dtype)}
            runner.call(program, plan, {**space.examples, **out})
            yield name, expected.admits(out)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_right_kernels_pass_and_wrong_ones_do_not(family, device, queue):
    misses = [
        (name, data)
        for data in family.data
        for name, passed in verdicts(family, data, device, queue)
        if passed != (name in family.right)
    ]
    assert misses == []
