"""`define`, `tune`, `search`, their results and their errors."""

from pathlib import Path

import numpy as np
import optuna
from common import HERE, has, raised, saxpy

import tuner

TIMES = "time_ms upload_ms kernel_ms download_ms"

seen = []
result = tuner.tune(
    **saxpy(),
    device="cpu",
    objective="call",
    trials=4,
    time=300,
    memory=["copy"],
    set={"WG": [16, 64]},
    sampler="exhaustive",
    timeout=60,
    seed=1,
    fresh=True,
    cluster=None,
    db="own.db",
    progress=False,
    on_trial=seen.append,
)
assert len(seen) == len(result.trials) == sum(result.counts.values()) == 4
assert all((t.status == "wrong") == bool(t.config["BROKEN"]) for t in result.trials)
assert all(t.message for t in result.trials if t.status == "wrong")
assert result.best.config["BROKEN"] == 0 and result.best.config["memory_in"] == "copy"
assert result.baseline.config["WG"] == 16
assert result.best.interval_ms[0] <= result.best.time_ms <= result.best.interval_ms[1]
assert result.best.config in [trial.config for trial in result.finalists]
assert (result.resumed, result.instances, result.objective) == (0, 1, "call")
assert (result.space.name, result.device.kind, result.roofline) == ("saxpy", "cpu", None)
assert (result.size.dtype, result.size.dims["arg0_dim0"]) == ("float32", 1000)
assert isinstance(result.study, optuna.Study) and result.seconds["total"] > 0
has(result, "ties notes")
has(result.best, f"config status message samples {TIMES}")
has(result.best.samples[0], TIMES)
assert "saxpy" in str(result)

found = tuner.best("saxpy", db="own.db")
assert (found.config, found.match) == (result.best.config, "exact")
x, y = np.ones((2, 1000), np.float32)
assert tuner.load(tuner.define(**saxpy()), db="own.db")(y, x) is y
assert (y == 4).all()

Path("square.cl.mako").write_text("""
#include "third.h"
__kernel void square(__global float *y, __global const float *x, __local float *room, int n)
{
    const int i = get_global_id(0);
    room[get_local_id(0)] = ${"3 * THIRD" if thirds else "1"} * ${spelling} * ${factor}f;
    if (i < n)
        y[i] = x[i] * x[i] * room[get_local_id(0)];
}
""")
space = tuner.define(
    name="squares",
    template=Path("square.cl.mako"),
    kernel="square",
    args=[tuner.Out(array=y), tuner.In(array=x), tuner.Local(nbytes=256), lambda: np.int32(1000)],
    params={"group": range(16, 65, 16), "thirds": [False, True], "spelling": "ONE", "factor": 1.0},
    constraints=[lambda group: group != 48],
    global_size=(1000,),
    local_size=lambda group: (group,),
    local_bytes=0,
    baseline={"group": 32},
    reference=lambda x: x * x,
    rtol=1e-5,
    atol=1e-6,
    flops=1000,
    options=["-DONE=1"],
    include_dirs=[HERE / "include"],
    alignment=16,
)
for sampler in ("tpe", optuna.samplers.RandomSampler(0)):
    again = tuner.search(space, device=0, objective="kernel", trials=2, sampler=sampler)
assert (again.resumed, again.baseline.config["group"]) == (2, 32)
assert (tuner.load("squares")(2 * x) == 4).all()


def stop(trial):
    raise KeyboardInterrupt


interruption = raised(tuner.Interrupted, tuner.tune, **saxpy(), device="cpu", on_trial=stop)
assert isinstance(interruption, KeyboardInterrupt) and interruption.result.best.config["WG"] == 16
wrong = raised(tuner.RequestError, tuner.search, "no such space")
missing = raised(tuner.NotTunedError, tuner.best, "add", exact=True)
assert isinstance(wrong, ValueError) and isinstance(missing, LookupError)
assert isinstance(wrong, tuner.CltuneError) and isinstance(missing, tuner.CltuneError)
