"""Selects what a report covers: searches, rules and probes, of the spaces and devices asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tuner.errors import RequestError
from tuner.reporting.commands import Commands
from tuner.reporting.grouping import Request
from tuner.reporting.names import AnyStored, DeviceKey, short_names
from tuner.reporting.record import Record, Records
from tuner.space import catalog
from tuner.space.space import Space
from tuner.store.reader import Reader
from tuner.store.records import StoredProbe, StoredRule, StoredSearch
from tuner.store.selection import SearchFilter, in_order, require_device


@dataclass(frozen=True)
class Contents:
    # None for a space of which only the name is known. The user's own come first.
    spaces: Mapping[str, Space | None]
    # The user's own come first, from the latest back.
    records: Sequence[Record]
    rules: Sequence[StoredRule]
    probes: Sequence[StoredProbe]
    # In the order in which devices are compared.
    names: Mapping[DeviceKey, str]
    commands: Commands
    left_out: Sequence[str]

    @classmethod
    def of(
        cls, reader: Reader, named: Sequence[Request], request: Request, commands: Commands
    ) -> Self:
        """`named` are the spaces that were asked for, and `request` holds the other options."""
        spaces: dict[str, Space | None] = {}
        searches: dict[str, list[StoredSearch]] = {}
        rules: list[StoredRule] = []
        for each in named or _all_spaces(reader):
            name = _label(each, named)
            # A space may be named twice, and then its file tells more than its name.
            if name in spaces and not each.is_particular:
                continue
            spaces[name] = each.space
            own = [replace(x, space=name) for x in _results(reader, each, request.wanted.template)]
            searches[name] = [x for x in own if isinstance(x, StoredSearch)]
            rules = [x for x in rules if x.space != name]
            rules += [x for x in own if isinstance(x, StoredRule)]
        probes = reader.probes()
        stored: list[AnyStored] = [*(s for own in searches.values() for s in own), *rules, *probes]
        if not stored:
            first = commands.line("search", "--space", "add")
            raise RequestError(f"There is nothing to report. Start with: {first}")
        models = dict.fromkeys(each.model for each in request.named(stored, "result"))
        chosen = _chosen(searches, models, request, is_each_needed=bool(named))
        figures = {probe.model: probe.figures for probe in probes}
        made = {name: Records(searches[name], spaces[name], figures) for name in spaces}
        latest = {identity(search): place for place, search in enumerate(reader.own())}
        # Two results files may hold the same search.
        chosen = [*{identity(search): search for search in chosen[::-1]}.values()][::-1]
        chosen.sort(key=lambda s: (s.layer, s.foreign, latest.get(identity(s), 0)))
        rules = [rule for rule in rules if rule.model in models and request.wanted.admits(rule)]
        probes = [probe for probe in probes if probe.model in models]
        names = short_names(in_order([*chosen, *rules, *probes]))
        return cls(
            spaces,
            [made[search.space].of(search) for search in chosen],
            rules,
            probes,
            {model: names[model] for model in models if model in names},
            commands,
            request.of_unknown_kind(stored),
        )


def _all_spaces(reader: Reader) -> list[Request]:
    names = [search.space for search in reader.own()]
    names += [rule.space for rule in reader.own_rules()]
    names += reader.space_names()
    return [Request(x, catalog.by_name(x), [], SearchFilter()) for x in dict.fromkeys(names)]


def _label(request: Request, requests: Sequence[Request]) -> str:
    """The space's name, or its file if several of the requested spaces have that name."""
    assert request.name is not None
    alike = [x.space for x in requests if x.name == request.name and x.is_particular]
    if request.space is None or not request.is_particular or len(set(alike)) == 1:
        return request.name
    return request.space.origin or f"{request.name} {alike.index(request.space) + 1}"


def _results(
    reader: Reader, request: Request, template: str | None
) -> list[StoredSearch | StoredRule]:
    assert request.name is not None
    rules = reader.rules(request.name)
    searches = reader.searches(request.name) if rules else reader.require(request.name)
    stored: list[StoredSearch | StoredRule] = [*searches, *rules]
    return request.own(stored, template)


def _chosen(
    searches: Mapping[str, Sequence[StoredSearch]],
    models: Mapping[DeviceKey, None],
    request: Request,
    is_each_needed: bool,
) -> list[StoredSearch]:
    """Raises if the options fit no search, or none of a space that was asked for by name."""
    chosen: list[StoredSearch] = []
    every = [search for own in searches.values() for search in own]
    for group in searches.values() if is_each_needed else [every]:
        here = [search for search in group if search.model in models]
        chosen += request.wanted.among(here) if here else []
        if group and not here and is_each_needed:
            require_device(request.devices[0], group, f"search of {group[0].space}")
    return chosen


def identity(search: StoredSearch) -> tuple[object, ...]:
    conditions = (search.fingerprint, search.size, search.objective)
    return search.space, *search.model, *conditions, origin(search)


def origin(stored: AnyStored) -> str:
    """Says whose result it is."""
    if stored.starter:
        return "results file" if getattr(stored, "added", False) else "starter"
    return "yours" if stored.device.kind else "imported"
