"""The tables from which a header picks a config. `templates/host/results.h` declares their rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuner.codegen.c_text import word_list
from tuner.codegen.included import Extent, IncludedSizes
from tuner.hardware import identity
from tuner.hardware.device import KINDS, Kind
from tuner.hardware.kinds import EMULATORS, LAST_CHIP
from tuner.space.declarations import Choices
from tuner.store.namesakes import knows_architecture, may_have_namesakes
from tuner.store.records import StoredDevice
from tuner.trial import CHUNKS, MEMORY_IN, MEMORY_OUT, PLAIN_HOST, STRATEGY_NAMES, Config

_UNSTATED = -1
_MOST_CHUNKS = 2**30


class Host(NamedTuple):
    """The numbers of two strategies, and a count of chunks."""

    memory_in: int = _UNSTATED
    memory_out: int = _UNSTATED
    chunks: int = _UNSTATED

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Host":
        """As in `Problem.adapted`, an unknown strategy is `copy`, and an unknown count the most."""

        def strategy(side: str) -> int:
            if side not in config:
                return _UNSTATED
            return STRATEGY_NAMES.index(config[side] if config[side] in STRATEGY_NAMES else "copy")

        chunks = config.get(CHUNKS, _UNSTATED)
        if type(chunks) is not int or abs(chunks) > _MOST_CHUNKS:
            chunks = _MOST_CHUNKS
        return cls(strategy(MEMORY_IN), strategy(MEMORY_OUT), chunks)


@dataclass(eq=False)
class ConfigRow:
    config: Config
    # The kinds of device that may get it, and the sizes. It needs programs only for those.
    kinds: set[Kind] = field(default_factory=set)
    extent: Extent | None = None

    def widen(self, kinds: Iterable[Kind], extent: Extent) -> None:
        self.kinds.update(kinds)
        known = extent if self.extent is None else self.extent
        self.extent = {name: known[name] | extent[name] for name in known if name in extent}


class DeviceRow(NamedTuple):
    label: str
    vendor: str
    driver: str
    model_names: str
    chip_names: str
    kind: int
    compute_units: int
    reported_units: int
    counts_pairs: bool
    gibibytes: int
    vector_width: int
    needs_same_chip: bool
    has_versioned_driver: bool
    latest: Host

    @classmethod
    def of(cls, device: StoredDevice, driver: str, is_starter: bool, latest: Host) -> "DeviceRow":
        model, described = device.identity, device.as_device(driver)
        needs_like_vectors = is_starter and device.kind == "cpu"
        # Only PoCL's name for a CPU has its architecture.
        is_pocl = driver.startswith("Portable Computing Language")
        tells_generations_apart = (
            is_pocl and may_have_namesakes(device) and knows_architecture(device)
        )
        return cls(
            label=f"{device.name}, {driver}",
            vendor=device.vendor,
            driver=driver,
            model_names=word_list(_spellings_of_model(device)),
            chip_names=word_list(_spellings_of_chip(device.architecture)),
            kind=list(map(str, KINDS)).index(device.kind),
            compute_units=(model.compute_units or 0) if model else 0,
            reported_units=described.compute_units if described else 0,
            counts_pairs=bool(model and model.name in identity.MOST_PAIRS),
            gibibytes=model.gibibytes if model else 0,
            vector_width=(device.vector_width or 0) if needs_like_vectors else 0,
            needs_same_chip=is_starter or tells_generations_apart,
            has_versioned_driver=bool(identity.VERSIONED_PLATFORMS.match(driver)),
            latest=latest,
        )


def _spellings_of_model(device: StoredDevice) -> list[str]:
    """The parts of a driver's name for a device by which a header knows the model."""
    if not (model := device.identity):
        return []
    names = [device.name.lower(), *_spellings_of_chip(model.name.removeprefix("nvidia "))]
    if device.vendor == "AMD" and (chip := LAST_CHIP.search(names[0])):
        # The board's name stands before the chip's, or after it.
        names.append(chip[1])
    # These could be the start of another model's name, so they must end the driver's name.
    # A header puts " |" after that.
    if (model.is_cpu and not EMULATORS.search(model.name)) or model.name == "intel(r) graphics":
        return [f"{name} |" for name in names]
    return names


def _spellings_of_chip(name: str) -> list[str]:
    chip = identity.chip_name(name)
    # NVIDIA's driver tells the "sm_90" of "Hopper sm_90".
    if " sm_" in chip:
        return [chip.split()[-1]]
    return [chip, *(alias for alias, known in identity.CHIP_OF.items() if known == chip)]


class Entry(NamedTuple):
    config: int
    device: int
    host: Host


class Node(NamedTuple):
    product: str | None = None
    at_most: float = 0
    then_node: int = 0
    else_node: int = 0
    first: int = 0
    length: int = 0
    default_first: bool = False


class ResultRow(NamedTuple):
    device: int
    dtype: int
    low: int
    high: int
    nodes: tuple[int, ...]
    is_rule: bool = False
    is_outdated: bool = False
    is_other_objective: bool = False
    serves_other_sizes: bool = False
    has_memory: bool = True
    tier: tuple[int, ...] = (0, 0)
    tie_break: tuple[int, ...] = (0, 0)
    nbytes: float = 0
    winner: Host = Host()


class Tables:
    """Each `add_` method returns the number of a row, and adds no row twice."""

    def __init__(self, params: Choices, sizes: IncludedSizes) -> None:
        self.params, self._sizes = params, sizes
        self._config_numbers: dict[tuple[Any, ...], int] = {}
        self._leaf_numbers: dict[tuple[tuple[Entry, ...], bool], int] = {}
        self.configs: list[ConfigRow] = []
        self.size_rows: list[tuple[int, ...]] = []
        self.devices: list[DeviceRow] = []
        self.entries: list[Entry] = []
        self.nodes: list[Node] = []
        # Each with a comment that tells where it comes from.
        self.results: list[tuple[str, ResultRow]] = []
        # The leaf of the plain configs, with which any other is compared.
        self.baselines = 0
        # The space's `default_config`, as a tree whose leaves list the parameters' codes.
        self.default: Any = None
        # If the only result serves any device: its strategies for direct arrays.
        self.direct: Host | None = None

    @property
    def has_one_result(self) -> bool:
        """Whether the header is for one size and one config."""
        return self.direct is not None

    def add_config(self, config: Config) -> int:
        key = tuple(config[name] for name in self.params)
        if key not in self._config_numbers:
            self._config_numbers[key] = len(self.configs)
            self.configs.append(ConfigRow(dict(zip(self.params, key, strict=True))))
        return self._config_numbers[key]

    def entry(self, config: Config, device: int = 0) -> Entry:
        return Entry(self.add_config(config), device, Host.of({**PLAIN_HOST, **config}))

    def add_size(self, dims: Mapping[str, int]) -> int:
        stated = {**self._sizes.example.defaults, **dims}
        return _add_once(self.size_rows, tuple(stated[name] for name in self._sizes.values))

    def add_device(self, row: DeviceRow) -> int:
        return _add_once(self.devices, row)

    def add_leaf(self, entries: Iterable[Entry], default_first: bool = False) -> int:
        listed = tuple(entries)
        if (listed, default_first) not in self._leaf_numbers:
            leaf = Node(first=len(self.entries), length=len(listed), default_first=default_first)
            self._leaf_numbers[listed, default_first] = len(self.nodes)
            self.nodes.append(leaf)
            self.entries += listed
        return self._leaf_numbers[listed, default_first]

    def add_branch(self, product: Iterable[str], at_most: int, then: int, otherwise: int) -> int:
        positions = map(list(self._sizes.values).index, product)
        factors = "".join(chr(ord("0") + position) for position in positions)
        return _add_once(self.nodes, Node(factors, float(at_most), then, otherwise))

    @property
    def strategies(self) -> set[str]:
        """The memory strategies that some row names."""
        hosts = [entry.host for entry in self.entries]
        hosts += [result.winner for _, result in self.results]
        hosts += [device.latest for device in self.devices]
        hosts.append(self.direct or Host())
        numbers = {number for host in hosts for number in (host.memory_in, host.memory_out)}
        return {STRATEGY_NAMES[number] for number in numbers - {_UNSTATED}}


def _add_once(rows: list[Any], row: Any) -> int:
    if row not in rows:
        rows.append(row)
    return rows.index(row)
