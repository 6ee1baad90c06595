import json
import os
import socket
import subprocess
from contextlib import closing
from importlib import metadata

import psutil
import pytest
from dask_cluster import LoopbackCluster
from support import (
    CLTUNE,
    DATA,
    ROOT,
    cltune,
    cltune_json,
    doubling,
    soak_except,
    sql,
    statuses,
    stored_trials,
    tune,
    wait_until,
)

import tuner
from tuner.tuning import dask_backend, scheduler


@pytest.fixture
def cluster(tmp_path):
    with closing(LoopbackCluster(tmp_path)) as started:
        yield started


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with closing(LoopbackCluster(tmp_path_factory.mktemp("cluster"))) as started:
        started.add(2)
        yield started


@pytest.mark.parametrize(
    "name", soak_except(["compact", "heat", "csr", "nbody", "sharpen"], "compact")
)
@pytest.mark.soak
def test_the_examples_travel_with_their_scalars_fills_and_verify(shared_cluster, name):
    result = tuner.search(
        ROOT / "examples" / f"{name}.py", cluster=shared_cluster.address, trials=2
    )
    assert all(trial.right for trial in (*result.trials, *result.finalists))


@pytest.mark.soak
def test_a_file_travels_with_its_reference_kernel(shared_cluster):
    options = {"cluster": shared_cluster.address, "objective": "kernel", "trials": 2}
    result = tuner.search(DATA / "shift.toml", set={"WG": 16}, **options)
    assert statuses(result, "FAULT") == {1: "wrong", 0: "ok"}


@pytest.mark.soak
def test_a_killed_worker_loses_no_trial(cluster, db):
    cluster.add(2)
    seen, killed = [], []

    def kill_the_busy_one(trial):
        seen.append(trial)
        if len(seen) == 8:
            killed.extend(cluster.busy())
            cluster.kill(killed[0])

    options = {"objective": "kernel", "trials": 24, "on_trial": kill_the_busy_one}
    result = tuner.search(DATA / "many.py", cluster=cluster.address, **options)
    # Both workers see one CPU, so only one of them was timing.
    assert len(killed) == 1
    assert "was lost" in result.notes[0]
    assert all(trial.right for trial in result.trials)
    assert sql(db, "SELECT count(*), count(DISTINCT config) FROM trials") == [(24, 24)]
    ((config, confirmed),) = sql(db, "SELECT config, confirmed FROM best")
    assert (json.loads(config), confirmed) == (result.best.config, 1)
    assert tuner.best(DATA / "many.py", exact=True).config == result.best.config


@pytest.mark.soak
def test_a_run_off_is_held_again_when_its_worker_is_lost(cluster, db):
    cluster.add(2)
    seen = []

    def kill_after_the_last(trial):
        seen.append(trial)
        if len(seen) == 2:
            cluster.kill(*cluster.busy())

    result = tune(cluster=cluster.address, trials=2, reference=None, on_trial=kill_after_the_last)
    assert result.best.interval_ms
    assert "was lost" in " ".join(result.notes)
    assert sql(db, "SELECT count(*), sum(won) FROM finalists") == [(2, 1)]


@pytest.mark.soak
def test_without_workers_a_search_waits_and_then_says_so(cluster, db, monkeypatch):
    with pytest.raises(tuner.CltuneError, match="has no workers"):
        tuner.devices(cluster.file)
    cluster.add(1)
    seen = []

    def kill(trial):
        seen.append(trial)
        if len(seen) in (2, 5):
            cluster.kill(*cluster.busy())
        if len(seen) == 2:
            cluster.add(1)
        if len(seen) == 5:
            monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 0.5)

    with pytest.raises(tuner.CltuneError, match=r"No worker with .* is left"):
        tuner.search(
            DATA / "many.py", cluster=cluster.client, objective="kernel", trials=50, on_trial=kill
        )
    assert stored_trials(db) == len(seen) >= 5


def test_a_space_travels_with_its_files_and_a_crash_costs_no_worker(shared_cluster, tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 2\n")
    (tmp_path / "neighbour_of_the_space.py").write_text("def twice(x):\n    return 2 * x\n")
    (tmp_path / "space.py").write_text(
        "import tuner, neighbour_of_the_space\n"
        "from support import DOUBLE, doubling\n"
        "source = '#include \"factor.h\"\\n' + DOUBLE.replace('2 *', 'FACTOR *')\n"
        "source = source.replace('y[i] =', 'y[WG == 16 ? i + (1L << 44) : i] =')\n"
        "space = tuner.define(**doubling(source=source, reference=neighbour_of_the_space.twice,\n"
        f"    include_dirs=[{str(tmp_path)!r}]))\n"
    )
    space = tuner.frontends.catalog.resolve(tmp_path / "space.py")
    for name in ("factor.h", "neighbour_of_the_space.py", "space.py"):
        (tmp_path / name).unlink()
    result = tuner.search(space, cluster=shared_cluster.address, objective="kernel", trials=5)
    assert {t.config["WG"]: t.status for t in result.trials} == {16: "crash", 64: "ok"}
    assert shared_cluster.client.nthreads().keys() == shared_cluster.workers.keys()
    assert shared_cluster.busy() == []


def test_mistakes_in_the_space_come_back(shared_cluster, tmp_path):
    with pytest.raises(tuner.RequestError, match="The reference raised ZeroDivisionError"):
        tune(cluster=shared_cluster.client, reference=lambda x: 1 / 0)
    with socket.socket() as held, pytest.raises(tuner.RequestError, match="cannot travel"):
        tune(cluster=shared_cluster.client, reference=lambda x: held and 2 * x)


@pytest.mark.soak
def test_the_commands_need_no_device_here_and_open_no_port(shared_cluster, tmp_path, db):
    no_device = {"OCL_ICD_VENDORS": f"{tmp_path}/"}
    (listed,) = cltune_json("devices", "--cluster", shared_cluster.address, "--json", env=no_device)
    assert (listed["kind"], listed["workers"]) == ("cpu", sorted(shared_cluster.workers))
    words = [
        "search",
        "--cluster",
        shared_cluster.file,
        "--space",
        DATA / "many.py",
        "--trials",
        "900",
    ]
    search = psutil.Popen(
        [*CLTUNE, *words], env={**os.environ, **no_device}, stderr=subprocess.DEVNULL
    )
    try:
        wait_until(lambda: stored_trials(db) > 1)
        assert psutil.CONN_LISTEN not in [each.status for each in search.net_connections()]
        assert not any(str(db) in f.path for w in shared_cluster.busy() for f in w.open_files())
    finally:
        search.kill()
    # With its coordinator gone, a worker ends its child processes.
    wait_until(lambda: not shared_cluster.busy(), 30)


@pytest.mark.soak
def test_a_worker_without_opencl_is_left_out_and_named(cluster, tmp_path):
    (tmp_path / "none").mkdir()
    cluster.add(1, env={"OCL_ICD_VENDORS": str(tmp_path / "none")})
    (bare,) = cluster.workers
    cluster.add(1)
    result = tune(cluster=cluster.address, trials=1)
    assert f"The worker {bare} was left out" in result.notes[0]


@pytest.mark.soak
def test_another_version_and_a_lost_scheduler(cluster, tmp_path, db):
    (tmp_path / "old" / "cltune-0.0.1.dist-info").mkdir(parents=True)
    (tmp_path / "old" / "cltune-0.0.1.dist-info" / "METADATA").write_text(
        "Name: cltune\nVersion: 0.0.1\n"
    )
    cluster.add(1, env={"PYTHONPATH": str(tmp_path / "old")})
    error = cltune("search", "--cluster", cluster.address, "--space", "add", status=1).stderr
    assert "has cltune 0.0.1" in error
    assert f"Here it is cltune {metadata.version('cltune')}" in error
    assert not db.exists()
    cluster.kill(*cluster.workers.values())
    cluster.add(1)
    with pytest.raises(tuner.CltuneError, match="no longer answers"):
        space = tuner.define(**doubling())
        tuner.search(space, cluster=cluster.address, on_trial=lambda _: cluster.scheduler.kill())
    assert stored_trials(db) == 1


def test_no_scheduler(monkeypatch):
    monkeypatch.setattr(dask_backend, "_CONNECT_SECONDS", 1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(tuner.CltuneError, match="No Dask scheduler answered"):
            tuner.devices(f"tcp://127.0.0.1:{unused.getsockname()[1]}")
    for address in ("", "pigeon://127.0.0.1:1", "missing.json"):
        with pytest.raises(tuner.RequestError):
            tuner.devices(address)
