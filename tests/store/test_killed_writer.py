"""Lookups in what a writer leaves behind when it is killed."""

import os
import subprocess
import sys

import pytest
from headers import CC
from support import DATA, HELPERS, store

import tuner

WRITE = """
import os, pathlib, sys
from support import store
from tuner.measure.health import choose
device = choose("cpu")
os.environ["LIVE"] = sys.argv[1]
for size, vec in [("64x64", 4), ("32x32", 8)]:
    store(pathlib.Path(sys.argv[1], "x.db"), "add", device, size, ({"vec": vec}, 1.0))
del os.environ["LIVE"]
"""
LOOK_UP = """
import sys, tuner
for folder in sys.argv[1:]:
    found = tuner.best("add", device="cpu", size="64x64", db=folder + "/x.db")
    print(found.match, found.config["vec"])
"""


def contents(folder):
    """Without the log's index, which any reader may rebuild."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "x.db-shm"}


def looked_up(folders, folder_mode, file_mode):
    for folder in folders:
        for path in folder.iterdir():
            path.chmod(file_mode)
        folder.chmod(folder_mode)
    # Root ignores permissions unless it gives that power up.
    plain = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*plain, sys.executable, "-Pc", LOOK_UP, *folders]
    return subprocess.check_output(command, text=True).splitlines()


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="It needs LD_PRELOAD")
def test_lookups_work_after_a_kill_at_any_moment(device, tmp_path):
    live, killed, library = tmp_path / "live", tmp_path / "killed", tmp_path / "snapshots.so"
    live.mkdir()
    killed.mkdir()
    source = DATA / "killed_writer" / "snapshots.c"
    subprocess.run([*CC, "-shared", "-fPIC", source, "-o", library], check=True)
    own = {"LD_PRELOAD": str(library), "KILLED": str(killed), "PYTHONPATH": str(HELPERS)}
    subprocess.run([sys.executable, "-Pc", WRITE, live], env={**os.environ, **own}, check=True)
    folders = sorted(killed.glob("*/live"), key=lambda folder: folder.stat().st_mtime_ns)
    before = [*map(contents, folders)]
    assert {name for files in before for name in files} == {"x.db", "x.db-journal", "x.db-wal"}

    answers = looked_up(folders, 0o555, 0o444)
    assert looked_up(folders, 0o555, 0o644) == answers
    assert [*map(contents, folders)] == before
    assert looked_up(folders, 0o755, 0o444) == answers
    assert looked_up(folders, 0o755, 0o644) == answers
    # What was committed once stays.
    first = answers.index("exact 4")
    assert set(answers[first:]) == {"exact 4"}
    assert {answer.split()[0] for answer in answers[:first]} == {"default"}
    for folder in folders[::10]:
        store(folder / "x.db", "add", device, "16x16", ({"vec": 2}, 1.0))
        assert tuner.best("add", device=device, size="16x16", db=folder / "x.db").match == "exact"
