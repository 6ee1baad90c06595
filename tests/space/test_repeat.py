"""Launches that repeat, and buffers that swap."""

import re

import numpy as np
import pytest
from calls import everywhere, in_python
from headers import run_headers
from support import soak_except

import tuner
from tuner.space.problem import Problem

# It reads its target, leaves its first value alone, and depends on the order of the steps.
LEAPFROG = """
__kernel void leap(__global const uint *now, __global uint *then, int n, int iteration)
{
    const int i = get_global_id(0);
    if (i < n && (i > 0 || WHOLE))
        then[i] = 3 * now[(i + 1) % n] + iteration + (WHOLE ? 0 : 5 * then[i]);
}
"""
N = 37
A, B = np.random.default_rng(0).integers(1000, size=(2, N), dtype=np.uint32)


def host_loop(now, then, steps, whole):
    """What the last step read, and what it wrote."""
    now, then = now.copy(), then.copy()
    for step in range(steps):
        new = 3 * np.roll(now, -1) + step + (0 if whole else 5 * then)
        then[not whole :] = new[not whole :]
        now, then = then, now
    return then, now


def leapfrog(roles, repeat, **changes):
    launch = {"args": ["a", "b", "n", "iteration"], "global_size": "n", "swap": ("a", "b")}
    return tuner.Space(
        "leap",
        source=LEAPFROG,
        params={"WHOLE": [roles[1] == "out"]},
        dims={"n": N},
        dtypes=["uint32"],
        buffers=[tuner.Buffer(name, role, ["n"]) for name, role in zip("ab", roles, strict=True)],
        launches=[tuner.Launch("leap", repeat=repeat, **launch | changes.pop("launch", {}))],
        **changes,
    )


def expected(roles, steps):
    start = A if roles[1] in ("scratch", "out") else B
    read, written = host_loop(A, start, steps, roles[1] == "out")
    return (read, written) if roles[0] == "inout" and roles[1] != "scratch" else written


ROLES = [("in", "out"), ("in", "inout"), ("inout", "scratch"), ("inout", "inout"), ("inout", "out")]


@pytest.mark.parametrize("roles", ROLES, ids="-".join)
def test_a_swap_equals_the_loop_on_a_host_for_any_count(queue, device, strategies, tmp_path, roles):
    space = leapfrog(roles, tuner.Scalar("steps", 3))
    rounds = [{"a": A, "b": B, "steps": steps} for steps in (3, 0, 1, 2, 4, 9)]
    if roles[1] == "out":
        rounds = [{name: x for name, x in each.items() if name != "b"} for each in rounds]
    for label, given, got in everywhere(space, queue, device, strategies, rounds, tmp_path):
        np.testing.assert_array_equal(got, expected(roles, given["steps"]), f"{label} {given}")


@pytest.mark.parametrize("roles", soak_except(ROLES, ROLES[0], ROLES[2]), ids="-".join)
@pytest.mark.parametrize(("repeat", "steps"), [(0, 0), (1, 1), ("n", N), (lambda n: n + 1, N + 1)])
@pytest.mark.soak
def test_a_count_from_a_dimension(queue, device, tmp_path, roles, repeat, steps):
    rounds = [{"a": A, **({"b": B} if roles[1] == "inout" else {})}]
    for _, _, got in everywhere(leapfrog(roles, repeat), queue, device, ["copy"], rounds, tmp_path):
        np.testing.assert_array_equal(got, expected(roles, steps))


def test_each_chunk_repeats_and_swaps_on_its_own(queue, device, tmp_path):
    space = tuner.Space(
        "halve",
        source="kernel void k(global const float *a, global float *b)"
        "{ b[get_global_id(0)] = a[get_global_id(0)] / 2; }",
        dims={"n": 2**18 + 5},
        buffers=[tuner.Buffer("a", "in", "n"), tuner.Buffer("b", "out", "n")],
        launches=[
            tuner.Launch("k", args=["a", "b"], global_size="n", repeat="steps", swap=("a", "b"))
        ],
        scalars=[tuner.Scalar("steps", 3)],
        any_size=True,
        split=tuner.Split("n"),
    )
    a, config = np.arange(2**18 + 5, dtype=np.float32), {"chunks": 4, "memory_in": "copy"}
    np.testing.assert_array_equal(
        tuner.load(space, device=device, config=config)(a, steps=4), a / 16
    )
    tuner.export(space, device=device, config=config, out=tmp_path / "halve.h")
    assert "CLTUNE_IN | CLTUNE_CUT" in (tmp_path / "halve.h").read_text()
    problem = Problem(space, space.size(), device, "call")
    (got,) = run_headers(tmp_path, "c", problem, ["halve"], [{"a": a, "steps": 2}]).values()
    np.testing.assert_array_equal(got, a / 4)


def test_a_long_run_keeps_its_order(queue, device):
    space = leapfrog(ROLES[0], 9001)
    for _, _, got in in_python(space, queue, device, ["copy"], [{"a": A}]):
        np.testing.assert_array_equal(got, expected(ROLES[0], 9001))


FUSED = """
__kernel void decay(__global const float *x, __global float *y, int n, int count, float factor)
{
    const int i = get_global_id(0);
    if (i >= n)
        return;
    float value = x[i];
    for (int step = 0; step < (EXACT ? count : FUSE); step++)
        value *= factor;
    y[i] = value;
}
"""


def fused(**changes):
    x = np.random.default_rng(0).random(300, np.float32) + 1
    count = "int32(min(FUSE, steps - iteration * FUSE))"
    arguments = {
        "args": [tuner.In(x, "n"), tuner.Out(x), "n", count, "float32(1 - rate / 2)"],
        "scalars": [tuner.Scalar("steps", 8, test_values=[5]), tuner.Scalar("rate", 0.1)],
        "params": {"FUSE": [4, 1], "EXACT": [1, 0]},
        "repeat": "ceil_div(steps, FUSE)",
        "swap": (0, 1),
        "reference": lambda x, steps, rate: x * (1 - rate / 2) ** steps,
    }
    return tuner.define(source=FUSED, kernel="decay", global_size="n", **arguments | changes)


def test_steps_can_be_fused_and_the_run_off_tries_another_count(device, queue, tmp_path):
    space = fused()
    # Alone, the inexact variant is a finalist however the timings fall.
    request = {"device": device, "objective": "kernel", "trials": 4}
    result = tuner.search(space, set={"FUSE": 4, "EXACT": 0}, **request)
    assert tuner.search(space, set={"FUSE": 4}, **request).best.config == {"FUSE": 4, "EXACT": 1}
    (rejected,) = [trial for trial in result.finalists if not trial.right]
    assert rejected.config == {"FUSE": 4, "EXACT": 0}
    assert rejected.message.startswith("With steps=5: ")
    assert result.traffic == 2 * 2 * 300 * 4
    x = space.examples["arg0"]
    rounds = [{"arg0": x, "steps": steps, "rate": 0.3} for steps in (7, 13)]
    for _, given, got in everywhere(space, queue, device, ["copy"], rounds, tmp_path, "c++"):
        np.testing.assert_allclose(got, x * 0.85 ** given["steps"], rtol=1e-5)
    with pytest.raises(tuner.RequestError, match="cannot repeat -2 times"):
        tuner.load(space, device=device)(x, steps=-9)


@pytest.mark.parametrize(
    ("roles", "changes", "message"),
    [
        (("out", "in"), {}, "would write the input b"),
        (ROLES[0], {"launch": {"swap": ("a", "c")}}, "'c', which is no buffer"),
        (ROLES[0], {"launch": {"swap": ("a", "a")}}, "names a buffer twice"),
        (ROLES[0], {"launch": {"args": ["a", "a"]}}, "b, which leap is not given"),
        (ROLES[0], {"launch": {"global_size": "steps"}}, "known only in a call"),
        (ROLES[0], {"launch": {"args": ["a", "b", lambda steps: 1]}}, "Only a string"),
        (ROLES[0], {"any_size": True, "split": tuner.Split("n", halo=1)}, "halo cannot grow"),
    ],
)
def test_mistakes_are_named(device, roles, changes, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tuner.search(leapfrog(roles, tuner.Scalar("steps", 3), **changes), device=device)
