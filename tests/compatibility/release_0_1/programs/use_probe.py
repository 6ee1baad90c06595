"""`probe`. use_commands.py names each of its figures."""

import tuner

probe = tuner.probe(device="cpu", memory=["use_host"], quick=True, db="own.db", progress=False)
assert probe.figures["memory"]["use_host"]["zero_copy"]["verdict"] in ("yes", "unclear", "no")
assert probe.device.kind == "cpu" and probe.seconds > 0
assert probe.advice and "use_host" in str(probe)
