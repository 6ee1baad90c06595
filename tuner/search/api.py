"""`search` and `tune`. Optuna, SciPy and OpenCL load when one of them is called."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.hardware.selection import Selector
from tuner.measure.clock import Clock
from tuner.search.budget import Budget, check_numbers
from tuner.search.result import Result
from tuner.space import catalog
from tuner.space.define import define
from tuner.space.formula import suggestion
from tuner.space.inputs import InputLike, converted, read_inputs
from tuner.space.problem import Problem, checked_objective
from tuner.space.size import SizeLike
from tuner.trial import Trial

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

DEFAULT_TIMEOUT = 30.0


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
    db: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Result:
    """Tunes a space on a device, and stores the winner. docs/python.md describes the arguments."""
    clock = Clock()
    check_numbers(trials=trials, seed=seed, time=time, timeout=timeout)
    resolved = catalog.resolve(space)
    arrays = read_inputs(inputs or {})
    if dtype is None and any(array.dtype.name not in resolved.dtypes for array in arrays.values()):
        # Test data such as an 8-bit photograph is converted.
        dtype = resolved.dtypes[0]
    sized, goal = resolved.size(size, dtype, arrays), checked_objective(objective)

    from tuner.measure.health import choose

    problem = Problem(resolved, sized, choose(device), goal)
    for buffer in (buffer for buffer in problem.buffers if buffer.name in arrays):
        arrays[buffer.name] = converted(buffer, arrays[buffer.name])
    domain = problem.narrowed(set or {}, memory)

    from tuner.search.live import LiveSearch, Settings

    settings = Settings(sampler, seed, timeout, fresh, Path(db) if db else None, progress, on_trial)
    return LiveSearch(problem, domain, Budget(trials, time, clock), clock, settings).run(arrays)


def tune(**arguments: Any) -> Result:
    """Tunes a kernel of your own: `search(define(...), ...)`, with the arguments of both."""
    defining = inspect.signature(define).parameters
    searching = [name for name in inspect.signature(search).parameters if name != "space"]
    for name in arguments:
        if name not in defining and name not in searching:
            raise RequestError(
                f"tune has no argument {name!r}. {suggestion(name, [*defining, *searching])}"
            )
    for name, parameter in defining.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise RequestError(f"tune needs the argument {name}=.")
    space = define(**{name: value for name, value in arguments.items() if name in defining})
    return search(space, **{name: value for name, value in arguments.items() if name in searching})
