"""Records what a device's file in results/ lacks, or holds only for an older template.

That is a probe, searches and a rule for each built-in space, and the other devices' winners.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import tuner
from tuner.hardware.device import Device
from tuner.measure.health import choose
from tuner.reporting.portability import measure_cells
from tuner.reporting.scope import ReportScope
from tuner.store import results_file
from tuner.store.reader import open_reader
from tuner.store.records import StoredDevice, StoredRule, StoredSearch
from tuner.store.results_file import DeviceResults
from tuner.store.selection import SearchFilter

STEPS = ("probe", "searches", "rules", "others")
# Searches under `call`, beside those at each space's default size and dtype.
FRAMES = [
    ("convolution", "height=1080,width=1920,filter=5", "uint8"),
    ("convolution", "height=2160,width=3840,filter=7", "float32"),
    ("separable", "height=2160,width=3840,filter=5,channels=3", "uint8"),
]
SEARCH_SECONDS = 20
# The range of each space's rule, and its seconds.
RANGES = {
    "add": ("height=64..16777216,width=1..16384", 20),
    "convolution": ("height=128..4096,width=128..4096,filter=3..31", 70),
    "gemm": ("m=1..4096,n=1..4096,k=64..65536", 240),
    "histogram": ("height=64..16777216,width=1..16384", 20),
    "reduction": ("height=64..16777216,width=1..16384", 20),
    "separable": ("height=128..4096,width=128..4096,filter=3..31", 45),
    "transpose": ("height=2..8388608,width=2..8388608", 40),
}


class Recording:
    """One device's file. It is written after each search, so an interrupted run loses little."""

    def __init__(self, device: Device, options: argparse.Namespace, scratch: Path) -> None:
        self.device, self.options = device, options
        self.file, self.db = file_of(device, options.folder), scratch / "cltune.db"
        self.spaces = {s.name: s for s in tuner.spaces() if options.space in (None, s.name)}
        # The trials of a range stay out of the file, because each lookup reads all files.
        self.db_of_ranges = scratch / "ranges.db"
        held = DeviceResults(StoredDevice.of(device), device.driver, [], None)
        if self.file.exists():
            held = results_file.read(self.file)
        self.rules = [rule for rule in held.rules if self.keeps(rule, "rules")]
        searches = [search for search in held.searches if self.keeps(search, "searches")]
        self.probe = None if options.again and "probe" in options.steps else held.probe
        if searches:
            kept = scratch / "kept.jsonl"
            kept.write_text(results_file.render(replace(held, searches=searches, rules=[])))
            tuner.import_(kept, db=self.db)

    def keeps(self, result: StoredSearch | StoredRule, step: str) -> bool:
        space = self.spaces.get(result.space)
        if space is None or step not in self.options.steps:
            return True
        if isinstance(result, StoredRule) and result.rule.sizes != RANGES[space.name][0]:
            return False
        return result.fingerprint == space.fingerprint and not self.options.again

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        started = perf_counter()
        yield
        with open_reader(self.db) as reader:
            stored, driver = StoredDevice.of(self.device), self.device.driver
            results = DeviceResults(stored, driver, reader.own(), self.probe, self.rules)
            self.file.write_text(results_file.render(results))
        print(f"Recorded {title} in {perf_counter() - started:.0f} s.\n", flush=True)

    def record_probe(self) -> None:
        if self.probe is None:
            with self.step("the probe"):
                print(tuner.probe(device=self.device, memory=self.options.memory, db=self.db))
                with open_reader(self.db) as reader:
                    self.probe = reader.own_probe(self.device)

    def record_searches(self) -> None:
        usual = [(s.name, s.size().text, s.dtypes[0]) for s in self.spaces.values()]
        wanted = [("call", *each) for each in usual + FRAMES if each[0] in self.spaces]
        if self.device.kind != "cpu":
            # Where data is copied, a call says little about the kernel, so that is searched first.
            wanted = [("kernel", *each) for each in usual] + wanted
        for objective, name, size, dtype in wanted:
            key = {"size": size, "dtype": dtype, "objective": objective}
            with open_reader(self.db) as reader:
                if reader.own(space=name, **key):
                    continue
            with self.step(f"{name} at {size} under {objective}"):
                self.search(name, SEARCH_SECONDS, memory=self.options.memory, db=self.db, **key)

    def record_rules(self) -> None:
        request = {"objective": "kernel", "db": self.db_of_ranges}
        if self.device.kind == "cpu":
            # Its kernels work on the caller's arrays, whose alignment changes which is fastest.
            request |= {"objective": "call", "memory": "use_host"}
        for name in self.spaces:
            if any(rule.space == name for rule in self.rules):
                continue
            with self.step(f"the rule of {name}"):
                sizes, seconds = RANGES[name]
                self.search(name, seconds, size=sizes, **request)
                with open_reader(self.db_of_ranges) as reader:
                    self.rules += reader.own_rules(name)

    def record_others(self) -> None:
        """Times the other files' winners here, which fills this device's portability cells."""
        with open_reader(self.db) as reader:
            searches = [search for search in reader.own() if search.space in self.spaces]
        for search in searches:
            if search.fingerprint != self.spaces[search.space].fingerprint:
                continue
            alike = SearchFilter(search.size.dims, search.size.dtype, search.objective)
            scope = ReportScope.of(search.space, None, alike)
            with self.step(f"other winners of {search.space} at {search.size}"):
                print(*measure_cells(self.db, scope, self.options.memory, [self.device]))

    def search(self, name: str, seconds: float, **request: object) -> None:
        print(tuner.search(name, device=self.device, time=seconds * self.options.scale, **request))


def file_of(device: Device, folder: Path) -> Path:
    driver = device.driver.replace("Portable Computing Language", "pocl")
    name = re.sub(r"[^a-z0-9.]+", "-", f"{device.name} {driver}".lower()).strip("-")
    file = folder / f"{name}.jsonl"
    # Virtual CPUs of different generations share one name.
    if file.exists() and results_file.read(file).device.architecture != device.architecture:
        return folder / f"{name}-{device.architecture}.jsonl"
    return file


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device")
    arguments.add_argument("--space", choices=RANGES, help="leave the other spaces as they are")
    arguments.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    arguments.add_argument("--again", action="store_true", help="replace current results too")
    arguments.add_argument("--memory", help="the strategies to search and probe")
    arguments.add_argument("--scale", type=float, default=1, help="multiplies the searches' time")
    arguments.add_argument("--folder", type=Path, default=Path(__file__).parent.parent / "results")
    options = arguments.parse_args()
    if options.space:
        options.steps = [step for step in options.steps if step != "probe"]
    with tempfile.TemporaryDirectory() as scratch:
        recording = Recording(choose(options.device), options, Path(scratch))
        steps = {
            "probe": recording.record_probe,
            "searches": recording.record_searches,
            "rules": recording.record_rules,
            "others": recording.record_others,
        }
        for name, record in steps.items():
            if name in options.steps:
                record()
    print(f"{recording.file} is up to date.")


if __name__ == "__main__":
    main()
