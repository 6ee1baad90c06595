"""Kernels in the corners of C. A rewrite must be right for each, or else not be offered."""

import numpy as np
import pytest
from random_kernels import outputs_of

import tuner
from tuner.space.problem import Problem

LOCAL, MERGE, VECTOR = {"local_x": 4}, {"merge_x": 2}, {"vector": 4}
SPLIT, TILE = {"local_x": 4, "split_sum": 4}, {"local_x": 8, "local_tile": 8}
CLAMP = {"merge_x": 16, "clamp_edges": True}
VECTOR_LOOP, PRIVATE_SUM, UNROLL = {"vector_loop": 4}, {"private_sum": True}, {"unroll": 2}
SUM = "int s = 0; for (int j = 0; j < n; j++) s += a[j];"
ADD = "int add(__global int p[], int at) { return p[at] += 1; }"

# The body, the configs, and the code before and after the kernel.
RIGHT = {
    "a negative guard and an unsigned one": ("if (i < n - 99 && i < 40u) y[i] = 0;", [LOCAL]),
    "an array parameter": ("add(y, i); if (i > 2) a[i] = 0;", [MERGE, VECTOR], ADD),
    "an array parameter and a sum": (
        "add(y, i); int s = 0; for (int j = 0; j < n; j++) s += j; a[i] = s;", [SPLIT, CLAMP], ADD
    ),
    "an array parameter before a guard": ("int r = add(y, i); if (i < n) a[i] = r;", [LOCAL], ADD),
    "a generator with a state": (
        "uint state[1] = {i}; float2 s = 0; for (int j = 0; j < 3; j++) s += next(state);"
        "y[i] = s.x + 100 * s.y;",
        [VECTOR],
        "float2 next(uint state[1]) { state[0] += 1; return (float2)(state[0], state[0]); }",
    ),
    "ints for native_divide": ("y[i] = 1000 * native_divide(i, 64);", [VECTOR]),
    "a float for an inlined int": (
        "y[i] = f(native_divide(i, 4));", [LOCAL], "int f(int x) { return x * 100; }"
    ),
    "bytes for mul24": ("uchar u = a[i] * 30; y[i] = mul24(u, u);", [VECTOR]),
    "an address in a condition": ("if (vload2(0, &a[i]).x > 3) y[i] = 1;", [MERGE]),
    "two functions with like names": (
        "y[i] = f(i, a[i]) + f_0(3, a[i]);",
        [VECTOR],
        "int f(int p, int q) { int r = p + q; return r; }"
        "int f_0(int p, int q) { int r = p * q; return r; }",
    ),
    "the largest uint as an end": (
        "int s = 0; uint m = -1; for (long j = m - 9; j <= m; j++) s += a[j & 63]; y[i] = s;",
        [SPLIT],
    ),
    "an overload of a built-in function": (
        "y[i] = 100 * mix(0.f, (float)a[i], 0.5f) + mix(1, 2, 3);",
        [LOCAL],
        "__attribute__((overloadable)) int mix(int p, int q, int r) { return p + q + r; }",
    ),
    "an unsigned enum": (
        "enum E e = a[i] & 1; y[i] = (e - 1) / 2 > 5;", [VECTOR], "enum E {A, B};"
    ),
    "a step that flips": ("int c = 0; for (int s = 1; c < 4; s = -s) y[i] += s * c++;", [UNROLL]),
    "statements in an expression": ("int t; y[i] = ({ t = a[i]; });", [LOCAL]),
    "parameters named like functions": (
        "y[i] = f(a[i], 2, 5);",
        [VECTOR],
        "float f(float x, float fmin, float fmax) { float r = clamp(x, fmin, fmax); return r; }",
    ),
    "a function after the kernel": (
        "y[i] = f(i);",
        [LOCAL, VECTOR],
        "int f(int);",
        "__constant int K = 3; int f(int x) { return x * K; }",
    ),
    "a const array in a branch": (
        "if (a[i] > 3) { const int t[2] = {a[i], 1}; y[i] = f(t); }",
        [VECTOR],
        "int f(const int *p) { return p[0] + p[1]; }",
    ),
    "a type for a local array": (
        f"enum {{W = 8}}; __local int t[W]; t[i % 8] = i; {SUM} y[i] = s + t[i % 8];", [UNROLL]
    ),
    "an inlined helper with a short vector": (
        "float4 s = 0; for (int j = 0; j < n; j++) { if (j == i) continue; s = pull(s, a[j]); }"
        "y[i] = s.x + s.y + s.w;",
        [VECTOR, MERGE],
        "float4 pull(float4 s, int j) { if (j > 6) return s; s.xy += j; s.w++; return s.yxzw; }",
    ),
    "a helper that gets one variable twice": (
        "int s = i, j = 3; both(&s, &s, s); both(&j, &s, j); y[i] = s + 100 * j;",
        [VECTOR],
        "void both(int *p, int *q, int s) { *p += 1; *q += s; for (int j = 0; j < 2; j++) ++*p; }",
    ),
    "one helper with a break, in two kinds of loop": (
        "int s = find(a[i]); for (int j = 0; j < a[i]; j++) { int t = find(5); s += t; } y[i] = s;",
        [VECTOR],
        "int find(int v) { int k = 0; for (;;) { k++; if (k >= v) break; } return k; }",
    ),
    "increments in statements": (
        "int w[3], k = 0; w[k++] = i; w[k++] = a[i]; int z = i > 3 && k--; y[i] = w[1] + k + z;",
        [VECTOR, MERGE],
    ),
    "a string": ('char t[4] = "abc"; t[i & 1] = i; y[i] = t[0] + t[1];', [VECTOR]),
    "rewrites that apply only alone": (
        "int row = y[i] * 0 + i + 1;"
        "for (int j = 0; j < n; j++) { __global int *p = y + row * 64; p[j] = a[j]; }",
        [{**VECTOR_LOOP, **CLAMP}],
    ),
    "a hint with a name": (
        "int s = 0; { const int U = 2; s += U; } { const int U = 4;\n#pragma unroll U\n"
        "for (int j = 0; j < n; j++) s += a[j]; } y[i] = s;",
        [LOCAL],
    ),
    "a parameter that hides a type": (
        "y[i] = f(a[i] + n);", [LOCAL], "typedef float n; int f(int x) { return (n)x / 2 * 3; }"
    ),
}  # fmt: skip

REFUSED = {
    "a start with an effect": (
        "int k = 0, s = 0; for (int j = k++; j < n; j++) s += a[j]; y[i] = s + k;",
        [VECTOR_LOOP, TILE],
    ),
    "a start from the sum": (
        "int s = y[i]; for (int j = s; j < n; j++) s += a[j]; y[i] = s;", [SPLIT]
    ),
    "a start that the loop writes": (
        "int s = 0; for (int j = y[i * 64]; j < 20; j++) { y[i * 64 + j] = 7; s += a[j]; }", [SPLIT]
    ),
    "an index through a pointer": (
        "int k = 0, *p = &k; for (int j = 0; j < 9; j++) { y[i * 64 + *p] += 1; k++; }",
        [PRIVATE_SUM],
    ),
    "a barrier in an expression": (
        "__local int t[8]; int l = get_local_id(0);"
        "y[i] = (t[l] = a[i], barrier(CLK_LOCAL_MEM_FENCE), t[7 - l]);",
        [MERGE, VECTOR],
    ),
    "a pointer in braces": ("__global int *p = {y}; p[i] += 1; if (i > 2) a[i] = 0;", [MERGE]),
    "a parameter with an array's typedef": (
        "int t[2] = {i, 1}; f(t); y[i] = t[0];",
        [VECTOR],
        "typedef int Two[2]; void f(Two p) { p[0]++; }",
    ),
    "a return in an expression": ("y[i] = ({ if (a[i] > 4) return; 3; });", [MERGE]),
    "a const type": (f"C v = y[i]; {SUM} y[i] = v + s;", [SPLIT, CLAMP], "typedef const int C;"),
    "a length from a variable": (
        "int t[3] = {1, 2, i}; int u[sizeof(t) / sizeof(t[0])]; u[2] = t[2]; y[i] = u[2];", [VECTOR]
    ),
    "a prototype inside": ("int f(int); y[i] = f(i);", [MERGE], "", "int f(int x) { return x; }"),
}  # fmt: skip


def problem_of(device, body, before="", after=""):
    a, y = np.random.default_rng(0).integers(1, 9, (2, 4096), np.int32)
    space = tuner.define(
        source=f"{before}\n__kernel void k(__global int *a, __global int *y, int n)\n"
        f"{{ int i = get_global_id(0);\n{body}\n}}\n{after}\n",
        kernel="k",
        args=[tuner.InOut(a), tuner.InOut(y), np.int32(50)],
        global_size=50,
        local_size=8,
    )
    return Problem(space, space.size(), device, "kernel")


@pytest.mark.soak
@pytest.mark.parametrize("name", RIGHT)
def test_its_variants_are_right(device, queue, name):
    body, configs, *around = RIGHT[name]
    problem = problem_of(device, body, *around)
    expected = outputs_of(problem, problem.baseline, queue)
    for changes in configs:
        np.testing.assert_equal(outputs_of(problem, problem.completed(changes), queue), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_it_does_not_get_the_rewrite(device, name):
    body, configs, *around = REFUSED[name]
    params = problem_of(device, body, *around).space.params
    assert params
    for changes in configs:
        assert not changes.keys() <= params.keys()
