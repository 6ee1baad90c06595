"""Probes a device, searches the built-in spaces on it, and writes its file in results/."""

import argparse
import re
import tempfile
from pathlib import Path

import tuner
from tuner.hardware.device import Device
from tuner.measure.health import choose
from tuner.reporting.grouping import Request
from tuner.reporting.portability import measure_cells
from tuner.store import results_file
from tuner.store.reader import open_reader
from tuner.store.selection import SearchFilter

# Beside each space's default size and dtype.
EXTRA = [("convolution", "1080x1920x5", "uint8")]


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


def cross(device: Device, options: argparse.Namespace, db: Path) -> None:
    """Times the winners of the other files here, which fills this device's portability cells."""
    with open_reader(db) as reader:
        searches = reader.own(device_id=device.id, driver=device.driver)
    current = {(s.name, s.fingerprint) for s in tuner.spaces() if options.space in (None, s.name)}
    for search in (s for s in searches if (s.space, s.fingerprint) in current):
        alike = SearchFilter(search.size.dims, search.size.dtype, search.objective)
        notes = measure_cells(db, Request.of(search.space, None, alike), options.memory, [device])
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
    options = arguments.parse_args()
    device = choose(options.device)
    driver = device.driver.replace("Portable Computing Language", "pocl")
    name = re.sub(r"[^a-z0-9.]+", "-", f"{device.name} {driver}".lower()).strip("-")
    with tempfile.TemporaryDirectory() as scratch:
        db = options.db or Path(scratch) / "cltune.db"
        file = options.folder / f"{name}.jsonl"
        if (options.cross or options.space) and not file.exists():
            arguments.error(f"{file} does not exist yet. Record all spaces first.")
        if options.cross:
            tuner.import_(file, db=db)
            cross(device, options, db)
        else:
            if options.space:
                kept = {search.space for search in results_file.read(file).searches}
                for space in sorted(kept - {options.space}):
                    tuner.import_(file, space=space, db=db)
            record(device, options, db)
        tuner.export(format="results", device=device, db=db, out=file)
    print(f"Wrote {file}")


if __name__ == "__main__":
    main()
