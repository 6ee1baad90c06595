"""`compare`: computes a comparison from stored searches."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.frontends.catalog import SPACE, SpaceLike
from tuner.hardware.device import Selectors
from tuner.reporting.comparison import (
    Comparison,
    Compromise,
    DeviceNames,
    Optimum,
    Probed,
    Suggestion,
)
from tuner.reporting.review import Review
from tuner.reporting.scope import (
    Commands,
    ReportScope,
    Selection,
    ShortNames,
    differences,
    is_yours,
    reviews_to_compare,
    short_names,
    typical,
)
from tuner.reporting.summary import summary_of
from tuner.space.argument_types import DEVICES, checked
from tuner.space.size import SizeLike
from tuner.store.database import require_database
from tuner.store.location import database_path
from tuner.store.reader import Reader, open_reader, stored_objective
from tuner.store.records import AnyStored, StoredProbe, StoredSearch
from tuner.store.selection import SearchFilter, generation, kind
from tuner.text import listed
from tuner.trial import PLAIN_HOST, Config


@checked(space=SPACE, device=DEVICES)
def compare(
    space: SpaceLike | None = None,
    *,
    device: Selectors = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    template: str | None = None,
    probe: bool = False,
    measure: bool = False,
    memory: str | Sequence[str] | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Puts the stored winners of several devices side by side. It needs no device.

    Args:
        space: The space whose results are compared. It may be left out with `probe`.
        device: Only these devices, in this order: by kind, id, part of a name, or `NAME@DRIVER`.
        size: Compares only results of this size.
        dtype: Compares only results of this element type.
        objective: Compares only results of this objective.
        template: Compares only results of this version of the source, as `left_out` names it.
        probe: Adds the probes' memory tables.
        measure: First times the other devices' winners on the devices that are present.
        memory: The only memory strategies that `measure` may run.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.

    Example:
        print(tuner.compare("gemm", device=["h100", "h200"]))
    """
    if space is None and (measure or not probe):
        raise RequestError("Name what to compare, as in --space gemm. Or give --probe for memory.")
    if memory is not None and not measure:
        raise RequestError("--memory limits what --measure runs. Give both, or neither.")
    if not measure:
        require_database(db)
    path = database_path(db)
    wanted = SearchFilter(size, dtype, stored_objective(objective, path), template)
    scope = ReportScope.of(space, device, wanted)
    notes = []
    if measure:
        from tuner.opencl.discovery import list_devices
        from tuner.reporting.portability import measure_cells

        notes = measure_cells(path, scope, memory, list_devices())
    with open_reader(path) as reader:
        commands = Commands(db, is_default_choice=wanted == SearchFilter() and not scope.devices)
        comparison = _build(reader, scope, probe, commands)
    return replace(comparison, notes=[*notes, *comparison.notes])


def _build(reader: Reader, scope: ReportScope, probe: bool, commands: Commands) -> Comparison:
    selection = Selection([], [], []) if scope.name is None else reviews_to_compare(reader, scope)
    found, missing, others = selection
    probes = []
    if probe:
        if not (stored := reader.probes()):
            raise RequestError(f"No probe is stored. Run: {commands.line('probe')}")
        probes = scope.of_the_devices(stored, "probe")
    names = short_names([*(review.search for review in found), *probes])
    result = comparison_of(found, names, commands) if found else Comparison()
    versions = {search.fingerprint for search in reader.own(space=result.space or "")}
    if len(versions) > 1 and not scope.space:
        result.notes.append(
            f"Several versions of {scope.name} are stored, and this is --template "
            f"{result.template}. For today's version, give its file as --space."
        )
    return replace(result, probes=probed(probes, names), left_out=missing + others, missing=missing)


def probed(stored: Sequence[StoredProbe], names: ShortNames) -> list[Probed]:
    return [
        Probed(**vars(_named(position, probe, names)), figures=dict(probe.figures))
        for position, probe in enumerate(stored)
    ]


def comparison_of(found: Sequence[Review], names: ShortNames, commands: Commands) -> Comparison:
    usual = typical(found)
    search = usual.search
    winners = [review.winner.config for review in found]
    parameters = parameter_order(next((r for r in found if r.is_current), usual), winners)
    notes = []
    if usual.space and not search.foreign and not any(review.is_current for review in found):
        notes.append(f"These searches ran another version of {search.space} than today's.")
    if len(found) == 1:
        notes.append("Only one device has such a search. Search or import another to compare.")
    summary = summary_of(found, names)
    return Comparison(
        space=search.space,
        size=search.size,
        objective=search.objective,
        template=search.fingerprint,
        devices=[_optimum(found, at, search, parameters, names) for at in range(len(found))],
        portability=[[review.cell(winner) for review in found] for winner in winners],
        compromise=_compromise(found, parameters),
        notes=notes,
        summary=summary.text,
        steps=summary.steps,
        differing=summary.differing,
        suggestions=list(_suggestions(found, usual, names, commands)),
    )


def parameter_order(review: Review, configs: Sequence[Config]) -> list[str]:
    """The space's own order if that is known, and the host's parameters last."""
    order = [*review.space.params] if review.space and review.is_current else []
    return sorted(
        dict.fromkeys(name for config in configs for name in config),
        key=lambda name: (name in PLAIN_HOST, order.index(name) if name in order else 0),
    )


def _suggestions(
    found: Sequence[Review], usual: Review, names: ShortNames, commands: Commands
) -> Iterator[Suggestion]:
    space = usual.space
    if not (space and space.origin) or usual.search.foreign:
        return
    yours = [review for review in found if is_yours(review.search)]
    # A new search runs today's source, so it cannot match older results.
    if usual.is_current:
        for search in (review.search for review in yours):
            if differences(search, usual.search):
                command = commands.search(space, usual.search, search.device.id)
                yield Suggestion(f"To search {names[search.chip]} as the others were:", command)
    if not yours and commands.is_default_choice:
        yield Suggestion("To add your device:", commands.search(space, usual.search))
    with_gaps = [review for review in yours if review.is_current and _has_gaps(review, found)]
    if with_gaps:
        places = listed(names[review.search.chip] for review in with_gaps)
        command = commands.measure(space, [review.search for review in found])
        yield Suggestion(f"To time the other winners on {places}:", command)


def _has_gaps(review: Review, found: Sequence[Review]) -> bool:
    """Whether another device's winner could run on this one, and has not been timed there."""
    winners = filter(None, (review.carried(other.winner.config) for other in found))
    return any(review.cell(winner).state == "not measured" for winner in winners)


def _letters(position: int) -> str:
    """As a spreadsheet names its columns: A to Z, and then AA."""
    rounds, last = divmod(position, 26)
    return (_letters(rounds - 1) if rounds else "") + chr(ord("A") + last)


def _named(position: int, stored: AnyStored, names: ShortNames) -> DeviceNames:
    device, known = stored.device, generation(stored.device)
    origin = "own" if device.kind else "imported"
    return DeviceNames(
        letter=_letters(position),
        name=device.name,
        short_name=names[stored.chip],
        driver=stored.driver,
        vendor=device.vendor,
        kind=kind(device),
        generation=known.name if known else "",
        origin="starter" if stored.is_shipped else origin,
    )


def _optimum(
    found: Sequence[Review],
    position: int,
    usual: StoredSearch,
    parameters: Sequence[str],
    names: ShortNames,
) -> Optimum:
    review, before = found[position], found[max(position - 1, 0)].winner.config
    best, kernel = review.winner, review.kernel
    return Optimum(
        **vars(_named(position, review.search, names)),
        size=review.search.size,
        objective=review.search.objective,
        template=review.search.fingerprint,
        differs=list(differences(review.search, usual)),
        config={name: best.config[name] for name in parameters if name in best.config},
        changed=[name for name in parameters if best.config.get(name) != before.get(name)],
        time_ms=best.ms(),
        retimed_ms=review.retimed_ms,
        kernel_config={name: kernel.config[name] for name in parameters if name in kernel.config},
        kernel_source=kernel.source,
        kernel_ms=kernel.ms,
        gflops=kernel.gflops,
        gbs=kernel.gbs,
        roofline_share=kernel.roofline_share,
        trials=len(review.trials),
        importance=review.fit.importance,
        kernel_importance=review.kernel_fit.importance,
        metrics=best.metrics,
    )


def _compromise(found: Sequence[Review], parameters: Sequence[str]) -> Compromise | None:
    """Finds the config with the least total time, where each device's best time counts as 1."""
    shares = [{key: x.share for key, x in review.cells.items() if x.share} for review in found]
    everywhere = [key for key in shares[0] if all(key in own for own in shares)]
    have_same_parameters = all(review.winner.config.keys() == {*parameters} for review in found)
    everywhere = [key for key in everywhere if len(key) == len(parameters)]
    if len(found) < 2 or not everywhere or not have_same_parameters:
        return None
    best = min(everywhere, key=lambda key: sum(1 / own[key] for own in shares))
    values = dict(zip(sorted(parameters), best, strict=True))
    config = {name: values[name] for name in parameters}
    return Compromise(config, [own[best] for own in shares], len(everywhere))
