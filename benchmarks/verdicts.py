"""Searches each family of the tests' tables of kernels, and counts the mistaken verdicts."""

import argparse
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import tuner
from tuner.system.machine import cache_folder

sys.path.append(str(Path(__file__).parent.parent / "tests" / "helpers"))
import hidden_errors
from kernel_table import FAMILIES


def is_served(
    space: tuner.Space, config: dict[str, int], device: str, *inputs: object, **scalars: float
) -> bool:
    """Whether an application's check accepts the config for this call."""
    # A check that passed earlier must not count.
    shutil.rmtree(cache_folder() / "passed", ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            db = Path(folder) / "verdicts.db"
            tuner.load(space, device=device, config=config, db=db)(*inputs, **scalars)
        except tuner.NotTunedError:
            return False
    return True


def count_hidden_errors(device: str, most: int | None) -> None:
    """These pass a trial, so only the revealing cases can find them."""
    calls, misses = [*hidden_errors.calls()][:most], Counter()
    for name, space, array, scalars in calls:
        for fast, kind in enumerate(("right", "wrong")):
            if is_served(space, {"FAST": fast}, device, array, **scalars) != (kind == "right"):
                misses[kind] += 1
                print(f"Missed: {name}, is {kind}", flush=True)
    print(f"{len(calls)} hidden errors: {misses['wrong']} missed, {misses['right']} false alarms")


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
            space = tuner.define(**family.arguments(data, given.seed))
            # A right kernel must pass the run-off and a check too. A wrong one must fail its trial.
            for number, name in enumerate(names):
                own = [trial.right for trial in trials if trial.config["V"] == number]
                kind = "right" if name in family.right else "wrong"
                if kind == "right":
                    inputs = space.examples.values()
                    own.append(is_served(space, {"V": number}, given.device, *inputs))
                cases[kind] += 1
                if not own or (not all(own) if kind == "right" else own[0]):
                    misses[kind] += 1
                    print(f"Missed: {family.name}, {name}, on {data} data, is {kind}", flush=True)
    for kind in ("right", "wrong"):
        kernels = sum(len(getattr(family, kind)) for family in families)
        print(f"{kernels} {kind} kernels: {misses[kind]} misses in {cases[kind]} cases")
    count_hidden_errors(given.device, given.families)


if __name__ == "__main__":
    main()
