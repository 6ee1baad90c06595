"""What `templates/host/compare.h` needs to compare a config with the plain one."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from tuner.codegen import variables
from tuner.codegen.included import IncludedSizes
from tuner.errors import RequestError
from tuner.hardware.device import KINDS
from tuner.measure import case_sizes
from tuner.measure.data import DataGenerator, orders
from tuner.measure.setup import Setup
from tuner.runtime.relevance import StoredResult
from tuner.space.dtypes import as_numbers, comparable, has_floats, is_uniform, may_hold_indices
from tuner.space.plan import BufferPlan
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.store.records import StoredSearch
from tuner.system.shared_memory import SharedMemory
from tuner.trial import Config, kernel_part

# A long dimension is cut to this length plus its remainder by 64, which keeps its alignment.
SHORT, REMAINDER = 128, 64
# In a longer sum, the plain config's own rounding could look like an error.
LONGEST = 2**22
# Among the `shortest` lengths: the header cannot cut that dimension, or finds a length itself.
WHOLE, FREE = 0, -1
# A header's random integers go up to this.
_LARGEST_BYTE = 127
# A miscomputed value is far off. This is for the rounding of two right configs.
_RTOL, _HALF_RTOL = 2.0**-11, 2.0**-8


class NumberType(NamedTuple):
    """As `cltune_number_type`. `kind` is NumPy's."""

    kind: str
    nbytes: int
    rtol: float
    atol: float
    # 1 for an input whose test data rises, -1 if it falls, and else 0.
    order: int


def number_types(space: BaseSpace, size: Size) -> dict[str, NumberType] | None:
    """None if a header cannot make valid test data, or cannot tell by numbers what is right."""
    buffers = [space.buffer_plan(b, size.context) for b in space.host_buffers]
    if space.valid_values == "unknown" or space.verify or space.mismatches:
        return None
    if not all(is_uniform(buffer.dtype) for buffer in buffers):
        return None
    directions: dict[str, int] | None = {}
    if not (space.valid_values == "any" or space.is_built_in):
        if any(buffer.is_input and may_hold_indices(buffer) for buffer in buffers):
            return None
        directions = _directions_of_own_data(space, size)
    if directions is None:
        return None
    return {b.name: _number_type(space, b, buffers, directions.get(b.name, 0)) for b in buffers}


def _directions_of_own_data(space: BaseSpace, size: Size) -> dict[str, int] | None:
    """The order of each input that the user has data for. None if bytes may be small labels."""
    setup = Setup.of(Problem(space, size, variables.plain_device("cpu"), "kernel"), seed=0)
    own = [b for b in setup.buffers if b.is_input and b not in setup.random_inputs]
    directions = {}
    with closing(SharedMemory()) as memory:
        inputs = DataGenerator(setup, memory).dataset().open_inputs() if own else {}
        for buffer in own:
            numbers = as_numbers(inputs[buffer.name]).reshape(*buffer.shape, -1)
            if buffer.dtype.kind in "iu" and numbers.max() < _LARGEST_BYTE:
                return None
            directions[buffer.name] = next(iter(orders(numbers).values()), 0)
    return directions


def plain_config(space: BaseSpace, sources: Sequence[StoredResult]) -> Config | None:
    """The first right config of a search in which the baseline was wrong. None if there is none."""
    for search in sources:
        if isinstance(search, StoredSearch) and search.fingerprint == space.fingerprint:
            trials = [] if search.starter or search.foreign else search.trials()
            wrong = (kernel_part(trial.config) for trial in trials if trial.status == "wrong")
            if space.defaults in wrong:
                return next((kernel_part(trial.config) for trial in trials if trial.right), None)
    return None


def _number_type(
    space: BaseSpace, buffer: BufferPlan, buffers: Sequence[BufferPlan], order: int
) -> NumberType:
    number = comparable(buffer.dtype)
    # Each of the two configs may use the whole of a stated tolerance.
    rtol, atol = 2 * _stated(space.rtol, buffer), 2 * _stated(space.atol, buffer)
    if number.kind == "f":
        rtol = max(rtol, _HALF_RTOL if number.itemsize == 2 else _RTOL)
    elif callable(space.atol) and any(map(has_floats, buffers)):
        # An integer that is rounded from a float can go either way.
        atol = 1
    kind = "b" if buffer.dtype.kind == "b" else number.kind
    return NumberType(kind, number.itemsize, rtol, atol, order)


def _stated(tolerance: Any, buffer: BufferPlan) -> float:
    amount = tolerance.get(buffer.name) if isinstance(tolerance, Mapping) else tolerance
    return float(amount) if isinstance(amount, int | float) else 0.0


def short_lengths(space: BaseSpace, sizes: IncludedSizes) -> dict[str, int]:
    """For each long dimension that has one value, a shorter one. The plain config can be slow."""
    fixed = {name: own[0] for name in space.dims if (own := sizes.values[name]) and len(own) == 1}
    lengths = {name: SHORT + length % REMAINDER for name, length in fixed.items()}
    return {name: n for name, n in lengths.items() if space.any_size and n < fixed[name]}


def shortest_of_tables(
    space: BaseSpace, sizes: IncludedSizes, configs: Sequence[Config]
) -> list[int]:
    """A dimension with one value is cut only if that changes no config's source."""
    devices = [*map(variables.plain_device, KINDS)]

    def sources(size: Size) -> list[str]:
        texts = []
        for config in configs:
            for device in devices:
                try:
                    texts.append(space.render(config, {**size.context, "device": device}))
                except RequestError:
                    texts.append("")
        return texts

    shortest = {name: FREE if own is None else WHOLE for name, own in sizes.values.items()}
    lengths = short_lengths(space, sizes)
    usual = sources(sizes.example) if lengths else []
    for name, length in lengths.items():
        if sources(sizes.example.changed({name: length})) == usual:
            shortest[name] = length
    return [*shortest.values()]


def shortest_of_one_size(problem: Problem, configs: Sequence[Config]) -> dict[str, int]:
    """The dimensions that can be cut, such that both configs run with all or all but one cut."""

    def can_run(dims: Mapping[str, int]) -> bool:
        return all(case_sizes.resized(problem, config, dims) for config in configs)

    cut: dict[str, int] = {}
    for name, length in short_lengths(problem.space, IncludedSizes.only(problem.size)).items():
        more = {**cut, name: length}
        if can_run(more) and all(can_run({**more, x: problem.size.dims[x]}) for x in more):
            cut = more
    return cut
