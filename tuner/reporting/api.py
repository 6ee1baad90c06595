"""`compare` and `report`. The database and the plotting library load when one is called."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from tuner.errors import CltuneError, RequestError
from tuner.hardware.device import Selectors, is_all
from tuner.space.argument_types import DEVICES, checked
from tuner.space.catalog import SPACE, SPACES, SpaceLike, as_spaces
from tuner.space.size import SizeLike

if TYPE_CHECKING:
    from tuner.reporting.comparison import Comparison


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
) -> "Comparison":
    """Puts stored optima, or with `probe` stored probes, side by side. See docs/compare.md."""
    from tuner.reporting import building, grouping
    from tuner.store.database import database_path
    from tuner.store.reader import open_reader
    from tuner.store.selection import SearchFilter

    if space is None and (measure or not probe):
        raise RequestError("Give a --space to compare its optima, or --probe for memory tables.")
    if memory is not None and not measure:
        raise RequestError("--memory limits what --measure runs. Give both, or neither.")
    path, wanted = database_path(db), SearchFilter(size, dtype, objective, template)
    request = grouping.Request.of(space, device, wanted)
    notes = []
    if measure:
        from tuner.opencl.discovery import list_devices
        from tuner.reporting.portability import measure_cells

        notes = measure_cells(path, request, memory, list_devices())
    with open_reader(path) as reader:
        return building.build_comparison(reader, request, probe, notes)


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
    """Writes one HTML page on the given spaces, or on all that are stored."""
    if importlib.util.find_spec("matplotlib") is None:
        raise CltuneError(
            'A report needs Matplotlib. In cltune\'s folder, run: pip install ".[plot]"'
        )
    from tuner.reporting import page
    from tuner.store.database import database_path, output_path, write_output
    from tuner.store.reader import open_reader
    from tuner.store.selection import SearchFilter

    path = database_path(db)
    target = output_path(out, path)
    spaces = [] if space is None or any(map(is_all, as_spaces(space))) else as_spaces(space)
    with open_reader(path) as reader:
        text = page.render(reader, spaces, device, SearchFilter(size, dtype, objective, template))
    write_output(target, text)
    return target
