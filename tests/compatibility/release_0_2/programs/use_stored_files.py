"""The files that 0.2.0 wrote answer lookups, keep every row, and import whole."""

import json
import shutil
from pathlib import Path

import numpy as np
from common import DAMP, FILES, HERE, SCALE, damped, saxpy, sql, two_cpus
from relocate import copy_database, copy_results

import tuner

ROWS = {"searches": 22, "runs": 25, "trials": 65, "finalists": 19, "probes": 1}
ROWS |= {"rules": 1, "direct_winners": 4, "shares": 3}
VIEWS = ("best", "winners", "runners_up")
# A migration may spell these anew, so long as the lookups below still work.
KEYS = ("device_id", "fingerprint", "size", "sizes", "plan_key", "check_key", "key")

cpu, other = two_cpus()
copy_database("old.db", cpu)
copy_results("old.jsonl", cpu)
before = {table: sql("old.db", f"SELECT * FROM {table}") for table in (*ROWS, *VIEWS)}
assert {table: len(before[table]) for table in ROWS} == ROWS


def check_lookups(**stored):
    """Only the user's own kernels are looked up. A later release may generate other sources."""

    def best(space, size, objective):
        return tuner.best(space, device=cpu, size=size, objective=objective, **stored)

    found = best(DAMP, "n=300000", "call")
    assert (found.match, found.outdated, found.config["WG"]) == ("exact", False, 256)
    assert found.direct["memory_in"] == "copy" and round(found.direct_ms, 1) == 21.2

    for n, config in [(700, {"WG": 4, "ITEMS": 1}), (900, {"WG": 256, "ITEMS": 8})]:
        found = best(DAMP, {"n": n}, "kernel")
        assert (found.match, found.outdated, found.rule) == ("rule", False, "n=1..20000")
        assert config.items() <= found.config.items()

    found = best(tuner.define(**saxpy()), "n=1000", "kernel:gb_s")
    assert (found.match, found.outdated, found.config["WG"]) == ("exact", False, 64)
    assert found.metrics["warps"] == 2 and round(found.metrics["gb_s"], 1) == 26

    found = best(SCALE, "n=1000", "kernel")
    assert (found.match, found.outdated, found.config["WG"]) == ("exact", False, 64)


check_lookups(db="old.db")
check_lookups(results="old.jsonl")

# A search goes on from the stored trials, and the file keeps all that it held.
assert tuner.search(SCALE, device=cpu, objective="kernel", trials=1, db="old.db").resumed == 3
for table, old_rows in before.items():
    now = sql("old.db", f"SELECT * FROM {table}")
    assert old_rows[0].keys() <= now[0].keys()
    if table in ROWS:
        for old in old_rows:
            kept = {name: value for name, value in old.items() if name not in KEYS}
            assert any(kept.items() <= row.items() for row in now), (table, old)

# Two devices take the stored share, for each kind of arrays.
damp = tuner.load(DAMP, device=f"{cpu.index}+{other.index}", db="old.db")
x, direct_x, direct_out = np.ones(300_000, np.float32), damp.empty([300_000]), damp.empty([300_000])
direct_x[...] = x
for given, out in [(x, np.empty_like(x)), (x, None), (direct_x, direct_out)]:
    np.testing.assert_allclose(damp(given, out=out), damped(x), 1e-4)
    assert damp.share == 0.45

# The manual's SQL.
WINNERS, UPLOADS, NEAREST = (HERE / "manual.sql").read_text().strip().split("\n\n")
assert [row["objective"] for row in sql("old.db", WINNERS)] == ["call"]
assert {"copy", "map", "use_host"} <= {row["strategy"] for row in sql("old.db", UPLOADS)}
asked = {"space": "convolution", "device": cpu.id, "dtype": "float32", "size": "", "bytes": 9.0}
assert [row["vec"] for row in sql("old.db", NEAREST, asked)] == [16]
warps = sql("old.db", "SELECT metrics ->> 'warps' AS warps FROM best WHERE space = 'saxpy'")
assert warps == [{"warps": 2}, {"warps": 2}]


def contents(path):
    """What both kinds of file carry. Neither carries shares, and times have four digits."""
    searched = "JOIN searches ON searches.id = search_id WHERE space != 'table'"
    queries = [
        f"SELECT space, objective, config, status, metrics, time_ms FROM trials {searched}",
        f"SELECT space, objective, config, time_ms FROM direct_winners {searched}",
        "SELECT space, objective, config, metrics, time_ms FROM best WHERE space != 'table'",
        "SELECT space, objective, configs, tree, share FROM rules",
    ]
    return [sorted(map(plain, sql(path, query))) for query in queries]


def plain(row):
    for name in row.keys() & {"config", "configs", "metrics", "tree"}:
        row[name] = json.loads(row[name])
    if row.get("time_ms"):
        row["time_ms"] = f"{row['time_ms']:.4g}"
    return json.dumps(row, sort_keys=True)


# Both files import whole, with the results of the line and of the built-in space.
shutil.copyfile(FILES / "database.sqlite", "original.db")
copy_database("again.db", cpu)
for file, trials in [("again.db", 65), ("old.jsonl", 59)]:
    merged = f"from_{Path(file).stem}.db"
    (added,) = tuner.import_(file, db=merged)
    assert (added.new_trials, added.new_rules, added.new_probes) == (trials, 1, 1), added
    assert contents(merged) == contents("original.db")
    check_lookups(db=merged)
    for old in before["best"]:
        if old["space"] in ("ramp", "convolution"):
            chosen = {"size": old["size"], "template": old["fingerprint"], "device": cpu.id}
            (optimum,) = tuner.compare(old["space"], db=merged, **chosen).devices
            assert json.loads(old["config"]).items() <= optimum.config.items()
