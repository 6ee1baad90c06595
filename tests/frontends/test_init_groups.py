"""`init` on a source with several kernels."""

import tomllib

import numpy as np
import pytest
from support import ROOT

import tuner

# The kernels spell one length in three ways, and `scale` is two different things.
MIXED = """
kernel void smooth(global const float *u, global float *tmp, int height, int width, float scale)
{
    const int x = get_global_id(0), y = get_global_id(1);
    if (x < width && y < height)
        tmp[y * width + x] = scale * (u[y * width + x] + u[y * width + min(x + 1, width - 1)]);
}

kernel void store(global float *u, global const float *tmp, int count, int scale, uint step)
{
    const int i = get_global_id(0);
    if (i < count)
        u[i] = scale * tmp[i] + step;
}

kernel void halve(global float *u, float scale) { u[get_global_id(0)] *= scale; }
"""


def started(folder, source, device, **options):
    (folder / "k.cl").write_text(source)
    path = tuner.init(folder / "k.cl", device=device, **options)
    return path, tomllib.loads(path.read_text())


def test_kernels_share_buffers_sizes_and_scalars(device, tmp_path):
    path, guess = started(tmp_path, MIXED, device)
    assert guess["dims"].keys() == {"height", "width"}
    assert {name: (x["role"], x["shape"]) for name, x in guess["buffers"].items()} == {
        "u": ("inout", ["height", "width"]),
        "tmp": ("out", ["height", "width"]),
    }
    assert [*guess["scalars"]] == ["scale", "store_scale", "steps"]

    u = expected = np.random.default_rng(0).random((8, 16), np.float32)
    for step in range(3):
        right = np.pad(expected, ((0, 0), (0, 1)), mode="edge")[:, 1:]
        expected = 0.25 * (2 * 0.25 * (expected + right) + step)
    advance = tuner.load(path, device=device, config={})
    got, _ = advance(u, scale=0.25, store_scale=2, steps=3)
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_kernels_can_be_chosen_and_ordered(device, tmp_path):
    _, guess = started(tmp_path, MIXED, device, kernel="halve, store")
    assert [launch["kernel"] for launch in guess["launches"]] == ["halve", "store"]
    assert (guess["repeat"], guess["buffers"]["tmp"]["role"]) == ("steps", "in")


def test_a_buffer_is_large_enough_for_each_kernel(device, tmp_path):
    source = """
    kernel void fill(global float *x, int n) { int i = get_global_id(0); if (i < n) x[i] = i; }
    kernel void pair(global const float *x, global float *y, int n)
    { int i = get_global_id(0); if (i < n) y[i] = x[i] + x[i + 1]; }
    """
    _, guess = started(tmp_path, source, device)
    assert guess["buffers"]["x"] == {
        "role": "inout",
        "dtype": "float32",
        "shape": ["max(n, n + 1)"],
    }


@pytest.mark.soak
def test_the_file_for_a_solver_tunes_as_it_is(device, tmp_path):
    path, guess = started(tmp_path, (ROOT / "examples" / "fdtd.cl").read_text(), device)
    assert guess["launches"][2]["args"] == ["ez", "height", "width", "iteration"]
    field = {"role": "inout", "dtype": "float32", "shape": ["height", "width"]}
    assert guess["buffers"] == dict.fromkeys(["hx", "hy", "ez"], field)
    assert guess["dims"] == {"height": 1024, "width": 1024}
    result = tuner.search(path, device=device, objective="kernel", trials=4, size="64x64")
    assert result.counts.keys() <= {"ok", "slow"}
    assert list(result.best.launch_ms) == ["update_h", "update_e", "add_source"]
