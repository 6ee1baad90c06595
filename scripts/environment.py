"""Creates .venv with cltune in it, on any system. The scripts setup, run and test use it."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")

_HAS_WORKING_DEVICE = """
import sys, tuner
try:
    sys.exit(all(device.fault for device in tuner.devices()))
except tuner.CltuneError:
    sys.exit(1)"""


def set_up(extras: str) -> None:
    if not any(PYTHON.parent.glob("pip*")):
        _create(os.environ.get("PYTHON") or sys.executable)
    installed = VENV / f"installed-{extras}"
    if (
        not installed.exists()
        or installed.stat().st_mtime < (ROOT / "pyproject.toml").stat().st_mtime
    ):
        _say("Installing cltune into .venv")
        _run(
            PYTHON,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--editable",
            f".[{extras}]" if extras else ".",
        )
        installed.touch()
    # Elsewhere, cltune itself names the runtime to install.
    if shutil.which("apt-get"):
        _install_packages(for_tests="dev" in extras)


def become(*arguments: str) -> NoReturn:
    """Runs the environment's Python in place of this one."""
    command = [str(PYTHON), "-P", *arguments]
    if sys.platform != "win32":
        os.execv(PYTHON, command)
    # Windows has no exec. The child gets each Ctrl-C too, and must be left to finish.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


def _create(python: str) -> None:
    if not _works(python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"):
        sys.exit(f"cltune needs Python 3.11 or later, which {python} is not. Set PYTHON to one.")
    if not _works(python, "-c", "import ensurepip"):
        _apt_install("Python's venv module is missing.", f"{Path(python).name}-venv")
    _run(python, "-m", "venv", VENV)


def _install_packages(for_tests: bool) -> None:
    if not _works(PYTHON, "-c", _HAS_WORKING_DEVICE):
        _apt_install("No working OpenCL runtime was found.", "pocl-opencl-icd")
    if not for_tests:
        return
    if not _works("c++", "-x", "c++", "-E", "-include", "CL/cl.h", os.devnull):
        _apt_install("The tests build exported headers.", "g++", "ocl-icd-opencl-dev")
    if not (shutil.which("chromium") or shutil.which("google-chrome")):
        try:
            _apt_install("A test opens the report in a browser.", "chromium")
        except SystemExit:
            _say("Install Chromium or Chrome for that test.")


def _apt_install(reason: str, *packages: str) -> None:
    _say(f"{reason} Installing {' and '.join(packages)}.")
    _run(ROOT / "scripts" / "apt-install", *packages)


def _works(*command: "str | Path") -> bool:
    return (
        bool(shutil.which(command[0]))
        and not subprocess.run(command, capture_output=True).returncode
    )


def _run(*command: "str | Path") -> None:
    # Standard output belongs to the command that follows.
    if status := subprocess.call(command, cwd=ROOT, stdout=sys.stderr):
        sys.exit(status)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
