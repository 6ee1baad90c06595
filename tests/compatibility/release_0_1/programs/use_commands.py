"""Every command, flag, exit status and JSON key."""

import json
import shutil
from pathlib import Path

import numpy as np
from common import FILES, SMOOTH, TABLE, cltune, cltune_json, has

DEVICE = "index id name kind driver"
TRIAL = "config status time_ms interval_ms upload_ms kernel_ms download_ms"
FOUND = "config match device size dtype objective time_ms kernel_ms tuned_on outdated starter"
SEARCH = (
    "space device size dtype objective best baseline ties trials roofline resumed instances "
    "seconds notes"
)

assert "cltune" in cltune("--version") and "search" in cltune("-h")
cltune("search --space no_such_space", status=2)
cltune("best --space add --exact", status=1)

(cpu, *_) = [d for d in cltune_json("devices --db x --set-kind cpu auto") if d["kind"] == "cpu"]
has(cpu, f"{DEVICE} vendor kind_reason architecture compute_units vector_width max_group_size")
has(cpu, "max_group_shape local_memory constant_memory global_memory cache max_buffer float64")
has(cpu, "max_image memory selector fault host workers")
assert "copy" in cpu["memory"] and cpu["fault"] is None
has(cltune_json("spaces --db x")[0], "name description dims dtypes params")

probe = cltune_json("probe --device cpu --memory copy --quick --db own.db")
has(probe, "device seconds advice figures")
has(probe["device"], DEVICE)
figures = probe["figures"]
has(figures, "memory access local atomics arithmetic shapes launch hop_ns bytes quick failures")
copy = figures["memory"]["copy"]
has(copy, "device_read_gbs device_write_gbs host_read_gbs host_write_gbs host_read_input_gbs")
has(copy, "allocate_ms first_touch_ms bytes")
has(copy["zero_copy"], "verdict ms host_copy_ms")
for phase in ("upload", "download"):
    has(copy[phase], "latency_us gbs ms")
for pattern in ("coalesced", "strided", "random"):
    has(figures["access"][pattern], "read_gbs write_gbs")
for place in ("global", "local"):
    has(figures["atomics"][place], "contended spread")
has(figures["local"], "read_gbs")
has(figures["arithmetic"]["float32"], "multiply_add_gflops")
has(figures["arithmetic"]["float32"]["sin"], "full native")
has(figures["launch"], "latency_us queued_us")
assert figures["shapes"]["16"]["4"] > 0 and figures["hop_ns"]["indices"] > 0

np.save("rows.npy", np.ones((30, 20), np.float32))
request = "--device cpu --size 30x20 --dtype float32 --objective stream --db own.db"
search = cltune_json(
    f"search {request} --input rows=rows.npy --trials 2 --time 300 --memory copy,map "
    "--set group=8,16 --sampler model --timeout 60 --seed 1 --fresh --space",
    SMOOTH,
)
has(search, f"{SEARCH} interrupted")
has(search["device"], DEVICE)
has(search["best"], TRIAL)
has(search["baseline"], TRIAL)
has(search["roofline"], "least_ms limit rate share")
assert (search["size"], sum(search["trials"].values())) == ({"height": 30, "width": 20}, 2)

many = cltune_json("search --device cpu --size 8x8 --size height=9 --trials 1 --space", SMOOTH)
has(many, "searches failures skipped notes interrupted")
assert [each["size"]["height"] for each in many["searches"]] == [8, 9]
has(many["searches"][0], SEARCH)

found = cltune_json(f"best {request} --exact --space", SMOOTH)
has(found, FOUND)
assert (found["config"], found["match"]) == (search["best"]["config"], "exact")

written = cltune_json(
    f"export {request} --exact --format c --name blur --out blur.h --space", SMOOTH
)
has(written, f"{FOUND} out")
assert "blur_run" in Path("blur.h").read_text()
assert "__kernel" in cltune_json(f"export {request} --format cl --space", SMOOTH)["text"]
plan = json.loads(cltune(f"export {request} --format json --space", SMOOTH))
has(plan, "space device size dtype config match outdated tuned_on source options alignment overlap")
has(plan["buffers"][0], "name role shape dtype memory zeroed")
has(plan["launches"][0], "kernel args global_size local_size")
assert plan["launches"][0]["args"][::2] == [{"buffer": "rows"}, {"dtype": "int32", "value": 30}]
has(plan["launches"][1]["args"][2], "local_bytes")
for format in ("results", "t4", "csv"):
    cltune(f"export --device cpu --db own.db --format {format} --out own.{format} --space", SMOOTH)
head, *lines = map(json.loads, Path("own.results").read_text().splitlines())
has(head, "format version device driver")
has(lines[0], "probe value")
(stored,) = (line for line in lines if isinstance(line, dict) and "space" in line)
has(stored, "size dtype objective fingerprint flops bytes columns winner plan_key run_offs")

added = cltune_json("import own.results own.t4 own.csv", FILES / "results.jsonl")
has(added["files"][0], "file format spaces devices searches new_trials new_probes notes")
assert added["new_trials"] >= 18
shutil.copyfile(TABLE, "table-First.csv")
stated = "--size n=8 --dtype float32 --db own.db"
cltune(f"import table-First.csv --from-file-names {stated}")
cltune(f"import --space table --device-name Second {stated}", TABLE)

chosen = f"--space table {stated} --objective kernel"
comparison = cltune_json(f"compare {chosen} --device first --device second --template foreign-")
has(comparison, "space size dtype objective template probes left_out notes")
optimum = comparison["devices"][0]
has(optimum, "letter name driver vendor kind generation origin config changed time_ms kernel_ms")
has(optimum, "gflops gbs roofline_share trials")
has(optimum["importance"], "shares explained trials")
has(comparison["portability"][0][1], "state share time_ms cause")
has(comparison["compromise"], "config shares candidates")
probed = cltune_json("compare --probe --measure --memory copy --db own.db --space", SMOOTH)
assert probed["probes"][0]["figures"] == figures

page = cltune_json(f"report {chosen} --device first --template foreign- --out page.html")
assert "First" in Path(page["out"]).read_text("utf-8")

replay = cltune_json(f"replay {chosen} --device first --trials 6 --seed 1 --history", TABLE)
assert (replay["times_ms"].count(None), len(replay["configs"])) == (1, 6)
has(replay["best"], TRIAL)
assert cltune_json("replay --sampler exhaustive", TABLE)["optimum"]["time_ms"] == 1.5
