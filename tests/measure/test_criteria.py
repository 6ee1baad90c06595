"""What counts as right: structs field by field, `verify`, `mismatches`, and other references."""

import re

import numpy as np
import pytest
from calls import everywhere
from pyopencl import cltypes
from support import DOUBLE, doubling, statuses

import tuner

X = np.random.default_rng(0).random(1000, np.float32) + 1


def searched(space, device, **options):
    options = {"objective": "kernel", "trials": 99, "sampler": "exhaustive", **options}
    return tuner.search(space, device=device, **options)


def messages(result):
    return {trial.config["FAULT"]: trial.message for trial in result.trials}


PARTICLES = """
typedef struct { char tag; float3 at; double mass; int cells[2]; } Particle;
__kernel void move(__global const Particle *from, __global Particle *to, int fault)
{
    const int i = get_global_id(0), hit = i == 77 ? fault : 0;
    to[i].tag = from[i].tag;
    to[i].at = from[i].at / 3 - 0.1f + (float3)(0, hit == 1 ? 1e-3f : 0, 0);
    if (hit != 2)
        to[i].mass = sqrt(fabs(from[i].mass));
    to[i].cells[0] = from[i].cells[1];
    to[i].cells[1] = from[i].cells[0] + 100000 + (hit == 3);
}
"""
PARTICLE = np.dtype(
    {
        "names": ["tag", "at", "mass", "cells"],
        "formats": ["i1", cltypes.float3, "f8", "2i4"],
        "offsets": [0, 16, 32, 40],
        "itemsize": 48,
    }
)


def moved(particles):
    result = particles.copy()
    for axis in "xyz":
        result["at"][axis] = particles["at"][axis] / 3 - 0.1
    result["mass"] = np.sqrt(np.abs(particles["mass"]))
    result["cells"] = particles["cells"][:, ::-1] + [0, 100000]
    return result


def particles(dtype=PARTICLE, **changes):
    return tuner.Space(
        "move",
        source=PARTICLES,
        params={"FAULT": [0, 1, 2, 3]},
        dims={"n": 500},
        buffers=[
            tuner.Buffer(n, role, "n", dtype=dtype) for n, role in (("a", "in"), ("b", "out"))
        ],
        launches=[tuner.Launch("move", args=["a", "b", "int32(FAULT)"], global_size="n")],
        **{"reference": moved, **changes},
    )


@pytest.mark.parametrize("reference", [moved, None])
def test_structs_are_compared_field_by_field(device, reference):
    options = {"objective": "call", "memory": "copy"} if reference else {}
    found = messages(searched(particles(reference=reference), device, **options))
    assert found[0] == ""
    assert [found[n].split(" is ")[0] for n in (1, 2, 3)] == [
        "b.at.s1[77]",
        "b.mass[77]",
        "b.cells[77, 1]",
    ]


def test_a_tolerance_for_a_struct_leaves_its_integers_exact(device):
    result = searched(particles(rtol={"b": 1e-4}, atol={"b.at": 0.01}), device)
    assert statuses(result, "FAULT") == {0: "ok", 1: "ok", 2: "wrong", 3: "wrong"}
    with pytest.raises(tuner.RequestError, match=r"'b.mas'.* Did you mean 'b.mass'"):
        searched(particles(rtol={"b.mas": 1e-4}), device)


def test_structs_travel_by_every_strategy(device, queue, strategies, tmp_path):
    array = np.zeros(500, PARTICLE)
    array["mass"], array["cells"][:, 0], array["at"]["y"] = 4, np.arange(500), 3
    rounds = [{"a": array}]
    for label, _, got in everywhere(particles(), queue, device, strategies, rounds, tmp_path):
        for name in ("tag", "mass", "cells"):
            np.testing.assert_array_equal(got[name], moved(array)[name], label)
        np.testing.assert_allclose(got["at"]["y"], 0.9, rtol=1e-6)


def test_a_dtype_that_is_packed_unlike_the_struct_is_refused(device):
    packed = np.dtype([(name, PARTICLE[name]) for name in PARTICLE.names])
    with pytest.raises(tuner.RequestError, match="That struct has 48 bytes, and the dtype has 33"):
        searched(particles(packed), device)


def test_a_reference_may_give_vectors_as_a_last_axis(device):
    x = X.view(cltypes.float4)
    source = DOUBLE.replace("float", "float4").replace("x[i]", "x[i] + (float4)(0, 0, FAULT, 0)")
    changes = {"source": source, "params": {"FAULT": [0, 1]}, "local_size": None}
    changes |= {"args": [tuner.Out(x), tuner.In(x), np.int32(x.size)]}
    space = tuner.define(**doubling(reference=lambda x: 2.0 * x.view("4f4"), **changes))
    found = messages(searched(space, device))
    assert found[0] == ""
    assert re.match(r"arg0\[\d+\]\.s2 is", found[1])


COMPACT = """
__kernel void compact(__global const float *x, __global float *kept, __global int *count, int fault)
{
    const int n = get_global_size(0), i = fault == 1 ? n - 1 - get_global_id(0) : get_global_id(0);
    if (x[i] > 1.5f && !(fault == 2 && i > n - 9)) {
        const int place = atomic_inc(count);
        if (!(fault == 3 && place == 5))
            kept[place] = x[i];
    }
    if (fault == 4 && i == 0)
        kept[n] = 1;
}
"""


def same_values(got, expected):
    (kept, count), (wanted, total) = got, expected
    kept[: count[0]].sort()
    return np.array_equal(kept[: count[0]], np.sort(wanted[: int(np.ravel(total)[0])]))


def compaction(**changes):
    arguments = {
        "args": [tuner.In(X), tuner.Out(X), tuner.InOut(np.zeros(1, np.int32)), "int32(FAULT)"],
        "params": {"FAULT": [0, 1, 2, 3, 4]},
        "reference": lambda x, count: (x[x > 1.5], np.count_nonzero(x > 1.5)),
        "verify": same_values,
    }
    return tuner.define(source=COMPACT, kernel="compact", global_size=X.size, **arguments | changes)


@pytest.mark.parametrize("changes", [{}, {"reference": None}])
def test_verify_allows_any_order_and_a_tail_but_no_gap_or_stray_write(device, changes):
    options = {} if changes else {"objective": "call", "memory": "copy"}
    found = messages(searched(compaction(**changes), device, **options))
    assert found == {
        **{0: "", 1: "", 2: "verify returned False.", 3: "verify returned False."},
        4: "The kernel wrote past the end of arg1.",
    }


SKIPPING = DOUBLE.replace("i < n", "i < n - FAULT")


def skipping(**changes):
    changes = {"source": SKIPPING, "params": {"FAULT": [0, 1]}, "local_size": None, **changes}
    return tuner.define(**doubling(**changes))


@pytest.mark.parametrize(
    ("verify", "message"),
    [
        (lambda got, expected: True, "1 values of arg0 were left unwritten"),
        (lambda got, expected: not (abs(got - expected) > 1e-5).any(), "held large values"),
    ],
)
def test_a_careless_verify_lets_no_unwritten_value_pass(device, verify, message):
    result = searched(skipping(verify=verify), device)
    assert message in messages(result)[1]
    assert any("check is weak" in note for note in result.notes) == ("unwritten" in message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"verify": np.testing.assert_allclose}, "verify returned NoneType"),
        ({"verify": lambda got: True}, "verify raised TypeError"),
        ({"verify": np.allclose, "rtol": 0.1}, "verify alone decides"),
        ({"mismatches": 1}, "a share from 0 to below 1"),
        ({"reference": [X, X]}, "must hold the expected arg0"),
    ],
)
def test_mistakes_are_named(device, changes, message):
    with pytest.raises(tuner.CltuneError, match=re.escape(message)):
        searched(skipping(**changes), device)


THRESHOLD = """
__kernel void threshold(__global TYPE *y, __global const float *x, int fault)
{
    const int i = get_global_id(0);
    if (fault == 3 && i == 7)
        return;
    const int flipped = fault == 1 ? 10 : fault == 2 ? 11 : 0;
    y[i] = fault == 4 && i == 7 ? NAN : (x[i] > 1.5f) != (i < flipped);
}
"""


@pytest.mark.parametrize(("dtype", "c_type", "faults"), [("u1", "uchar", 4), ("f4", "float", 5)])
def test_mismatches_excuse_so_many_values_but_no_unwritten_one(device, dtype, c_type, faults):
    result = tuner.tune(
        source=THRESHOLD.replace("TYPE", c_type),
        kernel="threshold",
        args=[tuner.Out(X.astype(dtype)), tuner.In(X), "int32(FAULT)"],
        params={"FAULT": range(faults)},
        global_size=X.size,
        reference=lambda x: x > 1.5,
        mismatches=0.01,
        **{"device": device, "memory": "copy", "trials": 9},
    )
    assert [t.config["FAULT"] for t in result.trials if t.right] == [0, 1]
    assert "11 of 1,000 values" in messages(result)[2]
    assert "allows 10" in messages(result)[2]


def test_a_few_flipped_values_bring_the_advice_to_allow_mismatches(device):
    with pytest.raises(tuner.CltuneError, match=r"pass mismatches=0.002 instead"):
        searched(skipping(params={"FAULT": [0]}, reference=lambda x: 2 * x + (x == x[0])), device)


PLAIN = """
__kernel void plain(int n, __global const double *x, __global double *y, double factor)
{
    y[get_global_id(0)] = factor * x[get_global_id(0)];
}
"""


def plain(source=PLAIN, length=X.size, **changes):
    x = np.ones(length)
    size = "n" if changes else np.int32(length)
    args = [size, tuner.In(x), tuner.Out(x), tuner.Scalar("factor", np.float64(9))]
    grid = "n" if changes else length
    return tuner.define(source=source, kernel="plain", args=args, global_size=grid, **changes)


def scaling(reference, **changes):
    source = SKIPPING.replace("int n", "int n, float factor").replace("2 *", "factor *")
    factor = tuner.Scalar("factor", 2.0, test_values=[3])
    args = [tuner.Out(X), tuner.In(X), "n" if changes else np.int32(X.size), factor]
    grid = "n" if changes else X.size
    faults = {"params": {"FAULT": [1, 0]}, "global_size": grid}
    return skipping(source=source, args=args, reference=reference, **faults, **changes)


def test_another_kernel_is_the_reference_at_any_size(device):
    space = scaling(plain(dims={"n": 8 * 17}, length=8 * 17), dims={"n": X.size})
    result = searched(space, device)
    assert statuses(result, "FAULT") == {1: "wrong", 0: "ok"}
    assert result.notes == ["No feasible config is left to try."]
    np.testing.assert_array_equal(tuner.load(space, device=device)(X[:77], factor=4), 4 * X[:77])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: scaling(plain(PLAIN + "?")), "The reference plain failed (compile_error)"),
        (lambda: scaling(plain(length=9)), "It stands for arg1, which is float32 (1000,)"),
        (lambda: scaling(plain(), dims={"n": X.size}), "Name the reference's dimensions too"),
        (lambda: scaling(compaction()), "Give both as many of each"),
        (lambda: scaling(2 * X), "hold only for the default of factor"),
    ],
)
def test_a_reference_that_does_not_fit_is_named(device, make, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        searched(make(), device)


def test_expected_outputs_serve_as_the_reference_on_the_data_as_given(device):
    x = doubling()["args"][1].array
    result = searched(skipping(reference=2 * x, params={"FAULT": [1, 0]}), device)
    assert statuses(result, "FAULT") == {1: "wrong", 0: "ok"}
    assert result.notes == ["No feasible config is left to try."]
