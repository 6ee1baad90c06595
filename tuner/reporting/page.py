"""The report: one HTML page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import metadata

from mako.template import Template
from rich.table import Table

from tuner import folders
from tuner.errors import RequestError
from tuner.hardware.device import Selectors
from tuner.reporting import building, plots
from tuner.reporting.building import DeviceRecord
from tuner.reporting.comparison import (
    MINOR,
    Comparison,
    Named,
    Probed,
    cell_legend,
    compromise_table,
    conditions,
    devices_table,
    memory_tables,
    optima_table,
    speed_table,
)
from tuner.reporting.grouping import Request
from tuner.space import catalog
from tuner.store.reader import Reader
from tuner.store.selection import SearchFilter, Stored, of_device
from tuner.text import printable, table

_MOST_CAUSES = 3
_LONGEST_MESSAGE = 300


@dataclass(frozen=True)
class Picture:
    title: str
    svg: str
    caption: str = ""

    @property
    def fits(self) -> bool:
        """Whether the picture may shrink to a phone's width. A wider one scrolls."""
        return f'width="{plots.WIDTH * 72:g}pt"' in self.svg


@dataclass(frozen=True)
class Section:
    title: str
    subtitle: str
    # For each heading, a row of tables and pictures.
    parts: dict[str, list[Table | Picture]]
    sources: dict[str, str | None]
    notes: dict[str, list[str]]


def render(
    reader: Reader, spaces: Sequence[catalog.SpaceLike], devices: Selectors, wanted: SearchFilter
) -> str:
    everything, omitted = Request.of(None, devices, wanted), []
    found = []
    if spaces:
        requests = [Request.of(space, devices, wanted) for space in spaces]
        found = [(request, *building.records(reader, request)) for request in requests]
    for name in [] if spaces else reader.space_names():
        request = replace(everything, name=name, space=catalog.by_name(name))
        try:
            request = _for_those_stored(request, reader.searches(name))
            found.append((request, *building.records(reader, request)))
        except RequestError as error:
            omitted.append(f"{name}: {' '.join(str(error).split())}")
    probes = reader.probes()
    if everything.devices:
        probes = [p for p in probes if any(of_device(d, [p]) for d in everything.devices)]
    if not found and not probes:
        raise RequestError(
            f"There is nothing to report. {omitted[0] if omitted else 'Run `cltune search` first.'}"
        )
    with plots.styled():
        sections = [
            _of_a_space(building.of_records(records, left_out, request.space), records)
            for request, records, left_out in found
        ]
        if probes:
            named = _for_those_stored(everything, probes).named(probes, "probe")
            sections.append(_of_probes(building.probed(named)))
    template = Template(
        filename=str(folders.TEMPLATES / "report" / "page.html.mako"),
        default_filters=["str", "h"],
        strict_undefined=True,
    )
    version = metadata.version("cltune")
    return str(
        template.render(sections=sections, omitted=omitted, version=version, plain=printable)
    )


def _for_those_stored(request: Request, stored: Sequence[Stored]) -> Request:
    """Drops the devices that this space lacks. In a report on all spaces, that is no error."""
    kept = [selector for selector in request.devices if of_device(selector, stored)]
    return replace(request, devices=kept or request.devices)


def _title(named: Named) -> str:
    return f"{named.letter} {named.name}" + f", {named.driver}" * bool(named.driver)


def _of_a_space(comparison: Comparison, records: Sequence[DeviceRecord]) -> Section:
    pairs = list(zip(comparison.devices, records, strict=True))
    explained = ", ".join(
        f"{each.letter} {each.importance.explained:.0%}"
        for each in comparison.devices
        if each.importance.explained is not None
    )
    parts: dict[str, list[Table | Picture]] = {
        "": [devices_table(comparison.devices)],
        "Comparison": [optima_table(comparison), speed_table(comparison)],
        "Portability": [
            Picture(
                "Each winner on each device",
                plots.portability(comparison),
                "The share of the column's best speed that the row's winner reaches. "
                + cell_legend(comparison),
            ),
            *[compromise_table(comparison)] * (len(pairs) > 1),
        ],
        "The searches": [
            Picture(
                "Search progress",
                plots.progress(comparison, records),
                "The best speed so far, with the trials in the order stored.",
            ),
            Picture(
                "Parameter importance",
                plots.importance(comparison),
                "The share of the variance in log time that each parameter explains. "
                f"All together: {explained}. {MINOR}",
            ),
            Picture(
                "Roofline",
                plots.roofline(comparison, records),
                "Each winner's kernel against its device's probed limits. "
                "Caches and streaming stores can exceed them.",
            ),
        ],
        "Time by phase for each memory strategy": [
            Picture(
                _title(each),
                plots.phases(record),
                "Median transfers without chunks, around the fastest kernel.",
            )
            for each, record in pairs
        ],
        "Failures by cause": [
            Picture("Failed trials", plots.failures(comparison, records)),
            _causes(comparison, records),
        ],
    }
    return Section(
        str(comparison.space),
        conditions(comparison),
        _without_gaps(parts),
        {_title(each): record.source() for each, record in pairs if not record.search.foreign},
        {"Left out": comparison.left_out, "Notes": comparison.notes},
    )


def _without_gaps(parts: dict[str, list[Table | Picture]]) -> dict[str, list[Table | Picture]]:
    shown = {name: [x for x in row if isinstance(x, Table) or x.svg] for name, row in parts.items()}
    return {name: row for name, row in shown.items() if row}


def _causes(comparison: Comparison, records: Sequence[DeviceRecord]) -> Table:
    def rows() -> Iterator[list[str]]:
        for each, record in zip(comparison.devices, records, strict=True):
            failed = Counter((t.status, t.message) for t in record.trials if not t.right)
            for (status, message), count in failed.most_common(_MOST_CAUSES):
                text = " ".join(message.split())[:_LONGEST_MESSAGE]
                yield [each.letter, f"{status}: {text}" if text else status, f"{count:,}"]

    if not (found := list(rows())):
        return table("No trial failed.", [])
    return table("The most common causes", [["", "cause", "trials"], *found], labels=2)


def _of_probes(probes: Sequence[Probed]) -> Section:
    names = [*dict.fromkeys(name for probe in probes for name in probe.figures.get("memory", {}))]
    parts: dict[str, list[Table | Picture]] = {
        "": [devices_table(probes)],
        "Memory": [*memory_tables(probes)],
    }
    for part in ("upload", "download"):
        parts[f"Probe curves: {part} of a caller's array"] = [
            Picture(_title(probe), plots.transfers(probe, part, names)) for probe in probes
        ]
    return Section("Probes", "", _without_gaps(parts), {}, {})
