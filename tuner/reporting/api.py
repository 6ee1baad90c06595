"""`compare` and `report`."""

import os
from collections.abc import Sequence
from pathlib import Path

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.hardware.device import Selectors, is_all
from tuner.reporting import building, grouping
from tuner.reporting.commands import Commands
from tuner.reporting.comparison import Comparison
from tuner.reporting.page.contents import Contents
from tuner.reporting.page.rendering import render
from tuner.space.argument_types import DEVICES, checked, documented_like
from tuner.space.catalog import SPACE, SPACES, SpaceLike, as_spaces
from tuner.space.size import SizeLike
from tuner.store.database import database_path, missing_note
from tuner.store.outputs import output_path, write_output
from tuner.store.reader import open_reader, stored_objective
from tuner.store.selection import SearchFilter
from tuner.store.starter import all_files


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
        size: Compares results of this size. By default, the one that most devices have.
        dtype: Compares results of this element type.
        objective: Compares results of this objective.
        template: Compares results of this version of the source, as `left_out` names it.
        probe: Adds the probes' memory tables.
        measure: First times the other devices' winners on the devices that are present.
        memory: The only memory strategies that `measure` may run.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.

    Example:
        print(tuner.compare("gemm", device=["h100", "h200"]))
    """
    if space is None and (measure or not probe):
        raise RequestError("Give a --space to compare its optima, or --probe for memory tables.")
    if memory is not None and not measure:
        raise RequestError("--memory limits what --measure runs. Give both, or neither.")
    path = database_path(db)
    wanted = SearchFilter(size, dtype, stored_objective(objective, path), template)
    request = grouping.Request.of(space, device, wanted)
    notes = [*filter(None, [missing_note(db)])]
    if measure:
        from tuner.opencl.discovery import list_devices
        from tuner.reporting.portability import measure_cells

        notes += measure_cells(path, request, memory, list_devices())
    with open_reader(path) as reader:
        return building.build_comparison(reader, request, probe, notes, Commands(db))


@documented_like(compare)
@checked(space=SPACES, device=DEVICES)
def report(
    out: str | os.PathLike[str] = "report.html",
    *,
    space: SpaceLike | Sequence[SpaceLike] | None = None,
    device: Selectors = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    template: str | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes an HTML page on your searches, on memory and on devices, and returns its path.

    Args:
        out: The file to write.
        space: A space or a list of spaces. The default is every space that has results.

    Example:
        tuner.report("add.html", space="add", device="h100")
    """
    path, commands = database_path(db), Commands(db)
    given = [] if space is None or any(map(is_all, as_spaces(space))) else as_spaces(space)
    requests = [grouping.Request.of(each, None, SearchFilter()) for each in given]
    target = output_path(out, path, [request.space for request in requests], all_files())
    wanted = SearchFilter(size, dtype, stored_objective(objective, path), template)
    request = grouping.Request.of(None, device, wanted)
    with open_reader(path) as reader:
        text = render(Contents.of(reader, requests, request, commands), missing_note(db))
    write_output(target, text)
    return target
