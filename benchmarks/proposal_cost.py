"""What a proposal costs after 1,000 trials, in the convolution space with made-up timings."""

import argparse
import statistics
import time
import zlib

import numpy as np

from tuner.frontends import catalog
from tuner.measure.health import choose
from tuner.space.problem import Problem
from tuner.trial import Config, Timing, Trial
from tuner.tuning.launch_facts import LaunchFacts
from tuner.tuning.optimizer import Optimizer


def made_up(config: Config, device: int) -> Trial:
    effects = [zlib.crc32(f"{device % 3}{item}".encode()) / 2**32 for item in config.items()]
    return Trial.timed(config, "ok", [Timing(effects[-2], sum(effects[:-2]), effects[-1])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1100, help="the last 200 are reported")
    count = parser.parse_args().trials
    space = catalog.resolve("convolution")
    problem = Problem(space, space.size(), choose(None), "call")
    domain = problem.domain
    rng = np.random.default_rng(0)
    for sources in (0, 8):
        history = [
            [made_up(domain.config(row), n) for row in domain.draw(rng, 100)]
            for n in range(sources)
        ]
        launches = LaunchFacts(problem, domain.choices)
        optimizer, costs = Optimizer(domain, "model", 0, history, launches), []
        for _ in range(count):
            started = time.perf_counter()
            optimizer.tell(made_up(optimizer.ask(1)[0], 0))
            costs.append((time.perf_counter() - started) * 1e3)
        late = costs[-200:]
        print(
            f"{sources} searches of history, the last {len(late)} of {count:,} trials, "
            f"ask and tell: mean {statistics.mean(late):.1f} ms, most {max(late):.0f}"
        )


if __name__ == "__main__":
    main()
