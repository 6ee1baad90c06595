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
    names = _in_conditions(source) | {x for x in _VERSIONS if x in without_comments(source)}
    if not device.is_here:
        names = set()
    assumed = [each for each in ANY_DEVICE if each.partition("=")[0] not in (*names, _DOUBLES)]
    if device.float64:
        assumed.append(_DOUBLES)
    asked = _asked(device, tuple(sorted(names))) if names else []
    return (*assumed, *asked)


def _in_conditions(source: str) -> set[str]:
    conditions = " ".join(_CONDITION.findall(without_comments(source)))
    return {*_OF_A_COMPILER.findall(conditions)} - {_DOUBLES}


def tested_macros(source: str) -> list[str]:
    """Those that a source asks for, and that count as undefined while the device is not known."""
    known = {each.partition("=")[0] for each in ANY_DEVICE}
    own = {*re.findall(r"#\s*define\s+(\w+)", source), "__FAST_RELAXED_MATH__"}
    return sorted(_in_conditions(source) - known - own - {*_VERSIONS})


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
