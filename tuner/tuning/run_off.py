"""The run-off: the last step of a search, which times the best configs in turn and picks one.

The finalists run beside the baseline, the default config and the stored winner. The winner is then
timed on direct arrays, and without each of its rewrites.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tuner.measure.rounds import pick
from tuner.space.domain import Domain
from tuner.store.writer import SearchWriter
from tuner.trial import (
    CHUNKS,
    HOST_PHASES,
    Config,
    Trial,
    beats,
    config_key,
    costlier,
    describe,
    host_part,
    kernel_part,
    slower,
)
from tuner.tuning.metrics import Metrics
from tuner.tuning.options import Task
from tuner.tuning.scheduler import Scheduler
from tuner.tuning.state import TransferCosts

FINALISTS = 5
# Other memory strategies get a place if their total is within this ratio.
_CLOSE = 1.25
# A kernel within this ratio of the best counts as good. The run-off measures it anew.
_NEARLY_BEST = 1.05
# A config that takes this many times as long as the fastest seldom saves that much power.
_MAY_SAVE_ENERGY = 1.3
# A GPU needs about this long for each finalist's bursts.
_ENERGY_SECONDS = 4
_ENERGY_FINALISTS = (3, 10)

# If this many sets of finalists all fail on rescaled data, the data is probably at fault.
_MOST_RUN_OFFS_ON_RESCALED_DATA = 3
# A faster kernel with other memory strategies wins a tie if its total is within this ratio.
_TIE_BREAK_RANGE = 1.03
# A winner's kernel is within this ratio of the best.
_GOOD_KERNEL = 1.1
# Under a metric or energy, a stored winner keeps a tie only within this ratio of the best cost.
_COSTLIEST_TIE = 1.1
# Figures from different run-offs differ by up to this ratio.
_CLEARLY = 1.05

# The parts of the timed rounds for direct arrays, and after them for the worth of rewrites.
_SHARE_OF_DIRECT, _SHARE_OF_WORTH = 0.3, 0.25
# A call that is this long and nearly all kernel has too little to gain from direct arrays.
_LONG_MS, _NEARLY_ALL = 50, 0.9


@dataclass
class RunOffResult:
    entrants: list[Trial]
    notes: list[str]
    # None if no entrant was right.
    best: Trial | None = None
    ties: list[Trial] = field(default_factory=list)
    # The next three are as in `Result`.
    direct: Trial | None = None
    direct_gain: float | None = None
    worth: dict[str, float | None] = field(default_factory=dict)


class RunOff:
    def __init__(
        self, scheduler: Scheduler, writer: SearchWriter, task: Task, trials: Sequence[Trial]
    ) -> None:
        """`trials` are all trials of the search, stored and new."""
        self._scheduler, self._writer = scheduler, writer
        self._problem, self._domain, self._metrics = task.problem, task.domain, task.metrics
        self._eligible = [trial for trial in trials if trial.config in task.domain]
        self._incumbent = writer.winner()
        # The baseline and the stored winner take part even if they are outside this run's limits.
        self._guests = [t.config for t in trials if t.config == task.problem.baseline and t.right]
        if self._incumbent and self._has_allowed_strategies(self._incumbent.config):
            self._guests.append(self._incumbent.config)
        # The default config is what the user had before, so the summary gives the gain over it.
        if not task.metrics.goal:
            timed_in_full = (trial.config for trial in self._eligible if trial.status == "ok")
            self._guests += [config for config in timed_in_full if config == task.problem.default]

    def _has_allowed_strategies(self, config: Config) -> bool:
        """A strategy that the user has ruled out may be unsafe here."""
        choices = self._domain.choices
        return all(config[side] in choices[side] for side in HOST_PHASES if side in choices)

    def hold(self, seconds: float, known_kernel: Config | None) -> RunOffResult:
        """`known_kernel` is the best of other searches. It takes part even if it had no trial."""
        direct_seconds = seconds * _SHARE_OF_DIRECT if self._problem.objective == "call" else 0
        if self._metrics.goal:
            first = finalists(self._eligible, self._metrics, self._scheduler.energy_seconds)
        else:
            first = with_best_kernels(self._eligible, self._guests, known_kernel, self._domain)
        result = self._on_usable_data(first, seconds - direct_seconds)
        right = [trial for trial in result.entrants if trial.right]
        if not right:
            self._writer.add_run_off(result.entrants, None)
            return result
        within_limits = [trial for trial in right if trial.config in self._domain]
        best, result.ties = self._decide(within_limits or right)
        result.best = best
        self._store(result, best, overall_best=self._decide(right)[0])
        if direct_seconds:
            result.direct, result.direct_gain = self._on_direct_arrays(best, direct_seconds)
        baseline = next((trial for trial in right if trial.config == self._problem.baseline), None)
        if baseline is None or beats(best, baseline):
            result.worth = self._worth_of_rewrites(best.config, seconds * _SHARE_OF_WORTH)
        return result

    def _on_usable_data(self, first: Sequence[Config], seconds: float) -> RunOffResult:
        """Uses new data, for which the user's arrays are rescaled, unless nothing then passes."""
        entrants = self._until_one_passes(first, seconds, fresh=True)
        failed = [trial for trial in entrants if not trial.right]
        if self._scheduler.uses_given_data and entrants and failed == entrants:
            note = "No finalist was right on rescaled inputs, so the run-off used yours as given."
            return RunOffResult(self._until_one_passes(first, seconds, fresh=False), [note])
        notes = [f"Failed in the run-off: {describe(t.config)}: {t.message}" for t in failed[:3]]
        return RunOffResult(entrants, notes)

    def _until_one_passes(
        self, chosen: Sequence[Config], seconds: float, fresh: bool
    ) -> list[Trial]:
        """Times the chosen finalists with the guests. If all fail, the next best follow."""
        is_rescaled = fresh and self._scheduler.uses_given_data
        passed: list[Trial] = []
        failed: list[Trial] = []
        left, guests, attempts = self._eligible, self._guests, 0
        while chosen or (guests and not attempts):
            configs = {config_key(config): config for config in [*chosen, *guests]}
            entrants = self._scheduler.run_off(list(configs.values()), seconds, fresh)
            passed = [self._metrics.added(trial) for trial in entrants if trial.right]
            failed += [trial for trial in entrants if not trial.right]
            attempts += 1
            # Stop if all finalists passed, or if one that is not the baseline did.
            survivors = [trial.config for trial in passed if trial.config in chosen]
            has_a_rival = any(config != self._problem.baseline for config in survivors)
            if has_a_rival or len(survivors) == len(chosen):
                break
            # While even the baseline fails, the data may be at fault.
            if is_rescaled and not passed and attempts >= _MOST_RUN_OFFS_ON_RESCALED_DATA:
                break
            guests = [guest for guest in guests if all(guest != t.config for t in failed)]
            left = [trial for trial in left if config_key(trial.config) not in configs]
            chosen = finalists(left, self._metrics, self._scheduler.energy_seconds)
        return passed + failed

    def _decide(self, entrants: Sequence[Trial]) -> tuple[Trial, list[Trial]]:
        incumbent = self._incumbent
        holder = incumbent.config if incumbent and incumbent.won_run_off else None
        return decide(entrants, holder, self._problem.baseline, by_time=not self._metrics.goal)

    def _store(self, result: RunOffResult, best: Trial, overall_best: Trial) -> None:
        """`best` is within this run's limits. The database keeps the best config of all."""
        old, winner = self._incumbent, overall_best.config
        was_absent = old and all(trial.config != old.config for trial in result.entrants)
        if old and was_absent and not self._is_clearly_better(best, old):
            self._writer.add_run_off(result.entrants, None)
            winner = old.config
        else:
            self._writer.add_run_off(result.entrants, winner)
        if winner != best.config:
            note = f"The database serves a config outside this run's limits: {describe(winner)}"
            result.notes.append(note)

    def _is_clearly_better(self, new: Trial, old: Trial) -> bool:
        """For two trials that were not timed in turn."""
        metrics = self._metrics
        if metrics.goal:
            return _CLEARLY * metrics.cost(new.metrics) < metrics.cost(metrics.added(old).metrics)
        old_low = old.interval_ms[0] if old.interval_ms else old.ms()
        return bool(new.interval_ms and new.interval_ms[1] < old_low)

    def _on_direct_arrays(self, best: Trial, seconds: float) -> tuple[Trial | None, float | None]:
        """Finds how the winner's kernel should move direct arrays, and what that gains."""
        if best.ms() > _LONG_MS and best.ms("kernel_ms") > _NEARLY_ALL * best.ms():
            return None, None
        # A tie goes to the earliest entrant, so that noise does not add chunks.
        wanted = ({**best.config, **host} for host in self._hosts_for_direct_arrays())
        allowed = [config for config in wanted if config in self._domain]
        configs = {config_key(config): config for config in [*allowed, best.config]}
        trials = self._scheduler.in_turn([best.config], list(configs.values()), seconds)
        right = [trial for trial in trials[1:] if trial.right]
        if not (right and trials[0].right):
            return None, None
        winner, stored = pick(right), self._writer.winner()
        if stored and kernel_part(stored.config) == kernel_part(best.config):
            self._writer.set_direct(winner)
        return winner, clear_gain(winner, trials[0])

    def _hosts_for_direct_arrays(self) -> Iterator[Config]:
        """The other strategies copy every array on the host, whatever memory it is in."""
        yield self._problem.default_direct
        choices, is_discrete = self._domain.choices, not self._problem.device.shares_host
        sides = [side for side in HOST_PHASES if side in choices]
        counts = [{CHUNKS: count} for count in choices.get(CHUNKS, ())] or [{}]
        can_pin = is_discrete and all("pinned" in choices[side] for side in sides)
        # Chunks help only where a transfer crosses a bus.
        for chunks in counts if is_discrete else counts[:1]:
            yield {**chunks, **dict.fromkeys(sides, "pinned" if can_pin else "copy")}
        for strategy in ("use_host", "svm_system"):
            yield {**counts[0], **dict.fromkeys(sides, strategy)}

    def _worth_of_rewrites(self, winner: Config, seconds: float) -> dict[str, float | None]:
        """The kernel's time without each rewrite, over its time with it. None if others need it.

        A rewrite that could not be timed is left out.
        """
        rewriter = self._problem.space.rewriter
        without = dict(rewriter.without_each(winner)) if rewriter else {}
        feasible = [config for config in without.values() if self._problem.allows(config)]
        trials = self._scheduler.in_turn([winner, *feasible], [], seconds) if feasible else []
        ms = {config_key(trial.config): trial.ms("kernel_ms") for trial in trials if trial.right}
        worth: dict[str, float | None] = {}
        for name, config in without.items():
            if config not in feasible:
                worth[name] = None
            elif config_key(config) in ms and config_key(winner) in ms:
                worth[name] = ms[config_key(config)] / ms[config_key(winner)]
        return worth


def clear_gain(trial: Trial, other: Trial) -> float:
    """The speed of `trial` over that of `other`, or 1 unless it is clearly faster."""
    return other.ms() / trial.ms() if slower(other, trial) else 1.0


def decide(
    entrants: Sequence[Trial],
    incumbent: Config | None,
    baseline: Config | None = None,
    by_time: bool = True,
) -> tuple[Trial, list[Trial]]:
    """Returns the winner, and the entrants that cannot be told apart from it.

    The stored winner wins a tie, and so does a baseline with a lower cost. But a few noisy rounds
    can hide a wide gap, so a poor kernel or a much higher cost does not win a tie.
    """
    held = [trial for trial in entrants if trial.config == incumbent]
    if by_time:
        preferred = _by_kernel(entrants)
        rival = pick(preferred)
        held = [trial for trial in held if not _has_a_worse_kernel(trial, rival)]
    else:
        preferred = sorted(entrants, key=lambda trial: (trial.cost, trial.ms()))
        held = [trial for trial in held if trial.cost <= _COSTLIEST_TIE * preferred[0].cost]
    winner = pick([*held, *preferred])
    for trial in entrants:
        if trial.config == baseline and trial.cost < winner.cost:
            winner = trial
    if by_time and _memory(winner):
        winner = _with_a_good_kernel(winner, entrants, winner.config == baseline)
    return winner, [t for t in entrants if t is not winner and not costlier(t, winner)]


def _memory(trial: Trial) -> Config:
    return host_part(trial.config)


def _by_kernel(entrants: Sequence[Trial]) -> list[Trial]:
    """Those that may win a tie, the fastest kernel first, because noisy transfers can hide it."""
    leader = min(entrants, key=Trial.ms)
    limit = _TIE_BREAK_RANGE * leader.ms()
    close = (t for t in entrants if _memory(t) == _memory(leader) or t.ms() <= limit)
    return sorted(close, key=lambda trial: trial.ms("kernel_ms"))


def _has_a_worse_kernel(trial: Trial, rival: Trial) -> bool:
    """A slower kernel does not count against a faster call with other memory strategies."""
    is_beaten = rival.ms() < trial.ms() or _memory(trial) == _memory(rival)
    return is_beaten and slower(trial, rival, "kernel_ms")


def _with_a_good_kernel(winner: Trial, entrants: Sequence[Trial], is_baseline: bool) -> Trial:
    """A poor kernel stays only if its whole call is clearly faster than each good kernel's."""
    fastest = min(entrants, key=lambda trial: trial.ms("kernel_ms"))
    good = [t for t in entrants if t.ms("kernel_ms") <= _GOOD_KERNEL * fastest.ms("kernel_ms")]
    if winner in good or (is_baseline and not slower(winner, fastest, "kernel_ms")):
        return winner
    level = (
        trial
        for trial in good
        if trial.ms() <= _TIE_BREAK_RANGE * winner.ms()
        or (_memory(trial) == _memory(winner) and not slower(trial, winner))
    )
    return min(level, key=Trial.ms, default=winner)


def finalists(trials: Sequence[Trial], metrics: Metrics, energy_seconds: float = 0) -> list[Config]:
    """The configs that enter the run-off, the most promising first."""
    if metrics.is_by_energy:
        least, most = _ENERGY_FINALISTS
        count = min(max(int(energy_seconds / _ENERGY_SECONDS), least), most)
        return _fast_and_varied(trials, count)
    if metrics.goal:
        ranked = sorted(trials, key=lambda trial: trial.cost)
        return [trial.config for trial in ranked if trial.cost < math.inf][:FINALISTS]
    return fastest_configs(trials)


def _fast_and_varied(trials: Sequence[Trial], count: int) -> list[Config]:
    """The fastest few, and the nearly fast ones that differ most, as their power may too."""
    steady_cost = TransferCosts(trials).steady_cost
    ranked = sorted((trial for trial in trials if trial.right), key=steady_cost)
    near = [t.config for t in ranked if steady_cost(t) <= _MAY_SAVE_ENERGY * steady_cost(ranked[0])]
    chosen = fastest_configs(trials)[: (count + 1) // 2]

    def distance(config: Config) -> int:
        return min(sum(config[name] != other[name] for name in config) for other in chosen)

    while len(chosen) < count and (left := [x for x in near if x not in chosen]):
        chosen.append(max(left, key=distance))
    return chosen


def fastest_configs(trials: Sequence[Trial]) -> list[Config]:
    """Returns the best few configs. Two places go to other memory strategies, if they are close."""
    steady_cost = TransferCosts(trials).steady_cost
    ranked = sorted((trial for trial in trials if trial.right), key=steady_cost)
    ranked = [trial for trial in ranked if steady_cost(trial) <= 2 * steady_cost(ranked[0])]
    chosen = ranked[: FINALISTS - 2]
    for trial in ranked:
        close = steady_cost(trial) <= _CLOSE * steady_cost(ranked[0])
        if close and all(host_part(trial.config) != host_part(other.config) for other in chosen):
            chosen.append(trial)
    chosen += [trial for trial in ranked[:FINALISTS] if trial not in chosen]
    return [trial.config for trial in chosen[:FINALISTS]]


def with_best_kernels(
    trials: Sequence[Trial], guests: Sequence[Config], known: Config | None, domain: Domain
) -> list[Config]:
    """The finalists, such that each host setting that could win also runs the best kernel.

    Noisy transfers hide a short kernel, so the trials alone may never have paired the two.
    """
    chosen, right = fastest_configs(trials), {config_key(t.config): t for t in trials if t.right}
    if not (chosen and host_part(chosen[0])):
        return chosen
    steady_cost, leader = TransferCosts(trials).steady_cost, right[config_key(chosen[0])]
    fastest = min(right.values(), key=lambda trial: trial.kernel_cost)

    def is_good(config: Config) -> bool:
        trial = right.get(config_key(config))
        return bool(trial and trial.kernel_cost <= _NEARLY_BEST * fastest.kernel_cost)

    def could_win(config: Config) -> bool:
        trial = right.get(config_key(config))
        return not trial or steady_cost(trial) <= _CLOSE * steady_cost(leader)

    good = [*filter(is_good, chosen)]
    lacking = (x for x in [*chosen, *guests] if all(host_part(x) != host_part(y) for y in good))
    pairs = [{**fastest.config, **host_part(config)} for config in lacking if could_win(config)]
    if known and all(kernel_part(known) != kernel_part(trial.config) for trial in trials):
        pairs.insert(0, {**known, **host_part(leader.config)})
    failed = [trial.config for trial in trials if not trial.right]
    pairs = [config for config in pairs if config in domain and config not in failed]
    ranked = {config_key(x): x for x in [chosen[0], *pairs, *good, *chosen]}
    return [*ranked.values()][:FINALISTS]
