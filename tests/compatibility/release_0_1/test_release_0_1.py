"""Runs each program that was written against cltune 0.1.0."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize("name", sorted(path.stem for path in PROGRAMS.glob("use_*.py")))
def test_a_program_still_works(name, tmp_path):
    (tmp_path / "no_results").mkdir()
    private = {
        "CLTUNE_DB": str(tmp_path / "default.db"),
        "CLTUNE_RESULTS": str(tmp_path / "no_results"),
        "XDG_CONFIG_HOME": str(tmp_path / "config"),
    }
    done = subprocess.run(
        [sys.executable, PROGRAMS / f"{name}.py"],
        cwd=tmp_path,
        env={**os.environ, **private},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
