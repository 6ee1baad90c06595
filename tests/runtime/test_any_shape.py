"""What a call gets at a size that nobody tuned, and what it costs to get there."""

import gc
import json
import subprocess
import sys
import weakref
from dataclasses import replace
from itertools import permutations

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from calls import skip_checks
from support import DATA, sql, store

import tuner
from tuner.frontends import catalog
from tuner.opencl import queue_runner
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.store.database import writing
from tuner.store.writer import add_rule

SPLIT = {
    "product": ["height"],
    "at_most": 64,
    "then": {"configs": [0, 1]},
    "else": {"configs": [1]},
}


def store_rule(db, device, sizes="height=1..999,width=1..999", objective="kernel", vecs=(2, 8)):
    space = catalog.resolve("add")
    problem = Problem(space, space.size(), device, objective)
    configs = [
        {**problem.baseline, "vec": vecs[0], "group": 512},
        {**problem.baseline, "vec": vecs[1]},
    ]
    with writing(db) as opened:
        add_rule(opened, problem, Rule(sizes, configs, SPLIT, 0.9))


def test_a_rule_comes_after_an_exact_result_and_before_the_nearest(device, db):
    def asked(size, on=device):
        found = tuner.best("add", device=on, size=size)
        return found.match, found.config["vec"]

    store(db, "add", device, "30x30", ({"vec": 16}, 1.0))
    store_rule(db, device)
    assert [asked(s) for s in ("30x30", "31x30", "65x9")] == [
        ("exact", 16),
        ("rule", 2),
        ("rule", 8),
    ]
    assert asked("31x30", replace(device, max_group_size=256)) == ("rule", 8)
    store_rule(db, device, "height=20..40,width=20..40", vecs=(4, 1))
    assert [asked("31x30"), asked("31x300")] == [("rule", 4), ("rule", 2)]


def test_a_winner_is_no_guide_to_another_class_of_shape(device, db):
    store(db, "gemm", device, "1024x1024x1024", ({"tile_m": 4}, 1.0))
    assert tuner.best("gemm", device=device, size="900x1100x2000").match == "nearest_size"
    found = tuner.best("gemm", device=device, size="4096x1x4096")
    assert (found.match, found.config["family"]) == ("default", "matvec")
    assert tuner.best("gemm", device=device, size="m=1024,batch=50").match == "default"


@pytest.mark.parametrize("size", ["1024x1024x1024", "900x1100x2000", "3000x3000x3000"])
def test_a_winner_is_no_guide_to_a_dtype_with_other_vectors(device, db, size):
    store(db, "gemm", device, "1024x1024x1024", ({"tile_m": 4}, 1.0))
    found = {x: tuner.best("gemm", device=device, size=size, dtype=x) for x in ("f2", "f4", "f8")}
    assert found["f8"].match == "default"
    # Halves are computed as floats.
    assert found["f2"].config == found["f4"].config


def test_an_apu_borrows_a_gpus_kernel_and_keeps_its_own_memory(device, db):
    gpu = replace(device, id="gpu", name="GPU", kind="dgpu")
    apu = replace(device, id="apu", name="APU", kind="apu", vendor="AMD")

    def asked(name):
        found = tuner.best(name, device=apu, size="800x800")
        memory = (found.config["memory_in"], found.config.get("chunks", 1))
        return found.match, found.config["vec"], *memory

    assert asked("add") == ("default", 4, "use_host", 1)
    store_rule(db, gpu)
    store(db, "histogram", gpu, "900x900", ({"vec": 8, "memory_in": "pinned", "chunks": 4}, 1.0))
    assert asked("add") == asked("histogram") == ("other_kind", 8, "use_host", 1)
    store(db, "transpose", apu, "9x9", ({"memory_in": "alloc_host"}, 1.0))
    assert asked("add") == ("other_kind", 8, "alloc_host", 1)


@pytest.mark.parametrize(
    "tree",
    [
        {"configs": [7]},
        {"configs": [0], "default": 1},
        {**SPLIT, "product": ["x; drop"]},
        {**SPLIT, "at_most": "1"},
        [],
        {},
    ],
)
def test_a_damaged_rule_is_named(device, db, tree):
    store_rule(db, device)
    sql(db, "UPDATE rules SET tree = ?", json.dumps(tree))
    with pytest.raises(tuner.RequestError, match=r"a rule in the database.* Delete that row"):
        tuner.best("add", device=device, size="9x9")


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_stack_may_lie_in_memory_in_any_order(device, monkeypatch, order):
    skip_checks(monkeypatch)
    gemm, b = tuner.load("gemm", device=device), np.arange(40, dtype="f4").reshape(2, 5, 4)
    values = np.arange(30, dtype="f4").reshape(2, 3, 5)
    a = values.transpose(order).copy().transpose(np.argsort(order))
    for view in (a, a[::-1], a[:, ::-1], np.broadcast_to(a[0], a.shape)):
        np.testing.assert_array_equal(gemm(view, b), view @ b)


@pytest.mark.parametrize(
    ("profiling", "on_the_device", "on_the_host"),
    [(None, False, True), (True, True, True), (False, False, False)],
)
def test_by_default_only_calls_that_report_a_timing_are_profiled(
    device, monkeypatch, profiling, on_the_device, on_the_host
):
    skip_checks(monkeypatch)
    timed = []
    monkeypatch.setattr(queue_runner, "device_ms", lambda events: timed.append(1) or 1e-6)
    add, a = tuner.load("add", device=device, profiling=profiling), np.ones(5000, "f4")
    resident = cla.to_device(add.queue, a)
    total = add(resident, resident)
    flags = total.events[-1].command_queue.properties
    assert bool(flags & cl.command_queue_properties.PROFILING_ENABLE) == on_the_device
    np.testing.assert_array_equal(add(a, a), total.get())
    assert add.timing.kernel_ms > 0
    assert bool(timed) == on_the_host


def test_a_repeated_call_follows_its_arrays_and_does_not_keep_them(device, monkeypatch):
    skip_checks(monkeypatch)
    add = tuner.load("add", device=device)
    other = cl.CommandQueue(add.queue.context)
    a, out = (cla.zeros(other, 5000, "f4") for _ in range(2))
    for value in range(1, 30):
        gate = cl.UserEvent(other.context)
        a.fill(np.float32(value), wait_for=[gate])
        assert add(a, a, out=out) is out
        gate.set_status(cl.command_execution_status.COMPLETE)
        assert (out.get() == 2 * value).all()
    watch = weakref.ref(a)
    del a
    gc.collect()
    assert watch() is None and not add._repeats
    # New arrays often get the ids of those that were freed.
    for value in range(9):
        a = cla.to_device(other, np.full(5000, value, "f4"))
        assert (add(a, a, out=out).get() == 2 * value).all()
        del a
    add(np.ones(9, "f4"), np.ones(9, "f4"))
    assert add.timing.kernel_ms > 0


def test_a_repeated_call_outlives_the_release_of_its_scratch(device, monkeypatch):
    skip_checks(monkeypatch)
    gemm, calls = tuner.load("gemm", device=device), []
    for m in range(10, 40):
        a, b = (cla.to_device(gemm.queue, np.ones(s, "f4")) for s in ((m, 9000), (9000, 20)))
        calls.append((a, b, gemm(a, b)))
    for a, b, out in calls * 3:
        assert (gemm(a, b, out=out.fill(0)).get() == 9000).all()
    assert gemm.found.config["split_k"]


COUNT_WORKERS = """
import sys, numpy as np, tuner
from tuner.measure import client
started, start = [], client.WorkerClient.__init__
client.WorkerClient.__init__ = lambda *given: (started.append(1), start(*given))[1]
x = np.ones(int(sys.argv[2]), "f4")
space = sys.argv[1]
assert (tuner.load(space, device="cpu")(*[x] * (1 + (space == "add"))) == 2).all()
print(len(started))
"""


@pytest.mark.soak
def test_a_check_holds_for_later_processes_at_other_sizes(cpu, tmp_path, monkeypatch):
    def workers(space, n):
        command = [sys.executable, "-Pc", COUNT_WORKERS, space, str(n)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return int(done.stdout)

    own = tmp_path / "own.py"
    own.write_text((DATA / "by_size.py").read_text())
    assert [workers(own, n) for n in (1, 4097, 3000)] == [1, 1, 0]
    own.write_text(own.read_text().replace('global_size="n"', 'global_size="n + 16 * (n > 9000)"'))
    assert workers(own, 4097) == 1
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert workers("add", 50) == 1


@pytest.mark.parametrize("length", [2 * 100_003, 200_003])
def test_the_check_of_a_long_thin_array_is_at_most_twice_as_large(
    device, db, tmp_path, monkeypatch, length
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tuner.load("reduction", device=device, db=db)(np.ones(length, "f4")) == length
    (passed,) = tmp_path.glob("**/passed/*")
    sizes = [point["all elements"] for point in json.loads(passed.read_text())["points"]]
    assert length <= max(sizes) <= 2 * length


def test_a_check_at_a_tiny_size_does_not_speak_for_a_kernel_that_fails_later(device, db):
    declared = (DATA / "by_size.py").read_text().replace("i > 500", "i > 100")
    path = db.with_name("fragile.py")
    path.write_text(declared)
    store(db, path, device, 20, ({"MODE": "FRAGILE"}, 1.0))
    assert (tuner.load(path, device=device)(np.ones(30, "f4")) == 2).all()
    with pytest.warns(RuntimeWarning, match="MODE=FRAGILE .* failed its check"):
        assert (tuner.load(path, device=device)(np.ones(400, "f4")) == 2).all()


def test_a_kernel_that_only_some_sizes_launch_gets_its_own_check(device, db):
    spoiler = "__kernel void spoil(__global float *y) { *y = MODE == LARGE ? 0 : *y; }\n"
    launch = 'tuner.Launch("spoil", args=["y"], global_size=1, when="n > 5000"), '
    declared = (DATA / "by_size.py").read_text().replace("__kernel", spoiler + "__kernel")
    path = db.with_name("two_stages.py")
    path.write_text(declared.replace("local_size=16)]", f"local_size=16), {launch}]"))
    store(db, path, device, 20, ({"MODE": "LARGE"}, 1.0))
    twice = tuner.load(path, device=device)
    assert (twice(np.ones(400, "f4")) == 2).all() and twice.found.config["MODE"] == "LARGE"
    with pytest.warns(RuntimeWarning, match="MODE=LARGE .* failed its check"):
        assert (twice(np.ones(6000, "f4")) == 2).all()
