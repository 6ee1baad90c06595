"""Selects what a report covers: searches, rules and probes, of the spaces and devices asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tuner.errors import RequestError
from tuner.frontends import registry
from tuner.hardware.device import is_all
from tuner.reporting.review import Review, Reviews
from tuner.reporting.scope import Commands, ReportScope, short_names
from tuner.space.space import BaseSpace
from tuner.store.reader import Reader
from tuner.store.records import AnyStored, Chip, StoredProbe, StoredRule, StoredSearch
from tuner.store.selection import SearchFilter, in_order, require_device


@dataclass(frozen=True)
class Contents:
    # None for a space of which only the name is known. The user's own come first.
    spaces: Mapping[str, BaseSpace | None]
    # The user's own come first, from the latest back.
    reviews: Sequence[Review]
    rules: Sequence[StoredRule]
    probes: Sequence[StoredProbe]
    # In the order in which devices are compared.
    names: Mapping[Chip, str]
    # The devices that the user has searched or probed, in any space. The latest comes first.
    yours: Sequence[Chip]
    has_named_spaces: bool
    has_named_devices: bool
    commands: Commands
    left_out: Sequence[str]

    @classmethod
    def of(
        cls, reader: Reader, named: Sequence[ReportScope], scope: ReportScope, commands: Commands
    ) -> Self:
        """`named` are the spaces that were asked for, and `scope` holds the other options."""
        spaces, searches, rules = _by_space(reader, named, scope.wanted.template)
        probes = reader.probes()
        stored: list[AnyStored] = [
            *(s for part in searches.values() for s in part),
            *rules,
            *probes,
        ]
        if not stored:
            first = commands.line("search", space="add")
            raise RequestError(f"There is nothing to report. Start with: {first}")
        chips = dict.fromkeys(each.chip for each in scope.of_the_devices(stored, "result"))
        chosen = _chosen(searches, chips, scope, is_each_needed=bool(named))
        made = {x: Reviews(searches[x], spaces[x], probes, is_bounded=True) for x in spaces}
        own = reader.own()
        latest = {identity(search): place for place, search in enumerate(own)}
        # Two results files may hold the same search. Going backwards keeps the first.
        distinct = {identity(search): search for search in reversed(chosen)}
        chosen = list(reversed(distinct.values()))
        chosen.sort(key=lambda s: (s.layer, s.foreign, latest.get(identity(s), 0)))
        rules = [rule for rule in rules if rule.chip in chips and scope.wanted.admits(rule)]
        rules = list(reversed({rule_identity(rule): rule for rule in reversed(rules)}.values()))
        probes = [probe for probe in probes if probe.chip in chips]
        names = short_names(in_order([*chosen, *rules, *probes]))
        measured: list[AnyStored] = [*chosen, *own, *probes]
        yours = (each.chip for each in measured if origin(each) == "yours")
        return cls(
            spaces=spaces,
            reviews=[made[search.space].of(search) for search in chosen],
            rules=rules,
            probes=probes,
            names={chip: names[chip] for chip in chips if chip in names},
            yours=[chip for chip in dict.fromkeys(yours) if chip in names],
            has_named_spaces=bool(named),
            has_named_devices=not all(map(is_all, scope.devices)),
            commands=commands,
            left_out=scope.of_unknown_kind(stored),
        )


def _by_space(
    reader: Reader, named: Sequence[ReportScope], template: str | None
) -> tuple[dict[str, BaseSpace | None], dict[str, list[StoredSearch]], list[StoredRule]]:
    """Returns the spaces and their searches by their labels, and the rules of all of them."""
    spaces: dict[str, BaseSpace | None] = {}
    searches: dict[str, list[StoredSearch]] = {}
    rules: list[StoredRule] = []
    for scope in named or _all_spaces(reader):
        label = _label(scope, named)
        # A space may be named twice, and then its file tells more than its name.
        if label in spaces and not scope.is_particular:
            continue
        spaces[label] = scope.space
        own = [replace(each, space=label) for each in _results(reader, scope, template)]
        searches[label] = [each for each in own if isinstance(each, StoredSearch)]
        rules = [each for each in rules if each.space != label]
        rules += [each for each in own if isinstance(each, StoredRule)]
    return spaces, searches, rules


def _all_spaces(reader: Reader) -> list[ReportScope]:
    names = [search.space for search in reader.own()]
    names += [rule.space for rule in reader.own_rules()]
    names += reader.space_names()
    return [ReportScope(x, registry.by_name(x), [], SearchFilter()) for x in dict.fromkeys(names)]


def _label(scope: ReportScope, scopes: Sequence[ReportScope]) -> str:
    """The space's name, or its file if several of the requested spaces have that name."""
    assert scope.name is not None
    alike = [x.space for x in scopes if x.name == scope.name and x.is_particular]
    if scope.space is None or not scope.is_particular or len(set(alike)) == 1:
        return scope.name
    return scope.space.origin or f"{scope.name} {alike.index(scope.space) + 1}"


def _results(
    reader: Reader, scope: ReportScope, template: str | None
) -> list[StoredSearch | StoredRule]:
    assert scope.name is not None
    rules = reader.rules(scope.name)
    searches = reader.searches(scope.name) if rules else reader.require(scope.name)
    stored: list[StoredSearch | StoredRule] = [*searches, *rules]
    own = scope.of_the_space(stored, template)
    return own + scope.older_on_other_devices(searches, own)


def _chosen(
    searches: Mapping[str, Sequence[StoredSearch]],
    chips: Mapping[Chip, None],
    scope: ReportScope,
    is_each_needed: bool,
) -> list[StoredSearch]:
    """Raises if the options fit no search, or none of a space that was asked for by name."""
    chosen: list[StoredSearch] = []
    every = [search for own in searches.values() for search in own]
    groups = list(searches.values()) if is_each_needed else [every]
    for group in groups:
        here = [search for search in group if search.chip in chips]
        if here:
            chosen += scope.wanted.among(here)
        elif group and is_each_needed:
            require_device(scope.devices[0], group, f"search of {group[0].space}")
    return chosen


def identity(search: StoredSearch) -> tuple[object, ...]:
    conditions = (search.fingerprint, search.size, search.objective)
    return search.space, *search.chip, *conditions, origin(search)


def rule_identity(stored: StoredRule) -> tuple[object, ...]:
    conditions = (stored.fingerprint, stored.rule.sizes, stored.dtype, stored.objective)
    return stored.space, *stored.chip, *conditions, origin(stored)


def origin(stored: AnyStored) -> str:
    """Says whose result it is."""
    if stored.starter:
        return "results file" if stored.added else "starter"
    return "yours" if stored.device.kind else "imported"
