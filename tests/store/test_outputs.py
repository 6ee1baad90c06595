"""No command writes over one of its inputs."""

import shutil

import pytest
from support import DOUBLE, ROOT, store

import tuner

SPACE = """
from pathlib import Path
import numpy as np
import tuner
from sizes_of_mine import N

x = np.ones(N, np.float32)
space = tuner.define(
    source=Path("twice.cl"), kernel="twice", params={"WG": [16]}, global_size=N, local_size="WG",
    args=[tuner.Out(x.copy()), tuner.In(x), np.int32(N)], reference=lambda x: 2 * x,
)
Path("notes.txt").read_text()
if __name__ == "__main__":
    Path("plan.json").write_text(tuner.export(space, format="json").text)
"""


@pytest.fixture
def folder(device, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"m.py": SPACE, "sizes_of_mine.py": "N = 64", "notes.txt": "", "common.h": "// Mine."}
    for name, text in {**files, "twice.cl": '#include "common.h"\n' + DOUBLE}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link").symlink_to("m.py")
    (tmp_path / "hard link").hardlink_to("twice.cl")
    shutil.copy(min((ROOT / "results").glob("*.jsonl")), "team.jsonl")
    monkeypatch.setenv("CLTUNE_RESULTS", "team.jsonl")
    store(db, "m.py", device, None, ({}, 1))
    return tmp_path


def test_every_file_that_is_read_is_safe(folder):
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert len(before) == 9
    for path in before:
        with pytest.raises(tuner.RequestError, match="It is untouched"):
            tuner.report(path, space="m.py")
        for format in ("cl", "csv"):
            with pytest.raises(tuner.RequestError, match="It is untouched"):
                tuner.export("m.py", format=format, out=path.name)
    with pytest.raises(tuner.RequestError, match="is a file of the space twice"):
        tuner.load("m.py", record="twice.cl")
    with pytest.raises(tuner.RequestError, match="is a results file"):
        tuner.export("m.py", format="results", results="team.jsonl", out="team.jsonl")
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("name", ["main.c", "mine.HH", "other.cl", "script.py"])
def test_the_users_other_code_is_safe_and_exported_code_is_replaced(folder, name):
    mine = "// Mine.\n// Rewritten by cltune. Buffers must be aligned to 16 bytes.\nint mine;"
    (folder / name).write_text(mine)
    for write in (lambda: tuner.export("m.py", out=name), lambda: tuner.report(name)):
        with pytest.raises(tuner.RequestError, match="holds code that cltune did not write"):
            write()
    assert (folder / name).read_text() == mine
    for earlier in ("", "// Kernels of app for a CPU, rewritten by cltune.\n"):
        (folder / name).write_text(earlier)
        tuner.export("m.py", out=name)
    for format in ("cl", "c"):
        text = tuner.export("m.py", format=format, out=name).text
        assert (folder / name).read_text() == text


def test_earlier_outputs_can_be_written_again(folder):
    for name in ("plan.json", "plan.json", "team.jsonl"):
        tuner.export("m.py", format="results", out=name)
        assert '"space":"twice"' in (folder / name).read_text()
