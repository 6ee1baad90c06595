"""`best` and `export` for a device that has stored results and is not present."""

import pytest
from support import cltune, cltune_json, soak_except

import tuner


@pytest.mark.parametrize("missing", soak_except(["runtime", "library"], "library"))
def test_best_and_export_without_opencl(tmp_path, missing):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('libOpenCL.so.1: no such file')")
    variable = {"runtime": "OCL_ICD_VENDORS", "library": "PYTHONPATH"}[missing]
    env = {variable: str(tmp_path), "CLTUNE_STARTER_RESULTS": ""}
    unsearched = ["--space", "separable", "--size", "1000x1700x9"]
    found = cltune_json("best", *unsearched, "--device", "h100", env=env)
    assert (found["match"], found["device"]["name"]) == ("rule", "NVIDIA H100 80GB HBM3")
    one = cltune("export", "--space", "add", "--device", "h200", env=env).stdout
    assert "add for NVIDIA H200" in one
    several = ["--device", "h200", "--device", "xeon", "--size", "any"]
    notes = " ".join(cltune_json("export", "--space", "add", *several, env=env)["notes"])
    assert ("H200" in notes, "Xeon" in notes, "H100" in notes) == (True, True, False)
    assert "NVIDIA H200" in cltune("best", "--space", "add", env=env, status=1).stderr
    assert (
        "Several" in cltune("best", "--space", "add", "--device", "gpu", env=env, status=2).stderr
    )


def test_a_kind_means_a_device_that_is_here_and_a_stored_one_cannot_run(device, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    with pytest.raises(tuner.RequestError, match="No device matches"):
        tuner.best("add", device="apu")
    stored = tuner.best("add", device="h200").device
    if device.id != stored.id:
        with pytest.raises(tuner.RequestError, match="No device matches"):
            tuner.load("add", device=stored)
