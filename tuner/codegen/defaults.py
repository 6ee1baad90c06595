"""A space's `default_config` for a header: as symbols, and the configs that it can give."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tuner.codegen import variables
from tuner.codegen.included import Extent, IncludedSizes
from tuner.codegen.traced_space import TracedSpace
from tuner.hardware.device import KINDS, Kind
from tuner.space import symbols, tracing
from tuner.space.declarations import narrow_choices
from tuner.space.space import Space
from tuner.trial import Config

_SAMPLES, _ROUNDS = 20_000, 24


def traced_default(
    traced: TracedSpace,
    sizes: IncludedSizes,
    stored_sizes: Sequence[Sequence[int]],
    stored_dtypes: Sequence[str],
) -> Any:
    """A tree whose leaves list the parameters' codes. A lookup asks it about stored sizes too."""
    space = traced.space
    assert space.default_config
    dtypes = [x for x in dict.fromkeys([sizes.example.dtype, *stored_dtypes]) if x in space.dtypes]
    values: dict[str, Any] = {"dtype": variables.dtype_variable(space, dtypes)}
    for position, (name, own) in enumerate(sizes.values.items()):
        listed = sorted({*own, *(size[position] for size in stored_sizes)}) if own else []
        is_fixed = len(listed) == 1
        values[name] = listed[0] if is_fixed else variables.dimension(space, name, position, listed)

    def codes(stated: Mapping[str, Any]) -> list[Any]:
        real = {name: [x] for name, x in stated.items() if not isinstance(x, symbols.Symbol)}
        own = narrow_choices(space.params, real)
        chosen = {**stated, **{name: own[name][0] for name in real}}
        return [
            variables.code_of(values, chosen[name]) if name in chosen else variables.UNSTATED
            for name, values in space.params.items()
        ]

    return traced.tree(space.default_config, codes, **values)


def configs(
    space: Space, tree: Any, sizes: IncludedSizes, sampler: variables.Sampler, kinds: Sequence[Kind]
) -> Iterator[tuple[Config, Kind, Extent]]:
    """The results of the tree cannot be listed, so it is evaluated for many devices and sizes."""
    listed = [name for name, own in sizes.values.items() if own]
    codes, found = tracing.merged(tree), set()
    for seed in range(_ROUNDS if codes is not tracing.FAILED else 0):
        samples = sampler.draw(_SAMPLES, kinds, seed)
        columns = [samples[x] for x in ("device_kind", *map(variables.c_name, listed))]
        rows = np.stack(np.broadcast_arrays(*columns, *map(symbols.evaluator(samples), codes)), 1)
        # Sorting by a hash is far quicker than sorting by rows.
        keys = rows @ np.random.default_rng(0).integers(2**62, size=rows.shape[1])
        found |= {*map(tuple, rows[np.unique(keys, return_index=True)[1]].tolist())}
    for kind, *row in sorted(found):
        extent = {name: frozenset([value]) for name, value in zip(listed, row, strict=False)}
        # It may give a value that its parameter does not have.
        with suppress(ValueError, IndexError):
            yield variables.decoded(space, row[len(listed) :]), KINDS[kind], extent
