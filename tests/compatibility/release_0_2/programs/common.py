"""What the programs share."""

import json
import os
import sqlite3
import subprocess
import sysconfig
from contextlib import closing
from pathlib import Path

import numpy as np

import tuner

HERE = Path(__file__).parent
FILES = HERE.parent / "files"
DAMP, SCALE, TABLE = HERE / "damp.py", HERE / "scale.toml", HERE / "table.csv"

SAXPY = """
__kernel void saxpy(__global float *y, __global const float *x, float a, int n)
{
    const int i = get_global_id(0);
    if (i < n)
        y[i] += a * x[i] + BROKEN;
}
"""


def saxpy():
    x, y = np.linspace(1, 2, 2000, dtype=np.float32).reshape(2, 1000)
    return {
        "source": SAXPY,
        "kernel": "saxpy",
        "args": [tuner.InOut(y), tuner.In(x), tuner.Scalar("a", np.float32(3)), "n"],
        "params": {"WG": [16, 64], "BROKEN": [0, 1]},
        "dims": {"n": 1000},
        "global_size": "n",
        "local_size": "WG",
        "reference": lambda y, x, a: y + a * x,
    }


def damped(x):
    """What damp.py computes."""
    return x * 0.99**100


def two_cpus():
    """Makes PoCL list two devices of one model. Call it before OpenCL starts."""
    os.environ |= {"POCL_DEVICES": "pthread basic", "POCL_MAX_PTHREAD_COUNT": "1"}
    basic, threaded = (device for device in tuner.devices() if "Portable" in device.driver)
    # The basic device works in the caller's thread, so the other one must start first.
    return threaded, basic


def sql(path, query, values=()):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.row_factory = lambda cursor, row: dict(sqlite3.Row(cursor, row))
        return connection.execute(query, values).fetchall()


def has(thing, names):
    """Each name is a key of a JSON object, or an attribute of anything else."""
    for name in names.split():
        assert name in thing if isinstance(thing, dict) else hasattr(thing, name), name


def raised(kind, function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except kind as error:
        return error
    raise AssertionError(f"{function} did not raise {kind.__name__}")


def cltune(words, *more, status=0):
    command = [Path(sysconfig.get_path("scripts")) / "cltune", *words.split(), *more]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, (command, done.stderr)
    return done.stdout


def cltune_json(words, *more, status=0):
    return json.loads(cltune(words, *more, "--json", status=status))
