"""Trials as a pandas `DataFrame`, with one row for each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tuner.errors import CltuneError
from tuner.space.size import Size
from tuner.store.records import TIMES
from tuner.trial import Trial

if TYPE_CHECKING:
    import pandas

_TIMES = (*TIMES, "compile_s")
_OF_A_TRIAL = ("status", *_TIMES)
_OF_A_SEARCH = ("space", "device", "driver", "template", "objective", "size", "dtype")
# These names are never given to a parameter, so that each means the same in every frame.
_FIXED = (*_OF_A_TRIAL, "message", *_OF_A_SEARCH, "starter")


class TrialRow(NamedTuple):
    """A trial, and the search that it comes from."""

    trial: Trial
    space: str
    device: str
    driver: str
    template: str
    objective: str
    size: Size
    starter: bool = False


def data_frame(rows: Sequence[TrialRow], parameters: Iterable[str] = ()) -> "pandas.DataFrame":
    """`parameters` get the first columns, even if there are no rows."""
    try:
        import pandas
    except ImportError as error:
        raise CltuneError(
            f"pandas cannot be imported: {error}. Install it with: pip install pandas"
        ) from None

    taken = set(_FIXED)
    configs = _columns([row.trial.config for row in rows], "param", taken, parameters)
    metrics = _columns([row.trial.metrics for row in rows], "metric", taken)
    by_kernel = [{f"{x}_ms": ms for x, ms in row.trial.launch_ms.items()} for row in rows]
    launches = _columns(by_kernel, "launch", taken)
    dims = _columns([row.size.dims for row in rows], "size", taken)
    fixed = [*map(_fixed_values, rows)]
    of_trials = {name: [own[name] for own in fixed] for name in _OF_A_TRIAL}
    rest = {name: [own[name] for own in fixed] for name in _FIXED if name not in _OF_A_TRIAL}
    frame = pandas.DataFrame({**configs, **of_trials, **launches, **metrics, **rest, **dims})
    # A column of only failures would otherwise hold None, and not NaN.
    return frame.astype(dict.fromkeys([*_TIMES, *metrics], float))


def _fixed_values(row: TrialRow) -> dict[str, Any]:
    of_trial = {name: getattr(row.trial, name) for name in (*_OF_A_TRIAL, "message")}
    return {**row._asdict(), **of_trial, "size": row.size.text, "dtype": row.size.dtype}


def _columns(
    values: Sequence[Mapping[str, Any]], prefix: str, taken: set[str], first: Iterable[str] = ()
) -> dict[str, list[Any]]:
    """Makes a column of each key, and adds its name to `taken`. A taken name gets the prefix."""
    keys = dict.fromkeys([*first, *(key for own in values for key in own)])
    columns = {}
    for key in keys:
        name = key
        while name in taken or (name != key and name in keys):
            name = f"{prefix}_{name}"
        taken.add(name)
        columns[name] = [own.get(key) for own in values]
    return columns
