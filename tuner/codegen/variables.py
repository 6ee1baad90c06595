"""The names of a space's expressions as C variables, and sample values for them."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tuner.codegen.included import IncludedSizes
from tuner.expr.symbols import OneOf, Symbol, Variable, select
from tuner.hardware import identity
from tuner.hardware.device import ABSENT, KINDS, Device, Kind
from tuner.space.declarations import Choices
from tuner.space.size import MAX_DIMENSION
from tuner.space.space import BaseSpace
from tuner.trial import STRATEGY_NAMES, Config, Value

# A header lowers a device's counts and bytes to these, so that products seldom need a check.
MOST_COUNT, MOST_BYTES = 2**20, 2**52
# In the result of `default_config`, a parameter that it leaves out.
UNSTATED = -(2**62)
_VENDORS = [*identity.VENDORS, ""]
_COUNTS = ("compute_units", "vector_width", "max_group_size")
_BYTES = ("local_memory", "constant_memory", "global_memory", "cache", "max_buffer")
# What the devices of customers may report. A device with less may get only the baseline.
_USUAL: dict[str, tuple[int, ...]] = {
    "compute_units": (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 132, 256, 512),
    "compute_capability": (0, 75, 80, 90, 120),
    "vector_width": (1, 2, 4, 8, 16),
    "max_group_size": (256, 512, 1024, 4096, 8192),
    "local_memory": (2**15, 3 * 2**14, 2**16, 2**17, 2**18, 2**19, 2**20),
    "constant_memory": (2**16, 2**20),
    "global_memory": (2**32, 2**36),
    "cache": (2**18, 2**25),
    "max_buffer": (2**30, 2**34),
    "max_image": (0, 2**13, 2**15),
}
_SMALL_GROUPS = (32, 64, 128, 192)
Samples = dict[str, Any]


def c_name(name: str) -> str:
    """The suffix keeps a user's name apart from C's keywords and macros."""
    return f"{name}_"


def is_coded(values: Sequence[Value]) -> bool:
    """Whether C has the index of a parameter's value, and not the value itself."""
    is_whole = all(type(value) is int and abs(value) < -UNSTATED for value in values)
    return not (is_whole or is_switch(values))


def is_switch(values: Sequence[Value]) -> bool:
    return all(isinstance(value, bool) for value in values)


def code_of(values: Sequence[Value], value: Any) -> Any:
    """The number that C has for a parameter's value, which may be a symbol."""
    if not is_coded(values):
        return +value
    if not isinstance(value, Symbol):
        return values.index(value)
    code: Any = -1
    for index, own in enumerate(values):
        code = select(value == own, index, code)
    return code


def decoded(space: BaseSpace, codes: Sequence[int]) -> Config:
    """The stated values of a config. Raises `ValueError` or `IndexError` for a wrong code."""
    return {
        name: values[range(len(values)).index(code) if is_coded(values) else values.index(code)]
        for (name, values), code in zip(space.params.items(), codes, strict=True)
        if code != UNSTATED
    }


def dimension(space: BaseSpace, name: str, position: int, values: Sequence[int] = ()) -> Variable:
    """It can have these values, or else any."""
    ends = values or (min(space.optional_dims.get(name, 1), 1), MAX_DIMENSION)
    return Variable(c_name(name), f"v->size[{position}]", (min(ends), max(ends)), values)


def size_variables(space: BaseSpace, sizes: IncludedSizes) -> dict[str, Any]:
    """A dimension with one value is that number. Chunks give a split's axis other values."""
    found: dict[str, Any] = {"dtype": np.dtype(sizes.example.dtype)}
    for position, (name, own) in enumerate(sizes.values.items()):
        if own is None or (space.split and name == space.split.axis):
            found[name] = dimension(space, name, position)
        else:
            found[name] = dimension(space, name, position, own) if len(own) > 1 else own[0]
    return found


def with_short_lengths(
    space: BaseSpace, sizes: IncludedSizes, dims: Mapping[str, Any], short: Mapping[str, int]
) -> dict[str, Any]:
    """Lets some of the `size_variables` that are numbers have a second value, for a test."""
    found = dict(dims)
    for position, name in enumerate(sizes.values):
        if name in short and not isinstance(dims[name], Variable):
            found[name] = dimension(space, name, position, [short[name], dims[name]])
    return found


def config_variables(params: Choices) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for position, (name, values) in enumerate(params.items()):
        own, origin = c_name(name), f"v->config[{position}]"
        if len(values) == 1:
            found[name] = values[0]
        elif is_coded(values):
            index = Variable(own, origin, (0, len(values) - 1), range(len(values)))
            found[name] = OneOf(index, values)
        elif is_switch(values):
            found[name] = Variable(own, f"{origin} != 0", (0, 1), values, "bool")
        else:
            found[name] = Variable(own, origin, (int(min(values)), int(max(values))), values)
    return found


def dtype_variable(space: BaseSpace, dtypes: Sequence[str]) -> Any:
    options = [*map(np.dtype, space.dtypes)]
    indices = [*map(space.dtypes.index, dtypes)]
    index = Variable("dtype", "v->dtype", (-1, len(options)), indices)
    return OneOf(index, options) if len(indices) > 1 else options[indices[0]]


def _fact(name: str, least: int, most: int, is_listed: bool = False) -> Variable:
    own = f"device_{name.replace('[', '').rstrip(']')}"
    values = range(least, most + 1) if is_listed else ()
    return Variable(own, f"v->device->{name}", (least, most), values)


# Made once, so that all expressions share their terms.
_FACTS = {
    **{name: _fact(name, 1, MOST_COUNT) for name in _COUNTS},
    **{name: _fact(name, 0, MOST_BYTES) for name in _BYTES},
    "float64": _fact("float64", 0, 1, True),
    "compute_capability": _fact("compute_capability", 0, MOST_COUNT),
    "max_group_shape": tuple(_fact(f"max_group_shape[{i}]", 0, MOST_COUNT) for i in range(3)),
    "max_image": tuple(_fact(f"max_image[{i}]", 0, MOST_BYTES) for i in range(2)),
    "vendor": OneOf(_fact("known_vendor", 0, len(_VENDORS) - 1, True), _VENDORS),
}
_KIND = _fact("kind", 0, len(KINDS) - 1, True)


def device_variables(kinds: Sequence[Kind] = KINDS) -> SimpleNamespace:
    """A device of one of these kinds."""
    kind = OneOf(_KIND, KINDS, [*map(KINDS.index, kinds)]) if len(kinds) > 1 else kinds[0]
    return SimpleNamespace(**_FACTS, kind=kind, is_here=False)


def plain_device(kind: Kind, max_group_size: int = 256) -> Device:
    """A modest device, on which expressions can be evaluated."""
    limits: dict[str, Any] = {name: max(values) for name, values in _USUAL.items()}
    limits |= {"max_group_size": max_group_size, "max_group_shape": (max_group_size,) * 3}
    limits |= {"compute_units": 8, "vector_width": 4, "local_memory": 2**15, "max_image": (0, 0)}
    del limits["compute_capability"]
    names: dict[str, Any] = dict.fromkeys(
        ("id", "name", "vendor", "kind_reason", "architecture", "driver"), ""
    )
    memory = dict.fromkeys(STRATEGY_NAMES[:1], limits["max_buffer"])
    return Device(
        ABSENT, **names, **limits, kind=kind, float64=True, memory=memory, position=(0, 0)
    )


def facts_of(device: Device) -> dict[str, int]:
    """The value of each variable of a device."""
    plain = (*_COUNTS, *_BYTES, "float64", "compute_capability")
    values = {name: getattr(device, name) for name in plain}
    for name in ("max_group_shape", "max_image"):
        values |= {f"{name}{axis}": n for axis, n in enumerate(getattr(device, name)[:3])}
    values["known_vendor"] = _VENDORS.index(device.vendor if device.vendor in _VENDORS else "")
    return {
        f"device_{name}": int(x)
        for name, x in [*values.items(), ("kind", KINDS.index(device.kind))]
    }


def codes_of(space: BaseSpace, configs: Sequence[Config]) -> Samples:
    """The value of each parameter's variable, with a row for each config."""
    return {
        c_name(name): np.array([code_of(values, config[name]) for config in configs])[:, None]
        for name, values in space.params.items()
    }


def lengths_of(dims: Mapping[str, Any]) -> Samples:
    return {c_name(name): length for name, length in dims.items()}


class SampleDrawer:
    """Draws sizes and devices. A header has the configs that it would pick for some of them."""

    def __init__(self, space: BaseSpace, sizes: IncludedSizes, stored: Sequence[Device]) -> None:
        self._space, self._sizes = space, sizes
        self._stored = [*map(facts_of, stored)]

    def usual_values(self, variable: Variable) -> list[int]:
        """What devices report for a variable, or nothing if it is not one of a device's."""
        name = variable.name.removeprefix("device_").rstrip("012")
        usual = (*_SMALL_GROUPS, *_USUAL["max_group_size"]) if "group" in name else _USUAL.get(name)
        return sorted({*usual, *(facts[variable.name] for facts in self._stored)}) if usual else []

    def draw(self, count: int, kinds: Sequence[Kind], seed: int = 0) -> Samples:
        rng = np.random.default_rng(seed)
        drawn: Samples = {
            f"device_{name}": rng.choice(values, count) for name, values in _USUAL.items()
        }
        image, group = drawn.pop("device_max_image"), drawn["device_max_group_size"]
        drawn |= {f"device_max_image{axis}": image.copy() for axis in range(2)}
        drawn |= {f"device_max_group_shape{axis}": group.copy() for axis in range(3)}
        drawn["device_float64"] = np.ones(count, int)
        drawn["device_known_vendor"] = rng.integers(len(_VENDORS), size=count)
        drawn["device_kind"] = rng.choice([*map(KINDS.index, kinds)], count)
        alike = [facts for facts in self._stored if KINDS[facts["device_kind"]] in kinds]
        for number, facts in enumerate(alike):
            for name, value in facts.items():
                drawn[name][number :: 4 * len(alike)] = value
        drawn["dtype"] = self._space.dtypes.index(self._sizes.example.dtype)
        lengths = {name: self._lengths(rng, name, count) for name in self._sizes.values}
        return drawn | lengths_of(lengths)

    def _lengths(self, rng: np.random.Generator, name: str, count: int) -> Any:
        if listed := self._sizes.values[name]:
            return rng.choice(listed, count)
        lengths = np.exp2(rng.random(count) * rng.choice([4, 7, 10, 13, 17, 24], count)).astype(int)
        step = 1 << rng.choice([0, 0, 0, 2, 4, 6], count)
        lengths = np.maximum(lengths // step * step, lengths % step)
        default = self._space.optional_dims.get(name)
        return lengths if default is None else np.where(rng.random(count) < 0.5, default, lengths)
