import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tuner import host
from tuner.host import run_together


@pytest.mark.parametrize("shape", [(), (5,), (3, 3_000_001), (9_000_001,), (1, 5_000_000)])
def test_copies_from_several_threads_are_whole(shape):
    source = np.random.default_rng(0).random(shape, np.float32)
    targets = [np.zeros(shape, np.float32) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda target: host.copy(target, source), targets))
    assert all(np.array_equal(target, source) for target in targets)


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_is_raised_only_when_no_job_runs_any_more(failing):
    ended, all_began = [], threading.Barrier(3)
    jobs = [lambda: (all_began.wait(), time.sleep(0.05), ended.append(True))] * 3
    jobs[failing] = lambda: (all_began.wait(), 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_together(jobs)
    assert len(ended) == 2
    assert run_together([lambda: 1, lambda: 2]) == [1, 2]


def test_any_array_has_an_address():
    plain = np.zeros(9, "i8")[1:]
    for array in (plain, plain.view("M8[s]"), np.broadcast_to(plain, (2, 8)), plain[::2]):
        assert host.address(array) == plain.ctypes.data


def test_a_team_copies_in_parts_and_passes_on_an_error(monkeypatch):
    monkeypatch.setattr(host, "COPIED_PART_BYTES", 1000)
    source, target = np.arange(90_000).reshape(300, 300), np.zeros((300, 300), int)
    with host.Team(3) as team:
        team.start_copy(target, source)
        team.wait()
        np.testing.assert_array_equal(target, source)
        team.start_copy(np.broadcast_to(0, (300, 300)), source)
        with pytest.raises(ValueError, match="read-only"):
            team.wait()


INTERRUPTED = """
import random, signal, time
import numpy as np
from tuner import host

signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
source, target, interrupts = np.ones((2, 2**20)), np.zeros((2, 2**20)), 0
while interrupts < 300:
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
        host.copy(target, source)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        interrupts += 1
        target[:, -1] = 0
        time.sleep(0.002)
        assert not target[:, -1].any()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It needs an interval timer")
def test_ctrl_c_neither_hangs_a_copy_nor_lets_it_go_on():
    done = subprocess.run([sys.executable, "-Pc", INTERRUPTED], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
