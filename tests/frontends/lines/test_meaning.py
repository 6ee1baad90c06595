"""A line means the same in every variant: what OpenCL C gives it on plain numbers."""

import numpy as np
import pytest
from one_line import CHECKS, call, check_random_lines
from operations import as_kind
from support import soak_except

import tuner

SIGNS = ["+", "-", "*", "<", ">=", "==", "!=", "&&", "||"]
CASTS = ["uchar", "char", "short", "ushort", "int", "long", "float", "bool"]
DTYPES = ["uint8", "int8", "int16", "uint16", "int32", "float32", "bool", "int64"]


def expression(rng, depth):
    """It has small values that floats hold exactly, so no variant can round in another way."""
    if not depth:
        return str(rng.choice([*"wxyzxyk", "3", "0.5", "200", "(-2)"]))
    a, b, c = (expression(rng, depth - 1) for _ in range(3))
    cast = rng.choice(CASTS)
    forms = [f"({a} {rng.choice(SIGNS)} {b})"] * 4
    forms += [
        f"((int){a} ? {b} : {c})",
        f"({a} > {b} ? {c} : 7)",
        f"({cast}){a}",
        f"!{a}",
        f"(-({a}))",
        f"((int){a} {rng.choice(['>> 2', '/ 3', '% 5', '& 12', '^ w > 0'])})",
        f"~({cast if cast != 'float' else 'int'}){a}",
        f"fmax((float){a}, {b} > 1)",
        f"abs((short){a})",
        f"convert_uchar_sat({a} + 0)",
        f"half_of({a})",
    ]
    return str(rng.choice(forms))


def run(space, device, queue, inputs, vec, **options):
    def choose(problem):
        return problem.completed({"vec": vec, "group": 64})

    return call(space, device, queue, inputs, choose, **options)


def is_translated(space, inputs, device):
    dtypes = {f"{b.name}_dtype": x.dtype.name for b, x in zip(space.inputs, inputs, strict=True)}
    size = space.size(
        {n: x for n, x in dtypes.items() if n in space.optional_dims}, inputs[0].dtype
    )
    source = space.render({**space.defaults, "vec": 4}, {**size.context, "device": device})
    return "#define CONVERT" in source


@pytest.mark.parametrize("seed", soak_except(range(4), 0))
def test_random_statements_on_vectors_equal_those_on_numbers(device, queue, seed):
    rng, cpu = np.random.default_rng(seed), as_kind(device, "cpu")
    results = [f"r{number}" for number in range(8)]
    statements = [
        "float sum = w + x + y + z + k;",
        *(f"{name} = {expression(rng, 2)};" for name in results),
        f"if ({expression(rng, 1)}) r0 += {expression(rng, 1)};",
        "else if (x < y) { r1 = sum; } else r2 *= 2;",
    ]
    space = tuner.elementwise(
        "\n".join(statements),
        scalars={"k": np.int8(-3)},
        types=dict(zip(results, DTYPES, strict=True)),
        preamble="inline short half_of(const float v) { float h = v * 0.5; return h; }",
    )
    inputs = [
        (rng.integers(-80, 80, 1000) / 4).astype(int if x != "float32" else x).astype(x)
        for x in rng.choice(DTYPES[:-1], 4)
    ]
    # Products of large values would overflow, which C leaves undefined.
    inputs = [x % 251 if x.dtype == np.uint16 else x for x in inputs]
    assert is_translated(space, inputs, cpu)
    plain = run(space, cpu, queue, inputs, 1)
    for kind, vec in (("cpu", [16, 4, 8, 2][seed % 4]), ("dgpu", 4)):
        got = run(space, as_kind(device, kind), queue, inputs, vec)
        for number, (own, expected) in enumerate(zip(got, plain, strict=True)):
            np.testing.assert_array_equal(own, expected, statements[number + 1], strict=True)


X = np.arange(256, dtype=np.uint8)
F = np.linspace(-2, 2, 256, dtype=np.float32)
LOOP = "float power = 1; for (int i = 0; i < 3; i++) power *= x; out = power;"


@pytest.mark.parametrize(
    ("line", "inputs", "expected"),
    [
        ("out = (x > 0) + (x > 1)", [F], (F > 0) + (F > 1).astype("f4")),
        ("out = (x + y) / 2", [X, X[::-1].copy()], np.full(256, 127, "u1")),
        ("out = x / 256.0", [X], X / np.float32(256)),
        ("out = (uchar)(x * 200)", [F], (F * 200).astype("i4").astype("u1").astype("f4")),
        ("out = x > 0.1", [np.full(256, 0.1, "f4")], np.zeros(256, "f4")),
        ("out = doubled > 0.1", [np.full(256, 0.1, "f4")], np.zeros(256, "f4")),
        pytest.param("out = x" + " + x" * 300, [X], X * np.uint8(301 % 256), id="deep"),
        ("out = x * 0.1", [F.astype(float)], F.astype(float) * 0.1),
        ("out = mask ? x : 0", [F > 1, X], X * (F > 1)),
        (
            "out = y ? x / y : 9",
            [X % 3, X],
            np.where(X % 3, X // np.maximum(X % 3, 1), 9).astype("u1"),
        ),
        (LOOP, [F], F * F * F),
    ],
)
def test_the_value_and_type_of_a_result(device, queue, line, inputs, expected):
    space, cpu = tuner.elementwise(line), as_kind(device, "cpu")
    assert is_translated(space, inputs, cpu)
    np.testing.assert_array_equal(*run(space, cpu, queue, inputs, 16), expected, strict=True)


@pytest.mark.parametrize(
    "preamble",
    [
        "float f(float sign, float v) { return v; } float g(float v) { return v < 0 ? 200 : v; }",
        "unsigned char g(float v) { return v < 0 ? 200 : v; }",
    ],
)
def test_a_helper_is_not_misread(device, queue, preamble):
    space, whole = tuner.elementwise("out = g(sign(x))", preamble=preamble), np.sign(F)
    (got,) = run(space, as_kind(device, "cpu"), queue, [F], 4)
    np.testing.assert_array_equal(got, np.where(whole < 0, 200, whole))


def test_a_preamble_may_use_any_name(device, queue):
    preamble = """
        #define step 2
        typedef struct { float low, high; } real;
        enum { FIRST = 1, SECOND };
        __constant float table[] = {0.5, 4};
        float term(real range, float v) { return clamp(v, range.low, range.high); }
    """
    line = "real range = {-1, 1}; term(range, x) * step + table[x > 0] + SECOND  // y is no input"
    (got,) = call(
        tuner.reduce(line, "max", preamble=preamble), device, queue, [F], lambda p: p.default
    )
    assert got == 8


@pytest.mark.parametrize("seed", soak_except([0, 1], 0))
@pytest.mark.parametrize("name", CHECKS)
def test_random_configs_shapes_and_types(device, queue, name, seed):
    check_random_lines(name, device, queue, seed, 4, 132)


def test_a_helper_may_be_named_like_the_end_of_a_literal(device):
    space = tuner.elementwise("out = f(x) + 1.f", preamble="float f(float v) { return v * 2.f; }")
    assert is_translated(space, [F], device)
    np.testing.assert_allclose(tuner.load(space, device=device)(F), 2 * F + 1, atol=1e-6)
