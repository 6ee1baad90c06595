import os
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from tuner import folders
from tuner.space.source import TemplateSource
from tuner.system import machine, shell
from tuner.system.processes import ReadWriteLock
from tuner.system.shared_memory import SharedMemory

HOLD = """
import sys, threading
from tuner.system.processes import ReadWriteLock
with ReadWriteLock("test", threading.Event()).shared():
    print(flush=True)
    sys.stdin.read()
"""


def test_readers_share_a_lock_and_a_killed_one_gives_it_back():
    no_waiting = threading.Event()
    no_waiting.set()
    lock = ReadWriteLock("test", no_waiting)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Pc", HOLD], **pipes) as reader:
        reader.stdout.readline()
        with lock.shared():
            pass
        with pytest.raises(CancelledError), lock.exclusive():
            pass
        reader.kill()
    deadline = threading.Timer(30, no_waiting.set)
    no_waiting.clear()
    deadline.start()
    with lock.exclusive():
        deadline.cancel()


def test_shared_arrays_are_apart_and_read_only():
    memory = SharedMemory()
    arrays = [memory.allocate((3, 1001), np.dtype(np.uint8)) for _ in range(2)]
    for value, array in enumerate(arrays):
        array.open(writable=True)[:] = value + 1
    assert [set(array.open().flat) for array in arrays] == [{1}, {2}]
    assert not arrays[0].open().flags.writeable
    memory.close()


def test_quoted_words_come_back():
    words = ["plain", "n=1,m=2", r"C:\My Files\né\tiles", "it's", ""]
    assert shell.split(shell.join(words)) == words


@pytest.mark.parametrize(
    ("system", "runtime"),
    [("linux", "pocl-opencl-icd"), ("win32", "Intel CPU Runtime"), ("darwin", "part of macOS")],
)
def test_each_system_is_told_of_its_own_runtimes(monkeypatch, system, runtime):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        advice = machine.runtime_advice()
    assert runtime in advice
    assert ("apt-get" in advice) == (system == "linux")


def test_a_compiled_template_that_is_older_than_a_new_install_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cache_folder", lambda: tmp_path)
    template = folders.TEMPLATES / "kernels" / "sums.mako"
    first = TemplateSource(template, [], "").render({}, {})
    (module,) = tmp_path.rglob("*.py")
    module.write_text("raise SystemExit('outdated')")
    os.utime(module, (10**9, 10**9))
    assert TemplateSource(template, [], "").render({}, {}) == first
    assert "outdated" not in module.read_text()
    assert not list(module.parent.glob(".*"))
