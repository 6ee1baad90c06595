"""A kernel that is defined for any input is checked on values that random data never has."""

import numpy as np
import pytest
from support import soak_except

import tuner
from tuner.frontends import catalog
from tuner.measure.data import special_values
from tuner.runtime.verification import verify
from tuner.space.problem import Problem


def with_a_fault(space, right, wrong):
    """Changes the code for vectors, as a faulty driver would."""
    render = space.source.render

    def faulty(parameters, context):
        plain, mark, rest = render(parameters, context).partition("void cltune_vector_line")
        assert not mark or right in rest
        return plain + mark + rest.replace(right, wrong, 1)

    space.source.render = faulty
    return space


def error_of(space, device, dtype="float32", size="100x357", **config):
    problem = Problem(space, space.size(size, dtype), device, "kernel")
    return verify(problem, problem.completed({**problem.default, **config})).error


STORE = "*cltune_out = out;"


@pytest.mark.parametrize(
    "case",
    soak_except(
        [
            ("float32", "out != out"),
            ("float32", "out == 0"),
            ("float32", "as_int4(out) == INT_MIN"),
            ("float32", "out == -INFINITY"),
            ("float64", "(out > 1e90) & (out < INFINITY)"),
            ("float32", "(out > 0) & (out < 1e-30f)"),
            ("int32", "out == INT_MIN"),
            ("uint64", "out == ULONG_MAX"),
        ],
        ("float32", "out != out"),
        ("int32", "out == INT_MIN"),
    ),
)
def test_a_fault_at_one_kind_of_value_is_found(device, case):
    dtype, is_hit = case
    space = with_a_fault(tuner.elementwise("out = x"), STORE, f"*cltune_out = {is_hit} ? 7 : out;")
    assert "With special values" in error_of(space, device, dtype, vec=4)


def test_such_a_fault_never_wins_a_search(device, script_times):
    script_times(lambda values: 2 - values["vec"] / 4)
    space = with_a_fault(tuner.elementwise("out = x"), STORE, "*cltune_out = out != out ? 0 : out;")
    # A group that is longer than the array would never reach the code for vectors.
    values = {"vec": [1, 4], "group": 64, "items": 1, "strided": False, "streaming": False}
    result = tuner.search(space, device=device, size=5000, objective="kernel", set=values)
    assert min(result.trials, key=tuner.Trial.ms).config["vec"] == 4
    assert result.best.config["vec"] == 1


def test_a_nan_does_not_hide_a_fault_in_a_sum(device):
    space = with_a_fault(tuner.reduce("x"), STORE, "*cltune_out = out > 1e9f ? 0 : out;")
    assert "With zeros and huge" in error_of(space, device, vec=4)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("space", "dtype", "size"),
    [
        (tuner.elementwise("out = sin(pow(x, 0.7)) + exp(y) - 1"), "float32", "100x357"),
        (tuner.elementwise("out = 1 / fmax(x, y)"), "float64", "100x357"),
        (tuner.reduce("x * y"), "float32", "100x357,axis=0"),
        (tuner.reduce("isfinite(x) ? x : 0"), "float32", "100x357,axis=1"),
        (tuner.reduce("x * 0.1"), "int64", "100x357,axis=0"),
        (tuner.stencil("out = u[0,-1] * u - u * u[0,1]", steps=3), "float32", "100x357"),
    ],
)
def test_a_result_that_hangs_on_the_last_bit_raises_no_alarm(device, space, dtype, size):
    assert error_of(space, device, dtype, size) == ""


@pytest.mark.soak
@pytest.mark.parametrize("name", ["convolution", "separable", "transpose", "histogram", "gemm"])
def test_the_other_built_in_spaces_agree_on_special_values(device, name, monkeypatch):
    space = catalog.resolve(name)
    monkeypatch.setattr(type(space), "valid_values", "any")
    dims = {dim: min(length, 77) for dim, length in space.dims.items()}
    assert error_of(space, device, space.dtypes[0], dims) == ""


def test_the_values():
    floats = special_values(np.dtype("f4"))
    assert np.signbit(floats[floats == 0]).tolist() == [False, True]
    assert np.isnan(floats).any() and {np.inf, -np.inf} <= {*floats}
    assert {-128, 127} <= {*special_values(np.dtype("i1"))}
