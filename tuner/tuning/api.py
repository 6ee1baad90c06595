"""`search`, `search_many` and `tune`."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from tuner.errors import RequestError, suggestion
from tuner.hardware.device import Selector, Selectors, as_list, is_all
from tuner.measure.setup import DEFAULT_TIMEOUT, Clock
from tuner.space import catalog
from tuner.space.argument_types import DEVICES, checked
from tuner.space.define import define
from tuner.space.size import SizeLike
from tuner.space.space import Space
from tuner.system.processes import one_interrupt
from tuner.trial import Trial
from tuner.tuning.request import InputLike, Options, read_inputs
from tuner.tuning.result import Result, Results

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

    from tuner.tuning.dask_backend import Address


@checked(space=catalog.SPACE, device=DEVICES)
def search(
    space: catalog.SpaceLike,
    *,
    device: Selector = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    inputs: Mapping[str, InputLike] | None = None,
    objective: str = "call",
    trials: int | None = None,
    time: float | None = None,
    memory: str | Sequence[str] | None = None,
    set: Mapping[str, Any] | None = None,
    sampler: "str | BaseSampler" = "model",
    timeout: float = DEFAULT_TIMEOUT,
    seed: int | None = None,
    fresh: bool = False,
    cluster: "Address | None" = None,
    db: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Result:
    """Tunes a space on a device, and stores the winner. docs/python.md describes the arguments."""
    given = {**locals(), "inputs": read_inputs(inputs or {})}
    options = Options(**{field.name: given[field.name] for field in fields(Options)})
    if any(map(is_all, (space, size))) or is_all(device) or isinstance(device, list | tuple):
        raise RequestError("search tunes one space on one device. Use tuner.search_many.")
    return run_search(catalog.resolve(space, anew=True), device, size, options, cluster)


def run_search(
    space: Space,
    device: Selector,
    size: SizeLike,
    options: Options,
    cluster: "Address | None",
    private_locks: str | None = None,
) -> Result:
    clock, sized = Clock(), options.size(space, size)

    from tuner.tuning.device_group import device_groups
    from tuner.tuning.progress import ProgressDisplay
    from tuner.tuning.search import Search

    with one_interrupt(), device_groups([device], cluster) as (group, *_):
        task = options.task(space, sized, group.device)
        task = replace(task, setup=replace(task.setup, private_locks=private_locks))
        live = Search(task, group, options, clock)
        with ProgressDisplay(options.progress).shown() as display:
            result = live.run(display)
        return replace(result, notes=[*group.backend.notes, *result.notes])


@checked(spaces=catalog.SPACES)
def search_many(
    spaces: catalog.SpaceLike | Sequence[catalog.SpaceLike],
    *,
    devices: Selectors = None,
    sizes: str | Sequence[SizeLike] | None = None,
    cluster: "Address | None" = None,
    **options: Any,
) -> Results:
    """Tunes each space at each size on each model of device. `options` are those of `search`."""
    _check_keywords("search_many", options, [field.name for field in fields(Options)])
    if options.get("inputs") is None:
        options["inputs"] = {}
    shared = checked()(Options)(**options)
    shared = replace(shared, inputs=read_inputs(shared.inputs))

    from tuner.tuning import batch
    from tuner.tuning.batch import BatchRunner
    from tuner.tuning.device_group import device_groups

    if not (resolved := batch.resolve_spaces(catalog.as_spaces(spaces))):
        raise RequestError("There is nothing to search. Give at least one space.")
    wanted: Sequence[SizeLike] = [sizes] if isinstance(sizes, str) else sizes or [None]
    with one_interrupt(), device_groups(as_list(devices) or [None], cluster) as found:
        return BatchRunner(found, batch.plan_batch(resolved, wanted, found, shared), shared).run()


def _check_keywords(function: str, given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise RequestError(f"{function} has no argument {name!r}. {suggestion(name, known)}")


def tune(**arguments: Any) -> Result:
    """Tunes a kernel of your own: `search(define(...), ...)`, with the arguments of both."""
    defining = inspect.signature(define).parameters
    searching = [name for name in inspect.signature(search).parameters if name != "space"]
    _check_keywords("tune", arguments, [*defining, *searching])
    for name, parameter in defining.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise RequestError(f"tune needs the argument {name}=.")
    space = define(**{name: value for name, value in arguments.items() if name in defining})
    return search(space, **{name: value for name, value in arguments.items() if name in searching})
