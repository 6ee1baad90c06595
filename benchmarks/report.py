"""The time and the memory that a report of many trials takes, and how long Chromium needs for it.

The searches are of `convolution`, at many sizes, with random configs and made-up times. The
starter results are on the page too. It needs Linux, Chromium and `pip install playwright`.
"""

import argparse
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import tuner
from tuner.frontends import catalog
from tuner.space.problem import Problem
from tuner.store.database import transaction, writing
from tuner.store.writer import SearchWriter, trial_row
from tuner.trial import Timing, Trial

# Ends once the browser has painted the page.
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
# Runs in a process of its own, and prints its seconds and its peak resident memory in KiB.
WRITE = """
import sys, time, tuner
started = time.perf_counter()
tuner.report(sys.argv[1], db=sys.argv[2])
status = open("/proc/self/status").read()
print(time.perf_counter() - started, status.split("VmHWM:")[1].split()[0])
"""


def fill(db: Path, searches: int, trials: int) -> None:
    rng, space, device = random.Random(0), catalog.resolve("convolution"), tuner.devices()[0]
    with writing(db) as opened:
        for number in range(searches):
            problem = Problem(space, space.size((512 + number, 1024, 5)), device, "call")
            writer = SearchWriter(opened, problem, fresh=False, timeout=30)
            baseline = Trial.timed(problem.baseline, "ok", [Timing(1, 2, 1)])
            writer.add(baseline)
            ids = {"search_id": writer.search_id, "run_id": number + 1}
            rows = []
            for _ in range(trials - 1):
                config = {name: rng.choice(values) for name, values in problem.choices.items()}
                timing = Timing(*(rng.uniform(2, 9) for _ in range(3)))
                rows.append({**ids, **trial_row(Trial.timed(config, "ok", [timing]), "")})
            with transaction(opened.conn):
                opened.table("trials").insert_all(rows)
            writer.add_run_off([baseline], baseline.config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=100)
    parser.add_argument("--trials", type=int, default=200, help="of each search")
    parser.add_argument("--rounds", type=int, default=7, help="in the browser")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        fill(db := Path(folder, "cltune.db"), options.searches, options.trials)
        path = Path(folder, "report.html")
        printed = subprocess.check_output([sys.executable, "-Pc", WRITE, path, db])
        seconds, peak_kib = map(float, printed.split())
        print(
            f"Written in {seconds:.1f} s, with a peak of {peak_kib * 1024 / 1e6:.0f} MB of memory: "
            f"a file of {path.stat().st_size / 1e6:.1f} MB"
        )
        if not options.rounds:
            return
        chromium = shutil.which("chromium") or shutil.which("google-chrome")
        browser = playwright.chromium.launch(executable_path=chromium)
        for label, width, slowdown in (("desktop", 1280, 1), ("phone", 360, 4)):
            times = []
            for _ in range(options.rounds):
                page = browser.new_page(viewport={"width": width, "height": 740})
                session = page.context.new_cdp_session(page)
                session.send("Emulation.setCPUThrottlingRate", {"rate": slowdown})
                started = time.perf_counter()
                page.goto(path.as_uri())
                page.evaluate(PAINTED)
                times.append(time.perf_counter() - started)
                screens = page.evaluate("document.documentElement.scrollHeight") / 740
                page.close()
            opens = f"opens in {statistics.median(times):.2f} s (at most {max(times):.2f})"
            print(f"As a {label}, with the CPU at 1/{slowdown}: it {opens}, {screens:.1f} screens")


if __name__ == "__main__":
    main()
