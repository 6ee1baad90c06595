"""The probe's bandwidth and float32 throughput beside those of clpeak, in turn."""

import argparse
import re
import subprocess

from common import empty_database

import tuner
from tuner.hardware.device import Device
from tuner.probing.figures import bandwidth_gbs


def run(*arguments: str) -> str:
    return subprocess.run(["clpeak", *arguments], capture_output=True, text=True, check=True).stdout


def clpeak(device: Device, test: str) -> float:
    """The best of its vector widths, by device events."""
    # Its OpenCL loader may order the platforms differently. With no such device it only lists them.
    platforms = re.findall(r"Platform: (.*)", run("-d", "99"))
    number = next(n for n, name in enumerate(platforms) if device.driver.startswith(name))
    printed = run("-p", str(number), "-d", str(device.position[1]), "--use-event-timer", test)
    return max(map(float, re.findall(r"float\d* *: ([\d.]+)", printed)))


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--quick", action="store_true", help="run the quick probe")
    options = arguments.parse_args()
    for _ in range(options.rounds):
        probe = tuner.probe(
            device=options.device, memory="copy", quick=options.quick, db=empty_database()
        )
        figures = probe.figures
        reading = clpeak(probe.device, "--global-bandwidth")
        computing = clpeak(probe.device, "--compute-sp")
        for name, ours, theirs in (
            ("read, GB/s", figures["access"]["coalesced"]["read_gbs"], reading),
            ("best bandwidth, GB/s", bandwidth_gbs(figures), reading),
            (
                "float32, GFLOP/s",
                figures["arithmetic"]["float32"]["multiply_add_gflops"],
                computing,
            ),
        ):
            print(f"{name}: {ours:,.1f}, clpeak {theirs:,.1f} ({ours / theirs:.0%})", flush=True)


if __name__ == "__main__":
    main()
