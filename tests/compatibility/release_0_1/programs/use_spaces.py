"""`Space` and its parts, `search_many`, `devices`, `best`, `load` and streams."""

import numpy as np
import pyopencl as cl
import pyopencl.array
from common import SMOOTH, has, smoothed

import tuner

cpu = next(device for device in tuner.devices() if device.kind == "cpu")
has(cpu, "index id name vendor kind kind_reason architecture driver memory fault selector")
has(cpu, "compute_units vector_width max_group_size max_group_shape max_image float64 cache")
has(cpu, "local_memory constant_memory global_memory max_buffer host workers")
assert {"copy", "map", "pinned", "alloc_host", "use_host"} <= set(cpu.memory) and not cpu.fault

rows = np.random.default_rng(0).random((30, 20), np.float32)
np.save("rows.npy", rows)
result = tuner.search(
    SMOOTH, device=cpu, size=(30, 20), dtype=np.float32, inputs={"rows": "rows.npy"}, trials=2
)
found = tuner.best(
    str(SMOOTH),
    device=cpu.id,
    size={"height": 30, "width": 20},
    dtype="float32",
    objective="call",
    exact=True,
    db=None,
)
assert (found.config, found.match, found.outdated) == (result.best.config, "exact", False)
assert (found.device.id, found.objective, found.starter) == (cpu.id, "call", False)
assert found.size.dims == {"height": 30, "width": 20} and cpu.name in found.tuned_on
assert found.time_ms > 0 and found.kernel_ms > 0 and found.config["chunks"] == 1
assert tuner.best(SMOOTH, device="cpu", size="31x20").match == "nearest_size"
assert tuner.best(SMOOTH, device="cpu", objective="stream").match == "other_objective"
assert tuner.best(SMOOTH, device="cpu", db="empty.db").match == "default"

smooth = tuner.load(SMOOTH, device="cpu", objective="call", exact=True, tune=None, db=None)
out = np.empty_like(rows)
assert smooth(rows, out=out, size="30x20") is out
np.testing.assert_allclose(out, smoothed(rows), 1e-5)
assert smooth.found.match == "exact"
has(smooth.timing, "time_ms upload_ms kernel_ms download_ms")
with smooth.stream(size=(30, 20), dtype="float32") as stream:
    with stream.write() as frame:
        frame[...] = rows
    with stream.read() as frame:
        np.testing.assert_allclose(frame, smoothed(rows), 1e-5)

queue = cl.CommandQueue(smooth.queue.context)
for own in ({"queue": queue}, {"context": queue.context}):
    resident = tuner.load(SMOOTH, **own)(pyopencl.array.to_device(queue, rows))
    np.testing.assert_allclose(resident.get(), smoothed(rows), 1e-5)

total = tuner.Space(
    name="total",
    template="""
    __kernel void total(__global const int *a, __global int *zero, __global int *out, int h, int w)
    {
        int sum = *zero;
        for (int i = 0; i < h * w; i++)
            sum += a[i] * ${one};
        *out = sum;
    }
    """,
    dims={"h": 8, "w": 8},
    dtypes=[np.int32],
    params={"one": [1]},
    buffers=[
        tuner.Buffer("a", "in", ("h", "w")),
        tuner.Buffer("zero", "scratch", (1,), zeroed=True),
        tuner.Buffer("out", "out", ()),
    ],
    launches=[tuner.Launch("total", args=["a", "zero", "out", "h", "w"], global_size=1)],
    reference=lambda a: a.sum(),
    any_size=True,
    any_shape=True,
    split=tuner.Split(axis="h", combine="sum"),
)
tuned = tuner.load(total, device="cpu", tune=0.5)
assert tuned(np.ones((2, 3, 4), np.int32)) == 24 and tuned.found.match == "exact"

picture = tuner.Space(
    "picture",
    source="""
    __kernel void read(__read_only image2d_t image, __global float *sum)
    {
        const int x = get_global_id(0), y = get_global_id(1);
        sum[y * 4 + x] += read_imagef(image, (int2)(x, y)).x + OFFSET;
    }
    """,
    dims={"n": 4},
    params={"OFFSET": [0]},
    buffers=[tuner.Buffer("image", "in", ("n", 4)), tuner.Buffer("sum", "inout", ("n", 4))],
    launches=[
        tuner.Launch("read", args=[tuner.Image(name="image"), "sum"], global_size=lambda n: (4, n))
    ],
    reference=lambda image, sum: image + sum,
)
hopeless = tuner.Space(
    "hopeless",
    source="__kernel void k(__global float *y) { *y = nonsense; }",
    dims={"n": 1},
    params={"P": [0]},
    buffers=[tuner.Buffer("y", "out", [1])],
    launches=[tuner.Launch("k", args=["y"], global_size=1)],
)
results = tuner.search_many(
    [picture, hopeless], devices=["cpu"], sizes=["n=3"], objective="first-call", trials=1
)
((search,), (failure,)) = results.searches, results.failures
assert (search.space.name, search.size.dims, search.best.status) == ("picture", {"n": 3}, "ok")
assert (failure.space.name, failure.device.id, failure.size.dims) == ("hopeless", cpu.id, {"n": 3})
assert "nonsense" in failure.message and results.skipped == [] and "picture" in str(results)
has(results, "notes")
