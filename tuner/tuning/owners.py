"""Finds the parameters that change only one of a space's kernels. That kernel is their owner."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import fdtrc

from tuner.expr.expression import Expression
from tuner.space.geometry import LaunchRule
from tuner.space.source import TemplateSource
from tuner.space.space import BaseSpace
from tuner.trial import Trial, Value

# Comments, and a macro's default, which a parameter replaces.
_NO_USE = re.compile(r"//[^\n]*|/\*.*?\*/|#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b", re.S)
# Times name an owner if chance is this unlikely to explain a parameter's effect on one kernel,
# and this likely to explain its effect on each other one.
_UNLIKELY, _LIKELY = 0.005, 0.1


class Owners:
    """`known` has the kernel of each parameter that has an owner."""

    def __init__(self, space: BaseSpace) -> None:
        self.known: dict[str, str] = {}
        # For a parameter whose uses cannot be read: the kernels that are sure to depend on it.
        self._unclear: dict[str, set[str]] = {}
        rewrites = space.rewriter.params if space.rewriter else {}
        for kernel, names in (space.rewriter.params_by_kernel if space.rewriter else {}).items():
            self.known |= dict.fromkeys(names, kernel)
        words, outside = _words(space)
        for rule in space.launches:
            words[rule.kernel].update(name for each in _expressions(rule) for name in each.needs)
        shared = _shared_names(space)
        for name in (x for x in space.params if x not in rewrites and x not in shared):
            users = {kernel for kernel, own in words.items() if name in own}
            if len(users) > 1:
                continue
            if outside is None or name in outside or not users:
                self._unclear[name] = users
            else:
                self.known[name] = users.pop()

    def learn(self, trials: Sequence[Trial]) -> bool:
        """Finds more owners from the launches' times. Returns whether it found any."""
        kernels = {kernel for trial in trials for kernel in trial.launch_ms}
        before = len(self.known)
        for name, users in [*self._unclear.items()]:
            chances = {kernel: _chance(trials, name, kernel) for kernel in kernels}
            changed = [kernel for kernel, chance in chances.items() if chance < _LIKELY]
            if len(changed) == 1 and chances[changed[0]] < _UNLIKELY and users <= {*changed}:
                self.known[name] = changed[0]
                del self._unclear[name]
        return len(self.known) > before


def _expressions(rule: LaunchRule) -> list[Expression]:
    arguments = [each for each in rule.args if isinstance(each, Expression)]
    return [rule.global_size, rule.local_size, rule.repeat, *rule.local_bytes, *arguments]


def _shared_names(space: BaseSpace) -> set[str]:
    """The names that decide which launches run, how often all run, or how all are compiled."""
    conditions = [x for rule in space.launches for x in (rule.when, rule.when_in_a_call) if x]
    if space.group:
        conditions.append(space.group.repeat)
    options = space.source.option_parameters(space.params).values()
    return {*options, *(name for each in conditions for name in each.needs)}


def _words(space: BaseSpace) -> tuple[dict[str, set[str]], set[str] | None]:
    """The words in each kernel's text, and all others. Those are unknown for a template."""
    words: dict[str, set[str]] = defaultdict(set)
    if isinstance(space.source, TemplateSource):
        return words, None
    text = _NO_USE.sub(" ", space.source.render({}, {}))
    for kernel in dict.fromkeys(rule.kernel for rule in space.launches):
        head = re.search(rf"[^;{{}}\n]*\bvoid\s+{re.escape(kernel)}\s*\([^;{{}}]*\{{", text)
        if head:
            end = _end_of_block(text, head.end())
            words[kernel].update(re.findall(r"\w+", text[head.start() : end]))
            text = text[: head.start()] + text[end:]
    return words, set(re.findall(r"\w+", text))


def _end_of_block(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    return start


def _chance(trials: Sequence[Trial], name: str, kernel: str) -> float:
    """How likely the kernel's times would differ this much by value if the parameter did nothing.

    This is the F-test of a one-way analysis of variance, on the times' logarithms.
    """
    by_value: dict[Value, list[float]] = defaultdict(list)
    for trial in trials:
        if kernel in trial.launch_ms:
            by_value[trial.config[name]].append(np.log(trial.launch_cost(kernel)))
    times = [time for own in by_value.values() for time in own]
    values, spare = len(by_value), len(times) - len(by_value)
    if values < 2 or spare < 1:
        return 1.0
    within = sum(len(own) * np.var(own) for own in by_value.values()) + 1e-12
    between = max(len(times) * np.var(times) - within, 0)
    return float(fdtrc(values - 1, spare, between / (values - 1) / (within / spare)))
