"""Expressions: from strings and from callables, evaluated in Python and printed as C."""

import math
import subprocess
from functools import partial

import numpy as np
import pytest
from headers import CC
from support import DOUBLE, ROOT, doubling, statuses, tune

import tuner
from tuner.codegen.c_expressions import function_body
from tuner.expr.expression import Expression, Scope
from tuner.expr.stand_ins import trace
from tuner.expr.symbols import Typed, Variable
from tuner.expr.tracing import FAILED, UntraceableError, merged
from tuner.space.problem import Problem

SCOPE = Scope(["a", "b", "MODE", "min", "dtype", "device"], {"k": 7})
VALUES = {"a": 17, "b": 5, "MODE": "fast", "min": 3, "dtype": np.dtype("f4")}
HALF = 2


def evaluate(given, **values):
    return SCOPE.expression("it", given)({**VALUES, **values})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a // b * k % 4 - 1", 0),
        ("ceil_div(a, b), math.ceil(a / b), 2 ** b, 1 << b", (4, 4, 32, 32)),
        ("min(a, min) + max(a, b)", 20),
        ("1 < b <= 5 and not a in (1, 2)", True),
        ("a if MODE == 'fast' else b", 17),
        ("dtype.itemsize * (dtype == 'float32')", 4),
        ("  a +\r\n\tb  # a sum\n", 22),
        (["a // 2", 3, "b"], (8, 3, 5)),
        ("np.float32(1 / b)", np.float32(0.2)),
        (lambda a, k: a * k, 119),
    ],
)
def test_values(text, expected):
    value = evaluate(text)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("aa + 1", "unknown name 'aa'. Did you mean 'a'"),
        ("a && b", "with `and`, `or`"),
        ("a = 1", "cannot be read"),
        ("", "cannot be read"),
        ("a) + (b", "cannot be read"),
        ("device.cores", "Known names: kind"),
        ("dtype.__class__", "asks for `dtype.__class__`"),
        ("a.__class__", "not allowed in a string"),
        ("open('made', 'w')", "not allowed in a string"),
        ("__import__('os')", "not allowed in a string"),
        ("[x for x in (1, 2)]", "not allowed in a string"),
        ("(lambda: 1)()", "not allowed in a string"),
        ("(c := 1)", "not allowed in a string"),
        ("f'{a}'", "not allowed in a string"),
        ("min(a, b, key=abs)", "not allowed in a string"),
        ("9 ** 9 ** 9", "too large"),
        ("1 << 10 ** 12", "too large"),
        ("MODE * 10 ** 12", "raised TypeError"),
        ("a // (b - 5)", "ZeroDivisionError.*a=17, b=5"),
        ("-" * 1900 + "a", "nested too deeply|cannot be read"),
        ("a + " * 999 + "a", "over 2,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_string_is_refused_with_its_cause(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tuner.RequestError, match=message):
        evaluate(text)
    assert not (tmp_path / "made").exists()


def traced(expression, values, names):
    """The numbers in its result, with those names as C variables. None if C cannot compute it."""

    def numbers(result):
        return result if isinstance(result, tuple) else (result,)

    symbols = {x: Variable(x, f"v->size[{at}]", (1, 2**30)) for at, x in enumerate(names)}
    try:
        return merged(trace(expression, {**values, **symbols}, values, numbers))
    except UntraceableError:
        return None


def in_c(numbers):
    def write(printed):
        casts = (f"({x.dtype}_t)" if isinstance(x, Typed) else "" for x in numbers)
        texts = (printed(getattr(x, "value", x)) for x in numbers)
        pairs = zip(casts, texts, strict=True)
        return "\n".join(f'printf("%.17g\\n", (double){a}({b}));' for a, b in pairs)

    return function_body(write)


def check_in_c(folder, cases):
    """Each case is an expression, the values that it is traced with, and other dimensions."""
    functions, calls, expected = [], [], []
    for number, (expression, values, sizes) in enumerate(cases):
        numbers = traced(expression, values, sizes[0])
        assert numbers is not None, expression
        for dims in sizes:
            try:
                result = expression({**values, **dims})
            except tuner.RequestError:
                continue
            expected += map(float, result if isinstance(result, tuple) else [result])
            calls.append(f"CALL(f{number}, {', '.join(map(str, dims.values()))})")
        if numbers is not FAILED:
            functions.append(f"static void f{number}(cltune_values *v) {{\n{in_c(numbers)}}}")
    lines = [
        *(f"#include <{name}.h>" for name in ("limits", "math", "stdint", "stdio", "stdlib")),
        "typedef float float32_t;",
        (ROOT / "templates" / "host" / "arithmetic.h").read_text(),
        "#define CALL(f, ...) { long long s[] = {__VA_ARGS__}; cltune_values v = {s}; f(&v); }",
        *(*functions, "int main(void) {", *calls, "return 0; }"),
    ]
    (folder / "main.c").write_text("\n".join(lines))
    flags = ["-std=c99", "-Wparentheses", "-Werror", "-fsanitize=undefined"]
    subprocess.run([*CC, *flags, "main.c", "-o", "main", "-lm"], cwd=folder, check=True)
    printed = subprocess.check_output([folder / "main"], text=True, stderr=subprocess.STDOUT)
    assert len(expected) >= len(cases) > 0
    assert [*map(float, printed.split())] == expected


def random_text(rng, depth):
    if not depth:
        return str(rng.choice(["a", "b", "a", "b", "k", "3", "-4", "1000"]))
    forms = [
        *(f"({{}} {operator} {{}})" for operator in ("+", "-", "*", "//", "%", "<", "==", "&")),
        *("min({}, {})", "max({}, {})", "ceil_div({}, {})", "gcd({}, {})", "({} and {})"),
        *("({} if {} else {})", "(-{})", "abs({})", "(not {})", "({} >> 1)", "({} << 2)"),
        *("ceil({} / 8)", "floor({} / 3)", "int({} * 0.3)", "(-(-{} // {}))"),
    ]
    parts = (random_text(rng, int(rng.integers(depth))) for _ in range(3))
    return str(rng.choice(forms)).format(*parts)


def test_random_strings_mean_the_same_in_c(tmp_path):
    rng, cases = np.random.default_rng(0), []
    for _ in range(300):
        expression = SCOPE.expression("it", random_text(rng, 3))
        sizes = [dict(zip("ab", rng.integers(1, 60, 2).tolist(), strict=True)) for _ in range(4)]
        cases.append((expression, VALUES, sizes))
    check_in_c(tmp_path, cases)


def rounded_up(length, step=HALF):
    return int(math.ceil(length / step) * step / 1)


def vector_of(length):
    return 1 if length % 4 else 4


def test_callables_mean_the_same_in_c(tmp_path):
    scale = 3
    functions = [
        lambda a, b: (rounded_up(a) // HALF, scale * b**2),
        lambda a, b: np.int64(a * b),
        lambda a: np.float32(1 / a),
        lambda a, b, MODE: a if MODE == "slow" or a > b else math.gcd(a, b),
        lambda a, dtype: a * (2 if dtype == np.float32 else 1),
        lambda a, k: math.sqrt(a) + k,
        lambda a, b: (a > b) * 2_000_000_000 * 4,
        lambda **values: values["a"] - values["b"],
        partial(lambda step, a: -(-a // step), 4),
        "a ** 2, 1 << b, a / b",
        lambda a, b: (a.bit_length(), (a * b).bit_count(), *divmod(a, b)),
        lambda a, b: min([(1, 2), (3, 4), (5, 1)], key=lambda x: abs(a % 7 - x[0]) + b * x[1]),
        lambda a, b: {4: a, 1: b}[vector_of(a)],
    ]
    values, sizes = {**VALUES, "device": None}, [{"a": 2**30, "b": 6}, {"a": 3, "b": 9}]
    check_in_c(tmp_path, [(SCOPE.expression("it", each), values, sizes) for each in functions])
    assert "(cltune_ceil_div(a, 5))" in in_c(
        traced(SCOPE.expression("it", "ceil_div(a, b)"), VALUES, "a")
    )


def counts_down(a):
    while a > 0:
        a -= 1
    return a


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a: len(range(a)), 17),
        (lambda a: {17: 1}.get(a, 2), 1),
        (lambda a: len(str(a)), 2),
        (lambda a: 1 if isinstance(a, np.integer | int) else 2, 1),
        (lambda a, dtype: a if dtype.type is np.float32 else 0, 17),
        (lambda a: np.int32(a) + 1, 18),
        (lambda a: a / 2 // 1, 8),
        (lambda a: (1, 2) if a > 9 else 1, (1, 2)),
        (counts_down, 0),
    ],
)
def test_a_callable_that_cannot_be_traced_still_evaluates(function, expected):
    assert traced(SCOPE.expression("it", function), VALUES, "a") is None
    assert evaluate(function) == expected


@pytest.mark.parametrize("space", tuner.spaces(), ids=lambda space: space.name)
@pytest.mark.soak
def test_the_built_in_geometry_means_the_same_in_c(space, device, tmp_path):
    rng, cases = np.random.default_rng(0), []
    expressions = [*space.constraints, *space.size_limits, *space.shapes.values()]
    expressions += [space.split.halo] if space.split else []
    for launch in space.launches:
        expressions += [launch.when, launch.global_size, launch.local_size, *launch.local_bytes]
        expressions += [each for each in launch.args if isinstance(each, Expression)]
    of_the_size = [each for each in expressions if set(each.needs) & set(space.dims)]
    for dtype in space.dtypes:
        problem = Problem(space, space.size(dtype=dtype), device, "kernel")
        for row in problem.domain.draw(rng, 6):
            values = {**problem.domain.config(row), **problem.context}
            sizes = [{n: int(rng.integers(1, top)) for n in space.dims} for top in (4, 99, 9999)]
            cases += [(expression, values, sizes) for expression in of_the_size]
    # An argument may choose a buffer by its name, which is no arithmetic.
    check_in_c(tmp_path, [case for case in cases if not isinstance(case[0](case[1]), str)])


def test_a_kernel_is_tuned_with_strings_alone():
    arguments = doubling(1001)
    result = tune(
        1001,
        source=DOUBLE.replace("int n)", "int n, __local float *unused)"),
        args=[*arguments["args"][:2], "int32(n - SHORT)", tuner.Local("4 * WG")],
        params={"WG": [16, 64, 256], "SHORT": [0, 1]},
        constants={"n": np.int64(1001)},
        constraints=["WG * (1 + SHORT) <= 64"],
        global_size="n",
        local_size=["WG"],
        flops="n",
    )
    assert {tuple(trial.config.values()) for trial in result.trials} == {(16, 0), (64, 0), (16, 1)}
    assert (statuses(result, "SHORT")[1], result.flops) == ("wrong", 1001)


def test_shapes_are_strings(device):
    space = tuner.Space(
        "pairs",
        source="""kernel void add(global float *y, global const float *x, int count)
        { int i = get_global_id(0); if (i < count) y[i] = x[2 * i] + x[2 * i + 1]; }""",
        params={"WG": [8]},
        dims={"rows": 4, "in": 8},
        size_limits={"rows must be few": "rows < 100"},
        buffers=[tuner.Buffer("x", "in", ["rows", "in"]), tuner.Buffer("y", "out", "rows, 8 // 2")],
        launches=[tuner.Launch("add", args=["y", "x", "int32(4 * rows)"], global_size="4 * rows")],
        reference=lambda x: x[:, ::2] + x[:, 1::2],
        any_size=True,
        split=tuner.Split("rows", halo="0"),
    )
    x = np.random.default_rng(0).random((5, 8), np.float32)
    assert np.array_equal(tuner.load(space, device=device)(x), x[:, ::2] + x[:, 1::2])
    with pytest.raises(tuner.RequestError, match="rows must be few"):
        space.size(100)


@pytest.mark.parametrize(
    "condition",
    [
        "WG > 16, WG < 0",
        "[WG < 0]",
        "1 > 2, 3 > 4",
        # The baseline, WG=16, gives a plain answer.
        "WG == 16 or (WG < 0, WG < 1)",
        lambda WG: (WG < 0,),
        lambda WG: (step > WG for step in (1, 2)),
        lambda WG: np.array([1, 2]) > WG,
    ],
)
def test_several_conditions_do_not_pass_for_one_that_is_true(condition):
    with pytest.raises(tuner.RequestError, match="constraint 1 gives several conditions"):
        tune(constraints=[condition])


def test_size_limits_and_launches_refuse_several_conditions_too(device):
    def plan(limit="n > 0", when=True):
        space = tuner.Space(
            "ones",
            source="kernel void ones(global float *y) { y[get_global_id(0)] = 1; }",
            params={"WG": [8]},
            dims={"n": 8},
            size_limits={"n is small": limit},
            buffers=[tuner.Buffer("y", "out", ["n"])],
            launches=[tuner.Launch("ones", args=["y"], global_size="n", when=when)],
        )
        return Problem(space, space.size(), device, "kernel").plan({"WG": 8})

    assert len(plan().launches) == 1
    for wrong in ({"limit": "n < 2, n < 4"}, {"when": "WG < 2, n < 4"}):
        with pytest.raises(tuner.RequestError, match="several conditions"):
            plan(**wrong)


def test_a_constraint_may_give_any_other_value_that_is_true_or_false():
    tiles = {16: (), 32: (4, True), 64: abs}
    result = tune(params={"WG": [8, *tiles]}, constraints=[lambda WG: tiles.get(WG)])
    assert {trial.config["WG"] for trial in result.trials} == {32, 64}


def test_a_constant_may_not_hide_a_parameter():
    with pytest.raises(tuner.RequestError, match="'WG' is already in use"):
        tuner.define(**doubling(constants={"WG": 1}))
