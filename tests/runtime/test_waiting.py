"""An application never hangs, and never reads a database that is changing."""

import signal
import subprocess
import sys
import time

import pytest
from support import HANGING, HELPERS, sql, start, store, stored_trials, wait_until

from tuner.store.database import reading


def printed(script):
    command = [sys.executable, "-c", f"import numpy as np, tuner\n{script}"]
    done = subprocess.run(
        ["timeout", "-sKILL", "40", *command], cwd=HELPERS, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


FORKING = """
import multiprocessing
one = np.ones((8, 8), "f4")
def work(add):
    try:
        return float((add or tuner.load("add", device="cpu"))(one, one).max())
    except tuner.CltuneError as error:
        return str(error)
def in_a_fork(add=None):
    child = multiprocessing.get_context("fork").Process(target=lambda: print(work(add), flush=True))
    child.start()
    child.join()
in_a_fork()
tuner.best("add")
in_a_fork()
add = tuner.load("add", device="cpu")
print(work(add), flush=True)
in_a_fork(add)
"""


@pytest.mark.soak
def test_a_forked_process_gets_a_result_or_is_told_to_spawn(device, db):
    store(db, "add", device, "8x8", ({}, 1.0))
    before, after_lookup, parent, after_load = printed(FORKING).splitlines()
    assert before == parent == "2.0"
    assert all("spawn" in line for line in (after_lookup, after_load))


@pytest.mark.soak
def test_an_application_does_not_wait_for_a_suspended_search(db):
    script = (
        "from support import doubling\n"
        "for tune in (None, 0.5):\n"
        "    twice = tuner.load(tuner.define(**doubling()), device='cpu', tune=tune)\n"
        "    print(twice(np.ones(1000, 'f4')).max(), twice.found.match)"
    )
    with start(*HANGING, "--timeout", "600", "--trials", "9") as search:
        try:
            wait_until(lambda: stored_trials(db) == 1)
            # By now it holds its turn for a variant that hangs.
            time.sleep(1)
            search.send_signal(signal.SIGSTOP)
            assert printed(script).split() == ["2.0", "default", "2.0", "exact"]
        finally:
            search.kill()


def test_a_reader_stays_whole_while_a_search_starts_to_write(device, db):
    store(db, "add", device, "8x8", ({}, 1.0))
    assert [path.name for path in db.parent.iterdir()] == [db.name]
    with reading(db) as reader:
        assert reader.execute("SELECT count(*) FROM searches").fetchall() == [(1,)]
        for height in range(3):
            store(db, "add", device, f"{9 + height}x8", ({}, 1.0))
        counts = "SELECT (SELECT count(*) FROM searches), (SELECT count(*) FROM trials)"
        assert reader.execute(counts).fetchall() == sql(db, counts) == [(4, 4)]
    assert [path.name for path in db.parent.iterdir()] == [db.name]


def test_a_fork_is_noticed_though_nothing_of_cltune_was_used_before():
    script = (
        "import os, tuner\n"
        "if not os.fork():\n"
        "    from tuner.system import machine\n"
        "    os._exit(machine.forks())\n"
        "print(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    assert subprocess.check_output([sys.executable, "-Pc", script], text=True) == "1\n"
