"""Probes a device, searches the built-in spaces on it, and writes its file in results/."""

import argparse
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import tuner
from tuner.hardware.device import Device
from tuner.measure.health import choose
from tuner.reporting.portability import measure_cells
from tuner.reporting.scope import ReportScope
from tuner.store import results_file
from tuner.store.reader import open_reader
from tuner.store.records import StoredDevice
from tuner.store.results_file import DeviceResults
from tuner.store.selection import SearchFilter

# Beside each space's default size and dtype.
EXTRA = [
    ("convolution", "1080x1920x5", "uint8"),
    ("separable", "height=2160,width=3840,filter=5,channels=3", "uint8"),
]
# The ranges of the rules, with the seconds for each on a GPU.
RANGES = [
    ("gemm", "m=1..4096,n=1..4096,k=64..65536", 300),
    ("add", "height=64..16777216,width=1..16384", 20),
    ("histogram", "height=64..16777216,width=1..16384", 20),
    ("reduction", "height=64..16777216,width=1..16384", 20),
    ("transpose", "height=2..8388608,width=2..8388608", 40),
    ("convolution", "height=128..4096,width=128..4096,filter=3..15", 55),
    ("separable", "height=128..4096,width=128..4096,filter=3..31", 45),
]


def record(device: Device, options: argparse.Namespace, db: Path) -> None:
    shared = {"device": device, "memory": options.memory, "db": db}
    if not options.space:
        print(tuner.probe(**shared), end="\n\n", flush=True)
    wanted = [(space.name, space.size().text, space.dtypes[0]) for space in tuner.spaces()]
    # Where data is copied, a call says little about the kernel, so that is searched first.
    for objective in ["call"] if device.kind == "cpu" else ["kernel", "call"]:
        for name, size, dtype in wanted + EXTRA * (objective == "call"):
            if options.space not in (None, name):
                continue
            key = {"size": size, "dtype": dtype, "objective": objective}
            with open_reader(db) as reader:
                held = reader.own(space=name, device_id=device.id, driver=device.driver, **key)
            if not held:
                moves_data = objective == "call" and device.kind != "cpu"
                trials = options.trials // 2 if moves_data else options.trials
                print(tuner.search(name, trials=trials, **key, **shared), end="\n\n", flush=True)


def record_rules(device: Device, options: argparse.Namespace, db: Path, file: Path) -> None:
    """Keeps the rest of the file. The trials stay out, because each lookup reads all files."""
    stored = StoredDevice.of(device)
    held = (
        results_file.read(file) if file.exists() else DeviceResults(stored, device.driver, [], None)
    )
    # A CPU's kernels work on the caller's arrays, whose alignment changes which one is fastest.
    objective, memory = ("call", "use_host") if device.kind == "cpu" else ("kernel", None)
    for name, sizes, seconds in RANGES:
        if options.space in (None, name) and options.rules in sizes:
            shared = {"device": device, "objective": objective, "memory": memory, "db": db}
            print(
                tuner.search(name, size=sizes, time=seconds * options.scale, **shared), flush=True
            )
            with open_reader(db) as reader:
                rules = {(r.space, r.rule.sizes): r for r in [*held.rules, *reader.own_rules()]}
            file.write_text(results_file.render(replace(held, rules=[*rules.values()])))


def cross(device: Device, options: argparse.Namespace, db: Path) -> None:
    """Times the winners of the other files here, which fills this device's portability cells."""
    with open_reader(db) as reader:
        searches = reader.own(device_id=device.id, driver=device.driver)
    current = {(s.name, s.fingerprint) for s in tuner.spaces() if options.space in (None, s.name)}
    for search in (s for s in searches if (s.space, s.fingerprint) in current):
        alike = SearchFilter(search.size.dims, search.size.dtype, search.objective)
        notes = measure_cells(
            db, ReportScope.of(search.space, None, alike), options.memory, [device]
        )
        print(search.space, search.size, search.objective, *notes, flush=True)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device")
    arguments.add_argument("--space", help="record only this space, and keep the rest of the file")
    arguments.add_argument("--memory", help="the strategies to search and probe")
    arguments.add_argument("--trials", type=int, default=150)
    arguments.add_argument("--db", type=Path, help="its searches are written too, and not repeated")
    arguments.add_argument("--folder", type=Path, default=Path(__file__).parent.parent / "results")
    arguments.add_argument(
        "--cross", action="store_true", help="only add other devices' winners to its file"
    )
    arguments.add_argument(
        "--rules",
        nargs="?",
        const="",
        metavar="TEXT",
        help="record only rules: all, or by a part of their range",
    )
    arguments.add_argument("--scale", type=float, default=1, help="multiplies the rules' seconds")
    options = arguments.parse_args()
    device = choose(options.device)
    driver = device.driver.replace("Portable Computing Language", "pocl")
    name = re.sub(r"[^a-z0-9.]+", "-", f"{device.name} {driver}".lower()).strip("-")
    with tempfile.TemporaryDirectory() as scratch:
        db = options.db or Path(scratch) / "cltune.db"
        file = options.folder / f"{name}.jsonl"
        # Virtual CPUs of different generations share one name.
        if file.exists() and results_file.read(file).device.architecture != device.architecture:
            file = file.with_name(f"{name}-{device.architecture}.jsonl")
        if options.rules is not None:
            record_rules(device, options, db, file)
            return
        if (options.cross or options.space) and not file.exists():
            arguments.error(f"{file} does not exist yet. Record all spaces first.")
        if options.cross:
            tuner.import_(file, db=db)
            cross(device, options, db)
        else:
            if options.space:
                held = results_file.read(file)
                kept = {each.space for each in [*held.searches, *held.rules]}
                for space in sorted(kept - {options.space}):
                    tuner.import_(file, space=space, db=db)
            record(device, options, db)
        tuner.export(format="results", device=device, db=db, out=file)
    print(f"Wrote {file}")


if __name__ == "__main__":
    main()
