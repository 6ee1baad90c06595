"""After a `call` search's run-off: how should the winner's kernel move direct arrays?"""

from collections.abc import Iterator
from typing import NamedTuple

from tuner.space.domain import Domain
from tuner.space.problem import Problem
from tuner.trial import CHUNKS, HOST_PHASES, Config, Trial, config_key, slower, with_interval
from tuner.tuning.scheduler import Scheduler

# Its part of the time for timed rounds.
SHARE_OF_RUN_OFF = 0.3
# A call that is this long and nearly all kernel has too little to gain for the time it would take.
_LONG_MS, _NEARLY_ALL = 50, 0.9


class DirectWinner(NamedTuple):
    trial: Trial
    # Its speed over the winner's on ordinary arrays, in the same rounds. 1 unless that is clear.
    gain: float


def hold_direct_run_off(
    scheduler: Scheduler, problem: Problem, domain: Domain, best: Trial, seconds: float
) -> DirectWinner | None:
    if best.ms() > _LONG_MS and best.ms("kernel_ms") > _NEARLY_ALL * best.ms():
        return None
    default = {**best.config, **problem.default_direct}
    wanted = [default, *({**best.config, **host} for host in _hosts(problem, domain))]
    configs = {config_key(x): x for x in [*(x for x in wanted if x in domain), best.config]}
    trials = scheduler.in_turn([best.config], [*configs.values()], seconds)
    right = [trial for trial in trials[1:] if trial.right]
    if not (right and trials[0].right):
        return None
    # A tie goes to the earliest entrant, so that noise does not add chunks.
    leader = min(right, key=Trial.ms)
    winner = next(trial for trial in right if not slower(trial, leader))
    gain = trials[0].ms() / winner.ms() if slower(trials[0], winner) else 1.0
    return DirectWinner(with_interval(winner), gain)


def _hosts(problem: Problem, domain: Domain) -> Iterator[Config]:
    """The other strategies copy every array on the host, whatever memory it is in."""
    sides = [side for side in HOST_PHASES if side in domain.choices]
    counts = [{CHUNKS: count} for count in domain.choices.get(CHUNKS, ())] or [{}]
    can_pin = not problem.device.shares_host and all("pinned" in domain.choices[x] for x in sides)
    for strategy in ("pinned" if can_pin else "copy", "use_host", "svm_system"):
        overlaps = strategy in ("pinned", "copy") and not problem.device.shares_host
        for chunks in counts if overlaps else counts[:1]:
            yield {**chunks, **dict.fromkeys(sides, strategy)}
