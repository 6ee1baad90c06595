"""The reader on whole kernels: what it prints runs as the original, with the compiler's types."""

import numpy as np
import pytest
from pycparser import c_ast

import tuner
from tuner.clc import preprocessing
from tuner.clc.editing import rewritten
from tuner.clc.inference import TreeTypes
from tuner.clc.printing import printed
from tuner.clc.reading import attribute, read
from tuner.clc.tree import find
from tuner.clc.types import Number, Pointer
from tuner.measure.driver_queries import compiler_macros
from tuner.opencl.program import build, run_once
from tuner.space.source import Source

KERNEL = r"""
#pragma OPENCL EXTENSION cl_khr_byte_addressable_store : enable
#define JOIN(a, b) a ## b
#define VECTOR(n) JOIN(float, n)
#define HALF_OF(f) (0.5f * f)
#define MINUS_ONE -1
#define STEPS 3
#ifndef M_PI_F
#define M_PI_F 3
#endif
#define DECLARE(name) __kernel __attribute__((reqd_work_group_size(1, 1, 1))) \
    void name(__global float *restrict out)

typedef unsigned int uint;
typedef VECTOR(4) colour;
typedef __global float *floats;
typedef struct __attribute__((packed)) { char tag; int count; } Packed;
typedef struct { char tag; int count; } __attribute__((packed, aligned(2))) Padded;
typedef struct node Node;
struct node { float2 at; Node *next; union { int whole; float real; }; } ;
enum { FIRST = 2, SECOND, THIRD = SECOND << 2 };
__constant float table[2][2] = {{1, 2}, {3, 4.5e0f}};

static inline __attribute__((always_inline)) float pick(const Node *node, int second)
{
    return second ? node->next->at.y : (*node).at.s0;  /* a ) in a comment */
}

DECLARE(whole)
{
    floats to = out;
    Node last = {.at = (float2)(5, 6)}, first = {(float2)(7), &last};
    colour c = (colour)(first.at, 1, 2).wzyx;
    int bits = 6, i = 0;
    bits ^= 3;
    *to++ = c.x + 10 * c.hi.y + (float4)(1, 2, 3, 4).z + ((float4)((c + c).x)).w;
    *to++ = HALF_OF(bits) -MINUS_ONE - -table[1][1] + M_PI_F;
    *to++ = sizeof(Packed) + 10 * sizeof(Padded) + 100 * vec_step(c) + THIRD + '\n';
    #pragma unroll STEPS
    for (int k = 0, step = 1; k < STEPS; k += step)
        i += k == 1 ? 10 : k ? 100 : 1000;
    do { if (++i & 1) continue; else break; } while (i < 2000);
    switch (i % 3) { case 0: i++; case 1 ... 2: i *= 2; break; default: goto end; }
end:
    *to++ = i + pick(&first, 1) / (1 - (2 - 4));
#if __OPENCL_VERSION__ >= CL_VERSION_1_1 && defined(__ENDIAN_LITTLE__) && FLT_DIG == 6 && ON
    *to++ = (bits, 1);
#else
    this is not C
#endif
}
"""


def test_the_printed_source_computes_the_same(queue):
    tree = read(KERNEL, ["-DON"])
    text = printed(tree)
    results = [
        run_once(queue, build(queue.context, *each)["whole"], [np.zeros(5, "f4")], 1)
        for each in ((KERNEL, ["-DON"]), (text,))
    ]
    assert results[0].all() and results[0].tolist() == results[1].tolist()
    assert "#pragma unroll 3" in text and printed(read(text)) == text
    assert [*map(printed, attribute(tree.ext[-1].decl, "reqd_work_group_size"))] == ["1"] * 3


def test_types_follow_typedefs_and_macros():
    tree = read(KERNEL, ["-DON"])
    types = TreeTypes(tree)
    named = {node.name: types.of(node) for node in find(tree, c_ast.Decl)}
    assert named["to"] == Pointer(Number(np.dtype("f4")), frozenset({"global"}))
    assert str(named["c"]) == "float4" and named["table"].to.length == 2
    assert named["first"].name == "Node" and named["first"].fields["next"].to is named["first"]
    assert [*map(types.value, find(tree, c_ast.Enumerator))] == [2, 3, 12]


EXPRESSIONS = """
    b + b; u + i; l + u; ul + i; s << l; -b; ~s; !f; f * l; 1 ? b : s; 1 ? u : l; 0x80000000;
    2147483648; 1u; 1L; 077; 'a'; 0x1p3f; sizeof b; UINT_MAX; UCHAR_MAX; M_PI_F; p[1]; *p; p - p;
    v.xy; v.s012; v.odd; v * 2; v < v; !w; w + w; v.lo.x; (int2)(1, 2).y; abs(i); abs_diff(w, w);
    isnan(f); isnan(v); ilogb(v); min(b, b); fmax(v, 1.f); step(f, v); dot(v, v); length(v); any(w);
    convert_uchar4_sat(v); as_uint(f); vload8(0, p); upsample(b, b); select(v, v, v < v);
    shuffle(v, (uint2)(0)); get_global_id(0); get_work_dim(); b++; b = f; (f, b); sincos(v, &v);
"""


def test_types_are_the_compilers(queue):
    """An overload that does not exist would be a compile error."""
    variables = "uchar b, short s, int i, uint u, long l, ulong ul, float f, float4 v, char8 w"
    tree = read(f"void own({variables}, __global ushort *p) {{ {EXPRESSIONS} }}")
    types, body = TreeTypes(tree), tree.ext[0].body.block_items
    checks = "".join(
        f"char is_{types.of(x)}_{n}[__builtin_types_compatible_p(__typeof__({printed(x)}), "
        f"{types.of(x)}) ? 1 : -1];\n"
        for n, x in enumerate(body)
    )
    source = f"kernel void own({variables}, __global ushort *p) {{\n{checks}}}"
    assert len(body) == EXPRESSIONS.count(";")
    assert [*build(queue.context, source)] == ["own"]


def test_an_if_takes_the_branch_that_the_compiler_takes(device, queue):
    tests = ["__OPENCL_C_VERSION__ > 120", "__OPENCL_VERSION__ >= 200", "defined(__clang__)"]
    tests += ["defined __IMAGE_SUPPORT__", "cl_khr_fp16", "defined(cl_khr_fp64)", "defined(__none)"]
    body = "".join(f"#if {test}\nx[{n}] = 1;\n#endif\n" for n, test in enumerate(tests))
    source = f"kernel void k(global int *x) {{\n{body}x[7] = __OPENCL_VERSION__; }}"
    text = printed(read(source, (), compiler_macros(device, source)))
    theirs, ours = (
        run_once(queue, build(queue.context, each)["k"], [np.zeros(8, "i4")], 1)
        for each in (source, text)
    )
    assert "#" not in text and ours.tolist() == theirs.tolist()


def test_a_rewrite_leaves_the_tree_as_it_is():
    tree = read("struct { int a[2]; } one, other; int f(int x) { return x + 2; }")
    before = printed(tree)

    def three(node):
        return c_ast.Constant("int", "3") if isinstance(node, c_ast.Constant) else node

    assert printed(rewritten(tree, three)) == before.replace("2", "3") and printed(tree) == before


BOMB = "#define A0 x\n" + "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(40)) + "A40"


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("/* two\nlines */\n#define A \\\n 1\nint a = A A;", 5, "Syntax error before '1'"),
        ("void f() {\n  int a = ;\n}", 2, "Syntax error"),
        ("void f() {\n  g(1;\n}", 2, "A ( is never closed"),
        ("void f() {\n}\n}", 3, "A } closes nothing"),
        ("\nint \N{MICRO SIGN};", 2, "which is not OpenCL C"),
        ("\n#if 1\nint a;", 2, "Unterminated #if"),
        ("\n#ifdef\n#endif", 2, "not complete"),
        ("\n#if 1 +\n#endif", 2, "Could not evaluate"),
        ("\n#if\n#endif", 2, "Empty expression"),
        ("\n#defne A", 2, "#defne is no directive"),
        ("#if 0\n#error no\n#else\n#error Define N\n#endif", 4, "stops with #error"),
        ("\n#include <stdio.h>", 2, "'stdio.h' not found"),
        ("#define F(a, b) a\nint c = F(1);", 2, "requires 2 arguments"),
        (BOMB, 42, "too much code"),
        ("int a = 1" + " + 1" * 2000 + ";", 1, "operations deep"),
        ("int a = " + "(" * 5000 + "1" + ")" * 5000 + ";", 1, "nested too deeply"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_error_points_to_the_users_line(tmp_path, monkeypatch, source, line, message):
    # The real limit takes seconds to reach.
    monkeypatch.setattr(preprocessing, "_MOST_TOKENS", 2000)
    (tmp_path / "own.h").write_text(source, "utf-8-sig", newline="\r\n")
    text = Source('int before;\n#include "own.h"\n', [tmp_path], ()).render({}, {})
    with pytest.raises(tuner.RequestError) as caught:
        read(text)
    assert str(caught.value).startswith(f"own.h, line {line}: ") and message in str(caught.value)
