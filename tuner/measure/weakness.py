"""Finds test data on which a wrong kernel would pass."""

from collections.abc import Iterator

import numpy as np

from tuner.measure.dataset import Dataset
from tuner.space.bounds import Bounds, as_numbers, is_uniform
from tuner.space.plan import Array

_GLANCE = 4096


def weakness(dataset: Dataset, by_kernel: bool, has_scratch: bool) -> str:
    """A note for the user, or nothing. `by_kernel` says that a config served as the reference."""
    causes = [*_of_inputs(dataset, has_scratch)] or [*_of_outputs(dataset, by_kernel)]
    return f"The check is weak: {'; '.join(causes)}." if causes else ""


def _of_inputs(dataset: Dataset, has_scratch: bool) -> Iterator[str]:
    arrays = {name: shared.open() for name, shared in dataset.inputs.items()}
    arrays = {n: as_numbers(x) for n, x in arrays.items() if x.size > 1 and is_uniform(x.dtype)}
    constant = [name for name, x in arrays.items() if _one_value_fits(x, x)]
    read = [buffer.name for buffer in dataset.buffers if buffer.role == "in"]
    # Zeros are the natural start of an array that a kernel adds to.
    for name in constant:
        if len(constant) == len(arrays) or (name in read and not arrays[name][0]):
            value = "the same" if arrays[name][0] else "0"
            yield f"every value of {name} is {value}, so give it varied data"
    if has_scratch and dataset.inputs and not dataset.free:
        yield (
            "cltune cannot vary your integer inputs, so a result that an earlier call left in a "
            "scratch buffer would pass"
        )


def _of_outputs(dataset: Dataset, by_kernel: bool) -> Iterator[str]:
    for name, bounds in dataset.open_bounds().items():
        if by_kernel and (count := np.count_nonzero(np.isnan(bounds.low))):
            yield f"{count:,} values of {name} are NaN in the first config, so give a reference"
        elif name in dataset.inputs and bounds.holds(dataset.inputs[name].open()):
            yield f"a kernel that leaves {name} as it is would pass, so give other data"
        elif _is_trivial(bounds):
            yield (
                f"a kernel that fills {name} with one constant would pass, so give other data or a "
                "tighter tolerance"
            )


def _is_trivial(bounds: Bounds) -> bool:
    if bounds.low.size == 1:
        return not (bounds.low[0] > 0 or bounds.high[0] < 0)
    return _one_value_fits(bounds.low, bounds.high)


def _one_value_fits(low: Array, high: Array) -> bool:
    """Leaves NaNs out. A glance at a few values settles it for ordinary data."""
    steps = (low.size // _GLANCE + 1, 1)
    return all(not np.fmax.reduce(low[::step]) > np.fmin.reduce(high[::step]) for step in steps)
