"""A range search, recorded sizes, `search_many` and `check`."""

import csv
import shutil
from pathlib import Path

import numpy as np
from common import DAMP, HERE, damped

import tuner

options = {"objective": "kernel", "trials": 3}
rule = tuner.search(DAMP, device="cpu", size={"n": (1, 5000)}, **options).rule
assert rule.sizes == "n=1..5000" and rule.configs[0].keys() == {"WG", "ITEMS"} and rule.tree

damp = tuner.load(DAMP, device="cpu", record="sizes.csv")
for n in (6000, 6000, 7000):
    x = np.ones(n, np.float32)
    np.testing.assert_allclose(damp(x), damped(x), 1e-4)
assert (damp.found.match, damp.found.rule) == ("rule", "n=1..5000")
rows = csv.DictReader(Path("sizes.csv").read_text().splitlines())
assert {row["n"]: row["count"] for row in rows} == {"6000": "2", "7000": "1"}
assert tuner.search(DAMP, device="cpu", size="@sizes.csv", **options).rule.configs

for name in ("scale.cl", "scale.toml"):
    shutil.copyfile(HERE / name, name)
results = tuner.search_many(["scale.toml"], devices=["cpu"], sizes=["n=64", "n=99"], **options)
assert [each.size.dims["n"] for each in results.searches] == [64, 99] and not results.failures

# The tolerance is wide, because other tests run at the same time.
checked = tuner.check("scale.toml", tolerance=100)
assert checked.ok and [winner.status for winner in checked.winners] == ["ok", "ok"]
source = Path("scale.cl")
source.write_text(source.read_text().replace("gain * x[i]", "gain + x[i]", 1))
checked = tuner.check("scale.toml", size="n=99")
assert not checked and [winner.status for winner in checked.winners] == ["wrong"]
