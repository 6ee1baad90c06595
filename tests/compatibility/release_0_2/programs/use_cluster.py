"""`cluster=` and `--cluster`, with a client, an address and a scheduler file."""

from common import DAMP, cltune_json, has
from distributed import Client, LocalCluster

import tuner

if __name__ == "__main__":
    cluster = LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        client.write_scheduler_file("scheduler.json")
        address, options = cluster.scheduler_address, {"objective": "kernel", "trials": 1}
        assert "cpu" in [device.kind for device in tuner.devices(cluster=client)]
        assert tuner.search(DAMP, device="cpu", cluster=client, **options).best.status == "ok"
        assert tuner.search_many(DAMP, devices="cpu", cluster=address, **options).searches
        assert cltune_json("devices --cluster scheduler.json")[0]["workers"]
        search = cltune_json(f"search --cluster {address} --device cpu --trials 1 --space", DAMP)
        has(search, "failures skipped notes")
        assert search["searches"][0]["best"]["status"] == "ok"
