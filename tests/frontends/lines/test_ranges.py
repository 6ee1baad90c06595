"""Random lines of integers: their values, and the ranges on which the type of an output rests."""

import numpy as np
import pytest
from one_line import call
from operations import as_kind
from support import soak_except

import tuner
from tuner.measure.data import special_values

TYPES = ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "bool"]
SIGNS = ["+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>", "<", ">=", "=="]
LEAVES = [*"xyzxyzvk", "0", "1", "3", "255", "(-1)", "(-200)", "70000", "7u", "0x80000000", "5L"]
CASTS = ["uchar", "char", "short", "int", "uint", "long", "bool"]


def expression(rng, depth):
    if not depth:
        return str(rng.choice(LEAVES))
    a, b, c = (expression(rng, rng.integers(depth)) for _ in range(3))
    forms = [f"({a} {rng.choice(SIGNS)} {b})"] * 6
    forms += [f"({a} {rng.choice(SIGNS[-3:])} {b} ? {a} : {c})", f"({rng.choice(CASTS)}){a}"]
    forms += [f"(-{a})", f"(~{a})", f"abs({a})", f"min({a}, {b})", f"clamp({a}, 0, 99)"]
    return str(rng.choice([*forms, f"limited({a})"]))


def values(rng, dtype):
    if dtype == "bool":
        return rng.random(1003) < 0.5
    edges = rng.choice(special_values(np.dtype(dtype)), 1003)
    return np.where(rng.random(1003) < 0.6, edges, rng.integers(-40, 300, 1003).astype(dtype))


@pytest.mark.parametrize("seed", soak_except(range(12), 0))
def test_random_integer_lines(device, queue, seed):
    rng, names = np.random.default_rng(seed), [f"r{number}" for number in range(9)]
    statements = [
        f"{rng.choice(CASTS)} v = x + y * z - k;",
        f"if (v {rng.choice(SIGNS[-3:])} {rng.choice(LEAVES)}) v = {expression(rng, 1)};",
        *(f"{name} = {expression(rng, 3)};" for name in names),
    ]
    space = tuner.elementwise(
        "\n".join(statements),
        scalars={"k": -3},
        types=dict.fromkeys(names, "int64"),
        preamble="int limited(int n) { if (n > 9) n = 9; return n < -9 ? -9 : n; }",
    )
    inputs = [values(rng, dtype) for dtype in rng.choice(TYPES, 3)]
    sizes = []

    def with_lanes(vec):
        def choose(problem):
            sizes.append(problem.size)
            return problem.completed({"vec": vec, "group": 64})

        return call(space, as_kind(device, "cpu"), queue, inputs, choose)

    plain, on_vectors = with_lanes(1), with_lanes(8)
    assigned = dict(space._arrays.typed(sizes[0].context).lowering.assigned)
    for name, text, one, other in zip(names, statements[2:], plain, on_vectors, strict=True):
        known = assigned[name]
        np.testing.assert_array_equal(one, other, text)
        got = one.view("uint64") if known.dtype == np.uint64 else one
        assert known.is_float or known.low <= got.min() <= got.max() <= known.high, text


def small_expression(rng, depth):
    """It is also Python. With no subtraction, NumPy would not wrap an unsigned number either."""
    if not depth:
        return str(rng.choice([*"xyzxyzk", "2", "(-1)", "(-3)"]))
    a, b = (small_expression(rng, rng.integers(depth)) for _ in range(2))
    forms = [f"({a} {sign} {b})" for sign in "++**<"]
    return str(rng.choice([*forms, f"abs({a})", f"min({a}, {b})", f"max({a}, {b})"]))


@pytest.mark.parametrize("seed", soak_except(range(12), 0))
def test_small_integers_are_exact_in_every_mix_of_signs(device, queue, seed):
    rng = np.random.default_rng(seed)
    texts = ["(x + y + z + k)", *(small_expression(rng, 3) for _ in range(8))]
    space = tuner.elementwise(
        "\n".join(f"r{number} = {text} * 0.5;" for number, text in enumerate(texts)),
        scalars={"k": np.int32(-2) if seed % 2 else -2},
    )
    dtypes = rng.permutation(["uint32", *rng.choice(["uint32", "int32", "uint8", "int8"], 2)])
    inputs = [rng.integers(0 if "u" in x else -4, 4, 99).astype(x) for x in dtypes]
    got = call(space, device, queue, inputs, lambda problem: problem.default)
    exact = dict(zip("xyz", (each.astype(object) for each in inputs), strict=True))
    for own, text in zip(got, texts, strict=True):
        rows = ({name: exact[name][at] for name in exact} for at in range(99))
        assert own.tolist() == [eval(text, {"k": -2, **row}) / 2 for row in rows], (text, dtypes)
