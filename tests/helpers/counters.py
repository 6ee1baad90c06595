"""Folders that stand in for Linux's /sys, with counters that move."""

import threading
import time
from contextlib import contextmanager


def folder(root, kind, entry, **files):
    path = root / "class" / kind / entry
    path.mkdir(parents=True)
    for name, text in files.items():
        (path / name).write_text(f"{text}\n")
    return path


@contextmanager
def counting(watts_of_files, wraps_at_uj=2**60):
    """Each file counts microjoules at its rate. That may be a function of nothing."""
    ended = threading.Event()

    def count():
        totals, last = dict.fromkeys(watts_of_files, 0.0), time.perf_counter()
        while not ended.wait(0.002):
            step, last = (now := time.perf_counter()) - last, now
            for file, watts in watts_of_files.items():
                totals[file] += 1e6 * step * (watts() if callable(watts) else watts)
                # A reader must never see half a number.
                file.with_suffix(".new").write_text(f"{int(totals[file]) % wraps_at_uj}\n")
                file.with_suffix(".new").replace(file)

    thread = threading.Thread(target=count)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def zone(root, entry, name, wraps_at_uj=2**60):
    files = {"name": name, "energy_uj": 0, "max_energy_range_uj": wraps_at_uj}
    return folder(root, "powercap", entry, **files) / "energy_uj"
