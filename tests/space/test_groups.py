"""Several launches that repeat together."""

import json
import re
import runpy
from dataclasses import replace

import numpy as np
import pyopencl.array as cla
import pytest
from calls import everywhere, in_python
from headers import RESIDENT, run_headers
from support import ROOT, soak_except

import tuner
from tuner.expr.formula import Formula
from tuner.opencl.program import Program
from tuner.space.problem import Problem

# Some of these spaces have a scratch buffer and only whole numbers.
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot vary your integer inputs")

SOURCE = """
__kernel void leap(__global const uint *now, __global uint *then, int n, int step)
{
    const int i = get_global_id(0);
    if (i < n && (i > 0 || WHOLE))
        then[i] = 3 * now[(i + 1) % n] + step + (WHOLE ? 0 : 5 * then[i]);
}

__kernel void mix_in(__global uint *x, __global const uint *y, int step)
{
    x[get_global_id(0)] = 7 * x[get_global_id(0)] + y[get_global_id(0)] + step;
}

__kernel void bump(__global uint *x, int amount)
{
    x[get_global_id(0)] = 7 * x[get_global_id(0)] + amount;
}
"""
N = 37
A, B = np.random.default_rng(0).integers(1000, size=(2, N), dtype=np.uint32)
STEPS = tuner.Scalar("steps", 3)
ROLES = [("in", "out"), ("in", "inout"), ("inout", "scratch"), ("inout", "inout"), ("inout", "out")]


def launch(kernel, *args, **more):
    return tuner.Launch(kernel, args=args, global_size="n", **more)


def space_of(roles, launches, whole=True, **changes):
    arguments = {"repeat": STEPS, "params": {"WHOLE": [whole]}, "dims": {"n": N}, **changes}
    buffers = [tuner.Buffer(name, role, ["n"]) for name, role in roles.items()]
    return tuner.Space(
        "group", source=SOURCE, dtypes=["uint32"], buffers=buffers, launches=launches, **arguments
    )


def swapping(roles, **changes):
    """One kernel is in two launches, and the second of those runs only in every third step."""
    launches = [
        launch("leap", "a", "b", "n", "iteration"),
        launch("bump", "b", "int32(2 * iteration)"),
        launch("bump", "b", "n", when="WHOLE in (0, 1) and iteration % 3 == 1"),
        launch("missing", "b", when="WHOLE == 2 and iteration == 0"),
    ]
    named = dict(zip("ab", roles, strict=True))
    return space_of(named, launches, roles[1] == "out", **{"swap": ("a", "b"), **changes})


def swapping_on_the_host(roles, steps):
    whole = roles[1] == "out"
    now, then = A.copy(), (A if roles[1] in ("scratch", "out") else B).copy()
    for step in range(steps):
        then[not whole :] = (3 * np.roll(now, -1) + step + (0 if whole else 5 * then))[not whole :]
        then = 7 * then + 2 * step
        if step % 3 == 1:
            then = 7 * then + N
        now, then = then, now
    return (then, now) if roles[0] == "inout" and roles[1] != "scratch" else now


def given(roles, **scalars):
    return {"a": A, **({"b": B} if roles[1] == "inout" else {}), **scalars}


@pytest.mark.parametrize("roles", soak_except(ROLES, ROLES[3]), ids="-".join)
def test_a_group_equals_the_loop_on_a_host_for_any_count(queue, device, tmp_path, roles):
    rounds = [given(roles, steps=steps) for steps in (3, 0, 1, 2, 4, 9)]
    for label, own, got in everywhere(swapping(roles), queue, device, ["copy"], rounds, tmp_path):
        expected = swapping_on_the_host(roles, own["steps"])
        np.testing.assert_array_equal(got, expected, f"{label}, {own['steps']} steps")


@pytest.mark.soak
@pytest.mark.parametrize(("repeat", "steps"), [(0, 0), (1, 1), ("n", N), (lambda n: n + 1, N + 1)])
def test_a_count_from_a_dimension(queue, device, strategies, tmp_path, repeat, steps):
    space, rounds = swapping(ROLES[2], repeat=repeat), [given(ROLES[2])]
    for _, _, got in everywhere(space, queue, device, strategies, rounds, tmp_path, "c++"):
        np.testing.assert_array_equal(got, swapping_on_the_host(ROLES[2], steps))


def test_a_long_run_keeps_its_order(queue, device):
    space = swapping(ROLES[0], repeat=4001)
    for _, _, got in in_python(space, queue, device, ["copy"], [{"a": A}]):
        np.testing.assert_array_equal(got, swapping_on_the_host(ROLES[0], 4001))


def test_a_launch_repeats_and_swaps_within_its_group(queue, device, tmp_path):
    inner = {"repeat": "sweeps + iteration", "swap": ("p", "q"), "when": "iteration != steps - 2"}
    launches = [
        launch("leap", "p", "q", "n", "int32(100 * group_iteration + iteration)", **inner),
        launch("leap", "a", "b", "n", "group_iteration"),
        launch("mix_in", "b", "p", "iteration"),
    ]
    roles = {"a": "inout", "b": "scratch", "p": "inout", "q": "scratch"}
    space = space_of(roles, launches, swap=[("a", "b")], scalars=[tuner.Scalar("sweeps", 2)])
    rounds = [{"a": A, "p": B, "steps": n, "sweeps": m} for n, m in [(3, 2), (4, 0), (0, 3)]]
    for label, own, got in everywhere(space, queue, device, ["copy"], rounds, tmp_path):
        a, p = A, B
        for step in range(own["steps"]):
            for sweep in range(own["sweeps"] + step if step != own["steps"] - 2 else 0):
                p = 3 * np.roll(p, -1) + 100 * step + sweep
            a = 7 * (3 * np.roll(a, -1) + step) + p + step
        np.testing.assert_array_equal(got, (a, p), label)


@pytest.mark.soak
def test_a_group_swaps_images(queue, device, tmp_path):
    source = """
    kernel void halve(read_only image2d_t a, write_only image2d_t b)
    {
        const int2 at = (int2)(get_global_id(0), get_global_id(1));
        write_imagef(b, at, read_imagef(a, at) / 2);
    }
    kernel void add(global float *b, int step) { b[get_global_id(0)] += step; }
    """
    images = [tuner.Image("a"), tuner.Image("b", access="write")]
    space = tuner.Space(
        "images",
        source=source,
        dims={"n": 8},
        buffers=[tuner.Buffer("a", "in", "n, n, 4"), tuner.Buffer("b", "out", "n, n, 4")],
        launches=[
            tuner.Launch("halve", args=images, global_size="n, n"),
            tuner.Launch("add", args=["b", "iteration"], global_size="4 * n * n"),
        ],
        repeat=STEPS,
        swap=("a", "b"),
    )
    a = np.arange(256, dtype=np.float32).reshape(8, 8, 4)
    expected = {2: a / 4 + 1, 3: a / 8 + 2.5}
    rounds = [{"a": a, "steps": steps} for steps in expected]
    for label, own, got in everywhere(space, queue, device, ["copy"], rounds, tmp_path):
        np.testing.assert_array_equal(got, expected[own["steps"]], label)


@pytest.mark.soak
def test_each_chunk_and_each_frame_repeats_the_group(device):
    launches = [launch("mix_in", "b", "a", "iteration"), launch("bump", "b", "int32(1)")]
    n, more = 2**18 + 5, {"any_size": True, "split": tuner.Split("n")}
    space = space_of({"a": "in", "b": "inout"}, launches, dims={"n": n}, **more)
    a = expected = np.arange(n, dtype=np.uint32)
    for step in range(4):
        expected = 7 * (7 * expected + a + step) + 1
    advance = tuner.load(space, device=device, config={"chunks": 4, "memory_in": "copy"})
    np.testing.assert_array_equal(advance(a, a.copy(), steps=4), expected)
    with advance.stream(steps=4) as stream:
        with stream.write() as frame:
            for array in frame:
                array[...] = a
        with stream.read() as got:
            np.testing.assert_array_equal(got, expected)


def test_a_wrong_count_is_refused_before_an_array_changes(device):
    a, config = A.copy(), {"WHOLE": False, "memory_in": "use_host"}
    with pytest.raises(tuner.RequestError, match="group of launches cannot repeat -1 times"):
        tuner.load(swapping(ROLES[2]), device=device, config=config)(a, steps=-1)
    np.testing.assert_array_equal(a, A)


def test_a_count_that_goes_wrong_at_a_later_step_is_refused_at_once(queue, device):
    space = swapping(ROLES[2])
    plan = Problem(space, space.size(), device, "kernel").plan({"WHOLE": False})
    falling = Formula("2 - group_iteration", ("group_iteration",))
    plan = replace(plan, launches=(*plan.launches[:-1], replace(plan.launches[-1], repeat=falling)))
    memory = {buffer.name: cla.to_device(queue, A) for buffer in plan.buffers}
    program = Program(queue, plan).given({"steps": np.int32(5)})
    with pytest.raises(tuner.RequestError, match="cannot repeat -1 times"):
        program.run(queue, plan, {name: array.data for name, array in memory.items()})
    for array in memory.values():
        np.testing.assert_array_equal(array.get(), A)


def test_the_exported_plan_tells_which_launches_repeat_together(device):
    request = {"device": device, "config": {"WHOLE": True}}
    plan = json.loads(tuner.export(swapping(ROLES[0]), format="json", **request).text)
    assert [each["group_repeat"] for each in plan["launches"]] == [None, *["steps"] * 3]
    assert list(plan["scalars"]) == ["steps"]
    text = tuner.export(swapping(ROLES[0]), format="cl", **request).text
    assert re.search(r"Repeat all that follows steps times.*\n// Launch leap", text)


def test_one_launch_of_a_group_runs_alone_as_a_pilot_needs(queue, device):
    space = swapping(ROLES[3])
    plan = Problem(space, space.size(), device, "kernel").plan({"WHOLE": False})
    memory = {buffer.name: cla.to_device(queue, A) for buffer in plan.buffers}
    objects, program = {name: array.data for name, array in memory.items()}, Program(queue, plan)
    alone = replace(plan.group[1], repeat=1, group_repeat=None)
    program.run(queue, replace(plan, launches=(alone,)), objects)
    np.testing.assert_array_equal(memory["b"].get(), 7 * A)


def test_the_count_of_a_group_is_part_of_a_plans_key(device):
    problems = [
        Problem(space, space.size(), device, "kernel")
        for space in (
            space_of({"a": "inout"}, [launch("bump", "a", "n")], repeat=n) for n in (2, 4)
        )
    ]
    assert len({problem.plan(problem.baseline).key for problem in problems}) == 2
    assert [problem.traffic for problem in problems] == [2 * 8 * N, 4 * 8 * N]


TOML = """
source = "group.cl"
repeat = "steps"
swap = ["a", "b"]
dtypes = ["uint32"]
params = { WHOLE = [1] }
dims = { n = 37 }
scalars.steps = { dtype = "int32", default = 3, test_values = [4] }
buffers.a = { role = "in", shape = ["n"] }
buffers.b = { role = "out", shape = ["n"] }
"""
LAUNCHES = """
[[launches]]
kernel = "leap"
args = ["a", "b", "n", "iteration"]
global_size = "n"

[[launches]]
kernel = "bump"
args = ["b", "int32(2 * iteration)"]
global_size = "n"

[[launches]]
kernel = "bump"
args = ["b", "n"]
global_size = "n"
when = "iteration % 3 == 1"
"""


def test_a_toml_file_repeats_its_launches_and_those_of_its_reference(device, tmp_path):
    (tmp_path / "group.cl").write_text(SOURCE)
    path = tmp_path / "group.toml"
    path.write_text(TOML + LAUNCHES + LAUNCHES.replace("[[", "[[reference."))
    assert tuner.search(path, device=device, objective="kernel").best.right
    advance = tuner.load(path, device=device, objective="kernel")
    np.testing.assert_array_equal(advance(A, steps=6), swapping_on_the_host(ROLES[0], 6))
    on_device = advance(cla.to_device(advance.queue, A), steps=5)
    np.testing.assert_array_equal(on_device.get(), swapping_on_the_host(ROLES[0], 5))
    for got in advance.map([A, A, A], steps=2):
        np.testing.assert_array_equal(got, swapping_on_the_host(ROLES[0], 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"repeat": None}, "the group of launches has swap and no repeat"),
        ({"repeat": 2.5}, "repeat cannot be 2.5"),
        ({"repeat": "n / 2"}, "cannot repeat 18.5 times"),
        ({"repeat": "iteration"}, "unknown name 'iteration'"),
        ({"swap": "ab"}, "swap cannot be 'ab'"),
        ({"swap": ("a", "c")}, "'c', which is no buffer"),
        ({"swap": ("a", "a")}, "names a buffer twice"),
        ({"swap": ("b", "a")}, "would write the input a"),
        ({"constants": {"group_iteration": 1}}, "group_iteration is taken"),
        ({"any_size": True, "split": tuner.Split("n", halo=1)}, "halo cannot grow"),
    ],
)
def test_mistakes_are_named(device, changes, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tuner.search(swapping(ROLES[0], **changes), device=device)


def test_a_buffer_is_swapped_at_one_level_only():
    launches = [launch("leap", "a", "b", "n", "iteration", repeat=2, swap=("a", "b"))]
    with pytest.raises(tuner.RequestError, match="a is in the swap of leap and in that of the"):
        space_of({"a": "inout", "b": "scratch"}, launches, swap=("a", "b"))


@pytest.mark.soak
def test_a_tuned_fdtd_solver_equals_a_plain_loop_from_python_and_from_c(device, queue, tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "fdtd.py"))
    space, size = example["space"], {"height": 60, "width": 100}
    result = tuner.search(space, device=device, size=size, trials=6, memory="copy")
    assert result.counts.keys() <= {"ok", "slow"}
    assert list(result.best.launch_ms) == ["update_h", "update_e", "add_source"]

    start = list(np.random.default_rng(0).random((3, 60, 100), np.float32))
    expected = example["plain_loop"](queue, start, 500)
    fields = [field.copy() for field in start]
    tuner.load(space, device=device)(*fields, courant=0.5, steps=500)
    np.testing.assert_allclose(fields, expected, atol=1e-4)
    assert tuner.check(space, device=device, tolerance=100).ok

    # The winner may be the baseline, so one header has a config with rewrites for sure.
    rewritten = next(trial.config for trial in result.trials[1:] if trial.right)
    tuner.export(space, device=device, size=size, config=rewritten, out=tmp_path / "fdtd.h")
    tuner.export(space, device=device, size=size, name=RESIDENT, out=tmp_path / f"{RESIDENT}.h")
    problem = Problem(space, space.size(size), device, "call")
    rounds = [{**dict(zip(example["FIELDS"], start, strict=True)), "steps": 500}]
    for got in run_headers(tmp_path, "c", problem, ["fdtd", RESIDENT], rounds).values():
        np.testing.assert_allclose(got, expected, atol=1e-4)
