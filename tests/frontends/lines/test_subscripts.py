"""Lines with an index or with subscripts."""

import re
import sys

import numpy as np
import pyopencl.array
import pytest
from headers import run_headers
from one_line import call
from scipy import ndimage
from subscripted import check_random_subscripts, read
from support import cltune_json, soak_except

import tuner
from tuner.frontends.lines import shapes
from tuner.measure.case_sizes import short_problem
from tuner.space.problem import Problem

RNG = np.random.default_rng(0)
FRAME = RNG.integers(256, size=(9, 131, 3), dtype=np.uint8)
IMAGE = FRAME[..., 0].copy()
TABLE = RNG.integers(256, size=200, dtype=np.uint8)
Y, X = np.indices(IMAGE.shape)
GREY = "out = (77 * c[y,x,0] + 150 * c[y,x,1] + 29 * c[y,x,2] + 128) >> 8"
HALF = "out = u[2*y, 2*x]"


def grey_of(frame):
    return ((frame[..., :3] @ np.array([77, 150, 29]) + 128) >> 8).astype(np.uint8)


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.fixture
def run(device, queue):
    """With the default config, and no check."""
    return lambda space, *inputs, **options: call(
        space, device, queue, inputs, lambda problem: problem.default, **options
    )[0]


@pytest.mark.parametrize("seed", soak_except(range(5), 0))
def test_random_subscripts_and_borders(device, queue, seed):
    check_random_subscripts(device, queue, seed, 8, 37)


@pytest.mark.soak
def test_the_addresses_of_huge_arrays(device, queue, monkeypatch):
    """Small arrays get the code for those of 2^31 elements or more."""
    monkeypatch.setattr(shapes, "_is_huge", lambda line, values: True)
    check_random_subscripts(device, queue, 9, 8, 37)


@pytest.mark.soak
def test_the_shape_comes_from_the_call_from_out_or_from_the_first_input(device):
    half = tuner.load(tuner.elementwise(HALF, index="y,x"), device=device)
    same(half(IMAGE, shape=(5, 66)), IMAGE[::2, ::2])
    for rows in (5, 4):
        out = np.empty((rows, 66), np.uint8)
        assert half(IMAGE, out=out) is out
        same(out, IMAGE[: 2 * rows : 2, ::2])
    same(half(IMAGE), read(IMAGE, [2 * Y, 2 * X], "constant", 0))
    assert half(IMAGE, shape=(0, 3)).shape == (0, 3)
    for options, message in [
        ({"shape": (5,)}, "a length for each of y, x"),
        ({"shape": (5, -1)}, "shape cannot be"),
        ({"shape": (5, 6), "out": out}, "of the shape (5, 6)"),
    ]:
        with pytest.raises(tuner.RequestError, match=re.escape(message)):
            half(IMAGE, **options)
    with pytest.raises(tuner.RequestError, match="the line gives it 2 subscripts"):
        half(FRAME)


@pytest.mark.parametrize(
    ("line", "index", "inputs", "expected"),
    [
        (GREY, "y,x", [FRAME], grey_of(FRAME)),
        ("out = c[y, x, 2 - k]", "y,x,k", [FRAME], FRAME[..., ::-1]),
        ("out = u[y, x_size - 1 - x]", "y,x", [IMAGE], IMAGE[:, ::-1]),
        # The type is the table's, and the shape is that of the other input.
        ("out = t[v]", None, [TABLE, X.astype("u2")], TABLE[X]),
        ("int i = v; out = t[i]", None, [X + 0.5, TABLE], TABLE[X]),
        ("out = u[y0, x0]", "y,x", [IMAGE, Y[:3, :7], X[:3, 7:14]], IMAGE[:3, 7:14]),
        ("out = u[y,x] + x", "y,x", [IMAGE], (IMAGE + X).astype("i4")),
        ("out = u[y,x] * gain", "y,x", [IMAGE, X[0] * np.float32(0.5)], IMAGE * X * 0.5),
        (
            "out = m * c[y,x,k]",
            "y,x,k",
            [FRAME[..., :1] > 99, FRAME],
            FRAME * (FRAME[..., :1] > 99),
        ),
        ("out = u - u[y, x - 1]", "y,x", [X], np.minimum(X, 1)),
        ("total += u[x, y]", "y,x", [X.T.copy(), IMAGE], X.T + IMAGE.T),
        # What a loop or a declaration does to a name must not pass for a linear subscript.
        (
            "int i = x; i *= x; out = t[i]",
            "x",
            [TABLE],
            read(TABLE, [np.arange(200) ** 2], "constant", 0),
        ),
        (
            "out = 0; for (int i = 0; i < 2; i++) { i += 500; out = t[i]; }",
            "x",
            [TABLE],
            np.zeros(200, "u1"),
        ),
        ("out = t[x + 2 + ~true]", "x", [TABLE], np.append(TABLE[2:], np.zeros(2, "u1"))),
        ("{ int x = 1000; out = t[x]; }", "x", [TABLE], np.zeros(200, "u1")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_types_and_shapes(run, line, index, inputs, expected):
    same(run(tuner.elementwise(line, index=index), *inputs), expected)


def test_a_ramp_needs_no_input(device):
    ramp = tuner.load(tuner.elementwise("out = (float)x / x_size + y", index="y,x"), device=device)
    np.testing.assert_allclose(ramp(shape=X.shape), X / 131 + Y, rtol=1e-6)
    with pytest.raises(tuner.RequestError, match="Give shape= with a length for each of y, x"):
        ramp()


@pytest.mark.parametrize("shape", [(70_000, 5), (70_000, 2, 6)])
def test_an_axis_may_be_longer_than_a_gpu_has_groups(run, shape):
    index = ["z", "y", "x"][-len(shape) :]
    space = tuner.elementwise(f"out = {index[0]} * 10 + x", index=index)
    same(run(space, shape=shape), (np.indices(shape)[0] * 10 + np.indices(shape)[-1]).astype("i4"))


def test_the_check_of_a_long_axis_is_short(device):
    space = tuner.elementwise("out = u[y, 7 - x]", index="y,x")
    problem = Problem(space, space.size((200_000, 8)), device, "call")
    assert max(short_problem(problem, problem.default).size.dims.values()) < 1000


@pytest.mark.parametrize("k", [-(2**31), 2**31 - 1, 2**31 - 100, 3])
def test_a_huge_scalar_cannot_carry_a_loop_outside(run, k):
    line = "int n = 0; for (int i = x + k; i < 5 && n < 3; i++) { n++; out += t[i]; }"
    space = tuner.elementwise(line, index="x", scalars={"k": np.int32(0)}, types={"out": "int64"})
    starts = (np.arange(200) + k).astype("i4").astype(int)
    steps = (read(TABLE, [starts + n], "constant", 0) * (starts + n < 5) for n in range(3))
    same(run(space, np.zeros(200, "i8"), TABLE, k=k), sum(x.astype("i8") for x in steps))


def test_a_long_axis_is_resized_without_overflow(run):
    space, u = tuner.elementwise("out = u[i * u_dim0 / i_size]", index="i"), np.arange(100_000)
    same(run(space, u, shape=60_000), np.arange(60_000) * 100_000 // 60_000)


@pytest.mark.soak
def test_a_stream_has_a_fixed_table_and_frames_of_any_shape(device):
    look_up = tuner.load(tuner.elementwise("out = t[v]"), device=device)
    with look_up.stream(FRAME.shape, "uint8", t=TABLE) as stream:
        with stream.write() as frame:
            assert frame.dtype == np.uint8
            frame[...] = FRAME.reshape(frame.shape)
        with stream.read() as result:
            same(result.reshape(FRAME.shape), read(TABLE, [FRAME], "constant", 0))


def test_a_reduction_with_an_index(run):
    assert run(tuner.reduce("x * u[y,x]", index="y,x"), IMAGE) == (X * IMAGE).sum()
    product = tuner.reduce("a[i,k] * b[k,j]", index="i,k,j", axis=1)
    same(run(product, IMAGE, IMAGE.T), IMAGE.astype("i8") @ IMAGE.T)
    assert run(tuner.reduce("w * u[x,y]", index="y,x"), Y.T[:1], IMAGE) == (Y * IMAGE).sum()
    same(run(tuner.reduce("t[v]", "max"), TABLE, X, axis=0), TABLE[X].max(0))


@pytest.mark.soak
def test_on_the_device_an_output_may_be_its_own_table(device):
    flip = tuner.load(tuner.elementwise("out = u[y, x_size - 1 - x]", index="y,x"), device=device)
    wide = np.tile(IMAGE, (20, 20))
    image = pyopencl.array.to_device(flip.queue, wide)
    same(flip(image, out=image).get(), wide[:, ::-1])
    copy = wide.copy()
    same(flip(copy, out=copy), wide[:, ::-1])


@pytest.mark.soak
def test_a_search_finds_the_tables_shapes(device):
    grey, half = (tuner.elementwise(line, index="y,x") for line in (GREY, HALF))
    settings = {"device": device, "trials": 3, "objective": "kernel"}
    result = tuner.search(grey, size=(9, 131), **settings)
    assert {trial.status for trial in result.trials} <= {"ok", "slow"}
    function = tuner.load(grey, device=device)
    same(function(FRAME), grey_of(FRAME))
    assert function.found.is_exact
    assert half.size((5, 66)).dims["u_dim1"] == 132
    result = tuner.search(half, size=(5, 66), inputs={"u": IMAGE}, **settings)
    assert str(result.size) == "y_size=5,x_size=66,u_dim0=9,u_dim1=131 uint8"


@pytest.mark.soak
def test_a_users_reference_gets_the_shape_and_the_border(device):
    def shifted(u, shape, border, cval):
        y, x = np.indices(shape)
        return read(u, [y, x - 2], border, cval)

    space = tuner.elementwise("out = u[y, x - 2]", index="y,x", border="wrap", reference=shifted)
    same(tuner.load(space, device=device)(IMAGE), np.roll(IMAGE, 2, 1))


@pytest.mark.soak
def test_a_toml_file_has_an_index(device, tmp_path):
    path = tmp_path / "box.toml"
    line = "float s = 0; for (int d = -2; d <= 2; d++) s += u[y, x + d]; out = s / 5"
    path.write_text(f'line = "{line}"\nindex = "y,x"\nborder = "reflect"\n')
    request = ["--space", path, "--device", device.index, "--size", "9x131", "--trials", 2]
    assert cltune_json("search", *request, "--objective", "kernel")["space"] == "box"
    image = IMAGE.astype(np.float32)
    blurred = tuner.load(path, device=device)(image)
    np.testing.assert_allclose(blurred, ndimage.uniform_filter1d(image, 5), rtol=1e-5)


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="tests/portable builds headers elsewhere")
@pytest.mark.parametrize(
    ("space", "size", "inputs", "expected"),
    [
        (tuner.elementwise(GREY, index="y,x"), X.shape, {"c": FRAME}, grey_of(FRAME)),
        (
            tuner.elementwise("out = u[y - 1, x]", index="y,x", border="wrap", dtypes=["uint8"]),
            X.shape,
            {"u": IMAGE},
            np.roll(IMAGE, 1, 0),
        ),
        (
            tuner.elementwise("out = t[v]", dtypes=["uint8"]),
            "9x131,t_dim0=200",
            {"t": TABLE, "v": X.astype("u1")},
            TABLE[X],
        ),
        (
            tuner.reduce("x * u[y,x]", index="y,x", dtypes=["uint8"]),
            X.shape,
            {"u": IMAGE},
            (X * IMAGE).sum(),
        ),
        (
            tuner.reduce("u", "argmax", axis=1, dtypes=["uint8"]),
            (131, 3),
            {"u": FRAME[0]},
            FRAME[0].argmax(1),
        ),
    ],
    ids=["grey", "shift", "table", "moment", "argmax"],
)
def test_a_header_for_any_size(device, tmp_path, space, size, inputs, expected):
    tuner.export(space, device="all", size="any", name="own", out=tmp_path / "own.h")
    problem = Problem(space, space.size(size), device, "call")
    (got,) = run_headers(tmp_path, "c", problem, ["own"], [inputs], any_size=True).values()
    np.testing.assert_array_equal(np.ravel(got), np.ravel(expected))


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("out = u[0]", {}, 'Name the coordinates, as in index="y,x"'),
        ("out = f + u[-1,0]", {}, "use tuner.stencil"),
        ("out = u + u[1]", {}, "with subscripts and without"),
        ("out[y,x,0] = u", {"index": "y,x"}, 'as in index="y,x,c"'),
        ("out = u[y][x]", {"index": "y,x"}, "in one bracket"),
        ("out = u[y,x] + u[x]", {"index": "y,x"}, "one subscript for each axis"),
        ("int i = 0; out = u[i++]", {"index": "x"}, "A subscript changes a variable"),
        ("out = *(&u[x] + 9)", {"index": "x"}, "can only be read"),
        ("out = u[x * 0.5f]", {"index": "x"}, "is no integer"),
        ("x = 1; out = u[x]", {"index": "x"}, "assigns to the index"),
        ("int u_dim0 = 9; out = u[x]", {"index": "x"}, "belongs to an input"),
        ("out = u[c]", {"index": "c", "preamble": "__constant int c = 0;"}, "gets c from its call"),
        ("for (int x = 0; x < 2; x++) out += u + u[x];", {"index": "x"}, "x is a coordinate"),
        ("out = x[0]", {"index": "x"}, "takes no subscript"),
        ("out = u" + "[u" * 7 + "[x" + "]" * 8, {"index": "x"}, "nested over 6 deep"),
        ("out = x", {"index": "x,x"}, "different names"),
        ("out = x", {"index": "x; y"}, "different names"),
        ("out = x", {"index": "x", "scalars": {"x": 1}}, "in index and in scalars"),
        ("out = u[x]", {"index": "x", "border": "edge"}, "border cannot be 'edge'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(line, options, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tuner.elementwise(line, **options)
