"""Several spaces, sizes and devices in one command. The CPU stands in for discrete GPUs."""

import re
import signal
import subprocess
import threading
from dataclasses import replace

import pytest
from rich.console import Console
from support import (
    CLTUNE,
    DATA,
    by_delay,
    cltune,
    cltune_json,
    delaying,
    doubling,
    sql,
    stored_trials,
    tune,
    wait_until,
)

import tuner
from tuner.measure.evaluator import Evaluator
from tuner.measure.turns import TimingLocks
from tuner.store.reader import Reader
from tuner.tuning import batch
from tuner.tuning.device_group import DeviceGroup, LocalBackend
from tuner.tuning.options import Options

QUICK = {"objective": "kernel", "trials": 2}


def gpu(device, slot, id="gpu"):
    return replace(device, kind="dgpu", id=id, name=id, slot=f"test-{slot}")


@pytest.fixture
def events(monkeypatch):
    """Each call of a evaluator, as it begins."""
    log = []

    def logged(name):
        method = getattr(Evaluator, name)

        def call(evaluator, *arguments):
            log.append((name, evaluator._shared.setup.device, arguments))
            return method(evaluator, *arguments)

        return call

    for name in ("start", "step", "run_off", "close"):
        monkeypatch.setattr(Evaluator, name, logged(name))
    return log


@pytest.mark.soak
def test_one_table_of_winners_and_a_failure_stops_nothing(tmp_path, db):
    broken = tmp_path / "broken.py"
    broken.write_text(
        (DATA / "many.py")
        .read_text()
        .replace("if (get", "oops if (get")
        .replace('"many"', '"broken"')
    )
    words = ["--device", "all", "--space", broken, "--space", DATA / "many.py", "--trials", 2]
    done = cltune(
        "search", *words, "--size", "100", "--size", "n=300", "--objective", "kernel", status=1
    )
    table, _, failed = done.stdout.partition("Failed")
    assert re.findall(r" many +(\d+) +float32 ", table) == ["100", "300"]
    assert failed.count("No config worked") == 2
    words = ["--space", DATA / "many.py", "--size", "all", "--trials", 1, "--objective", "kernel"]
    document = cltune_json("search", *words)
    assert [(s["size"]["n"], s["resumed"]) for s in document["searches"]] == [
        (1000, 0),
        (100, 2),
        (300, 2),
    ]


def test_later_searches_start_from_the_earlier_ones(monkeypatch):
    lengths, history = [], Reader.history
    monkeypatch.setattr(
        Reader, "history", lambda *given: lengths.append(len(history(*given))) or []
    )
    tuner.search_many(DATA / "many.py", sizes=[100, 200], **QUICK)
    assert lengths == [0, 1]


@pytest.mark.parametrize("reference", [lambda x: 2 * x, None])
def test_identical_devices_share_one_search(device, db, events, reference, monkeypatch):
    start, both = Evaluator.start, threading.Barrier(2, timeout=120)
    # Otherwise one can end all trials before the other has started.
    monkeypatch.setattr(Evaluator, "start", lambda *given: (start(*given), both.wait())[0])
    space = tuner.define(**doubling(params={"WG": range(1, 17)}, reference=reference))
    twins = [gpu(device, 0), gpu(device, 1)]
    (result,) = tuner.search_many(space, devices=twins, objective="kernel", trials=12).searches
    assert (result.instances, set(result.counts) <= {"ok", "slow"}) == (2, True)
    assert sql(
        db, "SELECT count(DISTINCT search_id), count(DISTINCT config), count(*) FROM trials"
    ) == [(1, 12, 12)]
    assert {d.slot for name, d, given in events if name == "step" and given[0]} == {
        "test-0",
        "test-1",
    }
    assert len([d for name, d, _ in events if name == "run_off"]) == 1


def test_gpus_run_at_once_and_the_cpu_alone(device, events):
    devices = [device, gpu(device, 0, "first"), gpu(device, 1, "second")]
    results = tuner.search_many(tuner.define(**doubling()), devices=devices, **QUICK)
    assert [result.device.id for result in results.searches] == ["first", "second", device.id]
    life = [(name, d.kind) for name, d, _ in events if name in ("start", "close")]
    assert life == [
        *[("start", "dgpu")] * 2,
        *[("close", "dgpu")] * 2,
        ("start", "cpu"),
        ("close", "cpu"),
    ]


def test_a_run_off_waits_for_other_devices_compiles(device):
    first, second, entered = (
        TimingLocks(gpu(device, 0)),
        TimingLocks(gpu(device, 1)),
        threading.Event(),
    )

    def run_off():
        with second.for_whole_machine():
            entered.set()

    with first.for_timing(), second.for_timing():
        pass
    with first.for_host_work():
        threading.Thread(target=run_off).start()
        assert not entered.wait(0.2)
    assert entered.wait(30)


def planned(device, spaces, sizes, **options):
    teams = [DeviceGroup(LocalBackend([device]), device)]
    return batch.plan_batch(batch.resolve_spaces(spaces), sizes, teams, Options(**options))


def test_what_cannot_be_is_skipped_and_a_slip_is_refused(device):
    plan = planned(device, ["all"], ["64x64", "m=8"], dtype="float32", set={"vec": "4"})
    sizes = {(task.problem.space.name, task.problem.size.short) for task in plan.tasks[0]}
    assert {("add", "64x64"), ("gemm", "64x64x1024"), ("gemm", "8x1024x1024")} < sizes
    assert all(task.domain.choices.get("vec", (4,)) == (4,) for task in plan.tasks[0])
    assert "histogram takes uint8" in " ".join(plan.skipped)
    for spaces, size, options, message in [
        (["all"], "heihgt=8", {}, "Did you mean 'height'"),
        (["add", "gemm"], "m=8", {}, "Unknown dimension 'm'"),
        (["all"], None, {"set": {"vek": "4"}}, "Did you mean 'vec'"),
        (["all"], None, {"memory": "pined"}, "memory cannot be 'pined'"),
    ]:
        with pytest.raises(tuner.RequestError, match=message):
            planned(device, spaces, [size], **options)
    with pytest.raises(tuner.RequestError, match="Unknown sampler"):
        tuner.search_many(DATA / "many.py", sampler="luck")
    with pytest.raises(tuner.RequestError, match="search_many"):
        tuner.search("add", device="all")


def test_ctrl_c_shows_the_table_so_far(db):
    words = [
        "search",
        "--space",
        DATA / "many.py",
        "--size",
        "10",
        "--size",
        "20",
        "--trials",
        "900",
    ]
    with subprocess.Popen(
        [*CLTUNE, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as search:
        wait_until(lambda: stored_trials(db) > 1)
        search.send_signal(signal.SIGINT)
        out, err = search.communicate(timeout=30)
    assert (search.returncode, "Traceback" in err) == (130, False)
    assert "Winners" in out
    assert sql(db, "SELECT size FROM searches") == [("n=10",)]


def test_progress_is_a_bar_on_a_terminal_and_a_line_for_each_new_best_elsewhere(
    capsys, monkeypatch, script_times
):
    script_times(by_delay)
    request = {**delaying(100, 200, 0), "sampler": "exhaustive", "fresh": True}
    tune(**request)
    assert capsys.readouterr().err == ""
    tune(**request, progress=True)
    first, last = capsys.readouterr().err.splitlines()
    assert first == "1 tried, best 2.00 ms"
    assert last.endswith("tried, best 1.00 ms")
    monkeypatch.setattr(Console, "is_terminal", True)
    monkeypatch.setattr(Console, "is_dumb_terminal", False)
    tune(**request)
    drawn = capsys.readouterr().err
    assert "preparing" in drawn and "1 tried, best 2.00 ms\n" not in drawn
