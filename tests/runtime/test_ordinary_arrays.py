"""Arrays as a NumPy user has them: of mixed types, with fields in any order, or empty."""

import re

import numpy as np
import pyopencl.array as cla
import pytest
from calls import skip_checks
from filters import assert_equals_scipy, pixels
from scipy import ndimage

import tuner

RNG = np.random.default_rng(0)
SOBEL = [[1, 0, -1], [2, 0, -2], [1, 0, -1]]
FILTERS = [
    *(np.ones((3, 3)) / 9, SOBEL, np.array(SOBEL), np.array(SOBEL, np.int8).T),
    *(np.eye(3, dtype=bool), np.array(SOBEL, np.float16), np.array(SOBEL, ">f4")),
    *(np.array(SOBEL, np.longdouble), np.broadcast_to(np.uint64(1), (3, 3))),
]
BODY = np.dtype([("id", "i4"), ("x", "f4"), ("v", "f4")])
REORDERED = np.dtype([("v", "f4"), ("id", "i4"), ("x", "f4")])
PADDED = np.dtype({"names": ["x", "v", "id"], "formats": [">f4", "f4", "i4"], "itemsize": 16})


def assert_filtered(out, image, weights):
    assert out.dtype == image.dtype
    assert_equals_scipy(out, image, np.asarray(weights, np.result_type(image, np.float32)))


@pytest.mark.soak
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_weights_of_any_real_type(queue, dtype, monkeypatch):
    skip_checks(monkeypatch)
    convolve, image = tuner.load("convolution", queue=queue), pixels(RNG, (20, 30), dtype)
    resident = cla.to_device(queue, image)
    for weights in FILTERS:
        assert_filtered(convolve(image, weights), image, weights)
        assert_filtered(convolve(resident, weights).get(), image, weights)
        assert_filtered(next(convolve.map([image], weights=weights)), image, weights)
        with convolve.stream(image.shape, dtype, weights=weights) as stream:
            with stream.write() as frame:
                frame[...] = image
            with stream.read() as out:
                assert_filtered(out, image, weights)
    weights, out = cla.to_device(queue, np.array(SOBEL)), cla.empty_like(resident)
    for factor in (1, 2):
        weights.set(factor * np.array(SOBEL))
        assert_filtered(convolve(resident, weights, out=out).get(), image, weights.get())


@pytest.mark.soak
def test_separable_takes_lists_and_columns(device):
    separable, image = tuner.load("separable", device=device), pixels(RNG, (20, 30), "float32")
    along_y, along_x = np.array([[0.25], [0.5], [0.25]]), [1, 2, 0, -2, -1]
    assert_filtered(separable(image, along_y, along_x), image, np.outer(along_y, along_x))
    with separable.stream(image.shape, along_y=along_y, along_x=along_x) as stream:
        with stream.write() as frame:
            frame[...] = image
        with stream.read() as out:
            assert_filtered(out, image, np.outer(along_y, along_x))
    with pytest.raises(tuner.RequestError, match="along_y has the shape"):
        separable.stream((20, 30, 7), along_y=[1, 1, 1], along_x=[1, 1, 1])


@pytest.mark.soak
@pytest.mark.parametrize(("name", "function"), [("add", np.add), ("gemm", np.matmul)])
def test_mixed_operands_are_promoted(queue, name, function, monkeypatch):
    skip_checks(monkeypatch)
    call, a = tuner.load(name, queue=queue), RNG.integers(9, size=(6, 6)).astype(np.float32)
    for b in (np.eye(6) * (1 + 2**-40), np.tri(6, dtype=np.int8).T, np.eye(6, dtype=int).tolist()):
        for pair in ((a, b), (b, a)):
            np.testing.assert_array_equal(call(*pair), function(*pair), strict=True)
        resident = call(cla.to_device(queue, a), b)
        np.testing.assert_array_equal(resident.get(), function(a, b), strict=True)


def copying(dtype):
    a = np.zeros(4, dtype)
    return tuner.define(
        source="kernel void copy(global const uchar *a, global uchar *b, int n)"
        "{ if (get_global_id(0) < n) b[get_global_id(0)] = a[get_global_id(0)]; }",
        kernel="copy",
        args=[tuner.In(a), tuner.Out(a.copy()), np.int32(a.nbytes)],
        global_size=a.nbytes,
    )


def extremes(dtype):
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    return np.array([1 / 3 + (1j if dtype.kind == "c" else 0), -300, 0, 1]).astype(dtype)


def test_advice_loses_no_data(device):
    numbers = [np.dtype(code) for code in "?BbHiIqQefdFD"]
    calls = [(tuner.load(copying(x), device=device), [x.name]) for x in [*numbers, BODY]]
    for name in ("transpose", "histogram"):
        call = tuner.load(name, device=device)
        calls.append((lambda a, call=call: call(a.reshape(2, 2)), call._space.dtypes))
    renamed = np.dtype([("n", "i4"), ("v", "f4"), ("x", "f4")])
    for call, taken in calls:
        for dtype in (x for x in [*numbers, renamed] if x.name not in taken or x.names):
            array = np.zeros(4, dtype) if dtype.names else extremes(dtype)
            with pytest.raises(tuner.RequestError) as refusal:
                call(array)
            if advised := re.search(
                r"(round)? the array with \.astype\('(\w+)'\)", str(refusal.value)
            ):
                assert advised[2] in taken and not dtype.names
                converted = array.astype(advised[2]).tolist()
                assert converted == (
                    pytest.approx(array.tolist()) if advised[1] else array.tolist()
                )
            else:
                assert "astype" not in str(refusal.value)


@pytest.mark.soak
def test_the_advice_of_a_line_works(device, monkeypatch):
    skip_checks(monkeypatch)

    def call(line, *arrays, kind=tuner.elementwise):
        return tuner.load(kind(line), device=device)(*arrays).tolist()

    x, k = np.array([5, 7], np.uint64), np.array([2, -2], np.int32)
    with pytest.raises(tuner.RequestError, match=r"under 2\^63, write \(long\)x.*\(ulong\)k"):
        call("out = x / k", x, k)
    assert call("out = (long)x / k", x, k) == [2, -3]
    assert call("(long)x / k", x, k, kind=tuner.reduce) == -1
    assert call("out = x / (ulong)k", x, abs(k)) == [2, 3]
    assert call("out = x + k", x, k.astype(np.float16)) == [7, 5]
    with pytest.raises(tuner.RequestError, match=r"k is complex128.*its \.imag"):
        call("out = x + k", x, k * 1j)


def bodies(dtype, count=5):
    array = np.zeros(count, dtype)
    array["id"], array["x"], array["v"] = np.arange(count), 10, 0.5
    return array


def moving():
    return tuner.define(
        source="typedef struct { int id; float x, v; } body;"
        "kernel void move(global const body *push, global body *own, global body *old, int n) {"
        "  int i = get_global_id(0);"
        "  if (i < n) { old[i] = own[i]; own[i].x += push[i].v; } }",
        kernel="move",
        args=[tuner.In(bodies(BODY)), tuner.InOut(bodies(BODY)), tuner.Out(bodies(BODY)), "n"],
        dims={"n": 5},
        global_size="n",
    )


@pytest.mark.soak
def test_fields_go_by_their_names(queue):
    move = tuner.load(moving(), queue=queue)
    for dtype in (REORDERED, PADDED):
        own, old = bodies(dtype), np.zeros(5, dtype)
        assert move(bodies(dtype), own, out=old)[0] is own
        assert (own["x"] == 10.5).all() and (own["v"] == 0.5).all()
        np.testing.assert_array_equal(old, bodies(dtype))
        list(move.map([bodies(dtype)] * 4, own))
        assert (own["x"] == 12.5).all() and own["id"].tolist() == [0, 1, 2, 3, 4]
        with move.stream(5, arg0=bodies(dtype)) as stream:
            with stream.write() as frame:
                frame[...] = bodies(BODY)
            with stream.read() as (moved, _):
                assert (moved["x"] == 10.5).all()
    push, own = (cla.to_device(queue, bodies(dtype)) for dtype in (REORDERED, BODY))
    assert (move(push, own)[0].get()["x"] == 10.5).all()


def nothing(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def same_shape(image, *_, out_dtype=None, **options):
    return ndimage.correlate(image, np.ones([1] * image.ndim), out_dtype)


SHAPES = [(0,), (0, 3), (3, 0), (0, 0), (2, 0, 3)]
PRODUCTS = [
    *(((0, 3), (3, 4)), ((2, 3), (3, 0)), ((2, 0), (0, 4)), ((0,), (0,)), ((2, 0), (0,))),
    *(((0, 2, 3), (3, 4)), ((5, 2, 0), (0, 4)), ((1, 2, 3), (0, 3, 4))),
]
EMPTY_CALLS = [
    *(("add", np.add, [nothing(*shape)] * 2, {}) for shape in SHAPES),
    ("add", np.add, [nothing(0, 1), nothing(3, dtype=float)], {}),
    ("add", np.add, [nothing(0, 1, 4), nothing(3, 1)], {}),
    *(("reduction", np.sum, [nothing(*shape)], {}) for shape in SHAPES),
    *(
        ("reduction", np.sum, [nothing(*shape)], {"axis": axis, "keepdims": keepdims})
        for shape in [*SHAPES[1:], (0, 2, 3)]
        for axis, keepdims in ((0, False), (1, False), (-1, True), ((0, 1), True), ((), False))
    ),
    *(("gemm", np.matmul, [nothing(*a), nothing(*b)], {}) for a, b in PRODUCTS),
    ("gemm", np.matmul, [nothing(2, 0, dtype="f2"), nothing(0, 4, dtype="f2")], {}),
    *(("transpose", np.transpose, [nothing(*shape)], {}) for shape in SHAPES[1:4]),
    *(
        ("histogram", lambda a: np.zeros(256, np.uint32), [nothing(*shape, dtype="u1")], {})
        for shape in SHAPES
    ),
    *(("convolution", same_shape, [nothing(*x), np.ones((3, 3))], {}) for x in SHAPES[1:]),
    ("convolution", same_shape, [nothing(0, 8, 8), np.ones((3, 5))], {"border": "wrap"}),
    ("convolution", same_shape, [nothing(8, 8, 0), np.ones((3, 3))], {}),
    ("separable", same_shape, [nothing(0, 9, dtype="u1"), [1], [1, 2]], {"out_dtype": "i2"}),
    (("elementwise", "out = x / 2.0"), lambda x: x / np.float32(2), [nothing(0, dtype="u1")], {}),
    (("reduce", "x * y"), np.dot, [nothing(0, dtype="i8"), nothing(0, dtype="i8")], {}),
    (("reduce", "x", "max"), np.max, [nothing(0, 3)], {"axis": 1}),
    (("stencil", "out = u[-1,0] + u[0,1]"), same_shape, [nothing(4, 0)], {"steps": 3}),
]


def test_empty_arrays_give_numpys_result(queue):
    calls = {}
    for name, function, arrays, options in EMPTY_CALLS:
        if name not in calls:
            space = name if isinstance(name, str) else getattr(tuner, name[0])(*name[1:])
            calls[name] = tuner.load(space, queue=queue)
        call, expected = calls[name], function(*arrays, **options)
        out, resident = np.full_like(expected, 7), cla.to_device(queue, arrays[0])
        resident_out = cla.to_device(queue, out)
        assert type(call(*arrays, **options)) is type(expected)
        assert call(*arrays, out=out, **options) is out
        assert call(resident, *arrays[1:], out=resident_out, **options) is resident_out
        for result in (
            *(call(*arrays, **options), out, next(call.map([tuple(arrays)], **options))),
            *(call(resident, *arrays[1:], **options).get(), resident_out.get()),
        ):
            np.testing.assert_array_equal(result, expected, str((name, options)), strict=True)


def test_empty_arrays_in_place(device):
    y = nothing(0, 3)
    assert tuner.load(tuner.elementwise("y += x"), device=device)(y, nothing(3)) is y
    own, old = tuner.load(moving(), device=device)(bodies(BODY, 0), bodies(BODY, 0))
    assert own.shape == old.shape == (0,) and old.dtype == BODY


def test_empty_arrays_are_checked_like_others(device):
    largest = tuner.reduce("x", "max")
    first = tuner.define(
        source="kernel void first(global const float *x, global float *y) { *y = *x; }",
        kernel="first",
        args=[tuner.In(nothing(9)), tuner.Out(nothing(1))],
        dims={"n": 9},
        global_size=1,
    )
    for space, arrays, options, message in [
        (largest, [nothing(0)], {}, "has no maximum"),
        (largest, [nothing(0, 0)], {"axis": 0}, "has no maximum"),
        (first, [nothing(0)], {}, "the values of arg1 are unknown"),
        (copying("f4"), [nothing(0)], {}, "its arrays fixed its size"),
        ("add", [nothing(0), nothing(3)], {}, "cannot be broadcast"),
        ("add", [nothing(0), nothing(0)], {"out": nothing(1)}, r"of the shape \(0,\)"),
        ("gemm", [nothing(2, 0), nothing(1, 2)], {}, "b has the shape"),
        ("transpose", [nothing(0, 2, dtype="c8")], {}, "not complex64"),
        ("convolution", [nothing(0, 2), nothing(0, 3)], {}, "The filter is empty"),
    ]:
        with pytest.raises(tuner.RequestError, match=message):
            tuner.load(space, device=device)(*arrays, **options)
