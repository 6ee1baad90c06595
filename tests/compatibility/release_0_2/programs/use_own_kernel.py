"""`tune`, `define` and `load`, their results and their errors."""

import numpy as np
from common import has, raised, saxpy

import tuner

seen = []
result = tuner.tune(
    **saxpy(),
    device="cpu",
    objective="call",
    metrics={"warps": "WG / 32"},
    trials=4,
    time=300,
    memory=["copy"],
    set={"WG": [16, 64]},
    sampler="exhaustive",
    timeout=60,
    seed=1,
    fresh=True,
    db="own.db",
    progress=False,
    on_trial=seen.append,
)
assert len(seen) == len(result.trials) == sum(result.counts.values()) == 4
assert all((t.status == "wrong") == bool(t.config["BROKEN"]) for t in result.trials)
assert all(t.right or t.message for t in result.trials)
best = result.best
assert (best.config["BROKEN"], best.config["memory_in"]) == (0, "copy")
assert best.metrics["warps"] == best.config["WG"] / 32 and result.baseline.config["WG"] == 16
assert best.interval_ms[0] <= best.time_ms <= best.interval_ms[1]
assert best.config in [trial.config for trial in result.finalists]
assert (result.space.name, result.device.kind, result.objective) == ("saxpy", "cpu", "call")
assert (result.size.dtype, result.size.dims, result.resumed) == ("float32", {"n": 1000}, 0)
assert result.direct.config["memory_in"] == "copy" and "saxpy" in str(result)
has(result, "ties notes study seconds roofline instances direct_gain")
has(best, "samples upload_ms kernel_ms download_ms")

found = tuner.best("saxpy", db="own.db")
assert (found.config, found.match, found.metrics) == (best.config, "exact", best.metrics)
call = tuner.load(tuner.define(**saxpy()), device="cpu", db="own.db")
x, y = np.ones((2, 1000), np.float32)
assert call(y, x) is y and (y == 4).all() and call.found.match == "exact"
assert (call(y[:777], x[:777], a=0.5) == 4.5).all() and call.found.match == "nearest_size"
assert call.timing.time_ms > 0

wrong = raised(tuner.RequestError, tuner.search, "no such space")
missing = raised(tuner.NotTunedError, tuner.best, "saxpy", size="n=5", exact=True, db="own.db")
assert isinstance(wrong, ValueError) and isinstance(missing, LookupError)
assert isinstance(wrong, tuner.CltuneError) and isinstance(missing, tuner.CltuneError)
