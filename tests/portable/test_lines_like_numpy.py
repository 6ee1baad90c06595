"""Lines against NumPy: all pairs of types and every math function, with special values anywhere."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from one_line import call
from scipy import special
from support import TARGET

import tuner
from tuner.clc import built_ins
from tuner.frontends.lines.line_arrays import DTYPES

# No multiple of any vector, so that the last elements take the path for single numbers.
COUNT = 2047
PAIRS = [*combinations_with_replacement(DTYPES, 2)]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def in_full_on_some_targets(cases, everyday):
    """All run on this machine's driver as soak tests, and on two more drivers."""
    marks = () if TARGET in ("intel", "pocl-7") else pytest.mark.soak
    return [x if x in everyday else pytest.param(x, marks=marks) for x in cases]


def values(rng, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(COUNT) < 0.5
    if dtype.kind == "f":
        facts = np.finfo(dtype)
        usual = rng.standard_normal(COUNT) * 10.0 ** rng.integers(-1, 2, COUNT)
        sizes = [0, 1, 0.5, 2, 3, np.inf, np.nan, facts.max, 1e30, 1e-30, facts.tiny]
        rare = [*sizes, *np.negative(sizes)]
    else:
        facts = np.iinfo(dtype)
        usual = rng.integers(facts.min, facts.max, COUNT, dtype) >> rng.integers(
            facts.bits, size=COUNT
        ).astype(dtype)
        rare = [facts.min, facts.min + 1, max(facts.min, -1), 0, 1, facts.max - 1, facts.max]
    return np.where(
        rng.random(COUNT) < 0.2, rng.choice(np.array(rare, dtype), COUNT), usual.astype(dtype)
    )


def results(expressions, inputs, device, queue, vec):
    space = tuner.elementwise("\n".join(f"r{n} = {x};" for n, x in enumerate(expressions)))
    config = {"vec": vec, "group": 64}
    return call(space, device, queue, inputs, lambda problem: problem.completed(config))


def require_doubles(device, *dtypes):
    if not device.float64 and "float64" in dtypes:
        pytest.skip("The device has no float64")


@pytest.mark.parametrize(
    "pair",
    in_full_on_some_targets(PAIRS, [("uint32", "int32"), ("float32", "uint8")]),
    ids="-".join,
)
def test_operators_on_a_pair_of_types(device, queue, pair):
    number = PAIRS.index(pair)
    rng = np.random.default_rng(number)
    x, y = (values(rng, dtype) for dtype in rng.permutation(pair))
    common = np.result_type(x, y)
    require_doubles(device, common.name)
    expected = {
        "x + y": x + y,
        "x * y": x * y,
        "x - y": x.astype(int) - y if common.kind == "b" else x - y,
        "x < y": x < y,
        "x >= y": x >= y,
        "x == y || !x": (x == y) | (x == 0),
        "x > 1 ? y : x": np.where(x > 1, y, x),
        "min(x, y)": np.fmin(x, y),
    }
    if common.kind == "f" and "f" in x.dtype.kind + y.dtype.kind:
        expected["x / y"] = x / y
    elif common.kind != "f":
        a, b = x.astype(common if common.kind != "b" else int), y.astype(common)
        # C rounds a quotient towards zero.
        expected |= {"x / y": (a - np.fmod(a, b)) // b, "x ^ y": x ^ y}
    got = results(expected, [x, y], device, queue, [16, 8, 4, 2][number % 4])
    for own, (expression, right) in zip(got, expected.items(), strict=True):
        message = f"{expression} on {x.dtype} and {y.dtype}"
        if right.dtype.kind == "f":
            tiny, rtol = (
                np.finfo(right.dtype).tiny,
                3 * np.finfo(right.dtype).eps * ("/" in expression),
            )
            np.testing.assert_allclose(own, right, rtol, tiny, err_msg=message)
        else:
            np.testing.assert_array_equal(own, right, message)


def sinpi(x):
    rest = np.fmod(x, 2)
    nearest = np.rint(rest)
    return np.sin(np.pi * (rest - nearest)) * np.where(nearest % 2, -1, 1)


def cospi(x):
    rest = np.abs(np.fmod(x, 2))
    return np.sin(np.pi * np.where(rest < 1, 0.5 - rest, rest - 1.5))


def remainder(x, y):
    rest = np.fmod(x, 2 * y)
    rest = np.where(np.isinf(2 * y) & np.isfinite(x), x, rest)
    return np.where(
        np.isinf(y),
        rest,
        rest
        - y
        * np.sign(rest / y)
        * ((abs(rest) > abs(y) / 2) + 0.0 + (abs(rest) - abs(y) >= abs(y) / 2)),
    )


def by_size(pick, tie):
    return lambda x, y: np.where(
        pick(abs(x), abs(y)), x, np.where(pick(abs(y), abs(x)), y, tie(x, y))
    )


def where(defined, function):
    """For a function that OpenCL defines only for some arguments."""
    return lambda *given: np.ma.array(function(*given), mask=~defined(*given))


def finite(*given):
    return np.all([abs(each) < 1e6 for each in given], axis=0)


def with_a_whole(function):
    return lambda x, y: function(x, np.where(y > 1, 3, np.where(y > 0, 2, -5)))


SAME_NAME = """cbrt ceil cos cosh degrees exp exp2 expm1 fabs floor log log10 log1p log2 radians
    rint sin sinh sqrt tan tanh trunc isnan isinf isfinite"""
INVERSES, OF_TWO = "cos cosh sin sinh tan tanh", "copysign fmax fmin fmod hypot"
WHOLE = "y > 1 ? 3 : y > 0 ? 2 : -5"
FUNCTIONS = {
    **{f"{name}(x)": getattr(np, name) for name in SAME_NAME.split()},
    **{f"a{name}(x)": getattr(np, f"arc{name}") for name in INVERSES.split()},
    **{f"{name}(x, y)": getattr(np, name) for name in OF_TWO.split()},
    "acospi(x)": lambda x: np.arccos(x) / np.pi,
    "asinpi(x)": lambda x: np.arcsin(x) / np.pi,
    "atanpi(x)": lambda x: np.arctan(x) / np.pi,
    "atan2(x, y)": np.arctan2,
    "atan2pi(x, y)": lambda x, y: np.arctan2(x, y) / np.pi,
    "sinpi(x)": sinpi,
    "cospi(x)": cospi,
    "tanpi(x)": where(lambda x: cospi(x) != 0, lambda x: sinpi(x) / cospi(x)),
    "erf(x)": special.erf,
    # Beyond that, SciPy's own result is too far off.
    "erfc(x)": where(lambda x: ~(np.isfinite(x) & (x > 4)), special.erfc),
    "exp10(x)": lambda x: 10.0**x,
    "lgamma(x)": where(lambda x: x > 3, special.gammaln),
    "tgamma(x)": where(lambda x: x > -20, special.gamma),
    "logb(x)": lambda x: np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log2(abs(x))),
    "ilogb(x)": where(lambda x: np.isfinite(x) & (x != 0), lambda x: np.frexp(x)[1] - 1),
    "round(x)": lambda x: np.trunc(x) + np.sign(x) * (abs(x - np.trunc(x)) >= 0.5),
    "rsqrt(x)": lambda x: 1 / np.sqrt(x),
    "sign(x)": lambda x: np.nan_to_num(np.sign(x)),
    "signbit(x)": np.signbit,
    "pow(x, y)": np.power,
    "pow(x, 2.25)": lambda x: x**2.25,
    "powr(x, y)": where(lambda x, y: (x > 0) & np.isfinite(x) & np.isfinite(y), np.power),
    f"pown(x, {WHOLE})": with_a_whole(np.power),
    f"rootn(x, {WHOLE})": where(
        lambda x, y: (x > 0) & (x < 1e6) & (x > 1e-6), with_a_whole(lambda x, n: x ** (1 / n))
    ),
    f"ldexp(x, {WHOLE})": with_a_whole(np.ldexp),
    "fdim(x, y)": lambda x, y: np.where(x <= y, 0, x - y),
    "maxmag(x, y)": by_size(np.greater, np.fmax),
    "minmag(x, y)": by_size(np.less, np.fmin),
    "nextafter(x, y)": np.nextafter,
    "remainder(x, y)": remainder,
    "step(x, y)": lambda x, y: 1.0 - (y < x),
    "clamp(x, -1, 2)": lambda x: np.fmin(np.fmax(x, -1), 2),
    "fma(x, 2, y)": where(finite, lambda x, y: 2 * x + y),
    "mad(x, 2, y)": where(finite, lambda x, y: 2 * x + y),
    "mix(0, x, 0.25)": where(finite, lambda x: x / 4),
    "smoothstep(0, 2, x)": where(
        finite, lambda x: np.clip(x / 2, 0, 1) ** 2 * (3 - np.clip(x, 0, 2))
    ),
}
# A line has room for ten outputs.
GROUPS = [(dtype, at) for dtype in ("float32", "float64") for at in range(0, len(FUNCTIONS), 10)]


def test_no_math_function_is_left_out():
    exact = {x for x in built_ins.ON_FLOATS if not x.startswith(("native_", "half_"))}
    assert exact | built_ins.WITH_AN_INT <= {each.partition("(")[0] for each in FUNCTIONS}


@pytest.mark.parametrize("group", in_full_on_some_targets(GROUPS, []), ids=str)
def test_math_functions(device, queue, group):
    dtype, first = group
    require_doubles(device, dtype)
    rng = np.random.default_rng(GROUPS.index(group))
    x, y = values(rng, dtype), values(rng, dtype)
    expressions = [*FUNCTIONS][first : first + 10]
    inputs = [x, y] if any("y" in each.partition("(")[2] for each in expressions) else [x]
    got = results(expressions, inputs, device, queue, [16, 8, 4][GROUPS.index(group) % 3])
    facts, wrong = np.finfo(dtype), []
    for own, expression in zip(got, expressions, strict=True):
        given = [x, y] if "y" in expression.partition("(")[2] else [x]
        precision = dtype if "nextafter" in expression else float
        right = FUNCTIONS[expression](*(each.astype(precision) for each in given))
        is_right = np.isclose(
            own, np.ma.getdata(right).astype(dtype), 32 * facts.eps, 32 * facts.tiny, True
        )
        if not (is_right := is_right | np.ma.getmaskarray(right)).all():
            at = is_right.argmin()
            wrong.append(f"{expression} of {x[at]}, {y[at]} is {own[at]}, and not {right[at]}")
    assert wrong == []
