"""Runs each program of each release, as a user would: in a process and a folder of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = sorted(Path(__file__).parent.glob("release_*/programs/use_*.py"))


def release_of(program):
    return program.parents[1].name


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: f"{release_of(path)}-{path.stem}")
def test_a_program_still_works(program, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("CLTUNE_")}
    env["CLTUNE_DB"] = str(tmp_path / "default.db")
    env["XDG_CONFIG_HOME"] = str(tmp_path / "config")
    if release_of(program) == "release_0_1":
        env["CLTUNE_STARTER_RESULTS"] = "0"
    command = [sys.executable, program]
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
