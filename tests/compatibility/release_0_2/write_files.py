"""Wrote `files/`, once, with cltune 0.2.0 on PoCL. Never run it again."""

import sys
from importlib import metadata
from pathlib import Path

import tuner

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "programs"))
from common import DAMP, FILES, SCALE, TABLE, saxpy, two_cpus  # noqa: E402

assert metadata.version("cltune") == "0.2.0"
cpu, other = two_cpus()
db = FILES / "database.sqlite"
options = {"seed": 0, "db": db}
tuner.probe(device=cpu, quick=True, memory="copy,use_host", db=db)

# No default and no brief timing gives these strategies or this share. Only a lookup can.
pair = {"device": f"{cpu.index}+{other.index}", "set": {"share": [0.45]}, "memory": "copy,map"}
shared = tuner.search(DAMP, size="n=300000", trials=4, **pair, **options)
assert shared.best.config["share"] == 0.45, "The machine was too busy for sharing to gain."

options["device"] = cpu
tuner.search(DAMP, size="n=1..20000", objective="kernel", trials=12, **options)
metrics = {"warps": "WG / 32", "gb_s": "bytes / time_ms / 1e6"}
own = {**saxpy(), "metrics": metrics, "memory": "copy", "sampler": "exhaustive", "trials": 4}
tuner.tune(**own, **options)
tuner.tune(**own, objective="kernel:gb_s", **options)
tuner.search(SCALE, objective="kernel", trials=3, **options)
ramp = tuner.elementwise("out = fmax(a * x + y, 0)", scalars={"a": 1.0}, name="ramp")
tuner.search(ramp, size=(96, 128), trials=4, **options)
tuner.search("convolution", size="96x128x3", trials=4, **options)

tuner.export(format="results", out=FILES / "results.jsonl", device=cpu, db=db)
tuner.import_(TABLE, space="table", device_name="Some GPU", db=db)
