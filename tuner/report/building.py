"""From stored searches to a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from tuner.errors import RequestError
from tuner.hardware.device import Device, Selectors, as_list, is_index
from tuner.probing.figures import roofline
from tuner.report import likeness
from tuner.report.comparison import Comparison, Compromise, Named, Optimum, Probed
from tuner.report.importance import importance
from tuner.report.record import Record
from tuner.space import catalog
from tuner.space.space import Space
from tuner.store.reader import Reader
from tuner.store.records import StoredProbe, StoredSearch
from tuner.store.selection import SearchFilter, Stored, generation, in_order, require_device
from tuner.trial import PLAIN_HOST


@dataclass(frozen=True)
class Request:
    name: str | None
    # None where only the name is known.
    space: Space | None
    devices: list[Device | str | int]
    wanted: SearchFilter

    @classmethod
    def of(cls, space: catalog.SpaceLike | None, devices: Selectors, wanted: SearchFilter) -> Self:
        selectors = as_list(devices)
        if any(map(is_index, selectors)):
            from tuner.opencl.discovery import as_stored

            selectors = [as_stored(selector) or selector for selector in selectors]
        known = None if space is None else catalog.find(space)
        name = known.name if known else None if space is None else str(space)
        return cls(name, known, selectors, wanted)

    def named(self, stored: Sequence[Stored], what: str) -> list[Stored]:
        """In the order in which the user named them, or else by vendor and generation."""
        parts = (require_device(selector, stored, what) for selector in self.devices or ["all"])
        return list(dict.fromkeys(each for part in parts for each in in_order(part)))


def records(reader: Reader, request: Request) -> tuple[list[Record], list[str]]:
    """The searches to compare, and those that were left out."""
    assert request.name is not None
    stored = reader.require(request.name)
    ordered = request.named(stored, f"search of {request.name}")
    chosen, left_out = likeness.alike(
        [s for s in stored if s in ordered], request.wanted, request.space
    )
    probes = {probe.model: probe.figures for probe in reader.probes()}

    def record(search: StoredSearch) -> Record:
        twins = [
            s for s in stored if s is not search and likeness.place(s) == likeness.place(search)
        ]
        return Record(search, twins, request.space, probes.get(search.model, {}))

    return [record(search) for search in ordered if search in chosen], left_out


def comparison(reader: Reader, request: Request, probe: bool, notes: Sequence[str]) -> Comparison:
    result = Comparison()
    if request.name is not None:
        result = of_records(*records(reader, request), request.space)
    if probe:
        if not (stored := reader.probes()):
            raise RequestError("No probe is stored. Run `cltune probe` first.")
        result = replace(result, probes=probed(request.named(stored, "probe")))
    return replace(result, notes=[*notes, *result.notes])


def probed(stored: Sequence[StoredProbe]) -> list[Probed]:
    return [Probed(**vars(_named(i, p)), figures=dict(p.figures)) for i, p in enumerate(stored)]


def of_records(found: Sequence[Record], left_out: list[str], space: Space | None) -> Comparison:
    search, winners = found[0].search, [record.winner.trial.config for record in found]
    current = bool(space and space.fingerprint == search.fingerprint)
    order = [*space.params] if space and current else []
    names = sorted(
        dict.fromkeys(name for winner in winners for name in winner),
        key=lambda name: (name in PLAIN_HOST, order.index(name) if name in order else 0),
    )
    notes = []
    if space and not current and not search.foreign:
        notes.append(f"These searches ran another version of {space.name} than today's.")
    if len(found) == 1:
        notes.append("There is one device only. Search or import another to compare it with.")
    return Comparison(
        space=search.space,
        size=search.size,
        objective=search.objective,
        template=search.fingerprint,
        devices=[_optimum(found, position, names) for position in range(len(found))],
        portability=[[record.cell(winner) for record in found] for winner in winners],
        compromise=_compromise(found, names),
        left_out=left_out,
        notes=notes,
    )


def _letters(position: int) -> str:
    return (_letters(position // 26 - 1) if position >= 26 else "") + chr(ord("A") + position % 26)


def _named(position: int, stored: StoredSearch | StoredProbe) -> Named:
    device, known = stored.device, generation(stored.device)
    return Named(
        letter=_letters(position),
        name=device.name,
        driver=stored.driver,
        vendor=device.vendor,
        kind=device.kind,
        generation=known.name if known else "",
        origin="starter" if stored.starter else "own" if device.kind else "imported",
    )


def _optimum(found: Sequence[Record], position: int, names: Sequence[str]) -> Optimum:
    record, before = found[position], found[max(position - 1, 0)].winner.trial.config
    search, best = record.search, record.winner.trial
    kernel_ms = best.ms("kernel_ms")
    roof = roofline(record.probe, search.size.dtype, search.flops, search.traffic or 0)
    return Optimum(
        **vars(_named(position, search)),
        config={name: best.config[name] for name in names if name in best.config},
        changed=[name for name in names if best.config.get(name) != before.get(name)],
        time_ms=best.ms(),
        kernel_ms=kernel_ms,
        gflops=search.flops / kernel_ms / 1e6 if search.flops else None,
        gbs=search.traffic / kernel_ms / 1e6 if search.traffic else None,
        roofline_share=roof.least_ms / kernel_ms if roof else None,
        trials=len(record.trials),
        importance=importance(record.trials, names),
    )


def _compromise(found: Sequence[Record], names: Sequence[str]) -> Compromise | None:
    """The least total time, where each device's best counts as one."""
    shares = [record.measured() for record in found]
    everywhere = [
        key for key in shares[0] if len(key) == len(names) and all(key in s for s in shares)
    ]
    if len(found) < 2 or not everywhere:
        return None
    best = min(everywhere, key=lambda key: sum(1 / own[key] for own in shares))
    values = dict(zip(sorted(names), best, strict=True))
    config = {name: values[name] for name in names}
    return Compromise(config, [own[best] for own in shares], len(everywhere))
