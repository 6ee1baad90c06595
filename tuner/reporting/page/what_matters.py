"""Says which parameter matters most in one search, or else what its few trials show."""

from collections.abc import Iterator, Sequence

from tuner.reporting.importance import Importance
from tuner.reporting.review import Review
from tuner.text import counted, listed, milliseconds, percent
from tuner.trial import NOISE, PLAIN_HOST, Trial, host_part

# A parameter stands out if it explains this share of the spread. The next is level within _LEVEL.
_NOTABLE, _LEVEL = 0.05, 0.8
_MOST_NAMED = 3


def sentences(review: Review, trials: Sequence[Trial]) -> str:
    """`trials` are all of them if there are few."""
    whole = review.fit.importance
    if whole.explained is None:
        return " ".join(_from_few([trial for trial in trials if trial.right]))
    has_transfers = bool(host_part(review.winner.config))
    said = [_ranked(whole, "the whole call" if has_transfers else "the kernel")]
    kernel = review.tally.kernel_fit.importance
    if has_transfers and _leaders(kernel) and PLAIN_HOST.keys() >= {*_leaders(whole)}:
        said.append(_ranked(kernel, "the kernel alone"))
    return " ".join(said)


def _leaders(importance: Importance) -> list[str]:
    shares = importance.shares
    least = max(_NOTABLE, _LEVEL * max(shares.values(), default=0))
    ranked = sorted(shares, key=lambda name: -shares[name])
    return [name for name in ranked if shares[name] >= least][:_MOST_NAMED]


def _ranked(importance: Importance, what: str) -> str:
    leaders, trials = _leaders(importance), counted(importance.trials, "trial")
    if not leaders:
        return f"For {what}, no one parameter stands out in {trials}."
    share = percent(sum(importance.shares[name] for name in leaders))
    claim = "matters most: it explains" if len(leaders) == 1 else "matter most: they explain"
    return f"For {what}, {listed(leaders)} {claim} {share} of the spread in time over {trials}."


def _from_few(right: Sequence[Trial]) -> Iterator[str]:
    if len(right) < 2:
        yield "It takes two trials that work to show which parameter matters."
        return
    fast, slow = min(right, key=Trial.ms), max(right, key=Trial.ms)
    count = counted(len(right), "working trial")
    took = f"from {milliseconds(fast.ms())} to {milliseconds(slow.ms())}"
    varied = [
        name for name, x in fast.config.items() if any(t.config.get(name) != x for t in right)
    ]
    if slow.ms() < NOISE * fast.ms() or not varied:
        yield f"The {count} took {took}. That is within noise, so no parameter is seen to matter."
        return
    if len(varied) == 1:
        yield f"Only {varied[0]} varied, and it matters."
    else:
        yield f"The {count} took {took}. They are too few to rank the parameters."
    pairs = (pair for name in varied for pair in _pairs(right, name))
    # A step to a value that the fastest trial does not have would point the wrong way.
    towards = (pair for pair in pairs if pair[2].config.get(pair[0]) == fast.config[pair[0]])
    step = max(towards, key=lambda pair: pair[1].ms() / pair[2].ms(), default=None)
    if step and step[1].ms() >= NOISE * step[2].ms():
        name, before, after = step
        yield (
            "Among trials that differ in only one parameter, the largest gain came from changing "
            f"{name} from {before.config.get(name)} to {after.config.get(name)}: from "
            f"{milliseconds(before.ms())} to {milliseconds(after.ms())}."
        )
    elif differ := [name for name in varied if fast.config[name] != slow.config.get(name)]:
        which = listed(differ) if len(differ) <= 2 * _MOST_NAMED else f"{len(differ)} parameters"
        yield f"The fastest and the slowest differ in {which}."


def _pairs(trials: Sequence[Trial], name: str) -> Iterator[tuple[str, Trial, Trial]]:
    """Yields the slowest and the fastest of each set of trials that differ only in `name`."""
    sets: dict[frozenset[object], list[Trial]] = {}
    for trial in trials:
        others = frozenset(item for item in trial.config.items() if item[0] != name)
        sets.setdefault(others, []).append(trial)
    for alike in sets.values():
        slow, fast = max(alike, key=Trial.ms), min(alike, key=Trial.ms)
        if slow.config != fast.config:
            yield name, slow, fast
