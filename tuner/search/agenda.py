"""Every search that several spaces, sizes and devices come to, checked before any starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tuner.errors import RequestError
from tuner.fleet.fleet import Team
from tuner.hardware.device import is_all
from tuner.search.request import Options, Task
from tuner.space import catalog, declarations
from tuner.space.size import SizeLike
from tuner.space.space import Space
from tuner.store.database import database_path
from tuner.store.reader import open_reader
from tuner.trial import CHUNKS, PLAIN_HOST


@dataclass
class Agenda:
    # For each team, in the order to run.
    tasks: list[list[Task]]
    skipped: list[str] = field(default_factory=list)


def resolve(given: Sequence[catalog.SpaceLike]) -> dict[Space, bool]:
    """Each space once, with whether the user named it."""
    spaces: dict[Space, bool] = {}
    for each in given:
        for space in catalog.spaces() if is_all(each) else [catalog.resolve(each, anew=True)]:
            spaces[space] = spaces.get(space, False) or not is_all(each)
    return spaces


def agenda(
    spaces: Mapping[Space, bool], sizes: Sequence[SizeLike], teams: Sequence[Team], options: Options
) -> Agenda:
    """A combination that cannot be is skipped. A space or a size that fits nothing is an error."""
    _check_names(list(spaces), teams, options)
    result = Agenda([[] for _ in teams])
    refusals: dict[object, RequestError] = {}
    served: set[object] = set()
    for space in spaces:
        for position, given in enumerate(sizes):
            for size, own in _sizes(space, given, options):
                for team, tasks in zip(teams, result.tasks, strict=True):
                    try:
                        fitted = _fitted(own, space, team)
                        task = fitted.task(space, fitted.size(space, size), team.device)
                    except RequestError as error:
                        refusals = {space: error, position: error, **refusals}
                        result.skipped.append(f"{space.name}: {error}")
                        continue
                    served |= {space, position}
                    if all(
                        (t.problem.space, t.problem.size) != (space, task.problem.size)
                        for t in tasks
                    ):
                        tasks.append(task)
    for asked in [*range(len(sizes)), *(space for space, named in spaces.items() if named)]:
        if asked not in served:
            raise refusals[asked]
    result.skipped = list(dict.fromkeys(result.skipped))
    return result


def _sizes(space: Space, given: SizeLike, options: Options) -> list[tuple[SizeLike, Options]]:
    """`all` is the default, and each size and type at which the database has the space."""
    if not is_all(given):
        return [(given, options)]
    with open_reader(database_path(options.db)) as reader:
        stored = [search.size for search in reader.own(space=space.name) if not search.foreign]
    typed = [(s.dims, replace(options, dtype=options.dtype or s.dtype)) for s in reversed(stored)]
    return [(None, options), *typed]


def _check_names(spaces: Sequence[Space], teams: Sequence[Team], options: Options) -> None:
    """A name that nothing has is a slip, and must not pass for one that only others have."""
    known = {name: values for space in spaces for name, values in space.params.items()}
    declarations.narrow_choices(
        known, {n: [] for n in options.set or {} if n not in {*known, *PLAIN_HOST}}
    )
    if options.memory is not None:
        offered = tuple(dict.fromkeys(name for team in teams for name in team.device.memory))
        declarations.narrow_choices({"memory": offered}, {"memory": options.memory})


def _fitted(options: Options, space: Space, team: Team) -> Options:
    """With only those of `set` and `memory` that this space and this device have."""
    names = {*space.params, *(PLAIN_HOST if options.objective != "kernel" else ())}
    names -= set() if space.split else {CHUNKS}
    values = {name: wanted for name, wanted in (options.set or {}).items() if name in names}
    if options.memory is None:
        return replace(options, set=values)
    asked = options.memory.split(",") if isinstance(options.memory, str) else options.memory
    memory = [name for name in asked if name.strip().lower() in team.device.memory]
    if not memory:
        raise RequestError(f"{team.device} has none of the strategies {', '.join(asked)}.")
    return replace(options, set=values, memory=",".join(memory))
