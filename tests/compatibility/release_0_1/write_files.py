"""Wrote `files/`, once, with cltune 0.1.0 on PoCL. Never run it again."""

import json
import sys
from importlib import metadata
from pathlib import Path

import tuner

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "programs"))
from common import SMOOTH, saxpy  # noqa: E402

assert metadata.version("cltune") == "0.1.0"
db = HERE / "files" / "database.sqlite"
options = {"device": "cpu", "seed": 0, "db": db}
tuner.probe(device="cpu", quick=True, memory="copy,use_host", db=db)
tuner.search("convolution", size="96x128x3", trials=6, **options)
tuner.search("convolution", size="96x128x3", trials=2, **options)
tuner.search(SMOOTH, objective="kernel", trials=4, **options)
tuner.tune(**saxpy(), trials=6, memory="copy", sampler="exhaustive", **options)
tuner.export(format="results", out=HERE / "files" / "results.jsonl", device="cpu", db=db)
tuner.import_(HERE / "programs" / "table.csv", space="table", device_name="Some GPU", db=db)
listed = [{k: getattr(s, k) for k in ("name", "dims", "dtypes", "params")} for s in tuner.spaces()]
(HERE / "files" / "spaces.jsonl").write_text("".join(json.dumps(each) + "\n" for each in listed))
