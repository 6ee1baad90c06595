"""A cluster, imports and the report, on the targets that differ most."""

from contextlib import closing

import pytest
from support import DATA, TARGET, cltune, cltune_json, tune

import tuner

pytestmark = pytest.mark.skipif(TARGET not in ("lowest", "windows"), reason="The suite does more")


def test_a_search_on_a_cluster_and_a_lost_scheduler(tmp_path):
    from dask_cluster import LoopbackCluster

    with closing(LoopbackCluster(tmp_path)) as cluster:
        cluster.add(1)
        result = tune(cluster=cluster.address)
        assert [trial.right for trial in result.trials] == [True, True]
        assert result.best.interval_ms
        with pytest.raises(tuner.CltuneError, match="no longer answers"):
            tuner.search(
                DATA / "many.py",
                cluster=cluster.address,
                on_trial=lambda _: cluster.scheduler.kill(),
            )


def test_import_replay_and_report(tmp_path):
    table, page = tmp_path / "mes données.csv", tmp_path / "la page.html"
    table.write_bytes("block;Time (µs)\r\n16;1500\r\n32;750\r\n".encode("utf-8-sig"))
    names = ["--space", "blocks", "--device-name", "Zoë's 显卡"]
    assert cltune_json("import", table, *names)["new_trials"] == 2
    assert min(cltune_json("replay", table, "--trials", 2)["times_ms"]) == 0.75
    cltune("report", "--space", "blocks", "--out", page)
    assert all(part in page.read_text("utf-8") for part in ("显卡", "0.750 ms"))
