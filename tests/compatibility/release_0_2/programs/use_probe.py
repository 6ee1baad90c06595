"""`probe`, and the figures that the manual names."""

from common import cltune_json, has

import tuner

probe = cltune_json("probe --device cpu --memory copy --quick")
has(probe, "device seconds advice")
figures = probe["figures"]
copy = figures["memory"]["copy"]
assert copy["device_read_gbs"] > 0 and copy["zero_copy"]["verdict"] in ("yes", "unclear", "no")
assert figures["shapes"]["16"]["4"] > 0 and figures["hop_ns"]["indices"] > 0
has(figures, "bytes quick failures timer_fault")
has(copy, "device_write_gbs host_read_gbs host_write_gbs host_read_input_gbs")
has(copy, "allocate_ms first_touch_ms bytes direct")
has(copy["zero_copy"], "ms host_copy_ms")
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
assert figures in [each["figures"] for each in cltune_json("compare --probe")["probes"]]

probe = tuner.probe(device="cpu", memory=["use_host"], quick=True, progress=False)
assert probe.figures["memory"]["use_host"]["device_read_gbs"] > 0
assert probe.device.kind == "cpu" and probe.advice and "use_host" in str(probe)
