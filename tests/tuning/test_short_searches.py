"""What keeps a search short: shared workers, a kept reference, and the two early ends."""

import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from several import as_kind
from support import DATA, DOUBLE, by_delay, delaying, tune

import tuner
from tuner.measure import checker, client, health
from tuner.measure.client import WorkerPool
from tuner.system.machine import cache_folder
from tuner.trial import Timing, Trial
from tuner.tuning import explore
from tuner.tuning.explore import Plateau


@pytest.mark.soak
def test_the_searches_of_a_command_share_their_workers(monkeypatch, new_workers):
    started, start = [], client.WorkerClient.__init__
    monkeypatch.setattr(
        client.WorkerClient, "__init__", lambda *given: started.append(1) or start(*given)
    )
    results = tuner.search_many(
        ["add", DATA / "many.py"], devices="cpu", objective="kernel", trials=1, sizes=None
    )
    assert [result.best.right for result in results.searches] == [True, True]
    assert len(started) == 1


def test_workers_that_opened_a_broken_device_do_not_serve_the_next(
    device, monkeypatch, new_workers
):
    broken = replace(as_kind(device, "dgpu"), position=(0, 99))
    monkeypatch.setattr(health, "list_devices", lambda: [broken, device])
    result = tune(device=None)
    assert (result.device, result.best.right) == (device, True)


def test_a_pool_replaces_workers_that_have_another_device(device, new_workers):
    with WorkerPool("kernel", 1) as pool:
        assert pool.builds_on(device)
        assert not pool.builds_on(replace(device, position=(0, 99)))


def test_a_small_device_gets_no_more_contexts_than_it_has_room_for(
    device, monkeypatch, new_workers
):
    opened, open_early = [], client.WorkerThread.open_early
    monkeypatch.setattr(
        client.WorkerThread, "open_early", lambda *given: opened.append(1) or open_early(*given)
    )
    with WorkerPool("kernel", 2) as pool:
        assert pool.builds_on(replace(device, global_memory=2**31))
    assert len(opened) == 1


def test_a_worker_starts_without_mako():
    program = "import sys, tuner.measure.worker; print(*sys.modules)"
    assert "mako" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()


@pytest.mark.soak
def test_a_resumed_search_computes_a_slow_reference_only_for_its_run_off(monkeypatch, tmp_path):
    monkeypatch.setattr(checker, "_WORTH_KEEPING_SECONDS", 0.1)
    log, factor = tmp_path / "calls", tmp_path / "factor"

    def reference(x):
        time.sleep(0.11)
        with log.open("a") as file:
            file.write(".")
        return float(factor.read_text()) * x

    def calls(**changes):
        log.write_text("")
        result = tune(reference=reference, params={"WG": [8, 16, 32, 64]}, trials=1, **changes)
        assert result.trials[0].right
        return len(log.read_text())

    factor.write_text("2")
    assert (calls(), calls()) == (2, 1)
    for file in (cache_folder() / "references").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert calls() == 2
    # No key can tell that the file has changed. The kept reference must not hide that.
    factor.write_text("3")
    with pytest.raises(tuner.CltuneError, match="No config worked"):
        calls()


def test_a_plateau_needs_as_many_trials_as_its_last_gain_did():
    def stop_after(times):
        plateau = Plateau()
        for count, ms in enumerate(times, 1):
            plateau.add(Trial.timed({}, "ok", [Timing(0, ms, 0)]) if ms else Trial({}, "wrong"))
            if plateau.is_reached:
                return count
        return None

    assert stop_after([2, *[1.99] * 500]) == 101
    assert stop_after([*[3] * 90, *[2] * 60, *[1] * 500]) == 302
    assert stop_after(2 * 0.999 ** np.arange(500)) is None
    assert stop_after([None] * 500) is None


def test_only_a_search_without_a_budget_ends_early(monkeypatch):
    monkeypatch.setattr(explore, "_LEAST_PATIENCE", 3)
    monkeypatch.setattr(explore, "_GAIN", 1000)
    many = {"params": {"WG": range(1, 11)}, "local_size": None, "source": DOUBLE}
    early = tune(**many, trials=None)
    assert 4 <= len(early.trials) < 10
    assert "It ended early" in early.details()
    assert len(tune(**many, trials=9, fresh=True).trials) == 9


def test_a_run_off_ends_once_it_is_decided(script_times, monkeypatch):
    monkeypatch.setattr(explore.Budget, "run_off_seconds", 600)
    script_times(by_delay)
    result = tune(**delaying(10, 0))
    assert [len(trial.samples) for trial in result.finalists] == [12, 12]
