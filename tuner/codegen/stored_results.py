"""Fills a header's tables from stored results, with the configs that some device and size gets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tuner.codegen import comparison, variables
from tuner.codegen.included import Extent, IncludedSizes
from tuner.codegen.tables import DeviceRow, Entry, Host, ResultRow, Tables
from tuner.codegen.traced_space import TracedSpace
from tuner.errors import RequestError
from tuner.expr import symbols, tracing
from tuner.hardware.device import KINDS, Kind
from tuner.objective import Objective, is_other, is_resident
from tuner.runtime import lookup, relevance
from tuner.runtime.relevance import RELATIONS, StoredResult, kinds_served
from tuner.space.declarations import narrow_choices
from tuner.space.problem import Problem
from tuner.space.rule import Tree
from tuner.space.size_range import from_text
from tuner.store import starter
from tuner.store.reader import Reader
from tuner.store.records import StoredRule, StoredSearch
from tuner.trial import Config, host_part

# The objectives that `run` and `enqueue` prefer.
_PREFERRED = ("call", "kernel")
# The devices and sizes on which a search's configs are tried. Some have the search's own size.
_SAMPLES, _SAMPLES_AT_OWN_SIZE = 4000, 500
# The same for the space's default config, in several rounds.
_DEFAULT_SAMPLES, _DEFAULT_ROUNDS = 20_000, 24
# Where the baseline does not fit such a length or work-group, another takes its place.
_LENGTHS = (96, 80, 104, 100, 102, 101, 4, 3, 2, 1)
_GROUP_LIMITS = (1024, 128, 64, 32)


class TableFiller:
    """`is_right` can reject a config."""

    def __init__(
        self,
        reader: Reader,
        traced: TracedSpace,
        sizes: IncludedSizes,
        drawer: variables.SampleDrawer,
        objective: Objective | None,
        is_right: Callable[[Config], bool],
    ) -> None:
        self._reader, self._traced, self._space = reader, traced, traced.space
        self._sizes, self._drawer = sizes, drawer
        self._objective, self._is_right = objective, is_right
        self._tables = Tables(self._space.params, sizes)

    def filled(self, stored: Sequence[StoredResult], kinds: Sequence[Kind]) -> Tables:
        """Devices of these `kinds` get the space's default where nothing is stored."""
        tables, space = self._tables, self._space
        tables.add_config(space.defaults)
        tables.add_size(space.dims)
        baselines = self._baselines()
        baselines[0] = comparison.plain_config(space, stored) or baselines[0]
        tables.baselines = tables.add_leaf(self._entries(baselines, KINDS, {}))

        results = [result for result in stored if self._can_serve(result)]
        for result in results:
            tables.results.append((_title(result), self._row(result, results)))
        # A device that has searches of only other spaces still has its memory strategies.
        for search in self._reader.own():
            if search.device.kind in kinds and search.device.kind != "dgpu":
                self._device(search)

        if space.default_config:
            searches = (x for x in results if isinstance(x, StoredSearch) and self._is_general(x))
            tables.default = self._traced_default([search.size.dtype for search in searches])
            for config, kind, extent in self._default_configs(kinds):
                self._entries([config], [kind], extent)
        return tables

    def _can_serve(self, result: StoredResult) -> bool:
        example = self._sizes.example
        if result.device.kind not in KINDS:
            return False
        if isinstance(result, StoredRule):
            return result.rule.nearest(example) is not None and self._is_general(result)
        return not result.foreign and example.is_comparable(result.size.dims)

    def _is_general(self, result: StoredResult) -> bool:
        return relevance.serves_other_sizes(result, self._space, self._sizes.example.dtype)

    def _row(self, result: StoredResult, results: Sequence[StoredResult]) -> ResultRow:
        tables, space, own_dtype = self._tables, self._space, self._sizes.example.dtype
        if isinstance(result, StoredRule):
            bounds = from_text(result.rule.sizes)
            low = tables.add_size({name: least for name, (least, _) in bounds.items()})
            high = tables.add_size({name: most for name, (_, most) in bounds.items()})
            nodes = [self._node(result, result.rule.tree)] * len(RELATIONS)
            dtype, nbytes, winner = result.dtype, 0, {}
        else:
            low = high = tables.add_size(result.size.dims)
            nodes = self._leaves(result, [x for x in results if isinstance(x, StoredSearch)])
            dtype, nbytes = result.size.dtype, lookup.moved_bytes(space, result)
            winner = lookup.winning_memory([result])

        # C gets each of these tuples as its rank among those of all results.
        tiers, tie_breaks = [], []
        for preferred in _PREFERRED:
            all_tiers = sorted(relevance.tier(x, own_dtype, preferred) for x in results)
            tiers.append(all_tiers.index(relevance.tier(result, own_dtype, preferred)))
            in_order = sorted(results, key=partial(relevance.tie_break, preferred=preferred))
            tie_breaks.append(in_order.index(result))
        return ResultRow(
            device=self._device(result),
            dtype=space.dtypes.index(dtype) if dtype in space.dtypes else -1,
            is_rule=isinstance(result, StoredRule),
            is_outdated=result.fingerprint != space.fingerprint,
            is_other_objective=is_other(result.objective, self._objective),
            serves_other_sizes=self._is_general(result),
            has_memory=isinstance(result, StoredSearch) or not is_resident(result.objective),
            low=low,
            high=high,
            tier=tuple(tiers),
            tie_break=tuple(tie_breaks),
            nodes=tuple(nodes),
            nbytes=float(nbytes),
            winner=Host.of(winner),
        )

    def _device(self, result: StoredResult) -> int:
        objective = self._objective or "call"
        latest = lookup.latest_memory(self._reader, result.device, result.driver, objective)
        row = DeviceRow.of(result.device, result.driver, result.starter, Host.of(latest))
        return self._tables.add_device(row)

    def _known(self, stored: Mapping[str, Any]) -> Config | None:
        """Maps a stored config to the space's own values, so stored text never reaches a header."""
        stated = {**self._space.defaults, **stored}
        try:
            return {name: xs[xs.index(stated[name])] for name, xs in self._space.params.items()}
        except ValueError:
            return None

    def _entries(
        self, configs: Iterable[Config], kinds: Sequence[Kind], extent: Extent, device: int = 0
    ) -> list[Entry]:
        """Leaves out a config that the space does not have, or that is wrong."""
        entries = []
        for stored in configs:
            config = self._known(stored)
            if config is not None and self._is_right(config):
                entries.append(self._tables.entry({**config, **host_part(stored)}, device))
                self._tables.configs[entries[-1].config].widen(kinds, extent)
        return entries

    def _baselines(self) -> list[Config]:
        """What `Problem.baseline` gives at less round sizes, and for smaller work-groups."""
        space, example, values = self._space, self._sizes.example, self._sizes.values
        free = [name for name in space.dims if values[name] is None]
        sizes = [example, *(example.changed(dict.fromkeys(free, n)) for n in _LENGTHS)]
        sizes += [example.changed({name: n}) for name, own in values.items() for n in own or ()]
        found = [space.defaults]
        for limit, size in product(_GROUP_LIMITS, dict.fromkeys(sizes)):
            with suppress(RequestError):
                problem = Problem(space, size, variables.plain_device("dgpu", limit), "kernel")
                if not (space.broken_limit(size) or any(map(problem.allows, found))):
                    found.append(problem.baseline)
        return found

    def _node(self, stored: StoredRule, tree: Tree) -> int:
        if "configs" not in tree:
            then, otherwise = self._node(stored, tree["then"]), self._node(stored, tree["else"])
            return self._tables.add_branch(tree["product"], tree["at_most"], then, otherwise)
        configs = [stored.rule.configs[index] for index in tree["configs"]]
        entries = self._entries(configs, kinds_served(stored.device.kind), {}, self._device(stored))
        return self._tables.add_leaf(entries, tree.get("default", False))

    def _leaves(self, search: StoredSearch, searches: Sequence[StoredSearch]) -> list[int]:
        """A leaf for each relation, because each ranks the search's configs with other peers."""
        by_peers: dict[tuple[StoredSearch, ...], int] = {}
        leaves = []
        for relation in RELATIONS:
            peers = tuple(lookup.peers_of(search, searches, self._space, relation))
            if peers not in by_peers:
                by_peers[peers] = self._tables.add_leaf(self._first_to_fit(search, peers))
            leaves.append(by_peers[peers])
        return leaves

    def _first_to_fit(self, search: StoredSearch, peers: Sequence[StoredSearch]) -> Iterator[Entry]:
        """Of the configs that a lookup tries, those that it would take on some device and size."""
        is_included = self._sizes.has(search.size)
        if self._is_general(search):
            at_own_size = (np.arange(_SAMPLES) < _SAMPLES_AT_OWN_SIZE) & is_included
        elif is_included:
            at_own_size = np.full(_SAMPLES, True)
        else:
            return
        kinds = kinds_served(search.device.kind)
        samples = self._drawer.draw(_SAMPLES, kinds)
        own_size = variables.lengths_of({**self._space.optional_dims, **search.size.dims})
        for name, length in own_size.items():
            samples[name] = np.where(at_own_size, length, samples[name])

        ranked = [
            (origin, {**config, **host_part(trial.config)})
            for origin, trial in lookup.ranked_trials(search, peers)
            if (config := self._known(trial.config)) is not None
        ]
        if not ranked:
            return
        codes = variables.codes_of(self._space, [config for _, config in ranked])
        fits = symbols.evaluator(samples | codes)(self._traced.fits)
        # The user's own result also gives a runner-up, in case a build fails.
        configs_missing = np.full(_SAMPLES, 1 if search.layer == starter.LAYER else 2)
        taken: list[Config] = []
        rows = np.broadcast_to(fits, (len(ranked), _SAMPLES))
        for (origin, config), fit in zip(ranked, rows, strict=True):
            served = fit & (configs_missing > 0)
            if config in taken or not served.any():
                continue
            extent = self._extent(samples, served, only_own_size=at_own_size[served].all())
            for entry in self._entries([config], kinds, extent, self._device(origin)):
                configs_missing -= fit
                taken.append(config)
                yield entry

    def _extent(self, samples: variables.Samples, served: Any, only_own_size: bool) -> Extent:
        """Samples cannot cover a dimension that takes any value, so a config is kept for all."""
        return {
            name: frozenset(samples[variables.c_name(name)][served].tolist())
            for name, listed in self._sizes.values.items()
            if listed or only_own_size
        }

    def _traced_default(self, stored_dtypes: Sequence[str]) -> Any:
        """A tree whose leaves list the parameters' codes. It must take stored sizes too."""
        space, sizes = self._space, self._sizes
        assert space.default_config
        used = dict.fromkeys([sizes.example.dtype, *stored_dtypes])
        values = {"dtype": variables.dtype_variable(space, [x for x in used if x in space.dtypes])}
        for position, (name, own) in enumerate(sizes.values.items()):
            listed = []
            if own:
                listed = sorted({*own, *(row[position] for row in self._tables.size_rows)})
            if len(listed) == 1:
                values[name] = listed[0]
            else:
                values[name] = variables.dimension(space, name, position, listed)

        def codes(stated: Mapping[str, Any]) -> list[Any]:
            real = {name: [x] for name, x in stated.items() if not isinstance(x, symbols.Symbol)}
            own = narrow_choices(space.params, real)
            chosen = {**stated, **{name: own[name][0] for name in real}}
            return [
                variables.code_of(values, chosen[name]) if name in chosen else variables.UNSTATED
                for name, values in space.params.items()
            ]

        return self._traced.tree(space.default_config, codes, **values)

    def _default_configs(self, kinds: Sequence[Kind]) -> Iterator[tuple[Config, Kind, Extent]]:
        """The tree's results cannot be listed, so it is evaluated on many devices and sizes."""
        codes = tracing.merged(self._tables.default)
        if codes is tracing.FAILED:
            return
        listed = [name for name, own in self._sizes.values.items() if own]
        found = set()
        for seed in range(_DEFAULT_ROUNDS):
            samples = self._drawer.draw(_DEFAULT_SAMPLES, kinds, seed)
            columns = [samples[name] for name in ("device_kind", *map(variables.c_name, listed))]
            columns += map(symbols.evaluator(samples), codes)
            rows = np.stack(np.broadcast_arrays(*columns), 1)
            # Sorting by a hash is far quicker than sorting by rows.
            keys = rows @ np.random.default_rng(0).integers(2**62, size=rows.shape[1])
            found |= {*map(tuple, rows[np.unique(keys, return_index=True)[1]].tolist())}
        for kind, *row in sorted(found):
            extent = {name: frozenset([value]) for name, value in zip(listed, row, strict=False)}
            # The default may give a value that its parameter does not have.
            with suppress(ValueError, IndexError):
                yield variables.decoded(self._space, row[len(listed) :]), KINDS[kind], extent


def _title(result: StoredResult) -> str:
    if isinstance(result, StoredRule):
        return f"{result.device.name}: {result.rule.sizes} {result.dtype}"
    return f"{result.device.name}: {result.size}"
