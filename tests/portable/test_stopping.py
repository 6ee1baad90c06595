"""A search that is killed or interrupted, or whose disk is full."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import (
    DATA,
    HANGING,
    MANY,
    TARGET,
    repeats,
    soak_except,
    sql,
    start,
    stored_trials,
    wait_until,
)

import tuner

pytestmark = pytest.mark.usefixtures("cpu")
needs_endless_loops = pytest.mark.skipif(TARGET == "rusticl", reason="llvmpipe ends every loop")

# Presses Ctrl-C in the console of another process.
PRESS = """
import ctypes, sys
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""
ON_WINDOWS = sys.platform == "win32"
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if ON_WINDOWS else {"process_group": 0}


def press_ctrl_c(process):
    if ON_WINDOWS:
        subprocess.run([sys.executable, "-c", PRESS, str(process.pid)], check=True)
    else:
        os.killpg(process.pid, signal.SIGINT)


def gone(processes):
    def dead(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(dead, processes))


def hanging_workers(search, db):
    wait_until(lambda: stored_trials(db) == 1)
    time.sleep(2.5)
    workers = psutil.Process(search.pid).children(recursive=True)
    assert workers
    return workers


@pytest.mark.parametrize("kills", [6] if TARGET else soak_except([20]))
def test_no_finished_trial_is_lost_to_kills(kills, db):
    script = (
        "import json, sys, tuner\n"
        "tuner.search(sys.argv[1], device='cpu', objective='kernel', trials=40,"
        " on_trial=lambda t: print(json.dumps(t.config, sort_keys=True), flush=True))"
    )
    moments, finished = random.Random(0), set()
    for kill in range(kills):
        command = [sys.executable, "-Pc", script, DATA / "many.py"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as search:
            # The first kills fall around the database's creation, the others among the trials.
            if kill < 3:
                wait_until(db.exists)
            else:
                finished.add(search.stdout.readline())
            time.sleep(moments.uniform(0, 0.02 if kill < 3 else 1.2))
            search.kill()
            finished |= {line for line in search.stdout if line.endswith("\n")}
        assert sql(db, "PRAGMA integrity_check") == [("ok",)]
        if finished:
            assert finished <= {f"{config}\n" for (config,) in sql(db, "SELECT config FROM trials")}
    assert len(finished) >= kills - 3
    assert not repeats(db)
    assert tuner.best(DATA / "many.py").match == "exact"


@needs_endless_loops
def test_no_worker_outlives_a_killed_search(db):
    with start(*HANGING) as search:
        workers = hanging_workers(search, db)
        search.kill()
    assert wait_until(lambda: gone(workers), seconds=10)


@needs_endless_loops
def test_ctrl_c_during_a_hang_shows_the_best_so_far(db):
    with start(*HANGING, "--json", "--timeout", "600", "--trials", "9", **OWN_CONSOLE) as search:
        workers = hanging_workers(search, db)
        press_ctrl_c(search)
        printed, messages = search.communicate(timeout=30)
    assert search.returncode == 130
    assert "Traceback" not in messages
    assert json.loads(printed)["best"]["config"] == {"HANG": 0}
    assert gone(workers)
    assert sql(db, "SELECT config, confirmed FROM best") == [('{"HANG": 0}', 0)]


@pytest.mark.skipif(not TARGET, reason="test_resume.py has a real limit on files")
def test_a_database_that_cannot_grow_keeps_every_finished_trial(db):
    """SQLite reports its limit on pages as it does a full disk."""
    script = (
        "import sqlite3, tuner.cli.main\n"
        "def limited(*given, connect=sqlite3.connect, **options):\n"
        "    connection = connect(*given, **options)\n"
        "    connection.execute('PRAGMA max_page_count = 21')\n"
        "    return connection\n"
        "sqlite3.connect = limited\n"
        "tuner.cli.main.main()"
    )
    command = [sys.executable, "-Pc", script, "search", *MANY, "--trials", "5000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "disk is full. Trials stored so far are kept" in done.stderr
    assert sql(db, "PRAGMA integrity_check") == [("ok",)]
    kept = stored_trials(db)
    assert kept > 5
    assert tuner.best(DATA / "many.py").match == "exact"
