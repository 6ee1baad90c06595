"""Computes a comparison from stored searches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tuner.errors import RequestError
from tuner.reporting import changes, grouping
from tuner.reporting.commands import Commands, Suggestion
from tuner.reporting.comparison import Comparison, Compromise, Named, Optimum, Probed
from tuner.reporting.grouping import Request
from tuner.reporting.names import AnyStored, DeviceKey, short_names
from tuner.reporting.record import Record, Records
from tuner.store.reader import Reader
from tuner.store.records import StoredProbe
from tuner.store.selection import generation, kind
from tuner.trial import PLAIN_HOST, Config


def records(reader: Reader, request: Request) -> tuple[list[Record], list[str]]:
    """Returns the searches to compare, and a description of those that were left out."""
    assert request.name is not None
    stored = request.own(reader.require(request.name), request.wanted.template)
    ordered = request.named(stored, f"search of {request.name}")
    chosen, left_out = grouping.alike(
        [s for s in stored if s in ordered], request.wanted, request.space
    )
    made = Records(stored, request.space, {p.model: p.figures for p in reader.probes()})
    return [made.of(s) for s in ordered if s in chosen], left_out + request.of_unknown_kind(stored)


def build_comparison(
    reader: Reader, request: Request, probe: bool, notes: Sequence[str], commands: Commands
) -> Comparison:
    found, left_out = records(reader, request) if request.name is not None else ([], [])
    probes = []
    if probe:
        if not (stored := reader.probes()):
            raise RequestError(f"No probe is stored. Run: {commands.line('probe')}")
        probes = request.named(stored, "probe")
    names = short_names([*(record.search for record in found), *probes])
    result = of_records(found, names, commands) if found else Comparison()
    return replace(
        result, probes=probed(probes, names), left_out=left_out, notes=[*notes, *result.notes]
    )


def probed(stored: Sequence[StoredProbe], names: Mapping[DeviceKey, str]) -> list[Probed]:
    return [
        Probed(**vars(_named(position, probe, names)), figures=dict(probe.figures))
        for position, probe in enumerate(stored)
    ]


def of_records(
    found: Sequence[Record], names: Mapping[DeviceKey, str], commands: Commands
) -> Comparison:
    first, winners = found[0], [record.winner.config for record in found]
    search, parameters = first.search, parameter_order(first, winners)
    notes = []
    if first.space and not first.is_current and not search.foreign:
        notes.append(f"These searches ran another version of {search.space} than today's.")
    if len(found) == 1:
        notes.append("There is one device only. Search or import another to compare it with.")
    portability = [[record.cell(winner) for record in found] for winner in winners]
    has_gaps = any(cell.state == "not measured" for row in portability for cell in row)
    summary, steps = changes.in_words(found, names)
    return Comparison(
        space=search.space,
        size=search.size,
        objective=search.objective,
        template=search.fingerprint,
        devices=[_optimum(found, at, parameters, names) for at in range(len(found))],
        portability=portability,
        compromise=_compromise(found, parameters),
        notes=notes,
        summary=summary,
        steps=steps,
        suggestions=list(_suggestions(found, has_gaps, names, commands)),
    )


def parameter_order(record: Record, configs: Sequence[Config]) -> list[str]:
    """The space's own order if that is known, and the host's parameters last."""
    order = [*record.space.params] if record.space and record.is_current else []
    return sorted(
        dict.fromkeys(name for config in configs for name in config),
        key=lambda name: (name in PLAIN_HOST, order.index(name) if name in order else 0),
    )


def _suggestions(
    found: Sequence[Record], has_gaps: bool, names: Mapping[DeviceKey, str], commands: Commands
) -> Iterator[Suggestion]:
    first = found[0]
    if has_gaps and first.space and first.is_current and first.space.origin:
        text = "To fill a device's ? cells, run this on that device:"
        yield Suggestion(text, commands.measure(first.space, first.search))
    for record in found:
        search = record.search
        if record.kernel.gbs and not record.probe and not search.starter:
            text = f"For a share of the roofline, run this on {names[search.model]}:"
            yield Suggestion(text, commands.probe(search.device))


def _letters(position: int) -> str:
    return (_letters(position // 26 - 1) if position >= 26 else "") + chr(ord("A") + position % 26)


def _named(position: int, stored: AnyStored, names: Mapping[DeviceKey, str]) -> Named:
    device, known = stored.device, generation(stored.device)
    return Named(
        letter=_letters(position),
        name=device.name,
        short_name=names[stored.model],
        driver=stored.driver,
        vendor=device.vendor,
        kind=kind(device),
        generation=known.name if known else "",
        origin="starter" if stored.starter else "own" if device.kind else "imported",
    )


def _optimum(
    found: Sequence[Record],
    position: int,
    parameters: Sequence[str],
    names: Mapping[DeviceKey, str],
) -> Optimum:
    record, before = found[position], found[max(position - 1, 0)].winner.config
    best, kernel = record.winner, record.kernel
    return Optimum(
        **vars(_named(position, record.search, names)),
        config={name: best.config[name] for name in parameters if name in best.config},
        changed=[name for name in parameters if best.config.get(name) != before.get(name)],
        time_ms=best.ms(),
        retimed_ms=record.retimed_ms,
        kernel_config={name: kernel.config[name] for name in parameters if name in kernel.config},
        kernel_source=kernel.source,
        kernel_ms=kernel.ms,
        gflops=kernel.gflops,
        gbs=kernel.gbs,
        roofline_share=kernel.roofline_share,
        trials=len(record.trials),
        importance=record.fit.importance,
        kernel_importance=record.kernel_fit.importance,
        metrics=best.metrics,
    )


def _compromise(found: Sequence[Record], parameters: Sequence[str]) -> Compromise | None:
    """Finds the config with the least total time, where each device's best time counts as 1."""
    shares = [{key: x.share for key, x in record.cells.items() if x.share} for record in found]
    everywhere = [
        key for key in shares[0] if len(key) == len(parameters) and all(key in s for s in shares)
    ]
    if len(found) < 2 or not everywhere:
        return None
    best = min(everywhere, key=lambda key: sum(1 / own[key] for own in shares))
    values = dict(zip(sorted(parameters), best, strict=True))
    config = {name: values[name] for name in parameters}
    return Compromise(config, [own[best] for own in shares], len(everywhere))
