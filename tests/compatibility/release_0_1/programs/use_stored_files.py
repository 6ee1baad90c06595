"""The files that 0.1.0 wrote: lookup, SQL, `compare`, `report`, `import_`, `export`, `replay`."""

import csv
import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
from common import FILES, HERE, SMOOTH, TABLE, has, saxpy, smoothed

import tuner

WINNERS, UPLOADS, NEAREST = (HERE / "manual.sql").read_text().strip().split("\n\n")
TABLES = ("devices", "searches", "runs", "trials", "finalists", "probes")
VIEWS = ("best", "winners", "runners_up")
# A migration may spell these anew, so long as the lookups below still work.
KEYS = ("device_id", "fingerprint", "size", "plan_key", "check_key")


def sql(path, query, values=()):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.row_factory = lambda cursor, row: dict(sqlite3.Row(cursor, row))
        return connection.execute(query, values).fetchall()


# The files come from another machine. They get the id that 0.1.0 gives the CPU of this one.
cpu = next(device for device in tuner.devices() if device.kind == "cpu")
facts = (cpu.vendor, cpu.name.casefold(), cpu.compute_units, 0, True)
here = {"id": hashlib.sha256(repr(facts).encode()).hexdigest()[:12], "driver": cpu.driver}
names = {name: getattr(cpu, name) for name in ("name", "vendor", "architecture")}
first, *rest = (FILES / "results.jsonl").read_text().splitlines()
head = json.loads(first)
here["old"] = head["device"]["id"]
head["driver"], limits = cpu.driver, head["device"]["limits"]
head["device"] |= {"id": here["id"], **names}
limits["compute_units"] = cpu.compute_units
Path("team").mkdir()
Path("team/results.jsonl").write_text("\n".join([json.dumps(head), *rest, ""]))
shutil.copyfile(FILES / "database.sqlite", "old.db")
sql(
    "old.db",
    "UPDATE devices SET id = :id, name = :name, vendor = :vendor, architecture = :architecture, "
    "limits = :limits WHERE id = :old",
    {**here, **names, "limits": json.dumps(limits)},
)
for table in ("searches", "probes"):
    update = f"UPDATE {table} SET device_id = :id, driver = :driver WHERE device_id = :old"
    sql("old.db", update, here)
before = {table: sql("old.db", f"SELECT * FROM {table}") for table in (*TABLES, *VIEWS)}
best = {row["space"]: row for row in before["best"]}
assert best.keys() == {"convolution", "smooth", "saxpy", "table"}

# Lookups find the winners, of a user's own kernels too.
for space in ("saxpy", SMOOTH):
    found = tuner.best(space, device="cpu", exact=True, db="old.db")
    assert found.config == json.loads(best[Path(space).stem]["config"])
found = tuner.best("convolution", device="cpu", size="96x128x3", db="old.db")
assert (found.match, found.time_ms) == ("exact", best["convolution"]["time_ms"])
x, y = np.ones((2, 1000), np.float32)
assert (tuner.load(tuner.define(**saxpy()), device="cpu", exact=True, db="old.db")(y, x) == 4).all()
rows = np.ones((40, 50), np.float32)
smooth = tuner.load(SMOOTH, device="cpu", exact=True, db="old.db")
np.testing.assert_allclose(smooth(rows), smoothed(rows), 1e-5)

# A search goes on from the stored trials, and the file keeps all that it held.
result = tuner.search(SMOOTH, device="cpu", objective="kernel", trials=1, db="old.db")
assert result.resumed == 3
has(result.roofline, "least_ms limit rate")
for table, old_rows in before.items():
    now = sql("old.db", f"SELECT * FROM {table}")
    assert old_rows[0].keys() <= now[0].keys()
    if table in TABLES[1:]:
        for old in old_rows:
            kept = {name: value for name, value in old.items() if name not in KEYS}
            assert any(kept.items() <= row.items() for row in now), (table, old)
assert sql("old.db", "PRAGMA application_id") == [{"application_id": int.from_bytes(b"CLTN")}]

# The manual's SQL, on the old file and on one of today's.
options = {"device": "cpu", "size": "96x128x3", "trials": 1}
tuner.search("convolution", objective="call", memory="copy", db="new.db", **options)
asked = {"space": "convolution", "device": cpu.id, "dtype": "float32", "size": "", "bytes": 9.0}
for path in ("old.db", "new.db"):
    assert [row["objective"] for row in sql(path, WINNERS)] == ["call"]
    assert "copy" in [row["strategy"] for row in sql(path, UPLOADS)]
    (nearest,) = sql(path, NEAREST, asked)
    assert nearest["vec"] >= 1 and nearest["size"].startswith("height=96,width=128,filter=3")

# Both files import whole.
for file, trials in [(FILES / "database.sqlite", 21), (FILES / "results.jsonl", 15)]:
    shutil.copyfile(file, file.name)
    (added,) = tuner.import_(file.name, db=f"{file.stem}.db")
    assert (added.file, added.new_trials, added.new_probes) == (file.name, trials, 1), added
    assert {"convolution", "smooth", "saxpy"} <= set(added.spaces) and added.searches >= 3
    has(added, "format devices notes")
    (optimum,) = tuner.compare("saxpy", db=f"{file.stem}.db").devices
    assert optimum.config == json.loads(best["saxpy"]["config"])

shutil.copyfile(TABLE, "table-Other GPU.csv")
for files, named in [
    (["table-Other GPU.csv"], {"from_file_names": True}),
    (TABLE, {"space": "table", "device_name": "Third GPU"}),
]:
    assert (
        tuner.import_(files, size="n=8", dtype="float32", db="old.db", **named)[0].new_trials == 6
    )
chosen = {"size": "n=8", "dtype": "float32", "objective": "kernel", "db": "old.db"}
comparison = tuner.compare("table", device=["other", "third"], template="foreign-", **chosen)
assert (comparison.space, comparison.size.dims) == ("table", {"n": 8})
has(comparison, "objective template probes left_out notes")
optimum, cell = comparison.devices[1], comparison.portability[0][1]
assert (optimum.name, optimum.origin, optimum.time_ms) == ("Third GPU", "imported", 1.5)
assert (optimum.config, optimum.changed) == ({"block": 64, "unroll": 2}, [])
has(optimum, "letter driver vendor kind generation kernel_ms gflops gbs roofline_share trials")
has(optimum.importance, "shares explained trials")
assert (cell.state, cell.share, cell.time_ms, cell.cause) == ("measured", 1, 1.5, "")
assert comparison.compromise.config == optimum.config and "Third GPU" in str(comparison)
has(comparison.compromise, "shares candidates")
measured = tuner.compare(SMOOTH, probe=True, measure=True, memory="copy", db="old.db")
assert measured.probes[0].figures["memory"]["copy"]["device_read_gbs"] > 0
page = tuner.report(out="page.html", space=["table"], device="third", template=None, **chosen)
assert "Third GPU" in page.read_text("utf-8")

replay = tuner.replay(TABLE, trials=6, seed=1, sampler="random", history=[TABLE])
assert (replay.optimum.time_ms, replay.times_ms.count(None), len(replay.trials)) == (1.5, 1, 6)
assert len(replay.study.trials) == 6
assert 1.5 in tuner.replay(space="table", device="third", **chosen).times_ms

exported = tuner.export("table", format="csv", out="out.csv", device="third", **chosen)
has(next(csv.DictReader(exported.text.splitlines())), "block time_ms status space device dtype")
assert tuner.import_("out.csv", db="old.db")[0].new_trials == 0
has(json.loads(tuner.export("table", format="t4", device="third", **chosen).text), "results")
exported = tuner.export(SMOOTH, format="c", name="blur", device="cpu", exact=True, db="old.db")
assert "blur_create" in exported.text and exported.found.match == "exact"

os.environ["CLTUNE_RESULTS"] = "team"
found = tuner.best(SMOOTH, device="cpu")
assert (found.match, found.starter) == ("exact", True)
assert found.config == json.loads(best["smooth"]["config"])
