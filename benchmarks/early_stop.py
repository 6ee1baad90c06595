"""What the early stop saves and loses, beside a replay that goes on to the end of its trials."""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from tuner.tuning.explore import Plateau
from tuner.tuning.replay import Recording, read_table


def stops(path: Path, options: argparse.Namespace) -> list[tuple[int, int, float]]:
    """For each seed: the trials with the stop and without it, and the share of speed it keeps."""
    recording, found = Recording(read_table(path)), []
    for seed in range(options.seeds):
        replay = recording.search(options.trials, seed, workers=options.workers)
        plateau, count = Plateau(), 0
        while count < len(replay.trials) and not plateau.is_reached:
            plateau.add(replay.trials[count])
            count += 1
        # The trials in flight still end.
        count = min(count + options.workers - 1, len(replay.trials))
        found.append((count, len(replay.trials), replay.share(count) / replay.share()))
    return found


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("tables", type=Path, nargs="+")
    arguments.add_argument("--trials", type=int, default=500)
    arguments.add_argument("--workers", type=int, default=8)
    arguments.add_argument("--seeds", type=int, default=4)
    options = arguments.parse_args()
    with ProcessPoolExecutor() as pool:
        runs = [*itertools.chain(*pool.map(partial(stops, options=options), options.tables))]
    counts, whole, kept = np.array(runs).T
    print(
        f"{len(runs)} searches stop after {counts.mean():.0f} trials on average, which saves "
        f"{1 - counts.sum() / whole.sum():.0%}. They keep {kept.mean():.1%} of the speed. "
        f"{(kept < 0.99).sum()} lose over 1%, and the worst keeps {kept.min():.1%}."
    )


if __name__ == "__main__":
    main()
