"""T1 files, in the ways that KTT and Kernel Tuner write them."""

import json
import re

import numpy as np
import pytest
from support import cltune_json, statuses

import tuner
from tuner.frontends import catalog
from tuner.space.problem import Problem

SOURCE = """
__kernel void add(__global const float *a, __global const float2 *b, __global float *c, float bias,
                  int n, __local float *room)
{
    for (int i = get_global_id(0) * TILE; i < min((int)get_global_id(0) * TILE + TILE, n); i++)
        c[i] = a[i] + b[i].y + bias + (i == 5 ? ERROR : 0);
}
"""
N = 1000


def vector(name, access, **more):
    return {
        "Name": name,
        "Type": "float",
        "MemoryType": "Vector",
        "AccessType": access,
        "Size": N,
        **more,
    }


def problem():
    parameters = [
        {"Name": "WG", "Type": "uint", "Values": "[2**i for i in range(4, 6)]", "Default": 32},
        {"Name": "TILE", "Type": "int", "Values": "[1] + list(range(4, 5))"},
        {"Name": "ERROR", "Type": "float", "Values": "[0]"},
    ]
    arguments = [
        vector("a", "ReadOnly", FillType="Generator", DataSource="i / 2"),
        vector("b", "ReadOnly", Type="float2", FillType="Random", FillValue=40.0),
        vector("c", "WriteOnly", Size=float(N), FillType="Constant", FillValue=0),
        {"Name": "bias", "Type": "float", "MemoryType": "Scalar", "FillValue": 3},
        {"Type": "int32", "MemoryType": "Scalar", "FillValue": N},
        {"Type": "float", "MemoryType": "Local", "Size": "WG"},
    ]
    return {
        "General": {"TimeUnit": "Microseconds", "OutputFile": "Results"},
        "ConfigurationSpace": {
            "TuningParameters": parameters,
            "Conditions": [{"Parameters": ["WG", "TILE"], "Expression": "WG * TILE < 128"}],
        },
        "KernelSpecification": {
            "Language": "OpenCL",
            "KernelName": "add",
            "KernelFile": "add.cl",
            "CompilerOptions": ["", "-DUNUSED=1 -cl-mad-enable"],
            "GlobalSize": {"X": f"{N} / TILE"},
            "LocalSize": {"X": "WG"},
            "Arguments": arguments,
        },
    }


@pytest.fixture
def written(tmp_path):
    (tmp_path / "add.cl").write_text(SOURCE)

    def write(changes):
        """Each key is a path with slashes. None removes what is there."""
        document = problem()
        for path, value in changes.items():
            *above, last = (int(x) if x.isdecimal() else x for x in path.split("/"))
            table = document
            for key in above:
                table = table[{"K": "KernelSpecification", "C": "ConfigurationSpace"}.get(key, key)]
            table[last] = value
        (tmp_path / "problem.json").write_text(json.dumps(document), "utf-8-sig")
        return tmp_path / "problem.json"

    return write


def test_a_file_is_searched_within_its_budget_and_then_called(device, written):
    budget = [{"Type": "ConfigurationFraction", "BudgetValue": 0.6}]
    path = written({"Budget": budget, "Search": {"Name": "Random"}})
    found = cltune_json(
        "search", "--space", path, "--objective", "kernel", "--device", device.index
    )
    assert sum(found["trials"].values()) == 2
    assert found["baseline"]["config"] == {"WG": 32, "TILE": 1, "ERROR": 0}
    assert "Not used from problem.json: Search." in found["notes"]
    a, b = np.arange(N, dtype=np.float32), np.ones((N, 2), np.float32)
    np.testing.assert_array_equal(tuner.load(path, device=device)(a, b, bias=-1), a)


@pytest.mark.parametrize(
    ("changes", "grid"),
    [
        ({}, (256, 1, 1)),
        ({"K/GlobalSizeType": "CUDA", "K/GlobalSize": {"X": "7", "Y": "TILE"}}, (7 * 16, 4, 1)),
        ({"K/ProblemSize": [900, 3], "K/GridDivX": ["WG", "TILE"]}, (15 * 16, 3, 1)),
        ({"K/ProblemSize": [900], "K/GlobalSize/X": "ProblemSize[0] + max(TILE)"}, (912, 1, 1)),
    ],
)
def test_each_tuners_way_to_state_a_grid(device, written, changes, grid):
    space = catalog.resolve(written(changes))
    plan = Problem(space, space.size(), device, "kernel").plan({"WG": 16, "TILE": 4, "ERROR": 0})
    assert (plan.launches[0].global_size, plan.launches[0].local_size) == (grid, (16, 1, 1))


@pytest.mark.parametrize(
    ("validation", "passing"),
    [
        ({}, [0]),
        ({"ValidationMethod": "SideBySideComparison", "ValidationThreshold": 0.1}, [0, 0.05]),
        (
            {"ValidationMethod": "SideBySideRelativeComparison", "ValidationThreshold": 0.1},
            [0, 0.05, 0.5],
        ),
        ({"ValidationMethod": "AbsoluteDifference", "ValidationThreshold": 0.1}, [0, 0.05]),
    ],
)
def test_reference_arguments_judge_the_output(device, written, tmp_path, validation, passing):
    np.full((N, 2), 2, np.float32).tofile(tmp_path / "b.bin")
    answer = {"Name": "r", "TargetName": "c", "FillType": "Generator", "DataSource": "i / 2 + 5"}
    changes = {
        "K/Arguments/1": vector(
            "b", "ReadOnly", Type="float2", FillType="BinaryRaw", DataSource="b.bin", Size=None
        ),
        "K/ReferenceArguments": [answer | validation],
        "C/TuningParameters/2/Values": "[5, 0.5, 0.05, 0]",
    }
    options = {"objective": "kernel", "trials": 9, "set": {"WG": 32, "TILE": 1}}
    found = statuses(tuner.search(written(changes), device=device, **options), "ERROR")
    assert sorted(error for error, status in found.items() if status != "wrong") == passing


@pytest.mark.parametrize(
    ("place", "key"),
    [
        ("BenchmarkConfig", "BenchmarkConfig"),
        ("General/Seed", "General.Seed"),
        ("C/Author", "ConfigurationSpace.Author"),
        ("C/TuningParameters/1/Unit", "ConfigurationSpace.TuningParameters[1].Unit"),
        ("C/Conditions/0/Why", "ConfigurationSpace.Conditions[0].Why"),
        ("K/Misc", "KernelSpecification.Misc"),
        ("K/LocalSize/W", "KernelSpecification.LocalSize.W"),
        ("K/Arguments/4/Order", "KernelSpecification.Arguments[4].Order"),
        ("K/ReferenceArguments/0/By", "KernelSpecification.ReferenceArguments[0].By"),
        ("Budget/0/Unit", "Budget[0].Unit"),
    ],
)
def test_a_field_that_the_schema_does_not_list_is_ignored_with_a_note(written, place, key):
    def more():
        return {
            "Budget": [{"Type": "ConfigurationCount", "BudgetValue": 2}],
            "K/ReferenceArguments": [{"TargetName": "c", "FillValue": 1}],
        }

    plain = catalog.resolve(written(more()))
    space = catalog.resolve(written({**more(), place: {"iterations": 10}}))
    assert space.notes == [f"Not used from problem.json: {key}."]
    assert (space.fingerprint, space.params) == (plain.fingerprint, plain.params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"K/Language": "CUDA", "K/KernelTypeNames": []}, "Language is CUDA, and cltune runs only"),
        ({"K/Language": "HIP", "BenchmarkConfig": {}, "ConfigurationSpace": 1}, "Language is HIP"),
        ({"K/Arguments/0/FillType": "Script"}, "FillType is Script, which cltune does not run"),
        ({"K/Arguments/0/MemoryType": "Symbol"}, "is Symbol, which only CUDA has"),
        ({"K/Arguments/0/Size": "2 * TILE"}, "Size changes with TILE. Give its largest"),
        (
            {"K/Arguments/0/Size": "ProblemSize[2]"},
            "Arguments[0].Size is 'ProblemSize[2]', which fails",
        ),
        ({"K/Arguments/0/Size": 2**40}, "out of range"),
        ({"K/Arguments/0/DataSource": "exec('1')"}, "Arguments[0].DataSource has `exec("),
        ({"K/Arguments/4/FillValue": 0.5}, "Arguments[4].FillValue cannot be 0.5"),
        ({"K/SharedMemory": 64}, "SharedMemory is CUDA's"),
        ({"K/KernelFile": "lost.cl"}, "KernelFile: there is no"),
        ({"K/LocalSize": None}, "LocalSize.X is missing"),
        ({"C/TuningParameters/0/Values": "[-1]"}, "has -1, which is no uint"),
        ({"C/TuningParameters/0/Values": "__import__('os').listdir()"}, "which is no list"),
        ({"C/Conditions/0/Expression": "GW > 1"}, "Conditions[0].Expression asks for unknown name"),
        ({"K/ReferenceArguments": [{"TargetName": "a"}]}, "names no argument that is written"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(written, changes, message):
    with pytest.raises(tuner.RequestError, match=rf"problem\.json: .*{re.escape(message)}"):
        catalog.resolve(written(changes))


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"results": []}', "use `cltune import"), ("[]", "no T1 file"), ("{,}", "line 1 column 2")],
)
def test_other_json_is_refused(tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(tuner.RequestError, match=message):
        catalog.resolve(tmp_path / "other.json")


@pytest.mark.soak
def test_a_threshold_without_values_applies_to_the_first_config(device, written):
    changes = {
        "K/ReferenceArguments": [{"TargetName": "c", "ValidationThreshold": 0.1}],
        "C/TuningParameters/2/Values": "[0, 0.05, 0.5]",
    }
    options = {"objective": "kernel", "trials": 9, "set": {"WG": 32, "TILE": 1}}
    found = statuses(tuner.search(written(changes), device=device, **options), "ERROR")
    assert found == {0: "ok", 0.05: "ok", 0.5: "wrong"}


LAYOUTS = """
__kernel void add(__global const float2 *xy, __global const float *x, __global const float *y,
                  __global float *c)
{
    int i = get_global_id(0);
    c[i] = LAYOUT == 0 ? xy[i].x + xy[i].y : LAYOUT == 1 ? x[i] + y[i] : x[i] + x[i];
}
"""


@pytest.mark.soak
def test_the_advice_for_two_layouts_of_one_input_can_be_followed(device, written, tmp_path):
    def search(fills):
        inputs = zip(("xy", "x", "y"), (2 * N, N, N), fills, strict=True)
        arguments = [vector(name, "ReadOnly", Size=size, **fill) for name, size, fill in inputs]
        changes = {
            "C/TuningParameters": [{"Name": "LAYOUT", "Type": "int", "Values": "[0, 1, 2]"}],
            "C/Conditions": [],
            "K/Arguments": [*arguments, vector("c", "WriteOnly")],
            "K/GlobalSize/X": N,
            "K/LocalSize/X": 8,
        }
        return tuner.search(written(changes), device=device, objective="kernel", trials=9)

    (tmp_path / "add.cl").write_text(LAYOUTS)
    summary = " ".join(str(search([{"FillType": "Random"}] * 3)).split())
    assert "xy, x, y are random" in summary
    assert "FillType Generator" in summary
    assert "rtol" not in summary
    places = ("i", "2 * i", "(2 * i + 1)")
    fills = [{"FillType": "Generator", "DataSource": f"({x} * 37 % 101) / 101"} for x in places]
    assert statuses(search(fills), "LAYOUT") == {0: "ok", 1: "ok", 2: "wrong"}


@pytest.mark.soak
def test_advice_on_a_wrong_reference_is_in_the_words_of_t1(device, written):
    path = written({"K/ReferenceArguments": [{"TargetName": "c", "FillValue": 1}]})
    with pytest.raises(tuner.CltuneError, match="ValidationThreshold") as raised:
        tuner.search(path, device=device, objective="kernel", trials=2)
    assert "rtol" not in str(raised.value)
