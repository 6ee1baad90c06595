"""Asks a device's compiler for the macros that a source tests. No query of a device tells them."""

import re
from contextlib import closing
from functools import lru_cache

import numpy as np

from tuner.clc.reading import ANY_DEVICE, without_comments
from tuner.hardware.device import Device
from tuner.space.source import render_own_template

_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if(?:\\\n|.)*", re.M)
_OF_A_COMPILER = re.compile(r"\b(?:__\w+|cl_\w+|FP_FAST_FMA\w*)")
_DOUBLES, _VERSIONS = "cl_khr_fp64", ("__OPENCL_VERSION__", "__OPENCL_C_VERSION__")
_TIMEOUT = 60.0


def compiler_macros(device: Device, source: str) -> tuple[str, ...]:
    """Each as `NAME` or `NAME=VALUE`. For a device of another machine, those of `ANY_DEVICE`."""
    code = without_comments(source)
    names = {*_OF_A_COMPILER.findall(" ".join(_CONDITION.findall(code)))} - {_DOUBLES}
    names |= {name for name in _VERSIONS if name in code}
    if not device.is_here:
        names = set()
    assumed = [each for each in ANY_DEVICE if each.partition("=")[0] not in (*names, _DOUBLES)]
    if device.float64:
        assumed.append(_DOUBLES)
    asked = _asked(device, tuple(sorted(names))) if names else []
    return (*assumed, *asked)


@lru_cache(64)
def _asked(device: Device, names: tuple[str, ...]) -> list[str]:
    # Imported here, because an export needs no OpenCL library.
    from tuner.measure.client import WorkerClient
    from tuner.measure.worker import Open, RunKernel

    source = render_own_template("kernels/macro_values.mako", names=names)
    with closing(WorkerClient()) as client:
        client.ask(Open(device), _TIMEOUT)
        answers = client.ask(RunKernel(source, [np.zeros((len(names), 2), np.int64)], 1), _TIMEOUT)
    pairs = zip(names, answers.tolist(), strict=True)
    return [f"{name}={value}" for name, (is_defined, value) in pairs if is_defined]
