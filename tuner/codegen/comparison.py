"""What `templates/host/compare.h` needs to compare a config with the plain one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tuner.codegen import variables
from tuner.codegen.included import IncludedSizes
from tuner.errors import RequestError
from tuner.hardware.device import KINDS
from tuner.measure import case_sizes
from tuner.space.catalog import is_built_in
from tuner.space.fields import comparable, has_floats, is_uniform, may_hold_indices
from tuner.space.plan import BufferPlan
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import Space
from tuner.trial import Config

# A long dimension is cut to this length plus its remainder by 64, which keeps its alignment.
SHORT, REMAINDER = 128, 64
# In a longer sum, the plain config's own rounding could look like an error.
LONGEST = 2**22
# Among the `shortest` lengths: the header cannot cut that dimension, or finds a length itself.
WHOLE, FREE = 0, -1
# A miscomputed value is far off. This is for the rounding of two right configs.
_RTOL, _HALF_RTOL = 2.0**-11, 2.0**-8


class NumberType(NamedTuple):
    """As `cltune_number_type`. `kind` is NumPy's."""

    kind: str
    nbytes: int
    rtol: float
    atol: float


def number_types(space: Space, size: Size) -> dict[str, NumberType] | None:
    """None if a header cannot make valid test data, or cannot tell by numbers what is right."""
    buffers = [space.buffer_plan(b, size.context) for b in space.buffers if b.role != "scratch"]
    takes_any = space.valid_values == "any" or is_built_in(space)
    has_indices = any(b.is_input and may_hold_indices(b) for b in buffers) and not takes_any
    if has_indices or space.valid_values == "unknown" or space.verify or space.mismatches:
        return None
    if not all(is_uniform(buffer.dtype) for buffer in buffers):
        return None
    return {buffer.name: _number_type(space, buffer, buffers) for buffer in buffers}


def _number_type(space: Space, buffer: BufferPlan, buffers: Sequence[BufferPlan]) -> NumberType:
    number = comparable(buffer.dtype)
    # Each of the two configs may use the whole of a stated tolerance.
    rtol, atol = 2 * _stated(space.rtol, buffer), 2 * _stated(space.atol, buffer)
    if number.kind == "f":
        rtol = max(rtol, _HALF_RTOL if number.itemsize == 2 else _RTOL)
    elif callable(space.atol) and any(map(has_floats, buffers)):
        # An integer that is rounded from a float can go either way.
        atol = 1
    return NumberType("b" if buffer.dtype.kind == "b" else number.kind, number.itemsize, rtol, atol)


def _stated(tolerance: Any, buffer: BufferPlan) -> float:
    amount = tolerance.get(buffer.name) if isinstance(tolerance, Mapping) else tolerance
    return float(amount) if isinstance(amount, int | float) else 0.0


def short_lengths(space: Space, sizes: IncludedSizes) -> dict[str, int]:
    """For each long dimension that has one value, a shorter one. The plain config can be slow."""
    fixed = {name: own[0] for name in space.dims if (own := sizes.values[name]) and not own[1:]}
    lengths = {name: SHORT + length % REMAINDER for name, length in fixed.items()}
    return {name: n for name, n in lengths.items() if space.any_size and n < fixed[name]}


def shortest_of_tables(space: Space, sizes: IncludedSizes, configs: Sequence[Config]) -> list[int]:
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
