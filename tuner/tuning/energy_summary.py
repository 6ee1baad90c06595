"""The rows of a search's summary on energy and on the user's metrics."""

from collections.abc import Iterator, Sequence

from tuner.text import figures, joules, milliseconds, number
from tuner.trial import ENERGY_J, WATTS, Trial, describe, energy_front


def figure_rows(
    best: Trial, baseline: Trial, entrants: Sequence[Trial]
) -> Iterator[tuple[str, str]]:
    yield "Metrics", figures({n: x for n, x in best.metrics.items() if n not in (ENERGY_J, WATTS)})
    if not (best.energy_j and best.bursts_j):
        return
    spread = f"{joules(min(best.bursts_j))} to {joules(max(best.bursts_j))}"
    bursts = f"{spread} in {len(best.bursts_j)} bursts" if best.bursts_j[1:] else "one burst"
    plain = f". The baseline takes {joules(baseline.energy_j)}." if baseline.energy_j else ""
    yield "Energy", f"{joules(best.energy_j)} a call at {_watts(best)} ({bursts}){plain}"
    front = energy_front(entrants)
    yield "Fastest", _against_the_fastest(best, front[0])
    for at, trial in enumerate(front if len(front) > 1 else ()):
        changes = {name: x for name, x in trial.config.items() if best.config[name] != x}
        point = f"{milliseconds(trial.ms())}, {joules(trial.metrics[ENERGY_J])}, {_watts(trial)}"
        which = f"with {describe(changes)}" if changes else "the winner"
        yield "" if at else "Front", f"{point}: {which}"


def _watts(trial: Trial) -> str:
    return f"{number(trial.metrics[WATTS])} W"


def _against_the_fastest(best: Trial, fastest: Trial) -> str:
    if fastest.config == best.config:
        return "The winner is also the fastest config of the run-off."
    time, energy = 1 - fastest.ms() / best.ms(), fastest.metrics[ENERGY_J] / best.metrics[ENERGY_J]
    return (
        f"The fastest config takes {time:.1%} less time than the winner, and "
        f"{abs(energy - 1):.1%} {'more' if energy > 1 else 'less'} energy."
    )
