"""What a lookup is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from tuner.errors import NotTunedError
from tuner.expr.formula import Scalars
from tuner.hardware.device import Device
from tuner.objective import Objective, in_words
from tuner.space.fingerprint import check_key
from tuner.space.plan import Plan
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.store.records import StoredSearch
from tuner.system import shell
from tuner.text import blocks_html, figures, labelled, labelled_table, milliseconds, wrapped
from tuner.trial import Config, Trial, describe, describe_transfers, host_part, kernel_part

# How close a stored device can be to the one at hand, the closest first.
Relation = Literal[
    "nearest_size", "other_driver", "same_architecture", "same_vendor", "same_kind", "other_kind"
]
# The steps of a lookup, in the order in which they are tried.
Match = Literal[
    "exact",
    "rule",
    Relation,
    "other_objective",
    "built_in",
    "default",
    # No step: the caller stated the config.
    "given",
]


_MATCHES: dict[Match, str] = {
    "exact": "tuned on this model of device, at this size",
    "rule": "tuned on this model of device, for a range of sizes",
    "nearest_size": "tuned on this model of device, at another size or type",
    "other_driver": "tuned on this model of device, under another driver",
    "same_architecture": "tuned on another device of this architecture",
    "same_vendor": "tuned on another device of this vendor",
    "same_kind": "tuned on another device of this kind",
    "other_kind": "tuned on another kind of device",
    "other_objective": "tuned for another objective than the one that you asked for",
    "built_in": "tuned for the most similar built-in operation",
    "default": "not tuned yet. A search may find a faster config.",
    "given": "your own choice",
}


@dataclass(frozen=True, repr=False)
class Found:
    """The config that a lookup chose, and the search that it comes from. Print it for a summary.

    Attributes:
        config: The value of each parameter, and the memory strategies.
        match: The step of the lookup that answered, such as `"exact"` or `"nearest_size"`.
        device: The device that the config is meant for.
        size: The size that it was tuned at, with `dims` and `dtype`.
        objective: The objective that it was tuned for.
        time_ms: Its time in that search. `None` for the default config, and for a rule's.
        kernel_ms: Its kernel's time in that search.
        tuned_on: The device and driver of that search.
        outdated: Whether the space's source or launches have changed since.
        starter: Whether it comes from a results file, cltune's or yours, and not from a database.
        rule: The range of the rule that chose it, or `None` if it won at a single size.
        direct: The strategies and chunks that replace the config's for arrays from `Tuned.empty`.
        direct_ms: The time of a call on such arrays, if a search has measured it at this size.
        metrics: Its metrics in that search. With energy, they include `energy_j` and `watts`.
        added: Whether that results file is one of your own.
    """

    config: Config
    match: Match
    device: Device
    size: Size
    objective: Objective
    time_ms: float | None = None
    kernel_ms: float | None = None
    tuned_on: str | None = None
    outdated: bool = False
    starter: bool = False
    rule: str | None = None
    direct: Config = field(default_factory=dict, compare=False)
    direct_ms: float | None = field(default=None, compare=False)
    metrics: Mapping[str, float] = field(default_factory=dict, compare=False)
    added: bool = False
    # Whether a search has verified the strategies in `direct` on this device.
    _direct_ran: bool = field(default=False, repr=False, compare=False)
    # The plan's key, if this config won a run-off of this very problem in the user's database.
    _verified_key: str = field(default="", repr=False, compare=False)
    # True for the user's own exact result, if its search made other checks than today's would.
    _stale: bool = field(default=False, repr=False, compare=False)
    # True if it was checked only on a call's constant data. The next call must choose again.
    _is_provisional: bool = field(default=False, repr=False, compare=False)

    @property
    def is_exact(self) -> bool:
        return self.match == "exact" and not self.outdated

    def __repr__(self) -> str:
        return f"{wrapped(f'The config for {self.device}')}\n{labelled(found_rows(self), '  ')}"

    def _repr_html_(self) -> str:
        return blocks_html([labelled_table(f"The config for {self.device}", found_rows(self))])


def found_rows(found: Found) -> list[tuple[str, str]]:
    match = f"{found.match}: {_MATCHES[found.match]}"
    if found.outdated:
        match = (
            "outdated: the kernel has changed, and gets the config of its old source. Search "
            f"again. That config's match was {match}"
        )
    rows = [
        ("config", describe(kernel_part(found.config))),
        ("transfers", describe_transfers(found.config)),
        ("match", match),
    ]
    if found.rule:
        rows.append(("tuned for", f"the range {found.rule}"))
    elif found.time_ms is not None:
        time = f"{milliseconds(found.time_ms)} for {in_words(found.objective)}"
        rows += [("tuned for", f"{found.size}: {time}"), ("metrics", figures(found.metrics))]
    if found.tuned_on:
        source = " (from your results file)" if found.added else " (shipped with cltune)"
        rows.append(("tuned on", found.tuned_on + (source if found.starter else "")))
    return [(label, text) for label, text in rows if text]


def found_in(search: StoredSearch, trial: Trial, match: Match, device: Device) -> Found:
    return Found(
        trial.config,
        match,
        device,
        search.size,
        search.objective,
        time_ms=trial.time_ms,
        kernel_ms=trial.kernel_ms,
        tuned_on=f"{search.device.name}, {search.driver}",
        starter=search.starter,
        added=search.added,
        metrics=trial.metrics,
    )


@dataclass(frozen=True)
class Query:
    space: BaseSpace
    size: Size
    device: Device
    # None accepts any objective, and tries `preferred` first.
    objective: Objective | None
    preferred: Objective = "call"
    # Those of the call that must be checked.
    scalars: Scalars = field(default_factory=dict, compare=False)
    _problems: dict[Objective, Problem] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def check_key(self) -> str:
        return check_key(self.space)

    def problem(self, tuned_for: Objective) -> Problem:
        objective = self.objective or tuned_for
        if objective not in self._problems:
            self._problems[objective] = Problem(self.space, self.size, self.device, objective)
        return self._problems[objective]

    def given(self, config: Mapping[str, Any]) -> Found:
        """A user's own config, in place of a lookup."""
        problem = self.problem(self.preferred)
        completed = problem.completed(config)
        stated = {name: completed[name] for name in host_part(config) if name in completed}
        return Found(completed, "given", self.device, self.size, problem.objective, direct=stated)

    def with_direct(self, found: Found) -> Found:
        """Adds defaults for the host parameters of direct arrays that no search has measured."""
        if self.preferred == "kernel" or (self.preferred, found.objective) == ("stream", "stream"):
            return replace(found, direct={})
        return replace(
            found, direct={**self.problem(self.preferred).default_direct, **found.direct}
        )

    def plan(self, found: Found) -> Plan:
        return self.problem(found.objective).plan(found.config)


def not_tuned(query: Query, nearest: Found) -> NotTunedError:
    space, device, size = query.space, query.device, query.size
    search = shell.cltune(
        "search",
        device=device.selector,
        space=space.origin,
        size=size.text,
        dtype="" if size.dtype == space.dtypes[0] else size.dtype,
        objective=query.objective,
    )
    remedy = f"Run: {search}" if space.origin else "Tune it first."
    reason = f"Without `exact`, the match would be {nearest.match}."
    if nearest.outdated:
        reason = "The best known config comes from an outdated source."
    return NotTunedError(f"{space.name} is not tuned for {size} on {device}. {reason} {remedy}")
