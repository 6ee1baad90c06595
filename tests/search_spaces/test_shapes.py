"""`gemm` is all of `a @ b`, and `reduction` all of `a.sum`. Holds on any device."""

from dataclasses import replace

import numpy as np
import pyopencl.array as cla
import pytest
from operations import SPACES, as_kind, check, check_random_shapes
from support import soak_except

import tuner
from tuner.frontends import catalog
from tuner.runtime import checks
from tuner.space.layout import Layout, arrange
from tuner.space.problem import Problem

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """These tests compare each result themselves, and a worker's check takes a second."""
    monkeypatch.setattr(checks.CheckedLookup, "_check", lambda *_: checks.Verdict())


@pytest.mark.parametrize("seed", soak_except([1, 2, 3], 1))
@pytest.mark.parametrize(("name", "count"), [("gemm", 24), ("reduction", 8), ("transpose", 4)])
def test_random_configs_at_random_shapes(device, queue, name, count, seed):
    check_random_shapes(name, device, queue, seed, count, 150)


@pytest.mark.parametrize("size", soak_except(["37x50x9", "20x36x16"], "37x50x9"))
def test_the_variants_for_a_gpus_registers(device, queue, size):
    chosen = dict.fromkeys(("serpentine", "eager_fetch", "scalar_stores"), True)
    shape = {"tile_m": 8, "tile_n": 2, "depth": 8, "group_x": 8, "group_y": 8}
    check("gemm", as_kind(device, "dgpu"), queue, size, "float32", 0, calls=1, **chosen, **shape)


def turned(array):
    return array.transpose([*range(array.ndim - 2), array.ndim - 1, array.ndim - 2])


def plain(array):
    return array


# The shapes in memory, each with the view that is passed, and the size that the call must get.
PRODUCTS = [
    ((9,), plain, (9,), plain, "m=1,n=1,k=9"),
    ((5, 9), plain, (9,), plain, "m=5,n=1,k=9"),
    ((9,), plain, (9, 6), plain, "m=1,n=6,k=9"),
    ((9, 5), turned, (9,), plain, "m=1,n=5,k=9"),
    ((9,), plain, (6, 9), turned, "m=6,n=1,k=9"),
    ((9, 5), turned, (6, 9), turned, "m=5,n=6,k=9,a_transposed=1,b_transposed=1"),
    ((2, 3, 5, 9), plain, (9, 6), plain, "m=30,n=6,k=9"),
    ((3, 5, 9), plain, (3, 6, 9), turned, "m=5,n=6,k=9,batch=3,b_transposed=1"),
    ((5, 9), plain, (3, 9, 6), plain, "m=5,n=6,k=9,batch=3,a_repeats=3"),
    ((2, 3, 5, 9), plain, (3, 9, 6), plain, "m=5,n=6,k=9,batch=6,b_repeats=2"),
    ((2, 1, 5, 9), plain, (3, 9, 6), plain, "m=5,n=6,k=9,batch=6,b_repeats=2"),
    ((9,), plain, (3, 9, 6), plain, "m=1,n=6,k=9,batch=3,a_repeats=3"),
    ((3, 9, 5), turned, (9,), plain, "m=1,n=5,k=9,batch=3,a_repeats=3"),
    ((10, 12), lambda x: x[::2, 2:11], (9, 6), lambda x: x[::-1], "m=5,n=6,k=9"),
]


def size_of(name, *arrays, **options):
    layouts = [Layout(at, x.shape, x.strides, x.dtype) for at, x in enumerate(arrays)]
    return arrange(catalog.resolve(name), layouts, None, options)


@pytest.mark.parametrize("dtype", soak_except(["float32", "float16", "float64"], "float32"))
def test_every_form_of_a_product_on_the_host_and_the_device(device, dtype):
    gemm = tuner.load("gemm", device=device)
    for a_shape, of_a, b_shape, of_b, size in PRODUCTS:
        a, b = (RNG.integers(-4, 5, shape).astype(dtype) for shape in (a_shape, b_shape))
        expected = of_a(a) @ of_b(b)
        assert size_of("gemm", of_a(a), of_b(b)).size.text == size
        np.testing.assert_array_equal(gemm(of_a(a), of_b(b)), expected, strict=True)
        resident = of_a(cla.to_device(gemm.queue, a)), of_b(cla.to_device(gemm.queue, b))
        np.testing.assert_array_equal(gemm(*resident).get(), expected, strict=True)
        np.testing.assert_array_equal(gemm(resident[0], of_b(b)).get(), expected)


@pytest.mark.parametrize("rows", [1, 3])
def test_few_rows_times_a_wide_matrix_keep_an_infinity(device, rows):
    a = RNG.integers(1, 4, (rows, 301)).astype("f4")
    b = RNG.integers(-4, 5, (301, 17_003)).astype("f4")
    expected = a @ b
    b[-1, -2] = expected[:, -2] = np.inf
    gemm = tuner.load("gemm", device=device)
    np.testing.assert_array_equal(gemm(a, b), expected)
    assert (gemm.found.config["family"] == "axpy") == (device.kind == "cpu")


def test_a_transposed_view_is_not_copied():
    a, b = np.ones((3, 9, 5), "f4"), np.ones((6, 9), "f4")
    arranged = size_of("gemm", turned(a), b.T)
    assert all(layout.is_contiguous for layout in arranged.inputs)
    assert [layout.shape for layout in arranged.inputs] == [a.shape, b.shape]
    assert size_of("reduction", b.T, axis=0).inputs[0].is_contiguous


def test_half_precision_is_summed_in_float32_and_a_split_sum_is_repeatable(device):
    gemm = tuner.load("gemm", device=device)
    # In float16, a running sum of ones stops at 2048.
    assert gemm(np.ones(30_000, "f2"), np.ones(30_000, "f2")) == np.float16(30_000)
    assert gemm.found.config["split_k"]
    a, b = RNG.standard_normal((2, 20, 50_000), "f4")
    assert len({gemm(a, b.T).tobytes() for _ in range(5)}) == 1
    a, b = a.copy(), b.T.copy()
    assert len({gemm(a, b).tobytes() for _ in range(5)}) == 1
    assert gemm.found.config["split_k"]


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((), (3,), "no scalars"),
        ((4,), (3, 2), "last axis must have 3 elements"),
        ((2, 4, 3), (5, 3, 2), r"stacks \(2,\) of a and \(5,\) of b cannot be broadcast"),
    ],
)
def test_a_product_that_does_not_exist_is_explained(device, a, b, message):
    with pytest.raises(tuner.RequestError, match=message):
        tuner.load("gemm", device=device)(np.ones(a, "f4"), np.ones(b, "f4"))


@pytest.mark.soak
def test_sums_along_any_axes_on_the_host_and_the_device(device):
    total, block = tuner.load("reduction", device=device), RNG.integers(9, size=(3, 1, 20, 17))
    stored = block.astype("f4")
    for axis in (0, 1, 2, -1, (0, 2), (2, 3), (3, 0), (0, 1, 2, 3), (), None):
        for order, keepdims in (((0, 1, 2, 3), False), ((3, 2, 1, 0), True)):
            options = {"axis": axis, "keepdims": keepdims}
            expected = stored.transpose(order).sum(**options)
            np.testing.assert_array_equal(
                total(stored.transpose(order), **options), expected, strict=True
            )
            resident = cla.to_device(total.queue, stored).transpose(order)
            np.testing.assert_array_equal(total(resident, **options).get(), expected, strict=True)
    for wrong in (4, (0, 0), 1.0, "rows"):
        with pytest.raises(tuner.RequestError, match=r"axis cannot be .* from -4 to 3"):
            total(stored, axis=wrong)
    with pytest.raises(TypeError, match=r"no argument 'axes'\. Did you mean 'axis'"):
        total(stored, axes=0)


def test_a_long_sum_along_an_axis_keeps_its_accuracy(device):
    total, tenths = tuner.load("reduction", device=device), np.full((2, 2**21), 0.1, "f4")
    for array, axis in ((tenths, 1), (tenths.T.copy(), 0)):
        np.testing.assert_allclose(total(array, axis=axis), tenths.sum(1, float), 1e-6)


@pytest.mark.parametrize("name", SPACES)
def test_every_kind_of_device_has_a_default_at_every_size(device, name):
    space, rng = catalog.resolve(name), np.random.default_rng(0)
    gpu = {"vector_width": 1, "local_memory": 2**15, "max_group_size": 256, "float64": True}
    devices = [
        replace(device, kind="apu", compute_units=8, **gpu),
        replace(device, kind="dgpu", compute_units=132, **{**gpu, "max_group_size": 1024}),
        *(replace(device, kind="cpu", vector_width=w, local_memory=2**15) for w in (4, 8, 16)),
    ]
    for number in range(400 if name == "gemm" else 60):
        size = {dim: int((10**5 if dim == "k" else 5000) ** rng.random()) for dim in space.dims}
        if "filter" in size:
            most = 63 if name == "separable" else 31
            size |= {dim: int(rng.integers(most)) + 1 for dim in ("filter", "filter_width")}
            size |= {"channels": int(rng.integers(1, 5)), "border": number % 3}
        switches = {"axis", "a_transposed", "b_transposed"} & {*space.optional_dims}
        size |= {dim: int(rng.integers(2)) for dim in sorted(switches)}
        sized = space.size(size, space.dtypes[number % len(space.dtypes)])
        for each in devices:
            assert Problem(space, sized, each, "call").default, (sized, each.kind)


def test_a_search_of_a_stack_of_transposed_matrices_serves_the_call(device):
    size = "m=9,n=7,k=40,batch=6,a_transposed=1,b_repeats=2"
    result = tuner.search("gemm", device=device, size=size, objective="kernel", trials=2)
    assert all(trial.right for trial in result.trials), result
    a, b = RNG.random((2, 3, 40, 9), "f4"), RNG.random((3, 40, 7), "f4")
    gemm = tuner.load("gemm", device=device, exact=True)
    np.testing.assert_allclose(gemm(turned(a), b), turned(a) @ b, 1e-5)
