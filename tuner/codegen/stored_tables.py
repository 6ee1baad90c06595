"""Stored results as the tables from which a header picks. `templates/host/lookup.h` reads them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from tuner.codegen import comparison, defaults, variables
from tuner.codegen.included import Extent, IncludedSizes
from tuner.codegen.traced_space import TracedSpace
from tuner.errors import RequestError
from tuner.hardware import identity
from tuner.hardware.device import KINDS, Kind
from tuner.objective import Objective, is_resident
from tuner.runtime import lookup
from tuner.runtime.relevance import Source, first_winner, host_bytes, kinds_served, latest_winner
from tuner.space import symbols
from tuner.space.problem import Problem
from tuner.space.rule import Tree
from tuner.space.size_range import from_text
from tuner.store import starter
from tuner.store.reader import Reader
from tuner.store.records import StoredDevice, StoredRule, StoredSearch
from tuner.trial import CHUNKS, MEMORY_IN, MEMORY_OUT, STRATEGY_NAMES, Config

# The devices and sizes on which a search's configs are tried.
_SAMPLES = 4000
# Where the baseline does not fit such a length or work-group, another takes its place.
_LENGTHS = (96, 80, 104, 100, 102, 101, 4, 3, 2, 1)
_GROUP_LIMITS = (1024, 128, 64, 32)


class Host(NamedTuple):
    """The numbers of two strategies, and of chunks. Each is -1 if the config does not state it."""

    memory_in: int
    memory_out: int
    chunks: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Host":
        # An unknown strategy becomes `copy`, as in `Problem.adapted`.
        numbers = {name: number for number, name in enumerate(STRATEGY_NAMES)}
        into, back = (
            numbers.get(config[x], 0) if x in config else -1 for x in (MEMORY_IN, MEMORY_OUT)
        )
        chunks = config.get(CHUNKS, -1)
        return cls(into, back, chunks if type(chunks) is int and abs(chunks) < 2**30 else 2**30)


@dataclass(eq=False)
class ConfigRow:
    config: Config
    # The kinds of device that may get it.
    kinds: set[Kind] = field(default_factory=set)
    extent: Extent | None = None

    def widen(self, kinds: Iterable[Kind], extent: Extent) -> None:
        self.kinds.update(kinds)
        known = extent if self.extent is None else self.extent
        self.extent = {
            name: values | extent[name] for name, values in known.items() if name in extent
        }


def model_text(device: StoredDevice) -> str:
    """As `cltune_name_model` writes it. No device has the text of one without an identity."""
    model = device.identity
    return "|".join(map(str, (*model[:-1], int(model.is_cpu)))) if model else ""


class DeviceRow(NamedTuple):
    device: StoredDevice
    driver: str
    # The same for one model under one driver.
    group: int
    latest: Host

    @property
    def texts(self) -> list[str]:
        """As in `cltune_stored_device`."""
        device, key = self.device, model_text(self.device)
        names = [device.vendor, self.driver, device.architecture]
        return [f"{device.name}, {self.driver}", key, *names, identity.chip_name(names[-1])]


class Entry(NamedTuple):
    config: int
    host: Host
    shares: int = -1


class Node(NamedTuple):
    product: str | None = None
    at_most: int = 0
    then_node: int = 0
    else_node: int = 0
    first: int = 0
    length: int = 0
    default_first: bool = False


class ResultRow(NamedTuple):
    source: Source
    device: int
    low: int
    high: int
    node: int
    nbytes: int
    winner: Host


class StoredTables:
    """`is_right` can reject a config. `kinds` get the space's default where nothing is stored."""

    def __init__(
        self,
        reader: Reader,
        sources: Sequence[Source],
        traced: TracedSpace,
        sizes: IncludedSizes,
        sampler: variables.Sampler,
        objective: Objective | None,
        kinds: Sequence[Kind],
        is_right: Callable[[Config], bool],
    ) -> None:
        self._space = space = traced.space
        self._reader, self._sizes, self._sampler = reader, sizes, sampler
        self._objective, self._is_right = objective, is_right
        self._fits = traced.fits
        self._numbers: dict[tuple[Any, ...], int] = {}
        self.configs: list[ConfigRow] = []
        self.devices: list[DeviceRow] = []
        self.entries: list[Entry] = []
        self.nodes: list[Node] = []
        # The number of a result, and a config's share of its top speed. -1 ends a config's list.
        self.shares: list[tuple[int, float]] = []
        self.size_rows = [self._lengths({**space.dims})]

        self._config(space.defaults)
        baselines = self._baselines()
        if plain := comparison.plain_config(space, sources):
            baselines[0] = plain
        self.baselines = self._leaf(self._entry(each, KINDS, {}) for each in baselines)
        usable = [source for source in sources if self._can_serve(source)]
        self._usable = {source: number for number, source in enumerate(usable)}
        self._searches = [source for source in usable if isinstance(source, StoredSearch)]
        rules = (source for source in usable if isinstance(source, StoredRule))
        current = (sizes.example.dtype, space.fingerprint)
        self._rules = [rule for rule in rules if (rule.dtype, rule.fingerprint) == current]
        self._tried, self._answered = cache(lookup.shares), cache(self._answered_by)
        self.results = [self._result(source) for source in usable]
        # A device that has searches of only other spaces still has its memory strategies.
        for search in reader.own():
            if search.device.kind in kinds and search.device.kind != "dgpu":
                self._device(search)

        if space.default_config:
            general = (x for x in self._searches if not self._is_only_exact(x))
            dtypes = [search.size.dtype for search in general]
            self.default = defaults.traced_default(traced, sizes, self.size_rows, dtypes)
            for config, kind, extent in defaults.configs(
                space, self.default, sizes, sampler, kinds
            ):
                self._entry(config, [kind], extent)

    def _can_serve(self, source: Source) -> bool:
        if isinstance(source, StoredRule):
            is_comparable = source.rule.nearest(self._sizes.example) is not None
        else:
            is_comparable = not source.foreign and self._sizes.example.is_comparable(
                source.size.dims
            )
        return is_comparable and source.device.kind in KINDS

    def _lengths(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        stated = {**self._space.optional_dims, **dims}
        return tuple(stated[name] for name in self._sizes.values)

    def _size_row(self, dims: Mapping[str, int]) -> int:
        if (row := self._lengths(dims)) not in self.size_rows:
            self.size_rows.append(row)
        return self.size_rows.index(row)

    def _known(self, stored: Mapping[str, Any]) -> Config | None:
        """Maps a stored config to the space's own values, so stored text never reaches a header."""
        stated = {**self._space.defaults, **stored}
        try:
            return {name: xs[xs.index(stated[name])] for name, xs in self._space.params.items()}
        except ValueError:
            return None

    def _config(self, config: Config) -> int:
        number = self._numbers.setdefault(tuple(config.values()), len(self.configs))
        if number == len(self.configs):
            self.configs.append(ConfigRow(config))
        return number

    def _entry(
        self, stored: Mapping[str, Any], kinds: Iterable[Kind], extent: Extent
    ) -> Entry | None:
        config = self._known(stored)
        if config is None or not self._is_right(config):
            return None
        self.configs[number := self._config(config)].widen(kinds, extent)
        return Entry(number, Host.of(stored))

    def _leaf(self, entries: Iterable[Entry | None], default_first: bool = False) -> int:
        kept = [*filter(None, entries)]
        self.nodes.append(
            Node(first=len(self.entries), length=len(kept), default_first=default_first)
        )
        self.entries += kept
        return len(self.nodes) - 1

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

    def _device(self, source: Source) -> int:
        device, driver = source.device, source.driver
        for number, row in enumerate(self.devices):
            if row.device == device and row.device.limits == device.limits and row.driver == driver:
                return number
        alike = (row.group for row in self.devices if (row.device.id, row.driver) == source.model)
        winner = latest_winner(self._reader, source.model, self._objective or "call")
        latest = Host.of(winner)._replace(chunks=-1)
        self.devices.append(DeviceRow(device, driver, next(alike, len(self.devices)), latest))
        return len(self.devices) - 1

    def _result(self, source: Source) -> ResultRow:
        device = self._device(source)
        if isinstance(source, StoredRule):
            bounds = from_text(source.rule.sizes)
            low, high = (
                self._size_row({n: ends[at] for n, ends in bounds.items()}) for at in (0, 1)
            )
            serves = not (
                self._is_only_exact(source)
                or (self._space.default_config and source.dtype != self._sizes.example.dtype)
            )
            node = self._branch(source, source.rule.tree) if serves else self._leaf([])
            return ResultRow(source, device, low, high, node, 0, Host.of({}))
        row, node = self._size_row(source.size.dims), self._leaf(self._candidates(source))
        nbytes = 0 if is_resident(source.objective) else host_bytes(self._space, source)
        return ResultRow(source, device, row, row, node, nbytes, Host.of(first_winner([source])))

    def _is_only_exact(self, source: Source) -> bool:
        space = self._space
        is_outdated = source.starter and source.fingerprint != space.fingerprint
        return not space.any_size or bool(is_outdated and space.default_config)

    def _branch(self, stored: StoredRule, tree: Tree) -> int:
        if "configs" in tree:
            kinds = kinds_served(stored.device.kind)
            entries = [self._entry(stored.rule.configs[i], kinds, {}) for i in tree["configs"]]
            return self._leaf(entries, tree.get("default", False))
        positions = map(list(self._sizes.values).index, tree["product"])
        factors = "".join(chr(ord("0") + position) for position in positions)
        yes, no = (self._branch(stored, tree[side]) for side in ("then", "else"))
        self.nodes.append(Node(factors, tree["at_most"], yes, no))
        return len(self.nodes) - 1

    def _fitting(self, configs: Sequence[Config], samples: variables.Samples) -> Any:
        """Whether each config fits each sample, with a row for each config."""
        codes = variables.codes_of(self._space, configs)
        fits = symbols.evaluator(samples | codes)(self._fits) if configs else False
        return np.broadcast_to(fits, (len(configs), _SAMPLES))

    def _answered_by(self, stored: StoredRule, kinds: tuple[Kind, ...]) -> Any:
        """For which samples of these kinds the rule has a config that fits."""
        samples = self._sampler.draw(_SAMPLES, kinds)
        known = {at: own for at, x in enumerate(stored.rule.configs) if (own := self._known(x))}
        fits = dict(zip(known, self._fitting([*known.values()], samples), strict=True))

        def answered(tree: Tree) -> Any:
            if "configs" in tree:
                return np.any([fits[at] for at in tree["configs"] if at in fits], 0)
            factors = (samples[variables.c_name(x)].astype(float) for x in tree["product"])
            is_small = math.prod(factors) <= tree["at_most"]
            return np.where(is_small, answered(tree["then"]), answered(tree["else"]))

        return answered(stored.rule.tree)

    def _rivals(self, search: StoredSearch) -> tuple[list[StoredSearch], Any]:
        """The searches of other devices with which a lookup may rank its best few configs.

        Also tells for which samples. A rule of either device would come first, where it answers.
        """
        kinds, alike = (
            tuple(kinds_served(search.device.kind)),
            (search.device.kind, search.objective),
        )
        others = (x for x in self._searches if (x.device.kind, x.objective) == alike)
        rivals, ranked = [x for x in others if x.model != search.model], np.zeros(_SAMPLES, bool)
        for rival in {(x.model, x.starter): x for x in rivals}.values():
            # On a CPU, results from files must also have like vectors.
            widths = {x.device.vector_width for x in (search, rival) if x.starter} - {None}
            if search.device.kind != "cpu" or len(widths) < 2:
                rules = (x for x in self._rules if x.model in (search.model, rival.model))
                ahead = (x for x in rules if x.layer <= search.layer)
                ranked |= ~np.any(
                    np.broadcast_arrays(False, *(self._answered(x, kinds) for x in ahead)), 0
                )
        if not ranked.any():
            rivals = [x for x in rivals if x.size == search.size or x.layer != search.layer]
        return rivals, ranked

    def _candidates(self, search: StoredSearch) -> Iterator[Entry]:
        """The configs that are the first to fit on some device, or that devices may share."""
        is_included, is_only_exact = self._sizes.has(search.size), self._is_only_exact(search)
        if is_only_exact and not is_included:
            return
        kinds, (rivals, is_ranked) = kinds_served(search.device.kind), self._rivals(search)
        ranked = enumerate(islice(search.candidates(), lookup.RANKS))
        known = [(rank, x.config, own) for rank, x in ranked if (own := self._known(x.config))]
        # The first samples have the search's own size.
        at_own_size = np.arange(_SAMPLES) < _SAMPLES * (1 if is_only_exact else is_included / 8)
        samples = self._sampler.draw(_SAMPLES, kinds)
        lengths = variables.lengths_of({**self._space.optional_dims, **search.size.dims})
        samples |= {name: np.where(at_own_size, n, samples[name]) for name, n in lengths.items()}
        fits = self._fitting([own for *_, own in known], samples)
        # The user's own result also gives a runner-up, in case a build fails.
        wanted = np.full(_SAMPLES, 1 if search.layer == starter.LAYER else 2)
        for (rank, stored, _), fit in zip(known, fits, strict=True):
            is_nominee = bool(rivals) and rank < lookup.NOMINEES
            needed = fit & ((wanted > 0) | (is_nominee & (at_own_size | is_ranked)))
            if not needed.any():
                continue
            # Samples cannot cover a dimension that takes any value, so a config is kept for all.
            is_general = (needed & ~at_own_size).any()
            listed = (x for x, own in self._sizes.values.items() if own or not is_general)
            extent = {x: frozenset(samples[variables.c_name(x)][needed].tolist()) for x in listed}
            if entry := self._entry(stored, kinds, extent):
                wanted -= fit
                yield self._with_shares(entry, stored, [search, *rivals]) if is_nominee else entry

    def _with_shares(self, entry: Entry, config: Config, searches: list[StoredSearch]) -> Entry:
        first = len(self.shares)
        for search in searches:
            self.shares.append((self._usable[search], lookup.share(config, self._tried(search))))
        self.shares.append((-1, 0))
        return entry._replace(shares=first)
