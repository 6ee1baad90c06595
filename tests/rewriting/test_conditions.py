"""A rewrite is offered only where its condition holds, and is right at the edge of that."""

from dataclasses import replace

import numpy as np
import pytest
from random_kernels import outputs_of

import tuner
from tuner.rewriting.rewrites import REWRITES
from tuner.space.problem import Problem

N = 50
REGROUPING = {"local_size", "split_sum", "local_memory", "clamp_edges"}
MERGING = {"merge", "vector"}
SPLITTING = {"vector_loop", "split_sum"}


def space_of(body, helpers="", args=("a", "y"), local_size=8, **more):
    """The body starts in line 4."""
    source = (
        f"{helpers}\n__kernel void k(__global int *a, __global int *y, int n)\n"
        f"{{ int i = get_global_id(0);\n{body}\n}}"
    )
    rng = np.random.default_rng(0)
    space = tuner.Space(
        "k",
        source=source,
        dims={"n": N},
        dtypes=["int32"],
        buffers=[tuner.Buffer("a", "inout", [4096]), tuner.Buffer("y", "inout", [4096])],
        launches=[tuner.Launch("k", args=[*args, "n"], global_size="n", local_size=local_size)],
        **more,
    )
    space.examples = {name: rng.integers(1, 9, 4096, np.int32) for name in "ay"}
    return space


def offered(space):
    return {name for name, own in REWRITES.items() if not space.params.keys().isdisjoint(own)}


def loop(statement):
    return f"int s = 0;\nfor (int j = 0; j < n; j++) {{ {statement} }} y[i] = s;"


def test_a_plain_sum_gets_every_rewrite_of_its_grid():
    space = space_of("for (int j = 0; j < n; j++) y[i] += a[j] * 2;")
    assert offered(space) == {*REWRITES} - {"swap_axes", "constant_sizes"}


@pytest.mark.parametrize(
    ("body", "left_out", "cause"),
    [
        ("y[i] = get_local_id(0);", REGROUPING, "calls get_local_id"),
        ("y[i] = get_num_groups(0);", REGROUPING, "calls get_num_groups"),
        ("__local int t[8]; t[i % 8] = 1;", REGROUPING, "has local memory"),
        ("if (i < n) barrier(CLK_LOCAL_MEM_FENCE);", REGROUPING | MERGING, "reach this barrier"),
        ("y[i] = get_global_id(n);", REGROUPING | MERGING, "is no constant"),
        ("y[i] = get_sub_group_id();", REGROUPING | MERGING, "calls get_sub_group_id"),
        ("y[i] = amd_bfe(i, 1, 2);", REGROUPING | MERGING, "amd_bfe is not known"),
        ('asm("trap;");', REGROUPING | MERGING, "assembly code"),
        ("while (atomic_xchg(a, 1)); y[0]++; atomic_xchg(a, 0);", MERGING, "may wait"),
        ("volatile __global int *flag = a; while (!flag[i]);", MERGING, "volatile"),
        ("y[i] = 1; mem_fence(CLK_GLOBAL_MEM_FENCE);", MERGING, "wait for each other"),
        ("if (i) goto end; y[i] = 1; end: ;", MERGING, "goto"),
        ("((__global int *)(size_t)y)[i] = 1;", {*MERGING, "restrict"}, "pointer points"),
    ],
)
def test_what_a_kernel_does_rules_rewrites_out_and_the_note_has_the_line(body, left_out, cause):
    space = space_of(body)
    assert not offered(space) & left_out
    assert any(cause in part and "line 4" in part for part in space.notes[0].split(". "))


@pytest.mark.parametrize(
    ("statement", "left_out"),
    [
        ("s = s * 3 + a[j];", SPLITTING),
        ("s = a[j] - s;", SPLITTING),
        ("s += a[j] * 0.5f;", SPLITTING),
        ("s += a[j]; a[i * n + j] = s;", SPLITTING),
        ("s += a[j]; s = max(s, 3);", SPLITTING),
        ("if (s < 9) s += a[j];", SPLITTING),
        ("s += a[j]; if (a[j] == 3) break;", {*SPLITTING, "local_memory"}),
        ("s += a[j]; j += s & 1;", {*SPLITTING, "local_memory"}),
        ("s++; a[i * 64 + j + 1] = a[i * 64 + j];", {*SPLITTING, "local_memory"}),
        ("s += atomic_inc(a);", SPLITTING),
        ("if (i > j) s += a[j];", {"local_memory"}),
        ("s += i > j ? a[j] : 0;", {"local_memory"}),
        ("a[i] += a[99 + j];", {"private_sum"}),
        ("if (j > 3) a[i] += j;", {"private_sum"}),
        ("a[i + j] += j;", {"private_sum"}),
    ],
)
def test_what_a_loop_does_rules_rewrites_out(statement, left_out):
    assert left_out - {"private_sum"} <= offered(space_of(loop("s += a[j];")))
    assert not offered(space_of(loop(statement))) & left_out


def test_a_buffer_that_two_arguments_name_is_not_apart():
    body = "for (int j = 0; j < n; j++) y[i] += a[j + 64];"
    assert not offered(space_of(body, args=("y", "y"))) & {
        "private_sum",
        "restrict",
        "local_memory",
    }


def test_a_function_that_asks_for_its_place_keeps_the_grid():
    space = space_of(
        "if (where()) y[i] = 1;", "int where(void) { int i = get_global_id(0); return i; }"
    )
    assert not offered(space) & (REGROUPING | MERGING)
    assert "a function calls get_global_id (source, line 1)" in space.notes[0]


def test_a_helper_that_is_inlined_may_have_ids_and_barriers():
    helper = "void wait(int *place) { barrier(CLK_LOCAL_MEM_FENCE); *place = get_local_id(0); }"
    assert offered(space_of("int place; wait(&place); y[i] = place;", helper)) >= MERGING


def test_errors_say_why_a_rewrite_is_missing(device):
    space = space_of(loop("s = s * 3 + a[j];"))
    with pytest.raises(tuner.RequestError, match="needs the s of the one before"):
        Problem(space, space.size(), device, "kernel").completed({"vector_loop": 4})
    space = space_of('asm("trap;");')
    with pytest.raises(tuner.RequestError, match=r"nothing to tune.*assembly code"):
        Problem(space, space.size(), device, "kernel").narrowed({})


def test_a_group_cannot_overflow_the_stack_of_a_cpu(device):
    space = space_of(loop("s += a[j];"))
    cpu = replace(device, kind="cpu", max_group_size=4096, max_group_shape=(4096,) * 3)
    problem = Problem(space, space.size(), cpu, "kernel")
    wide = {**problem.baseline, "vector": 16, "merge_x": 4}
    assert problem.allows({**wide, "local_x": 256})
    assert not problem.allows({**wide, "local_x": 1024})
    assert not problem.allows({**wide, "local_by_driver": True})
    assert "local_by_driver" not in space_of("int t[999]; t[a[i]] = 1; y[i] = t[a[i]];").params


def test_a_group_of_unknown_size_is_not_merged():
    assert offered(space_of("y[i] = get_local_id(0);")) >= MERGING
    assert not offered(space_of("y[i] = get_local_id(0);", local_size=None)) & MERGING


def test_a_kernel_that_cannot_be_read_is_tuned_as_it_is():
    space = space_of("y[i] = @;")
    assert space.params == {}
    assert "k was not rewritten: cltune cannot read it. source, line 4" in space.notes[0]


def test_a_list_allows_only_those_rewrites():
    body = loop("s += a[j];")
    assert offered(space_of(body, rewrite=["vector", "unroll"])) == {"vector", "unroll"}
    assert "fast_math" not in space_of(body).params
    every = space_of(body, rewrite=["all", "fast_math"]).params
    assert [*every] == [*space_of(body).params, "fast_math"]
    assert space_of(body, rewrite=False).params == {}
    assert space_of(body, params={"P": [1, 2]}).params == {"P": (1, 2)}
    with pytest.raises(tuner.RequestError, match=r"'vectors' is no rewrite.*vector"):
        space_of(body, rewrite=["vectors"])


def test_a_macro_that_makes_another_kernel_gets_no_rewrite_that_is_wrong_for_it(device):
    body = "#if OWN\ny[i] = get_local_id(0);\n#else\ny[i] = i % 8;\n#endif"
    space = space_of(body, params={"OWN": [0, 1]}, rewrite=True)
    problem = Problem(space, space.size(), device, "kernel")
    config = {**problem.baseline, "local_x": 4}
    assert "#error" not in problem.plan(config).source
    assert problem.plan({**config, "OWN": 1}).source.startswith("#error")


VECTORS = {"vector": 4, "merge_x": 2}
TRICKY = {
    # The launch has 56 work-items, and each of them counts.
    "no guard": ("y[i] = get_global_size(0) + i;", {"local_x": 32}),
    "a guard with more": ("if (i < n && a[i] > 3) y[i] = 1; ", {**VECTORS, "local_x": 4}),
    "a store before the guard": ("a[i] += 1; if (i >= n) return; y[i] = 2;", VECTORS),
    "a store before a border": ("y[i] += 1; if (i > 2 && i < 45) y[i] *= 3;", VECTORS),
    "a negative end": ("if (i < n - 99) y[i] = 1;", VECTORS),
    "an unsigned end": ("if (i < n - 99u) y[i] = 1;", VECTORS),
    "a changed argument": ("y += i; n -= i; *y = n; if (i > 5) *y += 2;", VECTORS),
    "a wrapping index": ("uint j = i - 1u; y[i] = 0; if (i > 0) y[i] = a[j];", VECTORS),
    "a division by zero": ("int d = a[i] - 4; if (d) y[i] = 99 / d;", VECTORS),
    "a shadowed name": ("int s = 1; { int s = i; y[i] = s; } y[i] += s;", VECTORS),
    "an atomic for each": ("atomic_inc(y);", VECTORS),
    "an empty loop": (
        "for (int j = 0; j < i % 3; j++) y[i - 9 * !(i % 3)] += j;", {"private_sum": True}
    ),
    "an index that is written": (
        "y[i] = i; int at = y[i]; " + loop("s += a[j];").replace("y[i] = s", "y[at] = s"),
        {"local_x": 8, "merge_x": 4, "local_tile": 8},
    ),
    "a softmax": (
        "int most = 0; for (int j = 0; j < n; j++) most = max(most, a[i * 64 + j]);"
        "for (int j = 0; j < n; j++) y[i * 64 + j] = most - a[i * 64 + j];"
        "y[i * 64 + 63] = y[i * 64 + 7];",
        {"local_x": 4, "split_sum": 8, "restrict": True},
    ),
}  # fmt: skip


@pytest.mark.soak
@pytest.mark.parametrize("name", TRICKY)
def test_a_variant_of_a_tricky_kernel_is_right(device, queue, name):
    body, changes = TRICKY[name]
    space = space_of(body)
    problem = Problem(space, space.size(), device, "kernel")
    config = problem.completed(changes)
    assert problem.plan(config).source.startswith("// Rewritten")
    np.testing.assert_equal(
        outputs_of(problem, config, queue), outputs_of(problem, problem.baseline, queue)
    )
