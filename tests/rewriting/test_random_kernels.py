"""Variants give what the kernel as written gives, with no verification in between."""

import os
import shutil
import subprocess
import sys

import pytest
import random_kernels
from support import soak_except


@pytest.mark.parametrize("seed", soak_except(range(40), 1))
def test_random_variants_equal_the_kernel_as_written(device, queue, seed):
    assert len(random_kernels.check(seed, 4, device, queue)) == 4


@pytest.mark.soak
@pytest.mark.skipif(
    not shutil.which("oclgrind") and not os.environ.get("CI"), reason="Oclgrind is not installed"
)
def test_no_race_and_no_stray_access(tmp_path):
    log = tmp_path / "oclgrind.log"
    # Optimised, -((a > 0) & (b > 0)) on vectors gives 255 in Oclgrind 21.10.
    command = ["oclgrind", "--data-races", "--build-options", "-cl-opt-disable", "--log", log]
    command += [sys.executable, random_kernels.__file__]
    done = subprocess.run([*command, "300", "25", "4"], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "100 variants checked on Oclgrind" in done.stdout
    assert log.read_text() == ""
