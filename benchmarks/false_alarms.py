"""How often `tuner.check` fails winners that have not changed, and how it sees a real slowdown."""

import argparse
import sqlite3
import time
from contextlib import closing

from common import empty_database

import tuner

# A long call, a short one, and a kernel of some microseconds.
SEARCHES = [("2048x2048x7", "call"), ("300x400x5", "call"), ("64x64x3", "kernel")]


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--memory")
    arguments.add_argument("--runs", type=int, default=20)
    arguments.add_argument("--trials", type=int, default=20)
    arguments.add_argument("--slowdowns", type=float, nargs="*", default=[1.25, 1.5, 2])
    options, db = arguments.parse_args(), empty_database()
    for size, objective in SEARCHES:
        request = {name: getattr(options, name) for name in ("device", "memory", "trials")}
        tuner.search("convolution", size=size, objective=objective, db=db, **request)

    started, alarms, ratios = time.monotonic(), 0, []
    for _ in range(options.runs):
        checked = tuner.check("convolution", device=options.device, db=db)
        alarms += not checked
        ratios += [winner.time_ms / winner.stored_ms for winner in checked.winners]
    seconds = (time.monotonic() - started) / options.runs
    print(f"{alarms} false alarms in {options.runs} checks of {seconds:.1f} s.")
    print(f"The median times were {min(ratios):.2f} to {max(ratios):.2f} of the stored ones.")

    applied = 1.0
    for slowdown in options.slowdowns:
        # Shorter stored times look the same as a slower kernel.
        shorter = ", ".join(f"{name} = {name} / :by" for name in ("time_ms", "low_ms", "high_ms"))
        with closing(sqlite3.connect(db)) as connection, connection:
            connection.execute(f"UPDATE finalists SET {shorter}", {"by": slowdown / applied})
        applied = slowdown
        winners = tuner.check("convolution", device=options.device, db=db).winners
        found = sum(winner.status == "slower" for winner in winners)
        print(f"{slowdown}× as slow: found for {found} of {len(winners)} winners.")


if __name__ == "__main__":
    main()
