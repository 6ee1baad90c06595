"""What each rewrite of a winner is worth: it is timed in turn with the configs that lack one."""

from tuner.space.problem import Problem
from tuner.trial import Config, Trial
from tuner.tuning.scheduler import Scheduler

# A winner has about so many rewrites.
USUAL_COUNT = 7


def worth_of_rewrites(
    scheduler: Scheduler, problem: Problem, winner: Config, seconds: float
) -> dict[str, float | None]:
    """The kernel's time without each rewrite, over its time with it. None if others need it.

    One that could not be timed is left out.
    """
    rewriter = problem.space.rewriter
    without = dict(rewriter.without_each(winner)) if rewriter else {}
    feasible = [config for config in without.values() if problem.allows(config)]
    trials = scheduler.in_turn([winner, *feasible], [], seconds) if feasible else []

    def timed(config: Config) -> Trial | None:
        return next((trial for trial in trials if trial.config == config and trial.right), None)

    worth: dict[str, float | None] = {}
    for name, config in without.items():
        if config not in feasible:
            worth[name] = None
        elif (best := timed(winner)) and (other := timed(config)):
            worth[name] = other.ms("kernel_ms") / best.ms("kernel_ms")
    return worth
