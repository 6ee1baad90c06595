"""`init`, and TOML files with a kernel or with one line."""

import shutil
from pathlib import Path

import numpy as np
from common import HERE, SCALE, cltune, cltune_json

import tuner

x = np.arange(100, dtype=np.float32)
assert (tuner.load(SCALE, device="cpu")(x, gain=2) == 2 * x).all()

shutil.copyfile(HERE / "scale.cl", "gain.cl")
assert "ITEMS" in tuner.init("gain.cl", kernel="scale", out="other.toml").read_text()
cltune("init gain.cl --kernel scale")
best = cltune_json("search --device cpu --space gain.toml --size n=100 --trials 2")["best"]
assert best["status"] == "ok" and "ITEMS" in best["config"]
assert (tuner.load("gain.toml", device="cpu", exact=True)(x, gain=2) == 2 * x).all()

Path("heat.toml").write_text("""
kind = "stencil"
line = "out = u + rate * (u[-1] - 2 * u + u[1])"
border = "nearest"

[scalars]
rate = 0.25
""")
assert tuner.search("heat.toml", device="cpu", size=(100,), trials=2).best.right
heat = tuner.load("heat.toml", device="cpu", exact=True)
assert heat(x, rate=0.5).tolist() == [0.5, *range(1, 99), 98.5]
