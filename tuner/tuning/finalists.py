"""Chooses which configs of a search enter its run-off."""

from collections.abc import Sequence

from tuner.space.domain import Domain
from tuner.trial import Config, Trial, config_key, host_part, kernel_part
from tuner.tuning.metrics import Metrics
from tuner.tuning.request import FINALISTS
from tuner.tuning.state import TransferCosts

# Other memory strategies get a place if their total is within this ratio.
_CLOSE = 1.25
# A kernel within this ratio of the best counts as good. The run-off measures it anew.
_NEARLY_BEST = 1.05
# A config that takes this many times as long as the fastest seldom saves that much power.
_MAY_SAVE_ENERGY = 1.3
# A GPU needs about this long for each finalist's bursts.
_ENERGY_SECONDS = 4
_ENERGY_FINALISTS = (3, 10)


def finalists(trials: Sequence[Trial], metrics: Metrics, energy_seconds: float = 0) -> list[Config]:
    """The most promising first."""
    if metrics.is_by_energy:
        least, most = _ENERGY_FINALISTS
        return _fast_and_varied(
            trials, min(max(int(energy_seconds / _ENERGY_SECONDS), least), most)
        )
    if metrics.goal:
        ranked = sorted(map(metrics.for_sampler, trials), key=Trial.ms)
        return [trial.config for trial in ranked if trial.right][:FINALISTS]
    return fastest_configs(trials)


def _fast_and_varied(trials: Sequence[Trial], count: int) -> list[Config]:
    """The fastest few, and the nearly fast ones that differ most, as their power may too."""
    steady_ms = TransferCosts(trials).steady_ms
    ranked = sorted((trial for trial in trials if trial.right), key=steady_ms)
    near = [t.config for t in ranked if steady_ms(t) <= _MAY_SAVE_ENERGY * steady_ms(ranked[0])]
    chosen = fastest_configs(trials)[: (count + 1) // 2]

    def distance(config: Config) -> int:
        return min(sum(config[name] != other[name] for name in config) for other in chosen)

    while len(chosen) < count and (left := [x for x in near if x not in chosen]):
        chosen.append(max(left, key=distance))
    return chosen


def fastest_configs(trials: Sequence[Trial]) -> list[Config]:
    """Returns the best few configs. Two places go to other memory strategies, if they are close."""
    steady_ms = TransferCosts(trials).steady_ms
    ranked = sorted((trial for trial in trials if trial.right), key=steady_ms)
    ranked = [trial for trial in ranked if steady_ms(trial) <= 2 * steady_ms(ranked[0])]
    chosen = ranked[: FINALISTS - 2]
    for trial in ranked:
        close = steady_ms(trial) <= _CLOSE * steady_ms(ranked[0])
        if close and all(host_part(trial.config) != host_part(other.config) for other in chosen):
            chosen.append(trial)
    chosen += [trial for trial in ranked[:FINALISTS] if trial not in chosen]
    return [trial.config for trial in chosen[:FINALISTS]]


def with_best_kernels(
    trials: Sequence[Trial], extras: Sequence[Config], known: Config | None, domain: Domain
) -> list[Config]:
    """The finalists, such that each host setting that could win also runs the best kernel.

    Noisy transfers hide a short kernel, so the trials alone may never have paired the two.
    """
    chosen, right = fastest_configs(trials), {config_key(t.config): t for t in trials if t.right}
    if not (chosen and host_part(chosen[0])):
        return chosen
    steady_ms, leader = TransferCosts(trials).steady_ms, right[config_key(chosen[0])]
    fastest = min(right.values(), key=lambda trial: trial.calm_kernel_ms)

    def is_good(config: Config) -> bool:
        trial = right.get(config_key(config))
        return bool(trial and trial.calm_kernel_ms <= _NEARLY_BEST * fastest.calm_kernel_ms)

    def could_win(config: Config) -> bool:
        trial = right.get(config_key(config))
        return not trial or steady_ms(trial) <= _CLOSE * steady_ms(leader)

    good = [*filter(is_good, chosen)]
    lacking = (x for x in [*chosen, *extras] if all(host_part(x) != host_part(y) for y in good))
    pairs = [{**fastest.config, **host_part(config)} for config in lacking if could_win(config)]
    if known and all(kernel_part(known) != kernel_part(trial.config) for trial in trials):
        pairs.insert(0, {**known, **host_part(leader.config)})
    failed = [trial.config for trial in trials if not trial.right]
    pairs = [config for config in pairs if config in domain and config not in failed]
    ranked = {config_key(x): x for x in [chosen[0], *pairs, *good, *chosen]}
    return [*ranked.values()][:FINALISTS]
