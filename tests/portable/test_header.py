"""Headers for any size and any device, with this system's compiler, threads and driver."""

import subprocess

import numpy as np
import pytest
from headers import compiled, names_of, run_headers
from operations import problem_of
from support import DATA, TARGET, store

import tuner


@pytest.mark.skipif(not TARGET, reason="test_many_sizes.py does more")
def test_gemm_and_convolution_from_the_starter_results(device, tmp_path, monkeypatch, request):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    count, filters = request.config.getoption("--sizes") or 3, [3, 5, 9]
    any_size = {"size": "any", "device": device}
    tuner.export("gemm", out=tmp_path / "gemm.h", **any_size)
    tuner.export(
        "convolution", out=tmp_path / "convolution.h", include={"filter": filters}, **any_size
    )
    program = compiled(tmp_path, "c", (DATA / "any_size.c").read_text())
    words = [program, *map(str, [*names_of(device), count, *filters])]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60 + 20 * count)
    assert done.returncode == 0, done.stderr
    *calls, log = done.stdout.splitlines()
    assert len(calls) == 2 * count
    # Rusticl 22 counts local arrays twice, and then refuses some launches.
    assert log.strip() == "log:" or TARGET == "rusticl"
    for space, size, match in map(str.split, calls):
        assert match == tuner.best(space, device=device, size=size).match


def test_threads_copy_and_drive_chunks(device, db, tmp_path):
    size = (4099, 2100)
    problem = problem_of("add", device, size)
    for name, chunks in (("whole", 1), ("chunks", 4)):
        host = {"memory_in": "pinned", "memory_out": "map", "chunks": chunks}
        store(tmp_path / f"{name}.db", "add", device, size, ({"vec": 4, **host}, 1.0))
        request = {"device": device, "size": "any", "name": name, "db": tmp_path / f"{name}.db"}
        tuner.export("add", out=tmp_path / f"{name}.h", **request)
    a, b = np.random.default_rng(0).random((2, *size), np.float32)
    rounds = [{"a": a, "b": b}]
    for got in run_headers(tmp_path, "c++", problem, ["whole", "chunks"], rounds, True).values():
        np.testing.assert_array_equal(got, a + b)
