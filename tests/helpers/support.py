import json
import os
import sqlite3
import subprocess
import sys
import time
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np

import tuner
from tuner.frontends import catalog
from tuner.space.problem import Problem
from tuner.store.database import writing
from tuner.store.writer import SearchWriter
from tuner.trial import Timing, Trial

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
HELPERS = Path(__file__).parent
# With -P, an installed cltune is not hidden by the checkout in the current folder.
CLTUNE = [sys.executable, "-P", "-m", "tuner"]
MANY = ["--device", "cpu", "--space", str(DATA / "many.py"), "--objective", "kernel"]
HANGING = ["--device", "cpu", "--space", str(DATA / "hanging.py"), "--objective", "kernel"]
# Set by scripts/target.
TARGET = os.environ.get("CLTUNE_TEST_TARGET", "")
# Ends the variants that hang. CI runs two targets at once, which can make a compile take 4 s.
TIMEOUT = 10 if TARGET else 4

DOUBLE = """
__kernel void twice(__global float *y, __global const float *x, int n)
{
    const int i = get_global_id(0);
    if (i < n)
        y[i] = 2 * x[i];
}
"""


def soak_except(values, *everyday):
    """Parameters of a sweep, of which the everyday suite runs only some."""
    # Scripts import this module too, and should not pay for pytest.
    import pytest

    return [x if x in everyday else pytest.param(x, marks=pytest.mark.soak) for x in values]


def doubling(n=1000, **changes):
    """The arguments of `define` for a kernel that doubles an array."""
    x = np.random.default_rng(1).random(n, np.float32) + 1
    return {
        "source": DOUBLE,
        "kernel": "twice",
        "args": [tuner.Out(np.empty_like(x)), tuner.In(x), np.int32(n)],
        "params": {"WG": [16, 64]},
        "global_size": (n,),
        "local_size": lambda WG: (WG,),
        "reference": lambda x: 2 * x,
        **changes,
    }


def tune(n=1000, **changes):
    return tuner.tune(
        **doubling(n, **{"device": "cpu", "objective": "kernel", "trials": 50, **changes})
    )


def delaying(*delays):
    """Changes to `doubling` for configs that differ only in `DELAY`. See `script_times`."""
    return {"params": {"DELAY": delays}, "local_size": 50}


def by_delay(values):
    return 1 + values["DELAY"] / 100


def faulty(faults, n=1009, **options):
    x = np.random.default_rng(0).random(n, np.float32) + 1
    tile = tuner.Local(lambda FAULT: 2**30 if FAULT == "huge_tile" else 64)
    counts = tuner.InOut(np.arange(n, dtype=np.int32))
    return tuner.tune(
        source=DATA / "faults.cl",
        kernel="twice",
        args=[tuner.Out(np.empty_like(x)), tuner.In(x), counts, tile, np.int32(n)],
        params={"FAULT": faults},
        global_size=n,
        local_size=64,
        reference=lambda x, z: (2 * x, z + 1),
        **{"device": "cpu", "objective": "kernel", "trials": 99, "timeout": TIMEOUT, **options},
    )


def store(db, space, device, size, *timed, objective="call", dtype=None):
    """Writes a search as if `device` had run it. `timed` pairs changes to the baseline with ms.

    That may be the ms of the three phases.
    """
    space = catalog.resolve(space)
    problem = Problem(space, space.size(size, dtype), device, objective)
    trials = [
        Trial.timed(
            {**problem.baseline, **changes},
            "ok",
            [Timing(*ms if isinstance(ms, tuple) else (0, ms, 0))],
        )
        if ms
        else Trial({**problem.baseline, **changes}, "wrong")
        for changes, ms in timed
    ]
    with writing(db) as opened:
        writer = SearchWriter(opened, problem, fresh=False, timeout=30)
        for trial in trials:
            writer.add(trial)
        winner = min(trials, key=Trial.ms)
        writer.add_run_off([winner], winner.config)


def statuses(result, name):
    """Noise can make any right config `slow`, so that counts as `ok`."""
    return {t.config[name]: "ok" if t.right else t.status for t in result.trials}


def pretending(tick_ns=0, **facts):
    """The environment in which the driver has another timer, or says other things of its device."""
    return {
        "PYTHONPATH": str(DATA / "other_driver"),
        "PRETEND_FACTS": json.dumps(facts),
        "PRETEND_TICK_NS": str(tick_ns),
    }


def cltune(*arguments, status=0, env=None):
    """Runs the command in this process. With `env`, even an empty one, it gets a new process."""
    words = [*map(str, arguments)]
    if env is None:
        done = _in_this_process(words)
    else:
        done = subprocess.run(
            [*CLTUNE, *words], capture_output=True, text=True, env=os.environ | env, timeout=300
        )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def _in_this_process(words):
    from click.testing import CliRunner

    from tuner.cli.main import main

    with warnings.catch_warnings(record=True) as caught:
        ended = CliRunner().invoke(main, words, catch_exceptions=False, prog_name="cltune")
    # A process would print its warnings.
    warned = "".join(f"Warning: {each.message}\n" for each in caught)
    return subprocess.CompletedProcess(words, ended.exit_code, ended.stdout, warned + ended.stderr)


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*CLTUNE, "search", *arguments], **pipes, **options)


def cltune_json(*arguments, **options):
    return json.loads(cltune(*arguments, "--json", **options).stdout)


def sql(path, query, *values):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query, values).fetchall()


def repeats(db):
    return sql(db, "SELECT config FROM trials GROUP BY search_id, config HAVING count(*) > 1")


def stored_trials(path):
    try:
        return sql(path, "SELECT count(*) FROM trials")[0][0] if path.exists() else 0
    except sqlite3.OperationalError:
        return 0


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())
