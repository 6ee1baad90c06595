"""`import_`, `compare`, `report`, `replay` and `export` of stored results. They need no device."""

import csv
import json
import shutil

from common import TABLE

import tuner

stated = {"size": "n=8", "dtype": "float32"}
shutil.copyfile(TABLE, "table-First.csv")
(added,) = tuner.import_("table-First.csv", from_file_names=True, **stated)
assert (added.spaces, added.devices, added.new_trials) == (["table"], ["First"], 6)
tuner.import_([TABLE], space="table", device_name="Second", **stated)

comparison = tuner.compare("table", device=["second", "first"], objective="kernel", **stated)
winner = {"block": 64, "unroll": 2}
assert [(each.name, each.config) for each in comparison.devices] == [
    ("Second", winner),
    ("First", winner),
]
assert comparison.portability[0][1].share == 1 and comparison.compromise.config == winner
assert "Second" in tuner.report("page.html", space="table").read_text("utf-8")

replay = tuner.replay(TABLE, trials=6, seed=1, sampler="random")
assert (replay.optimum.time_ms, replay.times_ms.count(None), replay.share()) == (1.5, 1, 1)

exported = tuner.export("table", format="csv", out="out.csv", device="first")
assert "1.5" in [row["time_ms"] for row in csv.DictReader(exported.text.splitlines())]
assert tuner.import_("out.csv")[0].new_trials == 0
assert len(json.loads(tuner.export("table", format="t4", device="first").text)["results"]) == 6
