"""gemm's matrix families. On an NVIDIA GPU (`--device gpu`) they run its real instructions."""

from dataclasses import replace

import numpy as np
import pytest
from matrix_units import as_nvidia, check_random_products
from operations import problem_of

import tuner
from tuner.measure import client
from tuner.measure.driver_queries import gives_exactly


@pytest.mark.soak
def test_random_configs_at_random_shapes(device, queue):
    check_random_products(device, queue, 1, 120 if device.compute_capability else 6, 300)


@pytest.mark.parametrize(
    ("capability", "families"),
    [
        (75, ["blocked", "blocked", "blocked"]),
        (86, ["mma", "blocked", "blocked"]),
        (90, ["wgmma", "blocked", "mma"]),
        (120, ["mma", "blocked", "mma"]),
    ],
)
def test_a_gpu_gets_only_its_own_instructions_and_float32_none(device, capability, families):
    for dtype, family in zip(("float16", "float32", "float64"), families, strict=True):
        problem = problem_of("gemm", as_nvidia(device, capability), "2000x3001x1000", dtype)
        assert problem.default["family"] == family
        tiles = {"tile_m": 2, "group_x": 64, "group_y": 2, "stages": 2}
        mma = {"family": "mma", **tiles, "depth": 16 if dtype == "float64" else 32}
        assert bool(problem.adapted(mma)) == (family != "blocked")


@pytest.mark.parametrize(("capability", "most"), [(90, 8192), (86, 2048)])
def test_no_float16_sum_on_the_matrix_units_is_long(device, capability, most):
    gpu = as_nvidia(device, capability)
    for m, k in [(2000, most), (2000, most + 8), (2000, 100_000), (64, 10**7)]:
        problem = problem_of("gemm", gpu, (m, m, k), "float16")
        assert problem.default["family"] in ("mma", "wgmma")
        (product,) = (x for x in problem.outline(problem.default).launches if x.kernel == "gemm")
        assert product.args[7] <= most
        assert bool(problem.adapted({**problem.default, "split_k": 0})) == (k == most)
    small = replace(gpu, max_buffer=2**29)
    assert problem_of("gemm", small, (8192, 8192, 20_000), "float16").default["family"] == "blocked"


def test_a_long_float16_product_passes_its_check(device):
    if device.compute_capability < 80:
        pytest.skip("It needs real matrix units")
    a = np.random.default_rng(0).random((1280, 40_000), "f4").astype("f2")
    gemm = tuner.load("gemm", device=device)
    wide = a.astype("f8")
    np.testing.assert_allclose(gemm(a, a.T), wide @ wide.T, 2**-11 + 1e-4)
    assert gemm.found.config["family"] in ("mma", "wgmma")


def test_a_driver_that_cannot_build_the_instructions_gets_other_kernels(device):
    if device.compute_capability:
        pytest.skip("This driver takes PTX")
    gpu = replace(as_nvidia(device), index=device.index)
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 128, 128)).astype("f2")
    gemm = tuner.load("gemm", device=gpu)
    np.testing.assert_array_equal(gemm(a, b), a @ b)
    assert (gemm.found.config["family"], gemm.found.config["local_tiles"]) == ("blocked", "double")


@pytest.mark.parametrize(("k", "error"), [(7, 0), (8, 1)])
def test_the_test_tells_a_wrong_result_and_runs_once(device, monkeypatch, k, error):
    problem = problem_of("gemm", device, (5, 6, k))
    a, b = (np.ones(buffer.shape, "f4") for buffer in problem.buffers[:2])
    arrays = {"a": a, "b": b, "out": a @ b}
    arrays["out"][-1, -1] += error
    assert gives_exactly(problem.space, problem.size, device, {}, arrays) == (not error)
    monkeypatch.setattr(client, "WorkerClient", None)
    assert gives_exactly(problem.space, problem.size, device, {}, arrays) == (not error)


@pytest.mark.parametrize(
    "limits",
    [
        {"compute_units": 132, "max_group_size": 1024, "local_memory": 49152},
        {"compute_units": 8, "max_group_size": 256, "local_memory": 32768, "architecture": "Other"},
    ],
)
def test_a_gpu_can_run_its_default_at_any_shape(device, limits):
    rng, gpu = np.random.default_rng(0), replace(as_nvidia(device), **limits)
    for number in range(600):
        lengths = 2 ** rng.uniform(0, 12.5, 3) // (8 if number % 2 else 1) + 1
        size = dict(zip("mnk", map(int, lengths * (8 if number % 2 else 1)), strict=True))
        size |= {f"{side}_transposed": int(rng.random() < 0.3) for side in "ab"}
        dtype = str(rng.choice(["float16", "float32", "float64"]))
        assert problem_of("gemm", gpu, size, dtype).default, (size, dtype)
