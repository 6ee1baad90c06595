"""Any value in any place of a TOML or T1 file gives a space, or an error without a traceback."""

import copy
import json
import random
import shutil
import tomllib
from contextlib import closing, suppress

import pytest
import test_t1
import test_toml
from support import DATA

import tuner
from tuner.frontends import catalog
from tuner.frontends.init.starting_file import _toml
from tuner.measure.data import DataGenerator
from tuner.measure.setup import Setup
from tuner.space.problem import Problem
from tuner.system.shared_memory import SharedMemory

VALUES = [
    *(0, -1, 3, 2.5, 2**70, True, "", "n", "x", "a b", "1 / 0", "[1]", "\0", "float4", "None"),
    *([], [0], ["x"], ["x", "y"], [[]], [{}], {}, {"x": 1}, {"high": "x"}),
]
WITH_ANSWER = test_t1.problem()
WITH_ANSWER["Budget"] = [{"Type": "TuningDuration", "BudgetValue": 1}]
WITH_ANSWER["KernelSpecification"] |= {
    "ProblemSize": [9],
    "GridDivX": ["WG"],
    "ReferenceArguments": [{"TargetName": "c", "FillValue": 1, "ValidationThreshold": 1}],
}
MORE = """
name = "x"
dtypes = ["float32"]
flops = "n"
rtol = { y = 0.1 }
baseline.WG = 32
size_limits.small = "n < 9999"
optional_dims.batch = 1
include_dirs = ["."]
options = "-w"
"""
DOCUMENTS = {
    "shift.toml": tomllib.loads(MORE + test_toml.SHIFT),
    "keep.toml": tomllib.loads(test_toml.KEEP),
    "launches.toml": tomllib.loads(test_toml.LAUNCHES),
    "plain.json": test_t1.problem(),
    "answer.json": WITH_ANSWER,
}


def places(node, path=()):
    items = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for key, child in items:
        yield (*path, key)
        yield from places(child, (*path, key))


@pytest.mark.parametrize("name", DOCUMENTS)
@pytest.mark.soak
def test_no_value_gives_a_traceback(device, tmp_path, name):
    shutil.copy(DATA / "shift.cl", tmp_path)
    (tmp_path / "add.cl").write_text(test_t1.SOURCE)
    rng, usable, crashes = random.Random(0), 0, []
    for *above, last in places(DOCUMENTS[name]):
        for value in rng.sample(VALUES, 6):
            document = table = copy.deepcopy(DOCUMENTS[name])
            for key in above:
                table = table[key]
            table[last] = value
            lines = (f"{key} = {_toml(each)}" for key, each in document.items())
            (tmp_path / name).write_text(
                json.dumps(document) if "json" in name else "\n".join(lines)
            )
            try:
                with suppress(tuner.CltuneError), closing(SharedMemory()) as memory:
                    space = catalog.resolve(tmp_path / name, anew=True)
                    problem = Problem(space, space.size(), device, "kernel")
                    problem.plan(problem.default or problem.baseline)
                    DataGenerator(Setup.of(problem), memory).dataset()
                    usable += problem.traffic > 0
            except Exception as error:
                crashes.append(f"{[*above, last]} = {value!r}: {error!r}")
    assert "\n".join(crashes) == ""
    assert usable
