"""Records what a device's file in results/ lacks, or holds only for an older template.

That is a probe, searches and a rule for each built-in space, and the other devices' winners.
"""

import argparse
import re
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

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
from tuner.system.files import write_atomically

STEPS = ("probe", "searches", "rules", "visitors")
RESULTS = Path(__file__).parent.parent / "results"
# Searches under `call`, beside those at each space's default size and dtype.
FRAMES = [
    ("convolution", "height=1080,width=1920,filter=5", "uint8"),
    ("convolution", "height=2160,width=3840,filter=7", "float32"),
    ("separable", "height=2160,width=3840,filter=5,channels=3", "uint8"),
]
SEARCH_SECONDS = 20
# A CPU may spend all that time on the baseline, which must not ship as a winner.
LEAST_TRIALS = 4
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
    """One device's file. An old result stays in it until its successor has been recorded."""

    def __init__(self, device: Device, options: argparse.Namespace, scratch: Path) -> None:
        self.device, self.options = device, options
        self.file, self.db = file_of(device, options.folder), scratch / "cltune.db"
        self.spaces = {s.name: s for s in tuner.spaces() if options.space in (None, s.name)}
        # The trials of a range stay out of the file, because each lookup reads all files.
        self.db_of_ranges = scratch / "ranges.db"
        stored = DeviceResults(StoredDevice.of(device), device.driver, [], None)
        if self.file.exists():
            stored = results_file.read(self.file)
        self.probe = stored.probe
        self.rules = {rule.space: rule for rule in stored.rules}
        self.old_searches = [search for search in stored.searches if self.is_old(search)]
        # The database holds the current searches, so that other winners can be added to them.
        if current := [search for search in stored.searches if not self.is_old(search)]:
            file = scratch / "current.jsonl"
            file.write_text(results_file.render(replace(stored, searches=current, rules=[])))
            tuner.import_(file, db=self.db)

    def is_old(self, result: StoredSearch | StoredRule) -> bool:
        space = self.spaces.get(result.space)
        if space is None:
            return False
        if isinstance(result, StoredRule):
            is_redone = self.options.again or result.rule.sizes != RANGES[space.name][0]
        else:
            is_redone = self.options.again and "searches" in self.options.steps
        return is_redone or result.fingerprint != space.fingerprint

    def save(self, title: str) -> None:
        with open_reader(self.db) as reader:
            searches = reader.own()
            keys = {(x.space, x.size, x.objective) for x in searches}
            searches += [x for x in self.old_searches if (x.space, x.size, x.objective) not in keys]
            stored, rules = StoredDevice.of(self.device), [*self.rules.values()]
            results = DeviceResults(stored, self.device.driver, searches, self.probe, rules)
            write_atomically(results_file.render(results).encode(), self.file)
        print(f"{time.strftime('%X')} {self.file.name} has {title}.", flush=True)

    def record_probe(self) -> None:
        if self.probe is None or self.options.again:
            tuner.probe(device=self.device, memory=self.options.memory, db=self.db)
            with open_reader(self.db) as reader:
                self.probe = reader.own_probe(self.device)
            self.save("the probe")

    def record_searches(self) -> None:
        sizes = [(s.name, s.size().text, s.dtypes[0]) for s in self.spaces.values()]
        wanted = [("call", *each) for each in sizes + FRAMES if each[0] in self.spaces]
        if self.device.kind != "cpu":
            # Where data is copied, a call says little about the kernel, so that is searched first.
            wanted = [("kernel", *each) for each in sizes] + wanted
        for objective, name, size, dtype in wanted:
            key = {"size": size, "dtype": dtype, "objective": objective}
            with open_reader(self.db) as reader:
                if reader.own(space=name, **key):
                    continue
            request = {"memory": self.options.memory, "db": self.db, **key}
            result = self.search(name, SEARCH_SECONDS, **request)
            if len(result.trials) < LEAST_TRIALS:
                result = tuner.search(name, device=self.device, trials=LEAST_TRIALS, **request)
            outcome = f"{result.best.ms():.3g} ms after {len(result.trials)} trials"
            self.save(f"{name} at {size} under {objective}: {outcome}")
        if self.old_searches:
            self.old_searches = []
            self.save("no old searches any more")

    def record_rules(self) -> None:
        request = {"objective": "kernel", "db": self.db_of_ranges}
        if self.device.kind == "cpu":
            # Its kernels work on the caller's arrays, whose alignment changes which is fastest.
            request |= {"objective": "call", "memory": "use_host"}
        for name in self.spaces:
            if name in self.rules and not self.is_old(self.rules[name]):
                continue
            sizes, seconds = RANGES[name]
            result = self.search(name, seconds, size=sizes, **request)
            with open_reader(self.db_of_ranges) as reader:
                (self.rules[name],) = reader.own_rules(name)
            self.save(f"a rule for {name}")
            print(*result.notes[:2], sep="\n")

    def record_visitors(self) -> None:
        """Times the other files' winners here, which fills this device's portability cells."""
        with open_reader(self.db) as reader:
            searches = [search for search in reader.own() if search.space in self.spaces]
        for search in searches:
            alike = SearchFilter(search.size.dims, search.size.dtype, search.objective)
            scope = ReportScope.of(search.space, None, alike)
            print(*measure_cells(self.db, scope, self.options.memory, [self.device]))
            self.save(f"the visitors of {search.space} at {search.size} under {search.objective}")

    def search(self, name: str, seconds: float, **request: object) -> tuner.Result:
        return tuner.search(name, device=self.device, time=seconds * self.options.scale, **request)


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
    arguments.add_argument("--steps", nargs="+", choices=STEPS, help="take only these")
    arguments.add_argument("--again", action="store_true", help="replace current results too")
    arguments.add_argument("--memory", help="the strategies to search and probe")
    arguments.add_argument("--scale", type=float, default=1, help="multiplies the searches' time")
    arguments.add_argument("--folder", type=Path, default=RESULTS, help="where the file is")
    options = arguments.parse_args()
    if not options.folder.is_dir():
        arguments.error(f"{options.folder} is no folder. Create it first.")
    if options.steps is None:
        options.steps = STEPS[1:] if options.space else STEPS
    try:
        record(options)
    except tuner.CltuneError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The file is whole, and another run goes on from there.")


def record(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        recording = Recording(choose(options.device), options, Path(scratch))
        steps = {
            "probe": recording.record_probe,
            "searches": recording.record_searches,
            "rules": recording.record_rules,
            "visitors": recording.record_visitors,
        }
        for name, step in steps.items():
            if name in options.steps:
                step()


if __name__ == "__main__":
    main()
