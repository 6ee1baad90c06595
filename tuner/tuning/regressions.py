"""`check`: verifies and times the stored winners again, with the source and the driver of today."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.frontends import catalog
from tuner.hardware.device import Device, Selector, is_all, matching, preferred
from tuner.measure.evaluator import retime
from tuner.objective import Objective, in_words, timed
from tuner.opencl.discovery import list_devices
from tuner.runtime.best import best
from tuner.runtime.relevance import StoredResult, has_like_vectors
from tuner.runtime.verification import verify
from tuner.space.argument_types import checked, documented_like
from tuner.space.fingerprint import check_key, verdict_key
from tuner.space.problem import Problem
from tuner.space.reference import reference_of
from tuner.space.size import Size, SizeLike, parse_dims
from tuner.space.size_range import SizeRange, from_text
from tuner.space.space import BaseSpace, checked_dtype
from tuner.store import starter
from tuner.store.location import PathLike, database_path
from tuner.store.own_results import own_winners_first
from tuner.store.reader import open_reader
from tuner.store.records import RECENT_TRIALS, StoredRule, StoredSearch, split_key
from tuner.store.starter import Paths
from tuner.text import counted, milliseconds, wrapped
from tuner.trial import Config, Trial, describe
from tuner.tuning.options import InputLike, Options, Task, read_inputs
from tuner.tuning.search import StoredWinner

# A winner that seems slower is timed again after each of these pauses, each time in a new process.
_PAUSES = (1, 2, 4, 8)
_SECONDS = 1.0
_NO_REFERENCE = (
    "The space has no reference, so there is nothing to check the results against. Give it one, "
    "or search again if today's results are right."
)


@dataclass(frozen=True)
class CheckedWinner:
    device: Device
    size: Size
    objective: Objective
    config: Config
    status: Literal["ok", "slower", "wrong", "unchecked"]
    source_changed: bool
    stored_driver: str
    stored_ms: float | None = None
    time_ms: float | None = None
    message: str = ""

    @property
    def driver_changed(self) -> bool:
        return self.stored_driver != self.device.driver

    def lines(self) -> Iterator[str]:
        times = ""
        if self.time_ms and self.stored_ms:
            times = f": {milliseconds(self.time_ms)}, stored {milliseconds(self.stored_ms)}"
        status = self.status if self.status == "ok" else self.status.upper()
        yield wrapped(f"{self.size}, {in_words(self.objective)}{times}", f"  {status:7} ", " " * 10)
        details = [self.message]
        if self.status != "ok":
            details.append(describe(self.config))
        if self.source_changed or self.driver_changed or self.status != "ok":
            driver = f"changed from {self.stored_driver}" if self.driver_changed else "is the same"
            source = "has changed" if self.source_changed else "is the same"
            details.append(f"The source {source}. The driver {driver}.")
        yield from (wrapped(line, " " * 10, " " * 10) for line in details if line)


@dataclass(frozen=True)
class Checked:
    """What `check` found. It is true if each winner is ok. Printing it gives a summary.

    Attributes:
        space: The name of the space.
        winners: Each has `size`, `config`, `status`, `time_ms` and more, as in the command's JSON.
        ok: Whether each status is `"ok"`.
    """

    space: str
    winners: Sequence[CheckedWinner]

    @property
    def ok(self) -> bool:
        return all(winner.status == "ok" for winner in self.winners)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = []
        for device in dict.fromkeys(winner.device for winner in self.winners):
            lines.append(wrapped(f"{self.space} on {device}, {device.driver}"))
            lines += (line for x in self.winners if x.device == device for line in x.lines())
        statuses = [winner.status for winner in self.winners]
        faults = (
            f"{statuses.count(x)} {x}" for x in ("wrong", "slower", "unchecked") if x in statuses
        )
        verdict = ", ".join(faults) or "none is wrong or slower"
        return "\n".join([*lines, f"Checked {counted(len(statuses), 'winner')}: {verdict}."])


@documented_like(best, best)
@checked(space=catalog.SPACE)
def check(
    space: catalog.SpaceLike,
    *,
    tolerance: float = 0.1,
    device: Selector = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    inputs: Mapping[str, InputLike] | None = None,
    results: Paths = None,
    db: PathLike = None,
) -> Checked:
    """Verifies and times the stored winners of the devices here, with the source as it is now.

    It stores nothing. If you have no winners of your own, it verifies the starter results.

    Args:
        space: A built-in name, the path of a space's file, or a `Space`.
        tolerance: How much slower than stored a winner may be. 0.1 is 10%.
        device: Only this device. The default is each one that has winners.
        size: Only the winners at this size, and no rules.
        dtype: Only the winners of this element type.
        inputs: The arrays or `.npy` files that you tuned with, by the name of the input.

    Example:
        tuner.search("add", size=(64, 64), trials=2)
        print(tuner.check("add", size=(64, 64), tolerance=0.2))
    """
    resolved, path = catalog.resolve(space, anew=True), database_path(db)
    present, options = preferred(list_devices()), Options(inputs=read_inputs(inputs or {}))
    devices = present if device is None or is_all(device) else matching(device, present)
    with open_reader(path, starter.added_paths(results)) as reader:
        sources = reader.sources(resolved)
        if not resolved.is_built_in:
            sources = own_winners_first(resolved, sources)
        stored = _current(resolved, sources, devices, present)
        stored = {x: own for x, own in stored.items() if _is_asked_for(resolved, x, size, dtype)}
        # The database is not held open while kernels run.
        searches = {x: _read(x) for x in stored if isinstance(x, StoredSearch)}
    winners: list[CheckedWinner] = []
    for source, own in stored.items():
        if isinstance(source, StoredRule):
            winners += _check_rule(resolved, source, own)
        elif task := _task(resolved, source, own, options):
            winner, first_right = searches[source]
            winners.append(_check_winner(task, winner, first_right, tolerance))
    if not winners:
        raise RequestError(
            f"No stored winner of {resolved.name} fits {' or '.join(map(str, devices))} and this "
            "request. Search that space first, or give a results file with --results."
        )
    return Checked(resolved.name, winners)


def _current(
    space: BaseSpace,
    sources: Sequence[StoredResult],
    devices: Sequence[Device],
    present: Sequence[Device],
) -> dict[StoredResult, Device]:
    """For each device and size or range, the result that nothing newer has replaced."""

    def device_of(source: StoredResult) -> Device | None:
        alike = [device for device in present if device.id == source.device.id]
        own = next((d for d in alike if d.driver == source.driver), alike[0] if alike else None)
        return own if own in devices else None

    rules = [source for source in sources if isinstance(source, StoredRule)]
    found = [(x, own) for x in sources if (own := device_of(x)) and _has_winners(space, x, rules)]
    if any(source.layer < starter.LAYER for source, _ in found):
        found = [(source, own) for source, own in found if source.layer < starter.LAYER]

    def unlikeness(pair: tuple[StoredResult, Device]) -> tuple[bool, ...]:
        source, own = pair
        is_outdated = source.fingerprint != space.fingerprint
        return not has_like_vectors(source, own), source.driver != own.driver, is_outdated

    chosen: dict[object, tuple[StoredResult, Device]] = {}
    for source, own in sorted(found, key=unlikeness):
        sizes = (source.rule.sizes, source.dtype) if isinstance(source, StoredRule) else source.size
        chosen.setdefault((own, sizes, source.objective), (source, own))
    return dict(chosen.values())


def _has_winners(space: BaseSpace, source: StoredResult, rules: Sequence[StoredRule]) -> bool:
    """The sizes of a range search had no run-off. They count through their rule."""
    if isinstance(source, StoredRule):
        return True
    if source.foreign or not any(source.candidates()):
        return False
    size = replace(source.size, defaults=space.optional_dims)
    in_a_range = (x.model == source.model and x.rule.nearest(size) == size for x in rules)
    return bool(source.run_offs()) or not any(in_a_range)


def _is_asked_for(
    space: BaseSpace, source: StoredResult, size: SizeLike, dtype: DTypeLike | None
) -> bool:
    own = source.dtype if isinstance(source, StoredRule) else source.size.dtype
    if dtype is not None and own != checked_dtype(dtype).name:
        return False
    if size is None or isinstance(source, StoredRule):
        return size is None
    stated = parse_dims(size, list(space.dims), space.optional_dims)
    return stated.items() <= {**space.optional_dims, **source.size.dims}.items()


def _read(search: StoredSearch) -> tuple[StoredWinner, Config]:
    """Also gives the first right config, which was the reference if the space has none."""
    winner = next(search.candidates())
    first = next((trial for trial in search.trials(RECENT_TRIALS) if trial.right), winner)
    return StoredWinner(search, winner), first.config


def _task(space: BaseSpace, search: StoredSearch, device: Device, options: Options) -> Task | None:
    """None if the space no longer takes that size, or the given inputs have another."""
    try:
        size = space.size(search.size.dims, search.size.dtype)
    except RequestError:
        return None
    if options.inputs and replace(options, dtype=size.dtype).size(space, None) != size:
        return None
    return replace(options, objective=timed(search.objective)).task(space, size, device)


def _check_winner(
    task: Task, stored: StoredWinner, first: Config, tolerance: float
) -> CheckedWinner:
    problem, (search, old) = task.problem, stored
    winner = CheckedWinner(
        device=problem.device,
        size=problem.size,
        objective=search.objective,
        config=old.config,
        status="wrong",
        source_changed=stored.source_changed(problem),
        stored_driver=search.driver,
        stored_ms=old.ms(),
    )
    if (config := problem.adapted(old.config)) is None:
        return replace(winner, message="The space no longer allows this config. Search again.")
    reference = None if task.setup.reference else problem.adapted(first) or problem.baseline
    # The starter results were timed on another machine.
    is_judged = search.layer < starter.LAYER
    limit = (old.interval_ms or [old.ms()])[-1] * (1 + tolerance) if is_judged else math.inf
    for pause in (0, *_PAUSES):
        time.sleep(pause)
        trials = retime(problem, task.setup, [config], reference, _SECONDS)
        trial = trials[0] if trials else Trial(config, "crash", "It crashed in some runs.")
        if not trial.right:
            cause = problem.space.source.with_source_line(trial.message)
            return replace(winner, message=f"{trial.status}: {cause}".removeprefix("wrong: "))
        winner = replace(winner, time_ms=min(trial.ms(), winner.time_ms or math.inf))
        # Noise only adds time. So one quick run shows that the winner has not become slower.
        if min(sample.time_ms for sample in trial.samples) <= limit:
            if reference and (cause := _why_unchecked(problem, stored, reference == config)):
                return replace(winner, status="unchecked", message=f"{cause} {_NO_REFERENCE}")
            note = "Its stored time is from another machine, and does not count."
            return replace(winner, status="ok", message="" if is_judged else note)
    message = f"Even its fastest run took over {milliseconds(limit)}."
    return replace(winner, status="slower", message=message)


def _why_unchecked(problem: Problem, stored: StoredWinner, is_its_own_reference: bool) -> str:
    """Without a reference, configs are compared with each other. A change can break all alike."""
    config, verdict = problem.adapted(stored.trial.config), split_key(stored.trial.plan_key)[1]
    assert config
    if stored.source_changed(problem):
        return "The source has changed."
    if verdict and verdict != verdict_key(problem, config, check_key(problem.space)):
        return "An argument or the test has changed."
    if is_its_own_reference and stored.search.driver != problem.device.driver:
        return "The driver has changed."
    return ""


def _check_rule(space: BaseSpace, stored: StoredRule, device: Device) -> Iterator[CheckedWinner]:
    """Verifies each config at a size that the rule gives to it. A rule has no times."""
    if stored.dtype not in space.dtypes or not stored.rule.nearest(space.size(None, stored.dtype)):
        return
    sizes = SizeRange(from_text(stored.rule.sizes), stored.dtype, {}).sample(space, device)
    served = {describe(x): (x, size) for size in sizes[::-1] for x in stored.rule.choices(size)[:1]}
    changed = stored.fingerprint != space.fingerprint
    for config, size in served.values():
        winner = CheckedWinner(device, size, stored.objective, config, "ok", changed, stored.driver)
        problem = Problem(space, size, device, stored.objective)
        # A lookup takes the next config where this one does not fit.
        if own := problem.adapted(config):
            error = verify(problem, own).error
            if error:
                yield replace(winner, status="wrong", message=error)
            elif changed and reference_of(problem) is None:
                message = f"The source has changed. {_NO_REFERENCE}"
                yield replace(winner, status="unchecked", message=message)
            else:
                yield replace(winner, message="From a rule, so not timed.")
