"""An energy search. New processes then measure its winner again, in turn with the fastest one."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from common import cold_search, parser, retime

from tuner.frontends import catalog
from tuner.space.problem import Problem
from tuner.text import joules, milliseconds
from tuner.trial import WATTS, Config, Trial


def again(space: str, facts: tuple, configs: list[Config], seconds: float) -> list[Trial]:
    return retime(Problem(catalog.resolve(space), *facts), configs, 1, seconds)


def described(trial: Trial) -> str:
    return f"{joules(trial.energy_j)}, {milliseconds(trial.ms())}, {trial.metrics[WATTS]:.0f} W"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--space", default="convolution")
    arguments.add_argument("--objective", default="kernel:energy")
    arguments.add_argument("--memory")
    arguments.add_argument("--time", type=float, default=30, help="seconds for the search")
    arguments.add_argument("--repeats", type=int, default=3, help="how many new processes")
    arguments.add_argument("--seconds", type=float, default=5, help="of bursts in each")
    options = arguments.parse_args()
    limits = {name: getattr(options, name) for name in ("objective", "memory", "time")}
    result = cold_search(options, options.space, trials=None, **limits)
    best, fastest = result.best, result.front[0]
    configs = [best.config] + [fastest.config] * (fastest is not best)
    print(f"In the search: the winner {described(best)}; the fastest {described(fastest)}")
    facts = (result.size, result.device, result.objective)
    for _ in range(options.repeats):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            trials = pool.submit(again, options.space, facts, configs, options.seconds).result()
        print(
            f"In a new process: the winner {described(trials[0])} "
            f"({trials[0].energy_j / best.energy_j - 1:+.1%}); the fastest {described(trials[-1])}",
            flush=True,
        )


if __name__ == "__main__":
    main()
