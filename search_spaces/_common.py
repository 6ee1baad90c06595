"""What the built-in spaces share."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

IMAGE = ("height", "width")


def template(name: str) -> Path:
    return (
        Path(importlib.import_module("tuner.templates").__path__[0]) / "kernels" / f"{name}.cl.mako"
    )


def steps(length: int, step: int) -> int:
    """The number of steps that cover the length: a division that rounds up."""
    return -(-length // step)


def element_count(height: int, width: int) -> np.int64:
    return np.int64(height * width)


def group_count(
    groups_per_unit: int, group: int, vec: int, height: int, width: int, device: Any
) -> int:
    """The parameter counts groups per compute unit, so that a config also suits a larger chip."""
    return int(min(groups_per_unit * device.compute_units, steps(height * width, group * vec)))


def grid_size(
    groups_per_unit: int, group: int, vec: int, height: int, width: int, device: Any
) -> int:
    return group * group_count(groups_per_unit, group, vec, height, width, device)
