"""Asks a driver what no query of a device tells, by running small kernels in a worker.

That is which macros its compiler defines, which of its functions are right with vectors, and
whether it takes a kernel with a vendor's own instructions.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tuner.clc.built_ins import FLOAT_TESTS, Signature
from tuner.clc.reading import ANY_DEVICE, without_comments
from tuner.errors import CltuneError, MachineError, VariantError
from tuner.hardware.device import Device
from tuner.measure.data import special_values
from tuner.space.c_types import NUMBERS
from tuner.space.plan import Array, Arrays, digest
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.source import render_own_template
from tuner.space.space import BaseSpace
from tuner.system import cache
from tuner.trial import Config, config_key

_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(?:\\\n|.)*", re.M)
_OF_A_COMPILER = re.compile(r"\b(?:__\w+|cl_\w+|FP_FAST_FMA\w*)")
_DOUBLES, _VERSIONS = "cl_khr_fp64", ("__OPENCL_VERSION__", "__OPENCL_C_VERSION__")

_LANES = (2, 4, 8, 16)
_VALUES = 4096
# A kernel's first run includes compiling. Its second takes a millisecond if it is sound.
_COMPILE_SECONDS, _RUN_SECONDS = 120.0, 5.0
# OpenCL allows each of the two results to be up to 16 roundings off.
_ROUNDINGS = 32
_TEMPLATE = "kernels/vector_function_test.mako"

# Takes a source, its arrays, the number of work-items and a timeout. Returns the last array.
_Run = Callable[[str, Sequence[Array], int, float], Array]


@contextmanager
def _kernel_runner(device: Device) -> Iterator[_Run]:
    # Imported here, because an export needs no OpenCL library.
    from tuner.measure.client import WorkerClient
    from tuner.measure.worker import Open, RunKernel

    def run(source: str, arrays: Sequence[Array], items: int, timeout: float) -> Array:
        client.ask(Open(device), _COMPILE_SECONDS)
        return client.ask(RunKernel(source, arrays, items), timeout)

    with closing(WorkerClient()) as client:
        yield run


def compiler_macros(device: Device, source: str) -> tuple[str, ...]:
    """Each macro as `NAME` or `NAME=VALUE`. Another machine's device has those of `ANY_DEVICE`."""
    names = _in_conditions(source) | {x for x in _VERSIONS if x in without_comments(source)}
    # `__has_feature` and the like are functions of the preprocessor, and have no value.
    names = {name for name in names if device.is_here and not name.startswith("__has_")}
    assumed = [each for each in ANY_DEVICE if each.partition("=")[0] not in (*names, _DOUBLES)]
    if device.float64:
        assumed.append(_DOUBLES)
    asked = _asked(device, tuple(sorted(names))) if names else []
    return (*assumed, *asked)


def _in_conditions(source: str) -> set[str]:
    conditions = " ".join(_CONDITION.findall(without_comments(source)))
    return {*_OF_A_COMPILER.findall(conditions)} - {_DOUBLES}


def tested_macros(source: str) -> list[str]:
    """The macros that a source tests, and that count as undefined while the device is not known."""
    known = {each.partition("=")[0] for each in ANY_DEVICE}
    own = {*re.findall(r"#\s*define\s+(\w+)", source), "__FAST_RELAXED_MATH__"}
    return sorted(_in_conditions(source) - known - own - {*_VERSIONS})


@lru_cache(64)
def _asked(device: Device, names: tuple[str, ...]) -> list[str]:
    source = render_own_template("kernels/macro_values.mako", names=names)
    with _kernel_runner(device) as run:
        answers = run(source, [np.zeros((len(names), 2), np.int64)], 1, _COMPILE_SECONDS)
    pairs = zip(names, answers.tolist(), strict=True)
    return [f"{name}={value}" for name, (is_defined, value) in pairs if is_defined]


def gives_exactly(
    space: BaseSpace, size: Size, device: Device, config: Config, arrays: Arrays
) -> bool:
    """Whether a config builds, and turns the inputs in `arrays` into the outputs there.

    The answer is kept in the user's cache, unless it may be due to the machine's state.
    """
    from tuner.measure.client import WorkerClient
    from tuner.measure.worker import Open, RunPlan

    entry = f"exact/{digest(device.model, space.fingerprint, str(size), config_key(config))}"
    if isinstance(known := cache.read_json(entry), bool):
        return known
    plan = Problem(space, size, device, "kernel").plan({**space.defaults, **config})
    try:
        with closing(WorkerClient()) as client:
            client.ask(Open(device), _COMPILE_SECONDS)
            outputs = client.ask(RunPlan(plan, arrays), _COMPILE_SECONDS)
        is_right = all(np.array_equal(own, arrays[name]) for name, own in outputs.items())
    except VariantError as error:
        if error.status != "compile_error" or isinstance(error, MachineError):
            return False
        is_right = False
    cache.write_json(entry, is_right)
    return is_right


class SoundLanes(NamedTuple):
    # The numbers of lanes with which the function is right.
    lanes: Sequence[int]
    # False after a fault of the machine, such as a full disk, which says nothing of the driver.
    is_final: bool = True


def try_vector_functions(device: Device, functions: Sequence[Signature]) -> Iterator[SoundLanes]:
    """Compares each function of vectors with the same function of single numbers."""
    waiting = [*functions]
    while waiting:
        # A function that hangs or crashes takes its worker with it.
        with _kernel_runner(device) as run:
            try:
                while waiting:
                    yield SoundLanes(_sound_lanes(run, waiting.pop(0)))
            except CltuneError as error:
                is_final = isinstance(error, VariantError) and not isinstance(error, MachineError)
                yield SoundLanes((), is_final)


def _sound_lanes(run: _Run, signature: Signature) -> list[int]:
    source = render_own_template(
        _TEMPLATE, function=signature, widths=_LANES, is_a_test=signature.name in FLOAT_TESTS
    )
    rng = np.random.default_rng(0)
    inputs = [_test_data(rng, np.dtype(NUMBERS[each])) for each in signature.parameters]
    results = np.zeros((1 + len(_LANES), _VALUES), NUMBERS[signature.result])
    items = _VALUES // max(_LANES)
    run(source, [*map(np.ones_like, inputs), results], items, _COMPILE_SECONDS)
    plain, *by_width = run(source, [*inputs, results], items, _RUN_SECONDS)
    return [lanes for lanes, own in zip(_LANES, by_width, strict=True) if _agree(own, plain)]


def _test_data(rng: np.random.Generator, dtype: np.dtype[Any]) -> Array:
    """Special values are rare at the start, so that many vectors have just one, and dense later."""
    if dtype.kind == "f":
        values = (rng.standard_normal(_VALUES) * 10.0 ** rng.integers(-2, 3, _VALUES)).astype(dtype)
        spread = rng.random(_VALUES) < 0.1
        values[spread] *= 2.0 ** rng.integers(-36, 26, np.count_nonzero(spread))
        halves = rng.random(_VALUES) < 0.2
        values[halves] = np.rint(2 * values[halves]) / 2
        extremes = [np.finfo(dtype).max, np.finfo(dtype).min, 3e9, -3e9, 1e19, -1e19, 1e30]
    else:
        bits = np.frombuffer(rng.bytes(_VALUES * dtype.itemsize), dtype)
        values = np.where(rng.random(_VALUES) < 0.5, bits, bits % 9)
        extremes = []
    specials = np.concatenate([special_values(dtype), np.array(extremes, dtype)])
    is_special = rng.random(_VALUES) < np.geomspace(0.02, 0.9, _VALUES)
    return np.where(is_special, rng.choice(specials, _VALUES), values)


@np.errstate(all="ignore")
def _agree(got: Array, expected: Array) -> bool:
    if got.dtype.kind != "f":
        return np.array_equal(got, expected)
    facts = np.finfo(got.dtype)
    close = np.isclose(got, expected, _ROUNDINGS * facts.eps, facts.tiny, equal_nan=True)
    zeros = (got == 0) & (expected == 0)
    return bool(close.all()) and np.array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))
