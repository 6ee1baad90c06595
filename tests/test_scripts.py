import re
import subprocess
import sys
from dataclasses import replace

import pytest
from support import ROOT

from tuner.store import results_file


def test_windows_commands_name_a_version_so_that_the_launcher_ignores_the_shebang():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    pages.remove(ROOT / "CHANGELOG.md")
    text = "\n".join(page.read_text() for page in pages)
    commands = re.findall(r"(?:^ *|`)py (.*?)(scripts\\\w+)", text, re.M)
    assert {options for options, _ in commands} == {"-3 "}
    for _, script in commands:
        compile((ROOT / script.replace("\\", "/")).read_text(), script, "exec")


@pytest.mark.soak
def test_recording_replaces_only_what_is_outdated(tmp_path):
    def record(space):
        options = ["--device", "cpu", "--space", space, "--scale", "0.1", "--folder", tmp_path]
        command = [sys.executable, ROOT / "scripts" / "record_results.py", *options]
        subprocess.run(command, check=True, capture_output=True)
        (file,) = tmp_path.glob("*.jsonl")
        return file, results_file.read(file)

    def fingerprints(results):
        return sorted((x.space, x.fingerprint) for x in [*results.searches, *results.rules])

    file, first = record("histogram")
    assert (len(first.searches), len(first.rules)) == (1, 1)
    text = file.read_text()
    assert record("histogram")[0].read_text() == text

    outdated = [replace(rule, fingerprint="older") for rule in first.rules]
    file.write_text(results_file.render(replace(first, rules=outdated)))
    assert ("histogram", "older") in fingerprints(record("add")[1])
    last = fingerprints(record("histogram")[1])
    assert (len(last), last[2:]) == (4, fingerprints(first))
