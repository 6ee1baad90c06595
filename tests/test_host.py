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
def test_an_error_is_raised_only_when_every_job_has_ended(failing):
    ended = []
    jobs = [lambda: (time.sleep(0.05), ended.append(True))] * 3
    jobs[failing] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run_together(jobs)
    assert len(ended) == 2
    assert run_together([lambda: 1, lambda: 2]) == [1, 2]


def test_any_array_has_an_address():
    plain = np.zeros(9, "i8")[1:]
    for array in (plain, plain.view("M8[s]"), np.broadcast_to(plain, (2, 8)), plain[::2]):
        assert host.address(array) == plain.ctypes.data


def test_copiers_end_their_copies_and_pass_on_an_error(monkeypatch):
    monkeypatch.setattr(host, "COPIED_PART_BYTES", 1000)
    source, target = np.arange(90_000).reshape(300, 300), np.zeros((300, 300), int)
    with pytest.raises(ValueError, match="read-only"), host.Copiers() as copiers:
        copiers.start(np.broadcast_to(0, (300, 300)), source)
        copiers.start(target, source)
    np.testing.assert_array_equal(target, source)
