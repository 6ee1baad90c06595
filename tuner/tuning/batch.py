"""Runs one search, or several in one command. All are checked before the first one starts."""

import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.errors import CltuneError, RequestError
from tuner.frontends import catalog, registry
from tuner.hardware.device import Device, Selector, is_all
from tuner.measure.client import WorkerPool
from tuner.measure.setup import Clock
from tuner.objective import is_resident
from tuner.runtime.query import Query
from tuner.space import declarations
from tuner.space.plan import Arrays
from tuner.space.size import SizeLike
from tuner.space.size_range import RangeLike, as_text
from tuner.space.space import BaseSpace
from tuner.store.location import database_path
from tuner.store.reader import open_reader
from tuner.system.processes import first_done, one_interrupt
from tuner.text import milliseconds
from tuner.trial import CHUNKS, PLAIN_HOST, Trial
from tuner.tuning.device_group import DeviceGroup, device_groups
from tuner.tuning.explore import Explorer
from tuner.tuning.interrupted import Interrupted
from tuner.tuning.options import Options, Task
from tuner.tuning.progress import ProgressDisplay
from tuner.tuning.range_search import RangeSearch
from tuner.tuning.result import Result
from tuner.tuning.search import Search
from tuner.tuning.winners import Failure, Results, about

if TYPE_CHECKING:
    from tuner.tuning.dask_backend import Address


@dataclass
class Batch:
    # For each group of devices, its tasks in order.
    tasks: list[list[Task]]
    skipped: list[str] = field(default_factory=list)


def _explorer(task: Task, options: Options, clock: Clock) -> Explorer:
    return RangeSearch(task, options, clock) if task.range else Search(task, options, clock)


def run_search(
    space: BaseSpace,
    device: Selector,
    size: SizeLike | RangeLike,
    options: Options,
    cluster: "Address | None" = None,
    private_locks: str | None = None,
    started: WorkerPool | None = None,
) -> Result:
    clock, sized = Clock(), options.size(space, size)
    with one_interrupt(), device_groups([device], cluster, started) as (group, *_):
        task = options.task(space, sized, group.device)
        task = replace(task, setup=replace(task.setup, private_locks=private_locks))
        explorer = _explorer(task, options, clock)
        with ProgressDisplay(options.progress).shown() as display:
            result = explorer.run(group, display)
        return replace(result, notes=[*group.backend.notes, *result.notes])


def tune_for_a_call(seconds: float, db: Path, query: Query, inputs: Arrays) -> None:
    """The search that `load(tune=seconds)` runs at a size that has not been tuned."""
    options = Options(
        dtype=query.size.dtype,
        inputs=inputs,
        objective=query.objective or query.preferred,
        time=seconds,
        db=db,
        progress=False,
    )
    # Private locks, or the application would wait for other searches.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run_search(query.space, query.device, query.size.dims, options, private_locks=folder)


def resolve_spaces(given: Sequence[catalog.SpaceLike]) -> dict[BaseSpace, bool]:
    """Returns each space once, with whether the user named it or it came from `all`."""
    spaces: dict[BaseSpace, bool] = {}
    for each in given:
        for space in registry.spaces() if is_all(each) else [catalog.resolve(each, anew=True)]:
            spaces[space] = spaces.get(space, False) or not is_all(each)
    return spaces


def plan_batch(
    spaces: Mapping[BaseSpace, bool],
    sizes: Sequence[SizeLike | RangeLike],
    groups: Sequence[DeviceGroup],
    options: Options,
) -> Batch:
    """Skips impossible combinations. Raises if a named space or size fits no combination."""
    _check_names(list(spaces), groups, options)
    result = Batch([[] for _ in groups])
    # By a space, or by the position of a size: the first reason why it could not be searched.
    refusals: dict[object, RequestError] = {}
    served: set[object] = set()
    for space in spaces:
        for position, given in enumerate(sizes):
            for size, own in _sizes(space, given, options):
                for group, tasks in zip(groups, result.tasks, strict=True):
                    try:
                        fitted = _fitted(own, space, group)
                        task = fitted.task(space, fitted.size(space, size), group.device)
                    except RequestError as error:
                        refusals = {space: error, position: error, **refusals}
                        result.skipped.append(f"{space.name}: {error}")
                        continue
                    served |= {space, position}
                    if _subject(task) not in map(_subject, tasks):
                        tasks.append(task)
    required = [*range(len(sizes)), *(space for space, is_named in spaces.items() if is_named)]
    if unserved := [each for each in required if each not in served]:
        raise refusals[unserved[0]]
    result.skipped = list(dict.fromkeys(result.skipped))
    return result


def _subject(task: Task) -> object:
    return task.problem.space, task.problem.size, task.range


def _sizes(space: BaseSpace, given: Any, options: Options) -> list[tuple[Any, Options]]:
    """Expands `all` to the default size, and each size and dtype that the database has."""
    if not is_all(given):
        return [(given, options)]
    with open_reader(database_path(options.db)) as reader:
        ranges = reader.own_rules(space.name)
        # The many sizes of a range search had no run-off. The range itself stands for them.
        own = (s for s in reader.own(space=space.name) if not ranges or s.run_offs())
        stored: list[tuple[SizeLike, str]] = [
            (s.size.dims, s.size.dtype) for s in own if not s.foreign
        ]
    stored += [(each.rule.sizes, each.dtype) for each in ranges]
    typed = [(s, replace(options, dtype=options.dtype or dtype)) for s, dtype in reversed(stored)]
    return [(None, options), *typed]


def _check_names(
    spaces: Sequence[BaseSpace], groups: Sequence[DeviceGroup], options: Options
) -> None:
    """Rejects a `--set` or `--memory` name that no requested space or device has: it is a typo."""
    known = {name: values for space in spaces for name, values in space.params.items()}
    declarations.narrow_choices(
        known, {n: [] for n in options.set or {} if n not in {*known, *PLAIN_HOST}}
    )
    if options.memory is not None:
        offered = tuple(dict.fromkeys(name for group in groups for name in group.device.memory))
        declarations.narrow_choices({"memory": offered}, {"memory": options.memory})


def _fitted(options: Options, space: BaseSpace, group: DeviceGroup) -> Options:
    """Keeps only the entries of `set` and `memory` that this space and this device have."""
    names = set(space.params)
    if not is_resident(options.objective):
        names.update(PLAIN_HOST)
    if not space.split:
        names.discard(CHUNKS)
    values = {name: wanted for name, wanted in (options.set or {}).items() if name in names}
    if options.memory is None:
        return replace(options, set=values)
    asked = options.memory.split(",") if isinstance(options.memory, str) else options.memory
    memory = [name for name in asked if name.strip().lower() in group.device.memory]
    if not memory:
        raise RequestError(f"{group.device} has none of the strategies {', '.join(asked)}.")
    return replace(options, set=values, memory=",".join(memory))


def disturb(ours: Sequence[Device], theirs: Sequence[Device]) -> bool:
    """Whether two searches disturb each other. Any compiling disturbs a CPU or an APU."""
    return any(
        a.machine == b.machine and (a.shares_host or b.shares_host or a.slot == b.slot)
        for a in ours
        for b in theirs
    )


class BatchRunner:
    """Runs each group's tasks in a thread. Groups that would disturb each other take turns."""

    def __init__(self, groups: Sequence[DeviceGroup], batch: Batch, options: Options) -> None:
        self._groups, self._batch = groups, batch
        self._options = options
        if options.on_trial:
            self._options = replace(options, on_trial=_serialized(options.on_trial))
        self._outcomes: dict[Task, Result | Failure] = {}
        self._mistakes: list[RequestError] = []
        self._stop = threading.Event()
        self._display = ProgressDisplay(options.progress)

    def run(self) -> Results:
        waiting = [pair for pair in zip(self._groups, self._batch.tasks, strict=True) if pair[1]]
        running: dict[Future[None], list[Device]] = {}
        try:
            with (
                self._display.shown(),
                ThreadPoolExecutor(len(waiting), "cltune-search") as threads,
            ):
                try:
                    while waiting or running:
                        for group, tasks in list(waiting):
                            devices = [group.device, *group.members()]
                            if not any(disturb(devices, others) for others in running.values()):
                                running[threads.submit(self._search_each, group, tasks)] = devices
                                waiting.remove((group, tasks))
                        for future in first_done(running):
                            del running[future]
                            future.result()
                finally:
                    self._stop.set()
        except KeyboardInterrupt:
            raise Interrupted(self._results()) from None
        # If every search was refused, the request itself is wrong.
        if len(self._mistakes) == len(self._outcomes):
            raise self._mistakes[0]
        return self._results()

    def _search_each(self, group: DeviceGroup, tasks: Sequence[Task]) -> None:
        for task in tasks:
            problem = task.problem
            label = about(problem, as_text(task.range.bounds) if task.range else None)
            try:
                own = replace(task, setup=replace(task.setup, keeps_workers=task is not tasks[-1]))
                explorer = _explorer(own, self._options, Clock())
                self._outcomes[task] = result = explorer.run(
                    group, self._display, label, self._stop
                )
                took = "" if result.rule else f": {milliseconds(result.best.ms())}"
                self._display.say(f"Tuned {label}{took}")
            except Interrupted as interruption:
                if isinstance(interruption.result, Result):
                    self._outcomes[task] = interruption.result
            except CltuneError as error:
                if isinstance(error, RequestError):
                    self._mistakes.append(error)
                self._outcomes[task] = Failure(
                    problem.space, problem.device, problem.size, str(error)
                )
                self._display.say(f"Failed: {label}")
            if self._stop.is_set():
                break
        group.backend.release(group.members())

    def _results(self) -> Results:
        ordered = [self._outcomes.get(task) for tasks in self._batch.tasks for task in tasks]
        return Results(
            [each for each in ordered if isinstance(each, Result)],
            [each for each in ordered if isinstance(each, Failure)],
            self._batch.skipped,
            self._groups[0].backend.notes,
        )


def _serialized(callback: Callable[[Trial], object]) -> Callable[[Trial], object]:
    """Makes threads take turns in the callback, which need not be thread-safe."""
    lock = threading.Lock()

    def locked(trial: Trial) -> None:
        with lock:
            callback(trial)

    return locked
