"""Stored results as the tables from which a header picks. `templates/host/lookup.h` reads them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tuner.codegen import variables
from tuner.codegen.included import IncludedSizes
from tuner.codegen.traced_space import TracedSpace
from tuner.errors import RequestError
from tuner.hardware import identity
from tuner.hardware.device import KINDS, Kind
from tuner.runtime import lookup
from tuner.runtime.relevance import Source, first_winner, host_bytes, latest_winner
from tuner.space import symbols, tracing
from tuner.space.declarations import narrow_choices
from tuner.space.problem import Problem
from tuner.space.rule import Tree
from tuner.space.size_range import from_text
from tuner.store.reader import Reader
from tuner.store.records import StoredDevice, StoredRule, StoredSearch
from tuner.trial import CHUNKS, MEMORY_IN, MEMORY_OUT, STRATEGY_NAMES, Config, Objective

# The devices and sizes on which a search's configs are tried, and a space's default is evaluated.
_SAMPLES, _DEFAULT_SAMPLES, _DEFAULT_ROUNDS = 4000, 20_000, 24
# A baseline that is too large for such a work-group gets a smaller one.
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


# For some dimensions, the only values at which a config is needed.
Extent = Mapping[str, frozenset[int]]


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


class DeviceRow(NamedTuple):
    device: StoredDevice
    driver: str
    # The same for one model under one driver.
    group: int
    latest: Host

    @property
    def texts(self) -> list[str]:
        """As in `cltune_stored_device`. No device has the model of one without an identity."""
        device, model = self.device, self.device.identity
        key = "|".join(map(str, (*model[:-1], int(model.is_cpu)))) if model else ""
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
    column: int
    nbytes: int
    winner: Host


def kinds_served(kind: str) -> list[Kind]:
    return [each for each in KINDS if each == kind or (each, kind) == ("apu", "dgpu")]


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
        self.shares: list[float] = []
        self.size_rows = [self._lengths({**space.dims})]

        self._config(space.defaults)
        self.baselines = self._leaf(self._entry(each, KINDS, {}) for each in self._baselines())
        usable = [source for source in sources if self._can_serve(source)]
        self._searches = [source for source in usable if isinstance(source, StoredSearch)]
        self._rules = [
            x for x in usable if isinstance(x, StoredRule) and x.dtype == sizes.example.dtype
        ]
        self._tried = {
            search: lookup.shares(search) for search in self._searches if self._rivals(search)
        }
        self.results = [self._result(source) for source in usable]
        # A device that has searches of only other spaces still has its memory strategies.
        for search in reader.own():
            if search.device.kind in kinds and search.device.kind != "dgpu":
                self._device(search)

        self.default = self._traced_default(traced, usable) if space.default_config else None
        if space.default_config:
            self._add_defaults(kinds)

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
        """What `Problem.baseline` gives on devices with smaller and smaller work-groups."""
        found = [self._space.defaults]
        for limit in _GROUP_LIMITS:
            try:
                device = variables.plain_device("dgpu", limit)
                problem = Problem(self._space, self._sizes.example, device, "kernel")
                if not any(map(problem.allows, found)):
                    found.append(problem.baseline)
            except RequestError:
                break
        return found

    def _device(self, source: Source) -> int:
        for number, row in enumerate(self.devices):
            if (row.device, row.device.limits, row.driver) == (
                source.device,
                source.device.limits,
                source.driver,
            ):
                return number
        alike = (row.group for row in self.devices if (row.device.id, row.driver) == source.model)
        latest = Host.of(latest_winner(self._reader, source.model, self._objective or "call"))
        group = next(alike, len(self.devices))
        self.devices.append(
            DeviceRow(source.device, source.driver, group, latest._replace(chunks=-1))
        )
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
            return ResultRow(source, device, low, high, node, 0, 0, Host.of({}))
        row, node = self._size_row(source.size.dims), self._leaf(self._candidates(source))
        nbytes = 0 if source.objective == "kernel" else host_bytes(self._space, source)
        column, winner = self._searches.index(source), Host.of(first_winner([source]))
        return ResultRow(source, device, row, row, node, column, nbytes, winner)

    def _is_only_exact(self, source: Source) -> bool:
        space = self._space
        is_outdated = source.starter and source.fingerprint != space.fingerprint
        return not space.any_size or bool(is_outdated and space.default_config)

    def _branch(self, stored: StoredRule, tree: Tree) -> int:
        if "configs" in tree:
            kinds = kinds_served(stored.device.kind)
            entries = [self._entry(stored.rule.configs[i], kinds, {}) for i in tree["configs"]]
            return self._leaf(entries, tree.get("default", False))
        product = "".join(
            chr(ord("0") + list(self._sizes.values).index(x)) for x in tree["product"]
        )
        yes, no = (self._branch(stored, tree[side]) for side in ("then", "else"))
        self.nodes.append(Node(product, tree["at_most"], yes, no))
        return len(self.nodes) - 1

    def _rivals(self, search: StoredSearch) -> list[StoredSearch]:
        """The searches on other devices with which a lookup may compare it."""
        alike = (search.device.kind, search.objective)
        return [
            x
            for x in self._searches
            if x.model != search.model and (x.device.kind, x.objective) == alike
        ]

    def _are_compared(self, search: StoredSearch) -> bool:
        """Whether its best few configs may be ranked across devices, at another size than its own.

        A rule of any of those devices would come first. On a CPU, they need like vectors.
        """
        ruled = {
            x.model
            for x in self._rules
            if x.layer <= search.layer and x.fingerprint == self._space.fingerprint
        }
        widths = {search.device.vector_width} if search.device.kind == "cpu" else set()
        return search.model not in ruled and any(
            x.model not in ruled
            and not (
                widths and x.starter and search.starter and x.device.vector_width not in widths
            )
            for x in self._rivals(search)
        )

    def _candidates(self, search: StoredSearch) -> Iterator[Entry]:
        """The configs that are the first to fit on some device, or that devices may share."""
        is_included, is_only_exact = self._sizes.has(search.size), self._is_only_exact(search)
        if is_only_exact and not is_included:
            return
        kinds, compared = kinds_served(search.device.kind), {search, *self._rivals(search)}
        ranked = enumerate(islice(search.candidates(), lookup.RANKS))
        known = [(rank, x.config, own) for rank, x in ranked if (own := self._known(x.config))]
        samples = self._sampler.draw(_SAMPLES, kinds)
        # The first samples have the search's own size.
        own_size = np.arange(_SAMPLES) < (
            _SAMPLES if is_only_exact else is_included * _SAMPLES // 8
        )
        for name, length in variables.lengths_of(
            {**self._space.optional_dims, **search.size.dims}
        ).items():
            samples[name] = np.where(own_size, length, samples[name])
        codes = variables.codes_of(self._space, [own for *_, own in known])
        fits = symbols.evaluator(samples | codes)(self._fits) if known else False
        # The user's own kernel gets a runner-up, in case a build fails.
        wanted = np.full(_SAMPLES, 1 if search.starter and not search.added else 2)
        as_nominee = own_size | self._are_compared(search)
        for (rank, stored, _), fit in zip(
            known, np.broadcast_to(fits, (len(known), _SAMPLES)), strict=True
        ):
            is_nominee = len(compared) > 1 and rank < lookup.NOMINEES
            needed = fit & ((wanted > 0) | (is_nominee & as_nominee))
            # Samples cannot cover a dimension that takes any value, so a config is kept for all.
            listed = [
                x for x, own in self._sizes.values.items() if own or not (needed & ~own_size).any()
            ]
            extent = {x: frozenset(samples[variables.c_name(x)][needed].tolist()) for x in listed}
            if needed.any() and (entry := self._entry(stored, kinds, extent)):
                wanted -= fit
                if is_nominee:
                    entry = entry._replace(shares=len(self.shares))
                    self.shares += [
                        lookup.share(stored, self._tried[x]) if x in compared else 0
                        for x in self._searches
                    ]
                yield entry

    def _traced_default(self, traced: TracedSpace, sources: Sequence[Source]) -> Any:
        """The tree of `default_config`, also for the stored sizes. A leaf lists the codes."""
        space, sizes = self._space, self._sizes
        assert space.default_config
        searches = (
            x for x in sources if isinstance(x, StoredSearch) and not self._is_only_exact(x)
        )
        dtypes = dict.fromkeys([sizes.example.dtype, *(search.size.dtype for search in searches)])
        known = [dtype for dtype in dtypes if dtype in space.dtypes]
        values: dict[str, Any] = {"dtype": variables.dtype_variable(space, known)}
        for position, (name, own) in enumerate(sizes.values.items()):
            listed = sorted({*own, *(row[position] for row in self.size_rows)}) if own else []
            is_fixed = len(listed) == 1
            values[name] = (
                listed[0] if is_fixed else variables.dimension(space, name, position, listed)
            )

        def codes(stated: Mapping[str, Any]) -> list[Any]:
            real = {name: [x] for name, x in stated.items() if not isinstance(x, symbols.Symbol)}
            own = narrow_choices(space.params, real)
            chosen = {**stated, **{name: own[name][0] for name in real}}
            return [
                variables.code_of(values, chosen[name]) if name in chosen else variables.UNSTATED
                for name, values in space.params.items()
            ]

        return traced.tree(space.default_config, codes, **values)

    def _add_defaults(self, kinds: Sequence[Kind]) -> None:
        """The results of `default_config` cannot be listed, so many devices and sizes are tried."""
        listed = [name for name, own in self._sizes.values.items() if own]
        codes, found = tracing.merged(self.default), set()
        for seed in range(_DEFAULT_ROUNDS if codes is not tracing.FAILED else 0):
            samples = self._sampler.draw(_DEFAULT_SAMPLES, kinds, seed)
            columns = [samples[x] for x in ("device_kind", *map(variables.c_name, listed))]
            rows = np.stack(
                np.broadcast_arrays(*columns, *map(symbols.evaluator(samples), codes)), 1
            )
            # Sorting by a hash is far quicker than sorting by rows.
            keys = rows @ np.random.default_rng(0).integers(2**62, size=rows.shape[1])
            found |= {*map(tuple, rows[np.unique(keys, return_index=True)[1]].tolist())}
        for kind, *row in sorted(found):
            extent = {name: frozenset([value]) for name, value in zip(listed, row, strict=False)}
            # It may give a value that its parameter does not have.
            with suppress(ValueError, IndexError):
                stated = variables.decoded(self._space, row[len(listed) :])
                self._entry(stated, [KINDS[kind]], extent)
