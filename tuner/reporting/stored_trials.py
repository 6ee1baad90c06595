"""`read_trials`: loads the trials of the database or of a file into pandas."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.formats.data_frame import TrialRow, data_frame
from tuner.formats.files import open_searches
from tuner.frontends.catalog import SPACE, SpaceLike
from tuner.hardware.device import Selectors
from tuner.objective import checked_objective
from tuner.reporting.scope import ReportScope
from tuner.space.argument_types import DEVICES, checked
from tuner.space.size import SizeLike
from tuner.store.database import require_database
from tuner.store.location import PathLike, database_path
from tuner.store.reader import open_reader
from tuner.store.records import StoredSearch
from tuner.store.selection import SearchFilter

if TYPE_CHECKING:
    import pandas


@checked(space=SPACE, device=DEVICES)
def read_trials(
    space: SpaceLike | None = None,
    *,
    file: str | os.PathLike[str] | None = None,
    device: Selectors = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    db: PathLike = None,
) -> "pandas.DataFrame":
    """Returns stored trials as a pandas `DataFrame`, with a column for each parameter.

    Args:
        space: Reads this space, with its starter results. By default, all your own searches.
        file: Reads this file in place of the database. It may be any that `import_` reads.
        device: Only these devices: by kind, id, part of a name, or `NAME@DRIVER`.
        size: Only searches of this size.
        dtype: Only searches of this element type.
        objective: Only searches of this objective.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.

    Example:
        trials = tuner.read_trials("add", device="h100")
        print(trials.groupby("memory_in").time_ms.min())
    """
    if file is not None and db is not None:
        raise RequestError("Give file or db, and not both.")
    scope = ReportScope.of(space, device, SearchFilter())

    def selected(searches: Sequence[StoredSearch]) -> list[StoredSearch]:
        goal = objective and checked_objective(objective, lambda: (s.objective for s in searches))
        on_devices = scope.of_the_devices(scope.of_the_space(searches, None), "search")
        return SearchFilter(size, dtype, goal).among(on_devices)

    if file is not None:
        with open_searches(Path(file)) as stored:
            searches = [search for search in stored if scope.name in (None, search.space)]
            if not searches:
                hint = suggestion(scope.name or "", {search.space for search in stored})
                raise RequestError(f"{file} has no search of {scope.name or 'any space'}. {hint}")
            return data_frame([row for s in selected(searches) for row in _rows(s, False)])
    require_database(db)
    with open_reader(database_path(db)) as reader:
        searches = reader.own() if scope.name is None else reader.require(scope.name)
        if not searches:
            raise RequestError("Your database has no search. Name a space for its starter results.")
        return data_frame([row for s in selected(searches) for row in _rows(s, s.starter)])


def _rows(search: StoredSearch, starter: bool) -> list[TrialRow]:
    return [
        TrialRow(
            trial,
            space=search.space,
            device=search.device.name,
            driver=search.driver,
            template=search.fingerprint,
            objective=search.objective,
            size=search.size,
            starter=starter,
        )
        for trial in search.trials()
    ]
