"""Runs Debian's MinGW from under Wine: give `gcc` or `g++`, and then relative paths."""

import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

command = shlex.join([f"x86_64-w64-mingw32-{sys.argv[1]}", "-static", *sys.argv[2:]])
status = Path("compiler.status")
status.unlink(missing_ok=True)
# Wine starts a Linux program, but gives no handle to wait for.
script = f"PATH=/usr/bin:/bin {command} 2>compiler.log; echo $? >status; mv status {status}"
with suppress(OSError):
    subprocess.Popen(["/bin/sh", "-c", script])
deadline = time.monotonic() + 200
while not status.exists() and time.monotonic() < deadline:
    time.sleep(0.05)
sys.stderr.buffer.write(Path("compiler.log").read_bytes())
sys.exit(int(status.read_text()))
