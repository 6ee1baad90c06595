import os
import shutil
import subprocess
import sys

import pytest
from operations import SPACES
from support import HELPERS

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(
        not shutil.which("oclgrind") and not os.environ.get("CI"),
        reason="Oclgrind is not installed",
    ),
]

RACE = """
import pyopencl as cl
context = cl.create_some_context(False)
source = "__kernel void race(__global int *x) { *x = get_global_id(0); }"
memory = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
cl.Program(context, source).build().race(cl.CommandQueue(context), (4,), (4,), memory).wait()
"""


def under_oclgrind(tmp_path, *arguments, options=()):
    log = tmp_path / "oclgrind.log"
    command = ["oclgrind", "--data-races", *options, "--log", log, sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout, log.read_text()


@pytest.mark.parametrize("name", SPACES)
def test_no_race_and_no_bad_access(tmp_path, name):
    printed, log = under_oclgrind(tmp_path, HELPERS / "operations.py", name)
    assert "checked on Oclgrind" in printed
    assert log == ""


@pytest.mark.parametrize("name", ["convolution", "separable", "elementwise", "reduce", "stencil"])
def test_no_race_and_no_bad_access_with_random_options(tmp_path, name):
    script = HELPERS / ("filters.py" if name in SPACES else "one_line.py")
    printed, log = under_oclgrind(tmp_path, script, name, "0", "40", "24")
    assert "checked on Oclgrind" in printed
    assert log == ""


@pytest.mark.parametrize(("seed", "count"), [(0, 10), (1, 90)])
def test_no_subscript_reads_outside_its_array(tmp_path, seed, count):
    # Oclgrind 21.10 miscomputes some optimised code on vectors.
    options = ["--build-options", "-cl-opt-disable"]
    arguments = map(str, (HELPERS / "subscripted.py", seed, count, 20))
    printed, log = under_oclgrind(tmp_path, *arguments, options=options)
    assert "checked on Oclgrind" in printed
    assert log == ""


def test_a_race_would_be_reported(tmp_path):
    assert "data race" in under_oclgrind(tmp_path, "-c", RACE)[1]


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(("name", "count"), [("gemm", 24), ("reduction", 8), ("transpose", 6)])
def test_no_race_and_no_bad_access_at_random_shapes(tmp_path, name, count, seed):
    script = HELPERS / "operations.py"
    printed, log = under_oclgrind(tmp_path, script, name, *map(str, (seed, count, 20)))
    assert "checked on Oclgrind" in printed
    assert log == ""


@pytest.mark.parametrize(("seed", "count"), [(0, 4), (1, 24)])
def test_no_race_and_no_bad_access_around_the_matrix_units(tmp_path, seed, count):
    printed, log = under_oclgrind(tmp_path, HELPERS / "matrix_units.py", str(seed), str(count))
    assert "checked on Oclgrind" in printed
    assert log == ""
