"""Each example tunes, and then calls its winner at other sizes and compares the results."""

import re
import runpy
import shutil
from functools import partial

import numpy as np
import pytest
from support import ROOT, cltune, cltune_json

import tuner

EXAMPLES = ROOT / "examples"


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "last_words"),
    [
        ("heat", "3 steps of 0.01"),
        ("fdtd", "500 steps in one call"),
        ("csr", "(40000, 9) with"),
        ("nbody", "777 bodies"),
        ("sharpen", "amount 2: the contrast grew"),
        ("compact", "values are above 2"),
    ],
)
def test_an_example_tunes_and_calls(device, strategies, monkeypatch, capsys, name, last_words):
    monkeypatch.setattr(tuner, "search", partial(tuner.search, device=device, memory=strategies))
    monkeypatch.setattr(tuner, "load", partial(tuner.load, device=device))
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    print(printed)
    assert last_words in printed.splitlines()[-1]
    assert "wrong" not in printed
    assert "weak" not in printed


@pytest.mark.soak
def test_the_edges_of_a_photograph(device, monkeypatch, capsys):
    monkeypatch.setattr(tuner, "load", partial(tuner.load, device=device))
    runpy.run_path(str(EXAMPLES / "edges.py"), run_name="__main__")
    assert "of the pixels are edges" in capsys.readouterr().out


@pytest.mark.soak
def test_the_camera_pipeline_agrees_with_opencv(device, strategies, monkeypatch, capsys):
    pytest.importorskip("cv2")
    monkeypatch.setattr(tuner, "search", partial(tuner.search, device=device, memory=strategies))
    monkeypatch.setattr(tuner, "load", partial(tuner.load, device=device))
    runpy.run_path(str(EXAMPLES / "camera.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert len(re.findall("at most [01] from OpenCV", printed)) == 7
    assert "wrong" not in printed


@pytest.mark.soak
def test_a_kernel_goes_from_init_to_its_winner_with_no_python(device, strategies, tmp_path):
    shutil.copy(EXAMPLES / "gamma.cl", tmp_path)
    assert "cltune search --space" in cltune("init", tmp_path / "gamma.cl").stdout
    request = ["--space", tmp_path / "gamma.toml", "--device", device.index, "--size", 50_000]
    found = cltune_json("search", *request, "--trials", 4, "--memory", ",".join(strategies))
    assert found["trials"].keys() <= {"ok", "slow"}
    assert found["best"]["config"].keys() >= {"local_x", "ITEMS", "BY_LOGARITHM"}
    header = cltune("export", *request, "--exact").stdout
    assert "const float *x_array, float gain_value, float exponent_value)" in header
    x = np.linspace(0.1, 2, 1234, dtype=np.float32)
    gamma = tuner.load(tmp_path / "gamma.toml", device=device)
    np.testing.assert_allclose(gamma(x, gain=3, exponent=2.2), 3 * x**2.2, rtol=1e-5)
