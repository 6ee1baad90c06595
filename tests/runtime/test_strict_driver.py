"""Runs the tests of tests/data/strict_driver, and others, on a driver that forgives nothing."""

import os
import subprocess
import sys

import pytest
from headers import CC
from support import DATA, ROOT

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(sys.platform != "linux", reason="The layer is for Linux"),
]
CASES, KEPT = "tests/data/strict_driver/cases.py", "tests/runtime/test_kept_arrays.py"


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    library = tmp_path_factory.mktemp("layer") / "strict.so"
    source = DATA / "strict_driver" / "layer.c"
    subprocess.run([*CC, "-shared", "-fPIC", source, "-o", library], check=True)
    return str(library)


@pytest.mark.parametrize(
    ("settings", "tests"),
    [
        ({}, [CASES, KEPT, "-k", "cases or plain or in_place or fork"]),
        ({"STRICT_WRAPS": "none"}, [CASES, "-k", "streams_arrays or image or header"]),
        ({"STRICT_FORK": "absent"}, [KEPT, "-k", "fork", "--memory=map,pinned"]),
    ],
    ids=["plain", "no_wraps", "absent_after_fork"],
)
def test_on_a_strict_driver(layer, tmp_path, settings, tests):
    command = [sys.executable, "-m", "pytest", "-qs", "-m", "", f"--basetemp={tmp_path}", *tests]
    env = {**os.environ, "OPENCL_LAYERS": layer, **settings}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
