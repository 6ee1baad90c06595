"""The commands, with their flags, exit statuses and JSON, and the manual's SQL."""

import json
from pathlib import Path

import numpy as np
from common import DAMP, HERE, TABLE, cltune, cltune_json, has, sql

cltune("search --space no_such_space", status=2)
cltune("best --size n=5 --exact --space", DAMP, status=1)

cpu = next(each for each in cltune_json("devices --set-kind cpu auto") if each["kind"] == "cpu")
has(cpu, "index id name vendor architecture driver fault timer_fault")
assert "copy" in cpu["memory"] and "gemm" in [each["name"] for each in cltune_json("spaces")]

np.save("x.npy", np.ones(300, np.float32))
request = "--device cpu --size n=300 --dtype float32 --objective stream --db own.db"
search = cltune_json(
    f"search {request} --input x=x.npy --trials 2 --time 300 --memory copy,map --set ITEMS=1 "
    "--metric warps=WG/32 --sampler model --timeout 60 --seed 1 --fresh --space",
    DAMP,
)
has(search, "baseline ties instances seconds notes direct")
best = search["best"]
has(best, "time_ms interval_ms upload_ms kernel_ms download_ms")
assert sum(search["trials"].values()) == 2 and best["metrics"]["warps"] == best["config"]["WG"] / 32

many = cltune_json("search --device cpu --size n=8 --size n=9 --trials 1 --space", DAMP)
has(many, "skipped notes fastest")
assert [each["size"]["n"] for each in many["searches"]] == [8, 9] and not many["failures"]

found = cltune_json(f"best {request} --exact --space", DAMP)
assert (found["config"], found["match"], found["outdated"]) == (best["config"], "exact", False)

# The tolerance is wide, because other tests run at the same time.
checked = cltune_json("check --tolerance 100 --db own.db --space", DAMP)
(winner,) = checked["winners"]
assert checked["ok"] and (winner["config"], winner["status"]) == (best["config"], "ok")
has(winner, "time_ms stored_ms message source_changed driver_changed stored_driver")

assert "__kernel" in cltune(f"export {request} --format cl --space", DAMP)
plan = json.loads(cltune(f"export {request} --format json --config WG=4 --space", DAMP))
has(plan, "source options alignment scalars buffers launches overlap")
assert (plan["config"]["WG"], plan["match"]) == (4, "given")
cltune("export --device cpu --db own.db --format results --out own.jsonl")
head = json.loads(Path("own.jsonl").read_text().splitlines()[0])
assert (head["format"], head["device"]["id"]) == ("cltune-results", cpu["id"])
shipped = cltune_json("best --size n=300 --objective stream --results own.jsonl --space", DAMP)
assert (shipped["config"], shipped["starter"]) == (best["config"], True)
assert cltune_json("import own.jsonl")["new_trials"] == 2

for name in ("First", "Second"):
    cltune(f"import --space table --device-name {name} --size n=8 --dtype float32", TABLE)
comparison = cltune_json("compare --space table --device first --device second")
assert [each["config"] for each in comparison["devices"]] == [{"block": 64, "unroll": 2}] * 2
cltune("report --space table --out page.html")
assert "Second" in Path("page.html").read_text("utf-8")
assert cltune_json("replay --trials 6 --seed 1", TABLE)["times_ms"].count(None) == 1

WINNERS, UPLOADS, NEAREST = (HERE / "manual.sql").read_text().strip().split("\n\n")
cltune("search --device cpu --space convolution --size 96x128x3 --trials 1 --db own.db")
assert [row["objective"] for row in sql("own.db", WINNERS)] == ["call"]
assert "copy" in [row["strategy"] for row in sql("own.db", UPLOADS)]
asked = {"space": "convolution", "device": cpu["id"], "dtype": "float32", "size": "", "bytes": 9.0}
(nearest,) = sql("own.db", NEAREST, asked)
assert nearest["vec"] >= 1 and nearest["size"].startswith("height=96,width=128,filter=3")
assert sql("own.db", "PRAGMA application_id") == [{"application_id": int.from_bytes(b"CLTN")}]
