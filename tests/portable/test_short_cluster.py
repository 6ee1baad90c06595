from contextlib import closing

import pytest
from support import TARGET, tune


@pytest.mark.skipif(TARGET not in ("lowest", "windows"), reason="test_cluster.py does more")
def test_a_search_on_a_cluster(tmp_path):
    from dask_lab import Lab

    with closing(Lab(tmp_path)) as lab:
        lab.add(1)
        result = tune(cluster=lab.address)
    assert [trial.right for trial in result.trials] == [True, True]
    assert result.best.interval_ms
