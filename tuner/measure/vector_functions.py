"""Tests a driver's functions of vectors against its functions of numbers, in a worker."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tuner.clc.built_ins import FLOAT_TESTS
from tuner.clc.signature import Signature
from tuner.errors import CltuneError, MachineError, VariantError
from tuner.hardware.device import Device
from tuner.measure.client import WorkerClient
from tuner.measure.special_values import special_values
from tuner.measure.worker import Open, RunKernel
from tuner.space.c_types import NUMBERS
from tuner.space.plan import Array
from tuner.space.source import render_own_template

_LANES = (2, 4, 8, 16)
_VALUES = 4096
# The first run includes compiling. The second takes a millisecond if the function is sound.
_COMPILE_SECONDS, _RUN_SECONDS = 120.0, 5.0
# OpenCL allows each of the two results to be up to 16 roundings off.
_ROUNDINGS = 32
_TEMPLATE = "kernels/vector_function_test.mako"


class Verdict(NamedTuple):
    # The numbers of lanes with which the function is right.
    lanes: Sequence[int]
    # False after a fault of the machine, such as a full disk, which says nothing of the driver.
    is_final: bool = True


def verdicts(device: Device, functions: Sequence[Signature]) -> Iterator[Verdict]:
    waiting = [*functions]
    while waiting:
        # A function that hangs or crashes takes its worker with it.
        with closing(WorkerClient()) as client:
            try:
                while waiting:
                    function = waiting.pop(0)
                    client.ask(Open(device), _COMPILE_SECONDS)
                    yield Verdict(_sound_lanes(client, function))
            except CltuneError as error:
                is_final = isinstance(error, VariantError) and not isinstance(error, MachineError)
                yield Verdict((), is_final)


def _sound_lanes(client: WorkerClient, signature: Signature) -> list[int]:
    source = render_own_template(
        _TEMPLATE, function=signature, widths=_LANES, is_a_test=signature.name in FLOAT_TESTS
    )
    rng = np.random.default_rng(0)
    inputs = [_test_data(rng, np.dtype(NUMBERS[each])) for each in signature.parameters]
    results = np.zeros((1 + len(_LANES), _VALUES), NUMBERS[signature.result])
    items = _VALUES // max(_LANES)
    client.ask(RunKernel(source, [*map(np.ones_like, inputs), results], items), _COMPILE_SECONDS)
    plain, *by_width = client.ask(RunKernel(source, [*inputs, results], items), _RUN_SECONDS)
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
