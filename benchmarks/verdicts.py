"""Searches each family of the tests' table of kernels, and counts the mistaken verdicts."""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import tuner

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from kernel_table import FAMILIES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--families", type=int, help="only this many of the table's first")
    given = parser.parse_args()
    families = FAMILIES[: given.families]
    cases, misses = Counter(), Counter()
    for family in families:
        for data in family.data:
            trials, names = [], list(family.bodies)
            with tempfile.TemporaryDirectory() as folder, suppress(tuner.CltuneError):
                trials += tuner.tune(
                    **family.arguments(data, given.seed),
                    device=given.device,
                    objective="kernel",
                    trials=len(names),
                    db=Path(folder) / "verdicts.db",
                    on_trial=trials.append,
                ).finalists
            # A right kernel must pass the run-off too. A wrong one must fail its trial.
            for number, name in enumerate(names):
                own = [trial.right for trial in trials if trial.config["V"] == number]
                kind = "right" if name in family.right else "wrong"
                cases[kind] += 1
                if not own or (not all(own) if kind == "right" else own[0]):
                    misses[kind] += 1
                    print(f"Missed: {family.name}, {name}, on {data} data, is {kind}", flush=True)
    for kind in ("right", "wrong"):
        kernels = sum(len(getattr(family, kind)) for family in families)
        print(f"{kernels} {kind} kernels: {misses[kind]} misses in {cases[kind]} cases")


if __name__ == "__main__":
    main()
