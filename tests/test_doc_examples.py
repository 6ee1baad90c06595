"""Follows the manual's pages as a reader does, who pastes each block in turn."""

import re
import shlex
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from support import ROOT

from tuner.cli.main import main

BLOCK = re.compile(r"(.*?)```(\w+)\n(.*?)```", re.S)
FILE_NAME = re.compile(r"Save [\w ]+ as `([\w.]+)`")
# A comment such as `# (300, 400)` after `print` is what that line prints.
PROMISE = re.compile(r"^print\(.*\)  # ([(\[].*)", re.M)


def run_command(words):
    """Returns the output. Searches are cut short, and lines that install or set up are skipped."""
    if words[0] in ("cc", "./main"):
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    if words[0] != "cltune" or "--" in words:
        return ""
    budget = ["--trials", "2"] if words[1] == "search" else []
    done = CliRunner().invoke(main, [*words[1:], *budget], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def slow(page, printed):
    return pytest.param(page, printed, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "convolution"),
        slow("docs/compare.md", "H100"),
        ("docs/install.md", "compute units"),
        ("docs/python.md", "gemm on NVIDIA H100"),
        slow("docs/kernels.md", "Wrote fast.cl"),
        slow("docs/lines.md", "heat"),
        slow("docs/operations.md", "(640,)"),
        slow("docs/c.md", "out[0] = 200"),
    ],
)
def test_the_examples_of_a_page_run(page, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.chdir(tmp_path)
    # The README leaves these two to its reader.
    arrays = {"image": np.ones((40, 50), np.float32), "weights": np.ones((3, 3), np.float32)}
    names = arrays if page == "README.md" else {}
    output = ""
    for prose, language, code in BLOCK.findall((ROOT / page).read_text()):
        if saved := FILE_NAME.search(prose):
            (tmp_path / saved[1]).write_text(code)
        elif language == "sh":
            commands = (shlex.split(line, comments=True) for line in code.splitlines())
            for words in filter(None, commands):
                # A header for any size is slow to export, so only the page that compiles one does.
                if "any" not in words or page == "docs/c.md":
                    output += run_command(words)
        elif language == "python":
            exec(code, names)
            shown = capsys.readouterr().out
            assert set(PROMISE.findall(code)) <= set(shown.splitlines())
            output += shown
    assert printed in output
