"""A space with rewrites works wherever another space does."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from dask_cluster import LoopbackCluster
from headers import run_headers
from support import store

import tuner
from tuner.frontends import catalog
from tuner.space.problem import Problem

SOURCE = """
// Multiplies two matrices.
__kernel void product(__global const float *a, __global const float *b, __global float *c,
                      int m, int n, int k, float scale)
{
    int row = get_global_id(0), col = get_global_id(1);
    if (row >= m || col >= n)
        return;
    float total = 0;
    for (int i = 0; i < k; i++)
        total += a[row * k + i] * b[i * n + col];  /* one term */
    c[row * n + col] = scale * total;
}
"""
BLOCKED = {"local_x": 2, "local_y": 2, "merge_y": 2, "vector": 4, "swap_axes": "xy"}
BLOCKED |= {"clamp_edges": True, "restrict": True}
TILED = {"local_x": 4, "local_y": 4, "merge_x": 2, "strided_x": True, "local_tile": 8}


def matrices(m, n, k):
    rng = np.random.default_rng(m)
    return (rng.integers(-4, 5, shape).astype("f4") for shape in ((m, k), (k, n)))


def product(source=SOURCE, **more):
    a, b = matrices(96, 80, 72)
    arrays = [
        tuner.In(a, ["m", "k"], name="a"),
        tuner.In(b, ["k", "n"], name="b"),
        tuner.Out(a @ b, ["m", "n"], name="c"),
    ]
    return tuner.define(
        source=source,
        kernel="product",
        args=[*arrays, "m", "n", "k", tuner.Scalar("scale", np.float32(2))],
        global_size=["m", "n"],
        **{"local_size": (8, 8), **more},
    )


def test_the_baseline_is_the_kernel_as_written_with_its_own_launch(device):
    space, plain = product(), product(rewrite=False)
    plans = [Problem(x, x.size(), device, "call") for x in (space, plain)]
    ours, theirs = (problem.plan(problem.baseline) for problem in plans)
    assert ours == theirs


def test_the_openings_suit_the_device_and_the_accesses(device):
    space = product()
    for kind, rewrite in (("cpu", "vector"), ("dgpu", "local_tile")):
        problem = Problem(space, space.size(1024), replace(device, kind=kind), "kernel")
        first = problem.openings[0]
        assert first["swap_axes"] == "xy"
        assert first[rewrite] > 1


def test_an_exported_kernel_has_the_names_the_comments_the_launch_and_the_conditions(device, db):
    space = product()
    store(db, space, device, None, ({}, 2.0), (BLOCKED, 1.0))
    text = tuner.export(space, format="cl", device=device).text
    for part in ("// Multiplies two matrices.", "// one term", "float4 total_1", "It is right if"):
        assert part in text
    assert "scale, 96, 80) with global size (20, 48), local size (2, 2)" in text
    assert "Pass your old global size, here 96 x 80." in text
    assert "with the global size (ceil(y / 4), ceil(x / 2))" in text
    assert "add 2 int arguments at the end: your old global size x and y" in text
    assert "The launch numbers below are for" in text
    assert "Valid only" not in text
    assert "may be the same buffer" not in text


def test_a_variant_names_the_arguments_that_may_overlap(device):
    space = tuner.Space(
        name="in_place",
        source="__kernel void twice(__global const float *x, __global float *y)"
        "{ y[get_global_id(0)] = 2 * x[get_global_id(0)]; }",
        dims={"n": 64},
        buffers=[tuner.Buffer("a", "inout", ["n"])],
        launches=[tuner.Launch("twice", global_size=["n"], args=["a", "a"])],
        rewrite=True,
    )
    problem = Problem(space, space.size(), device, "kernel")
    source = problem.plan(problem.completed({"merge_x": 2})).source
    assert "But x and y may be the same buffer." in source


def test_a_search_stops_if_the_kernel_as_written_cannot_be_the_reference(device):
    trials = []
    space = product(SOURCE.replace("row >= m", "row >= m - 1"))
    with pytest.raises(tuner.CltuneError, match=r"(?s)check the global size.*has the shape"):
        tuner.search(space, device=device, trials=20, on_trial=trials.append)
    assert len(trials) == 1


def test_vectors_need_no_more_alignment_than_the_kernel_as_written(device):
    space = product()
    problem = Problem(space, space.size(), device, "call")
    assert problem.plan(problem.completed({**BLOCKED, "vector": 16})).alignment == 16


def test_fast_math_and_a_users_parameter_of_the_same_name(device):
    source = SOURCE.replace("total = 0", "total = 0 * unroll")
    space = product(source, params={"unroll": [1, 2]}, rewrite=["unroll", "fast_math"])
    assert [*space.params] == ["unroll", "unroll_", "fast_math"]
    problem = Problem(space, space.size(), device, "kernel")
    plan = problem.plan({"unroll": 2, "unroll_": 4, "fast_math": True})
    assert plan.options == ("-cl-fast-relaxed-math",)
    assert "0 * 2" in plan.source
    assert "#pragma unroll 4" in plan.source
    assert problem.plan(problem.baseline).options == ()


@pytest.mark.soak
def test_a_search_finds_a_variant_and_says_what_its_rewrites_are_worth(device, script_times):
    script_times(lambda values: 1 if values["swap_axes"] == "xy" else 4)
    result = tuner.search(product(), device=device, size=256, objective="kernel", trials=4)
    assert all(trial.right for trial in result.trials)
    assert result.best.config != result.baseline.config
    assert {"local_size", "swap_axes"} <= result.worth.keys()
    assert result.worth["swap_axes"] == 4
    assert all(x in (4 if name == "swap_axes" else 1, None) for name, x in result.worth.items())
    for part in ("Worth", "Rewrites left out of product: private_sum", "kernel as written"):
        assert part in " ".join(result.details().split())


@pytest.mark.soak
@pytest.mark.parametrize("config", [BLOCKED, TILED, {"local_by_driver": True, "vector_loop": 4}])
def test_load_at_other_sizes_and_scalars_with_each_strategy(device, config):
    space = product()
    for memory, size in zip(device.memory, [(1, 1, 1), (37, 3, 19), (13, 41, 64)], strict=False):
        whole = {**config, "memory_in": memory, "memory_out": memory}
        a, b = matrices(*size)
        got = tuner.load(space, device=device, config=whole)(a, b, scale=3)
        np.testing.assert_array_equal(got, 3 * a @ b)


@pytest.mark.soak
def test_headers_for_one_size_and_for_any(device, db, tmp_path):
    space = product(params={"SIDE": [8, 4]}, local_size=["SIDE", "SIDE"], rewrite=True)
    sizes = {(37, 21, 19): BLOCKED, (300, 200, 100): {**TILED, "SIDE": 4}}
    for size, config in sizes.items():
        store(db, space, device, dict(zip("mnk", size, strict=True)), ({}, 2.0), (config, 1.0))
    every = tuner.export(space, device=device, size="any", name="every", out=tmp_path / "every.h")
    assert "local_memory" in every.text
    for size in sizes:
        dims, (a, b) = dict(zip("mnk", size, strict=True)), matrices(*size)
        one = tuner.export(space, device=device, size=dims, name="one", out=tmp_path / "one.h")
        assert "Rewritten by cltune" in one.text
        problem = Problem(space, space.size(dims), device, "call")
        for name in ("one", "every"):
            rounds = [{"a": a, "b": b}] * 2
            got = run_headers(tmp_path, "c", problem, [name], rounds, any_size=name == "every")
            np.testing.assert_array_equal(got[name, 1], 2 * a @ b)


@pytest.mark.soak
def test_a_range_gets_a_rule(device):
    space = product(rewrite=["vector", "swap_axes"])
    result = tuner.search(space, device=device, size="m=8..64,n=32,k=32", trials=12)
    a, b = matrices(23, 32, 32)
    assert result.rule
    np.testing.assert_array_equal(tuner.load(space, device=device)(a, b, scale=1), a @ b)


@pytest.mark.soak
def test_a_cluster_runs_the_variants(tmp_path, cpu):
    with closing(LoopbackCluster(tmp_path)) as cluster:
        cluster.add(1)
        result = tuner.search(product(), device="cpu", cluster=cluster.address, trials=3)
    assert [trial.right for trial in result.trials] == [True] * 3
    assert any(trial.config["vector"] > 1 for trial in result.trials)


@pytest.mark.soak
def test_compare_shows_the_rewrites_of_each_winner(device, db):
    space, other = product(), replace(device, id="other", name="Other", kind="dgpu")
    store(db, space, device, None, ({}, 2.0), (BLOCKED, 1.0))
    store(db, space, other, None, ({}, 2.0), (TILED, 1.0))
    text = str(tuner.compare(space))
    assert "local_tile" in text
    assert "Other" in text


@pytest.mark.soak
def test_each_kernel_of_a_space_has_its_own_rewrites(device):
    source = """
    float twice(float x) { float y = x; return y + x; }
    kernel void first(global float *t, global const float *x) { int i = get_global_id(0); t[i] = twice(x[i]); }
    kernel void second(global float *y, global const float *t) { int i = get_global_id(0); y[i] = twice(t[i]); }
    """  # noqa: E501
    buffers = [tuner.Buffer(*each, ["n"]) for each in (("x", "in"), ("t", "scratch"), ("y", "out"))]
    launches = [
        tuner.Launch("first", args=["t", "x"], global_size="n"),
        tuner.Launch("second", args=["y", "t"], global_size="n", local_size=3),
    ]
    space = tuner.Space("two", source=source, dims={"n": 99}, buffers=buffers, launches=launches)
    x = np.arange(99, dtype="f4")
    for config in (
        {"first_vector": 4},
        {"first_vector": 4, "second_vector": 4, "second_merge_x": 2},
    ):
        np.testing.assert_array_equal(tuner.load(space, device=device, config=config)(x), 4 * x)


def test_init_turns_rewriting_on(tmp_path, device):
    (path := tmp_path / "product.cl").write_text(SOURCE)
    space = catalog.resolve(tuner.init(path))
    problem = Problem(space, space.size(200), replace(device, kind="cpu"), "kernel")
    assert problem.openings[0]["vector"] == 16
