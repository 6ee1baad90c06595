"""A line keeps its values, whatever its types, its variant and its neighbours."""

from dataclasses import replace

import numpy as np
import pytest
from one_line import call
from operations import as_kind
from support import store

import tuner

COUNT = 16 * 5 + 3
BIG = 2**24 + 1


def each(*values, dtype):
    """The values over and over, so that each meets every lane and the last, single elements."""
    return np.resize(np.array(values, dtype), COUNT)


@pytest.fixture
def run(device, queue):
    """Runs a space on vectors. The last few elements take the path for single numbers."""

    def run(space, *inputs, vec=16, **options):
        def choose(problem):
            return problem.completed({**problem.default, "vec": vec})

        results = call(space, as_kind(device, "cpu"), queue, inputs, choose, **options)
        return results[0] if len(results) == 1 else results

    return run


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def test_a_zero_does_not_spoil_the_powers_beside_it(device):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(4000) < 0.05, 0, rng.random(4000))
    got = tuner.load(tuner.elementwise("out = pow(x, 2.2)"), device=device)(x)
    np.testing.assert_allclose(got, x**2.2, 1e-14)


def test_a_huge_angle_does_not_spoil_the_sines_beside_it(run):
    x = each(0.002, 1e30, -0.5, 0, 3, np.inf, 0.007, dtype="f4")
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(run(tuner.elementwise("out = sin(x)"), x), np.sin(x), 1e-6)


@pytest.mark.soak
def test_an_infinity_does_not_spoil_the_remainders_beside_it(run):
    x = each(7.5, np.inf, -2.25, 1e30, 0.5, -np.inf, 11, dtype="f8")
    with np.errstate(invalid="ignore"):
        same(run(tuner.elementwise("out = fmod(x, 2)"), x), np.fmod(x, 2))


I32 = each(3, -(2**31), 2**31 - 1, BIG, -500, dtype="i4")
U32 = each(92, 2**32 - 1, 0, 7, 2**31, 1, dtype="u4")
I64 = each(3_000_000_001, -5, 2**31, dtype="i8")
U64 = each(1, 2**64 - 1, 2**53 + 1, 0, dtype="u8")
U8 = each(0, 200, 255, 3, 101, dtype="u1")
F32 = each(0.25, 0.75, -3, 0.5, dtype="f4")
MASK = each(1, 0, 0, dtype="?")


@pytest.mark.parametrize(
    ("line", "preamble", "inputs", "expected"),
    [
        # Types come from the tree.
        ("out = sq(x)", "long int sq(long v) { return v * v; }", [I64], I64 * I64),
        (
            "out = sq(x)",
            "typedef signed long W; W sq(W v) { return v * v; }",
            [I32],
            I32.astype("i8") ** 2,
        ),
        ("out = x * 0x9E3779B97F4A7C15ULL", "", [U64], U64 * np.uint64(0x9E3779B97F4A7C15)),
        (
            "out = x * 0x9E3779B97F4A7C15ULL >> 60",
            "",
            [U64],
            U64 * np.uint64(0x9E3779B97F4A7C15) >> 60,
        ),
        (
            "long doubled = 0; for (int i = 0; i < 2; i++) doubled += x; out = doubled",
            "",
            [I64],
            2 * I64,
        ),
        ("out = x > LIMIT ? x : 0", "#define LIMIT 2.5f", [I32], np.where(I32 > 2.5, I32, 0)),
        # What NumPy keeps is kept.
        ("out = x + y", "", [I32, U32], I32 + U32),
        ("out = x < y", "", [I32, U32], (I32 < U32).astype("i8")),
        ("out = x < y", "", [I64, U64], (I64 < U64).astype("f8")),
        ("out = max(x, y)", "", [I32, U32], np.maximum(I32, U32)),
        ("out = m ? 255 : 0", "", [MASK], np.where(MASK, 255, 0).astype("i4")),
        ("out = m * 3", "", [MASK], (MASK * 3).astype("i4")),
        ("out = x > 0.5 ? id : -1", "", [F32, I32], np.where(F32 > 0.5, I32, -1)),
        ("out = x > 0.5 ? id : -1", "", [F32, U32], np.where(F32 > 0.5, U32.astype("i8"), -1)),
        ("out = x * 0.1", "", [I32], I32 * 0.1),
        ("out = x + y", "", [F32, I32], F32 + I32),
        ("out = (long)x * x", "", [I32], I32.astype("i8") ** 2),
        ("out = x * 300", "", [U8], U8.astype("i4") * 300),
        ("out = x > 100 ? -1 : 300", "", [U8], np.where(U8 > 100, -1, 300).astype("i4")),
        ("out = abs(x) - 5 < 0", "", [I32], (abs(I32.astype("i8")) < 5).astype("i4")),
        ("out = -2 * x", "", [U32], -2 * U32.astype("i8")),
        ("out = -2 * abs(x) * 0.5", "", [I32], -abs(I32.astype("f8"))),
        ("out = (int)x; out += 1", "", [F32], F32.astype("i4") + 1),
        ("out = 0; if (m) out++; out++", "", [MASK], MASK.astype("i4") + 1),
        # Otherwise an output is like its inputs.
        ("out = x + x", "", [U8], U8 + U8),
        ("out = x * x >> 3", "", [I32], I32 * I32 >> 3),
        ("out = x * 1664525 >> 8 & ~7", "", [U32], U32 * 1664525 >> 8 & 0xFFFFFFF8),
        ("out = x > 100 ? 255 : 0", "", [U8], (U8 > 100) * np.uint8(255)),
        ("int v = x + 99; if (v > 255) v = 255; out = v", "", [U8], np.minimum(U8, 156) + 99),
        (
            "out = clamp(2 * x - 9, 0, TOP)",
            "enum { TOP = 255 };",
            [U8],
            np.clip(2 * U8.astype(int) - 9, 0, 255).astype("u1"),
        ),
        ("out = x * 0.5f", "", [I32], I32.astype("f4") / 2),
        ("out = x == -1", "", [U32], (U32 == 2**32 - 1).astype("u4")),
        ("out = x << 24 >> 24 < 0", "", [U8], (U8 > 127).astype("u1")),
        ("float v = x << 16 >> 16; out = v", "", [I32], I32.astype("i2").astype("f4")),
        ("S s = {x, x, 1}; out = s.a[1]", "typedef struct { float a[2]; int b; } S;", [F32], F32),
        # A bool stays a bool.
        ("out = ~m", "", [MASK], ~MASK),
        ("out = ~(x > 0) & m", "", [F32, MASK], (~(F32 > 0) & MASK).astype("f4")),
        ("m |= flags & 0x100", "", [MASK.copy(), I32], MASK | (I32 & 0x100 != 0)),
        ("m = m + x; n = m + m", "", [MASK.copy(), F32], None),
        # What C leaves undefined is the same in every variant.
        (
            "out = x / y + x % y",
            "",
            [each(7, -(2**31), dtype="i4"), each(0, -1, 0, dtype="i4")],
            None,
        ),
        (
            "out = (int)x",
            "",
            [each(np.nan, 1e30, -np.inf, -2.5, dtype="f4")],
            each(0, 2**31 - 1, -(2**31), -2, dtype="i4"),
        ),
        ("float t; if (x > 0) t = x; out = t", "", [F32], np.maximum(F32, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_value_and_its_type(run, line, preamble, inputs, expected):
    space = tuner.elementwise(line, preamble=preamble)
    got = run(space, *(x.copy() for x in inputs))
    if expected is None:
        np.testing.assert_equal(got, run(space, *(x.copy() for x in inputs), vec=1))
    else:
        same(got, expected)


def test_a_division_by_zero_gives_zero(run):
    x, y = each(7, -(2**31), 9, dtype="i4"), each(0, -1, 2, dtype="i4")
    quotient, rest = run(tuner.elementwise("q = x / y; r = x % y"), x, y)
    same(quotient, each(0, -(2**31), 4, dtype="i4"))
    same(rest, each(0, 0, 1, dtype="i4"))


def test_a_python_float_has_the_precision_of_the_line(run):
    space, x = tuner.elementwise("out = m ? a * x : 0", scalars={"a": 0.1}), F32.astype("f8")
    same(run(space, MASK, x, a=0.3), np.where(MASK, 0.3 * x, 0))
    same(run(space, MASK, F32, a=0.3), np.where(MASK, 0.3 * F32, 0))


def test_a_python_int_is_never_cut_to_the_type_of_an_array(run):
    scale = tuner.elementwise("out = x * k", scalars={"k": 2})
    same(run(scale, U8, k=3), U8 * 3)
    for x, k in ((U8, 300), (U32, -1), (U64, -1)):
        with pytest.raises(tuner.RequestError, match=f"k is {k}, and must be from 0 to"):
            run(scale, x, k=k)
    same(run(tuner.elementwise("out = x * k", scalars={"k": 300}), U8), U8.astype("i4") * 300)
    same(run(tuner.reduce("x * k", scalars={"k": 2}), U32, k=-1), -U32.sum(dtype="i8"))
    darken = tuner.elementwise("out = clamp(x + k, 0, 255)", scalars={"k": 1})
    same(run(darken, U8, k=-100), np.maximum(U8, 100) - 100)


def test_a_scalar_that_is_zero_divides_no_lane(run):
    same(run(tuner.elementwise("out = k == 2 ? x / k : x", scalars={"k": 2}), I32, k=0), I32)


def test_a_value_that_no_type_holds_is_refused(run):
    with pytest.raises(tuner.RequestError, match=r"No type holds both.*types="):
        run(tuner.elementwise("out = m ? id : -1"), MASK, U64)
    got = run(tuner.elementwise("out = m ? id : -1", types={"out": "int64"}), MASK, U64)
    same(got, np.where(MASK, U64.astype("i8"), -1))


def test_a_device_without_doubles_refuses_to_round_integers(device, queue):
    small = replace(device, float64=False)
    with pytest.raises(tuner.RequestError, match=r"no float64.*types="):
        call(tuner.elementwise("out = x * 0.5"), small, queue, [I32], lambda p: p.default)
    space = tuner.elementwise("out = x * 0.5", types={"out": "float32"})
    same(*call(space, small, queue, [I32], lambda p: p.default), I32.astype("f4") / 2)


U16 = each(65535, 60000, 2, dtype="u2")


@pytest.mark.parametrize(
    ("line", "op", "options", "inputs", "expected"),
    [
        ("(long)x * x", "max", {}, [I32], np.int64(2**62)),
        ("x * y", "sum", {}, [U16, U16], (U16.astype("i8") ** 2).sum()),
        ("x * y", "max", {}, [U32, U32], np.uint64((2**32 - 1) ** 2)),
        ("x - y", "min", {}, [U32, U32[::-1].copy()], (U32.astype("i8") - U32[::-1]).min()),
        ("int d = x - y; d * d", "sum", {}, [U16, U16 * 0], (U16.astype("i8") ** 2).sum()),
        ("x", "sum", {"types": {"out": "int32"}}, [abs(F32)], np.int32(abs(F32).sum())),
        ("x", "max", {"types": {"out": "uint8"}}, [each(255, 256, dtype="i4")], np.uint8(0)),
        (
            "x",
            "sum",
            {"types": {"out": "float32"}},
            [each(BIG, -(2**24), dtype="i4")[1:]],
            np.float32(41),
        ),
        ("x > LIMIT", "sum", {"preamble": "#define LIMIT 0.3f"}, [F32], (F32 > 0.3).sum()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reduction_is_exact_and_converted_once(run, line, op, options, inputs, expected):
    same(run(tuner.reduce(line, op, **options), *inputs), expected)


@pytest.mark.soak
def test_sums_along_an_axis_are_converted_once(device):
    x, out = np.full((700, 9), 0.5, "f4"), np.zeros(9, "i4")
    total = tuner.load(tuner.reduce("x"), device=device)
    same(total(x, axis=0, out=out), np.full(9, 350, "i4"))


def test_an_array_that_one_path_reads_changes_in_place(device):
    out = np.full(COUNT, 8, "f4")
    space = tuner.elementwise("if (m) out = x; else out *= 0.5")
    assert tuner.load(space, device=device)(MASK, F32, out=out) is out
    same(out, np.where(MASK, F32, 4))


@pytest.mark.parametrize(
    ("line", "is_read"),
    [
        ("if (x > 0) out = x; out += 1", True),
        ("x > 0 && (out = x); out += 1", True),
        ("for (int i = 0; i < x; i++) out = i; out++", True),
        ("switch (x) { case 1: out = 1; default: out *= 2; }", True),
        ("add(x, &out)", True),
        ("maybe(x, &out); out *= 2", True),
        ("if (x > 0) out = x; else out = 1; out += 1", False),
        ("if (x > 0) out = x", False),
        ("do { out = x; } while (0); out += 1", False),
        ("switch (x) { case 1: out = 1; break; default: out = 2; } out *= 2", False),
        ("low = sincos(x, &out); out *= 2", False),
        ("set(x, &out); out *= 2", False),
    ],
)
def test_what_changes_in_place(line, is_read):
    preamble = """
        void add(float v, float *to) { *to += v; }
        void maybe(float v, float *to) { if (v < 0) return; to[0] = v; }
        void set(float v, float *to) { *to = v; }
    """
    assert ("out" in [x.name for x in tuner.elementwise(line, preamble=preamble).inputs]) == is_read


@pytest.mark.parametrize(
    ("line", "preamble", "name"),
    [
        ("out = x + get_global_id(0)", "", "get_global_id"),
        ("out = x / COUNT", "#define COUNT get_global_size(0)", "get_global_size"),
        ("out = f(x)", "int f(int v) { return v + get_local_id(0); }", "get_local_id"),
        ("out = x; barrier(CLK_LOCAL_MEM_FENCE)", "", "barrier"),
    ],
)
def test_what_depends_on_the_work_item_is_refused_by_name(line, preamble, name):
    with pytest.raises(tuner.RequestError, match=f"cannot call {name},"):
        tuner.elementwise(line, preamble=preamble)


@pytest.mark.parametrize(
    ("dtype", "cval", "expected"),
    [
        ("int32", 2**31 - 1, 2**31 - 1),
        ("uint32", 2**32 - 2, 2**32 - 2),
        ("int64", 2**62 + 1, 2**62 + 1),
        ("uint64", 2**64 - 2, 2**64 - 2),
        ("int64", np.inf, 2**63 - 1),
        ("int16", -np.inf, -(2**15)),
        ("bool", 256, True),
    ],
)
def test_the_border_value_is_exact(run, dtype, cval, expected):
    u = np.zeros(COUNT, dtype)
    by_default = run(tuner.stencil("out = u[-1]", cval=cval), u)
    in_a_call = run(tuner.stencil("out = u[-1]"), u, cval=cval)
    assert by_default[0] == in_a_call[0] == expected and by_default.dtype == dtype


def test_each_array_gets_the_border_value_in_its_own_type(run):
    space = tuner.stencil("out = m[1] ? 7 : u[1]", cval=0.1)
    assert run(space, np.zeros(COUNT, "u1"), np.zeros(COUNT))[-1] == 0.1


@pytest.mark.parametrize("options", ["-DSHIFT=4", ["-D", "SHIFT=2+2", "-Dwidth=1"]])
def test_a_macro_from_the_options_is_no_array(device, options):
    space = tuner.elementwise("out = x >> (SHIFT)", options=options)
    same(tuner.load(space, device=device)(U8), U8 >> 4)


def test_the_devices_own_macros_decide_an_if(device, queue):
    preamble = "#ifdef cl_khr_fp64\n#define STEP 2\n#else\n#define STEP 1\n#endif"
    space = tuner.elementwise("out = x + STEP", preamble=preamble)
    for float64, step in ((False, 1), (True, 2)):
        own = replace(device, float64=float64)
        same(*call(space, own, queue, [F32], lambda problem: problem.default), F32 + step)


@pytest.mark.parametrize(("branch", "word"), [("x * 0.5f", "types"), ("y", "arrays")])
def test_an_if_may_not_change_the_arrays_or_their_types(device, queue, branch, word):
    space = tuner.elementwise(f"#ifndef cl_khr_fp64\nout = {branch};\n#else\nout = x;\n#endif")
    with pytest.raises(tuner.RequestError, match=f"other {word}"):
        call(space, replace(device, float64=False), queue, [U8], lambda problem: problem.default)


def test_a_preamble_can_do_without_doubles(device, queue):
    preamble = "#ifdef cl_khr_fp64\ntypedef double T;\n#else\ntypedef float T;\n#endif"
    space = tuner.elementwise("T v = x; out = v / 2", preamble=preamble, types={"out": "x"})
    own = replace(device, float64=False)
    same(*call(space, own, queue, [F32], lambda problem: problem.default), F32 / 2)


@pytest.mark.parametrize(
    ("line", "x", "expected"),
    [
        (
            "float v = x; while (v < 1) v *= 2; out = v",
            each(0.375, 3, 1e-3, dtype="f4"),
            each(1.5, 3, 1.024, dtype="f4"),
        ),
        (
            "int v = x; while (v > -9) v *= 2; out = v",
            each(-1, -5, dtype="i1"),
            each(-16, -10, dtype="i4"),
        ),
    ],
    ids=["positive", "negative"],
)
def test_a_loop_that_ends_only_on_the_callers_data(device, line, x, expected):
    same(tuner.load(tuner.elementwise(line), device=device)(x), expected)


def test_a_search_of_such_a_loop_has_positive_data(device):
    space = tuner.elementwise("float v = x; while (v < 1) v *= 2; out = v")
    result = tuner.search(space, device=device, size=5000, objective="kernel", trials=2, timeout=20)
    assert result.best.right


@pytest.mark.parametrize(
    ("make", "line", "built_in"),
    [(tuner.elementwise, "out = x > 9", "add"), (tuner.reduce, "x > 9", "reduction")],
)
def test_bytes_that_fill_half_of_the_largest_buffer(device, db, make, line, built_in):
    """As many floats would not fit the device, and the built-in space must still serve."""
    store(db, built_in, device, None, ({"vec": 4}, 1.0))
    size = {"height": device.max_buffer // 2**16, "width": 2**15}
    assert tuner.best(make(line), device=device, size=size, dtype="u1").match == "built_in"
